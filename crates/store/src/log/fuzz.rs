//! What must hold whatever a log's segments hold.

use std::ops::Range;
use std::sync::Arc;

use bytes::Buf;
use dolerite_fuzzkit::{Check, items, list};
use tempfile::TempDir;
use zstd::zstd_safe::get_frame_content_size;

use super::format::{BLOCK, SegmentHeader, encode_batch, segment_name};
use super::{BatchMetadata, Entry, EntryKind, Log, LogOptions, Vote, compress};
use crate::codec::seal;
use crate::disk::OsDisk;
use crate::folder::Folder;
use crate::{Error, LogIndex, Result};

const KINDS: [EntryKind; 4] = [
    EntryKind::Empty,
    EntryKind::Changes,
    EntryKind::Compressed,
    EntryKind::Membership,
];

fn header(sequence: u64, first_index: u64) -> SegmentHeader {
    SegmentHeader {
        sequence,
        salt: sequence,
        first_index: first_index.into(),
        previous_term: 1_u64.into(),
        vote: Vote::default(),
    }
}

fn add_batch(segment: &mut Vec<u8>, salt: u64, entry: Entry, metadata: BatchMetadata) {
    let mut batch = Vec::new();
    encode_batch(&mut batch, salt, segment.len() as u64, &[entry], metadata);
    segment.append(&mut batch);
}

/// Opens a log of these segments, numbered from 1, and reads each entry. The only error is damage.
fn recover(
    segments: &[Vec<u8>],
    watermark: Option<&[u8]>,
    needed: Range<u64>,
) -> Option<Vec<Entry>> {
    let needed = LogIndex::from(needed.start)..LogIndex::from(needed.end);
    let shard = TempDir::new().unwrap();
    let folder = shard.path().join("log");
    std::fs::create_dir(&folder).unwrap();
    if let Some(body) = watermark {
        std::fs::write(shard.path().join("watermark"), seal(b"DOLERWAT", body)).unwrap();
    }
    for (sequence, bytes) in (1..).zip(segments) {
        std::fs::write(folder.join(segment_name(sequence)), bytes).unwrap();
    }
    let options = LogOptions {
        segment_size: 4 * BLOCK,
        spare_segments: 0,
        seed: 0,
    };
    let read = || -> Result<Vec<Entry>> {
        let shard = Folder::new(Arc::new(OsDisk), shard.path());
        let log = Log::open(&shard, options, needed.clone(), None)?;
        let indexes = log.indexes();
        assert!(indexes.start <= needed.start && needed.end <= indexes.end);
        assert!(log.committed() < indexes.end && log.term(indexes.start - 1).is_some());
        indexes
            .start
            .up_to(indexes.end)
            .map(|index| log.read(index))
            .collect()
    };
    let entries = read();
    if let Err(error) = &entries {
        assert!(matches!(error, Error::Damaged { .. }), "{error}");
    }
    entries.ok()
}

/// An input is a list of edits: a segment, an offset, and the bytes to put there, or none to cut it there.
pub const DAMAGE: Check = Check {
    holds: damage,
    seeds: || {
        vec![
            list([&b"\x01\x10\x30torn"[..], b"\0\xf0\x0fpadding"]),
            list([b"\x01\x40\x30"]),
        ]
    },
};

