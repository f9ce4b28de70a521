//! Takes what Raft has ready, and holds back each message until the disk bears it out (invariant 1).

use std::collections::VecDeque;

use dolerite_store::log::Vote;
use dolerite_store::{ReceivedSnapshot, Shard};
use raft::eraftpb::{self, EntryType, MessageType};

use super::condition::SyncTimes;
use super::message::from_raft;
use super::storage::conf_state;
use super::{Output, RaftMessage, Replica, TICKS_PER_ELECTION};
use crate::{LogWrite, Membership, NodeId};

/// A job that takes longer shows a disk that hangs.
const STALL_TICKS: u64 = 5 * TICKS_PER_ELECTION;
/// Messages that wait for one job. Any message may be lost, so more are dropped.
const MAX_HELD: usize = 1024;

pub(super) struct Persisting {
    /// The newest that has been given to the writer.
    vote: Vote,
    pub synced_term: u64,
    marked_commit: u64,
    /// The commit index that a restart would find.
    pub synced_commit: u64,
    heartbeat_answered_at: u64,
    is_mark_due: bool,
    is_probe_due: bool,
    pub sync_times: SyncTimes,
    /// One that Raft has accepted, and will ask to have installed.
    accepted_snapshot: Option<ReceivedSnapshot>,
    jobs: VecDeque<Pending>,
    /// The last entry that the worker may apply.
    pub handed_through: u64,
}

struct Pending {
    job: u64,
    /// The last of Raft's `Ready`s that is durable with it.
    ready: u64,
    term: u64,
    committed: u64,
    given_at: u64,
    snapshot_index: Option<u64>,
    messages: Vec<eraftpb::Message>,
}

