//! The ordinary SQLite file under a database's versions.
//!
//! Every base file starts out in `staging/` under its id, and moves to `databases/NAME.db` once a synced
//! manifest names it (invariant 7). So if a file with the id is staged, that is the one.
//!
//! If its name is removed, given to another file, or cannot be opened, the file is written again from what can
//! still be read of it. That may be nothing, and its pages then count as damaged like any others.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use dolerite_platform::files::is_file_fault;
use parking_lot::{Mutex, MutexGuard};

use crate::folder::{Folder, failed};
use crate::page_hashes::{PageHashes, PageSet};
use crate::pages::{FileLock, Inode, OVERREAD};
use crate::shard::Shared;
use crate::{Error, FileId, Handle, Mapping, Result, StagedFile, State};

/// Mappings are made large, because address space is cheap and a new mapping has to fault every page in again.
const MIN_CAPACITY: usize = 16 << 20;
const CAPACITY_GROWTH: usize = 4;

/// This suffix marks a foreign file that was moved out of a base file's way.
const DISPLACED: &str = ".displaced-";

pub(crate) struct BaseFile {
    pub id: FileId,
    /// How much of the file may be read through a mapping.
    size: AtomicU64,
    pub hashes: PageHashes,
    /// Pages that were found not to match their hashes, and have not been written since.
    pub damaged: PageSet,
    /// Whether the versions over this file may include damaged ones.
    pub has_damaged_versions: AtomicBool,
    /// This lock is held while the file is written to, and is taken before `location`.
    writing: Mutex<()>,
    location: Mutex<Location>,
}

#[derive(Default)]
struct Location {
    is_staged: bool,
    /// Whether the database has been dropped or has a new base file, which may take this one's name.
    is_retired: bool,
    /// The inode that the file had when it was last opened, by which a replaced file is noticed.
    inode: Option<Inode>,
    lock: Option<Arc<FileLock>>,
}

/// The open file, which nobody else writes to or replaces meanwhile.
pub(crate) struct FileWriter<'a> {
    pub handle: Handle,
    _exclusive: MutexGuard<'a, ()>,
}

pub(crate) fn staged_name(id: FileId) -> String {
    format!("{id:016x}.db")
}

pub(crate) fn database_file_name(database: &str) -> String {
    format!("{database}.db")
}

/// Whether `mapping` has room for a file of `size` bytes.
pub(crate) fn fits(mapping: &Mapping, size: u64) -> bool {
    size as usize + OVERREAD <= mapping.capacity()
}

pub(crate) fn map_with_room(file: &Handle, size: u64) -> Result<Arc<Mapping>> {
    let capacity = MIN_CAPACITY.max(CAPACITY_GROWTH * size as usize);
    Ok(Arc::new(file.map(capacity)?.guarded(file.inode()?)))
}

impl BaseFile {
    /// Describes a base file whose page hashes have yet to be loaded.
    pub fn new(id: FileId, is_staged: bool, size: u64) -> Arc<Self> {
        Arc::new(Self {
            id,
            size: AtomicU64::new(size),
            hashes: PageHashes::new(id),
            damaged: PageSet::default(),
            has_damaged_versions: AtomicBool::new(false),
            writing: Mutex::default(),
            location: Mutex::new(Location {
                is_staged,
                ..Location::default()
            }),
        })
    }

    /// Describes a staged file that has just been read whole, so that its page hashes are known.
    pub fn measured(id: FileId, inode: Inode, state: &State, hashes: &[u64]) -> Arc<Self> {
        let file = Self::new(id, true, state.file_size());
        assert!(file.hashes.accept(hashes, state), "the state is their sum");
        file.location.lock().inode = Some(inode);
        file
    }

    #[inline]
    pub fn size(&self) -> u64 {
        self.size.load(Acquire)
    }

    pub fn set_size(&self, size: u64) {
        self.size.store(size, Release);
    }

    pub fn is_staged(&self) -> bool {
        self.location.lock().is_staged
    }

