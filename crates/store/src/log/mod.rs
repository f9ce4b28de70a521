//! The commit log: entries with an index and a term, and votes, in a series of segment files.
//!
//! It has the shape of a Raft log, so that a cluster needs no second one. It knows nothing of what
//! entries mean.
//!
//! A segment is appended to only by the process that made it, and only until a write to it fails. Each
//! names its first index, and whatever earlier segments hold from that index on is void. So starting a
//! segment is also how a torn tail, a failed batch or an unwanted suffix is cut off (invariant 8).
//!
//! Reading never waits for a write or a sync. `docs/log-format.md` gives the bytes, and what is done about damage.

#[cfg(any(test, fuzzing))]
pub(crate) mod checks;
mod contents;
mod format;
mod packing;
mod peers;
mod salvage;
mod scan;
mod scrub;
mod spares;
#[cfg(test)]
mod tests;
mod watermark;

use std::io::ErrorKind;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::disk::Disk;
use crate::folder::Folder;
use crate::meters::Meters;
use crate::state::ZEROS;
use crate::{Error, Handle, LogIndex, Result, Sequential, Term};
use contents::{Contents, Place, Segment};
use format::{BLOCK, Record, SegmentHeader, segment_name};
pub(crate) use packing::pack;
pub use peers::{Peers, Reached};
pub use salvage::OnLoss;
pub(crate) use salvage::{SET_ASIDE, forgotten, has_history, open_or_salvage};
use scan::Scan;
use scrub::Scrub;
pub use spares::Purged;
use spares::Spares;
use watermark::WatermarkFile;

/// How far ahead a new segment is filled with zeros. Syncing within that changes no file metadata.
const FILL_AHEAD: u64 = 1 << 20;
/// A node may have hundreds of shards, so none keeps the room that its largest batch took.
pub(crate) const KEPT_BUFFER: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryKind {
    /// What a new leader appends first.
    Empty,
    Changes,
    /// Compressed changes, which [`Log::read`] gives as plain ones.
    Packed,
    MembershipEntry,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub index: LogIndex,
    pub term: Term,
    pub kind: EntryKind,
    pub payload: Bytes,
}

/// Ordered as Raft compares the ends of two logs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct EntryId {
    pub term: Term,
    pub index: LogIndex,
}

impl EntryId {
    /// An id that is ordered after every entry that there will ever be.
    pub fn never() -> Self {
        Self::end_of_term(Term::from(crate::COUNT_LIMIT - 1))
    }

    #[cfg(not(feature = "typed-numbers"))]
    #[deprecated = "use EntryId::never()"]
    pub const NEVER: Self = Self {
        term: crate::COUNT_LIMIT - 1,
        index: u64::MAX,
    };

    /// After every entry of `term`, and before all of later ones.
    pub fn end_of_term(term: Term) -> Self {
        let index = LogIndex::MAX;
        Self { term, index }
    }
}

/// Of two that one node has cast, the greater is the later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Vote {
    pub term: Term,
    /// A node id, or 0 for none.
    pub candidate: u64,
}

#[derive(Clone, Copy)]
pub struct LogOptions {
    pub segment_size: u64,
    /// How many purged segments are kept to be written over.
    pub spare_segments: usize,
    /// Seeds the salts.
    pub seed: u64,
}

/// What a batch records besides its entries.
#[derive(Clone, Copy, Debug, Default)]
pub struct Marks {
    pub vote: Option<Vote>,
    /// A majority has the entries up to this one, which must be in the log by the end of the batch.
    pub committed: Option<LogIndex>,
}

/// How an emptied log begins, in case the process dies before its first segment is there.
#[derive(Clone, Copy, Debug)]
pub struct FreshStart {
    /// Segments before this one are void.
    pub sequence: u64,
    pub previous_term: Term,
    pub vote: Vote,
}

struct Active {
    file: Handle,
    salt: u64,
    end: u64,
    filled: u64,
}

struct Writer {
    random: fastrand::Rng,
    /// The last segment, if it may be appended to.
    active: Option<Active>,
    /// Whether a failed batch may still be found by recovery.
    has_doubtful_batch: bool,
    /// Whether a truncation has failed, and may or may not be found by recovery.
    is_truncating: bool,
    next_sequence: u64,
    buffer: Vec<u8>,
}

