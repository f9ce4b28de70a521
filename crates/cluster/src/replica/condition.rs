//! How well a replica's disk serves it. Each tells the others, so that leadership goes to one that is better off.

use serde::{Deserialize, Serialize};

use super::TICKS_PER_ELECTION;

/// A disk is slow if this many syncs in a row have each taken [`SLOW_TICKS`].
const SAMPLES: usize = 3;
const SLOW_TICKS: u64 = TICKS_PER_ELECTION / 3;
/// A slow leader gives way only to a disk that is this many times as fast, so that equals do not take turns.
const MARGIN: u64 = 3;
/// A disk that has been slow or has failed is not trusted again for this long.
const PROBATION_TICKS: u64 = 50 * TICKS_PER_ELECTION;
/// Meanwhile it is tried this often, even if there is nothing to write.
const PROBE_TICKS: u64 = 8 * TICKS_PER_ELECTION;
/// What a failed write counts as.
const FAILURE_TICKS: u64 = 5 * TICKS_PER_ELECTION;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Condition {
    /// It cannot write or apply its log, or lacks a part of it, and so cannot lead.
    pub(crate) is_failing: bool,
    /// Some of its pages await repair.
    pub(crate) has_damage: bool,
    /// The longest that a sync has taken lately.
    pub(crate) sync_ticks: u64,
}

impl Condition {
    pub fn is_slow(self) -> bool {
        self.sync_ticks >= SLOW_TICKS
    }

    /// Whether it may be made leader for a priority, or to even the load.
    pub fn is_sound(self) -> bool {
        !self.is_failing && !self.has_damage && !self.is_slow()
    }

    /// Whether a leader in this condition, whose syncs take `sync_ticks` at best, should give way to `other`.
    /// Damage counts before speed, so no series of these leads in a circle.
    pub(super) fn yields_to(self, other: Self, sync_ticks: u64) -> bool {
        let is_faster =
            sync_ticks >= SLOW_TICKS && other.sync_ticks.saturating_mul(MARGIN) <= sync_ticks;
        !other.is_failing
            && match (self.has_damage, other.has_damage) {
                (true, false) => true,
                (false, true) => false,
                _ => is_faster,
            }
    }
}

/// How long the log's writes take, in ticks.
#[derive(Default)]
pub(super) struct SyncTimes {
    /// Newest first.
    latest: [u64; SAMPLES],
    last_at: u64,
    /// How slow the disk last proved to be, and until when that is held against it.
    probation: (u64, u64),
}

impl SyncTimes {
    /// A write that was asked for at `given_at` has ended. It had to wait for the one before.
    pub fn note(&mut self, given_at: u64, now: u64) {
        self.latest.rotate_right(1);
        self.latest[0] = now - given_at.max(self.last_at);
        self.last_at = now;
        if self.at_best() >= SLOW_TICKS {
            self.probation = (self.at_best(), now + PROBATION_TICKS);
        } else if self.latest[0] >= FAILURE_TICKS {
            self.note_failure(now);
        }
    }

    pub fn note_failure(&mut self, now: u64) {
        (self.last_at, self.probation) = (now, (FAILURE_TICKS, now + PROBATION_TICKS));
    }

    /// One quick sync among the last few clears the disk.
    pub fn at_best(&self) -> u64 {
        self.latest.into_iter().min().unwrap_or(0)
    }

    /// `given_at` is when the write under way was asked for.
    pub fn at_worst(&self, given_at: Option<u64>, now: u64) -> u64 {
        let waited = given_at.map_or(0, |at| now - at.max(self.last_at));
        let held = self.probation.0 * u64::from(now < self.probation.1);
        waited.max(held).max(self.latest[0])
    }

    /// Only a write can show that a disk has recovered.
    pub fn is_probe_due(&self, now: u64) -> bool {
        self.at_worst(None, now) >= SLOW_TICKS && now >= self.last_at + PROBE_TICKS
    }
}
