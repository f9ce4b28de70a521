//! Counts the outcomes of transactions that began on a snapshot, since the engine started.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub struct Statistics {
    /// Commits of `BEGIN CONCURRENT` whose pages were published as they were.
    pub page_check_commits: Counter,
    /// Commits of transactions that were run again on the tip.
    pub replayed_commits: Counter,
    pub conflicts: Counter,
}

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub(crate) fn increment(&self) {
        self.0.fetch_add(1, Relaxed);
    }
}
