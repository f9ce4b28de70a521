//! One client's session on one database. This file runs statements, and [`commit`] begins and ends transactions.
//!
//! A session holds as little as it can, for as short a time as it can:
//!
//! | It holds       | From                                   | Until                              |
//! |----------------|----------------------------------------|------------------------------------|
//! | a connection   | a statement                            | its end, or its transaction's      |
//! | a pin          | the first read or write                | the same                           |
//! | the write lock | the first write, or `BEGIN IMMEDIATE`  | SQLite's commit, before the sync   |
//!
//! `BEGIN CONCURRENT` takes the write lock only at its commit. [`transaction`] draws the states.
//!
//! A statement goes through [`Session::execute`], then `run`, which does all the waiting, `start`, which calls SQLite,
//! and `conclude`, which opens the cursor and commits if no transaction is open.

mod commit;
mod cursors;
mod history;
mod lease;
mod pending;
mod replay;
mod reservation;
mod settings;
mod timers;
mod transaction;

use std::sync::Arc;
use std::time::Duration;

use dolerite_platform::clock;
use dolerite_store::{CommitNumber, RequestId};
use futures_lite::future::yield_now;
use serde::{Deserialize, Serialize};

use crate::authorizer::Precondition;
use crate::connection::{Connection, TransactionCommand};
use crate::control::Queueing;
use crate::database::Database;
use crate::inputs::Mark;
use crate::scratch::Scratch;
use crate::slots::SlotHolder;
use crate::statement_cache::Compiled;
use crate::view::Pin;
use crate::{
    Column, Control, Description, Engine, Error, ErrorKind, Limits, Result, Row, Spool, SqlThread,
    Statement, Value, Values, Verb,
};
pub use commit::{Handoff, SessionState};
pub use cursors::{Completion, Cursor};
use cursors::{Cursors, Source};
use lease::Lease;
use pending::PendingCommits;
use reservation::LockReservation;
pub use settings::{ReadConsistency, Settings};
use timers::{Timers, deadline_after};
pub use transaction::TransactionState;
use transaction::{Block, Transaction};

/// How long a statement waits for damaged pages to be repaired.
const REPAIR_WAIT: Duration = Duration::from_secs(5);

/// Each of these gives 0 in a session that has no temporary objects and no attached databases.
const TEMP_OBJECT_QUERIES: [&str; 4] = [
    "SELECT count(*) FROM temp.sqlite_schema",
    "SELECT count(*) FROM pragma_database_list WHERE seq > 1",
    "PRAGMA temp.user_version",
    "PRAGMA temp.application_id",
];

/// What a statement belongs to when no transaction is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    /// The statement is a transaction of its own.
    Alone,
    /// The statement opens an implicit transaction, which lasts until [`Session::commit_batch`]. With `writes`, a
    /// later statement is known to write, so the session takes the write lock now and cannot meet a conflict.
    Batch { writes: bool },
}

/// A statement that has taken its first step, and the source of its rows.
type Started = (Arc<Description>, Source);

/// Dropping a session rolls its transaction back.
pub struct Session {
    pub settings: Settings,
    /// Logged with the next commit, so that the node which sent the request can learn its outcome.
    pub request: Option<RequestId>,
    /// The server's own sessions are exempt from the limits that are meant for clients.
    is_for_client: bool,
    is_allowed_to_write: bool,
    reports_row_ids: bool,
    transaction: Transaction,
    lease: Lease,
    cursors: Cursors,
    pending: PendingCommits,
    reservation: LockReservation,
    timers: Timers,
}

impl Session {
    pub(crate) fn new(database: Arc<Database>, loop_index: usize, control: Arc<Control>) -> Self {
        Self {
            settings: Settings::new(&database.limits, false),
            request: None,
            is_for_client: false,
            is_allowed_to_write: true,
            reports_row_ids: false,
            transaction: Transaction::default(),
            cursors: Cursors::new(&database.limits),
            lease: Lease::new(database, loop_index, control),
            pending: PendingCommits::default(),
            reservation: LockReservation::default(),
            timers: Timers::default(),
        }
    }