pub struct Log {
    folder: Folder,
    /// The one around `folder`.
    shard_folder: Folder,
    segment_size: u64,
    /// Held through writes and syncs, and taken before `contents`.
    writer: Mutex<Writer>,
    /// Taken between those two.
    watermark: Mutex<WatermarkFile>,
    contents: Mutex<Contents>,
    scrub: Mutex<Scrub>,
    may_lack_its_end: bool,
    spares: Arc<Spares>,
    /// The segment last read from.
    reading: Mutex<Option<(u64, Arc<Handle>)>>,
    written: AtomicU64,
    /// Off on a nearly full volume, where many shards would fill the reserve with zeros.
    pub(crate) fills_ahead: std::sync::atomic::AtomicBool,
    pub meters: Meters,
}

/// Keeps entries from being purged.
pub struct Hold {
    log: Arc<Log>,
    key: usize,
}

impl Hold {
    /// Keeps what the log still has from `index` on.
    pub fn move_to(&self, index: LogIndex) {
        self.log.contents.lock().holds[self.key] = index;
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.log.contents.lock().holds.remove(self.key);
    }
}

/// Whether a file holds the wrong bytes, or the disk cannot give them. Running out of descriptors is neither.
fn is_damage(error: &Error) -> bool {
    matches!(
        error,
        Error::Damaged { .. } | Error::Io { action: "read", .. }
    )
}

impl Log {
    /// Opens the log in `folder`, beside which it keeps its watermark. The entries in `needed` must be there;
    /// earlier ones may be dropped.
    pub fn open(
        disk: Arc<dyn Disk>,
        folder: &Path,
        options: LogOptions,
        needed: Range<LogIndex>,
        fresh_start: Option<FreshStart>,
    ) -> Result<Self> {
        let shard_folder = Folder::new(disk.clone(), folder.parent().expect("it is a shard's"));
        let (folder, watermark) = (
            Folder::new(disk, folder),
            WatermarkFile::new(shard_folder.clone()),
        );
        // A segment that the last process named but never synced may be the one that voids a batch.
        folder.sync()?;
        let marked = watermark.read()?;
        let Scan {
            contents,
            damage,
            next_sequence,
            tail,
            ..
        } = scan::scan(&folder, needed.clone(), fresh_start, marked)?;
        damage.map_or(Ok(()), Err)?;
        let may_lack_its_end = !marked.is_some_and(|mark| mark.is_exact);
        if let Some(tail) = tail {
            tail.secure()?;
            let (path, last) = (tail.file.path().display(), contents.indexes().end - 1);
            if tail.is_torn {
                tracing::warn!(
                    "dropped the unfinished write at offset {} of {path}; the log ends with entry {last}",
                    tail.end
                );
            } else if may_lack_its_end {
                tracing::info!(
                    "the log ends with entry {last}, at offset {} of {path}; any write that was under way \
                     there is dropped",
                    tail.end
                );
            }
        }
        let unfinished_reset = fresh_start.filter(|_| contents.segments.is_empty());
        let log = Self {
            spares: Spares::open(folder.clone(), options.spare_segments)?,
            folder,
            scrub: Mutex::new(Scrub::new(&shard_folder)?),
            shard_folder,
            segment_size: options.segment_size,
            writer: Mutex::new(Writer {
                random: fastrand::Rng::with_seed(options.seed),
                active: None,
                has_doubtful_batch: false,
                is_truncating: false,
                next_sequence,
                buffer: Vec::new(),
            }),
            watermark: Mutex::new(watermark),
            contents: Mutex::new(contents),

            may_lack_its_end,
            reading: Mutex::default(),
            written: AtomicU64::new(0),
            fills_ahead: true.into(),
            meters: Meters::default(),
        };
        if let Some(start) = unfinished_reset {
            let vote = log.vote();
            log.reset(needed.start, FreshStart { vote, ..start })?;
        }
        Ok(log)
    }

    pub fn indexes(&self) -> Range<LogIndex> {
        self.contents.lock().indexes()
    }

    pub fn vote(&self) -> Vote {
        self.contents.lock().vote
    }

    /// The highest index that a batch has marked as committed.
    pub fn committed(&self) -> LogIndex {
        self.contents.lock().committed
    }

    /// Set while damage has taken entries that may have been acknowledged: none of them was later than this.
    /// Meanwhile no segment is removed, since it may hold the only copy of some entry.
    pub fn lost(&self) -> Option<EntryId> {
        self.contents.lock().lost
    }

