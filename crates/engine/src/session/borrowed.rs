//! The SQLite connection that a session has borrowed, and the state that the session carries between connections.
//!
//! A session borrows a connection for one statement or transaction. It keeps one for longer only if the connection
//! is *dedicated*, which means that it has state that cannot be carried, such as a temporary table.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dolerite_store::history::PastState;
use dolerite_store::{CommitNumber, Receipt, RequestId};
use futures_lite::future::yield_now;
use serde::{Deserialize, Serialize};

use crate::connection::{Connection, TransactionCommand};
use crate::database::{Database, WaitingWriters};
use crate::ffi::Counters;
use crate::pragmas::{ConnectionPragma, DEFER_FOREIGN_KEYS, Pragmas};
use crate::slots::SlotHolder;
use crate::sql::quote_text;
use crate::statement_cache::Compiled;
use crate::view::Pin;
use crate::{Control, Result, Statement, Verb};

/// What SQLite keeps for a connection, and a client expects to be its session's.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Variables {
    pragmas: Pragmas,
    counters: Counters,
}

/// What a connection leaves behind at the end of a transaction.
pub(super) struct Released {
    /// The receipt for the tip that a writer made or saw, or why its commit failed.
    pub receipt: Result<Option<Receipt>>,
    /// Proves that this node still led, for a writer that adds nothing to the log.
    pub leadership_check: Option<Receipt>,
    pub has_changed_schema: bool,
    /// The database's count of lost tips just before the commit.
    pub losses: u64,
}

pub(super) struct BorrowedConnection {
    /// Change it only through [`BorrowedConnection::switch_database`], since the connection belongs to it.
    pub database: Arc<Database>,
    pub loop_index: usize,
    pub control: Arc<Control>,
    connection: Option<Box<Connection>>,
    variables: Variables,
    /// The pragmas of a dedicated connection, while the database is on another node and none can be opened.
    carried_pragmas: Vec<ConnectionPragma>,
}

impl BorrowedConnection {
    pub fn new(database: Arc<Database>, loop_index: usize, control: Arc<Control>) -> Self {
        Self {
            database,
            loop_index,
            control,
            connection: None,
            variables: Variables::default(),
            carried_pragmas: Vec::new(),
        }
    }

    pub fn get(&self) -> Option<&Connection> {
        self.connection.as_deref()
    }

    pub fn get_mut(&mut self) -> Option<&mut Connection> {
        self.connection.as_deref_mut()
    }

    /// The connection of a session that is known to have one.
    #[inline]
    pub fn connection(&mut self) -> &mut Connection {
        self.get_mut().expect("a connection has been borrowed")
    }

    #[inline]
    pub fn is_pinned(&self) -> bool {
        self.get().is_some_and(Connection::is_pinned)
    }

    pub fn pinned(&mut self) -> Option<&mut Connection> {
        self.get_mut().filter(|connection| connection.is_pinned())
    }

    pub fn pinned_commit(&self) -> Option<CommitNumber> {
        let reader = self.get()?.view().reader();
        reader.is_pinned().then(|| reader.commit_number())
    }

    /// Whether SQLite has a transaction open.
    #[inline]
    pub fn in_transaction(&self) -> bool {
        self.get()
            .is_some_and(|connection| connection.handle.in_transaction())
    }

    pub fn is_dedicated(&self) -> bool {
        self.get().is_some_and(|connection| connection.is_dedicated)
    }

    pub fn has_private_writes(&self) -> bool {
        self.get()
            .is_some_and(|connection| connection.view().has_private_writes())
    }

    /// Whether the transaction's pages are in doubt, or the tip that it builds on is lost.
    pub fn cannot_commit(&self) -> bool {
        let view = self.get().map(Connection::view);
        view.is_some_and(|view| view.is_commit_forbidden() || view.loss().is_some())
    }

    /// Whether SQLite asked for the write lock since the last call, and was refused.
    #[inline]
    pub fn take_lock_request(&mut self) -> bool {
        self.get_mut()
            .is_some_and(|connection| connection.view_mut().take_lock_request())
    }

