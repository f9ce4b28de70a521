//! Checking a copy without the disk space for it. Only the pages that replay will change are written. The
//! others are hashed as they pass, and leave holes.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::entry::{Action, Payload};
use crate::state::page_hash;
use crate::{CopyId, Result, State};

/// The pages that some entries write or cut off, by database.
#[derive(Default)]
pub struct ChangedPages(BTreeMap<CopyId, ChangedSet>);

impl ChangedPages {
    /// An entry that cannot be decoded adds nothing, since its replay will fail.
    pub fn add_entry(&mut self, payload: &[u8]) {
        let changes = Payload::decode(payload).map_or(Vec::new(), |payload| payload.changes);
        for change in changes {
            let Action::Pages(fragment) = change.action else {
                continue;
            };
            let pages = self.0.entry(change.database).or_default();
            pages.all_after = pages.all_after.min(fragment.min_page_count);
            for delta in fragment.deltas().flatten() {
                *pages.bits.entry(delta.number / u64::BITS).or_default() |= bit(delta.number);
            }
        }
    }

    pub(super) fn omit_the_rest(&mut self, database: CopyId, state: &State) -> Omitted {
        let mut changed = self.0.remove(&database).unwrap_or_default();
        changed.all_after = changed.all_after.min(state.page_count);
        let checksum = AtomicU64::new(0);
        Omitted { changed, checksum }
    }
}

struct ChangedSet {
    bits: BTreeMap<u32, u64>,
    all_after: u32,
}

impl Default for ChangedSet {
    fn default() -> Self {
        Self {
            bits: BTreeMap::new(),
            all_after: u32::MAX,
        }
    }
}

fn bit(number: u32) -> u64 {
    1 << (number % u64::BITS)
}

/// The pages that a copy leaves out.
pub(super) struct Omitted {
    changed: ChangedSet,
    checksum: AtomicU64,
}

impl Omitted {
    pub fn contains(&self, number: u32) -> bool {
        let bits = self.changed.bits.get(&(number / u64::BITS));
        number <= self.changed.all_after && bits.is_none_or(|bits| bits & bit(number) == 0)
    }

    pub fn checksum(&self) -> u64 {
        self.checksum.load(Relaxed)
    }

    /// Hashes the omitted ones among `pages`, which start with the number `first`, and calls `write` with the others.
    pub fn filter<'a>(
        &self,
        first: u32,
        pages: impl Iterator<Item = &'a [u8]>,
        mut write: impl FnMut(u32, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut checksum = 0;
        for (number, page) in (first..=u32::MAX).zip(pages) {
            match self.contains(number) {
                true => checksum ^= page_hash(number, page),
                false => write(number, page)?,
            }
        }
        self.checksum.fetch_xor(checksum, Relaxed);
        Ok(())
    }
}
