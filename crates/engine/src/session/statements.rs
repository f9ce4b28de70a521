//! Describing and starting statements.

use std::sync::Arc;
use std::time::Duration;

use super::cursors::Source;
use super::preludes::savepoint_name;
use super::{Completion, Cursor, Scope, Session};
use crate::control::Queueing;
use crate::slots::SlotHolder;
use crate::spool::Spool;
use crate::statement_cache::Compiled;
use crate::{Description, Error, ErrorKind, Result, SqlThread, Statement, Values, Verb};
use dolerite_platform::clock;

/// How long a statement waits for damaged pages to be repaired.
const REPAIR_WAIT: Duration = Duration::from_secs(5);

impl Session {
    /// Compiles `statement` without running it.
    pub async fn describe(&mut self, statement: &Statement) -> Result<Arc<Description>> {
        if matches!(
            statement.verb(),
            Verb::Begin | Verb::Commit | Verb::Rollback
        ) {
            let read_only = true;
            return Ok(Arc::new(Description {
                read_only,
                ..Description::default()
            }));
        }
        self.start_clock();
        // Waiting only for changes to the schema lets a pipeline of unprepared writes share one sync.
        if !self.is_pinned() && matches!(self.read_barrier, Some((_, true))) {
            self.pass_read_barrier().await?;
        }
        let description = self.compile(statement).map(|compiled| {
            let description = compiled.description.clone();
            self.connection().put_away(compiled);
            description
        });
        self.loosen();
        description
    }

    /// Runs a small query of the catalog, which does not count as a read by the transaction.
    pub fn peek(&mut self, sql: &str, parameters: &Values) -> Result<Vec<Values>> {
        let set_aside = self
            .connection
            .take_if(|one| !one.is_pinned() && !one.is_personal);
        let rows = self.compile(&Statement::new(sql)).and_then(|compiled| {
            assert!(compiled.description.read_only, "{sql} is not a query");
            let connection = self.connection();
            let (handle, key) = (&mut connection.handle, &compiled.key);
            let mut rows = Vec::new();
            let read = handle.bind(key, parameters).and_then(|()| {
                while handle.step(key)? {
                    rows.push(handle.row(key).iter().collect());
                }
                Ok(rows)
            });
            connection.put_away(compiled);
            read
        });
        self.loosen();
        self.connection = self.connection.take().or(set_aside);
        if let Err(error) = &rows
            && self.has_lost_transaction()
        {
            self.end_unannounced(error.clone());
        }
        rows
    }

    /// Runs `statement` up to its first row. One that writes runs to its end, and commits if it is alone.
    /// An error leaves an open transaction as SQLite leaves it.
    pub async fn execute(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        scope: Scope,
    ) -> Result<Cursor> {
        self.start_clock();
        match statement.verb() {
            Verb::Rollback => self.roll_back_by_request()?,
            verb => {
                self.admit(statement)?;
                self.control.check()?;
                if self.transaction.is_none() && self.running > 0 {
                    // An unfinished result would keep the new statement on its old snapshot.
                    self.end_transaction()?;
                }
                match verb {
                    Verb::Begin => self.begin(statement.begin()).await?,
                    Verb::Commit => self.commit_by_request().await?,
                    _ => {
                        let is_alone = self.transaction.is_none() && scope == Scope::Alone;
                        return match self.run(statement, parameters, scope).await {
                            Err(error) if is_alone && error.kind() == ErrorKind::DamagedPage => {
                                Box::pin(self.run_after_repair(statement, parameters, error)).await
                            }
                            outcome => outcome.inspect(|_| self.is_failed = false),
                        };
                    }
                }
            }
        }
        Ok(self.open_cursor(Arc::default(), Source::Done, 0))
    }

