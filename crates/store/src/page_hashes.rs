//! The hash of each page of a base file, and which pages have been found not to match.
//!
//! The hashes count only if they add up to the database's checksum, which the manifest and the log protect.
//! Their file is therefore a cache that needs no atomic update: what is torn, stale or missing in it is computed
//! again from the base file. Once loaded they stay in memory, out of the disk's reach.
//!
//! ```text
//! sector:  63 hashes u64 | checksum u64, seeded with the base file's id plus the sector's number
//! ```

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use parking_lot::Mutex;

use crate::codec::checksum;
use crate::folder::Folder;
use crate::pages::Array;
use crate::state::{page_hash, page_offset};
use crate::{FileId, Handle, Result, State};

const SECTOR: usize = 512;
const PER_SECTOR: usize = SECTOR / 8 - 1;
const READ_SIZE: usize = 1 << 20;

pub(crate) fn hashes_name(file: FileId) -> String {
    format!("{file:016x}")
}

#[derive(Default)]
pub(crate) struct PageHashes {
    file: FileId,
    by_page: Array<AtomicU64>,
    /// The highest page that has been given a hash.
    count: AtomicU32,
    /// Until the hashes are known, no base page can be told from a damaged one.
    are_known: AtomicBool,
    has_tried_to_load: Mutex<bool>,
    unsaved_sectors: Mutex<BTreeSet<u32>>,
}

fn sector_of(page: u32) -> u32 {
    (page - 1) / PER_SECTOR as u32
}

impl PageHashes {
    pub fn new(file: FileId) -> Self {
        Self {
            file,
            ..Self::default()
        }
    }

    #[inline]
    pub fn are_known(&self) -> bool {
        self.are_known.load(Acquire)
    }

    /// Whether loading the hashes has been tried, and has failed.
    pub fn are_lost(&self) -> bool {
        !self.are_known() && *self.has_tried_to_load.lock() && !self.are_known()
    }

    #[inline]
    pub fn get(&self, page: u32) -> u64 {
        self.by_page.get(page).map_or(0, |hash| hash.load(Relaxed))
    }

    pub fn set(&self, hashes: impl Iterator<Item = (u32, u64)>) {
        let mut unsaved = self.unsaved_sectors.lock();
        for (page, hash) in hashes {
            self.by_page.get_or_grow(page).store(hash, Relaxed);
            self.count.fetch_max(page, Relaxed);
            unsaved.insert(sector_of(page));
        }
    }

    /// Takes the hashes of all pages at `state`. Returns false, and takes none, unless they add up.
    #[must_use]
    pub fn accept(&self, hashes: &[u64], state: &State) -> bool {
        let sum = hashes.iter().fold(0, |sum, hash| sum ^ hash);
        let is_right = (hashes.len(), sum) == (state.page_count as usize, state.checksum);
        if is_right {
            self.set((1..).zip(hashes.iter().copied()));
            self.are_known.store(true, Release);
        }
        is_right
    }

    /// Does nothing after the first call. `logged` gives the hash of each page that the log has changed on the
    /// way to `state`.
    pub fn load(
        &self,
        folder: &Folder,
        base: &Handle,
        state: &State,
        logged: impl Fn(u32) -> Option<u64>,
    ) {
        let mut has_tried = self.has_tried_to_load.lock();
        if *has_tried || self.are_known() {
            return;
        }
        let stored = self.read(folder, state.page_count);
        let pages = 1..=state.page_count;
        let known = |page| logged(page).or(stored[page as usize - 1]);
        if self.accept(&complete(base, state, known), state) {
            let stale = pages.filter(|&page| stored[page as usize - 1] != Some(self.get(page)));
            *self.unsaved_sectors.lock() = stale.map(sector_of).collect();
        } else if stored.iter().any(Option::is_some) {
            // A write to the file of hashes may have been lost.
            let _ = self.accept(&complete(base, state, logged), state);
        }
        *has_tried = true;
    }

    /// Returns each page's stored hash, or `None` where its sector is missing or damaged.
    fn read(&self, folder: &Folder, page_count: u32) -> Vec<Option<u64>> {
        let mut hashes = vec![None; page_count as usize];
        if page_count == 0 {
            return hashes;
        }
        let Ok(file) = folder.open(&hashes_name(self.file)) else {
            return hashes;
        };
        let mut buffer = Vec::new();
        let pieces = hashes.chunks_mut(READ_SIZE / SECTOR * PER_SECTOR);
        for (offset, piece) in (0..).step_by(READ_SIZE).zip(pieces) {
            buffer.resize(piece.len().div_ceil(PER_SECTOR) * SECTOR, 0);
            file.read_or_zero(&mut buffer, offset, SECTOR);
            let sectors = (offset as usize / SECTOR..).zip(buffer.as_chunks::<SECTOR>().0);
            for ((number, sector), hashes) in sectors.zip(piece.chunks_mut(PER_SECTOR)) {
                let words = sector.as_chunks().0;
                if words[PER_SECTOR] == self.checksum(number as u32, sector) {
                    for (hash, word) in hashes.iter_mut().zip(words) {
                        *hash = Some(u64::from_le_bytes(*word));
                    }
                }
            }
        }
        hashes
    }

