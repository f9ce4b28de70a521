//! The file system that holds the data folder: how much room it has, and whether it works.
//!
//! The server stops growing before the volume is full, so that every acknowledged commit can be checkpointed and
//! there is room left for the commits that free some. Three figures decide what may be written:
//!
//! | Figure    | Is                                                                                |
//! |-----------|-----------------------------------------------------------------------------------|
//! | available | what the file system has free, and what the reserve file holds                    |
//! | spare     | that, less what checkpoints and the log have yet to write for commits already made |
//! | room      | that, less the reserve's size                                                     |
//!
//! Each [`Purpose`] must leave its own share of the reserve, so a less urgent one cannot starve a more urgent one.

mod admission;
mod files;
mod followers;
mod monitor;
mod reserve;
mod shard_space;
mod timing;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::sync::{Arc, Weak};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use crate::disk::Disk;
use crate::folder::failed;
use crate::log::OnLoss;
use crate::{Options, Result, Shard};
use admission::{Ledger, unsaved_growth};
pub(crate) use admission::{admit_commit, admit_file};
pub use followers::Room;
use monitor::Monitor;
pub use monitor::VolumeFault;
use reserve::Reserve;
pub use shard_space::ShardSpace;
use timing::Timing;

/// The most memory that stands in for temporary files on a volume that has less room than that.
const SCRATCH_MEMORY: u64 = 256 << 20;

/// With less than this available, the reserve also holds what checkpoints are owed. With more, that would be
/// work for the file system on every busy server.
const AMPLE: u64 = 8 << 30;

/// What space is taken for, from the least urgent to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Purpose {
    /// A commit that makes a database larger.
    Growth,
    /// A commit that needs only the log, which a checkpoint gives back.
    Rewrite,
    /// Sorts, journals, and files that have yet to become a database.
    Temporary,
    /// A commit that frees pages.
    Reclaim,
    Checkpoint,
    Log,
    /// Manifests, without which no file can be removed.
    Record,
}

/// How the volume stood when it was last measured, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Space {
    pub total: u64,
    /// The free space as `df` shows it.
    pub free: u64,
    /// What the reserve file holds.
    pub reserved: u64,
    /// What databases and the log may still take before growth is refused.
    pub room: u64,
    /// What checkpoints will add to the base files.
    owed: u64,
    spare: i64,
    /// What may come back shortly, since it is log that the next checkpoint purges.
    returning: u64,
}

impl Space {
    fn is_ample(&self) -> bool {
        self.free + self.reserved >= AMPLE
    }
}

pub struct Volume {
    disk: Arc<dyn Disk>,
    path: PathBuf,
    monitor: Monitor,
    reserve: Reserve,
    timing: Timing,
    /// The last measurement, less a generous estimate for each commit since.
    spare: CachePadded<AtomicI64>,
    room: AtomicU64,
    space: Mutex<Space>,
    /// This lock is held through a measurement, so that an older one never replaces a newer one.
    shards: Mutex<Vec<Weak<Shard>>>,
    /// The server's own databases, which must be written for another to be dropped.
    essential: &'static [&'static str],
    ledger: Mutex<Ledger>,
    scratch_limit: u64,
    scratch_in_memory: AtomicU64,
}

