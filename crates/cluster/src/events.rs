//! The queue through which every thread and task reaches the [`Driver`](crate::driver::Driver).

use std::sync::Arc;
use std::task::Wake;

use tokio::sync::{mpsc, oneshot};

use crate::{
    Error, Input, LeaderRequest, MemberId, NodeId, Overview, PeerMessage, Replica, Result,
};

pub(crate) enum Event {
    /// An input for one member of one shard. `None` only wakes the replica, because reads are waiting.
    Input(u32, MemberId, Option<Input>),
    Message(NodeId, PeerMessage),
    /// Messages to this node have been dropped.
    Unreachable(NodeId),
    DiskFailure,
    /// A request to this node's replica of a shard. `None` asks it to hand its leadership over before a stop.
    Request(u32, Option<LeaderRequest>, oneshot::Sender<Result<()>>),
    Overview(oneshot::Sender<Overview>),
    /// A shard's replica has been opened (`Some`) or removed (`None`), or that has failed.
    ReplicaChanged(u32, Box<std::result::Result<Option<Replica>, ()>>),
}

/// Events that are sent before the node has joined a cluster wait in the queue until it has.
#[derive(Clone)]
pub(crate) struct EventSender(mpsc::UnboundedSender<Event>);

/// Sends inputs to one replica, and not to any that later takes its place.
#[derive(Clone)]
pub(crate) struct Mailbox {
    events: EventSender,
    shard: u32,
    pub member: MemberId,
}

impl EventSender {
    pub fn channel() -> (Self, mpsc::UnboundedReceiver<Event>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), receiver)
    }

    pub fn send(&self, event: Event) {
        // Sending fails only once the cluster has stopped.
        let _ = self.0.send(event);
    }

    pub fn mailbox(&self, shard: u32, member: MemberId) -> Mailbox {
        Mailbox {
            events: self.clone(),
            shard,
            member,
        }
    }

    pub async fn request(&self, shard: u32, request: Option<LeaderRequest>) -> Result<()> {
        let (sender, reply) = oneshot::channel();
        self.send(Event::Request(shard, request, sender));
        reply.await.unwrap_or(Err(Error::NotLeader))
    }

    pub async fn overview(&self) -> Overview {
        let (sender, reply) = oneshot::channel();
        self.send(Event::Overview(sender));
        reply.await.unwrap_or_default()
    }
}

impl Mailbox {
    pub fn send(&self, input: Input) {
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
