//! The database file as one connection sees it: a pinned commit, and the writes laid over it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use dolerite_store::{Check, Database, Reader, Receipt, RequestId, StagedFile, WriteSet};

use crate::read_set::ReadSet;
use crate::scratch::Scratch;
use crate::{Error, ErrorKind, Limits, Result, header};

/// Which commit a connection pins, and whether it may write.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pin {
    /// The durable commit, for reading.
    Snapshot,
    /// The durable commit, with writes going to private pages.
    Private,
    /// The tip, for the holder of the write lock.
    Tip,
}

pub(crate) struct FileView {
    reader: Reader,
    limits: Limits,
    writes: Writes,
    /// The view has a read set while it may write to private pages, without the write lock.
    read_set: Option<Box<ReadSet>>,
    /// The pages read since the session began to trace them.
    pub trace: Option<Vec<u32>>,
    /// The pages that SQLite has in place. A cursor keeps them from one row to the next.
    held: Vec<u32>,
    has_committed: bool,
    /// A page could not be read or written, or a change could not be undone, so the transaction must not commit.
    is_commit_forbidden: bool,
    /// The time is taken when it is first asked for, so that a short statement never reads the clock.
    pinned_at: Option<Instant>,
    /// SQLite asked to write while the session did not hold the write lock.
    wants_write_lock: bool,
    /// VACUUM's temporary files are as large as the database, so they have no limit.
    pub is_vacuuming: bool,
}

#[derive(Default)]
enum Writes {
    #[default]
    None,
    Pages(WriteSet),
    /// VACUUM is writing a whole new file, by offset, in pieces of any size.
    File {
        staged: StagedFile,
        size: u64,
    },
}

