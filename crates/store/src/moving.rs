//! Copies a database that is in use to another shard (invariant 10).
//!
//! Every page is sent, and then in rounds those that were written meanwhile. When a round is short, or no
//! shorter than the last, the database departs, and one more round makes the copy exact. Nothing stays
//! pinned and no log is held, however long that takes.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::state::is_page_size;
use crate::{
    COUNT_LIMIT, CommitNumber, CopyId, Database, Error, FileId, Ownership, Reader, Receipt, Result,
    SealedFile, Shard, Term, WriteSet,
};

const PAGE_BATCH_SIZE: u32 = 1 << 20;

/// Some of a moving database's pages, as they were at one moment.
#[derive(Serialize, Deserialize)]
pub struct PageBatch {
    page_size: u32,
    page_count: u32,
    numbers: Vec<u32>,
    pages: Bytes,
    /// Whether further rounds would no longer shorten the pause for clients.
    pub is_time_to_depart: bool,
    /// The last batch has the commit with which the database departed, and its checksum.
    end: Option<(CommitNumber, u64)>,
}

impl PageBatch {
    pub fn is_last(&self) -> bool {
        self.end.is_some()
    }
}

/// The side of a move that reads the old copy.
pub struct Departure {
    reader: Reader,
    /// The base file of the pages that have been sent. If the database gets another, the move starts over.
    file: Option<FileId>,
    written: Arc<Mutex<BTreeSet<u32>>>,
    /// What is left of this round, last page first, and how long it was.
    round: Vec<u32>,
    round_length: usize,
    is_time_to_depart: bool,
}

impl Departure {
    pub fn new(database: &Arc<Database>) -> Result<Self> {
        let written = Arc::<Mutex<BTreeSet<u32>>>::default();
        let weak_written = Arc::downgrade(&written);
        database.listen_while(move |applied| {
            let Some(written) = weak_written.upgrade() else {
                return false;
            };
            written.lock().extend(applied.pages.unwrap_or_default());
            true
        });
        Ok(Self {
            reader: database.reader_in(None)?,
            file: None,
            written,
            round: Vec::new(),
            round_length: 0,
            is_time_to_depart: false,
        })
    }

    /// Ends the old copy's ownership, provided that this node leads in `term`. The caller has the write lock.
    pub fn depart(database: &Arc<Database>, term: Term) -> Result<Receipt> {
        let mut writer = database.reader()?;
        writer.pin_tip_in(term)?;
        writer.pass_ownership(Ownership::Departed, CommitNumber::MIN)
    }

    pub fn next_page_batch(&mut self) -> Result<PageBatch> {
        // Listeners hear of each commit before the next is published, so after the departure `written` is complete.
        let before = self.reader.database().state();
        if self.round.is_empty() {
            // The pages are taken before the pin, which then shows every commit that wrote them.
            let written = std::mem::take(&mut *self.written.lock());
            self.round = written.into_iter().rev().collect();
            let is_short =
                self.round.len() as u64 * u64::from(before.page_size) <= PAGE_BATCH_SIZE.into();
            self.is_time_to_depart |= is_short || self.round.len() > self.round_length / 4 * 3;
            self.round_length = self.round.len();
        }
        self.reader.pin()?;
        let view = self.reader.view().clone();
        let starts_over = self.file.replace(view.file.id) != Some(view.file.id);
        if starts_over {
            self.round = (1..=view.page_count).rev().collect();
            self.round_length = self.round.len();
            self.is_time_to_depart = false;
        }
        let rest =
            (self.round.len()).saturating_sub((PAGE_BATCH_SIZE / view.page_size.max(512)) as usize);
        let numbers = self.round.drain(rest..).rev();
        let numbers = Vec::from_iter(numbers.filter(|&number| number <= view.page_count));
        let pages = numbers.iter().map(|&number| self.reader.page(number));
        let pages = Result::from_iter(pages).map(|pages: Vec<_>| pages.concat());
        let pages = self.reader.check_faults().and(pages);
        self.reader.release();
        // After a failure the pages are put back, for a later call to send once they are repaired.
        let pages = pages.inspect_err(|_| self.round.extend(numbers.iter().rev()))?;
        let is_last =
            before.ownership == Ownership::Departed && rest == 0 && self.written.lock().is_empty();
        Ok(PageBatch {
            page_size: view.page_size,
            page_count: view.page_count,
            numbers,
            pages: pages.into(),
            is_time_to_depart: self.is_time_to_depart && before.ownership == Ownership::Owned,
            end: is_last.then_some((before.commit, before.checksum)),
        })
    }
}

