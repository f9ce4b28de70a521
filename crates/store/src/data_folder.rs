//! The layout of a data folder, and the shards beside shard 0, which come and go while the node runs.
//!
//! ```text
//! databases/NAME.db             shard 0's base files, and after a clean stop links to all others
//! shards/N/manifest             with watermark, log/, staging/ and hashes/
//! shards/N/databases/NAME.db    the base files of any other shard
//! shards/N/seat                 the shard's member record
//! shards/N.seated               an empty file, which shows that a missing member record has been lost
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::Arc;

use bytes::Buf;

use crate::base_file::database_file_name;
use crate::codec::{seal, unseal};
use crate::disk::Disk;
use crate::folder::{Folder, failed};
use crate::log::{OnLoss, SET_ASIDE, has_history, lost_votes_error, open_or_salvage};
use crate::shard::Shared;
use crate::{Database, Result, Shard};

const MAGIC: &[u8; 8] = b"DOLERSEA";
const MEMBER_RECORD: &str = "seat";
const MARKER_SUFFIX: &str = ".seated";

fn marker_name(number: u32) -> String {
    format!("{number}{MARKER_SUFFIX}")
}

pub(crate) fn shard_folder(data: &Folder, number: u32) -> Result<Folder> {
    data.child("shards")?.child(&number.to_string())
}

/// Shards keep their base files apart, since two may have a database of one name while it moves or one of them lags.
pub(crate) fn databases_folder(
    data: &Folder,
    shard_folder: &Folder,
    number: u32,
) -> Result<Folder> {
    if number == 0 { data } else { shard_folder }.child("databases")
}

/// Says which member of its Raft group a shard's folder is. The record outlasts the data, so that a member which has
/// forgotten its log and its votes is never brought back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemberRecord {
    pub member: u64,
    /// Whether the member has left its Raft group.
    pub is_vacated: bool,
}

/// The data folder around an open shard. The shards that it opens share that shard's disk and page memory.
pub struct DataFolder<'a> {
    pub(crate) shared: &'a Shared,
}

impl DataFolder<'_> {
    /// Fails if shard 0 is empty. In a folder that has joined a cluster, it must not pass for a new one.
    pub fn check_has_system_shard(disk: Arc<dyn Disk>, data: &Path) -> Result<()> {
        let folder = shard_folder(&Folder::new(disk, data), 0)?;
        if !has_history(&folder)? {
            return Err(lost_votes_error(folder.path_of("log")));
        }
        Ok(())
    }

    /// Replaces a small file in `folder`, which is on the same disk, atomically and durably.
    pub fn replace_file(&self, folder: &Path, name: &str, bytes: &[u8]) -> Result<()> {
        Folder::new(self.shared.data.disk(), folder).replace(name, bytes)
    }

    /// Reads the member record of each shard but shard 0, by shard number.
    pub fn member_records(&self) -> Result<BTreeMap<u32, MemberRecord>> {
        let mut records = BTreeMap::new();
        let names = self.shared.data.child("shards")?.list()?;
        let numbers = names
            .iter()
            .filter_map(|name| name.trim_end_matches(MARKER_SUFFIX).parse().ok());
        for number in BTreeSet::from_iter(numbers.filter(|&number: &u32| number > 0)) {
            let folder = shard_folder(&self.shared.data, number)?;
            let is_marked = names.contains(&marker_name(number));
            if folder.contains(MEMBER_RECORD)? {
                // The last process may have died between writing the record and syncing its folder.
                folder.sync()?;
                let file = folder.open(MEMBER_RECORD)?;
                let record = unseal(&file, MAGIC, &file.read_all()?, |input| {
                    Ok(MemberRecord {
                        member: input.try_get_u64_le()?,
                        is_vacated: input.try_get_u8()? != 0,
                    })
                })?;
                records.insert(number, record);
                if !is_marked {
                    // If the disk is full, a later start writes the marker.
                    let _ = self.write_marker(number);
                }
            } else if is_marked || has_history(&folder)? {
                // Hosting the shard anew would erase the log, and bring the member back without its votes.
                return Err(lost_votes_error(folder.path_of(MEMBER_RECORD)));
            }
        }
        Ok(records)
    }

    pub fn write_member_record(&self, number: u32, record: MemberRecord) -> Result<()> {
        let mut body = record.member.to_le_bytes().to_vec();
        body.push(record.is_vacated.into());
        shard_folder(&self.shared.data, number)?.replace(MEMBER_RECORD, &seal(MAGIC, &body))?;
        self.write_marker(number)
    }

    fn write_marker(&self, number: u32) -> Result<()> {
        let shards = self.shared.data.child("shards")?;
        shards.create(&marker_name(number))?;
        shards.sync()
    }

    pub fn open_shard(&self, number: u32) -> Result<Shard> {
        let Shared { data, frames, .. } = self.shared;
        let mut options = self.shared.options;
        options.seed = options.seed.map(|_| self.shared.new_id());
        open_or_salvage(data, number, OnLoss::Refill, || {
            Shard::open_in(data, number, options, Some(frames.clone()))
        })
    }

    /// Removes all of a shard but its member record. A shard that has been open must be discarded first.
    pub fn erase_shard(&self, number: u32) -> Result<()> {
        let folder = shard_folder(&self.shared.data, number)?;
        for name in folder.list()? {
            match &*name {
                MEMBER_RECORD => {}
                "log" | "staging" | "databases" | "hashes" | SET_ASIDE => {
                    let inner = folder.child(&name)?;
                    for file in inner.list()? {
                        inner.remove(&file)?;
                    }
                    inner.sync()?;
                }
                _ => folder.remove(&name)?,
            }
        }
        folder.sync()
    }
}

/// Gives each database that the closed `shard` owns a second name, in the data folder's `databases/`.
pub fn link_databases(shard: &Shard) -> Result<()> {
    let links = shard.shared.data.child("databases")?;
    for database in shard.databases() {
        if database.check_ownership().is_err() {
            continue;
        }
        let name = database_file_name(database.name());
        let original = shard.shared.databases.path_of(&name);
        let link = links.path_of(&name);
        match links.disk().hard_link(&original, &link) {
            // Most likely a shard that lags has not applied a move or a drop.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                tracing::warn!(
                    "{} is another file; this database's is {}",
                    link.display(),
                    original.display()
                );
            }
            linked => linked.map_err(failed("link", &link))?,
        }
    }
    links.sync()
}

/// Undoes [`link_databases`], before any shard starts. `first` is shard 0.
pub fn unlink_databases(shard: &Shard, first: &Shard) -> Result<()> {
    // Copying the data folder may have made two files of one, so files are compared by their size and by SQLite's
    // header, which counts their changes.
    fn fingerprint(folder: &Folder, name: &str) -> Result<(u64, [u8; 100])> {
        let file = folder.open(name)?;
        let mut header = [0; 100];
        file.read_at(&mut header, 0)?;
        Ok((file.size()?, header))
    }
    let (originals, links) = (&shard.shared.databases, &first.shared.databases);
    let file_name = |database: Arc<Database>| database_file_name(database.name());
    let in_first = BTreeSet::from_iter(first.databases().into_iter().map(file_name));
    let mut has_removed = false;
    for name in originals.list()? {
        if !in_first.contains(&name)
            && links.contains(&name)?
            && fingerprint(links, &name)? == fingerprint(originals, &name)?
        {
            links.remove(&name)?;
            has_removed = true;
        }
    }
    if has_removed { links.sync() } else { Ok(()) }
}
