//! Times one session's statements, and publishes what the session is doing.
//!
//! A statement lasts from its start until its result is closed or the next one starts. That includes the
//! waits for the write lock and for a leader. It leaves out the waits for the client, and the wait for
//! the disk, during which the session is already free for its next statement.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use dolerite_engine::{Cursor, Error, ErrorKind, Result, Statement, TransactionState};
use dolerite_platform::clock;

use super::{Activity, ClientAddress, Monitor, WorkKind, error_name};
use crate::identity::Identity;

/// A statement with more bytes than this is forgotten when it ends, so that an idle session holds little memory.
const LONGEST_KEPT: usize = 4096;

pub(crate) struct Meter {
    monitor: Arc<Monitor>,
    activity: Arc<Activity>,
    session_id: u64,
    is_counted: bool,
    /// The statement that `activity` shows. With this copy, running the same statement again takes no lock.
    shown: Option<Statement>,
    running: Option<Running>,
}

struct Running {
    kind: WorkKind,
    /// Each wait for the client moves the start forward, so that it does not count.
    started: Instant,
    paused: Option<Instant>,
    cursor: Option<usize>,
    error: Option<ErrorKind>,
}

impl Meter {
    pub fn new(monitor: Arc<Monitor>, identity: &Identity, database: &str) -> Self {
        Self {
            monitor,
            activity: Arc::new(Activity::new(identity, database)),
            session_id: 0,
            is_counted: true,
            shown: None,
            running: None,
        }
    }

    pub fn activity(&self) -> &Arc<Activity> {
        &self.activity
    }

    pub fn session_id(&self) -> u64 {
        self.session_id
    }

    pub fn set_session_id(&mut self, id: u64) {
        self.session_id = id;
    }

    /// Leaves the session out of the metrics, because the node that forwards its work counts that.
    pub fn stop_counting(&mut self) {
        self.is_counted = false;
    }

    pub fn set_client_address(&self, origin: ClientAddress) {
        *self.activity.origin.lock() = Some(origin);
    }

    #[inline]
    pub fn begin_statement(&mut self, statement: &Statement) {
        self.end();
        if self.shown.as_ref() != Some(statement) {
            self.show(Some(statement.clone()));
        }
        self.start(WorkKind::of(statement.verb()));
    }

    /// Begins to time work that is not a statement, such as a cache command.
    #[inline]
    pub fn begin(&mut self, kind: WorkKind) {
        self.end();
        if self.shown.is_some() {
            self.show(None);
        }
        self.start(kind);
    }

    fn show(&mut self, statement: Option<Statement>) {
        self.activity.statement.lock().clone_from(&statement);
        self.shown = statement;
    }

    #[inline]
    fn start(&mut self, kind: WorkKind) {
        let started = clock::now();
        self.activity.set_active(true, started);
        self.running = Some(Running {
            kind,
            started,
            paused: None,
            cursor: None,
            error: None,
        });
    }

    /// Records that the statement has a result to be read, or has failed.
    #[inline]
    pub fn statement_started(&mut self, outcome: &Result<Cursor>) {
        match (outcome, &mut self.running) {
            (Ok(cursor), Some(running)) => running.cursor = Some(cursor.number()),
            _ => self.end_with(outcome),
        }
    }

    /// Counts an error, unless the running statement has just given one of the same kind.
    #[cold]
    pub fn record_error(&mut self, error: &Error) {
        let running = self.running.as_mut();
        let earlier = running.and_then(|running| running.error.replace(error.kind()));
        // The protocol plans the statement again, and the client hears nothing.
        let is_hidden = error.kind() == ErrorKind::SchemaChanged;
        if self.is_counted && !is_hidden && earlier != Some(error.kind()) {
            self.monitor.count_error(error);
        }
    }

    #[inline]
    pub fn cursor_closed(&mut self, cursor: &Cursor) {
        if (self.running.as_ref()).is_some_and(|running| running.cursor == Some(cursor.number())) {
            self.end();
        }
    }

    /// Stops the clock while the session waits for its client.
    #[inline]
    pub fn pause(&mut self, state: TransactionState) {
        let is_in_transaction = state != TransactionState::Idle;
        (self.activity.is_in_transaction).store(is_in_transaction, Relaxed);
        if let Some(running) = &mut self.running {
            let paused = *running.paused.get_or_insert_with(clock::now);
            self.activity.set_active(false, paused);
        }
    }

    #[inline]
    pub fn resume(&mut self) {
        if let Some(running) = &mut self.running
            && let Some(paused) = running.paused.take()
        {
            running.started += clock::since(paused);
            self.activity.set_active(true, running.started);
        }
    }

    #[inline]
    pub fn end_with<T>(&mut self, outcome: &Result<T>) {
        if let Err(error) = outcome {
            self.record_error(error);
        }
        self.end();
    }

    #[inline]
    pub fn end(&mut self) {
        let Some(running) = self.running.take() else {
            return;
        };
        let ended = running.paused.unwrap_or_else(clock::now);
        self.activity.set_active(false, ended);
        if self.is_counted {
            let time = ended - running.started;
            self.monitor.counters().times[running.kind as usize].add(time);
            if (self.monitor.slow_statement).is_some_and(|threshold| time >= threshold) {
                self.log_slow(&running, time);
            }
        }
        if (self.shown.as_ref()).is_some_and(|shown| shown.sql().len() > LONGEST_KEPT) {
            self.show(None);
        }
    }

    /// An error's message is left out, since it may quote a value.
    #[cold]
    fn log_slow(&self, running: &Running, time: Duration) {
        self.monitor
            .counters()
            .slow_statements
            .fetch_add(1, Relaxed);
        let activity = &*self.activity;
        tracing::warn!(
            duration_ms = time.as_micros() as f64 / 1000.0,
            kind = running.kind.name(),
            session = self.session_id,
            user = activity.identity.user(),
            database = &*activity.database,
            protocol = activity.protocol(),
            client = activity.client(),
            error = running.error.map(error_name),
            statement = activity.statement(),
            "slow statement"
        );
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.end();
    }
}
