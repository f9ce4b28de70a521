//! The thread that writes the archive: while this node leads, it ships the log and has snapshots made.
//!
//! After any failure it forgets where it was and asks the archive again. So a request whose outcome is
//! unknown, a restart and a new leader are all one case.

mod chain;
mod chores;
mod snapshots;
mod task;
mod watch;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use futures_lite::future;

use crate::backup::ReadClusterId;
use crate::claim::{Claim, Claimant, Identity, end_of, gap_after};
use crate::format::{Origin, SegmentHeader};
use crate::takeover::Takeover;
use crate::{Backup, Error, Gap, Phase, Result, Time};
use chain::{Chain, Shipped};
use snapshots::Snapshots;
use watch::{Finding, Watch};

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// How long after an entry a follower looks whether it has come to lead. Every reign begins with one.
const STANDBY_TICK: Duration = Duration::from_millis(100);
/// A follower asks how far the archive has come after this much log, so that it can let go of that.
const STANDBY_LOG_SIZE: u64 = 64 << 20;

const TAKEOVER_CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct Shipper {
    backup: Arc<Backup>,
    identity: Identity,
    cluster_id: Option<ReadClusterId>,
    takeover: Takeover,
    /// Where the archive ends, if that is known, and the term in which it was found out.
    chain: Option<(Chain, u64)>,
    known_segment: u64,
    snapshots: Snapshots,
    watch: Watch,
    /// The last moment that this node has seen in the archive while it led.
    shipped_to: Option<Time>,
    /// A timeline that has lost a segment, and how far it is whole.
    broken_timeline: Option<(u64, Time)>,
    is_store_prepared: bool,
    refused_in: Option<u64>,
    retry_delay: Duration,
    log_written_at_last_look: u64,
    index_at_last_look: u64,
    next_takeover_check: Instant,
}

enum Pause {
    None,
    For(Duration),
    /// Until there is more in the log than this entry, or at most that long.
    AfterIndex(u64, Duration),
}

impl Shipper {
    pub fn new(
        backup: Arc<Backup>,
        identity: Identity,
        takeover: Takeover,
        cluster_id: Option<ReadClusterId>,
    ) -> Self {
        Self {
            takeover,
            snapshots: Snapshots::new(backup.clone()),
            watch: Watch::new(backup.clone()),
            shipped_to: None,
            broken_timeline: None,
            is_store_prepared: false,
            backup,
            identity,
            cluster_id,
            chain: None,
            known_segment: 0,
            refused_in: None,
            retry_delay: FIRST_RETRY,
            log_written_at_last_look: 0,
            index_at_last_look: 0,
            next_takeover_check: Instant::now(),
        }
    }

    pub fn run(mut self) {
        while !self.backup.is_stopping.load(SeqCst) {
            let pause = match self.backup.shard.leader_term() {
                None => self.stand_by(),
                Some(term) if self.refused_in == Some(term) => Pause::For(LONGEST_RETRY),
                Some(term) => self
                    .step(term)
                    .unwrap_or_else(|error| self.fail(term, &error)),
            };
            self.pause(pause);
        }
        if let Err(error) = self.finish() {
            tracing::warn!("cannot finish the backup: {error}");
        }
        self.backup
            .report(|_| self.backup.has_stopped.store(true, SeqCst));
    }

    fn pause(&self, pause: Pause) {
        let Backup {
            shard,
            wake,
            bucket,
            ..
        } = &*self.backup;
        let (index, longest) = match pause {
            Pause::None => return,
            Pause::For(time) => (None, time),
            Pause::AfterIndex(index, longest) => (Some(index), longest),
        };
        let more_log = async {
            let applied = shard.next_apply();
            let has_more = index.is_some_and(|index| shard.commit_index() > index);
            if !has_more && (index.is_none() || applied.durable().await.is_err()) {
                future::pending::<()>().await;
            }
        };
        let woken = future::or(wake.notified(), more_log);
        let _ = (bucket.runtime()).block_on(async { tokio::time::timeout(longest, woken).await });
    }

