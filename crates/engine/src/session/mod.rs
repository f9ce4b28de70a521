//! One client's conversation with one database.
//!
//! A session holds as little as it can, for as short as it can:
//!
//! | It holds       | From                                   | Until                              |
//! |----------------|----------------------------------------|------------------------------------|
//! | a connection   | a statement                            | its end, or its transaction's      |
//! | a pin          | the first read or write                | the same                           |
//! | the turn       | the first write, or `BEGIN IMMEDIATE`  | SQLite's commit, before the sync   |
//!
//! `BEGIN CONCURRENT` takes the turn only at its commit. Only a session with temporary objects, or the like, keeps its connection.

mod cursors;
mod head_start;
mod history;
mod moving;
mod past;
mod preludes;
mod queueing;
mod replay;
mod statements;
mod transactions;
mod waiting;

use std::sync::Arc;
use std::time::{Duration, Instant};

use dolerite_store::{CommitNumber, RequestId};
use serde::{Deserialize, Serialize};
use slab::Slab;

use crate::alarm::Alarm;
use crate::budget::RowCopies;
use crate::connection::Connection;
use crate::database::{Database, Turn};
use crate::ffi::Counters;
use crate::pragmas::{ConnectionPragma, Pragmas};
use crate::{Control, Error, Receipt, Result};
pub use cursors::{Completion, Cursor};
use head_start::HeadStart;
use history::History;
pub use moving::{Handoff, SessionState};
use transactions::{Transaction, Unconfirmed};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    /// Outside any transaction, the statement is one of its own.
    Alone,
    /// Outside any transaction, the statement opens an implicit one, which lasts until
    /// [`Session::commit_batch`]. With `writes`, a later statement is known to write, so the session queues
    /// for the turn now and cannot meet a conflict.
    Batch { writes: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TransactionState {
    Idle,
    Batch,
    Explicit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReadConsistency {
    Linearizable,
    Local,
}

/// A timeout of zero means none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub synchronous_commit: bool,
    pub statement_timeout: Duration,
    pub lock_timeout: Duration,
    /// This and the next are for the caller to honour, before a statement that [`Session::would_read`].
    pub read_consistency: ReadConsistency,
    pub min_commit_number: CommitNumber,
}

pub struct Session {
    pub settings: Settings,
    /// Logged with the next commit, so that the node which sent the request can learn its fate.
    pub request: Option<RequestId>,
    database: Arc<Database>,
    lane: usize,
    control: Arc<Control>,
    /// The limits that are meant for clients apply, from which the server's own work is exempt.
    is_for_client: bool,
    is_allowed_to_write: bool,
    reports_row_ids: bool,

    connection: Option<Box<Connection>>,
    turn: Option<Turn>,
    transaction: Option<Transaction>,
    cursors: Slab<cursors::Open>,
    /// How many of the cursors have a statement running.
    running: usize,
    /// For the rows that writes have returned, and the client has yet to read.
    spooled: crate::MemoryReservation,
    row_copies: RowCopies,
    history: History,
    head_start: HeadStart,
    visit: Option<Box<past::Visit>>,

    // What SQLite keeps for a connection, and the session carries from one to the next.
    pragmas: Pragmas,
    /// Those that are set on a connection, while the database is one that no connection can be opened to.
    carried_pragmas: Vec<ConnectionPragma>,
    counters: Counters,

    /// What replies must wait for.
    receipt: Option<Receipt>,
    /// What the next read must wait for, and whether the next description must too.
    read_barrier: Option<(dolerite_store::Receipt, bool)>,
    /// The latest commit that was acknowledged without waiting for the disk.
    unconfirmed: Option<Unconfirmed>,

    /// Why the transaction was ended while the client was away, and what kind it was.
    doom: Option<(Error, TransactionState)>,
    is_failed: bool,
    deadline: Option<Instant>,
    silent_since: Option<Instant>,
    /// The server is stopping, and the wait for the client has been polled since.
    has_had_last_try: bool,
    alarm: Alarm,
}

impl Session {
    pub(crate) fn new(database: Arc<Database>, lane: usize) -> Self {
        Self {
            settings: default_settings(&database, false),
            request: None,
            spooled: database.limits.memory_reservation(),
            row_copies: RowCopies::new(database.limits.memory_reservation()),
            database,
            lane,
            control: Arc::default(),
            is_for_client: false,
            is_allowed_to_write: true,
            reports_row_ids: false,
            connection: None,
            turn: None,
            transaction: None,
            cursors: Slab::new(),
            running: 0,
            history: History::default(),
            head_start: HeadStart::default(),
            visit: None,
            pragmas: Pragmas::default(),
            carried_pragmas: Vec::new(),
            counters: Counters::default(),
            receipt: None,
            read_barrier: None,
            unconfirmed: None,
            doom: None,
            is_failed: false,
            deadline: None,
            silent_since: None,
            has_had_last_try: false,
            alarm: Alarm::default(),
        }
    }

    pub fn database(&self) -> &Arc<dolerite_store::Database> {
        &self.database.store
    }

    pub fn shard(&self) -> &Arc<dolerite_store::Shard> {
        &self.database.shard
    }

    pub fn loop_index(&self) -> usize {
        self.lane
    }

    pub fn control(&self) -> &Arc<Control> {
        &self.control
    }

    pub fn default_settings(&self) -> Settings {
        default_settings(&self.database, self.is_for_client)
    }

    /// Gives a new session the default `statement_timeout`, and makes its slow statements queue for slots.
    pub fn apply_client_limits(&mut self) {
        self.is_for_client = true;
        self.settings = self.default_settings();
    }

    /// Without this right the session never gets the turn, so it cannot write by any route.
    pub fn allow_writes(&mut self, may_write: bool) {
        self.is_allowed_to_write = may_write;
    }

    /// For a protocol that sends the last row id with each result. A replay must then give the same ones.
    pub fn report_row_ids(&mut self) {
        self.reports_row_ids = true;
    }

    /// What the replies since the last call must wait for. Call it after each call that can end a
    /// transaction, whether that failed or not.
    pub fn take_receipt(&mut self) -> Option<Receipt> {
        self.receipt.take()
    }

    /// Makes the next read wait for a commit that another session has made for this one.
    pub fn read_after(&mut self, receipt: &Receipt) {
        if let Some(newest) = receipt.newest() {
            self.read_barrier = Some((newest.clone(), true));
        }
    }

    /// The commit that the session is reading, or would read now.
    pub async fn commit_number(&mut self) -> Result<CommitNumber> {
        self.start_clock();
        if let Some(visit) = &self.visit {
            return Ok(visit.past.database().commit_number());
        }
        match &self.connection {
            Some(connection) if connection.is_pinned() && self.turn.is_none() => {
                Ok(connection.view().reader().commit_number())
            }
            _ => {
                self.pass_read_barrier().await?;
                Ok(self.database.store.commit_number())
            }
        }
    }

    /// Notes the pages that are read from now on, in a transaction that has read and never writes. SQLite
    /// asks the VFS for each page of such a one but the first, whether or not it has it cached.
    pub fn trace_reads(&mut self) {
        self.connection().view_mut().trace = Some(Vec::with_capacity(8));
    }

    pub fn take_trace(&mut self) -> Vec<u32> {
        let trace = self.connection().view_mut().trace.take();
        trace.expect("the transaction is still open")
    }

    /// Rolls back, and forgets settings, pragmas and temporary objects.
    pub fn reset(&mut self) {
        self.rollback();
        self.connection = None;
        self.settings = self.default_settings();
        self.pragmas = Pragmas::default();
        self.carried_pragmas.clear();
        self.counters = Counters::default();
    }

    /// Whether its snapshot is chosen already.
    pub fn is_pinned(&self) -> bool {
        self.connection.as_ref().is_some_and(|one| one.is_pinned())
    }

    fn is_personal(&self) -> bool {
        self.connection.as_ref().is_some_and(|one| one.is_personal)
    }

    /// The connection of a session that is known to have one.
    fn connection(&mut self) -> &mut Connection {
        self.connection.as_mut().expect("it has been borrowed")
    }

    /// Borrows a connection if need be, and pins the tip or the durable commit.
    #[inline]
    fn pin(&mut self, is_writer: bool) -> Result<()> {
        if self.connection.is_none() {
            let mut connection = self.database.borrow(self.lane, is_writer)?;
            connection.handle.set_counters(self.counters);
            connection.handle.context_mut().watch.control = Some(self.control.clone());
            self.connection = Some(connection);
        }
        self.connection().pin(is_writer)?;
        if !is_writer && self.is_concurrent() {
            self.connection().go_private();
        }
        Ok(())
    }

    /// Lets go of whatever the statements so far no longer need.
    #[inline]
    fn loosen(&mut self) {
        let Some(connection) = &mut self.connection else {
            return;
        };
        let in_transaction = connection.handle.in_transaction();
        let has_read = in_transaction && connection.handle.relies_on_pin();
        if self.turn.is_some() || self.running > 0 || has_read {
            return;
        }
        let released = connection.release(None);
        debug_assert!(matches!(released, Ok(None)), "only a writer has more to do");
        if !in_transaction {
            self.give_back();
        }
    }

    #[inline]
    fn give_back(&mut self) {
        if let Some(connection) = self.connection.take_if(|one| !one.is_personal) {
            self.database.give_back(self.lane, connection);
        }
    }
}

fn default_settings(database: &Database, is_for_client: bool) -> Settings {
    Settings {
        synchronous_commit: true,
        statement_timeout: database.limits.statement_timeout * is_for_client.into(),
        lock_timeout: database.limits.lock_timeout,
        read_consistency: ReadConsistency::Linearizable,
        min_commit_number: CommitNumber::default(),
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.rollback();
    }
}
