//! The thread that writes the archive. While this node leads, it ships the log, schedules base backups and audits
//! what the store holds.
//!
//! After any failure the shipper forgets where the chain ends and reads that from the archive again. So a request
//! with an unknown outcome, a restart and a change of leader are all handled in the same way.

mod audit;
mod chain;
mod schedule;
mod steps;
mod task;

use std::sync::Arc;
use std::time::{Duration, Instant};

use dolerite_platform::clock;
use dolerite_store::{LogIndex, Term};

use crate::catalog;
use crate::format::{Origin, SegmentHeader};
use crate::owner::{Attach, Owner};
use crate::{Backup, Error, Gap, Phase, Result, Time};
use audit::{Auditor, Finding};
use chain::{Chain, Shipped};
use schedule::Schedule;

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// How soon after a new entry a follower checks whether it has become the leader. Every term begins with an entry.
const STANDBY_TICK: Duration = Duration::from_millis(100);
/// A follower reads where the archive ends after this many bytes of log, so that it can purge what has been shipped.
const STANDBY_LOG_SIZE: u64 = 64 << 20;
const TAKEOVER_CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct Shipper {
    backup: Arc<Backup>,
    owner: Owner,
    /// The end of the archive, if it is known, and the term in which this node attached to it.
    chain: Option<(Chain, Term)>,
    /// A segment that probably exists, which shortens the listing that finds the last one.
    known_segment: u64,
    schedule: Schedule,
    auditor: Auditor,
    /// The latest time that this node has seen the archive cover while it led.
    shipped_to: Option<Time>,
    /// A timeline that has lost a segment, and the time up to which it is intact.
    broken_timeline: Option<(u64, Time)>,
    is_store_prepared: bool,
    /// The term in which this node was refused. It does not try again in that term.
    refused_in: Option<Term>,
    retry_delay: Duration,
    standby: Standby,
}

/// What a follower remembers from one wake-up to the next.
struct Standby {
    commit_index: LogIndex,
    /// How many bytes of log had been written when the end of the archive was last read.
    log_written: u64,
    next_takeover_check: Instant,
}

enum Pause {
    None,
    For(Duration),
    /// Waits until an entry after this one is committed, but at most this long.
    AfterIndex(LogIndex, Duration),
}

impl Shipper {
    pub fn new(backup: Arc<Backup>, owner: Owner) -> Self {
        Self {
            schedule: Schedule::new(backup.clone()),
            auditor: Auditor::new(backup.clone()),
            backup,
            owner,
            chain: None,
            known_segment: 0,
            shipped_to: None,
            broken_timeline: None,
            is_store_prepared: false,
            refused_in: None,
            retry_delay: FIRST_RETRY,
            standby: Standby {
                commit_index: LogIndex::MIN,
                log_written: 0,
                next_takeover_check: clock::now(),
            },
        }
    }

    pub fn run(mut self) {
        while !self.backup.is_stopping() {
            let pause = match self.backup.shard.writable_term() {
                None => self.stand_by(),
                Some(term) if self.refused_in == Some(term) => Pause::For(LONGEST_RETRY),
                Some(term) => self
                    .step(term)
                    .unwrap_or_else(|error| self.fail(term, &error)),
            };
            match pause {
                Pause::None => {}
                Pause::For(limit) => self.backup.sleep(limit, None),
                Pause::AfterIndex(index, limit) => self.backup.sleep(limit, Some(index)),
            }
        }
        if let Err(error) = self.finish() {
            tracing::warn!("cannot finish the backup: {error}");
        }
        self.backup.report_stopped();
    }

