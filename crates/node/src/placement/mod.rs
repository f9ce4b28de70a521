//! Which shard has each database. Every node keeps a copy of shard 0's [`tables`] in memory, so it finds any
//! database without asking. [`dolerite_cluster::Placement`] describes how they change: [`directing`] is shard 0's
//! part in that, and [`tending`] the other shards'.
//!
//! A database that was there before the cluster had shards, and has never moved, is in no table.

mod directing;
mod locks;
mod tables;
mod tending;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use dolerite_cluster::{CopyStatus, Phase, Placement, PlacementEpoch};
use dolerite_engine::Engine;
use dolerite_store::{Database, Ownership};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::databases::{is_for_clients, unknown_database};
use crate::routing::{Chore, Fruit, Patience, mismatch};
use crate::shards::Held;
use crate::{Node, Result};
use locks::Locks;
pub use tables::{PLACEMENT_DATABASE, read_directory};

#[derive(Default)]
pub(crate) struct Placements {
    copy: RwLock<Index>,
    /// Held while the copy is brought up to date, with the commit of the tables that it has.
    loaded: Mutex<Option<u64>>,
    /// The copy has every change in shard 0's log up to this entry.
    followed_to: AtomicU64,
    /// By name, held on shard 0's leader while a database is created, moved or dropped.
    pub directing: Locks<String>,
    /// Held from choosing a new database's shard until the copy counts it.
    choosing: tokio::sync::Mutex<()>,
    /// By id, held on a shard's leader while it acts on a placement.
    tending: Locks<u64>,
}

#[derive(Default)]
struct Index {
    /// That of the last change.
    version: i64,
    by_name: BTreeMap<String, Placement>,
    /// By shard.
    counts: BTreeMap<u32, usize>,
    /// Those that are not ready.
    unsettled: BTreeSet<String>,
}

impl Index {
    fn set(&mut self, name: &str, placement: Option<Placement>) {
        if let Some(old) = self.by_name.remove(name) {
            *self.counts.entry(old.home.shard).or_default() -= 1;
            self.unsettled.remove(name);
        }
        if let Some(new) = placement {
            *self.counts.entry(new.home.shard).or_default() += 1;
            self.unsettled
                .extend((new.phase != Phase::Ready).then(|| name.to_owned()));
            self.by_name.insert(name.to_owned(), new);
        }
    }
}

fn unlisted(database: &Database) -> Placement {
    let number = database.id().wrapping_sub(database.database_id()) as u32;
    Placement::new(
        database.name(),
        database.database_id(),
        Phase::Ready,
        PlacementEpoch { number, shard: 0 },
    )
}

