//! Keeps SQLite in other programs out of a base file, and keeps the file's bytes should its name be removed.
//!
//! A lock that `F_OFD_SETLK` takes lasts as long as the open file, and a mapping keeps that open. So an idle
//! database is locked without a descriptor.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, Once};
use std::{io, mem};

use super::Mapping;

/// SQLite's pending, reserved and shared bytes. Even a reader has to lock some of them.
const LOCK_BYTES: (i64, i64) = (0x4000_0000, 512);

static HELD: AtomicUsize = AtomicUsize::new(0);
/// Locks take at most half of the process's mappings, and leave the rest for databases in use and for memory.
static MAX_HELD: LazyLock<usize> = LazyLock::new(|| dolerite_platform::files::max_mappings() / 2);

pub(crate) struct FileLock {
    pub mapping: Mapping,
    /// Why the file is only kept and not locked: most likely another program has it locked.
    pub refusal: Option<io::Error>,
}

impl FileLock {
    /// Returns `None` if too many files are locked already.
    pub fn take(file: BorrowedFd<'_>) -> io::Result<Option<Self>> {
        if HELD.load(Relaxed) >= *MAX_HELD {
            static WARNING: Once = Once::new();
            WARNING.call_once(|| {
                tracing::warn!(
                    "only {} database files are locked against other programs; raise vm.max_map_count",
                    *MAX_HELD
                );
            });
            return Ok(None);
        }
        // SAFETY: zeros are a valid `flock`, which is what this command takes.
        let outcome = unsafe {
            let mut range: libc::flock = mem::zeroed();
            (range.l_start, range.l_len) = LOCK_BYTES;
            range.l_type = libc::F_WRLCK as _;
            libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &range)
        };
        let refusal = (outcome != 0).then(io::Error::last_os_error);
        let mapping = Mapping::of_file(file, 1)?;
        HELD.fetch_add(1, Relaxed);
        Ok(Some(Self { mapping, refusal }))
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        HELD.fetch_sub(1, Relaxed);
    }
}
