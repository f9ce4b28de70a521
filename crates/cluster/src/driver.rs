//! Runs a host on the cluster's thread.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Wake;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::{MissedTickBehavior, interval};

use crate::group::Group;
use crate::net::outbox::Outbox;
use crate::net::{Network, snapshots};
use crate::{
    Error, Host, HostAction, Input, LeaderRequest, Leadership, Membership, NodeId, Output,
    Overview, PeerMessage, Replica, ReplicaChange, Result, Tenant,
};

/// Taking no more than this at once lets the sockets and the clock have their turn.
const EVENTS_PER_ROUND: usize = 256;

pub(crate) enum Event {
    /// For one member of one shard. With no input, reads are waiting.
    Input(u32, NodeId, Option<Input>),
    Letter(NodeId, PeerMessage),
    Unreachable(NodeId),
    DiskTrouble,
    /// `None` asks to leave.
    Request(u32, Option<LeaderRequest>, oneshot::Sender<Result<()>>),
    Overview(oneshot::Sender<Overview>),
    DutyDone(u32, std::result::Result<Option<Box<Replica>>, ()>),
}

/// Reaches the host from any thread. What is sent before the node has joined waits for that.
#[derive(Clone)]
pub(crate) struct Events(mpsc::UnboundedSender<Event>);

/// Reaches one replica, and none that later takes its place.
#[derive(Clone)]
pub(crate) struct Mailbox {
    events: Events,
    shard: u32,
    pub member: NodeId,
}

impl Events {
    pub fn channel() -> (Self, mpsc::UnboundedReceiver<Event>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), receiver)
    }

    pub fn send(&self, event: Event) {
        // It fails only once the cluster has stopped.
        let _ = self.0.send(event);
    }

    pub fn mailbox(&self, shard: u32, member: NodeId) -> Mailbox {
        Mailbox {
            events: self.clone(),
            shard,
            member,
        }
    }

    pub async fn request(&self, shard: u32, request: Option<LeaderRequest>) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        self.send(Event::Request(shard, request, reply));
        answer.await.unwrap_or(Err(Error::NotLeader))
    }

    pub async fn overview(&self) -> Overview {
        let (reply, answer) = oneshot::channel();
        self.send(Event::Overview(reply));
        answer.await.unwrap_or_default()
    }
}

impl Mailbox {
    pub fn input(&self, input: Input) {
        self.events
            .send(Event::Input(self.shard, self.member, Some(input)));
    }
}

impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        self.events
            .send(Event::Input(self.shard, self.member, None));
    }
}

/// What performs the host's duties.
#[derive(Clone)]
pub(crate) struct Keeper {
    pub network: Arc<Network>,
    pub tenant: Arc<dyn Tenant>,
    pub retained_log: u64,
}

impl Keeper {
    /// Starts a shard other than 0.
    pub fn start(&self, shard: Arc<dolerite_store::Shard>, member: NodeId) -> Result<Replica> {
        let layout = self
            .network
            .membership()
            .and_then(|all| Some(all.layout.as_ref()?.id));
        let layout =
            layout.ok_or_else(|| Error::Refused("shard 0 has no list of shards".into()))?;
        let group = Group::start(shard, member, &self.network.events)?;
        self.tenant
            .take(&group.shard, layout)
            .map_err(Error::Refused)?;
        self.network
            .groups
            .write()
            .insert(group.shard.number(), group.clone());
        group.new_replica(self.retained_log, &self.network.gate)
    }

    fn perform(&self, number: u32, duty: ReplicaChange) -> Result<Option<Replica>> {
        let network = &self.network;
        let Some(_working) = network.closing.try_read().filter(|is_closed| !**is_closed) else {
            return Err(dolerite_store::Error::Closed.into());
        };
        let member = duty.member();
        let group = network.groups.write().remove(&number);
        if let Some(group) = group {
            tracing::info!("giving up shard {number}");
            group.stop();
            self.tenant.give_up(number);
            group.shard.discard();
        }
        let Some(shard) = duty.perform(&network.shard, number)? else {
            return Ok(None);
        };
        tracing::info!("taking on shard {number}");
        // Its seat is recorded, so it must not be erased by a second attempt.
        let halt = |error: &Error| {
            network.shard.halt(&format!(
                "it cannot start shard {number}, so restart it: {error}"
            ))
        };
        self.start(shard, member).inspect_err(halt).map(Some)
    }
}

pub(crate) struct Driver {
    host: Host,
    keeper: Keeper,
    outboxes: HashMap<NodeId, Outbox>,
    /// By number, each with its shard.
    replies: HashMap<u64, (u32, oneshot::Sender<Result<()>>)>,
    requests: u64,
}

impl Driver {
    pub fn new(host: Host, keeper: Keeper) -> Self {
        Self {
            host,
            keeper,
            outboxes: HashMap::new(),
            replies: HashMap::new(),
            requests: 0,
        }
    }

