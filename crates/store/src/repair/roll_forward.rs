//! Brings pages that came from another copy up to this one's commit, with the deltas in the log.
//!
//! The pages may be of any commit in the range that is replayed (invariant 3), so a page that changes all the time can
//! be repaired while it does.

use std::collections::BTreeMap;

use crate::assembler::{Target, read_page_commits};
use crate::delta::Delta;
use crate::log::Hold;
use crate::replay::{self, Pages};
use crate::{CommitNumber, Database, LogIndex, Result, State};

/// A range of the log, which is kept from being purged until this is dropped.
pub(super) struct RollForward<'a> {
    database: &'a Database,
    from: LogIndex,
    _hold: Hold,
}

impl<'a> RollForward<'a> {
    /// Starts a range for pages that are fetched after this call.
    pub fn from_now(database: &'a Database) -> Self {
        Self::new(database, || database.shared.unpublished_from.get())
    }

    /// Starts a range for pages that are as old as the base file.
    pub fn from_base_file(database: &'a Database) -> Self {
        Self::new(database, || database.replay_from())
    }

    fn new(database: &'a Database, from: impl FnOnce() -> LogIndex) -> Self {
        let hold = database.shared.log.hold(LogIndex::MIN);
        let from = from();
        hold.move_to(from);
        Self {
            database,
            from,
            _hold: hold,
        }
    }

    /// Replays the commits up to `commit`, which is durable. A later call may go on to a later one.
    pub fn replay(&mut self, pages: &mut impl Pages, commit: CommitNumber) -> Result<()> {
        let shared = &self.database.shared;
        let mut next_from = shared.unpublished_from.get();
        let entries = self.from..shared.applied_end();
        let target_of = |id| (id == self.database.copy_id()).then_some(Target::Unknown);
        read_page_commits(&shared.log, entries, target_of, |index, _, fragment| {
            if fragment.state.commit <= commit {
                return replay::apply_unchecked(pages, fragment);
            }
            next_from = next_from.min(index);
            Ok(())
        })?;
        self.from = next_from;
        Ok(())
    }
}

/// A selection of pages, by their numbers.
impl Pages for BTreeMap<u32, Vec<u8>> {
    fn resize(&mut self, min_page_count: u32, state: &State) -> Result<()> {
        for (_, page) in self.range_mut(min_page_count.saturating_add(1)..) {
            *page = vec![0; state.page_size as usize];
        }
        Ok(())
    }

    fn patch(&mut self, delta: &Delta<'_>) -> Result<()> {
        if let Some(page) = self.get_mut(&delta.number)
            && page.len() == delta.page_size as usize
        {
            delta.apply(page);
        }
        Ok(())
    }
}

/// The hashes of all pages.
impl Pages for Vec<u64> {
    fn resize(&mut self, min_page_count: u32, state: &State) -> Result<()> {
        self.truncate(min_page_count as usize);
        self.resize(state.page_count as usize, 0);
        Ok(())
    }

    fn patch(&mut self, delta: &Delta<'_>) -> Result<()> {
        if let Some(hash) = self.get_mut(delta.number as usize - 1) {
            *hash = delta.hash;
        }
        Ok(())
    }
}
