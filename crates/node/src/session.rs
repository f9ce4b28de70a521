//! A client's session, as the protocols see it, and the component that opens sessions.
//!
//! A [`Session`] is a [`LocalSession`], which runs work on this node, and in a cluster a [`Route`], which forwards
//! what cannot run here. This file adds what spans both: ending implicit transactions, undoing `SET`, and
//! metering.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use dolerite_engine::sql::statement::Command;
use dolerite_engine::{
    Column, Completion, Cursor, Description, Error, ErrorKind, ReceiptSet, Result, Row, Scope,
    Statement, TransactionState, Values, Verb,
};
use dolerite_runtime::loop_index;
use dolerite_store::CommitNumber;

use crate::advisory::LockRequest;
use crate::catalog::Catalog;
use crate::clients::CancelKey;
use crate::commands::settings::Setting;
use crate::commands::{check_may_commit_for, ends_implicit_transaction};
use crate::identity::Identity;
use crate::local_session::{Components, LocalSession};
use crate::monitor::{ClientAddress, Hangup};
use crate::routing::{
    CommitImplicit, Locks, Route, Service, SessionServer, Sql, TransactionStatus, Work,
};
use crate::rpc::BoxFuture;

/// A service whose table is created when SQL first uses it.
pub(crate) trait TableProvider: Send + Sync {
    /// Whether `statement` has failed with `error` because the service's table is missing from `database`.
    fn provides_for(&self, database: &str, statement: &Statement, error: &Error) -> bool;

    /// Creates the table in the session's transaction. Returns `false` if its name is taken.
    fn create<'a>(&'a self, session: &'a mut Session) -> BoxFuture<'a, Result<bool>>;
}

/// Opens sessions for this node's clients, and serves those that other nodes forward.
pub(crate) struct Sessions {
    components: Arc<Components>,
    catalog: Arc<Catalog>,
    server: Arc<SessionServer>,
    table_provider: OnceLock<Weak<dyn TableProvider>>,
    idle_writer_timeout: Duration,
}

impl Sessions {
    pub fn start(
        components: Components,
        catalog: Arc<Catalog>,
        idle_writer_timeout: Duration,
    ) -> Arc<Self> {
        let components = Arc::new(components);
        Arc::new(Self {
            server: SessionServer::start(components.clone()),
            components,
            catalog,
            table_provider: OnceLock::new(),
            idle_writer_timeout,
        })
    }

    pub fn server(&self) -> &SessionServer {
        &self.server
    }

    pub fn set_table_provider(&self, provider: Weak<dyn TableProvider>) {
        let is_first = self.table_provider.set(provider).is_ok();
        assert!(is_first, "only one service provides a table");
    }

    pub async fn connect(self: &Arc<Self>, identity: &Identity, database: &str) -> Result<Session> {
        let (placement, has_caught_up) = self.catalog.find_for_session(identity, database).await?;
        let placements = &self.components.placements;
        let view = &self.components.view;
        let id = placement.database_id;
        // A placement epoch is one stay of the database in one shard. It tells the route where to forward to.
        let (placement_epoch, engine) = match placements.local_copy(&placement) {
            Some((placement_epoch, shard, copy)) => (
                placement_epoch,
                shard.engine().session_on(&copy, loop_index()),
            ),
            None => {
                let system = view.shards().system().engine();
                let engine = system.session_without_copy(id, &placement.name, loop_index());
                (placements.remote_candidate(&placement, 0), engine)
            }
        };
        let mut local = LocalSession::open(self.components.clone(), identity.clone(), engine)?;
        local.check_rights()?;
        // The search has passed shard 0's read barrier, which spares a first read in that shard from doing so.
        local.set_passed_barrier(has_caught_up && placement_epoch.shard == 0);
        Ok(Session {
            route: view
                .is_clustered()
                .then(|| Box::new(Route::new(placement_epoch, id))),
            local,
            sessions: self.clone(),
        })
    }

