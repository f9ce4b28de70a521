//! What a replica tells the rest of its node, and operators, about its group.

use dolerite_store::{LogIndex, Term};
use serde::{Deserialize, Serialize};

use crate::{MemberId, Membership, NodeId};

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
