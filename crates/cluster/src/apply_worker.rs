//! Does the work on a shard that may block on pages: it applies committed entries, starts and stops accepting writes
//! as its replica wins and loses elections, and encodes a leader's commits as proposals.

use std::time::Duration;

use dolerite_store::{Error, LogIndex, Shard, Term};

use crate::Input;

/// The state that a replica wants its shard in. A newer target replaces an older one, even if that was never seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WorkerTarget {
    /// The last entry that is both committed and durable on this node.
    pub(crate) apply_through: LogIndex,
    pub(crate) leading_term: Option<Term>,
    /// A transfer of leadership is under way, so new writers must wait.
    pub(crate) is_paused: bool,
    /// The node stepped down too long ago to keep waiting for the outcome of the commits that it had proposed. They
    /// must fail with an unknown outcome.
    pub(crate) in_doubt_timed_out: bool,
}

/// When an [`ApplyWorker`] or a [`LogWriter`](crate::LogWriter) wants its next step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextStep {
    /// There is nothing to do until new work arrives.
    Idle,
    /// More work may be waiting.
    Busy,
    /// A writer from an earlier term still holds a database's write lock.
    Blocked,
    /// The disk has failed, and should be tried again later.
    Failing,
}

impl NextStep {
    /// How long to wait before the next step, or `None` to wait for new work.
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
    /// The term in which the shard has begun to lead.
    leading_term: Option<Term>,
    is_paused: bool,
    is_failing: bool,
}

impl ApplyWorker {
    /// Brings `shard` closer to `target`. What is passed to `report` must reach the replica in order.
    pub fn step(
        &mut self,
        shard: &Shard,
        target: WorkerTarget,
        report: &mut impl FnMut(Input),
    ) -> NextStep {
        let accepted_before = shard.writable_term();
        if self.leading_term.is_some() && self.leading_term != target.leading_term {
            self.leading_term = None;
            shard.state_machine().stop_leading();
            report(Input::AcceptsWritesChanged);
        }
        if target.in_doubt_timed_out {
            shard.state_machine().fail_in_doubt(Error::NoMajority);
        }
        let next = self.apply(shard, target.apply_through, report);
        if self.leading_term.is_none() {
            self.leading_term = target
                .leading_term
                .filter(|&term| shard.state_machine().begin_leading(term));
            self.is_paused = false;
        }
        let Some(term) = self.leading_term else {
            return next;
        };

        if self.is_paused != target.is_paused {
            self.is_paused = target.is_paused;
            shard.state_machine().pause_leading(target.is_paused);
        }
        if shard.writable_term() != accepted_before {
            report(Input::AcceptsWritesChanged);
        }
        let payloads = shard.state_machine().next_proposals();
        if !payloads.is_empty() {
            report(Input::Proposals { term, payloads });
            return NextStep::Busy;
        }
        if target.is_paused && shard.state_machine().is_idle() {
            report(Input::Drained);
        }
        next
    }

    fn apply(
        &mut self,
        shard: &Shard,
        through: LogIndex,
        report: &mut impl FnMut(Input),
    ) -> NextStep {
        if shard.applied_index() >= through && !self.is_failing {
            return NextStep::Idle;
        }
        let applied = shard.state_machine().apply(through);
        // An entry that cannot be read is this disk's fault, and the replica gets a Raft snapshot in its place.
        let is_disk_fault = |error: &Error| match error {
            Error::Damaged { .. } => {
                shard.log().unreadable() > Some(shard.state_machine().snapshot_index())
            }
            error => matches!(error, Error::Io { .. }),
        };
        let fault = applied.clone().err().filter(is_disk_fault);
        if self.is_failing != fault.is_some() {
            self.is_failing = fault.is_some();
            report(Input::ApplyFault(fault));
        }
        match applied {
            Ok(true) if shard.applied_index() >= through => NextStep::Idle,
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