impl Node {
    /// The copy, with all that this node has applied.
    fn index(&self) -> Result<RwLockReadGuard<'_, Index>> {
        let (placements, applied) = (&self.placements, self.commit_index());
        if self.is_sharded() && placements.followed_to.load(SeqCst) < applied {
            let mut loaded = placements.loaded.lock();
            let commit = self
                .engine
                .shard()
                .database(PLACEMENT_DATABASE)
                .map(|tables| tables.commit_number());
            if *loaded != commit {
                tables::follow(&self.engine, &placements.copy)?;
                *loaded = commit;
            }
            placements.followed_to.fetch_max(applied, SeqCst);
        }
        Ok(placements.copy.read())
    }

    /// In whatever phase.
    pub(crate) fn placement(&self, name: &str) -> Result<Option<Placement>> {
        // First: if it has a placement, that is older than it.
        let in_first = self
            .engine
            .shard()
            .database(name)
            .filter(|one| is_for_clients(one));
        let listed = self.index()?.by_name.get(name).cloned();
        Ok(listed.or_else(|| {
            in_first
                .filter(|one| !one.is_dropped())
                .map(|one| unlisted(&one))
        }))
    }

    pub(crate) fn client_database(&self, name: &str) -> Result<Placement> {
        self.placement(name)?
            .filter(Placement::exists)
            .ok_or_else(|| unknown_database(name))
    }

    /// Sorted by name.
    pub(crate) fn client_databases(&self) -> Result<Vec<Placement>> {
        let (in_first, index) = (self.engine.shard().databases(), self.index()?);
        let is_unlisted = |one: &&Arc<Database>| {
            is_for_clients(one) && !one.is_dropped() && !index.by_name.contains_key(one.name())
        };
        let unlisted = in_first.iter().filter(is_unlisted).map(|one| unlisted(one));
        let mut all = Vec::from_iter(
            index
                .by_name
                .values()
                .filter(|one| one.exists())
                .cloned()
                .chain(unlisted),
        );
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    /// By shard, with those that are being created.
    pub(crate) fn database_counts(&self) -> Vec<usize> {
        let in_first = self
            .engine
            .shard()
            .databases()
            .iter()
            .filter(|one| is_for_clients(one))
            .count();
        let listed = self
            .index()
            .map(|index| index.counts.clone())
            .unwrap_or_default();
        let count = |shard| {
            listed
                .get(&shard)
                .copied()
                .unwrap_or(0)
                .max(if shard == 0 { in_first } else { 0 })
        };
        (0..self.shard_count()).map(count).collect()
    }

    /// The shard, if this node has a copy that it can read from.
    pub(crate) fn served_here(&self, shard: u32) -> Option<Held> {
        let held = self.shards.get(shard)?;
        (shard == 0 || self.leadership(shard).has_copy && held.shard().check().is_ok())
            .then_some(held)
    }

    /// Where a session is to look for a database after `misses` vain attempts, and what it runs on meanwhile:
    /// this node's copy with its engine, or else a stand-in.
    pub(crate) fn home_for(
        &self,
        placement: &Placement,
        misses: usize,
    ) -> (PlacementEpoch, Option<Arc<Engine>>, Arc<Database>) {
        let mut open = Vec::new();
        for placement_epoch in placement.candidates() {
            let held = self.served_here(placement_epoch.shard);
            match held.and_then(|held| {
                Some((
                    held.shard()
                        .database_by_id(placement_epoch.id(placement.database_id))?,
                    held,
                ))
            }) {
                Some((copy, held)) if copy.check_ownership().is_ok() => {
                    return (placement_epoch, Some(held.engine), copy);
                }
                Some((copy, _)) if copy.state().ownership == Ownership::Departed => {}
                _ => open.push(placement_epoch),
            }
        }
        let placement_epoch = open
            .get(misses % open.len().max(1))
            .copied()
            .unwrap_or(placement.home);
        (
            placement_epoch,
            None,
            self.engine
                .shard()
                .stand_in(placement.database_id, &placement.name),
        )
    }

    /// What the shard's leader has of one copy.
    pub(crate) async fn look_elsewhere(
        self: &Arc<Self>,
        shard: u32,
        id: u64,
    ) -> Result<CopyStatus> {
        match self.ask_leader(shard, || Chore::Look(id)).await? {
            Fruit::CopyStatus(found) => Ok(found),
            _ => Err(mismatch()),
        }
    }

    /// Asks for the copy that clients use, which has every commit that was acknowledged before the call.
    pub(crate) async fn locate(
        self: &Arc<Self>,
        name: &str,
        database_id: u64,
    ) -> Result<(PlacementEpoch, CopyStatus)> {
        let patience = Patience::of_node(self);
        loop {
            let placement = self.client_database(name)?;
            if placement.database_id != database_id {
                return Err(dolerite_store::Error::Dropped(name.to_owned()).into());
            }
            for placement_epoch in placement.candidates() {
                let found = self
                    .look_elsewhere(placement_epoch.shard, placement_epoch.id(database_id))
                    .await?;
                if found.ownership == Some(Ownership::Owned) {
                    return Ok((placement_epoch, found));
                }
            }
            patience.check("the database to finish moving")?;
            self.pause(0).await;
        }
    }
}
