//! A session's timeouts: those of its statement and of a wait for the write lock, and those of a transaction whose client is silent.

use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use dolerite_platform::clock;
use humantime::format_duration;

use super::borrowed::BorrowedConnection;
use super::reservation::LockReservation;
use crate::connection::Connection;
use crate::control::statement_timeout;
use crate::sql::statement::RowLock;
use crate::{Control, Error, ErrorKind, LazyTimer, Result};

/// How often a transaction that is past its age, but in nobody's way, is checked again.
const RECHECK: Duration = Duration::from_secs(1);

/// How long `NOWAIT` waits. The write lock covers the whole database, so without this a query would fail because
/// of a single statement's write to any other table.
const NOWAIT_GRACE: Duration = Duration::from_millis(10);

/// A timeout of zero means none.
#[inline]
pub(super) fn deadline_after(timeout: Duration) -> Option<Instant> {
    if timeout.is_zero() {
        None
    } else {
        clock::now().checked_add(timeout)
    }
}

/// How long a statement waits for the write lock.
pub(super) enum LockTimeout {
    Setting(Duration),
    NoWait,
}

impl LockTimeout {
    #[inline]
    pub fn new(row_lock: Option<RowLock>, setting: Duration) -> Self {
        match row_lock {
            Some(RowLock::NoWait) => Self::NoWait,
            _ => Self::Setting(setting),
        }
    }

    #[inline]
    pub fn duration(&self) -> Duration {
        match self {
            Self::Setting(timeout) => *timeout,
            Self::NoWait => NOWAIT_GRACE,
        }
    }

    #[cold]
    pub fn error(&self) -> Error {
        let message = match self {
            Self::Setting(timeout) => format!(
                "canceling statement: it waited {} for the write lock (lock_timeout)",
                format_duration(*timeout)
            ),
            Self::NoWait => {
                "could not obtain lock: another transaction has the database's write lock"
                    .to_owned()
            }
        };
        Error::new(ErrorKind::LockTimeout, message)
    }
}

#[derive(Default)]
pub(super) struct Timers {
    /// When the current statement times out.
    pub deadline: Option<Instant>,
    /// When the holder of the write lock was first found waiting for its client.
    silent_since: Option<Instant>,
    /// The wait for the client has been polled once since the session was stopped.
    has_had_last_poll: bool,
    pub timer: LazyTimer,
}

impl Timers {
    #[inline]
    pub fn end_silence(&mut self) {
        self.silent_since = None;
    }

    /// Ready with an error at the statement's deadline, and without one at `limit`, whichever comes first.
    pub fn poll_deadline(
        &mut self,
        context: &mut Context<'_>,
        limit: Option<Instant>,
    ) -> Poll<Result<()>> {
        let Some(first) = self.deadline.into_iter().chain(limit).min() else {
            return Poll::Pending;
        };
        ready!(self.timer.poll(context, first));
        if Some(first) == self.deadline {
            return Poll::Ready(Err(statement_timeout()));
        }
        Poll::Ready(Ok(()))
    }

    /// Fails if the session is stopped, but not the first time: a socket may only be yielding before it sends.
    #[inline]
    fn check_stopped(&mut self, control: &Control, context: &Context<'_>) -> Result<()> {
        if let Err(stopped) = control.check_stopped() {
            if std::mem::replace(&mut self.has_had_last_poll, true) {
                return Err(stopped);
            }
            context.waker().wake_by_ref();
        }
        Ok(())
    }

    /// Moves the statement's deadline by the time that it has spent waiting for its client.
    fn resume(&mut self, connection: &mut Connection, paused_at: Instant) {
        if let Some(deadline) = &mut self.deadline {
            *deadline += clock::since(paused_at);
            connection.progress().deadline = self.deadline;
        }
    }

    /// Ready with the reason to abort a transaction that has been waiting for its client since `paused_at`.
    fn poll_silence(
        &mut self,
        context: &mut Context<'_>,
        connection: &mut Connection,
        holds_lock: bool,
        paused_at: Instant,
    ) -> Poll<Error> {
        loop {
            match self.check_silence(connection, holds_lock, paused_at) {
                Ok(next_check) => ready!(self.timer.poll(context, next_check)),
                Err(reason) => return Poll::Ready(reason),
            }
        }
    }

    /// Returns when to check again.
    fn check_silence(
        &mut self,
        connection: &mut Connection,
        holds_lock: bool,
        paused_at: Instant,
    ) -> Result<Instant> {
        let now = clock::now();
        let limits = *connection.view().limits();
        connection.check_age(now, now - paused_at)?;
        let mut next = connection.view_mut().pinned_at(now) + limits.max_transaction_age;
        if next <= now {
            next = now + RECHECK;
        }
        if !holds_lock {
            return Ok(next);
        }
        let silence_ends = *self.silent_since.get_or_insert(now) + limits.idle_writer_timeout;
        if now < silence_ends {
            return Ok(next.min(silence_ends));
        }
        let message = format!(
            "the transaction was rolled back: its client was silent for {} while it held the write lock \
             (--idle-writer-timeout)",
            format_duration(limits.idle_writer_timeout)
        );
        Err(Error::new(ErrorKind::IdleInTransaction, message))
    }
}

/// One wait for the client's socket.
#[derive(Default)]
pub(super) struct ClientWait {
    /// When the wait was first found to hold a pin.
    paused_at: Option<Instant>,
}

impl ClientWait {
    /// Call it whenever the socket is not ready. Gives the reason if the transaction must be aborted, and fails if
    /// the session is stopped.
    #[inline]
    pub fn check(
        &mut self,
        context: &mut Context<'_>,
        timers: &mut Timers,
        borrowed: &mut BorrowedConnection,
        reservation: &mut LockReservation,
        holds_lock: bool,
    ) -> Result<Option<Error>> {
        let control = &borrowed.control;
        control.register(context.waker());
        timers.check_stopped(control, context)?;
        reservation.poll_expiry(control, &mut timers.timer, context);
        let Some(connection) = borrowed.pinned() else {
            return Ok(None);
        };
        let paused_at = *self.paused_at.get_or_insert_with(clock::now);
        match timers.poll_silence(context, connection, holds_lock, paused_at) {
            Poll::Ready(reason) => Ok(Some(reason)),
            Poll::Pending => Ok(None),
        }
    }

    /// Call it when the socket is ready.
    #[inline]
    pub fn end(self, timers: &mut Timers, borrowed: &mut BorrowedConnection) {
        timers.has_had_last_poll = false;
        let Some(paused_at) = self.paused_at else {
            return;
        };
        // The client has sent something, though perhaps only part of a statement. That restarts
        // --idle-writer-timeout only if no other writer waits, or a trickle of bytes could keep the write lock.
        if !borrowed.database.has_waiting_writers() {
            timers.end_silence();
        }
        if let Some(connection) = borrowed.get_mut() {
            timers.resume(connection, paused_at);
        }
    }
}
