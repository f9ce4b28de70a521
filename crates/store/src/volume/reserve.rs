//! A file that holds space against other programs, and gives it up piece by piece when the volume is full.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::disk::{Capacity, Disk};

const NAME: &str = "reserve";
/// Between these two sizes, the reserve is a sixteenth of the volume.
const SMALLEST: u64 = 2 << 20;
pub(super) const LARGEST: u64 = 64 << 20;
/// This much is left free for the few small files that are not written through the store.
const SLACK: u64 = 128 << 10;
/// This much is released beyond what a write needs, for the file system's own records.
const OVERHEAD: u64 = 32 << 10;
/// A write gets this many pieces at most. Another program may take each first, and must not drain the reserve that way.
const ATTEMPTS: usize = 4;

pub(super) struct Reserve {
    disk: Arc<dyn Disk>,
    folder: PathBuf,
    path: PathBuf,
    size: u64,
    /// Whether the file was refused space that the file system says is free, as it is under a quota. The lock is held
    /// while the file's size changes or is read.
    is_refused: Mutex<bool>,
}

pub(super) struct Usage {
    pub total: u64,
    pub free: u64,
    pub held: u64,
}

impl Usage {
    pub fn available(&self) -> i64 {
        (self.free + self.held) as i64
    }
}

fn is_out_of_space(error: &io::Error) -> bool {
    use io::ErrorKind::{QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded)
}

impl Reserve {
    pub fn open(disk: Arc<dyn Disk>, folder: &Path) -> io::Result<Self> {
        let Capacity { total, free } = disk.capacity(folder)?;
        let reserve = Self {
            disk,
            folder: folder.to_owned(),
            path: folder.join(NAME),
            size: ((total / 16) >> 20 << 20).clamp(SMALLEST, LARGEST),
            is_refused: Mutex::new(false),
        };
        reserve.release(SLACK.saturating_sub(free), 0);
        Ok(reserve)
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// The bytes that the file really occupies. A copy of it may be sparse, so its length proves nothing.
    fn held(&self) -> u64 {
        fs::metadata(&self.path).map_or(0, |file| file.len().min(file.blocks() * 512))
    }

    pub fn usage(&self) -> io::Result<Usage> {
        let is_refused = self.is_refused.lock();
        let Capacity { total, free } = self.disk.capacity(&self.folder)?;
        Ok(Usage {
            total,
            free: if *is_refused { 0 } else { free },
            held: self.held(),
        })
    }

    /// Makes the file hold the reserve's size and `more`, or as much of that as is free.
    pub fn fit(&self, more: u64) {
        let mut is_refused = self.is_refused.lock();
        let held = self.held();
        let wanted = (self.size + more).next_multiple_of(OVERHEAD);
        *is_refused = false;
        if held >= wanted {
            self.release(held - wanted, 0);
            return;
        }
        let capacity = self.disk.capacity(&self.folder);
        let free = capacity.map_or(0, |capacity| capacity.free);
        let goal = wanted.min((held + free).saturating_sub(SLACK) / OVERHEAD * OVERHEAD);
        if goal > held {
            // Where the file system cannot set space aside, the server still leaves it free.
            let grown = self.disk.preallocate(&self.path, goal);
            *is_refused = grown.is_err_and(|error| is_out_of_space(&error));
        }
    }

    /// Gives up to `bytes` back to the file system, but keeps `floor`. Returns whether it gave any.
    fn release(&self, bytes: u64, floor: u64) -> bool {
        let held = self.held();
        let kept = held.saturating_sub(bytes).max(floor);
        let cut = || File::options().write(true).open(&self.path)?.set_len(kept);
        kept < held && cut().is_ok()
    }

    /// Runs `write`, which needs `bytes`. If the volume is full, it is run again on space from the reserve, of
    /// which `floor` is kept.
    pub fn retry_from_reserve<T>(
        &self,
        bytes: u64,
        floor: u64,
        mut write: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        let mut outcome = write();
        if outcome.as_ref().is_err_and(is_out_of_space) {
            // The lock is held throughout, or [`Reserve::fit`] would take the piece back.
            let _resizing = self.is_refused.lock();
            for _ in 0..ATTEMPTS {
                if !outcome.as_ref().is_err_and(is_out_of_space)
                    || !self.release(bytes + OVERHEAD, floor)
                {
                    break;
                }
                outcome = write();
            }
        }
        outcome
    }
}
