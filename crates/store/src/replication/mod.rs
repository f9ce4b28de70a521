//! A shard whose log is written by a cluster. The store knows nothing of elections or messages: it is told
//! when it leads and how far the log is committed, and hands out payloads to propose.

mod applier;
mod incoming;
mod reign;
mod waiting;

use std::cmp::Ordering;
use std::task::Waker;

use bytes::Bytes;

use crate::entry::{Payload, term_of};
use crate::log::EntryKind;
use crate::{
    Error, LogIndex, MembershipEntry, Receipt, RequestId, Result, Sequential, Shard, Term,
};
pub(crate) use applier::Applier;
pub(crate) use waiting::Replication;
pub use waiting::{ReadRound, RequestWatch};

pub(crate) struct Applying {
    pub membership: Option<MembershipEntry>,
    /// Why no manifest may be written: the one on disk may be ahead of memory, or the shard is discarded.
    pub failed_install: Option<Error>,
}

impl Applying {
    pub fn new(membership: Option<MembershipEntry>) -> Self {
        Self {
            membership,
            failed_install: None,
        }
    }

    pub fn check_may_record(&self) -> Result<()> {
        self.failed_install.clone().map_or(Ok(()), Err)
    }
}

/// What sessions ask.
impl Shard {
    /// The term in which this node takes writes now. A single node always does, in term 0.
    #[inline]
    pub fn leader_term(&self) -> Option<Term> {
        self.shared.replication.check_is_leader().ok()
    }

    /// Fails once the node has halted.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.shared.replication.check_running()
    }

    /// In a cluster, succeeds once this node has applied all that was acknowledged anywhere before the call.
    /// It waits through elections.
    #[inline]
    pub fn catch_up(&self) -> Option<Receipt> {
        let replication = &self.shared.replication;
        replication.is_on().then(|| replication.next_read())
    }

    /// Succeeds after the next entry is applied. Take it before looking at what it may change.
    pub fn next_apply(&self) -> Receipt {
        self.shared.replication.next_apply()
    }

    /// Makes an id for a write that is about to be sent to the leader of `term`.
    pub fn watch_request(&self, term: Term) -> RequestWatch {
        RequestWatch::new(&self.shared, term)
    }

    /// An id for a write that is to commit in `term` or not at all, and that nobody watches for.
    pub fn new_request_id(&self, term: Term) -> RequestId {
        self.shared.new_request_id(term)
    }

    /// Whether the write with this id has committed, as it would after the entry `after`. `None` if the log
    /// cannot tell, or not yet.
    pub fn outcome_of(&self, request: RequestId, after: LogIndex) -> Option<bool> {
        let log = &self.shared.log;
        for index in after.up_to(self.commit_index()).map(|before| before + 1) {
            match log.term(index)?.cmp(&term_of(request)) {
                Ordering::Less => {}
                Ordering::Greater if index < log.indexes().start => return None,
                Ordering::Greater => return Some(false),
                Ordering::Equal => {
                    let entry = log.read(index).ok()?;
                    if entry.kind == EntryKind::Changes
                        && Payload::decode(&entry.payload)
                            .ok()?
                            .requests
                            .contains(&request)
                    {
                        return Some(true);
                    }
                }
            }
        }
        None
    }
}

/// What the cluster does.
impl Shard {
    /// Refuses writes until a reign begins. `read_prompt` is woken when reads wait for a read index.
    pub fn replicate(&self, read_prompt: Waker) {
        self.log_whole_files();
        self.shared.replication.turn_on(read_prompt);
    }

    pub fn membership(&self) -> Option<MembershipEntry> {
        self.shared.applying.lock().membership.clone()
    }

    /// Applies entries up to `committed`, which are synced here, for a short while. Returns false if it has
    /// to wait for a writer of an earlier reign. After an I/O error it can be tried again.
    pub fn apply(&self, committed: LogIndex) -> Result<bool> {
        self.applier.lock().apply(committed)
    }

    /// Returns false until an entry of `term` has been applied (invariant 9).
    pub fn begin_leading(&self, term: Term) -> bool {
        self.applier.lock().begin_leading(term)
    }

    /// While paused, only writers that have the tip already can commit.
    pub fn pause_leading(&self, is_paused: bool) {
        self.applier.lock().pause_leading(is_paused);
    }

    /// Whether nobody is writing, all that was written is applied, and no writer has yet to join a round.
    pub fn is_at_rest(&self) -> bool {
        let databases = self.databases();
        databases.iter().all(|one| one.is_at_rest())
            && self.applier.lock().is_at_rest()
            && !self.shared.replication.has_confirmations()
    }

    /// Discards every tip. What was proposed whole is in doubt until later entries show its fate.
    pub fn stop_leading(&self) {
        self.applier.lock().stop_leading();
    }

    /// Tells those whose commits are in doubt that the outcome is unknown.
    pub fn give_up_doubts(&self, cause: Error) {
        self.applier.lock().give_up_doubts(cause);
    }

    /// The payloads of the reign's next entries, which are packed. They must be proposed in order, and none after one is not.
    pub fn next_proposals(&self) -> Vec<Bytes> {
        self.applier.lock().next_proposals()
    }

    /// Those who wait for a read index. Unless `is_due`, only if one of them has asked.
    pub fn take_read_round(&self, is_due: bool) -> Option<ReadRound> {
        self.shared.replication.take_round(&self.shared, is_due)
    }

    /// While there is an `obstacle` to applying entries, reads that need them fail with it.
    pub fn set_obstacle(&self, obstacle: Option<Error>) {
        self.shared.replication.set_obstacle(obstacle);
    }

    /// Fails everything from now on, local reads included.
    pub fn halt(&self, reason: &str) {
        if self.check().is_ok() {
            tracing::error!("this node has stopped serving: {reason}");
        }
        self.stop_replicating(Error::Halted(reason.into()));
    }

    pub(crate) fn stop_replicating(&self, reason: Error) {
        self.shared.replication.stop(reason.clone());
        self.stop_leading();
        self.give_up_doubts(reason);
    }

    /// A snapshot taken now would be followed by the entries after this one.
    pub fn snapshot_index(&self) -> LogIndex {
        self.shared.unpublished_from.get() - 1
    }
}
