//! Errors that several components raise, and the translation of other crates' errors for clients.

use std::io;
use std::path::Path;

use dolerite_engine::{Error, ErrorKind};

/// The error for a request that this node cannot serve and has not begun, so that another node may be asked.
pub(crate) fn not_leader() -> Error {
    dolerite_store::Error::NotLeader.into()
}

/// A user without a grant gets this error too, and so cannot probe for the names of databases.
pub(crate) fn unknown_database(name: &str) -> Error {
    let message = format!(
        "database \"{name:.128}\" does not exist, or has not been granted to this user; connect to \
         another, where SHOW DATABASES lists them and CREATE DATABASE makes one"
    );
    Error::new(ErrorKind::UnknownDatabase, message)
}

pub(crate) fn denied(action: &str) -> Error {
    let message = format!("permission denied to {action}");
    Error::new(ErrorKind::PermissionDenied, message)
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message.into())
}

pub(crate) fn no_thread(error: io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("cannot start a thread: {error}"))
}

pub(crate) fn cluster_error(error: dolerite_cluster::Error) -> Error {
    let kind = match error {
        dolerite_cluster::Error::Refused(_) => ErrorKind::Invalid,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, error.to_string())
}

pub(crate) fn from_archive(error: dolerite_archive::Error) -> Error {
    use dolerite_archive::Error as Archive;
    let kind = match error {
        Archive::Store(error) => return error.into(),
        Archive::Invalid(_) | Archive::Key(_) | Archive::NotKept(_) | Archive::Absent(_) => {
            ErrorKind::Invalid
        }
        Archive::UnknownDatabase(_) => ErrorKind::UnknownDatabase,
        Archive::Refused(_) | Archive::Exists(_) => ErrorKind::ObjectInUse,
        Archive::CacheFull => ErrorKind::TooManyConnections,
        Archive::NotAttached => ErrorKind::Unavailable,
        Archive::Behind(_) => ErrorKind::Io,
        Archive::Cancelled => ErrorKind::Cancelled,
        Archive::Unreachable { .. } | Archive::Local { .. } => ErrorKind::Io,
        Archive::Missing(_)
        | Archive::Damaged { .. }
        | Archive::Broken { .. }
        | Archive::NewerFormat { .. } => ErrorKind::Corrupt,
    };
    Error::new(kind, error.to_string())
}

/// Replaces the file paths in `message`, which only a superuser may learn. `data` is the data folder.
pub(crate) fn without_paths(message: &str, data: &Path) -> String {
    // Paths are found word by word. Only the data folder's own name can hold a space, so it is removed first.
    let data = data.to_string_lossy();
    let message = match data.contains(['/', ' ']) {
        true => message.replace(&*data, "/"),
        false => message.to_owned(),
    };
    let hide = |word: &str| {
        if !word.contains('/') || word.starts_with("Input/") {
            return word.to_owned();
        }
        let punctuation = &word[word.trim_end_matches([':', ';', ',']).len()..];
        format!("(path){punctuation}")
    };
    Vec::from_iter(message.split(' ').map(hide)).join(" ")
}
