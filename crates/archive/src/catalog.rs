//! Lists and reads an archive's manifests and segment headers, and validates what it reads.

use std::time::Duration;

use dolerite_platform::clock;
use dolerite_store::LogIndex;

use crate::format::{
    BaseBackupName, Listing, MANIFEST_MAGIC, MANIFESTS, Manifest, SEGMENT_MAGIC, SEGMENTS,
    SegmentHeader, Timeline, Uncopied, numbers_in, segment_name, unseal,
};
use crate::{Bucket, Cause, Error, Result};

const USUAL_HEADER_LIMIT: u64 = 4096;
const SHIPPING_TIMEOUT: Duration = Duration::from_secs(10);
const IMPOSSIBLE_NUMBER: &str = "it numbers an entry, a segment or a timeline as no server would";

/// Lists the published base backups, oldest first.
pub(crate) fn base_backups(bucket: &Bucket) -> Result<Vec<BaseBackupName>> {
    let names = bucket.list(MANIFESTS, None)?;
    Ok(names
        .iter()
        .filter_map(|(name, _)| BaseBackupName::parse(name))
        .collect())
}

pub(crate) fn manifest(bucket: &Bucket, base_backup: &BaseBackupName) -> Result<Manifest> {
    let name = base_backup.object();
    let bytes = bucket.get(&name, None).wait()?;
    let (manifest, rest) = unseal(bucket, &name, MANIFEST_MAGIC, &bytes, Manifest::decode)?;
    let is_named = |one: &Uncopied| dolerite_store::check_name(&one.name).is_ok();
    if !manifest.databases.iter().all(Listing::is_valid) || !manifest.uncopied.iter().all(is_named)
    {
        return Err(bucket.damaged(&name, "it lists a database that cannot be"));
    }
    if !manifest.has_possible_numbers() {
        return Err(bucket.damaged(&name, IMPOSSIBLE_NUMBER));
    }
    if manifest.name == *base_backup && rest.is_empty() {
        Ok(manifest)
    } else {
        Err(bucket.damaged(&name, "it is not the manifest that its name says"))
    }
}

/// The number and size of each segment from `first` on.
pub(crate) fn segments_from(bucket: &Bucket, first: u64) -> Result<Vec<(u64, u64)>> {
    let after = first.checked_sub(1).map(segment_name);
    let names = bucket.list(SEGMENTS, after.as_deref())?;
    let numbered = |(name, size): (String, u64)| numbers_in(&name).map(|[number]| (number, size));
    Ok(names.into_iter().filter_map(numbered).collect())
}

pub(crate) fn header(bucket: &Bucket, number: u64) -> Result<SegmentHeader> {
    let read = |range| {
        let bytes = bucket.get(&segment_name(number), range).wait()?;
        open_segment(bucket, number, &bytes).map(|(header, _)| header)
    };
    match read(Some(0..USUAL_HEADER_LIMIT)) {
        // A store refuses a range of an empty object, and a long header does not fit in the range.
        Err(
            Error::Damaged { .. }
            | Error::Unreachable {
                cause: Cause::Permanent,
                ..
            },
        ) => read(None),
        header => header,
    }
}

pub(crate) fn timeline_before(bucket: &Bucket, timeline: &Timeline) -> Result<Timeline> {
    let last = timeline.first_segment.saturating_sub(1);
    let earlier = header(bucket, last)?.timeline;
    if earlier.number < timeline.number {
        Ok(earlier)
    } else {
        Err(bucket.damaged(&segment_name(last), "its timeline is out of order"))
    }
}

/// Splits a segment into its header and its compressed entries.
pub(crate) fn open_segment<'a>(
    bucket: &Bucket,
    number: u64,
    bytes: &'a [u8],
) -> Result<(SegmentHeader, &'a [u8])> {
    let name = segment_name(number);
    let decode = |_, body: &[u8]| postcard::from_bytes::<SegmentHeader>(body).ok();
    let (header, frame) = unseal(bucket, &name, SEGMENT_MAGIC, bytes, decode)?;
    if !header.has_possible_numbers() {
        return Err(bucket.damaged(&name, IMPOSSIBLE_NUMBER));
    }
    if header.number == number {
        Ok((header, frame))
    } else {
        Err(bucket.damaged(&name, "it is not the segment that its name says"))
    }
}

/// Waits until the entry `index` has been shipped, which takes about a second if all is well.
pub fn wait_for_entry(bucket: &Bucket, index: LogIndex) -> Result<()> {
    head_with(bucket, index)?;
    Ok(())
}

pub(crate) fn head_with(bucket: &Bucket, index: LogIndex) -> Result<SegmentHeader> {
    let began = clock::now();
    while clock::since(began) < SHIPPING_TIMEOUT {
        if let Some(newest) = base_backups(bucket)?.last()
            && let Some(head) =
                head(bucket, newest.first_segment)?.filter(|head| head.next_index > index)
        {
            return Ok(head);
        }
        std::thread::sleep(SHIPPING_TIMEOUT / 50);
    }
    Err(Error::Behind(bucket.url()))
}

/// Reads the last segment's header. `known` is a segment that probably exists, which shortens the listing.
pub(crate) fn head(bucket: &Bucket, known: u64) -> Result<Option<SegmentHeader>> {
    match segments_from(bucket, known)?.last() {
        Some(&(number, _)) => header(bucket, number).map(Some),
        None if known > 0 => head(bucket, 0),
        None => Ok(None),
    }
}
