//! Reads a timeline's entries in order, fetching segments ahead.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use bytes::{Buf, Bytes};

use crate::bucket::Reading;
use crate::format::{Decompressor, Manifest, segment_name};
use crate::{Bucket, Error, Result, Time};

/// For a reader that somebody is waiting for.
pub(crate) const READ_AHEAD: usize = 16;

pub(crate) struct Entry<'a> {
    pub index: u64,
    /// Empty unless the entry has changes.
    pub payload: &'a [u8],
    /// Where it was read, for errors.
    pub source: &'a str,
}

impl Entry<'_> {
    pub fn time(&self) -> Option<Time> {
        self.payload
            .first_chunk()
            .map(|bytes| Time(u64::from_le_bytes(*bytes)))
    }
}

/// Told of each segment that has been read and checked. It may keep them.
pub(crate) trait Shelf {
    fn has(&self, _number: u64) -> bool {
        false
    }
    fn take(&self, _number: u64) -> Option<Bytes> {
        None
    }
    fn note(&self, number: u64, bytes: &Bytes);
}

impl Shelf for () {
    fn note(&self, _: u64, _: &Bytes) {}
}

/// A place in a timeline.
#[derive(Clone, Copy)]
pub(crate) struct Cursor {
    /// The entry is in this segment or a later one.
    pub segment: u64,
    pub index: u64,
}

pub(crate) struct Segments<'a> {
    pub bucket: &'a Bucket,
    pub manifest: &'a Manifest,
    /// The archive's last segment. If it is not known, the first that is missing ends the entries.
    pub last: Option<u64>,
    /// Segments on their way at once.
    pub read_ahead: usize,
    pub shelf: &'a dyn Shelf,
}

impl Segments<'_> {
    /// Moves `cursor` past each entry with which `visit` continues. It also breaks where another timeline
    /// begins, and continues only if it has run out of segments.
    pub fn read(
        &self,
        cursor: &mut Cursor,
        mut visit: impl FnMut(&Entry<'_>) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        let (bucket, last) = (self.bucket, self.last.unwrap_or(u64::MAX));
        let mut ahead: VecDeque<Option<Reading>> = VecDeque::new();
        let mut decompressor = Decompressor::default();
        let mut fetched = 0;
        for number in cursor.segment..=last {
            let fetch = |number| bucket.get(&segment_name(number), None);
            // A short or cached read should not ask for much that it will not use.
            let wanted = (number..=last)
                .take(self.read_ahead.min(fetched + 1))
                .skip(ahead.len());
            ahead.extend(wanted.map(|number| (!self.shelf.has(number)).then(|| fetch(number))));
            let bytes = match ahead.pop_front().flatten() {
                Some(pending) => {
                    fetched += 1;
                    pending.wait()
                }
                None => self
                    .shelf
                    .take(number)
                    .map_or_else(|| fetch(number).wait(), Ok),
            };
            let bytes = match bytes {
                Err(Error::Missing(_)) if self.last.is_none() => break,
                bytes => bytes?,
            };
            let name = segment_name(number);
            let (header, frame) = bucket.open_segment(number, &bytes)?;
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
            self.shelf.note(number, &bytes);
            cursor.segment = number;
            for index in header.first_index..header.next_index {
                let length = entries.try_get_u32_le().map_err(|_| damaged())?;
                let payload = entries.split_off(..length as usize).ok_or_else(damaged)?;
                if index == cursor.index {
                    if visit(&Entry {
                        index,
                        payload,
                        source,
                    })?
                    .is_break()
                    {
                        return Ok(ControlFlow::Break(()));
                    }
                    cursor.index += 1;
                }
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}
