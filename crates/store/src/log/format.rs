//! The bytes of a segment: a header block, then batches that each start on a fresh block.
//!
//! ```text
//! batch:   checksum u64 | synced u64 | length u32 | records | zeros to the end of the block
//! record:  checksum u64 | length u32 | kind u8 | term u64 | index or candidate u64 | payload
//! ```
//!
//! `synced` is how far the segment was on disk before the batch was written. Checksums are salted per
//! use of a segment, so what an earlier use left behind never passes for data.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};

use super::contents::Location;
use super::{BatchMetadata, Entry, EntryId, EntryKind, Vote};
use crate::codec::{
    Decoded, Malformed, PutNumber, checksum, seal, take, take_count, take_index, take_number,
    unseal,
};
use crate::{COUNT_LIMIT, Handle, LogIndex, Result, Term};

pub(super) const BLOCK: u64 = 4096;
const MAGIC: &[u8; 8] = b"DOLERLOG";
const CHECKSUM: usize = 8;
const BATCH_HEADER: usize = CHECKSUM + 8 + 4;
const RECORD_HEADER: usize = CHECKSUM + 4 + 1 + 8 + 8;

const VOTE: u8 = 1;
const EMPTY: u8 = 2;
const CHANGES: u8 = 3;
const MEMBERSHIP: u8 = 4;
const COMMITTED: u8 = 5;
const COMPRESSED: u8 = 6;

pub(super) fn segment_name(sequence: u64) -> String {
    format!("{sequence:016x}.log")
}

pub(super) fn segment_sequence(name: &str) -> Option<u64> {
    let sequence = u64::from_str_radix(name.strip_suffix(".log")?, 16).ok()?;
    (sequence < COUNT_LIMIT && segment_name(sequence) == name).then_some(sequence)
}

#[derive(Clone, Copy)]
pub(super) struct SegmentHeader {
    pub sequence: u64,
    pub salt: u64,
    pub first_index: LogIndex,
    /// The term of the entry before the first.
    pub previous_term: Term,
    /// Each header restates the vote, so that purging earlier segments does not lose it.
    pub vote: Vote,
}

impl SegmentHeader {
    pub fn encode(&self) -> Vec<u8> {
        let fields = [
            self.sequence,
            self.salt,
            self.first_index.into(),
            self.previous_term.into(),
            self.vote.term.into(),
            self.vote.candidate,
        ];
        let mut block = seal(MAGIC, fields.map(u64::to_le_bytes).as_flattened());
        block.resize(BLOCK as usize, 0);
        block
    }

    pub fn read(file: &Handle, sequence: u64) -> Result<Self> {
        let mut block = [0; BLOCK as usize];
        file.read_at(&mut block, 0)?;
        Self::decode(file, &block, sequence)
    }

    pub fn decode(file: &Handle, block: &[u8], sequence: u64) -> Result<Self> {
        let header = unseal(file, MAGIC, block, |input| {
            Ok(Self {
                sequence: take_index(input)?,
                salt: input.try_get_u64_le()?,
                first_index: take_index(input)?,
                previous_term: take_count(input)?,
                vote: Vote::decode(input)?,
            })
        })?;
        match header.sequence == sequence {
            true => Ok(header),
            false => Err(file.damaged(0, "its header belongs to another segment")),
        }
    }
}

pub(super) enum Record {
    Vote(Vote),
    Committed(LogIndex),
    Entry(Entry),
}

impl Record {
    /// The record at the start of `bytes`, and its size.
    pub fn decode(bytes: &Bytes, salt: u64) -> Decoded<(Self, usize)> {
        let mut input = &bytes[..];
        let expected = input.try_get_u64_le()?;
        let length = input.try_get_u32_le()? as usize;
        let kind = input.try_get_u8()?;
        let term = take_number(&mut input)?;
        let number = input.try_get_u64_le()?;
        take(&mut input, length)?;
        let size = RECORD_HEADER + length;
        if checksum(salt, &bytes[CHECKSUM..size]) != expected {
            return Err(Malformed);
        }
        let kind = match kind {
            VOTE => {
                let candidate = number;
                return Ok((Self::Vote(Vote { term, candidate }), size));
            }
            COMMITTED => return Ok((Self::Committed(number.into()), size)),
            EMPTY => EntryKind::Empty,
            CHANGES => EntryKind::Changes,
            COMPRESSED => EntryKind::Compressed,
            MEMBERSHIP => EntryKind::Membership,
            _ => return Err(Malformed),
        };
        let entry = Entry {
            index: number.into(),
            term,
            kind,
            payload: bytes.slice(RECORD_HEADER..size),
        };
        Ok((Self::Entry(entry), size))
    }
}

fn put_checksum(bytes: &mut [u8], salt: u64) {
    let (field, covered) = bytes.split_at_mut(CHECKSUM);
    field.copy_from_slice(&checksum(salt, covered).to_le_bytes());
}

fn put_record(output: &mut Vec<u8>, salt: u64, kind: u8, term: Term, number: u64, payload: &[u8]) {
    let start = output.len();
    output.put_u64_le(0);
    output.put_u32_le(u32::try_from(payload.len()).expect("entries are bounded"));
    output.put_u8(kind);
    output.put_number(term);
    output.put_u64_le(number);
    output.put_slice(payload);
    put_checksum(&mut output[start..], salt);
}