    /// It is durable once the watermark is next synced.
    pub fn set_lost(&self, lost: Option<EntryId>) {
        self.contents.lock().lost = lost;
    }

    pub fn peers(&self) -> Peers {
        self.contents.lock().peers
    }

    /// It is durable once the watermark is next synced.
    pub fn set_peers(&self, peers: Peers) {
        self.contents.lock().peers = peers;
    }

    /// Whether it was opened after a power cut, when a last write that the disk has lost looks like a torn one.
    pub fn may_lack_its_end(&self) -> bool {
        self.may_lack_its_end
    }

    /// The last entry that someone has needed and found damaged.
    pub fn unreadable(&self) -> Option<LogIndex> {
        self.contents.lock().unreadable
    }

    /// Bytes appended since the log was opened.
    pub fn written(&self) -> u64 {
        self.written.load(SeqCst)
    }

    pub fn has_doubtful_batch(&self) -> bool {
        self.writer.lock().has_doubtful_batch
    }

    /// Known for every entry in the log, and for the one before the first.
    pub fn term(&self, index: LogIndex) -> Option<Term> {
        self.contents.lock().term(index)
    }

    pub fn kind(&self, index: LogIndex) -> Option<EntryKind> {
        let place = self.contents.lock().place(index);
        place.map(|(_, place)| place.kind)
    }

    /// The first index of the newest segments that together hold about `size` bytes.
    pub fn start_of_last(&self, size: u64) -> LogIndex {
        self.contents.lock().start_of_last(size)
    }

    /// Keeps what the log still has from `index` on, also over a restart.
    pub fn hold(self: &Arc<Self>, index: LogIndex) -> Hold {
        let key = self.contents.lock().holds.insert(index);
        let log = self.clone();
        Hold { log, key }
    }

    /// The first entry that must stay if recovery needs those from `index` on.
    pub(crate) fn kept_from(&self, index: LogIndex) -> LogIndex {
        self.contents.lock().kept_from(index)
    }

    pub fn read(&self, index: LogIndex) -> Result<Entry> {
        let mut entry = self.read_as_stored(index)?;
        if entry.kind == EntryKind::Packed {
            let unpacked = packing::unpack(&entry.payload);
            entry.payload =
                unpacked.ok_or_else(|| self.damaged(index, "cannot be decompressed"))?;
            entry.kind = EntryKind::Changes;
        }
        Ok(entry)
    }

    pub fn read_as_stored(&self, index: LogIndex) -> Result<Entry> {
        let contents = self.contents.lock();
        let (header, place) = contents.place(index).ok_or(Error::NotInLog(index))?;
        if let Some(entry) = contents.in_tail(index) {
            return Ok(entry.clone());
        }
        if index < contents.floor {
            return Err(Error::NotInLog(index));
        }
        drop(contents);
        let read = self.read_record(index, header, place);
        if let Some(error) = read.as_ref().err().filter(|error| is_damage(error)) {
            self.note_damage(header.sequence, Some(index), error);
        }
        read
    }

    fn read_record(&self, index: LogIndex, header: SegmentHeader, place: Place) -> Result<Entry> {
        let last = self.reading.lock().clone();
        let file = match last.filter(|(sequence, _)| *sequence == header.sequence) {
            Some((_, file)) => file,
            None => Arc::new(self.open_segment(header.sequence)?),
        };
        *self.reading.lock() = Some((header.sequence, file.clone()));
        let mut bytes = vec![0; place.size as usize];
        file.read_at(&mut bytes, place.offset.into())?;
        match Record::decode(&bytes.into(), header.salt) {
            Ok((Record::Entry(entry), _)) if entry.index == index => Ok(entry),
            _ => Err(file.damaged(place.offset.into(), "an entry's checksum is wrong")),
        }
    }

    fn open_segment(&self, sequence: u64) -> Result<Handle> {
        let opened = self.folder.open(&segment_name(sequence));
        opened.map_err(|error| match error {
            Error::Io { path, cause, .. } if cause.kind() == ErrorKind::NotFound => {
                Error::Damaged {
                    path,
                    offset: 0,
                    problem: "this segment is missing".to_owned(),
                }
            }
            error => error,
        })
    }

