//! A staged file that holds no descriptor, since a restore may have more databases than it may have open files.

use std::path::PathBuf;
use std::sync::Arc;

use crate::base_file::staged_name;
use crate::shard::Shared;
use crate::{FileId, Handle, Result, StagedFile};

/// Removed when dropped.
pub(super) struct ClosedFile {
    shared: Arc<Shared>,
    id: FileId,
    is_kept: bool,
}

impl ClosedFile {
    pub fn new(shared: &Arc<Shared>, file: StagedFile) -> Self {
        Self {
            shared: shared.clone(),
            id: file.close(),
            is_kept: false,
        }
    }

    pub fn open(&self) -> Result<Handle> {
        self.shared.staging.open(&staged_name(self.id))
    }

    pub fn path(&self) -> PathBuf {
        self.shared.staging.path_of(&staged_name(self.id))
    }

    pub fn into_staged(mut self) -> Result<StagedFile> {
        let staged = StagedFile::reopen(&self.shared, self.id)?;
        self.is_kept = true;
        Ok(staged)
    }
}

impl Drop for ClosedFile {
    fn drop(&mut self) {
        if !self.is_kept {
            // Whatever stays behind is removed at the next start.
            let _ = self.shared.staging.remove(&staged_name(self.id));
        }
    }
}
