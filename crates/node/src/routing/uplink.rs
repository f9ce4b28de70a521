//! The origin's end of a link to another node. Each loop has one to each, which all shards share.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use dolerite_cluster::{Link, NodeId};
use futures_lite::FutureExt;
use futures_timer::Delay;
use hashbrown::HashMap;
use parking_lot::Mutex;

use super::channel::{Outbox, TICK};
use super::messages::{Message, Reply, Work};
use crate::runtime::current_lane;
use crate::{Node, timeout};

/// The longest pause before a node that is about to lead, or has just ceased to, is asked again.
const RETRY_DELAY: Duration = Duration::from_millis(20);
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a node that no longer leads has to send its last replies.
const LAST_REPLIES: Duration = Duration::from_secs(2);
/// Unless it has been silent for this long.
const DEAD_SILENCE: Duration = Duration::from_secs(1);
/// A node that has been silent for this long is sent no new work. If it is dead, what it was sent has to fail,
/// while what was held back can go to the next leader.
const SUSPECT_SILENCE: Duration = Duration::from_millis(300);

/// Where the wire to one node is kept. It is locked while that is dialled.
pub(super) type Socket = Arc<tokio::sync::Mutex<Option<Arc<Wire>>>>;

#[derive(Default)]
pub(super) struct Wire {
    outbox: Outbox,
    /// The other node has stopped in good order.
    has_left: AtomicBool,
    /// Of shadows and of tickets.
    last_number: AtomicU64,
    /// By ticket.
    awaited: Mutex<HashMap<u64, Awaited>>,
}

/// One node's time as the leader of one shard.
#[derive(Clone, Copy)]
pub(super) struct Office {
    pub shard: u32,
    pub term: u64,
    leader: NodeId,
}

#[derive(Clone)]
pub(super) struct Uplink {
    wire: Arc<Wire>,
    /// In which the other node is asked, if in any.
    office: Option<Office>,
}

struct Awaited {
    replies: VecDeque<Reply>,
    waker: Option<Waker>,
    office: Option<Office>,
    /// How long ago that office ended.
    outdated_for: Duration,
}

/// Where the replies to one request arrive.
pub(super) struct Ticket {
    wire: Arc<Wire>,
    pub number: u64,
}

impl Uplink {
    pub fn office(&self) -> Office {
        self.office.expect("it is to a leader")
    }

    pub fn new_number(&self) -> u64 {
        self.wire.last_number.fetch_add(1, Relaxed)
    }

    pub fn ticket(&self) -> Ticket {
        let (wire, number) = (self.wire.clone(), self.new_number());
        let awaited = Awaited {
            replies: VecDeque::new(),
            waker: None,
            office: self.office,
            outdated_for: Duration::ZERO,
        };
        wire.awaited.lock().insert(number, awaited);
        Ticket { wire, number }
    }

    /// Returns `false` if the message is certain not to arrive.
    pub fn send(&self, shadow: u64, message: Message<&Work>) -> bool {
        self.wire.outbox.send(&(shadow, message))
    }
}

impl Wire {
    async fn run(self: Arc<Self>, node: Arc<Node>, link: Link) {
        let receive = |(ticket, reply): (u64, Reply)| {
            if let Reply::Leaving = reply {
                return self.has_left.store(true, Relaxed);
            }
            let waker = self.awaited.lock().get_mut(&ticket).and_then(|awaited| {
                awaited.replies.push_back(reply);
                awaited.waker.take()
            });
            waker.into_iter().for_each(Waker::wake);
        };
        let keep = || {
            self.wake(|awaited| {
                awaited.outdated_for = match awaited
                    .office
                    .is_none_or(|office| node.is_in_office(office))
                {
                    true => Duration::ZERO,
                    false if self.outbox.silence() >= DEAD_SILENCE => LAST_REPLIES,
                    false => awaited.outdated_for + TICK,
                };
                awaited.outdated_for >= LAST_REPLIES
            });
            true
        };
        self.outbox.run(link, receive, keep).await;
        self.wake(|_| true);
    }

