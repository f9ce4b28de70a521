//! The ordinary SQLite file under a database's page versions, and the damage that is known in it.
//!
//! Every base file starts out in `staging/` under its id, and moves to `databases/NAME.db` once a synced
//! manifest names it (invariant 7). So if a file with the id is staged, that is the one.
//!
//! If its name is removed, given to another file, or cannot be opened, the file is written again from what can
//! still be read of it. That may be nothing, and its pages then count as damaged like any others.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use dolerite_platform::files::is_file_fault;
use parking_lot::{Mutex, MutexGuard};

use crate::folder::{Folder, failed};
use crate::manifest::DatabaseRecord;
use crate::page_hashes::{PageHashes, PageSet};
use crate::pages::{FileLock, Inode, OVERREAD};
use crate::shard::Shared;
use crate::{CopyId, Damage, Error, FileId, Handle, Mapping, Result, StagedFile, State};

/// Mappings are made large, because address space is cheap and a new mapping has to fault every page in again.
const MIN_CAPACITY: usize = 16 << 20;
const CAPACITY_GROWTH: usize = 4;

/// This suffix marks a foreign file that was moved out of a base file's way.
const DISPLACED: &str = ".displaced-";

pub(crate) struct BaseFile {
    pub id: FileId,
    pub hashes: PageHashes,
    pub shared: Arc<Shared>,
    pub database: CopyId,
    pub database_name: String,
    /// How much of the file may be read through a mapping.
    size: AtomicU64,
    /// The pages that were found not to match their hashes, and have not been written since.
    damaged: PageSet,
    has_damaged_versions: AtomicBool,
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
    file: &'a BaseFile,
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

/// Finding and opening the file.
impl BaseFile {
    /// Describes a base file whose page hashes have yet to be loaded.
    pub fn new(shared: &Arc<Shared>, record: &DatabaseRecord, is_staged: bool) -> Arc<Self> {
        Arc::new(Self {
            id: record.file,
            hashes: PageHashes::new(record.file),
            shared: shared.clone(),
            database: record.id,
            database_name: record.name.clone(),
            size: AtomicU64::new(record.checkpointed.file_size()),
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
    pub fn measured(
        shared: &Arc<Shared>,
        record: &DatabaseRecord,
        inode: Inode,
        hashes: &[u64],
    ) -> Arc<Self> {
        let file = Self::new(shared, record, true);
        let adds_up = file.hashes.accept(hashes, &record.checkpointed);
        assert!(adds_up, "invariant 11: hashes add up to the checksum");
        file.location.lock().inode = Some(inode);
        file
    }

    pub fn record(&self, checkpointed: State) -> DatabaseRecord {
        DatabaseRecord::new(self.database, &self.database_name, self.id, checkpointed)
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

    fn locate(&self, is_staged: bool) -> (&Folder, String) {
        if is_staged {
            return (&self.shared.staging, staged_name(self.id));
        }
        let name = database_file_name(&self.database_name);
        (&self.shared.databases, name)
    }

    pub fn path(&self) -> PathBuf {
        let (folder, name) = self.locate(self.is_staged());
        folder.path_of(&name)
    }

    pub fn open(&self) -> Result<Handle> {
        self.open_if_present()?.ok_or_else(|| self.missing_error())
    }

    fn missing_error(&self) -> Error {
        let cause = io::Error::other("it has just been removed, replaced or made unreadable");
        failed("open", &self.path())(cause)
    }

    fn open_if_present(&self) -> Result<Option<Handle>> {
        let mut location = self.location.lock();
        let (folder, name) = self.locate(location.is_staged);
        let handle = match folder.open(&name) {
            Err(Error::Io { cause, .. }) if is_file_fault(&cause) => return Ok(None),
            opened => opened?,
        };
        let inode = handle.inode()?;
        Ok((*location.inode.get_or_insert(inode) == inode).then_some(handle))
    }

    /// Opens the file for writing, after writing it again if it is gone.
    pub fn writer(&self) -> Result<FileWriter<'_>> {
        let _exclusive = self.writing.lock();
        let handle = match self.open_if_present()? {
            Some(handle) => handle,
            None => self.recreate()?.ok_or_else(|| self.missing_error())?,
        };
        Ok(FileWriter {
            handle,
            file: self,
            _exclusive,
        })
    }

    /// Returns `None` if the file is retired, since its name may now be another file's.
    fn recreate(&self) -> Result<Option<Handle>> {
        let (lock, old_inode) = match &*self.location.lock() {
            location if location.is_retired => return Ok(None),
            location => (location.lock.clone(), location.inode),
        };
        let shared = &self.shared;
        if shared.databases.recreate()? {
            shared.watch.start(shared.databases.path());
        }
        let copy = StagedFile::create(shared)?;
        let kept = lock.as_ref().map(|lock| &lock.mapping);
        let is_filled = match old_inode {
            Some(inode) => copy.file().fill_from(inode, self.size(), kept)?,
            None => false,
        };
        copy.file().sync()?;

        let mut location = self.location.lock();
        if location.is_retired {
            return Ok(None);
        }
        let (folder, name) = self.locate(location.is_staged);
        let path = folder.path_of(&name).display().to_string();
        if folder.contains(&name)? {
            let why = match folder.open(&name) {
                Ok(_) => format!("another file has taken the place of {path}"),
                Err(error) => error.to_string(),
            };
            let aside = format!("{name}{DISPLACED}{:08x}", shared.new_id::<u64>() as u32);
            folder.rename(&name, folder, &aside)?;
            tracing::warn!("{why}; it is now called {aside}");
        }
        let handle = copy.rename(folder, &name)?;
        if let Some(old_inode) = old_inode {
            handle.redirect_mappings(old_inode)?;
        }
        location.inode = Some(handle.inode()?);
        location.lock = None;
        self.set_size(handle.size()?);
        location.take_lock(&handle);
        drop(location);
        match is_filled {
            true => tracing::warn!("{path} was removed while in use, and has been written again"),
            false => tracing::error!("{path} is missing"),
        }
        folder.sync()?;
        Ok(Some(handle))
    }

    /// Opens the foreign files that were found in this file's place. A repair may find good pages in them.
    pub fn open_displaced(&self) -> Result<Vec<Handle>> {
        let prefix = database_file_name(&self.database_name) + DISPLACED;
        let folder = &self.shared.databases;
        let mut names = folder.list()?;
        names.retain(|name| name.starts_with(&prefix));
        Ok(names.iter().flat_map(|name| folder.open(name)).collect())
    }

    /// Whether another program had the file locked when that was last tried.
    pub fn awaits_lock(&self) -> bool {
        self.location.lock().awaits_lock()
    }

    /// Unlocks the file for good, which also lets the system free it once it is removed.
    pub fn retire(&self) {
        let mut location = self.location.lock();
        location.is_retired = true;
        location.lock = None;
    }

    /// Gives the file its database's name, once a synced manifest lists it (invariant 7).
    pub fn move_out_of_staging(&self) -> Result<()> {
        if !self.is_staged() {
            return Ok(());
        }
        let writer = self.writer()?;
        let mut location = self.location.lock();
        let (from, old_name) = self.locate(true);
        let (to, new_name) = self.locate(false);
        from.rename(&old_name, to, &new_name)?;
        location.is_staged = false;
        location.take_lock(&writer.handle);
        Ok(())
    }
}

/// Damage (invariant 11).
impl BaseFile {
    #[inline]
    pub fn is_damaged(&self, page: u32) -> bool {
        self.damaged.contains(page)
    }

    pub fn has_damaged_pages(&self) -> bool {
        !self.damaged.is_empty()
    }

    /// Refuses reads of these pages until they are written again, and asks for their repair.
    pub fn mark_damaged(&self, pages: impl IntoIterator<Item = u32>) {
        let new_pages = pages.into_iter().filter(|&page| self.damaged.insert(page));
        if new_pages.count() > 0 {
            self.request_repair();
        }
    }

    /// Whether the versions over this file may include damaged ones.
    pub fn has_damaged_versions(&self) -> bool {
        self.has_damaged_versions.load(SeqCst)
    }

    /// Asks for the repair of damaged versions. Call it once they are published, so that the repair finds them.
    pub fn mark_versions_damaged(&self) {
        self.has_damaged_versions.store(true, SeqCst);
        self.request_repair();
    }

    pub fn mark_versions_good(&self) {
        self.has_damaged_versions.store(false, SeqCst);
    }

    /// Queues the database for repair, unless it no longer uses this file.
    pub fn request_repair(&self) {
        if !self.location.lock().is_retired {
            self.shared.repairs.add(self.database, &self.database_name);
        }
    }

    /// Fails if the page hashes are lost, since no page can then be told from a damaged one.
    #[inline]
    pub fn check_hashes(&self) -> Result<()> {
        match self.hashes.are_known() {
            true => Ok(()),
            false => Err(self.damage_error(None)),
        }
    }

    #[cold]
    pub fn damage_error(&self, page: Option<u32>) -> Error {
        Error::DamagedPages(Arc::new(Damage {
            path: self.path(),
            pages: page.map(|page| vec![page]),
        }))
    }
}

impl FileWriter<'_> {
    /// Locks the file against other programs, unless it is still staged or is locked already.
    pub fn lock(&self) {
        self.file.location.lock().take_lock(&self.handle);
    }

    /// Writes and syncs pages that are given in the order of their numbers.
    pub fn write_pages<'p>(&self, pages: impl Iterator<Item = (u32, &'p [u8])>) -> Result<()> {
        let end = self.handle.write_pages(pages)?;
        self.handle.sync()?;
        self.file.set_size(self.file.size().max(end));
        Ok(())
    }

    /// Lets readers read `pages` again, which have been written. Faults may have left zeros in their mappings.
    pub fn mark_good(&self, pages: &[u32]) -> Result<()> {
        self.handle.redirect_mappings(self.handle.inode()?)?;
        for &page in pages {
            self.file.damaged.remove(page);
        }
        Ok(())
    }
}

impl Location {
    fn awaits_lock(&self) -> bool {
        matches!(&self.lock, Some(lock) if lock.refusal.is_some())
    }

    fn take_lock(&mut self, handle: &Handle) {
        if self.is_staged || self.is_retired || self.lock.is_some() && !self.awaits_lock() {
            return;
        }
        match handle.lock() {
            Ok(Some(lock)) => {
                if let (Some(refusal), None) = (&lock.refusal, &self.lock) {
                    let path = handle.path().display();
                    tracing::warn!(
                        "cannot lock {path} yet: {refusal}; close any other program that has it open"
                    );
                }
                self.lock = Some(Arc::new(lock));
            }
            Ok(None) => {}
            Err(error) => tracing::warn!("{error}"),
        }
    }
}
