//! The commit log: entries with an index and a term, and votes, in a series of segment files.
//!
//! It has the shape of a Raft log, so that a cluster needs no second one. It knows nothing of what
//! entries mean.
//!
//! A segment is appended to only by the process that made it, and only until a write to it fails. Each
//! names its first index, and whatever earlier segments hold from that index on is void. So starting a
//! segment is also how a torn tail, a failed batch or an unwanted suffix is cut off (invariant 8).

mod format;
mod scan;
mod spares;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use crate::disk::Disk;
use crate::folder::Folder;
use crate::state::ZEROS;
use crate::{Error, Handle, Result};
use format::{BLOCK, Record, SegmentHeader, segment_name};
pub use spares::Purged;
use spares::Spares;

/// How far ahead a new segment is filled with zeros. Syncing within that changes no file metadata.
const FILL_AHEAD: u64 = 1 << 20;
const TAIL_SIZE: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryKind {
    /// What a new leader appends first.
    Empty,
    Changes,
    Membership,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub index: u64,
    pub term: u64,
    pub kind: EntryKind,
    pub payload: Bytes,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Vote {
    pub term: u64,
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

struct Segment {
    header: SegmentHeader,
    /// Where each entry is, from `header.first_index` on.
    places: Vec<Place>,
}

#[derive(Clone, Copy)]
struct Place {
    term: u64,
    offset: u32,
    size: u32,
}

struct Active {
    file: Handle,
    end: u64,
    filled: u64,
}

pub struct Log {
    folder: Folder,
    options: LogOptions,
    random: fastrand::Rng,
    segments: VecDeque<Segment>,
    /// The last segment, if it may be appended to.
    active: Option<Active>,
    /// Whether a failed batch may still be found by recovery.
    has_doubtful_batch: bool,
    next_sequence: u64,
    next_index: u64,
    vote: Vote,
    tail: VecDeque<Entry>,
    tail_size: usize,
    spares: Arc<Spares>,
    /// The segment last read from.
    reading: Option<(u64, Handle)>,
    buffer: Vec<u8>,
    written: u64,
}

impl Log {
    /// Opens the log in `folder`. The entries in `needed` must be there; earlier ones may be dropped.
    pub fn open(
        disk: Arc<dyn Disk>,
        folder: &Path,
        options: LogOptions,
        needed: Range<u64>,
    ) -> Result<Self> {
        let folder = Folder::new(disk, folder);
        let found = scan::recover(&folder, needed)?;
        Ok(Self {
            spares: Spares::open(folder.clone(), options.spare_segments)?,
            folder,
            options,
            random: fastrand::Rng::with_seed(options.seed),
            segments: found.segments,
            active: None,
            has_doubtful_batch: false,
            next_sequence: found.next_sequence,
            next_index: found.next_index,
            vote: found.vote,
            tail: VecDeque::new(),
            tail_size: 0,
            reading: None,
            buffer: Vec::new(),
            written: 0,
        })
    }

    pub fn indexes(&self) -> Range<u64> {
        let first = self.segments.front();
        first.map_or(self.next_index, |segment| segment.header.first_index)..self.next_index
    }

    pub fn vote(&self) -> Vote {
        self.vote
    }

    /// Bytes appended since the log was opened.
    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn has_doubtful_batch(&self) -> bool {
        self.has_doubtful_batch
    }

    /// Known for every entry in the log, and for the one before the first.
    pub fn term(&self, index: u64) -> Option<u64> {
        match self.place(index) {
            Some((_, place)) => Some(place.term),
            None if index + 1 == self.indexes().start => {
                let first = self.segments.front();
                Some(first.map_or(0, |segment| segment.header.previous_term))
            }
            None => None,
        }
    }

    fn place(&self, index: u64) -> Option<(SegmentHeader, Place)> {
        let starts_by_index = |segment: &Segment| segment.header.first_index <= index;
        let position = self.segments.partition_point(starts_by_index);
        let segment = &self.segments[position.checked_sub(1)?];
        let place = segment
            .places
            .get((index - segment.header.first_index) as usize)?;
        Some((segment.header, *place))
    }

    /// `index` must be within [`Log::indexes`].
    pub fn read(&mut self, index: u64) -> Result<Entry> {
        let (header, place) = self.place(index).expect("the entry is in the log");
        let tail_start = self.next_index - self.tail.len() as u64;
        if let Some(position) = index.checked_sub(tail_start) {
            return Ok(self.tail[position as usize].clone());
        }
        let reading = self.reading.take();
        let file = match reading.filter(|(sequence, _)| *sequence == header.sequence) {
            Some((_, file)) => file,
            None => self.folder.open(&segment_name(header.sequence))?,
        };
        let (_, file) = self.reading.insert((header.sequence, file));
        let mut bytes = vec![0; place.size as usize];
        file.read_at(&mut bytes, place.offset.into())?;
        match Record::decode(&bytes.into(), header.salt) {
            Ok((Record::Entry(entry), _)) if entry.index == index => Ok(entry),
            _ => Err(file.damaged(place.offset.into(), "an entry's checksum is wrong")),
        }
    }

    /// The error for an entry that is intact but makes no sense.
    pub(crate) fn damaged(&self, index: u64, problem: &str) -> Error {
        let (header, place) = self.place(index).expect("the entry is in the log");
        Error::Damaged {
            path: self.folder.path_of(&segment_name(header.sequence)),
            offset: place.offset.into(),
            problem: format!("entry {index} {problem}"),
        }
    }

    /// Writes and syncs one batch. After any error but [`Error::OutcomeUnknown`], it is not in the log.
    pub fn append(&mut self, entries: &[Entry], vote: Option<Vote>) -> Result<()> {
        let mut expected = self.next_index..;
        assert!(entries.iter().all(|e| Some(e.index) == expected.next()));
        let size = format::batch_size(entries, vote);
        // A batch larger than a segment gets one to itself.
        let limit = self.options.segment_size;
        let fits = |active: &Active| active.end == BLOCK || active.end + size <= limit;
        if !self.active.as_ref().is_some_and(fits) {
            self.start_segment(self.next_index)?;
        }
        let active = self.active.as_mut().expect("one was just started");
        let segment = self.segments.back_mut().expect("the active one");
        active.fill(active.end + size, limit)?;

        let salt = segment.header.salt;
        let places = format::encode_batch(&mut self.buffer, salt, active.end, entries, vote);
        let written = active.file.write_at(&self.buffer, active.end);
        if let Err(error) = written.and_then(|()| active.file.sync()) {
            self.has_doubtful_batch = true;
            return Err(match self.start_segment(self.next_index) {
                Ok(()) => error,
                Err(_) => Error::OutcomeUnknown(Arc::new(error)),
            });
        }
        active.end += size;
        segment.places.extend(places);
        self.written += size;
        self.next_index += entries.len() as u64;
        self.vote = vote.unwrap_or(self.vote);
        self.remember(entries);
        Ok(())
    }

    fn remember(&mut self, entries: &[Entry]) {
        let size = |entry: &Entry| entry.payload.len() + size_of::<Entry>();
        self.tail_size += entries.iter().map(size).sum::<usize>();
        self.tail.extend(entries.iter().cloned());
        while self.tail_size > TAIL_SIZE {
            self.tail_size -= self.tail.pop_front().as_ref().map_or(0, size);
        }
    }

    /// Durably removes the entries from `index` on. After an error they may or may not be gone, and
    /// nothing else may be done with the log until a retry succeeds.
    pub fn truncate(&mut self, index: u64) -> Result<()> {
        assert!(self.indexes().contains(&index));
        self.start_segment(index)?;
        self.tail.clear();
        self.tail_size = 0;
        Ok(())
    }

    fn start_segment(&mut self, first_index: u64) -> Result<()> {
        self.active = None;
        let header = SegmentHeader {
            sequence: self.next_sequence,
            salt: self.random.u64(..),
            first_index,
            previous_term: self.term(first_index - 1).expect("it is in the log"),
            vote: self.vote,
        };
        self.next_sequence += 1;
        // The segment gets its name only once its header is on disk.
        let (draft_name, file) = self.spares.take()?;
        file.write_at(&header.encode(), 0)?;
        file.sync()?;
        let name = segment_name(header.sequence);
        self.folder.rename(&draft_name, &self.folder, &name)?;
        self.folder.sync()?;
        let file = self.folder.open(&name)?;
        let (end, filled) = (BLOCK, file.size()?);

        self.active = Some(Active { file, end, filled });
        self.has_doubtful_batch = false;
        self.next_index = first_index;
        let places = Vec::new();
        add_segment(&mut self.segments, Segment { header, places });
        Ok(())
    }

    /// Lets go of whole segments that hold nothing from `index` on. The last always stays, for the vote.
    pub fn purge(&mut self, index: u64) -> Purged {
        let starts_by_index = |segment: &Segment| segment.header.first_index <= index;
        let count = self.segments.partition_point(starts_by_index);
        self.segments.drain(..count.saturating_sub(1));
        self.reading = None;
        let first = self.segments.front();
        Purged {
            spares: self.spares.clone(),
            below_sequence: first.map_or(0, |segment| segment.header.sequence),
        }
    }

    /// Gives up the room that is kept for writes to come.
    pub fn shrink(&mut self) -> Result<()> {
        if let Some(active) = self.active.take() {
            active.file.resize(active.end)?;
        }
        self.spares.clear()
    }
}

/// Appends `segment`, which voids what the others hold from its first index on.
fn add_segment(segments: &mut VecDeque<Segment>, segment: Segment) {
    let first_index = segment.header.first_index;
    segments.retain(|earlier| earlier.header.first_index < first_index);
    if let Some(previous) = segments.back_mut() {
        let kept = first_index - previous.header.first_index;
        previous.places.truncate(kept as usize);
    }
    segments.push_back(segment);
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
