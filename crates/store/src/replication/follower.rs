//! A commit that another node made, built from its fragments. All that can fail is done before any of it is published.

use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::base_file::{BaseFile, map_with_room};
use crate::commit_group::Operation;
use crate::database::CommitView;
use crate::database_list::DatabaseList;
use crate::entry::{Action, Change};
use crate::redo::Redo;
use crate::replay::{self, DOES_NOT_FOLLOW, ReplayError, ReplayResult};
use crate::shard::Shared;
use crate::{
    CommitNumber, Database, FileId, LogIndex, Mapping, Ownership, SealedFile, StagedFile, State,
};

/// What the fragments so far add up to.
pub(super) enum PartialCommit {
    Nothing,
    /// The pages of an ordinary commit, made by applying its deltas to their previous versions.
    Pages(Box<Redo>),
    /// The new file of an import or a `VACUUM`, as far as it has arrived.
    File(StagedFile),
}

impl PartialCommit {
    /// Adds a fragment. `database` is `None` if the commit is the one that creates it.
    pub fn add(
        &mut self,
        shared: &Arc<Shared>,
        database: Option<&Arc<Database>>,
        action: &Action<'_>,
    ) -> ReplayResult {
        match (&mut *self, action, database) {
            (Self::Nothing, Action::Pages(_), Some(database)) => {
                *self = Self::Pages(Box::new(Redo::start(database.reader_in(None)?)?));
                self.add(shared, Some(database), action)
            }
            (Self::Nothing, Action::Chunk { file, .. }, _) => {
                *self = Self::File(StagedFile::with_id(shared, *file)?);
                self.add(shared, database, action)
            }
            (Self::Pages(redo), Action::Pages(fragment), Some(database)) => {
                replay::apply(&mut **redo, &mut database.state(), fragment)
            }
            (Self::File(staged), Action::Chunk { offset, bytes, .. }, _) => {
                Ok(staged.file().write_at(bytes, *offset)?)
            }
            (_, Action::Pages(_) | Action::Chunk { .. }, _) => Err(DOES_NOT_FOLLOW),
            _ => Ok(()),
        }
    }

    /// Completes the commit. `last` is the last fragment that was added.
    pub fn finish(
        self,
        shared: &Arc<Shared>,
        database: Option<Arc<Database>>,
        last: &Change<'_>,
    ) -> ReplayResult<ReplicatedCommit> {
        match (self, &last.action, database) {
            (Self::Pages(mut redo), Action::Pages(fragment), Some(database)) => {
                redo.finish();
                let parent = database.durable_view();
                let mut view =
                    database.view_after(&parent, &redo.write_set, fragment.state.commit)?;
                view.ownership = fragment.state.ownership;
                let operation = Operation::pages(&parent);
                let mut commit = ReplicatedCommit::new(database, view, operation, fragment.state);
                commit.pages = Some(redo);
                Ok(commit)
            }
            (partial, &Action::Create { name, file, state }, None) => {
                let sealed = partial.seal(shared, file, state)?;
                let file = sealed.base_file(last.database, name);
                let mut commit = ReplicatedCommit::creation(file, state);
                commit.file = Some(sealed);
                Ok(commit)
            }
            (
                partial,
                &Action::Install {
                    parent,
                    file,
                    state,
                },
                Some(database),
            ) if parent == database.state().commit_id => {
                let sealed = partial.seal(shared, file, state)?;
                let mapping = map_with_room(sealed.file(), state.file_size())?;
                let file = sealed.base_file(last.database, database.name());
                let mut commit = ReplicatedCommit::install(database, &file, mapping, state);
                commit.file = Some(sealed);
                Ok(commit)
            }
            (_, Action::Drop, Some(database)) => Ok(ReplicatedCommit::drop(database, false)),
            _ => Err(DOES_NOT_FOLLOW),
        }
    }

    fn seal(self, shared: &Arc<Shared>, file: FileId, state: State) -> ReplayResult<SealedFile> {
        let mut sealed = match self {
            Self::File(staged) => staged.seal(state.page_size)?,
            _ => SealedFile::empty(shared, file)?,
        };
        if !sealed.state.has_same_pages(&state) {
            return Err(ReplayError::Entry(
                "names a file that does not match its checksum",
            ));
        }
        sealed.state = state;
        Ok(sealed)
    }
}

/// A commit from the log or from a Raft snapshot that is ready to be published. Dropping it leaves no trace.
pub(crate) struct ReplicatedCommit {
    database: Arc<Database>,
    view: CommitView,
    operation: Operation,
    state: State,
    pages: Option<Box<Redo>>,
    /// A new base file, which is removed unless the commit is published.
    file: Option<SealedFile>,
}

impl ReplicatedCommit {
    fn new(database: Arc<Database>, view: CommitView, operation: Operation, state: State) -> Self {
        Self {
            database,
            view,
            operation,
            state,
            pages: None,
            file: None,
        }
    }

    pub fn creation(file: Arc<BaseFile>, state: State) -> Self {
        let database = Database::new(file, state);
        let view = CommitView::clone(&database.durable_view());
        Self::new(database, view, Operation::Create(state), state)
    }

    pub fn install(
        database: Arc<Database>,
        file: &Arc<BaseFile>,
        mapping: Arc<Mapping>,
        state: State,
    ) -> Self {
        let mut view = CommitView::of_file(file, &state, &database.pins);
        view.mapping = Some(mapping);
        Self::new(database, view, Operation::Install(state), state)
    }

    /// With `may_have_moved`, the database's sessions are sent to look for it elsewhere.
    pub fn drop(database: Arc<Database>, may_have_moved: bool) -> Self {
        let mut view = database.durable_view().after_drop(&database.pins);
        if may_have_moved {
            view.ownership = Ownership::Departed;
        }
        let mut state = database.state();
        state.commit = view.commit;
        Self::new(database, view, Operation::Drop, state)
    }

    /// Shows the commit to readers, and returns its number.
    pub fn publish(
        self,
        database_list: &DatabaseList,
        entries: RangeInclusive<LogIndex>,
    ) -> CommitNumber {
        if let Some(file) = self.file {
            file.keep();
        }
        let mut group = self.database.publisher().adopt(self.view, self.operation);
        let mut has_damage = false;
        if let Some(redo) = self.pages {
            has_damage = redo.first_damaged.is_some();
            group.add(redo.write_set, None);
        }
        database_list.publish(&self.database, &group, self.state, entries);
        if has_damage {
            group.view.file.mark_versions_damaged();
        }
        group.receipt.resolve(Ok(()));
        self.state.commit
    }
}
