//! What an archive needs to keep a shard's history, and to bring any point of it back.
//!
//! It keeps the log's payloads as they are, and now and then a copy of each base file. The copies are made
//! while checkpoints write to the files, so they are whole only once the log has been replayed over them
//! (invariant 3). A [`Rebuild`] does that, away from the shard that the history came from.

mod file_copy;
mod overlay;
mod rebuild;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use crate::entry::{Action, Payload};
use crate::export::LiveBaseFile;
use crate::{AtomicNumber, CopyId, Database, Error, FileId, LogIndex, Shard, State};
pub use file_copy::{ChangedPages, FileCopy};
pub use overlay::{Overlay, PastState};
pub use rebuild::{DatabaseFilter, Rebuild, RebuildTarget, Rebuilt};

/// What an entry does, without its pages.
pub struct EntrySummary<'a> {
    pub unix_micros: u64,
    /// Each event comes with the database that it concerns.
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
        /// The new base file that the commit names, unless that is empty.
        file: Option<FileId>,
    },
    Drop,
}

impl<'a> EntrySummary<'a> {
    /// Returns `None` unless `payload` is that of an entry with changes.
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
                Action::Pages(fragment) if fragment.is_last => commit(fragment.state, None, None),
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

/// How far a shard's backup has come, which others need to know before they let go of any log.
pub struct BackupProgress {
    archived: AtomicNumber<LogIndex>,
    logs_files: AtomicBool,
    on_request: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl BackupProgress {
    pub(crate) fn new() -> Self {
        Self {
            archived: AtomicNumber::new(LogIndex::MAX),
            logs_files: AtomicBool::new(false),
            on_request: OnceLock::new(),
        }
    }

    /// The last entry that the backup has. Without a backup no entry is waiting, and this is `LogIndex::MAX`.
    pub fn archived(&self) -> LogIndex {
        self.archived.get()
    }

    pub fn set_archived(&self, index: LogIndex) {
        self.archived.set(index);
    }

    /// Asks the backup to ship what is committed now, even if this node does not lead.
    pub fn request_upload(&self) {
        if let Some(callback) = self.on_request.get() {
            callback();
        }
    }

    /// Sets what [`BackupProgress::request_upload`] calls. A shard has one backup, so only the first call counts.
    pub fn on_upload_request(&self, callback: impl Fn() + Send + Sync + 'static) {
        self.on_request.get_or_init(|| Box::new(callback));
    }

    /// From now on the log carries the contents of imports and `VACUUM`s too, so that it is the whole history.
    pub fn log_whole_files(&self) {
        self.logs_files.store(true, SeqCst);
    }

    pub(crate) fn logs_whole_files(&self) -> bool {
        self.logs_files.load(SeqCst)
    }
}

/// Returns the shard's databases, and the first entry that a copy of their base files may lack, now or later.
pub fn start_base_backup(shard: &Shard) -> (Vec<Arc<Database>>, LogIndex) {
    // This is read first, so that a database which the list lacks is created beyond it, from its first chunk.
    let unpublished_from = shard.shared.unpublished_from.get();
    let databases = shard.databases();
    let needed = databases.iter().map(|database| database.replay_from());
    let start = needed.fold(unpublished_from, Ord::min);
    (databases, start)
}

/// Calls `visit` with each piece of a database's base file and its offset, and returns the state from which replay
/// makes the copy consistent. It holds no log, and fails if a page is damaged.
pub fn copy_base_file<E: From<Error>>(
    database: &Arc<Database>,
    visit: impl FnMut(&[u8], u64) -> Result<(), E>,
) -> Result<State, E> {
    let base = LiveBaseFile::open(database)?;
    base.copy(visit).map(|()| base.checkpointed)
}
