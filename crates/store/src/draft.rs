//! A transaction's private pages, laid over a pinned commit.

use std::sync::Arc;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use crate::pages::{Frame, Frames};
use crate::state::{ZEROS, is_page_size};
use crate::{Error, Reader, Result};

/// Smaller pages count as this much, since what tracks a page does not shrink with it.
const LEAST_CHARGE: u64 = 4096;

pub struct Draft {
    frames: Arc<Frames>,
    pages: HashMap<u32, Frame>,
    limit: u64,
    page_size: u32,
    page_count: u32,
    /// The fewest pages there have been. Unwritten pages past it are zero (invariant 4).
    lowest: u32,
}

impl Draft {
    /// An empty draft over what `base` has pinned, which may change `limit` bytes of pages.
    pub fn new(base: &Reader, limit: u64) -> Self {
        Self {
            frames: base.database().shared.frames.clone(),
            pages: HashMap::new(),
            limit,
            page_size: base.page_size(),
            page_count: base.page_count(),
            lowest: base.page_count(),
        }
    }

    pub fn page_size(&self) -> u32 {
        self.page_size
    }

    pub fn page_count(&self) -> u32 {
        self.page_count
    }

    pub(crate) fn lowest(&self) -> u32 {
        self.lowest
    }

    /// Whether the page differs from the base's, or may.
    pub fn covers(&self, number: u32) -> bool {
        number > self.lowest || self.pages.contains_key(&number)
    }

    pub fn page<'a>(&'a self, base: &'a Reader, number: u32) -> &'a [u8] {
        match self.pages.get(&number) {
            Some(frame) => frame.bytes(),
            None if number > self.lowest => &ZEROS[..self.page_size as usize],
            None => base.page(number),
        }
    }

    /// The first page of an empty database sets the page size. After a failure the draft is of no use.
    pub fn write(&mut self, number: u32, page: &[u8]) -> Result<()> {
        if self.page_count == 0 {
            self.set_page_size(page.len() as u32);
        }
        assert!(number > 0 && page.len() == self.page_size as usize);
        let charge = LEAST_CHARGE.max(self.page_size.into());
        let is_full = (self.pages.len() as u64 + 1) * charge > self.limit;
        match self.pages.entry(number) {
            Entry::Occupied(mut frame) => frame.get_mut().overwrite(page)?,
            Entry::Vacant(_) if is_full => {
                return Err(Error::TransactionTooLarge { limit: self.limit });
            }
            Entry::Vacant(place) => drop(place.insert(self.frames.copy_of(page)?)),
        }
        self.page_count = self.page_count.max(number);
        Ok(())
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
        self.lowest = self.lowest.min(page_count);
    }

    pub fn written(&self) -> impl Iterator<Item = u32> + Clone {
        self.pages.keys().copied()
    }

    /// Whether it has ever had fewer pages than `base`, or has more now.
    pub fn has_resized(&self, base: &Reader) -> bool {
        self.lowest != base.page_count() || self.page_count != base.page_count()
    }

    /// Lays a draft that has not resized the file over the commit that its base has caught up with.
    pub fn rebase(&mut self, base: &Reader) {
        assert!(self.lowest == self.page_count && self.written().all(|n| n <= base.page_count()));
        (self.lowest, self.page_count) = (base.page_count(), base.page_count());
    }

    /// The written pages, and the holes as pages without a frame.
    pub(crate) fn into_pages(self) -> impl Iterator<Item = (u32, Option<Frame>)> {
        let holes: Vec<u32> = (self.lowest..self.page_count)
            .map(|below| below + 1)
            .filter(|number| !self.pages.contains_key(number))
            .collect();
        let written = self.pages.into_iter();
        let written = written.map(|(number, frame)| (number, Some(frame)));
        written.chain(holes.into_iter().map(|number| (number, None)))
    }
}
