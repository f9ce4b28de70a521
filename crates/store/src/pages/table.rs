//! For each page, the chain of its versions that are newer than the base file, newest first.
//!
//! Readers walk chains without a lock. Every change to a chain is made under one mutex, and a version
//! leaves in one of two ways:
//!
//! - *Unseen*: no pin can see it, so its frame is freed at once. Its header waits for walks in progress.
//! - *Saved*: the base file now holds it. Readers may have its frame, which waits for their pins.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use parking_lot::Mutex;

use super::pins::{Pins, Slot};
use super::{Array, Frame};
use crate::CommitNumber;
use crate::state::ZEROS;

/// Long jobs let go of the mutex after this many pages.
const PAGES_PER_LOCK: usize = 1024;

type Link = AtomicPtr<Version>;

/// The contents of a new version.
pub(crate) struct Page {
    pub frame: Frame,
    /// The hash that the page must have, or 0 if nobody has computed that and the page needs no check.
    pub hash: u64,
    /// Whether the page has been on a disk, or was built on a damaged page (invariant 11).
    pub needs_check: bool,
}

/// A version's contents, which stay valid for as long as the pin under which they were found (invariant 5).
#[derive(Clone, Copy)]
pub(super) struct PageRef {
    pub data: *const u8,
    pub hash: *const AtomicU64,
    pub needs_check: bool,
}

struct Version {
    commit: CommitNumber,
    data: *const u8,
    /// The page's hash, or 0 until someone has computed it.
    hash: AtomicU64,
    needs_check: bool,
    older: Link,
    /// The frame owns `data`, unless the page is all zeros. It is touched only under the mutex.
    frame: Cell<Option<Frame>>,
}

impl Version {
    /// Allocates a version, which is all zeros if there is no `page`.
    fn leak(commit: CommitNumber, page: Option<Page>, older: &Link) -> *mut Self {
        let hash = page.as_ref().map_or(0, |page| page.hash);
        let needs_check = page.as_ref().is_some_and(|page| page.needs_check);
        let frame = page.map(|page| page.frame);
        Box::into_raw(Box::new(Self {
            commit,
            data: frame.as_ref().map_or(&ZEROS[..], Frame::bytes).as_ptr(),
            hash: AtomicU64::new(hash),
            needs_check,
            older: Link::new(older.load(Relaxed)),
            frame: Cell::new(frame),
        }))
    }
}

/// A version that no chain links to, freed when dropped.
struct Unlinked(NonNull<Version>);

// SAFETY: the one field that is not thread-safe, `frame`, is reached only by the owner of this value.
unsafe impl Send for Unlinked {}

impl Drop for Unlinked {
    fn drop(&mut self) {
        // SAFETY: made by `Box::into_raw`, unlinked once, and dropped only after the readers' grace.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

pub(crate) struct PageTable {
    heads: Array<Link>,
    pins: Arc<Pins>,
    bookkeeping: Mutex<Bookkeeping>,
}

#[derive(Default)]
struct Bookkeeping {
    /// Every page that has a chain, and perhaps some twice.
    resident: Vec<u32>,
    /// The unseen versions that were unlinked in the epoch that is still open.
    just_unseen: Vec<Unlinked>,
    unseen: VecDeque<(u64, Vec<Unlinked>)>,
    saved: VecDeque<(u64, Vec<Unlinked>)>,
}

impl Bookkeeping {
    /// Follows a link. `&self` shows that the mutex is held.
    fn follow<'a>(&self, link: &'a Link) -> Option<&'a Version> {
        // SAFETY: a linked version is alive, and nothing is freed until `PageTable::collect` has the
        // mutex, by when no such reference is in use.
        unsafe { link.load(Relaxed).as_ref() }
    }

    /// Takes the version that `link` points to out of its chain.
    fn unlink(&self, link: &Link) -> Unlinked {
        let version = self.follow(link).expect("the link is in use");
        let pointer = link.swap(version.older.load(Relaxed), Release);
        Unlinked(NonNull::new(pointer).expect("it was just followed"))
    }

