//! The commit log: entries with an index and a term, and votes, in a series of segment files.
//!
//! It has the shape of a Raft log, so that a cluster needs no second one. It knows nothing of what
//! entries mean.
//!
//! A segment is appended to only by the process that made it, and only until a write to it fails. Each
//! names its first index, and whatever earlier segments hold from that index on is void. So starting a
//! segment is also how a torn tail, a failed batch or an unwanted suffix is cut off (invariant 8).
//!
//! [`Log`] joins three parts: `segment_writer` appends to the files, `contents` indexes them in memory, and `watermark`
//! records their end a second time. `scan` reads the files at a start, `scrub` checks them later, and `salvage` makes a
//! damaged log usable again.
//!
//! Reading never waits for a write or a sync. `docs/log-format.md` gives the bytes, and what is done about damage.

mod compression;
mod contents;
mod entry;
mod format;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod peers;
mod salvage;
mod scan;
mod scrub;
mod segment_writer;
mod spares;
#[cfg(test)]
mod tests;
mod watermark;

use std::io::ErrorKind;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use dolerite_platform::clock;
use parking_lot::Mutex;

use crate::folder::Folder;
use crate::metrics::LogMetrics;
use crate::{Error, Handle, LogIndex, Result, Term};
pub(crate) use compression::compress;
use contents::{Contents, Location};
pub use entry::{BatchMetadata, Entry, EntryId, EntryKind, LogReset, Vote};
use format::{Record, SegmentHeader, segment_name};
pub use peers::{PeerProgress, Peers};
pub use salvage::OnLoss;
pub(crate) use salvage::{SET_ASIDE, has_history, lost_votes_error, open_or_salvage};
pub(crate) use scrub::LogScrub;
use segment_writer::SegmentWriter;
use spares::Spares;
use watermark::WatermarkFile;

/// Buffers shrink to this size after use, because a node may have hundreds of shards.
pub(crate) const KEPT_BUFFER: usize = 256 << 10;

#[derive(Clone, Copy)]
pub(crate) struct LogOptions {
    pub segment_size: u64,
    /// How many purged segments are kept to be written over.
    pub spare_segments: usize,
    /// The seed of the segments' salts.
    pub seed: u64,
}

