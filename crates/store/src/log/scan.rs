//! Finds what a log holds after a stop of any kind. It changes nothing.
//!
//! A batch that does not check out is damage if something shows that it had been synced: a later batch, the next
//! segment, the watermark, or the caller's need of a later index. Otherwise it is a torn tail, or the end. Damage
//! is ignored if it holds nothing that the caller needs.

use std::ops::Range;

use bytes::Bytes;

use super::contents::{Contents, Segment};
use super::format::{BLOCK, Batch, BatchHeader, SegmentHeader, segment_name, segment_sequence};
use super::watermark::Watermark;
use super::{BatchMetadata, EntryId, LogReset, is_damage};
use crate::folder::Folder;
use crate::{Error, Handle, LogIndex, Result};

pub(super) struct Scan {
    /// The entries before the damage, and the latest vote that was found anywhere.
    pub contents: Contents,
    pub damage: Option<Error>,
    /// The last entry of the newest segment, unless the end of that is damaged.
    pub last: Option<EntryId>,
    /// Whether a segment is missing, which may have voided some of `contents`.
    pub has_gap: bool,
    /// Whether the watermark has a later vote than any segment.
    pub has_unlogged_vote: bool,
    pub next_sequence: u64,
    pub tail: Option<Tail>,
}

/// The end of the newest segment.
pub(super) struct Tail {
    pub file: Handle,
    pub last_batch: Bytes,
    pub end: u64,
    /// Whether a batch was begun at `end`.
    pub is_torn: bool,
}

pub(super) fn scan(
    folder: &Folder,
    needed: Range<LogIndex>,
    log_reset: Option<LogReset>,
    watermark: Option<Watermark>,
) -> Result<Scan> {
    let first_sequence = log_reset.map_or(1, |start| start.sequence);
    let Headers { intact, damaged } = Headers::read(folder, needed.start, first_sequence)?;
    let sequences = intact.iter().map(|header| header.sequence);
    let newest = (sequences.chain(damaged.iter().map(|(sequence, _)| *sequence)))
        .chain(watermark.map(|mark| mark.sequence))
        .fold(first_sequence - 1, u64::max);
    let newest_intact = intact.last().map(|last| last.sequence);
    let has_newest = newest_intact.unwrap_or(first_sequence - 1) == newest;
    let mut scan = Scan {
        contents: Contents::default(),
        damage: None,
        last: None,
        has_gap: !has_newest || !intact.is_sorted_by(|a, b| a.sequence + 1 == b.sequence),
        has_unlogged_vote: false,
        next_sequence: newest + 1,
        tail: None,
    };
    let lacks = |index: LogIndex| {
        let problem = format!("the segment with entry {index} is missing");
        Error::damaged(folder.path(), 0, problem)
    };
    let unreadable_header = || damaged.first().map(|(_, error)| error.clone());
    // This is the error to report if the next segment does not continue the last.
    let mut early_end = None;
    for (position, header) in intact.iter().enumerate() {
        let later = &intact[position + 1..];
        let void_from = later.iter().map(|header| header.first_index).min();
        let found = ScannedSegment::read(folder, *header)?;
        scan.contents.vote = found.metadata().vote.unwrap_or(header.vote);
        if void_from.is_none_or(|index| index > header.first_index) && scan.damage.is_none() {
            let is_contiguous = match scan.contents.segments.is_empty() {
                true => header.first_index <= needed.start,
                false => scan.contents.term(header.first_index - 1) == Some(header.previous_term),
            };
            if is_contiguous {
                let segment = found.entries(needed.start, void_from);
                let is_next = |next: &SegmentHeader| next.sequence == header.sequence + 1;
                early_end = (later.first().is_none_or(is_next)).then(|| found.ends_early(&segment));
                scan.contents.add_segment(segment);
            } else {
                let index = scan.contents.indexes().end.max(needed.start);
                let cause = unreadable_header().or(early_end.take());
                scan.damage = Some(cause.unwrap_or_else(|| lacks(index)));
            }
        }
        if scan.damage.is_none() {
            // A commit index in this segment says nothing of the entries that replaced its voided ones.
            let last_kept = scan.contents.indexes().end - 1;
            let recorded = found.metadata().committed.unwrap_or_default();
            scan.contents.committed = scan.contents.committed.max(recorded.min(last_kept));
        }
        if later.is_empty() && has_newest {
            scan.last = found.last_entry(watermark);
            scan.tail = Some(found.into_tail());
        }
    }

    let end = scan.contents.indexes().end;
    let is_whole = match intact.is_empty() {
        true => needed.end <= LogIndex::FIRST || log_reset.is_some(),
        false => end >= needed.end && scan.last.is_some_and(|last| last.index + 1 == end),
    };
    if scan.damage.is_none() && !(is_whole && has_newest) {
        let path = folder.path_of(&segment_name(newest));
        let missing = || Error::damaged(path, 0, "this segment, the newest, is missing");
        scan.damage = Some(match has_newest {
            true => early_end.unwrap_or_else(|| lacks(needed.start)),
            false => unreadable_header().unwrap_or_else(missing),
        });
    }
    scan.has_unlogged_vote = watermark.is_some_and(|mark| mark.vote > scan.contents.vote);
    let votes = [watermark.map(|one| one.vote), log_reset.map(|one| one.vote)];
    scan.contents.vote = (votes.into_iter().flatten()).fold(scan.contents.vote, Ord::max);
    scan.contents.lost = watermark.and_then(|mark| mark.lost);
    scan.contents.peers = watermark.unwrap_or_default().peers;
    Ok(scan)
}

