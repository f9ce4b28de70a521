//! The cap on slow statements that run at a time, and the queue of the rest.
//!
//! Nobody knows that a statement is slow before it has run, so each starts without a slot, and a short one
//! never needs any. One that finds no slot free waits for the first that is. Meanwhile it gets a few
//! *trials* of growing length, each on a slot that is kept for those, so that endless statements cannot keep
//! one that needs a few milliseconds waiting for ever.

use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Poll;
use std::time::{Duration, Instant};

use dolerite_platform::{clock, thread};
use futures_lite::future::or;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::control::{HANGUP_GRACE, client_has_gone, statement_timeout};
use crate::slow_texts::{self, SlowText};
use crate::{Control, Error, ErrorKind, LazyTimer, Result};

/// How long each trial lasts. The first is only for statements that queue before they start, so that those do not hold up the rest.
const TRIALS: [Duration; 4] = [
    Duration::from_millis(5),
    Duration::from_millis(5),
    Duration::from_millis(50),
    Duration::from_secs(1),
];
/// A statement is short until it has asked for a slot this often, which takes about 10,000 instructions.
/// It is counted and not timed, so that a busy machine does not make short statements queue.
const FREE_CHECKS: u32 = 3;
/// While slots are free a statement is short for this much longer, and so writes nothing that other cores share.
const FREE_TIME: Duration = Duration::from_micros(250);
/// This many slow statements with one text are a *flood*. Fewer may be an accident of a busy machine.
const MIN_FLOOD: usize = 4;

static SLOTS: OnceLock<Slots> = OnceLock::new();

/// The process's slots for slow statements.
pub struct Slots {
    count: usize,
    unlimited: Semaphore,
    trials: [Semaphore; TRIALS.len()],
    blocked: AtomicUsize,
    max_blocked: usize,
    before_blocking: fn() -> bool,
}

impl Slots {
    /// How many statements can be on trial, beside those that have a slot to their end.
    pub const TRIALS: usize = TRIALS.len();

    /// Until this is called there is no cap. Up to `max_blocked` statements may wait on their own threads.
    /// Each first calls `before_blocking`, which says whether the thread can be spared.
    pub fn set_up(count: usize, max_blocked: usize, before_blocking: fn() -> bool) {
        SLOTS.get_or_init(|| Self {
            count,
            unlimited: Semaphore::new(count.min(Semaphore::MAX_PERMITS)),
            trials: TRIALS.map(|_| Semaphore::new(1)),
            blocked: AtomicUsize::new(0),
            max_blocked,
            before_blocking,
        });
    }

    /// The threads whose statements are waiting for a slot.
    pub fn blocked_threads() -> usize {
        SLOTS.get().map_or(0, |slots| slots.blocked.load(Relaxed))
    }
}

enum Slot {
    Unlimited {
        _permit: SemaphorePermit<'static>,
    },
    Trial {
        _permit: SemaphorePermit<'static>,
        left: Duration,
    },
}

/// One statement's slot, or its progress towards one. Dropping the holder frees the slot.
#[derive(Default)]
pub(crate) struct SlotHolder {
    checks: u32,
    /// The time of the last free check, or of the first check with the slot.
    since: Option<Instant>,
    trials_used: usize,
    slot: Option<Slot>,
    slow_text: Option<SlowText>,
    /// The hash of a statement that has not started, and is slow only by its text.
    flood: Option<u64>,
}

impl SlotHolder {
    /// `Some` if a statement should queue before it starts, since many others with its text are slow.
    #[inline]
    pub fn if_flooding(hash: u64) -> Option<Self> {
        is_flood(hash).then(|| Self {
            flood: Some(hash),
            ..Self::default()
        })
    }

    /// Whether the statement has no slot, and may not start without one.
    pub fn must_queue(&self) -> bool {
        self.slot.is_none() && self.flood.is_none_or(is_flood)
    }

