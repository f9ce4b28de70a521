//! What a replica tells others about how it stands.

use raft::{INVALID_ID, ProgressState};
use serde::{Deserialize, Serialize};

use super::{Output, Replica, TICKS_PER_ELECTION};
use crate::{Membership, NodeId, Role};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leadership {
    pub term: u64,
    pub leader: Option<NodeId>,
    /// Whether this node takes writes now.
    pub accepts_writes: bool,
    #[deprecated = "use accepts_writes"]
    pub is_reigning: bool,
    /// Whether this node has caught up once, and so serves reads itself.
    pub has_copy: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReplicaReport {
    pub term: u64,
    pub leader: Option<NodeId>,
    pub committed: u64,
    pub applied: u64,
    /// Why this node cannot keep up its copy.
    pub fault: Option<String>,
    pub membership: Option<Membership>,
    /// Known only to the leader.
    pub peers: Vec<PeerReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerReport {
    pub id: NodeId,
    pub is_up: bool,
    pub is_being_filled: bool,
    /// The last entry that it has synced.
    pub synced: u64,
}

impl Replica {
    fn leader(&self) -> Option<NodeId> {
        Some(self.raw.raft.leader_id).filter(|&id| id != INVALID_ID)
    }

    pub(crate) fn leadership(&self) -> Leadership {
        let own = self
            .membership
            .as_ref()
            .and_then(|all| all.member(self.settings.id));
        Leadership {
            term: self.raw.raft.term,
            leader: self.leader(),
            is_reigning: self.leading.is_some() && self.shard.leader_term() == self.leading_term(),
            accepts_writes: self.leading.is_some()
                && self.shard.leader_term() == self.leading_term(),
            has_copy: own.is_some_and(|own| own.role != Role::Joining),
        }
    }

    pub(super) fn tell_leadership(&mut self) {
        let now = self.leadership();
        if self.leadership.replace(now) != Some(now) {
            self.outputs.push(Output::Leadership(now));
        }
    }

    pub fn report(&self) -> ReplicaReport {
        let raft = &self.raw.raft;
        let peers = raft.prs().iter().filter(|_| self.leading.is_some());
        let peers = peers.map(|(&id, progress)| PeerReport {
            id,
            is_up: self.was_heard(id, TICKS_PER_ELECTION),
            is_being_filled: progress.state == ProgressState::Snapshot,
            synced: progress.matched,
        });
        let halted = self.shard.check().err();
        ReplicaReport {
            term: raft.term,
            leader: self.leader(),
            committed: raft.raft_log.committed,
            applied: self.shard.commit_index(),
            fault: (halted.as_ref().or(self.fault()).map(ToString::to_string))
                .or_else(|| self.refill_notice()),
            membership: self.membership.as_deref().cloned(),
            peers: peers.collect(),
        }
    }
}
