//! Audits the archive: checks periodically that the objects which the newest point needs still exist. Shipping alone
//! would not notice a loss, because a store accepts new segments whether or not it has the old ones.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dolerite_platform::clock;

use super::task::Task;
use crate::check::Packs;
use crate::format::{BaseBackupName, Manifest, SegmentHeader, Uncopied, segment_name};
use crate::{Backup, Bucket, Result, Time, catalog};

/// How often the newest manifest is probed. An idle server probes a bucket less often, since requests cost money.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
const IDLE_PROBE_INTERVAL: Duration = Duration::from_secs(60);
/// The interval between full listings grows by this much for each object.
const INTERVAL_PER_OBJECT: Duration = Duration::from_millis(20);
/// Listing takes at most one part in this many of the time. A folder is read whole to list any part of it.
const LISTING_SHARE: u32 = 50;

/// What the shipper remembers of a base backup's manifest.
pub(super) struct Summary {
    pub name: BaseBackupName,
    pub is_checked: bool,
    pub uncopied: Vec<Uncopied>,
}

impl From<Manifest> for Summary {
    fn from(manifest: Manifest) -> Self {
        Self {
            name: manifest.name,
            is_checked: manifest.is_checked,
            uncopied: manifest.uncopied,
        }
    }
}

pub(super) enum Finding {
    /// The base backup's objects and the log after it all exist.
    Intact(Summary),
    /// Part of the base backup is lost, which a new one repairs.
    BaseBackupLost(String),
    /// A segment is lost, which takes a new timeline to repair. The log is believed to be intact up to `after`.
    LogLost { object: String, after: Time },
}

struct Report {
    finding: Option<Finding>,
    /// The time until the next full listing, if this audit made one.
    listing_interval: Option<Duration>,
}

pub(super) struct Auditor {
    backup: Arc<Backup>,
    task: Option<Task<Report>>,
    last: Option<Scope>,
    /// Where the log ended at the last audit that found no loss.
    intact_to: Option<Time>,
    next_listing: Instant,
    error: Option<String>,
}

/// What an audit covered, and when it began.
#[derive(Clone, Copy)]
struct Scope {
    base_backup: Option<BaseBackupName>,
    segment: u64,
    end: Time,
    time: Instant,
}

impl Auditor {
    pub fn new(backup: Arc<Backup>) -> Self {
        Self {
            backup,
            task: None,
            last: None,
            intact_to: None,
            next_listing: clock::now(),
            error: None,
        }
    }

    /// Why the last audit could not be completed.
    pub fn error(&self) -> Option<String> {
        self.error.clone()
    }

    /// Collects the finding of the last audit, and starts the next. `newest` is the timeline's last base backup.
    pub fn advance(
        &mut self,
        head: &SegmentHeader,
        newest: Option<BaseBackupName>,
    ) -> Option<Finding> {
        if self.last.is_some_and(|last| last.base_backup != newest) {
            // Retention may be deleting the objects that the running audit checks.
            self.task = None;
            self.last = None;
            self.error = None;
        }
        let found = self.collect().and_then(|finding| {
            if finding.is_none() && self.is_due(head) {
                self.start(head, newest)?;
            }
            Ok(finding)
        });
        found.unwrap_or_else(|error| {
            self.backup.report(|status| status.failures += 1);
            self.error = Some(error.to_string());
            self.next_listing = clock::now();
            None
        })
    }

    fn collect(&mut self) -> Result<Option<Finding>> {
        let Some(Report {
            finding,
            listing_interval,
        }) = Task::collect(&mut self.task).transpose()?
        else {
            return Ok(None);
        };
        self.error = None;
        if let Some(listing_interval) = listing_interval {
            self.next_listing = clock::now() + listing_interval;
        }
        if matches!(finding, None | Some(Finding::Intact(_))) {
            self.intact_to = self.last.map(|last| last.end);
        }
        Ok(finding)
    }

    fn is_due(&self, head: &SegmentHeader) -> bool {
        let is_due_after = |last: Scope| {
            let is_idle = last.segment == head.number && self.error.is_none();
            let interval = if is_idle && !self.backup.bucket.is_folder() {
                IDLE_PROBE_INTERVAL
            } else {
                PROBE_INTERVAL
            };
            clock::since(last.time) >= interval
        };
        self.task.is_none() && self.last.is_none_or(is_due_after)
    }

    fn start(&mut self, head: &SegmentHeader, base_backup: Option<BaseBackupName>) -> Result<()> {
        let must_list = self.last.is_none() || clock::now() >= self.next_listing;
        self.last = Some(Scope {
            base_backup,
            segment: head.number,
            end: head.end_time(),
            time: clock::now(),
        });
        let (head, intact_to) = (head.clone(), self.intact_to);
        let task = Task::spawn(&self.backup, "backup-watch", move |backup, _| {
            let bucket = &backup.bucket;
            let is_there = |name: BaseBackupName| bucket.probe(&name.object()).is_ok();
            if !must_list && base_backup.is_some_and(is_there) {
                return Ok(Report {
                    finding: None,
                    listing_interval: None,
                });
            }
            list(bucket, &head, base_backup, intact_to)
        });
        self.task = Some(task?);
        Ok(())
    }
}

fn list(
    bucket: &Bucket,
    head: &SegmentHeader,
    base_backup: Option<BaseBackupName>,
    intact_to: Option<Time>,
) -> Result<Report> {
    let began = clock::now();
    let first = base_backup.map_or(head.timeline.first_segment, |name| name.first_segment);
    let segments = catalog::segments_from(bucket, first)?;
    let mut listed = segments.len();
    let mut present = segments.into_iter();
    let mut is_lost =
        |&wanted: &u64| (present.next()).is_none_or(|(number, size)| number != wanted || size == 0);
    let finding = if let Some(lost) = (first..=head.number).find(&mut is_lost) {
        let before = (lost > first)
            .then(|| catalog::header(bucket, lost - 1).ok())
            .flatten();
        let after = before.map(|header| header.end_time()).or(intact_to);
        Some(Finding::LogLost {
            object: bucket.url_of(&segment_name(lost)),
            after: after.unwrap_or(head.timeline.began),
        })
    } else if let Some(name) = base_backup {
        let manifest = catalog::manifest(bucket, &name).and_then(|manifest| {
            let packs = Packs::list(bucket)?;
            listed += packs.count() + manifest.databases.len();
            packs.check(bucket, &manifest).map(|()| manifest)
        });
        Some(match manifest {
            Err(error) if error.is_damage() => Finding::BaseBackupLost(error.to_string()),
            manifest => Finding::Intact(manifest?.into()),
        })
    } else {
        None
    };
    let listing_interval =
        Some((INTERVAL_PER_OBJECT * listed as u32).max(LISTING_SHARE * clock::since(began)));
    Ok(Report {
        finding,
        listing_interval,
    })
}