    /// Whether the statement with this hash may run on. It takes a slot if it needs one and one is free.
    pub fn may_run(&mut self, hash: u64, now: Instant) -> bool {
        self.checks = self.checks.saturating_add(1);
        let Some(slots) = SLOTS.get().filter(|_| self.checks >= FREE_CHECKS) else {
            return true;
        };
        let elapsed = now - *self.since.get_or_insert(now);
        if self.slot.is_none() && elapsed < FREE_TIME && slots.unlimited.available_permits() > 0 {
            return true;
        }
        self.slow_text.get_or_insert_with(|| SlowText::new(hash));
        match &self.slot {
            Some(Slot::Unlimited { .. }) => return true,
            Some(Slot::Trial { left, .. }) if elapsed < *left => return true,
            _ => (self.slot, self.flood) = (None, None),
        }
        self.trials_used = self.trials_used.max(1);
        if let Ok(_permit) = slots.unlimited.try_acquire() {
            self.take(Slot::Unlimited { _permit });
        } else if let Some(Ok(_permit)) = self.next_trial(slots).map(Semaphore::try_acquire) {
            let left = TRIALS[self.trials_used];
            self.take(Slot::Trial { _permit, left });
        }
        self.slot.is_some()
    }

    fn next_trial(&self, slots: &'static Slots) -> Option<&'static Semaphore> {
        slots.trials.get(self.trials_used)
    }

    fn take(&mut self, slot: Slot) {
        self.trials_used += usize::from(matches!(slot, Slot::Trial { .. }));
        self.slot = Some(slot);
        self.since = None;
    }

    /// Waits for a slot, first come first served, or for the end of the flood that it is waiting for.
    /// `check` is asked about once a second whether to go on.
    pub async fn queue(
        &mut self,
        control: &Control,
        deadline: Option<Instant>,
        mut check: impl FnMut(Instant) -> Result<()>,
    ) -> Result<()> {
        const OPEN: &str = "the semaphore is never closed";
        let slots = SLOTS.get().expect("only a cap makes a statement queue");
        // Writers must not wait for a statement that is waiting itself.
        control.reserved_lock.lock().take();
        let unlimited = async {
            let _permit = slots.unlimited.acquire().await.expect(OPEN);
            Slot::Unlimited { _permit }
        };
        let next_trial = self.next_trial(slots);
        let number = self.trials_used;
        let trial = async {
            let Some(semaphore) = next_trial else {
                return pending().await;
            };
            let _permit = semaphore.acquire().await.expect(OPEN);
            Slot::Trial {
                _permit,
                left: TRIALS[number],
            }
        };
        let mut either = pin!(or(unlimited, trial));
        let mut timer = LazyTimer::default();
        let mut check_at = clock::now() + HANGUP_GRACE;
        let slot = poll_fn(|context| {
            control.register(context.waker());
            control.check()?;
            if let Poll::Ready(slot) = either.as_mut().poll(context) {
                return Poll::Ready(Ok(Some(slot)));
            }
            loop {
                let next = deadline.map_or(check_at, |deadline| deadline.min(check_at));
                std::task::ready!(timer.poll(context, next));
                if Some(next) == deadline {
                    return Poll::Ready(Err(statement_timeout()));
                } else if control.has_hung_up() {
                    return Poll::Ready(Err(client_has_gone()));
                } else if !self.must_queue() {
                    return Poll::Ready(Ok(None));
                }
                let now = clock::now();
                check(now)?;
                check_at = now + HANGUP_GRACE;
            }
        });
        if let Some(slot) = slot.await? {
            self.take(slot);
        }
        Ok(())
    }
}

#[inline]
fn is_flood(hash: u64) -> bool {
    let others = slow_texts::count(hash);
    others >= MIN_FLOOD && SLOTS.get().is_some_and(|slots| others >= slots.count)
}

/// Runs `queueing` on this thread, for a statement that cannot be started again.
pub(crate) fn block(queueing: impl Future<Output = Result<()>>) -> Result<()> {
    let slots = SLOTS.get().expect("only a cap makes a statement queue");
    let has_room = slots.blocked.fetch_add(1, Relaxed) < slots.max_blocked;
    let queued = match has_room && (slots.before_blocking)() {
        true => thread::block_on(queueing),
        false => {
            let message = "too many slow statements are waiting to run (--max-running-statements)";
            Err(Error::new(ErrorKind::TooManyConnections, message))
        }
    };
    slots.blocked.fetch_sub(1, Relaxed);
    queued
}
