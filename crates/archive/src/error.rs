//! What can go wrong, in words that an operator can act on.

use std::io;
use std::path::Path;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A mistake in a flag or a request.
    #[error("{0}")]
    Invalid(String),
    #[error("cannot {action} {object}: {cause}")]
    Unreachable {
        action: &'static str,
        object: String,
        cause: String,
    },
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
    /// The point is kept, but the database is not there.
    #[error("{0}")]
    Absent(String),
    #[error("{0}")]
    UnknownDatabase(String),
    /// Replay got as far as `reached`.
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

pub(crate) fn failed(action: &str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    let action = format!("{action} {}", path.display());
    |cause| Error::Local { action, cause }
}

pub(crate) fn no_thread(cause: io::Error) -> Error {
    let action = "start a thread".to_owned();
    Error::Local { action, cause }
}

/// An error of S3's may echo the request, with its key id and session token, and any user can see ours.
pub(crate) fn without_echo(cause: &object_store::Error) -> String {
    let text = cause.to_string();
    let Some((start, body)) = text.split_once('<') else {
        return text;
    };
    let field = |name: &str| Some(body.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    let told = Vec::from_iter(["Code", "Message"].into_iter().filter_map(field));
    format!("{start}{}", told.join(": "))
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_error_keeps_its_code_but_not_the_token() {
        let body = "400: <?xml version=\"1.0\"?><Error><Code>ExpiredToken</Code><Message>Too late</Message>\
                    <Token-0>secret</Token-0></Error>";
        let cause = object_store::Error::Generic {
            store: "S3",
            source: body.into(),
        };
        let shown = super::without_echo(&cause);
        assert!(shown.ends_with("400: ExpiredToken: Too late"), "{shown}");
    }
}
