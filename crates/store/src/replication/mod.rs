//! A shard as Raft's replicated state machine.
//!
//! The store knows nothing of elections or messages. It is told when it leads and how far the log is committed, and
//! it hands out the payloads to propose.

mod applier;
mod follower;
mod leadership;
mod waiters;

use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};

use crate::checkpoint::Checkpointer;
use crate::database_list::DatabaseList;
use crate::raft_snapshot::Install;
use crate::shard::Shared;
use crate::{
    Error, LogIndex, MembershipEntry, RaftSnapshot, RaftSnapshotReceiver, ReceivedRaftSnapshot,
    Result, Term,
};
use applier::Applier;
pub(crate) use follower::ReplicatedCommit;
use leadership::Proposer;
pub use waiters::{ReadRound, RequestWatch};
pub(crate) use waiters::{Replication, find_request};

/// What a manifest takes from the applied entries besides the databases.
pub(crate) struct Applying {
    pub membership: Option<MembershipEntry>,
    /// Why no manifest may be written: the one on disk may be ahead of memory, or the shard is discarded.
    pub manifest_refusal: Option<Error>,
}

impl Applying {
    pub fn check_may_write_manifest(&self) -> Result<()> {
        self.manifest_refusal.clone().map_or(Ok(()), Err)
    }
}

/// The interface through which Raft drives a shard.
pub struct StateMachine {
    shared: Arc<Shared>,
    database_list: Arc<DatabaseList>,
    /// The checkpointer is locked before the applier, and the applier before `Shared::applying`.
    checkpointer: Arc<Mutex<Checkpointer>>,
    applier: Mutex<Applier>,
}

impl StateMachine {
    /// Continues after the entries that recovery has `replayed`, and applies those that are known to be committed.
    pub(crate) fn recover(
        shared: &Arc<Shared>,
        database_list: &Arc<DatabaseList>,
        checkpointer: Arc<Mutex<Checkpointer>>,
        replayed: Range<LogIndex>,
    ) -> Result<Self> {
        Ok(Self {
            applier: Mutex::new(Applier::recover(
                shared.clone(),
                database_list.clone(),
                replayed,
            )?),
            shared: shared.clone(),
            database_list: database_list.clone(),
            checkpointer,
        })
    }

    /// Hands the log over to Raft. Writes are refused until [`StateMachine::begin_leading`], and `read_waker` is woken
    /// whenever reads wait for a read index.
    pub fn enable(&self, read_waker: Waker) {
        self.shared.backup.log_whole_files();
        self.shared.replication.enable(read_waker);
    }

    /// Makes the thread of [`crate::Shard::start_with`] call its work soon.
    pub fn wake(&self) {
        self.shared.commit_queue.request();
    }

    /// The newest membership entry that has been applied.
    pub fn membership(&self) -> Option<MembershipEntry> {
        self.shared.applying.lock().membership.clone()
    }

    /// Applies a few megabytes of the entries up to `committed`, which are synced here. Returns false if it has to
    /// wait for a writer of an earlier term. After an I/O error it can be tried again.
    pub fn apply(&self, committed: LogIndex) -> Result<bool> {
        self.applier.lock().apply(committed)
    }

    /// While entries cannot be applied, reads that need them fail with `error`. `None` ends that.
    pub fn set_apply_error(&self, error: Option<Error>) {
        self.shared.replication.set_apply_error(error);
    }

    /// Takes those who wait for a read index. Unless `is_due`, it does so only if one of them has asked.
    pub fn take_read_round(&self, is_due: bool) -> Option<ReadRound> {
        self.shared.replication.take_round(&self.shared, is_due)
    }

    /// Starts taking writes. Returns false until an entry of `term` has been applied (invariant 9).
    pub fn begin_leading(&self, term: Term) -> bool {
        self.applier.lock().begin_leading(term)
    }

    /// While leading is paused, only writers that have begun already can commit.
    pub fn pause_leading(&self, is_paused: bool) {
        self.applier.lock().pause_leading(is_paused);
    }

