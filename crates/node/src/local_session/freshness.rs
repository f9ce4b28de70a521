//! Decides when a session in a cluster must wait before it reads this node's copy of its database.
//!
//! A linearizable read first passes the shard's *read barrier*: it waits until this node has applied every
//! commit that was acknowledged, on any node, before the read arrived. One pass serves all the requests that
//! had arrived by then, so a session needs another only after it has waited for its client or has written
//! through the leader.

use dolerite_engine::{Result, Session};
use dolerite_store::{CommitNumber, Shard};

use crate::rpc::Deadline;

const A_MAJORITY: &str = "a majority of the cluster to confirm that this node is up to date; \
                          SET read_consistency = local reads without one";

pub(super) async fn pass_read_barrier(engine: &mut Session, shard: &Shard) -> Result<()> {
    let Some(barrier) = shard.read_barrier() else {
        return Ok(());
    };
    let deadline = Deadline::for_statement(&engine.settings);
    let passed = engine.wait_until(barrier.wait(), deadline.expiry());
    Ok(passed
        .await?
        .ok_or_else(|| deadline.expired(A_MAJORITY))??)
}

/// Waits until the session's copy has applied `commit`, or is no longer in use.
pub(super) async fn wait_for_commit(engine: &mut Session, commit: CommitNumber) -> Result<()> {
    let deadline = Deadline::for_statement(&engine.settings);
    loop {
        let next_apply = engine.shard().next_apply();
        let applied = engine.database().commit_number();
        if applied >= commit || engine.database().is_dropped() || !has_copy(engine) {
            return Ok(());
        }
        let awaited = format!("commit {commit}; this node is at {applied}");
        deadline.check(&awaited)?;
        let waited = engine.wait_until(next_apply.wait(), deadline.expiry());
        waited.await?.ok_or_else(|| deadline.expired(&awaited))??;
    }
}

/// Whether the session runs on the copy that clients use. A copy stops being that when its database moves to
/// another shard, or its shard to other nodes.
#[inline]
pub(super) fn has_copy(engine: &Session) -> bool {
    let shard_state = engine.shard().check_running();
    engine.database().check_ownership().is_ok()
        && !matches!(shard_state, Err(dolerite_store::Error::Moved))
}
