//! A whole file that is about to become a database, or to replace one's pages. It bypasses the log and
//! the page budget, so it may have any size.

use std::path::Path;
use std::sync::Arc;

use crate::base_file::{map_with_room, staged_name};
use crate::shard::Shared;
use crate::state::{is_page_size, page_hash};
use crate::{Handle, Mapping, Result, State};

const READ_SIZE: usize = 1 << 20;

/// Removed when dropped.
pub struct StagedFile {
    shared: Arc<Shared>,
    pub(crate) id: u64,
    file: Handle,
    is_kept: bool,
}

/// A staged file that is synced and measured.
pub struct SealedFile {
    staged: StagedFile,
    pub(crate) state: State,
}

impl StagedFile {
    pub(crate) fn create(shared: &Arc<Shared>) -> Result<Self> {
        Self::with_id(shared, shared.new_id())
    }

    pub(crate) fn with_id(shared: &Arc<Shared>, id: u64) -> Result<Self> {
        Ok(Self {
            shared: shared.clone(),
            id,
            file: shared.staging.create(&staged_name(id))?,
            is_kept: false,
        })
    }

    pub fn file(&self) -> &Handle {
        &self.file
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Reads and syncs the whole file, which takes time in proportion to its size.
    pub fn seal(self, page_size: u32) -> Result<SealedFile> {
        let state = measure(&self.file, page_size)?;
        self.file.sync()?;
        self.shared.staging.sync()?;
        let staged = self;
        Ok(SealedFile { staged, state })
    }
}

impl SealedFile {
    /// It is not synced, so that many new databases share the log's one sync. Recovery makes it again
    /// until a manifest names it.
    pub(crate) fn empty(shared: &Arc<Shared>, id: u64) -> Result<Self> {
        let (staged, state) = (StagedFile::with_id(shared, id)?, State::default());
        Ok(Self { staged, state })
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn file(&self) -> &Handle {
        &self.staged.file
    }

    /// `None` if there are no pages to read.
    pub(crate) fn map(&self) -> Result<Option<Arc<Mapping>>> {
        let size = self.state.file_size();
        (size > 0)
            .then(|| map_with_room(self.file(), size))
            .transpose()
    }

    /// Hands the file over to the log, and returns its id.
    pub(crate) fn keep(mut self) -> u64 {
        self.staged.is_kept = true;
        self.staged.id
    }
}

impl Drop for StagedFile {
    fn drop(&mut self) {
        if !self.is_kept {
            // Whatever stays behind is removed at the next start.
            let _ = self.shared.staging.remove(&staged_name(self.id));
        }
    }
}

/// The size and hashes of a file of whole pages.
pub(crate) fn measure(file: &Handle, page_size: u32) -> Result<State> {
    let size = file.size()?;
    let mut state = State::default();
    if size == 0 {
        return Ok(state);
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
            if state.page_count == 1 {
                state.first_page_hash = hash;
            }
        }
    }
    Ok(state)
}
