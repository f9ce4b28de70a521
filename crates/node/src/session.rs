//! A client's session: the engine's, with its user's rights and the server's own commands in front of it.

use std::sync::Arc;

use crate::accounts::Access;
use crate::catalog::confirm_drop;
use crate::commands::settings::SavedSettings;
use crate::commands::{Command, check_may_commit_for, ends_batch};
use crate::error::denied;
use crate::monitor::{Meter, Origin};
use crate::old_routing::*;
use crate::routing::{Call, Route};
use crate::{
    CancelKey, Column, Completion, Cursor, Description, Error, ErrorKind, Hangup, Identity, Node,
    Receipt, Result, Row, Scope, Statement, TransactionState, Values, Verb,
};

/// Dropping it rolls back. [`dolerite_engine::Session`] describes the methods that pass straight on.
pub struct Session {
    pub(crate) engine: dolerite_engine::Session,
    /// What to go back to when the transaction ends, after `SET LOCAL`.
    pub(crate) saved_settings: SavedSettings,
    pub(crate) identity: Identity,
    /// The user's rights to this database, as of `rights_version` of the accounts.
    pub(crate) rights: Result<Access>,
    rights_version: u64,
    /// The right to write was lost during a transaction, which may have the turn already.
    must_roll_back: bool,
    /// For a drop that a failed commit has revealed, or what a transaction on another node has seen.
    pub(crate) receipt: Option<Receipt>,
    /// `None` on a single node.
    pub(crate) route: Option<Box<Route>>,
    /// Found when the session first uses it.
    pub(crate) cache: Option<Arc<dolerite_services::cache::Cache>>,
    pub(crate) meter: Meter,
    /// After `engine`, so that the session is counted until it has rolled back.
    registration: Registration,
}

struct Registration {
    node: Arc<Node>,
    /// `None` for a session that works for another.
    key: Option<CancelKey>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.key.inspect(|&key| self.node.clients.remove(key));
    }
}

impl Session {
    pub(crate) fn new(
        node: Arc<Node>,
        identity: Identity,
        engine: dolerite_engine::Session,
    ) -> Result<Self> {
        let mut session = Self::unchecked(node, identity, engine)?;
        session.check_rights().map(|()| session)
    }

    /// Also for a user who may not use the database.
    pub(crate) fn unchecked(
        node: Arc<Node>,
        identity: Identity,
        mut engine: dolerite_engine::Session,
    ) -> Result<Self> {
        engine.serve_client();
        let mut session = Self::unlisted(node, identity, engine);
        let (control, activity) = (
            session.engine.control().clone(),
            session.meter.activity().clone(),
        );
        let (id, key) = session.node().clients.add_session(control, activity)?;
        session.meter.set_session_id(id);
        session.registration.key = Some(key);
        Ok(session)
    }

    /// One that is neither listed nor stopped by itself.
    pub(crate) fn unlisted(
        node: Arc<Node>,
        identity: Identity,
        engine: dolerite_engine::Session,
    ) -> Self {
        let meter = Meter::new(node.monitor.clone(), &identity, engine.database().name());
        let mut session = Self {
            engine,
            saved_settings: SavedSettings::default(),
            identity,
            rights: Ok(Access::Read),
            rights_version: 0,
            must_roll_back: false,
            receipt: None,
            route: node.router.as_ref().map(|_| Box::default()),
            cache: None,
            meter,
            registration: Registration { node, key: None },
        };
        session.look_up_rights();
        session
    }

    pub(crate) fn node(&self) -> &Arc<Node> {
        &self.registration.node
    }

    pub fn user(&self) -> &str {
        self.identity.user()
    }

    /// Fails for as long as the user may not use the database.
    #[inline]
    pub fn check_rights(&mut self) -> Result<()> {
        if self.rights_version != self.node().accounts.version() {
            self.look_up_rights();
        }
        self.rights.as_ref().map(drop).map_err(Error::clone)
    }

    /// Whether its database is known to be gone.
    pub fn is_dropped(&mut self) -> bool {
        let checked = self.find_home().and_then(|_| self.check_rights());
        checked.is_err_and(|error| error.kind() == ErrorKind::UnknownDatabase)
    }

    pub(crate) fn check_may_write(&mut self) -> Result<()> {
        self.check_rights()?;
        match self.rights {
            Ok(Access::Write) => Ok(()),
            _ => Err(denied(&format!(
                "write to database \"{}\"",
                self.database()
            ))),
        }
    }

    /// Also ends a transaction that has lost the rights it began with, and says so once.
    #[inline]
    pub(crate) fn enforce_rights(&mut self) -> Result<()> {
        let checked = self.check_rights();
        if !std::mem::take(&mut self.must_roll_back) || self.state() == TransactionState::Idle {
            return checked;
        }
        self.rollback();
        let name = self.database();
        let message = format!(
            "the transaction was rolled back: this user's rights to database \"{name}\" were revoked"
        );
        checked.and(Err(Error::new(ErrorKind::PermissionDenied, message)))
    }

