//! All of one node's replicas, as one state machine: inputs in, actions out, like a single [`Replica`].
//!
//! [`MultiRaft`] exchanges [`heartbeats`] with the other nodes. From those it learns who leads each shard,
//! and which replicas it must create or remove ([`replica_changes`]). On shard 0's leader it also runs the
//! [`balancer`], whose steps the [`scheduler`] paces.

mod balancer;
mod heartbeats;
mod overview;
mod replica_changes;
mod scheduler;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dolerite_store::{LogIndex, MemberRecord};

use crate::{
    ClusterVersion, Input, LeaderRequest, Leadership, Membership, NodeId, Output, RaftMessage,
    Replica, TICKS_PER_ELECTION, VersionGate, node_of, tagged_enum,
};
use balancer::{Balancer, BalancerStep};
use heartbeats::{Heartbeats, NodeHeartbeat};
pub use overview::Overview;
use replica_changes::ReplicaPlanner;
pub use replica_changes::{ReplicaChange, open_stored_shards};
use scheduler::StepScheduler;

pub(crate) const TICKS_PER_NODE_HEARTBEAT: u64 = 2;
/// After its disk has failed or been full, a node is given no new replica for this long.
const DISK_TROUBLE_TICKS: u64 = 20 * TICKS_PER_ELECTION;
/// The number of a request whose reply nobody waits for.
const NO_REPLY: u64 = 0;

/// What one node sends another. Any message may be lost.
#[derive(Clone, Debug)]
pub enum PeerMessage {
    /// A message for the replica of this shard.
    Raft(u32, RaftMessage),
    Heartbeat(Arc<NodeHeartbeat>),
    /// The balancer's request to the leader of this shard.
    BalancerStep(u32, LeaderRequest),
}

tagged_enum! { PeerMessage {
    0 => Raft(shard, message), since ClusterVersion::V2;
    1 => Heartbeat(heartbeat), since ClusterVersion::V2;
    2 => BalancerStep(shard, request), since request.since();
}}

/// What the driver must do. Each `u32` is a shard.
pub enum NodeAction {
    Send(NodeId, PeerMessage),
    /// Carry out a replica's output, which is never a message or a change of leadership.
    Shard(u32, Output),
    Leadership(u32, Leadership),
    /// Stop and discard the shard if it is running, make the change, and call [`MultiRaft::finish_replica_change`].
    ChangeReplica(u32, ReplicaChange),
}

#[derive(Clone, Copy)]
pub struct NodeSettings {
    pub node: NodeId,
    /// How long a node may be silent before its replicas are rebuilt elsewhere.
    pub rebuild_ticks: u64,
}

pub struct MultiRaft {
    settings: NodeSettings,
    gate: Arc<VersionGate>,
    /// Shard 0's membership, which lists every node.
    nodes: Option<Arc<Membership>>,
    replicas: BTreeMap<u32, Replica>,
    /// The shards whose replicas have had input since they last advanced.
    to_advance: BTreeSet<u32>,

    heartbeats: Heartbeats,
    /// The leadership of each shard, as it was last published to the rest of the node.
    leaders: Vec<Leadership>,
    planner: ReplicaPlanner,
    scheduler: StepScheduler,

    should_send_heartbeat: bool,
    should_refresh_leaders: bool,
    disk_trouble_until: u64,
    is_stopping: bool,
    actions: Vec<NodeAction>,
}

impl MultiRaft {
    /// `records` says, by shard, which member this node is or last was. `replicas` must include shard 0's. Any other
    /// that is left out is asked for with a [`ReplicaChange::Reopen`], once shard 0 has a membership.
    pub fn new(
        settings: NodeSettings,
        records: BTreeMap<u32, MemberRecord>,
        replicas: BTreeMap<u32, Replica>,
    ) -> Self {
        Self {
            settings,
            gate: replicas[&0].gate().clone(),
            nodes: None,
            to_advance: replicas.keys().copied().collect(),
            replicas,
            heartbeats: Heartbeats::default(),
            leaders: Vec::new(),
            planner: ReplicaPlanner::new(settings.node, records),
            scheduler: StepScheduler::default(),
            should_send_heartbeat: true,
            should_refresh_leaders: true,
            disk_trouble_until: 0,
            is_stopping: false,
            actions: Vec::new(),
        }
    }

    pub fn replica(&self, shard: u32) -> Option<&Replica> {
        self.replicas.get(&shard)
    }

    /// Passes `input` to the replica of `shard`, or drops it if this node has none.
    pub fn handle(&mut self, shard: u32, input: Input) {
        self.is_stopping |= matches!(input, Input::Leave(_));
        if let Some(replica) = self.replicas.get_mut(&shard) {
            replica.handle(input);
            self.to_advance.insert(shard);
        }
    }

