//! One client's session on one database.
//!
//! A session holds as little as it can, for as short a time as it can:
//!
//! | It holds       | From                                   | Until                              |
//! |----------------|----------------------------------------|------------------------------------|
//! | a connection   | a statement                            | its end, or its transaction's      |
//! | a pin          | the first read or write                | the same                           |
//! | the write lock | the first write, or `BEGIN IMMEDIATE`  | SQLite's commit, before the sync   |
//!
//! A *pin* names the commit that the session sees, and keeps that commit's pages in memory.
//! `BEGIN CONCURRENT` takes the write lock only at its commit. [`transaction`] draws the states.
//!
//! A statement goes through [`Session::execute`], then `run`, which does all the waiting, `start`, which calls SQLite,
//! and `conclude`, which opens the cursor and commits if no transaction is open. Every transaction ends in
//! `end_transaction`, which hands SQLite's commit to the store, gives up the write lock and leaves a receipt.
//!
//! This file decides the order of those steps, and has everything that may end or abort a transaction. The parts that
//! it calls cannot reach the session, except [`replay`], which repeats a client's calls.

mod block;
mod borrowed;
mod client;
mod cursors;
mod first_step;
mod history;
mod pending;
mod recorder;
mod replay;
mod reservation;
mod settings;
mod temp_objects;
mod timers;
mod transaction;
mod transfer;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use dolerite_platform::clock;
use dolerite_store::history::PastState;
use dolerite_store::{CommitNumber, RequestId};

use crate::connection::Connection;
use crate::control::Queueing;
use crate::database::{Database, WriteLock};
use crate::scratch::Scratch;
use crate::slots::SlotHolder;
use crate::sql::statement::{Begin, RowLock};
use crate::view::{self, Pin};
use crate::{
    Column, Control, Description, Engine, Error, ErrorKind, Limits, ReceiptSet, Result, Row, Spool,
    Statement, Values, Verb,
};
use block::Block;
use borrowed::BorrowedConnection;
use client::Client;
pub use cursors::{Completion, Cursor};
use cursors::{Cursors, Source};
use first_step::Started;
use history::Status;
use pending::PendingCommits;
use recorder::Recorder;
use replay::{OpenCursors, Recording, answers_differ};
use reservation::LockReservation;
pub use settings::{ReadConsistency, Settings};
use timers::{ClientWait, LockTimeout, Timers, deadline_after};
use transaction::{PastView, Transaction, Validation};
pub use transaction::{Scope, TransactionState};
pub use transfer::{SessionState, TransactionTransfer};

/// How long a statement waits for damaged pages to be repaired.
const REPAIR_WAIT: Duration = Duration::from_secs(5);

/// Dropping a session rolls its transaction back.
pub struct Session {
    pub settings: Settings,
    /// Logged with the next commit, so that the node which sent the request can learn its outcome.
    pub request: Option<RequestId>,
    client: Client,
    transaction: Transaction,
    /// The SQLite connection that the session has from the pool, while a statement or transaction needs one.
    borrowed: BorrowedConnection,
    cursors: Cursors,
    /// The commits that the session has made or seen, and that may not be durable yet.
    pending: PendingCommits,
    /// Lets a transaction that keeps meeting conflicts take the write lock before it reads, so that it cannot starve.
    lock_reservation: LockReservation,
    timers: Timers,
}

impl Session {
    pub(crate) fn new(database: Arc<Database>, loop_index: usize, control: Arc<Control>) -> Self {
        let client = Client::internal();
        Self {
            settings: client.default_settings(&database.limits),
            request: None,
            client,
            transaction: Transaction::default(),
            cursors: Cursors::new(&database.limits),
            borrowed: BorrowedConnection::new(database, loop_index, control),
            pending: PendingCommits::default(),
            lock_reservation: LockReservation::default(),
            timers: Timers::default(),
        }
    }

    /// A [session without a copy](Engine::session_without_copy) that has this one's settings, and is cancelled and stopped with it.
    pub fn delegate_without_copy(&self, system_shard: &Engine) -> Self {
        let database =
            system_shard.placeholder(self.database().database_id(), self.database().name());
        let mut delegate = Self::new(database, self.loop_index(), self.control().clone());
        delegate.settings = self.settings;
        delegate
    }

    pub fn database(&self) -> &Arc<dolerite_store::Database> {
        &self.borrowed.database.store
    }

    pub fn shard(&self) -> &Arc<dolerite_store::Shard> {
        &self.borrowed.database.shard
    }

    fn limits(&self) -> &Limits {
        &self.borrowed.database.limits
    }

    pub fn loop_index(&self) -> usize {
        self.borrowed.loop_index
    }

    /// The handle by which other threads cancel this session's statement or stop the session.
    pub fn control(&self) -> &Arc<Control> {
        &self.borrowed.control
    }

    /// Call it when a request arrives, because a cancel that found the session idle is not meant for that request.
    #[inline]
    pub fn clear_cancel(&self) {
        self.control().clear_cancel();
    }

    pub fn default_settings(&self) -> Settings {
        self.client.default_settings(self.limits())
    }

    /// Gives a new session the default `statement_timeout`, and makes its slow statements queue for slots.
    pub fn apply_client_limits(&mut self) {
        self.client.apply_limits();
        self.settings = self.default_settings();
    }

    /// Without this right the session never gets the write lock, so no statement of any kind can write.
    pub fn allow_writes(&mut self, may_write: bool) {
        self.client.allow_writes(may_write);
    }

