//! Works out which periods a backup can restore, from listings, manifests and a few segment headers.

use crate::check::Packs;
use crate::format::{Manifest, Origin, SegmentHeader, segment_name};
use crate::plan::empty_archive_error;
use crate::{Bucket, Error, Result, Time, catalog};

/// What one shard's archive can restore.
pub struct Contents {
    pub shard: u32,
    /// The id under which a cluster stores the archives of all its shards but shard 0.
    pub layout: Option<u64>,
    /// The restorable periods and the gaps between them, oldest first.
    pub intervals: Vec<Interval>,
    /// Why some base backups cannot be used.
    pub problems: Vec<String>,
}

pub enum Interval {
    /// A period in which every point can be restored.
    Range(Range),
    /// A period in which no point can be restored. `before` is `None` if the period has not ended.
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
    pub base_backups: Vec<BaseBackup>,
}

pub struct BaseBackup {
    pub time: Time,
    pub is_checked: bool,
    /// The size of the databases before compression.
    pub size: u64,
    pub missing_databases: Vec<String>,
}

/// Lists the contents of every shard's archive, starting with shard 0.
pub fn list_contents(bucket: &Bucket) -> Result<Vec<Contents>> {
    let mut all = vec![contents(bucket, 0, None)?];
    for layout in bucket.layouts()? {
        for shard in bucket.shards(layout)? {
            let bucket = bucket.of_shard(layout, shard);
            all.push(contents(&bucket, shard, Some(layout))?);
        }
    }
    let is_empty = |one: &Contents| one.intervals.is_empty() && one.problems.is_empty();
    if all.iter().all(is_empty) {
        Err(empty_archive_error(bucket))
    } else {
        Ok(all)
    }
}

fn contents(bucket: &Bucket, shard: u32, layout: Option<u64>) -> Result<Contents> {
    // Manifests are written last, so a server that goes on meanwhile leaves none without its objects.
    let (base_backups, packs) = (catalog::base_backups(bucket)?, Packs::list(bucket)?);
    let segments = catalog::segments_from(bucket, 0)?.into_iter();
    let log = Log {
        bucket,
        numbers: segments.map(|(number, _)| number).collect(),
    };
    let (mut ranges, mut problems) = (Vec::<(Range, SegmentHeader)>::new(), Vec::new());
    for name in base_backups {
        let usable = catalog::manifest(bucket, &name).and_then(|manifest| {
            packs.check(bucket, &manifest)?;
            Ok((log.timeline_end(&manifest)?, manifest))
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
                range.base_backups.push(BaseBackup::of(&manifest));
            }
            _ => {
                let range = Range {
                    timeline: name.timeline,
                    from: name.time,
                    to,
                    base_backups: vec![BaseBackup::of(&manifest)],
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
    /// The numbers of the segments that exist, in order.
    numbers: Vec<u64>,
}

impl Log<'_> {
    fn missing(&self, number: u64) -> Error {
        Error::Missing(self.bucket.url_of(&segment_name(number)))
    }

    /// The last segment that replay from `manifest` reaches.
    fn timeline_end(&self, manifest: &Manifest) -> Result<SegmentHeader> {
        let first = manifest.name.first_segment;
        let present = &self.numbers[self.numbers.partition_point(|&number| number < first)..];
        let unbroken = (present.iter().zip(first..)).take_while(|(found, next)| *found == next);
        let mut unknown = first + 1..first + unbroken.count() as u64;
        let mut end = catalog::header(self.bucket, first)?;
        // This is a binary search that tries the last segment first, since the timeline usually extends to it.
        let mut next = unknown.end.saturating_sub(1);
        while !unknown.is_empty() {
            match catalog::header(self.bucket, next) {
                Ok(header) if header.timeline.number == manifest.timeline.number => {
                    (end, unknown.start) = (header, next + 1);
                }
                Err(error) if !error.is_damage() => return Err(error),
                _ => unknown.end = next,
            }
            next = unknown.start.midpoint(unknown.end);
        }
        if end.next_index > manifest.consistent_at {
            Ok(end)
        } else {
            Err(self.missing(end.number + 1))
        }
    }

    /// Explains why a restorable period ends at `end`. Returns `None` if the archive ends there too.
    fn cause_of_end(&self, end: &SegmentHeader, is_followed: bool) -> Result<Option<String>> {
        if self.numbers.last().is_none_or(|&last| last <= end.number) {
            return Ok(None);
        }
        let next = match catalog::header(self.bucket, end.number + 1) {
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