    fn remove_unseen(&mut self, link: &Link) {
        drop(self.follow(link).and_then(|version| version.frame.take()));
        let unlinked = self.unlink(link);
        self.just_unseen.push(unlinked);
    }
}

impl PageTable {
    pub fn new(pins: Arc<Pins>) -> Arc<Self> {
        Arc::new(Self {
            heads: Array::default(),
            pins,
            bookkeeping: Mutex::default(),
        })
    }

    /// The newest version of `page` up to `commit`. `None` means the base file has the page.
    #[inline]
    pub(super) fn find(&self, slot: &Slot, page: u32, commit: CommitNumber) -> Option<PageRef> {
        let mut link = self.heads.get(page)?;
        if link.load(Acquire).is_null() {
            return None;
        }
        slot.while_walking(|| {
            loop {
                // SAFETY: headers unlinked during a walk are not freed until it ends.
                let version = unsafe { link.load(Acquire).as_ref() }?;
                if version.commit <= commit {
                    return Some(PageRef {
                        data: version.data,
                        hash: &raw const version.hash,
                        needs_check: version.needs_check,
                    });
                }
                link = &version.older;
            }
        })
    }

    pub(super) fn newest_commit(&self, slot: &Slot, page: u32) -> Option<CommitNumber> {
        let head = self.heads.get(page)?;
        // SAFETY: as in `find`.
        slot.while_walking(|| unsafe { head.load(Acquire).as_ref() }.map(|newest| newest.commit))
    }

    /// Adds versions at `commit`, which no reader but the writer can see yet, and which it has let go of.
    /// No contents mean zeros. Pages that had no version at `commit` are appended to `added`.
    pub fn link(
        &self,
        commit: CommitNumber,
        pages: impl Iterator<Item = (u32, Option<Page>)>,
        added: &mut Vec<u32>,
    ) {
        let mut bookkeeping = self.bookkeeping.lock();
        for (page, contents) in pages {
            let head = self.heads.get_or_grow(page);
            match bookkeeping.follow(head) {
                Some(newest) if newest.commit == commit => bookkeeping.remove_unseen(head),
                Some(_) => added.push(page),
                None => {
                    added.push(page);
                    bookkeeping.resident.push(page);
                }
            }
            head.store(Version::leak(commit, contents, head), Release);
        }
    }

    /// Gives the newest version of `page` up to `commit` other contents. Returns false if there is none.
    pub(super) fn replace(&self, page: u32, commit: CommitNumber, contents: Page) -> bool {
        let mut bookkeeping = self.bookkeeping.lock();
        let mut link = self.heads.get_or_grow(page);
        while let Some(newer) = bookkeeping.follow(link).filter(|v| v.commit > commit) {
            link = &newer.older;
        }
        let Some(old) = bookkeeping.follow(link) else {
            return false;
        };
        let new = Version::leak(old.commit, Some(contents), &old.older);
        let old = Unlinked(NonNull::new(link.swap(new, Release)).expect("it was just followed"));
        // Readers may still have the old frame, so it waits for their pins as a saved version does.
        let epoch = self.pins.end_epoch();
        bookkeeping.saved.push_back((epoch, vec![old]));
        true
    }

    /// Removes the versions newer than `durable`. The writer must hold no pin.
    pub fn discard_after(&self, durable: CommitNumber) {
        self.for_each_chain(&self.resident(), |bookkeeping, _, head| {
            while bookkeeping.follow(head).is_some_and(|v| v.commit > durable) {
                bookkeeping.remove_unseen(head);
            }
        });
        self.collect();
    }