    pub fn connect_to_empty(self: &Arc<Self>, identity: &Identity, name: &str) -> Result<Session> {
        let view = &self.components.view;
        let engine = (view.shards().system().engine()).empty_session(name, loop_index())?;
        let mut local = LocalSession::open(self.components.clone(), identity.clone(), engine)?;
        local.check_rights()?;
        Ok(Session {
            route: view
                .is_clustered()
                .then(|| Box::new(Route::to_system_shard())),
            local,
            sessions: self.clone(),
        })
    }
}

/// Dropping a session rolls back. [`dolerite_engine::Session`] describes the methods of the same names.
pub struct Session {
    /// A single node has no route, since it runs everything itself.
    route: Option<Box<Route>>,
    local: LocalSession,
    sessions: Arc<Sessions>,
}

impl AsRef<Self> for Session {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl AsMut<Self> for Session {
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}

impl Session {
    pub fn user(&self) -> &str {
        self.local.identity().user()
    }

    pub fn database(&self) -> &str {
        self.local.engine().database().name()
    }

    /// The name and value of each setting, as `SHOW` gives it.
    pub fn settings(&self) -> impl Iterator<Item = (&'static str, String)> {
        let settings = self.local.engine().settings;
        (Setting::ALL.into_iter()).map(move |setting| (setting.name(), setting.show(&settings)))
    }

    pub fn cancel_key(&self) -> CancelKey {
        self.local.cancel_key()
    }

    /// Fails for as long as the user may not use the database.
    #[inline]
    pub fn check_rights(&mut self) -> Result<()> {
        self.local.check_rights()
    }

    /// Whether the session's database is known to have been dropped.
    pub fn is_dropped(&mut self) -> bool {
        let checked = self.follow_database().and_then(|()| self.check_rights());
        checked.is_err_and(|error| error.kind() == ErrorKind::UnknownDatabase)
    }

    /// The newest commit that the session would read, or has seen on another node if this one has no copy.
    pub fn applied_commit(&self) -> CommitNumber {
        self.local.applied_commit()
    }

    /// Ties the session to a client's connection, so that a long statement stops when that client leaves.
    pub fn watch(&mut self, hangup: Hangup) {
        self.set_client_address(hangup.origin);
        // The engine's `Control` holds the flags that a running statement polls to learn that it must stop.
        self.local.engine().control().watch_hangup(hangup.is_set);
    }

    /// Whether the client given to [`Session::watch`] has closed its side of the connection.
    pub fn has_hung_up(&self) -> bool {
        self.local.engine().control().has_hung_up()
    }

    /// Names the client in `SHOW SESSIONS` and in the log.
    pub fn set_client_address(&mut self, origin: ClientAddress) {
        self.local.meter().set_client_address(origin);
    }

    pub fn report_row_ids(&mut self) {
        self.local.engine_mut().report_row_ids();
    }

    pub fn name_violations(&mut self) {
        self.local.engine_mut().name_violations();
    }

    /// Bounds each statement from now on, as `SET statement_timeout` does.
    pub fn limit_time(&mut self, limit: Duration) {
        self.local.engine_mut().settings.statement_timeout = limit;
    }

    pub async fn describe(&mut self, statement: &Statement) -> Result<Arc<Description>> {
        self.restore_settings();
        let mut described = self.describe_once(statement).await;
        if let Err(error) = described {
            described = Box::pin(async {
                self.create_missing_table(statement, self.state(), error)
                    .await?;
                self.describe_once(statement).await
            })
            .await;
        }
        described.inspect_err(|error| self.local.meter().record_error(error))
    }

    async fn describe_once(&mut self, statement: &Statement) -> Result<Arc<Description>> {
        match &mut self.route {
            Some(route) => Box::pin(route.describe(&mut self.local, statement)).await,
            None => self.local.describe(statement).await,
        }
    }

    /// Runs a small query on SQLite's catalog, on the leader if only that has the session's schema.
    pub async fn query_schema(&mut self, sql: &str, parameters: &Values) -> Result<Vec<Values>> {
        match &mut self.route {
            Some(route) => Box::pin(route.query_schema(&mut self.local, sql, parameters)).await,
            None => self.local.query_schema(sql, parameters).await,
        }
    }

