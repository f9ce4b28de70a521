//! Handing leadership over: refuse new writers, let those under way commit, then tell the successor to stand.

use std::cmp::Reverse;

use raft::INVALID_ID;

use super::{Condition, Replica, TICKS_PER_ELECTION};
use crate::error::refused;
use crate::{Error, Member, Membership, NodeId, Result, Role};

/// How long open transactions have to commit.
const DRAIN_TICKS: u64 = 20;
/// A successor has been heard from within this long.
const PRESENCE_TICKS: u64 = TICKS_PER_ELECTION / 2;
/// A leader minds priorities only after this long, by when a predecessor that is stopping has gone.
const SETTLING_TICKS: u64 = 5 * TICKS_PER_ELECTION;
/// Each attempt pauses writes, so one that failed is not soon made again.
const BACKOFF_TICKS: u64 = 50 * TICKS_PER_ELECTION;

#[derive(Default)]
pub(super) struct Handover {
    attempt: Option<Attempt>,
    /// Requests to answer when it ends.
    waiting: Vec<u64>,
    /// The last successor that did not take over, and when.
    failure: Option<(NodeId, u64)>,
    nudged_at: u64,
}

struct Attempt {
    to: NodeId,
    term: u64,
    began_at: u64,
    is_at_rest: bool,
    told_at: Option<u64>,
}

impl Handover {
    pub fn is_under_way(&self) -> bool {
        self.attempt.is_some()
    }

    pub fn note_rest(&mut self) {
        self.attempt
            .iter_mut()
            .for_each(|attempt| attempt.is_at_rest = true);
    }

    /// True once for each value of `now`.
    pub fn take_nudge(&mut self, now: u64) -> bool {
        std::mem::replace(&mut self.nudged_at, now) != now
    }
}

impl Replica {
    /// `choose` gives the successor, or leaves the choice to this leader.
    pub(super) fn ask_handover(
        &mut self,
        number: u64,
        choose: impl FnOnce(&Membership) -> Result<Option<&Member>>,
    ) {
        let membership = self.membership.clone().filter(|_| self.leading.is_some());
        let to =
            membership
                .ok_or(Error::NotLeader)
                .and_then(|membership| match choose(&membership)? {
                    Some(member) if member.role != Role::Voter => {
                        refused("that node is not a voter, so it cannot lead")
                    }
                    member => Ok(member.map(|member| member.id)),
                });
        let begun = match to {
            Ok(Some(to)) if to == self.settings.id => return self.reply(number, Ok(())),
            // The next leader will be asked.
            Ok(_) if self.handover.is_under_way() => Err(Error::NotLeader),
            to => to.and_then(|to| self.begin_handover(to)),
        };
        match begun {
            Ok(()) => self.handover.waiting.push(number),
            Err(error) => self.reply(number, Err(error)),
        }
    }

    pub(super) fn leave(&mut self, number: u64) {
        self.is_leaving = true;
        match self.leading.is_some() && self.begin_handover(None).is_ok() {
            true => self.handover.waiting.push(number),
            false => self.reply(number, Ok(())),
        }
    }

    pub(super) fn begin_handover(&mut self, to: Option<NodeId>) -> Result<()> {
        let to = match to {
            _ if self.handover.is_under_way() => return Ok(()),
            Some(to) => Some(to).filter(|&to| self.was_heard(to, PRESENCE_TICKS)),
            None => self.best_successor(|_| true).map(|(id, _)| id),
        };
        let absent = || Error::Unavailable("no voter that could take over can be reached".into());
        self.handover.attempt = Some(Attempt {
            to: to.ok_or_else(absent)?,
            term: self.raw.raft.term,
            began_at: self.now,
            is_at_rest: false,
            told_at: None,
        });
        Ok(())
    }

