//! Which base pages one reader has checked recently, so that it need not hash a hot page each time it reads it.
//!
//! A page in the system's cache changes only if a program writes to its file, or if it is evicted and read
//! again. So all readers forget what they have checked when a file is written to, and once a second.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crossbeam_utils::CachePadded;

use crate::FileId;

const PAGES_PER_WORD: u32 = 32;
/// This is 64 KiB, which covers a gigabyte of 4 KiB pages. In a larger database, pages displace each other.
const MAX_WORDS: u32 = 8192;

static EPOCH: CachePadded<AtomicU64> = CachePadded::new(AtomicU64::new(0));

/// Makes every reader in the process check each page again.
pub fn forget_checked_pages() {
    EPOCH.fetch_add(1, SeqCst);
}

/// The epoch changes whenever pages have to be checked again.
#[inline]
pub(super) fn epoch() -> u64 {
    EPOCH.load(SeqCst)
}

#[derive(Default)]
pub(super) struct CheckedPages(RefCell<Inner>);

#[derive(Default)]
struct Inner {
    /// The base file's id, and the epoch.
    valid_for: (FileId, u64),
    /// Each word has the number of a run of pages, and a bit for each page in that run.
    words: Vec<(u32, u32)>,
}

impl CheckedPages {
    /// Calls `check` unless it has recently passed for this page.
    #[inline]
    pub fn check_once<E>(
        &self,
        (file, page_count): (FileId, u32),
        number: u32,
        check: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let inner = &mut *self.0.borrow_mut();
        let now = (file, epoch());
        if inner.valid_for != now || inner.words.is_empty() {
            inner.clear(now, page_count);
        }
        let (run, bit) = (number / PAGES_PER_WORD, 1 << (number % PAGES_PER_WORD));
        let place = run as usize & (inner.words.len() - 1);
        let word = &mut inner.words[place];
        let bits = if word.0 == run { word.1 } else { 0 };
        if bits & bit == 0 {
            check()?;
            *word = (run, bits | bit);
        }
        Ok(())
    }
}

impl Inner {
    #[cold]
    fn clear(&mut self, valid_for: (FileId, u64), page_count: u32) {
        let length = (page_count / PAGES_PER_WORD + 1).next_power_of_two();
        self.valid_for = valid_for;
        self.words.clear();
        self.words.resize(length.min(MAX_WORDS) as usize, (0, 0));
    }
}
