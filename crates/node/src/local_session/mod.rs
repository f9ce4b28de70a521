//! The part of a session that runs on this node: the engine's session, with its user's rights, the server's own
//! commands and the read barrier in front of it.
//!
//! It never forwards anything. Work that another node has to do fails with [`AttemptError::NotHere`]. A
//! client's [`Session`](crate::session::Session) then routes it to the leader, where another `LocalSession`
//! runs it.

mod directory;
mod freshness;
mod rights;

use std::any::Any;
use std::cmp::max;
use std::sync::Arc;

use dolerite_engine::sql::statement::Command;
use dolerite_engine::{
    self as engine, Completion, Cursor, Description, Error, ErrorKind, ReadConsistency, ReceiptSet,
    Result, Row, Scope, Statement, TransactionState, Values, Verb,
};
use dolerite_store::{CommitNumber, Database};

use crate::accounts::Accounts;
use crate::advisory::{HeldLocks, LOCKS_LOST, LeaderTerm, LockTable};
use crate::catalog::confirm_drop;
use crate::clients::{CancelKey, Clients};
use crate::cluster_view::ClusterView;
use crate::commands::settings::SavedSettings;
use crate::commands::{self, Commands};
use crate::error::{denied, not_leader};
use crate::identity::Identity;
use crate::monitor::{Meter, Monitor};
use crate::placement::Placements;
use crate::rpc::Rpc;
use crate::shards::LocalShard;
use directory::SessionDirectory;
use freshness::{has_copy, pass_read_barrier, wait_for_commit};
use rights::Rights;

/// The components of a node that its sessions use.
pub(crate) struct Components {
    pub view: Arc<ClusterView>,
    pub rpc: Arc<Rpc>,
    pub clients: Arc<Clients>,
    pub monitor: Arc<Monitor>,
    pub placements: Arc<Placements>,
    pub accounts: Arc<Accounts>,
    pub commands: Commands,
    pub locks: Arc<LockTable>,
}

/// The result of trying work on this node.
pub(crate) type Attempt<T> = std::result::Result<T, AttemptError>;

pub(crate) enum AttemptError {
    /// This node has done nothing, because it does not lead the shard or has no copy of the database.
    NotHere(Error),
    /// The client gets this error, and no other node is asked.
    Failed(Error),
}

impl From<Error> for AttemptError {
    #[inline]
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::NotLeader => Self::NotHere(error),
            _ => Self::Failed(error),
        }
    }
}

impl From<AttemptError> for Error {
    fn from((AttemptError::NotHere(error) | AttemptError::Failed(error)): AttemptError) -> Self {
        error
    }
}

pub(crate) struct LocalSession {
    engine: engine::Session,
    identity: Identity,
    rights: Rights,
    /// What the session's queries on `pg_catalog` may see of users, databases and sessions. A
    /// [delegate](Self::delegate) has none, since it runs no queries.
    directory: Option<Arc<SessionDirectory>>,
    saved_settings: SavedSettings,
    /// A single node is never behind, so it has no read barrier.
    is_clustered: bool,
    /// Whether the [read barrier](freshness) has been passed since the client's latest request arrived.
    has_passed_barrier: bool,
    /// The newest commit that the session has written or seen on another copy. Even a read with
    /// `read_consistency = local` must not go back before it.
    seen_elsewhere: CommitNumber,
    /// A receipt that replies must wait for and that does not come from this engine session.
    extra_receipt: Option<ReceiptSet>,
    /// What a service keeps for the session's copy of the database, which spares it a lookup for each call.
    attachment: Option<Arc<dyn Any + Send + Sync>>,
    /// The session's advisory locks.
    locks: HeldLocks,
    /// Counts and times statements, for metrics, `SHOW SESSIONS` and the slow log.
    meter: Meter,
    /// Fields drop in order, so the session stays registered until `engine` has rolled back.
    registration: Registration,
}

struct Registration {
    components: Arc<Components>,
    key: Option<CancelKey>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            self.components.clients.remove(key);
        }
    }
}

