//! Looks whether the objects that the newest point needs are still there. A store takes new segments just as well
//! after it has lost the old ones.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::task::Task;
use crate::check::Packs;
use crate::claim::end_of;
use crate::format::{Manifest, SegmentHeader, SnapshotName, Uncopied, segment_name};
use crate::{Backup, Bucket, Result, Time};

/// How often the newest manifest is looked for, and how often in an idle server's bucket, where requests cost money.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
const IDLE_PROBE_INTERVAL: Duration = Duration::from_secs(60);
/// All objects are listed too, at an interval that grows by this for each.
const REST_PER_OBJECT: Duration = Duration::from_millis(20);
/// Listing takes at most one part in this many of the time. A folder is read whole to list any part of it.
const LISTING_SHARE: u32 = 50;

/// What is known of a snapshot.
pub(super) struct Standing {
    pub name: SnapshotName,
    pub is_checked: bool,
    pub uncopied: Vec<Uncopied>,
}

impl From<Manifest> for Standing {
    fn from(manifest: Manifest) -> Self {
        Self {
            name: manifest.name,
            is_checked: manifest.is_checked,
            uncopied: manifest.uncopied,
        }
    }
}

pub(super) enum Finding {
    /// The snapshot's objects and the log after it are there.
    Whole(Standing),
    /// A new snapshot makes this good.
    SnapshotLost(String),
    /// This takes a new timeline. The log is thought to be whole up to `after`.
    LogLost { object: String, after: Time },
}

struct Look {
    finding: Option<Finding>,
    /// If it has listed the objects, the time until that is due again.
    rest: Option<Duration>,
}

pub(super) struct Watch {
    backup: Arc<Backup>,
    task: Option<Task<Look>>,
    last: Option<Subject>,
    /// Where the log ended at the last look that found nothing amiss.
    whole_to: Option<Time>,
    next_listing: Instant,
    trouble: Option<String>,
}

/// What a look was at, and when.
#[derive(Clone, Copy)]
struct Subject {
    snapshot: Option<SnapshotName>,
    segment: u64,
    end: Time,
    time: Instant,
}

impl Watch {
    pub fn new(backup: Arc<Backup>) -> Self {
        Self {
            backup,
            task: None,
            last: None,
            whole_to: None,
            next_listing: Instant::now(),
            trouble: None,
        }
    }

    /// Why the last look failed.
    pub fn trouble(&self) -> Option<String> {
        self.trouble.clone()
    }

    /// Collects the last look and starts the next. `newest` is the timeline's last snapshot.
    pub fn advance(
        &mut self,
        head: &SegmentHeader,
        newest: Option<SnapshotName>,
    ) -> Option<Finding> {
        if self.last.is_some_and(|last| last.snapshot != newest) {
            // Retention may be deleting what that look is at.
            (self.task, self.last, self.trouble) = (None, None, None);
        }
        let found = self.collect().and_then(|finding| {
            if finding.is_none() && self.is_due(head) {
                self.look(head, newest)?;
            }
            Ok(finding)
        });
        found.unwrap_or_else(|error| {
            self.backup.report(|status| status.failures += 1);
            self.trouble = Some(error.to_string());
            self.next_listing = Instant::now();
            None
        })
    }

    fn collect(&mut self) -> Result<Option<Finding>> {
        let Some(Look { finding, rest }) = Task::collect(&mut self.task).transpose()? else {
            return Ok(None);
        };
        self.trouble = None;
        if let Some(rest) = rest {
            self.next_listing = Instant::now() + rest;
        }
        if matches!(finding, None | Some(Finding::Whole(_))) {
            self.whole_to = self.last.map(|last| last.end);
        }
        Ok(finding)
    }

    fn is_due(&self, head: &SegmentHeader) -> bool {
        let is_due_after = |last: Subject| {
            let is_idle = last.segment == head.number && self.trouble.is_none();
            last.time.elapsed()
                >= match is_idle && !self.backup.bucket.is_folder() {
                    true => IDLE_PROBE_INTERVAL,
                    false => PROBE_INTERVAL,
                }
        };
        self.task.is_none() && self.last.is_none_or(is_due_after)
    }

    fn look(&mut self, head: &SegmentHeader, snapshot: Option<SnapshotName>) -> Result<()> {
        let must_list = self.last.is_none() || Instant::now() >= self.next_listing;
        self.last = Some(Subject {
            snapshot,
            segment: head.number,
            end: end_of(head),
            time: Instant::now(),
        });
        let (head, whole_to) = (head.clone(), self.whole_to);
        let task = Task::spawn(&self.backup, "backup-watch", move |backup, _| {
            let bucket = &backup.bucket;
            let is_there = |name: SnapshotName| bucket.look_for(&name.object()).is_ok();
            if !must_list && snapshot.is_some_and(is_there) {
                let (finding, rest) = (None, None);
                return Ok(Look { finding, rest });
            }
            list(bucket, &head, snapshot, whole_to)
        });
        self.task = Some(task?);
        Ok(())
    }
}

fn list(
    bucket: &Bucket,
    head: &SegmentHeader,
    snapshot: Option<SnapshotName>,
    whole_to: Option<Time>,
) -> Result<Look> {
    let began = Instant::now();
    let first = snapshot.map_or(head.timeline.first_segment, |name| name.first_segment);
    let segments = bucket.segments_from(first)?;
    let mut listed = segments.len();
    let mut present = segments.into_iter();
    let mut is_lost =
        |&wanted: &u64| (present.next()).is_none_or(|(number, size)| number != wanted || size == 0);
    let finding = if let Some(lost) = (first..=head.number).find(&mut is_lost) {
        let before = (lost > first)
            .then(|| bucket.header(lost - 1).ok())
            .flatten();
        let after = before.map(|header| end_of(&header)).or(whole_to);
        Some(Finding::LogLost {
            object: bucket.url_of(&segment_name(lost)),
            after: after.unwrap_or(head.timeline.began),
        })
    } else if let Some(name) = snapshot {
        let whole = bucket.manifest(&name).and_then(|manifest| {
            let packs = Packs::list(bucket)?;
            listed += packs.count() + manifest.databases.len();
            packs.check(bucket, &manifest).map(|()| manifest)
        });
        Some(match whole {
            Err(error) if error.is_damage() => Finding::SnapshotLost(error.to_string()),
            whole => Finding::Whole(whole?.into()),
        })
    } else {
        None
    };
    let rest = Some((REST_PER_OBJECT * listed as u32).max(LISTING_SHARE * began.elapsed()));
    Ok(Look { finding, rest })
}