    /// Among those whose condition `is_good_enough`. With its priority, if it is fit to take over at once.
    fn best_successor(
        &self,
        is_good_enough: impl Fn(Condition) -> bool,
    ) -> Option<(NodeId, Option<u32>)> {
        let raft = &self.raw.raft;
        let others = self
            .membership
            .as_ref()?
            .voters()
            .filter(|one| one.id != raft.id);
        let present = others.filter(|voter| self.was_heard(voter.id, PRESENCE_TICKS));
        let ranked = present.filter_map(|voter| {
            let progress = raft.prs().get(voter.id)?;
            let condition = self.conditions.get(&voter.id).copied();
            let condition = condition.filter(|&it| is_good_enough(it))?;
            let has_failed = (self.handover.failure)
                .is_some_and(|(id, at)| id == voter.id && self.now < at + BACKOFF_TICKS);
            let is_close = self.is_following(progress) && !progress.ins.full();
            let is_fit =
                is_close && !has_failed && !condition.is_failing && !self.rooms.is_full(voter.id);
            let fitness = (is_fit, !condition.has_damage, !condition.is_slow());
            let priority = is_fit.then_some(voter.priority);
            Some((fitness, priority, progress.matched, Reverse(voter.id)))
        });
        (ranked.max()).map(|(_, priority, _, Reverse(id))| (id, priority))
    }

    pub(super) fn advance_handover(&mut self) {
        let (now, leading) = (self.now, self.leading_term());
        let (is_failing, is_left_behind) = (self.fault().is_some(), self.is_left_behind());
        let Some(attempt) = &mut self.handover.attempt else {
            return self.consider_handover();
        };
        let raft = &self.raw.raft;
        let is_overdue = now > attempt.told_at.unwrap_or(attempt.began_at) + 2 * DRAIN_TICKS;
        let has_succeeded = match attempt.told_at {
            _ if leading != Some(attempt.term) => match raft.leader_id {
                INVALID_ID if !is_overdue => return,
                leader => leader == attempt.to,
            },
            Some(_) if raft.lead_transferee.is_some() => return,
            Some(_) => false,
            None => {
                // Commits under way cannot finish on a disk that fails.
                if attempt.is_at_rest && !self.reads.has_writers()
                    || is_failing
                    || is_left_behind
                    || now >= attempt.began_at + DRAIN_TICKS
                {
                    attempt.told_at = Some(now);
                    self.raw.transfer_leader(attempt.to);
                }
                return;
            }
        };
        self.handover.failure = (!has_succeeded).then_some((attempt.to, now));
        self.handover.attempt = None;
        let failed = || Error::Unavailable("the chosen node did not take over in time".into());
        for number in std::mem::take(&mut self.handover.waiting) {
            self.reply(number, has_succeeded.then_some(()).ok_or_else(failed));
        }
        if is_failing && self.leading.is_some() {
            self.step_down();
        }
    }

    /// The followers have committed what this leader's disk has long been hanging on. It can apply none
    /// of that, yet its heartbeats would keep it leader.
    fn is_left_behind(&self) -> bool {
        let log = &self.raw.raft.raft_log;
        log.committed > log.persisted && self.persisting.is_stalled(self.now)
    }

    fn consider_handover(&mut self) {
        let Some((_, since)) = self.leading else {
            return;
        };
        if self.fault().is_some() || self.is_left_behind() {
            if self.begin_handover(None).is_err() {
                self.step_down();
            }
            return self.advance_handover();
        }
        if !self.handover.take_nudge(self.now) {
            return;
        }
        let (own, sync_ticks) = (self.condition(), self.persisting.sync_times.at_best());
        if let Some((to, Some(_))) = self.best_successor(|other| own.yields_to(other, sync_ticks)) {
            let why = if own.has_damage {
                "it has damaged pages"
            } else {
                "its disk is slow"
            };
            tracing::warn!(
                "this node hands shard {} over, since {why}",
                self.shard.number()
            );
            let _ = self.begin_handover(Some(to));
            return;
        }
        if self.now < since + SETTLING_TICKS {
            return;
        }
        let may_retry =
            (self.handover.failure).is_none_or(|(_, at)| self.now >= at + BACKOFF_TICKS);
        if let Some(to) = self.roomier_voter().filter(|_| may_retry) {
            tracing::warn!(
                "this node hands shard {} over, since its disk is full",
                self.shard.number()
            );
            let _ = self.begin_handover(Some(to));
            return;
        }
        let own = self
            .membership
            .as_ref()
            .and_then(|all| all.member(self.settings.id));
        let own_priority = own.map(|member| member.priority);
        if let Some((to, _)) = self
            .best_successor(Condition::is_sound)
            .filter(|(_, best)| *best > own_priority)
        {
            let _ = self.begin_handover(Some(to));
        }
    }
}