struct Headers {
    /// The headers that could be read, oldest first.
    intact: Vec<SegmentHeader>,
    /// The sequence and the error of each other segment, newest first.
    damaged: Vec<(u64, Error)>,
}

impl Headers {
    /// Reads the headers of the segments that matter for `index` and all after it.
    fn read(folder: &Folder, index: LogIndex, first_sequence: u64) -> Result<Self> {
        let mut intact = Vec::new();
        let mut damaged = Vec::new();
        let names = folder.list()?;
        let sequences = names.iter().filter_map(|name| segment_sequence(name));
        for sequence in sequences.rev().filter(|&found| found >= first_sequence) {
            match SegmentHeader::read(&folder.open(&segment_name(sequence))?, sequence) {
                Ok(header) => intact.push(header),
                Err(error) if is_damage(&error) => damaged.push((sequence, error)),
                Err(error) => return Err(error),
            }
            if intact.last().is_some_and(|last| last.first_index <= index) {
                break;
            }
        }
        intact.reverse();
        Ok(Self { intact, damaged })
    }
}

/// All that checks out in one segment.
struct ScannedSegment {
    file: Handle,
    header: SegmentHeader,
    bytes: Bytes,
    batches: Vec<Batch>,
    /// How far the header of any batch says that the segment was synced.
    synced: u64,
    /// The last block that the disk could not read.
    unreadable: Option<u64>,
}

impl ScannedSegment {
    fn read(folder: &Folder, header: SegmentHeader) -> Result<Self> {
        let file = folder.open(&segment_name(header.sequence))?;
        let mut bytes = vec![0; file.size()? as usize];
        let unreadable = file.read_or_zero(&mut bytes, 0, BLOCK as usize);
        let bytes = Bytes::from(bytes);
        let mut batches = Vec::new();
        let mut offset = BLOCK;
        let mut synced = 0;
        while offset < bytes.len() as u64 {
            let rest = bytes.slice(offset as usize..);
            synced = synced.max(BatchHeader::decode(&rest, header.salt).map_or(0, |it| it.synced));
            let batch = Batch::decode(&rest, offset, header.salt).ok();
            offset = batch.as_ref().map_or(offset + BLOCK, |it| it.extent.end);
            batches.extend(batch);
        }
        Ok(Self {
            file,
            header,
            bytes,
            batches,
            synced,
            unreadable,
        })
    }

    fn end(&self) -> u64 {
        self.batches.last().map_or(BLOCK, |last| last.extent.end)
    }

