//! One thread's view of a database: a pinned commit, and its pages in place.

use std::cell::Cell;
use std::marker::PhantomData;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use arc_swap::Guard;

use super::OVERREAD;
use super::pins::Slot;
use crate::database::Head;
use crate::state::{ZEROS, page_hash, page_offset};
use crate::{Custody, Database, Draft, Error, Receipt, RequestId, Result, SealedFile};

/// Making one takes a lock and may map the file. Pinning and reading through it then take no lock, make
/// no system call and write only to its own slot. A thread with many pins at once also writes the head's count.
pub struct Reader {
    database: Arc<Database>,
    slot: Slot,
    view: Option<Guard<Arc<Head>>>,
    is_writer: bool,
    /// What the database must be in, for the reader to pin it.
    custody: Option<Custody>,
    /// The slot announces one walk at a time.
    not_sync: PhantomData<Cell<()>>,
}

impl Reader {
    pub(crate) fn register(database: &Arc<Database>, custody: Option<Custody>) -> Self {
        Self {
            database: database.clone(),
            slot: database.pins.register(),
            view: None,
            is_writer: false,
            custody,
            not_sync: PhantomData,
        }
    }

    pub fn database(&self) -> &Arc<Database> {
        &self.database
    }

    /// Pins the newest durable commit.
    pub fn pin(&mut self) -> Result<()> {
        self.release();
        let mut head = self.database.durable_head();
        loop {
            self.slot.pin(Some(head.commit));
            // If it is still the newest, whoever supersedes it will see the pin.
            let newest = self.database.durable_head();
            if Arc::ptr_eq(&head, &newest) {
                break;
            }
            head = newest;
        }
        (head.check(self.custody, self.database.name())).inspect_err(|_| self.slot.release())?;
        self.view = Some(head);
        Ok(())
    }

    /// Becomes the database's one writer and pins the tip. Callers must take turns.
    pub fn pin_tip(&mut self) -> Result<()> {
        self.release();
        self.slot.pin(None);
        let tip = self.database.claim_tip(self.custody);
        let tip = tip.inspect_err(|_| self.slot.release())?;
        self.view = Some(Guard::from_inner(tip));
        self.is_writer = true;
        Ok(())
    }

    /// Becomes the writer without letting go of any page, if the pinned commit is the tip.
    pub fn upgrade(&mut self) -> Result<bool> {
        self.is_writer = self.database.claim_tip(self.custody)?.commit == self.commit_number();
        if !self.is_writer {
            self.database.release_tip();
        }
        Ok(self.is_writer)
    }

    /// Becomes the writer and moves to the tip, if none of `pages` has been written since the pinned commit.
    pub fn catch_up(&mut self, mut pages: impl Iterator<Item = u32>) -> Result<bool> {
        let (tip, head) = (self.database.claim_tip(self.custody)?, self.head());
        // The pin keeps every later version out of the base file (invariant 6), so the table has them all.
        let is_unchanged = |page| {
            page <= tip.page_count && tip.table.newest_commit(&self.slot, page) <= Some(head.commit)
        };
        self.is_writer = Arc::ptr_eq(&tip.table, &head.table) && pages.all(is_unchanged);
        match self.is_writer {
            true => self.view = Some(Guard::from_inner(tip)),
            false => self.database.release_tip(),
        }
        Ok(self.is_writer)
    }

    /// Keeps the commit, but lets go of the pages found so far.
    pub(crate) fn renew(&mut self) {
        self.slot.pin(Some(self.commit_number()));
    }

    pub fn release(&mut self) {
        if self.view.take().is_some() {
            self.slot.release();
        }
        if std::mem::take(&mut self.is_writer) {
            self.database.release_tip();
        }
    }

    /// Adds `draft` to the tip, and releases the pin.
    pub fn commit(&mut self, draft: Draft, request: Option<RequestId>) -> Result<Receipt> {
        self.stop_writing();
        self.database.commit(draft, request)
    }

    /// Replaces every page with `file`'s, and releases the pin.
    pub fn install(&mut self, file: SealedFile) -> Result<Receipt> {
        self.stop_writing();
        self.database.install(file)
    }

    /// Like [`Reader::pin_tip`], in the reign of `term` only.
    pub(crate) fn pin_tip_in(&mut self, term: u64) -> Result<()> {
        self.pin_tip()?;
        if self.database.claim_term() != Some(term) {
            self.release();
            return Err(Error::NotLeader);
        }
        Ok(())
    }

