//! Whether a watched key has changed.
//!
//! `WATCH` takes a fingerprint of the key, which shows any change, through any protocol and across a change of
//! leader. It misses a key that was changed and changed back, so the leader also remembers recent writes. If that
//! memory misses one too, the transaction is still serializable: every read checks the watches on its keys, so the
//! client cannot have seen the value in between.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use bytes::Bytes;
use twox_hash::XxHash3_128;

use super::hashes::each_field;
use super::keyspace::{Keyspace, Result};
use super::{Reply, Watch};

const SLOTS: usize = 1 << 16;
/// These bits of a slot count the watches begun, and the others hold a part of the key's hash.
const COUNT_MASK: u64 = (1 << 40) - 1;

/// A lossy table that gives, for a key, how many watches had begun when it was last written.
pub(super) struct RecentWrites {
    /// A random number that tells this table from those of other nodes, and of earlier starts.
    origin: u64,
    watches_begun: AtomicU64,
    /// Allocated by the first `WATCH`, so that other caches pay nothing.
    slots: OnceLock<Box<[AtomicU64]>>,
}

impl RecentWrites {
    pub fn new() -> Self {
        Self {
            origin: fastrand::u64(..),
            watches_begun: AtomicU64::new(0),
            slots: OnceLock::new(),
        }
    }

    fn begin_watch(&self) -> u64 {
        (self.slots).get_or_init(|| (0..SLOTS).map(|_| AtomicU64::new(0)).collect());
        (self.watches_begun.fetch_add(1, SeqCst) + 1) & COUNT_MASK
    }

    fn slot(&self, hash: u64) -> Option<&AtomicU64> {
        Some(&self.slots.get()?[hash as usize % SLOTS])
    }

    pub fn record(&self, hash: u64) {
        if let Some(slot) = self.slot(hash) {
            let count = self.watches_begun.load(SeqCst) & COUNT_MASK;
            slot.store(hash & !COUNT_MASK | count, SeqCst);
        }
    }

    fn is_written_since(&self, hash: u64, watch: &Watch) -> bool {
        let recorded = self.slot(hash).map_or(0, |slot| slot.load(SeqCst));
        watch.origin == self.origin
            && (recorded ^ hash) & !COUNT_MASK == 0
            && recorded & COUNT_MASK >= watch.number
    }
}

pub(super) async fn watch(keyspace: &mut Keyspace<'_>, keys: &[Bytes]) -> Result<Reply> {
    let (number, mut watches) = (keyspace.cache.writes.begin_watch(), Vec::new());
    for key in keys {
        watches.push(Watch {
            database: keyspace.database,
            key: key.clone(),
            origin: keyspace.cache.writes.origin,
            number,
            fingerprint: fingerprint(keyspace, key).await?,
        });
    }
    Ok(Reply::Watches(watches))
}

pub(super) async fn has_changed(keyspace: &mut Keyspace<'_>, watch: &Watch) -> Result<bool> {
    let hash = keyspace.hash(&watch.key);
    Ok(keyspace.cache.writes.is_written_since(hash, watch)
        || fingerprint(keyspace, &watch.key).await? != watch.fingerprint)
}

async fn fingerprint(keyspace: &mut Keyspace<'_>, key: &[u8]) -> Result<u128> {
    let Some(entry) = keyspace.entry(key).await? else {
        return Ok(0);
    };
    let mut hasher = Box::new(XxHash3_128::new());
    let mut add = |bytes: &[u8]| {
        hasher.write(&(bytes.len() as u64).to_le_bytes());
        hasher.write(bytes);
    };
    add(&entry.expires_at.unwrap_or_default().to_le_bytes());
    add(&entry.value);
    if entry.is_hash {
        each_field(keyspace, key, add).await?;
    }
    Ok(hasher.finish_128())
}
