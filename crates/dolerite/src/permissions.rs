//! Sets file permissions so that the machine's other users cannot read the data.

use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::Mode;

/// The permission bits of the group and of everyone.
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
pub fn restrict_new_files() {
    rustix::process::umask(Mode::RWXG | Mode::RWXO);
}

pub fn restrict_data_folder(data: &Path) {
    restrict_folder(data, &DATA_ENTRIES);
}

/// Removes other users' permissions from the entries `own` of an existing folder. A folder that also holds anything
/// else, such as a home directory, keeps its own mode.
pub fn restrict_folder(folder: &Path, own: &[&str]) {
    let restrict_all = || {
        let mut is_shared = false;
        for entry in fs::read_dir(folder)? {
            let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
            match own.iter().any(|own| name == *own) {
                true => restrict_tree(&path, &path.metadata()?)?,
                false => is_shared |= name != "lost+found",
            }
        }
        match is_shared {
            true => Ok(()),
            false => restrict(folder, &folder.metadata()?),
        }
    };
    // This fails in a volume that belongs to root and that the server writes to through its group.
    if let Err(error) = ignore_not_found(restrict_all()) {
        let folder = folder.display();
        tracing::warn!("cannot keep {folder} from other users: {error}; make this user its owner");
    }
}

/// Restricts a folder after its contents, so that a restricted folder never needs to be walked again.
fn restrict_tree(path: &Path, metadata: &Metadata) -> io::Result<()> {
    if metadata.is_dir() && is_exposed(metadata) {
        for entry in fs::read_dir(path)? {
            ignore_not_found(
                entry.and_then(|entry| restrict_tree(&entry.path(), &entry.metadata()?)),
            )?;
        }
    }
    restrict(path, metadata)
}

fn restrict(path: &Path, metadata: &Metadata) -> io::Result<()> {
    let mode = metadata.permissions().mode() & !OTHERS;
    match is_exposed(metadata) {
        true => fs::set_permissions(path, Permissions::from_mode(mode)),
        false => Ok(()),
    }
}

fn is_exposed(metadata: &Metadata) -> bool {
    !metadata.is_symlink() && metadata.permissions().mode() & OTHERS != 0
}

/// Ignores a missing file, because another node may be deleting from a backup that they share.
fn ignore_not_found(outcome: io::Result<()>) -> io::Result<()> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
