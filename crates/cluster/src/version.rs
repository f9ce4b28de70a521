//! The cluster version, which lets nodes of different releases work together during a rolling upgrade.
//!
//! Each binary supports a [`VersionRange`]. The cluster has one [`ClusterVersion`], which is committed in shard 0's
//! membership, and no node writes a log record or sends a message that is newer than that version.
//!
//! 1. Nodes exchange their ranges in the handshake, and connect if the ranges overlap.
//! 2. Every Raft message and heartbeat names the newest version that its sender supports. Shard 0's leader raises
//!    the cluster version once it has recently heard a higher one from every node, whether or not the node votes.
//! 3. Every Raft message and heartbeat also carries the cluster version that its sender knows. The version never
//!    falls, so the receiver adopts it at once. No shard has to wait for shard 0, and a node that is too old halts
//!    before it reads the rest of the message (invariant 11).
//! 4. A request to join names the newest version of the new node, and is refused if the cluster has passed that.
//!
//! Only shard 0's membership stores the version. After a restart, a node may therefore know a lower one than it did
//! before, until its first message from a peer. Meanwhile it holds back what is newer, which is safe.
//!
//! To add a message or a log record in a release, add a constant to [`ClusterVersion`], make it the newest of
//! [`VersionRange::SUPPORTED`], and name it in the [`Versioned`] implementation that no longer compiles. Call
//! [`VersionGate::require`] before you create the record or message. To change one, add a new variant beside it.

use std::fmt;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use dolerite_store::RecordKind;
use dolerite_store::log::EntryKind;
use serde::{Deserialize, Serialize};

use crate::error::refused;
use crate::{Error, Result};

/// Names a set of log records and messages between nodes. Version 1 was release 0.1.0, which accepts only peers of
/// exactly that version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(any(test, fuzzing), derive(Default))]
pub struct ClusterVersion(u16);

impl ClusterVersion {
    /// The first version that is recorded in the log. A cluster that 0.1.0 formed continues at this version.
    pub const V2: Self = Self(2);
}

impl From<u16> for ClusterVersion {
    fn from(number: u16) -> Self {
        Self(number)
    }
}

impl From<ClusterVersion> for u32 {
    fn from(version: ClusterVersion) -> Self {
        version.0.into()
    }
}

impl fmt::Display for ClusterVersion {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A log record or a message between nodes.
pub trait Versioned {
    /// The oldest cluster version in which every node understands this value.
    fn since(&self) -> ClusterVersion;
}

impl Versioned for ClusterVersion {
    fn since(&self) -> ClusterVersion {
        *self
    }
}

impl Versioned for EntryKind {
    fn since(&self) -> ClusterVersion {
        match self {
            Self::Empty | Self::Changes | Self::Compressed | Self::Membership => ClusterVersion::V2,
        }
    }
}

impl Versioned for RecordKind {
    fn since(&self) -> ClusterVersion {
        match self {
            Self::Create | Self::Pages | Self::Install | Self::Drop | Self::Chunk => {
                ClusterVersion::V2
            }
        }
    }
}

/// The cluster versions in which a node can take part, including both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VersionRange {
    pub oldest: ClusterVersion,
    pub newest: ClusterVersion,
}

impl VersionRange {
    /// The versions that this release implements.
    pub const SUPPORTED: Self = Self {
        oldest: ClusterVersion::V2,
        newest: ClusterVersion::V2,
    };

    /// The range of a node that was started with `--max-cluster-version`, if it was.
    ///
    /// A debug build also accepts a version that does not exist yet, so that a test can play a later release.
    pub fn held_at(max_version: Option<u32>) -> Result<Self> {
        let Self { oldest, newest } = Self::SUPPORTED;
        let Some(number) = max_version else {
            return Ok(Self::SUPPORTED);
        };
        match u16::try_from(number).map(ClusterVersion) {
            Ok(held) if held >= oldest && (held <= newest || cfg!(debug_assertions)) => Ok(Self {
                oldest,
                newest: held,
            }),
            _ => refused(format!(
                "--max-cluster-version is {number}, but this release supports {}",
                Self::SUPPORTED
            )),
        }
    }

    /// Fails, with advice for the operator, unless this node's range overlaps that of a `peer`.
    pub(crate) fn check_overlap(self, peer: Self) -> Result<()> {
        let older = if peer.newest < self.oldest {
            "that node"
        } else if self.newest < peer.oldest {
            "this node"
        } else {
            return Ok(());
        };
        refused(format!(
            "it needs {peer}, and this node {self}; upgrade {older}, or raise its --max-cluster-version"
        ))
    }

    /// The form in a greeting: the oldest version, and how many follow it. Release 0.1.0 sends the `u32` 1 in the
    /// same place, which reads as version 1 alone.
    pub(crate) fn to_bytes(self) -> [u8; 4] {
        let further = self.newest.0 - self.oldest.0;
        (u32::from(further) << 16 | u32::from(self.oldest)).to_le_bytes()
    }

