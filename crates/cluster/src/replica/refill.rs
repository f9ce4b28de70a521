//! Gets a replica whose log has been damaged the entries that it lost, from the leader (invariant 9).
//!
//! The replica still knows its vote, and an entry that is no earlier than any it had acknowledged. Until its log
//! reaches that far again, it votes as if its log ended with that entry, and stands for no election. So whoever is
//! elected has everything that was committed. The replica also tells the leader, which would otherwise never send
//! again what it has seen acknowledged.

use std::collections::BTreeMap;
use std::sync::Arc;

use dolerite_store::log::{EntryId, PeerProgress};
use dolerite_store::{LogIndex, Shard, Term};
use raft::eraftpb::{self, MessageType};
use raft::{ProgressState, StateRole};
use serde::{Deserialize, Serialize};

use super::consensus::Consensus;
use super::members::Members;
use super::message::is_response;
use super::old_copies::refuse_old_copy;
use super::persistence::Persistence;
use super::storage::Storage;
use crate::{MemberId, Result};

/// Travels in both directions between a follower that has lost entries and its leader.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct RefillNotice {
    /// The follower's nonce. By repeating it, the leader shows that it has heard of this loss.
    nonce: u64,
    /// The end of the sender's log.
    last_index: LogIndex,
}

/// Whether Raft's log can still be used.
#[derive(Clone, Copy, PartialEq)]
enum LogState {
    Usable,
    /// An entry that has yet to be applied cannot be read. The log takes no more, and is replaced with an empty one
    /// once the writes under way have ended.
    Unreadable,
    /// The log has been replaced. A Raft snapshot must reach this index, or it would undo applied entries.
    AwaitingSnapshot(LogIndex),
}

pub(super) struct Refill {
    shard: Arc<Shard>,
    /// The last entry that the replica may have acknowledged and lost.
    lost: Option<EntryId>,
    /// Tells this loss from earlier ones.
    nonce: u64,
    random: fastrand::Rng,
    /// The term in which the power failed, if it did. The disk may have lost its last write of that term.
    power_cut_term: Option<Term>,
    log_state: LogState,
    /// On a leader, the nonce of each follower that is being refilled.
    followers: BTreeMap<MemberId, u64>,
}

fn is_from_leader(message: &eraftpb::Message) -> bool {
    use MessageType::*;
    matches!(message.msg_type, MsgAppend | MsgHeartbeat)
}

impl Refill {
    pub fn new(shard: Arc<Shard>, mut random: fastrand::Rng) -> Self {
        let log = shard.log();
        Self {
            lost: log.lost(),
            nonce: random.u64(..),
            random,
            power_cut_term: log.may_lack_its_end().then(|| log.vote().term),
            log_state: LogState::Usable,
            followers: BTreeMap::new(),
            shard,
        }
    }

    pub fn is_under_way(&self) -> bool {
        self.lost.is_some()
    }

    pub fn is_log_unreadable(&self) -> bool {
        self.log_state == LogState::Unreadable
    }

    pub fn awaits_snapshot(&self) -> bool {
        matches!(self.log_state, LogState::AwaitingSnapshot(_))
    }

    pub fn accepts_snapshot(&self, index: LogIndex) -> bool {
        !matches!(self.log_state, LogState::AwaitingSnapshot(least) if index < least)
    }

    pub fn mark_snapshot_accepted(&mut self) {
        if self.awaits_snapshot() {
            self.log_state = LogState::Usable;
        }
    }

    /// Whether the candidate that sent `request` has everything that this replica may have lost.
    pub fn may_vote_for(&self, request: &eraftpb::Message) -> bool {
        let last = EntryId {
            term: request.log_term.into(),
            index: request.index.into(),
        };
        self.lost.is_none_or(|lost| lost <= last)
    }

    /// What an outgoing `message` must say about a loss: a follower's about its own, a leader's about the receiver's.
    pub fn notice_for(&self, raft: &Consensus, message: &eraftpb::Message) -> Option<RefillNotice> {
        let nonce = if is_from_leader(message) && raft.leading_term() == Some(message.term.into()) {
            *self.followers.get(&MemberId::from(message.to))?
        } else if is_response(message) && self.is_under_way() {
            self.nonce
        } else {
            return None;
        };
        let last_index = raft.last_index();
        Some(RefillNotice { nonce, last_index })
    }

