//! Sessions as protocols get them: with every call that does work, and without their receipts.

use std::future::pending;
use std::ops::Deref;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use dolerite_node::cache::{self, Batch, CacheSession, Outcome};
pub use dolerite_node::jobs::JobsSession;
use dolerite_node::jobs::{self, Take, Taken};
use dolerite_node::{
    CommitNumber, Completion, Cursor, Description, Error, Hangup, LockRequest, ReceiptSet, Result,
    Row, Scope, Session, Statement, Values,
};

/// A [`Session`], or a session of a service that is built on one.
pub trait SessionKind: AsRef<Session> + AsMut<Session> + Send {}

impl<S: AsRef<Session> + AsMut<Session> + Send> SessionKind for S {}

/// A session whose receipts only its connection can take. The methods are those of the session itself, and
/// the ones that change nothing are reached through `Deref`.
pub struct Guarded<S = Session> {
    session: S,
    /// The receipts of earlier calls, which a later call must not overwrite or consume.
    receipts: Vec<ReceiptSet>,
}

impl<S: SessionKind> Deref for Guarded<S> {
    type Target = Session;

    #[inline]
    fn deref(&self) -> &Session {
        self.session.as_ref()
    }
}

impl<S: SessionKind> Guarded<S> {
    pub(super) fn new(mut session: S, hangup: &Hangup, is_detached: bool) -> Self {
        match is_detached {
            true => session.as_mut().set_client_address(hangup.origin),
            false => session.as_mut().watch(hangup.clone()),
        }
        Self {
            session,
            receipts: Vec::new(),
        }
    }

    #[inline]
    fn take_receipts(&mut self, mut take: impl FnMut(ReceiptSet)) {
        if !self.receipts.is_empty() {
            self.receipts.drain(..).for_each(&mut take);
        }
        while let Some(receipt) = self.inner().take_receipt() {
            take(receipt);
        }
    }

    #[inline]
    fn inner(&mut self) -> &mut Session {
        self.session.as_mut()
    }

    /// The session, for a call that can end a transaction.
    #[inline]
    fn for_call(&mut self) -> &mut S {
        while let Some(receipt) = self.inner().take_receipt() {
            self.receipts.push(receipt);
        }
        &mut self.session
    }

    pub fn describe(
        &mut self,
        statement: &Statement,
    ) -> impl Future<Output = Result<Arc<Description>>> {
        self.for_call().as_mut().describe(statement)
    }

    pub fn execute(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        scope: Scope,
    ) -> impl Future<Output = Result<Cursor>> {
        let session = self.for_call().as_mut();
        session.execute(statement, parameters, scope)
    }

    /// Runs a statement that returns no rows.
    pub async fn run(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        scope: Scope,
    ) -> Result<Completion> {
        let cursor = self.execute(statement, parameters, scope).await?;
        Ok(self.finish(cursor))
    }

    pub async fn query_schema(&mut self, sql: &str, parameters: &Values) -> Result<Vec<Values>> {
        self.for_call().as_mut().query_schema(sql, parameters).await
    }

    pub fn query_local_schema(&mut self, sql: &str, parameters: &Values) -> Option<Vec<Values>> {
        self.inner().query_local_schema(sql, parameters)
    }

    #[inline]
    pub fn check_may_fetch(&mut self) -> Result<()> {
        self.inner().check_may_fetch()
    }

    #[inline]
    pub async fn next_row(&mut self, cursor: &Cursor) -> Result<Option<Row<'_>>> {
        self.inner().fetch(cursor).await;
        self.inner().next_row(cursor)
    }

    #[inline]
    pub fn finish(&mut self, cursor: Cursor) -> Completion {
        self.inner().finish(cursor)
    }

    pub fn commit_implicit(&mut self) -> impl Future<Output = Result<()>> {
        self.for_call().as_mut().commit_implicit()
    }

    pub fn rollback(&mut self) {
        self.for_call().as_mut().rollback();
    }

    pub fn fail_transaction(&mut self) {
        self.for_call().as_mut().fail_transaction();
    }

    pub fn abort(&mut self, reason: Error) {
        self.for_call().as_mut().abort(reason);
    }

    pub fn reset(&mut self) {
        self.for_call().as_mut().reset();
    }

    pub fn limit_time(&mut self, limit: Duration) {
        self.for_call().as_mut().limit_time(limit);
    }

    pub fn use_lock(&mut self, request: LockRequest) -> impl Future<Output = Result<bool>> {
        self.for_call().as_mut().use_lock(request)
    }

    #[inline]
    pub fn release_transaction_locks(&mut self) {
        self.inner().release_transaction_locks();
    }

    pub fn name_violations(&mut self) {
        self.inner().name_violations();
    }

    pub fn report_row_ids(&mut self) {
        self.inner().report_row_ids();
    }

    pub fn is_dropped(&mut self) -> bool {
        self.inner().is_dropped()
    }
}

