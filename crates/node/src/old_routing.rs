//! What routing, the cache and jobs still call on `Node`. This file goes with their rewrite.

use std::pin::Pin;
use std::sync::{Arc, Weak};

use dolerite_cluster::{CopyStatus, Placement, PlacementEpoch};
use dolerite_engine::Engine;
use dolerite_store::{Database, DatabaseId};

use crate::accounts::Access;
use crate::*;

pub(crate) struct CacheGrant(pub Weak<Node>);

impl crate::commands::BeforeGrant for CacheGrant {
    fn prepare<'a>(
        &'a self,
        database: &'a str,
    ) -> Pin<Box<dyn Future<Output = Result<()>> + Send + 'a>> {
        let node = self.0.upgrade().expect("a session keeps its node");
        Box::pin(async move { node.prepare_grant_on(database).await })
    }
}

impl Node {
    pub(crate) fn home_for(
        &self,
        placement: &Placement,
        misses: usize,
    ) -> (PlacementEpoch, Option<Arc<Engine>>, Arc<Database>) {
        match self.placements.local_copy(placement) {
            Some((epoch, local, copy)) => (epoch, Some(local.engine().clone()), copy),
            None => (
                self.placements.remote_candidate(placement, misses),
                None,
                self.engine
                    .shard()
                    .stand_in(placement.database_id, &placement.name),
            ),
        }
    }
    pub(crate) fn placement(&self, name: &str) -> Result<Option<Placement>> {
        self.placements.get(name)
    }
    pub(crate) fn client_database(&self, name: &str) -> Result<Placement> {
        self.placements.existing(name)
    }
    pub(crate) fn find_database(
        &self,
        identity: &Identity,
        name: &str,
    ) -> Result<(Placement, Access)> {
        self.catalog().find(identity, name)
    }
    pub(crate) async fn locate(
        &self,
        name: &str,
        id: DatabaseId,
    ) -> Result<(PlacementEpoch, CopyStatus)> {
        self.placements.locate(name, id).await
    }
    pub(crate) async fn add_database(
        &self,
        name: &str,
        contents: Option<dolerite_store::SealedFile>,
    ) -> Result<()> {
        self.catalog().add(name, contents).await
    }
    pub(crate) fn is_sharded(&self) -> bool {
        self.view.is_sharded()
    }
    pub(crate) fn follow_accounts(&self) -> Result<()> {
        self.accounts.follow()
    }
}

pub(crate) async fn leave_transaction(session: &mut Session) -> Result<()> {
    if session.state() == TransactionState::Explicit {
        let message = "databases, users, grants and tokens cannot be changed inside a transaction";
        return Err(Error::new(ErrorKind::InTransaction, message));
    }
    settle_batch(session).await
}

pub(crate) async fn settle_batch(session: &mut Session) -> Result<()> {
    let committed = session.commit_batch().await;
    // If they are lost, the client is told that nothing was done, so this must not have been either.
    session.take_receipt().unwrap_or_default().durable().await?;
    committed
}