    #[cold]
    pub(crate) fn look_up_rights(&mut self) {
        let (accounts, database) = (&self.registration.node.accounts, self.engine.database());
        self.rights_version = accounts.version();
        let access = accounts
            .directory()
            .access(&self.identity, database.database_id());
        let name = database.name();
        let rights = access.and_then(|access| match access {
            _ if database.is_dropped() && database.check_ownership().is_ok() => {
                Err(dolerite_store::Error::Dropped(name.to_owned()).into())
            }
            Some(access) => Ok(access),
            None => Err(denied(&format!("use database \"{name}\": it was revoked"))),
        });
        let could_write = matches!(self.rights, Ok(Access::Write));
        let may_write = matches!(rights, Ok(Access::Write));
        self.must_roll_back |= rights.is_err() || could_write && !may_write;
        self.engine.allow_writes(may_write);
        self.rights = rights;
    }

    #[cold]
    async fn confirm(&mut self, error: Error) -> Error {
        Box::pin(confirm_drop(self.engine.database(), error)).await
    }

    pub fn cancel_key(&self) -> CancelKey {
        self.registration.key.expect("a client's session is listed")
    }

    /// Stops a long statement whose client has gone.
    pub fn watch(&mut self, hangup: Hangup) {
        self.set_origin(hangup.origin);
        self.engine.control().watch_for(hangup.is_set);
    }

    /// For `SHOW SESSIONS` and the log. [`Session::watch`] does this too.
    pub fn set_origin(&self, origin: Origin) {
        self.meter.set_origin(origin);
    }

    /// For a protocol that sends the last row id with each result.
    pub fn tell_row_ids(&mut self) {
        self.engine.tell_row_ids();
    }

    pub fn database(&self) -> &str {
        self.engine.database().name()
    }

    pub async fn describe(&mut self, statement: &Statement) -> Result<Arc<Description>> {
        let described = self.describe_anywhere(statement).await;
        described.inspect_err(|error| self.meter.record_error(error))
    }

    #[inline]
    async fn describe_anywhere(&mut self, statement: &Statement) -> Result<Arc<Description>> {
        let mut is_first_try = true;
        loop {
            let described = match self.route {
                None => self.describe_here(statement).await,
                Some(_) => Box::pin(self.describe_in_cluster(statement)).await,
            };
            match described {
                Err(error) if std::mem::take(&mut is_first_try) => {
                    Box::pin(self.make_room_for_job(statement, self.state(), error)).await?;
                }
                described => return described,
            }
        }
    }

    #[inline]
    pub(crate) async fn describe_here(
        &mut self,
        statement: &Statement,
    ) -> Result<Arc<Description>> {
        self.check_rights()?;
        if let Some(command) = Command::parse(statement)? {
            return Ok(command.description(&self.node().commands));
        }
        match self.engine.describe(statement).await {
            Err(error) => Err(self.confirm(error).await),
            described => described,
        }
    }

    pub async fn execute(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        scope: Scope,
    ) -> Result<Cursor> {
        self.meter.begin_statement(statement);
        let started = self.execute_anywhere(statement, parameters, scope).await;
        if started.is_ok() {
            self.saved_settings
                .follow_savepoints(statement, &mut self.engine.settings);
        }
        if started.is_ok()
            && self.state() == TransactionState::Idle
            && statement.verb() != Verb::Rollback
        {
            self.saved_settings.commit(&self.engine.settings);
        }
        self.meter.statement_started(&started);
        started
    }

    #[inline]
    async fn execute_anywhere(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        scope: Scope,
    ) -> Result<Cursor> {
        if !self.saved_settings.is_empty() && self.state() == TransactionState::Idle {
            self.saved_settings
                .end_transaction(&mut self.engine.settings);
        }
        let (before, mut is_first_try) = (self.state(), true);
        let commits_first =
            before == TransactionState::Batch && ends_batch(statement) && self.has_written();
        if commits_first {
            check_may_commit_for(statement, scope)?;
            Box::pin(settle_batch(self)).await?;
        }
        loop {
            let started = match self.route {
                None => self.execute_here(statement, parameters, scope).await,
                Some(_) => Box::pin(self.execute_in_cluster(statement, parameters, scope)).await,
            };
            match started {
                Err(error) if commits_first => {
                    let message = format!("{error}; the statements before this one were committed");
                    return Err(Error::new(ErrorKind::OutcomeUnknown, message));
                }
                Err(error) if std::mem::take(&mut is_first_try) => {
                    Box::pin(self.make_room_for_job(statement, before, error)).await?;
                }
                started => return started,
            }
        }
    }

    #[inline]
    pub(crate) async fn execute_here(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        scope: Scope,
    ) -> Result<Cursor> {
        if statement.verb() != Verb::Rollback {
            self.enforce_rights()?;
        }
        match Command::parse(statement)? {
            Some(command) => {
                let description = command.description(&self.node().commands);
                if command.is_change() {
                    Box::pin(leave_transaction(self)).await?;
                } else if command.begins_in_past() {
                    self.engine.check_may_begin()?;
                    Box::pin(settle_batch(self)).await?;
                }
                let context = crate::commands::Context {
                    commands: &self.registration.node.commands,
                    engine: &mut self.engine,
                    identity: &mut self.identity,
                    session_id: self.meter.session_id(),
                    saved_settings: &mut self.saved_settings,
                };
                let rows = Box::pin(command.run(context, parameters)).await?;
                self.engine.reply(description, rows)
            }
            None => match self.engine.execute(statement, parameters, scope).await {
                Err(error) => Err(self.confirm(error).await),
                started => started,
            },
        }
    }

