//! Rolling upgrades. A node that restarts may come back with a later release, or by mistake with one that is too old.

use dolerite_cluster::{ClusterVersion, MemberId, Membership, VersionRange};

use crate::checker::Checked;
use crate::world::World;

/// A release is known by the newest cluster version that it supports.
pub const FIRST_RELEASE: u16 = 2;
pub const LAST_RELEASE: u16 = 6;

pub fn versions_of(release: u16) -> VersionRange {
    VersionRange {
        oldest: ClusterVersion::V2,
        newest: release.into(),
    }
}

impl World {
    /// The release with which `node` starts this time.
    pub fn choose_release(&mut self, node: MemberId) -> u16 {
        let is_victim = self.victim.is_some_and(|victim| victim.node == node);
        let machine = self.machines.get_mut(&node).unwrap();
        match self.random.u8(..6) {
            _ if !self.has_faults => {}
            0 if self.cluster_version > FIRST_RELEASE.into() && !is_victim => return FIRST_RELEASE,
            0..4 => machine.release = LAST_RELEASE.min(machine.release + 1),
            _ => {}
        }
        machine.release
    }

    /// Whether `error` rightly refuses a node that runs `release`.
    pub fn is_refused_as_too_old(&mut self, release: ClusterVersion, error: &str) -> bool {
        let is_right = release < self.cluster_version && error.contains("upgrade this node");
        if is_right {
            self.count("nodes refused as too old");
        }
        is_right
    }

    /// The newest version that all members support, apart from any that has been started with a wrong release.
    pub fn common_version(&self, membership: &Membership) -> ClusterVersion {
        let machines = membership
            .members
            .iter()
            .filter_map(|member| self.machines.get(&member.id));
        machines
            .map(|machine| machine.release)
            .fold(LAST_RELEASE, u16::min)
            .into()
    }

    /// Checks a membership that some node has seen committed (invariant 11).
    pub fn check_version(&mut self, membership: &Membership) -> Checked {
        if membership.version > self.common_version(membership) {
            return Err(format!(
                "the cluster rose to version {}, which a member lacks",
                membership.version
            ));
        }
        if membership.version > self.cluster_version {
            self.cluster_version = membership.version;
            self.count("rises of the cluster version");
        }
        Ok(())
    }
}
