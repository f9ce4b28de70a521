//! One node's part in all of its groups: inputs in, actions out, like a [`Replica`]. It learns from the other
//! nodes' pulses who leads each shard, and which shards it is to take on or give up.

mod balancer;
mod duty;
mod steering;
mod survey;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use dolerite_store::MemberRecord;
use serde::{Deserialize, Serialize};

use crate::{
    Input, LeaderRequest, Leadership, Membership, NodeId, Output, RaftMessage, Replica,
    TICKS_PER_ELECTION, ids::epoch_of, node_of,
};
pub use duty::{ReplicaChange, StoredShard, open_stored_shards};
pub use steering::Overview;
use steering::Steering;
use survey::Survey;
pub use survey::{Claim, Pulse};

pub(crate) const TICKS_PER_PULSE: u64 = 2;
const DUTY_RETRY_TICKS: u64 = 2 * TICKS_PER_ELECTION;

const TROUBLE_TICKS: u64 = 20 * TICKS_PER_ELECTION;

/// What one node sends another. Any may be lost.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum PeerMessage {
    Raft(u32, RaftMessage),
    Pulse(Arc<Pulse>),
    /// The balancer's, for a shard's leader.
    Step(u32, LeaderRequest),
}

pub enum HostAction {
    Send(NodeId, PeerMessage),
    /// A replica's output, other than its messages and its leadership.
    Shard(u32, Output),
    /// With the leader's node.
    Leadership(u32, Leadership),
    /// Answer with [`Host::finish_replica_change`]. Before a shard is vacated, stop its threads and discard it.
    ChangeReplica(u32, ReplicaChange),
}

#[derive(Clone, Copy)]
pub struct HostSettings {
    pub node: NodeId,
    /// How long a node is silent before its replicas are rebuilt elsewhere.
    pub rebuild_ticks: u64,
}

pub struct Host {
    settings: HostSettings,
    now: u64,
    /// Shard 0's roster.
    nodes: Option<Arc<Membership>>,
    replicas: BTreeMap<u32, Replica>,
    /// Those that have had input since they last advanced.
    touched: BTreeSet<u32>,
    /// As the disk has them.
    seats: BTreeMap<u32, MemberRecord>,
    /// By shard, the seat that a duty under way leads to.
    duties: BTreeMap<u32, MemberRecord>,
    next_duty_at: u64,
    troubled_until: u64,
    survey: Survey,
    steering: Steering,
    /// By shard.
    leaderships: Vec<Leadership>,
    /// Something has changed that should not wait for the next pulse to be sent, or to be looked at.
    has_news: bool,
    has_heard_news: bool,
    is_stopping: bool,
    actions: Vec<HostAction>,
}

impl Host {
    /// `replicas` are shard 0's, and those of the seats that are not vacated. Any that is left out is asked for
    /// by a duty, once shard 0 has a roster.
    pub fn new(
        settings: HostSettings,
        seats: BTreeMap<u32, MemberRecord>,
        replicas: BTreeMap<u32, Replica>,
    ) -> Self {
        Self {
            settings,
            now: 0,
            nodes: None,
            touched: replicas.keys().copied().collect(),
            replicas,
            seats,
            duties: BTreeMap::new(),
            next_duty_at: 0,
            troubled_until: 0,
            survey: Survey::default(),
            steering: Steering::default(),
            leaderships: Vec::new(),
            has_news: true,
            has_heard_news: true,
            is_stopping: false,
            actions: Vec::new(),
        }
    }

    pub fn replica(&self, shard: u32) -> Option<&Replica> {
        self.replicas.get(&shard)
    }

    /// For a shard that it may lack.
    pub fn handle(&mut self, shard: u32, input: Input) {
        self.is_stopping |= matches!(input, Input::Leave(_));
        if let Some(replica) = self.replicas.get_mut(&shard) {
            replica.handle(input);
            self.touched.insert(shard);
        }
    }

    /// Has the replica look for work, such as reads that wait.
    pub fn wake(&mut self, shard: u32) {
        self.touched.insert(shard);
    }

