//! Making the data folder, and keeping a second server out of it.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;

use crate::{Error, ErrorKind, Result};

/// The lock lasts as long as the process, however that ends.
pub(crate) fn lock_folder(data: &Path) -> Result<File> {
    let folder = data.display();
    let unusable = |error: io::Error| {
        let message = format!(
            "cannot use the data folder {folder}: {error}; make it a folder to which this user may write, or choose another with --data"
        );
        Error::new(ErrorKind::Io, message)
    };
    create_durably(&std::path::absolute(data).map_err(unusable)?).map_err(unusable)?;
    let file = File::options()
        .create(true)
        .append(true)
        .open(data.join("lock"));
    let file = file.map_err(unusable)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::Error(error)) => Err(unusable(error)),
        Err(TryLockError::WouldBlock) => {
            let message = format!(
                "another server is using the data folder {folder}; stop that one, or choose another folder with --data"
            );
            Err(Error::new(ErrorKind::ObjectInUse, message))
        }
    }
}

/// A commit is only as durable as the folders that lead to it.
fn create_durably(folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else {
        return Ok(());
    };
    create_durably(parent)?;
    fs::create_dir_all(folder)?;
    File::open(parent)?.sync_all()
}
