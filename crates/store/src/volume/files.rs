//! A [`Disk`] that times each change, and draws on the reserve as far as the change's purpose allows.
//!
//! Callers may hold any of the store's locks, so nothing here measures the databases.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use dolerite_platform::files::{is_unlinked, memory_file};

use super::timing::SYNC;
use super::{Purpose, Volume};
use crate::disk::{BLOCK, Capacity, Disk, File};

pub(super) struct VolumeDisk(pub Arc<Volume>);

struct VolumeFile {
    file: Box<dyn File>,
    disk: VolumeDisk,
    path: PathBuf,
    purpose: Purpose,
    /// Writes that end before this offset take no more space.
    end: AtomicU64,
}

/// Stands in for a temporary file on a volume without room, so that a large `DELETE` can keep its journal.
struct MemoryFile {
    file: std::fs::File,
    volume: Arc<Volume>,
    /// How much of the file counts against the limit on memory.
    end: AtomicU64,
}

/// `is_new` tells a staged file that is being filled from one that has become a base file.
fn purpose_in(folder: Option<&Path>, is_new: bool) -> Purpose {
    match folder.and_then(|folder| folder.file_name()?.to_str()) {
        Some("log") => Purpose::Log,
        Some("staging") if is_new => Purpose::Temporary,
        Some("staging" | "databases" | "hashes") => Purpose::Checkpoint,
        _ => Purpose::Record,
    }
}

fn purpose_of(file: &Path, is_new: bool) -> Purpose {
    // Commits wait for the watermark as they do for the log.
    match file.ends_with("watermark") {
        true => Purpose::Log,
        false => purpose_in(file.parent(), is_new),
    }
}

fn no_room(reason: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::StorageFull, reason)
}

impl VolumeDisk {
    fn run_change<T>(
        &self,
        (operation, path): (&'static str, &Path),
        purpose: Purpose,
        bytes: usize,
        run: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        let floor = self.0.floor(purpose) as u64;
        let backed = || self.0.reserve.retry_from_reserve(bytes as u64, floor, run);
        self.0.timing.time(operation, purpose, path, backed)
    }

    /// Asks the file system, since the estimate may have been run down by commits that took far less.
    fn room_for_temporary_files(&self) -> io::Result<i64> {
        let spare = self.0.reserve.usage()?.available() - self.0.space().owed as i64;
        Ok(spare - self.0.floor(Purpose::Temporary))
    }

    fn allow_extension(&self, bytes: u64, purpose: Purpose) -> io::Result<()> {
        match purpose {
            Purpose::Temporary if !self.0.try_take(bytes, purpose) => {
                if self.room_for_temporary_files()? < bytes as i64 {
                    return Err(no_room("what is left is kept for deleting data"));
                }
                self.0.spare.fetch_sub(bytes as i64, Relaxed);
                Ok(())
            }
            // Half a checkpoint purges no log, and would only take the space that a `DELETE` needs.
            Purpose::Checkpoint if !self.0.can_checkpoint() => {
                Err(no_room("there is no room for all that has been committed"))
            }
            _ => Ok(()),
        }
    }

    fn wrap(&self, file: Box<dyn File>, path: &Path, purpose: Purpose, end: u64) -> Box<dyn File> {
        Box::new(VolumeFile {
            file,
            disk: VolumeDisk(self.0.clone()),
            path: path.to_owned(),
            purpose,
            end: end.into(),
        })
    }

    /// A change to the list of files in `path`'s folder.
    fn change<T>(
        &self,
        operation: &'static str,
        path: &Path,
        run: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        let purpose = match purpose_of(path, false) {
            Purpose::Log => Purpose::Log,
            _ => Purpose::Record,
        };
        self.run_change((operation, path), purpose, BLOCK, run)
    }
}

impl Disk for VolumeDisk {
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        let file = self.change("create", path, || self.0.disk.create(path))?;
        Ok(self.wrap(file, path, purpose_of(path, true), 0))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        let file = self.0.disk.open(path)?;
        let end = file.size()?;
        Ok(self.wrap(file, path, purpose_of(path, false), end))
    }