    /// Frees the versions of `pages` that neither a reader now nor one yet to come can see. `durable`
    /// must be published already. Returns the pages on which a reader is keeping an old version.
    pub fn prune(&self, pages: &[u32], durable: CommitNumber) -> Vec<u32> {
        let active = self.pins.scan();
        let mut kept = Vec::new();
        self.for_each_chain(pages, |bookkeeping, page, head| {
            let Some(mut newer) = bookkeeping.follow(head) else {
                return;
            };
            let mut is_kept = false;
            while let Some(version) = bookkeeping.follow(&newer.older) {
                if newer.commit > durable {
                    newer = version;
                } else if active.any_between(version.commit, newer.commit) {
                    is_kept = true;
                    newer = version;
                } else {
                    bookkeeping.remove_unseen(&newer.older);
                }
            }
            kept.extend(is_kept.then_some(page));
        });
        self.collect();
        kept
    }

    /// Removes the versions of `pages` up to `commit`, which the base file now holds (invariant 6).
    pub fn remove_saved(&self, pages: &[u32], commit: CommitNumber) {
        let mut saved = Vec::new();
        self.for_each_chain(pages, |bookkeeping, _, mut link| {
            while let Some(version) = bookkeeping.follow(link).filter(|v| v.commit > commit) {
                link = &version.older;
            }
            // The whole tail is cut off at once, because a walk must never land on an older version than is due.
            let tail = Link::new(link.swap(ptr::null_mut(), Release));
            while bookkeeping.follow(&tail).is_some() {
                saved.push(bookkeeping.unlink(&tail));
            }
        });
        let mut bookkeeping = self.bookkeeping.lock();
        bookkeeping.saved.push_back((self.pins.end_epoch(), saved));
    }

    /// Takes the pages that no longer have a chain off the resident list.
    pub fn forget_saved(&self) {
        let has_chain = |head: &Link| !head.load(Relaxed).is_null();
        let resident = &mut self.bookkeeping.lock().resident;
        resident.retain(|&page| self.heads.get(page).is_some_and(has_chain));
        resident.shrink_to(2 * resident.len());
    }

    /// Frees what was unlinked and is now out of every reader's reach.
    pub fn collect(&self) {
        let mut bookkeeping = self.bookkeeping.lock();
        if !bookkeeping.just_unseen.is_empty() {
            let versions = std::mem::take(&mut bookkeeping.just_unseen);
            bookkeeping
                .unseen
                .push_back((self.pins.end_epoch(), versions));
        }
        if bookkeeping.unseen.is_empty() && bookkeeping.saved.is_empty() {
            return;
        }
        let active = self.pins.scan();
        let unseen = take_before(&mut bookkeeping.unseen, active.oldest_walk);
        let saved = take_before(&mut bookkeeping.saved, active.oldest_pin);
        drop(bookkeeping);
        drop((unseen, saved));
    }

    /// The pages that may have versions, in order.
    pub fn resident(&self) -> Vec<u32> {
        let mut pages = self.bookkeeping.lock().resident.clone();
        pages.sort_unstable();
        pages.dedup();
        pages
    }

    fn for_each_chain(&self, pages: &[u32], mut visit: impl FnMut(&mut Bookkeeping, u32, &Link)) {
        for pages in pages.chunks(PAGES_PER_LOCK) {
            let mut bookkeeping = self.bookkeeping.lock();
            for &page in pages {
                if let Some(head) = self.heads.get(page) {
                    visit(&mut bookkeeping, page, head);
                }
            }
        }
    }
}

fn take_before(retired: &mut VecDeque<(u64, Vec<Unlinked>)>, epoch: u64) -> Vec<Vec<Unlinked>> {
    let count = retired.partition_point(|(retired_in, _)| *retired_in < epoch);
    let freed = retired.drain(..count);
    freed.map(|(_, versions)| versions).collect()
}

impl Drop for PageTable {
    fn drop(&mut self) {
        // Readers keep the table alive, so there are none.
        self.for_each_chain(&self.resident(), |bookkeeping, _, head| {
            while bookkeeping.follow(head).is_some() {
                drop(bookkeeping.unlink(head));
            }
        });
    }
}