    /// Runs in place of [`Shipper::step`] while this node does not lead.
    fn stand_by(&mut self) -> Pause {
        let backup = self.backup.clone();
        // Leadership is also paused at times, and ends when the shard stops. So the chain is kept for `finish`
        // until a later term begins.
        let term = backup.shard.log().term(backup.shard.applied_index());
        self.chain
            .take_if(|(_, attached_in)| Some(*attached_in) < term);
        // The next leader changes the archive, so what this node knows of it becomes stale.
        self.schedule.forget();
        self.auditor = Auditor::new(backup.clone());
        self.shipped_to = None;
        self.broken_timeline = None;
        backup.report(|status| {
            status.phase = Phase::Standby;
            status.error = None;
            status.last_checked_snapshot = None;
            status.missing_databases.clear();
        });
        if let Err(error) = self.flush_without_leadership(backup.take_flush_target()) {
            tracing::debug!("cannot ship the log ahead of a Raft snapshot: {error}");
        }
        self.spend_takeover_if_owner();
        let written = backup.shard.log().written();
        if written - self.standby.log_written >= STANDBY_LOG_SIZE {
            self.standby.log_written = written;
            // If the archive does not answer, the log is retained, as it is on the leader.
            if let Ok(Some(head)) = self.find_head() {
                backup.record_head(&head);
            }
        }
        let index = backup.shard.applied_index();
        let previous = std::mem::replace(&mut self.standby.commit_index, index);
        if previous == index && self.chain.is_none() {
            Pause::AfterIndex(index, LONGEST_RETRY / 10)
        } else {
            Pause::For(STANDBY_TICK)
        }
    }

    /// A follower spends its takeover once its leader has the archive, so that it cannot use it when elected later.
    fn spend_takeover_if_owner(&mut self) {
        if self.owner.takeover().is_allowed() && clock::now() >= self.standby.next_takeover_check {
            self.standby.next_takeover_check = clock::now() + TAKEOVER_CHECK_INTERVAL;
            if let Ok(Some(_)) = self.find_own_head() {
                self.owner.takeover().spend();
            }
        }
    }

    /// Ships the log up to `last_index` for an elected leader that has no majority until it has sent a Raft
    /// snapshot. By invariant 2 any node may continue the chain, but only an active leader begins a timeline.
    fn flush_without_leadership(&mut self, last_index: LogIndex) -> Result<()> {
        if last_index > self.backup.shard.backup().archived()
            && let Some(head) = self.find_own_head()?
        {
            let mut chain = Chain::resume(self.backup.clone(), head, self.owner.id())?;
            while chain.head().next_index <= last_index {
                if let Shipped::Nothing = chain.ship()? {
                    break;
                }
            }
        }
        Ok(())
    }

    fn find_head(&mut self) -> Result<Option<SegmentHeader>> {
        let base_backups = self.schedule.refresh()?;
        let hint = base_backups.last().map_or(0, |newest| newest.first_segment);
        let head = catalog::head(&self.backup.bucket, self.known_segment.max(hint))?;
        self.known_segment = head.as_ref().map_or(0, |head| head.number);
        Ok(head)
    }

    /// Returns the last segment only if this server or cluster wrote it, and this node's log continues it.
    fn find_own_head(&mut self) -> Result<Option<SegmentHeader>> {
        let Some(head) = self.find_head()? else {
            return Ok(None);
        };
        let is_own = self.owner.resolve_id(&self.backup.shard)
            && head.owner == self.owner.id()
            && matches!(self.check_owner(&head)?, Attach::Continue);
        Ok(is_own.then_some(head))
    }

    fn check_owner(&self, head: &SegmentHeader) -> Result<Attach> {
        self.owner
            .check(&self.backup.shard, &self.backup.bucket.url(), head)
    }

