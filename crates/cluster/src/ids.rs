//! The ids of nodes, and of their replicas in Raft groups.
//!
//! A node that gives up a shard and gets it again has forgotten how it voted, so it must return as a new member
//! (invariant 5). A member's id is therefore its node's id with, in the low bits, the epoch of the membership that
//! added it. Those bits are 0 for the members of shard 0, and for the founders of any other shard.

use crate::Result;

dolerite_store::identifier! {
    /// Names a node for as long as its data folder lasts. It is random, and never 0.
    NodeId
}

dolerite_store::identifier! {
    /// Names one node's replica in one Raft group.
    MemberId
}

const EPOCH_BITS: u64 = (1 << 24) - 1;

pub fn node_of(member: MemberId) -> NodeId {
    NodeId::from(u64::from(member) & !EPOCH_BITS)
}

/// The id that `node` has in shard 0, and in any shard of which it is a founder.
pub fn member_of(node: NodeId) -> MemberId {
    member_added_in(node, 0)
}

pub(crate) fn member_added_in(node: NodeId, epoch: u64) -> MemberId {
    MemberId::from(u64::from(node) | epoch)
}

/// The epoch of the membership that added `member`.
pub(crate) fn epoch_of(member: MemberId) -> u64 {
    u64::from(member) & EPOCH_BITS
}

/// A random number that can serve as the id of a node or of a cluster.
pub(crate) fn new_id() -> Result<u64> {
    let id = dolerite_platform::random::u64()?;
    Ok((id & !EPOCH_BITS).max(EPOCH_BITS + 1))
}