    /// Declares that the protocol sends the last row id with each result, so a replay must give the same ones.
    pub fn report_row_ids(&mut self) {
        self.client.report_row_ids(true);
    }

    /// Declares that the protocol says which constraint has failed, which takes some work to find out.
    pub fn name_violations(&mut self) {
        self.client.name_violations(true);
    }

    /// Rolls back, and forgets settings, pragmas and temporary objects.
    pub fn reset(&mut self) {
        self.rollback();
        self.borrowed.reset();
        self.settings = self.default_settings();
    }
}

/// Snapshots.
impl Session {
    /// Whether the session has chosen its snapshot already.
    pub fn is_pinned(&self) -> bool {
        self.borrowed.is_pinned()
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
        !has_snapshot
            && !self.starts_with_lock(statement, scope == Scope::Implicit { writes: true })
    }

    /// The commit that the session is reading, or would read now.
    pub async fn commit_number(&mut self) -> Result<CommitNumber> {
        self.start_clock();
        if let Some(past) = self.transaction.past() {
            return Ok(past.database().commit_number());
        }
        if !self.transaction.holds_lock()
            && let Some(snapshot) = self.borrowed.pinned_commit()
        {
            return Ok(snapshot);
        }
        self.wait_for_own_commits().await?;
        Ok(self.database().commit_number())
    }

    /// The cookie of the schema that the open transaction sees. `None` if it has no snapshot, or has changed the schema.
    pub fn pinned_schema(&self) -> Option<u32> {
        self.borrowed
            .get()
            .filter(|connection| connection.is_pinned())?
            .shared_schema()
    }

    /// The cookie of the durable schema. The session must have no transaction open.
    pub fn durable_schema(&mut self) -> Option<u32> {
        let cookie = self
            .borrowed
            .pin(Pin::Snapshot)
            .ok()
            .and_then(|()| self.pinned_schema());
        self.release_unused();
        cookie
    }

    /// Records the pages that are read from now on, in a transaction that has read and never writes. For such a
    /// transaction SQLite asks the VFS for every page but the first, whether or not it has the page cached.
    pub fn trace_reads(&mut self) {
        self.borrowed.connection().view_mut().trace = Some(Vec::with_capacity(8));
    }

    pub fn take_trace(&mut self) -> Vec<u32> {
        let trace = self.borrowed.connection().view_mut().trace.take();
        trace.expect("the transaction is still open")
    }