impl LocalSession {
    /// Opens a session that can be listed, cancelled and stopped. It does not check the user's rights.
    pub fn open(
        components: Arc<Components>,
        identity: Identity,
        mut engine: engine::Session,
    ) -> Result<Self> {
        engine.apply_client_limits();
        let control = engine.control().clone();
        let database = engine.database().database_id();
        let directory = Arc::new(SessionDirectory::new(
            components.clone(),
            database,
            identity.clone(),
        ));
        control.set_directory(Arc::<SessionDirectory>::downgrade(&directory));
        let mut session = Self::unregistered(components, identity, engine);
        session.directory = Some(directory);
        let activity = session.meter.activity().clone();
        let (id, key) = (session.components().clients).add(control, Some(activity))?;
        session.meter.set_session_id(id);
        session.registration.key = Some(key);
        Ok(session)
    }

    fn unregistered(
        components: Arc<Components>,
        identity: Identity,
        mut engine: engine::Session,
    ) -> Self {
        let database = engine.database().name();
        Self {
            meter: Meter::new(components.monitor.clone(), &identity, database),
            rights: Rights::new(&components.accounts, &identity, &mut engine),
            engine,
            identity,
            directory: None,
            saved_settings: SavedSettings::default(),
            is_clustered: components.view.is_clustered(),
            has_passed_barrier: false,
            seen_elsewhere: CommitNumber::default(),
            extra_receipt: None,
            attachment: None,
            locks: HeldLocks::default(),
            registration: Registration {
                components,
                key: None,
            },
        }
    }

    /// Makes a session without a copy of the database, which has this one's user and settings and is cancelled
    /// with it. It runs a command on the leader of shard 0 while this session's own state stays where it is.
    pub fn delegate(&self) -> Self {
        let components = self.components().clone();
        let system = components.view.shards().system().engine();
        let engine = self.engine.delegate_without_copy(system);
        Self::unregistered(components, self.identity.clone(), engine)
    }

    #[inline]
    pub fn components(&self) -> &Arc<Components> {
        &self.registration.components
    }

    #[inline]
    pub fn engine(&self) -> &engine::Session {
        &self.engine
    }

    /// Bypasses the user's rights to read and the read barrier, which the caller must see to.
    #[inline]
    pub fn engine_mut(&mut self) -> &mut engine::Session {
        &mut self.engine
    }

