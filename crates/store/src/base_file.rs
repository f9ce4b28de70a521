//! The ordinary SQLite file under a database's versions.
//!
//! Every base file starts out in `staging/` under its id, and moves to `databases/NAME.db` once a synced
//! manifest names it (invariant 7). So if a file with the id is staged, that is the one.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::Mutex;

use crate::pages::OVERREAD;
use crate::shard::Shared;
use crate::{Handle, Mapping, Result};

/// Address space is cheap, while a new mapping has to fault every page in again.
const LEAST_CAPACITY: usize = 16 << 20;
const CAPACITY_GROWTH: usize = 4;

pub(crate) struct BaseFile {
    pub id: u64,
    is_staged: Mutex<bool>,
    /// How much of the file may be read through a mapping.
    size: AtomicU64,
}

pub(crate) fn staged_name(id: u64) -> String {
    format!("{id:016x}.db")
}

pub(crate) fn home_name(database: &str) -> String {
    format!("{database}.db")
}

/// Whether `mapping` has room for a file of `size` bytes.
pub(crate) fn fits(mapping: &Mapping, size: u64) -> bool {
    size as usize + OVERREAD <= mapping.capacity()
}

pub(crate) fn map_with_room(file: &Handle, size: u64) -> Result<Arc<Mapping>> {
    let capacity = LEAST_CAPACITY.max(CAPACITY_GROWTH * size as usize);
    file.map(capacity).map(Arc::new)
}

impl BaseFile {
    pub fn new(id: u64, is_staged: bool, size: u64) -> Arc<Self> {
        Arc::new(Self {
            id,
            is_staged: Mutex::new(is_staged),
            size: AtomicU64::new(size),
        })
    }

    #[inline]
    pub fn size(&self) -> u64 {
        self.size.load(Acquire)
    }

    pub fn set_size(&self, size: u64) {
        self.size.store(size, Release);
    }

    pub fn is_staged(&self) -> bool {
        *self.is_staged.lock()
    }

    /// Only for a database's current file: an earlier one's name may have passed to its successor.
    pub fn open(&self, shared: &Shared, database: &str) -> Result<Handle> {
        let is_staged = self.is_staged.lock();
        if *is_staged {
            shared.staging.open(&staged_name(self.id))
        } else {
            shared.databases.open(&home_name(database))
        }
    }

    pub fn move_home(&self, shared: &Shared, database: &str) -> Result<()> {
        let mut is_staged = self.is_staged.lock();
        if *is_staged {
            let (from, to) = (staged_name(self.id), home_name(database));
            shared.staging.rename(&from, &shared.databases, &to)?;
            *is_staged = false;
        }
        Ok(())
    }
}