    pub fn receive(&mut self, from: NodeId, letter: PeerMessage) {
        match letter {
            PeerMessage::Raft(shard, message) => self.handle(shard, Input::Message(message)),
            PeerMessage::Step(shard, request) => self.handle(shard, Input::Request(0, request)),
            PeerMessage::Pulse(pulse) => {
                for (shard, claim) in &pulse.claims {
                    self.replicas
                        .get_mut(shard)
                        .into_iter()
                        .for_each(|own| own.hear(claim));
                    let known = self.leaderships.get(*shard as usize);
                    let is_known = |known: &Leadership| {
                        known.term > claim.term
                            || (known.term, known.leader) == (claim.term, Some(from))
                    };
                    self.has_heard_news |=
                        claim.leader == Some(claim.member) && !known.is_some_and(is_known);
                }
                self.survey.note(self.now, from, pulse);
            }
        }
    }

    /// Letters to `node` have been dropped.
    pub fn report_unreachable(&mut self, node: NodeId) {
        for replica in self.replicas.values_mut() {
            if let Some(member) = replica.membership().and_then(|all| all.on_node(node)) {
                replica.handle(Input::Unreachable(member.id));
            }
        }
    }

    pub fn tick(&mut self) {
        self.now += 1;
        for (&shard, replica) in &mut self.replicas {
            replica.handle(Input::Tick);
            self.touched.insert(shard);
        }
        if self.now.is_multiple_of(TICKS_PER_PULSE) {
            (self.has_news, self.has_heard_news) = (true, true);
            self.look_for_duties();
            self.steer();
        }
    }

    /// `outcome` has the replica if the shard was taken, and `None` if it was vacated.
    pub fn finish_replica_change(&mut self, shard: u32, outcome: Result<Option<Replica>, ()>) {
        let seat = self.duties.remove(&shard).expect("it was asked for");
        match outcome {
            Ok(replica) => {
                self.seats.insert(shard, seat);
                self.replicas
                    .extend(replica.map(|replica| (shard, replica)));
                self.touched.insert(shard);
            }
            Err(()) => {
                self.next_duty_at = self.now + DUTY_RETRY_TICKS;
                self.report_disk_failure();
            }
        }
    }

    /// The disk has not taken a snapshot, or the like.
    pub fn report_disk_failure(&mut self) {
        self.troubled_until = self.now + TROUBLE_TICKS;
    }

    /// Does all that can be done now, and says what others must do.
    pub fn advance(&mut self) -> Vec<HostAction> {
        while let Some(shard) = self.touched.pop_first() {
            let outputs = self.replicas.get_mut(&shard).map(Replica::advance);
            outputs
                .into_iter()
                .flatten()
                .for_each(|output| self.pass_on(shard, output));
        }
        if std::mem::take(&mut self.has_news) {
            self.send_pulse();
        }
        if std::mem::take(&mut self.has_heard_news) {
            self.tell_leaderships();
        }
        std::mem::take(&mut self.actions)
    }

    fn pass_on(&mut self, shard: u32, output: Output) {
        let action = match output {
            Output::Send(message) => {
                HostAction::Send(node_of(message.to), PeerMessage::Raft(shard, message))
            }
            Output::Leadership(_) => return (self.has_news, self.has_heard_news) = (true, true),
            Output::Membership(membership) if shard == 0 => {
                self.survey.keep_only(&membership);
                (self.nodes, self.has_heard_news) = (Some(membership.clone()), true);
                HostAction::Shard(0, Output::Membership(membership))
            }
            output => HostAction::Shard(shard, output),
        };
        self.actions.push(action);
    }

