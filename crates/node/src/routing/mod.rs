//! Any node takes any request. Reads run here, behind a [barrier](reads). What needs the turn to write is
//! [forwarded](forward), a statement at a time, to a [shadow] of the session on the leader of its database's
//! shard. So are the reads, if this node has no copy to be the session's [home].
//!
//! Invariants:
//!
//! 1. Work is always tried here first, unless the shadow holds a transaction or temporary objects. It moves
//!    only on [`ErrorKind::NotLeader`], which says that nothing was done.
//! 2. A request that may commit carries an id that is good for one term. It is sent again only when it is
//!    certain not to have committed, and with a new id.
//! 3. A forwarded request is answered only once all that its answer reveals is durable, except inside a
//!    transaction.
//! 4. A transaction that loses its shadow is doomed, so none of its later statements commits alone.
//! 5. A request is not sent again if the node that had it was lost before it answered. The request may have
//!    killed that node, and would kill each leader in turn.
//!
//! # Other work than SQL
//!
//! To run something as one transaction on the leader, give [`Call`] a variant for it, [`Answer`] one for
//! its result, and `Call::run` an arm, and then use `Session::on_leader`. That works on a single node too.
//! Take the session's receipt afterwards, as after a statement. To read, use `Session::before_read` and
//! then the engine's session.
//!
//! [`ErrorKind::NotLeader`]: crate::ErrorKind::NotLeader

mod calls;
#[cfg(any(test, fuzzing))]
pub(crate) mod checks;
mod chores;
mod describing;
mod dispatch;
mod errands;
mod flight;
mod forward;
mod home;
mod messages;
mod reads;
mod shadow;
mod tails;

use std::sync::Arc;

use dolerite_cluster::{Cluster, Leadership, MAX_SHARDS};
use dolerite_engine::Alarm;
use hashbrown::HashMap;
use tokio::sync::watch;

pub(crate) use crate::rpc::Deadline as Patience;
use crate::{Error, ErrorKind, Node, Result};
pub(crate) use calls::{Answer, Call};
pub(crate) use chores::{Chore, Fruit};
pub(crate) use dispatch::mismatch;
use forward::Shadow;

/// What a node in a cluster keeps for routing.
pub(crate) struct Router {
    cluster: Arc<Cluster>,
    /// By shard, for as many as there can be.
    leaderships: Box<[watch::Receiver<Leadership>]>,
}

impl Router {
    pub fn new(cluster: Arc<Cluster>) -> Self {
        Self {
            leaderships: (0..MAX_SHARDS)
                .map(|shard| cluster.leadership(shard))
                .collect(),
            cluster,
        }
    }
}

/// What a session in a cluster keeps for routing.
#[derive(Default)]
pub(crate) struct Route {
    /// The session stands in for another node's, and forwards nothing.
    is_shadow: bool,
    /// It runs a command for another session, on shard 0's leader.
    is_delegate: bool,
    /// The shard that its work goes to, and the database's id there.
    home: (u32, u64),
    /// How often a leader has refused its work.
    misses: usize,
    /// It has passed the barrier since its client's latest request arrived.
    is_fresh: bool,
    /// The commit that holds its latest forwarded write, or that it has seen on another copy.
    floor: u64,
    shadow: Option<Shadow>,
    /// By cursor. The shadow that had one may be gone.
    tails: HashMap<usize, u64>,
    /// Why it can only be closed.
    fatal: Option<Error>,
    alarm: Alarm,
}

impl Node {
    /// Serves other nodes' requests, and follows the accounts, for as long as the process runs.
    pub(crate) fn start_routing(self: &Arc<Self>) {
        if self.router.is_some() {
            self.rpc.register::<Chore>(self);
            self.accept_shadows();
            self.rpc.start();
        }
    }

    pub(crate) async fn pause(&self, shard: u32) {
        self.rpc.pause(shard).await
    }

    fn router(&self) -> &Router {
        self.router.as_ref().expect("only a cluster routes")
    }

    pub(crate) fn leadership(&self, shard: u32) -> Leadership {
        *self.router().leaderships[shard as usize].borrow()
    }

    /// Whether it leads shard 0.
    pub(crate) fn leads(&self) -> bool {
        self.engine.shard().leader_term().is_some()
    }

    /// Until it has, its databases and accounts are not the cluster's.
    pub(crate) fn check_has_joined(&self) -> Result<()> {
        let message = "this node has yet to join its cluster";
        (self.router().cluster.has_joined().then_some(()))
            .ok_or_else(|| Error::new(ErrorKind::Unavailable, message))
    }

    /// Fails once the node may serve nothing.
    pub(crate) fn check_not_halted(&self) -> Result<()> {
        Ok(self.engine.shard().check()?)
    }
}

const A_LEADER: &str =
    "a leader; a majority of the cluster may be down or out of this node's reach";

pub(crate) fn not_leader() -> Error {
    dolerite_store::Error::NotLeader.into()
}

/// Whether the node that gave `error` did nothing, and another may do better.
fn is_refusal(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::NotLeader | ErrorKind::ShuttingDown | ErrorKind::Unavailable
    )
}
