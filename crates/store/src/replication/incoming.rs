//! A commit that another node made, put together from the log. All that can fail is done before any of it
//! shows.

use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::base_file::map_with_room;
use crate::catalog::Catalog;
use crate::database::Head;
use crate::entry::Action;
use crate::group::Work;
use crate::redo::{Redo, Redone};
use crate::replay::{self, Applied, Fault, UNFOLLOWED};
use crate::shard::Shared;
use crate::{
    CommitNumber, CopyId, Database, FileId, LogIndex, Mapping, Reader, SealedFile, StagedFile,
    State, WriteSet,
};

/// What the parts so far add up to.
#[derive(Default)]
pub(super) enum Incoming {
    #[default]
    Nothing,
    Pages(Box<Redo>),
    File(StagedFile),
}

pub(super) enum Arrived {
    Pages {
        write_set: WriteSet,
        head: Head,
        state: State,
        /// Keeps the file mapped.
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

impl Incoming {
    /// `database` is `None` if it has yet to be created.
    pub fn add(
        &mut self,
        shared: &Arc<Shared>,
        database: Option<&Arc<Database>>,
        action: &Action<'_>,
    ) -> Applied {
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
            (_, Action::Pages(_) | Action::Chunk { .. }, _) => Err(UNFOLLOWED),
            _ => Ok(()),
        }
    }

    /// `action` is the last one that was added.
    pub fn finish(
        self,
        shared: &Arc<Shared>,
        id: CopyId,
        database: Option<Arc<Database>>,
        action: &Action<'_>,
    ) -> Result<Arrived, Fault> {
        Ok(match (self, action, database) {
            (Self::Pages(redo), Action::Pages(part), Some(database)) => {
                let Redone {
                    write_set,
                    reader,
                    damaged,
                } = redo.finish();
                let state = part.state;
                let head = Head {
                    commit: state.commit,
                    ownership: state.ownership,
                    ..database.head_after(&database.durable_head(), &write_set, false)?
                };
                Arrived::Pages {
                    write_set,
                    head,
                    state,
                    reader,
                    has_damage: damaged.is_some(),
                }
            }
            (incoming, Action::Create { name, file, state }, None) => Arrived::Create {
                id,
                name: (*name).to_owned(),
                file: incoming.seal(shared, *file, state)?,
            },
            (
                incoming,
                Action::Install {
                    parent,
                    file,
                    state,
                },
                Some(database),
            ) if *parent == database.state().stamp => {
                let file = incoming.seal(shared, *file, state)?;
                let mapping = map_with_room(file.file(), state.file_size())?;
                Arrived::Install {
                    database,
                    file,
                    mapping,
                }
            }
            (_, Action::Drop, Some(database)) => Arrived::Drop(database),
            _ => return Err(UNFOLLOWED),
        })
    }

    fn seal(self, shared: &Arc<Shared>, file: FileId, state: &State) -> Result<SealedFile, Fault> {
        let mut sealed = match self {
            Self::File(staged) => staged.seal(state.page_size)?,
            _ => SealedFile::empty(shared, file)?,
        };
        let found = (sealed.state.page_count, sealed.state.checksum);
        if found != (state.page_count, state.checksum) {
            return Err(Fault::Entry(
                "names a file that does not match its checksum",
            ));
        }
        sealed.state = *state;
        Ok(sealed)
    }
}

impl Arrived {
    /// Returns the commit's number.
    pub fn publish(
        self,
        shared: &Arc<Shared>,
        catalog: &Catalog,
        entries: RangeInclusive<LogIndex>,
    ) -> CommitNumber {
        let base_file = |file: SealedFile| {
            let state = file.state;
            (file.into_base_file(), state)
        };
        let has_damage = matches!(
            self,
            Self::Pages {
                has_damage: true,
                ..
            }
        );
        let (database, group, state) = match self {
            Self::Pages {
                write_set,
                head,
                state,
                reader,
                ..
            } => {
                let database = reader.database().clone();
                let mut group = database.adopt(head, Work::pages(&database.durable_head()));
                group.add(write_set, None);
                (database, group, state)
            }
            Self::Create { id, name, file } => {
                let (file, state) = base_file(file);
                let database = Database::new(shared, id, &name, file, state);
                let group = database.adopt_own_head(state);
                (database, group, state)
            }
            Self::Install {
                database,
                file,
                mapping,
            } => {
                let (file, state) = base_file(file);
                let group = database.adopt_file(&file, state, Some(mapping));
                (database, group, state)
            }
            Self::Drop(database) => {
                let (group, state) = database.adopt_drop(false);
                (database, group, state)
            }
        };
        catalog.publish(&database, &group, state, entries);
        if has_damage {
            database.list_damaged_versions(&group.head.file);
        }
        group.receipt.settle(Ok(()));
        state.commit
    }
}