    /// Returns the compressed payloads of the leader's next entries. They must be proposed in order, and once one is
    /// refused, no later one may be proposed (invariant 9).
    pub fn next_proposals(&self) -> Vec<Bytes> {
        let mut applier = self.applier.lock();
        let leadership = applier.leadership();
        leadership.map_or_else(Vec::new, |it| it.next_proposals(&self.shared))
    }

    /// Whether nobody is writing, all that was written is applied, and no writer has yet to join a read round.
    pub fn is_idle(&self) -> bool {
        let is_idle = |leadership: &mut Proposer| leadership.is_idle(&self.shared);
        self.are_databases_idle()
            && self.applier.lock().leadership().is_none_or(is_idle)
            && !self.shared.replication.has_confirmations()
    }

    fn are_databases_idle(&self) -> bool {
        self.database_list
            .all()
            .iter()
            .all(|database| database.is_idle())
    }

    /// Discards every tip. A commit that was proposed whole is in doubt until later entries show its outcome.
    pub fn stop_leading(&self) {
        self.applier.lock().stop_leading();
    }

    /// Fails the commits that are in doubt with [`Error::OutcomeUnknown`].
    pub fn fail_in_doubt(&self, cause: Error) {
        self.applier.lock().fail_in_doubt(cause);
    }

    /// The index of a Raft snapshot that is taken now. The entries after it would follow the snapshot.
    pub fn snapshot_index(&self) -> LogIndex {
        self.shared.unpublished_from.get() - 1
    }

    /// Takes a Raft snapshot, which keeps the log from being purged until it is dropped.
    pub fn snapshot(&self) -> RaftSnapshot {
        RaftSnapshot::take(self.shared.clone(), &self.database_list)
    }

    pub fn receive_snapshot(&self) -> RaftSnapshotReceiver {
        RaftSnapshotReceiver::new(self.shared.clone())
    }

    /// Returns the Raft snapshot of a shard that has never had an entry. Installing it clears this shard.
    pub fn empty_snapshot(&self) -> ReceivedRaftSnapshot {
        ReceivedRaftSnapshot::empty(self.shared.clone())
    }

    /// Replaces the databases and the log, to which nobody may append meanwhile. Returns false if it has to wait for
    /// a writer of an earlier term. After an error it can be tried again, unless the shard has halted.
    pub fn install_snapshot(&self, snapshot: &mut ReceivedRaftSnapshot) -> Result<bool> {
        let replication = &self.shared.replication;
        replication.check_running()?;
        let mut checkpointer = self.checkpointer.lock();
        let mut applier = self.applier.lock();
        applier.stop_leading();
        if !self.are_databases_idle() {
            return Ok(false);
        }
        applier.release_databases();
        checkpointer.forget_targets();
        let install = Install::prepare(&self.shared, &self.database_list, snapshot)?;

        let mut applying = self.shared.applying.lock();
        if let Err(error) = install.persist() {
            applying.manifest_refusal = Some(error.clone());
            drop((applying, applier));
            let reason = format!("it cannot install a snapshot, so restart it: {error}");
            self.halt(&reason);
            return Err(error);
        }
        install.publish();
        let position = snapshot.position();
        applying.membership = position.membership.clone();
        applier.skip_to(position.index, position.term);
        drop(applying);
        // The entries that would have shown these outcomes have been skipped.
        applier.fail_in_doubt(Error::NoMajority);
        replication.fail_requests(Error::NoMajority);
        replication.notify_applied(position.index, position.term, &[]);
        Ok(true)
    }

    pub(crate) fn halt(&self, reason: &str) {
        if self.shared.replication.check_running().is_ok() {
            tracing::error!("this node has stopped serving: {reason}");
        }
        self.stop(Error::Halted(reason.into()));
    }

    pub(crate) fn stop(&self, reason: Error) {
        self.shared.replication.stop(reason.clone());
        self.stop_leading();
        self.fail_in_doubt(reason);
    }

    /// Keeps entries from being applied until the guard is dropped.
    pub(crate) fn pause_applying(&self) -> MutexGuard<'_, impl Sized> {
        self.applier.lock()
    }
}
