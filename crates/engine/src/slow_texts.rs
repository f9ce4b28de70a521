//! Which statements are slow at present, by the hash of their text.
//!
//! A flood of slow statements is mostly one statement many times. Its later copies can then queue before they
//! start, which is the only moment at which a stream of rows or one long call of a function can wait without
//! a thread.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Texts that share a counter only queue a little sooner than they would have.
static COUNTS: [AtomicU32; 1 << 14] = [const { AtomicU32::new(0) }; _];

fn counter(hash: u64) -> &'static AtomicU32 {
    &COUNTS[hash as usize % COUNTS.len()]
}

/// How many slow statements have this text.
#[inline]
pub(crate) fn count(hash: u64) -> usize {
    counter(hash).load(Relaxed) as usize
}

/// Counts one statement until it is dropped.
pub(crate) struct SlowText(u64);

impl SlowText {
    pub fn new(hash: u64) -> Self {
        counter(hash).fetch_add(1, Relaxed);
        Self(hash)
    }
}

impl Drop for SlowText {
    fn drop(&mut self) {
        counter(self.0).fetch_sub(1, Relaxed);
    }
}
