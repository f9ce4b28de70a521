//! Brings pages that came from another copy up to this one's commit, with the deltas in the log.
//!
//! They may be of any commit in the stretch that is replayed (invariant 3), so a page that changes all the time
//! can be repaired while it does.

use std::collections::BTreeMap;

use crate::entry::{Action, Part};
use crate::log::Hold;
use crate::replay::{self, Applied};
use crate::{CommitNumber, Database, LogIndex, Result};

/// A stretch of the log, which is kept for as long as this is.
pub(super) struct RollForward<'a> {
    database: &'a Database,
    from: LogIndex,
    _hold: Hold,
}

pub(super) trait Follow {
    fn follow(&mut self, part: &Part<'_>) -> Applied;
}

impl<'a> RollForward<'a> {
    /// For what is fetched after this call.
    pub fn from_now(database: &'a Database) -> Self {
        Self::new(database, || database.shared.unpublished_from.get())
    }

    /// For what is as old as the base file.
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
    pub fn replay(&mut self, pages: &mut impl Follow, commit: CommitNumber) -> Result<()> {
        let shared = &self.database.shared;
        let mut next_from = shared.unpublished_from.get();
        let entries = self.from..shared.applied_end();
        replay::read_whole_commits(&shared.log, entries, |index, change| match &change.action {
            Action::Pages(part) if change.database == self.database.copy_id() => {
                if part.state.commit <= commit {
                    return pages.follow(part);
                }
                next_from = next_from.min(index);
                Ok(())
            }
            _ => Ok(()),
        })?;
        self.from = next_from;
        Ok(())
    }
}

/// Pages by their numbers.
impl Follow for BTreeMap<u32, Vec<u8>> {
    fn follow(&mut self, part: &Part<'_>) -> Applied {
        let size = part.state.page_size as usize;
        if part.sequence == 0 {
            let cut_off = self.iter_mut().filter(|(number, _)| **number > part.lowest);
            cut_off.for_each(|(_, page)| *page = vec![0; size]);
        }
        let mut deltas = part.deltas;
        while !deltas.is_empty() {
            let delta = replay::next_delta(&mut deltas, &part.state)?;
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
impl Follow for Vec<u64> {
    fn follow(&mut self, part: &Part<'_>) -> Applied {
        if part.sequence == 0 {
            self.truncate(part.lowest as usize);
        }
        self.resize(part.state.page_count as usize, 0);
        let mut deltas = part.deltas;
        while !deltas.is_empty() {
            let delta = replay::next_delta(&mut deltas, &part.state)?;
            self[delta.number as usize - 1] = delta.hash;
        }
        Ok(())
    }
}
