//! The status of a backup, for `/v1/status` and for metrics.

use std::time::Duration;

use dolerite_store::LogIndex;

use crate::Time;

/// The phases are ordered by severity, so that the worst among several shards is their maximum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// Another node leads, and ships.
    Standby,
    /// The newest point can be restored.
    Shipping,
    /// The timeline is not yet known to have a base backup that restores.
    #[default]
    Starting,
    /// The last attempt failed or the archive has lost an object. The shipper will retry.
    Failing,
    /// The archive is another server's. Nothing is shipped.
    Refused,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Shipping => "shipping",
            Self::Standby => "standby",
            Self::Failing => "failing",
            Self::Refused => "refused",
        }
    }
}

/// A period in which no point can be restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gap {
    pub after: Time,
    /// The end of the gap, which is unknown until the new timeline's first base backup is complete.
    pub before: Option<Time>,
}

#[derive(Clone, Debug, Default)]
pub struct Status {
    pub url: String,
    pub phase: Phase,
    /// The reason for [`Phase::Failing`] or [`Phase::Refused`].
    pub error: Option<String>,
    pub timeline: Option<u64>,
    /// The index of the last entry that is known to be in the archive.
    pub shipped_index: Option<LogIndex>,
    /// How many entries are committed but not shipped, and the age of the oldest. Both are zero on standby.
    pub lag_entries: u64,
    pub lag: Duration,
    pub last_snapshot: Option<Time>,
    /// The newest base backup that was read back and found to restore.
    pub last_checked_snapshot: Option<Time>,
    /// The databases that the newest base backup lacks, since they could not be copied.
    pub missing_databases: Vec<String>,
    /// The gap that precedes the current timeline, if there is one.
    pub gap: Option<Gap>,
    /// This counter and the next start at zero with the process.
    pub bytes_shipped: u64,
    pub failures: u64,
}