impl Volume {
    /// Makes the reserve in the existing folder `data`, as far as there is room, and watches the volume from
    /// then on. The caller makes sure that no other process has the folder.
    pub fn open(
        disk: Arc<dyn Disk>,
        data: &Path,
        options: &Options,
        essential: &'static [&'static str],
    ) -> Result<Arc<Self>> {
        let open = || -> io::Result<Arc<Self>> {
            let volume = Arc::new(Self {
                path: data.to_owned(),
                monitor: Monitor::new(data)?,
                reserve: Reserve::open(disk.clone(), data)?,
                disk,
                timing: Timing::default(),
                spare: CachePadded::default(),
                room: AtomicU64::new(0),
                space: Mutex::default(),
                shards: Mutex::default(),
                essential,
                ledger: Mutex::default(),
                scratch_limit: SCRATCH_MEMORY.min(options.page_memory as u64),
                scratch_in_memory: AtomicU64::new(0),
            });
            volume.reserve.fit(0);
            volume.measure();
            monitor::start(&volume)?;
            Ok(volume)
        };
        open().map_err(failed("watch", data))
    }

    /// Opens shard 0 on this volume.
    pub fn open_shard(
        self: &Arc<Self>,
        mut options: Options,
        on_loss: OnLoss,
    ) -> Result<Arc<Shard>> {
        // The log is purged a segment at a time, so a small reserve needs small segments.
        if self.reserve.size() < reserve::LARGEST {
            options.segment_size = options.segment_size.min(self.reserve.size() / 8);
        }
        let disk: Arc<dyn Disk> = Arc::new(files::VolumeDisk(self.clone()));
        let shard = Arc::new(Shard::open_first(disk, &self.path, options, on_loss)?);
        self.add(&shard);
        self.monitor.check_at_start(self);
        Ok(shard)
    }

    /// Counts what `shard` has yet to write, and refuses those of its commits for which there is no room.
    pub fn add(self: &Arc<Self>, shard: &Arc<Shard>) {
        shard.space().volume.get_or_init(|| self.clone());
        self.shards.lock().push(Arc::downgrade(shard));
        self.measure();
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the last measurement without a system call, so it answers even while the disk hangs.
    pub fn space(&self) -> Space {
        *self.space.lock()
    }

    /// Returns what was last found, without a system call, so it answers even while the disk hangs.
    pub fn faults(&self) -> Vec<VolumeFault> {
        let unusable = self.monitor.check_usable().err().map(VolumeFault::Unusable);
        let shortage = self.monitor.lasting_shortage();
        let faults = [unusable, self.timing.hang(), shortage];
        faults.into_iter().flatten().collect()
    }

    fn refuses_writes(&self) -> bool {
        self.monitor.is_unusable()
            || matches!(self.monitor.lasting_shortage(), Some(VolumeFault::Full))
    }

    /// Counts the syncs that have taken a second or more.
    pub fn slow_syncs(&self) -> u64 {
        self.timing.slow_syncs.load(Relaxed)
    }

    /// Whether a temporary copy of `size` bytes would leave the databases room to grow.
    pub fn has_room_for_copy(&self, size: u64) -> bool {
        self.measure().room >= SCRATCH_MEMORY.max(2 * size)
    }

    /// The part of the reserve that `purpose` must leave.
    fn floor(&self, purpose: Purpose) -> i64 {
        let size = self.reserve.size() as i64;
        match purpose {
            Purpose::Growth => size,
            Purpose::Rewrite => size / 2,
            Purpose::Temporary => size / 4,
            Purpose::Reclaim => size / 8,
            Purpose::Checkpoint => size / 16,
            Purpose::Log => size / 32,
            Purpose::Record => 0,
        }
    }

    #[inline]
    fn try_take(&self, bytes: u64, purpose: Purpose) -> bool {
        let floor = self.floor(purpose);
        let take = |spare: i64| Some(spare - bytes as i64).filter(|&left| left >= floor);
        self.spare.fetch_update(Relaxed, Relaxed, take).is_ok()
    }

    fn can_checkpoint(&self) -> bool {
        self.spare.load(Relaxed) >= self.floor(Purpose::Checkpoint)
    }

    fn all_shards(&self) -> Vec<Arc<Shard>> {
        Vec::from_iter(self.shards.lock().iter().filter_map(Weak::upgrade))
    }

    /// Measuring takes each database's lock in turn, so the caller must hold none of the store's locks.
    pub fn measure(&self) -> Space {
        let mut known = self.shards.lock();
        known.retain(|shard| shard.strong_count() > 0);
        let shards = Vec::from_iter(known.iter().filter_map(Weak::upgrade));
        // The logs are asked before the file system, so that what is written in between counts twice and is not missed.
        let logged = shards.iter().map(|shard| shard.log().written()).sum();
        let unlogged = self.ledger.lock().unlogged(logged);
        let databases = shards.iter().flat_map(|shard| shard.databases());
        let owed: u64 = databases.map(|database| unsaved_growth(&database)).sum();
        let unsaved_log = shards.iter().map(|shard| shard.maintenance.unsaved_log());
        let unsaved_log: u64 = unsaved_log.sum();
        // If the folder is gone, that is reported as a fault of its own.
        let Ok(usage) = self.reserve.usage() else {
            return self.space();
        };
        let spare = usage.available() - (owed + unlogged) as i64;
        let space = Space {
            total: usage.total,
            free: usage.free,
            reserved: usage.held,
            room: (spare - self.floor(Purpose::Growth)).max(0) as u64,
            owed,
            spare,
            returning: unsaved_log + unlogged,
        };
        self.spare.store(spare, Relaxed);
        self.room.store(space.room, Relaxed);
        *self.space.lock() = space;
        for shard in &shards {
            shard.log().set_fills_ahead(!self.is_nearly_full());
        }
        space
    }

    /// Measures the volume, and takes into the reserve what it lacks, before another program does.
    pub(crate) fn refill(&self) -> Space {
        let space = self.measure();
        self.reserve
            .fit(if space.is_ample() { 0 } else { space.owed });
        space
    }

    pub(crate) fn room(&self) -> u64 {
        self.room.load(Relaxed)
    }

    /// The log that all shards together may write between checkpoints.
    pub(crate) fn log_allowance(&self) -> u64 {
        (self.room() / 4).max(self.reserve.size() / 8)
    }

    /// Whether whatever a checkpoint can give back is needed now.
    pub(crate) fn is_nearly_full(&self) -> bool {
        self.room() < self.reserve.size()
    }
}