    /// A detached session that has this one's settings, and is cancelled and stopped with it.
    pub fn detached_delegate(&self, first_shard: &Engine) -> Self {
        let database =
            first_shard.placeholder(self.database().database_id(), self.database().name());
        let mut delegate = Self::new(database, self.loop_index(), self.control().clone());
        delegate.settings = self.settings;
        delegate
    }

    #[deprecated = "use detached_delegate"]
    pub fn delegate(&self, first_shard: &Engine, _: &Arc<dolerite_store::Database>) -> Self {
        self.detached_delegate(first_shard)
    }

    pub fn database(&self) -> &Arc<dolerite_store::Database> {
        &self.lease.database().store
    }

    pub fn shard(&self) -> &Arc<dolerite_store::Shard> {
        &self.lease.database().shard
    }

    fn limits(&self) -> &Limits {
        &self.lease.database().limits
    }

    pub fn loop_index(&self) -> usize {
        self.lease.loop_index()
    }

    pub fn control(&self) -> &Arc<Control> {
        self.lease.control()
    }

    /// Call it when a request arrives, because a cancel that found the session idle is not meant for that request.
    #[inline]
    pub fn clear_cancel(&self) {
        self.control().clear_cancel();
    }

    pub fn default_settings(&self) -> Settings {
        Settings::new(self.limits(), self.is_for_client)
    }

    /// Gives a new session the default `statement_timeout`, and makes its slow statements queue for slots.
    pub fn apply_client_limits(&mut self) {
        self.is_for_client = true;
        self.settings = self.default_settings();
    }

    /// Without this right the session never gets the write lock, so no statement of any kind can write.
    pub fn allow_writes(&mut self, may_write: bool) {
        self.is_allowed_to_write = may_write;
    }

    /// Declares that the protocol sends the last row id with each result, so a replay must give the same ones.
    pub fn report_row_ids(&mut self) {
        self.reports_row_ids = true;
    }

    /// Rolls back, and forgets settings, pragmas and temporary objects.
    pub fn reset(&mut self) {
        self.rollback();
        self.lease.reset();
        self.settings = self.default_settings();
    }
}

/// Snapshots.
impl Session {
    /// Whether the session has chosen its snapshot already.
    pub fn is_pinned(&self) -> bool {
        self.lease.is_pinned()
    }

    /// Whether `statement` would choose a snapshot, and neither take the write lock nor keep the snapshot that it has.
    #[inline]
    pub fn would_read(&self, statement: &Statement, scope: Scope) -> bool {
        if statement.verb().controls_transaction()
            || self.transaction.check_accepts(statement).is_err()
        {
            return false;
        }
        // Outside a transaction an unfinished result is closed first, and its snapshot goes with it.
        let has_snapshot =
            self.is_pinned() && self.transaction.is_open() || self.transaction.past().is_some();
        !has_snapshot && !self.starts_with_lock(statement, scope == Scope::Batch { writes: true })
    }

    /// The commit that the session is reading, or would read now.
    pub async fn commit_number(&mut self) -> Result<CommitNumber> {
        self.start_clock();
        if let Some(past) = self.transaction.past() {
            return Ok(past.database().commit_number());
        }
        if !self.transaction.holds_lock()
            && let Some(snapshot) = self.lease.pinned_commit()
        {
            return Ok(snapshot);
        }
        self.pass_read_barrier().await?;
        Ok(self.database().commit_number())
    }

    /// The cookie of the schema that the open transaction sees. `None` if it has no snapshot, or has changed the schema.
    pub fn pinned_schema(&self) -> Option<u32> {
        self.lease
            .get()
            .filter(|connection| connection.is_pinned())?
            .shared_schema()
    }

    /// The cookie of the durable schema. The session must have no transaction open.
    pub fn durable_schema(&mut self) -> Option<u32> {
        let cookie = self
            .lease
            .pin(Pin::Snapshot)
            .ok()
            .and_then(|()| self.pinned_schema());
        self.release_unused();
        cookie
    }

