//! A commit that another node made, built from its parts. All that can fail is done before any of it is published.

use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::base_file::map_with_room;
use crate::catalog::Catalog;
use crate::commit_group::Operation;
use crate::database::Head;
use crate::entry::Action;
use crate::redo::{Redo, Redone};
use crate::replay::{self, DOES_NOT_FOLLOW, ReplayError, ReplayResult};
use crate::shard::Shared;
use crate::{
    CommitNumber, CopyId, Database, FileId, LogIndex, Mapping, Reader, SealedFile, StagedFile,
    State, WriteSet,
};

/// What the parts so far add up to.

pub(super) enum PartialCommit {
    Nothing,
    Pages(Box<Redo>),
    File(StagedFile),
}

pub(super) enum PreparedCommit {
    Pages {
        write_set: WriteSet,
        head: Head,
        state: State,
        /// The reader keeps the base file mapped until the commit is published.
        reader: Reader,
        has_damage: bool,
    },
    Create {
        id: CopyId,
        name: String,
        file: SealedFile,
    },
    Install {
        database: Arc<Database>,
        file: SealedFile,
        mapping: Arc<Mapping>,
    },
    Drop(Arc<Database>),
}

impl PartialCommit {
    /// Adds a part. `database` is `None` if the commit is the one that creates it.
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
            (Self::Pages(redo), Action::Pages(part), Some(database)) => {
                replay::apply(&mut **redo, &mut database.state(), part)
            }
            (Self::File(staged), Action::Chunk { offset, bytes, .. }, _) => {
                Ok(staged.file().write_at(bytes, *offset)?)
            }
            (_, Action::Pages(_) | Action::Chunk { .. }, _) => Err(DOES_NOT_FOLLOW),
            _ => Ok(()),
        }
    }

    /// Completes the commit. `action` is the last part that was added.
    pub fn finish(
        self,
        shared: &Arc<Shared>,
        id: CopyId,
        database: Option<Arc<Database>>,
        action: &Action<'_>,
    ) -> ReplayResult<PreparedCommit> {
        Ok(match (self, action, database) {
            (Self::Pages(redo), Action::Pages(part), Some(database)) => {
                let Redone {
                    write_set,
                    reader,
                    damaged,
                } = redo.finish();
                let state = part.state;
                let mut head =
                    database.head_after(&database.durable_head(), &write_set, state.commit)?;
                head.ownership = state.ownership;
                PreparedCommit::Pages {
                    write_set,
                    head,
                    state,
                    reader,
                    has_damage: damaged.is_some(),
                }
            }
            (partial, Action::Create { name, file, state }, None) => PreparedCommit::Create {
                id,
                name: (*name).to_owned(),
                file: partial.seal(shared, *file, state)?,
            },
            (
                partial,
                Action::Install {
                    parent,
                    file,
                    state,
                },
                Some(database),
            ) if *parent == database.state().stamp => {
                let file = partial.seal(shared, *file, state)?;
                let mapping = map_with_room(file.file(), state.file_size())?;
                PreparedCommit::Install {
                    database,
                    file,
                    mapping,
                }
            }
            (_, Action::Drop, Some(database)) => PreparedCommit::Drop(database),
            _ => return Err(DOES_NOT_FOLLOW),
        })
    }

    fn seal(self, shared: &Arc<Shared>, file: FileId, state: &State) -> ReplayResult<SealedFile> {
        let mut sealed = match self {
            Self::File(staged) => staged.seal(state.page_size)?,
            _ => SealedFile::empty(shared, file)?,
        };
        let found = (sealed.state.page_count, sealed.state.checksum);
        if found != (state.page_count, state.checksum) {
            return Err(ReplayError::Entry(
                "names a file that does not match its checksum",
            ));
        }
        sealed.state = *state;
        Ok(sealed)
    }
}

impl PreparedCommit {
    /// Shows the commit to readers, and returns its number.
    pub fn publish(
        self,
        shared: &Arc<Shared>,
        catalog: &Catalog,
        entries: RangeInclusive<LogIndex>,
    ) -> CommitNumber {
        match self {
            Self::Pages {
                write_set,
                head,
                state,
                reader,
                has_damage,
            } => {
                let database = reader.database();
                let mut group = database
                    .publisher()
                    .adopt(head, Operation::pages(&database.durable_head()));
                group.add(write_set, None);
                catalog.publish(database, &group, state, entries);
                if has_damage {
                    database.integrity().mark_versions_damaged(&group.head.file);
                }
                group.receipt.resolve(Ok(()));
                state.commit
            }
            Self::Create { id, name, file } => {
                let state = file.state;
                catalog.publish_creation(
                    &Database::new(shared, id, &name, file.into_base_file(), state),
                    entries,
                );
                state.commit
            }
            Self::Install {
                database,
                file,
                mapping,
            } => {
                let state = file.state;
                catalog.publish_install(
                    &database,
                    &file.into_base_file(),
                    state,
                    Some(mapping),
                    entries,
                );
                state.commit
            }
            Self::Drop(database) => catalog.publish_drop(&database, false, entries),
        }
    }
}