    /// Gives up the pin and the connection, unless a statement or the transaction still needs them.
    #[inline]
    fn release_unused(&mut self) {
        if !self.transaction.holds_lock() && !self.cursors.any_running() {
            self.borrowed.release_unused();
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
        self.wait_for_own_schema().await?;
        if !statement.schema_reads().is_empty() {
            self.inspect(|connection| connection.check_schema(statement, false))?;
        }
        let description = self.prepare_connection().and_then(|connection| {
            let compiled = connection.compile(statement)?;
            let description = compiled.description.clone();
            connection.recycle(compiled);
            Ok(description)
        });
        self.release_unused();
        description
    }

    /// Waits until a snapshot shows the schema that the session has made, or has met on the tip.
    pub async fn wait_for_own_schema(&mut self) -> Result<()> {
        self.start_clock();
        if !self.is_pinned() && self.pending.blocks_describe() {
            Box::pin(self.wait_for_own_commits()).await?;
        }
        Ok(())
    }

    /// Runs a small query of the catalog, which does not count as a read by the transaction.
    pub fn query_schema(&mut self, sql: &str, parameters: &Values) -> Result<Vec<Values>> {
        self.start_clock();
        self.inspect(|connection| connection.query(sql, parameters))
    }

    /// Like [`Session::query_schema`], for a query whose result depends on nothing but the schema.
    pub fn read_schema(&mut self, sql: &str, parameters: &Values) -> Result<Vec<Values>> {
        self.start_clock();
        self.inspect(|connection| connection.read_schema(sql, parameters))
    }

    /// Lets `read` run queries without their choosing the transaction's snapshot.
    fn inspect<T>(&mut self, read: impl FnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        let set_aside = self.borrowed.set_aside_unpinned();
        let found = self.prepare_connection().and_then(read);
        self.release_unused();
        if self.borrowed.get().is_none() {
            self.borrowed.put_back(set_aside);
        }
        if let Err(error) = &found
            && self.has_ended_in_sqlite()
        {
            self.abort(error.clone());
        }
        found
    }

    /// Whether the session has temporary objects or attached databases, which cannot move to another node.
    pub fn has_temp_objects(&mut self) -> bool {
        temp_objects::known(self.borrowed.get())
            .unwrap_or_else(|| temp_objects::search(|sql| self.query_schema(sql, &Values::new())))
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
                let is_alone = !self.transaction.is_open() && scope == Scope::Autocommit;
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
                self.wait(repair.wait(), Some(limit))
                    .await?
                    .ok_or(error)??;
            }
            // The statement runs again even if no repair is under way, since one may have ended just now.
            error = match self.run(statement, parameters, Scope::Autocommit).await {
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
        if !needs_lock && self.transaction.starts_with(statement) && self.may_need_replay() {
            self.recorder().start();
            if let Some(timeout) = self.lock_reservation.begin_attempt(statement) {
                Box::pin(self.reserve_lock(timeout)).await?;
            }
        }
        loop {
            if needs_lock && !self.transaction.holds_lock() {
                self.lock_for_writing(statement.row_lock()).await?;
            } else if self.pending.awaited_commit().is_some() && !self.is_pinned() {
                self.wait_for_own_commits().await?;
            }
            // Only so many slow statements may run at once, and each of them holds a *slot*.
            let mut started = match self.slot_to_wait_for(statement) {
                None => self.start(statement, parameters, None),
                Some(slot) => Box::pin(self.start_with_slot(statement, parameters, slot)).await,
            };
            while let Some(slot) = self.take_slot_request() {
                started = Box::pin(self.start_with_slot(statement, parameters, slot)).await;
            }
            // The VFS refuses a write without the write lock (invariant 2 of the crate). SQLite has then changed
            // nothing, so the statement can start again with the lock.
            needs_lock = self.borrowed.take_lock_request()
                && started.is_err()
                && !self.has_ended_in_sqlite();
            if !needs_lock {
                let result = self.conclude(statement, started);
                match &result {
                    // The client never hears of this error, so it has no place in the history.
                    Err(error) if error.kind() == ErrorKind::SchemaChanged => {
                        self.pending.expect_new_schema();
                    }
                    _ => self.recorder().execute(statement, parameters, &result),
                }
                return result;
            }
            self.borrowed.load_counters();
            self.after_statement()?;
        }
    }

    /// Whether to take the write lock before SQLite asks for it.
    #[inline]
    fn starts_with_lock(&self, statement: &Statement, will_write: bool) -> bool {
        if statement.row_lock().is_some() && !self.transaction.is_concurrent() {
            return true;
        }
        let is_write = if self.borrowed.is_dedicated() || statement.creates_temp_object() {
            // With temporary tables around, only SQLite knows whether a write is to the database.
            will_write && self.borrowed.database.check_is_leader().is_ok()
        } else {
            will_write || statement.may_write()
        };
        is_write && self.may_write() && !self.transaction.is_concurrent()
    }

    /// A session that may later write from its temporary objects has to create them on the leader.
    #[cold]
    fn check_may_create_temp_object(&mut self) -> Result<()> {
        let is_local = self.settings.read_consistency == ReadConsistency::Local;
        match self.borrowed.database.check_is_leader() {
            Err(_) if is_local || !self.may_write() => Ok(()),
            // The search for objects aborts the transaction if it fails badly enough.
            Err(_) if self.has_temp_objects() => self.check_not_aborted(),
            checked => checked,
        }
    }

    #[inline]
    fn start_clock(&mut self) {
        self.timers.deadline = deadline_after(self.settings.statement_timeout);
        self.timers.end_silence();
    }

    fn prepare_connection(&mut self) -> Result<&mut Connection> {
        self.borrowed
            .prepare(self.transaction.pin(), self.timers.deadline)
    }

    /// Takes a statement's first step, and all the others if it writes. One that has queued brings its `slot`.
    fn start(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        slot: Option<SlotHolder>,
    ) -> Result<Started> {
        self.prepare_connection()?;
        first_step::take(
            statement,
            parameters,
            slot,
            &self.client,
            &mut self.transaction,
            &mut self.borrowed,
            &mut self.cursors,
        )
    }

    /// Updates the session's state after SQLite has started a statement, and opens its cursor.
    fn conclude(&mut self, statement: &Statement, started: Result<Started>) -> Result<Cursor> {
        let changes = self.borrowed.track_statement(statement.verb());
        let (description, source) = started.map_err(|error| self.after_failure(error))?;
        if let Source::Running { .. } = source {
            return Ok(self.open_cursor(description, source, 0));
        }
        // A transaction block is what `BEGIN` opens, with its modes and savepoints.
        if let Some(block) = self.transaction.block_mut() {
            block.track_savepoints(statement);
        } else if self.borrowed.in_transaction() {
            self.transaction
                .begin(Block::of_savepoint(statement), false);
            if self.may_need_replay() {
                self.recorder().start();
            }
        }
        self.after_statement()?;
        Ok(self.open_cursor(description, source, changes))
    }
}

/// The cap on slow statements, which [`crate::slots`] describes.
impl Session {
    /// `Some` if the statement should queue before it starts.
    #[inline]
    fn slot_to_wait_for(&self, statement: &Statement) -> Option<SlotHolder> {
        if statement.verb() != Verb::Select
            || self.client.queueing(&self.transaction) != Queueing::Block
        {
            return None;
        }
        SlotHolder::if_flooding(statement.hash())
    }

    /// `Some` if the statement was interrupted because no slot was free, and can be started again.
    #[inline]
    fn take_slot_request(&mut self) -> Option<SlotHolder> {
        let slot = self.borrowed.get_mut()?.progress().take_slot_request();
        slot.filter(|_| !self.has_ended_in_sqlite())
    }

    /// Queues, and starts the statement. Outside a transaction it waits without a connection or a snapshot.
    async fn start_with_slot(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        mut slot: SlotHolder,
    ) -> Result<Started> {
        if let Some(connection) = self.borrowed.get_mut() {
            connection.inputs().forget_statement();
        }
        self.after_statement()?;
        self.borrowed
            .queue_for(&mut slot, self.timers.deadline)
            .await?;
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
            last_insert_rowid: self.borrowed.counters().last_insert_rowid,
        };
        self.cursors.open(description, source, completion)
    }