    pub async fn run(mut self, mut events: mpsc::UnboundedReceiver<Event>, tick: Duration) {
        let mut clock = interval(tick);
        // A node that was itself held up has not waited for its leader.
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut round = Vec::new();
        loop {
            tokio::select! {
                _ = events.recv_many(&mut round, EVENTS_PER_ROUND) => {}
                _ = clock.tick() => self.tick(),
            }
            round.drain(..).for_each(|event| self.take(event));
            for action in self.host.advance() {
                self.carry_out(action);
            }
        }
    }

    fn tick(&mut self) {
        self.host.tick();
        for (shard, index) in self.host.committed() {
            let post = self.keeper.network.posts.get(shard as usize);
            post.inspect(|post| _ = post.committed.fetch_max(index, Relaxed));
        }
    }

    fn take(&mut self, event: Event) {
        match event {
            Event::Input(shard, member, _)
                if self
                    .host
                    .replica(shard)
                    .is_none_or(|own| own.id() != member) => {}
            Event::Input(shard, _, Some(input)) => self.host.handle(shard, input),
            Event::Input(shard, _, None) => self.host.wake(shard),
            Event::Letter(from, letter) => self.host.receive(from, letter),
            Event::DiskTrouble => self.host.report_disk_failure(),
            Event::Unreachable(node) => self.host.report_unreachable(node),
            Event::Request(shard, ..) if self.host.replica(shard).is_none() => {}
            Event::Request(shard, request, reply) => {
                self.requests += 1;
                self.replies.insert(self.requests, (shard, reply));
                let input = request.map_or(Input::Leave(self.requests), |one| {
                    Input::Request(self.requests, one)
                });
                self.host.handle(shard, input);
            }
            Event::Overview(reply) => drop(reply.send(self.host.overview())),
            Event::DutyDone(shard, outcome) => self
                .host
                .finish_replica_change(shard, outcome.map(|taken| taken.map(|boxed| *boxed))),
        }
    }

    fn carry_out(&mut self, action: HostAction) {
        match action {
            HostAction::Send(to, letter) => {
                if !self.outbox(to).send(letter) {
                    self.keeper.network.events.send(Event::Unreachable(to));
                }
            }
            HostAction::Shard(shard, output) => self.serve_replica(shard, output),
            HostAction::Leadership(shard, now) => self.post(shard, now),
            HostAction::ChangeReplica(shard, duty) => {
                self.replies.retain(|_, (asked, _)| *asked != shard);
                let keeper = self.keeper.clone();
                spawn_blocking(move || {
                    let failed = |error| {
                        keeper
                            .network
                            .complain(format!("cannot take on or give up shard {shard}: {error}"))
                    };
                    let outcome = keeper.perform(shard, duty).map_err(failed);
                    (keeper.network.events).send(Event::DutyDone(
                        shard,
                        outcome.map(|taken| taken.map(Box::new)),
                    ));
                });
            }
        }
    }

    fn serve_replica(&mut self, shard: u32, output: Output) {
        let network = &self.keeper.network;
        let Some(group) = network.group(shard) else {
            return;
        };
        match output {
            Output::SendSnapshot { to, term } => drop(tokio::spawn(snapshots::send(
                network.clone(),
                group,
                to,
                term,
            ))),
            Output::Write(job) => group.write(job),
            Output::SetTarget(orders) => group.order(orders),
            Output::Reply(number, outcome) => {
                drop(self.replies.remove(&number).map(|(_, to)| to.send(outcome)))
            }
            Output::Membership(membership) if shard == 0 => self.follow_membership(membership),
            Output::Membership(_) | Output::Send(_) | Output::Leadership(_) => {}
        }
    }

    fn post(&self, shard: u32, now: Leadership) {
        let network = &self.keeper.network;
        let before = network.posts[shard as usize].leadership.send_replace(now);
        let membership = network.membership();
        let leader = now
            .leader
            .zip(membership.as_deref())
            .and_then(|(id, all)| all.member(id));
        match leader.filter(|_| before.leader != now.leader) {
            Some(leader) if shard == 0 => {
                tracing::info!("{} leads in term {}", leader.name, now.term)
            }
            Some(leader) if leader.id == network.id() => {
                tracing::info!("leading shard {shard} in term {}", now.term)
            }
            _ => {}
        }
    }

    fn outbox(&mut self, to: NodeId) -> &Outbox {
        let open = || Outbox::open(self.keeper.network.clone(), to);
        self.outboxes.entry(to).or_insert_with(open)
    }

    /// Every member is connected to at once, so that an election does not have to wait for that.
    fn follow_membership(&mut self, membership: Arc<Membership>) {
        self.keeper.network.set_membership(membership.clone());
        self.outboxes
            .retain(|&id, _| membership.member(id).is_some());
        let own_id = self.keeper.network.id();
        for member in membership
            .members
            .iter()
            .filter(|member| member.id != own_id)
        {
            self.outbox(member.id);
        }
    }
}