/// No entry is altered, and those that are lost without a word are the last, which no later batch vouches for.
fn damage(input: &[u8]) -> bool {
    let entry = |index: u64| Entry {
        index: index.into(),
        term: 1_u64.into(),
        kind: EntryKind::Changes,
        payload: vec![index as u8; 1000].into(),
    };
    let whole = [(1, 1..3), (2, 3..6)].map(|(sequence, indexes)| {
        let mut segment = header(sequence, indexes.start).encode();
        indexes.for_each(|index| {
            add_batch(
                &mut segment,
                sequence,
                entry(index),
                BatchMetadata::default(),
            )
        });
        segment
    });
    let mut segments = whole.clone();
    for edit in items(input) {
        if let [which, low, high, bytes @ ..] = edit {
            let segment = &mut segments[usize::from(which % 2)];
            let at = usize::from(u16::from_le_bytes([*low, *high])) % (segment.len() + 1);
            let end = if bytes.is_empty() {
                usize::MAX
            } else {
                at + bytes.len()
            };
            segment.splice(at..end.min(segment.len()), bytes.iter().copied());
        }
    }
    let Some(entries) = recover(&segments, None, 1..1) else {
        return false;
    };
    assert!(
        entries
            .iter()
            .cloned()
            .eq((1..=entries.len() as u64).map(entry))
    );
    let [now, before] = [&segments[1], &whole[1]].map(|bytes| bytes.chunks(BLOCK as usize));
    let intact = Vec::from_iter(now.zip(before).map(|(now, before)| now == before));
    let last_intact = intact.iter().rposition(|&is_intact| is_intact);
    assert!(entries.len() >= 2 + last_intact.unwrap_or(0));
    true
}

/// An input is a list of segments' first indexes, of batches and of a watermark, which get the right checksums.
pub const FORGERY: Check = Check {
    holds: forgery,
    seeds: || {
        let start = |index: u64| index.to_le_bytes().to_vec();
        let batch = |index: u64, kind: u8, payload: &[u8]| {
            [&start(index), &start(index - 1), &[kind][..], payload].concat()
        };
        let (compressed, membership) = (batch(2, 2, &compress(&[7; 100])), batch(3, 3, b"members"));
        let void = batch(3, 1, b"void");
        vec![list([
            start(1),
            batch(1, 0, b""),
            compressed,
            void,
            start(3),
            membership,
            [0, 2, 2 * BLOCK, 2, 3, 2, 2, 0, 0, 0].map(start).concat(),
        ])]
    },
};

/// Every entry that a log says it has is one that was written, with that index.
fn forgery(input: &[u8]) -> bool {
    let (mut segments, mut written) = (Vec::<Vec<u8>>::new(), Vec::new());
    let is_watermark = |item: &&[u8]| item.len() == 80;
    let watermark = items(input).find(is_watermark);
    for mut item in items(input).filter(|item| !is_watermark(item)).take(20) {
        let sequence = segments.len() as u64;
        match (
            item.try_get_u64_le(),
            item.try_get_u64_le(),
            item.try_get_u8(),
        ) {
            (Ok(index), Ok(committed), Ok(kind)) if sequence > 0 => {
                // A real entry may be this large, and as small once it is packed.
                if get_frame_content_size(item).is_ok_and(|size| size > Some(1 << 20)) {
                    return false;
                }
                let entry = Entry {
                    index: index.into(),
                    term: sequence.into(),
                    kind: KINDS[usize::from(kind % 4)],
                    payload: item.to_vec().into(),
                };
                let metadata = BatchMetadata {
                    vote: None,
                    committed: Some(committed.into()),
                };
                written.push((index, sequence));
                add_batch(segments.last_mut().unwrap(), sequence, entry, metadata);
            }
            (Ok(index), ..) => segments.push(header(sequence + 1, index).encode()),
            _ => {}
        }
    }
    let Some(entries) = recover(&segments, watermark, 1..2) else {
        return false;
    };
    let is_written = |(index, entry): (u64, &Entry)| {
        u64::from(entry.index) == index && written.contains(&(index, entry.term.into()))
    };
    assert!((1..).zip(&entries).all(is_written));
    assert!(entries.is_sorted_by_key(|entry| entry.term));
    true
}

#[test]
fn numbers_that_no_log_has_are_damage() {
    let numbers = |numbers: &[u64]| Vec::from_iter(numbers.iter().flat_map(|it| it.to_le_bytes()));
    let first_entry = |committed| [numbers(&[1, committed]), vec![0]].concat();
    assert!(forgery(&list([numbers(&[1]), first_entry(1)])));
    assert!(!forgery(&list([numbers(&[1]), first_entry(2)])));
    assert!(!forgery(&list([
        numbers(&[1]),
        first_entry(1),
        numbers(&[0])
    ])));
}
