//! One thread's view of a database: a pinned commit, and its pages in place.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::{io, slice};

use arc_swap::Guard;

use super::checked::{CheckedPages, epoch};
use super::mapping::Faults;
use super::pins::Slot;
use super::table::PageRef;
use super::{OVERREAD, Page};
use crate::database::CommitView;
use crate::folder::failed;
use crate::state::{ZEROS, page_hash, page_offset};
use crate::{
    CommitNumber, Database, Error, Ownership, Receipt, RequestId, Result, SealedFile, Term,
    WriteSet,
};

/// When a page of the base file must last have been compared with its hash (invariant 11).
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Check {
    /// The page is checked at this read, as whatever outlasts the read requires: a commit, a copy or a cache.
    Now,
    /// The page has been checked within about a second, and since the file was last written to.
    Recently,
}

/// Making a reader takes a lock and may map the file. Pinning and reading then take no lock, make no system call and
/// write only to the reader's own slot. A thread with many pins at once also writes the view's reference count.
pub struct Reader {
    database: Arc<Database>,
    slot: Slot,
    view: Option<Guard<Arc<CommitView>>>,
    is_writer: bool,
    /// The ownership that the database must be in for the reader to pin it, if that matters.
    ownership: Option<Ownership>,
    checked: CheckedPages,
    /// The epoch in which the pages that the reader's user holds were last checked.
    held_epoch: Cell<u64>,
    faults: Faults,
    /// A reader must stay on one thread at a time, because its slot can announce only one walk.
    not_sync: PhantomData<Cell<()>>,
}

impl Reader {
    pub(crate) fn register(database: &Arc<Database>, ownership: Option<Ownership>) -> Self {
        Self {
            database: database.clone(),
            slot: database.pins.register(),
            view: None,
            is_writer: false,
            ownership,
            checked: CheckedPages::default(),
            held_epoch: Cell::new(0),
            faults: Faults::default(),
            not_sync: PhantomData,
        }
    }

    pub fn database(&self) -> &Arc<Database> {
        &self.database
    }

    /// Pins the newest durable commit.
    pub fn pin(&mut self) -> Result<()> {
        self.release();
        self.faults.start_over();
        let mut view = self.database.durable_view();
        loop {
            self.slot.pin(Some(view.commit));
            // If the view is still the newest, whoever supersedes it will see the pin.
            let newest = self.database.durable_view();
            if Arc::ptr_eq(&view, &newest) {
                break;
            }
            view = newest;
        }
        (view.check(self.ownership, self.database.name())).inspect_err(|_| self.slot.release())?;
        self.view = Some(view);
        Ok(())
    }

    /// Becomes the database's one writer and pins the tip. The caller has the database's write lock.
    pub fn pin_tip(&mut self) -> Result<()> {
        self.release();
        self.faults.start_over();
        self.slot.pin(None);
        let tip = self.database.writer().begin_write(self.ownership);
        let tip = tip.inspect_err(|_| self.slot.release())?;
        debug_assert!(
            self.ownership.is_none_or(|wanted| wanted == tip.ownership),
            "invariant 10"
        );
        self.view = Some(Guard::from_inner(tip));
        self.is_writer = true;
        Ok(())
    }

    /// Becomes the writer without letting go of any page, if the pinned commit is the tip.
    pub fn upgrade(&mut self) -> Result<bool> {
        self.is_writer =
            self.database.writer().begin_write(self.ownership)?.commit == self.commit_number();
        if !self.is_writer {
            self.database.writer().release();
        }
        Ok(self.is_writer)
    }

    /// Becomes the writer and moves to the tip, if none of `pages` has been written since the pinned commit.
    pub fn catch_up(&mut self, mut pages: impl Iterator<Item = u32>) -> Result<bool> {
        let tip = self.database.writer().begin_write(self.ownership)?;
        let view = self.view();
        // The pin keeps every later version out of the base file (invariant 6), so the table has them all.
        let is_unchanged = |page| {
            page <= tip.page_count && tip.table.newest_commit(&self.slot, page) <= Some(view.commit)
        };
        self.is_writer = Arc::ptr_eq(&tip.table, &view.table) && pages.all(is_unchanged);
        match self.is_writer {
            true => self.view = Some(Guard::from_inner(tip)),
            false => self.database.writer().release(),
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
            self.database.writer().release();
        }
    }

