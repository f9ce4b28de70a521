//! When snapshots are made and expired. Both run beside the shipping of the log, one at a time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::chores::{self, Done};
use super::task::{Control, Task};
use super::watch::Standing;
use crate::format::{SegmentHeader, SnapshotName, Uncopied};
use crate::pages::Uploaded;
use crate::retention::{self, Pruned};
use crate::{Backup, Result};

/// A snapshot is due once the log since the last is this many times its size, which bounds a restore's time.
const LOG_RATIO: u64 = 4;
const LEAST_LOG_SIZE: u64 = 1 << 30;
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(300);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);
/// Trying databases that could not be copied takes at most one part in this many of the time.
const RETRY_SHARE: u32 = 10;

pub(super) struct Snapshots {
    backup: Arc<Backup>,
    /// Oldest first.
    known: Vec<SnapshotName>,
    standing: Option<Standing>,
    /// Why the newest point cannot be restored. The next snapshot ends that.
    loss: Option<String>,
    /// Of the last snapshot that this process made, and of the log that it has shipped since.
    snapshot_size: Option<u64>,
    log_size: u64,
    /// Whether anything has been shipped since the last chore. An idle server does none.
    has_news: bool,
    chore: Option<Task<Done>>,
    chore_began: Instant,
    /// Its manifest waits for the log (invariant 3), and for the check.
    uploaded: Option<Arc<Uploaded>>,
    /// The snapshot that the last pruning was to leave as the oldest. If it did not, doing it again would not either.
    pruned_to: Option<SnapshotName>,
    trouble: Option<(String, Instant)>,
    retry_delay: Duration,
    /// When the databases that the newest snapshot lacks are tried next, and the delay after a snapshot without them.
    copy_again: (Instant, Duration),
}

impl Snapshots {
    pub fn new(backup: Arc<Backup>) -> Self {
        Self {
            backup,
            known: Vec::new(),
            standing: None,
            loss: None,
            snapshot_size: None,
            log_size: 0,
            has_news: false,
            chore: None,
            chore_began: Instant::now(),
            uploaded: None,
            pruned_to: None,
            trouble: None,
            retry_delay: FIRST_RETRY,
            copy_again: (Instant::now(), FIRST_RETRY),
        }
    }

    pub fn refresh(&mut self) -> Result<&[SnapshotName]> {
        self.known = self.backup.bucket.snapshots()?;
        Ok(&self.known)
    }

    pub fn of_timeline(&self, timeline: u64) -> impl Iterator<Item = &SnapshotName> {
        self.known
            .iter()
            .filter(move |one| one.timeline == timeline)
    }

    pub fn newest(&self, head: &SegmentHeader) -> Option<SnapshotName> {
        self.of_timeline(head.timeline.number).last().copied()
    }

    /// That of the timeline's newest snapshot, once it has been looked at.
    pub fn standing(&self, head: &SegmentHeader) -> Option<&Standing> {
        (self.standing.as_ref()).filter(|one| Some(one.name) == self.newest(head))
    }

    pub fn note_standing(&mut self, standing: Standing) {
        self.standing = Some(standing);
    }

    pub fn note_loss(&mut self, problem: &str) {
        if self.loss.is_none() {
            let loss =
                format!("the newest point cannot be restored until the next snapshot: {problem}");
            tracing::error!("the backup has lost objects; {loss}");
            self.backup.report(|status| status.failures += 1);
            self.loss = Some(loss);
        }
    }

    pub fn note_log(&mut self, raw_size: u64) {
        self.log_size += raw_size;
        self.has_news = true;
    }

    pub fn is_waiting_for_log(&self, head: &SegmentHeader) -> bool {
        (self.uploaded.as_ref()).is_some_and(|one| one.whole_at >= head.next_index)
    }

    /// When [`Snapshots::advance`] may have something to do although nothing has happened.
    pub fn next_look(&self) -> Duration {
        LONGEST_SLEEP.min(self.backup.options.snapshot_interval)
    }

    pub fn cancel(&mut self) {
        (self.chore, self.uploaded, self.trouble) = (None, None, None);
    }

    /// For a node that no longer leads.
    pub fn forget(&mut self) {
        self.cancel();
        (self.standing, self.loss) = (None, None);
    }

    /// Collects the last chore and starts the next.
    pub fn advance(&mut self, head: &SegmentHeader) {
        if let Err(error) = self.collect().and_then(|()| self.start_next(head)) {
            if self.trouble.is_none() {
                tracing::error!("cannot make or expire a snapshot of the backup: {error}");
            }
            self.backup.report(|status| status.failures += 1);
            self.trouble = Some((error.to_string(), Instant::now() + self.retry_delay));
            self.retry_delay = LONGEST_RETRY.min(2 * self.retry_delay);
            self.has_news = true;
        }
    }

    /// Why the last chore failed, or what holds up the present one.
    pub fn failure(&self) -> Option<String> {
        let held_up = self.chore.as_ref().and_then(Task::trouble);
        held_up.or_else(|| self.trouble.as_ref().map(|(error, _)| error.clone()))
    }

