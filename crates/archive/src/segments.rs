//! Reads a timeline's entries in order, fetching segments ahead.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use bytes::{Buf, Bytes};
use dolerite_store::LogIndex;

use crate::bucket::PendingRead;
use crate::format::{Decompressor, Manifest, segment_name};
use crate::{Bucket, Error, Result, Time, catalog};

/// How many segments are fetched at once when a user is waiting for the result.
pub(crate) const READ_AHEAD: usize = 16;

pub(crate) struct Entry<'a> {
    pub index: LogIndex,
    /// The payload is empty unless the entry has changes.
    pub payload: &'a [u8],
    /// The object that the entry was read from, for error messages.
    pub source: &'a str,
}

impl Entry<'_> {
    pub fn time(&self) -> Option<Time> {
        self.payload
            .first_chunk()
            .map(|bytes| Time(u64::from_le_bytes(*bytes)))
    }
}

/// Is offered each segment that has been read and verified, and may serve it later in place of the bucket.
pub(crate) trait SegmentCache {
    fn contains(&self, _number: u64) -> bool {
        false
    }
    fn get(&self, _number: u64) -> Option<Bytes> {
        None
    }
    fn insert(&self, number: u64, bytes: &Bytes);
}

impl SegmentCache for () {
    fn insert(&self, _: u64, _: &Bytes) {}
}

/// A position in a timeline.
#[derive(Clone, Copy)]
pub(crate) struct Cursor {
    /// The entry is in this segment or a later one.
    pub segment: u64,
    pub index: LogIndex,
}

pub(crate) struct SegmentReader<'a> {
    pub bucket: &'a Bucket,
    pub manifest: &'a Manifest,
    /// The archive's last segment. If it is not known, the first that is missing ends the entries.
    pub last: Option<u64>,
    /// How many segments are fetched at once.
    pub read_ahead: usize,
    pub cache: &'a dyn SegmentCache,
}

impl SegmentReader<'_> {
    /// Calls `on_entry` with each entry from `cursor` on, and advances `cursor` while it continues. Returns `Break` if
    /// `on_entry` broke or another timeline began, and `Continue` if the segments ran out.
    pub fn read(
        &self,
        cursor: &mut Cursor,
        mut on_entry: impl FnMut(&Entry<'_>) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        let (bucket, last) = (self.bucket, self.last.unwrap_or(u64::MAX));
        let mut ahead: VecDeque<Option<PendingRead>> = VecDeque::new();
        let mut decompressor = Decompressor::default();
        let mut fetched = 0;
        for number in cursor.segment..=last {
            let fetch = |number| bucket.get(&segment_name(number), None);
            // Read-ahead grows gradually, so that a short or cached read fetches little that it will not use.
            let wanted = (number..=last)
                .take(self.read_ahead.min(fetched + 1))
                .skip(ahead.len());
            ahead
                .extend(wanted.map(|number| (!self.cache.contains(number)).then(|| fetch(number))));
            let bytes = match ahead.pop_front().flatten() {
                Some(pending) => {
                    fetched += 1;
                    pending.wait()
                }
                None => self
                    .cache
                    .get(number)
                    .map_or_else(|| fetch(number).wait(), Ok),
            };
            let bytes = match bytes {
                Err(Error::Missing(_)) if self.last.is_none() => break,
                bytes => bytes?,
            };
            let name = segment_name(number);
            let (header, frame) = catalog::open_segment(bucket, number, &bytes)?;
            if header.archive != self.manifest.archive {
                return Err(bucket.damaged(&name, "it belongs to another backup"));
            } else if header.timeline.number != self.manifest.timeline.number {
                return Ok(ControlFlow::Break(()));
            } else if header.first_index > cursor.index {
                return Err(bucket.damaged(&name, "it does not follow the segment before it"));
            }
            let damaged = || bucket.damaged(&name, "it is cut short, or its checksum is wrong");
            let entries = decompressor.decompress(frame, header.checksum, header.raw_size);
            let (mut entries, source) = (entries.ok_or_else(damaged)?, &*bucket.url_of(&name));
            self.cache.insert(number, &bytes);
            cursor.segment = number;
            for index in header.first_index.up_to(header.next_index) {
                let length = entries.try_get_u32_le().map_err(|_| damaged())?;
                let payload = entries.split_off(..length as usize).ok_or_else(damaged)?;
                if index == cursor.index {
                    let entry = Entry {
                        index,
                        payload,
                        source,
                    };
                    if on_entry(&entry)?.is_break() {
                        return Ok(ControlFlow::Break(()));
                    }
                    cursor.index += 1;
                }
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}
