//! What is known in memory of a log's synced entries: where each is, and the newest ones whole.

use std::collections::VecDeque;
use std::ops::Range;

use slab::Slab;

use super::format::{BLOCK, SegmentHeader};
use super::watermark::Watermark;
use super::{BatchMetadata, Entry, EntryId, EntryKind, Vote};
use crate::{LogIndex, Term};

const TAIL_SIZE: usize = 4 << 20;

pub(super) struct Segment {
    pub header: SegmentHeader,
    /// Where each entry is, from `header.first_index` on.
    pub locations: Vec<Location>,
    /// The part of the file that is known to hold sound batches.
    pub batches: Range<u64>,
}

#[derive(Clone, Copy)]
pub(super) struct Location {
    pub term: Term,
    pub offset: u32,
    pub size: u32,
    pub kind: EntryKind,
}

#[derive(Default)]
pub(super) struct Contents {
    pub segments: VecDeque<Segment>,
    pub vote: Vote,
    pub committed: LogIndex,
    /// For each [`super::Hold`], the first entry that it keeps.
    pub holds: Slab<LogIndex>,
    /// See [`super::Log::lost`].
    pub lost: Option<EntryId>,
    pub peers: super::Peers,
    /// The sequence of the newest damaged segment, until a manifest no longer needs it.
    pub damaged: Option<u64>,
    /// The last entry that someone has failed to read.
    pub unreadable: Option<LogIndex>,
    /// The segments before this index have been given up for damage. Their terms stay while they are held.
    pub floor: LogIndex,
    tail: VecDeque<Entry>,
    tail_size: usize,
}

fn size_in_tail(entry: &Entry) -> usize {
    entry.payload.len() + size_of::<Entry>()
}

impl Segment {
    pub fn new(header: SegmentHeader) -> Self {
        Self {
            header,
            locations: Vec::new(),
            batches: BLOCK..BLOCK,
        }
    }

    /// The segment's last entry, or the one before its first if it has none.
    pub fn last_entry(&self) -> EntryId {
        EntryId {
            term: (self.locations.last())
                .map_or(self.header.previous_term, |location| location.term),
            index: self.next_index() - 1,
        }
    }

    pub fn next_index(&self) -> LogIndex {
        self.header.first_index + self.locations.len() as u64
    }
}

impl Contents {
    /// The entries that can be read, from a segment or from memory.
    pub fn indexes(&self) -> Range<LogIndex> {
        let in_memory = self.tail.front().map_or(LogIndex::MAX, |entry| entry.index);
        let Range { start, end } = self.known();
        start.max(self.floor.min(in_memory))..end
    }

    fn known(&self) -> Range<LogIndex> {
        let ends = self.segments.front().zip(self.segments.back());
        ends.map_or(LogIndex::FIRST..LogIndex::FIRST, |(first, last)| {
            first.header.first_index..last.next_index()
        })
    }

    pub fn term(&self, index: LogIndex) -> Option<Term> {
        match self.location(index) {
            Some((_, location)) => Some(location.term),
            None if index + 1 == self.known().start => {
                let first = self.segments.front();
                Some(first.map_or(Term::MIN, |segment| segment.header.previous_term))
            }
            None => None,
        }
    }

    /// How many segments start at or before `index`.
    fn count_up_to(&self, index: LogIndex) -> usize {
        (self.segments).partition_point(|segment| segment.header.first_index <= index)
    }

    pub fn location(&self, index: LogIndex) -> Option<(SegmentHeader, Location)> {
        let segment = &self.segments[self.count_up_to(index).checked_sub(1)?];
        let position = (index - segment.header.first_index) as usize;
        Some((segment.header, *segment.locations.get(position)?))
    }

    pub fn in_memory(&self, index: LogIndex) -> Option<&Entry> {
        let position = u64::from(index).checked_sub(self.tail.front()?.index.into())?;
        self.tail.get(position as usize)
    }

    pub fn start_of_last(&self, mut size: u64) -> LogIndex {
        for segment in self.segments.iter().rev() {
            let end =
                (segment.locations.last()).map_or(0, |location| location.offset + location.size);
            size = size.saturating_sub(end.into());
            if size == 0 {
                return segment.header.first_index;
            }
        }
        self.indexes().start
    }

