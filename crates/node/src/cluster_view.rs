//! What this node knows of its cluster: the members, the shards and their leaders. Nothing here waits for the
//! network. A single node looks like a cluster with one shard and no members.

use std::sync::Arc;

use dolerite_cluster::{Cluster, Leadership, MAX_SHARDS, Membership};
use dolerite_engine::{Error, ErrorKind, Result};
use dolerite_store::Shard;
use tokio::sync::watch;

use crate::error::{invalid, without_paths};
use crate::shards::{LocalShard, Shards};

/// The name of a node that is in no cluster.
const SINGLE_NODE_NAME: &str = "local";

pub(crate) struct ClusterView {
    cluster: Option<Arc<Cluster>>,
    shards: Arc<Shards>,
    /// A cluster has an entry for every shard number that it can ever have. A single node has none.
    leaderships: Box<[watch::Receiver<Leadership>]>,
}

impl ClusterView {
    pub fn new(cluster: Option<Arc<Cluster>>, shards: Arc<Shards>) -> Self {
        let watch = |shard| Some(cluster.as_ref()?.leadership(shard));
        Self {
            leaderships: (0..MAX_SHARDS).map_while(watch).collect(),
            cluster,
            shards,
        }
    }

    /// Gives `None` on a single node.
    #[inline]
    pub fn cluster(&self) -> Option<&Arc<Cluster>> {
        self.cluster.as_ref()
    }

    #[inline]
    pub fn is_clustered(&self) -> bool {
        self.cluster.is_some()
    }

    /// The shards of which this node has a replica.
    pub fn shards(&self) -> &Arc<Shards> {
        &self.shards
    }

    /// Shard 0, which has the accounts and the list of databases, and which every node has.
    #[inline]
    pub fn system_shard(&self) -> &Arc<Shard> {
        self.shards.system().shard()
    }

    pub fn name(&self) -> &str {
        self.cluster()
            .map_or(SINGLE_NODE_NAME, |cluster| cluster.name())
    }

    #[inline]
    pub fn shard_count(&self) -> u32 {
        self.cluster().map_or(1, |cluster| cluster.shard_count())
    }

    #[inline]
    pub fn is_sharded(&self) -> bool {
        self.shard_count() > 1
    }

    /// Checks the number of a shard that a client has given.
    pub fn check_shard(&self, shard: u64) -> Result<u32> {
        let last = self.shard_count() - 1;
        match u32::try_from(shard) {
            Ok(shard) if shard <= last => Ok(shard),
            _ => Err(invalid(format!(
                "there is no shard {shard}: the last is {last}; `dolerite cluster shards` adds some to a cluster"
            ))),
        }
    }

    /// The membership of shard 0, to which every node belongs.
    pub fn membership(&self) -> Option<Arc<Membership>> {
        self.cluster()?.membership().borrow().clone()
    }

    /// The id under which the backups of the shards after the first are stored.
    pub fn layout_id(&self) -> u64 {
        let id = |nodes: Arc<Membership>| Some(nodes.layout.as_ref()?.id);
        self.membership().and_then(id).unwrap_or_default()
    }

    /// Panics on a single node, which holds no elections.
    pub fn leadership(&self, shard: u32) -> Leadership {
        *self.leaderships[shard as usize].borrow()
    }

    /// Panics on a single node, which holds no elections.
    pub fn watch_leadership(&self, shard: u32) -> watch::Receiver<Leadership> {
        self.leaderships[shard as usize].clone()
    }

    pub fn has_leader(&self, shard: u32) -> bool {
        self.leadership(shard).leader.is_some()
    }

    /// Gives this node's replica of `shard`, if it has one that is fit to be read.
    pub fn served_here(&self, shard: u32) -> Option<LocalShard> {
        let local = self.shards.get(shard)?;
        let is_readable =
            || self.leadership(shard).has_copy && local.shard().check_running().is_ok();
        (shard == 0 || is_readable()).then_some(local)
    }

    /// Fails once the node has halted, with an error that anyone may be shown.
    pub fn check_not_halted(&self) -> Result<()> {
        let checked = self.system_shard().check_running();
        checked.map_err(|error| self.for_anyone(error.into()))
    }

    /// Removes the paths from `error`, for a client that is not known to be a superuser.
    pub fn for_anyone(&self, error: Error) -> Error {
        let data = self.shards.volume().path();
        Error::new(error.kind(), without_paths(error.message(), data))
    }

    /// Fails until the node has joined its cluster. Before that, its databases and users are not the cluster's.
    pub fn check_has_joined(&self) -> Result<()> {
        if self.cluster().is_some_and(|cluster| !cluster.has_joined()) {
            let message = "this node has yet to join its cluster";
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        Ok(())
    }
}
