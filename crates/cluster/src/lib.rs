//! Replicates each shard's log with Raft. The commit log is the Raft log, and consensus is the `raft` crate's.
//!
//! Three state machines do the work for one shard. None of them has a socket, a clock or a thread of its own, so
//! that a simulation can run them in any order:
//!
//! | Part            | Does                                                        | May block on |
//! |-----------------|-------------------------------------------------------------|--------------|
//! | [`Replica`]     | elections, replication, read indexes, changes of membership | nothing      |
//! | [`LogWriter`]   | writes the log, reads old entries, installs Raft snapshots  | the disk     |
//! | [`ApplyWorker`] | encodes the leader's commits, applies committed entries     | pages        |
//!
//! A replica touches the disk in two rare cases: to read a membership entry that commits after it has left memory, as
//! after a restart, and to record that it halts under invariant 10.
//!
//! `MultiRaft` is the state machine that holds all of one node's replicas. A [`Cluster`] runs it on one thread,
//! runs each log writer and apply worker on a thread of its own, and connects them to the other nodes.
//!
//! Invariants, which the code and its assertions cite by number:
//!
//! 1. No message is sent before its term is durable. A message that grants a vote or acknowledges entries is not
//!    sent before the vote or the entries are durable.
//! 2. A leader's proposals reach its log in order. If one cannot, the leader steps down.
//! 3. Every attempt to get a read index has a context of its own, and a leader accepts each context once.
//! 4. Only a voter leads, and so only a voter grants a read index.
//! 5. A member's id lasts only as long as its log. A node that has lost its data folder, or has given up a shard,
//!    returns with a new id, and so has never voted. It gives up a shard only once a committed membership has
//!    dropped it.
//! 6. One membership differs from the next by one voter at most.
//! 7. A database is created, moved or dropped in a shard only as its placement says.
//! 8. The balancer removes a voter only from a group that has more voters than it should.
//! 9. A member whose log is damaged keeps its id and its vote. It votes as if it still had every entry that it may
//!    have acknowledged, and does not lead until it has those again.
//! 10. Before a member passes a message to Raft, it compares itself with what the sender has seen of it. If it has
//!     gone back in time, as an old copy of a data folder has, it halts for good.
//! 11. The cluster version rises only when every node supports the higher one, and never falls. Nothing newer than
//!     that version is written or sent, and a node that is too old for it halts.

mod apply_worker;
mod cluster;
mod control;
mod driver;
mod error;
mod events;
mod executor;
mod founding;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod group;
mod identity;
mod ids;
mod joining;
mod layout;
mod listener;
mod log_writer;
mod membership;
mod multi_raft;
mod net;
mod placement;
mod repair;
mod replica;
mod state;
mod tagged;
mod version;

pub use apply_worker::{ApplyWorker, NextStep, WorkerTarget};
pub use cluster::{Cluster, Config};
pub use control::Call;
pub use error::{Error, Result};
pub use founding::{LogSummary, Survivor, found};
pub use group::ShardObserver;
pub use identity::{allow_founding, has_joined, is_member};
pub use ids::{MemberId, NodeId, member_of, node_of};
pub use layout::{Layout, MAX_REPLICAS, MAX_SHARDS};
pub use log_writer::{LogJob, LogRead, LogWrite, LogWriter};
pub use membership::{Member, Membership, MembershipChange, Role, check_node_name};
pub(crate) use multi_raft::{
    MultiRaft, NodeAction, NodeSettings, ReplicaChange, open_stored_shards,
};
pub use multi_raft::{Overview, PeerMessage};
pub use net::{Link, LinkReader, LinkWriter, Purpose, Refusal, transport};
pub use placement::{
    CopyStatus, CopyTask, Placement, PlacementEpoch, PlacementPhase, PlacementStep,
};
pub use repair::{DatabaseCheck, NodeCheck};
pub use replica::{
    Input, LeaderRequest, Leadership, Output, PeerReport, RaftMessage, Replica, ReplicaReport,
    ReplicaSettings, TICKS_PER_ELECTION,
};
pub use version::{ClusterVersion, VersionGate, VersionRange, Versioned};
