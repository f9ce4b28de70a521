//! Finding out what an archive holds.

use std::time::{Duration, Instant};

use dolerite_store::LogIndex;

use crate::format::{
    Listing, MANIFEST_MAGIC, MANIFESTS, Manifest, SEGMENT_MAGIC, SEGMENTS, SegmentHeader,
    SnapshotName, Timeline, Uncopied, numbers_in, segment_name, unseal,
};
use crate::{Bucket, Cause, Error, Result};

const USUAL_HEADER_LIMIT: u64 = 4096;
const SHIPPING_PATIENCE: Duration = Duration::from_secs(10);
const IMPOSSIBLE_NUMBER: &str = "it numbers an entry, a segment or a timeline as no server would";

impl Bucket {
    /// Oldest first.
    pub(crate) fn snapshots(&self) -> Result<Vec<SnapshotName>> {
        let names = self.list(MANIFESTS, None)?;
        Ok(names
            .iter()
            .filter_map(|(name, _)| SnapshotName::parse(name))
            .collect())
    }

    pub(crate) fn manifest(&self, snapshot: &SnapshotName) -> Result<Manifest> {
        let name = snapshot.object();
        let bytes = self.get(&name, None).wait()?;
        let (manifest, rest) = unseal(self, &name, MANIFEST_MAGIC, &bytes, Manifest::decode)?;
        let is_named = |one: &Uncopied| dolerite_store::check_name(&one.name).is_ok();
        if !manifest.databases.iter().all(Listing::is_valid)
            || !manifest.uncopied.iter().all(is_named)
        {
            return Err(self.damaged(&name, "it lists a database that cannot be"));
        }
        if !manifest.has_possible_numbers() {
            return Err(self.damaged(&name, IMPOSSIBLE_NUMBER));
        }
        match manifest.name == *snapshot && rest.is_empty() {
            true => Ok(manifest),
            false => Err(self.damaged(&name, "it is not the manifest that its name says")),
        }
    }

    /// The number and size of each segment from `first` on.
    pub(crate) fn segments_from(&self, first: u64) -> Result<Vec<(u64, u64)>> {
        let after = first.checked_sub(1).map(segment_name);
        let names = self.list(SEGMENTS, after.as_deref())?;
        let numbered =
            |(name, size): (String, u64)| numbers_in(&name).map(|[number]| (number, size));
        Ok(names.into_iter().filter_map(numbered).collect())
    }

    pub(crate) fn header(&self, number: u64) -> Result<SegmentHeader> {
        let read = |range| {
            let bytes = self.get(&segment_name(number), range).wait()?;
            self.open_segment(number, &bytes).map(|(header, _)| header)
        };
        match read(Some(0..USUAL_HEADER_LIMIT)) {
            // An empty object has no range to give.
            Err(
                Error::Damaged { .. }
                | Error::Unreachable {
                    cause: Cause::Lasting,
                    ..
                },
            ) => read(None),
            header => header,
        }
    }

    pub(crate) fn timeline_before(&self, timeline: &Timeline) -> Result<Timeline> {
        let last = timeline.first_segment.saturating_sub(1);
        let earlier = self.header(last)?.timeline;
        match earlier.number < timeline.number {
            true => Ok(earlier),
            false => Err(self.damaged(&segment_name(last), "its timeline is out of order")),
        }
    }

    /// The header, and the compressed entries.
    pub(crate) fn open_segment<'a>(
        &self,
        number: u64,
        bytes: &'a [u8],
    ) -> Result<(SegmentHeader, &'a [u8])> {
        let name = segment_name(number);
        let decode = |_, body: &[u8]| postcard::from_bytes::<SegmentHeader>(body).ok();
        let (header, frame) = unseal(self, &name, SEGMENT_MAGIC, bytes, decode)?;
        if !header.has_possible_numbers() {
            return Err(self.damaged(&name, IMPOSSIBLE_NUMBER));
        }
        match header.number == number {
            true => Ok((header, frame)),
            false => Err(self.damaged(&name, "it is not the segment that its name says")),
        }
    }

    /// Waits until the entry `index` has been shipped, which takes about a second if all is well.
    pub fn wait_for_entry(&self, index: LogIndex) -> Result<()> {
        self.head_with(index).map(drop)
    }

    pub(crate) fn head_with(&self, index: LogIndex) -> Result<SegmentHeader> {
        let began = Instant::now();
        while began.elapsed() < SHIPPING_PATIENCE {
            if let Some(newest) = self.snapshots()?.last()
                && let Some(head) = self
                    .head(newest.first_segment)?
                    .filter(|head| head.next_index > index)
            {
                return Ok(head);
            }
            std::thread::sleep(SHIPPING_PATIENCE / 50);
        }
        Err(Error::Behind(self.url()))
    }

    /// The last segment's header. `known` is a segment that is thought to exist, which shortens the listing.
    pub(crate) fn head(&self, known: u64) -> Result<Option<SegmentHeader>> {
        match self.segments_from(known)?.last() {
            Some(&(number, _)) => self.header(number).map(Some),
            None if known > 0 => self.head(0),
            None => Ok(None),
        }
    }
}
