//! Schedules the making and expiry of base backups. One step runs at a time, in parallel with the shipping of the log.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dolerite_platform::clock;

use super::audit::Summary;
use super::steps::{self, Outcome};
use super::task::{Control, Task};
use crate::format::{BaseBackupName, SegmentHeader, Uncopied};
use crate::pages::Uploaded;
use crate::retention::{self, Pruned};
use crate::{Backup, Result, catalog};

/// A base backup is due once the log since the last is this many times its size, which bounds a restore's time.
const LOG_RATIO: u64 = 4;
const MIN_LOG_SIZE: u64 = 1 << 30;
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(300);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// Retrying databases that could not be copied takes at most one part in this many of the time.
const RETRY_SHARE: u32 = 10;

pub(super) struct Schedule {
    backup: Arc<Backup>,
    /// The base backups in the archive, oldest first.
    known: Vec<BaseBackupName>,
    summary: Option<Summary>,
    /// Why the newest point cannot be restored. Publishing the next base backup clears this.
    loss: Option<String>,
    /// The size of the last base backup that this process made, and that of the log which it has shipped since.
    base_backup_size: Option<u64>,
    log_size: u64,
    /// Whether any log has been shipped since the last step. An idle server runs no steps.
    has_shipped: bool,
    step: Option<Task<Outcome>>,
    step_began: Instant,
    /// An upload whose manifest waits until the log that it needs is shipped (invariant 3) and it has been read back.
    uploaded: Option<Arc<Uploaded>>,
    /// The base backup that the last pruning aimed to leave as the oldest. Pruning is not repeated for the same one,
    /// since it would end the same way.
    pruned_to: Option<BaseBackupName>,
    /// Why the last step failed, and when it may be retried.
    last_failure: Option<(String, Instant)>,
    retry_delay: Duration,
    /// When the databases that the newest base backup lacks are tried next.
    copy_again_at: Instant,
    /// The delay before that attempt, which doubles with each base backup that still lacks some.
    copy_again_delay: Duration,
}

impl Schedule {
    pub fn new(backup: Arc<Backup>) -> Self {
        Self {
            backup,
            known: Vec::new(),
            summary: None,
            loss: None,
            base_backup_size: None,
            log_size: 0,
            has_shipped: false,
            step: None,
            step_began: clock::now(),
            uploaded: None,
            pruned_to: None,
            last_failure: None,
            retry_delay: FIRST_RETRY,
            copy_again_at: clock::now(),
            copy_again_delay: FIRST_RETRY,
        }
    }

    pub fn refresh(&mut self) -> Result<&[BaseBackupName]> {
        self.known = catalog::base_backups(&self.backup.bucket)?;
        Ok(&self.known)
    }

    pub fn of_timeline(&self, timeline: u64) -> impl Iterator<Item = &BaseBackupName> {
        self.known
            .iter()
            .filter(move |one| one.timeline == timeline)
    }

    pub fn newest(&self, head: &SegmentHeader) -> Option<BaseBackupName> {
        self.of_timeline(head.timeline.number).last().copied()
    }

    /// The summary of the timeline's newest base backup, once it has been published or audited.
    pub fn summary(&self, head: &SegmentHeader) -> Option<&Summary> {
        (self.summary.as_ref()).filter(|one| Some(one.name) == self.newest(head))
    }

    pub fn record_summary(&mut self, summary: Summary) {
        self.summary = Some(summary);
    }

    pub fn record_loss(&mut self, problem: &str) {
        if self.loss.is_none() {
            let loss =
                format!("the newest point cannot be restored until the next snapshot: {problem}");
            tracing::error!("the backup has lost objects; {loss}");
            self.backup.report(|status| status.failures += 1);
            self.loss = Some(loss);
        }
    }

    pub fn record_shipped(&mut self, raw_size: u64) {
        self.log_size += raw_size;
        self.has_shipped = true;
    }

    pub fn is_waiting_for_log(&self, head: &SegmentHeader) -> bool {
        (self.uploaded.as_ref()).is_some_and(|one| one.consistent_at >= head.next_index)
    }

    /// How long the shipper may sleep before it calls [`Schedule::advance`] again.
    pub fn poll_interval(&self) -> Duration {
        LONGEST_SLEEP.min(self.backup.options.snapshot_interval)
    }

    pub fn cancel(&mut self) {
        self.step = None;
        self.uploaded = None;
        self.last_failure = None;
    }

    /// Forgets what another leader may change.
    pub fn forget(&mut self) {
        self.cancel();
        self.summary = None;
        self.loss = None;
    }

    /// Collects the outcome of the last step, and starts the next.
    pub fn advance(&mut self, head: &SegmentHeader) {
        if let Err(error) = self.collect().and_then(|()| self.start_next(head)) {
            if self.last_failure.is_none() {
                tracing::error!("cannot make or expire a snapshot of the backup: {error}");
            }
            self.backup.report(|status| status.failures += 1);
            self.last_failure = Some((error.to_string(), clock::now() + self.retry_delay));
            self.retry_delay = LONGEST_RETRY.min(2 * self.retry_delay);
            self.has_shipped = true;
        }
    }

    /// Why the last step failed, or what holds up the current one.
    pub fn failure(&self) -> Option<String> {
        let held_up = self.step.as_ref().and_then(Task::error);
        held_up.or_else(|| self.last_failure.as_ref().map(|(error, _)| error.clone()))
    }