    /// Records the pages that are read from now on, in a transaction that has read and never writes. For such a
    /// transaction SQLite asks the VFS for every page but the first, whether or not it has the page cached.
    pub fn trace_reads(&mut self) {
        self.lease.connection().view_mut().trace = Some(Vec::with_capacity(8));
    }

    pub fn take_trace(&mut self) -> Vec<u32> {
        let trace = self.lease.connection().view_mut().trace.take();
        trace.expect("the transaction is still open")
    }

    /// Gives up the pin and the connection, unless a statement or the transaction still needs them.
    fn release_unused(&mut self) {
        if !self.transaction.holds_lock() && !self.cursors.any_running() {
            self.lease.release_unused();
        }
    }
}

/// Statements.
impl Session {
    /// Compiles `statement` without running it.
    pub async fn describe(&mut self, statement: &Statement) -> Result<Arc<Description>> {
        if statement.verb().controls_transaction() {
            return Ok(Arc::new(Description {
                read_only: true,
                ..Description::default()
            }));
        }
        self.start_clock();
        if !self.is_pinned() && self.pending.blocks_describe() {
            self.pass_read_barrier().await?;
        }
        let description = self.compile(statement).map(|compiled| {
            let description = compiled.description.clone();
            self.lease.connection().recycle(compiled);
            description
        });
        self.release_unused();
        description
    }

    /// Runs a small query of the catalog, which does not count as a read by the transaction.
    pub fn peek(&mut self, sql: &str, parameters: &Values) -> Result<Vec<Values>> {
        let set_aside = self.lease.set_aside_unpinned();
        let rows = self.compile(&Statement::new(sql)).and_then(|compiled| {
            assert!(compiled.description.read_only, "{sql} is not a query");
            self.lease.connection().collect_rows(compiled, parameters)
        });
        self.release_unused();
        if self.lease.get().is_none() {
            self.lease.put_back(set_aside);
        }
        if let Err(error) = &rows
            && self.has_ended_in_sqlite()
        {
            self.abort(error.clone());
        }
        rows
    }

    /// Whether the session has temporary objects or attached databases, which cannot move to another node. Objects
    /// that the open transaction has dropped still count, since a rollback would bring them back.
    pub fn has_temp_objects(&mut self) -> bool {
        if !self
            .lease
            .get()
            .is_some_and(|connection| connection.has_had_temp_objects())
        {
            return false;
        }
        if self.lease.connection().handle.has_written_temp() {
            return true;
        }
        self.start_clock();
        TEMP_OBJECT_QUERIES.iter().any(|sql| {
            let rows = self.peek(sql, &Values::new());
            !rows.is_ok_and(|rows| rows[0].get(0) == Value::Integer(0))
        })
    }

    /// Runs `statement` up to its first row. A write runs to its end, and commits if no transaction is open.
    /// An error leaves an open transaction as SQLite leaves it.
    pub async fn execute(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        scope: Scope,
    ) -> Result<Cursor> {
        self.start_clock();
        if statement.verb() != Verb::Rollback {
            self.admit(statement)?;
        }
        match statement.verb() {
            Verb::Begin => self.execute_begin(statement.begin()).await?,
            Verb::Commit => self.execute_commit().await?,
            Verb::Rollback => self.execute_rollback()?,
            _ => {
                let is_alone = !self.transaction.is_open() && scope == Scope::Alone;
                return match self.run(statement, parameters, scope).await {
                    Err(error) if is_alone && error.kind() == ErrorKind::DamagedPage => {
                        Box::pin(self.run_after_repair(statement, parameters, error)).await
                    }
                    outcome => outcome,
                };
            }
        }
        Ok(self.open_cursor(Arc::default(), Source::Done, 0))
    }

    #[inline]
    fn admit(&mut self, statement: &Statement) -> Result<()> {
        if let Err(error) = self.transaction.check_accepts(statement) {
            if statement.verb() == Verb::Commit {
                self.rollback();
            }
            return Err(error);
        }
        self.control().check()?;
        if !self.transaction.is_open() && self.cursors.any_running() {
            // An unfinished result would keep the new statement on its old snapshot.
            self.end_transaction()?;
        }
        Ok(())
    }