    /// A lone statement that has met a damaged page has done nothing, so it can wait for the repair.
    #[cold]
    async fn run_after_repair(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        mut error: Error,
    ) -> Result<Cursor> {
        let limit = clock::now() + REPAIR_WAIT;
        loop {
            let attempt = self.database.store.repair_attempt();
            if let Some(attempt) = &attempt {
                match self.wait(attempt.durable(), Some(limit)).await {
                    Err(late) if late.kind() == ErrorKind::LockTimeout => return Err(error),
                    waited => waited??,
                }
            }
            // Also with none to wait for, since one may have ended just now.
            match self.run(statement, parameters, Scope::Alone).await {
                Err(next)
                    if next.kind() == ErrorKind::DamagedPage
                        && attempt.is_some()
                        && clock::now() < limit =>
                {
                    error = next
                }
                outcome => return outcome,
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
        if statement.makes_own_object() {
            self.check_home_for_objects()?;
        }
        let mut needs_turn = self.starts_with_turn(statement, will_write);
        if !needs_turn && self.begin_history(statement) && self.head_start.begin(statement) {
            Box::pin(self.take_head_start()).await?;
        }
        loop {
            if needs_turn && self.turn.is_none() {
                self.lock_for_writing()
                    .await
                    .inspect_err(|_| self.loosen())?;
            } else if self.read_barrier.is_some() && !self.is_pinned() {
                self.pass_read_barrier().await?;
            }
            let mut started = match self.wish_for_slot_ahead(statement) {
                None => self.start(statement, parameters, None),
                Some(holder) => Box::pin(self.restart(statement, parameters, holder)).await,
            };
            while let Some(holder) = self.take_wish_for_slot() {
                started = Box::pin(self.restart(statement, parameters, holder)).await;
            }
            // Invariant 2. SQLite asks for its lock before it changes anything.
            needs_turn =
                self.take_wish_for_turn() && started.is_err() && !self.has_lost_transaction();
            if !needs_turn {
                let result = self.conclude(statement, started);
                self.record_execute(statement, parameters, &result);
                return result;
            }
            let counters = self.counters;
            self.connection().handle.set_counters(counters);
            self.after_statement()?;
        }
    }

    #[inline]
    pub(super) fn starts_with_turn(&self, statement: &Statement, will_write: bool) -> bool {
        let is_write = match self.is_personal() || statement.makes_own_object() {
            // With temporary tables around, only SQLite knows whether a write is to the database.
            true => will_write && self.database.check_is_leader().is_ok(),
            false => will_write || statement.may_write(),
        };
        is_write && self.may_write() && !self.is_concurrent()
    }

    pub(super) fn take_wish_for_turn(&mut self) -> bool {
        (self.connection.as_mut()).is_some_and(|one| std::mem::take(&mut one.view_mut().wants_turn))
    }

    #[inline]
    pub(super) fn compile(&mut self, statement: &Statement) -> Result<Compiled> {
        self.ready_connection()?;
        self.connection().compile(statement)
    }

    #[inline]
    fn ready_connection(&mut self) -> Result<()> {
        if !self.is_pinned() {
            self.pin(false)?;
        }
        let connection = self.connection.as_mut().expect("it is pinned");
        connection.handle.context_mut().watch.deadline = self.deadline;
        connection.apply_pragmas(&self.pragmas)
    }

    /// Takes the first step, and for a write all the others. One that has queued for a slot brings it along.
    pub(super) fn start(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        slot: Option<SlotHolder>,
    ) -> Result<Started> {
        self.ready_connection()?;
        if statement.verb() == Verb::Release {
            self.check_release(statement)?;
        }
        self.open_transaction_in_sqlite()?;
        let commits_on_finishing = self.turn.is_some() && self.transaction.is_none();
        let tape_limit = self
            .history
            .is_recording()
            .then_some(self.database.limits.max_replay_size);
        let queueing = self.queueing();
        let _starting = SqlThread::start(statement.hash());
        let connection = self.connection();
        (connection.handle.context_mut().tapes).record(tape_limit.unwrap_or_default());
        let compiled = connection.compile(statement)?;
        let description = compiled.description.clone();
        let mut ready = check_parameters(&description, parameters)
            .and_then(|()| connection.handle.bind(&compiled.key, parameters));
        if let Some(prelude) = &compiled.prelude {
            ready = ready.and_then(|()| self.run_prelude(prelude));
        }
        let connection = self.connection();
        if let Err(error) = ready {
            connection.put_away(compiled);
            return Err(error);
        }
        let watch = &mut connection.handle.context_mut().watch;
        (watch.hash, watch.age.is_indivisible) = (statement.hash(), statement.is_indivisible());
        if let Some(slot) = slot {
            watch.slot = slot;
        }
        // An interrupt leaves no trace of a query, while it rolls a write's whole transaction back.
        let is_query = statement.verb() == Verb::Select && description.read_only;
        let queueing = match queueing {
            Queueing::Block if is_query => Queueing::Restart,
            queueing => queueing,
        };
        let outcome = match connection.handle.step_with_slot(&compiled.key, queueing) {
            Ok(true) if description.read_only && !commits_on_finishing => {
                let has_row = true;
                return Ok((description, Ok(Source::Running { compiled, has_row })));
            }
            Ok(true) => self.spool_rows(&compiled).map(Source::Spooled),
            Ok(false) => Ok(Source::Done),
            Err(error) => Err(error),
        };
        self.retire(compiled);
        match outcome {
            Err(error) if self.connection().view().wants_turn => Err(error),
            outcome => Ok((description, outcome)),
        }
    }

    /// Steps a write to its end, so that it commits before anyone sees a row of it.
    fn spool_rows(&mut self, compiled: &Compiled) -> Result<Box<Spool>> {
        let (memory, limits) = (self.spooled_memory(), &self.database.limits);
        let allowed = match memory > limits.max_statement_memory {
            true => Err(limits.out_of_memory()),
            false => self.spooled.try_resize(memory as usize),
        };
        if let Err(error) = allowed {
            self.connection().handle.context_mut().interrupt(error);
        }
        let queueing = self.queueing();
        let connection = self.connection.as_mut().expect("it is running");
        let mut spool = Box::new(Spool::new(connection.view().scratch()));
        let handle = &mut connection.handle;
        loop {
            let row = handle.row(&compiled.key);
            // `PRAGMA incremental_vacuum` stops at each page, with no columns.
            if !row.is_empty()
                && let Err(error) = self.row_copies.cover(&row).and_then(|()| spool.push(row))
            {
                // Merely resetting the statement would commit it.
                handle.context_mut().interrupt(error);
            }
            if !handle.step_with_slot(&compiled.key, queueing)? {
                return Ok(spool);
            }
        }
    }

    /// Puts away a statement that has run, and notes what it did to the connection's settings.
    #[inline]
    pub(super) fn retire(&mut self, compiled: Compiled) {
        let session_pragma = compiled.session_pragma;
        let connection = self.connection();
        connection.put_away(compiled);
        let watch = &mut connection.handle.context_mut().watch;
        watch.age.is_indivisible = false;
        if !watch.wants_slot {
            watch.slot = SlotHolder::default();
        }
        if let Some(index) = session_pragma
            && let Ok(value) = connection.read_pragma(index)
        {
            self.pragmas.0[index] = value;
        }
    }

    pub(super) fn conclude(
        &mut self,
        statement: &Statement,
        started: Result<Started>,
    ) -> Result<Cursor> {
        let verb = statement.verb();
        let is_first_savepoint = verb == Verb::Savepoint && self.transaction.is_none();
        if verb != Verb::Select
            && let Some(connection) = &mut self.connection
        {
            self.counters = connection.handle.counters();
            let has_new_schema = match connection.has_changed_schema() {
                true => verb == Verb::RollbackTo,
                false => connection.handle.context().has_edited_schema,
            };
            if verb.changes_schema() || has_new_schema {
                connection.note_schema_change();
            }
            if let Some(transaction) = &mut self.transaction {
                transaction.has_savepoints |= verb == Verb::Savepoint;
            }
        }
        let changes = self.counters.changes as u64 * u64::from(verb.changes_rows());
        match started {
            Ok((description, Ok(source @ Source::Running { .. }))) => {
                Ok(self.open_cursor(description, source, 0))
            }
            Ok((description, Ok(source))) => {
                self.after_statement()?;
                if is_first_savepoint && let Some(transaction) = &mut self.transaction {
                    transaction.first_savepoint = Some(savepoint_name(statement).into());
                }
                Ok(self.open_cursor(description, source, changes))
            }
            Ok((_, Err(error))) | Err(error) => Err(self.after_failure(error)),
        }
    }

    pub(super) fn completion(&self, changes: u64) -> Completion {
        Completion {
            changes,
            last_insert_rowid: self.counters.last_insert_rowid,
        }
    }
}

/// A statement that SQLite has run at least in part, and what came of it.
pub(super) type Started = (Arc<Description>, Result<Source>);

#[inline]
fn check_parameters(description: &Description, parameters: &Values) -> Result<()> {
    let (needed, given) = (description.parameters.len(), parameters.len());
    if needed == given {
        return Ok(());
    }
    let message = format!("the statement has {needed} parameters, but {given} values were given");
    Err(Error::new(ErrorKind::Parameters, message))
}