impl Guarded<JobsSession> {
    pub fn run_jobs(
        &mut self,
        command: &jobs::Command,
    ) -> impl Future<Output = jobs::Result<jobs::Reply>> {
        self.for_call().run(command)
    }

    pub async fn put_back(&mut self, undo: &jobs::Command) {
        self.for_call().put_back(undo).await;
    }

    pub async fn wait_for_jobs(
        &mut self,
        take: &Take,
        give_up: impl Future<Output = ()>,
    ) -> jobs::Result<Taken> {
        self.for_call().wait_for_jobs(take, give_up).await
    }

    pub async fn wait_for_commit(&mut self, number: CommitNumber) -> Result<()> {
        self.for_call().wait_for_commit(number).await
    }
}

impl Guarded<CacheSession> {
    pub fn run_batch(&mut self, batch: &Arc<Batch>) -> impl Future<Output = Result<Outcome>> {
        self.for_call().run(batch)
    }

    pub fn get(&mut self, name: (u8, &[u8])) -> impl Future<Output = Result<cache::Reply>> {
        self.for_call().get(name)
    }

    #[inline]
    pub fn get_copy(&mut self, name: (u8, &[u8]), encode: impl FnOnce(Option<&[u8]>)) -> bool {
        self.session.get_copy(name, encode).is_some()
    }

    pub fn check_may_write(&mut self) -> impl Future<Output = Result<()>> {
        self.session.check_may_write()
    }

    pub fn has_room_for(&mut self, name: &[u8], length: usize) -> bool {
        self.session.check_size(name, length).is_ok()
    }

    pub fn limit_wait(&mut self, limit: Duration) {
        self.session.limit_wait(limit);
    }

    pub fn is_outdated(&mut self) -> bool {
        self.session.is_outdated()
    }
}

/// A session between two connections. Nothing can run on it.
pub struct ParkedSession(Session);

impl ParkedSession {
    pub(super) fn new(guarded: Guarded) -> Self {
        Self(guarded.session)
    }

    /// Enforces the limits on an idle transaction. Ready when the session has been killed or the server stops.
    pub fn poll_stopped(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let waiting = pin!(self.0.wait_for_client(pending::<()>()));
        waiting.poll(context).map(drop)
    }

    pub(super) fn resume(mut self) -> Session {
        self.0.begin_request();
        ignore_idle_rollback(&mut self.0);
        self.0
    }
}

/// Drops the receipt of a transaction that the server rolled back while the session waited. No reply rests on
/// it: the transaction's next statement, or its commit, fails with the reason for the rollback.
#[inline]
fn ignore_idle_rollback(session: &mut Session) {
    session.take_receipt();
}

/// The sessions of one connection.
pub(super) struct Sessions<S> {
    pub main: Option<Guarded<S>>,
    pub cache: Option<Guarded<CacheSession>>,
}

impl<S> Default for Sessions<S> {
    fn default() -> Self {
        Self {
            main: None,
            cache: None,
        }
    }
}

impl<S: SessionKind> Sessions<S> {
    #[inline]
    pub fn take_receipts(&mut self, mut take: impl FnMut(ReceiptSet)) {
        if let Some(main) = &mut self.main {
            main.take_receipts(&mut take);
        }
        if let Some(cache) = &mut self.cache {
            cache.take_receipts(take);
        }
    }

    /// Reads of new requests must see every write that was acknowledged before they arrived, and a cancel that
    /// found a session idle is not meant for them.
    #[inline]
    pub fn begin_requests(&mut self) {
        let main = self.main.as_mut().map(Guarded::inner);
        let cache = self.cache.as_mut().map(Guarded::inner);
        for session in main.into_iter().chain(cache) {
            session.begin_request();
            session.clear_cancel();
        }
    }

    /// Waits for the client. Fails if either session is killed, or the server stops.
    pub async fn wait_for_client<F: Future + Unpin>(&mut self, wait: F) -> Result<F::Output> {
        let main = self.main.as_mut().map(|main| main.for_call().as_mut());
        let cache = self.cache.as_mut().map(Guarded::inner);
        let waited = match (main, cache) {
            (None, None) => Ok(wait.await),
            (Some(only), None) | (None, Some(only)) => only.wait_for_client(wait).await,
            (Some(main), Some(cache)) => {
                let wait = pin!(cache.wait_for_client(wait));
                main.wait_for_client(wait).await.flatten()
            }
        };
        if let Some(main) = &mut self.main {
            ignore_idle_rollback(main.inner());
        }
        waited
    }

    /// Waits for the disk. The main session may have a later transaction open, which must end meanwhile if the
    /// commits that it builds on are lost.
    pub async fn wait_uninterruptibly(&mut self, wait: impl Future<Output = ()>) {
        let wait = pin!(wait);
        match &mut self.main {
            Some(main) => {
                main.for_call().as_mut().wait_uninterruptibly(wait).await;
                ignore_idle_rollback(main.inner());
            }
            None => wait.await,
        }
    }
}
