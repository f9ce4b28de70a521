//! The data folder: creating it, keeping a second server out of it, and opening it offline for a recovery.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;
use std::sync::Arc;

use dolerite_cluster::Survivor;
use dolerite_engine::{Error, ErrorKind, Result};
use dolerite_store::disk::OsDisk;
use dolerite_store::log::OnLoss;
use dolerite_store::{DataFolder, LogIndex, Options, Shard};

use crate::error::{cluster_error, invalid};

/// Creates the folder if need be, and locks it until the returned file is closed or the process ends.
pub(crate) fn lock_folder(data: &Path) -> Result<File> {
    let folder = data.display();
    let unusable = |error: io::Error| {
        let message = format!(
            "cannot use the data folder {folder}: {error}; make it a folder to which this user may write, or choose another with --data"
        );
        Error::new(ErrorKind::Io, message)
    };
    create_durably(&std::path::absolute(data).map_err(unusable)?).map_err(unusable)?;
    let path = data.join("lock");
    let file = File::options().create(true).append(true).open(path);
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

/// Syncs the parent of each folder that it creates, since a commit is only as durable as the path to its file.
fn create_durably(folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else {
        return Ok(());
    };
    create_durably(parent)?;
    fs::create_dir_all(folder)?;
    File::open(parent)?.sync_all()
}

fn lock_existing_folder(data: &Path) -> Result<File> {
    if !data.join("shards").is_dir() {
        return Err(invalid(format!("{} is not a data folder", data.display())));
    }
    lock_folder(data)
}

/// What to do if the log turns out to be damaged. A member of a cluster goes on, since the others have what it lost.
pub(crate) fn on_loss(data: &Path) -> Result<OnLoss> {
    if !dolerite_cluster::has_joined(data).map_err(cluster_error)? {
        return Ok(OnLoss::Refuse);
    }
    DataFolder::check_has_system_shard(Arc::new(OsDisk), data)?;
    Ok(OnLoss::Refill)
}

/// Opens the data folder of a stopped member of a cluster. The folder is locked until the returned file is closed.
pub fn open_survivor(data: &Path) -> Result<(Survivor, File)> {
    let lock = lock_existing_folder(data)?;
    let first = Shard::open_first(Arc::new(OsDisk), data, Options::default(), on_loss(data)?)?;
    let survivor = Survivor::open(data, Arc::new(first)).map_err(cluster_error)?;
    Ok((survivor, lock))
}

/// Brings a stopped single node's databases up to date from its log, and returns the index of the last entry.
/// With `accepts_loss`, the entries that follow damage to the log are dropped.
pub fn recover_folder(data: &Path, accepts_loss: bool) -> Result<LogIndex> {
    let _lock = lock_existing_folder(data)?;
    if dolerite_cluster::has_joined(data).map_err(cluster_error)? {
        return Err(invalid(format!(
            "{} belongs to a cluster, whose other nodes repair it when it is started; if they are \
             lost, see `dolerite cluster recover --help`",
            data.display()
        )));
    }
    let on_loss = match accepts_loss {
        true => OnLoss::Accept,
        false => OnLoss::Refuse,
    };
    let shard = Shard::open_first(Arc::new(OsDisk), data, Options::default(), on_loss)?;
    // Closing would purge the log, which a backup may have yet to ship.
    let _hold = shard.log().hold(LogIndex::MIN);
    shard.close()?;
    Ok(shard.applied_index())
}