    /// Adds `write_set` to the tip, and releases the pin.
    pub fn commit(&mut self, write_set: WriteSet, request: Option<RequestId>) -> Result<Receipt> {
        self.check_faults().inspect_err(|_| self.release())?;
        self.stop_writing();
        self.database.writer().commit(write_set, request)
    }

    /// Replaces every page with `file`'s, and releases the pin.
    pub fn install(&mut self, file: SealedFile) -> Result<Receipt> {
        self.check_faults().inspect_err(|_| self.release())?;
        self.stop_writing();
        self.database.writer().install(file)
    }

    /// Pins the tip like [`Reader::pin_tip`], provided that this node leads in `term`.
    pub(crate) fn pin_tip_in(&mut self, term: Term) -> Result<()> {
        self.pin_tip()?;
        if self.database.writer().writer_term() != Some(term) {
            self.release();
            return Err(Error::NotLeader);
        }
        Ok(())
    }

    pub(crate) fn pass_ownership(
        &mut self,
        ownership: Ownership,
        commit: CommitNumber,
    ) -> Result<Receipt> {
        self.stop_writing();
        self.database.writer().pass_ownership(ownership, commit)
    }

    /// Lets go of the pages, leaving the write for the commit to end.
    fn stop_writing(&mut self) {
        assert!(std::mem::take(&mut self.is_writer), "the tip is not pinned");
        self.release();
    }

    /// Why the tip that this writer holds will never be durable. Until it lets go, a node that has stopped
    /// leading cannot apply the new leader's entries.
    #[inline]
    pub fn loss(&self) -> Option<Error> {
        self.is_writer.then(|| self.database.writer().loss())?
    }

    /// Wakes the task when there is a [`Reader::loss`].
    pub fn poll_loss(&self, context: &Context<'_>) -> Poll<Error> {
        match self.is_writer {
            true => self.database.writer().poll_loss(context),
            false => Poll::Pending,
        }
    }

    /// In a cluster, succeeds if this writer's node is proved to have been the leader after the call.
    /// Without that, a write that makes no entry may have seen an outdated tip.
    pub fn leadership_check(&self) -> Option<Receipt> {
        self.is_writer
            .then(|| self.database.writer().confirm_leadership())?
    }

    pub fn is_pinned(&self) -> bool {
        self.view.is_some()
    }

    pub fn is_writer(&self) -> bool {
        self.is_writer
    }

    pub(crate) fn view(&self) -> &Arc<CommitView> {
        self.view.as_ref().expect("nothing is pinned")
    }

    pub fn commit_number(&self) -> CommitNumber {
        self.view().commit
    }

    pub fn page_size(&self) -> u32 {
        self.view().page_size
    }

    pub fn page_count(&self) -> u32 {
        self.view().page_count
    }

    /// A page within the pinned size, unless it is damaged. It stays where it is until the pin ends.
    #[inline]
    pub fn page(&self, number: u32) -> Result<&[u8]> {
        self.page_in(self.view(), number, Check::Now)
    }

    #[inline]
    pub fn page_checked(&self, number: u32, check: Check) -> Result<&[u8]> {
        self.page_in(self.view(), number, check)
    }

    /// The page, if it is not damaged and it is also safe to read a little past its end.
    #[inline]
    pub fn padded_page(&self, number: u32, check: Check) -> Option<&[u8]> {
        let view = self.view();
        match self.find(view, number) {
            Some(version) => self.check_version(view, number, version).ok(),
            None => {
                let page = self.base_page(view, number, OVERREAD)?;
                self.check_base_page(view, number, page, check).ok()
            }
        }
    }

