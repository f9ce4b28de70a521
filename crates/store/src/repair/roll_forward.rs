//! Brings pages that came from another copy up to this one's commit, with the deltas in the log.
//!
//! The pages may be of any commit in the range that is replayed (invariant 3), so a page that changes all the time can
//! be repaired while it does.

use std::collections::BTreeMap;

use crate::assembler::{Target, read_page_commits};
use crate::entry::Part;
use crate::log::Hold;
use crate::replay::ReplayResult;
use crate::{CommitNumber, Database, LogIndex, Result};

/// A range of the log, which is kept from being purged until this is dropped.
pub(super) struct RollForward<'a> {
    database: &'a Database,
    from: LogIndex,
    _hold: Hold,
}

pub(super) trait RollForwardTarget {
    fn apply(&mut self, part: &Part<'_>) -> ReplayResult;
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
    pub fn replay(
        &mut self,
        pages: &mut impl RollForwardTarget,
        commit: CommitNumber,
    ) -> Result<()> {
        let shared = &self.database.shared;
        let mut next_from = shared.unpublished_from.get();
        let entries = self.from..shared.applied_end();
        let target_of = |id| {
            if id == self.database.copy_id() {
                Target::Unknown
            } else {
                Target::Absent
            }
        };
        read_page_commits(&shared.log, entries, target_of, |index, _, part| {
            if part.state.commit <= commit {
                return pages.apply(part);
            }
            next_from = next_from.min(index);
            Ok(())
        })?;
        self.from = next_from;
        Ok(())
    }
}

/// Pages by their numbers.
impl RollForwardTarget for BTreeMap<u32, Vec<u8>> {
    fn apply(&mut self, part: &Part<'_>) -> ReplayResult {
        let size = part.state.page_size as usize;
        if part.sequence == 0 {
            let cut_off = self
                .iter_mut()
                .filter(|(number, _)| **number > part.min_page_count);
            cut_off.for_each(|(_, page)| *page = vec![0; size]);
        }
        for delta in part.deltas() {
            let delta = delta?;
            if let Some(page) = self
                .get_mut(&delta.number)
                .filter(|page| page.len() == size)
            {
                delta.apply(page);
            }
        }
        Ok(())
    }
}

/// The hashes of all pages.
impl RollForwardTarget for Vec<u64> {
    fn apply(&mut self, part: &Part<'_>) -> ReplayResult {
        if part.sequence == 0 {
            self.truncate(part.min_page_count as usize);
        }
        self.resize(part.state.page_count as usize, 0);
        for delta in part.deltas() {
            let delta = delta?;
            self[delta.number as usize - 1] = delta.hash;
        }
        Ok(())
    }
}
