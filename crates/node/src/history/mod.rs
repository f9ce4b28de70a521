//! The node's side of the archive: its backup, and the past states that sessions ask for.

mod backup_pages;
mod visits;

use std::sync::Arc;
use std::time::Duration;

use dolerite_archive::{Bucket, Options, TimeMachine};
use dolerite_store::{Database, Ownership, Shard, State};
use serde::{Deserialize, Serialize};

pub(crate) use crate::error::from_archive;
use crate::{Config, Node};
pub(crate) use backup_pages::BackupPages;

#[derive(Clone)]
pub struct BackupConfig {
    pub bucket: Bucket,
    pub options: Options,
}

pub(crate) struct History {
    backup: BackupConfig,
    time_machine: TimeMachine,
    /// One past state is made at a time.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl History {
    /// `None` without a backup.
    pub fn new(config: &Config) -> Option<Self> {
        let backup = config.backup.clone()?;
        Some(Self {
            time_machine: TimeMachine::new(&config.data, &backup.options),
            turn: Arc::default(),
            backup,
        })
    }

    /// How far back a backup that is written to can go.
    pub fn reach(&self) -> Duration {
        let Options {
            retention,
            snapshot_interval,
            ..
        } = self.backup.options;
        retention
            .saturating_add(snapshot_interval)
            .saturating_mul(2)
    }
}

/// Each database of one shard, as it was at some moment between two entries of the log.
#[derive(Serialize, Deserialize)]
pub struct States {
    /// What the shard's backup is kept under.
    pub layout: u64,
    pub shard: u32,
    pub after_index: u64,
    pub before_index: u64,
    pub databases: Vec<DatabaseState>,
}

#[derive(Serialize, Deserialize)]
pub struct DatabaseState {
    pub id: u64,
    pub name: String,
    pub commit: u64,
    pub checksum: u64,
}

impl Node {
    pub(crate) fn states(&self, shard: &Shard) -> States {
        let after_index = shard.snapshot_index();
        let describe = |database: &Arc<Database>| {
            let State {
                commit,
                checksum,
                ownership,
                ..
            } = database.state();
            let (id, name) = (database.id(), database.name().to_owned());
            (!database.is_dropped() && ownership == Ownership::Owned).then_some(DatabaseState {
                id,
                name,
                commit,
                checksum,
            })
        };
        States {
            layout: self.layout_id(),
            shard: shard.number(),
            after_index,
            databases: shard.databases().iter().filter_map(describe).collect(),
            before_index: shard.commit_index() + 1,
        }
    }
}
