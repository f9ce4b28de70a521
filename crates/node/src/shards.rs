//! The shards that this node has, each with its engine and its backup.

use std::collections::BTreeMap;
use std::sync::Arc;

use dolerite_archive::Backup;
use dolerite_cluster::{Membership, Tenant};
use dolerite_engine::Engine;
use dolerite_store::{Shard, Volume};
use parking_lot::RwLock;

use crate::config::RESERVED_NAMES;
use crate::folder::on_loss;
use crate::{BackupConfig, Config, Result};

pub(crate) type Held = LocalShard;

/// This node's replica of one shard, with the engine that runs SQL on it.
#[derive(Clone)]
pub(crate) struct LocalShard {
    pub engine: Arc<Engine>,
    pub backup: Option<Arc<Backup>>,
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
}

pub(crate) struct Shards {
    /// Shard 0, which every node has.
    pub first: Held,
    others: RwLock<BTreeMap<u32, Held>>,
    /// For sessions whose database is on other nodes.
    pub stand_ins: Engine,
    pub volume: Arc<Volume>,
    backup: Option<BackupConfig>,
}

/// What a backup knows a group by. A recovery changes it, since the log may then lack what was shipped.
pub(crate) fn backup_owner(shard: &Shard) -> Option<u64> {
    let membership = Membership::of(shard).ok()??;
    Some(membership.cluster.wrapping_add(membership.founded_at))
}

impl Shards {
    /// Recovers shard 0, and does not start it.
    pub fn open(config: &Config, disk: Arc<dyn dolerite_store::disk::Disk>) -> Result<Self> {
        let volume = Volume::open_on(disk, &config.data, &config.limits.store, &RESERVED_NAMES)?;
        let first = volume.open_shard(config.limits.store, on_loss(&config.data)?)?;
        let prepare = |BackupConfig { bucket, options }: &BackupConfig| {
            Backup::prepare(bucket.clone(), first.clone(), &config.data, *options)
        };
        let backup = config.backup.as_ref().map(prepare);
        let engine = Arc::new(Engine::new(
            first.clone(),
            config.limits.engine,
            config.threads.get(),
        )?);
        Ok(Self {
            stand_ins: engine.beside(first),
            first: Held { engine, backup },
            others: RwLock::default(),
            volume,
            backup: config.backup.clone(),
        })
    }

    /// Shard 0, which every node has.
    pub fn first(&self) -> &LocalShard {
        &self.first
    }

    pub fn volume(&self) -> &Arc<Volume> {
        &self.volume
    }

    pub fn get(&self, shard: u32) -> Option<Held> {
        match shard {
            0 => Some(self.first.clone()),
            _ => self.others.read().get(&shard).cloned(),
        }
    }

    /// By number.
    pub fn all(&self) -> Vec<Held> {
        [&self.first]
            .into_iter()
            .chain(self.others.read().values())
            .cloned()
            .collect()
    }

    /// Leaves each database as one complete SQLite file in `databases/`, and ships what is left.
    pub fn close(&self) -> Result<()> {
        let all = self.all();
        // Shard 0 is first, so that it has removed the files of databases that have left it.
        let close = |held: &Held| {
            held.shard().close()?;
            if held.shard().number() > 0 {
                held.shard().link_databases()
            } else {
                Ok(())
            }
        };
        let closed = Vec::from_iter(all.iter().map(close));
        let backups = || all.iter().filter_map(|held| held.backup.as_ref());
        backups().for_each(|backup| backup.begin_to_stop());
        std::thread::scope(|scope| {
            backups().for_each(|backup| drop(scope.spawn(|| backup.stop())))
        });
        Ok(closed.into_iter().collect::<dolerite_store::Result<()>>()?)
    }
}

impl Tenant for Shards {
    fn take(&self, shard: &Arc<Shard>, layout: u64) -> std::result::Result<(), String> {
        let start = |BackupConfig { bucket, options }: &BackupConfig| {
            let bucket = bucket.of_shard(layout, shard.number());
            let backup = Backup::prepare(bucket, shard.clone(), shard.folder(), *options);
            backup.start_in_cluster(backup_owner).map(|()| backup)
        };
        let backup = self
            .backup
            .as_ref()
            .map(start)
            .transpose()
            .map_err(|error| error.to_string())?;
        self.volume.add(shard);
        let engine = Arc::new(self.first.engine.beside(shard.clone()));
        self.others
            .write()
            .insert(shard.number(), Held { engine, backup });
        Ok(())
    }

    fn give_up(&self, shard: u32) {
        let held = self.others.write().remove(&shard);
        held.and_then(|held| held.backup)
            .inspect(|backup| backup.stop());
    }
}