    /// Does one round of a leader's work, and says how long to wait before the next.
    fn step(&mut self, term: Term) -> Result<Pause> {
        let mut chain = match self.chain.take() {
            Some((chain, attached_in)) if attached_in == term => chain,
            _ => match self.attach()? {
                Some(chain) => chain,
                None => return Ok(Pause::For(FIRST_RETRY)),
            },
        };
        let next_index = chain.head().next_index;
        let is_urgent = self.schedule.is_waiting_for_log(chain.head())
            || self.backup.flush_target() >= next_index
            || chain.is_far_behind();
        let due_in = self
            .backup
            .options
            .interval
            .saturating_sub(chain.since_last_segment());
        let pause = if self.backup.shard.applied_index() < next_index {
            chain.release_buffers();
            Pause::AfterIndex(next_index - 1, self.schedule.poll_interval())
        } else if due_in.is_zero() || is_urgent {
            self.ship(&mut chain)?;
            Pause::None
        } else {
            Pause::For(due_in.min(self.schedule.poll_interval()))
        };
        self.known_segment = chain.head().number;
        self.shipped_to = Some(chain.head().end_time());
        self.schedule.advance(chain.head());
        self.audit(chain.head())?;
        self.report_progress(chain.head());
        self.chain = Some((chain, term));
        self.retry_delay = FIRST_RETRY;
        Ok(pause)
    }

    fn audit(&mut self, head: &SegmentHeader) -> Result<()> {
        match self.auditor.advance(head, self.schedule.newest(head)) {
            None => {}
            Some(Finding::Intact(summary)) => {
                self.schedule.record_summary(summary);
                self.schedule.advance(head);
            }
            Some(Finding::BaseBackupLost(problem)) => self.schedule.record_loss(&problem),
            // The error makes the shipper attach again, which also shows whether another server has taken over.
            Some(Finding::LogLost { object, after }) => {
                self.broken_timeline = Some((head.timeline.number, after));
                let error = Error::Missing(object);
                self.schedule.record_loss(&error.to_string());
                return Err(error);
            }
        }
        Ok(())
    }

    fn ship(&mut self, chain: &mut Chain) -> Result<()> {
        match chain.ship()? {
            Shipped::Entries { raw_size } => self.schedule.record_shipped(raw_size),
            Shipped::Nothing => {
                let after = chain.head().end_time();
                *chain = self.begin_timeline(Some(chain.head()), Origin::Gap { after })?;
            }
        }
        Ok(())
    }

    /// Finds the end of the archive and takes up its chain. Returns `None` if this node must first catch up.
    fn attach(&mut self) -> Result<Option<Chain>> {
        let head = self.find_head()?;
        if !self.owner.resolve_id(&self.backup.shard) {
            return Ok(None);
        }
        if head.is_none() || self.broken_timeline.is_some() || !self.is_store_prepared {
            crate::preflight::prepare_to_write(&self.backup.bucket)?;
            self.backup.lock_folder(self.owner.is_cluster());
            self.is_store_prepared = true;
        }
        let chain = match (head, self.shipped_to) {
            (None, None) => self.begin_timeline(None, Origin::New)?,
            (None, Some(after)) => {
                let url = self.backup.bucket.url();
                self.schedule
                    .record_loss(&format!("{url} has been emptied"));
                self.begin_timeline(None, Origin::Gap { after })?
            }
            (Some(head), _) => match (self.check_owner(&head)?, self.broken_timeline) {
                (Attach::Continue, Some((timeline, after))) if timeline == head.timeline.number => {
                    self.begin_timeline(Some(&head), Origin::Gap { after })?
                }
                (Attach::Continue, _) => Chain::resume(self.backup.clone(), head, self.owner.id())?,
                (Attach::NewTimeline(origin), _) => self.begin_timeline(Some(&head), origin)?,
                (Attach::Wait, _) => return Ok(None),
            },
        };
        self.auditor = Auditor::new(self.backup.clone());
        self.broken_timeline = None;
        self.owner.record_attached()?;
        Ok(Some(chain))
    }

    fn begin_timeline(&mut self, head: Option<&SegmentHeader>, origin: Origin) -> Result<Chain> {
        self.schedule.cancel();
        self.auditor = Auditor::new(self.backup.clone());
        let chain = Chain::begin(self.backup.clone(), head, origin, self.owner.id())?;
        let url = self.backup.bucket.url();
        let number = chain.head().timeline.number;
        match origin {
            Origin::Gap { after } => tracing::warn!(
                "the backup at {url} has a gap after {after}, since the log could not be shipped or \
                 was lost; it goes on with a new snapshot, in timeline {number}"
            ),
            _ => tracing::info!("the backup at {url} starts timeline {number}"),
        }
        Ok(chain)
    }