    #[inline]
    pub fn meter(&mut self) -> &mut Meter {
        &mut self.meter
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn set_identity(&mut self, identity: Identity) {
        self.identity = identity;
        self.update_directory();
    }

    fn update_directory(&self) {
        if let Some(directory) = &self.directory {
            directory.set_identity(&self.identity);
        }
    }

    pub fn cancel_key(&self) -> CancelKey {
        self.registration.key.expect("a delegate has no client")
    }

    /// Gives the attachment, which `find` supplies on first use and after a move, with the engine's session.
    #[inline]
    pub fn attachment<T: Any + Send + Sync>(
        &mut self,
        find: impl FnOnce(&Arc<Database>) -> Arc<T>,
    ) -> (&T, &mut engine::Session) {
        let attachment = (self.attachment).get_or_insert_with(|| find(self.engine.database()));
        let attachment = attachment.downcast_ref();
        (attachment.expect("one service attaches"), &mut self.engine)
    }

    /// Fails for as long as the user may not use the database.
    #[inline]
    pub fn check_rights(&mut self) -> Result<()> {
        if self.rights.is_outdated(&self.components().accounts) {
            self.reload_rights();
        }
        self.rights.check()
    }

    fn reload_rights(&mut self) {
        self.update_directory();
        let accounts = &self.registration.components.accounts;
        self.rights
            .reload(accounts, &self.identity, &mut self.engine);
    }

    pub fn check_may_write(&mut self) -> Result<()> {
        self.check_rights()?;
        if self.rights.may_write() {
            return Ok(());
        }
        let name = self.engine.database().name();
        Err(denied(&format!("write to database \"{name}\"")))
    }

    /// Checks the rights, and rolls back a transaction that has lost those with which it began.
    #[inline]
    pub fn enforce_rights(&mut self) -> Result<()> {
        let checked = self.check_rights();
        if !self.rights.take_reduction() || self.engine.state() == TransactionState::Idle {
            return checked;
        }
        self.engine.rollback();
        let name = self.engine.database().name();
        let message = format!(
            "the transaction was rolled back: this user's rights to database \"{name}\" were revoked"
        );
        checked.and(Err(Error::new(ErrorKind::PermissionDenied, message)))
    }

    /// Whether this node has a copy of the database that the session can read.
    #[inline]
    pub fn has_copy(&self) -> bool {
        !self.is_clustered || has_copy(&self.engine)
    }

    /// Continues on another copy of the database, or on none. The engine must [allow] it.
    ///
    /// [allow]: dolerite_engine::Session::can_move
    pub fn move_to(&mut self, copy: Option<(&LocalShard, &Arc<Database>)>) {
        self.observe_commit(self.applied_commit());
        self.set_passed_barrier(false);
        self.attachment = None;
        let shards = self.registration.components.view.shards();
        match copy {
            Some((shard, database)) => self.engine.move_to(shard.engine(), database),
            None => self.engine.give_up_copy(shards.system().engine()),
        }
    }

    /// The newest commit that the session would read, or has seen on another node if this one has no copy.
    pub fn applied_commit(&self) -> CommitNumber {
        let copy = self.engine.database();
        let applied = copy.commit_number();
        // Dropping a copy counts as a commit there, but not in the copy to which the database has moved.
        let applied = applied.saturating_sub(copy.is_dropped().into());
        match self.has_copy() {
            true => applied,
            false => applied.max(self.seen_elsewhere),
        }
    }

    /// Keeps later reads from going back before `commit`, which the session has written or seen elsewhere.
    pub fn observe_commit(&mut self, commit: CommitNumber) {
        self.seen_elsewhere = self.seen_elsewhere.max(commit);
    }

    /// Says whether the read barrier has been passed since the client's latest request arrived.
    #[inline]
    pub fn set_passed_barrier(&mut self, has_passed: bool) {
        self.has_passed_barrier = has_passed;
    }

    /// Whether a read would have to pass the read barrier first.
    #[inline]
    pub fn needs_barrier(&self) -> bool {
        self.is_clustered
            && !self.has_passed_barrier
            && self.engine.settings.read_consistency == ReadConsistency::Linearizable
    }

    /// Fails once the node has halted, after which it may serve nothing.
    #[inline]
    pub fn check_node_is_running(&self) -> Result<()> {
        Ok(self.components().view.system_shard().check_running()?)
    }

    /// Waits until a snapshot taken here would be as new as the session's settings ask.
    pub async fn before_read(&mut self) -> Attempt<()> {
        if !self.is_clustered {
            return Ok(());
        }
        // A timeout has the kind `NotLeader` too, but asking the leader would only make the client wait twice.
        match self.catch_up().await {
            Err(error) if self.has_copy() => Err(AttemptError::Failed(error)),
            caught_up => Ok(caught_up?),
        }
    }

    async fn catch_up(&mut self) -> Result<()> {
        self.check_node_is_running()?;
        self.check_ownership()?;
        if self.needs_barrier() {
            let shard = self.engine.shard().clone();
            pass_read_barrier(&mut self.engine, &shard).await?;
            self.components().accounts.refresh()?;
            self.set_passed_barrier(true);
            if shard.number() != 0 && self.check_rights().is_err() {
                // The grant may be in shard 0's log, which this barrier does not cover.
                Box::pin(self.try_catch_up_with_system_shard()).await;
            }
        }
        let oldest = max(self.seen_elsewhere, self.engine.settings.min_commit_number);
        if oldest > CommitNumber::default() && self.engine.database().commit_number() < oldest {
            Box::pin(wait_for_commit(&mut self.engine, oldest)).await?;
        }
        self.check_ownership()
    }

    /// Brings the user's rights up to date for work that does not pass the read barrier.
    pub async fn before_write(&mut self) -> Result<()> {
        if !self.is_clustered {
            return Ok(());
        }
        if !self.rights.may_write() && self.needs_barrier() {
            // A grant that this node has yet to apply must not be denied.
            Box::pin(self.try_catch_up_with_system_shard()).await;
        } else if self.engine.shard().writable_term().is_some() {
            self.components().accounts.refresh()?;
        }
        self.notice_drop();
        Ok(())
    }

    /// Makes the next check of the rights fail if another node has dropped the open transaction's database.
    #[inline]
    pub fn notice_drop(&mut self) {
        if self.engine.state() != TransactionState::Idle && self.engine.database().is_dropped() {
            self.reload_rights();
        }
    }

    /// Passes the read barrier of shard 0, which has the accounts and the list of databases.
    pub async fn catch_up_with_system_shard(&mut self) -> Result<()> {
        let system = self.components().view.system_shard().clone();
        pass_read_barrier(&mut self.engine, &system).await?;
        self.components().accounts.refresh()
    }

    /// Passes the read barrier of shard 0 if that is quick, and otherwise goes by what this node has.
    pub async fn try_catch_up_with_system_shard(&mut self) {
        let catch_up = self.registration.components.accounts.catch_up_briefly();
        if self.engine.wait_uninterruptibly(catch_up).await && self.engine.shard().number() == 0 {
            self.set_passed_barrier(true);
        }
    }

    /// Fails with [`ErrorKind::NotLeader`] if the session has no copy, or one that clients no longer use.
    pub fn check_ownership(&self) -> Result<()> {
        Ok(self.engine.database().check_ownership()?)
    }

    /// Fails unless this node leads the shard of the session's copy.
    pub fn check_is_leader(&self) -> Result<()> {
        self.check_ownership()?;
        let term = self.engine.shard().writable_term();
        term.map(drop).ok_or_else(not_leader)
    }

    pub fn locks(&mut self) -> &mut HeldLocks {
        &mut self.locks
    }

    /// The term in which this node leads the session's database. Fails if it does not lead.
    pub fn leader_term(&self) -> Result<LeaderTerm> {
        self.check_ownership()?;
        let shard = self.engine.shard();
        Ok(LeaderTerm {
            database: self.engine.database().database_id(),
            shard: shard.number(),
            term: shard.writable_term().ok_or_else(not_leader)?,
        })
    }

    /// Fails if the session has advisory locks from a leadership that is over, since others may hold them now.
    #[inline]
    pub fn check_locks(&self) -> Result<()> {
        match self.locks.leader_term() {
            Some(granted) if self.leader_term().ok() != Some(granted) => {
                Err(Error::new(ErrorKind::SessionLost, LOCKS_LOST))
            }
            _ => Ok(()),
        }
    }

    /// Passes the read barrier now, whatever the session's settings.
    pub async fn confirm_leadership(&mut self) -> Result<()> {
        if self.is_clustered {
            let shard = self.engine.shard().clone();
            pass_read_barrier(&mut self.engine, &shard).await?;
        }
        Ok(())
    }

    pub async fn describe(&mut self, statement: &Statement) -> Result<Arc<Description>> {
        self.check_rights()?;
        if let Some(command) = statement.command()? {
            return commands::describe(command, &self.components().commands);
        }
        let described = self.engine.describe(statement).await;
        self.confirm_drop(described).await
    }

    pub async fn query_schema(&mut self, sql: &str, parameters: &Values) -> Result<Vec<Values>> {
        self.engine.wait_for_own_schema().await?;
        self.check_rights()?;
        let rows = self.engine.query_schema(sql, parameters);
        self.confirm_drop(rows).await
    }

    /// Gives `None` in place of an error, which might reveal a drop that is not durable.
    pub fn read_schema(&mut self, sql: &str, parameters: &Values) -> Option<Vec<Values>> {
        self.check_rights().ok()?;
        self.engine.read_schema(sql, parameters).ok()
    }

    /// The caller must have committed an implicit transaction that the statement [ends](commands::ends_implicit_transaction).
    pub async fn execute(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        scope: Scope,
    ) -> Result<Cursor> {
        if statement.verb() != Verb::Rollback {
            self.enforce_rights()?;
            self.check_locks()?;
        }
        if let Some(command) = statement.command()? {
            return Box::pin(self.run_command(command, parameters)).await;
        }
        match self.engine.execute(statement, parameters, scope).await {
            Err(error) => Err(Box::pin(confirm_drop(self.engine.database(), error)).await),
            started => started,
        }
    }

    async fn run_command(&mut self, command: &Command, parameters: &Values) -> Result<Cursor> {
        self.engine.check_not_aborted()?;
        let commands = &self.registration.components.commands;
        let description = commands::describe(command, commands)?;
        let context = commands::Context {
            commands,
            engine: &mut self.engine,
            identity: &mut self.identity,
            session_id: self.meter.session_id(),
            saved_settings: &mut self.saved_settings,
        };
        let rows = commands::run(command, context, parameters).await?;
        self.engine.reply(description, rows)
    }

    /// Holds back an error that reveals a drop of the database until that drop is durable.
    pub async fn confirm_drop<T>(&mut self, outcome: Result<T>) -> Result<T> {
        match outcome {
            Err(error) => Err(Box::pin(confirm_drop(self.engine.database(), error)).await),
            success => success,
        }
    }

    #[inline]
    pub fn next_row(&mut self, cursor: &Cursor) -> Result<Option<Row<'_>>> {
        // Outside a transaction the statement may have committed, and an error would deny that.
        if self.engine.state() != TransactionState::Idle {
            self.enforce_rights()?;
        }
        let row = self.engine.next_row(cursor);
        row.inspect_err(|error| self.meter.record_error(error))
    }

