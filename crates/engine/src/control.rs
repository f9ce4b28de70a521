//! How a session is stopped from outside, and how a running statement finds out.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use atomic_waker::AtomicWaker;
use dolerite_platform::clock;
use parking_lot::Mutex;

use crate::age::AgeLimit;
use crate::database::WriteLock;
use crate::slots::{self, SlotHolder};
use crate::view::FileView;
use crate::{Directory, Error, ErrorKind, SqlThread, Statement};

/// A client may close its socket without waiting for replies, and its short statements still run.
pub(crate) const HANGUP_GRACE: Duration = Duration::from_secs(1);
/// A statement without a deadline reads the clock once in this many progress checks.
const CHECKS_PER_CLOCK: u32 = 32;

/// The handle by which other threads cancel a session's statement or stop the session.
#[derive(Default)]
pub struct Control {
    is_cancelled: AtomicBool,
    is_stopped: AtomicBool,
    is_killed: AtomicBool,
    hangup: Mutex<Arc<AtomicBool>>,
    waker: AtomicWaker,
    /// A pooled connection keeps its last session's control, and must not keep the node alive by it.
    directory: Mutex<Option<Weak<dyn Directory>>>,
    /// The write lock of a lock reservation, and when that expires. It is here so that a running statement can give it up.
    pub(crate) reserved_lock: Mutex<Option<(WriteLock, Instant)>>,
}

impl Control {
    /// Fails the statement that is running or waiting, if there is one.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, SeqCst);
        self.waker.wake();
    }

    /// Fails every statement from now on.
    pub fn stop(&self) {
        self.is_stopped.store(true, SeqCst);
        self.waker.wake();
    }

    /// Like [`Control::stop`], but the client is told that only its session has ended, and not the server.
    pub fn kill(&self) {
        self.is_killed.store(true, SeqCst);
        self.stop();
    }

    /// Long statements fail once `hangup` is set. A session that moves to another socket watches that one.
    pub fn watch_hangup(&self, hangup: Arc<AtomicBool>) {
        *self.hangup.lock() = hangup;
    }

    pub fn has_hung_up(&self) -> bool {
        self.hangup.lock().load(SeqCst)
    }

    /// Says what the session's statements ask about users and databases.
    pub fn set_directory(&self, directory: Weak<dyn Directory>) {
        *self.directory.lock() = Some(directory);
    }

    pub(crate) fn directory(&self) -> Option<Arc<dyn Directory>> {
        self.directory.lock().as_ref()?.upgrade()
    }

    /// `waker` is woken by a cancel or a stop.
    pub fn register(&self, waker: &Waker) {
        self.waker.register(waker);
    }

    pub fn clear_cancel(&self) {
        if self.is_cancelled.load(SeqCst) {
            self.is_cancelled.store(false, SeqCst);
        }
    }

    #[inline]
    pub fn check_stopped(&self) -> Result<(), Error> {
        match self.is_stopped.load(SeqCst) {
            true => Err(self.why_stopped()),
            false => Ok(()),
        }
    }

    #[cold]
    fn why_stopped(&self) -> Error {
        match self.is_killed.load(SeqCst) {
            true => Error::new(
                ErrorKind::SessionLost,
                "this session was ended by KILL SESSION",
            ),
            false => dolerite_store::Error::Closed.into(),
        }
    }

    /// Fails if the session is stopped or its statement is cancelled. A cancel is reported once.
    #[inline]
    pub fn check(&self) -> Result<(), Error> {
        if self.is_cancelled.load(SeqCst) {
            self.clear_cancel();
            let message = "canceling statement due to user request";
            return Err(Error::new(ErrorKind::Cancelled, message));
        }
        self.check_stopped()
    }
}

pub(crate) fn statement_timeout() -> Error {
    let message = "canceling statement due to statement timeout";
    Error::new(ErrorKind::StatementTimeout, message)
}

pub(crate) fn client_has_gone() -> Error {
    Error::new(ErrorKind::Cancelled, "the client has gone")
}

/// What a slow statement does when no slot is free.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Queueing {
    /// The statement needs no slot.
    #[default]
    Exempt,
    /// The statement is interrupted, waits without a thread, and starts again.
    Restart,
    /// The statement's thread waits.
    Block,
}

/// Decides whether a running statement may go on. SQLite asks every hundred instructions, and for each page.
#[derive(Default)]
pub(crate) struct ProgressCheck {
    /// The engine's own statements have no control, since they must not be stopped.
    pub control: Option<Arc<Control>>,
    pub deadline: Option<Instant>,
    pub age: AgeLimit,
    pub queueing: Queueing,
    slot: SlotHolder,
    /// The hash of the latest statement's text.
    hash: u64,
    /// The statement was interrupted so that it can queue for a slot.
    wants_slot: bool,
    checks: u32,
    checks_before_statement: u32,
}

impl ProgressCheck {
    #[inline]
    pub fn begin_statement(&mut self, statement: &Statement, slot: Option<SlotHolder>) {
        self.hash = statement.hash();
        self.checks_before_statement = self.checks;
        self.age.is_indivisible = statement.is_indivisible();
        if let Some(slot) = slot {
            self.slot = slot;
        }
    }

    #[inline]
    pub fn end_statement(&mut self) {
        self.age.is_indivisible = false;
        if !self.wants_slot {
            self.free_slot();
        }
    }

    /// A measure of the latest statement's work that does not depend on the clock.
    pub fn checks_of_statement(&self) -> u32 {
        self.checks.wrapping_sub(self.checks_before_statement)
    }

    pub fn free_slot(&mut self) {
        self.slot = SlotHolder::default();
    }

    /// `Some` if the last statement was interrupted so that it can queue for a slot.
    #[inline]
    pub fn take_slot_request(&mut self) -> Option<SlotHolder> {
        std::mem::take(&mut self.wants_slot).then(|| std::mem::take(&mut self.slot))
    }

    #[inline]
    pub fn check(&mut self, view: &mut FileView) -> Result<(), Error> {
        // SQLite asks once more after it has committed, when an error would be a lie.
        let Some(control) = self.control.as_ref().filter(|_| !view.has_committed()) else {
            return Ok(());
        };
        control.check()?;
        self.checks = self.checks.wrapping_add(1);
        if self.deadline.is_none() && !self.checks.is_multiple_of(CHECKS_PER_CLOCK) {
            return Ok(());
        }
        if let Some(loss) = view.loss() {
            return Err(loss);
        }
        let now = clock::now();
        if self.deadline.is_some_and(|deadline| now >= deadline) {
            return Err(statement_timeout());
        }
        if !self.checks.is_multiple_of(CHECKS_PER_CLOCK) {
            return Ok(());
        }
        if self.age.waiting_writers.any() {
            control
                .reserved_lock
                .lock()
                .take_if(|(_, until)| now >= *until);
        }
        if now - view.pinned_at(now) > HANGUP_GRACE && control.has_hung_up() {
            return Err(client_has_gone());
        }
        SqlThread::check()?;
        let mut check_age = |now| self.age.check(view, now, Duration::ZERO);
        check_age(now)?;
        match self.queueing {
            Queueing::Exempt => Ok(()),
            _ if !self.wants_slot && self.slot.may_run(self.hash, now) => Ok(()),
            Queueing::Block => slots::block(self.slot.queue(control, self.deadline, check_age)),
            Queueing::Restart => {
                self.wants_slot = true;
                let message = "the statement was interrupted to wait for others that are running";
                Err(Error::new(ErrorKind::Cancelled, message))
            }
        }
    }
}