    fn locate<'a>(
        &self,
        shared: &'a Shared,
        is_staged: bool,
        database: &str,
    ) -> (&'a Folder, String) {
        match is_staged {
            true => (&shared.staging, staged_name(self.id)),
            false => (&shared.databases, database_file_name(database)),
        }
    }

    pub fn path(&self, shared: &Shared, database: &str) -> PathBuf {
        let (folder, name) = self.locate(shared, self.is_staged(), database);
        folder.path_of(&name)
    }

    pub fn open(&self, shared: &Shared, database: &str) -> Result<Handle> {
        let handle = self.open_if_present(shared, database)?;
        handle.ok_or_else(|| self.missing_error(shared, &self.location.lock(), database))
    }

    fn missing_error(&self, shared: &Shared, location: &Location, database: &str) -> Error {
        let (folder, name) = self.locate(shared, location.is_staged, database);
        failed("open", &folder.path_of(&name))(io::Error::other(
            "it has just been removed, replaced or made unreadable",
        ))
    }

    fn open_if_present(&self, shared: &Shared, database: &str) -> Result<Option<Handle>> {
        let mut location = self.location.lock();
        let (folder, name) = self.locate(shared, location.is_staged, database);
        let handle = match folder.open(&name) {
            Err(Error::Io { cause, .. }) if is_file_fault(&cause) => return Ok(None),
            opened => opened?,
        };
        let inode = handle.inode()?;
        Ok((*location.inode.get_or_insert(inode) == inode).then_some(handle))
    }

    /// Opens the file, after writing it again if it is gone.
    pub fn writer(&self, shared: &Arc<Shared>, database: &str) -> Result<FileWriter<'_>> {
        let _exclusive = self.writing.lock();
        let handle = match self.open_if_present(shared, database)? {
            Some(handle) => handle,
            None => self.recreate(shared, database)?,
        };
        Ok(FileWriter { handle, _exclusive })
    }

    fn recreate(&self, shared: &Arc<Shared>, database: &str) -> Result<Handle> {
        let (lock, old_inode) = {
            let location = self.location.lock();
            if location.is_retired {
                return Err(self.missing_error(shared, &location, database));
            }
            (location.lock.clone(), location.inode)
        };
        if shared.databases.recreate()? {
            shared.watch.start(shared.databases.path());
        }
        let copy = StagedFile::create(shared)?;
        let fill = |inode| copy.file().fill_from((inode, self.size()), lock.as_deref());
        let is_filled = old_inode.map_or(Ok(false), fill)?;
        copy.file().sync()?;

        let mut location = self.location.lock();
        if location.is_retired {
            return Err(self.missing_error(shared, &location, database));
        }
        let (folder, name) = self.locate(shared, location.is_staged, database);
        let path = folder.path_of(&name);
        if folder.contains(&name)? {
            let why = folder.open(&name).map_or_else(
                |error| error.to_string(),
                |_| format!("another file has taken the place of {}", path.display()),
            );
            let aside = format!("{name}{DISPLACED}{:08x}", shared.new_id::<u64>() as u32);
            folder.rename(&name, folder, &aside)?;
            tracing::warn!("{why}; it is now called {aside}");
        }
        let handle = copy.rename(folder, &name)?;
        old_inode.map_or(Ok(()), |old| handle.redirect_mappings(old))?;
        (location.inode, location.lock) = (Some(handle.inode()?), None);
        self.set_size(handle.size()?);
        location.take_lock(&handle);
        drop(location);
        match is_filled {
            true => tracing::warn!(
                "{} was removed while in use, and has been written again",
                path.display()
            ),
            false => tracing::error!("{} is missing", path.display()),
        }
        folder.sync().map(|()| handle)
    }

    /// Whether another program had the file locked when that was last tried.
    pub fn awaits_lock(&self) -> bool {
        self.location.lock().awaits_lock()
    }

    /// Locks the file against other programs, unless it is still staged or is locked already.
    pub fn lock(&self, handle: &Handle) {
        self.location.lock().take_lock(handle);
    }

    /// Unlocks the file for good, which also lets the system free it once it is removed.
    pub fn retire(&self) {
        let mut location = self.location.lock();
        (location.is_retired, location.lock) = (true, None);
    }

    pub fn move_out_of_staging(&self, shared: &Arc<Shared>, database: &str) -> Result<()> {
        if !self.is_staged() {
            return Ok(());
        }
        let writer = self.writer(shared, database)?;
        let mut location = self.location.lock();
        let (from, to) = (staged_name(self.id), database_file_name(database));
        shared.staging.rename(&from, &shared.databases, &to)?;
        location.is_staged = false;
        location.take_lock(&writer.handle);
        Ok(())
    }
}

impl Location {
    fn awaits_lock(&self) -> bool {
        self.lock
            .as_ref()
            .is_some_and(|lock| lock.refusal.is_some())
    }

    fn take_lock(&mut self, handle: &Handle) {
        if self.is_staged || self.is_retired || self.lock.is_some() && !self.awaits_lock() {
            return;
        }
        match handle.lock() {
            Ok(lock) => {
                if let Some(refusal) = lock
                    .as_ref()
                    .and_then(|lock| lock.refusal.as_ref())
                    .filter(|_| self.lock.is_none())
                {
                    let path = handle.path().display();
                    tracing::warn!(
                        "cannot lock {path} yet: {refusal}; close any other program that has it open"
                    );
                }
                self.lock = lock.map(Arc::new).or(self.lock.take());
            }
            Err(error) => tracing::warn!("{error}"),
        }
    }
}

/// Opens the foreign files that were found in the place of a database's. A repair may find good pages in them.
pub(crate) fn open_displaced(shared: &Shared, database: &str) -> Result<Vec<Handle>> {
    let (start, names) = (
        database_file_name(database) + DISPLACED,
        shared.databases.list()?,
    );
    let own = names.iter().filter(|name| name.starts_with(&start));
    Ok(own
        .filter_map(|name| shared.databases.open(name).ok())
        .collect())
}
