//! What an archive needs to keep a shard's history, and to bring any point of it back.
//!
//! It keeps the log's payloads as they are, and now and then a copy of each base file. The copies are made
//! while checkpoints write to the files, so they are whole only once the log has been replayed over them
//! (invariant 3). A [`Rebuild`] does that, away from the shard that the history came from.

mod file_copy;
mod overlay;
mod rebuild;

use std::sync::Arc;

use crate::entry::{Action, Payload};
use crate::export::MovingBase;
use crate::{CopyId, Database, Error, FileId, LogIndex, Shard, State};
pub use file_copy::{ChangedPages, FileCopy};
pub use overlay::{Overlay, Past};
pub use rebuild::{Rebuild, Rebuilt, Replica, Wanted};

/// What an entry does, without its pages.
pub struct Outline<'a> {
    pub unix_micros: u64,
    /// Each with the id of its database.
    pub events: Vec<(CopyId, Event<'a>)>,
}

pub enum Event<'a> {
    /// A piece of a file that a later commit brings in.
    Chunk {
        file: FileId,
    },
    Commit {
        state: State,
        /// The name, if the commit creates the database.
        creates: Option<&'a str>,
        /// The file that it brings in, unless that is empty.
        file: Option<FileId>,
    },
    Drop,
}

impl<'a> Outline<'a> {
    /// `None` unless `payload` is that of an entry with changes.
    pub fn of(payload: &'a [u8]) -> Option<Self> {
        let payload = Payload::decode(payload).ok()?;
        let commit = |state: State, creates, file: Option<FileId>| Event::Commit {
            state,
            creates,
            file: file.filter(|_| state.page_count > 0),
        };
        let events = payload.changes.into_iter().filter_map(|change| {
            let event = match change.action {
                Action::Create { name, file, state } => commit(state, Some(name), Some(file)),
                Action::Install { file, state, .. } => commit(state, None, Some(file)),
                Action::Pages(part) if part.is_last => commit(part.state, None, None),
                Action::Pages(_) => return None,
                Action::Chunk { file, .. } => Event::Chunk { file },
                Action::Drop => Event::Drop,
            };
            Some((change.database, event))
        });
        Some(Self {
            events: events.collect(),
            unix_micros: payload.unix_micros,
        })
    }
}

impl Shard {
    /// The databases, and the first entry that a copy of their base files may lack, now or later.
    pub fn bases(&self) -> (Vec<Arc<Database>>, LogIndex) {
        // Read first: a database that the list lacks is created, from its first chunk, beyond it.
        let unpublished_from = self.snapshot_index() + 1;
        let databases = self.databases();
        let needed = databases.iter().map(|database| database.replay_from());
        let start = needed.fold(unpublished_from, Ord::min);
        (databases, start)
    }
}

impl Database {
    /// Calls `visit` with each piece of the base file and its offset, and returns the state from which
    /// replay makes them whole. It holds no log, and fails if a page is damaged.
    pub fn copy_base<E: From<Error>>(
        self: &Arc<Self>,
        visit: impl FnMut(&[u8], u64) -> Result<(), E>,
    ) -> Result<State, E> {
        let base = MovingBase::open(self)?;
        base.copy(visit).map(|()| base.saved)
    }
}