    fn checksum(&self, number: u32, sector: &[u8; SECTOR]) -> [u8; 8] {
        let salt = u64::from(self.file).wrapping_add(number.into());
        checksum(salt, &sector[..8 * PER_SECTOR]).to_le_bytes()
    }

    fn encode(&self, number: u32) -> [u8; SECTOR] {
        let mut sector = [0; SECTOR];
        for (place, word) in (1..).zip(&mut sector.as_chunks_mut().0[..PER_SECTOR]) {
            let page = (number * PER_SECTOR as u32).saturating_add(place);
            *word = self.get(page).to_le_bytes();
        }
        let sum = self.checksum(number, &sector);
        sector[8 * PER_SECTOR..].copy_from_slice(&sum);
        sector
    }

    pub fn has_unsaved(&self) -> bool {
        self.are_known() && !self.unsaved_sectors.lock().is_empty()
    }

    /// Writes and syncs the sectors that have changed. The caller syncs the folder.
    pub fn save(&self, folder: &Folder) -> Result<()> {
        let name = hashes_name(self.file);
        let numbers = std::mem::take(&mut *self.unsaved_sectors.lock());
        let write = || {
            folder.recreate()?;
            // A new file lacks the sectors that have not changed, until a scrub notices.
            let create = |_| folder.remove(&name).and_then(|()| folder.create(&name));
            let file = folder.open(&name).or_else(create)?;
            let sectors = numbers
                .iter()
                .map(|&number| (number + 1, self.encode(number)));
            file.write_pages(sectors)?;
            file.sync()
        };
        // After a failure, the next save writes the same sectors again (invariant 8).
        write().inspect_err(|_| self.unsaved_sectors.lock().extend(&numbers))
    }

    /// Compares the file with memory, so that the next save rewrites what is damaged in it.
    pub fn scrub(&self, folder: &Folder) {
        let stored = (1..).zip(self.read(folder, self.count.load(Relaxed)));
        let wrong = stored.filter(|&(page, stored)| stored != Some(self.get(page)));
        let wrong = BTreeSet::from_iter(wrong.map(|(page, _)| sector_of(page)));
        self.unsaved_sectors.lock().extend(wrong);
    }
}

/// The hash of every page at `state`. Those that `known` lacks are computed from `base`.
pub(crate) fn complete(
    base: &Handle,
    state: &State,
    known: impl Fn(u32) -> Option<u64>,
) -> Vec<u64> {
    let size = state.page_size.max(512) as usize;
    let mut hashes = Vec::with_capacity(state.page_count as usize);
    let mut buffer = Vec::new();
    for first in (1..=state.page_count).step_by(READ_SIZE / size) {
        let pages = (first..=state.page_count).take(READ_SIZE / size);
        buffer.resize(pages.clone().count() * size, 0);
        if pages.clone().any(|page| known(page).is_none()) {
            base.read_or_zero(&mut buffer, page_offset(first, state.page_size), size);
        }
        let hash = |(page, bytes)| known(page).unwrap_or_else(|| page_hash(page, bytes));
        hashes.extend(pages.zip(buffer.chunks(size)).map(hash));
    }
    hashes
}

/// A set of page numbers that is read without a lock, and at no cost while it is empty.
#[derive(Default)]
pub(crate) struct PageSet {
    words: Array<AtomicU64>,
    count: AtomicU64,
}

impl PageSet {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count.load(SeqCst) == 0
    }

    #[inline]
    pub fn contains(&self, page: u32) -> bool {
        let has_bit = |word: &AtomicU64| word.load(SeqCst) & 1 << (page % 64) != 0;
        !self.is_empty() && self.words.get(page / 64).is_some_and(has_bit)
    }

    /// Returns whether the page is new to the set.
    pub fn insert(&self, page: u32) -> bool {
        let bit = 1 << (page % 64);
        // The count is raised first, so that it is never less than the number of bits.
        self.count.fetch_add(1, SeqCst);
        let is_new = self.words.get_or_grow(page / 64).fetch_or(bit, SeqCst) & bit == 0;
        if !is_new {
            self.count.fetch_sub(1, SeqCst);
        }
        is_new
    }

    pub fn remove(&self, page: u32) {
        let bit = 1 << (page % 64);
        if self.contains(page)
            && self.words.get_or_grow(page / 64).fetch_and(!bit, SeqCst) & bit != 0
        {
            self.count.fetch_sub(1, SeqCst);
        }
    }
}
