//! Counters and histograms for operators. No decision of the server depends on them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// What a log has done since it was opened.
#[derive(Default)]
pub struct LogMetrics {
    /// Transactions that this node has run and handed over to be logged.
    pub commits: AtomicU64,
    /// The time to write and sync each batch.
    pub syncs: Histogram,
    pub failed_syncs: AtomicU64,
}

impl LogMetrics {
    pub(crate) fn count_commit(&self) {
        self.commits.fetch_add(1, Relaxed);
    }
}

/// The upper bounds of all buckets but the last, in microseconds.
const BOUNDS: [u64; 19] = [
    10, 25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000,
    500_000, 1_000_000, 2_500_000, 10_000_000, 60_000_000,
];

#[derive(Default)]
pub struct Histogram {
    nanoseconds: AtomicU64,
    buckets: [AtomicU64; BOUNDS.len() + 1],
}

impl Histogram {
    #[inline]
    pub fn add(&self, time: Duration) {
        let nanoseconds = time.as_nanos() as u64;
        // Most times fall in the first bucket, so this is quicker than a bisection.
        let bucket = BOUNDS.iter().position(|bound| nanoseconds <= bound * 1000);
        self.buckets[bucket.unwrap_or(BOUNDS.len())].fetch_add(1, Relaxed);
        self.nanoseconds.fetch_add(nanoseconds, Relaxed);
    }
}

/// What one or more histograms held at some moment.
#[derive(Default)]
pub struct Distribution {
    pub total: Duration,
    buckets: [u64; BOUNDS.len() + 1],
}

impl Distribution {
    pub fn of<'a>(histograms: impl IntoIterator<Item = &'a Histogram>) -> Self {
        let mut all = Self::default();
        for histogram in histograms {
            all.total += Duration::from_nanos(histogram.nanoseconds.load(Relaxed));
            for (sum, bucket) in all.buckets.iter_mut().zip(&histogram.buckets) {
                *sum += bucket.load(Relaxed);
            }
        }
        all
    }

    pub fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }

    /// Returns each bucket's bound, and how many of the times were no longer than that.
    pub fn cumulative(&self) -> impl Iterator<Item = (Duration, u64)> {
        (BOUNDS.into_iter().zip(self.buckets)).scan(0, |count, (bound, more)| {
            *count += more;
            Some((Duration::from_micros(bound), *count))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_includes_its_bound() {
        let (one, other) = (Histogram::default(), Histogram::default());
        one.add(Duration::from_micros(10));
        other.add(Duration::from_nanos(10_001));
        other.add(Duration::from_secs(61));
        let both = Distribution::of([&one, &other]);
        let counts: Vec<u64> = both.cumulative().map(|(_, count)| count).collect();
        assert_eq!((counts[0], counts[1], counts[18]), (1, 2, 2));
        assert_eq!(both.count(), 3);
        assert_eq!(both.total, Duration::new(61, 20_001));
    }
}
