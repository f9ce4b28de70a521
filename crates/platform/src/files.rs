//! Calls on files that differ between Linux and macOS.
//!
//! Syncing needs nothing here: on macOS, `std` already implements `sync_data` and `sync_all` with `F_FULLFSYNC`.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::FallocateFlags;

pub use os::{FolderWatcher, boot_id, bypass_cache, max_mappings, memory_file};

/// A change that a [`FolderWatcher`] has seen.
pub struct FolderEvent {
    /// The id that [`FolderWatcher::watch`] returned for the folder.
    pub watch: i32,
    /// The file that was written to, removed or renamed, or `None` if the folder itself has gone.
    pub name: Option<String>,
}

/// Allocates disk blocks for the first `size` bytes of `file`, with `fallocate` or `F_PREALLOCATE`.
pub fn preallocate(file: &File, size: u64) -> io::Result<()> {
    rustix::fs::fallocate(file, FallocateFlags::empty(), 0, size)?;
    Ok(())
}

/// Whether an open file has lost its last name.
pub fn is_unlinked(file: BorrowedFd<'_>) -> bool {
    os::link_count(file) == Ok(0)
}

/// Whether a failure to open a file is the file's own fault, unlike a lack of descriptors or a read-only volume.
pub fn is_file_fault(cause: &io::Error) -> bool {
    use libc::{EACCES, EBADMSG, EIO, EISDIR, ELOOP, ENOENT};
    let faults = [ENOENT, EACCES, EISDIR, ELOOP, EIO, EBADMSG];
    let code = cause.raw_os_error();
    code.is_some_and(|code| faults.contains(&code) || code == os::CORRUPT_METADATA)
}

#[cfg(target_os = "linux")]
mod os {
    use std::mem::MaybeUninit;
    use std::os::fd::OwnedFd;
    use std::path::Path;
    use std::time::Duration;

    use rustix::event::{PollFd, PollFlags, poll};
    use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
    use rustix::fs::{AtFlags, MemfdFlags, OFlags, StatxFlags};

    use super::{BorrowedFd, File, FolderEvent, io};

    pub const CORRUPT_METADATA: i32 = libc::EUCLEAN;

    /// Makes reads of `file` come from the disk. Buffers, offsets and lengths must then be aligned to blocks.
    pub fn bypass_cache(file: &File) -> io::Result<()> {
        Ok(rustix::fs::fcntl_setfl(file, OFlags::DIRECT)?)
    }

    /// Makes a nameless file that takes no space on the data's volume.
    pub fn memory_file() -> io::Result<File> {
        Ok(rustix::fs::memfd_create("dolerite-scratch", MemfdFlags::CLOEXEC)?.into())
    }

    /// Bytes that stay the same until the machine restarts.
    pub fn boot_id() -> Option<Vec<u8>> {
        std::fs::read("/proc/sys/kernel/random/boot_id").ok()
    }

    /// How many memory mappings one process may have.
    pub fn max_mappings() -> usize {
        let setting = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
        setting.trim().parse().unwrap_or(65_530)
    }

    pub fn link_count(file: BorrowedFd<'_>) -> rustix::io::Result<u32> {
        let status = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::NLINK)?;
        Ok(status.stx_nlink)
    }

    /// Reports changes to the files in some folders, by whichever program.
    pub struct FolderWatcher(OwnedFd);

    impl FolderWatcher {
        pub fn new() -> io::Result<Self> {
            let flags = CreateFlags::CLOEXEC | CreateFlags::NONBLOCK;
            Ok(Self(inotify::init(flags)?))
        }

        /// Returns the id that the folder's events will carry.
        pub fn watch(&self, folder: &Path) -> io::Result<i32> {
            let changes =
                WatchFlags::MODIFY | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::MOVE_SELF;
            Ok(inotify::add_watch(&self.0, folder, changes)?)
        }

        /// Waits up to `timeout` for changes, and calls `visit` with each.
        pub fn wait(&self, timeout: Duration, mut visit: impl FnMut(FolderEvent)) {
            // An interrupted wait is only a shorter one.
            let _ = poll(
                &mut [PollFd::new(&self.0, PollFlags::IN)],
                timeout.try_into().ok().as_ref(),
            );
            let mut buffer = [MaybeUninit::uninit(); 4096];
            let mut reader = inotify::Reader::new(&self.0, &mut buffer);
            while let Ok(event) = reader.next() {
                let name = event
                    .file_name()
                    .map(|name| name.to_string_lossy().into_owned());
                visit(FolderEvent {
                    watch: event.wd(),
                    name,
                });
            }
        }
    }
}

