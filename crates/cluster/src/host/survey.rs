//! What nodes tell each other a few times a second. One pulse stands for the heartbeats of all idle groups, and
//! shows every node who leads each shard.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::replica::{Condition, Position};
use crate::{Leadership, Membership, NodeId, TICKS_PER_ELECTION, node_of};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pulse {
    pub(super) is_stopping: bool,
    /// Its disk has failed it lately, so it is given no more replicas.
    pub(super) is_troubled: bool,
    pub(super) claims: BTreeMap<u32, Claim>,
}

/// How one replica stands.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub(crate) member: NodeId,
    pub(crate) term: u64,
    pub(crate) leader: Option<NodeId>,
    pub(crate) committed: u64,
    pub(crate) synced: u64,
    /// The commit index that a restart would find.
    pub(crate) synced_commit: u64,
    /// It has the shard's data, and can keep it up.
    pub(crate) is_fit: bool,
    pub(crate) condition: Condition,
    /// As in a message, but with what it has seen of every other voter.
    pub(crate) founded_at: u64,
    pub(crate) position: Position,
    pub(crate) seen: Vec<(NodeId, Position)>,
    pub(crate) room: dolerite_store::Room,
    /// Its volume refuses writes, so it should not lead.
    pub(crate) is_full: bool,
    /// A new replica would then lack log that the backup needs.
    pub(crate) is_backup_behind: bool,
    /// A leader's, once no restart can make the group forget it.
    pub(crate) membership: Option<Arc<Membership>>,
}

#[derive(Default)]
pub(super) struct Survey {
    /// Each node's latest, and when it came.
    pulses: BTreeMap<NodeId, (u64, Arc<Pulse>)>,
    /// By shard, the latest that any leader has shown.
    memberships: BTreeMap<u32, Arc<Membership>>,
}

impl Survey {
    pub fn note(&mut self, now: u64, from: NodeId, pulse: Arc<Pulse>) {
        for (&shard, claim) in &pulse.claims {
            claim
                .membership
                .iter()
                .for_each(|membership| self.note_membership(shard, membership));
        }
        self.pulses.insert(from, (now, pulse));
    }

    pub fn note_membership(&mut self, shard: u32, membership: &Arc<Membership>) {
        if self
            .membership(shard)
            .is_none_or(|known| known.epoch < membership.epoch)
        {
            self.memberships.insert(shard, membership.clone());
        }
    }

    pub fn membership(&self, shard: u32) -> Option<&Arc<Membership>> {
        self.memberships.get(&shard)
    }

    pub fn keep_only(&mut self, nodes: &Membership) {
        self.pulses.retain(|&node, _| nodes.member(node).is_some());
    }

    /// In ticks. A node that has never been heard has been silent since this one started.
    pub fn silence(&self, now: u64, node: NodeId) -> u64 {
        now - self.pulses.get(&node).map_or(0, |(at, _)| *at)
    }

    fn fresh(&self, now: u64, node: NodeId) -> Option<&Pulse> {
        let (at, pulse) = self.pulses.get(&node)?;
        (now <= at + TICKS_PER_ELECTION).then_some(pulse)
    }

    pub fn is_up(&self, now: u64, node: NodeId) -> bool {
        self.fresh(now, node)
            .is_some_and(|pulse| !pulse.is_stopping)
    }

    pub fn is_troubled(&self, now: u64, node: NodeId) -> bool {
        self.fresh(now, node).is_some_and(|pulse| pulse.is_troubled)
    }

    /// Whether any of its shards finds its disk slow. An idle one cannot tell.
    pub fn is_slow(&self, now: u64, node: NodeId) -> bool {
        let mut claims = self
            .fresh(now, node)
            .into_iter()
            .flat_map(|pulse| pulse.claims.values());
        claims.any(|claim| claim.condition.is_slow())
    }

    /// What `member` has lately said of itself.
    pub fn claim(&self, now: u64, shard: u32, member: NodeId) -> Option<&Claim> {
        let claim = self.fresh(now, node_of(member))?.claims.get(&shard)?;
        (claim.member == member).then_some(claim)
    }

    /// By shard, the claim to lead in the latest term.
    pub fn leaders(&self, now: u64) -> BTreeMap<u32, &Claim> {
        let mut leaders = BTreeMap::<u32, &Claim>::new();
        let pulses = self.pulses.keys().filter_map(|&node| self.fresh(now, node));
        for (&shard, claim) in pulses.flat_map(|pulse| &pulse.claims) {
            if claim.leader == Some(claim.member)
                && leaders
                    .get(&shard)
                    .is_none_or(|known| known.term < claim.term)
            {
                leaders.insert(shard, claim);
            }
        }
        leaders
    }
}

impl Claim {
    /// As a node without a copy sees it.
    pub(super) fn leadership(&self) -> Leadership {
        Leadership {
            term: self.term,
            leader: self.leader,
            ..Leadership::default()
        }
    }
}
