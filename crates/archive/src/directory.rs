//! Which shards' archives hold a database. Shard 0 keeps that, in a database which the caller reads.

pub struct Directory {
    /// What the shards' archives are kept under.
    pub layout: u64,
    /// Of those that have had one name, the latest comes first.
    pub residents: Vec<Resident>,
}

pub struct Resident {
    pub name: String,
    pub lineage: u64,
    /// None if it has been dropped, and two while it moves, the older first.
    pub present: Vec<Lodging>,
    /// The latest first.
    pub former: Vec<Lodging>,
}

/// A database's copy in one shard.
#[derive(Clone, Copy)]
pub struct Lodging {
    pub shard: u32,
    pub id: u64,
    /// If the database has moved on, its last commit here.
    pub last_commit: Option<u64>,
    /// If the copy has ended, an entry of the shard's log by which it had.
    pub last_index: Option<u64>,
}

impl Resident {
    /// The latest first.
    pub fn lodgings(&self) -> impl Iterator<Item = Lodging> {
        self.present.iter().rev().chain(&self.former).copied()
    }

    /// Those that may have made `commit`, the older first.
    pub fn lodgings_with(&self, commit: u64) -> Vec<Lodging> {
        let mut earlier = self.former.iter().rev();
        match earlier.find(|one| one.last_commit.is_none_or(|last| commit <= last)) {
            Some(&lodging) => vec![lodging],
            None => self.present.clone(),
        }
    }
}