    pub fn spool(&self) -> Box<Spool> {
        let scratch = Scratch::new(self.database().clone(), self.limits().max_temp_size);
        Box::new(Spool::new(scratch))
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
    pub fn open_remote_cursor(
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
        match &self.cursors.get(cursor).source {
            Source::Spooled(spool) => spool.is_exhausted(),
            _ => true,
        }
    }

    /// Gives a relayed result its next rows, or its end.
    pub fn refill(&mut self, cursor: &Cursor, rows: Result<Option<Box<Spool>>>) {
        self.cursors
            .set_source(cursor, rows.into(), &mut self.borrowed);
    }

    pub fn columns(&self, cursor: &Cursor) -> &Arc<[Column]> {
        &self.cursors.get(cursor).description.columns
    }

    #[inline]
    pub fn next_row(&mut self, cursor: &Cursor) -> Result<Option<Row<'_>>> {
        self.timers.end_silence();
        let queueing = self.client.queueing(&self.transaction);
        let stepped = self.cursors.step(cursor, &mut self.borrowed, queueing);
        if !matches!(stepped, Ok(true)) {
            self.stop_statement(cursor, stepped.err());
        }
        self.recorder().fetch(cursor)
    }

    /// Closes a result, whether or not it has been read to its end.
    #[inline]
    pub fn finish(&mut self, cursor: Cursor) -> Completion {
        if let Source::Running { .. } = &self.cursors.get(&cursor).source {
            let kind = self.state();
            self.stop_statement(&cursor, None);
            if let Source::Failed(error) = &self.cursors.get(&cursor).source {
                self.abort_with(error.clone(), kind);
            }
        }
        self.recorder().finish(&cursor);
        self.cursors.close(cursor)
    }

    #[inline]
    fn stop_statement(&mut self, cursor: &Cursor, error: Option<Error>) {
        self.cursors
            .set_source(cursor, Source::Done, &mut self.borrowed);
        let error = match error {
            Some(_) if self.borrowed.take_lock_request() => {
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
            self.recorder().finish(&cursor);
            self.refill(&cursor, filled.clone().map(|()| Some(spool)));
            filled?;
        }
        Ok(())
    }
}

/// Beginning a transaction.
impl Session {
    #[inline]
    pub fn state(&self) -> TransactionState {
        self.transaction.kind()
    }

    pub fn has_savepoints(&self) -> bool {
        self.transaction
            .block()
            .is_some_and(|block| block.has_savepoints)
    }

    /// Whether the open transaction has written to the database.
    pub fn has_written(&self) -> bool {
        self.borrowed
            .get()
            .is_some_and(|connection| connection.handle.has_written())
    }

    /// Drivers send a `BEGIN` of their own ahead of a program's first statement. So until something has run, a
    /// further `BEGIN` may still say what kind of transaction it is.
    pub fn check_may_begin(&self) -> Result<()> {
        self.transaction.check_may_begin()
    }

    async fn execute_begin(&mut self, begin: Begin) -> Result<()> {
        self.transaction.check_accepts_begin(begin)?;
        if begin.is_immediate && !self.transaction.holds_lock() {
            self.lock_for_writing(None).await?;
        }
        // Statements earlier in the implicit transaction may have read pages that are in no read set.
        let is_concurrent =
            begin.is_concurrent && !begin.is_read_only() && self.may_write() && !self.is_pinned();
        if is_concurrent {
            self.borrowed.database.check_is_leader()?;
        }
        self.transaction.begin_explicit(begin, is_concurrent);
        Ok(())
    }

    /// Begins a read-only transaction on a past state of the database. No implicit transaction may be open.
    pub async fn begin_in_past(&mut self, past: Arc<PastState>) -> Result<()> {
        assert_ne!(self.state(), TransactionState::Implicit);
        self.check_may_begin()?;
        self.end_transaction()?;
        let set_aside = self.borrowed.open_past(&past)?;
        self.transaction.enter_past(PastView { past, set_aside });
        Ok(())
    }

    /// Opens or commits the implicit transaction. Returns whether a later statement of it needs the write lock.
    #[inline]
    fn enter_scope(&mut self, statement: &Statement, scope: Scope) -> Result<bool> {
        if statement.runs_alone() {
            return self.commit_implicit().map(|()| false);
        }
        let Scope::Implicit { writes } = scope else {
            return Ok(false);
        };
        // A savepoint outside a transaction begins one of its own.
        if !self.transaction.is_open() && statement.verb() != Verb::Savepoint {
            self.transaction.begin(Block::implicit(), false);
        }
        Ok(writes && !self.is_pinned())
    }
}

/// The write lock.
impl Session {
    #[inline]
    fn may_write(&self) -> bool {
        self.client.may_write(&self.transaction)
    }

    fn check_may_write(&self) -> Result<()> {
        self.client
            .check_may_write(&self.transaction, self.database())
    }

    pub fn holds_write_lock(&self) -> bool {
        self.transaction.holds_lock()
    }

    /// Makes the next read see every commit so far, durable yet or not. An open transaction whose snapshot is older
    /// takes the write lock for that, if it may.
    pub async fn catch_up_with_tip(&mut self) -> Result<()> {
        if self.transaction.holds_lock() {
            return Ok(());
        }
        self.start_clock();
        if let Some(tip) = self.database().tip_receipt() {
            // A commit that is lost need not be seen.
            self.wait(tip.durable(), None).await?;
        }
        let is_behind = (self.borrowed.pinned()).is_some_and(|it| it.view().is_behind());
        let may_move =
            self.transaction.is_open() && self.may_write() && !self.transaction.is_concurrent();
        match is_behind && may_move {
            true => self.lock_for_writing(None).await,
            false => Ok(()),
        }
    }

