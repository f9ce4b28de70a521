//! What a node reports about every shard, including those of which it has no replica.

use std::collections::BTreeMap;

use dolerite_store::LogIndex;

use super::heartbeats::Heartbeats;
use crate::{Leadership, Member, PeerReport, Replica, ReplicaReport};

/// The state of the whole cluster, as one node sees it.
#[derive(Clone, Debug, Default)]
pub struct Overview {
    /// A report for each shard. `applied` is 0 for a shard of which this node has no replica.
    pub shards: Vec<ReplicaReport>,
    /// Every shard has a leader, and the balancer has nothing left to do.
    pub is_balanced: bool,
}

/// A report for each shard. Shard 0's is the replica's own, and the others are completed from the heartbeats.
pub(super) fn reports(
    leaderships: &[Leadership],
    replicas: &BTreeMap<u32, Replica>,
    heartbeats: &Heartbeats,
) -> Vec<ReplicaReport> {
    let leaders = heartbeats.leaders();
    let report = |(shard, leadership): (u32, &Leadership)| {
        let own = replicas.get(&shard).map(Replica::report);
        let own = own.unwrap_or_default();
        if shard == 0 {
            return own;
        }
        let shown = heartbeats.membership(shard).cloned();
        let memberships = shown.into_iter().chain(own.membership);
        let membership = memberships.max_by_key(|membership| membership.epoch);
        let peer = |member: &Member| {
            let status = heartbeats.status(shard, member.id);
            PeerReport {
                id: member.id,
                is_up: heartbeats.is_up(member.node()),
                is_being_filled: status.is_none_or(|status| !status.is_working),
                synced: status.map_or(LogIndex::MIN, |status| status.synced),
            }
        };
        let members = membership.iter().flat_map(|all| &all.members);
        let leaders_commit = leaders.get(&shard).map(|leader| leader.committed);
        ReplicaReport {
            term: leadership.term,
            leader: leadership.leader,
            committed: own.committed.max(leaders_commit.unwrap_or_default()),
            peers: members.map(peer).collect(),
            membership,
            ..own
        }
    };
    (0..).zip(leaderships).map(report).collect()
}