    /// Runs a query whose result depends on nothing but the schema. It does not wait, so its answer may be out of
    /// date. Gives `None` if it needs [`Session::query_schema`], which is also how an error is learned.
    pub fn query_local_schema(&mut self, sql: &str, parameters: &Values) -> Option<Vec<Values>> {
        match &mut self.route {
            Some(route) => route.query_local_schema(&mut self.local, sql, parameters),
            None => self.local.read_schema(sql, parameters),
        }
    }

    pub async fn execute(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        scope: Scope,
    ) -> Result<Cursor> {
        self.local.meter().begin_statement(statement);
        self.restore_settings();
        let before = self.state();
        let started = if before == TransactionState::Implicit
            && ends_implicit_transaction(statement)
        {
            Box::pin(self.commit_and_execute(statement, parameters, scope)).await
        } else {
            let started = match self.route.is_none() && matches!(statement.command(), Ok(None)) {
                true => self.local.execute(statement, parameters, scope).await,
                false => Box::pin(self.execute_once(statement, parameters, scope)).await,
            };
            match started {
                Err(error) => {
                    Box::pin(async {
                        self.create_missing_table(statement, before, error).await?;
                        self.execute_once(statement, parameters, scope).await
                    })
                    .await
                }
                started => started,
            }
        };
        if started.is_ok() && !self.local.settings().0.is_empty() {
            let has_committed =
                self.state() == TransactionState::Idle && statement.verb() != Verb::Rollback;
            let (saved, settings) = self.local.settings();
            saved.follow_savepoints(statement, settings);
            if has_committed {
                saved.commit(settings);
            }
        }
        self.local.meter().statement_started(&started);
        started
    }

    /// Commits the implicit transaction, and then runs a statement that cannot be part of it.
    async fn commit_and_execute(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        scope: Scope,
    ) -> Result<Cursor> {
        let has_written = self.local.engine().has_written()
            || self
                .remote_status()
                .is_some_and(|remote| remote.has_written);
        if has_written {
            check_may_commit_for(statement, scope)?;
        }
        let committed = self.commit_implicit().await;
        // If the commit is lost, the client is told that nothing was done, so the statement must not have run.
        self.wait_until_durable().await?;
        committed?;
        self.restore_settings();
        match self.execute_once(statement, parameters, scope).await {
            Err(error) if has_written => {
                let message = format!("{error}; the statements before this one were committed");
                Err(Error::new(ErrorKind::OutcomeUnknown, message))
            }
            started => started,
        }
    }

    async fn execute_once(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        scope: Scope,
    ) -> Result<Cursor> {
        if statement.command()?.is_some_and(Command::is_change) {
            return Box::pin(self.execute_change(statement, parameters)).await;
        }
        let local = &mut self.local;
        match &mut self.route {
            Some(route) => route.execute(local, statement, parameters, scope).await,
            None => local.execute(statement, parameters, scope).await,
        }
    }

    /// Runs a command that changes users or databases, which no rollback could undo.
    async fn execute_change(
        &mut self,
        statement: &Statement,
        parameters: &Values,
    ) -> Result<Cursor> {
        self.local.engine().check_not_aborted()?;
        if self.state() != TransactionState::Idle {
            let message =
                "databases, users, grants and tokens cannot be changed inside a transaction";
            return Err(Error::new(ErrorKind::InTransaction, message));
        }
        self.wait_until_durable().await?;
        let local = &mut self.local;
        match &mut self.route {
            Some(route) => route.execute_change(local, statement, parameters).await,
            None => {
                local
                    .execute(statement, parameters, Scope::Autocommit)
                    .await
            }
        }
    }