    /// An autocommit statement that has met a damaged page has done nothing, so it can wait for the repair.
    #[cold]
    async fn run_after_repair(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        mut error: Error,
    ) -> Result<Cursor> {
        let limit = clock::now() + REPAIR_WAIT;
        loop {
            let repair = self.database().repair_attempt();
            if let Some(repair) = &repair {
                self.wait(repair.durable(), Some(limit))
                    .await?
                    .ok_or(error)??;
            }
            // The statement runs again even if no repair is under way, since one may have ended just now.
            error = match self.run(statement, parameters, Scope::Alone).await {
                Err(error) if error.kind() == ErrorKind::DamagedPage => error,
                outcome => return outcome,
            };
            if repair.is_none() || clock::now() >= limit {
                return Err(error);
            }
        }
    }

    async fn run(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        scope: Scope,
    ) -> Result<Cursor> {
        let will_write = self.enter_scope(statement, scope)?;
        if statement.creates_temp_object() {
            self.check_may_create_temp_object()?;
        }
        let mut needs_lock = self.starts_with_lock(statement, will_write);
        if !needs_lock && self.is_first_on_snapshot(statement) {
            self.start_history();
            if let Some(timeout) = self.reservation.begin_attempt(statement) {
                Box::pin(self.reserve_lock(timeout)).await?;
            }
        }
        loop {
            if needs_lock && !self.transaction.holds_lock() {
                self.lock_for_writing().await?;
            } else if self.pending.read_barrier().is_some() && !self.is_pinned() {
                self.pass_read_barrier().await?;
            }
            let mut started = match self.slot_to_wait_for(statement) {
                None => self.start(statement, parameters, None),
                Some(slot) => Box::pin(self.start_with_slot(statement, parameters, slot)).await,
            };
            while let Some(slot) = self.take_slot_request() {
                started = Box::pin(self.start_with_slot(statement, parameters, slot)).await;
            }
            // Invariant 2 of the crate. SQLite asks for its lock before it changes anything, so it can start again.
            needs_lock =
                self.lease.take_lock_request() && started.is_err() && !self.has_ended_in_sqlite();
            if !needs_lock {
                let result = self.conclude(statement, started);
                self.record_execute(statement, parameters, &result);
                return result;
            }
            self.lease.load_counters();
            self.after_statement()?;
        }
    }

    /// Whether to take the write lock before SQLite asks for it.
    #[inline]
    fn starts_with_lock(&self, statement: &Statement, will_write: bool) -> bool {
        let is_write = if self.lease.is_dedicated() || statement.creates_temp_object() {
            // With temporary tables around, only SQLite knows whether a write is to the database.
            will_write && self.lease.database().check_is_leader().is_ok()
        } else {
            will_write || statement.may_write()
        };
        is_write && self.may_write() && !self.transaction.is_concurrent()
    }

    /// A session that may later write from its temporary objects has to create them on the leader.
    #[cold]
    fn check_may_create_temp_object(&mut self) -> Result<()> {
        let is_local = self.settings.read_consistency == ReadConsistency::Local;
        match self.lease.database().check_is_leader() {
            Err(_) if is_local || !self.may_write() || self.has_temp_objects() => Ok(()),
            checked => checked,
        }
    }

    fn start_clock(&mut self) {
        self.timers
            .set_deadline(deadline_after(self.settings.statement_timeout));
        self.timers.end_silence();
    }

    fn prepare_connection(&mut self) -> Result<&mut Connection> {
        let pin = if self.transaction.is_concurrent() {
            Pin::Private
        } else {
            Pin::Snapshot
        };
        self.lease.prepare(pin, self.timers.deadline())
    }

    fn compile(&mut self, statement: &Statement) -> Result<Compiled> {
        self.prepare_connection()?.compile(statement)
    }

