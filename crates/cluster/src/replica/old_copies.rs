//! Tells an old copy of a member's folder from the member (invariant 10).
//!
//! Each replica says how far its disk has come, and the others keep that in their watermarks and repeat it to the
//! replica. The replica does the comparing, since only it can tell a late message from a loss. An old copy has also
//! forgotten its votes, so unlike a damaged log it cannot be refilled. It has to join as a new member.

use dolerite_store::log::{EntryId, Reached};
use raft::eraftpb::{self, MessageType};
use serde::{Deserialize, Serialize};

use super::Replica;
use crate::NodeId;

const OLD_COPY: &str = "it lacks votes or entries that it once acknowledged, as an old copy of a data folder \
                        does; stop it, empty its data folder and start it again";

/// A [`Reached`] as it is sent: the term, and the entry's term and index.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Position(u64, u64, u64);

impl From<Reached> for Position {
    fn from(Reached { term, entry }: Reached) -> Self {
        Self(term, entry.term, entry.index)
    }
}

impl Position {
    /// `None` if a watermark could not hold it.
    fn checked(self) -> Option<Reached> {
        let Self(own_term, term, index) = self;
        (own_term.max(term).max(index) < dolerite_store::COUNT_LIMIT).then_some(Reached {
            term: own_term,
            entry: EntryId { term, index },
        })
    }
}

impl Replica {
    /// What a restart would find at least.
    pub(super) fn position(&self) -> Position {
        let log = &self.raw.raft.raft_log;
        let index = (log.committed.min(log.persisted)).min(self.raw.store().last_written());
        // Raft gives term 0 for an entry that it does not have.
        let is_sure = |term: &u64| *term > 0 && !self.persisting.has_snapshot();
        let entry = (log.term(index).ok().filter(is_sure)).map(|term| EntryId { term, index });
        Position::from(Reached {
            term: self.persisting.synced_term,
            entry: entry.unwrap_or_default(),
        })
    }

    /// Call it at the start, and whenever the roster changes.
    pub(super) fn track_voters(&mut self) {
        if let Some(membership) = &self.membership {
            let others = membership.voters().map(|voter| voter.id);
            let others = others.filter(|&id| id != self.settings.id);
            self.peers.track(membership.founded_at, others);
        }
    }

    /// Takes what `from` says of itself, and what it has `seen` of this replica. Returns false if that halts it.
    pub(super) fn compare_positions(
        &mut self,
        (from, founded_at): (NodeId, u64),
        theirs: Position,
        seen: Option<Position>,
    ) -> bool {
        if founded_at < self.founded_at() {
            return true;
        }
        if let Some(theirs) = theirs.checked()
            && founded_at == self.peers.founded_at()
        {
            self.peers.note(from, theirs);
        }
        let Some(seen) = seen.and_then(Position::checked) else {
            return true;
        };
        let raft = &self.raw.raft;
        if seen.term > raft.term {
            self.halt_as_old_copy();
            return false;
        }
        let log = &raft.raft_log;
        let (term, index) = (log.last_term(), log.last_index());
        seen.entry <= EntryId { term, index }
            || self.refill.allows_for(seen.entry)
            || self.make_up_for_loss(seen.term)
    }

    /// The watermark remembers it, since whoever has noticed may be down at the next start.
    pub(super) fn halt_as_old_copy(&self) {
        let log = self.shard.log();
        log.set_lost(Some(EntryId::NEVER));
        if let Err(error) = log.sync_watermark() {
            tracing::warn!("cannot record that this folder is an old copy: {error}");
        }
        self.shard.halt(OLD_COPY);
    }

    pub(super) fn halt_if_known_as_old_copy(&self) {
        if self.shard.log().lost() == Some(EntryId::NEVER) {
            self.shard.halt(OLD_COPY);
        }
    }

    /// If no member that had seen more was there, an old copy may have helped to elect a leader that lacks
    /// committed entries. A replica that has those halts, and so keeps them. Returns whether it goes on.
    pub(super) fn check_leaders_log(&self, message: &eraftpb::Message) -> bool {
        let raft = &self.raw.raft;
        let log = &raft.raft_log;
        if message.msg_type != MessageType::MsgAppend
            || message.index >= log.committed
            || message.term < raft.term
        {
            return true;
        }
        let entries = message
            .entries
            .iter()
            .map(|entry| (entry.index, entry.term));
        let differs = std::iter::once((message.index, message.log_term))
            .chain(entries)
            .take_while(|(index, _)| *index <= log.committed)
            .any(|(index, term)| {
                term > 0 && log.term(index).is_ok_and(|own| own > 0 && own != term)
            });
        if differs {
            self.shard.halt(&format!(
                "it has acknowledged writes of shard {} that the leader lacks, so an old copy of a data folder \
                 has taken part in an election; to go on from this node's data see `dolerite cluster recover \
                 --help`, or empty its data folder to go on from the leader's",
                self.shard.number()
            ));
        }
        !differs
    }
}