impl FileView {
    pub fn new(database: &Arc<Database>, limits: Limits) -> Result<Self> {
        Ok(Self {
            reader: database.reader()?,
            limits,
            writes: Writes::None,
            read_set: None,
            trace: None,
            held: Vec::new(),
            has_committed: false,
            is_commit_forbidden: false,
            pinned_at: None,
            wants_write_lock: false,
            is_vacuuming: false,
        })
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn reader(&self) -> &Reader {
        &self.reader
    }

    pub fn pin(&mut self, is_writer: bool) -> Result<()> {
        self.pinned_at = None;
        self.held.clear();
        match is_writer {
            true => Ok(self.reader.pin_tip()?),
            false => Ok(self.reader.pin()?),
        }
    }

    /// Whether SQLite was refused a write since the last call.
    pub fn take_lock_request(&mut self) -> bool {
        std::mem::take(&mut self.wants_write_lock)
    }

    /// Makes a reader the writer, if its snapshot is the tip.
    pub fn upgrade(&mut self) -> Result<bool> {
        Ok(self.reader.upgrade()?)
    }

    /// From now until the pin ends, writes are private and reads are recorded.
    pub fn begin_private_writes(&mut self) {
        self.read_set = Some(Box::new(ReadSet::new(self.limits.max_replay_size)));
    }

    pub fn is_private(&self) -> bool {
        self.read_set.is_some()
    }

    /// Whether SQLite has begun to write privately, even if its pages are still in its own cache.
    pub fn has_private_writes(&self) -> bool {
        self.read_set
            .as_ref()
            .is_some_and(|read_set| read_set.has_written)
    }

    /// Whether SQLite has handed over any page.
    pub fn has_pages(&self) -> bool {
        !matches!(self.writes, Writes::None)
    }

    /// Makes the page check fail, because something was read that it does not cover.
    pub fn invalidate_read_set(&mut self) {
        if let Some(read_set) = &mut self.read_set {
            read_set.invalidate();
        }
    }

    /// Becomes the writer of the private pages if they pass the page check, and drops them if not.
    pub fn rebase_on_tip(&mut self) -> Result<bool> {
        let (Some(read_set), Writes::Pages(write_set)) = (&self.read_set, &mut self.writes) else {
            unreachable!("there are private pages");
        };
        let outcome = read_set.rebase_on_tip(&mut self.reader, write_set);
        if !matches!(outcome, Ok(true)) {
            self.writes = Writes::None;
        }
        outcome
    }

    pub fn pinned_at(&mut self, now: Instant) -> Instant {
        *self.pinned_at.get_or_insert(now)
    }

    /// Whether the pin is keeping old versions of pages alive.
    pub fn is_behind(&self) -> bool {
        let reader = &self.reader;
        reader.is_pinned()
            && !reader.is_writer()
            && reader.commit_number() != reader.database().commit_number()
    }

    pub fn has_committed(&self) -> bool {
        self.has_committed
    }

    pub fn is_commit_forbidden(&self) -> bool {
        self.is_commit_forbidden
    }

    pub fn forbid_commit(&mut self) {
        self.is_commit_forbidden = true;
    }

    /// Forbids a commit after a failed read, since SQLite ignores some such failures.
    pub fn forbid_commit_of_writes(&mut self) {
        self.is_commit_forbidden |= self.may_commit();
    }

    #[inline]
    fn may_commit(&self) -> bool {
        self.reader.is_writer() || self.is_private()
    }

    pub fn is_replacing_file(&self) -> bool {
        matches!(self.writes, Writes::File { .. })
    }

    /// A receipt that proves that this node still leads, for a writer that adds no entry to the log to prove it.
    #[inline]
    pub fn leadership_check(&self) -> Option<Receipt> {
        let makes_entry = self.has_committed && self.has_pages();
        (self.reader.is_writer() && !makes_entry).then(|| self.reader.leadership_check())?
    }

    /// Why the writer's tip is lost, if it is.
    #[inline]
    pub fn loss(&self) -> Option<Error> {
        let loss = self.reader.is_writer().then(|| self.reader.loss())?;
        loss.map(Error::from)
    }

    /// Lets go of the pin, and adds the writes to the tip if SQLite committed them. A writer gets the
    /// receipt of the tip that it made or saw, unless that is durable already (invariant 4).
    #[inline]
    pub fn release(&mut self, request: Option<RequestId>) -> Result<Option<Receipt>> {
        self.read_set = None;
        self.trace = None;
        let has_committed = std::mem::take(&mut self.has_committed);
        let is_commit_forbidden = std::mem::take(&mut self.is_commit_forbidden);
        let receipt = match std::mem::take(&mut self.writes) {
            _ if !self.reader.is_writer() => Ok(None),
            _ if has_committed && is_commit_forbidden => Err(forbidden_commit()),
            _ if !has_committed => Ok(self.reader.database().tip_receipt()),
            Writes::None => Ok(self.reader.database().tip_receipt()),
            Writes::Pages(write_set) => {
                (self.reader.commit(write_set, request).map(Some)).map_err(Error::from)
            }
            Writes::File { staged, size } => self.install(staged, size).map(Some),
        };
        self.reader.release();
        receipt
    }

    fn install(&mut self, staged: StagedFile, size: u64) -> Result<Receipt> {
        let mut start = [0; header::SIZE];
        staged.file().read_at(&mut start, 0)?;
        staged.file().resize(size)?;
        Ok(self
            .reader
            .install(staged.seal(header::page_size(&start))?)?)
    }

    /// Reads a four-byte field of the file's header.
    pub fn header_field(&self, field: Range<usize>) -> Result<u32> {
        let mut bytes = [0; 4];
        self.read(&mut bytes, field.start as u64)?;
        Ok(u32::from_be_bytes(bytes))
    }

    pub fn scratch(&self) -> Scratch {
        let limit = match self.is_vacuuming {
            true => u64::MAX,
            false => self.limits.max_temp_size,
        };
        Scratch::new(self.reader.database().clone(), limit)
    }
}

/// What the VFS calls.
impl FileView {
    #[inline]
    pub fn size(&self) -> u64 {
        let bytes = |pages: u32, page_size: u32| u64::from(pages) * u64::from(page_size);
        match &self.writes {
            // SQLite looks at the header when it opens the file, before there is a pin.
            Writes::None if !self.reader.is_pinned() => 0,
            Writes::None => bytes(self.reader.page_count(), self.reader.page_size()),
            Writes::Pages(write_set) => bytes(write_set.page_count(), write_set.page_size()),
            Writes::File { size, .. } => *size,
        }
    }

    /// Fills `buffer`, with zeros past the end. A connection that has yet to learn the page size reads
    /// pieces of another size.
    pub fn read(&self, mut buffer: &mut [u8], mut offset: u64) -> Result<()> {
        let size = self.size();
        while !buffer.is_empty() && offset < size {
            let (write_set, page_size) = match &self.writes {
                Writes::None => (None, self.reader.page_size()),
                Writes::Pages(write_set) => (Some(write_set), write_set.page_size()),
                Writes::File { staged, .. } => return Ok(staged.file().read_at(buffer, offset)?),
            };
            let number = page_number(offset, page_size);
            let page = match write_set {
                Some(write_set) => write_set.page(&self.reader, number)?,
                // Every statement looks at a few bytes of the header.
                None if buffer.len() < page_size as usize => {
                    (self.reader).page_checked(number, Check::Recently)?
                }
                None => self.reader.page(number)?,
            };
            let rest = &page[offset as usize & (page.len() - 1)..];
            let count = rest.len().min(buffer.len());
            buffer[..count].copy_from_slice(&rest[..count]);
            buffer = &mut buffer[count..];
            offset += count as u64;
        }
        buffer.fill(0);
        Ok(())
    }

