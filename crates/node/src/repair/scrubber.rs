//! Reads every page of every database, slowly and in passes, to find damage while a good copy still exists.

use std::sync::{Arc, Weak};
use std::time::Duration;

use dolerite_platform::clock;
use dolerite_platform::thread::sleep;
use dolerite_store::{Database, Error, Scrub};

use crate::config::ScrubConfig;
use crate::shards::Shards;

/// Opening a database costs about as much as reading this many bytes of it.
const OPENING_COST: u64 = 256 << 10;
/// Passes start this many times their length apart, so a small node is scrubbed often and a large one's disk rests.
const SPACING: u32 = 10;
const LEAST_SPACING: Duration = Duration::from_secs(60);

pub(super) fn keep_scrubbing(shards: &Weak<Shards>, config: ScrubConfig) {
    let throttle = |bytes: u64| sleep(Duration::from_secs_f64(bytes as f64 / config.rate as f64));
    let mut began = clock::now();
    loop {
        let took = clock::since(began);
        let spacing = (SPACING * took).max(LEAST_SPACING).min(config.interval);
        sleep(spacing.saturating_sub(took));
        began = clock::now();
        let Some(all) = shards.upgrade().map(|shards| shards.all()) else {
            return;
        };
        // The list is of weak references, so that a pass which takes days keeps nothing of a database that is dropped meanwhile.
        let databases = all.into_iter().flat_map(|local| local.shard().databases());
        let databases = Vec::from_iter(databases.map(|database| Arc::downgrade(&database)));
        for database in databases.iter().filter_map(Weak::upgrade) {
            scrub(&database, throttle);
            throttle(OPENING_COST);
        }
    }
}

fn scrub(database: &Arc<Database>, throttle: impl Fn(u64)) {
    let mut scrub = Scrub::new(database.clone());
    loop {
        match scrub.step() {
            Ok(Some(bytes)) => throttle(bytes),
            Ok(None) | Err(Error::Dropped(_)) => return,
            Err(error) => {
                return tracing::warn!("cannot scrub database \"{}\": {error}", database.name());
            }
        }
    }
}
