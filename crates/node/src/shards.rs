//! The shards of which this node has a replica, each with its engine and its backup.

use std::collections::BTreeMap;
use std::sync::Arc;

use dolerite_archive::Backup;
use dolerite_cluster::{Membership, ShardObserver};
use dolerite_engine::{Engine, Result};
use dolerite_store::disk::Disk;
use dolerite_store::{Shard, Volume, link_databases};
use parking_lot::RwLock;

use crate::config::{BackupConfig, Config, RESERVED_NAMES};
use crate::folder::on_loss;

/// This node's replica of one shard, with the engine that runs SQL on it.
#[derive(Clone)]
pub(crate) struct LocalShard {
    engine: Arc<Engine>,
    backup: Option<Arc<Backup>>,
}

impl LocalShard {
    pub fn engine(&self) -> &Arc<Engine> {
        &self.engine
    }

    pub fn backup(&self) -> Option<&Arc<Backup>> {
        self.backup.as_ref()
    }

    pub fn shard(&self) -> &Arc<Shard> {
        self.engine.shard()
    }

    fn close(&self) -> dolerite_store::Result<()> {
        self.shard().close()?;
        match self.shard().number() {
            0 => Ok(()),
            _ => link_databases(self.shard()),
        }
    }
}

pub(crate) struct Shards {
    first: LocalShard,
    others: RwLock<BTreeMap<u32, LocalShard>>,
    volume: Arc<Volume>,
}

/// Identifies a Raft group to its backup. Recovering a cluster from one survivor changes the id, since the log
/// may then lack entries that were shipped.
pub(crate) fn backup_owner(shard: &Shard) -> Option<u64> {
    let membership = Membership::of(shard).ok()??;
    let founded_at = membership.founded_at.into();
    Some(membership.cluster.wrapping_add(founded_at))
}

impl Shards {
    /// Recovers shard 0, and does not start it.
    pub fn open(config: &Config, disk: Arc<dyn Disk>) -> Result<Self> {
        let limits = &config.limits;
        let volume = Volume::open(disk, &config.data, &limits.store, &RESERVED_NAMES)?;
        let shard = volume.open_shard(limits.store, on_loss(&config.data)?)?;
        let prepare = |BackupConfig { bucket, options }: &BackupConfig| {
            Backup::prepare(bucket.clone(), shard.clone(), &config.data, *options)
        };
        let backup = config.backup.as_ref().map(prepare);
        let engine = Arc::new(Engine::new(shard, limits.engine, config.threads.get())?);
        Ok(Self {
            first: LocalShard { engine, backup },
            others: RwLock::default(),
            volume,
        })
    }

    /// Gives shard 0, which has the accounts and the list of databases, and which every node has.
    pub fn system(&self) -> &LocalShard {
        &self.first
    }

    pub fn volume(&self) -> &Arc<Volume> {
        &self.volume
    }

    pub fn get(&self, shard: u32) -> Option<LocalShard> {
        match shard {
            0 => Some(self.first.clone()),
            _ => self.others.read().get(&shard).cloned(),
        }
    }

    /// Lists the shards in the order of their numbers.
    pub fn all(&self) -> Vec<LocalShard> {
        let others = self.others.read();
        Vec::from_iter([&self.first].into_iter().chain(others.values()).cloned())
    }

    /// Leaves each database as one complete SQLite file in `databases/`, and ships the rest of each log.
    pub fn close(&self) -> Result<()> {
        let all = self.all();
        // Shard 0 closes first, so that it has removed the files of the databases that have moved out of it.
        let closed = Vec::from_iter(all.iter().map(LocalShard::close));
        let backups = || all.iter().filter_map(LocalShard::backup);
        backups().for_each(|backup| backup.request_stop());
        std::thread::scope(|scope| {
            for backup in backups() {
                scope.spawn(|| backup.stop());
            }
        });
        Ok(closed.into_iter().collect::<dolerite_store::Result<()>>()?)
    }
}

impl ShardObserver for Shards {
    fn take(&self, shard: &Arc<Shard>, layout: u64) -> std::result::Result<(), String> {
        let start = |first: &Arc<Backup>| {
            let backup = first.prepare_other(shard.clone(), layout)?;
            backup.start_in_cluster(backup_owner).map(|()| backup)
        };
        let backup = self.first.backup().map(start).transpose();
        let local = LocalShard {
            backup: backup.map_err(|error| error.to_string())?,
            engine: Arc::new(self.first.engine.for_shard(shard.clone())),
        };
        self.volume.add(shard);
        self.others.write().insert(shard.number(), local);
        Ok(())
    }

    fn give_up(&self, shard: u32) {
        let removed = self.others.write().remove(&shard);
        if let Some(backup) = removed.and_then(|local| local.backup) {
            backup.stop();
        }
    }
}