#[cfg(target_os = "macos")]
mod os {
    use std::collections::BTreeMap;
    use std::os::unix::fs::MetadataExt;
    use std::path::{Path, PathBuf};
    use std::process::Command;
    use std::sync::LazyLock;
    use std::time::Duration;

    use parking_lot::Mutex;

    use super::{BorrowedFd, File, FolderEvent, io};

    /// macOS has no separate code for a corrupt file system.
    pub const CORRUPT_METADATA: i32 = libc::EIO;

    pub fn bypass_cache(file: &File) -> io::Result<()> {
        Ok(rustix::fs::fcntl_nocache(file, true)?)
    }

    /// Shared memory on macOS cannot be written with `pwrite`, so the system's temporary folder stands in for it.
    pub fn memory_file() -> io::Result<File> {
        tempfile::tempfile()
    }

    pub fn boot_id() -> Option<Vec<u8>> {
        static ID: LazyLock<Option<Vec<u8>>> = LazyLock::new(|| {
            let output = Command::new("/usr/sbin/sysctl")
                .args(["-n", "kern.bootsessionuuid"])
                .output()
                .ok()?;
            output.status.success().then_some(output.stdout)
        });
        ID.clone()
    }

    /// macOS sets no limit.
    pub fn max_mappings() -> usize {
        usize::MAX
    }

    pub fn link_count(file: BorrowedFd<'_>) -> rustix::io::Result<u32> {
        Ok(rustix::fs::fstat(file)?.st_nlink.into())
    }

    /// The inode and the time of the last write of each file, by name.
    type Listing = BTreeMap<String, (u64, i64, i64)>;

    fn list(folder: &Path) -> io::Result<Listing> {
        let mut listing = Listing::new();
        for entry in std::fs::read_dir(folder)?.flatten() {
            if let Ok(file) = entry.metadata() {
                let name = entry.file_name().to_string_lossy().into_owned();
                listing.insert(name, (file.ino(), file.mtime(), file.mtime_nsec()));
            }
        }
        Ok(listing)
    }

    /// Compares listings of the folders, because `kqueue` would need a descriptor for each file.
    pub struct FolderWatcher(Mutex<Vec<(PathBuf, Listing)>>);

    impl FolderWatcher {
        pub fn new() -> io::Result<Self> {
            Ok(Self(Mutex::default()))
        }

        pub fn watch(&self, folder: &Path) -> io::Result<i32> {
            let mut folders = self.0.lock();
            if let Some(watch) = folders.iter().position(|(path, _)| path == folder) {
                return Ok(watch as i32);
            }
            folders.push((folder.to_owned(), list(folder)?));
            Ok(folders.len() as i32 - 1)
        }

        pub fn wait(&self, timeout: Duration, mut visit: impl FnMut(FolderEvent)) {
            std::thread::sleep(timeout);
            for (watch, (folder, listing)) in (0..).zip(self.0.lock().iter_mut()) {
                for (name, before) in std::mem::replace(listing, list(folder).unwrap_or_default()) {
                    if listing.get(&name) != Some(&before) {
                        visit(FolderEvent {
                            watch,
                            name: Some(name),
                        });
                    }
                }
            }
        }
    }
}