    /// Advances a replica that has had no input, because reads are waiting in its shard.
    pub fn wake(&mut self, shard: u32) {
        self.to_advance.insert(shard);
    }

    pub fn receive(&mut self, from: NodeId, message: PeerMessage) {
        match message {
            PeerMessage::Raft(shard, message) => self.handle(shard, Input::Message(message)),
            PeerMessage::Heartbeat(heartbeat) => self.receive_heartbeat(from, heartbeat),
            PeerMessage::BalancerStep(shard, request) => {
                self.handle(shard, Input::Request(NO_REPLY, request));
            }
        }
    }

    fn receive_heartbeat(&mut self, from: NodeId, heartbeat: Arc<NodeHeartbeat>) {
        for (&shard, status) in &heartbeat.replicas {
            if let Some(own) = self.replicas.get_mut(&shard) {
                own.receive_status(status);
            }
            let is_known = self.leaders.get(shard as usize).is_some_and(|known| {
                known.term > status.term
                    || (known.term == status.term && known.leader == Some(from))
            });
            self.should_refresh_leaders |= status.is_leader() && !is_known;
        }
        self.heartbeats.record(from, heartbeat);
    }

    /// Reports that messages to `node` have been dropped.
    pub fn report_unreachable(&mut self, node: NodeId) {
        for replica in self.replicas.values_mut() {
            if let Some(member) = replica.membership().and_then(|all| all.on_node(node)) {
                replica.handle(Input::Unreachable(member.id));
            }
        }
    }

    /// Reports that the disk has failed outside any replica, for example while a Raft snapshot was received.
    pub fn report_disk_failure(&mut self) {
        self.disk_trouble_until = self.heartbeats.now() + DISK_TROUBLE_TICKS;
    }

    pub fn tick(&mut self) {
        self.heartbeats.tick();
        for (&shard, replica) in &mut self.replicas {
            replica.handle(Input::Tick);
            self.to_advance.insert(shard);
        }
        let now = self.heartbeats.now();
        if now.is_multiple_of(TICKS_PER_NODE_HEARTBEAT) {
            self.should_send_heartbeat = true;
            self.should_refresh_leaders = true;
            self.begin_replica_changes();
            self.balance();
        }
    }

    /// Ends a [`NodeAction::ChangeReplica`]. On success `outcome` has the replica, unless that was removed.
    pub fn finish_replica_change(&mut self, shard: u32, outcome: Result<Option<Replica>, ()>) {
        self.planner
            .finish(self.heartbeats.now(), shard, outcome.is_ok());
        match outcome {
            Ok(Some(replica)) => {
                self.replicas.insert(shard, replica);
                self.to_advance.insert(shard);
            }
            Ok(None) => {}
            Err(()) => self.report_disk_failure(),
        }
    }

    /// Does all that can be done now, and returns what the driver must do.
    pub fn advance(&mut self) -> Vec<NodeAction> {
        while let Some(shard) = self.to_advance.pop_first() {
            let outputs = self.replicas.get_mut(&shard).map(Replica::advance);
            for output in outputs.unwrap_or_default() {
                self.forward_output(shard, output);
            }
        }
        if std::mem::take(&mut self.should_send_heartbeat) {
            self.send_heartbeat();
        }
        if std::mem::take(&mut self.should_refresh_leaders) {
            self.refresh_leaders();
        }
        std::mem::take(&mut self.actions)
    }

    /// Publishes each change of a shard's leadership.
    fn refresh_leaders(&mut self) {
        let shard_count = self.nodes.as_ref().map_or(1, |nodes| nodes.shard_count());
        self.leaders
            .resize(shard_count as usize, Leadership::default());
        let heard = self.heartbeats.leaders();
        for (shard, published) in (0..).zip(&mut self.leaders) {
            let own = self.replicas.get(&shard).map(Replica::leadership);
            // A replica that is new, or has been dropped from its group, hears of the leader only by heartbeat.
            let heard = heard.get(&shard).filter(|heard| {
                own.is_none_or(|own| {
                    shard != 0 && (own.term, own.leader.is_some()) < (heard.term, true)
                })
            });
            let current = match (heard, own) {
                (Some(heard), _) => Leadership {
                    term: heard.term,
                    leader: Some(node_of(heard.member)),
                    accepts_writes: false,
                    has_copy: own.is_some_and(|own| own.has_copy),
                },
                (None, Some(own)) => own,
                (None, None) => Leadership {
                    term: published.term,
                    ..Leadership::default()
                },
            };
            if *published != current {
                *published = current;
                self.actions.push(NodeAction::Leadership(shard, current));
            }
        }
    }

