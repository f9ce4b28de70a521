//! Which shard has each database. Every node keeps a copy of shard 0's [`tables`] in memory, so it finds any
//! database without asking another node.
//!
//! [`dolerite_cluster::Placement`] describes the steps by which a database is created, moved and dropped. The
//! [`Coordinator`] on shard 0's leader records each step, and the [`Reconciler`] on the leader of the shard
//! concerned carries it out.
//!
//! A database that was created before the cluster had shards, and has never moved, is in shard 0 and in no table.

mod coordinator;
mod index;
mod locks;
pub(crate) mod reconciler;
mod tables;

use std::sync::Arc;

use dolerite_archive::DatabaseRecord;
use dolerite_cluster::{ClusterVersion, CopyStatus, Placement, PlacementEpoch, PlacementPhase};
use dolerite_engine::{Engine, Result};
use dolerite_store::{CommitNumber, CopyId, Database, DatabaseId, Ownership};
use serde::{Deserialize, Serialize};

use crate::cluster_view::ClusterView;
use crate::config::is_reserved;
use crate::error::unknown_database;
use crate::rpc::{Context, Handler, Request, Retry, Rpc};
use crate::shards::LocalShard;
pub(crate) use coordinator::Coordinator;
use index::FollowedIndex;
pub(crate) use reconciler::Reconciler;
pub use tables::read_directory;

pub(crate) struct Placements {
    /// The engine of shard 0, which has the tables.
    engine: Arc<Engine>,
    view: Arc<ClusterView>,
    rpc: Arc<Rpc>,
    index: FollowedIndex,
}

impl Placements {
    pub fn new(view: Arc<ClusterView>, rpc: Arc<Rpc>) -> Arc<Self> {
        let engine = view.shards().system().engine().clone();
        let index = FollowedIndex::new(engine.clone(), view.clone());
        let placements = Arc::new(Self {
            engine,
            view,
            rpc,
            index,
        });
        placements.rpc.register::<GetCopyStatus>(&placements);
        placements
    }

    /// Gives the placement of `name` in any phase, even while the database is being created or dropped.
    pub fn get(&self, name: &str) -> Result<Option<Placement>> {
        // A placement is recorded before its copy is created. Reading in the opposite order ensures that a copy
        // which has a placement is never taken for an unlisted one.
        let in_system_shard = self.engine.shard().database(name);
        let listed = self.index.read()?.by_name.get(name).cloned();
        Ok(listed.or_else(|| unlisted(&*in_system_shard?)))
    }

    /// Gives the placement of a database that clients can use, or else the error for an unknown database.
    pub fn existing(&self, name: &str) -> Result<Placement> {
        let placement = self.get(name)?.filter(Placement::exists);
        placement.ok_or_else(|| unknown_database(name))
    }

