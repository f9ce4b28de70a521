//! Replicates each shard's log with Raft. The commit log is the Raft log, and consensus is the `raft` crate's.
//!
//! Three parts do the work, and none of them has a socket, a clock or a thread of its own, so that a
//! simulation can run them in any order:
//!
//! | Part          | Does                                                        | May block on |
//! |---------------|-------------------------------------------------------------|--------------|
//! | [`Replica`]   | elections, replication, read indexes, changes of membership | nothing      |
//! | [`LogWriter`] | writes and syncs the log, installs snapshots                | the disk     |
//! | [`ApplyWorker`]    | encodes the leader's commits, applies committed entries     | pages        |
//!
//! A [`Host`] is all of one node's replicas, and is of the same make. A [`Cluster`] gives it a thread, gives one
//! to each log writer and worker, and connects them to the other nodes.
//!
//! Invariants:
//!
//! 1. No message leaves before the term that it was sent in is synced, and none that vouches for a vote or
//!    for entries before those are.
//! 2. A leader's proposals reach its log in order. If one cannot, it stops leading.
//! 3. Every attempt to get a read index has a context of its own, and a leader takes each context once.
//! 4. Only a voter grants a read index.
//! 5. A member's id goes with its log. One that has lost its whole folder, or given its log up, has a new id, and so has never
//!    voted. It gives its log up only when a committed roster has dropped it.
//! 6. One roster differs from the next by one voter at most.
//! 7. A database is created, moved or dropped in a shard only as its placement says.
//! 8. The balancer takes a vote away only when the group has as many others as it is to have.
//! 9. A member whose log is damaged keeps its id and its vote. It votes as if it still had what it may have
//!    acknowledged, and does not lead until it has that again.
//! 10. A member reads nothing else in a message until it has compared itself with what the sender has seen of it. If
//!     it has gone back, as an old copy of a folder has, it halts for good.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
#[cfg(any(test, fuzzing))]
pub use fuzz as checks;
mod cluster;
mod control;
mod driver;
mod error;
mod events;
mod executor;
mod founding;
mod group;
mod host;
mod identity;
mod ids;
mod joining;
mod layout;
mod listener;
mod log_writer;
mod membership;
mod net;
mod placement;
mod renamed;
mod repair;
mod replica;
mod state;
mod tagged;
mod version;
mod worker;

pub use cluster::{Cluster, Config};
pub use error::{Error, Result};
pub use founding::{LogSummary, Survivor, found};
pub use group::{ShardObserver, ShardObserver as Tenant};
pub use host::{
    Host, HostAction, HostSettings, Overview, PeerMessage, ReplicaChange, StoredShard,
    open_stored_shards,
};
pub use identity::{allow_founding, has_joined, is_member};
pub use ids::{MemberId, NodeId, member_of, node_of};
pub use layout::{Layout, MAX_REPLICAS, MAX_SHARDS};
pub use log_writer::{LogWrite, LogWriter};
pub use membership::{Member, Membership, MembershipChange, Role, check_node_name};
pub use net::{Link, LinkReader, LinkWriter, transport};
pub use placement::{
    CopyStatus, CopyTask, Placement, PlacementEpoch, PlacementPhase, PlacementStep,
};
pub use renamed::*;
pub use repair::{DatabaseCheck, NodeCheck};
pub use replica::{
    Input, LeaderRequest, Leadership, Output, PeerReport, RaftMessage, Replica, ReplicaReport,
    ReplicaSettings, TICKS_PER_ELECTION,
};
pub use version::{ClusterVersion, VersionGate, VersionRange, Versioned};
pub use worker::{ApplyWorker, NextStep, WorkerTarget};