    /// Borrows a connection if the session has none, and pins a commit.
    pub fn pin(&mut self, pin: Pin) -> Result<()> {
        if self.connection.is_none() {
            let connection = self.database.check_out(self.loop_index, pin == Pin::Tip)?;
            self.attach(connection);
        }
        self.connection().pin(pin)
    }

    fn attach(&mut self, mut connection: Box<Connection>) {
        connection.progress().control = Some(self.control.clone());
        self.connection = Some(connection);
        self.load_counters();
    }

    /// Readies the connection for a statement of this session's. A pin that it has already is kept.
    #[inline]
    pub fn prepare(&mut self, pin: Pin, deadline: Option<Instant>) -> Result<&mut Connection> {
        if !self.is_pinned() {
            self.pin(pin)?;
        }
        let connection = self.connection.as_mut().expect("it is pinned");
        connection.progress().deadline = deadline;
        connection.apply_pragmas(&self.variables.pragmas)?;
        Ok(connection)
    }

    /// Waits until a slow statement may start. A transaction's snapshot goes on ageing meanwhile.
    pub async fn queue_for(
        &mut self,
        slot: &mut SlotHolder,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let control = self.control.clone();
        let mut check_age = |now| match self.pinned() {
            Some(connection) => connection.check_age(now, Duration::ZERO),
            None => Ok(()),
        };
        while slot.must_queue() {
            slot.queue(&control, deadline, &mut check_age).await?;
            // A task that another has woken runs next, which would put one slow statement after another ahead
            // of the event loop's other clients.
            yield_now().await;
        }
        Ok(())
    }

    /// Notes what a statement has done to the schema and the counters. Returns how many rows it has changed.
    #[inline]
    pub fn track_statement(&mut self, verb: Verb) -> u64 {
        if verb != Verb::Select
            && let Some(connection) = self.get_mut()
        {
            connection.track_schema(verb);
            self.save_counters();
        }
        if verb.changes_rows() {
            self.counters().changes as u64
        } else {
            0
        }
    }

    /// Recycles a statement that has run, and keeps the value of any pragma that it set.
    #[inline]
    pub fn retire(&mut self, compiled: Compiled) {
        let session_pragma = compiled.session_pragma;
        let connection = self.connection();
        connection.recycle(compiled);
        connection.progress().end_statement();
        if let Some(index) = session_pragma
            && let Ok(value) = connection.read_pragma(index)
        {
            self.variables.pragmas.0[index] = value;
        }
    }

    /// Gives up the pin and the connection, as far as SQLite's transaction does not need them.
    #[inline]
    pub fn release_unused(&mut self) {
        let Some(connection) = self.get_mut() else {
            return;
        };
        let in_transaction = connection.handle.in_transaction();
        if in_transaction && connection.handle.relies_on_pin() {
            return;
        }
        let released = connection.release(None);
        debug_assert!(matches!(released, Ok(None)), "only a writer gets a receipt");
        if !in_transaction {
            self.check_in();
        }
    }

    /// Rolls back whatever SQLite has open. If that fails, the connection may commit nothing.
    pub fn roll_back(&mut self) {
        if let Some(connection) = self.get_mut()
            && connection.handle.in_transaction()
            && connection
                .run_command(TransactionCommand::Rollback)
                .is_err()
        {
            connection.view_mut().forbid_commit();
        }
    }

    /// Gives the store what SQLite has committed, if anything, and gives up the pin and the connection.
    #[inline]
    pub fn end_transaction(&mut self, request: Option<RequestId>) -> Option<Released> {
        let connection = self.connection.as_mut()?;
        if connection.pragma(DEFER_FOREIGN_KEYS) != 0 {
            let value = connection.read_pragma(DEFER_FOREIGN_KEYS);
            self.variables.pragmas.0[DEFER_FOREIGN_KEYS] = value.unwrap_or_default();
        }
        let released = Released {
            has_changed_schema: connection.has_changed_schema(),
            losses: self.database.store.losses(),
            leadership_check: connection.view().leadership_check(),
            receipt: connection.release(request),
        };
        connection.end_transaction();
        self.check_in();
        Some(released)
    }