    fn report_progress(&self, head: &SegmentHeader) {
        let timeline = &head.timeline;
        let problem = self.schedule.problems(head).or(self.auditor.error());
        let checked = self
            .schedule
            .summary(head)
            .filter(|summary| summary.is_checked);
        let first = self.schedule.of_timeline(timeline.number).next();
        self.backup.report(|status| {
            if status.phase == Phase::Failing && problem.is_none() {
                tracing::info!("the backup at {} works again", status.url);
            }
            status.phase = match (&problem, checked) {
                (Some(_), _) => Phase::Failing,
                (None, None) => Phase::Starting,
                (None, Some(_)) => Phase::Shipping,
            };
            status.error = problem;
            status.timeline = Some(timeline.number);
            status.shipped_index = Some(head.next_index - 1);
            status.last_snapshot = self.schedule.newest(head).map(|name| name.time);
            if let Some(summary) = checked {
                status.last_checked_snapshot = Some(summary.name.time);
                let names = summary
                    .uncopied
                    .iter()
                    .map(|database| database.name.clone());
                status.missing_databases = names.collect();
            }
            status.gap = match timeline.origin {
                Origin::Gap { after } => Some(Gap {
                    after,
                    before: first.map(|name| name.time),
                }),
                _ => None,
            };
        });
    }

    fn fail(&mut self, term: Term, error: &Error) -> Pause {
        let delay = self.retry_delay;
        self.retry_delay = LONGEST_RETRY.min(2 * delay);
        let phase = match error {
            // A first collision is not a failure: the segment may be an earlier leader's, or this node's own.
            Error::Exists(_) if delay == FIRST_RETRY => return Pause::None,
            Error::Refused(_) => Phase::Refused,
            _ => Phase::Failing,
        };
        if phase == Phase::Refused {
            self.refused_in = Some(term);
            self.schedule.cancel();
            self.backup.shard.backup().set_archived(LogIndex::MAX);
            // The log is retained unless the refusal is stored, since nothing else shows that the archive is another's.
            if self.owner.record_refused().is_ok() {
                self.backup.retain_log_from(LogIndex::MAX);
            }
        }
        self.backup.report(|status| {
            if status.phase != phase {
                tracing::error!("nothing is being backed up: {error}");
            }
            status.phase = phase;
            status.error = Some(error.to_string());
            status.failures += 1;
        });
        Pause::For(delay)
    }

    /// Ships the rest of the log. A single node also waits for a first base backup, without which nothing restores.
    fn finish(&mut self) -> Result<()> {
        let is_single = !self.owner.is_cluster();
        let chain = match self.chain.take() {
            Some((chain, _)) => Some(chain),
            None if is_single && self.refused_in.is_none() => self.attach()?,
            None => None,
        };
        let Some(mut chain) = chain else {
            return Ok(());
        };
        while self.backup.shard.applied_index() >= chain.head().next_index {
            match self.ship(&mut chain) {
                // The next leader has continued the chain.
                Err(Error::Exists(_) | Error::Missing(_)) if !is_single => {
                    self.backup.report(|status| status.phase = Phase::Standby);
                    return Ok(());
                }
                shipped => shipped?,
            }
            self.report_progress(chain.head());
        }
        if !is_single {
            return Ok(());
        }
        let started = clock::now();
        while self.schedule.newest(chain.head()).is_none() {
            self.schedule.advance(chain.head());
            if self.schedule.failure().is_some() || clock::since(started) > LONGEST_RETRY {
                break;
            }
            self.backup.sleep(STANDBY_TICK, None);
        }
        self.schedule.cancel();
        chain.close()
    }
}
