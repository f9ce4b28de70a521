//! Which moments a backup can restore, from its listings, its manifests and a few segments' headers.

use crate::check::Packs;
use crate::format::{Manifest, Origin, SegmentHeader, segment_name};
use crate::route::nothing_kept;
use crate::{Bucket, Error, Result, Time};

/// One shard's archive.
pub struct Contents {
    pub shard: u32,
    /// What the archives of a cluster's other shards than 0 are kept under.
    pub layout: Option<u64>,
    /// Oldest first.
    pub intervals: Vec<Interval>,
    /// What keeps snapshots from being used.
    pub problems: Vec<String>,
}

pub enum Interval {
    /// Every moment can be restored.
    Range(Range),
    /// None can. The last interval has no `before`.
    Gap {
        after: Time,
        before: Option<Time>,
        cause: String,
    },
}

pub struct Range {
    pub timeline: u64,
    pub from: Time,
    pub to: Time,
    pub snapshots: Vec<BaseBackup>,
}

pub struct BaseBackup {
    pub time: Time,
    pub is_checked: bool,
    /// Of its databases, before compression.
    pub size: u64,
    pub missing_databases: Vec<String>,
}

/// Shard 0's first.
pub fn list_contents(bucket: &Bucket) -> Result<Vec<Contents>> {
    let mut all = vec![contents(bucket, 0, None)?];
    for layout in bucket.layouts()? {
        for shard in bucket.shards(layout)? {
            let bucket = bucket.of_shard(layout, shard);
            all.push(contents(&bucket, shard, Some(layout))?);
        }
    }
    let is_empty = |one: &Contents| one.intervals.is_empty() && one.problems.is_empty();
    match all.iter().all(is_empty) {
        true => Err(nothing_kept(bucket)),
        false => Ok(all),
    }
}

fn contents(bucket: &Bucket, shard: u32, layout: Option<u64>) -> Result<Contents> {
    // Manifests are written last, so a server that goes on meanwhile leaves none without its objects.
    let (snapshots, packs) = (bucket.snapshots()?, Packs::list(bucket)?);
    let segments = bucket.segments_from(0)?.into_iter();
    let log = Log {
        bucket,
        numbers: segments.map(|(number, _)| number).collect(),
    };
    let (mut ranges, mut problems) = (Vec::<(Range, SegmentHeader)>::new(), Vec::new());
    for name in snapshots {
        let usable = bucket.manifest(&name).and_then(|manifest| {
            packs.check(bucket, &manifest)?;
            Ok((log.end_of(&manifest)?, manifest))
        });
        let (end, manifest) = match usable {
            Err(error) if error.is_damage() => {
                let time = name.time;
                problems.push(format!("the snapshot of {time} cannot be used: {error}"));
                continue;
            }
            usable => usable?,
        };
        let to = end
            .last_change
            .map_or(name.time, |it| it.time.max(name.time));
        match ranges.last_mut() {
            Some((range, earlier)) if earlier.number >= name.first_segment => {
                (range.to, *earlier) = (to, end);
                range.snapshots.push(BaseBackup::of(&manifest));
            }
            _ => {
                let range = Range {
                    timeline: name.timeline,
                    from: name.time,
                    to,
                    snapshots: vec![BaseBackup::of(&manifest)],
                };
                ranges.push((range, end));
            }
        }
    }
    let (mut intervals, mut ranges) = (Vec::new(), ranges.into_iter().peekable());
    while let Some((range, end)) = ranges.next() {
        let (after, before) = (range.to, ranges.peek().map(|(next, _)| next.from));
        intervals.push(Interval::Range(range));
        let cause = log.cause_of_end(&end, before.is_some())?;
        intervals.extend(cause.map(|cause| Interval::Gap {
            after,
            before,
            cause,
        }));
    }
    Ok(Contents {
        shard,
        layout,
        intervals,
        problems,
    })
}

impl BaseBackup {
    fn of(manifest: &Manifest) -> Self {
        let missing = manifest.uncopied.iter().map(|one| one.name.clone());
        Self {
            time: manifest.name.time,
            is_checked: manifest.is_checked,
            size: manifest.size(),
            missing_databases: missing.collect(),
        }
    }
}

struct Log<'a> {
    bucket: &'a Bucket,
    /// Of the segments, in order.
    numbers: Vec<u64>,
}

impl Log<'_> {
    fn missing(&self, number: u64) -> Error {
        Error::Missing(self.bucket.url_of(&segment_name(number)))
    }

    /// The last segment that replay from `manifest` reaches.
    fn end_of(&self, manifest: &Manifest) -> Result<SegmentHeader> {
        let first = manifest.name.first_segment;
        let present = &self.numbers[self.numbers.partition_point(|&number| number < first)..];
        let unbroken = (present.iter().zip(first..)).take_while(|(found, next)| *found == next);
        let mut unknown = first + 1..first + unbroken.count() as u64;
        let mut end = self.bucket.header(first)?;
        // Mostly the timeline goes on to the last of them.
        let mut next = unknown.end.saturating_sub(1);
        while !unknown.is_empty() {
            match self.bucket.header(next) {
                Ok(header) if header.timeline.number == manifest.timeline.number => {
                    (end, unknown.start) = (header, next + 1);
                }
                Err(error) if !error.is_damage() => return Err(error),
                _ => unknown.end = next,
            }
            next = unknown.start.midpoint(unknown.end);
        }
        match end.next_index > manifest.whole_at {
            true => Ok(end),
            false => Err(self.missing(end.number + 1)),
        }
    }

    /// `None` if the archive ends there too.
    fn cause_of_end(&self, end: &SegmentHeader, is_followed: bool) -> Result<Option<String>> {
        if self.numbers.last().is_none_or(|&last| last <= end.number) {
            return Ok(None);
        }
        let next = match self.bucket.header(end.number + 1) {
            Err(error) if error.is_damage() => return Ok(Some(error.to_string())),
            header => header?.timeline,
        };
        let number = next.number;
        Ok(Some(match next.origin {
            _ if !is_followed => format!("timeline {number} has no complete snapshot"),
            Origin::Gap { .. } => "the log was not shipped, or was lost".to_owned(),
            Origin::Restore { timeline, .. } => {
                format!("timeline {number} began with a restore of timeline {timeline}")
            }
            Origin::New => format!("timeline {number} is another server's, which took over"),
        }))
    }
}
