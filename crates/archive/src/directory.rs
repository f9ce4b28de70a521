//! Says which shards' archives hold each database. Shard 0 stores this in a database of its own, which the caller
//! reads, because this crate cannot run SQL.

use dolerite_store::{CommitNumber, CopyId, DatabaseId, LogIndex};

pub struct Directory {
    /// The id under which the archives of all shards but shard 0 are stored.
    pub layout: u64,
    /// Among databases that have had the same name, the latest comes first.
    pub databases: Vec<DatabaseRecord>,
}

pub struct DatabaseRecord {
    pub name: String,
    pub database_id: DatabaseId,
    /// The current copies: none if the database has been dropped, and two while it moves, the older first.
    pub present: Vec<CopyRecord>,
    /// The copies that no longer exist, latest first.
    pub former: Vec<CopyRecord>,
}

/// A database's copy in one shard.
#[derive(Clone, Copy)]
pub struct CopyRecord {
    pub shard: u32,
    pub id: CopyId,
    /// If the database has moved on, its last commit here.
    pub last_commit: Option<CommitNumber>,
    /// If the copy has been removed, an entry of the shard's log by which that had happened.
    pub last_index: Option<LogIndex>,
}

impl DatabaseRecord {
    /// All copies, latest first.
    pub fn copy_records(&self) -> impl Iterator<Item = CopyRecord> {
        self.present.iter().rev().chain(&self.former).copied()
    }

    /// The copies that may have made `commit`, the older first.
    pub fn copy_records_with(&self, commit: CommitNumber) -> Vec<CopyRecord> {
        let mut earlier = self.former.iter().rev();
        match earlier.find(|one| one.last_commit.is_none_or(|last| commit <= last)) {
            Some(&copy_record) => vec![copy_record],
            None => self.present.clone(),
        }
    }
}