    fn stand_by(&mut self) -> Pause {
        let backup = self.backup.clone();
        // A reign also pauses, and ends with the shard. The chain stays for `finish`, until a later term begins.
        let term = backup.shard.log().term(backup.shard.commit_index());
        self.chain.take_if(|(_, found_in)| Some(*found_in) < term);
        // The next leader changes all that these know.
        self.snapshots.forget();
        self.watch = Watch::new(backup.clone());
        (self.shipped_to, self.broken_timeline) = (None, None);
        backup.report(|status| {
            (status.phase, status.error) = (Phase::Standby, None);
            (status.last_checked_snapshot, status.missing_databases) = (None, Vec::new());
        });
        if let Err(error) = self.ship_without_reign(backup.hurried_to.swap(0, SeqCst)) {
            tracing::debug!("cannot ship the log ahead of a snapshot: {error}");
        }
        self.spend_takeover_if_owner();
        let written = backup.shard.log().written();
        if written - self.log_written_at_last_look >= STANDBY_LOG_SIZE {
            self.log_written_at_last_look = written;
            // If the archive does not answer, the log is kept, as the leader keeps it.
            if let Ok(Some(head)) = self.find_head() {
                backup.follow(&head);
            }
        }
        let index = backup.shard.commit_index();
        match std::mem::replace(&mut self.index_at_last_look, index) == index
            && self.chain.is_none()
        {
            true => Pause::AfterIndex(index, LONGEST_RETRY / 10),
            false => Pause::For(STANDBY_TICK),
        }
    }

    /// A follower spends its takeover once its leader has the archive, so that it cannot use it when elected later.
    fn spend_takeover_if_owner(&mut self) {
        if !self.takeover.is_allowed() || Instant::now() < self.next_takeover_check {
            return;
        }
        self.next_takeover_check = Instant::now() + TAKEOVER_CHECK_INTERVAL;
        if let (Some(owner), Ok(Some(head))) = (self.owner(), self.find_head())
            && head.owner == owner
            && matches!(self.claimant(owner).claim(&head), Ok(Claim::GoOn))
        {
            self.takeover.spend();
        }
    }

    /// For a leader that needs a snapshot's receiver before it can reign. By invariant 2 any node may go on with
    /// the chain, but a new timeline is left to one that reigns.
    fn ship_without_reign(&mut self, last_index: u64) -> Result<()> {
        if last_index <= self.backup.shard.archived() {
            return Ok(());
        }
        let (Some(head), Some(owner)) = (self.find_head()?, self.owner()) else {
            return Ok(());
        };
        if head.owner == owner && matches!(self.claimant(owner).claim(&head)?, Claim::GoOn) {
            let mut chain = Chain::go_on(self.backup.clone(), head, owner)?;
            while chain.head().next_index <= last_index
                && matches!(chain.ship()?, Shipped::Entries { .. })
            {}
        }
        Ok(())
    }

    fn find_head(&mut self) -> Result<Option<SegmentHeader>> {
        let snapshots = self.snapshots.refresh()?;
        let hint = snapshots.last().map_or(0, |newest| newest.first_segment);
        let head = self.backup.bucket.head(self.known_segment.max(hint))?;
        self.known_segment = head.as_ref().map_or(0, |head| head.number);
        Ok(head)
    }

    fn step(&mut self, term: u64) -> Result<Pause> {
        let backup = self.backup.clone();
        let attached = self.chain.take().filter(|(_, found_in)| *found_in == term);
        let mut chain = match attached {
            Some((chain, _)) => chain,
            None => match self.attach()? {
                Some(chain) => chain,
                None => return Ok(Pause::For(FIRST_RETRY)),
            },
        };
        let is_urgent = self.snapshots.is_waiting_for_log(chain.head())
            || backup.hurried_to.load(SeqCst) >= chain.head().next_index;
        let due_in = backup
            .options
            .interval
            .saturating_sub(chain.since_last_segment());
        let is_behind = backup.shard.commit_index() >= chain.head().next_index;
        let pause = match is_behind {
            true if !due_in.is_zero() && !is_urgent && !chain.is_far_behind() => {
                Pause::For(due_in.min(self.snapshots.next_look()))
            }
            true => self.ship(&mut chain).map(|()| Pause::None)?,
            false => {
                chain.release_buffers();
                Pause::AfterIndex(chain.head().next_index - 1, self.snapshots.next_look())
            }
        };
        self.known_segment = chain.head().number;
        self.shipped_to = Some(end_of(chain.head()));
        self.snapshots.advance(chain.head());
        self.look_for_losses(chain.head())?;
        self.report_progress(&chain);
        self.chain = Some((chain, term));
        self.retry_delay = FIRST_RETRY;
        Ok(pause)
    }

