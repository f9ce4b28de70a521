//! Lets an idle group do without heartbeats of its own. Its members' claims, which go in their nodes' pulses,
//! show the leader that they follow and have everything, and show them that it still leads.

use raft::INVALID_ID;

use super::Replica;
use crate::host::{Claim, TICKS_PER_PULSE};

/// A claim holds until two more should have come.
const CLAIM_TICKS: u64 = 2 * TICKS_PER_PULSE + 1;

impl Replica {
    pub(crate) fn claim(&self) -> Claim {
        let raft = &self.raw.raft;
        let is_sure = self.leading.is_some() && self.persisting.synced_commit >= self.roster_index;
        Claim {
            member: self.settings.id,
            term: raft.term,
            leader: (raft.leader_id != INVALID_ID).then_some(raft.leader_id),
            committed: raft.raft_log.committed,
            synced: raft.raft_log.persisted,
            is_fit: self.roster.is_some()
                && !self.persisting.has_snapshot()
                && self.fault().is_none(),
            // Every node has shard 0's.
            roster: self
                .roster
                .clone()
                .filter(|roster| is_sure && roster.layout.is_none()),
        }
    }

    pub(crate) fn hear(&mut self, claim: &Claim) {
        let raft = &mut self.raw.raft;
        if (claim.term, claim.leader) != (raft.term, Some(raft.leader_id)) {
            self.resting.remove(&claim.member);
        } else if claim.member == raft.leader_id {
            raft.election_elapsed = 0;
        } else if self.leading.is_some() && raft.prs().get(claim.member).is_some() {
            self.heard.insert(claim.member, self.now);
            self.resting
                .insert(claim.member, (claim.committed.min(claim.synced), self.now));
        }
    }

    /// Whether this leader has nothing to tell any member, nor to learn from one.
    pub(super) fn is_resting(&self) -> bool {
        let raft = &self.raw.raft;
        let last = raft.raft_log.last_index();
        let has_all = |(id, progress): (&u64, &raft::Progress)| {
            let says_so = |&(index, at): &(u64, u64)| index == last && self.now <= at + CLAIM_TICKS;
            progress.matched == last
                && (*id == raft.id || self.resting.get(id).is_some_and(says_so))
        };
        self.leading.is_some() && raft.lead_transferee.is_none() && raft.prs().iter().all(has_all)
    }
}
