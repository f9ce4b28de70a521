//! Times one session's work, a piece at a time.
//!
//! A statement lasts from its start until its result is closed or the next one starts. That includes the
//! waits for the turn to write and for a leader. It leaves out the waits for the client, and the wait for
//! the disk, during which the session is already free for its next statement.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::{Activity, Kind, Monitor, Origin, error_name};
use crate::{Cursor, Error, ErrorKind, Identity, Node, Result, Statement, TransactionState};

/// A longer statement is let go when it ends, so that an idle session holds little.
const LONGEST_KEPT: usize = 4096;

pub(crate) struct Meter {
    monitor: Arc<Monitor>,
    pub activity: Arc<Activity>,
    /// The session's number, for the log.
    pub id: u64,
    /// The node that forwards the session's work counts it.
    pub is_counted: bool,
    /// What `activity` shows. Running the same statement again takes no lock.
    shown: Option<Statement>,
    running: Option<Running>,
}

struct Running {
    kind: Kind,
    /// Moved on by each wait for the client.
    started: Instant,
    paused: Option<Instant>,
    cursor: Option<usize>,
    error: Option<ErrorKind>,
}

impl Meter {
    pub fn new(node: &Node, identity: &Identity, database: &str) -> Self {
        Self {
            monitor: node.monitor.clone(),
            activity: Arc::new(Activity::new(identity, database)),
            id: 0,
            is_counted: true,
            shown: None,
            running: None,
        }
    }

    pub fn set_origin(&self, origin: Origin) {
        *self.activity.origin.lock() = Some(origin);
    }

    #[inline]
    pub fn begin_statement(&mut self, statement: &Statement) {
        self.end();
        if self.shown.as_ref() != Some(statement) {
            self.show(Some(statement.clone()));
        }
        self.start(Kind::of(statement.verb()));
    }

    /// Work that is not a statement.
    #[inline]
    pub fn begin(&mut self, kind: Kind) {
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
    fn start(&mut self, kind: Kind) {
        let started = Instant::now();
        self.publish(true, started);
        self.running = Some(Running {
            kind,
            started,
            paused: None,
            cursor: None,
            error: None,
        });
    }

    #[inline]
    fn publish(&self, is_active: bool, now: Instant) {
        let activity = &*self.activity;
        let since_opened = (now - activity.opened).as_nanos() as u64;
        activity.changed.store(since_opened, Relaxed);
        activity.is_active.store(is_active, Relaxed);
    }

    /// The statement has a result to be read, or has failed.
    #[inline]
    pub fn note_start(&mut self, outcome: &Result<Cursor>) {
        match (outcome, &mut self.running) {
            (Ok(cursor), Some(running)) => running.cursor = Some(cursor.number()),
            _ => self.end_with(outcome),
        }
    }

    #[cold]
    pub fn note_error(&mut self, error: &Error) {
        let running = self.running.as_mut();
        let earlier = running.and_then(|running| running.error.replace(error.kind()));
        if self.is_counted && earlier != Some(error.kind()) {
            self.monitor.count_error(error);
        }
    }

    #[inline]
    pub fn note_finish(&mut self, cursor: &Cursor) {
        if (self.running.as_ref()).is_some_and(|running| running.cursor == Some(cursor.number())) {
            self.end();
        }
    }

    /// The session is about to wait for its client.
    #[inline]
    pub fn pause(&mut self, state: TransactionState) {
        let is_in_transaction = state != TransactionState::Idle;
        (self.activity.is_in_transaction).store(is_in_transaction, Relaxed);
        if let Some(running) = &mut self.running {
            let paused = *running.paused.get_or_insert_with(Instant::now);
            self.publish(false, paused);
        }
    }

    #[inline]
    pub fn resume(&mut self) {
        if let Some(running) = &mut self.running
            && let Some(paused) = running.paused.take()
        {
            running.started += paused.elapsed();
            let started = running.started;
            self.publish(true, started);
        }
    }

    #[inline]
    pub fn end_with<T>(&mut self, outcome: &Result<T>) {
        if let Err(error) = outcome {
            self.note_error(error);
        }
        self.end();
    }

    #[inline]
    pub fn end(&mut self) {
        let Some(running) = self.running.take() else {
            return;
        };
        let ended = running.paused.unwrap_or_else(Instant::now);
        self.publish(false, ended);
        if self.is_counted {
            let time = ended - running.started;
            self.monitor.lane().times[running.kind as usize].add(time);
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
        self.monitor.lane().slow_statements.fetch_add(1, Relaxed);
        let activity = &*self.activity;
        tracing::warn!(
            duration_ms = time.as_micros() as f64 / 1000.0,
            kind = running.kind.name(),
            session = self.id,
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
