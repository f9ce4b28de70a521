//! The thread that keeps the reserve whole, and finds faults of the volume while nobody writes.

use std::cmp::Reverse;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fs, io};

use dolerite_platform::{clock, thread};

use rustix::fs::{Access, access};

use super::admission::reusable_bytes;
use super::{Purpose, Space, Volume};
use crate::folder::failed;
use crate::{Database, Error, Result, Shard};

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

#[derive(Default)]
pub(super) struct Status {
    unusable: Option<Error>,
    /// Since when there has been too little room, and whether free pages make up for it.
    shortage: Option<(Instant, bool)>,
}

pub(super) fn identity_of(folder: &Path) -> io::Result<(u64, u64)> {
    fs::metadata(folder).map(|found| (found.dev(), found.ino()))
}

impl Volume {
    /// Returns what was last found, without a system call, so it answers even while the disk hangs.
    pub fn faults(&self) -> Vec<VolumeFault> {
        let status = self.status.lock();
        let shortage = (status.shortage).filter(|(since, _)| clock::since(*since) >= FULL_AFTER);
        let full = shortage.map(|(_, is_reusable)| match is_reusable {
            true => VolumeFault::FullButReusable,
            false => VolumeFault::Full,
        });
        let unusable = status.unusable.clone().map(VolumeFault::Unusable);
        Vec::from_iter([unusable, self.timing.hang(), full].into_iter().flatten())
    }

    pub(super) fn refuses_writes(&self) -> bool {
        let refuses =
            |one: &VolumeFault| matches!(one, VolumeFault::Unusable(_) | VolumeFault::Full);
        self.faults().iter().any(refuses)
    }

    pub(super) fn check_usable(&self) -> Result<()> {
        self.status.lock().unusable.clone().map_or(Ok(()), Err)
    }

    /// The thread ends once the volume is dropped.
    pub(super) fn start_monitor(self: &Arc<Self>) -> io::Result<()> {
        let volume = Arc::downgrade(self);
        let watch = move || {
            let mut pause = SCARCE_INTERVAL;
            loop {
                thread::sleep(pause);
                let Some(volume) = volume.upgrade() else {
                    return;
                };
                pause = volume.check();
            }
        };
        thread::spawn("volume", watch).map(drop)
    }

    /// A volume that is full at the start is reported at once, since no checkpoint is about to make room.
    pub(super) fn check_at_start(&self) {
        self.check();
        if let Some((since, _)) = &mut self.status.lock().shortage {
            *since = since.checked_sub(FULL_AFTER).unwrap_or(*since);
        }
    }

    /// Checks and measures the volume, and returns the time until the next check.
    fn check(&self) -> Duration {
        let shards = self.all_shards();
        // The look-up is timed like a write to the log: if even this hangs, so would the next commit.
        let check = || self.check_folders(&shards);
        let usable = self.timing.time("look-up", Purpose::Log, &self.path, check);
        self.is_unusable.store(usable.is_err(), Relaxed);
        self.status.lock().unusable = usable.clone().err();
        if usable.is_err() {
            return SCARCE_INTERVAL;
        }
        let space = self.refill();
        for shard in &shards {
            shard.space().measure_log(
                &shard.folder().join("log"),
                shard.shared().health.checkpoint_attempts(),
            );
        }

        let earlier = self.status.lock().shortage;
        let shortage = self.find_shortage(&space, &shards, earlier.is_some());
        let since = earlier.map_or_else(clock::now, |(since, _)| since);
        self.status.lock().shortage = shortage.map(|is_reusable| (since, is_reusable));
        match space.is_ample() {
            true => AMPLE_INTERVAL,
            false => SCARCE_INTERVAL,
        }
    }

    fn check_folders(&self, shards: &[Arc<Shard>]) -> Result<()> {
        const ACTION: &str = "write to the data folder";
        let check_identity = || match identity_of(&self.path)? == self.identity {
            true => Ok(()),
            false => Err(io::Error::other("another folder has taken its place")),
        };
        check_identity().map_err(failed(ACTION, &self.path))?;
        let logs = shards.iter().map(|shard| shard.folder().join("log"));
        for folder in [self.path.clone()].into_iter().chain(logs) {
            let allowed = access(&folder, Access::WRITE_OK).map_err(io::Error::from);
            allowed.map_err(failed(ACTION, &folder))?;
        }
        Ok(())
    }

    /// Returns `None` if ordinary writes have room, or else whether free pages inside the databases make up for the
    /// lack.
    fn find_shortage(&self, space: &Space, shards: &[Arc<Shard>], was_short: bool) -> Option<bool> {
        let refused = self.ledger.lock().refused.clone();
        let refused = refused.and_then(|(database, needed)| Some((database.upgrade()?, needed)));
        let refused = refused.filter(|(database, _)| !database.is_dropped());
        // It takes more to end a shortage than to begin one, so that the node does not go in and out of service.
        let margin = self.reserve.size() / 8 * if was_short { 3 } else { 2 };
        let needed = refused
            .as_ref()
            .map_or(0, |(_, needed)| *needed)
            .max(margin);
        if space.room >= needed {
            self.ledger.lock().refused = None;
            return None;
        }
        let mut databases = match refused {
            Some((database, _)) => vec![database],
            None => Vec::from_iter(shards.iter().flat_map(|shard| shard.databases())),
        };
        databases.sort_by_cached_key(|database| Reverse(database.state().file_size()));
        let reusable = |database: &Arc<Database>| reusable_bytes(database).unwrap_or(0);
        let reusable: u64 = databases.iter().take(DATABASES_ASKED).map(reusable).sum();
        let can_rewrite = space.spare + space.returning as i64 >= self.floor(Purpose::Rewrite);
        Some(can_rewrite && self.can_checkpoint() && reusable >= needed)
    }
}
