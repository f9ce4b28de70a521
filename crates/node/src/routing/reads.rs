//! The barrier: waiting until this node has all that a read must see.
//!
//! One pass serves every request that had arrived before it was asked for, so a session needs another only
//! after it has waited for its client, or has written through the leader.

use std::time::Duration;

use dolerite_engine::ReadConsistency;
use dolerite_store::Shard;

use super::Patience;
use crate::shards::Held;
use crate::{Node, Result, Session};

/// How long a login waits for the barrier before it goes by what this node has.
const BRIEF_WAIT: Duration = Duration::from_millis(500);
const A_MAJORITY: &str = "a majority of the cluster to confirm that this node is up to date; \
                          SET read_consistency = local reads without one";

impl Node {
    /// Waits until the node has every commit of shard 0 that was acknowledged anywhere before the call.
    pub async fn catch_up(&self) -> Result<()> {
        self.catch_up_with(&self.shards.first).await
    }

    pub(crate) async fn catch_up_with(&self, held: &Held) -> Result<()> {
        self.rpc.catch_up_with(held).await?;
        self.follow_accounts()
    }

    /// The same, for what must also work without a majority. Returns whether it succeeded.
    pub async fn catch_up_briefly(&self) -> bool {
        let passed = self.rpc.catch_up_briefly().await;
        self.router.is_none() || self.follow_accounts().is_ok() && passed
    }
}

impl Session {
    /// Call it when a request arrives by another way than [`Session::wait_for_client`].
    #[inline]
    pub fn note_request(&mut self) {
        if let Some(route) = &mut self.route {
            route.is_fresh = false;
        }
    }

    /// Call it before a [`Session::peek`] that follows no description.
    pub async fn before_peek(&mut self) -> Result<()> {
        match self.is_away() || self.engine.is_pinned() {
            true => Ok(()),
            false => self.read_here().await.map(drop),
        }
    }

    /// Waits until a snapshot taken here would be as new as the session's settings ask. Fails with
    /// [`crate::ErrorKind::NotLeader`] if the session [has left](Session::has_left).
    #[inline]
    pub(crate) async fn before_read(&mut self) -> Result<()> {
        let Some(route) = &self.route else {
            return Ok(());
        };
        let floor = route.floor.max(self.engine.settings.min_commit_number);
        self.node().check_not_halted()?;
        self.engine.database().check_ownership()?;
        if self.is_stale() {
            let shard = self.engine.shard().clone();
            self.pass_barrier(&shard).await?;
            self.route().is_fresh = true;
            if shard.number() != 0 && self.check_rights().is_err() {
                // This node may have yet to hear of the right.
                Box::pin(self.pass_barrier_briefly()).await;
            }
        }
        if floor > 0 && self.engine.database().commit_number() < floor {
            Box::pin(self.reach(floor)).await?;
        }
        Ok(self.engine.database().check_ownership()?)
    }

    /// The same for the databases and users that there are.
    pub(super) async fn before_listing(&mut self) -> Result<()> {
        match self.engine.settings.read_consistency {
            ReadConsistency::Linearizable => self.pass_barrier_of_first().await,
            ReadConsistency::Local => Ok(()),
        }
    }

    /// Whether a read would have to pass the barrier.
    #[inline]
    pub(crate) fn is_stale(&self) -> bool {
        self.route.as_ref().is_some_and(|route| !route.is_fresh)
            && self.engine.settings.read_consistency == ReadConsistency::Linearizable
    }

    pub(super) async fn pass_barrier_of_first(&mut self) -> Result<()> {
        self.pass_barrier(&self.node().engine.shard().clone()).await
    }

    async fn pass_barrier(&mut self, shard: &Shard) -> Result<()> {
        if let Some(barrier) = shard.catch_up() {
            let patience = Patience::for_statement(&self.engine.settings);
            let passed = self.engine.wait_until(barrier.durable(), patience.expiry());
            passed
                .await?
                .ok_or_else(|| patience.expired(A_MAJORITY))??;
        }
        self.node().follow_accounts()
    }

    /// That of shard 0.
    pub(crate) async fn pass_barrier_briefly(&mut self) {
        let node = self.node().clone();
        if self
            .engine
            .wait_uninterruptibly(node.catch_up_briefly())
            .await
            && self.engine.shard().number() == 0
        {
            self.route().is_fresh = true;
        }
    }

    async fn reach(&mut self, commit: u64) -> Result<()> {
        let patience = Patience::for_statement(&self.engine.settings);
        loop {
            let applied = self.engine.shard().next_apply();
            let database = self.engine.database();
            let now = database.commit_number();
            if now >= commit || database.is_dropped() || self.has_left() {
                return Ok(());
            }
            let too_late = || patience.expired(&format!("commit {commit}; this node is at {now}"));
            let applied = self.engine.wait_until(applied.durable(), patience.expiry());
            applied.await?.ok_or_else(too_late)??;
            if patience.check("").is_err() {
                return Err(too_late());
            }
        }
    }
}
