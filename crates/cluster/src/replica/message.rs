//! Raft's messages in an encoding of our own, so that the library's decoder never sees bytes from the network.

use bytes::Bytes;
use dolerite_store::log::{Entry, EntryKind, PeerProgress};
use dolerite_store::{COUNT_LIMIT, LogIndex, Term};
use raft::eraftpb::{self, EntryType, MessageType};
use serde::{Deserialize, Serialize};

use super::health::Health;
use super::refill::RefillNotice;
use crate::{ClusterVersion, MemberId};

/// The kinds of message that nodes send each other, with their tags on the wire.
const KINDS: [(u8, MessageType); 11] = [
    (0, MessageType::MsgAppend),
    (1, MessageType::MsgAppendResponse),
    (2, MessageType::MsgHeartbeat),
    (3, MessageType::MsgHeartbeatResponse),
    (4, MessageType::MsgRequestPreVote),
    (5, MessageType::MsgRequestPreVoteResponse),
    (6, MessageType::MsgRequestVote),
    (7, MessageType::MsgRequestVoteResponse),
    (8, MessageType::MsgReadIndex),
    (9, MessageType::MsgReadIndexResp),
    (10, MessageType::MsgTimeoutNow),
];

/// What a replica says about itself in every Raft message and every heartbeat.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[cfg_attr(any(test, fuzzing), derive(Default))]
pub(crate) struct Sender {
    /// The highest cluster version that the sender knows to be committed.
    pub(super) active_version: ClusterVersion,
    pub(super) newest_version: ClusterVersion,
    /// Where the sender's group was founded or last recovered, or 0 if the sender has no membership yet.
    pub(super) founded_at: LogIndex,
    pub(crate) health: Health,
    pub(super) durable: PeerProgress,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RaftMessage {
    pub to: MemberId,
    /// The member that made the message. Another member may have forwarded a request for a read index.
    pub from: MemberId,
    pub(super) sender: Sender,
    /// The most that the sender has ever seen the receiver make durable.
    pub(super) seen: Option<PeerProgress>,
    pub(super) refill: Option<RefillNotice>,
    kind: u8,
    term: Term,
    index: LogIndex,
    log_term: Term,
    commit: LogIndex,
    commit_term: Term,
    reject_hint: Option<LogIndex>,
    context: Bytes,
    /// The entries that follow `index`.
    entries: Vec<SentEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct SentEntry {
    term: Term,
    is_membership: bool,
    payload: Bytes,
}

impl RaftMessage {
    /// Returns `None` for a kind of message that never leaves the node.
    pub(crate) fn from_raft(message: eraftpb::Message, sender: Sender) -> Option<Self> {
        let &(kind, _) = KINDS.iter().find(|(_, kind)| *kind == message.msg_type)?;
        let entries = message.entries.into_iter().map(from_raft);
        let entries = entries.map(|entry| SentEntry {
            term: entry.term,
            is_membership: entry.kind == EntryKind::Membership,
            payload: entry.payload,
        });
        Some(Self {
            to: message.to.into(),
            from: message.from.into(),
            sender,
            seen: None,
            refill: None,
            kind,
            term: message.term.into(),
            index: message.index.into(),
            log_term: message.log_term.into(),
            commit: message.commit.into(),
            commit_term: message.commit_term.into(),
            reject_hint: message.reject.then(|| message.reject_hint.into()),
            context: message.context,
            entries: entries.collect(),
        })
    }

    /// Returns `None` if the kind is unknown, or a number is so large that the library could overflow on it.
    pub(crate) fn into_raft(self) -> Option<eraftpb::Message> {
        let &(_, msg_type) = KINDS.iter().find(|(tag, _)| *tag == self.kind)?;
        let index = u64::from(self.index);
        let end = index.checked_add(1 + self.entries.len() as u64)?;
        let entry_terms = self.entries.iter().map(|entry| entry.term);
        let highest_term = entry_terms.fold(
            self.term.max(self.log_term).max(self.commit_term),
            Term::max,
        );
        if end.max(self.commit.into()).max(highest_term.into()) >= COUNT_LIMIT {
            return None;
        }
        let entries = (index + 1..end).zip(self.entries).map(|(index, entry)| {
            to_raft(Entry {
                index: index.into(),
                term: entry.term,
                kind: match entry.is_membership {
                    true => EntryKind::Membership,
                    false => EntryKind::Compressed,
                },
                payload: entry.payload,
            })
        });
        Some(eraftpb::Message {
            msg_type,
            to: self.to.into(),
            from: self.from.into(),
            term: self.term.into(),
            index,
            log_term: self.log_term.into(),
            commit: self.commit.into(),
            commit_term: self.commit_term.into(),
            reject: self.reject_hint.is_some(),
            reject_hint: self.reject_hint.unwrap_or_default().into(),
            context: self.context,
            entries: entries.collect(),
            ..Default::default()
        })
    }
}

/// Whether a follower sends this in answer to its leader.
pub(super) fn is_response(message: &eraftpb::Message) -> bool {
    use MessageType::*;
    matches!(message.msg_type, MsgAppendResponse | MsgHeartbeatResponse)
}

/// The library only needs to know that a membership entry changes the configuration. The membership itself goes in
/// the entry's context, which the library does not read.
pub(super) fn to_raft(entry: Entry) -> eraftpb::Entry {
    let (entry_type, data, context) = match entry.kind {
        EntryKind::Membership => (EntryType::EntryConfChange, Bytes::new(), entry.payload),
        _ => (EntryType::EntryNormal, entry.payload, Bytes::new()),
    };
    eraftpb::Entry {
        index: entry.index.into(),
        term: entry.term.into(),
        entry_type,
        data,
        context,
        ..Default::default()
    }
}

pub(super) fn from_raft(entry: eraftpb::Entry) -> Entry {
    let (kind, payload) = match entry.entry_type {
        EntryType::EntryNormal if entry.data.is_empty() => (EntryKind::Empty, entry.data),
        EntryType::EntryNormal => (EntryKind::Compressed, entry.data),
        _ => (EntryKind::Membership, entry.context),
    };
    Entry {
        index: entry.index.into(),
        term: entry.term.into(),
        kind,
        payload,
    }
}
