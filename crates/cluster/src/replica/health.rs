//! How well a replica's disk works. Replicas tell each other, so that leadership moves to one with a better disk.

use dolerite_store::{Error, Shard};
use serde::{Deserialize, Serialize};

use super::TICKS_PER_ELECTION;

/// A disk is slow if this many syncs in a row have each taken [`SLOW_TICKS`].
const SAMPLES: usize = 3;
const SLOW_TICKS: u64 = TICKS_PER_ELECTION / 3;
/// A slow leader yields only to a disk that is this many times as fast, so that equal disks do not alternate.
const MARGIN: u64 = 3;
/// A disk that has been slow or has failed is not trusted again for this long.
const PROBATION_TICKS: u64 = 50 * TICKS_PER_ELECTION;
/// A disk on probation is tested this often, even if there is nothing to write.
const PROBE_TICKS: u64 = 8 * TICKS_PER_ELECTION;
/// A failed write counts as a sync that took this long.
const FAILURE_TICKS: u64 = 5 * TICKS_PER_ELECTION;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Health {
    /// The replica cannot write or apply its log, or lacks a part of it, and so cannot lead.
    pub is_failing: bool,
    /// Some of the replica's pages await repair.
    pub has_damage: bool,
    /// The longest that a sync has taken recently.
    pub sync_ticks: u64,
}

impl Health {
    pub fn is_slow(self) -> bool {
        self.sync_ticks >= SLOW_TICKS
    }

    /// Whether the replica may be made leader merely because of its priority.
    pub fn is_good(self) -> bool {
        !self.is_failing && !self.has_damage && !self.is_slow()
    }

    /// Whether a leader in this health, whose fastest recent sync took `best_sync_ticks`, should hand over to
    /// `other`. Damage always counts before speed, so that handovers cannot go round in a circle.
    pub fn should_yield_to(self, other: Self, best_sync_ticks: u64) -> bool {
        if other.is_failing {
            return false;
        }
        if self.has_damage != other.has_damage {
            return self.has_damage;
        }
        best_sync_ticks >= SLOW_TICKS && other.sync_ticks.saturating_mul(MARGIN) <= best_sync_ticks
    }
}

/// The errors that currently keep a replica from writing its log or applying it.
#[derive(Default)]
pub(super) struct Faults {
    write: Option<Error>,
    apply: Option<Error>,
}

impl Faults {
    pub fn any(&self) -> Option<&Error> {
        self.write.as_ref().or(self.apply.as_ref())
    }

    pub fn can_write(&self) -> bool {
        self.write.is_none()
    }

    pub fn set_write(&mut self, fault: Option<Error>, shard: &Shard) {
        let was_failing = self.any().is_some();
        self.write = fault;
        self.report_change(was_failing, shard);
    }

    pub fn set_apply(&mut self, fault: Option<Error>, shard: &Shard) {
        let was_failing = self.any().is_some();
        self.apply = fault;
        self.report_change(was_failing, shard);
    }

    fn report_change(&self, was_failing: bool, shard: &Shard) {
        match (was_failing, self.any()) {
            (false, Some(error)) => tracing::error!("this node cannot keep up its copy: {error}"),
            (true, None) => tracing::info!("this node can write its disk again"),
            _ => return,
        }
        // The shard fails reads with this error, and a read has no outcome that could be unknown.
        shard
            .state_machine()
            .set_apply_error(self.any().map(|fault| match fault {
                Error::OutcomeUnknown(cause) => (**cause).clone(),
                fault => fault.clone(),
            }));
    }
}

/// How long the log's writes take, in ticks.
#[derive(Default)]
pub(super) struct SyncTimes {
    /// The most recent durations, newest first.
    latest: [u64; SAMPLES],
    last_ended_at: u64,
    /// How slow the disk last proved to be. That is reported until `probation_ends_at`, whatever happens meanwhile.
    probation_ticks: u64,
    probation_ends_at: u64,
}

impl SyncTimes {
    /// How long a write has been running, not counting its wait for the write before it.
    fn running_time(&self, submitted_at: u64, now: u64) -> u64 {
        now - submitted_at.max(self.last_ended_at)
    }

    pub fn record(&mut self, submitted_at: u64, now: u64) {
        self.latest.rotate_right(1);
        self.latest[0] = self.running_time(submitted_at, now);
        self.last_ended_at = now;
        if self.best() >= SLOW_TICKS {
            self.begin_probation(self.best(), now);
        } else if self.latest[0] >= FAILURE_TICKS {
            self.record_failure(now);
        }
    }

    pub fn record_failure(&mut self, now: u64) {
        self.last_ended_at = now;
        self.begin_probation(FAILURE_TICKS, now);
    }

    fn begin_probation(&mut self, ticks: u64, now: u64) {
        self.probation_ticks = ticks;
        self.probation_ends_at = now + PROBATION_TICKS;
    }

    /// The fastest of the last few syncs. A leader judges itself by this, so that one slow sync does not depose it.
    pub fn best(&self) -> u64 {
        self.latest.into_iter().min().unwrap_or(0)
    }

    /// The slowest of the last sync, the probation, and the write that has been under way since `submitted_at`.
    pub fn worst(&self, submitted_at: Option<u64>, now: u64) -> u64 {
        let running = submitted_at.map_or(0, |at| self.running_time(at, now));
        let worst = running.max(self.latest[0]);
        if now < self.probation_ends_at {
            return worst.max(self.probation_ticks);
        }
        worst
    }

    /// Whether to write although there is nothing to write, since only that can show that a disk has recovered.
    pub fn is_probe_due(&self, now: u64) -> bool {
        self.worst(None, now) >= SLOW_TICKS && now >= self.last_ended_at + PROBE_TICKS
    }
}
