//! The page check: whether a transaction's private pages can go onto a tip that has moved.
//!
//! They can if nothing that it read or wrote has changed, and it neither resized the file nor touched the
//! free list. Written pages count because SQLite takes pages from the free list without reading them.
//! Page 1 changes with every commit, so it is compared by its bytes, less those in [`EXEMPT`].

use std::ops::Range;

use dolerite_store::{Reader, WriteSet};
use hashbrown::HashSet;

use crate::Result;
use crate::header::{CHANGE_COUNTER, FIRST_TRUNK, PAGE_COUNT, SCHEMA_COOKIE, VALID_FOR, number};

const SIZE_AND_FREE_LIST: Range<usize> = PAGE_COUNT.start..SCHEMA_COOKIE.start;
const EXEMPT: [Range<usize>; 2] = [24..40, 92..100];
/// About what one page takes in the set.
const BYTES_PER_PAGE: usize = 8;

/// The pages that a `BEGIN CONCURRENT` transaction has read.
pub(crate) struct ReadSet {
    pages_read: HashSet<u32>,
    max_pages: usize,
    /// The transaction has read too much to keep track of, or has depended on the exempt bytes.
    is_unknown: bool,
    pub has_written: bool,
}

impl ReadSet {
    pub fn new(limit: usize) -> Self {
        Self {
            pages_read: HashSet::new(),
            max_pages: limit / BYTES_PER_PAGE,
            is_unknown: false,
            has_written: false,
        }
    }

    pub fn record_read(&mut self, page: u32) {
        self.is_unknown |= self.pages_read.len() >= self.max_pages;
        if !self.is_unknown {
            self.pages_read.insert(page);
        }
    }

    pub fn invalidate(&mut self) {
        self.is_unknown = true;
    }

    /// Makes `reader` the writer and `write_set` fit the tip, if the check passes. Otherwise the write set must be
    /// dropped.
    pub fn rebase_on_tip(&self, reader: &mut Reader, write_set: &mut WriteSet) -> Result<bool> {
        if reader.upgrade()? {
            return Ok(true);
        }
        if self.is_unknown || write_set.has_resized(reader) {
            return Ok(false);
        }
        let before = reader.page(1)?.to_vec();
        let mut ours = write_set.page(reader, 1)?.to_vec();
        let touched = self.pages_read.iter().copied().chain(write_set.written());
        // Taking one page and freeing another leaves the header as it was. Nor would a rival transaction show: SQLite
        // does not write a page that it takes and frees again.
        let first_trunk = number(&before, FIRST_TRUNK);
        if ours[SIZE_AND_FREE_LIST] != before[SIZE_AND_FREE_LIST]
            || touched.clone().any(|page| page == first_trunk)
            || !reader.catch_up(touched.filter(|&page| page != 1))?
        {
            return Ok(false);
        }

        let theirs = reader.page(1)?;
        let mut expected = before;
        for range in EXEMPT {
            expected[range.clone()].copy_from_slice(&theirs[range.clone()]);
            ours[range.clone()].copy_from_slice(&theirs[range]);
        }
        if expected != theirs {
            return Ok(false);
        }
        // Other connections keep their cached pages unless the counter moves.
        let counter = number(&ours, CHANGE_COUNTER).wrapping_add(1).to_be_bytes();
        ours[CHANGE_COUNTER].copy_from_slice(&counter);
        ours[VALID_FOR].copy_from_slice(&counter);
        write_set.rebase(reader);
        write_set.write(1, &ours)?;
        Ok(true)
    }
}
