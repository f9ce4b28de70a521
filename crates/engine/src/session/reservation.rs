//! Lock reservations, which keep a client that retries a transaction from starving.
//!
//! When the same transaction has met two conflicts in a row, its next attempt takes the write lock before it reads,
//! and keeps it in reserve. Nothing can then change under it. The reservation expires if the client is much slower
//! than last time, so it delays other writers briefly and never fails them.

use std::task::Context;
use std::time::{Duration, Instant};

use dolerite_platform::clock;
use serde::{Deserialize, Serialize};

use crate::database::WriteLock;
use crate::{Control, LazyTimer, Statement};

const CONFLICTS_NEEDED: u32 = 2;
const SHORTEST_RESERVATION: Duration = Duration::from_millis(50);
const LONGEST_RESERVATION: Duration = Duration::from_secs(1);
/// How long an attempt waits for the lock before it runs without. The time doubles with each further conflict.
const FIRST_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_DOUBLINGS: u32 = 4;

/// How the session's latest transaction has fared. It follows the session to other nodes.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Attempts {
    /// The hash of the first statement, which tells a retry from another transaction.
    first_statement: u64,
    conflicts: u32,
    /// How long the last attempt ran before it needed the write lock.
    duration: Duration,
}

#[derive(Default)]
pub(super) struct LockReservation {
    pub attempts: Attempts,
    /// The lock itself is in the session's [`Control`], where a running statement can give it up.
    expires_at: Option<Instant>,
}

impl LockReservation {
    /// Counts an attempt that begins with `statement`. If it should reserve the lock, returns how long to wait for it.
    #[inline]
    pub fn begin_attempt(&mut self, statement: &Statement) -> Option<Duration> {
        if self.attempts.first_statement != statement.hash() {
            self.attempts.first_statement = statement.hash();
            self.attempts.conflicts = 0;
        }
        let doublings = self.attempts.conflicts.checked_sub(CONFLICTS_NEEDED)?;
        self.expires_at
            .is_none()
            .then(|| FIRST_TIMEOUT * (1 << doublings.min(MAX_DOUBLINGS)))
    }

    pub fn record_duration(&mut self, duration: Duration) {
        self.attempts.duration = duration;
    }

    pub fn record_conflict(&mut self) {
        self.attempts.conflicts += 1;
    }

    pub fn record_commit(&mut self) {
        self.attempts.conflicts = 0;
    }

    pub fn reserve(&mut self, control: &Control, lock: WriteLock) {
        let time = SHORTEST_RESERVATION + 2 * self.attempts.duration;
        let expires_at = clock::now() + time.min(LONGEST_RESERVATION);
        *control.reserved_lock.lock() = Some((lock, expires_at));
        self.expires_at = Some(expires_at);
    }

    /// Ends the reservation. Returns the lock unless it has been given up.
    #[inline]
    pub fn take(&mut self, control: &Control) -> Option<WriteLock> {
        self.expires_at.take()?;
        control.reserved_lock.lock().take().map(|(lock, _)| lock)
    }

    /// Gives up the lock if the reservation has expired, or else arranges to be woken when it does.
    #[inline]
    pub fn poll_expiry(
        &mut self,
        control: &Control,
        timer: &mut LazyTimer,
        context: &mut Context<'_>,
    ) {
        if self
            .expires_at
            .is_some_and(|at| timer.poll(context, at).is_ready())
        {
            self.take(control);
            self.attempts.conflicts = 0;
        }
    }
}