    pub fn add_batch(
        &mut self,
        entries: &[Entry],
        locations: Vec<Location>,
        metadata: BatchMetadata,
        end: u64,
    ) {
        let segment = self.segments.back_mut().expect("it was written to");
        segment.locations.extend(locations);
        segment.batches.end = end;
        self.vote = metadata.vote.unwrap_or(self.vote);
        self.committed = self.committed.max(metadata.committed.unwrap_or_default());
        self.tail_size += entries.iter().map(size_in_tail).sum::<usize>();
        self.tail.extend(entries.iter().cloned());
        while self.tail_size > TAIL_SIZE {
            self.tail_size -= self.tail.pop_front().as_ref().map_or(0, size_in_tail);
        }
    }

    /// Appends `segment`, which voids what the others hold from its first index on.
    pub fn add_segment(&mut self, segment: Segment) {
        let first_index = segment.header.first_index;
        if self.segments.is_empty() || first_index != self.indexes().end {
            self.tail.clear();
            self.tail_size = 0;
        }
        self.unreadable.take_if(|index| *index >= first_index);
        (self.segments).retain(|earlier| earlier.header.first_index < first_index);
        if let Some(previous) = self.segments.back_mut() {
            let kept = first_index - previous.header.first_index;
            previous.locations.truncate(kept as usize);
        }
        self.segments.push_back(segment);
    }

    /// Forgets every entry. The log goes on in `segment`, and all before that counts as committed.
    pub fn reset(&mut self, segment: Segment) {
        self.segments.clear();
        self.floor = LogIndex::MIN;
        self.damaged = None;
        self.unreadable = None;
        self.vote = segment.header.vote;
        self.committed = segment.header.first_index - 1;
        self.add_segment(segment);
    }

    /// Records that a segment is damaged, and which entry in it could not be read if one was wanted. Returns whether
    /// the damage is new.
    pub fn record_damage(&mut self, sequence: u64, index: Option<LogIndex>) -> bool {
        // The segment may have been purged or voided since it was read.
        let mut headers = self.segments.iter().map(|segment| segment.header);
        let header = match index {
            Some(index) => self.location(index).map(|(header, _)| header),
            None => headers.find(|header| header.sequence == sequence),
        };
        if !header.is_some_and(|it| it.sequence == sequence && it.first_index >= self.floor) {
            return false;
        }
        self.unreadable = self.unreadable.max(index);
        let is_new = self.damaged < Some(sequence);
        self.damaged = self.damaged.max(Some(sequence));
        is_new
    }

    pub fn watermark(&self) -> Watermark {
        let newest = self.segments.back();
        Watermark {
            sequence: newest.map_or(0, |segment| segment.header.sequence),
            offset: newest.map_or(0, |segment| segment.batches.end),
            last: newest.map(Segment::last_entry).unwrap_or_default(),
            committed: self.committed,
            vote: self.vote,
            lost: self.lost,
            peers: self.peers,
            is_exact: true,
        }
    }

    /// The segments after all known damage.
    fn after_damage(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|Segment { header, .. }| {
            Some(header.sequence) > self.damaged && header.first_index >= self.floor
        })
    }

    pub fn sound_segments(&self) -> Vec<(SegmentHeader, Range<u64>)> {
        let extent = |segment: &Segment| (segment.header, segment.batches.clone());
        self.after_damage().map(extent).collect()
    }

    /// The first index of the segment that follows the damaged one, once there is one.
    pub fn end_of_damage(&self) -> Option<LogIndex> {
        self.damaged?;
        Some(self.after_damage().next()?.header.first_index)
    }

    fn held_from(&self, index: LogIndex) -> LogIndex {
        let held = self.holds.iter().map(|(_, &from)| from);
        held.fold(index, Ord::min).max(self.known().start)
    }

    /// The first entry to keep if recovery needs those from `index` on. No hold keeps a damaged segment, or those
    /// before it.
    pub fn kept_from(&self, index: LogIndex) -> LogIndex {
        let sound_from = self.end_of_damage().filter(|&end| end <= index);
        self.held_from(index).max(sound_from.unwrap_or(self.floor))
    }

    /// Forgets the segments before `index`, and returns the sequence of the first that stays. The last always does,
    /// since it has the vote.
    pub fn purge(&mut self, index: LogIndex) -> u64 {
        if let Some(end) = self.end_of_damage().filter(|&end| end <= index) {
            self.floor = end;
            self.damaged = None;
        }
        let count = self.count_up_to(self.held_from(index));
        self.segments.drain(..count.saturating_sub(1));
        let first = (self.segments.iter()).find(|one| one.header.first_index >= self.floor);
        first.map_or(0, |segment| segment.header.sequence)
    }
}
