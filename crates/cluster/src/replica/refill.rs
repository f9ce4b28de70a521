//! A replica whose log has been damaged gets what it lacks from the leader (invariant 9).
//!
//! It still knows its vote, and an entry that was no earlier than any it had acknowledged. It votes as if its log
//! ended with that entry, and stands for no election, until its log does reach that far. So whoever is elected has
//! all that was committed. The leader is told, since it would otherwise never send those entries again.

use std::collections::BTreeMap;

use dolerite_store::log::{EntryId, Log};
use raft::eraftpb::{self, MessageType};
use raft::{ProgressState, StateRole};

use super::message::Refilling;
use super::storage::Storage;
use super::{Replica, new_raft};
use crate::NodeId;

pub(super) struct Refill {
    /// As [`Log::lost`].
    lost: Option<EntryId>,
    /// Tells this loss from earlier ones in messages.
    nonce: u64,
    /// The term in which the power failed, if it did. The disk may have lost the last write of that one.
    unsure_term: Option<u64>,
    /// Raft's log has an entry that cannot be read. It takes no more, and is replaced once its writes have ended.
    pub must_start_over: bool,
    /// While Raft has been given an empty log: the least index at which a snapshot takes back nothing applied.
    snapshot_from: Option<u64>,
    /// The leader's: the nonce of each follower that is being refilled.
    followers: BTreeMap<NodeId, u64>,
}

impl Refill {
    pub fn new(log: &Log, nonce: u64) -> Self {
        Self {
            lost: log.lost(),
            nonce,
            unsure_term: log.may_lack_its_end().then(|| log.vote().term),
            must_start_over: false,
            snapshot_from: None,
            followers: BTreeMap::new(),
        }
    }

    pub fn is_under_way(&self) -> bool {
        self.lost.is_some()
    }

    pub fn awaits_snapshot(&self) -> bool {
        self.snapshot_from.is_some()
    }

    pub fn takes_snapshot(&self, index: u64) -> bool {
        self.snapshot_from <= Some(index)
    }

    pub fn note_snapshot(&mut self) {
        self.snapshot_from = None;
    }

    /// Whether `entry` is among those that it knows it may have lost.
    pub fn allows_for(&self, entry: EntryId) -> bool {
        Some(entry) <= self.lost
    }

    /// Whether a candidate whose log ends with `last` has all that this replica may have lost.
    pub fn may_vote_for(&self, last: EntryId) -> bool {
        self.lost <= Some(last)
    }
}

fn is_answer(message: &eraftpb::Message) -> bool {
    use MessageType::*;
    matches!(message.msg_type, MsgAppendResponse | MsgHeartbeatResponse)
}

fn is_from_leader(message: &eraftpb::Message) -> bool {
    use MessageType::*;
    matches!(message.msg_type, MsgAppend | MsgHeartbeat)
}

impl Replica {
    /// What `message` is to say about a loss: a follower's about its own, a leader's about its receiver's.
    pub(super) fn refilling_for(&self, message: &eraftpb::Message) -> Option<Refilling> {
        let refill = &self.refill;
        let nonce = match is_from_leader(message) && Some(message.term) == self.leading_term() {
            true => *refill.followers.get(&message.to)?,
            false => (is_answer(message) && refill.is_under_way()).then_some(refill.nonce)?,
        };
        let last_index = self.raw.raft.raft_log.last_index();
        Some(Refilling { nonce, last_index })
    }

    pub(super) fn hear_of_refill(&mut self, message: &eraftpb::Message, news: Option<Refilling>) {
        let is_to_leader = is_answer(message) && Some(message.term) == self.leading_term();
        let (refill, raft) = (&mut self.refill, &mut self.raw.raft);
        let Some(Refilling { nonce, last_index }) = news else {
            refill.followers.remove(&message.from);
            return;
        };
        if is_from_leader(message) && message.term >= raft.term && nonce == refill.nonce {
            // The leader has all that was committed, or that it may yet count this replica for.
            let (term, index) = (message.term, last_index);
            refill.lost = refill.lost.min(Some(EntryId { term, index }));
        } else if is_to_leader && let Some(progress) = raft.mut_prs().get_mut(message.from) {
            refill.followers.insert(message.from, nonce);
            if progress.matched > last_index {
                progress.matched = 0;
                if progress.state != ProgressState::Snapshot {
                    progress.become_probe();
                    progress.next_idx = last_index + 1;
                }
            }
        }
    }

