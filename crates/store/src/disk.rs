//! Everything the store asks of a file system, so that tests can stand in one that fails.

use std::fs;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use dolerite_platform::files;

/// The alignment for reads that bypass the cache. No disk has larger sectors.
pub const BLOCK: usize = 4096;

/// A change to a folder's list of files is durable only after [`Disk::sync_folder`].
pub trait Disk: Send + Sync {
    /// Makes an empty file, replacing the contents of any that is there.
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>>;
    fn open(&self, path: &Path) -> io::Result<Box<dyn File>>;
    /// Makes a nameless file that is gone once dropped.
    fn scratch(&self, folder: &Path) -> io::Result<Box<dyn File>>;
    fn exists(&self, path: &Path) -> io::Result<bool>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn hard_link(&self, original: &Path, link: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    fn list(&self, folder: &Path) -> io::Result<Vec<String>>;
    /// Makes one folder inside an existing one.
    fn create_folder(&self, folder: &Path) -> io::Result<()>;
    fn sync_folder(&self, folder: &Path) -> io::Result<()>;
    /// Measures the file system that holds `folder`.
    fn capacity(&self, folder: &Path) -> io::Result<Capacity>;
    /// Makes the file at `path`, which is created if need be, occupy `size` bytes of the disk.
    fn preallocate(&self, path: &Path, size: u64) -> io::Result<()>;
}

/// A file system's size and free space, in bytes.
pub struct Capacity {
    pub total: u64,
    pub free: u64,
}

/// Writes and size changes are durable only after [`File::sync`].
pub trait File: Send + Sync {
    /// The operating system's file behind this one, for reads, locks and mappings, which change nothing on the disk.
    fn os_file(&self) -> &fs::File;
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    fn resize(&self, size: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;

    /// Returns how many bytes were read, which is 0 only at the end of the file.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        FileExt::read_at(self.os_file(), buffer, offset)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.os_file().metadata()?.len())
    }

    /// Makes reads come from the disk itself, where the file system can. Their buffers, offsets and lengths
    /// must then be multiples of [`BLOCK`].
    fn bypass_cache(&self) {
        // A file system that refuses, such as tmpfs, has nothing behind its cache.
        let _ = files::bypass_cache(self.os_file());
    }
}

/// The operating system's file system.
pub struct OsDisk;

fn read_write() -> fs::OpenOptions {
    let mut options = fs::File::options();
    options.read(true).write(true);
    options
}

impl Disk for OsDisk {
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        let file = read_write().create(true).truncate(true).open(path)?;
        Ok(Box::new(file))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(read_write().open(path)?))
    }

    fn scratch(&self, folder: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(tempfile::tempfile_in(folder)?))
    }

    fn exists(&self, path: &Path) -> io::Result<bool> {
        // `fs::exists` would follow a link, and so miss a broken one.
        match fs::symlink_metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            found => found.map(|_| true),
        }
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn hard_link(&self, original: &Path, link: &Path) -> io::Result<()> {
        fs::hard_link(original, link)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        fs::read_dir(folder)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn create_folder(&self, folder: &Path) -> io::Result<()> {
        fs::create_dir(folder)
    }

    fn sync_folder(&self, folder: &Path) -> io::Result<()> {
        fs::File::open(folder)?.sync_all()
    }

    fn capacity(&self, folder: &Path) -> io::Result<Capacity> {
        /// The size of a file system that states none.
        const UNLIMITED: u64 = 1 << 60;
        let found = rustix::fs::statvfs(folder)?;
        let bytes = |blocks: u64| match found.f_blocks {
            0 => UNLIMITED,
            _ => blocks.saturating_mul(found.f_frsize).min(UNLIMITED),
        };
        Ok(Capacity {
            total: bytes(found.f_blocks),
            free: bytes(found.f_bavail),
        })
    }

    fn preallocate(&self, path: &Path, size: u64) -> io::Result<()> {
        files::preallocate(&read_write().create(true).truncate(false).open(path)?, size)
    }
}

impl File for fs::File {
    fn os_file(&self) -> &fs::File {
        self
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn resize(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }
}
