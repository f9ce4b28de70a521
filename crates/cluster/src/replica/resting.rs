//! What replicas claim in their nodes' pulses, and what they make of each other's claims.
//!
//! An idle group does without heartbeats of its own. The claims show the leader that the others follow and have
//! everything, and show them that it still leads.

use std::collections::BTreeMap;

use raft::INVALID_ID;

use super::{Replica, TICKS_PER_ELECTION};
use crate::NodeId;
use crate::host::{Claim, TICKS_PER_PULSE};

/// A claim holds until two more should have come.
const CLAIM_TICKS: u64 = 2 * TICKS_PER_PULSE + 1;
/// A backup that lacks an entry for this long is behind.
const SHIPPING_TICKS: u64 = 8 * TICKS_PER_ELECTION;

/// A leader's.
#[derive(Default)]
pub(super) struct Resting {
    /// By follower: the last entry that it has and knows to be committed, the commit index that it would find
    /// after a restart, and when it said so.
    followers: BTreeMap<NodeId, (u64, u64, u64)>,
    /// An entry that the backup lacks, and since when.
    unshipped: Option<(u64, u64)>,
}

impl Replica {
    pub(crate) fn claim(&self) -> Claim {
        let (raft, condition) = (&self.raw.raft, self.condition());
        Claim {
            member: self.settings.id,
            term: raft.term,
            leader: (raft.leader_id != INVALID_ID).then_some(raft.leader_id),
            committed: raft.raft_log.committed,
            // The leader must not rest while this replica needs to hear from it.
            synced: raft.raft_log.persisted * u64::from(!self.refill.is_under_way()),
            synced_commit: self.persisting.synced_commit,
            is_fit: self.membership.is_some()
                && !self.persisting.has_snapshot()
                && !condition.is_failing,
            condition,
            founded_at: self.founded_at(),
            position: self.position(),
            seen: (self.peers.iter().map(|(id, seen)| (id, seen.into()))).collect(),
            room: self.shard.room_as_follower(),
            is_full: self.shard.refuses_writes(),
            is_backup_behind: self
                .resting
                .unshipped
                .is_some_and(|(_, since)| self.now > since + SHIPPING_TICKS),
            // Every node has shard 0's.
            membership: self
                .membership
                .clone()
                .filter(|membership| membership.layout.is_none() && self.is_membership_sure()),
        }
    }

    pub(crate) fn has_fault(&self) -> bool {
        self.fault().is_some()
    }

    /// Whether a majority would still know the roster after a restart. Until then, one that has been dropped from
    /// it may be needed for an election.
    fn is_membership_sure(&self) -> bool {
        let synced_commit = |id| match self.resting.followers.get(&id) {
            _ if id == self.settings.id => self.persisting.synced_commit,
            claimed => claimed.map_or(0, |(_, synced_commit, _)| *synced_commit),
        };
        let voters = || {
            self.membership
                .iter()
                .flat_map(|membership| membership.voters())
        };
        let sure = voters().filter(|voter| synced_commit(voter.id) >= self.membership_index);
        self.leading.is_some() && 2 * sure.count() > voters().count()
    }

    pub(crate) fn hear(&mut self, claim: &Claim) {
        let seen = claim.seen.iter().find(|(id, _)| *id == self.settings.id);
        let (sender, seen) = (
            (claim.member, claim.founded_at),
            seen.map(|(_, seen)| *seen),
        );
        if self.shard.check().is_err()
            || !(claim.membership.as_ref())
                .is_none_or(|membership| self.check_founding(membership.founded_at))
            || !self.compare_positions(sender, claim.position, seen)
        {
            return;
        }
        self.rooms.note(claim, self.now);
        let raft = &mut self.raw.raft;
        if (claim.term, claim.leader) != (raft.term, Some(raft.leader_id)) {
            self.resting.followers.remove(&claim.member);
        } else if claim.member == raft.leader_id {
            raft.election_elapsed = 0;
        } else if self.leading.is_some() && raft.prs().get(claim.member).is_some() {
            self.heard.insert(claim.member, self.now);
            self.conditions.insert(claim.member, claim.condition);
            let claimed = (
                claim.committed.min(claim.synced),
                claim.synced_commit,
                self.now,
            );
            self.resting.followers.insert(claim.member, claimed);
        }
    }

    /// Whether this leader has nothing to tell any member, nor to learn from one.
    pub(super) fn is_resting(&self) -> bool {
        let raft = &self.raw.raft;
        let last = raft.raft_log.last_index();
        let has_all = |(id, progress): (&u64, &raft::Progress)| {
            let says_so =
                |&(index, _, at): &(u64, u64, u64)| index == last && self.now <= at + CLAIM_TICKS;
            progress.matched == last
                && (*id == raft.id || self.resting.followers.get(id).is_some_and(says_so))
        };
        self.leading.is_some() && raft.lead_transferee.is_none() && raft.prs().iter().all(has_all)
    }

    pub(super) fn watch_backup(&mut self) {
        let (archived, committed) = (self.shard.archived(), self.raw.raft.raft_log.committed);
        self.resting
            .unshipped
            .take_if(|(index, _)| *index <= archived);
        if self.leading.is_some() && archived < committed {
            self.resting.unshipped.get_or_insert((committed, self.now));
        }
    }
}