    /// A heartbeat's commit index is for a log with all that this replica has acknowledged. Returns whether Raft
    /// may have the heartbeat.
    pub(super) fn admits_heartbeat(&mut self, heartbeat: &mut eraftpb::Message) -> bool {
        let (term, log) = (self.raw.raft.term, &self.raw.raft.raft_log);
        let (committed, is_short) = (log.committed, heartbeat.commit > log.last_index());
        let is_news = is_short && heartbeat.term >= term && !self.refill.is_under_way();
        if is_news && !self.make_up_for_loss(heartbeat.term) {
            return false;
        }
        if self.refill.is_under_way() {
            heartbeat.commit = heartbeat.commit.min(committed);
        }
        true
    }

    /// Another member has shown that entries are gone, which this replica had by `term`. A power cut in that term
    /// may explain it. Otherwise the replica halts, and this returns false.
    pub(super) fn make_up_for_loss(&mut self, term: u64) -> bool {
        let Some(unsure) = self.refill.unsure_term.filter(|&unsure| term <= unsure) else {
            self.halt_as_old_copy();
            return false;
        };
        tracing::warn!(
            "the disk has lost the last writes to the log of shard {}; this node gets them from the others",
            self.shard.number()
        );
        if self.raw.raft.state != StateRole::Follower {
            self.step_down();
        }
        self.begin_refill(EntryId::end_of_term(unsure));
        true
    }

    fn begin_refill(&mut self, last: EntryId) {
        self.refill.lost = self.refill.lost.max(Some(last));
        self.refill.nonce = self.random.u64(..);
        self.shard.log().set_lost(self.refill.lost);
    }

    /// A checkpoint makes a damaged entry needless, but not one that the shard has yet to apply.
    pub(super) fn look_for_unreadable_entry(&mut self) {
        self.refill.must_start_over |= !self.refill.awaits_snapshot()
            && !self.persisting.has_snapshot()
            && self.shard.log().unreadable() > Some(self.shard.snapshot_index());
        if self.refill.must_start_over && self.leading.is_some() {
            self.step_down();
        }
    }

    /// Call it when Raft has nothing ready.
    pub(super) fn advance_refill(&mut self) {
        if self.refill.must_start_over && self.persisting.is_idle() {
            self.start_over();
        }
        let Some(lost) = self.refill.lost.filter(|_| !self.persisting.has_snapshot()) else {
            return;
        };
        let log = &self.raw.raft.raft_log;
        let index = log.persisted.min(self.raw.store().last_written());
        if (log.term(index)).is_ok_and(|term| lost <= EntryId { term, index }) {
            self.refill.lost = None;
            self.shard.log().set_lost(None);
            tracing::info!("the log of shard {} is whole again", self.shard.number());
        }
    }

    /// Has Raft go on with an empty log, so that the leader sends a snapshot. The files stay until that has come.
    fn start_over(&mut self) {
        self.refill.must_start_over = false;
        tracing::warn!(
            "an entry that shard {} has yet to apply is damaged; this node gets a snapshot from the others",
            self.shard.number()
        );
        self.step_down();
        let log = &self.raw.raft.raft_log;
        let (term, index) = (log.last_term(), log.last_index());
        self.begin_refill(EntryId { term, index });
        self.refill.snapshot_from = Some(self.persisting.handed_through);
        let storage = Storage::empty(self.shard.clone(), self.membership.as_deref());
        self.raw = new_raft(self.settings.id, storage, 0).expect("it started with this roster");
    }

    /// For operators.
    pub(super) fn refill_notice(&self) -> Option<String> {
        self.refill.is_under_way().then(|| {
            format!(
                "its log of shard {} is damaged, and it is waiting for a leader to send what it lacks. If no \
                 other node has that, restore from a backup or see `dolerite cluster recover --help`",
                self.shard.number()
            )
        })
    }
}
