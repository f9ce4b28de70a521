//! Detects a replica whose data has gone back in time, as when an operator restores an old copy of a data folder
//! (invariant 10).
//!
//! Each replica says how much it has made durable. The others keep that in their watermarks and repeat it to the
//! replica. The replica does the comparing, since only it can tell a late message from a loss. An old copy has also
//! forgotten its votes, so unlike a damaged log it cannot be refilled, and must join as a new member.

use std::iter::once;

use dolerite_store::log::{EntryId, PeerProgress, Peers};
use dolerite_store::{LogIndex, Shard, Term};
use raft::eraftpb::{self, MessageType};

use super::consensus::Consensus;
use super::members::Members;
use super::message::Sender;
use super::persistence::Persistence;
use crate::error::refused;
use crate::{MemberId, Result};

const OLD_COPY: &str = "it lacks votes or entries that it once acknowledged, as an old copy of a data folder \
                        does; stop it, empty its data folder and start it again";

/// The term and the committed entry that this replica would still have after a restart.
pub(super) fn durable_progress(raft: &Consensus, persistence: &Persistence) -> PeerProgress {
    let entry = raft.entry_at(raft.committed().min(raft.synced()));
    let entry = entry.filter(|_| !persistence.is_installing_snapshot());
    PeerProgress {
        term: persistence.synced_term(),
        entry: entry.unwrap_or_default(),
    }
}

/// The most that this replica has ever seen each other voter make durable.
pub(super) struct SeenOfPeers(Peers);

impl SeenOfPeers {
    pub fn load(shard: &Shard) -> Self {
        Self(shard.log().peers())
    }

    /// Hands the log a copy, which it writes with its next watermark.
    pub fn save(&self, shard: &Shard) {
        shard.log().set_peers(self.0);
    }

    pub fn track_voters(&mut self, members: &Members) {
        let others = members.other_voters().map(|voter| u64::from(voter.id));
        self.0.track(members.founded_at(), others);
    }

    pub fn record(&mut self, member: MemberId, sender: &Sender) {
        if sender.durable.is_valid() && sender.founded_at == self.0.founded_at() {
            self.0.record(member.into(), sender.durable);
        }
    }

    pub fn of(&self, member: MemberId) -> Option<PeerProgress> {
        self.0.of(member.into())
    }

    pub fn all(&self) -> Vec<(MemberId, PeerProgress)> {
        self.0.iter().map(|(id, seen)| (id.into(), seen)).collect()
    }
}

/// Fails, after recording in the watermark that the folder is an old copy, since the member that noticed may be down
/// at the next start.
pub(super) fn refuse_old_copy(shard: &Shard) -> Result<()> {
    shard.log().set_lost(Some(EntryId::never()));
    if let Err(error) = shard.log().sync_watermark() {
        tracing::warn!("cannot record that this folder is an old copy: {error}");
    }
    refused(OLD_COPY)
}

pub(super) fn check_not_marked(shard: &Shard) -> Result<()> {
    if shard.log().lost() == Some(EntryId::never()) {
        return refused(OLD_COPY);
    }
    Ok(())
}

/// Halts a replica, so that its entries are kept, if an operator has recovered the group at `founded_at` on a member
/// that had fewer.
pub(super) fn check_recovery(
    raft: &Consensus,
    members: &Members,
    shard: &Shard,
    founded_at: LogIndex,
) -> Result<()> {
    let is_recovered = members.membership().is_some() && founded_at > members.founded_at();
    if is_recovered && raft.last_index() >= founded_at {
        return refused(format!(
            "it has more of shard {} than the node on which that was recovered; recover it here, or empty \
             this data folder",
            shard.number()
        ));
    }
    Ok(())
}

/// Halts a replica, so that its entries are kept, if a leader's `message` contradicts entries that are committed.
/// That can happen when an old copy takes part in an election while no member that has seen more of it is up.
pub(super) fn check_leaders_log(
    raft: &Consensus,
    shard: &Shard,
    message: &eraftpb::Message,
) -> Result<()> {
    let committed = u64::from(raft.committed());
    if message.msg_type != MessageType::MsgAppend
        || message.index >= committed
        || Term::from(message.term) < raft.term()
    {
        return Ok(());
    }
    let differs = |(index, term): (u64, u64)| {
        let own = raft.entry_at(index.into());
        term > 0 && own.is_some_and(|own| own.term != Term::from(term))
    };
    let entries = message.entries.iter().map(|it| (it.index, it.term));
    let all = once((message.index, message.log_term)).chain(entries);
    let mut overlap = all.take_while(|&(index, _)| index <= committed);
    if overlap.any(differs) {
        return refused(format!(
            "it has acknowledged writes of shard {} that the leader lacks, so an old copy of a data folder \
             has taken part in an election; to go on from this node's data see `dolerite cluster recover \
             --help`, or empty its data folder to go on from the leader's",
            shard.number()
        ));
    }
    Ok(())
}