    #[inline]
    pub fn finish(&mut self, cursor: Cursor) -> Completion {
        self.meter.cursor_closed(&cursor);
        self.engine.finish(cursor)
    }

    #[inline]
    pub fn commit_implicit(&mut self) -> Result<()> {
        if self.engine.state() != TransactionState::Implicit {
            return Ok(());
        }
        self.enforce_rights()?;
        self.check_locks()?;
        self.engine.commit_implicit().inspect_err(|error| {
            // The error reveals a drop of the database, which may not be durable yet.
            if error.kind() == ErrorKind::UnknownDatabase {
                self.extra_receipt = self.engine.database().tip_receipt().map(ReceiptSet::from);
            }
        })
    }

    /// Gives what the session's settings go back to, with the settings that are in force.
    #[inline]
    pub fn settings(&mut self) -> (&mut SavedSettings, &mut engine::Settings) {
        (&mut self.saved_settings, &mut self.engine.settings)
    }

    /// Makes the next replies wait for `receipt`, which covers work that was done for this session elsewhere.
    pub fn hold_replies_for(&mut self, receipt: ReceiptSet) {
        self.extra_receipt = Some(receipt);
    }

    #[inline]
    pub fn take_receipt(&mut self) -> Option<ReceiptSet> {
        let receipt = (self.engine.take_receipt()).or_else(|| self.extra_receipt.take())?;
        Some(receipt.until(self.engine.commit_deadline()))
    }

    /// Call it before a wait for the client. `state` is that of the transaction, which may be on another node.
    #[inline]
    pub fn pause(&mut self, state: TransactionState) {
        self.set_passed_barrier(false);
        self.meter.pause(state);
    }

    /// Waits for the client of a session whose transaction is on this node.
    pub async fn wait_for_client<T>(&mut self, future: impl Future<Output = T>) -> Result<T> {
        self.pause(self.engine.state());
        let output = self.engine.wait_for_client(future).await;
        self.meter.resume();
        output
    }

    pub fn reset(&mut self) {
        self.saved_settings = SavedSettings::default();
        self.engine.reset();
        self.locks = HeldLocks::default();
    }
}
