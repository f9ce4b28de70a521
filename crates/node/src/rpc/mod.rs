//! Typed requests between nodes, and the read barriers that bring this node up to date with a leader.
//!
//! This module knows none of the features that use it. To add a request:
//!
//! 1. define a type that implements [`Request`], which names its response, its wire tag, the cluster
//!    version that it needs and its retry rule;
//! 2. implement [`Handler`] for the component that answers it, and pass that to [`Rpc::register`];
//! 3. send it with [`Rpc::call`], or with [`Rpc::with_leader`] if it is one of a series.
//!
//! A node answers a tag that it does not know with an error, and the connection goes on.
//!
//! Requests travel on [streams](Stream), many of which share one connection. A protocol that needs more than
//! one reply to a message, as forwarded sessions do, uses [`Rpc::register_stream`] and [`Stream::ask`].

mod client;
mod deadline;
pub(crate) mod link;
mod request;
mod server;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use dolerite_engine::{ErrorKind, Result};
use dolerite_platform::clock;
use dolerite_runtime::Runtime;
use dolerite_store::OneShot;
use futures_lite::FutureExt;
use parking_lot::Mutex;

use crate::clients::Clients;
use crate::cluster_view::ClusterView;
use crate::shards::LocalShard;
pub(crate) use client::{CHUNK_SIZE, Replies, Stream, may_retry_elsewhere};
use client::{Pool, RETRY_DELAY, Target};
pub(crate) use deadline::Deadline;
pub(crate) use link::decode;
pub(crate) use request::{BoxFuture, Context, Handler, Request, Retry};
pub(crate) use server::{Incoming, Receiver, Responder, unknown_request};
use server::{Route, Server};

/// What a request that timed out for want of a leader says that it waited for.
pub(crate) const A_LEADER: &str =
    "a leader; a majority of the cluster may be down or out of this node's reach";
const BROADCAST_TIMEOUT: Duration = Duration::from_secs(1);
const BRIEF_BARRIER_TIMEOUT: Duration = Duration::from_millis(500);
/// No failure takes this long to notice. An attempt that lasted longer was making progress, as a large
/// transfer does, so the wait for a leader starts afresh after it.
const LONG_ATTEMPT: Duration = Duration::from_secs(15);

pub(crate) struct Rpc {
    view: Arc<ClusterView>,
    runtime: Arc<Runtime>,
    pool: Arc<Pool>,
    server: Arc<Server>,
    lock_timeout: Duration,
    /// A read barrier on which [`Rpc::catch_up_briefly`] has timed out. While it is pending the node is
    /// presumably cut off, so later callers do not wait.
    overdue_barrier: Mutex<Option<OneShot>>,
}

impl Rpc {
    pub fn new(
        view: Arc<ClusterView>,
        clients: Arc<Clients>,
        runtime: Arc<Runtime>,
        lock_timeout: Duration,
    ) -> Arc<Self> {
        let shards = view.shards();
        let loop_count = shards.system().engine().loop_count();
        Arc::new(Self {
            pool: Arc::new(Pool::new(view.clone(), runtime.clone(), loop_count)),
            server: Arc::new(Server::new(shards.clone(), clients, runtime.clone())),
            view,
            runtime,
            lock_timeout,
            overdue_barrier: Mutex::default(),
        })
    }

    /// Makes `handler` answer requests of type `R`. Only a weak reference to it is kept.
    pub fn register<R: Request>(&self, handler: &Arc<impl Handler<R>>) {
        self.server.register(handler);
    }

    /// Passes each stream whose first message has `tag` to the receiver that `open` makes from that message.
    pub fn register_stream(
        &self,
        tag: &'static str,
        open: impl Fn(&Bytes) -> Receiver + Send + Sync + 'static,
    ) {
        self.server.add_route(tag, Route::Stream(Box::new(open)));
    }

