//! What a node knows about every shard, including those of which it has no replica.

use std::collections::BTreeMap;

use dolerite_store::LogIndex;

use super::HostAction;
use super::heartbeats::Heartbeats;
use crate::{Leadership, Member, PeerReport, Replica, ReplicaReport, node_of};

/// The state of the whole cluster, as one node sees it.
#[derive(Clone, Debug, Default)]
pub struct Overview {
    /// A report for each shard. `applied` is 0 for a shard of which this node has no replica.
    pub shards: Vec<ReplicaReport>,
    /// Every shard has a leader, and the balancer has nothing left to do.
    pub is_balanced: bool,
}

/// The leadership of each shard, as it was last published to the rest of the node.
#[derive(Default)]
pub(super) struct Leaders(Vec<Leadership>);

impl Leaders {
    pub fn of(&self, shard: u32) -> Option<&Leadership> {
        self.0.get(shard as usize)
    }

    /// Combines what the node's own replicas know with what the heartbeats say, and publishes each change.
    pub fn refresh(
        &mut self,
        shard_count: u32,
        replicas: &BTreeMap<u32, Replica>,
        heartbeats: &Heartbeats,
        actions: &mut Vec<HostAction>,
    ) {
        self.0.resize(shard_count as usize, Leadership::default());
        let leaders = heartbeats.leaders();
        for (shard, published) in (0..).zip(&mut self.0) {
            let own = replicas.get(&shard).map(Replica::leadership);
            // A replica that is new, or has been dropped from its group, hears of the leader only by heartbeat.
            let heard = leaders.get(&shard).filter(|heard| {
                own.is_none_or(|own| {
                    shard != 0 && (own.term, own.leader.is_some()) < (heard.term, true)
                })
            });
            let current = match (heard, own) {
                (Some(heard), _) => Leadership {
                    term: heard.term,
                    leader: Some(node_of(heard.member)),
                    has_copy: own.is_some_and(|own| own.has_copy),
                    ..Leadership::default()
                },
                (None, Some(own)) => own,
                (None, None) => Leadership {
                    term: published.term,
                    ..Leadership::default()
                },
            };
            if *published != current {
                *published = current;
                actions.push(HostAction::Leadership(shard, current));
            }
        }
    }

    /// A report for each shard. Shard 0's is the replica's own, and the others are completed from the heartbeats.
    pub fn reports(
        &self,
        replicas: &BTreeMap<u32, Replica>,
        heartbeats: &Heartbeats,
    ) -> Vec<ReplicaReport> {
        let leaders = heartbeats.leaders();
        let report = |(shard, leadership): (u32, &Leadership)| {
            let own = replicas
                .get(&shard)
                .map(Replica::report)
                .unwrap_or_default();
            if shard == 0 {
                return own;
            }
            let memberships = heartbeats
                .membership(shard)
                .cloned()
                .into_iter()
                .chain(own.membership);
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
            let leaders_commit = leaders.get(&shard).map(|leader| leader.committed);
            ReplicaReport {
                term: leadership.term,
                leader: leadership.leader,
                committed: own.committed.max(leaders_commit.unwrap_or_default()),
                peers: membership
                    .iter()
                    .flat_map(|all| &all.members)
                    .map(peer)
                    .collect(),
                membership,
                ..own
            }
        };
        (0..).zip(&self.0).map(report).collect()
    }
}
