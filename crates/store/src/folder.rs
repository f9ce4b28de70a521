//! Folders and files on a [`Disk`], with errors that say what failed and where.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;

use crate::disk::{BLOCK, Disk, File, OsDisk};
use crate::pages::{FileLock, Inode};
use crate::{Error, Mapping, Result};

pub(crate) fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io {
        action,
        path: path.to_owned(),
        cause: Arc::new(cause),
    }
}

/// Replaces a small file in `folder` atomically and durably.
pub fn replace_file(folder: &Path, name: &str, bytes: &[u8]) -> Result<()> {
    Folder::new(Arc::new(OsDisk), folder).replace(name, bytes)
}

#[derive(Clone)]
pub(crate) struct Folder {
    disk: Arc<dyn Disk>,
    path: Arc<Path>,
}

impl Folder {
    pub fn new(disk: Arc<dyn Disk>, path: &Path) -> Self {
        let path = path.into();
        Self { disk, path }
    }

    /// Returns the named folder inside this one, which is durably made if it is missing.
    pub fn child(&self, name: &str) -> Result<Self> {
        let path = self.path_of(name);
        if !self.contains(name)? {
            let created = self.disk.create_folder(&path);
            created.map_err(failed("create", &path))?;
        }
        // An existing folder is synced too, because an earlier start may have died before this sync.
        self.sync()?;
        Ok(Self::new(self.disk.clone(), &path))
    }

    /// Makes the folder if it has been removed, and returns whether it had.
    pub fn recreate(&self) -> Result<bool> {
        let Self { disk, path } = self;
        let is_there = disk.exists(path).map_err(failed("look for", path))?;
        if let (false, Some(parent)) = (is_there, path.parent()) {
            disk.create_folder(path).map_err(failed("create", path))?;
            disk.sync_folder(parent).map_err(failed("create", path))?;
        }
        Ok(!is_there)
    }

    pub fn disk(&self) -> Arc<dyn Disk> {
        self.disk.clone()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn path_of(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub fn create(&self, name: &str) -> Result<Handle> {
        let path = self.path_of(name);
        let file = self.disk.create(&path).map_err(failed("create", &path))?;
        Ok(Handle { file, path })
    }

    pub fn open(&self, name: &str) -> Result<Handle> {
        let path = self.path_of(name);
        let file = self.disk.open(&path).map_err(failed("open", &path))?;
        Ok(Handle { file, path })
    }

    pub fn scratch(&self) -> Result<Handle> {
        let path = self.path_of("(temporary file)");
        let file = self.disk.scratch(&self.path);
        let file = file.map_err(failed("create", &path))?;
        Ok(Handle { file, path })
    }

    pub fn contains(&self, name: &str) -> Result<bool> {
        let path = self.path_of(name);
        self.disk.exists(&path).map_err(failed("look for", &path))
    }

    pub fn rename(&self, name: &str, destination: &Folder, new_name: &str) -> Result<()> {
        let path = self.path_of(name);
        let renamed = self.disk.rename(&path, &destination.path_of(new_name));
        renamed.map_err(failed("rename", &path))
    }

    /// A file that is already gone is no error.
    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.path_of(name);
        match self.disk.remove(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.map_err(failed("remove", &path)),
        }
    }

    /// Replaces a small file atomically and durably.
    pub fn replace(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let temporary_name = format!("{name}.new");
        let temporary = self.create(&temporary_name)?;
        temporary.write_at(bytes, 0)?;
        temporary.sync()?;
        self.rename(&temporary_name, self, name)?;
        self.sync()
    }

    /// Returns the names in the folder, sorted.
    pub fn list(&self) -> Result<Vec<String>> {
        let names = self.disk.list(&self.path);
        let mut names = names.map_err(failed("list", &self.path))?;
        names.sort();
        Ok(names)
    }

    pub fn sync(&self) -> Result<()> {
        let synced = self.disk.sync_folder(&self.path);
        synced.map_err(failed("sync", &self.path))
    }
}

/// An open file, which knows its path for the sake of error messages.
pub struct Handle {
    file: Box<dyn File>,
    path: PathBuf,
}

impl Handle {
    /// Writes pages by their numbers, neighbours together. Returns the offset at which the last one ends.
    pub(crate) fn write_pages(
        &self,
        pages: impl Iterator<Item = (u32, impl AsRef<[u8]>)>,
    ) -> Result<u64> {
        const MAX_RUN: usize = 256 << 10;
        let mut start = 0;
        let mut run = Vec::new();
        for (number, page) in pages {
            let page = page.as_ref();
            let offset = crate::state::page_offset(number, page.len() as u32);
            if !run.is_empty() && (offset != start + run.len() as u64 || run.len() >= MAX_RUN) {
                self.write_at(&run, start)?;
                run.clear();
            }
            if run.is_empty() {
                start = offset;
            }
            run.extend_from_slice(page);
        }
        if !run.is_empty() {
            self.write_at(&run, start)?;
        }
        Ok(start + run.len() as u64)
    }

