//! Keeps the data from the machine's other users.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::Mode;

/// The rights of the group and of everyone.
const OTHERS: u32 = 0o077;
/// What a server keeps at the top of its data folder.
const DATA_ENTRIES: [&str; 8] = [
    "databases",
    "shards",
    "history",
    "backup-identity",
    "backup-taken-over",
    "last-contact",
    "lock",
    "reserve",
];

/// Every folder that the process makes from now on is 700, and every file 600.
pub fn hide_new_files() {
    rustix::process::umask(Mode::from_raw_mode(OTHERS));
}

pub fn close_data_folder(data: &Path) {
    close_folder(data, &DATA_ENTRIES);
}

/// Takes others' rights to an existing folder's `own` entries away. A folder that holds anything else, such as a home
/// directory, keeps its mode.
pub fn close_folder(folder: &Path, own: &[&str]) {
    let close_all = || {
        let mut is_shared = false;
        for entry in fs::read_dir(folder)? {
            let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
            match own.iter().any(|own| name == *own) {
                true => close_tree(&path, &path.metadata()?)?,
                false => is_shared |= name != "lost+found",
            }
        }
        match is_shared {
            true => Ok(()),
            false => close(folder, &folder.metadata()?),
        }
    };
    // As in a volume that belongs to root, and that the server may write to by its group.
    if let Err(error) = unless_gone(close_all()) {
        let folder = folder.display();
        tracing::warn!("cannot keep {folder} from other users: {error}; make this user its owner");
    }
}

/// A folder comes last, so one that is closed needs no second look.
fn close_tree(path: &Path, metadata: &Metadata) -> io::Result<()> {
    if metadata.is_dir() && is_open(metadata) {
        for entry in fs::read_dir(path)? {
            unless_gone(entry.and_then(|entry| close_tree(&entry.path(), &entry.metadata()?)))?;
        }
    }
    close(path, metadata)
}

fn close(path: &Path, metadata: &Metadata) -> io::Result<()> {
    let mode = metadata.permissions().mode() & !OTHERS;
    match is_open(metadata) {
        true => fs::set_permissions(path, Permissions::from_mode(mode)),
        false => Ok(()),
    }
}

fn is_open(metadata: &Metadata) -> bool {
    !metadata.is_symlink() && metadata.permissions().mode() & OTHERS != 0
}

/// Another node may be deleting from a backup that they share.
fn unless_gone(outcome: io::Result<()>) -> io::Result<()> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
