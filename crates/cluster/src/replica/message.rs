//! Raft's messages in an encoding of our own, so that the library's decoder never sees outside bytes.

use bytes::Bytes;
use dolerite_store::COUNT_LIMIT;
use dolerite_store::log::{Entry, EntryKind};
use raft::eraftpb::{self, EntryType, MessageType};
use serde::{Deserialize, Serialize};

use super::{Condition, Position};
use crate::NodeId;

/// The kinds that nodes send each other. A message names one by its place here.
const KINDS: [MessageType; 11] = [
    MessageType::MsgAppend,
    MessageType::MsgAppendResponse,
    MessageType::MsgHeartbeat,
    MessageType::MsgHeartbeatResponse,
    MessageType::MsgRequestPreVote,
    MessageType::MsgRequestPreVoteResponse,
    MessageType::MsgRequestVote,
    MessageType::MsgRequestVoteResponse,
    MessageType::MsgReadIndex,
    MessageType::MsgReadIndexResp,
    MessageType::MsgTimeoutNow,
];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RaftMessage {
    pub to: NodeId,
    /// Whose message it is. A read index request may have been passed on by another node.
    pub from: NodeId,
    /// Where its sender's group was founded or last recovered, or 0 if it has no roster yet.
    pub(super) founded_at: u64,
    /// Its sender's.
    pub(super) condition: Condition,
    pub(super) refilling: Option<Refilling>,
    /// Its sender's, and the furthest that the sender has seen of its receiver.
    pub(super) position: Position,
    pub(super) seen: Option<Position>,
    kind: u8,
    term: u64,
    index: u64,
    log_term: u64,
    commit: u64,
    commit_term: u64,
    reject_hint: Option<u64>,
    context: Bytes,
    /// Terms, whether each is a roster, and payloads. Their indexes follow `index`.
    entries: Vec<(u64, bool, Bytes)>,
}

/// Goes back and forth between a follower that has lost entries and its leader.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Refilling {
    /// The follower's. It shows that the leader speaks after having heard of the loss.
    pub nonce: u64,
    /// Of the sender's log.
    pub last_index: u64,
}

impl RaftMessage {
    pub(crate) fn from_raft(message: eraftpb::Message, founded_at: u64) -> Option<Self> {
        let kind = KINDS.iter().position(|&kind| kind == message.msg_type)?;
        let compact = |entry: Entry| {
            (
                entry.term,
                entry.kind == EntryKind::MembershipEntry,
                entry.payload,
            )
        };
        Some(Self {
            to: message.to,
            from: message.from,
            founded_at,
            condition: Condition::default(),
            refilling: None,
            position: Position::default(),
            seen: None,
            kind: kind as u8,
            term: message.term,
            index: message.index,
            log_term: message.log_term,
            commit: message.commit,
            commit_term: message.commit_term,
            reject_hint: message.reject.then_some(message.reject_hint),
            context: message.context,
            entries: message
                .entries
                .into_iter()
                .map(from_raft)
                .map(compact)
                .collect(),
        })
    }

    pub(crate) fn into_raft(self) -> Option<eraftpb::Message> {
        let expand = |(index, (term, is_membership, payload))| {
            let kind = if is_membership {
                EntryKind::MembershipEntry
            } else {
                EntryKind::Packed
            };
            to_raft(Entry {
                index,
                term,
                kind,
                payload,
            })
        };
        let end = self.index.checked_add(1 + self.entries.len() as u64)?;
        let counts = [end, self.term, self.log_term, self.commit, self.commit_term];
        let terms = self.entries.iter().map(|(term, ..)| term);
        if counts
            .iter()
            .chain(terms)
            .any(|&count| count >= COUNT_LIMIT)
        {
            return None;
        }
        let entries = (self.index + 1..end).zip(self.entries).map(expand);
        Some(eraftpb::Message {
            msg_type: *KINDS.get(usize::from(self.kind))?,
            to: self.to,
            from: self.from,
            term: self.term,
            index: self.index,
            log_term: self.log_term,
            commit: self.commit,
            commit_term: self.commit_term,
            reject: self.reject_hint.is_some(),
            reject_hint: self.reject_hint.unwrap_or(0),
            context: self.context,
            entries: entries.collect(),
            ..Default::default()
        })
    }
}

/// A roster goes in the context, where the library does not look. It only needs to know that the entry
/// changes the configuration.
pub(super) fn to_raft(entry: Entry) -> eraftpb::Entry {
    let (entry_type, data, context) = match entry.kind {
        EntryKind::MembershipEntry => (EntryType::EntryConfChange, Bytes::new(), entry.payload),
        _ => (EntryType::EntryNormal, entry.payload, Bytes::new()),
    };
    eraftpb::Entry {
        index: entry.index,
        term: entry.term,
        entry_type,
        data,
        context,
        ..Default::default()
    }
}

pub(super) fn from_raft(entry: eraftpb::Entry) -> Entry {
    let (kind, payload) = match entry.entry_type {
        EntryType::EntryNormal if entry.data.is_empty() => (EntryKind::Empty, entry.data),
        EntryType::EntryNormal => (EntryKind::Packed, entry.data),
        _ => (EntryKind::MembershipEntry, entry.context),
    };
    Entry {
        index: entry.index,
        term: entry.term,
        kind,
        payload,
    }
}