    /// Takes a statement's first step, and all the others if it writes. One that has queued brings its `slot`.
    fn start(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        slot: Option<SlotHolder>,
    ) -> Result<Started> {
        self.prepare_connection()?;
        if let Some(block) = self.transaction.block_mut() {
            let connection = self.lease.connection();
            if statement.verb() == Verb::Release && block.is_committed_by(statement) {
                block.orphan_check.run(connection)?;
            }
            if !block.is_open_in_sqlite {
                connection.run_command(TransactionCommand::Begin)?;
                block.is_open_in_sqlite = true;
            }
        }
        let _starting = SqlThread::start(statement.hash());
        let compiled = self.compile_and_bind(statement, parameters)?;
        let description = compiled.description.clone();
        let queueing = self.queueing();
        // An interrupt leaves no trace of a query, while it rolls a write's whole transaction back.
        let is_query = statement.verb() == Verb::Select && description.read_only;
        let first_step = match queueing {
            Queueing::Block if is_query => Queueing::Restart,
            queueing => queueing,
        };
        // A cursor must not keep the write lock of a statement that commits when it ends.
        let may_stream =
            description.read_only && (self.transaction.is_open() || !self.transaction.holds_lock());
        let connection = self.lease.connection();
        connection.progress().begin_statement(statement, slot);
        let source = match connection.handle.step_with_slot(&compiled.key, first_step) {
            Ok(true) if may_stream => {
                return Ok((
                    description,
                    Source::Running {
                        compiled,
                        has_row: true,
                    },
                ));
            }
            Ok(true) => self
                .cursors
                .spool_write(connection, &compiled, queueing)
                .map(Source::Spooled),
            Ok(false) => Ok(Source::Done),
            Err(error) => Err(error),
        };
        self.lease.retire(compiled);
        Ok((description, source?))
    }

    #[inline]
    fn compile_and_bind(&mut self, statement: &Statement, parameters: &Values) -> Result<Compiled> {
        let input_limit = match self.transaction.recording() {
            Some(_) => self.limits().max_replay_size,
            None => 0,
        };
        let connection = self.lease.connection();
        connection.inputs().begin_statement(input_limit);
        let compiled = connection.compile(statement)?;
        let mut ready = connection.bind(&compiled, parameters);
        if let Some(precondition) = &compiled.precondition {
            ready = ready.and_then(|()| self.establish(precondition));
        }
        if let Err(error) = ready {
            self.lease.connection().recycle(compiled);
            return Err(error);
        }
        Ok(compiled)
    }

    #[cold]
    fn establish(&mut self, precondition: &Precondition) -> Result<()> {
        match precondition {
            // The VFS is about to refuse the statement, with the error that the client should get.
            Precondition::KeepChildRows { table, .. }
                if table.schema == "main" && !self.may_write() =>
            {
                Ok(())
            }
            Precondition::KeepChildRows {
                table,
                needs_keys_off,
            } => {
                let check = self
                    .transaction
                    .block_mut()
                    .map(|block| &mut block.orphan_check);
                let connection = self.lease.connection();
                if table.check_drop(connection, check)? || *needs_keys_off {
                    // The next statement gets the session's own setting back.
                    connection.set_foreign_keys(false);
                }
                Ok(())
            }
            Precondition::FreshTextIndexes => self.lease.connection().refresh_text_indexes(),
        }
    }

    /// Catches up with what a started statement did to the session, and opens its cursor.
    fn conclude(&mut self, statement: &Statement, started: Result<Started>) -> Result<Cursor> {
        let verb = statement.verb();
        if verb != Verb::Select
            && let Some(connection) = self.lease.get_mut()
        {
            connection.track_schema(verb);
            self.lease.save_counters();
        }
        let changes = if verb.changes_rows() {
            self.lease.counters().changes as u64
        } else {
            0
        };
        let (description, source) = started.map_err(|error| self.after_failure(error))?;
        if let Source::Running { .. } = source {
            return Ok(self.open_cursor(description, source, 0));
        }
        if let Some(block) = self.transaction.block_mut() {
            block.track_savepoints(statement);
        } else if self.lease.in_transaction() {
            self.transaction
                .begin(Block::of_savepoint(statement), false);
            if !self.transaction.holds_lock() && self.may_write() {
                self.start_history();
            }
        }
        self.after_statement()?;
        Ok(self.open_cursor(description, source, changes))
    }
}