    pub(crate) fn from_bytes([a, b, c, d]: [u8; 4]) -> Self {
        let oldest = u16::from_le_bytes([a, b]);
        Self {
            oldest: ClusterVersion(oldest),
            newest: ClusterVersion(oldest.saturating_add(u16::from_le_bytes([c, d]))),
        }
    }
}

impl fmt::Display for VersionRange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { oldest, newest } = self;
        if oldest == newest {
            write!(formatter, "cluster version {oldest}")
        } else {
            write!(formatter, "cluster versions {oldest} to {newest}")
        }
    }
}

/// What one node knows of the cluster version. All of the node's shards and threads share one gate.
///
/// The gate may lag behind the committed version, but is never ahead of it, so whatever it allows is safe to send.
#[derive(Debug)]
pub struct VersionGate {
    supported: VersionRange,
    active: AtomicU16,
}

impl VersionGate {
    pub fn new(supported: VersionRange) -> Self {
        Self {
            supported,
            active: AtomicU16::new(ClusterVersion::V2.0),
        }
    }

    pub fn supported(&self) -> VersionRange {
        self.supported
    }

    /// The highest cluster version that this node knows to be committed.
    pub fn active(&self) -> ClusterVersion {
        ClusterVersion(self.active.load(Relaxed))
    }

    /// The range to offer in a handshake. It leaves out the versions that the cluster has passed, so that a node
    /// which is too old cannot connect.
    pub fn acceptable(&self) -> VersionRange {
        VersionRange {
            oldest: self.supported.oldest.max(self.active()),
            newest: self.supported.newest,
        }
    }

    /// Fails unless every node of the cluster understands `value`.
    pub fn require(&self, value: &impl Versioned) -> Result<()> {
        let (needed, active) = (value.since(), self.active());
        if needed <= active {
            return Ok(());
        }
        Err(Error::Unavailable(format!(
            "this needs cluster version {needed}, and the cluster is at {active}; upgrade every node, and \
             start it without --max-cluster-version"
        )))
    }

    /// Adopts the version in this node's own copy of shard 0. Fails if this node does not support it.
    pub fn activate(&self, committed: ClusterVersion) -> Result<()> {
        if committed < self.supported.oldest {
            return refused(format!(
                "the cluster is at version {committed}, and this node supports only {}; run an earlier \
                 release on every node until the cluster version has risen",
                self.supported
            ));
        }
        self.observe(committed)
    }

    /// Adopts a version that a peer knows to be committed. Fails if this node is too old for it.
    pub(crate) fn observe(&self, committed: ClusterVersion) -> Result<()> {
        if committed > self.supported.newest {
            return refused(format!(
                "the cluster is at version {committed}, which cannot be lowered, and this node supports only \
                 {}; upgrade this node, or raise its --max-cluster-version",
                self.supported
            ));
        }
        // Other threads read this cache line for each request that they forward, so it is written only on a change.
        if committed > self.active() && self.active.fetch_max(committed.0, Relaxed) < committed.0 {
            tracing::info!("the cluster is at version {committed}");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range(oldest: u16, newest: u16) -> VersionRange {
        VersionRange {
            oldest: oldest.into(),
            newest: newest.into(),
        }
    }

    #[test]
    fn the_gate_opens_with_the_committed_version_and_never_closes() {
        let (gate, next) = (VersionGate::new(range(2, 4)), ClusterVersion(3));
        assert!(gate.require(&next).is_err());
        gate.activate(next).unwrap();
        gate.activate(ClusterVersion::V2).unwrap();
        assert!(gate.require(&next).is_ok() && gate.require(&ClusterVersion(4)).is_err());
        assert_eq!(gate.acceptable(), range(3, 4));
    }

    #[test]
    fn a_version_outside_the_range_is_refused() {
        let gate = VersionGate::new(range(3, 4));
        for (version, advice) in [(2, "an earlier release"), (5, "upgrade this node")] {
            let error = gate.activate(ClusterVersion(version)).unwrap_err();
            assert!(error.to_string().contains(advice), "{error}");
        }
        assert_eq!(gate.active(), ClusterVersion::V2);
    }

    #[test]
    fn ranges_in_greetings_need_only_overlap() {
        assert_eq!(range(2, 5).to_bytes(), [2, 0, 3, 0]);
        assert_eq!(VersionRange::from_bytes([2, 0, 3, 0]), range(2, 5));
        assert_eq!(VersionRange::from_bytes(1_u32.to_le_bytes()), range(1, 1));
        assert!(range(2, 3).check_overlap(range(3, 4)).is_ok());
        assert!(range(2, 3).check_overlap(range(4, 4)).is_err());
        assert!(range(2, 3).check_overlap(range(1, 1)).is_err());
    }
}
