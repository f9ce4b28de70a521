//! Roughly when each key was last used. It is kept in memory, so that a read writes nothing.
//!
//! Time is counted in bytes written, so it stands still while nothing is, and readers then write to no
//! shared cache line. Nothing is recorded until the cache is half full. Keys whose hashes collide share a
//! time, which can only delay an eviction.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use crossbeam_utils::CachePadded;

/// How often the clock ticks while as many bytes are written as the cache holds.
const TICKS_PER_FILL: u64 = 256;
const SLOTS_PER_KEY: u64 = 16;
const MIN_SLOTS: u64 = 1 << 18;
const MAX_SLOTS: u64 = 1 << 25;

/// A key that has not been used since tracking began has time 0.
pub(super) type Tick = u32;

#[derive(Default)]
pub(super) struct Recency {
    last_used: OnceLock<Box<[AtomicU32]>>,
    now: AtomicU32,
    bytes_written: CachePadded<AtomicU64>,
}

impl Recency {
    pub fn start(&self, keys: u64) {
        let count = keys
            .saturating_mul(SLOTS_PER_KEY)
            .clamp(MIN_SLOTS, MAX_SLOTS);
        let slots = || (0..count.next_power_of_two()).map(|_| AtomicU32::new(0));
        self.last_used.get_or_init(|| slots().collect());
    }

    pub fn advance(&self, bytes: u64, capacity: u64) {
        let total = self.bytes_written.fetch_add(bytes, Relaxed) + bytes;
        let now = Tick::try_from(total / capacity.div_ceil(TICKS_PER_FILL)).unwrap_or(Tick::MAX);
        if self.now.load(Relaxed) != now {
            self.now.store(now, Relaxed);
        }
    }

    #[inline]
    fn slot(&self, hash: u64) -> Option<&AtomicU32> {
        let slots = self.last_used.get()?;
        Some(&slots[hash as usize & (slots.len() - 1)])
    }

    #[inline]
    pub fn touch(&self, hash: u64) {
        if let Some(slot) = self.slot(hash) {
            let now = self.now.load(Relaxed).saturating_add(1);
            if slot.load(Relaxed) != now {
                slot.store(now, Relaxed);
            }
        }
    }

    pub fn last_use(&self, hash: u64) -> Tick {
        self.slot(hash).map_or(0, |slot| slot.load(Relaxed))
    }
}
