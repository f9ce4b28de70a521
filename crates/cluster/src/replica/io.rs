//! The inputs and outputs of a [`Replica`](super::Replica), and what it reports about its group.

use std::sync::Arc;

use bytes::Bytes;
use dolerite_store::log::Entry;
use dolerite_store::{LogIndex, ReceivedRaftSnapshot, Term};
use serde::{Deserialize, Serialize};

use super::RaftMessage;
use crate::{
    ClusterVersion, LogJob, MemberId, Membership, MembershipChange, NodeId, Result, WorkerTarget,
    tagged_enum,
};

/// What an operator, a joining node or the balancer asks of a shard's leader.
#[derive(Clone, Debug)]
pub enum LeaderRequest {
    Change(MembershipChange),
    /// Transfers leadership to the named voter, or without a name to the most suitable one.
    HandOver(Option<String>),
    /// Transfers leadership to the voter on this node.
    Appoint(NodeId),
}

tagged_enum! { LeaderRequest {
    0 => Change(change), since change.since();
    1 => HandOver(name), since ClusterVersion::V2;
    2 => Appoint(node), since ClusterVersion::V2;
}}

pub enum Input {
    Tick,
    Message(RaftMessage),
    /// Messages to this member have been dropped.
    Unreachable(MemberId),
    /// A node has given this address for itself in a handshake.
    Address(NodeId, String),
    /// Every [`LogWrite`](crate::LogWrite) up to the one with this number is durable.
    Synced(u64),
    WriteFailed(dolerite_store::Error),
    /// A [`LogRead`](crate::LogRead) has found these entries. There are none if the first cannot be read.
    EntriesRead {
        term: Term,
        first: LogIndex,
        entries: Vec<Entry>,
    },
    /// Entries cannot be applied for this reason, or with `None` they can be applied again.
    ApplyFault(Option<dolerite_store::Error>),
    /// The shard has encoded commits, which must be appended in `term` or not at all.
    Proposals {
        term: Term,
        payloads: Vec<Bytes>,
    },
    /// The shard has started or stopped accepting writes.
    AcceptsWritesChanged,
    /// The shard has paused its writers for a transfer of leadership, and its last commit has finished.
    Drained,
    SnapshotReceived {
        from: MemberId,
        term: Term,
        snapshot: ReceivedRaftSnapshot,
    },
    SnapshotSent {
        to: MemberId,
        has_arrived: bool,
    },
    /// A request, with a number that comes back in its [`Output::Reply`].
    Request(u64, LeaderRequest),
    /// The node is about to stop. The reply with this number comes once the replica no longer leads.
    Leave(u64),
}

pub enum Output {
    Send(RaftMessage),
    /// Stream a Raft snapshot to a follower, and then report [`Input::SnapshotSent`].
    SendSnapshot {
        to: MemberId,
        term: Term,
    },
    /// Pass this to the shard's [`LogWriter`](crate::LogWriter).
    Log(LogJob),
    /// Pass this to the shard's [`ApplyWorker`](crate::ApplyWorker).
    SetApplyTarget(WorkerTarget),
    Reply(u64, Result<()>),
    /// The group has committed this membership.
    Membership(Arc<Membership>),
    Leadership(Leadership),
}

/// Who leads a shard, as far as this node knows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leadership {
    pub term: Term,
    pub leader: Option<NodeId>,
    /// Whether this node leads and has applied its term's first entry, so that it can take writes.
    pub accepts_writes: bool,
    /// Whether this node's replica has caught up once, and so serves reads itself.
    pub has_copy: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReplicaReport {
    pub term: Term,
    pub leader: Option<NodeId>,
    pub committed: LogIndex,
    pub applied: LogIndex,
    /// Why this node cannot keep its copy up to date, if it cannot.
    pub fault: Option<String>,
    pub membership: Option<Membership>,
    /// The state of each member, which only the leader knows.
    pub peers: Vec<PeerReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerReport {
    pub id: MemberId,
    pub is_up: bool,
    /// Whether the member is waiting for a Raft snapshot or receiving one.
    pub is_being_filled: bool,
    /// The last entry that the member has made durable.
    pub synced: LogIndex,
}