    /// The page at `view`, which is the pinned commit or a later one that is not durable yet.
    #[inline]
    pub(crate) fn page_in<'a>(
        &'a self,
        view: &'a CommitView,
        number: u32,
        check: Check,
    ) -> Result<&'a [u8]> {
        match self.find(view, number) {
            Some(version) => self.check_version(view, number, version),
            None => {
                self.check_base_page(view, number, self.base_page_or_zeros(view, number), check)
            }
        }
    }

    /// Returns a page without checking it, for callers who compare a hash themselves after they have used it.
    pub(crate) fn unchecked_page_in<'a>(&'a self, view: &'a CommitView, number: u32) -> &'a [u8] {
        match self.find(view, number) {
            Some(version) => self.bytes_of(view, version),
            None => self.base_page_or_zeros(view, number),
        }
    }

    /// The hash that the page must have. A version keeps its hash, for the commit that supersedes it.
    pub(crate) fn hash_in(&self, view: &CommitView, number: u32) -> u64 {
        let Some(version) = self.find(view, number) else {
            return view.file.hashes.get(number);
        };
        let kept = self.kept_hash(version);
        if kept.load(Relaxed) == 0 && !version.needs_check {
            kept.store(page_hash(number, self.bytes_of(view, version)), Relaxed);
        }
        kept.load(Relaxed)
    }

    /// Calls `compare` with the page that a newer version replaces, unless that is known to be damaged. Returns whether
    /// the page was good.
    pub(crate) fn compare_with(
        &self,
        view: &CommitView,
        number: u32,
        compare: impl FnOnce(&[u8]),
    ) -> bool {
        if let Some(version) = self.find(view, number) {
            let page = self.check_version(view, number, version);
            return page.map(compare).is_ok();
        }
        let page = self.base_page_or_zeros(view, number);
        if !view.file.is_damaged(number) {
            compare(page);
            // The hash is checked afterwards, since another program may change the file at any moment.
            return self.compare_hash(view, number, page).is_ok();
        }
        false
    }

    pub(crate) fn has_version(&self, number: u32) -> bool {
        self.find(self.view(), number).is_some()
    }

    /// Returns the pages whose version at the pinned commit is damaged, in order.
    pub(crate) fn damaged_versions(&self) -> Vec<u32> {
        let view = self.view();
        if !view.file.has_damaged_versions() {
            return Vec::new();
        }
        let mut pages = view.table.resident();
        pages.retain(|&number| number <= view.page_count && self.is_damaged_version(number));
        pages
    }

    pub(crate) fn is_damaged_version(&self, number: u32) -> bool {
        let view = self.view();
        (self.find(view, number)).is_some_and(|version| !self.is_good(view, number, version))
    }

    /// Puts a page that has the expected hash in place of its version. Returns false if the base file has it.
    pub(crate) fn replace_version(&self, number: u32, page: &[u8]) -> Result<bool> {
        if !self.has_version(number) {
            return Ok(false);
        }
        let view = self.view();
        let frame = self.database.shared.frames.copy_of(page)?;
        let contents = Page {
            hash: self.hash_in(view, number),
            needs_check: frame.is_spilled(),
            frame,
        };
        Ok(view.table.replace(number, view.commit, contents))
    }

    /// Checks pages that were found earlier and are about to be used again, perhaps after a long pause.
    #[inline]
    pub fn check_held(&self, pages: &[u32]) -> Result<()> {
        let now = epoch();
        if self.held_epoch.get() != now {
            for &number in pages {
                if self.is_pinned() && number <= self.page_count() {
                    self.page_checked(number, Check::Recently)?;
                }
            }
            self.held_epoch.set(now);
        }
        Ok(())
    }

    /// Fails if part of the base file has become unreadable during this pin, since a page that had passed its
    /// check may then have been read as zeros. Call it before using what was read.
    #[inline]
    pub fn check_faults(&self) -> Result<()> {
        let mapping = self.view.as_ref().and_then(|view| view.mapping.as_ref());
        match mapping.is_some_and(|mapping| self.faults.any_in(mapping)) {
            true => Err(self.fault_error()),
            false => Ok(()),
        }
    }

    #[cold]
    fn fault_error(&self) -> Error {
        let file = &self.view().file;
        file.request_repair();
        let cause = io::Error::other("part of it has been cut off or is unreadable");
        failed("read", &file.path())(cause)
    }

    #[inline]
    fn find(&self, view: &CommitView, number: u32) -> Option<PageRef> {
        assert!(self.is_pinned(), "invariant 5: pages are read under a pin");
        assert!((1..=view.page_count).contains(&number));
        view.table.find(&self.slot, number, view.commit)
    }

    #[inline]
    fn bytes_of<'a>(&'a self, view: &'a CommitView, version: PageRef) -> &'a [u8] {
        // SAFETY: a version has its commit's page size, and the pin keeps its frame (invariant 5).
        unsafe { slice::from_raw_parts(version.data, view.page_size as usize) }
    }

    fn kept_hash(&self, version: PageRef) -> &AtomicU64 {
        // SAFETY: the pin keeps the header of a version that it can see, as it does the frame.
        unsafe { &*version.hash }
    }

    #[inline]
    fn is_good(&self, view: &CommitView, number: u32, version: PageRef) -> bool {
        !version.needs_check
            || page_hash(number, self.bytes_of(view, version))
                == self.kept_hash(version).load(Relaxed)
    }

    #[inline]
    fn check_version<'a>(
        &'a self,
        view: &'a CommitView,
        number: u32,
        version: PageRef,
    ) -> Result<&'a [u8]> {
        if self.is_good(view, number, version) {
            return Ok(self.bytes_of(view, version));
        }
        if !view.file.has_damaged_versions() {
            view.file.mark_versions_damaged();
        }
        Err(view.file.damage_error(Some(number)))
    }

    #[inline]
    fn check_base_page<'a>(
        &self,
        view: &CommitView,
        number: u32,
        page: &'a [u8],
        check: Check,
    ) -> Result<&'a [u8]> {
        let compare = || self.compare_hash(view, number, page);
        match check {
            Check::Now => compare()?,
            Check::Recently => {
                (self.checked).check_once((view.file.id, view.page_count), number, compare)?
            }
        }
        Ok(page)
    }

    fn compare_hash(&self, view: &CommitView, number: u32, page: &[u8]) -> Result<()> {
        let file = &view.file;
        file.check_hashes()?;
        // A page that is known to be damaged is left alone, since touching it may raise a signal.
        if !file.is_damaged(number) && page_hash(number, page) == file.hashes.get(number) {
            return Ok(());
        }
        file.mark_damaged([number]);
        Err(file.damage_error(Some(number)))
    }

    /// A page is zeros if it lies past the end of a file that was cut short, by damage or an interrupted checkpoint.
    #[inline]
    fn base_page_or_zeros<'a>(&'a self, view: &'a CommitView, number: u32) -> &'a [u8] {
        (self.base_page(view, number, 0)).unwrap_or(&ZEROS[..view.page_size as usize])
    }

    #[inline]
    fn base_page<'a>(
        &'a self,
        view: &'a CommitView,
        number: u32,
        padding: usize,
    ) -> Option<&'a [u8]> {
        let offset = page_offset(number, view.page_size);
        let size = view.page_size as usize;
        if offset + (size + padding) as u64 > view.file.size() {
            return None;
        }
        let mapping = view.mapping.as_ref().expect("a reader keeps it mapped");
        let address = mapping.address(offset as usize, size + padding);
        // SAFETY: the range is in the file, and `view` keeps the mapping. A checkpoint overwrites or cuts
        // off only pages of which every pin sees a version (invariant 6), and this pin sees none. If
        // the disk or another program changes the bytes, they are still there to be read.
        Some(unsafe { slice::from_raw_parts(address, size) })
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.release();
    }
}
