//! The thread that keeps the reserve whole, and finds faults of the volume while nobody writes.

use std::cmp::Reverse;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, io};

use dolerite_platform::{clock, thread};
use parking_lot::Mutex;
use rustix::fs::{Access, access};

use super::admission::reusable_bytes;
use super::shard_space::measure_log;
use super::{Purpose, Space, Volume};
use crate::folder::failed;
use crate::{Database, Error, Result, Shard};

/// How often the volume is checked while it has ample room, and while it has not.
const AMPLE_INTERVAL: Duration = Duration::from_secs(1);
const SCARCE_INTERVAL: Duration = Duration::from_millis(200);
/// A volume counts as full only after this long, since a shorter lack of room is most often log about to be purged.
const FULL_AFTER: Duration = Duration::from_secs(1);
/// Looking for free pages opens a database, so only this many of the largest are asked.
const DATABASES_ASKED: usize = 16;

#[derive(Clone, Debug)]
pub enum VolumeFault {
    /// The data folder is gone or read-only.
    Unusable(Error),
    Hang {
        operation: &'static str,
        time: Duration,
        stops_commits: bool,
    },
    Full,
    /// No database can grow, but there are free pages inside them to write to.
    FullButReusable,
}

/// What the last check of the volume has found.
pub(super) struct Monitor {
    /// The data folder's device and inode, by which a replaced folder is noticed.
    identity: (u64, u64),
    unusable: Mutex<Option<Error>>,
    /// Whether `unusable` is set. Each commit reads this, without a lock.
    is_unusable: AtomicBool,
    /// Since when there has been too little room, and which kind of fault that is.
    shortage: Mutex<Option<(Instant, VolumeFault)>>,
}

fn identity_of(folder: &Path) -> io::Result<(u64, u64)> {
    fs::metadata(folder).map(|found| (found.dev(), found.ino()))
}

/// Starts the thread, which ends once the volume is dropped.
pub(super) fn start(volume: &Arc<Volume>) -> io::Result<()> {
    let volume = Arc::downgrade(volume);
    thread::spawn("volume", move || {
        thread::sleep(SCARCE_INTERVAL);
        while let Some(pause) = volume.upgrade().map(|it| it.monitor.check(&it)) {
            thread::sleep(pause);
        }
    })?;
    Ok(())
}

impl Monitor {
    pub fn new(data: &Path) -> io::Result<Self> {
        Ok(Self {
            identity: identity_of(data)?,
            unusable: Mutex::default(),
            is_unusable: AtomicBool::new(false),
            shortage: Mutex::default(),
        })
    }

    #[inline]
    pub fn is_unusable(&self) -> bool {
        self.is_unusable.load(Relaxed)
    }

    pub fn check_usable(&self) -> Result<()> {
        self.unusable.lock().clone().map_or(Ok(()), Err)
    }

    pub fn lasting_shortage(&self) -> Option<VolumeFault> {
        let (since, fault) = self.shortage.lock().clone()?;
        (clock::since(since) >= FULL_AFTER).then_some(fault)
    }

    /// A volume that is full at the start is reported at once, since no checkpoint is about to make room.
    pub fn check_at_start(&self, volume: &Volume) {
        self.check(volume);
        if let Some((since, _)) = &mut *self.shortage.lock() {
            *since = since.checked_sub(FULL_AFTER).unwrap_or(*since);
        }
    }

    /// Checks and measures the volume, and returns the time until the next check.
    fn check(&self, volume: &Volume) -> Duration {
        let shards = volume.all_shards();
        // The look-up is timed like a write to the log: if even this hangs, so would the next commit.
        let check = || self.check_folders(&volume.path, &shards);
        let timing = &volume.timing;
        let usable = timing.time("look-up", Purpose::Log, &volume.path, check);
        self.is_unusable.store(usable.is_err(), Relaxed);
        *self.unusable.lock() = usable.clone().err();
        if usable.is_err() {
            return SCARCE_INTERVAL;
        }
        let space = volume.refill();
        for shard in &shards {
            measure_log(shard);
        }

        let short_since = self.shortage.lock().as_ref().map(|(since, _)| *since);
        let shortage = find_shortage(volume, &space, &shards, short_since.is_some());
        *self.shortage.lock() =
            shortage.map(|fault| (short_since.unwrap_or_else(clock::now), fault));
        match space.is_ample() {
            true => AMPLE_INTERVAL,
            false => SCARCE_INTERVAL,
        }
    }

    fn check_folders(&self, data: &Path, shards: &[Arc<Shard>]) -> Result<()> {
        const ACTION: &str = "write to the data folder";
        if identity_of(data).map_err(failed(ACTION, data))? != self.identity {
            let cause = io::Error::other("another folder has taken its place");
            return Err(failed(ACTION, data)(cause));
        }
        let logs = shards.iter().map(|shard| shard.folder().join("log"));
        for folder in [data.to_owned()].into_iter().chain(logs) {
            let allowed = access(&folder, Access::WRITE_OK).map_err(io::Error::from);
            allowed.map_err(failed(ACTION, &folder))?;
        }
        Ok(())
    }
}

/// Returns a fault if ordinary writes lack room.
fn find_shortage(
    volume: &Volume,
    space: &Space,
    shards: &[Arc<Shard>],
    was_short: bool,
) -> Option<VolumeFault> {
    let refused = volume.ledger.lock().refused.clone();
    let refused = refused.and_then(|(database, needed)| Some((database.upgrade()?, needed)));
    let refused = refused.filter(|(database, _)| !database.is_dropped());
    // It takes more to end a shortage than to begin one, so that the node does not go in and out of service.
    let margin = volume.reserve.size() / 8 * if was_short { 3 } else { 2 };
    let needed = margin.max(refused.as_ref().map_or(0, |(_, needed)| *needed));
    if space.room >= needed {
        volume.ledger.lock().refused = None;
        return None;
    }
    let mut databases = match refused {
        Some((database, _)) => vec![database],
        None => Vec::from_iter(shards.iter().flat_map(|shard| shard.databases())),
    };
    databases.sort_by_cached_key(|database| Reverse(database.state().file_size()));
    let reusable = |database: &Arc<Database>| reusable_bytes(database).unwrap_or(0);
    let reusable: u64 = databases.iter().take(DATABASES_ASKED).map(reusable).sum();
    let can_rewrite = space.spare + space.returning as i64 >= volume.floor(Purpose::Rewrite);
    match can_rewrite && volume.can_checkpoint() && reusable >= needed {
        true => Some(VolumeFault::FullButReusable),
        false => Some(VolumeFault::Full),
    }
}
