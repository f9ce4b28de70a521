//! Puts commits together from the changes in log entries, and decides which of them a copy of a database needs.
//!
//! A large commit is logged as numbered *fragments* in several entries, between those of other databases. So is a new
//! base file, as *chunks* before the creation or install that names it. A commit counts only once its last fragment is in
//! the log, and a fragment with the number 0 abandons any unfinished commit of its database.
//!
//! Recovery, followers, restores, exports and repairs all replay entries over copies that may be newer than the first
//! of those entries. They share these rules, of which the first that matches decides:
//!
//! | Rule | Change         | Situation                                    | Step                                 |
//! |------|----------------|----------------------------------------------|--------------------------------------|
//! | 1    | chunk          | earlier chunks are missing                   | skip: it began before the replay     |
//! | 2    | chunk          |                                              | hold                                 |
//! | 3    | create         | the database exists                          | skip                                 |
//! | 4    | create         | its file's chunks are missing                | skip if `may_be_ahead`, or else fail |
//! | 5    | create         |                                              | commit                               |
//! | 6    | any other      | the database does not exist                  | skip if `may_be_ahead`, or else fail |
//! | 7    | pages, install | the copy has that commit                     | skip                                 |
//! | 8    | last pages     | fragments are missing, and the copy is older | fail                                 |
//! | 9    | pages          | earlier fragments are missing                | skip: it began before the replay     |
//! | 10   | pages          | more fragments follow                        | hold                                 |
//! | 11   | install        | its file's chunks are missing                | fail                                 |
//! | 12   | any other      |                                              | commit                               |

use std::collections::BTreeMap;
use std::ops::Range;

use crate::entry::{Action, Change, Fragment, Payload};
use crate::log::{EntryKind, Log};
use crate::replay::{DOES_NOT_FOLLOW, ReplayError, ReplayResult};
use crate::{CommitNumber, CopyId, LogIndex, Result, State};

pub(crate) const FILE_NOT_LOGGED: ReplayError =
    ReplayError::Entry("names a file that the log does not hold");

/// What is known of the copy to which a change would be applied.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    Absent,
    At(CommitNumber),
    /// The copy's pages may be of any commits in the range that is replayed (invariant 3).
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Skip,
    /// The change is a fragment of a commit that is not complete yet.
    Hold,
    /// The change completes a commit that the copy needs.
    Commit,
}

/// Tracks each database's unfinished commit. `G` is whatever the caller gathers from the fragments as they come.
pub(crate) struct Assembler<G> {
    unfinished: BTreeMap<CopyId, Unfinished<G>>,
}

struct Unfinished<G> {
    /// The entry of each fragment so far. There is at least one.
    entries: Vec<LogIndex>,
    gathered: Option<G>,
}

impl<G> Assembler<G> {
    pub fn new() -> Self {
        Self {
            unfinished: BTreeMap::new(),
        }
    }

    /// Applies the module's rules. `may_be_ahead` says whether the copies may have been made after this change, when
    /// its database may have been dropped.
    pub fn decide(
        &self,
        change: &Change<'_>,
        target: Target,
        may_be_ahead: bool,
    ) -> ReplayResult<Step> {
        let held = self.earlier_entries(change).len();
        let sequence = change.action.sequence();
        let lacks_fragments = sequence.is_some_and(|sequence| sequence as usize != held);
        let lacks_file = |state: &State| state.page_count > 0 && held == 0;
        let skip_or = |error| {
            if may_be_ahead {
                Ok(Step::Skip)
            } else {
                Err(error)
            }
        };
        match (&change.action, target) {
            (Action::Chunk { .. }, _) if lacks_fragments => Ok(Step::Skip),
            (Action::Chunk { .. }, _) => Ok(Step::Hold),
            (Action::Create { .. }, Target::At(_) | Target::Unknown) => Ok(Step::Skip),
            (Action::Create { state, .. }, _) if lacks_file(state) => skip_or(FILE_NOT_LOGGED),
            (Action::Create { .. }, _) => Ok(Step::Commit),
            (_, Target::Absent) => {
                skip_or(ReplayError::Entry("changes a database that does not exist"))
            }
            (
                Action::Pages(Fragment { state, .. }) | Action::Install { state, .. },
                Target::At(commit),
            ) if state.commit <= commit => Ok(Step::Skip),
            (Action::Pages(fragment), Target::At(_)) if lacks_fragments && fragment.is_last => {
                Err(DOES_NOT_FOLLOW)
            }
            (Action::Pages(_), _) if lacks_fragments => Ok(Step::Skip),
            (Action::Pages(fragment), _) if !fragment.is_last => Ok(Step::Hold),
            (Action::Install { state, .. }, _) if lacks_file(state) => Err(FILE_NOT_LOGGED),
            _ => Ok(Step::Commit),
        }
    }