    /// Begins to serve other nodes. Call it once every handler is registered.
    pub fn start(&self) {
        let Some(cluster) = self.view.cluster().cloned() else {
            return;
        };
        let server = self.server.clone();
        let runtime = self.runtime.clone();
        self.spawn(async move {
            loop {
                let serve = server.clone().serve(cluster.accept().await);
                runtime.spawn_anywhere(serve).detach();
            }
        });
    }

    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(future).detach();
    }

    /// A deadline of `--lock-timeout` from now, for work that belongs to no session.
    pub fn deadline(&self) -> Deadline {
        Deadline::after(self.lock_timeout)
    }

    /// Has the leader of `shard` handle `request`, and retries as the request allows. A node without a
    /// cluster handles the request itself.
    pub async fn call<R: Request>(&self, shard: u32, request: &R) -> Result<R::Response> {
        if self.view.cluster().is_none() {
            return self.server.call(shard, request).await;
        }
        self.with_leader(shard, |stream| async move { stream.call(request).await })
            .await
    }

    /// Runs `attempt` on a stream to the leader of `shard`. While it fails with [`ErrorKind::NotLeader`], runs
    /// it again from its start with whichever node leads by then.
    pub async fn with_leader<T, F: Future<Output = Result<T>>>(
        &self,
        shard: u32,
        attempt: impl Fn(Stream) -> F,
    ) -> Result<T> {
        let mut deadline = None;
        loop {
            let stream = self.connect(shard).await?;
            let began = clock::now();
            match attempt(stream).await {
                Err(error) if error.kind() == ErrorKind::NotLeader => self.pause(shard).await,
                outcome => return outcome,
            }
            if clock::since(began) > LONG_ATTEMPT {
                deadline = None;
            }
            deadline.get_or_insert(self.deadline()).check(A_LEADER)?;
        }
    }

    /// Waits for `shard` to have a leader, which may be this node, and opens a stream to it.
    pub async fn connect(&self, shard: u32) -> Result<Stream> {
        let connect = async {
            loop {
                if let Some(stream) = self.try_connect(shard, true).await {
                    return stream;
                }
            }
        };
        self.deadline().wait(connect, A_LEADER).await
    }

    /// Opens a stream to the leader of `shard`. Returns `None`, after a pause, if none can be reached now.
    pub async fn try_connect(&self, shard: u32, may_be_this_node: bool) -> Option<Stream> {
        let own_id = self.view.cluster().map(|cluster| cluster.id());
        let mut changes = self.view.watch_leadership(shard);
        let now = *changes.borrow_and_update();
        let is_wanted = may_be_this_node || now.leader != own_id;
        let Some(node) = now.leader.filter(|_| is_wanted) else {
            self.pause(shard).await;
            return None;
        };
        let term = Some(now.term);
        let leader_changes = async { changes.changed().await.ok().and(None) };
        let open = self.pool.open(Target { node, shard, term });
        let stream = open.or(leader_changes).await?;
        if !stream.is_usable() {
            clock::sleep(RETRY_DELAY).await;
            return None;
        }
        Some(stream)
    }

    /// Waits a moment before a retry, or until the leadership of `shard` changes.
    pub async fn pause(&self, shard: u32) {
        let mut changes = self.view.watch_leadership(shard);
        // With a working leader, the refusal came from a database's move, which ends sooner than an election.
        let delay = match changes.borrow_and_update().accepts_writes {
            true => RETRY_DELAY / 10,
            false => RETRY_DELAY,
        };
        let changed = async {
            if changes.changed().await.is_err() {
                std::future::pending().await
            }
        };
        clock::timeout(delay, changed).await;
    }

    /// Sends `request`, about shard 0, to every node that is up. Waits briefly for their responses, and
    /// ignores what they say.
    pub async fn broadcast<R: Request + Clone>(&self, request: &R) {
        let Some(cluster) = self.view.cluster() else {
            return;
        };
        let peers = cluster.overview(false).await.shards.swap_remove(0).peers;
        let mut calls = Vec::new();
        for peer in peers.iter().filter(|peer| peer.is_up) {
            let target = Target {
                node: dolerite_cluster::node_of(peer.id),
                shard: 0,
                term: None,
            };
            let pool = self.pool.clone();
            let request = request.clone();
            calls.push(self.runtime.spawn(async move {
                if let Some(stream) = pool.open(target).await {
                    let _ = stream.call(&request).await;
                }
            }));
        }
        let all_answered = async {
            for call in calls {
                call.await;
            }
        };
        clock::timeout(BROADCAST_TIMEOUT, all_answered).await;
    }

    /// Passes the read barrier of shard 0.
    pub async fn catch_up(&self) -> Result<()> {
        self.catch_up_with(self.view.shards().system()).await
    }

    /// Passes a shard's read barrier: waits until this node has applied every commit of the shard that was
    /// acknowledged, on any node, before the call.
    pub async fn catch_up_with(&self, local: &LocalShard) -> Result<()> {
        if let Some(barrier) = local.shard().read_barrier() {
            self.deadline().wait(barrier.wait(), A_LEADER).await??;
        }
        Ok(())
    }

    /// Tries to pass the read barrier of shard 0, for work such as a login that must go on without a
    /// majority. Returns whether it has passed.
    pub async fn catch_up_briefly(&self) -> bool {
        if self.view.cluster().is_none() {
            return true;
        }
        if let Some(overdue) = &*self.overdue_barrier.lock()
            && overdue.outcome().is_none()
        {
            return false;
        }
        let Some(barrier) = self.view.shards().system().shard().read_barrier() else {
            return false;
        };
        let passed = clock::timeout(BRIEF_BARRIER_TIMEOUT, barrier.wait()).await;
        if passed.is_none() {
            *self.overdue_barrier.lock() = Some(barrier);
        }
        matches!(passed, Some(Ok(())))
    }
}