    /// Waits for the write lock, then moves to the tip.
    async fn lock_for_writing(&mut self, row_lock: Option<RowLock>) -> Result<()> {
        self.release_unused();
        self.check_may_write()?;
        let lock = self.wait_for_lock(row_lock).await?;
        self.move_to_tip(lock)
            .inspect_err(|_| self.release_unused())
    }

    /// A transaction that has read keeps its pin if that is the tip, and is replayed if not (invariant 1 of the crate).
    fn move_to_tip(&mut self, lock: WriteLock) -> Result<()> {
        if !self.is_pinned() {
            self.borrowed.pin(Pin::Tip)?;
        } else if !self.borrowed.connection().view_mut().upgrade()? {
            let kind = self.state();
            return self
                .replay(lock)
                .inspect_err(|error| self.abort_with(error.clone(), kind));
        }
        self.transaction.acquire(lock);
        self.check_no_commit_lost()
            .inspect_err(|error| self.abort(error.clone()))
    }

    async fn wait_for_lock(&mut self, row_lock: Option<RowLock>) -> Result<WriteLock> {
        if let Some(connection) = self.borrowed.pinned() {
            let now = clock::now();
            self.lock_reservation
                .record_duration(now - connection.view_mut().pinned_at(now));
        }
        if let Some(lock) = self.lock_reservation.take(&self.borrowed.control) {
            return Ok(lock);
        }
        let timeout = LockTimeout::new(row_lock, self.settings.lock_timeout);
        let lock = self.queue_for_lock(timeout.duration()).await?;
        lock.ok_or_else(|| timeout.error())
    }

    /// Gives `None` after `timeout`.
    async fn queue_for_lock(&mut self, timeout: Duration) -> Result<Option<WriteLock>> {
        self.borrowed.database.check_is_leader()?;
        // Only a session that does not wait for each commit can get far ahead of the disk.
        if self.pending.is_ahead_of_disk()
            && let Some(backlog) = self.database().backlog()
        {
            self.wait(backlog.durable(), None).await?;
        }
        if let Some(lock) = self.borrowed.database.try_lock_for_writing() {
            return Ok(Some(lock));
        }
        let database = self.borrowed.database.clone();
        self.wait(database.lock_for_writing(), deadline_after(timeout))
            .await
    }

    /// Takes the write lock in reserve, if it comes within `timeout`.
    async fn reserve_lock(&mut self, timeout: Duration) -> Result<()> {
        let Some(lock) = self.queue_for_lock(timeout).await? else {
            return Ok(());
        };
        // A snapshot shows only what is durable, and this one has to be the tip.
        if let Some(tip) = self.database().tip_receipt() {
            self.wait(tip.durable(), None).await?;
        }
        self.lock_reservation.reserve(&self.borrowed.control, lock);
        Ok(())
    }
}

/// Replaying a transaction that began on a snapshot.
impl Session {
    /// Whether the transaction reads a snapshot and may go on to write.
    #[inline]
    fn may_need_replay(&self) -> bool {
        !self.transaction.holds_lock() && self.may_write()
    }

    #[inline]
    fn recorder(&mut self) -> Recorder<'_> {
        Recorder::new(
            &mut self.transaction,
            &mut self.cursors,
            &self.borrowed,
            &self.client,
        )
    }

    /// Rolls back, and runs the transaction again on the tip. After an error no transaction is open.
    fn replay(&mut self, lock: WriteLock) -> Result<()> {
        let recording = Recording::take(&mut self.transaction, self.borrowed.connection());
        self.undo(answers_differ);
        for (number, replayed) in self.replay_recording(recording, lock)? {
            self.cursors.replace(&Cursor(number), replayed);
        }
        Ok(())
    }

    fn replay_recording(&mut self, recording: Recording, lock: WriteLock) -> Result<OpenCursors> {
        recording.replay(self, lock).inspect_err(|error| {
            self.rollback();
            if error.kind() == ErrorKind::Conflict {
                self.borrowed.database.statistics.conflicts.increment();
                self.lock_reservation.record_conflict();
            }
        })
    }
}

/// Committing.
impl Session {
    /// Commits the implicit transaction, or rolls it back if it cannot be committed.
    #[inline]
    pub fn commit_implicit(&mut self) -> Result<()> {
        if self.state() != TransactionState::Implicit {
            return Ok(());
        }
        let committed = self.check_not_aborted().and_then(|()| self.commit());
        committed.inspect_err(|_| self.rollback())
    }

    async fn execute_commit(&mut self) -> Result<()> {
        if self.transaction.is_concurrent() && self.borrowed.has_private_writes() {
            return Box::pin(self.commit_private_writes()).await;
        }
        self.commit()
    }

    fn commit(&mut self) -> Result<()> {
        self.commit_in_sqlite()?;
        self.finish_commit()
    }

    async fn commit_private_writes(&mut self) -> Result<()> {
        self.check_may_write().inspect_err(|_| self.rollback())?;
        if self.borrowed.is_dedicated() {
            // SQLite's commit would also commit the temporary tables, which a conflict could then not roll back.
            self.lock_for_writing(None)
                .await
                .inspect_err(|_| self.rollback())?;
            return self.commit();
        }
        self.commit_in_sqlite()?;
        if self.borrowed.connection().view().has_pages() {
            self.validate_private_pages()
                .await
                .inspect_err(|_| self.rollback())?;
            if self.transaction.validation() == Validation::Replay {
                self.commit_in_sqlite()?;
            }
        }
        self.finish_commit()
    }