    /// Describes every current problem with the base backups.
    pub fn problems(&self, head: &SegmentHeader) -> Option<String> {
        let uncopied = self.summary(head).and_then(|one| describe(&one.uncopied));
        let all = [self.loss.clone(), self.failure(), uncopied];
        (all.into_iter().flatten()).reduce(|all, one| format!("{all}; {one}"))
    }

    fn collect(&mut self) -> Result<()> {
        match Task::collect(&mut self.step).transpose()? {
            None => return Ok(()),
            Some(Outcome::StillUncopied) => {
                let delay = FIRST_RETRY.max(RETRY_SHARE * clock::since(self.step_began));
                self.copy_again_at = clock::now() + delay;
            }
            Some(Outcome::Uploaded(uploaded)) => {
                self.uploaded = Some(Arc::new(uploaded));
                return Ok(());
            }
            Some(Outcome::Discarded(error)) => {
                self.uploaded = None;
                return Err(error);
            }
            Some(Outcome::Published(summary)) => {
                self.record_published(summary);
                self.prune()?;
            }
            Some(Outcome::Pruned(pruned)) => self.record_pruned(pruned),
        }
        self.last_failure = None;
        self.retry_delay = FIRST_RETRY;
        Ok(())
    }

    fn record_published(&mut self, summary: Summary) {
        self.known.push(summary.name);
        self.known.sort_unstable();
        self.known.dedup();
        self.base_backup_size = self.uploaded.take().map(|uploaded| uploaded.size());
        self.log_size = 0;
        self.loss = None;
        let delay = self.copy_again_delay;
        (self.copy_again_at, self.copy_again_delay) = match describe(&summary.uncopied) {
            Some(problem) => {
                tracing::error!("the backup's new snapshot is not complete: {problem}");
                self.backup.report(|status| status.failures += 1);
                let longest = self.backup.options.snapshot_interval.max(FIRST_RETRY);
                (clock::now() + delay, longest.min(2 * delay))
            }
            None => (clock::now(), FIRST_RETRY),
        };
        self.summary = Some(summary);
    }

    fn record_pruned(&mut self, Pruned { kept, broken }: Pruned) {
        for (name, problem) in broken {
            if self.known.last() == Some(&name) {
                self.record_loss(&problem);
            } else {
                let time = name.time;
                tracing::error!(
                    "the backup's snapshot of {time} no longer restores, so the one before it is kept: {problem}"
                );
                self.backup.report(|status| status.failures += 1);
            }
        }
        self.known = kept;
    }

    fn start_next(&mut self, head: &SegmentHeader) -> Result<()> {
        let is_backing_off = self
            .last_failure
            .as_ref()
            .is_some_and(|(_, until)| clock::now() < *until);
        if self.step.is_some() || is_backing_off || self.is_waiting_for_log(head) {
            return Ok(());
        }
        if let Some(uploaded) = self.uploaded.clone() {
            let (is_urgent, head) = (self.is_needed(head), head.clone());
            return self.spawn(move |backup, control| {
                steps::publish(backup, control, &uploaded, &head, is_urgent)
            });
        }
        let uncopied = self.summary(head).into_iter().flat_map(|one| &one.uncopied);
        let uncopied = Vec::from_iter(uncopied.map(|one| one.id));
        if self.is_needed(head) || self.is_due(head) {
            self.has_shipped = false;
            self.spawn(steps::upload)
        } else if !uncopied.is_empty() && clock::now() >= self.copy_again_at {
            self.spawn(move |backup, control| steps::upload_if_repaired(backup, control, &uncopied))
        } else if self.last_failure.is_some()
            || std::mem::take(&mut self.has_shipped)
                && (self.first_unexpired()).is_some_and(|name| Some(name) != self.pruned_to)
        {
            self.prune()
        } else {
            Ok(())
        }
    }

    /// Whether a new base backup is needed before the newest point is known to restore.
    fn is_needed(&self, head: &SegmentHeader) -> bool {
        let is_unchecked = self.summary(head).is_some_and(|one| !one.is_checked);
        self.newest(head).is_none() || self.loss.is_some() || is_unchecked
    }

    /// Only a write makes a base backup due, so that an idle server uploads nothing.
    fn is_due(&mut self, head: &SegmentHeader) -> bool {
        let age = self
            .newest(head)
            .map_or(Duration::MAX, |one| one.time.age());
        let Backup { options, shard, .. } = &*self.backup;
        let size = *self
            .base_backup_size
            .get_or_insert_with(|| shard.data_size());
        let is_old = age >= options.snapshot_interval.min(options.retention);
        self.has_shipped && (is_old || self.log_size >= MIN_LOG_SIZE.max(LOG_RATIO * size))
    }

    /// The oldest base backup that must be kept, or `None` if none has expired.
    fn first_unexpired(&self) -> Option<BaseBackupName> {
        let count = retention::expired_count(&self.known, self.backup.options.retention);
        (count > 0).then(|| self.known[count])
    }

    fn prune(&mut self) -> Result<()> {
        self.pruned_to = self.first_unexpired();
        self.spawn(steps::prune)
    }

    fn spawn(
        &mut self,
        work: impl FnOnce(&Backup, &Control) -> Result<Outcome> + Send + 'static,
    ) -> Result<()> {
        self.step = Some(Task::spawn(&self.backup, "snapshot", work)?);
        self.step_began = clock::now();
        Ok(())
    }
}

fn describe(uncopied: &[Uncopied]) -> Option<String> {
    let (first, others) = uncopied.split_first()?;
    Some(match others.len() {
        0 => first.to_string(),
        count => format!("{first}; nor can {count} more"),
    })
}