    /// All that is wrong.
    pub fn trouble(&self, head: &SegmentHeader) -> Option<String> {
        let uncopied = self.standing(head).and_then(|one| describe(&one.uncopied));
        let all = [self.loss.clone(), self.failure(), uncopied];
        (all.into_iter().flatten()).reduce(|all, one| format!("{all}; {one}"))
    }

    fn collect(&mut self) -> Result<()> {
        match Task::collect(&mut self.chore).transpose()? {
            None => return Ok(()),
            Some(Done::StillUncopied) => {
                let rest = FIRST_RETRY.max(RETRY_SHARE * self.chore_began.elapsed());
                self.copy_again.0 = Instant::now() + rest;
            }
            Some(Done::Uploaded(uploaded)) => {
                self.uploaded = Some(Arc::new(uploaded));
                return Ok(());
            }
            Some(Done::Discarded(error)) => {
                self.uploaded = None;
                return Err(error);
            }
            Some(Done::Published(standing)) => {
                self.note_published(standing);
                self.prune()?;
            }
            Some(Done::Pruned(pruned)) => self.note_pruned(pruned),
        }
        (self.trouble, self.retry_delay) = (None, FIRST_RETRY);
        Ok(())
    }

    fn note_published(&mut self, standing: Standing) {
        self.known.push(standing.name);
        self.known.sort_unstable();
        self.known.dedup();
        self.snapshot_size = self.uploaded.take().map(|uploaded| uploaded.size());
        (self.log_size, self.loss) = (0, None);
        let (_, delay) = self.copy_again;
        self.copy_again = match describe(&standing.uncopied) {
            Some(problem) => {
                tracing::error!("the backup's new snapshot is not complete: {problem}");
                self.backup.report(|status| status.failures += 1);
                let longest = self.backup.options.snapshot_interval.max(FIRST_RETRY);
                (Instant::now() + delay, longest.min(2 * delay))
            }
            None => (Instant::now(), FIRST_RETRY),
        };
        self.standing = Some(standing);
    }

    fn note_pruned(&mut self, Pruned { kept, broken }: Pruned) {
        for (name, problem) in broken {
            if self.known.last() == Some(&name) {
                self.note_loss(&problem);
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
        let is_resting = self
            .trouble
            .as_ref()
            .is_some_and(|(_, until)| Instant::now() < *until);
        if self.chore.is_some() || is_resting || self.is_waiting_for_log(head) {
            return Ok(());
        }
        if let Some(uploaded) = self.uploaded.clone() {
            let (is_urgent, head) = (self.is_needed(head), head.clone());
            return self.spawn(move |backup, control| {
                chores::publish(backup, control, &uploaded, &head, is_urgent)
            });
        }
        let uncopied = self
            .standing(head)
            .into_iter()
            .flat_map(|one| &one.uncopied);
        let uncopied = Vec::from_iter(uncopied.map(|one| one.id));
        if self.is_needed(head) || self.is_due(head) {
            self.has_news = false;
            self.spawn(chores::upload)
        } else if !uncopied.is_empty() && Instant::now() >= self.copy_again.0 {
            self.spawn(move |backup, control| chores::upload_if_mended(backup, control, &uncopied))
        } else if self.trouble.is_some()
            || std::mem::take(&mut self.has_news)
                && (self.first_unexpired()).is_some_and(|name| Some(name) != self.pruned_to)
        {
            self.prune()
        } else {
            Ok(())
        }
    }

    /// Whether the newest point is not known to restore until there is another.
    fn is_needed(&self, head: &SegmentHeader) -> bool {
        let is_unchecked = self.standing(head).is_some_and(|one| !one.is_checked);
        self.newest(head).is_none() || self.loss.is_some() || is_unchecked
    }

    /// Only a write makes one due, so that an idle server uploads nothing.
    fn is_due(&mut self, head: &SegmentHeader) -> bool {
        let age = self
            .newest(head)
            .map_or(Duration::MAX, |one| one.time.age());
        let Backup { options, shard, .. } = &*self.backup;
        let measure = || {
            shard
                .databases()
                .iter()
                .map(|one| one.state().file_size())
                .sum()
        };
        let size = *self.snapshot_size.get_or_insert_with(measure);
        let is_old = age >= options.snapshot_interval.min(options.retention);
        self.has_news && (is_old || self.log_size >= LEAST_LOG_SIZE.max(LOG_RATIO * size))
    }

    /// `None` if none has expired.
    fn first_unexpired(&self) -> Option<SnapshotName> {
        let count = retention::expired_count(&self.known, self.backup.options.retention);
        (count > 0).then(|| self.known[count])
    }

    fn prune(&mut self) -> Result<()> {
        self.pruned_to = self.first_unexpired();
        self.spawn(chores::prune)
    }

    fn spawn(
        &mut self,
        work: impl FnOnce(&Backup, &Control) -> Result<Done> + Send + 'static,
    ) -> Result<()> {
        self.chore = Some(Task::spawn(&self.backup, "snapshot", work)?);
        self.chore_began = Instant::now();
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