fn records_size(entries: &[Entry], metadata: BatchMetadata) -> usize {
    let payloads: usize = entries.iter().map(|entry| entry.payload.len()).sum();
    let metadata = usize::from(metadata.vote.is_some()) + usize::from(metadata.committed.is_some());
    payloads + RECORD_HEADER * (entries.len() + metadata)
}

pub(super) fn padded_size(records_size: usize) -> u64 {
    ((BATCH_HEADER + records_size) as u64).next_multiple_of(BLOCK)
}

pub(super) fn batch_size(entries: &[Entry], metadata: BatchMetadata) -> u64 {
    padded_size(records_size(entries, metadata))
}

/// Fills `output` with the batch that goes at `offset`, and returns where each entry will be.
pub(super) fn encode_batch(
    output: &mut Vec<u8>,
    salt: u64,
    offset: u64,
    entries: &[Entry],
    metadata: BatchMetadata,
) -> Vec<Location> {
    output.clear();
    output.put_u64_le(0);
    // One batch is written at a time, so everything before it is synced.
    output.put_u64_le(offset);
    output.put_u32_le(u32::try_from(records_size(entries, metadata)).expect("batches are bounded"));
    put_checksum(output, salt);
    if let Some(index) = metadata.committed {
        put_record(output, salt, COMMITTED, Term::MIN, index.into(), &[]);
    }
    if let Some(vote) = metadata.vote {
        put_record(output, salt, VOTE, vote.term, vote.candidate, &[]);
    }
    let put_entry = |entry: &Entry| {
        let kind = match entry.kind {
            EntryKind::Empty => EMPTY,
            EntryKind::Changes => CHANGES,
            EntryKind::Compressed => COMPRESSED,
            EntryKind::Membership => MEMBERSHIP,
        };
        let start = offset + output.len() as u64;
        let index = entry.index.into();
        put_record(output, salt, kind, entry.term, index, &entry.payload);
        Location {
            term: entry.term,
            kind: entry.kind,
            offset: u32::try_from(start).expect("segments are far below 4 GiB"),
            size: (RECORD_HEADER + entry.payload.len()) as u32,
        }
    };
    let locations = entries.iter().map(put_entry).collect();
    output.resize(batch_size(entries, metadata) as usize, 0);
    locations
}

pub(super) struct BatchHeader {
    pub synced: u64,
    pub records_size: usize,
}

impl BatchHeader {
    pub fn decode(bytes: &[u8], salt: u64) -> Decoded<Self> {
        let mut input = bytes;
        let expected = input.try_get_u64_le()?;
        let header = Self {
            synced: input.try_get_u64_le()?,
            records_size: input.try_get_u32_le()? as usize,
        };
        let is_intact = checksum(salt, &bytes[CHECKSUM..BATCH_HEADER]) == expected;
        is_intact.then_some(header).ok_or(Malformed)
    }
}

pub(super) struct Batch {
    /// The offsets that the batch takes up in its segment.
    pub extent: Range<u64>,
    /// The index of the first entry, if the batch has any.
    pub first_index: Option<LogIndex>,
    pub locations: Vec<Location>,
    pub metadata: BatchMetadata,
}

impl Batch {
    /// The batch that `bytes` start with, if it was meant for `offset` and not for some other place.
    pub fn decode(bytes: &Bytes, offset: u64, salt: u64) -> Decoded<Self> {
        let header = BatchHeader::decode(bytes, salt)?;
        let mut at = BATCH_HEADER;
        let end = BATCH_HEADER + header.records_size;
        if header.synced != offset || end > bytes.len() {
            return Err(Malformed);
        }
        let mut batch = Self {
            extent: offset..offset + padded_size(header.records_size),
            first_index: None,
            locations: Vec::new(),
            metadata: BatchMetadata::default(),
        };
        while at < end {
            let (record, size) = Record::decode(&bytes.slice(at..end), salt)?;
            match record {
                Record::Vote(vote) => batch.metadata.vote = Some(vote),
                Record::Committed(index) => batch.metadata.committed = Some(index),
                Record::Entry(entry) => {
                    let first_index = *batch.first_index.get_or_insert(entry.index);
                    if !(1..COUNT_LIMIT).contains(&u64::from(entry.index))
                        || entry.index != first_index + batch.locations.len() as u64
                    {
                        return Err(Malformed);
                    }
                    batch.locations.push(Location {
                        term: entry.term,
                        kind: entry.kind,
                        offset: (offset + at as u64) as u32,
                        size: size as u32,
                    });
                }
            }
            at += size;
        }
        match batch.last_entry() {
            Some(last) if batch.metadata.committed > Some(last.index) => Err(Malformed),
            _ => Ok(batch),
        }
    }

    pub fn last_entry(&self) -> Option<EntryId> {
        Some(EntryId {
            term: self.locations.last()?.term,
            index: self.first_index? + self.locations.len() as u64 - 1,
        })
    }
}
