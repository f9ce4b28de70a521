//! What can go wrong, in words that an operator can act on.

use std::io;
use std::path::Path;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A mistake in a flag or a request.
    #[error("{0}")]
    Invalid(String),
    #[error("cannot {action} {object}: {problem}")]
    Unreachable {
        action: &'static str,
        object: String,
        problem: String,
        cause: crate::Cause,
    },
    /// The key is wrong or missing, or the backup has none.
    #[error("{0}")]
    Key(String),
    #[error("{0} is missing")]
    Missing(String),
    #[error("{0} has been written by another server")]
    Exists(String),
    #[error("{object} is damaged: {problem}")]
    Damaged { object: String, problem: String },
    #[error("{object} has format version {version}, which needs a newer Dolerite")]
    NewerFormat { object: String, version: u32 },
    /// The archive is another server's.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    NotKept(String),
    /// The archive covers the point, but the database did not exist then.
    #[error("{0}")]
    Absent(String),
    #[error("{0}")]
    UnknownDatabase(String),
    /// A segment is missing or damaged, so replay stopped at the time `reached`.
    #[error("{cause}; the backup is intact up to {reached}")]
    Broken {
        cause: Box<Error>,
        reached: crate::Time,
    },
    #[error(
        "open transactions in the past fill --history-cache-size; try again when one has ended"
    )]
    CacheFull,
    #[error("this server has yet to reach its backup; `dolerite status` says why")]
    NotAttached,
    #[error("the backup at {0} has yet to get the latest commits; `dolerite status` says why")]
    Behind(String),

    #[error("it was cancelled")]
    Cancelled,
    #[error("cannot {action}: {cause}")]
    Local { action: String, cause: io::Error },
    #[error(transparent)]
    Store(#[from] dolerite_store::Error),
}

impl Error {
    /// Whether something that was stored is lost or altered, as opposed to out of reach.
    pub(crate) fn is_damage(&self) -> bool {
        use dolerite_store::Error::Damaged;
        matches!(
            self,
            Self::Missing(_) | Self::Damaged { .. } | Self::Store(Damaged { .. })
        )
    }
}

pub(crate) fn failed(action: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    let action = format!("{action} {}", path.display());
    |cause| Error::Local { action, cause }
}

pub(crate) fn no_thread(cause: io::Error) -> Error {
    let action = "start a thread".to_owned();
    Error::Local { action, cause }
}
