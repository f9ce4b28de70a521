//! What can go wrong. Only [`Error::OutcomeUnknown`] leaves doubt about whether a commit happened.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use crate::{Damage, LogIndex, Receipt};

pub type Result<T> = std::result::Result<T, Error>;

/// Advice for an I/O error. Permission is most often denied because a command such as a restore has been run as root.
fn remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::PermissionDenied => {
            "; give the whole data folder to the server's user, with chown -R"
        }
        _ => "",
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}{}", path.display(), remedy(cause))]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: Arc<io::Error>,
    },
    /// The log may hold the commit, in which case a restart brings it back.
    #[error("the commit may or may not be on disk: {0}")]
    OutcomeUnknown(Arc<Error>),
    #[error("{} is damaged at offset {offset}: {problem}", path.display())]
    Damaged {
        path: PathBuf,
        offset: u64,
        problem: String,
    },
    #[error(
        "{} has format version {version}, which needs a newer Dolerite; run the release that last \
         used this folder, or a later one",
        path.display()
    )]
    NewerFormat { path: PathBuf, version: u32 },
    /// Pages do not match their hashes, and have been queued for repair.
    #[error("{0}")]
    DamagedPages(Arc<Damage>),
    #[error("{} is in the way: it belongs to no database; move it away and import it", .0.display())]
    ForeignFile(PathBuf),
    #[error("the transaction changes more than {limit} bytes of pages (--max-transaction-size)")]
    TransactionTooLarge { limit: u64 },
    #[error(
        "{0:?} is not a database name: use up to 63 ASCII letters, digits, '_', '-' and '.', \
         and do not start with '-' or '.'"
    )]
    InvalidName(String),
    #[error("database \"{0}\" already exists")]
    Exists(String),
    /// The database will exist if the receipt succeeds.
    #[error("database \"{0}\" is being created")]
    BeingCreated(String, Receipt),
    #[error("database \"{0}\" has been dropped")]
    Dropped(String),
    #[error("the log no longer has entry {0}")]
    NotInLog(LogIndex),
    #[error("the cluster's leader has changed")]
    NotLeader,
    /// The request had no effect, and another shard or node may serve it.
    #[error("the database is moving to another shard or node")]
    Moved,
    /// This error appears only as the cause of an [`Error::OutcomeUnknown`].
    #[error("this node lost touch with a majority of the cluster before it learned which")]
    NoMajority,
    #[error("this node has stopped serving: {0}")]
    Halted(Arc<str>),
    #[error("the server is stopping")]
    Closed,
}

impl Error {
    /// `path` may also describe something that is no file, such as a Raft snapshot.
    pub(crate) fn damaged(
        path: impl Into<PathBuf>,
        offset: u64,
        problem: impl Into<String>,
    ) -> Self {
        Self::Damaged {
            path: path.into(),
            offset,
            problem: problem.into(),
        }
    }

    pub fn is_disk_full(&self) -> bool {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        matches!(self, Self::Io { cause, .. }
            if matches!(cause.kind(), StorageFull | QuotaExceeded | FileTooLarge))
    }
}
