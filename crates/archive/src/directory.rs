//! Which shards' archives hold a database. Shard 0 keeps that, in a database which the caller reads.

use dolerite_store::{CommitNumber, CopyId, DatabaseId, LogIndex};

pub struct Directory {
    /// What the shards' archives are kept under.
    pub layout: u64,
    /// Of those that have had one name, the latest comes first.
    pub databases: Vec<DatabaseRecord>,
}

pub struct DatabaseRecord {
    pub name: String,
    pub database_id: DatabaseId,
    /// None if it has been dropped, and two while it moves, the older first.
    pub present: Vec<CopyRecord>,
    /// The latest first.
    pub former: Vec<CopyRecord>,
}

/// A database's copy in one shard.
#[derive(Clone, Copy)]
pub struct CopyRecord {
    pub shard: u32,
    pub id: CopyId,
    /// If the database has moved on, its last commit here.
    pub last_commit: Option<CommitNumber>,
    /// If the copy has ended, an entry of the shard's log by which it had.
    pub last_index: Option<LogIndex>,
}

impl DatabaseRecord {
    /// The latest first.
    pub fn copy_records(&self) -> impl Iterator<Item = CopyRecord> {
        self.present.iter().rev().chain(&self.former).copied()
    }

    /// Those that may have made `commit`, the older first.
    pub fn copy_records_with(&self, commit: CommitNumber) -> Vec<CopyRecord> {
        let mut earlier = self.former.iter().rev();
        match earlier.find(|one| one.last_commit.is_none_or(|last| commit <= last)) {
            Some(&copy_record) => vec![copy_record],
            None => self.present.clone(),
        }
    }
}