    /// Takes the write lock, and moves the private pages to the tip. If they fail the page check, replays instead.
    async fn validate_private_pages(&mut self) -> Result<()> {
        let lock = self.wait_for_lock(None).await?;
        self.check_no_commit_lost()?;
        // An error may leave the connection on the tip, which it must leave before `lock` is dropped.
        let is_rebased = self.borrowed.connection().view_mut().rebase_on_tip();
        if !is_rebased.inspect_err(|_| self.rollback())? {
            return self.replay(lock);
        }
        self.transaction.acquire(lock);
        Ok(())
    }

    /// As in SQLite, a deferred foreign key that fails the commit leaves the transaction open.
    #[inline]
    fn commit_in_sqlite(&mut self) -> Result<()> {
        let block = self
            .transaction
            .block()
            .ok_or_else(|| no_transaction_to("commit"))?;
        if !block.is_open_in_sqlite {
            return Ok(());
        }
        self.cursors.stop_all(&mut self.borrowed, cursor_closed);
        let connection = self.borrowed.connection();
        connection.progress().deadline = self.timers.deadline;
        let committed = block.commit(connection, self.client.names_violations());
        committed.map_err(|error| {
            if let Some(history) = self.transaction.recording() {
                history.stop(Status::Incomplete);
            }
            self.after_failure(error)
        })
    }

    #[inline]
    fn finish_commit(&mut self) -> Result<()> {
        let validation = self.transaction.validation();
        self.end_transaction()?;
        self.lock_reservation.record_commit();
        validation.count_commit(&self.borrowed.database.statistics);
        Ok(())
    }

    /// Gives the store what SQLite has committed, if anything, and gives up the pin, the connection and the write lock.
    #[inline]
    fn end_transaction(&mut self) -> Result<()> {
        self.cursors.stop_all(&mut self.borrowed, cursor_closed);
        self.lock_reservation.take(&self.borrowed.control);
        if self.transaction.holds_lock() {
            self.borrowed.save_counters();
        }
        let released = self.borrowed.end_transaction(self.request);
        if let Some(view) = self.transaction.end() {
            self.borrowed.put_back(view.set_aside);
        }
        match released {
            Some(released) => self.pending.add(released, self.settings.synchronous_commit),
            None => Ok(()),
        }
    }

    /// Updates the transaction's state after SQLite has finished a statement.
    #[inline]
    fn after_statement(&mut self) -> Result<()> {
        let Some(connection) = self.borrowed.get_mut() else {
            return Ok(());
        };
        if connection.view().is_commit_forbidden() {
            self.undo(view::forbidden_commit);
            return Err(view::forbidden_commit());
        }
        if std::mem::take(&mut connection.handle.context_mut().is_interrupted) {
            let interrupted = || Error::new(ErrorKind::Cancelled, "the result was interrupted");
            self.cursors.stop_all(&mut self.borrowed, interrupted);
        }
        // The transaction ends with an autocommit statement, a `RELEASE` that commits, or a rollback of SQLite's own.
        if !self.transaction.is_open() || self.has_ended_in_sqlite() {
            return self.end_transaction();
        }
        self.release_unused();
        Ok(())
    }

    /// Like `after_statement`, for a statement that has failed. Returns the error to report.
    #[cold]
    fn after_failure(&mut self, error: Error) -> Error {
        self.cursors.release_row();
        // A `SAVEPOINT` can be interrupted after it has opened a transaction.
        let is_stray = !self.transaction.is_open() && self.borrowed.in_transaction();
        if self.borrowed.cannot_commit() || is_stray || error.kind() == ErrorKind::SnapshotTooOld {
            self.undo(|| error.clone());
            return error;
        }
        // `INSERT OR FAIL` commits its earlier rows, and that commit can fail too.
        self.after_statement().err().unwrap_or(error)
    }

    /// Whether SQLite has ended the transaction, and the session has yet to catch up.
    #[inline]
    fn has_ended_in_sqlite(&self) -> bool {
        self.transaction.is_open_in_sqlite() && !self.borrowed.in_transaction()
    }

    /// What the replies since the last call must wait for. Call it after each call that can end a
    /// transaction, whether that failed or not.
    #[inline]
    pub fn take_receipt(&mut self) -> Option<ReceiptSet> {
        self.pending.take_receipt()
    }

    /// When a wait for the disk that begins now must end. The wait gets a `statement_timeout` of its own, since
    /// giving up leaves the outcome unknown, which a healthy disk should never cause.
    #[inline]
    pub fn commit_deadline(&self) -> Option<Instant> {
        deadline_after(self.settings.statement_timeout)
    }

    /// Makes the next read wait for a commit that another session has made for this one.
    pub fn read_after(&mut self, receipt: &ReceiptSet) {
        if let Some(newest) = receipt.newest() {
            self.pending.read_after(newest.clone());
        }
    }

    fn check_no_commit_lost(&mut self) -> Result<()> {
        self.pending.check_none_lost(&self.borrowed.database.store)
    }
}

/// Rolling back and aborting.
impl Session {
    /// Ends any transaction without committing it, an aborted one too.
    pub fn rollback(&mut self) {
        self.undo(cursor_closed);
        self.transaction.clear_abort();
    }

