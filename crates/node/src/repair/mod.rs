//! The node's two threads that look after pages: one finds damage that no client has met, and one repairs it.

mod scrubber;

use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use dolerite_cluster::Cluster;
use dolerite_store::RepairSource;

use crate::history::{BackupPages, History};
use crate::node::no_thread;
use crate::shards::{Held, Shards};
use crate::{Config, ErrorKind, Result};
pub use scrubber::ScrubConfig;

/// How soon a shard that is new to this node is looked at.
const TICK: Duration = Duration::from_secs(1);
/// The pause before damage that could not be repaired is tried again doubles up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// How long a start waits for the repair of what it cannot do without. The other nodes may be starting too.
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// Both threads end when `shards` is dropped.
pub(crate) fn start(
    config: &Config,
    shards: &Arc<Shards>,
    cluster: Option<Arc<Cluster>>,
    history: Option<Arc<History>>,
) -> Result<()> {
    let named = |name: &str| thread::Builder::new().name(name.to_owned());
    let (to_repair, to_scrub, scrub) =
        (Arc::downgrade(shards), Arc::downgrade(shards), config.scrub);
    let sources = Sources { cluster, history };
    named("repair")
        .spawn(move || keep_repairing(&to_repair, &sources))
        .map_err(no_thread)?;
    named("scrub")
        .spawn(move || scrubber::keep_scrubbing(&to_scrub, scrub))
        .map_err(no_thread)?;
    Ok(())
}

/// Calls `read` again for as long as it meets damage that may yet be repaired.
pub(crate) fn once_repaired<T>(config: &Config, read: impl Fn() -> Result<T>) -> Result<T> {
    let has_sources = config.cluster.is_some() || config.backup.is_some();
    let began = Instant::now();
    loop {
        match read() {
            Err(error)
                if error.kind() == ErrorKind::DamagedPage
                    && has_sources
                    && began.elapsed() < START_TIMEOUT =>
            {
                thread::sleep(TICK / 10);
            }
            outcome => return outcome,
        }
    }
}

struct Sources {
    cluster: Option<Arc<Cluster>>,
    history: Option<Arc<History>>,
}

impl Sources {
    /// Replicas first, since the backup has to be fetched for the whole database.
    fn of(&self, held: &Held) -> Vec<Box<dyn RepairSource>> {
        let number = held.shard().number();
        let mut sources = Vec::from_iter(
            self.cluster
                .iter()
                .flat_map(|cluster| cluster.repair_sources(number)),
        );
        if let Some((history, backup)) = self.history.clone().zip(held.backup.clone()) {
            sources.push(Box::new(BackupPages::new(history, backup)));
        }
        sources
    }
}

fn keep_repairing(shards: &Weak<Shards>, sources: &Sources) {
    let (mut pause, mut last_retry) = (TICK, Instant::now());
    while let Some(all) = shards.upgrade().map(|shards| shards.all()) {
        let is_retry = last_retry.elapsed() >= pause;
        for held in &all {
            let this_thread = thread::current();
            held.shard().on_damage(move || this_thread.unpark());
            if held.shard().has_damage() {
                dolerite_store::repair(held.shard(), !is_retry, || sources.of(held));
            }
        }
        if !all.iter().any(|held| held.shard().has_damage()) {
            (pause, last_retry) = (TICK, Instant::now());
        } else if is_retry {
            (pause, last_retry) = (LONGEST_PAUSE.min(2 * pause), Instant::now());
        }
        drop(all);
        thread::park_timeout(TICK);
    }
}
