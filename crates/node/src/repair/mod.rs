//! The two threads that look after pages: the [`scrubber`] finds damage that no client has met, and the other
//! repairs damage from another replica or from the backup.

mod backup_pages;
mod scrubber;

use std::sync::{Arc, Weak};
use std::time::Duration;

use dolerite_archive::HistoryReader;
use dolerite_cluster::Cluster;
use dolerite_engine::{ErrorKind, Result};
use dolerite_platform::{clock, thread};
use dolerite_store::RepairSource;

use crate::config::{Config, ScrubConfig};
use crate::error::no_thread;
use crate::shards::{LocalShard, Shards};
use backup_pages::BackupPages;

/// How often the repair thread wakes by itself, to find the shards that are new to this node.
const TICK: Duration = Duration::from_secs(1);
/// The delay before damage that could not be repaired is tried again doubles up to this.
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(60);
/// How long a start waits for the repair of what it cannot do without. The other nodes may be starting too.
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// Where good pages can come from.
pub(crate) struct Sources {
    pub cluster: Option<Arc<Cluster>>,
    pub backup_reader: Option<Arc<HistoryReader>>,
}

impl Sources {
    /// Replicas come first, since the backup has to be fetched for the whole database.
    fn of(&self, local: &LocalShard) -> Vec<Box<dyn RepairSource>> {
        let mut sources = Vec::new();
        if let Some(cluster) = &self.cluster {
            sources = cluster.repair_sources(local.shard().number());
        }
        if let (Some(reader), Some(backup)) = (&self.backup_reader, local.backup()) {
            sources.push(Box::new(BackupPages::new(reader.clone(), backup.clone())));
        }
        sources
    }
}

/// Starts both threads, which end when `shards` is dropped.
pub(crate) fn start(shards: &Arc<Shards>, sources: Sources, scrub: ScrubConfig) -> Result<()> {
    let to_repair = Arc::downgrade(shards);
    let to_scrub = to_repair.clone();
    thread::spawn("repair", move || keep_repairing(&to_repair, &sources)).map_err(no_thread)?;
    thread::spawn("scrub", move || scrubber::keep_scrubbing(&to_scrub, scrub))
        .map_err(no_thread)?;
    Ok(())
}

/// Calls `read` again for as long as it meets damage that may yet be repaired.
pub(crate) fn once_repaired<T>(config: &Config, read: impl Fn() -> Result<T>) -> Result<T> {
    let has_sources = config.cluster.is_some() || config.backup.is_some();
    let began = clock::now();
    loop {
        let may_wait = has_sources && clock::since(began) < START_TIMEOUT;
        match read() {
            Err(error) if error.kind() == ErrorKind::DamagedPage && may_wait => {
                thread::sleep(TICK / 10)
            }
            outcome => return outcome,
        }
    }
}

fn keep_repairing(shards: &Weak<Shards>, sources: &Sources) {
    let mut retry_delay = TICK;
    let mut last_retry = clock::now();
    while let Some(all) = shards.upgrade().map(|shards| shards.all()) {
        // Between retries, only new damage and repairs that somebody has asked for are attempted.
        let is_retry = clock::since(last_retry) >= retry_delay;
        for local in &all {
            let this_thread = thread::current();
            let repairs = local.shard().repairs();
            repairs.on_request(move || this_thread.unpark());
            if repairs.has_damage() {
                dolerite_store::repair(local.shard(), !is_retry, || sources.of(local));
            }
        }
        if !all.iter().any(|local| local.shard().repairs().has_damage()) {
            retry_delay = TICK;
            last_retry = clock::now();
        } else if is_retry {
            retry_delay = LONGEST_RETRY_DELAY.min(2 * retry_delay);
            last_retry = clock::now();
        }
        drop(all);
        thread::park_timeout(TICK);
    }
}