    /// Moves past `change`, which is in the entry `index`, and keeps `gathered` for the next fragment. If the change
    /// completes a commit, returns the entry in which that began.
    pub fn advance(
        &mut self,
        index: LogIndex,
        change: &Change<'_>,
        gathered: Option<G>,
    ) -> Option<LogIndex> {
        let sequence = change.action.sequence();
        let mut entries = match self.unfinished.remove(&change.database) {
            Some(earlier) if sequence != Some(0) => earlier.entries,
            _ => Vec::new(),
        };
        if change.action.is_last() {
            return Some(entries.first().copied().unwrap_or(index));
        }
        if sequence == Some(entries.len() as u32) {
            entries.push(index);
            self.unfinished
                .insert(change.database, Unfinished { entries, gathered });
        }
        None
    }

    /// Takes what was gathered from the earlier fragments of the commit that `change` belongs to.
    pub fn take_gathered(&mut self, change: &Change<'_>) -> Option<G> {
        let gathered = self.unfinished.get_mut(&change.database)?.gathered.take();
        gathered.filter(|_| change.action.sequence() != Some(0))
    }

    /// Reads the earlier fragments of the commit that `change` belongs to from the log again.
    pub fn reread(
        &self,
        log: &Log,
        change: &Change<'_>,
        mut visit: impl FnMut(LogIndex, &Action<'_>) -> ReplayResult,
    ) -> Result<()> {
        for &index in self.earlier_entries(change) {
            read_changes(log, index, |other| {
                if other.database == change.database {
                    visit(index, &other.action)?;
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    fn earlier_entries(&self, change: &Change<'_>) -> &[LogIndex] {
        match self.unfinished.get(&change.database) {
            Some(earlier) if change.action.sequence() != Some(0) => &earlier.entries,
            _ => &[],
        }
    }

    /// The first entry that has a fragment of an unfinished commit.
    pub fn first_unfinished(&self) -> Option<LogIndex> {
        let commits = self.unfinished.values();
        commits.map(|commit| commit.entries[0]).min()
    }

    /// Forgets a database's unfinished commit.
    pub fn abandon(&mut self, database: CopyId) {
        self.unfinished.remove(&database);
    }

    /// Drops what was gathered, and keeps where the fragments are in the log.
    pub fn drop_gathered(&mut self) {
        for commit in self.unfinished.values_mut() {
            commit.gathered = None;
        }
    }
}

/// Calls `visit` with each change in the entry `index`.
pub(crate) fn read_changes(
    log: &Log,
    index: LogIndex,
    visit: impl FnMut(&Change<'_>) -> ReplayResult,
) -> Result<()> {
    let entry = log.read(index)?;
    if entry.kind != EntryKind::Changes {
        return Ok(());
    }
    visit_changes(&entry.payload, visit)
        .map_err(|error| error.into_error(|problem| log.damaged(index, problem)))
}

pub(crate) fn visit_changes(
    payload: &[u8],
    visit: impl FnMut(&Change<'_>) -> ReplayResult,
) -> ReplayResult {
    Payload::decode(payload)?.changes.iter().try_for_each(visit)
}

/// Calls `visit` with the entry, the database and the content of each fragment of the page commits that the copies need,
/// in the order in which those commits were completed. `target_of` gives `None` for a database that has no copy.
pub(crate) fn read_page_commits(
    log: &Log,
    indexes: Range<LogIndex>,
    target_of: impl Fn(CopyId) -> Option<Target>,
    mut visit: impl FnMut(LogIndex, CopyId, &Fragment<'_>) -> ReplayResult,
) -> Result<()> {
    let mut assembler = Assembler::<()>::new();
    for index in indexes.start.up_to(indexes.end) {
        read_changes(log, index, |change| {
            let (Action::Pages(fragment), Some(target)) =
                (&change.action, target_of(change.database))
            else {
                return Ok(());
            };
            if assembler.decide(change, target, true)? == Step::Commit {
                assembler.reread(log, change, |index, action| match action {
                    Action::Pages(earlier) => visit(index, change.database, earlier),
                    _ => Err(DOES_NOT_FOLLOW),
                })?;
                visit(index, change.database, fragment)?;
            }
            assembler.advance(index, change, None);
            Ok(())
        })?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::Step::{Commit, Hold, Skip};
    use super::Target::{Absent, At, Unknown};
    use super::*;

    #[test]
    fn each_rule_decides_its_case() {
        let state = State {
            commit: 5_u64.into(),
            page_count: 1,
            ..State::default()
        };
        let (parent, file) = Default::default();
        let chunk = |sequence| Action::Chunk {
            file,
            sequence,
            offset: 0,
            bytes: &[],
        };
        let pages = |sequence, is_last| {
            Action::Pages(Fragment {
                parent,
                state,
                min_page_count: 0,
                sequence,
                is_last,
                deltas: &[],
            })
        };
        let create = || Action::Create {
            name: "app",
            file,
            state,
        };
        let install = || Action::Install {
            parent,
            file,
            state,
        };
        let (older, same) = (At(4_u64.into()), At(5_u64.into()));
        // Each case has the rule, the earlier changes, the change, the copy, and the step if the copies may be ahead
        // and if they may not. `None` is a failure.
        let cases = [
            (1, vec![], chunk(1), Absent, [Some(Skip); 2]),
            (2, vec![chunk(0)], chunk(1), Absent, [Some(Hold); 2]),
            (3, vec![chunk(0)], create(), same, [Some(Skip); 2]),
            (
                4,
                vec![chunk(0), chunk(2)],
                create(),
                Absent,
                [Some(Skip), None],
            ),
            (5, vec![chunk(0)], create(), Absent, [Some(Commit); 2]),
            (6, vec![], Action::Drop, Absent, [Some(Skip), None]),
            (7, vec![], pages(1, true), same, [Some(Skip); 2]),
            (
                8,
                vec![pages(0, false), pages(1, false), pages(0, false)],
                pages(2, true),
                older,
                [None; 2],
            ),
            (9, vec![], pages(1, true), Unknown, [Some(Skip); 2]),
            (
                10,
                vec![pages(0, false)],
                pages(0, false),
                older,
                [Some(Hold); 2],
            ),
            (11, vec![], install(), older, [None; 2]),
            (
                12,
                vec![pages(0, false)],
                pages(1, true),
                older,
                [Some(Commit); 2],
            ),
        ];
        for (rule, earlier, action, target, expected) in cases {
            let change = |action| Change {
                database: CopyId::default(),
                action,
            };
            let mut assembler = Assembler::<()>::new();
            for (index, action) in (1_u64..).zip(earlier) {
                assembler.advance(index.into(), &change(action), None);
            }
            let change = change(action);
            let steps = [true, false]
                .map(|may_be_ahead| assembler.decide(&change, target, may_be_ahead).ok());
            assert_eq!(steps, expected, "rule {rule}");
        }
    }
}