    /// The page in place, if it will stay there until the pin ends. Otherwise SQLite reads a copy,
    /// which is also how it learns that the page is damaged.
    #[inline]
    pub fn fetch(&self, offset: u64, length: usize) -> Option<&[u8]> {
        let reader = &self.reader;
        if offset >= self.size() || length != reader.page_size() as usize {
            return None;
        }
        let number = page_number(offset, reader.page_size());
        // What a writer reads can end up in a commit, and so on every replica.
        let check = match self.may_commit() {
            true => Check::Now,
            false => Check::Recently,
        };
        match &self.writes {
            Writes::None => reader.padded_page(number, check),
            Writes::Pages(write_set) if !write_set.covers(number) => {
                reader.padded_page(number, check)
            }
            _ => None,
        }
    }

    #[inline]
    pub fn record_fetch(&mut self, offset: u64) {
        self.held.push(page_number(offset, self.reader.page_size()));
    }

    #[inline]
    pub fn record_unfetch(&mut self, offset: u64) {
        let number =
            (self.reader.is_pinned()).then(|| page_number(offset, self.reader.page_size()));
        if let Some(place) = self.held.iter().rposition(|&held| Some(held) == number) {
            self.held.swap_remove(place);
        }
    }

    /// Checks the hashes of the held pages again if it is due, since a client may leave a cursor open for a long time.
    #[inline]
    pub fn check_held(&self) -> Result<()> {
        Ok(self.reader.check_held(&self.held)?)
    }

    #[inline]
    pub fn record_read(&mut self, offset: u64) {
        if let Some(read_set) = &mut self.read_set {
            read_set.record_read(page_number(offset, self.reader.page_size().max(1)));
        }
        if let Some(trace) = &mut self.trace {
            trace.push(page_number(offset, self.reader.page_size().max(1)));
        }
    }

    /// Whether SQLite may write (invariant 2).
    pub fn try_begin_write(&mut self) -> bool {
        if let Some(read_set) = &mut self.read_set {
            read_set.has_written = true;
            return true;
        }
        self.wants_write_lock |= !self.reader.is_writer();
        self.reader.is_writer()
    }

    pub fn write(&mut self, bytes: &[u8], offset: u64) -> Result<()> {
        if let Writes::File { staged, size } = &mut self.writes {
            *size = (*size).max(offset + bytes.len() as u64);
            return Ok(staged.file().write_at(bytes, offset)?);
        }
        let write_set = self.write_set();
        if write_set.page_count() > 0 && bytes.len() != write_set.page_size() as usize {
            let message = "the page size in the database's header is not the file's";
            return Err(Error::new(ErrorKind::Corrupt, message));
        }
        Ok(write_set.write(page_number(offset, bytes.len() as u32), bytes)?)
    }

    pub fn truncate(&mut self, new_size: u64) {
        if let Writes::File { size, .. } = &mut self.writes {
            *size = new_size;
        } else if new_size < self.size() {
            let write_set = self.write_set();
            write_set.resize(page_number(new_size, write_set.page_size()) - 1);
        }
    }

    /// Sends writes to a new file from now on, because VACUUM is about to write every page.
    pub fn replace_file(&mut self) -> Result<()> {
        self.writes = Writes::File {
            staged: self.reader.database().stage()?,
            size: self.size(),
        };
        Ok(())
    }

    pub fn mark_committed(&mut self) {
        self.has_committed = true;
    }

    fn write_set(&mut self) -> &mut WriteSet {
        if let Writes::None = self.writes {
            let limit = self.limits.max_transaction_size;
            self.writes = Writes::Pages(WriteSet::new(&self.reader, limit));
        }
        match &mut self.writes {
            Writes::Pages(write_set) => write_set,
            _ => unreachable!("a staged file takes its own writes"),
        }
    }
}

pub(crate) fn forbidden_commit() -> Error {
    let message = "the transaction was rolled back, because one of its writes failed";
    Error::new(ErrorKind::Io, message)
}

#[inline]
fn page_number(offset: u64, page_size: u32) -> u32 {
    (offset >> page_size.trailing_zeros()) as u32 + 1
}