    fn execute_rollback(&mut self) -> Result<()> {
        if self.state() == TransactionState::Idle {
            return Err(no_transaction_to("rollback"));
        }
        self.rollback();
        Ok(())
    }

    /// Rolls back whatever SQLite has open. The cursors of running statements fail with `reason`.
    fn undo(&mut self, reason: impl Fn() -> Error) {
        self.cursors.stop_all(&mut self.borrowed, reason);
        self.borrowed.roll_back();
        // Nothing was to be committed, so nothing can have gone wrong that the client needs to know.
        let _ = self.end_transaction();
    }

    /// Rolls the open transaction back without its client's having asked.
    fn abort(&mut self, reason: Error) {
        self.abort_with(reason, self.state());
    }

    /// Rolls back. If the client is in a transaction, as `kind` says, its statements fail with `reason` until it sends
    /// `COMMIT`, which fails too, or `ROLLBACK`.
    pub fn abort_with(&mut self, reason: Error, kind: TransactionState) {
        let is_failed = self.is_failed();
        self.undo(|| reason.clone());
        self.transaction.abort(reason, kind, is_failed);
    }

    /// Applies PostgreSQL's rule to an explicit transaction in which a statement has failed, even if that failure
    /// has rolled it back already. Only `ROLLBACK` and `ROLLBACK TO` are accepted afterwards.
    pub fn fail_transaction(&mut self) {
        // With no savepoint to return to it can only roll back, and others may be waiting for its write lock.
        if !self.has_savepoints() {
            self.rollback();
        }
        self.transaction.fail();
    }

    /// Whether [`Session::fail_transaction`] is in force.
    #[inline]
    pub fn is_failed(&self) -> bool {
        self.transaction.is_failed()
    }

    /// Fails if the transaction is aborted or failed. Call it before a command that the engine does not run.
    #[inline]
    pub fn check_not_aborted(&self) -> Result<()> {
        self.transaction.check_not_aborted()
    }
}

/// Waiting. Any wait may have to abort the transaction.
impl Session {
    /// Waits until the session's own commits are visible.
    pub async fn wait_for_own_commits(&mut self) -> Result<()> {
        if let Some(receipt) = self.pending.awaited_commit().cloned() {
            // A failure is reported to the write that it belongs to.
            self.wait(receipt.durable(), None).await?;
            self.pending.clear_awaited_commit();
        }
        self.check_no_commit_lost()
    }

    /// Gives `None` if `limit` comes first. Fails on a cancel, and when the session is stopped.
    pub async fn wait_until<T>(
        &mut self,
        future: impl Future<Output = T>,
        limit: Option<Instant>,
    ) -> Result<Option<T>> {
        self.timers.deadline = limit;
        match self.wait(future, None).await {
            Err(error) if error.kind() == ErrorKind::StatementTimeout => Ok(None),
            waited => waited,
        }
    }

    /// Like [`Session::wait_until`], but also fails at the statement's deadline.
    async fn wait<T>(
        &mut self,
        future: impl Future<Output = T>,
        limit: Option<Instant>,
    ) -> Result<Option<T>> {
        let mut future = pin!(future);
        poll_fn(|context| {
            if let Poll::Ready(output) = self.poll_while_waiting(future.as_mut(), context) {
                return Poll::Ready(Ok(Some(output)));
            }
            self.control().register(context.waker());
            self.control().check()?;
            self.timers.poll_deadline(context, limit).map_ok(|()| None)
        })
        .await
    }

    /// Waits for what nothing may cut short, such as the receipts of earlier transactions.
    pub async fn wait_uninterruptibly<T>(&mut self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        poll_fn(|context| self.poll_while_waiting(future.as_mut(), context)).await
    }

    /// Waits for `receipt` uninterruptibly, on the session's own timer.
    pub async fn wait_for_receipt(&mut self, receipt: &ReceiptSet) -> Result<()> {
        let mut timer = std::mem::take(&mut self.timers.timer);
        let outcome = self
            .wait_uninterruptibly(receipt.durable_with(&mut timer))
            .await;
        self.timers.timer = timer;
        outcome
    }

    /// Takes the receipt and waits for it, with no deadline.
    pub async fn wait_until_durable(&mut self) -> Result<()> {
        let receipt = self.take_receipt().unwrap_or_default();
        self.wait_for_receipt(&receipt).await
    }

    /// Waits for the client's socket. If the client holds others up for too long meanwhile, its transaction is
    /// aborted. Fails only when the session is stopped.
    pub async fn wait_for_client<T>(&mut self, future: impl Future<Output = T>) -> Result<T> {
        let mut future = pin!(future);
        let mut wait = ClientWait::default();
        let output = poll_fn(|context| {
            if let Poll::Ready(output) = self.poll_while_waiting(future.as_mut(), context) {
                return Poll::Ready(Result::Ok(output));
            }
            // The protocol accounts for the replies that it holds.
            self.cursors.release_row();
            let holds_lock = self.transaction.holds_lock();
            let (timers, reservation) = (&mut self.timers, &mut self.lock_reservation);
            if let Some(reason) =
                wait.check(context, timers, &mut self.borrowed, reservation, holds_lock)?
            {
                self.abort(reason);
            }
            Poll::Pending
        })
        .await?;
        wait.end(&mut self.timers, &mut self.borrowed);
        Ok(output)
    }