/// The cap on slow statements, which [`crate::slots`] describes.
impl Session {
    /// The holder of the write lock never queues, since the database's other writers would wait with it.
    fn queueing(&self) -> Queueing {
        if self.is_for_client && !self.transaction.holds_lock() {
            Queueing::Block
        } else {
            Queueing::Exempt
        }
    }

    /// `Some` if the statement should queue before it starts.
    fn slot_to_wait_for(&self, statement: &Statement) -> Option<SlotHolder> {
        if statement.verb() != Verb::Select || self.queueing() != Queueing::Block {
            return None;
        }
        SlotHolder::if_flooding(statement.hash())
    }

    /// `Some` if the statement was interrupted because no slot was free, and can be started again.
    fn take_slot_request(&mut self) -> Option<SlotHolder> {
        let slot = self.lease.get_mut()?.progress().take_slot_request();
        slot.filter(|_| !self.has_ended_in_sqlite())
    }

    /// Queues, and starts the statement. Outside a transaction it waits without a connection or a snapshot.
    async fn start_with_slot(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        mut slot: SlotHolder,
    ) -> Result<Started> {
        if let Some(connection) = self.lease.get_mut() {
            connection.inputs().forget_statement();
        }
        self.after_statement()?;
        let control = self.control().clone();
        let mut check_age = |now| match self.lease.pinned() {
            Some(connection) => connection.check_age(now, Duration::ZERO),
            None => Ok(()),
        };
        while slot.must_queue() {
            slot.queue(&control, self.timers.deadline(), &mut check_age)
                .await?;
            // A task that another has woken runs next, which would put one slow statement after another ahead
            // of the event loop's other clients.
            yield_now().await;
        }
        self.start(statement, parameters, Some(slot))
    }
}

/// Cursors.
impl Session {
    #[inline]
    fn open_cursor(
        &mut self,
        description: Arc<Description>,
        source: Source,
        changes: u64,
    ) -> Cursor {
        let completion = Completion {
            changes,
            last_insert_rowid: self.lease.counters().last_insert_rowid,
        };
        self.cursors.open(description, source, completion)
    }

    pub fn spool(&self) -> Box<Spool> {
        Box::new(Spool::new(Scratch::new(
            self.database().clone(),
            self.limits().max_temp_size,
        )))
    }

    /// Opens a cursor over rows that the server has made, and not SQLite.
    pub fn reply(
        &mut self,
        description: Arc<Description>,
        rows: impl IntoIterator<Item = Values>,
    ) -> Result<Cursor> {
        let mut spool = self.spool();
        for row in rows {
            spool.push(Row::from(&row))?;
        }
        Ok(self.open_cursor(description, Source::Spooled(spool), 0))
    }

    /// Opens a cursor over the result of a statement that ran on another node.
    pub fn relay(
        &mut self,
        columns: Arc<[Column]>,
        rows: Option<Box<Spool>>,
        changes: u64,
    ) -> Cursor {
        let description = Arc::new(Description {
            columns,
            ..Description::default()
        });
        self.open_cursor(description, Ok(rows).into(), changes)
    }

    /// Whether the client has had all the rows that have been relayed so far.
    pub fn is_exhausted(&self, cursor: &Cursor) -> bool {
        match self.cursors.source(cursor) {
            Source::Spooled(spool) => spool.is_exhausted(),
            _ => true,
        }
    }

    /// Gives a relayed result its next rows, or its end.
    pub fn refill(&mut self, cursor: &Cursor, rows: Result<Option<Box<Spool>>>) {
        self.cursors
            .set_source(cursor, rows.into(), &mut self.lease);
    }

    pub fn columns(&self, cursor: &Cursor) -> &Arc<[Column]> {
        &self.cursors.description(cursor).columns
    }

