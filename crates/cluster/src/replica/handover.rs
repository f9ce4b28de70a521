//! Transfers leadership without failing any write: the leader refuses new writers, lets those under way commit, and
//! then tells its successor to stand for election.

use std::cmp::Reverse;

use dolerite_store::{Shard, Term};

use super::consensus::Consensus;
use super::health::Health;
use super::members::Members;
use super::{Output, TICKS_PER_ELECTION};
use crate::{Error, Member, MemberId, Result};

/// How long open transactions have to commit.
const DRAIN_TICKS: u64 = 20;
/// A successor must have been heard from within this long.
const CONTACT_TICKS: u64 = TICKS_PER_ELECTION / 2;
/// A new leader ignores priorities for this long, so that it does not hand back to a predecessor that is stopping.
const GRACE_TICKS: u64 = 5 * TICKS_PER_ELECTION;
/// Each attempt pauses writes, so a successor that failed to take over is not tried again for this long.
const BACKOFF_TICKS: u64 = 50 * TICKS_PER_ELECTION;

#[derive(Default)]
pub(super) struct Handover {
    attempt: Option<Attempt>,
    /// The requests to answer when the attempt ends.
    waiting: Vec<u64>,
    /// The last successor that did not take over, and the tick at which it may be tried again.
    failed: Option<(MemberId, u64)>,
}

struct Attempt {
    to: MemberId,
    term: Term,
    began_at: u64,
    is_drained: bool,
    /// When Raft was told to transfer leadership.
    transferred_at: Option<u64>,
}

/// A voter that could take over. The fields are in order of importance, and the greatest candidate is the best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    /// The voter can take over at once.
    is_ready: bool,
    is_undamaged: bool,
    is_fast: bool,
    /// A priority counts only if the voter is ready.
    priority: Option<u32>,
    matched: u64,
    id: Reverse<MemberId>,
}

/// Whether a leader's commits can finish before it hands over.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Commits {
    CanFinish,
    /// A write that made no entry is waiting for a read index, even if the shard has drained.
    AwaitReadIndex,
    /// The disk fails or hangs, so there is no point in waiting.
    Stuck,
}

impl Handover {
    pub fn is_under_way(&self) -> bool {
        self.attempt.is_some()
    }

    pub fn mark_drained(&mut self) {
        if let Some(attempt) = &mut self.attempt {
            attempt.is_drained = true;
        }
    }

    /// Has `request` answered when the attempt under way ends.
    pub fn answer_when_done(&mut self, request: u64) {
        self.waiting.push(request);
    }

    /// Begins a handover to `to`, or else to the best candidate, unless one is under way.
    pub fn begin(
        &mut self,
        raft: &Consensus,
        members: &Members,
        to: Option<MemberId>,
    ) -> Result<()> {
        if self.is_under_way() {
            return Ok(());
        }
        let to = match to {
            Some(to) => members
                .was_heard_within(CONTACT_TICKS, to, raft.now())
                .then_some(to),
            None => self
                .best_candidate(raft, members, |_| true)
                .map(|best| best.id.0),
        };
        let absent = || Error::Unavailable("no voter that could take over can be reached".into());
        self.attempt = Some(Attempt {
            to: to.ok_or_else(absent)?,
            term: raft.term(),
            began_at: raft.now(),
            is_drained: false,
            transferred_at: None,
        });
        Ok(())
    }

    fn best_candidate(
        &self,
        raft: &Consensus,
        members: &Members,
        is_healthy_enough: impl Fn(Health) -> bool,
    ) -> Option<Candidate> {
        let candidate = |voter: &Member| {
            let progress = raft.progress(voter.id)?;
            let health = members
                .health_of(voter.id)
                .filter(|&it| is_healthy_enough(it))?;
            let is_ready = raft.is_replicating(progress)
                && !progress.ins.full()
                && self.recently_failed(raft.now()) != Some(voter.id)
                && !health.is_failing
                && !members.is_full(voter.id);
            Some(Candidate {
                is_ready,
                is_undamaged: !health.has_damage,
                is_fast: !health.is_slow(),
                priority: is_ready.then_some(voter.priority),
                matched: progress.matched,
                id: Reverse(voter.id),
            })
        };
        let is_up = |voter: &&Member| members.was_heard_within(CONTACT_TICKS, voter.id, raft.now());
        members
            .other_voters()
            .filter(is_up)
            .filter_map(candidate)
            .max()
    }

    fn recently_failed(&self, now: u64) -> Option<MemberId> {
        let (successor, retry_at) = self.failed?;
        (now < retry_at).then_some(successor)
    }

    /// A voter that should lead in place of this replica, because of its disk, its free space or its priority.
    pub fn better_leader(
        &self,
        raft: &Consensus,
        members: &Members,
        shard: &Shard,
        own: Health,
        best_sync_ticks: u64,
    ) -> Option<MemberId> {
        let warn =
            |why| tracing::warn!("this node hands shard {} over, since {why}", shard.number());
        let is_healthier = |other| own.should_yield_to(other, best_sync_ticks);
        if let Some(best) = self.best_candidate(raft, members, is_healthier)
            && best.is_ready
        {
            warn(if own.has_damage {
                "it has damaged pages"
            } else {
                "its disk is slow"
            });
            return Some(best.id.0);
        }
        if raft.ticks_since_elected() < GRACE_TICKS {
            return None;
        }
        if let Some(roomier) = members.roomier_voter(shard)
            && self.recently_failed(raft.now()).is_none()
        {
            warn("its disk is full");
            return Some(roomier);
        }
        let best = self.best_candidate(raft, members, Health::is_good)?;
        (best.priority > members.own().map(|own| own.priority)).then_some(best.id.0)
    }

    /// Takes the attempt under way as far as it can go. Returns whether it has ended, however it went.
    pub fn advance(
        &mut self,
        raft: &mut Consensus,
        commits: Commits,
        outputs: &mut Vec<Output>,
    ) -> bool {
        let Some(attempt) = &mut self.attempt else {
            return false;
        };
        let Some(has_succeeded) = attempt.advance(raft, commits) else {
            return false;
        };
        let failure = || Error::Unavailable("the chosen node did not take over in time".into());
        let outcome = if has_succeeded {
            Ok(())
        } else {
            Err(failure())
        };
        self.failed = (!has_succeeded).then_some((attempt.to, raft.now() + BACKOFF_TICKS));
        self.attempt = None;
        let reply = |request| Output::Reply(request, outcome.clone());
        outputs.extend(self.waiting.drain(..).map(reply));
        true
    }
}

impl Attempt {
    /// Returns whether the successor has taken over, or `None` while that is still open.
    fn advance(&mut self, raft: &mut Consensus, commits: Commits) -> Option<bool> {
        let now = raft.now();
        if raft.leading_term() != Some(self.term) {
            let is_overdue = now > self.transferred_at.unwrap_or(self.began_at) + 2 * DRAIN_TICKS;
            return match raft.leader() {
                None if !is_overdue => None,
                leader => Some(leader == Some(self.to)),
            };
        }
        if self.transferred_at.is_some() {
            // Raft abandons a transfer after one election timeout.
            return (!raft.is_transferring_leadership()).then_some(false);
        }
        let has_drained = self.is_drained && commits == Commits::CanFinish;
        if has_drained || commits == Commits::Stuck || now >= self.began_at + DRAIN_TICKS {
            self.transferred_at = Some(now);
            raft.raw.transfer_leader(self.to.into());
        }
        None
    }
}