impl Persisting {
    pub fn new(shard: &Shard) -> Self {
        let log = shard.log();
        Self {
            vote: log.vote(),
            synced_term: log.vote().term,
            marked_commit: log.committed().max(shard.commit_index()),
            synced_commit: log.committed(),
            heartbeat_answered_at: 0,
            is_mark_due: false,
            is_probe_due: false,
            sync_times: SyncTimes::default(),
            accepted_snapshot: None,
            jobs: VecDeque::new(),
            handed_through: shard.commit_index(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.accepted_snapshot.is_none() && self.jobs.is_empty()
    }

    pub fn is_stalled(&self, now: u64) -> bool {
        (self.jobs.front()).is_some_and(|oldest| now > oldest.given_at + STALL_TICKS)
    }

    pub fn sync_ticks(&self, now: u64) -> u64 {
        let given_at = self.jobs.front().map(|oldest| oldest.given_at);
        self.sync_times.at_worst(given_at, now)
    }

    pub fn has_snapshot(&self) -> bool {
        self.accepted_snapshot.is_some() || self.jobs.iter().any(|job| job.snapshot_index.is_some())
    }

    /// The commit index goes to disk with entries. When none come it needs a write of its own, or a restart
    /// without a majority would serve local reads that go back in time.
    pub fn mark_soon(&mut self) {
        self.is_mark_due = true;
    }

    pub fn probe_if_due(&mut self, now: u64) {
        self.is_probe_due = self.sync_times.is_probe_due(now);
    }
}

/// These say nothing about the sender's log or vote, so a slow disk need not delay them.
fn needs_only_the_term(message: &eraftpb::Message) -> bool {
    use MessageType::*;
    matches!(message.msg_type, MsgHeartbeatResponse | MsgReadIndex)
}

impl Replica {
    pub(super) fn is_mark_wanted(&self) -> bool {
        let persisting = &self.persisting;
        let is_behind = self.raw.raft.raft_log.committed > persisting.marked_commit;
        (persisting.is_mark_due && is_behind || persisting.is_probe_due)
            && self.write_fault.is_none()
    }

    pub(super) fn take_ready(&mut self) {
        let mut ready = self.raw.ready();
        let (number, state) = (ready.number(), self.raw.raft.hard_state());
        let vote = Vote {
            term: state.term,
            candidate: state.vote,
        };
        let mut job = LogWrite {
            number,
            vote: (std::mem::replace(&mut self.persisting.vote, vote) != vote).then_some(vote),
            snapshot: None,
            entries: ready.take_entries().into_iter().map(from_raft).collect(),
            committed: state.commit,
        };
        if !ready.snapshot().is_empty() {
            job.snapshot = Some(self.begin_install());
        }
        self.raw.mut_store().append(number, &job.entries);
        let has_work = job.vote.is_some() || job.snapshot.is_some() || !job.entries.is_empty();
        if has_work || self.is_mark_wanted() {
            let persisting = &mut self.persisting;
            (persisting.marked_commit, persisting.is_mark_due) = (state.commit, false);
            persisting.is_probe_due = false;
            persisting.jobs.push_back(Pending {
                job: number,
                ready: number,
                term: state.term,
                committed: state.commit,
                given_at: self.now,
                snapshot_index: job.snapshot.as_ref().map(|one| one.position().index),
                messages: Vec::new(),
            });
            self.outputs.push(Output::Write(job));
        }

        let is_term_synced = self.persisting.synced_term == state.term;
        for message in ready.take_messages() {
            self.send_or_hold(message, is_term_synced);
        }
        for message in ready.take_persisted_messages() {
            let is_free = is_term_synced && needs_only_the_term(&message);
            self.send_or_hold(message, is_free);
        }
        let (read_states, committed) = (ready.take_read_states(), ready.take_committed_entries());
        self.raw.advance_append_async(ready);
        match self.persisting.jobs.back_mut() {
            Some(last) => last.ready = number,
            None => self.raw.on_persist_ready(number),
        }
        self.take_read_states(&read_states);
        self.take_committed(&committed);
    }

    fn send_or_hold(&mut self, message: eraftpb::Message, is_free: bool) {
        // The leader answers each of these with entries that this node cannot take, and there is one for
        // every read.
        let is_stuck = self.write_fault.is_some() || self.persisting.is_stalled(self.now);
        if is_stuck
            && message.msg_type == MessageType::MsgHeartbeatResponse
            && std::mem::replace(&mut self.persisting.heartbeat_answered_at, self.now) == self.now
        {
            return;
        }
        match self.persisting.jobs.back_mut().filter(|_| !is_free) {
            Some(last) if last.messages.len() >= MAX_HELD => {}
            Some(last) => last.messages.push(message),
            None => self.send(message),
        }
    }

    fn send(&mut self, message: eraftpb::Message) {
        let (to, term) = (message.to, message.term);
        let output = match message.msg_type {
            MessageType::MsgSnapshot => Some(Output::SendSnapshot { to, term }),
            _ => {
                let refilling = self.refilling_for(&message);
                RaftMessage::from_raft(message, self.founded_at()).map(|mut message| {
                    (message.condition, message.refilling) = (self.condition(), refilling);
                    message.seen = self.peers.of(to).map(Into::into);
                    // A read index request may be another member's.
                    if message.from == self.settings.id {
                        message.position = self.position();
                    }
                    Output::Send(message)
                })
            }
        };
        self.outputs.extend(output);
    }

    pub(super) fn note_written(&mut self, job: u64) {
        self.set_faults(None, self.apply_fault.clone());
        self.raw.mut_store().note_written(job);
        // Installing a snapshot takes long on any disk.
        let oldest = self.persisting.jobs.front();
        if let Some(oldest) = oldest.filter(|one| one.snapshot_index.is_none()) {
            self.persisting.sync_times.note(oldest.given_at, self.now);
        }
        while let Some(done) = self.persisting.jobs.pop_front_if(|one| one.job <= job) {
            (self.persisting.synced_term, self.persisting.synced_commit) =
                (done.term, done.committed);
            self.raw.on_persist_ready(done.ready);
            if let Some(index) = done.snapshot_index {
                self.hand_through(index);
            }
            done.messages
                .into_iter()
                .for_each(|message| self.send(message));
        }
    }

    fn hand_through(&mut self, index: u64) {
        self.persisting.handed_through = index;
        self.raw.advance_apply_to(index);
    }

    fn take_committed(&mut self, entries: &[eraftpb::Entry]) {
        if self.refill.must_start_over {
            return;
        }
        let memberships = entries
            .iter()
            .filter(|entry| entry.entry_type != EntryType::EntryNormal);
        for index in memberships.map(|entry| entry.index) {
            let entry = self
                .raw
                .store()
                .read(index, true)
                .map_err(crate::Error::from);
            match entry.and_then(|entry| Membership::decode(&entry.payload)) {
                Ok(membership) => self.adopt_membership(index, membership),
                Err(_) if self.shard.log().unreadable() >= Some(index) => {
                    self.refill.must_start_over = true;
                    return self.step_down();
                }
                Err(error) => return self.shard.halt(&error.to_string()),
            }
        }
        if let Some(last) = entries.last() {
            self.hand_through(last.index);
        }
    }

    pub(super) fn offer_snapshot(&mut self, from: NodeId, term: u64, snapshot: ReceivedSnapshot) {
        let position = snapshot.position();
        let membership =
            (position.membership.as_ref()).map(|known| Membership::decode(&known.payload));
        let is_welcome =
            !self.persisting.has_snapshot() && self.refill.takes_snapshot(position.index);
        let Some(Ok(membership)) = membership.filter(|_| is_welcome) else {
            return;
        };
        let mut message = eraftpb::Message {
            msg_type: MessageType::MsgSnapshot,
            from,
            to: self.settings.id,
            term,
            ..Default::default()
        };
        let metadata = message.mut_snapshot().mut_metadata();
        (metadata.index, metadata.term) = (position.index, position.term);
        metadata.set_conf_state(conf_state(&membership));
        self.receive(message);
        if self.raw.snap().is_some() {
            let index = position.membership.as_ref().map_or(0, |known| known.index);
            self.set_membership(index, membership);
            self.refill.note_snapshot();
            self.persisting.accepted_snapshot = Some(snapshot);
        }
    }

    fn begin_install(&mut self) -> ReceivedSnapshot {
        let snapshot = self.persisting.accepted_snapshot.take();
        let snapshot = snapshot.expect("Raft has only the snapshots that it was offered");
        let position = snapshot.position();
        self.raw
            .mut_store()
            .restart_after(position.index, position.term);
        snapshot
    }
}