    fn scratch(&self, folder: &Path) -> io::Result<Box<dyn File>> {
        let volume = &self.0;
        let in_memory = volume.scratch_in_memory.load(Relaxed);
        if self.room_for_temporary_files()? < volume.scratch_limit as i64 - in_memory as i64 {
            return Ok(Box::new(MemoryFile {
                file: memory_file()?,
                volume: volume.clone(),
                end: AtomicU64::new(0),
            }));
        }
        let create = || self.0.disk.scratch(folder);
        let file = self.run_change(("create", folder), Purpose::Temporary, BLOCK, create)?;
        Ok(self.wrap(file, folder, Purpose::Temporary, 0))
    }

    fn exists(&self, path: &Path) -> io::Result<bool> {
        self.0.disk.exists(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.change("rename", to, || self.0.disk.rename(from, to))
    }

    fn hard_link(&self, original: &Path, link: &Path) -> io::Result<()> {
        self.change("link", link, || self.0.disk.hard_link(original, link))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        // A removal counts as unhurried work, because no commit waits for it and a large file can take long.
        let remove = || self.0.disk.remove(path);
        self.run_change(("remove", path), Purpose::Temporary, BLOCK, remove)
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        self.0.disk.list(folder)
    }

    fn capacity(&self, folder: &Path) -> io::Result<Capacity> {
        self.0.disk.capacity(folder)
    }

    fn preallocate(&self, path: &Path, size: u64) -> io::Result<()> {
        self.0.disk.preallocate(path, size)
    }

    fn create_folder(&self, folder: &Path) -> io::Result<()> {
        self.change("create", folder, || self.0.disk.create_folder(folder))
    }

    fn sync_folder(&self, folder: &Path) -> io::Result<()> {
        let purpose = purpose_in(Some(folder), false);
        (self.0.timing).time(SYNC, purpose, folder, || self.0.disk.sync_folder(folder))
    }
}

impl File for VolumeFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.file.read_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let disk = &self.disk;
        let end = offset + bytes.len() as u64;
        if end > self.end.load(Relaxed) {
            disk.allow_extension(bytes.len() as u64, self.purpose)?;
        }
        let write = || self.file.write_at(bytes, offset);
        disk.run_change(("write", &self.path), self.purpose, bytes.len(), write)?;
        self.end.fetch_max(end, Relaxed);
        Ok(())
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.end.fetch_min(size, Relaxed);
        let resize = || self.file.resize(size);
        self.disk
            .run_change(("resize", &self.path), self.purpose, BLOCK, resize)
    }

    /// A sync is never retried, since a second one can succeed with the data lost (invariant 8).
    fn sync(&self) -> io::Result<()> {
        (self.disk.0.timing).time(SYNC, self.purpose, &self.path, || self.file.sync())?;
        // A removed file can still be written and synced, but no restart would find it.
        if self.purpose == Purpose::Log && is_unlinked(self.os_file().as_fd()) {
            return Err(io::Error::new(
                io::ErrorKind::NotFound,
                "it was removed while in use",
            ));
        }
        Ok(())
    }

    fn os_file(&self) -> &std::fs::File {
        self.file.os_file()
    }

    fn bypass_cache(&self) {
        self.file.bypass_cache();
    }
}

impl File for MemoryFile {
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let end = offset + bytes.len() as u64;
        let more = end.saturating_sub(self.end.fetch_max(end, Relaxed));
        let used = self.volume.scratch_in_memory.fetch_add(more, Relaxed) + more;
        if more > 0 && used > self.volume.scratch_limit {
            self.end.fetch_sub(more, Relaxed);
            self.volume.scratch_in_memory.fetch_sub(more, Relaxed);
            return Err(no_room(
                "it fits neither on the volume nor in memory; do the work in smaller parts",
            ));
        }
        self.file.write_at(bytes, offset)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.file.resize(size)?;
        let less = self.end.fetch_min(size, Relaxed).saturating_sub(size);
        self.volume.scratch_in_memory.fetch_sub(less, Relaxed);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    fn os_file(&self) -> &std::fs::File {
        self.file.os_file()
    }
}

impl Drop for MemoryFile {
    fn drop(&mut self) {
        (self.volume.scratch_in_memory).fetch_sub(*self.end.get_mut(), Relaxed);
    }
}
