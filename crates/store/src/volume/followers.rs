//! What a leader knows of the room on its followers' volumes. They must write whatever it commits, so only it
//! can keep their reserves from being used up.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use dolerite_platform::{clock, thread};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// What a follower says of its volume may not yet show the commits of this long before.
const REPORT_DELAY: Duration = Duration::from_secs(1);

/// The bytes that a follower can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Room {
    /// The room for databases to grow, and for the log that carries their growth.
    pub(super) growth: u64,
    /// The room for log that a checkpoint will give back.
    pub(super) log: u64,
}

impl Room {
    pub const UNLIMITED: Self = Self {
        growth: u64::MAX,
        log: u64::MAX,
    };
}

pub(crate) struct FollowerSpace {
    /// The bytes of growth that have ever been admitted, and how far that count may go.
    taken: AtomicU64,
    ceiling: AtomicU64,
    log: AtomicU64,
    /// As much of `taken` as the followers are sure to have measured.
    known: Mutex<DelayedCounter>,
}

impl Default for FollowerSpace {
    fn default() -> Self {
        Self {
            taken: 0.into(),
            ceiling: u64::MAX.into(),
            log: u64::MAX.into(),
            known: Mutex::default(),
        }
    }
}

impl FollowerSpace {
    pub fn record(&self, room: Room) {
        let mut known = self.known.lock();
        known.record(self.taken.load(Relaxed), REPORT_DELAY);
        (self.ceiling).store(known.get().saturating_add(room.growth), Relaxed);
        self.log.store(room.log, Relaxed);
    }

    #[inline]
    pub fn log_room(&self) -> u64 {
        self.log.load(Relaxed)
    }

    /// Returns whether the followers have room for `growth`, once in the log and once in a base file. Recent commits
    /// may count twice, so before it refuses, it waits until the followers' reports include them.
    #[inline]
    pub fn take(&self, growth: u64) -> bool {
        self.try_take(2 * growth) || self.take_later(2 * growth)
    }

    #[inline]
    fn try_take(&self, bytes: u64) -> bool {
        let ceiling = self.ceiling.load(Relaxed);
        let take = |taken: u64| Some(taken + bytes).filter(|&sum| sum <= ceiling);
        ceiling == u64::MAX || self.taken.fetch_update(Relaxed, Relaxed, take).is_ok()
    }

    #[cold]
    fn take_later(&self, bytes: u64) -> bool {
        let began = clock::now();
        while clock::since(began) < 2 * REPORT_DELAY {
            let is_reported = self.known.lock().get() == self.taken.load(Relaxed);
            if self.try_take(bytes) {
                return true;
            } else if is_reported {
                break;
            }
            thread::sleep(REPORT_DELAY / 50);
        }
        false
    }
}

/// What a rising count was a while ago. It keeps the earlier values, of which only the first is older than the delay.
#[derive(Default)]
pub(super) struct DelayedCounter(VecDeque<(Instant, u64)>);

impl DelayedCounter {
    /// Records the count's present value. `delay` must be the same each time.
    pub fn record(&mut self, count: u64, delay: Duration) {
        if self.0.back().is_none_or(|(_, last)| *last != count) {
            self.0.push_back((clock::now(), count));
        }
        let is_old = |(at, _): &(Instant, u64)| clock::since(*at) >= delay;
        while self.0.get(1).is_some_and(is_old) {
            self.0.pop_front();
        }
    }

    pub fn get(&self) -> u64 {
        self.0.front().map_or(0, |(_, count)| *count)
    }
}