pub struct Log {
    folder: Folder,
    /// The parent of `folder`.
    shard_folder: Folder,
    /// The writer is locked through writes and syncs, and before `contents`.
    writer: Mutex<SegmentWriter>,
    /// Whether a truncation has failed, so that recovery may or may not find it. It changes under `writer`.
    is_truncating: AtomicBool,
    /// The watermark is locked after `writer` and before `contents`.
    watermark: Mutex<WatermarkFile>,
    contents: Mutex<Contents>,
    may_lack_its_end: bool,
    spares: Arc<Spares>,
    /// The segment that was last read from, which is kept open, and its sequence.
    reading: Mutex<Option<(u64, Arc<Handle>)>>,
    written: AtomicU64,
    /// Filling ahead is off on a nearly full volume, where many shards would fill the reserve with zeros.
    fills_ahead: AtomicBool,
    metrics: LogMetrics,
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
    /// Opens the log inside a shard's folder, beside which it keeps its watermark. The entries in `needed` must be
    /// there; earlier ones may be dropped.
    pub(crate) fn open(
        shard_folder: &Folder,
        options: LogOptions,
        needed: Range<LogIndex>,
        log_reset: Option<LogReset>,
    ) -> Result<Self> {
        let folder = shard_folder.child("log")?;
        let watermark = WatermarkFile::new(shard_folder.clone());
        // A segment that the last process named but never synced may be the one that voids a batch.
        folder.sync()?;
        let recorded = watermark.read()?;
        let scan = scan::scan(&folder, needed.clone(), log_reset, recorded)?;
        if let Some(damage) = scan.damage {
            return Err(damage);
        }
        // The last process may have died before it synced that vote, and Raft is about to act on it (invariant 8).
        if let Some(mark) = recorded.filter(|_| scan.has_unlogged_vote) {
            WatermarkFile::new(shard_folder.clone()).write_durably(mark)?;
        }
        let contents = scan.contents;
        let may_lack_its_end = !recorded.is_some_and(|mark| mark.is_exact);
        if let Some(tail) = scan.tail {
            tail.resync()?;
            tail.report(contents.indexes().end - 1, may_lack_its_end);
        }
        let unfinished_reset = log_reset.filter(|_| contents.segments.is_empty());
        let spares = Spares::open(folder.clone(), options.spare_segments)?;
        let writer =
            SegmentWriter::new(folder.clone(), spares.clone(), options, scan.next_sequence);
        let log = Self {
            writer: Mutex::new(writer),
            is_truncating: AtomicBool::new(false),
            spares,
            folder,
            shard_folder: shard_folder.clone(),
            watermark: Mutex::new(watermark),
            contents: Mutex::new(contents),
            may_lack_its_end,
            reading: Mutex::default(),
            written: AtomicU64::new(0),
            fills_ahead: true.into(),
            metrics: LogMetrics::default(),
        };
        if let Some(start) = unfinished_reset {
            let vote = log.vote();
            log.reset(needed.start, LogReset { vote, ..start })?;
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

    /// If damage has taken entries that may have been acknowledged, returns an id that none of them exceeds. Meanwhile
    /// no segment is removed, since it may hold the only copy of some entry.
    pub fn lost(&self) -> Option<EntryId> {
        self.contents.lock().lost
    }

    /// The new value is durable once the watermark is next synced.
    pub fn set_lost(&self, lost: Option<EntryId>) {
        self.contents.lock().lost = lost;
    }

    pub fn peers(&self) -> Peers {
        self.contents.lock().peers
    }

    /// The new value is durable once the watermark is next synced.
    pub fn set_peers(&self, peers: Peers) {
        self.contents.lock().peers = peers;
    }

    /// Whether the log was opened after a power cut, when a last write that the disk has lost looks like a torn one.
    pub fn may_lack_its_end(&self) -> bool {
        self.may_lack_its_end
    }

    /// The last entry that someone has needed and found damaged.
    pub fn unreadable(&self) -> Option<LogIndex> {
        self.contents.lock().unreadable
    }

    /// The bytes that have been appended since the log was opened.
    pub fn written(&self) -> u64 {
        self.written.load(SeqCst)
    }

    /// Whether recovery might still find a batch that has failed.
    pub(crate) fn has_batch_in_doubt(&self) -> bool {
        self.writer.lock().has_batch_in_doubt
    }

    pub(crate) fn set_fills_ahead(&self, fills_ahead: bool) {
        self.fills_ahead.store(fills_ahead, SeqCst);
    }

    pub fn metrics(&self) -> &LogMetrics {
        &self.metrics
    }

    /// The term is known for every entry in the log, and for the one before the first.
    pub fn term(&self, index: LogIndex) -> Option<Term> {
        self.contents.lock().term(index)
    }

    pub fn kind(&self, index: LogIndex) -> Option<EntryKind> {
        let location = self.contents.lock().location(index);
        location.map(|(_, location)| location.kind)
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
        if entry.kind == EntryKind::Compressed {
            let decompressed = compression::decompress(&entry.payload);
            entry.payload =
                decompressed.ok_or_else(|| self.damaged(index, "cannot be decompressed"))?;
            entry.kind = EntryKind::Changes;
        }
        Ok(entry)
    }

    /// Gives an entry as it is stored, if it is recent enough to be read without the disk.
    pub fn read_from_memory(&self, index: LogIndex) -> Option<Entry> {
        self.contents.lock().in_memory(index).cloned()
    }

    pub fn read_as_stored(&self, index: LogIndex) -> Result<Entry> {
        let contents = self.contents.lock();
        let (header, location) = contents.location(index).ok_or(Error::NotInLog(index))?;
        if let Some(entry) = contents.in_memory(index) {
            return Ok(entry.clone());
        }
        if index < contents.floor {
            return Err(Error::NotInLog(index));
        }
        drop(contents);
        let read = self.read_record(index, header, location);
        if let Some(error) = read.as_ref().err().filter(|error| is_damage(error)) {
            self.record_damage(header.sequence, Some(index), error);
        }
        read
    }

    fn read_record(
        &self,
        index: LogIndex,
        header: SegmentHeader,
        location: Location,
    ) -> Result<Entry> {
        let last = self.reading.lock().clone();
        let file = match last.filter(|(sequence, _)| *sequence == header.sequence) {
            Some((_, file)) => file,
            None => Arc::new(self.open_segment(header.sequence)?),
        };
        *self.reading.lock() = Some((header.sequence, file.clone()));
        let mut bytes = vec![0; location.size as usize];
        file.read_at(&mut bytes, location.offset.into())?;
        match Record::decode(&bytes.into(), header.salt) {
            Ok((Record::Entry(entry), _)) if entry.index == index => Ok(entry),
            _ => Err(file.damaged(location.offset.into(), "an entry's checksum is wrong")),
        }
    }

    fn open_segment(&self, sequence: u64) -> Result<Handle> {
        let opened = self.folder.open(&segment_name(sequence));
        opened.map_err(|error| match error {
            Error::Io { path, cause, .. } if cause.kind() == ErrorKind::NotFound => {
                Error::damaged(path, 0, "this segment is missing")
            }
            error => error,
        })
    }

    /// Records a damaged segment. `index` is the entry that could not be read, if one was wanted.
    fn record_damage(&self, sequence: u64, index: Option<LogIndex>, error: &Error) {
        if self.contents.lock().record_damage(sequence, index) {
            tracing::warn!("{error}; a checkpoint and a new segment take its place");
        }
    }

    /// The error for an entry that is intact but makes no sense.
    pub(crate) fn damaged(&self, index: LogIndex, problem: &str) -> Error {
        let location = self.contents.lock().location(index);
        let Some((header, location)) = location else {
            return Error::NotInLog(index);
        };
        let path = self.folder.path_of(&segment_name(header.sequence));
        let problem = format!("entry {index} {problem}");
        Error::damaged(path, location.offset.into(), problem)
    }

    /// Writes and syncs one batch. After any error but [`Error::OutcomeUnknown`], it is not in the log.
    pub fn append(&self, entries: &[Entry], metadata: BatchMetadata) -> Result<()> {
        let appended = self.write_batch(&mut self.writer.lock(), entries, metadata);
        if appended.is_err() {
            self.metrics().failed_syncs.fetch_add(1, SeqCst);
        }
        appended
    }

    fn write_batch(
        &self,
        writer: &mut SegmentWriter,
        entries: &[Entry],
        metadata: BatchMetadata,
    ) -> Result<()> {
        let next_index = self.indexes().end;
        let end = next_index + entries.len() as u64;
        let indexes = entries.iter().map(|entry| entry.index);
        assert!(indexes.eq(next_index.up_to(end)));
        assert!(metadata.committed < Some(end));
        let size = format::batch_size(entries, metadata);
        if !writer.has_room(size) {
            self.continue_from(writer, next_index)?;
        }
        writer.allocate(size, self.fills_ahead.load(SeqCst))?;
        if metadata.vote.is_some() || self.watermark.lock().needs_sync() {
            self.sync_watermark_with(metadata.vote)?;
        }

        let started = clock::now();
        let (locations, end) = match writer.append(entries, metadata) {
            Ok(appended) => appended,
            Err(error) if self.continue_from(writer, next_index).is_ok() => return Err(error),
            Err(error) => return Err(Error::OutcomeUnknown(Arc::new(error))),
        };
        self.metrics().syncs.add(clock::since(started));
        self.written.fetch_add(size, SeqCst);
        self.contents
            .lock()
            .add_batch(entries, locations, metadata, end);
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

    /// Syncs the watermark if it has changed, without holding up a batch.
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
        assert!(self.indexes().contains(&index));
        assert!(
            index > self.committed(),
            "invariant 1: committed entries stay"
        );
        let writer = &mut *self.writer.lock();
        self.is_truncating.store(true, SeqCst);
        self.continue_from(writer, index)?;
        self.is_truncating.store(false, SeqCst);
        self.watermark.lock().require_sync();
        Ok(())
    }

    /// Returns what a manifest must record before a [`Log::reset`].
    pub(crate) fn plan_reset(&self, previous_term: Term) -> LogReset {
        LogReset {
            sequence: self.writer.lock().next_sequence,
            previous_term,
            vote: self.vote(),
        }
    }

    /// Empties the log, which goes on at `index`.
    pub(crate) fn reset(&self, index: LogIndex, start: LogReset) -> Result<()> {
        let writer = &mut *self.writer.lock();
        writer.next_sequence = writer.next_sequence.max(start.sequence);
        let segment = writer.start_segment(index, start.previous_term, start.vote)?;
        self.watermark.lock().require_sync();
        self.contents.lock().reset(segment);
        Ok(())
    }

    fn continue_from(&self, writer: &mut SegmentWriter, index: LogIndex) -> Result<()> {
        let previous_term = self.term(index - 1).expect("it is in the log");
        let segment = writer.start_segment(index, previous_term, self.vote())?;
        self.contents.lock().add_segment(segment);
        Ok(())
    }

    /// Starts a new segment if the newest is damaged. Returns whether recovery still needs a damaged one.
    fn leave_damaged_segment(&self) -> Result<bool> {
        if self.contents.lock().damaged.is_none() {
            return Ok(false);
        }
        let writer = &mut *self.writer.lock();
        let is_newest = self.contents.lock().end_of_damage().is_none();
        if is_newest && !self.is_truncating.load(SeqCst) {
            // The folder may be gone too, with the spares in it.
            self.shard_folder.child("log")?;
            self.spares.clear()?;
            self.continue_from(writer, self.indexes().end)?;
        }
        Ok(true)
    }

    /// Lets go of whole segments that hold nothing from `index` on, and nothing that is held.
    pub(crate) fn purge(&self, index: LogIndex) -> Result<()> {
        let mut contents = self.contents.lock();
        let was_damaged = contents.damaged.is_some();
        let first_kept = contents.purge(index);
        let is_repaired = was_damaged && contents.damaged.is_none();
        let below_sequence = contents.lost.map_or(first_kept, |_| 0);
        drop(contents);
        if is_repaired {
            tracing::info!("the log in {} is sound again", self.folder.path().display());
        }
        *self.reading.lock() = None;
        self.spares.recycle(below_sequence)
    }

    /// Gives up the room that is kept for writes to come.
    pub fn shrink(&self) -> Result<()> {
        self.writer.lock().finish_segment()?;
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
