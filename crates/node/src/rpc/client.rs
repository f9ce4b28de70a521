//! The client's side: connections to other nodes, streams on them, and the replies that are awaited.
//!
//! Each event loop has one connection to each node, which all of the loop's sessions and all shards share.

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use dolerite_cluster::{ClusterVersion, Link, NodeId};
use dolerite_engine::{Error, ErrorKind, Result};
use dolerite_platform::clock;
use dolerite_runtime::{Runtime, loop_index};
use dolerite_store::{Handle, Term};
use parking_lot::Mutex;
use serde::Serialize;

use super::link::{Endpoint, MessageId, StreamId, TICK, ToClient, ToServer, decode};
use super::request::{Request, Retry};
use crate::cluster_view::ClusterView;
use crate::error::{cluster_error, not_leader};

/// A file travels in chunks of this many bytes.
pub(crate) const CHUNK_SIZE: u64 = 1 << 20;
/// The pause before a node that could not be reached, or did not lead, is tried again.
pub(super) const RETRY_DELAY: Duration = Duration::from_millis(20);
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a leader that has been replaced has to send its last replies.
const DEPOSED_GRACE: Duration = Duration::from_secs(2);
/// A leader that has been replaced gets no grace period once it has been silent for this long.
const DEAD_SILENCE: Duration = Duration::from_secs(1);
/// A node that has been silent for this long is sent no new requests. If it is dead, a request that it was
/// sent has to fail, whereas one that was held back can go to the next leader.
const SUSPECT_SILENCE: Duration = Duration::from_millis(300);

/// Whether `error` says that its node did nothing, and that another node may succeed.
pub(crate) fn may_retry_elsewhere(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::NotLeader | ErrorKind::ShuttingDown | ErrorKind::Unavailable
    )
}

/// The node that a stream goes to, and the shard that the stream is about.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub node: NodeId,
    pub shard: u32,
    /// The term in which the node leads the shard, if it is addressed as the leader.
    pub term: Option<Term>,
}

impl Target {
    fn is_deposed(&self, view: &ClusterView) -> bool {
        let now = view.leadership(self.shard);
        self.term
            .is_some_and(|term| term != now.term || now.leader != Some(self.node))
    }
}

/// Holds the connection to one node. It stays locked during a dial, so that only one task dials.
type Slot = Arc<tokio::sync::Mutex<Option<Arc<Connection>>>>;

pub(super) struct Pool {
    view: Arc<ClusterView>,
    runtime: Arc<Runtime>,
    by_loop: Box<[Mutex<BTreeMap<NodeId, Slot>>]>,
}

impl Pool {
    pub fn new(view: Arc<ClusterView>, runtime: Arc<Runtime>, loop_count: usize) -> Self {
        Self {
            view,
            runtime,
            by_loop: (0..loop_count).map(|_| Mutex::default()).collect(),
        }
    }

    /// Opens a stream, dialling if need be. Returns `None`, after a pause, if the node cannot be reached.
    pub async fn open(&self, target: Target) -> Option<Stream> {
        let slots = &self.by_loop[loop_index()];
        let slot = slots.lock().entry(target.node).or_default().clone();
        let mut slot = slot.lock().await;
        if slot.as_ref().is_none_or(|old| old.endpoint.is_closed()) {
            let dial = self.view.cluster()?.dial(target.node);
            let Some(Ok(link)) = clock::timeout(DIAL_TIMEOUT, dial).await else {
                // The slot stays locked, so that the tasks that wait for it do not all dial at once.
                clock::sleep(RETRY_DELAY).await;
                return None;
            };
            let connection = slot.insert(Connection::new(self.view.clone())).clone();
            self.runtime.spawn(connection.run(link)).detach();
        }
        let connection = slot.clone()?;
        Some(Stream {
            id: connection.next_id(),
            connection,
            target,
        })
    }
}

struct Connection {
    view: Arc<ClusterView>,
    endpoint: Endpoint,
    has_shut_down_cleanly: AtomicBool,
    last_id: AtomicU64,
    inboxes: Mutex<BTreeMap<MessageId, Inbox>>,
}

/// The replies to one message that have arrived and have not been taken.
struct Inbox {
    replies: VecDeque<Result<Bytes>>,
    waker: Option<Waker>,
    target: Target,
    /// How long ago the node that has the message was replaced as leader.
    deposed_for: Duration,
}

impl Inbox {
    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

impl Connection {
    fn new(view: Arc<ClusterView>) -> Arc<Self> {
        Arc::new(Self {
            view,
            endpoint: Endpoint::default(),
            has_shut_down_cleanly: AtomicBool::new(false),
            last_id: AtomicU64::new(0),
            inboxes: Mutex::default(),
        })
    }

    fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed)
    }

    async fn run(self: Arc<Self>, link: Link) {
        let receive = |message| self.receive(&message);
        let on_tick = || self.expire_deposed();
        self.endpoint.run(link, receive, on_tick).await;
        self.inboxes.lock().values_mut().for_each(Inbox::wake);
    }

    fn receive(&self, message: &Bytes) -> Result<()> {
        let (id, reply) = match decode(message)? {
            (ToClient::Reply(id), body) => (id, Ok(body)),
            (ToClient::Declined(id, error), _) => (id, Err(error)),
            (ToClient::ShuttingDown, _) => {
                self.has_shut_down_cleanly.store(true, Relaxed);
                return Ok(());
            }
        };
        if let Some(inbox) = self.inboxes.lock().get_mut(&id) {
            inbox.replies.push_back(reply);
            inbox.wake();
        }
        Ok(())
    }

    /// Ends the waits for replies from a leader that has been replaced, once its grace period is over.
    fn expire_deposed(&self) {
        for inbox in self.inboxes.lock().values_mut() {
            inbox.deposed_for = match inbox.target.is_deposed(&self.view) {
                false => Duration::ZERO,
                true if self.endpoint.silence() >= DEAD_SILENCE => DEPOSED_GRACE,
                true => inbox.deposed_for + TICK,
            };
            if inbox.deposed_for >= DEPOSED_GRACE {
                inbox.wake();
            }
        }
    }
}