    pub(crate) fn pass_custody(&mut self, custody: Custody, commit: u64) -> Result<Receipt> {
        self.stop_writing();
        self.database.pass_custody(custody, commit)
    }

    /// Lets go of the pages, leaving the claim on the tip for the commit to end.
    fn stop_writing(&mut self) {
        assert!(std::mem::take(&mut self.is_writer), "the tip is not pinned");
        self.release();
    }

    /// Why the tip that this writer holds will never be durable. Until it lets go, a node that has stopped
    /// leading cannot apply the new leader's entries.
    #[inline]
    pub fn loss(&self) -> Option<Error> {
        self.is_writer.then(|| self.database.claim_loss())?
    }

    /// Wakes the task when there is a [`Reader::loss`].
    pub fn poll_loss(&self, context: &Context<'_>) -> Poll<Error> {
        match self.is_writer {
            true => self.database.poll_claim_loss(context),
            false => Poll::Pending,
        }
    }

    /// In a cluster, succeeds if this writer's node is proved to have been the leader after the call.
    /// Without that, a write that makes no entry may have seen an outdated tip.
    pub fn confirmation(&self) -> Option<Receipt> {
        self.is_writer.then(|| self.database.confirm_claim())?
    }

    pub fn is_pinned(&self) -> bool {
        self.view.is_some()
    }

    pub fn is_writer(&self) -> bool {
        self.is_writer
    }

    pub(crate) fn head(&self) -> &Arc<Head> {
        self.view.as_ref().expect("nothing is pinned")
    }

    pub fn commit_number(&self) -> u64 {
        self.head().commit
    }

    pub fn page_size(&self) -> u32 {
        self.head().page_size
    }

    pub fn page_count(&self) -> u32 {
        self.head().page_count
    }

    /// A page within the pinned size. It stays where it is until the pin ends.
    #[inline]
    pub fn page(&self, number: u32) -> &[u8] {
        self.page_in(self.head(), number)
    }

    /// The page, if it is also safe to read a little past its end.
    #[inline]
    pub fn padded_page(&self, number: u32) -> Option<&[u8]> {
        let head = self.head();
        let version = self.version_in(head, number);
        version.or_else(|| self.base_page(head, number, OVERREAD))
    }

    /// The page at `head`, which is the pinned commit or a later one that is not durable yet.
    #[inline]
    pub(crate) fn page_in<'a>(&'a self, head: &'a Head, number: u32) -> &'a [u8] {
        self.version_in(head, number)
            .or_else(|| self.base_page(head, number, 0))
            // Only in recovery, on a file that an interrupted checkpoint has shortened.
            .unwrap_or(&ZEROS[..head.page_size as usize])
    }

    /// The hash of [`Reader::page_in`]. A version keeps its own, for the commit that supersedes it.
    pub(crate) fn hash_in(&self, head: &Head, number: u32) -> u64 {
        let page = self.page_in(head, number);
        let Some((_, kept)) = head.table.find(&self.slot, number, head.commit) else {
            return page_hash(number, page);
        };
        // SAFETY: the pin keeps the header of a version that it can see, as it does the frame.
        let kept = unsafe { &*kept };
        if kept.load(Relaxed) == 0 {
            kept.store(page_hash(number, page), Relaxed);
        }
        kept.load(Relaxed)
    }

    /// The page, unless the base file has it.
    #[inline]
    pub(crate) fn version_in<'a>(&'a self, head: &'a Head, number: u32) -> Option<&'a [u8]> {
        assert!(self.is_pinned() && (1..=head.page_count).contains(&number));
        let (data, _) = head.table.find(&self.slot, number, head.commit)?;
        // SAFETY: a version has its commit's page size, and the pin keeps its frame (invariant 5).
        Some(unsafe { slice::from_raw_parts(data, head.page_size as usize) })
    }

    #[inline]
    fn base_page<'a>(&'a self, head: &'a Head, number: u32, padding: usize) -> Option<&'a [u8]> {
        let (offset, size) = (page_offset(number, head.page_size), head.page_size as usize);
        if offset + (size + padding) as u64 > head.file.size() {
            return None;
        }
        let mapping = head.mapping.as_ref().expect("a reader keeps it mapped");
        let address = mapping.address(offset as usize, size + padding);
        // SAFETY: the range is in the file, and `head` keeps the mapping. A checkpoint overwrites or cuts
        // off only pages of which every pin sees a version (invariant 6), and this pin sees none.
        Some(unsafe { slice::from_raw_parts(address, size) })
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.release();
    }
}
