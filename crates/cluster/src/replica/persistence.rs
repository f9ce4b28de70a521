//! Turns what Raft has ready into writes to the log, and holds back each message until the writes that it depends
//! on are durable (invariant 1 of the crate).

use std::collections::VecDeque;

use dolerite_store::log::Vote;
use dolerite_store::{LogIndex, ReceivedRaftSnapshot, Shard, Term};
use raft::ReadState;
use raft::eraftpb::{self, MessageType};

use super::TICKS_PER_ELECTION;
use super::consensus::Consensus;
use super::health::SyncTimes;
use super::message::from_raft;
use crate::LogWrite;

/// A write or a read that takes longer than this shows that the disk hangs.
const STALL_TICKS: u64 = 5 * TICKS_PER_ELECTION;
/// How many messages may wait for one write. Further ones are dropped, which Raft tolerates.
const MAX_HELD: usize = 1024;

#[derive(Default)]
pub(super) struct Persistence {
    /// The newest vote and commit index that the log writer has been given.
    submitted_vote: Vote,
    submitted_commit: LogIndex,
    /// The term and the commit index that a restart would find.
    synced_term: Term,
    synced_commit: LogIndex,
    /// The last entry that the apply worker may apply.
    apply_through: LogIndex,
    pending: VecDeque<PendingWrite>,
    /// When each read of old entries that is under way was submitted. They end in this order.
    reads: VecDeque<u64>,
    /// The messages that may be sent now.
    released: VecDeque<eraftpb::Message>,
    /// A Raft snapshot that Raft has accepted, and that the next write will install.
    accepted_snapshot: Option<ReceivedRaftSnapshot>,
    sync_times: SyncTimes,
    /// The last attempt to write has failed. The log writer keeps trying.
    is_failing: bool,
    should_save_commit: bool,
    /// An empty write is due, to measure whether a slow disk has recovered.
    should_probe: bool,
    heartbeat_answered_at: u64,
}

struct PendingWrite {
    number: u64,
    /// The last of Raft's `Ready`s that is durable once this write is.
    ready: u64,
    term: Term,
    committed: LogIndex,
    submitted_at: u64,
    snapshot_index: Option<LogIndex>,
    /// The messages that may be sent once this write is durable.
    held: Vec<eraftpb::Message>,
}

/// The parts of Raft's `Ready` that the replica has yet to act on.
pub(super) struct Ready {
    pub write: Option<LogWrite>,
    pub read_states: Vec<ReadState>,
    pub committed: Vec<eraftpb::Entry>,
}

impl Persistence {
    pub fn new(shard: &Shard) -> Self {
        let log = shard.log();
        Self {
            submitted_vote: log.vote(),
            submitted_commit: log.committed().max(shard.applied_index()),
            synced_term: log.vote().term,
            synced_commit: log.committed(),
            apply_through: shard.applied_index(),
            ..Self::default()
        }
    }

    pub fn synced_term(&self) -> Term {
        self.synced_term
    }

    pub fn synced_commit(&self) -> LogIndex {
        self.synced_commit
    }

    pub fn apply_through(&self) -> LogIndex {
        self.apply_through
    }

    pub fn is_idle(&self) -> bool {
        self.accepted_snapshot.is_none() && self.pending.is_empty()
    }

    pub fn is_stalled(&self, now: u64) -> bool {
        let oldest = self.pending.front();
        oldest.is_some_and(|write| now > write.submitted_at + STALL_TICKS)
    }

    pub fn is_installing_snapshot(&self) -> bool {
        let has_snapshot = |write: &PendingWrite| write.snapshot_index.is_some();
        self.accepted_snapshot.is_some() || self.pending.iter().any(has_snapshot)
    }

    pub fn begin_read(&mut self, now: u64) {
        self.reads.push_back(now);
    }

    pub fn end_read(&mut self) {
        self.reads.pop_front();
    }

    /// How long a read has hung, or 0 if none has. No sync can be faster, since it would wait behind that read.
    fn hung_read_ticks(&self, now: u64) -> u64 {
        let ticks = self.reads.front().map(|submitted_at| now - submitted_at);
        ticks.filter(|&ticks| ticks > STALL_TICKS).unwrap_or(0)
    }

    pub fn best_sync_ticks(&self, now: u64) -> u64 {
        self.sync_times.best().max(self.hung_read_ticks(now))
    }

    pub fn worst_sync_ticks(&self, now: u64) -> u64 {
        let submitted_at = self.pending.front().map(|oldest| oldest.submitted_at);
        let worst = self.sync_times.worst(submitted_at, now);
        worst.max(self.hung_read_ticks(now))
    }

    /// Asks for the commit index to be written even if no entries come, which normally carry it to disk. Otherwise
    /// a node that restarts without a majority would serve local reads that go back in time.
    pub fn save_commit_soon(&mut self) {
        self.should_save_commit = true;
    }

    /// While nothing is being written, saves the commit index and tests whether a slow disk has recovered.
    pub fn use_idle_disk(&mut self, now: u64) {
        if self.is_idle() {
            self.should_save_commit = true;
            self.should_probe = self.sync_times.is_probe_due(now);
        }
    }

    fn wants_empty_write(&self, raft: &Consensus) -> bool {
        let has_unsaved_commit =
            self.should_save_commit && raft.committed() > self.submitted_commit;
        (has_unsaved_commit || self.should_probe) && !self.is_failing
    }