    /// `index` is the entry that could not be read, if one was wanted.
    fn note_damage(&self, sequence: u64, index: Option<LogIndex>, error: &Error) {
        let mut contents = self.contents.lock();
        // It may have been purged or voided since it was looked up.
        let is_it = |header: SegmentHeader| {
            header.sequence == sequence && header.first_index >= contents.floor
        };
        let is_current = match index {
            Some(index) => contents
                .place(index)
                .is_some_and(|(header, _)| is_it(header)),
            None => contents.segments.iter().any(|one| is_it(one.header)),
        };
        if !is_current {
            return;
        }
        contents.unreadable = contents.unreadable.max(index);
        if contents.damaged < Some(sequence) {
            contents.damaged = Some(sequence);
            drop(contents);
            tracing::warn!("{error}; a checkpoint and a new segment take its place");
        }
    }

    /// The error for an entry that is intact but makes no sense.
    pub(crate) fn damaged(&self, index: LogIndex, problem: &str) -> Error {
        let place = self.contents.lock().place(index);
        place.map_or(Error::NotInLog(index), |(header, place)| Error::Damaged {
            path: self.folder.path_of(&segment_name(header.sequence)),
            offset: place.offset.into(),
            problem: format!("entry {index} {problem}"),
        })
    }

    /// Writes and syncs one batch. After any error but [`Error::OutcomeUnknown`], it is not in the log.
    pub fn append(&self, entries: &[Entry], marks: Marks) -> Result<()> {
        let appended = self.write_batch(&mut self.writer.lock(), entries, marks);
        if appended.is_err() {
            self.meters.failed_syncs.fetch_add(1, SeqCst);
        }
        appended
    }

    fn write_batch(&self, writer: &mut Writer, entries: &[Entry], marks: Marks) -> Result<()> {
        let next_index = self.indexes().end;
        let end = next_index + entries.len() as u64;
        assert!(
            entries
                .iter()
                .map(|entry| entry.index)
                .eq(next_index.up_to(end))
        );
        assert!(marks.committed < Some(end));
        let size = format::batch_size(entries, marks);
        // A batch larger than a segment gets one to itself.
        let fits = |active: &Active| active.end == BLOCK || active.end + size <= self.segment_size;
        if !writer.active.as_ref().is_some_and(fits) {
            self.continue_from(writer, next_index)?;
        }
        let active = writer.active.as_mut().expect("one was just started");
        let ahead = self.segment_size * u64::from(self.fills_ahead.load(SeqCst));
        active.fill(active.end + size, ahead)?;
        if marks.vote.is_some() || self.watermark.lock().needs_sync() {
            self.sync_watermark_with(marks.vote)?;
        }

        let buffer = &mut writer.buffer;
        let places = format::encode_batch(buffer, active.salt, active.end, entries, marks);
        let started = Instant::now();
        let written = active.file.write_at(buffer, active.end);
        buffer.clear();
        buffer.shrink_to(KEPT_BUFFER);
        if let Err(error) = written.and_then(|()| active.file.sync()) {
            writer.has_doubtful_batch = true;
            return Err(match self.continue_from(writer, next_index) {
                Ok(()) => error,
                Err(_) => Error::OutcomeUnknown(Arc::new(error)),
            });
        }
        self.meters.syncs.add(started.elapsed());
        active.end += size;
        self.written.fetch_add(size, SeqCst);
        (self.contents.lock()).add_batch(entries, places, marks, active.end);
        let mut watermark = self.watermark.lock();
        let mark = self.contents.lock().watermark();
        watermark.write(mark);
        Ok(())
    }

    pub fn sync_watermark(&self) -> Result<()> {
        self.sync_watermark_with(None)
    }

    /// A vote is on disk twice before anybody hears of it, so no one damaged file makes a node forget it.
    fn sync_watermark_with(&self, vote: Option<Vote>) -> Result<()> {
        let mut watermark = self.watermark.lock();
        let mut contents = self.contents.lock();
        contents.vote = vote.unwrap_or(contents.vote);
        let mark = contents.watermark();
        drop(contents);
        watermark.write_durably(mark)
    }

    /// Like [`Log::sync_watermark`], but only if there is news, and without holding up a batch.
    fn refresh_watermark(&self) -> Result<()> {
        let mut watermark = self.watermark.lock();
        let mark = self.contents.lock().watermark();
        let unsynced = watermark.refresh(mark)?;
        drop(watermark);
        let synced = unsynced.map_or(Ok(()), |file| file.sync());
        synced.inspect_err(|_| self.watermark.lock().require_sync())
    }