    /// Succeeds if `statement` has failed for want of a service's table, and that table has now been created.
    /// Otherwise gives `error` back. `before` is the state in which the statement began.
    #[cold]
    async fn create_missing_table(
        &mut self,
        statement: &Statement,
        before: TransactionState,
        error: Error,
    ) -> Result<()> {
        let is_alone = self.state() == TransactionState::Idle;
        let has_lost_transaction = is_alone && before != TransactionState::Idle;
        let provider = self.sessions.table_provider.get().and_then(Weak::upgrade);
        let Some(provider) = provider else {
            return Err(error);
        };
        if has_lost_transaction
            || !provider.provides_for(self.database(), statement, &error)
            || !provider.create(self).await?
        {
            return Err(error);
        }
        match is_alone {
            true => self.wait_until_durable().await,
            false => Ok(()),
        }
    }

    /// Undoes the `SET LOCAL`s of a transaction that has ended, and its `SET`s unless it has committed.
    #[inline]
    fn restore_settings(&mut self) {
        if !self.local.settings().0.is_empty() && self.state() == TransactionState::Idle {
            let (saved, settings) = self.local.settings();
            saved.end_transaction(settings);
        }
    }

    #[inline]
    pub fn columns(&self, cursor: &Cursor) -> &Arc<[Column]> {
        self.local.engine().columns(cursor)
    }

    /// Fails if the open transaction has lost its rights. Call it before sending rows that were read ahead.
    #[inline]
    pub fn check_may_fetch(&mut self) -> Result<()> {
        if self.state() == TransactionState::Idle {
            // The statement may have committed, and an error would deny that.
            return Ok(());
        }
        self.local.enforce_rights().inspect_err(|_| self.rollback())
    }

    /// Whether the cursor's next row is still on the leader, so that [`Session::fetch`] must come first.
    #[inline]
    pub fn must_fetch(&self, cursor: &Cursor) -> bool {
        (self.route.as_ref()).is_some_and(|route| route.must_fetch(&self.local, cursor))
    }

    /// Makes sure that the cursor's next row is on this node. [`Session::next_row`] reports any error.
    pub async fn fetch(&mut self, cursor: &Cursor) {
        if let Some(route) = &mut self.route
            && route.must_fetch(&self.local, cursor)
        {
            Box::pin(route.fetch(&mut self.local, cursor)).await;
        }
    }

    /// Never waits for the network, so call [`Session::fetch`] first.
    #[inline]
    pub fn next_row(&mut self, cursor: &Cursor) -> Result<Option<Row<'_>>> {
        if self.route.is_some() {
            self.check_may_fetch()?;
            if self.must_fetch(cursor) {
                let message = "the next row has not been fetched from the leader";
                return Err(Error::new(ErrorKind::Internal, message));
            }
        }
        self.local.next_row(cursor)
    }

    #[inline]
    pub fn finish(&mut self, cursor: Cursor) -> Completion {
        if let Some(route) = &mut self.route {
            route.close_cursor(&cursor);
        }
        self.local.finish(cursor)
    }

    pub async fn commit_implicit(&mut self) -> Result<()> {
        if self.state() != TransactionState::Implicit {
            return Ok(());
        }
        let committed = match &mut self.route {
            Some(route) => Box::pin(route.call(&mut self.local, &Sql, &CommitImplicit)).await,
            None => self.local.commit_implicit(),
        };
        committed.inspect_err(|error| self.local.meter().record_error(error))?;
        let (saved, settings) = self.local.settings();
        saved.commit(settings);
        Ok(())
    }

    /// Takes or releases an advisory lock. Returns whether it was granted, or had been held.
    pub async fn use_lock(&mut self, request: LockRequest) -> Result<bool> {
        let outcome = self.call(&Locks, &request).await;
        outcome.inspect_err(|error| self.local.meter().record_error(error))
    }

    /// A protocol that has advisory locks calls this whenever a transaction has ended.
    #[inline]
    pub fn release_transaction_locks(&mut self) {
        self.local.locks().release_all(true);
        if let Some(route) = &mut self.route {
            route.release_transaction_locks();
        }
    }

    pub fn rollback(&mut self) {
        match &mut self.route {
            Some(route) => route.rollback(&mut self.local),
            None => self.local.engine_mut().rollback(),
        }
    }