    pub fn peek(&mut self, sql: &str, parameters: &Values) -> Result<Vec<Values>> {
        self.check_rights()?;
        match self.route {
            Some(_) => self.peek_in_cluster(sql, parameters),
            None => self.engine.peek(sql, parameters),
        }
    }

    #[inline]
    pub fn columns(&self, cursor: &Cursor) -> &Arc<[Column]> {
        self.engine.columns(cursor)
    }

    /// Fails if the open transaction has lost its rights. Call it before sending rows that were read ahead.
    #[inline]
    pub fn check_may_fetch(&mut self) -> Result<()> {
        match self.state() {
            // The statement may have committed, and an error would deny that.
            TransactionState::Idle => Ok(()),
            _ => self.enforce_rights(),
        }
    }

    #[inline]
    pub fn next_row(&mut self, cursor: &Cursor) -> Result<Option<Row<'_>>> {
        self.check_may_fetch()?;
        if self.has_tails() {
            self.follow_tail(cursor);
        }
        (self.engine.next_row(cursor)).inspect_err(|error| self.meter.record_error(error))
    }

    #[inline]
    pub fn finish(&mut self, cursor: Cursor) -> Completion {
        if self.has_tails() {
            self.drop_tail(&cursor);
        }
        self.meter.cursor_closed(&cursor);
        self.engine.finish(cursor)
    }

    #[inline]
    pub async fn commit_batch(&mut self) -> Result<()> {
        let is_batch = self.state() == TransactionState::Batch;
        let committed = match self.route.is_some() && self.state() == TransactionState::Batch {
            true => Box::pin(self.on_leader(Call::CommitBatch)).await.map(drop),
            false => self.commit_batch_here(),
        };
        if is_batch && committed.is_ok() {
            self.saved_settings.commit(&self.engine.settings);
        }
        committed.inspect_err(|error| self.meter.record_error(error))
    }

    #[inline]
    pub(crate) fn commit_batch_here(&mut self) -> Result<()> {
        if self.state() != TransactionState::Batch {
            return Ok(());
        }
        self.enforce_rights()?;
        self.engine.commit_batch().inspect_err(|error| {
            if error.kind() == ErrorKind::UnknownDatabase {
                self.receipt = self.engine.database().tip_receipt().map(Receipt::from);
            }
        })
    }

    pub fn fail_transaction(&mut self) {
        if !self.has_savepoints() {
            self.rollback();
        }
        self.engine.fail_transaction();
    }

    pub fn is_failed(&self) -> bool {
        self.engine.is_failed()
    }

    pub fn abort(&mut self, reason: Error) {
        self.engine.abort_with(reason, TransactionState::Explicit);
    }

    pub fn rollback(&mut self) {
        if let Some(receipt) = self.roll_back_away() {
            self.receipt = Some(receipt);
        }
        self.engine.rollback();
    }

    #[inline]
    pub fn state(&self) -> TransactionState {
        (self.state_away()).map_or_else(|| self.engine.state(), |(state, _)| state)
    }

    pub fn has_savepoints(&self) -> bool {
        (self.state_away()).map_or_else(|| self.engine.has_savepoints(), |(_, has_any)| has_any)
    }

    /// Replies to the transaction that has just ended, and all that follow them, must stay in the server
    /// until this is durable. Go on with requests already received first, so that they share one sync.
    /// The wait for it ends with the session's `statement_timeout`.
    #[inline]
    pub fn take_receipt(&mut self) -> Option<Receipt> {
        let receipt = (self.engine.take_receipt()).or_else(|| self.receipt.take())?;
        Some(receipt.until(self.engine.commit_deadline()))
    }

    /// Every wait on the client's socket goes through here.
    pub async fn wait_for_client<T>(&mut self, future: impl Future<Output = T>) -> Result<T> {
        self.note_request();
        self.meter.pause(self.state());
        let output = self.engine.wait_for_client(future).await;
        self.meter.resume();
        self.touch_shadow();
        output
    }

    /// Every wait for a receipt goes through here, if a later transaction may be open.
    pub async fn wait_uninterruptibly<T>(&mut self, future: impl Future<Output = T>) -> T {
        self.engine.wait_uninterruptibly(future).await
    }

    #[inline]
    pub fn forget_cancel(&self) {
        self.engine.forget_cancel();
    }

    pub fn reset(&mut self) {
        // First, for the receipt of what a transaction on another node has seen.
        self.rollback();
        self.saved_settings = SavedSettings::default();
        self.forget_route();
        self.engine.reset();
    }
}

impl AsRef<Session> for Session {
    fn as_ref(&self) -> &Session {
        self
    }
}

impl AsMut<Session> for Session {
    fn as_mut(&mut self) -> &mut Session {
        self
    }
}
