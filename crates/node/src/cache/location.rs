//! Finds the database that holds the cache.
//!
//! Without `--cache-database` the answer comes from the data, so every node and every restored copy gives the
//! same. It is the first of these:
//!
//! 1. `cache`, if the server has marked it as the cache's own;
//! 2. `app`, if a cache's tables are there;
//! 3. `cache`, which is created if it is missing and marked if it is empty.

use std::sync::Arc;

use dolerite_cluster::{ClusterVersion, Placement};
use dolerite_engine::Result;
use dolerite_runtime::loop_index;
use dolerite_services::cache::{Presence, mark_if_unused, presence};
use dolerite_store::{CopyId, DatabaseId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::catalog::Catalog;
use crate::cluster_view::ClusterView;
use crate::commands::BeforeGrant;
use crate::config::FIRST_DATABASE;
use crate::error::not_leader;
use crate::placement::Placements;
use crate::rpc::{BoxFuture, Context, Handler, Request, Retry, Rpc};

const OWN_DATABASE: &str = "cache";

/// The result of a search. It holds while both ids stay the same.
#[derive(Clone, Copy)]
struct Found {
    name: &'static str,
    id: DatabaseId,
    /// Another node may create `cache` once `app` has lost the cache's tables.
    id_of_own: Option<DatabaseId>,
}

pub(crate) struct CacheLocation {
    /// The value of `--cache-database`.
    configured: Option<String>,
    found: Mutex<Option<Found>>,
    view: Arc<ClusterView>,
    rpc: Arc<Rpc>,
    placements: Arc<Placements>,
    catalog: Arc<Catalog>,
}

impl CacheLocation {
    pub fn start(
        configured: Option<String>,
        view: Arc<ClusterView>,
        rpc: Arc<Rpc>,
        placements: Arc<Placements>,
        catalog: Arc<Catalog>,
    ) -> Arc<Self> {
        let location = Arc::new(Self {
            configured,
            found: Mutex::default(),
            view,
            rpc,
            placements,
            catalog,
        });
        location.rpc.register::<CreateOwnDatabase>(&location);
        location.rpc.register::<Inspect>(&location);
        location
    }

    /// Gives the cache's database if that needs no search.
    pub(super) fn known(&self) -> Option<&str> {
        self.configured.as_deref().or_else(|| {
            let found = (*self.found.lock())?;
            let is_current = self.id_of(found.name) == Some(found.id)
                && self.id_of(OWN_DATABASE) == found.id_of_own;
            is_current.then_some(found.name)
        })
    }

    fn id_of(&self, database: &str) -> Option<DatabaseId> {
        Some(self.placements.get(database).ok()??.database_id)
    }

    /// Whether a cache in `database` is there only for as long as its tables are.
    pub(super) fn depends_on_tables(&self, database: &str) -> bool {
        self.configured.is_none() && database != OWN_DATABASE
    }

    /// Lists the databases in which the cache may be, without asking another node or creating anything.
    pub(super) fn candidates(&self) -> Vec<&str> {
        match self.known() {
            Some(name) => vec![name],
            None => vec![OWN_DATABASE, FIRST_DATABASE],
        }
    }

    pub(super) fn forget(&self) {
        *self.found.lock() = None;
    }

    pub(super) async fn find(&self) -> Result<&str> {
        if let Some(name) = self.known() {
            return Ok(name);
        }
        // This is read first, so that a `cache` which appears during the search leads to another search.
        let mut id_of_own = self.id_of(OWN_DATABASE);
        let (name, id) = Box::pin(self.search()).await?;
        if name == OWN_DATABASE {
            id_of_own = Some(id);
        }
        *self.found.lock() = Some(Found {
            name,
            id,
            id_of_own,
        });
        Ok(name)
    }

    async fn search(&self) -> Result<(&'static str, DatabaseId)> {
        self.rpc.catch_up().await?;
        if let Ok(own) = self.placements.existing(OWN_DATABASE)
            && self.inspect(&own, false).await?.is_marked
        {
            return Ok((OWN_DATABASE, own.database_id));
        }
        if let Ok(shared) = self.placements.existing(FIRST_DATABASE)
            && self.inspect(&shared, false).await?.has_tables
        {
            return Ok((FIRST_DATABASE, shared.database_id));
        }
        self.rpc.call(0, &CreateOwnDatabase).await?;
        self.rpc.catch_up().await?;
        let own = self.placements.existing(OWN_DATABASE)?;
        self.inspect(&own, true).await?;
        Ok((OWN_DATABASE, own.database_id))
    }

    async fn inspect(&self, placement: &Placement, marks_if_unused: bool) -> Result<Presence> {
        let id = placement.database_id;
        let epoch = match self.view.is_sharded() {
            true => self.placements.locate(&placement.name, id).await?.0,
            false => placement.home,
        };
        let request = Inspect {
            copy: epoch.copy_id(id),
            marks_if_unused,
        };
        self.rpc.call(epoch.shard, &request).await
    }
}

/// Lets rights on the cache's own database be granted before anyone has used the cache.
impl BeforeGrant for CacheLocation {
    fn prepare<'a>(&'a self, database: &'a str) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            if database == OWN_DATABASE && self.placements.existing(database).is_err() {
                self.find().await?;
            }
            Ok(())
        })
    }
}

/// Has the leader of shard 0 create the database `cache`, unless it exists.
#[derive(Serialize, Deserialize)]
pub(crate) struct CreateOwnDatabase;

impl Request for CreateOwnDatabase {
    type Response = ();
    const TAG: &str = "cache.create_database";
    const SINCE: ClusterVersion = ClusterVersion::V2;
    const RETRY: Retry = Retry::Idempotent;
}

impl Handler<CreateOwnDatabase> for CacheLocation {
    async fn handle(self: Arc<Self>, _: CreateOwnDatabase, _: &mut Context) -> Result<()> {
        match self.catalog.add(OWN_DATABASE, None).await {
            Err(_) if self.placements.existing(OWN_DATABASE).is_ok() => Ok(()),
            created => created,
        }
    }
}

/// Asks a shard's leader whether a database holds a cache.
#[derive(Serialize, Deserialize)]
pub(crate) struct Inspect {
    copy: CopyId,
    /// An empty database is first marked as the cache's own.
    marks_if_unused: bool,
}

impl Request for Inspect {
    type Response = Presence;
    const TAG: &str = "cache.inspect";
    const SINCE: ClusterVersion = ClusterVersion::V2;
    const RETRY: Retry = Retry::Idempotent;
}

impl Handler<Inspect> for CacheLocation {
    async fn handle(self: Arc<Self>, request: Inspect, context: &mut Context) -> Result<Presence> {
        let local = context.shard();
        let database = local.shard().database_by_id(request.copy);
        let database = database.ok_or_else(not_leader)?;
        self.rpc.catch_up_with(local).await?;
        let session = &mut local.engine().session_on(&database, loop_index());
        if request.marks_if_unused {
            mark_if_unused(session).await?;
            session.wait_until_durable().await?;
        }
        presence(session).await
    }
}