    fn metadata(&self) -> BatchMetadata {
        let metadata = || self.batches.iter().map(|batch| batch.metadata);
        BatchMetadata {
            vote: metadata().rev().find_map(|metadata| metadata.vote),
            committed: metadata().filter_map(|metadata| metadata.committed).max(),
        }
    }

    /// The entries that follow each other without a break, from no later than `needed`.
    fn entries(&self, needed: LogIndex, void_from: Option<LogIndex>) -> Segment {
        let mut segment = Segment::new(self.header);
        for batch in &self.batches {
            let is_adjacent = batch.extent.start == segment.batches.end;
            let mut locations = &batch.locations[..];
            match batch.first_index {
                None if !is_adjacent => continue,
                Some(index) if index != segment.next_index() => {
                    // The term before the first entry has to be known, and may be among what is lost.
                    let term = locations[0].term;
                    let skipped = usize::from(term != segment.last_entry().term);
                    let first_index = index + skipped as u64;
                    if is_adjacent || !(segment.next_index()..=needed).contains(&first_index) {
                        break;
                    }
                    segment.header.first_index = first_index;
                    segment.header.previous_term = term;
                    segment.locations.clear();
                    locations = &locations[skipped..];
                }
                _ => {}
            }
            if !is_adjacent {
                segment.batches.start = batch.extent.start;
            }
            segment.batches.end = batch.extent.end;
            segment.locations.extend(locations);
        }
        if let Some(index) = void_from {
            let kept = index.ahead_of(segment.header.first_index);
            segment.locations.truncate(kept as usize);
        }
        segment
    }

    fn ends_early(&self, segment: &Segment) -> Error {
        let index = segment.next_index();
        let problem = format!("entry {index} was synced, but cannot be read");
        self.file.damaged(segment.batches.end, problem)
    }

    /// The last entry of this segment, which is the newest. Returns `None` if a later entry or vote may have been
    /// synced.
    fn last_entry(&self, watermark: Option<Watermark>) -> Option<EntryId> {
        let recorded = watermark.filter(|mark| mark.sequence == self.header.sequence);
        let synced = self.synced.max(recorded.map_or(0, |mark| mark.offset));
        let may_hide_more =
            self.unreadable >= Some(self.end()) && !watermark.is_some_and(|mark| mark.is_exact);
        let mut last = Some(Segment::new(self.header).last_entry());
        let mut end = BLOCK;
        for batch in &self.batches {
            if std::mem::replace(&mut end, batch.extent.end) != batch.extent.start {
                // Only the watermark has the vote that the damage may hide.
                watermark?;
                last = None;
            }
            last = batch.last_entry().or(last);
        }
        last.filter(|_| synced <= end && !may_hide_more)
    }

    fn into_tail(self) -> Tail {
        let within = |offset: u64| self.bytes.len().min(offset as usize);
        let start = self.batches.last().map_or(BLOCK, |last| last.extent.start);
        Tail {
            last_batch: self.bytes.slice(within(start)..within(self.end())),
            end: self.end(),
            is_torn: self.synced == self.end(),
            file: self.file,
        }
    }
}

impl Tail {
    /// Logs where a start has found the log to end, if a write may have been cut off there.
    pub fn report(&self, last: LogIndex, may_lack_its_end: bool) {
        let path = self.file.path().display();
        let end = self.end;
        if self.is_torn {
            tracing::warn!(
                "dropped the unfinished write at offset {end} of {path}; the log ends with entry {last}"
            );
        } else if may_lack_its_end {
            tracing::info!(
                "the log ends with entry {last}, at offset {end} of {path}; any write that was under way \
                 there is dropped"
            );
        }
    }

    /// The last batch may have been read from the kernel's cache, which keeps even what failed to sync
    /// (invariant 8). Nothing may be served from it until it is really on disk.
    pub fn resync(&self) -> Result<()> {
        if self.last_batch.is_empty() {
            return Ok(());
        }
        let start = self.end - (self.last_batch.len() as u64).next_multiple_of(BLOCK);
        self.file.write_at(&self.last_batch, start)?;
        self.file.sync()
    }
}
