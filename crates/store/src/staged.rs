//! A whole file that is about to become a database, or to replace one's pages. It bypasses the log and
//! the page budget, so it may have any size.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crate::base_file::{BaseFile, map_with_room, staged_name};
use crate::folder::Folder;
use crate::manifest::DatabaseRecord;
use crate::page_hashes::complete;
use crate::pages::Inode;
use crate::shard::Shared;
use crate::state::{is_page_size, page_hash};
use crate::{CopyId, FileId, Handle, Mapping, Result, State};

const READ_SIZE: usize = 1 << 20;

/// A file in `staging/` that holds no descriptor, since a restore may have more databases than it may have open
/// files. The file is removed when this is dropped.
pub(crate) struct ClosedFile {
    shared: Arc<Shared>,
    id: FileId,
    is_kept: bool,
}

impl ClosedFile {
    pub fn open(&self) -> Result<Handle> {
        self.shared.staging.open(&staged_name(self.id))
    }

    pub fn path(&self) -> PathBuf {
        self.shared.staging.path_of(&staged_name(self.id))
    }

    pub fn reopen(self) -> Result<StagedFile> {
        Ok(StagedFile {
            file: self.open()?,
            name: self,
            hashes: OnceLock::new(),
        })
    }

    /// Leaves the file in place, for a log entry or a manifest to name.
    fn keep(mut self) -> FileId {
        self.is_kept = true;
        self.id
    }
}

impl Drop for ClosedFile {
    fn drop(&mut self) {
        if !self.is_kept {
            remove_staged(&self.shared, self.id);
        }
    }
}

/// A failure is ignored, since the next start removes whatever stays behind in `staging/`.
pub(crate) fn remove_staged(shared: &Shared, id: FileId) {
    let _ = shared.staging.remove(&staged_name(id));
}

/// An open file in `staging/`, which is removed when this is dropped.
pub struct StagedFile {
    name: ClosedFile,
    file: Handle,
    hashes: OnceLock<Vec<u64>>,
}

/// A staged file that is synced and measured.
pub struct SealedFile {
    staged: StagedFile,
    pub(crate) state: State,
    hashes: Vec<u64>,
    inode: Inode,
}

impl StagedFile {
    pub(crate) fn create(shared: &Arc<Shared>) -> Result<Self> {
        Self::with_id(shared, shared.new_id())
    }

    pub(crate) fn with_id(shared: &Arc<Shared>, id: FileId) -> Result<Self> {
        Ok(Self {
            file: shared.staging.create(&staged_name(id))?,
            name: ClosedFile {
                shared: shared.clone(),
                id,
                is_kept: false,
            },
            hashes: OnceLock::new(),
        })
    }

    pub(crate) fn id(&self) -> FileId {
        self.name.id
    }

    pub(crate) fn close(self) -> ClosedFile {
        self.name
    }

    pub fn file(&self) -> &Handle {
        &self.file
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Reads and syncs the whole file, which takes time in proportion to its size.
    pub fn seal(self, page_size: u32) -> Result<SealedFile> {
        let (state, hashes) = measure(&self.file, page_size)?;
        self.file.sync()?;
        self.name.shared.staging.sync()?;
        SealedFile::new(self, state, hashes)
    }

    /// Returns the hashes of the pages. The file must not be written to afterwards.
    pub(crate) fn hashes(&self, state: &State) -> &[u64] {
        (self.hashes).get_or_init(|| complete(&self.file, state, |_| None))
    }

    /// Moves the file out of `staging/`, and opens it in its new place.
    pub(crate) fn rename(self, folder: &Folder, name: &str) -> Result<Handle> {
        let staging = &self.name.shared.staging;
        staging.rename(&staged_name(self.id()), folder, name)?;
        self.name.keep();
        folder.open(name)
    }
}

impl SealedFile {
    fn new(staged: StagedFile, state: State, hashes: Vec<u64>) -> Result<Self> {
        let inode = staged.file.inode()?;
        Ok(Self {
            staged,
            state,
            hashes,
            inode,
        })
    }

    /// Makes an empty file without a sync, so that many new databases share the log's one sync. Recovery makes the file
    /// again until a manifest names it.
    pub(crate) fn empty(shared: &Arc<Shared>, id: FileId) -> Result<Self> {
        let staged = StagedFile::with_id(shared, id)?;
        Self::new(staged, State::default(), Vec::new())
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn file(&self) -> &Handle {
        &self.staged.file
    }

    /// Maps the file, unless it has no pages.
    pub(crate) fn map(&self) -> Result<Option<Arc<Mapping>>> {
        let size = self.state.file_size();
        (size > 0)
            .then(|| map_with_room(self.file(), size))
            .transpose()
    }

    /// Describes the file as a database's base file. It is still removed on drop, unless it is kept.
    pub(crate) fn base_file(&self, database: CopyId, name: &str) -> Arc<BaseFile> {
        let record = DatabaseRecord::new(database, name, self.staged.id(), self.state);
        BaseFile::measured(&self.staged.name.shared, &record, self.inode, &self.hashes)
    }

    /// Hands the file over to the log or a manifest, and returns its id and the hashes of its pages.
    pub(crate) fn keep(self) -> (FileId, Vec<u64>) {
        (self.staged.name.keep(), self.hashes)
    }
}

/// Reads a file of whole pages, and returns its state and the hash of each page.
pub(crate) fn measure(file: &Handle, page_size: u32) -> Result<(State, Vec<u64>)> {
    let size = file.size()?;
    let mut state = State::default();
    let mut hashes = Vec::new();
    if size == 0 {
        return Ok((state, hashes));
    }
    let is_whole = is_page_size(page_size as usize) && size % u64::from(page_size) == 0;
    if !is_whole || size / u64::from(page_size) > u32::MAX.into() {
        return Err(file.damaged(size, format!("it is not made of {page_size}-byte pages")));
    }
    state.page_size = page_size;
    let mut buffer = vec![0; READ_SIZE.min(size as usize)];
    for offset in (0..size).step_by(READ_SIZE) {
        let pages = &mut buffer[..READ_SIZE.min((size - offset) as usize)];
        file.read_at(pages, offset)?;
        for page in pages.chunks(page_size as usize) {
            state.page_count += 1;
            let hash = page_hash(state.page_count, page);
            state.checksum ^= hash;
            hashes.push(hash);
            if state.page_count == 1 {
                state.first_page_hash = hash;
            }
        }
    }
    Ok((state, hashes))
}
