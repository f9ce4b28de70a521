//! One event loop's copies of the keys that it has read, in front of SQLite.
//!
//! A copy lists the pages that SQLite read to find it. While the schema and those pages are unchanged, the
//! same search would give the same answer, so the copy is valid. That holds whoever writes, and on any node,
//! because the store reports the pages of every commit.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use dolerite_store::{CommitNumber, Database, PublishedCommit};
use hashbrown::HashTable;

use super::is_live;

/// Pages whose numbers differ by a multiple of this share a slot, which can only make a copy look stale.
const PAGE_SLOTS: usize = 1 << 16;
/// The most bytes in one copy.
const MAX_COPY_SIZE: usize = 16 << 10;
/// About what a copy takes besides its bytes, including the hash table's empty buckets.
const OVERHEAD: usize = 2 * size_of::<HotKey>();

/// When each page of a database last changed.
pub(super) struct PageChanges {
    changed_at: Box<[AtomicU64]>,
    all_changed_at: AtomicU64,
    /// Readers see a commit a moment before its pages are recorded here.
    recorded_up_to: AtomicU64,
}

impl PageChanges {
    pub fn follow(database: &Database) -> Arc<Self> {
        let changes = Arc::new(Self {
            changed_at: (0..PAGE_SLOTS).map(|_| AtomicU64::new(0)).collect(),
            all_changed_at: AtomicU64::new(0),
            recorded_up_to: AtomicU64::new(0),
        });
        let listener = changes.clone();
        database.listen(move |published| listener.record(published));
        changes
    }

    fn record(&self, published: &PublishedCommit<'_>) {
        let commit = u64::from(published.commit);
        match published.pages {
            Some(pages) if commit == self.recorded_up_to.load(Relaxed) + 1 => {
                (pages.iter()).for_each(|&page| self.slot(page).store(commit, Relaxed));
            }
            _ => self.all_changed_at.store(commit, Relaxed),
        }
        self.recorded_up_to.store(commit, Release);
    }

    fn slot(&self, page: u32) -> &AtomicU64 {
        &self.changed_at[page as usize % PAGE_SLOTS]
    }

    /// Whether `pages` are known to be the same at commit `now` as they were at `then`.
    fn are_same(
        &self,
        mut pages: impl Iterator<Item = u32>,
        then: CommitNumber,
        now: CommitNumber,
    ) -> bool {
        let then = u64::from(then);
        let now = u64::from(now);
        then <= now
            && self.recorded_up_to.load(Acquire) >= now
            && self.all_changed_at.load(Relaxed) <= then
            && pages.all(|page| self.slot(page).load(Relaxed) <= then)
    }
}

/// What a search for one string found.
pub(super) struct Found<'a> {
    pub value: Option<&'a [u8]>,
    pub expires_at: Option<i64>,
}

impl<'a> Found<'a> {
    #[inline]
    pub fn value_at(&self, now: impl FnOnce() -> i64) -> Option<&'a [u8]> {
        (self.value).filter(|_| is_live(self.expires_at, now))
    }
}

struct HotKey {
    hash: u64,
    /// The latest commit at which the copy is known to be valid.
    commit: CommitNumber,
    /// This is `i64::MAX` for a key that does not expire, which is smaller than an `Option`.
    expires_at: i64,
    /// The key, the value, and the numbers of the pages.
    bytes: Box<[u8]>,
    key_end: u16,
    value_end: u16,
    database: u8,
    exists: bool,
    was_used: bool,
}

impl HotKey {
    fn is_of(&self, hash: u64, database: u8, key: &[u8]) -> bool {
        (self.hash, self.database) == (hash, database) && self.bytes[..self.key_end.into()] == *key
    }

    fn pages(&self) -> impl Iterator<Item = u32> {
        let (numbers, _) = self.bytes[self.value_end.into()..].as_chunks();
        numbers.iter().copied().map(u32::from_ne_bytes)
    }

    fn size(&self) -> usize {
        self.bytes.len() + OVERHEAD
    }
}

#[derive(Default)]
pub(super) struct HotKeys {
    copies: HashTable<HotKey>,
    size: usize,
    /// The CLOCK hand, which drops the copies that have not been used since it last passed them.
    hand: usize,
}

impl HotKeys {
    /// The caller must have checked that the schema at `commit` is the one under which the copies were made.
    #[inline]
    pub fn get(
        &mut self,
        (hash, database, key): (u64, u8, &[u8]),
        commit: CommitNumber,
        changes: &PageChanges,
    ) -> Option<Found<'_>> {
        let copy = (self.copies).find_mut(hash, |copy| copy.is_of(hash, database, key))?;
        if copy.commit != commit && !changes.are_same(copy.pages(), copy.commit, commit) {
            return None;
        }
        (copy.commit, copy.was_used) = (commit, true);
        Some(Found {
            value: (copy.exists).then(|| &copy.bytes[copy.key_end.into()..copy.value_end.into()]),
            expires_at: Some(copy.expires_at).filter(|&end| end != i64::MAX),
        })
    }

    /// Keeps what was `found` in `pages` at `commit`, within `budget` bytes in all.
    pub fn put(
        &mut self,
        (hash, database, key): (u64, u8, &[u8]),
        found: &Found<'_>,
        (commit, pages): (CommitNumber, &[u32]),
        budget: usize,
    ) {
        if let Ok(old) = (self.copies).find_entry(hash, |copy| copy.is_of(hash, database, key)) {
            self.size -= old.remove().0.size();
        }
        let value = found.value.unwrap_or_default();
        let length = key.len() + value.len() + size_of_val(pages);
        if length > MAX_COPY_SIZE || length + OVERHEAD > budget {
            return;
        }
        let mut bytes = Vec::with_capacity(length);
        bytes.extend_from_slice(key);
        bytes.extend_from_slice(value);
        bytes.extend(pages.iter().flat_map(|page| page.to_ne_bytes()));
        let copy = HotKey {
            hash,
            commit,
            expires_at: found.expires_at.unwrap_or(i64::MAX),
            bytes: bytes.into(),
            key_end: key.len() as u16,
            value_end: (key.len() + value.len()) as u16,
            database,
            exists: found.value.is_some(),
            was_used: false,
        };
        self.shrink_to(budget - copy.size());
        self.size += copy.size();
        self.copies.insert_unique(hash, copy, |copy| copy.hash);
    }

    fn shrink_to(&mut self, size: usize) {
        while self.size > size {
            // An odd stride visits every bucket, and leaves no long runs of full ones behind.
            self.hand = self.hand.wrapping_add(0x9e37_79b1) % self.copies.num_buckets();
            if let Ok(mut copy) = self.copies.get_bucket_entry(self.hand)
                && !std::mem::take(&mut copy.get_mut().was_used)
            {
                self.size -= copy.remove().0.size();
            }
        }
    }
}