    /// Fills `buffer`, with zeros for what lies past the end of the file.
    pub fn read_at(&self, mut buffer: &mut [u8], mut offset: u64) -> Result<()> {
        while !buffer.is_empty() {
            let read = self.file.read_at(buffer, offset);
            let count = read.map_err(failed("read", &self.path))?;
            if count == 0 {
                buffer.fill(0);
                break;
            }
            buffer = &mut buffer[count..];
            offset += count as u64;
        }
        Ok(())
    }

    /// Reads like [`Handle::read_at`], and fills each piece of `unit` bytes that cannot be read with zeros. Returns
    /// the offset of the last such piece.
    pub(crate) fn read_or_zero(&self, buffer: &mut [u8], offset: u64, unit: usize) -> Option<u64> {
        let mut unreadable = None;
        if self.read_at(buffer, offset).is_err() {
            for (offset, piece) in (offset..).step_by(unit).zip(buffer.chunks_mut(unit)) {
                if self.read_at(piece, offset).is_err() {
                    piece.fill(0);
                    unreadable = Some(offset);
                }
            }
        }
        unreadable
    }

    /// Reads `range` from the disk itself, since the kernel's cache would hide what a restart will find. From then on,
    /// the handle can be read in no other way.
    pub(crate) fn read_uncached(&self, range: Range<u64>) -> Result<Bytes> {
        self.file.bypass_cache();
        let skipped = range.start as usize % BLOCK;
        let first_block = range.start - skipped as u64;
        let needed = (range.end - first_block) as usize;
        let mut buffer = vec![0; needed.next_multiple_of(BLOCK) + BLOCK];
        let start = buffer.as_ptr().align_offset(BLOCK);
        let blocks = &mut buffer[start..][..needed.next_multiple_of(BLOCK)];
        let mut count = 0;
        while count < needed {
            let offset = first_block + count as u64;
            let read = match self.file.read_at(&mut blocks[count..], offset) {
                Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
                read => read,
            };
            count += read.map_err(failed("read", &self.path))?;
        }
        Ok(Bytes::from(buffer).slice(start + skipped..start + needed))
    }

    pub(crate) fn inode(&self) -> Result<Inode> {
        Inode::of(self.file.os_file()).map_err(failed("examine", &self.path))
    }

    pub(crate) fn lock(&self) -> Result<Option<FileLock>> {
        FileLock::take(self.file.os_file().as_fd()).map_err(failed("lock", &self.path))
    }

    /// Copies a file that may have no name any more. Returns false if it is neither locked nor mapped.
    pub(crate) fn fill_from(
        &self,
        inode: Inode,
        size: u64,
        kept: Option<&Mapping>,
    ) -> Result<bool> {
        let write = |bytes: &[u8], offset| self.file.write_at(bytes, offset);
        let copied = Mapping::read_file(inode, size as usize, kept, write);
        copied.map_err(failed("write", &self.path))
    }

    pub(crate) fn redirect_mappings(&self, old: Inode) -> Result<()> {
        Mapping::redirect(old, self.file.os_file().as_fd()).map_err(failed("map", &self.path))
    }

    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        let written = self.file.write_at(bytes, offset);
        written.map_err(failed("write", &self.path))
    }

    pub fn size(&self) -> Result<u64> {
        self.file.size().map_err(failed("measure", &self.path))
    }

    pub fn resize(&self, size: u64) -> Result<()> {
        self.file.resize(size).map_err(failed("resize", &self.path))
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync().map_err(failed("sync", &self.path))
    }

    pub(crate) fn map(&self, capacity: usize) -> Result<Mapping> {
        Mapping::of_file(self.file.os_file(), capacity).map_err(failed("map", &self.path))
    }

    pub(crate) fn read_all(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.size()? as usize];
        self.read_at(&mut bytes, 0)?;
        Ok(bytes)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn damaged(&self, offset: u64, problem: impl Into<String>) -> Error {
        Error::damaged(&self.path, offset, problem)
    }
}
