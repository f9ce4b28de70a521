//! Rebuilds a single node's data folder from an archive.
//!
//! The work is done in `restoring/` inside the folder. A server refuses a folder that has one, so a restore
//! that was cut short is never taken for an empty success.

mod fetching;
mod selection;
mod shards;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::Arc;

use dolerite_store::disk::OsDisk;
use dolerite_store::{CopyId, LogIndex, Shard, State};

use crate::error::failed;
use crate::owner::{IDENTITY_FILE, Identity, RestoredFrom};
use crate::{Bucket, Error, Result, Time};
use fetching::{Fetched, Fetcher};
pub use selection::Selection;
pub use shards::Discrepancy;

const WORK_FOLDER: &str = "restoring";
const LOCK_FILE: &str = "lock";
const RESULTS: [&str; 3] = ["databases", "shards", IDENTITY_FILE];

pub trait Progress: Sync {
    /// Adds `size` bytes of the archive to the expected total. This is called for each shard.
    fn expect(&self, size: u64);
    fn advance(&self, size: u64);
    /// Is called with each database's initial state, and with its state after each commit that is replayed.
    fn pass(&self, database: CopyId, state: &State);
}

pub struct Restored {
    pub timeline: u64,
    /// The last restored entry of shard 0, and a time at which the restored data was current.
    pub index: LogIndex,
    pub time: Time,
    /// The restored databases, sorted by name.
    pub databases: Vec<RestoredDatabase>,
    /// When a later timeline began, which has no base backup and so cannot be restored.
    pub unfinished_timeline: Option<Time>,
    /// Databases about which the shards' archives disagree, each with its name.
    pub discrepancies: Vec<(String, Discrepancy)>,
    /// With several shards, the moment of each one's last entry.
    pub shards: BTreeMap<u32, Time>,
    /// The databases that are left out because the backup has no good copy, each with why it could not be copied.
    pub uncopied: Vec<(String, String)>,
    /// What was wrong with the base backups that were passed over for earlier ones.
    pub damage: Vec<String>,
}

pub struct RestoredDatabase {
    pub id: CopyId,
    pub name: String,
    pub state: State,
}

/// Restores into `data`, which must be missing or empty. A failure leaves the folder as it was.
pub fn restore(
    bucket: &Bucket,
    data: &Path,
    selection: &Selection,
    progress: &dyn Progress,
) -> Result<Restored> {
    let existed = data.exists();
    let lock = lock_empty_folder(data)?;
    let work = data.join(WORK_FOLDER);
    let restored = rebuild(bucket, &work, selection, progress).and_then(|restored| {
        move_into_place(&work, data).map_err(failed("finish restoring into", data))?;
        Ok(restored)
    });
    if restored.is_err() && !data.join(RESULTS[0]).exists() {
        // A failure to clean up is ignored in favour of the error that caused it.
        let _ = fs::remove_dir_all(&work).and_then(|()| fs::remove_file(data.join(LOCK_FILE)));
        if !existed {
            let _ = fs::remove_dir(data);
        }
    }
    drop(lock);
    restored
}

/// Moves the results out of the work folder, and removes that folder only once the move is durable.
fn move_into_place(work: &Path, data: &Path) -> io::Result<()> {
    for name in RESULTS {
        fs::rename(work.join(name), data.join(name))?;
    }
    File::open(data)?.sync_all()?;
    fs::remove_dir(work)?;
    for folder in std::path::absolute(data)?.ancestors().take(2) {
        File::open(folder)?.sync_all()?;
    }
    Ok(())
}

/// Fails if a restore into `data` is under way, or was cut short.
pub fn check_not_restoring(data: &Path) -> Result<()> {
    match data.join(WORK_FOLDER).exists() {
        true => Err(Error::Invalid(format!(
            "a restore into {} was not finished; empty the folder, and run `dolerite restore` again",
            data.display()
        ))),
        false => Ok(()),
    }
}