    fn forward_output(&mut self, shard: u32, output: Output) {
        match output {
            Output::Send(message) => {
                self.send(node_of(message.to), PeerMessage::Raft(shard, message))
            }
            Output::Leadership(_) => {
                self.should_send_heartbeat = true;
                self.should_refresh_leaders = true;
            }
            Output::Membership(ref nodes) if shard == 0 => {
                self.heartbeats.forget_removed(nodes);
                self.nodes = Some(nodes.clone());
                self.should_refresh_leaders = true;
                self.actions.push(NodeAction::Shard(shard, output));
            }
            output => self.actions.push(NodeAction::Shard(shard, output)),
        }
    }

    fn send(&mut self, to: NodeId, message: PeerMessage) {
        self.gate.require(&message).expect("invariant 11");
        self.actions.push(NodeAction::Send(to, message));
    }

    /// Why a replica has halted, if any has.
    fn halt_reason(&self) -> Option<Arc<str>> {
        self.replicas
            .values()
            .find_map(|replica| match replica.shard().check_running() {
                Err(dolerite_store::Error::Halted(reason)) => Some(reason),
                _ => None,
            })
    }

    fn send_heartbeat(&mut self) {
        // One halted replica halts the whole node, which falls silent and so counts as down.
        if let Some(reason) = self.halt_reason() {
            let shards = self.replicas.values().map(Replica::shard);
            for shard in shards.filter(|shard| shard.check_running().is_ok()) {
                shard.halt(&reason);
            }
            return;
        }
        let statuses = self
            .replicas
            .iter()
            .map(|(&shard, replica)| (shard, replica.status()));
        let statuses = BTreeMap::from_iter(statuses);
        let is_full = statuses.values().any(|status| status.free_space.is_full);
        if is_full || self.replicas.values().any(Replica::has_fault) {
            self.report_disk_failure();
        }
        let heartbeat = Arc::new(NodeHeartbeat {
            is_stopping: self.is_stopping,
            has_disk_trouble: self.heartbeats.now() < self.disk_trouble_until,
            replicas: statuses,
        });
        let own = self.settings.node;
        if let Some(nodes) = self.nodes.clone() {
            for node in nodes.nodes().filter(|&node| node != own) {
                self.send(node, PeerMessage::Heartbeat(heartbeat.clone()));
            }
        }
        self.heartbeats.record(own, heartbeat);
    }

    fn begin_replica_changes(&mut self) {
        let is_running = !self.is_stopping && self.halt_reason().is_none();
        let Some(nodes) = self.nodes.as_deref().filter(|_| is_running) else {
            return;
        };
        let now = self.heartbeats.now();
        for shard in 1..nodes.shard_count() {
            let is_open = self.replicas.contains_key(&shard);
            let latest = self.heartbeats.membership(shard);
            if let Some(change) = self.planner.begin(now, shard, is_open, nodes, latest) {
                self.replicas.remove(&shard);
                self.actions.push(NodeAction::ChangeReplica(shard, change));
            }
        }
    }

    fn balance(&mut self) {
        let leads_first = self
            .leaders
            .first()
            .is_some_and(|first| first.accepts_writes);
        let managed = self.nodes.as_deref().filter(|nodes| nodes.is_managed());
        let (Some(nodes), true) = (managed, leads_first) else {
            self.scheduler = StepScheduler::default();
            return;
        };
        let balancer = Balancer::new(nodes, &self.heartbeats, self.settings.rebuild_ticks);
        let step = self.scheduler.next_step(self.heartbeats.now(), &balancer);
        let Some((leader, BalancerStep { shard, request })) = step else {
            return;
        };
        let message = PeerMessage::BalancerStep(shard, request);
        if leader == self.settings.node {
            self.receive(leader, message);
        } else {
            self.send(leader, message);
        }
    }

    /// For each shard that has a leader, an entry that the shard has recently committed.
    pub fn committed(&self) -> impl Iterator<Item = (u32, LogIndex)> {
        let leaders = self.heartbeats.leaders().into_iter();
        leaders.map(|(shard, leader)| (shard, leader.committed))
    }

    pub fn overview(&self) -> Overview {
        let is_balanced = |nodes| {
            Balancer::new(nodes, &self.heartbeats, self.settings.rebuild_ticks).has_nothing_to_do()
        };
        Overview {
            shards: overview::reports(&self.leaders, &self.replicas, &self.heartbeats),
            is_balanced: self.nodes.as_deref().is_some_and(is_balanced),
        }
    }
}
