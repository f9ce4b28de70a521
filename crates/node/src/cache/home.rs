//! Which database holds the cache.
//!
//! Without `--cache-database` the answer comes from the data, so every node and every restored copy gives the
//! same. It is the first of these:
//!
//! 1. `cache`, if the server has marked it as the cache's own;
//! 2. `app`, if a cache's tables are there;
//! 3. `cache`, which is created if it is missing and marked if it is empty.

use std::sync::Arc;

use dolerite_cluster::Placement;
use dolerite_services::cache::{Presence, claim, presence};
use dolerite_store::Database;
use parking_lot::Mutex;

use crate::routing::{Chore, Fruit, mismatch};
use crate::shards::Held;
use crate::{FIRST_DATABASE, Node, Result};
use dolerite_runtime::loop_index;

const OWN_DATABASE: &str = "cache";

/// Of the database that was found, and of `cache`. Another node creates that once `app` has lost its tables.
type DatabaseIds = [Option<u64>; 2];

pub(super) struct Choice {
    /// `--cache-database`
    given: Option<String>,
    /// The search is repeated when the lineages change.
    found: Mutex<Option<(&'static str, DatabaseIds)>>,
}

impl Choice {
    pub fn new(given: Option<&str>) -> Self {
        Self {
            given: given.map(str::to_owned),
            found: Mutex::default(),
        }
    }
}

impl Node {
    pub(super) fn known_cache_database(&self) -> Option<&str> {
        let Choice { given, found } = &self.cache.choice;
        given.as_deref().or_else(|| {
            let (name, database_ids) = (*found.lock())?;
            (self.database_ids_of(name) == database_ids).then_some(name)
        })
    }

    fn database_ids_of(&self, found: &str) -> DatabaseIds {
        [found, OWN_DATABASE].map(|name| Some(self.placement(name).ok()??.database_id))
    }

    /// Whether a search has found the cache in `database`, and a later one may not.
    pub(super) fn may_cache_leave(&self, database: &str) -> bool {
        self.cache.choice.given.is_none() && database != OWN_DATABASE
    }

    /// The databases in which the cache may be, without asking another node or creating anything.
    pub(super) fn possible_cache_databases(&self) -> Vec<&str> {
        match self.known_cache_database() {
            Some(name) => vec![name],
            None => vec![OWN_DATABASE, FIRST_DATABASE],
        }
    }

    pub(super) async fn cache_database(self: &Arc<Self>) -> Result<&str> {
        if let Some(name) = self.known_cache_database() {
            return Ok(name);
        }
        // Read first, so that a `cache` which appears during the search leads to another.
        let [_, own] = self.database_ids_of(OWN_DATABASE);
        let (name, database_id) = Box::pin(self.find_cache()).await?;
        let own = if name == OWN_DATABASE {
            Some(database_id)
        } else {
            own
        };
        *self.cache.choice.found.lock() = Some((name, [Some(database_id), own]));
        Ok(name)
    }

    /// Lets rights on the cache's own database be granted before anyone has used the cache.
    pub(crate) async fn prepare_grant_on(self: &Arc<Self>, database: &str) -> Result<()> {
        if database == OWN_DATABASE && self.client_database(database).is_err() {
            self.cache_database().await?;
        }
        Ok(())
    }

    async fn find_cache(self: &Arc<Self>) -> Result<(&'static str, u64)> {
        self.catch_up().await?;
        if let Ok(own) = self.client_database(OWN_DATABASE)
            && self.look_for_cache(&own, false).await?.is_marked
        {
            return Ok((OWN_DATABASE, own.database_id));
        }
        if let Ok(shared) = self.client_database(FIRST_DATABASE)
            && self.look_for_cache(&shared, false).await?.has_tables
        {
            return Ok((FIRST_DATABASE, shared.database_id));
        }
        match self.router {
            Some(_) => drop(self.ask_leader(0, || Chore::CreateCache).await?),
            None => self.create_cache_database().await?,
        }
        self.catch_up().await?;
        let own = self.client_database(OWN_DATABASE)?;
        self.look_for_cache(&own, true).await?;
        Ok((OWN_DATABASE, own.database_id))
    }

    /// On the leader of shard 0.
    pub(crate) async fn create_cache_database(self: &Arc<Self>) -> Result<()> {
        match self.add_database(OWN_DATABASE, None).await {
            Err(_) if self.client_database(OWN_DATABASE).is_ok() => Ok(()),
            created => created,
        }
    }

    /// With `claims`, an empty database is marked first.
    async fn look_for_cache(self: &Arc<Self>, place: &Placement, claims: bool) -> Result<Presence> {
        if self.router.is_none() {
            let (_, _, database) = self.home_for(place, 0);
            return (self.look_for_cache_here(&self.shards.first, &database, claims)).await;
        }
        let placement_epoch = match self.is_sharded() {
            true => self.locate(&place.name, place.database_id).await?.0,
            false => place.home,
        };
        let id = placement_epoch.id(place.database_id);
        let chore = || Chore::LookForCache { id, claims };
        match self.ask_leader(placement_epoch.shard, chore).await? {
            Fruit::Cache(presence) => Ok(presence),
            _ => Err(mismatch()),
        }
    }

    /// On the leader of the database's shard.
    pub(crate) async fn look_for_cache_here(
        &self,
        held: &Held,
        database: &Arc<Database>,
        claims: bool,
    ) -> Result<Presence> {
        self.catch_up_with(held).await?;
        let session = &mut held.engine.session_on(database, loop_index());
        if claims {
            claim(session).await?;
            session.take_receipt().unwrap_or_default().durable().await?;
        }
        presence(session).await
    }
}