    fn takes_work(&self) -> bool {
        !self.outbox.is_closed() && self.outbox.silence() < SUSPECT_SILENCE
    }

    fn wake(&self, mut is_over: impl FnMut(&mut Awaited) -> bool) {
        let mut awaited = self.awaited.lock();
        let wakers = awaited
            .values_mut()
            .filter_map(|one| is_over(one).then(|| one.waker.take())?);
        wakers.for_each(Waker::wake);
    }
}

impl Ticket {
    /// `None` once no more replies are to be expected.
    pub fn poll(&self, context: &mut Context<'_>) -> Poll<Option<Reply>> {
        let mut all = self.wire.awaited.lock();
        let awaited = all
            .get_mut(&self.number)
            .expect("it lasts as long as its ticket");
        match awaited.replies.pop_front() {
            None if !self.wire.outbox.is_closed() && awaited.outdated_for < LAST_REPLIES => {
                awaited.waker = Some(context.waker().clone());
                Poll::Pending
            }
            reply => Poll::Ready(reply),
        }
    }

    /// Whether the other node has said that it never ran a request which it has left unanswered.
    pub fn was_never_run(&self) -> bool {
        self.wire.has_left.load(Relaxed)
    }

    pub async fn reply(&self) -> Option<Reply> {
        poll_fn(|context| self.poll(context)).await
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.wire.awaited.lock().remove(&self.number);
    }
}

impl Node {
    fn is_in_office(&self, office: Office) -> bool {
        let now = self.leadership(office.shard);
        (now.term, now.leader) == (office.term, Some(office.leader))
    }

    pub(super) fn is_current(&self, uplink: &Uplink) -> bool {
        self.is_in_office(uplink.office()) && uplink.wire.takes_work()
    }

    /// A link to the leader of `shard`. `None`, after a pause, if there is none to send to at present.
    pub(super) async fn seek_leader(
        self: &Arc<Self>,
        shard: u32,
        may_be_this_node: bool,
    ) -> Option<Uplink> {
        let router = self.router();
        let mut changes = router.leaderships[shard as usize].clone();
        let now = *changes.borrow_and_update();
        let Some(leader) = now
            .leader
            .filter(|&leader| may_be_this_node || leader != router.cluster.id())
        else {
            self.pause(shard).await;
            return None;
        };
        let changed = async { changes.changed().await.ok().and(None) };
        let office = Some(Office {
            shard,
            term: now.term,
            leader,
        });
        let uplink = self.link_to(leader).or(changed).await?;
        if !uplink.wire.takes_work() {
            Delay::new(RETRY_DELAY).await;
            return None;
        }
        Some(Uplink { office, ..uplink })
    }

    pub(super) async fn link_to(self: &Arc<Self>, node: NodeId) -> Option<Uplink> {
        let router = self.router();
        let socket = router.wires[current_lane()]
            .lock()
            .entry(node)
            .or_default()
            .clone();
        let mut socket = socket.lock().await;
        if socket.as_ref().is_none_or(|wire| wire.outbox.is_closed()) {
            let Some(Ok(link)) = timeout(DIAL_TIMEOUT, router.cluster.dial(node)).await else {
                // With the lock held, so that the sessions behind do not all dial at once.
                Delay::new(RETRY_DELAY).await;
                return None;
            };
            self.spawn(
                socket
                    .insert(Arc::default())
                    .clone()
                    .run(self.clone(), link),
            );
        }
        Some(Uplink {
            wire: socket.clone()?,
            office: None,
        })
    }

    /// Gives the shard's leadership, or a move, a moment to come to an end.
    pub(crate) async fn pause(&self, shard: u32) {
        let mut changes = self.router().leaderships[shard as usize].clone();
        let is_reigning = changes.borrow_and_update().is_reigning;
        let changed = async {
            if changes.changed().await.is_err() {
                std::future::pending().await
            }
        };
        timeout(
            if is_reigning {
                RETRY_DELAY / 10
            } else {
                RETRY_DELAY
            },
            changed,
        )
        .await;
    }
}
