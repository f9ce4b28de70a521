//! Runs the [`MultiRaft`]: feeds it events and ticks, and carries out its actions. It waits for no socket, and leaves
//! the disk to other threads so that heartbeats are on time. The crate's opening comment names two rare exceptions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use dolerite_platform::{clock, thread};
use tokio::sync::{mpsc, oneshot};

use crate::events::Event;
use crate::group::RaftGroups;
use crate::net::outbox::Outbox;
use crate::net::{Network, snapshots};
use crate::{
    Input, Leadership, Membership, MultiRaft, NodeAction, NodeId, Output, Replica, ReplicaChange,
    Result,
};

/// The limit keeps a flood of events from starving the sockets and the clock.
const EVENTS_PER_ROUND: usize = 256;

pub(crate) struct Driver {
    multi_raft: MultiRaft,
    network: Arc<Network>,
    groups: Arc<RaftGroups>,
    outboxes: BTreeMap<NodeId, Outbox>,
    /// The requests that replicas have yet to answer, by id, each with its shard.
    pending_requests: BTreeMap<u64, (u32, oneshot::Sender<Result<()>>)>,
    last_request_id: u64,
}

impl Driver {
    pub fn new(multi_raft: MultiRaft, network: Arc<Network>, groups: Arc<RaftGroups>) -> Self {
        Self {
            multi_raft,
            network,
            groups,
            outboxes: BTreeMap::new(),
            pending_requests: BTreeMap::new(),
            last_request_id: 0,
        }
    }

    pub async fn run(mut self, mut events: mpsc::UnboundedReceiver<Event>, tick: Duration) {
        let mut next_tick = clock::sleep(Duration::ZERO);
        let mut round = Vec::new();
        loop {
            tokio::select! {
                biased;
                () = &mut next_tick => {
                    // Missed ticks are not made up, since a node that was itself stalled has not waited for its leader.
                    next_tick = clock::sleep(tick);
                    self.tick();
                }
                _ = events.recv_many(&mut round, EVENTS_PER_ROUND) => {}
            }
            round.drain(..).for_each(|event| self.handle(event));
            for action in self.multi_raft.advance() {
                self.perform(action);
            }
        }
    }

    fn tick(&mut self) {
        self.multi_raft.tick();
        for (shard, index) in self.multi_raft.committed() {
            self.network.state.raise_committed(shard, index);
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Input(shard, member, input) => {
                let is_current = self.multi_raft.replica(shard).map(Replica::id) == Some(member);
                match input {
                    _ if !is_current => {}
                    Some(input) => self.multi_raft.handle(shard, input),
                    None => self.multi_raft.wake(shard),
                }
            }
            Event::Message(from, message) => self.multi_raft.receive(from, message),
            Event::DiskFailure => self.multi_raft.report_disk_failure(),
            Event::Unreachable(node) => self.multi_raft.report_unreachable(node),
            // Dropping the reply's sender tells the caller that this node is not the leader.
            Event::Request(shard, ..) if self.multi_raft.replica(shard).is_none() => {}
            Event::Request(shard, request, reply) => {
                self.last_request_id += 1;
                let id = self.last_request_id;
                self.pending_requests.insert(id, (shard, reply));
                let input = request.map_or(Input::Leave(id), |request| Input::Request(id, request));
                self.multi_raft.handle(shard, input);
            }
            Event::Overview(reply) => _ = reply.send(self.multi_raft.overview()),
            Event::ReplicaChanged(shard, outcome) => {
                self.multi_raft.finish_replica_change(shard, *outcome)
            }
        }
    }

    fn perform(&mut self, action: NodeAction) {
        match action {
            NodeAction::Send(to, message) => {
                if !self.outbox(to).send(message) {
                    self.network.events.send(Event::Unreachable(to));
                }
            }
            NodeAction::Shard(shard, output) => self.perform_output(shard, output),
            NodeAction::Leadership(shard, leadership) => self.publish_leadership(shard, leadership),
            NodeAction::ChangeReplica(shard, change) => self.change_replica(shard, change),
        }
    }

    fn perform_output(&mut self, shard: u32, output: Output) {
        let Some(group) = self.groups.get(shard) else {
            return;
        };
        match output {
            Output::SendSnapshot { to, term } => {
                let sending = snapshots::send(self.network.clone(), group, to, term);
                self.network.executor.spawn(sending);
            }
            Output::Log(job) => group.submit(job),
            Output::SetApplyTarget(target) => group.set_target(target),
            Output::Reply(id, outcome) => {
                if let Some((_, reply)) = self.pending_requests.remove(&id) {
                    let _ = reply.send(outcome);
                }
            }
            Output::Membership(membership) if shard == 0 => self.follow_membership(&membership),
            Output::Membership(_) | Output::Send(_) | Output::Leadership(_) => {}
        }
    }

    fn change_replica(&mut self, shard: u32, change: ReplicaChange) {
        self.pending_requests
            .retain(|_, (asked, _)| *asked != shard);
        let finish = move |network: &Network, outcome: Result<_>| {
            let outcome = outcome.map_err(|error| {
                network
                    .state
                    .warn_once(format!("cannot take on or give up shard {shard}: {error}"));
            });
            network
                .events
                .send(Event::ReplicaChanged(shard, Box::new(outcome)));
        };
        let (network, groups) = (self.network.clone(), self.groups.clone());
        let work = move || finish(&network, groups.change_replica(shard, change));
        if let Err(error) = thread::spawn("raft-files", work) {
            finish(&self.network, Err(error.into()));
        }
    }

    fn publish_leadership(&self, shard: u32, leadership: Leadership) {
        let state = &self.network.state;
        let previous = state.set_leadership(shard, leadership);
        let (Some(leader), Some(nodes)) = (leadership.leader, state.membership()) else {
            return;
        };
        let term = leadership.term;
        match nodes.on_node(leader) {
            _ if previous.leader == Some(leader) => {}
            Some(member) if shard == 0 => tracing::info!("{} leads in term {term}", member.name),
            Some(_) if leader == state.id => {
                tracing::info!("leading shard {shard} in term {term}")
            }
            _ => {}
        }
    }

    fn outbox(&mut self, to: NodeId) -> &Outbox {
        let open = || Outbox::open(&self.network, to);
        self.outboxes.entry(to).or_insert_with(open)
    }

    /// Connects to every node at once, so that an election does not have to wait for that.
    fn follow_membership(&mut self, membership: &Arc<Membership>) {
        self.network.set_membership(membership);
        self.outboxes
            .retain(|&node, _| membership.on_node(node).is_some());
        let own_id = self.network.state.id;
        for node in membership.nodes().filter(|&node| node != own_id) {
            self.outbox(node);
        }
    }
}