/// Takes the lock that a server takes, and makes an empty work folder.
fn lock_empty_folder(data: &Path) -> Result<File> {
    let unusable = || failed("restore into", data);
    fs::create_dir_all(data).map_err(unusable())?;
    for entry in fs::read_dir(data).map_err(unusable())? {
        let name = entry.map_err(unusable())?.file_name();
        if ![WORK_FOLDER, LOCK_FILE, "lost+found"]
            .iter()
            .any(|harmless| name == *harmless)
        {
            return Err(Error::Invalid(format!(
                "{} is not empty: it has {}. A restore overwrites nothing, so give it a new folder",
                data.display(),
                name.display()
            )));
        }
    }
    let lock = File::options()
        .create(true)
        .append(true)
        .open(data.join(LOCK_FILE));
    let lock = lock.map_err(unusable())?;
    if lock.try_lock().is_err() {
        return Err(Error::Invalid(format!(
            "another process is using {}",
            data.display()
        )));
    }
    let work = data.join(WORK_FOLDER);
    if work.exists() {
        fs::remove_dir_all(&work).map_err(unusable())?;
    }
    fs::create_dir(&work)
        .and_then(|()| File::open(data)?.sync_all())
        .map_err(unusable())?;
    Ok(lock)
}

fn rebuild(
    bucket: &Bucket,
    folder: &Path,
    selection: &Selection,
    progress: &dyn Progress,
) -> Result<Restored> {
    let scratch = Shard::open(
        Arc::new(OsDisk),
        folder,
        0,
        dolerite_store::Options::default(),
    )?;
    let fetcher = Fetcher {
        scratch: &scratch,
        progress,
    };
    let merger = shards::Merger {
        fetcher,
        bucket,
        selection,
    };
    let (fetched, discrepancies) = merger.merge()?;
    let restored = describe(selection, &fetched, discrepancies)?;
    fetched.rebuild.install(&scratch, restored.index)?;
    let from = RestoredFrom {
        archive: fetched.archive,
        last_segment: if restored.shards.is_empty() {
            fetched.last_segment
        } else {
            0
        },
        timeline: restored.timeline,
        index: restored.index,
    };
    Identity::create(folder, Some(from))?;
    Ok(restored)
}

/// Summarizes the restore, and fails if the requested database is not in it.
fn describe(
    selection: &Selection,
    fetched: &Fetched,
    discrepancies: Vec<(String, Discrepancy)>,
) -> Result<Restored> {
    let (time, mut databases) = (fetched.time, Vec::new());
    for (&id, database) in fetched.rebuild.databases() {
        databases.push(RestoredDatabase {
            id,
            name: database.name.clone(),
            state: database.state,
        });
    }
    databases.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    let uncopied = fetched.uncopied.iter();
    let mut uncopied = Vec::from_iter(uncopied.map(|one| (one.name.clone(), one.problem.clone())));
    uncopied.retain(|(name, _)| name != selection.directory.0);
    let is_asked_for = |(name, _): &&(String, String)| {
        databases.is_empty() || selection.database.as_ref() == Some(name)
    };
    if let Some((name, problem)) = uncopied.iter().find(is_asked_for) {
        return Err(Error::NotKept(format!(
            "the backup has no good copy of database \"{name}\" at {time}, since its server could not copy it: \
             {problem}"
        )));
    }
    match &selection.database {
        Some(name) if databases.iter().all(|one| one.name != *name) => {
            return Err(Error::UnknownDatabase(format!(
                "there was no database \"{name:.128}\" at {time}; for a dropped one, give a --time before that"
            )));
        }
        None if databases.is_empty() => {
            return Err(Error::NotKept(format!("there was no database at {time}")));
        }
        _ => {}
    }
    Ok(Restored {
        timeline: fetched.timeline,
        index: fetched.index,
        time,
        databases,
        unfinished_timeline: fetched.unfinished_timeline,
        discrepancies,
        shards: fetched.shards.clone(),
        uncopied,
        damage: fetched.damage.clone(),
    })
}
