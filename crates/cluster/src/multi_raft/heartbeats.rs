//! The heartbeat that each node sends the others a few times a second. One of them replaces Raft's heartbeats for all
//! of the node's idle groups, and shows every node who leads each shard.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::replica::ReplicaStatus;
use crate::{MemberId, Membership, NodeId, TICKS_PER_ELECTION, node_of};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeHeartbeat {
    pub(super) is_stopping: bool,
    /// The node's disk has failed or been full recently, so the balancer gives it no more replicas.
    pub(super) has_disk_trouble: bool,
    /// The status of each of the node's replicas, by shard.
    pub(super) replicas: BTreeMap<u32, ReplicaStatus>,
}

/// What the latest heartbeats say about the cluster, including this node's own.
#[derive(Default)]
pub(super) struct Heartbeats {
    /// The number of ticks since the node was started.
    now: u64,
    /// Each node's latest heartbeat, and the tick at which it arrived.
    latest: BTreeMap<NodeId, (u64, Arc<NodeHeartbeat>)>,
    /// The newest membership that any leader has shown, by shard.
    memberships: BTreeMap<u32, Arc<Membership>>,
}

impl Heartbeats {
    pub fn now(&self) -> u64 {
        self.now
    }

    pub fn tick(&mut self) {
        self.now += 1;
    }

    pub fn record(&mut self, from: NodeId, heartbeat: Arc<NodeHeartbeat>) {
        for (&shard, status) in &heartbeat.replicas {
            if let Some(shown) = &status.membership
                && self
                    .membership(shard)
                    .is_none_or(|known| known.epoch < shown.epoch)
            {
                self.memberships.insert(shard, shown.clone());
            }
        }
        self.latest.insert(from, (self.now, heartbeat));
    }

    pub fn membership(&self, shard: u32) -> Option<&Membership> {
        self.memberships.get(&shard).map(Arc::as_ref)
    }

    pub fn forget_removed(&mut self, nodes: &Membership) {
        self.latest.retain(|&node, _| nodes.on_node(node).is_some());
    }

    /// A node that has never been heard from counts as silent since this node was started.
    pub fn silent_ticks(&self, node: NodeId) -> u64 {
        self.now - self.latest.get(&node).map_or(0, |(at, _)| *at)
    }

    fn recent(&self, node: NodeId) -> Option<&NodeHeartbeat> {
        let (at, heartbeat) = self.latest.get(&node)?;
        (self.now <= at + TICKS_PER_ELECTION).then_some(heartbeat)
    }

    pub fn is_up(&self, node: NodeId) -> bool {
        self.recent(node).is_some_and(|it| !it.is_stopping)
    }

    pub fn has_disk_trouble(&self, node: NodeId) -> bool {
        self.recent(node).is_some_and(|it| it.has_disk_trouble)
    }

    /// Whether any replica on `node` finds the disk slow. An idle replica cannot tell, so one speaks for all.
    pub fn is_slow(&self, node: NodeId) -> bool {
        let is_slow = |status: &ReplicaStatus| status.sender.health.is_slow();
        self.recent(node)
            .is_some_and(|it| it.replicas.values().any(is_slow))
    }

    /// What `member` has recently said about itself.
    pub fn status(&self, shard: u32, member: MemberId) -> Option<&ReplicaStatus> {
        let status = self.recent(node_of(member))?.replicas.get(&shard)?;
        (status.member == member).then_some(status)
    }

    /// By shard, the status of the replica that says it leads in the highest term.
    pub fn leaders(&self) -> BTreeMap<u32, &ReplicaStatus> {
        let mut leaders = BTreeMap::<u32, &ReplicaStatus>::new();
        let heartbeats = self.latest.keys().filter_map(|&node| self.recent(node));
        for (&shard, status) in heartbeats.flat_map(|heartbeat| &heartbeat.replicas) {
            if status.is_leader()
                && leaders
                    .get(&shard)
                    .is_none_or(|known| known.term < status.term)
            {
                leaders.insert(shard, status);
            }
        }
        leaders
    }
}
