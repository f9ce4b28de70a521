//! How a backup stands, for `/v1/status` and for metrics.

use std::time::Duration;

use dolerite_store::LogIndex;

use crate::Time;

/// From the least to the most worrying.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// Another node leads, and ships.
    Standby,
    /// The newest point can be restored.
    Shipping,
    /// The timeline is not yet known to have a snapshot that restores.
    #[default]
    Starting,
    /// The last attempt failed or the archive lacks something, and there will be another.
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

/// No moment between these two can be restored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gap {
    pub after: Time,
    /// `None` until the new snapshot is complete.
    pub before: Option<Time>,
}

#[derive(Clone, Debug, Default)]
pub struct Status {
    pub url: String,
    pub phase: Phase,
    /// Why it is failing or refused.
    pub error: Option<String>,
    pub timeline: Option<u64>,
    /// The index of the last entry that is known to be in the archive.
    pub shipped_index: Option<LogIndex>,
    /// The entries that are committed but not shipped, and the age of the oldest. Zero on standby.
    pub lag_entries: u64,
    pub lag: Duration,
    pub last_snapshot: Option<Time>,
    /// The newest snapshot that was read back and found to restore.
    pub last_checked_snapshot: Option<Time>,
    /// The databases that the newest snapshot lacks, since they could not be copied.
    pub missing_databases: Vec<String>,
    /// The one with which the timeline began.
    pub gap: Option<Gap>,
    /// Counted since this server started.
    pub bytes_shipped: u64,
    pub failures: u64,
}