    /// Lists the databases that clients can use, sorted by name.
    pub fn all_existing(&self) -> Result<Vec<Placement>> {
        let mut in_system_shard = self.engine.shard().databases();
        let index = self.index.read()?;
        in_system_shard.retain(|database| !index.by_name.contains_key(database.name()));
        let mut all = Vec::from_iter(index.by_name.values().filter(|one| one.exists()).cloned());
        all.extend(in_system_shard.iter().filter_map(|one| unlisted(one)));
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    /// Counts the databases of each shard, including those that are being created.
    pub fn counts_by_shard(&self) -> Vec<usize> {
        let in_system_shard = self.engine.shard().databases();
        let in_system_shard = in_system_shard
            .iter()
            .filter(|one| !is_reserved(one.name()));
        let index = self.index.read();
        let listed = |shard| index.as_ref().map_or(0, |index| index.count(shard));
        let mut counts = Vec::from_iter((0..self.view.shard_count()).map(listed));
        counts[0] = counts[0].max(in_system_shard.count());
        counts
    }

    /// Lists the databases that have or have had `name`, with all their copies. The latest database is first.
    pub fn history_of(&self, name: &str) -> Result<Vec<DatabaseRecord>> {
        // The present is read first, so that a copy which is dropped meanwhile is listed twice and not missed.
        let present = self.get(name)?.filter(Placement::exists);
        tables::history_of(&self.engine, name, present)
    }

    /// Gives this node's replica of the copy that clients use, if it has one.
    pub fn local_copy(
        &self,
        placement: &Placement,
    ) -> Option<(PlacementEpoch, LocalShard, Arc<Database>)> {
        placement.candidates().find_map(|epoch| {
            let (local, copy) = self.replica_of(epoch, placement.database_id)?;
            copy.check_ownership().ok()?;
            Some((epoch, local, copy))
        })
    }

    /// Says where to send work for a database that has no [local copy](Placements::local_copy). During a move either
    /// shard may own it, so the answer alternates with `misses`, the number of attempts that have been refused.
    pub fn remote_candidate(&self, placement: &Placement, misses: usize) -> PlacementEpoch {
        let may_be_owned = |&epoch: &PlacementEpoch| {
            let replica = self.replica_of(epoch, placement.database_id);
            replica.is_none_or(|(_, copy)| copy.state().ownership != Ownership::Departed)
        };
        match &Vec::from_iter(placement.candidates().filter(may_be_owned))[..] {
            [] => placement.home,
            candidates => candidates[misses % candidates.len()],
        }
    }

    /// Gives this node's replica of a database's copy, whatever its ownership.
    pub fn replica_of(
        &self,
        epoch: PlacementEpoch,
        database_id: DatabaseId,
    ) -> Option<(LocalShard, Arc<Database>)> {
        let local = self.view.served_here(epoch.shard)?;
        let copy = local.shard().database_by_id(epoch.copy_id(database_id))?;
        Some((local, copy))
    }

    /// Gives the status of a copy in a shard of this node's, behind a read barrier.
    pub async fn local_status(&self, local: &LocalShard, id: CopyId) -> Result<CopyStatus> {
        self.rpc.catch_up_with(local).await?;
        let state = local.shard().database_by_id(id).map(|copy| copy.state());
        Ok(CopyStatus {
            ownership: state.map(|state| state.ownership),
            commit: state.map(|state| state.commit).unwrap_or_default(),
            index: local.shard().applied_index(),
        })
    }

    /// Asks the leader of `shard` for the status of a copy.
    pub async fn leader_status(&self, shard: u32, id: CopyId) -> Result<CopyStatus> {
        self.rpc.call(shard, &GetCopyStatus(id)).await
    }

    /// Asks the shards' leaders for the copy that clients use, waiting for a move to take effect if need be. The
    /// status covers every commit that was acknowledged before the call.
    pub async fn locate(
        &self,
        name: &str,
        database_id: DatabaseId,
    ) -> Result<(PlacementEpoch, CopyStatus)> {
        let deadline = self.rpc.deadline();
        loop {
            let placement = self.existing(name)?;
            if placement.database_id != database_id {
                return Err(dolerite_store::Error::Dropped(name.to_owned()).into());
            }
            for epoch in placement.candidates() {
                let id = epoch.copy_id(database_id);
                let status = self.leader_status(epoch.shard, id).await?;
                if status.ownership == Some(Ownership::Owned) {
                    return Ok((epoch, status));
                }
            }
            deadline.check("the database to finish moving")?;
            self.rpc.pause(0).await;
        }
    }

    /// Gives a commit number that covers every commit of which a client has been told. This must run on the leader
    /// of shard 0.
    pub async fn latest_commit(&self, name: &str) -> Result<CommitNumber> {
        let database_id = self.existing(name)?.database_id;
        if self.view.is_sharded() {
            return Ok(self.locate(name, database_id).await?.1.commit);
        }
        let database = self.engine.shard().database(name);
        let database = database.ok_or_else(|| unknown_database(name))?;
        // A client with `synchronous_commit = off` is told of its commit before that has a number.
        if let Some(tip) = database.tip_receipt() {
            let _ = tip.durable().await;
        }
        Ok(database.commit_number())
    }
}

/// Makes up the placement of a database in shard 0 that is in no table, unless clients cannot use it.
fn unlisted(database: &Database) -> Option<Placement> {
    if is_reserved(database.name()) || database.is_dropped() {
        return None;
    }
    let home = PlacementEpoch {
        number: database.placement_epoch(),
        shard: 0,
    };
    let (name, id) = (database.name(), database.database_id());
    Some(Placement::new(name, id, PlacementPhase::Ready, home))
}

#[derive(Serialize, Deserialize)]
pub(crate) struct GetCopyStatus(CopyId);

impl Request for GetCopyStatus {
    type Response = CopyStatus;
    const TAG: &str = "placement.copy_status";
    const SINCE: ClusterVersion = ClusterVersion::V2;
    const RETRY: Retry = Retry::Idempotent;
}

impl Handler<GetCopyStatus> for Placements {
    async fn handle(
        self: Arc<Self>,
        request: GetCopyStatus,
        context: &mut Context,
    ) -> Result<CopyStatus> {
        self.local_status(context.shard(), request.0).await
    }
}

/// Has a node catch up with shard 0 after a drop or a change to the accounts. Its sessions in other shards pass no
/// read barrier of shard 0, and would otherwise keep the database or a revoked right for a moment. The accounts
/// handle this request, since they have to follow too.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CatchUp;

impl Request for CatchUp {
    type Response = ();
    const TAG: &str = "placement.catch_up";
    const SINCE: ClusterVersion = ClusterVersion::V2;
    const RETRY: Retry = Retry::Idempotent;
    const NEEDS_LEADER: bool = false;
}
