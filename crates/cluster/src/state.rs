//! What this node knows of the cluster. The driver publishes it, and any thread can read it without asking the driver.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};

use dolerite_store::{LogIndex, Shard};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{Leadership, MAX_SHARDS, Membership, NodeId, VersionGate};

/// Each warning is logged once, until there have been this many different ones.
const WARNINGS_KEPT: usize = 256;

pub(crate) struct ClusterState {
    pub id: NodeId,
    /// Shard 0, which every node has. Halting it halts the node.
    pub system_shard: Arc<Shard>,
    pub gate: Arc<VersionGate>,
    /// Shard 0's membership, which lists every node. It is `None` until a Raft snapshot has brought it to a new node.
    membership: watch::Sender<Option<Arc<Membership>>>,
    shard_count: AtomicU32,
    /// There is an entry for every shard that can exist, whether or not this node has a replica of it.
    shards: Box<[ShardState]>,
    is_removed: AtomicBool,
    warnings: Mutex<HashSet<String>>,
}

#[derive(Default)]
struct ShardState {
    leadership: watch::Sender<Leadership>,
    committed: AtomicU64,
}

impl ClusterState {
    pub fn new(id: NodeId, system_shard: Arc<Shard>, gate: VersionGate) -> Self {
        Self {
            id,
            system_shard,
            gate: Arc::new(gate),
            membership: watch::Sender::new(None),
            shard_count: AtomicU32::new(1),
            shards: (0..MAX_SHARDS).map(|_| ShardState::default()).collect(),
            is_removed: AtomicBool::new(false),
            warnings: Mutex::default(),
        }
    }

    pub fn is_halted(&self) -> bool {
        self.system_shard.check_running().is_err()
    }

    pub fn membership(&self) -> Option<Arc<Membership>> {
        self.membership.borrow().clone()
    }

    pub fn watch_membership(&self) -> watch::Receiver<Option<Arc<Membership>>> {
        self.membership.subscribe()
    }

    /// Returns the previous membership.
    pub fn set_membership(&self, membership: Arc<Membership>) -> Option<Arc<Membership>> {
        self.shard_count.store(membership.shard_count(), SeqCst);
        let previous = self.membership.send_replace(Some(membership.clone()));
        if membership.has_removed(self.id) {
            self.halt_as_removed();
        }
        previous
    }

    #[inline]
    pub fn shard_count(&self) -> u32 {
        self.shard_count.load(SeqCst)
    }

    pub fn leader(&self, shard: u32) -> Option<NodeId> {
        self.shards[shard as usize].leadership.borrow().leader
    }

    pub fn leadership(&self, shard: u32) -> watch::Receiver<Leadership> {
        self.shards[shard as usize].leadership.subscribe()
    }

    /// Returns the previous leadership.
    pub fn set_leadership(&self, shard: u32, leadership: Leadership) -> Leadership {
        self.shards[shard as usize]
            .leadership
            .send_replace(leadership)
    }

    pub fn committed(&self, shard: u32) -> LogIndex {
        self.shards[shard as usize].committed.load(SeqCst).into()
    }

    pub fn raise_committed(&self, shard: u32, index: LogIndex) {
        // The shard's number may come from a peer's heartbeat.
        if let Some(state) = self.shards.get(shard as usize) {
            state.committed.fetch_max(index.into(), SeqCst);
        }
    }

    pub fn is_removed(&self) -> bool {
        self.is_removed.load(SeqCst)
    }

    pub fn halt_as_removed(&self) {
        self.is_removed.store(true, SeqCst);
        let reason = "it was removed from the cluster; empty its data folder to join as a new node";
        self.system_shard.halt(reason);
    }

    /// Logs a failure that is retried, without repeating it at each attempt.
    pub fn warn_once(&self, message: String) {
        let mut warnings = self.warnings.lock();
        if warnings.len() >= WARNINGS_KEPT {
            warnings.clear();
        }
        if !warnings.contains(&message) {
            tracing::warn!("{message}");
            warnings.insert(message);
        }
    }
}