    /// Durably removes the entries from `index` on. After an error they may or may not be gone, and
    /// nothing else may be done with the log until a retry succeeds.
    pub fn truncate(&self, index: LogIndex) -> Result<()> {
        assert!(self.indexes().contains(&index) && index > self.committed());
        let writer = &mut *self.writer.lock();
        writer.is_truncating = true;
        self.continue_from(writer, index)?;
        writer.is_truncating = false;
        self.watermark.lock().require_sync();
        Ok(())
    }

    /// What to record elsewhere before a [`Log::reset`].
    pub(crate) fn plan_reset(&self, previous_term: Term) -> FreshStart {
        FreshStart {
            sequence: self.writer.lock().next_sequence,
            previous_term,
            vote: self.vote(),
        }
    }

    /// Empties the log, which goes on at `index`.
    pub(crate) fn reset(&self, index: LogIndex, start: FreshStart) -> Result<()> {
        let writer = &mut *self.writer.lock();
        writer.next_sequence = writer.next_sequence.max(start.sequence);
        let segment = self.start_segment(writer, index, start.previous_term, start.vote)?;
        self.watermark.lock().require_sync();
        let mut contents = self.contents.lock();
        contents.segments.clear();
        (contents.floor, contents.damaged, contents.unreadable) = (LogIndex::MIN, None, None);
        (contents.vote, contents.committed) = (start.vote, index - 1);
        contents.add_segment(segment);
        Ok(())
    }

    fn continue_from(&self, writer: &mut Writer, index: LogIndex) -> Result<()> {
        let previous_term = self.term(index - 1).expect("it is in the log");
        let segment = self.start_segment(writer, index, previous_term, self.vote())?;
        self.contents.lock().add_segment(segment);
        Ok(())
    }

    fn start_segment(
        &self,
        writer: &mut Writer,
        first_index: LogIndex,
        previous_term: Term,
        vote: Vote,
    ) -> Result<Segment> {
        writer.active = None;
        let header = SegmentHeader {
            sequence: writer.next_sequence,
            salt: writer.random.u64(..),
            first_index,
            previous_term,
            vote,
        };
        writer.next_sequence += 1;
        // The segment gets its name only once its header is on disk.
        let (write_set_name, file) = self.spares.take()?;
        file.write_at(&header.encode(), 0)?;
        file.sync()?;
        let name = segment_name(header.sequence);
        self.folder.rename(&write_set_name, &self.folder, &name)?;
        self.folder.sync()?;
        let file = self.folder.open(&name)?;
        writer.active = Some(Active {
            salt: header.salt,
            end: BLOCK,
            filled: file.size()?,
            file,
        });
        writer.has_doubtful_batch = false;
        Ok(Segment::new(header))
    }

    /// Lets go of whole segments that hold nothing from `index` on, and nothing that is held.
    pub fn purge(&self, index: LogIndex) -> Purged {
        let mut contents = self.contents.lock();
        let was_damaged = contents.damaged.is_some();
        let first_kept = contents.purge(index);
        let is_mended = was_damaged && contents.damaged.is_none();
        let below_sequence = contents.lost.map_or(first_kept, |_| 0);
        drop(contents);
        if is_mended {
            tracing::info!("the log in {} is sound again", self.folder.path().display());
        }
        *self.reading.lock() = None;
        Purged {
            spares: self.spares.clone(),
            below_sequence,
        }
    }

    /// Gives up the room that is kept for writes to come.
    pub fn shrink(&self) -> Result<()> {
        if let Some(active) = self.writer.lock().active.take() {
            active.file.resize(active.end)?;
        }
        self.spares.clear()
    }

    /// Shrinks the log, and records that it ends here. Nobody may be appending to it.
    pub fn close(&self) -> Result<()> {
        self.shrink()?;
        let mut watermark = self.watermark.lock();
        let mark = self.contents.lock().watermark();
        watermark.close(mark)
    }
}

impl Active {
    /// Claims disk space up to `end` first, so that a full disk fails before any of a batch is written.
    fn fill(&mut self, end: u64, segment_size: u64) -> Result<()> {
        if end <= self.filled {
            return Ok(());
        }
        let goal = end.max(segment_size.min(end.next_multiple_of(FILL_AHEAD)));
        while self.filled < goal {
            let zeros = &ZEROS[..(goal - self.filled).min(16 * BLOCK) as usize];
            match self.file.write_at(zeros, self.filled) {
                Ok(()) => self.filled += zeros.len() as u64,
                Err(error) if error.is_disk_full() && end <= self.filled => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
