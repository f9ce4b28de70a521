//! The copy of the placements in memory, which is brought up to date from the tables whenever it is read.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use dolerite_cluster::{Placement, PlacementPhase};
use dolerite_engine::{Engine, Result};
use dolerite_store::CommitNumber;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::tables;
use crate::cluster_view::ClusterView;
use crate::config::PLACEMENT_DATABASE;

#[derive(Default)]
pub(super) struct Index {
    /// The version, in the journal, of the last change that the index has.
    version: i64,
    pub by_name: BTreeMap<String, Placement>,
    counts_by_shard: BTreeMap<u32, usize>,
    /// The names of the databases whose creation, move or drop is under way.
    pub unfinished: BTreeSet<String>,
}

impl Index {
    pub fn count(&self, shard: u32) -> usize {
        self.counts_by_shard.get(&shard).copied().unwrap_or(0)
    }

    fn set(&mut self, name: String, placement: Option<Placement>) {
        if let Some(old) = self.by_name.remove(&name) {
            *self.counts_by_shard.entry(old.home.shard).or_default() -= 1;
            self.unfinished.remove(&name);
        }
        if let Some(new) = placement {
            *self.counts_by_shard.entry(new.home.shard).or_default() += 1;
            if new.phase != PlacementPhase::Ready {
                self.unfinished.insert(name.clone());
            }
            self.by_name.insert(name, new);
        }
    }
}

pub(super) struct FollowedIndex {
    engine: Arc<Engine>,
    view: Arc<ClusterView>,
    index: RwLock<Index>,
    /// The commit of the tables that the index has. The lock is held while the index is brought up to date.
    loaded: Mutex<Option<CommitNumber>>,
    /// The index has every change in shard 0's log up to this entry.
    followed_to: AtomicU64,
}

impl FollowedIndex {
    pub fn new(engine: Arc<Engine>, view: Arc<ClusterView>) -> Self {
        Self {
            engine,
            view,
            index: RwLock::default(),
            loaded: Mutex::default(),
            followed_to: AtomicU64::new(0),
        }
    }

    /// Gives the index with all that this node has applied of shard 0's log.
    pub fn read(&self) -> Result<RwLockReadGuard<'_, Index>> {
        let applied = u64::from(self.engine.shard().applied_index());
        if self.view.is_sharded() && self.followed_to.load(SeqCst) < applied {
            let mut loaded = self.loaded.lock();
            let tables = self.engine.shard().database(PLACEMENT_DATABASE);
            let commit = tables.map(|tables| tables.commit_number());
            if *loaded != commit {
                self.load_changes()?;
                *loaded = commit;
            }
            self.followed_to.fetch_max(applied, SeqCst);
        }
        Ok(self.index.read())
    }

    fn load_changes(&self) -> Result<()> {
        let known = self.index.read().version;
        let changes = tables::changes_since(&self.engine, known)?;
        let mut index = self.index.write();
        if changes.is_complete {
            *index = Index::default();
        }
        index.version = changes.version;
        for (name, placement) in changes.placements {
            index.set(name, placement);
        }
        Ok(())
    }
}
