//! A transaction's private pages, laid over a pinned commit.

use std::io;
use std::sync::Arc;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use crate::folder::failed;
use crate::pages::{Frames, Page};
use crate::state::{ZEROS, is_page_size, page_hash};
use crate::{Error, Reader, Result};

/// Smaller pages count as this much, since what tracks a page does not shrink with it.
const MIN_CHARGE: u64 = 4096;

pub struct WriteSet {
    frames: Arc<Frames>,
    pages: HashMap<u32, Page>,
    limit: u64,
    page_size: u32,
    page_count: u32,
    /// The fewest pages that there have been. Unwritten pages past that count are zero (invariant 4).
    min_page_count: u32,
}

impl WriteSet {
    /// Starts an empty write set over what `base` has pinned. It may change `limit` bytes of pages.
    pub fn new(base: &Reader, limit: u64) -> Self {
        Self {
            frames: base.database().shared.frames.clone(),
            pages: HashMap::new(),
            limit,
            page_size: base.page_size(),
            page_count: base.page_count(),
            min_page_count: base.page_count(),
        }
    }

    pub fn page_size(&self) -> u32 {
        self.page_size
    }

    pub fn page_count(&self) -> u32 {
        self.page_count
    }

    pub(crate) fn min_page_count(&self) -> u32 {
        self.min_page_count
    }

    /// Whether the page differs from the base's, or may.
    pub fn covers(&self, number: u32) -> bool {
        number > self.min_page_count || self.pages.contains_key(&number)
    }

    pub fn page<'a>(&'a self, base: &'a Reader, number: u32) -> Result<&'a [u8]> {
        match self.pages.get(&number) {
            Some(page)
                if page.needs_check && page_hash(number, page.frame.bytes()) != page.hash =>
            {
                let problem = "a page that the transaction has spilled does not match its hash";
                let folder = base.database().shared.staging.path();
                Err(failed("read", folder)(io::Error::other(problem)))
            }
            None if number <= self.min_page_count => base.page(number),
            _ => Ok(self.unchecked_page(base, number)),
        }
    }

    pub(crate) fn unchecked_page<'a>(&'a self, base: &'a Reader, number: u32) -> &'a [u8] {
        match self.pages.get(&number) {
            Some(page) => page.frame.bytes(),
            None if number > self.min_page_count => &ZEROS[..self.page_size as usize],
            None => base.unchecked_page_in(base.view(), number),
        }
    }

    /// The first page of an empty database sets the page size. After a failure the write set must be dropped.
    pub fn write(&mut self, number: u32, page: &[u8]) -> Result<()> {
        self.write_expecting(number, page, None)
    }

    /// Writes a page that is expected to have `hash`. If one is given, call [`WriteSet::mark_damaged`] after the last
    /// write.
    pub(crate) fn write_expecting(
        &mut self,
        number: u32,
        page: &[u8],
        hash: Option<u64>,
    ) -> Result<()> {
        if self.page_count == 0 {
            self.set_page_size(page.len() as u32);
        }
        assert!(number > 0 && page.len() == self.page_size as usize);
        let charge = MIN_CHARGE.max(self.page_size.into());
        let is_full = (self.pages.len() as u64 + 1) * charge > self.limit;
        let kept = match self.pages.entry(number) {
            Entry::Occupied(kept) => {
                let kept = kept.into_mut();
                kept.frame.overwrite(page)?;
                kept
            }
            Entry::Vacant(_) if is_full => {
                return Err(Error::TransactionTooLarge { limit: self.limit });
            }
            Entry::Vacant(place) => {
                let frame = self.frames.copy_of(page)?;
                place.insert(Page {
                    hash: 0,
                    needs_check: frame.is_spilled(),
                    frame,
                })
            }
        };
        kept.hash = match hash {
            None if kept.needs_check => page_hash(number, page),
            hash => hash.unwrap_or_default(),
        };
        self.page_count = self.page_count.max(number);
        Ok(())
    }

    /// Finds the pages that do not have the hashes that they were written with. Returns the first.
    pub(crate) fn mark_damaged(&mut self) -> Option<u32> {
        let is_damaged = |(&number, page): (&u32, &mut Page)| {
            let is_damaged = page_hash(number, page.frame.bytes()) != page.hash;
            page.needs_check |= is_damaged;
            is_damaged.then_some(number)
        };
        self.pages.iter_mut().filter_map(is_damaged).min()
    }

    /// The hash that a page must have, if the write set covers it and was written with expected hashes.
    pub(crate) fn expected_hash(&self, number: u32) -> Option<u64> {
        let hash = self.pages.get(&number).map(|page| page.hash);
        hash.or((number > self.min_page_count).then_some(0))
    }

    pub(crate) fn set_page_size(&mut self, page_size: u32) {
        assert!(self.page_count == 0 && is_page_size(page_size as usize));
        self.page_size = page_size;
    }

    pub fn resize(&mut self, page_count: u32) {
        if page_count < self.page_count {
            self.pages.retain(|&number, _| number <= page_count);
        }
        self.page_count = page_count;
        self.min_page_count = self.min_page_count.min(page_count);
    }

    pub fn written(&self) -> impl Iterator<Item = u32> + Clone {
        self.pages.keys().copied()
    }

    /// Whether the write set has ever had fewer pages than `base`, or has more now.
    pub fn has_resized(&self, base: &Reader) -> bool {
        self.min_page_count != base.page_count() || self.page_count != base.page_count()
    }

    /// Lays a write set that has not resized the file over the commit that `base` has caught up with.
    pub fn rebase(&mut self, base: &Reader) {
        assert_eq!(self.min_page_count, self.page_count);
        assert!(self.written().all(|number| number <= base.page_count()));
        self.min_page_count = base.page_count();
        self.page_count = base.page_count();
    }

    /// The written pages, and the holes as pages without contents.
    pub(crate) fn into_pages(self) -> impl Iterator<Item = (u32, Option<Page>)> {
        assert!(self.min_page_count <= self.page_count, "invariant 4");
        let holes: Vec<u32> = (self.min_page_count..self.page_count)
            .map(|below| below + 1)
            .filter(|number| !self.pages.contains_key(number))
            .collect();
        let written = self.pages.into_iter();
        let written = written.map(|(number, page)| (number, Some(page)));
        written.chain(holes.into_iter().map(|number| (number, None)))
    }
}
