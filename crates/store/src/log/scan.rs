//! Finds what a log holds after a stop of any kind.
//!
//! A segment is read up to its first batch that does not check out. What that batch means:
//!
//! | Something shows that it had been synced        | Verdict                          |
//! |------------------------------------------------|----------------------------------|
//! | a later batch in the segment                   | damage: refuse to start          |
//! | the next segment starts at a later index       | damage                           |
//! | the caller needs a later index                 | damage                           |
//! | nothing                                        | a torn tail or the end: drop it  |

use std::ops::Range;

use bytes::Bytes;

use super::contents::{Contents, Place, Segment};
use super::format::{
    BATCH_HEADER, BLOCK, BatchHeader, Record, SegmentHeader, padded_size, segment_name,
    segment_sequence,
};
use super::{FreshStart, Marks};
use crate::codec::{Decoded, Malformed};
use crate::folder::Folder;
use crate::{Error, Result};

/// Also returns the sequence of the next segment.
pub(super) fn recover(
    folder: &Folder,
    needed: Range<u64>,
    fresh_start: Option<FreshStart>,
) -> Result<(Contents, u64)> {
    // A segment that the last process named but never synced may be the one that voids a batch.
    folder.sync()?;
    let first_sequence = fresh_start.map_or(1, |start| start.sequence);
    let headers = headers_from(folder, needed.start, first_sequence)?;
    let starts_in_time = match headers.first() {
        Some(first) => first.first_index <= needed.start,
        None => needed.end <= 1 || fresh_start.is_some(),
    };
    if !starts_in_time {
        return Err(Error::Damaged {
            path: folder.path().to_owned(),
            offset: 0,
            problem: format!("the segment with entry {} is missing", needed.start),
        });
    }
    let mut contents = Contents::default();
    for (position, header) in headers.iter().enumerate() {
        let later = &headers[position + 1..];
        let void_from = later.iter().map(|header| header.first_index).min();
        let (segment, marks) = read_segment(folder, *header, void_from, needed.end)?;
        contents.note(marks);
        contents.add_segment(segment);
    }
    let next_sequence = headers
        .last()
        .map_or(first_sequence, |last| last.sequence + 1);
    Ok((contents, next_sequence))
}

/// The headers of the segments that matter for `index` and all after it, oldest first.
fn headers_from(folder: &Folder, index: u64, first_sequence: u64) -> Result<Vec<SegmentHeader>> {
    let mut headers = Vec::new();
    for name in folder.list()?.iter().rev() {
        let Some(sequence) = segment_sequence(name).filter(|&found| found >= first_sequence) else {
            continue;
        };
        let file = folder.open(name)?;
        let header = SegmentHeader::read(&file)?;
        if header.sequence != sequence {
            return Err(file.damaged(0, "its header belongs to another segment"));
        }
        headers.push(header);
        if header.first_index <= index {
            break;
        }
    }
    headers.reverse();
    Ok(headers)
}

fn read_segment(
    folder: &Folder,
    header: SegmentHeader,
    void_from: Option<u64>,
    needed_end: u64,
) -> Result<(Segment, Marks)> {
    let file = folder.open(&segment_name(header.sequence))?;
    let bytes = Bytes::from(file.read_all()?);
    let places = Vec::new();
    let mut segment = Segment { header, places };
    let mut marks = Marks {
        vote: Some(header.vote),
        committed: None,
    };
    let mut last_batch = BLOCK as usize..BLOCK as usize;
    while let Ok(batch) = read_batch(&bytes, last_batch.end, &segment) {
        segment.places.extend(batch.places);
        marks.vote = batch.marks.vote.or(marks.vote);
        marks.committed = batch.marks.committed.max(marks.committed);
        last_batch = last_batch.end..bytes.len().min(last_batch.end + batch.size);
    }

    let end = last_batch.end;
    let next_index = segment.next_index();
    let was_synced_further = || {
        let mut blocks = bytes[end.min(bytes.len())..].chunks(BLOCK as usize);
        blocks.any(|block| {
            BatchHeader::decode(block, header.salt).is_ok_and(|batch| batch.synced > end as u64)
        })
    };
    if next_index < void_from.unwrap_or(needed_end) || void_from.is_none() && was_synced_further() {
        let problem = format!("entry {next_index} was synced, but cannot be read");
        return Err(file.damaged(end as u64, problem));
    }
    if void_from.is_none() && !last_batch.is_empty() {
        // It may have been read from the kernel's cache, which keeps even what failed to sync
        // (invariant 8). Nothing may be served from it until it is really on disk.
        file.write_at(&bytes[last_batch.clone()], last_batch.start as u64)?;
        file.sync()?;
    }
    // A mark says nothing of entries that took the place of voided ones.
    let last_kept = void_from.map_or(u64::MAX, |index| index - 1);
    marks.committed = marks.committed.map(|index| index.min(last_kept));
    Ok((segment, marks))
}

struct Batch {
    size: usize,
    places: Vec<Place>,
    marks: Marks,
}

fn read_batch(bytes: &Bytes, start: usize, segment: &Segment) -> Decoded<Batch> {
    let salt = segment.header.salt;
    let header = BatchHeader::decode(bytes.get(start..).ok_or(Malformed)?, salt)?;
    let mut offset = start + BATCH_HEADER;
    let end = offset + header.records_size;
    if end > bytes.len() {
        return Err(Malformed);
    }
    let mut batch = Batch {
        size: padded_size(header.records_size) as usize,
        places: Vec::new(),
        marks: Marks::default(),
    };
    let first_index = segment.next_index();
    while offset < end {
        let (record, size) = Record::decode(&bytes.slice(offset..end), salt)?;
        match record {
            Record::Vote(vote) => batch.marks.vote = Some(vote),
            Record::Committed(index) => batch.marks.committed = Some(index),
            Record::Entry(entry) if entry.index == first_index + batch.places.len() as u64 => {
                batch.places.push(Place {
                    term: entry.term,
                    kind: entry.kind,
                    offset: offset as u32,
                    size: size as u32,
                });
            }
            Record::Entry(_) => return Err(Malformed),
        }
        offset += size;
    }
    if batch.marks.committed >= Some(first_index + batch.places.len() as u64) {
        return Err(Malformed);
    }
    Ok(batch)
}