/// A series of messages to one node, which handles them in order and may keep state between them. Dropping
/// the stream discards that state.
pub(crate) struct Stream {
    connection: Arc<Connection>,
    id: StreamId,
    target: Target,
}

impl Stream {
    pub fn shard(&self) -> u32 {
        self.target.shard
    }

    /// The term in which the other node led the shard when the stream was opened.
    pub fn term(&self) -> Term {
        self.target.term.expect("the stream goes to a leader")
    }

    /// Whether the other node still leads, and has been heard from recently enough to be sent a request.
    pub fn is_usable(&self) -> bool {
        let endpoint = &self.connection.endpoint;
        !self.target.is_deposed(&self.connection.view)
            && !endpoint.is_closed()
            && endpoint.silence() < SUSPECT_SILENCE
    }

    /// Fails unless every node of the cluster understands the messages of `version`.
    pub fn require(&self, version: ClusterVersion) -> Result<()> {
        let cluster = self.connection.view.cluster();
        let gate = cluster.expect("only a cluster has streams").version_gate();
        gate.require(&version).map_err(cluster_error)
    }

    /// Sends `request` once. [`ErrorKind::NotLeader`] means that the whole series may be begun again.
    pub async fn call<R: Request>(&self, request: &R) -> Result<R::Response> {
        self.require(R::SINCE)?;
        let replies = self.ask(R::TAG, &(self.shard(), request));
        let response = match replies.ok_or_else(not_leader)?.next().await {
            Some(reply) => reply.and_then(|body| decode::<Result<Bytes>>(&body)?.0),
            None => {
                let message = "the leader stopped answering while it had this request";
                Err(Error::new(ErrorKind::OutcomeUnknown, message))
            }
        };
        let may_repeat = |error: &Error| {
            R::RETRY == Retry::Idempotent && error.kind() == ErrorKind::OutcomeUnknown
        };
        match response {
            Ok(body) => Ok(decode(&body)?.0),
            Err(error) if may_retry_elsewhere(&error) || may_repeat(&error) => Err(not_leader()),
            Err(error) => Err(error),
        }
    }

    /// Sends the contents of `file` in order, with one request for each chunk.
    pub async fn send_file<R: Request>(&self, file: &Handle, wrap: fn(Bytes) -> R) -> Result<()> {
        let size = file.size()?;
        for offset in (0..size).step_by(CHUNK_SIZE as usize) {
            let mut chunk = vec![0; (size - offset).min(CHUNK_SIZE) as usize];
            file.read_at(&mut chunk, offset)?;
            self.call(&wrap(chunk.into())).await?;
        }
        Ok(())
    }

    /// Sends a message that may get any number of replies. Returns `None` if it is certain not to arrive.
    pub fn ask(&self, tag: &str, body: &impl Serialize) -> Option<Replies> {
        let connection = self.connection.clone();
        let id = connection.next_id();
        let inbox = Inbox {
            replies: VecDeque::new(),
            waker: None,
            target: self.target,
            deposed_for: Duration::ZERO,
        };
        connection.inboxes.lock().insert(id, inbox);
        let replies = Replies { connection, id };
        self.send(tag, Some(id), body).then_some(replies)
    }

    /// Sends a message that gets no reply.
    pub fn notify(&self, tag: &str, body: &impl Serialize) {
        self.send(tag, None, body);
    }

    fn send(&self, tag: &str, id: Option<MessageId>, body: &impl Serialize) -> bool {
        let stream = self.id;
        let header = ToServer::Message { stream, tag, id };
        self.connection.endpoint.send(&header, body)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let endpoint = &self.connection.endpoint;
        endpoint.send(&ToServer::Close(self.id), &());
    }
}

/// Receives the replies to one message.
pub(crate) struct Replies {
    connection: Arc<Connection>,
    id: MessageId,
}

impl Replies {
    /// Gives the next reply, or an error if the server has declined the message. Gives `None` once the link
    /// has ended or the leader has been replaced, so that no more replies are to be expected.
    pub fn poll_next(&self, context: &mut Context<'_>) -> Poll<Option<Result<Bytes>>> {
        let mut inboxes = self.connection.inboxes.lock();
        let inbox = inboxes.get_mut(&self.id).expect("only drop removes it");
        match inbox.replies.pop_front() {
            None if !self.connection.endpoint.is_closed() && inbox.deposed_for < DEPOSED_GRACE => {
                inbox.waker = Some(context.waker().clone());
                Poll::Pending
            }
            reply => Poll::Ready(reply),
        }
    }

    pub async fn next(&self) -> Option<Result<Bytes>> {
        poll_fn(|context| self.poll_next(context)).await
    }

    /// Whether the server has shut down cleanly, in which case it never ran a message that has no reply.
    pub fn has_server_shut_down(&self) -> bool {
        self.connection.has_shut_down_cleanly.load(Relaxed)
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        self.connection.inboxes.lock().remove(&self.id);
    }
}