/// The side of a move that fills the new copy. A copy has one at a time, which works only while this node leads in
/// `term`.
pub struct Arrival {
    writer: Reader,
    term: Term,
}

impl Arrival {
    /// Creates the empty copy that an arrival fills, provided that this node leads `shard` in `term`.
    pub fn create_copy(
        shard: &Shard,
        term: Term,
        id: CopyId,
        name: &str,
        placement_epoch: u32,
    ) -> Result<Receipt> {
        let shared = &shard.shared;
        let mut file = SealedFile::empty(shared, shared.new_id())?;
        file.state.placement_epoch = placement_epoch;
        file.state.ownership = Ownership::Arriving;
        shard
            .database_list
            .create(shared, id, name, file, Some(term))
    }

    pub fn new(database: &Arc<Database>, term: Term) -> Result<Self> {
        let writer = database.reader_in(Some(Ownership::Arriving))?;
        Ok(Self { writer, term })
    }

    fn mismatch_error(&self, problem: &str) -> Error {
        let name = self.writer.database().name();
        Error::damaged(format!("the new copy of database \"{name}\""), 0, problem)
    }

    /// Commits a batch. Returns the receipt of all that has been added, unless that is durable.
    pub fn add(&mut self, page_batch: &PageBatch) -> Result<Option<Receipt>> {
        let added = self.write(page_batch);
        self.writer.release();
        added.map(|()| self.writer.database().tip_receipt())
    }

    fn write(&mut self, page_batch: &PageBatch) -> Result<()> {
        self.writer.pin_tip_in(self.term)?;
        if self.writer.page_count() > 0 && self.writer.page_size() != page_batch.page_size {
            let empty = self.writer.database().stage()?.seal(0)?;
            self.writer.install(empty)?;
            self.writer.pin_tip_in(self.term)?;
        }
        let size = page_batch.page_size as usize;
        let present = self.writer.page_count();
        let fits = is_page_size(size)
            && page_batch.pages.len() == page_batch.numbers.len() * size
            && !page_batch.numbers.contains(&0);
        if !fits && !page_batch.numbers.is_empty() {
            return Err(self.mismatch_error("the pages that came do not fit it"));
        }
        let mut write_set = WriteSet::new(&self.writer, u64::MAX);
        write_set.resize(present.min(page_batch.page_count));
        let pages = page_batch.pages.chunks(size.max(1));
        for (&number, page) in page_batch.numbers.iter().zip(pages) {
            // An earlier attempt at the move may have brought the page already.
            if number > write_set.page_count()
                || write_set.page(&self.writer, number).ok() != Some(page)
            {
                write_set.write(number, page)?;
            }
        }
        if write_set.page_count() != present || write_set.written().next().is_some() {
            self.writer.commit(write_set, None)?;
        }
        Ok(())
    }

    /// Makes the new copy the owned one. Call it once the `last` batch is durable.
    pub fn finish(mut self, last: &PageBatch) -> Result<Receipt> {
        let (commit, checksum) = last.end.expect("only the last batch finishes a move");
        if u64::from(commit) >= COUNT_LIMIT - 1 {
            return Err(self.mismatch_error("its commit number cannot be"));
        }
        self.writer.pin_tip_in(self.term)?;
        let state = self.writer.database().state();
        if state.commit != self.writer.commit_number()
            || (state.page_count, state.checksum) != (last.page_count, checksum)
        {
            return Err(self.mismatch_error("its pages do not add up to the database's checksum"));
        }
        self.writer.pass_ownership(Ownership::Owned, commit + 1)
    }
}
