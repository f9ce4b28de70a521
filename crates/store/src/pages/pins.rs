//! What each reader of a database may be looking at.
//!
//! A reader announces itself in a slot of its own cache line, and then reads. Whoever wants to free something first
//! makes it unreachable, and then scans the slots. With a full fence on both sides, either the scan sees the reader, or
//! the reader no longer finds the thing.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use crate::CommitNumber;

const NONE: u64 = u64::MAX;

#[derive(Default)]
pub(crate) struct Pins {
    /// The epoch advances each time something is made unreachable.
    epoch: CachePadded<AtomicU64>,
    slots: Mutex<slab::Slab<Arc<CachePadded<SlotState>>>>,
}

struct SlotState {
    commit: AtomicU64,
    /// The epoch at which the reader began to hold pages.
    pinned_at: AtomicU64,
    /// The epoch at which the reader began to walk a chain of versions, for as long as that takes.
    walking_at: AtomicU64,
}

pub(super) struct Slot {
    pins: Arc<Pins>,
    key: usize,
    state: Arc<CachePadded<SlotState>>,
}

pub(crate) struct ActivePins {
    /// The pinned commits, sorted.
    commits: Vec<CommitNumber>,
    pub(super) oldest_pin: u64,
    pub(super) oldest_walk: u64,
}

impl Pins {
    pub(super) fn register(self: &Arc<Self>) -> Slot {
        let state = Arc::new(CachePadded::new(SlotState {
            commit: AtomicU64::new(NONE),
            pinned_at: AtomicU64::new(NONE),
            walking_at: AtomicU64::new(NONE),
        }));
        Slot {
            pins: self.clone(),
            key: self.slots.lock().insert(state.clone()),
            state,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.slots.lock().is_empty()
    }

    /// Ends an epoch and returns it. Readers of later epochs cannot reach what was unlinked before.
    pub(super) fn end_epoch(&self) -> u64 {
        self.epoch.fetch_add(1, SeqCst)
    }

    pub fn scan(&self) -> ActivePins {
        // The epoch is read first, so that this scan cannot free anything that is retired after it.
        let epoch = self.epoch.load(SeqCst);
        fence(SeqCst);
        let mut active = ActivePins {
            commits: Vec::new(),
            oldest_pin: epoch,
            oldest_walk: epoch,
        };
        for (_, state) in self.slots.lock().iter() {
            let commit = state.commit.load(Acquire);
            if commit != NONE {
                active.commits.push(commit.into());
            }
            active.oldest_pin = active.oldest_pin.min(state.pinned_at.load(Acquire));
            active.oldest_walk = active.oldest_walk.min(state.walking_at.load(Acquire));
        }
        active.commits.sort_unstable();
        active
    }
}

impl ActivePins {
    /// Whether a reader has pinned a commit in `from..until`.
    pub fn any_between(&self, from: CommitNumber, until: CommitNumber) -> bool {
        let first = self.commits.partition_point(|&commit| commit < from);
        self.commits.get(first).is_some_and(|&found| found < until)
    }
}

impl Slot {
    /// The writer pins no commit, since it only ever wants each page's newest version.
    pub fn pin(&self, commit: Option<CommitNumber>) {
        let state = &self.state;
        state.pinned_at.store(self.epoch(), Relaxed);
        state.commit.store(commit.map_or(NONE, u64::from), Relaxed);
        fence(SeqCst);
    }

    pub fn release(&self) {
        self.state.commit.store(NONE, Release);
        self.state.pinned_at.store(NONE, Release);
    }

    pub fn while_walking<T>(&self, walk: impl FnOnce() -> T) -> T {
        self.state.walking_at.store(self.epoch(), Relaxed);
        fence(SeqCst);
        let found = walk();
        self.state.walking_at.store(NONE, Release);
        found
    }

    fn epoch(&self) -> u64 {
        self.pins.epoch.load(Acquire)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.pins.slots.lock().remove(self.key);
    }
}