    #[inline]
    pub fn next_row(&mut self, cursor: &Cursor) -> Result<Option<Row<'_>>> {
        self.timers.end_silence();
        let queueing = self.queueing();
        let stepped = self.cursors.step(cursor, &mut self.lease, queueing);
        if !matches!(stepped, Ok(true)) {
            self.stop_statement(cursor, stepped.err());
        }
        let history = self
            .transaction
            .recording()
            .filter(|_| self.cursors.is_recorded(cursor));
        let row = self.cursors.row(cursor, &self.lease);
        if let Some(history) = history {
            history.add_fetch(cursor.0, &row, input_mark(&self.lease));
        }
        row
    }

    /// Closes a result, whether or not it has been read to its end.
    #[inline]
    pub fn finish(&mut self, cursor: Cursor) -> Completion {
        if let Source::Running { .. } = self.cursors.source(&cursor) {
            let kind = self.state();
            self.stop_statement(&cursor, None);
            if let Source::Failed(error) = self.cursors.source(&cursor) {
                self.abort_with(error.clone(), kind);
            }
        }
        self.record_finish(&cursor);
        self.cursors.close(cursor)
    }

    #[inline]
    fn stop_statement(&mut self, cursor: &Cursor, error: Option<Error>) {
        self.cursors
            .set_source(cursor, Source::Done, &mut self.lease);
        let error = match error {
            Some(_) if self.lease.take_lock_request() => {
                let message =
                    "this query began to write after its first row; run it after BEGIN IMMEDIATE";
                Some(self.after_failure(Error::new(ErrorKind::ReadOnly, message)))
            }
            Some(error) => Some(self.after_failure(error)),
            None => self.after_statement().err(),
        };
        if let Some(error) = error {
            self.refill(cursor, Err(error));
        }
    }

    /// Reads every running statement to its end, so that the client can go on without the snapshot.
    fn spool_running(&mut self) -> Result<()> {
        for cursor in self.cursors.running() {
            let mut spool = self.spool();
            let mut fill = || {
                while let Some(row) = self.next_row(&cursor)? {
                    spool.push(row)?;
                }
                Ok(())
            };
            let filled = fill();
            self.record_finish(&cursor);
            self.refill(&cursor, filled.clone().map(|()| Some(spool)));
            filled?;
        }
        Ok(())
    }
}

/// The history of a transaction on a snapshot.
impl Session {
    /// Whether `statement` begins a transaction that reads a snapshot and may go on to write.
    fn is_first_on_snapshot(&self, statement: &Statement) -> bool {
        let is_first = match self.transaction.block() {
            Some(block) => !block.is_open_in_sqlite,
            None => statement.verb() == Verb::Savepoint,
        };
        is_first && !self.transaction.holds_lock() && self.may_write()
    }

    /// Does nothing for a `SAVEPOINT` that has yet to open its transaction.
    fn start_history(&mut self) {
        if self.transaction.is_open() {
            let limit = self.limits().max_replay_size;
            self.transaction
                .new_history()
                .start(self.lease.variables(), limit);
            self.cursors.clear_recorded();
        }
    }

    #[inline]
    fn record_execute(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        result: &Result<Cursor>,
    ) {
        if let Some(history) = self.transaction.recording() {
            if let Ok(cursor) = result {
                self.cursors.set_recorded(cursor, true);
            }
            let result = result
                .as_ref()
                .map(|cursor| (cursor.0, self.cursors.description(cursor)));
            history.add_execute(statement, parameters, result, input_mark(&self.lease));
        }
    }

    #[inline]
    fn record_finish(&mut self, cursor: &Cursor) {
        if self.cursors.is_recorded(cursor) {
            self.cursors.set_recorded(cursor, false);
            let completion = self.as_reported(self.cursors.completion(cursor));
            if let Some(history) = self.transaction.recording() {
                history.add_finish(cursor.0, completion, input_mark(&self.lease));
            }
        }
    }

    /// The part of `completion` that the protocol sends to the client.
    fn as_reported(&self, mut completion: Completion) -> Completion {
        if !self.reports_row_ids {
            completion.last_insert_rowid = 0;
        }
        completion
    }
}

fn input_mark(lease: &Lease) -> Mark {
    lease.get().map_or_else(Mark::default, |connection| {
        connection.handle.context().inputs.mark()
    })
}

impl Drop for Session {
    fn drop(&mut self) {
        self.rollback();
    }
}