    pub fn receive_notice(
        &mut self,
        raft: &mut Consensus,
        message: &eraftpb::Message,
        notice: Option<RefillNotice>,
    ) {
        let from = MemberId::from(message.from);
        let term = Term::from(message.term);
        let Some(RefillNotice { nonce, last_index }) = notice else {
            self.followers.remove(&from);
            return;
        };
        if is_from_leader(message) && term >= raft.term() && nonce == self.nonce {
            // The leader's log has all that was committed, and all that it may still count this replica for.
            let leaders_last = EntryId {
                term,
                index: last_index,
            };
            self.lost = self.lost.map(|lost| lost.min(leaders_last));
        } else if is_response(message)
            && raft.leading_term() == Some(term)
            && let Some(progress) = raft.raw.raft.mut_prs().get_mut(message.from)
        {
            self.followers.insert(from, nonce);
            if LogIndex::from(progress.matched) > last_index {
                progress.matched = 0;
                if progress.state != ProgressState::Snapshot {
                    progress.become_probe();
                    progress.next_idx = u64::from(last_index) + 1;
                }
            }
        }
    }

    /// Makes a leader's heartbeat safe to pass to Raft. Its commit index assumes that this replica still has all
    /// that it acknowledged, and the library panics if it does not.
    pub fn check_heartbeat(
        &mut self,
        raft: &mut Consensus,
        heartbeat: &mut eraftpb::Message,
    ) -> Result<()> {
        let term = Term::from(heartbeat.term);
        let lacks_entries = LogIndex::from(heartbeat.commit) > raft.last_index();
        if lacks_entries && term >= raft.term() && !self.is_under_way() {
            self.explain_loss(raft, term)?;
        }
        if self.is_under_way() {
            heartbeat.commit = heartbeat.commit.min(raft.committed().into());
        }
        Ok(())
    }

    /// Compares this replica with what another member has `seen` it make durable (invariant 10).
    pub fn check_seen(&mut self, raft: &mut Consensus, seen: PeerProgress) -> Result<()> {
        if seen.term > raft.term() {
            return refuse_old_copy(&self.shard);
        }
        if seen.entry <= raft.last_entry() || Some(seen.entry) <= self.lost {
            return Ok(());
        }
        self.explain_loss(raft, seen.term)
    }

    /// Another member has shown that entries are gone which this replica had by `term`. If a power cut can explain
    /// that, the replica is refilled. Otherwise it is an old copy.
    fn explain_loss(&mut self, raft: &mut Consensus, term: Term) -> Result<()> {
        let Some(power_cut_term) = self.power_cut_term.filter(|&cut| term <= cut) else {
            return refuse_old_copy(&self.shard);
        };
        tracing::warn!(
            "the disk has lost the last writes to the log of shard {}; this node gets them from the others",
            self.shard.number()
        );
        if raft.raw.raft.state != StateRole::Follower {
            raft.step_down();
        }
        self.begin(EntryId::end_of_term(power_cut_term));
        Ok(())
    }

    fn begin(&mut self, last_lost: EntryId) {
        self.lost = self.lost.max(Some(last_lost));
        self.nonce = self.random.u64(..);
        self.shard.log().set_lost(self.lost);
    }

    /// Abandons the log if an entry that the shard has yet to apply is damaged. An entry that has been applied does
    /// not matter, since a checkpoint makes it needless.
    pub fn check_log(&mut self, raft: &mut Consensus, persistence: &Persistence) {
        let is_damaged = self.log_state == LogState::Usable
            && !persistence.is_installing_snapshot()
            && self.shard.log().unreadable() > Some(self.shard.state_machine().snapshot_index());
        if is_damaged || self.is_log_unreadable() {
            self.abandon_log(raft);
        }
    }

    pub fn abandon_log(&mut self, raft: &mut Consensus) {
        self.log_state = LogState::Unreadable;
        if raft.is_leader() {
            raft.step_down();
        }
    }

    /// Replaces an unreadable log, and ends the refill once the log is whole. Raft must have nothing ready.
    pub fn advance(&mut self, raft: &mut Consensus, persistence: &Persistence, members: &Members) {
        let number = self.shard.number();
        if self.is_log_unreadable() && persistence.is_idle() {
            tracing::warn!(
                "an entry that shard {number} has yet to apply is damaged; this node gets a snapshot from the others"
            );
            self.begin(raft.last_entry());
            // An empty log makes the leader send a Raft snapshot. The shard's files stay until that has arrived.
            self.log_state = LogState::AwaitingSnapshot(persistence.apply_through());
            let membership = members.membership().map(Arc::as_ref);
            raft.restart(Storage::empty(self.shard.clone(), membership));
        }
        if let Some(lost) = self.lost
            && !persistence.is_installing_snapshot()
            && lost <= raft.entry_at(raft.synced()).unwrap_or_default()
        {
            self.lost = None;
            self.shard.log().set_lost(None);
            tracing::info!("the log of shard {number} is whole again");
        }
    }

    /// What to tell an operator while a refill is under way.
    pub fn explanation(&self) -> Option<String> {
        self.is_under_way().then(|| {
            format!(
                "its log of shard {} is damaged, and it is waiting for a leader to send what it lacks. If no \
                 other node has that, restore from a backup or see `dolerite cluster recover --help`",
                self.shard.number()
            )
        })
    }
}
