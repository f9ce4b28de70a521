//! All that a reader needs to see one commit.

use std::sync::Arc;

use crate::base_file::BaseFile;
use crate::pages::{PageTable, Pins};
use crate::{CommitNumber, Error, Mapping, Ownership, Result, State};

/// The database as of one commit: its size, and where each of its pages is.
///
/// A view never changes once it is shared. Each commit group makes a new one.
#[derive(Clone)]
pub(crate) struct CommitView {
    pub commit: CommitNumber,
    pub page_size: u32,
    pub page_count: u32,
    pub file: Arc<BaseFile>,
    pub table: Arc<PageTable>,
    /// The mapping has room for `page_count` pages, whatever the file's size now. An idle database has none.
    pub mapping: Option<Arc<Mapping>>,
    pub is_dropped: bool,
    pub ownership: Ownership,
}

impl CommitView {
    /// The view of a base file that has no page versions over it.
    pub fn of_file(file: &Arc<BaseFile>, state: &State, pins: &Arc<Pins>) -> Self {
        Self {
            commit: state.commit,
            page_size: state.page_size,
            page_count: state.page_count,
            file: file.clone(),
            table: PageTable::new(pins.clone()),
            mapping: None,
            is_dropped: false,
            ownership: state.ownership,
        }
    }

    /// The view of the commit that drops the database after this one.
    pub fn after_drop(&self, pins: &Arc<Pins>) -> Self {
        Self {
            commit: self.commit + 1,
            is_dropped: true,
            ownership: self.ownership,
            ..Self::of_file(&self.file, &State::default(), pins)
        }
    }

    pub fn file_size(&self) -> u64 {
        u64::from(self.page_size) * u64::from(self.page_count)
    }

    /// Fails unless the database exists, and is in `ownership` if one is given (invariant 10).
    #[inline]
    pub fn check(&self, ownership: Option<Ownership>, name: &str) -> Result<()> {
        match ownership {
            Some(wanted) if wanted != self.ownership => Err(Error::Moved),
            _ if self.is_dropped => Err(Error::Dropped(name.to_owned())),
            _ => Ok(()),
        }
    }
}
