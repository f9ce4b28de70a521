//! Reads every page of every database, slowly and in passes, to find damage while a good copy still exists.

use std::sync::{Arc, Weak};
use std::thread::sleep;
use std::time::{Duration, Instant};

use dolerite_store::{Database, Error, Scrub};

use crate::shards::Shards;

/// Opening a database costs about as much as reading this many bytes of it.
const LEAST_CHARGE: u64 = 256 << 10;
/// Passes start this many times their length apart, so a small node is scrubbed often and a large one's disk rests.
const SPACING: u32 = 10;
const LEAST_SPACING: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
pub struct ScrubConfig {
    /// Bytes a second, for the whole node.
    pub rate: u64,
    /// From the start of one pass to the start of the next, at most.
    pub interval: Duration,
}

impl Default for ScrubConfig {
    fn default() -> Self {
        Self {
            rate: 4 << 20,
            interval: Duration::from_secs(24 * 3600),
        }
    }
}

pub(super) fn keep_scrubbing(shards: &Weak<Shards>, config: ScrubConfig) {
    let rest = |bytes: u64| sleep(Duration::from_secs_f64(bytes as f64 / config.rate as f64));
    let mut began = Instant::now();
    loop {
        let took = began.elapsed();
        let spacing = (SPACING * took).max(LEAST_SPACING).min(config.interval);
        sleep(spacing.saturating_sub(took));
        began = Instant::now();
        let Some(all) = shards.upgrade().map(|shards| shards.all()) else {
            return;
        };
        // Weakly, so that a pass which takes days keeps nothing of a database that is dropped meanwhile.
        let databases = all.into_iter().flat_map(|held| held.shard().databases());
        let databases = Vec::from_iter(databases.map(|database| Arc::downgrade(&database)));
        for database in databases.iter().filter_map(Weak::upgrade) {
            scrub(&database, rest);
            rest(LEAST_CHARGE);
        }
    }
}

fn scrub(database: &Arc<Database>, rest: impl Fn(u64)) {
    let mut scrub = Scrub::new(database.clone());
    loop {
        match scrub.step() {
            Ok(Some(bytes)) => rest(bytes),
            Ok(None) | Err(Error::Dropped(_)) => return,
            Err(error) => {
                return tracing::warn!("cannot scrub database \"{}\": {error}", database.name());
            }
        }
    }
}