    #[inline]
    fn check_in(&mut self) {
        if let Some(connection) = self.get_mut() {
            connection.inputs().start_clock();
        }
        if let Some(connection) = self.take_pooled() {
            self.database.check_in(self.loop_index, connection);
        }
    }

    #[inline]
    fn take_pooled(&mut self) -> Option<Box<Connection>> {
        self.connection
            .take_if(|connection| !connection.is_dedicated)
    }

    /// Sets aside a pooled connection whose transaction has not read yet, so that a query does not choose its snapshot.
    pub fn set_aside_unpinned(&mut self) -> Option<Box<Connection>> {
        if self.is_pinned() {
            None
        } else {
            self.take_pooled()
        }
    }

    /// Goes back to the connection that was set aside, and closes the one that took its place.
    pub fn put_back(&mut self, connection: Option<Box<Connection>>) {
        self.connection = connection;
        self.load_counters();
    }

    /// Switches to a new connection to a past state. Returns the connection that it replaces.
    pub fn open_past(&mut self, past: &PastState) -> Result<Option<Box<Connection>>> {
        let limits = self.database.limits;
        let mut connection = Connection::open(past.database(), limits, WaitingWriters::default())?;
        connection.is_dedicated = true;
        // In another timeline, the same schema cookie may have stood for another schema.
        connection.mark_schema_changed();
        let set_aside = self.connection.take();
        self.attach(connection);
        Ok(set_aside)
    }

    /// Switches to another copy of the database, and closes the connection to this one.
    pub fn switch_database(&mut self, database: Arc<Database>) {
        self.connection = None;
        self.database = database;
    }

    /// Forgets pragmas, counters and temporary objects.
    pub fn reset(&mut self) {
        self.connection = None;
        self.variables = Variables::default();
        self.carried_pragmas.clear();
    }

    pub fn counters(&self) -> Counters {
        self.variables.counters
    }

    /// Copies the connection's counters to the session.
    #[inline]
    pub fn save_counters(&mut self) {
        if let Some(connection) = &self.connection {
            self.variables.counters = connection.handle.counters();
        }
    }

    /// Copies the session's counters to the connection.
    pub fn load_counters(&mut self) {
        if let Some(connection) = &mut self.connection {
            connection.handle.set_counters(self.variables.counters);
        }
    }

    pub fn variables(&self) -> Variables {
        self.variables
    }

    pub fn set_variables(&mut self, variables: Variables) {
        let old = std::mem::replace(&mut self.variables, variables);
        if old.counters != variables.counters {
            self.load_counters();
        }
    }

    /// SQLite does this itself at the end of each transaction.
    pub fn stop_deferring_foreign_keys(&mut self) {
        self.variables.pragmas.0[DEFER_FOREIGN_KEYS] = 0;
    }

    pub fn connection_pragmas(&self) -> &[ConnectionPragma] {
        self.get().map_or(&self.carried_pragmas, |connection| {
            &connection.connection_pragmas
        })
    }

    /// Keeps `pragmas` for later if no connection can be opened, and otherwise returns the statements that set those
    /// which the connection lacks.
    pub fn adopt_connection_pragmas(&mut self, pragmas: &[ConnectionPragma]) -> Vec<Statement> {
        self.carried_pragmas.clear();
        if self.connection.is_none() && self.database.store.check_ownership().is_err() {
            self.carried_pragmas.extend_from_slice(pragmas);
        }
        pragmas
            .iter()
            .filter(|pragma| !self.connection_pragmas().contains(pragma))
            .map(|(name, value)| Statement::new(&format!("PRAGMA {name} = {}", quote_text(value))))
            .collect()
    }
}