    fn send_pulse(&mut self) {
        // One replica that has halted halts the node, which then counts as down.
        let halt = self.replicas.values().find_map(Replica::halt);
        if let Some(reason) = &halt {
            return self
                .replicas
                .values()
                .for_each(|replica| replica.halt_for(reason));
        }
        let claims = (self.replicas.iter()).map(|(&shard, replica)| (shard, replica.claim()));
        let claims = BTreeMap::from_iter(claims);
        if self.replicas.values().any(Replica::has_fault) || claims.values().any(|own| own.is_full)
        {
            self.report_disk_failure();
        }
        let pulse = Arc::new(Pulse {
            is_stopping: self.is_stopping,
            is_troubled: self.now < self.troubled_until,
            claims,
        });
        let members = self.nodes.iter().flat_map(|nodes| &nodes.members);
        for member in members.filter(|member| member.id != self.settings.node) {
            self.actions.push(HostAction::Send(
                member.id,
                PeerMessage::Pulse(pulse.clone()),
            ));
        }
        self.survey.note(self.now, self.settings.node, pulse);
    }

    fn tell_leaderships(&mut self) {
        let count = self.nodes.as_ref().map_or(1, |nodes| nodes.shard_count());
        self.leaderships
            .resize(count as usize, Leadership::default());
        let leaders = self.survey.leaders(self.now);
        for (shard, told) in (0..).zip(&mut self.leaderships) {
            let own = self.replicas.get(&shard).map(Replica::leadership);
            let heard = leaders.get(&shard).map(|claim| claim.leadership());
            let mut now = match (own, heard) {
                (Some(own), Some(heard))
                    if shard != 0 && (own.term, own.leader.is_some()) < (heard.term, true) =>
                {
                    Leadership {
                        has_copy: own.has_copy,
                        ..heard
                    }
                }
                (own, heard) => own.or(heard).unwrap_or(Leadership {
                    term: told.term,
                    ..Leadership::default()
                }),
            };
            now.leader = now.leader.map(node_of);
            if std::mem::replace(told, now) != now {
                self.actions.push(HostAction::Leadership(shard, now));
            }
        }
    }

    /// For each shard with a leader, an entry that it has committed.
    pub fn committed(&self) -> impl Iterator<Item = (u32, u64)> {
        self.survey
            .leaders(self.now)
            .into_iter()
            .map(|(shard, claim)| (shard, claim.committed))
    }

    fn look_for_duties(&mut self) {
        let has_halted = self
            .replicas
            .values()
            .any(|replica| replica.halt().is_some());
        let is_ready = self.now >= self.next_duty_at && !self.is_stopping && !has_halted;
        let Some(nodes) = self.nodes.clone().filter(|_| is_ready) else {
            return;
        };
        for shard in 1..nodes.shard_count() {
            if !self.duties.contains_key(&shard)
                && let Some(duty) = self.duty_in(shard, &nodes)
            {
                let seat = MemberRecord {
                    member: duty.member(),
                    is_vacated: matches!(duty, ReplicaChange::Vacate(_)),
                };
                self.duties.insert(shard, seat);
                self.replicas.remove(&shard);
                self.actions.push(HostAction::ChangeReplica(shard, duty));
            }
        }
    }

    /// Invariant 5.
    fn duty_in(&self, shard: u32, nodes: &Membership) -> Option<ReplicaChange> {
        let (node, seat, latest) = (
            self.settings.node,
            self.seats.get(&shard),
            self.survey.membership(shard),
        );
        if let Some(seat) = seat.filter(|seat| !seat.is_vacated) {
            // A committed roster that is no older than the one which took it in.
            let is_out = |membership: &Arc<Membership>| {
                membership.epoch >= epoch_of(seat.member)
                    && membership.member(seat.member).is_none()
            };
            return match latest.is_some_and(is_out) {
                true => Some(ReplicaChange::Vacate(seat.member)),
                false => (!self.replicas.contains_key(&shard))
                    .then_some(ReplicaChange::Resume(seat.member)),
            };
        }
        let first = || nodes.first_membership_of(shard);
        let member = match latest {
            Some(membership) => membership.on_node(node)?.id,
            None => first()?.on_node(node)?.id,
        };
        let is_new = seat.is_none_or(|vacated| vacated.member < member);
        is_new.then(|| ReplicaChange::Take(member, first().filter(|_| member == node)))
    }
}