    /// Applies PostgreSQL's rule for an error in a transaction: later statements fail until a rollback.
    pub fn fail_transaction(&mut self) {
        if !self.has_savepoints() {
            self.rollback();
        }
        self.local.engine_mut().fail_transaction();
    }

    pub fn is_failed(&self) -> bool {
        self.local.engine().is_failed()
    }

    /// Rolls back, and makes later statements fail with `reason` until a `COMMIT` or a `ROLLBACK`.
    pub fn abort(&mut self, reason: Error) {
        self.rollback();
        (self.local.engine_mut()).abort_with(reason, TransactionState::Explicit);
    }

    #[inline]
    pub fn state(&self) -> TransactionState {
        match &self.route {
            Some(route) => route.state(&self.local),
            None => self.local.engine().state(),
        }
    }

    pub fn has_savepoints(&self) -> bool {
        let remote = self.remote_status();
        self.local.engine().has_savepoints() || remote.is_some_and(|remote| remote.has_savepoints)
    }

    fn remote_status(&self) -> Option<&TransactionStatus> {
        self.route.as_ref()?.remote_status()
    }

    /// Gives the receipt for which the replies to the transaction that has just ended, and all later replies, must
    /// wait. Go on with the requests already received first, so that they share one sync. The wait for the receipt
    /// ends with the session's `statement_timeout`.
    #[inline]
    pub fn take_receipt(&mut self) -> Option<ReceiptSet> {
        self.local.take_receipt()
    }

    /// Takes the receipt and waits for it.
    pub(crate) async fn wait_until_durable(&mut self) -> Result<()> {
        let receipt = self.take_receipt().unwrap_or_default();
        self.local.engine_mut().wait_for_receipt(&receipt).await
    }

    /// Every wait on the client's socket goes through here, so that idle transactions time out, and so that the
    /// next read passes the read barrier.
    pub async fn wait_for_client<T>(&mut self, future: impl Future<Output = T>) -> Result<T> {
        self.local.pause(self.state());
        let output = self.local.engine_mut().wait_for_client(future).await;
        self.local.meter().resume();
        if let Some(route) = &mut self.route {
            route.keep_alive(self.sessions.idle_writer_timeout);
        }
        output
    }

    /// Call it when a request arrives by another way than [`Session::wait_for_client`].
    #[inline]
    pub fn begin_request(&mut self) {
        self.local.set_passed_barrier(false);
    }

    /// Every wait for a receipt goes through here, if a later transaction may be open.
    pub async fn wait_uninterruptibly<T>(&mut self, future: impl Future<Output = T>) -> T {
        self.local.engine_mut().wait_uninterruptibly(future).await
    }

    #[inline]
    pub fn clear_cancel(&self) {
        self.local.engine().clear_cancel();
    }

    pub fn reset(&mut self) {
        // The rollback leaves a receipt for what a transaction on the leader has seen.
        self.rollback();
        self.close_remote_session();
        self.local.reset();
    }

    /// Has `service` run `work`, on the leader if need be. Its result must wait for [`Session::take_receipt`].
    pub(crate) async fn call<W: Work>(
        &mut self,
        service: &impl Service<W, Output = W::Response>,
        work: &W,
    ) -> Result<W::Response> {
        match &mut self.route {
            Some(route) => route.call(&mut self.local, service, work).await,
            None => Ok(service.run(work, &mut self.local).await?),
        }
    }

    /// A caller that has dropped a [`Session::call`] before its end must call this.
    pub(crate) fn close_remote_session(&mut self) {
        if let Some(route) = &mut self.route {
            route.reset();
        }
    }

    /// Moves the session to the current copy of its database. Fails if the database has been dropped.
    #[inline]
    pub(crate) fn follow_database(&mut self) -> Result<()> {
        if let Some(route) = &mut self.route {
            route.follow_database(&mut self.local)?;
        }
        Ok(())
    }

    /// Gives a service the part of the session that is on this node.
    #[inline]
    pub(crate) fn local(&mut self) -> &mut LocalSession {
        &mut self.local
    }
}