    /// Every wait polls through here. A waiting session frees the slot of its open result, and aborts its transaction
    /// as soon as the tip is lost (invariant 6 of the crate).
    #[inline]
    fn poll_while_waiting<F: Future>(
        &mut self,
        future: std::pin::Pin<&mut F>,
        context: &mut Context<'_>,
    ) -> Poll<F::Output> {
        let polled = future.poll(context);
        if polled.is_ready() {
            return polled;
        }
        if self.cursors.any_running() {
            self.borrowed.connection().progress().free_slot();
        }
        if self.transaction.holds_lock()
            && let Poll::Ready(loss) = self
                .borrowed
                .connection()
                .view()
                .reader()
                .poll_loss(context)
        {
            self.abort(loss.into());
        }
        Poll::Pending
    }
}

/// Moving to another node. A statement that needs the write lock on a follower fails with [`ErrorKind::NotLeader`], and
/// leaves the session as it was. The caller can then give its [`SessionState`] and [`TransactionTransfer`] to a session on the leader.
impl Session {
    pub fn session_state(&self) -> SessionState {
        SessionState::capture(
            &self.client,
            &self.transaction,
            &self.borrowed,
            &self.lock_reservation,
        )
    }

    pub fn restore_session_state(&mut self, state: &SessionState) {
        let pragmas = state.restore(
            &mut self.client,
            &mut self.transaction,
            &mut self.borrowed,
            &mut self.lock_reservation,
        );
        for pragma in pragmas {
            self.start_clock();
            if let Ok(connection) = self.prepare_connection() {
                transfer::repeat_pragma(connection, &pragma);
            }
            self.release_unused();
        }
    }

    /// Changes the session state as a rollback on another node has changed it there.
    pub fn apply_remote_rollback(&mut self) {
        self.borrowed.stop_deferring_foreign_keys();
    }

    /// Whether the session has no snapshot, and no transaction that SQLite knows of.
    pub fn can_move(&self) -> bool {
        !self.is_pinned()
            && self.transaction.past().is_none()
            && !self.transaction.is_open_in_sqlite()
    }

    /// Goes on with another copy of the database. The session loses any temporary objects.
    pub fn move_to(&mut self, engine: &Engine, store: &Arc<dolerite_store::Database>) {
        self.switch_database(engine.open(store));
    }

    /// Gives up this node's copy of the database, and becomes like an [`Engine::session_without_copy`].
    pub fn give_up_copy(&mut self, system_shard: &Engine) {
        let database = self.database();
        self.switch_database(system_shard.placeholder(database.database_id(), database.name()));
    }

    pub fn is_without_copy(&self) -> bool {
        self.database().is_stand_in()
    }

    fn switch_database(&mut self, database: Arc<Database>) {
        assert!(self.can_move());
        let state = self.session_state();
        self.lock_reservation.take(&self.borrowed.control);
        self.pending.switch_database(&database.store);
        self.borrowed.switch_database(database);
        self.restore_session_state(&state);
    }

    /// Whether the session is in a transaction that can go on at another node.
    pub fn can_transfer(&self) -> bool {
        self.transaction.is_open()
            && !self.transaction.holds_lock()
            && !self.borrowed.has_private_writes()
    }

    /// A copy of the open transaction, if there is one. Roll back once another session has adopted it.
    pub fn transfer(&mut self) -> Result<Option<TransactionTransfer>> {
        self.spool_running()?;
        Ok(TransactionTransfer::capture(
            &mut self.transaction,
            &mut self.borrowed,
        ))
    }

    /// Goes on with another node's transaction. After an error the session is aborted if that transaction
    /// cannot go on anywhere, and otherwise idle. `row_lock` is that of the statement that comes next.
    pub async fn adopt(
        &mut self,
        transfer: TransactionTransfer,
        row_lock: Option<RowLock>,
    ) -> Result<()> {
        // An unfinished result would keep the transaction on that result's snapshot.
        self.rollback();
        if !transfer.needs_lock() {
            return transfer.resume_without_lock(&mut self.transaction, &mut self.borrowed);
        }
        self.start_clock();
        self.check_may_write()?;
        let lock = self.wait_for_lock(row_lock).await?;
        self.borrowed
            .pin(Pin::Tip)
            .inspect_err(|_| self.release_unused())?;
        transfer.begin_on_tip(&mut self.transaction);
        if !transfer.needs_replay(self.borrowed.pinned_commit()) {
            transfer.resume_without_replay(self.borrowed.connection());
            self.transaction.acquire(lock);
            return Ok(());
        }
        let kind = self.state();
        self.rollback();
        let replayed = self.replay_recording(transfer.into_recording(), lock);
        let cursors = replayed.inspect_err(|error| self.abort_with(error.clone(), kind))?;
        // The client reads on from the other node's spools.
        for cursor in cursors.into_values() {
            self.finish(cursor);
        }
        Ok(())
    }

    /// Whether the open transaction could not be adopted, because it shows the past, or cannot write and so has kept
    /// no history to replay.
    pub fn is_tied_to_node(&self) -> bool {
        let has_started = self.transaction.is_open() && (self.is_pinned() || self.has_savepoints());
        self.transaction.past().is_some() || has_started && !self.may_write()
    }
}

fn cursor_closed() -> Error {
    let message = "the result is closed, because its transaction has ended";
    Error::new(ErrorKind::NoTransaction, message)
}

fn no_transaction_to(action: &str) -> Error {
    let message = format!("cannot {action} - no transaction is active");
    Error::new(ErrorKind::NoTransaction, message)
}

impl Drop for Session {
    fn drop(&mut self) {
        self.rollback();
    }
}
