//! Brings a shard in line with what its replica has decided, and hands it the shard's commits.

use std::time::Duration;

use dolerite_store::{Error, Shard};

use crate::Input;

/// How things should stand. A newer one replaces an older one, whether or not that was seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WorkerTarget {
    /// Committed, and synced here.
    pub(crate) apply_through: u64,
    /// The term in which this node leads.
    pub(crate) reign: Option<u64>,
    pub(crate) is_paused: bool,
    /// Commits that are still in doubt have been so for too long.
    pub(crate) gives_up_doubts: bool,
}

/// When to take the next step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextStep {
    /// When there is news.
    Idle,
    Busy,
    /// A writer of an earlier reign has yet to let go.
    Blocked,
    Failing,
}

impl NextStep {
    /// `None` until there is news.
    pub fn delay(self) -> Option<Duration> {
        match self {
            Self::Idle => None,
            Self::Busy => Some(Duration::ZERO),
            Self::Blocked => Some(Duration::from_millis(1)),
            Self::Failing => Some(Duration::from_millis(200)),
        }
    }
}

#[derive(Default)]
pub struct ApplyWorker {
    reign: Option<u64>,
    is_paused: bool,
    is_failing: bool,
}

impl ApplyWorker {
    pub fn step(
        &mut self,
        shard: &Shard,
        orders: WorkerTarget,
        report: &mut impl FnMut(Input),
    ) -> NextStep {
        let gate = shard.leader_term();
        if self
            .reign
            .take_if(|term| Some(*term) != orders.reign)
            .is_some()
        {
            shard.stop_leading();
            report(Input::Reigning);
        }
        if orders.gives_up_doubts {
            shard.give_up_doubts(Error::NoMajority);
        }
        let mut pace = self.apply(shard, orders.apply_through, report);
        if self.reign.is_none() {
            self.reign = orders.reign.filter(|&term| shard.begin_leading(term));
            self.is_paused = false;
        }
        let Some(term) = self.reign else { return pace };

        if std::mem::replace(&mut self.is_paused, orders.is_paused) != orders.is_paused {
            shard.pause_leading(orders.is_paused);
        }
        if shard.leader_term() != gate {
            report(Input::Reigning);
        }
        let payloads = shard.next_proposals();
        if !payloads.is_empty() {
            report(Input::Proposals { term, payloads });
            pace = NextStep::Busy;
        } else if orders.is_paused && shard.is_at_rest() {
            report(Input::AtRest);
        }
        pace
    }

    fn apply(&mut self, shard: &Shard, through: u64, report: &mut impl FnMut(Input)) -> NextStep {
        if shard.commit_index() >= through && !self.is_failing {
            return NextStep::Idle;
        }
        let applied = shard.apply(through);
        // A damaged entry is this disk's fault, and the replica gets a snapshot in its place.
        let is_own_fault = |error: &Error| match error {
            Error::Damaged { .. } => shard.log().unreadable() > Some(shard.snapshot_index()),
            error => matches!(error, Error::Io { .. }),
        };
        let fault = applied.clone().err().filter(is_own_fault);
        if std::mem::replace(&mut self.is_failing, fault.is_some()) != self.is_failing {
            report(Input::ApplyFault(fault));
        }
        match applied {
            Ok(true) if shard.commit_index() >= through => NextStep::Idle,
            Ok(true) => NextStep::Busy,
            Ok(false) => NextStep::Blocked,
            Err(_) if self.is_failing => NextStep::Failing,
            Err(Error::Halted(_) | Error::Closed) => NextStep::Idle,
            Err(error) => {
                shard.halt(&format!(
                    "its data differs from the leader's: {error}; stop it, empty its data folder and \
                     start it again"
                ));
                NextStep::Idle
            }
        }
    }
}