    pub fn accept_snapshot(&mut self, snapshot: ReceivedRaftSnapshot) {
        self.accepted_snapshot = Some(snapshot);
    }

    /// Takes what Raft has ready, if anything. Send [`Persistence::next_message`]'s messages afterwards.
    pub fn take_ready(&mut self, raft: &mut Consensus) -> Option<Ready> {
        if !raft.raw.has_ready() && !self.wants_empty_write(raft) {
            return None;
        }
        let mut ready = raft.raw.ready();
        let number = ready.number();
        let write = self.prepare_write(raft, &mut ready);

        let is_term_synced = self.synced_term == raft.term();
        for message in ready.take_messages() {
            self.release_or_hold(message, is_term_synced, raft.now());
        }
        for message in ready.take_persisted_messages() {
            // These two say nothing about the sender's log or vote, so a slow disk need not delay them.
            let needs_only_term = matches!(
                message.msg_type,
                MessageType::MsgHeartbeatResponse | MessageType::MsgReadIndex
            );
            self.release_or_hold(message, is_term_synced && needs_only_term, raft.now());
        }
        let rest = Ready {
            write,
            read_states: ready.take_read_states(),
            committed: ready.take_committed_entries(),
        };
        raft.raw.advance_append_async(ready);
        match self.pending.back_mut() {
            Some(last) => last.ready = number,
            None => raft.raw.on_persist_ready(number),
        }
        Some(rest)
    }

    fn prepare_write(&mut self, raft: &mut Consensus, ready: &mut raft::Ready) -> Option<LogWrite> {
        let vote = Vote {
            term: raft.term(),
            candidate: raft.raw.raft.vote,
        };
        let mut write = LogWrite {
            number: ready.number(),
            vote: (vote != self.submitted_vote).then_some(vote),
            snapshot: None,
            entries: ready.take_entries().into_iter().map(from_raft).collect(),
            committed: raft.committed(),
        };
        let storage = raft.raw.mut_store();
        if !ready.snapshot().is_empty() {
            let snapshot = self.accepted_snapshot.take();
            let snapshot = snapshot.expect("Raft has only the snapshots that it was offered");
            storage.restart_after(snapshot.position().index, snapshot.position().term);
            write.snapshot = Some(snapshot);
        }
        storage.append(write.number, &write.entries);
        let is_empty = write.vote.is_none() && write.snapshot.is_none() && write.entries.is_empty();
        if is_empty && !self.wants_empty_write(raft) {
            return None;
        }
        self.submitted_vote = vote;
        self.submitted_commit = write.committed;
        self.should_save_commit = false;
        self.should_probe = false;
        self.pending.push_back(PendingWrite {
            number: write.number,
            ready: write.number,
            term: vote.term,
            committed: write.committed,
            submitted_at: raft.now(),
            snapshot_index: write.snapshot.as_ref().map(|one| one.position().index),
            held: Vec::new(),
        });
        Some(write)
    }

    fn release_or_hold(&mut self, message: eraftpb::Message, may_leave_now: bool, now: u64) {
        // The leader sends a heartbeat for every read, and answers each response with entries. A replica that
        // cannot write those responds only once a tick.
        let is_stuck = self.is_failing || self.is_stalled(now);
        if is_stuck && message.msg_type == MessageType::MsgHeartbeatResponse {
            if self.heartbeat_answered_at == now {
                return;
            }
            self.heartbeat_answered_at = now;
        }
        match self.pending.back_mut().filter(|_| !may_leave_now) {
            Some(last) if last.held.len() >= MAX_HELD => {}
            Some(last) => last.held.push(message),
            None => self.released.push_back(message),
        }
    }

    /// The next message that no longer waits for the disk.
    pub fn next_message(&mut self) -> Option<eraftpb::Message> {
        use MessageType::*;
        let message = self.released.pop_front()?;
        // A pre-vote names a term that nobody has entered yet.
        let is_pre_vote = matches!(
            message.msg_type,
            MsgRequestPreVote | MsgRequestPreVoteResponse
        );
        assert!(
            is_pre_vote || Term::from(message.term) <= self.synced_term,
            "invariant 1"
        );
        Some(message)
    }

    /// Records that all writes up to `number` are durable. Send [`Persistence::next_message`]'s messages afterwards.
    pub fn complete(&mut self, raft: &mut Consensus, number: u64) {
        self.is_failing = false;
        raft.raw.mut_store().mark_synced(number);
        // Installing a Raft snapshot takes long on any disk, so it says nothing about this one.
        if let Some(oldest) = self.pending.front()
            && oldest.snapshot_index.is_none()
        {
            self.sync_times.record(oldest.submitted_at, raft.now());
        }
        while let Some(write) = self.pending.pop_front_if(|write| write.number <= number) {
            self.synced_term = write.term;
            self.synced_commit = write.committed;
            raft.raw.on_persist_ready(write.ready);
            if let Some(index) = write.snapshot_index {
                self.allow_apply(raft, index);
            }
            self.released.extend(write.held);
        }
    }

    pub fn record_failure(&mut self, now: u64) {
        self.is_failing = true;
        self.sync_times.record_failure(now);
    }

    /// Lets the apply worker go as far as `index`. Raft counts those entries as applied from now on.
    pub fn allow_apply(&mut self, raft: &mut Consensus, index: LogIndex) {
        self.apply_through = index;
        raft.raw.advance_apply_to(index.into());
    }
}