    fn look_for_losses(&mut self, head: &SegmentHeader) -> Result<()> {
        match self.watch.advance(head, self.snapshots.newest(head)) {
            None => {}
            Some(Finding::Whole(standing)) => {
                self.snapshots.note_standing(standing);
                self.snapshots.advance(head);
            }
            Some(Finding::SnapshotLost(problem)) => self.snapshots.note_loss(&problem),
            // Asking the archive again also shows whether another server has taken it over.
            Some(Finding::LogLost { object, after }) => {
                self.broken_timeline = Some((head.timeline.number, after));
                let error = Error::Missing(object);
                self.snapshots.note_loss(&error.to_string());
                return Err(error);
            }
        }
        Ok(())
    }

    fn ship(&mut self, chain: &mut Chain) -> Result<()> {
        match chain.ship()? {
            Shipped::Entries { raw_size } => self.snapshots.note_log(raw_size),
            Shipped::Nothing => {
                let origin = gap_after(chain.head());
                *chain = self.begin_timeline(Some(chain.head()), origin)?;
            }
        }
        Ok(())
    }

    fn owner(&self) -> Option<u64> {
        self.cluster_id
            .as_ref()
            .map_or(Some(self.identity.owner), |id| id(&self.backup.shard))
    }

    fn claimant(&self, owner: u64) -> Claimant<'_> {
        Claimant {
            shard: &self.backup.shard,
            url: self.backup.bucket.url(),
            identity: Identity {
                owner,
                ..self.identity
            },
            is_in_cluster: self.cluster_id.is_some(),
            takeover: &self.takeover,
        }
    }

    /// `None` if it is too soon to tell.
    fn attach(&mut self) -> Result<Option<Chain>> {
        let (head, Some(owner)) = (self.find_head()?, self.owner()) else {
            return Ok(None);
        };
        self.identity.owner = owner;
        if head.is_none() || self.broken_timeline.is_some() || !self.is_store_prepared {
            self.backup.bucket.prepare_to_write()?;
            self.backup.lock_folder(self.cluster_id.is_some());
            self.is_store_prepared = true;
        }
        let chain = match head {
            None => {
                if self.shipped_to.is_some() {
                    let url = self.backup.bucket.url();
                    self.snapshots.note_loss(&format!("{url} has been emptied"));
                }
                let origin = (self.shipped_to).map_or(Origin::New, |after| Origin::Gap { after });
                self.begin_timeline(None, origin)?
            }
            Some(head) => match (self.claimant(owner).claim(&head)?, self.broken_timeline) {
                (Claim::GoOn, Some((timeline, after))) if timeline == head.timeline.number => {
                    self.begin_timeline(Some(&head), Origin::Gap { after })?
                }
                (Claim::GoOn, _) => Chain::go_on(self.backup.clone(), head, owner)?,
                (Claim::NewTimeline(origin), _) => self.begin_timeline(Some(&head), origin)?,
                (Claim::Wait, _) => return Ok(None),
            },
        };
        (self.watch, self.broken_timeline) = (Watch::new(self.backup.clone()), None);
        // Both allow one timeline to be started, and no second.
        self.takeover.spend();
        if self.identity.restored.take().is_some() | std::mem::take(&mut self.identity.was_refused)
        {
            self.identity.write(&self.backup.data)?;
        }
        Ok(Some(chain))
    }

    fn begin_timeline(&mut self, head: Option<&SegmentHeader>, origin: Origin) -> Result<Chain> {
        self.snapshots.cancel();
        self.watch = Watch::new(self.backup.clone());
        let chain = Chain::begin(self.backup.clone(), head, origin, self.identity.owner)?;
        let (url, number) = (self.backup.bucket.url(), chain.head().timeline.number);
        match origin {
            Origin::Gap { after } => tracing::warn!(
                "the backup at {url} has a gap after {after}, since the log could not be shipped or \
                 was lost; it goes on with a new snapshot, in timeline {number}"
            ),
            _ => tracing::info!("the backup at {url} starts timeline {number}"),
        }
        Ok(chain)
    }

    fn report_progress(&self, chain: &Chain) {
        let (head, timeline) = (chain.head(), &chain.head().timeline);
        let trouble = self.snapshots.trouble(head).or(self.watch.trouble());
        let checked = self.snapshots.standing(head).filter(|one| one.is_checked);
        let mut times = self
            .snapshots
            .of_timeline(timeline.number)
            .map(|one| one.time);
        let first = times.next();
        self.backup.report(|status| {
            if status.phase == Phase::Failing && trouble.is_none() {
                tracing::info!("the backup at {} works again", status.url);
            }
            status.phase = match (&trouble, checked) {
                (Some(_), _) => Phase::Failing,
                (None, None) => Phase::Starting,
                (None, Some(_)) => Phase::Shipping,
            };
            status.error = trouble;
            status.timeline = Some(timeline.number);
            status.shipped_index = Some(head.next_index - 1);
            status.last_snapshot = times.last().or(first);
            if let Some(snapshot) = checked {
                status.last_checked_snapshot = Some(snapshot.name.time);
                let names = snapshot.uncopied.iter().map(|one| one.name.clone());
                status.missing_databases = names.collect();
            }
            status.gap = match timeline.origin {
                Origin::Gap { after } => Some(Gap {
                    after,
                    before: first,
                }),
                _ => None,
            };
        });
    }

    fn fail(&mut self, term: u64, error: &Error) -> Pause {
        let delay = self.retry_delay;
        self.retry_delay = LONGEST_RETRY.min(2 * delay);
        let phase = match error {
            // Not a failure yet: the segment may be an earlier leader's, or this node's own.
            Error::Exists(_) if delay == FIRST_RETRY => return Pause::None,
            Error::Refused(_) => Phase::Refused,
            _ => Phase::Failing,
        };
        if phase == Phase::Refused {
            self.refused_in = Some(term);
            self.snapshots.cancel();
            self.identity.was_refused = true;
            self.backup.shard.set_archived(u64::MAX);
            // The log is this folder's only other proof of what it is.
            if self.identity.write(&self.backup.data).is_ok() {
                self.backup.need_from(u64::MAX);
            }
        }
        self.backup.report(|status| {
            if status.phase != phase {
                tracing::error!("nothing is being backed up: {error}");
            }
            (status.phase, status.error) = (phase, Some(error.to_string()));
            status.failures += 1;
        });
        Pause::For(delay)
    }

    /// Ships the rest. A first snapshot is waited for, since without it nothing could be restored.
    fn finish(&mut self) -> Result<()> {
        let is_single = self.cluster_id.is_none();
        let mut chain = match self.chain.take() {
            Some((chain, _)) => chain,
            None if is_single && self.refused_in.is_none() => match self.attach()? {
                Some(chain) => chain,
                None => return Ok(()),
            },
            _ => return Ok(()),
        };
        while self.backup.shard.commit_index() >= chain.head().next_index {
            match self.ship(&mut chain) {
                // The next leader has gone on.
                Err(Error::Exists(_) | Error::Missing(_)) if !is_single => {
                    self.backup.report(|status| status.phase = Phase::Standby);
                    return Ok(());
                }
                shipped => shipped?,
            }
            self.report_progress(&chain);
        }
        if !is_single {
            return Ok(());
        }
        let started = Instant::now();
        while self.snapshots.newest(chain.head()).is_none() {
            self.snapshots.advance(chain.head());
            if self.snapshots.failure().is_some() || started.elapsed() > LONGEST_RETRY {
                break;
            }
            self.pause(Pause::For(STANDBY_TICK));
        }
        self.snapshots.cancel();
        chain.close()
    }
}
