//! What a count that only rises was a while ago.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use dolerite_platform::clock;

/// The count's earlier values, oldest first. Only the first is older than the delay.
#[derive(Default)]
pub(crate) struct DelayedCounter(VecDeque<(Instant, u64)>);

impl DelayedCounter {
    /// Records the count's present value. `delay` must be the same each time.
    pub fn record(&mut self, count: u64, delay: Duration) {
        if self.0.back().is_none_or(|(_, last)| *last != count) {
            self.0.push_back((clock::now(), count));
        }
        while self
            .0
            .get(1)
            .is_some_and(|(at, _)| clock::since(*at) >= delay)
        {
            self.0.pop_front();
        }
    }

    pub fn get(&self) -> u64 {
        self.0.front().map_or(0, |(_, count)| *count)
    }
}
