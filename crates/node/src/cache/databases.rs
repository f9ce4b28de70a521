//! Keeps the in-memory state of the cache in each database that holds one, and deletes expired keys.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use dolerite_engine::{Result, Session};
use dolerite_platform::clock;
use dolerite_runtime::loop_index;
use dolerite_services::cache::{Batch, Cache, MaintenanceSchedule, Options, Outcome, presence};
use dolerite_store::{CopyId, Database};
use futures_lite::future::yield_now;
use parking_lot::Mutex;

use super::location::CacheLocation;
use crate::placement::Placements;
use crate::shards::LocalShard;

/// How often the leader looks for expired keys.
const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(500);

/// The cache in one copy of one database.
pub(super) struct DatabaseCache {
    pub keys: Cache,
    /// The cookie of the last schema in which the cache's tables were seen.
    schema_with_tables: Mutex<Option<u32>>,
}

impl DatabaseCache {
    pub async fn has_tables(&self, session: &mut Session) -> Result<bool> {
        let schema = session.durable_schema();
        if schema.is_some() && schema == *self.schema_with_tables.lock() {
            return Ok(true);
        }
        let has_tables = presence(session).await?.has_tables;
        *self.schema_with_tables.lock() = schema.filter(|_| has_tables);
        Ok(has_tables)
    }

    /// Creates the cache's tables if they are missing, unless it `needs_tables`, in which case it gives `None`.
    pub async fn write(
        &self,
        session: &mut Session,
        batch: &Batch,
        needs_tables: bool,
    ) -> Result<Option<Outcome>> {
        match needs_tables {
            true => Box::pin(self.keys.write_if_present(session, batch)).await,
            false => self.keys.write(session, batch).await.map(Some),
        }
    }
}

/// There is more than one cache only after a drop or a move, or if the nodes differ in `--cache-database`.
pub(super) struct DatabaseCaches {
    caches: Mutex<Vec<(Weak<Database>, Arc<DatabaseCache>)>>,
    options: Options,
    loop_count: usize,
}

/// The result of the last maintenance of one database.
#[derive(Default)]
struct LastMaintenance {
    schedule: Option<(CopyId, MaintenanceSchedule)>,
    has_failed: bool,
}

impl DatabaseCaches {
    pub fn new(options: Options, loop_count: usize) -> Self {
        Self {
            caches: Mutex::default(),
            options,
            loop_count,
        }
    }

    pub fn of(&self, database: &Arc<Database>) -> Arc<DatabaseCache> {
        let wanted = Arc::downgrade(database);
        let mut caches = self.caches.lock();
        if let Some((_, cache)) = caches.iter().find(|(one, _)| one.ptr_eq(&wanted)) {
            return cache.clone();
        }
        caches.retain(|(one, _)| one.upgrade().is_some_and(|one| !one.is_dropped()));
        let cache = Arc::new(DatabaseCache {
            keys: Cache::new(database, self.options, self.loop_count),
            schema_with_tables: Mutex::default(),
        });
        caches.push((wanted, cache.clone()));
        cache
    }

    /// Deletes expired and evicted keys wherever this node leads. It never returns.
    pub async fn maintain(&self, location: &CacheLocation, placements: &Placements) {
        let mut last = BTreeMap::new();
        loop {
            clock::sleep(MAINTENANCE_INTERVAL).await;
            for name in location.candidates() {
                if let Ok(placement) = placements.existing(name)
                    && let Some((_, shard, copy)) = placements.local_copy(&placement)
                {
                    let last = last.entry(name).or_default();
                    self.maintain_copy(&shard, &copy, last).await;
                }
            }
        }
    }

    async fn maintain_copy(
        &self,
        local: &LocalShard,
        copy: &Arc<Database>,
        last: &mut LastMaintenance,
    ) {
        let leads = || local.shard().writable_term().is_some() && copy.check_ownership().is_ok();
        let has_nothing_due = last.schedule.is_some_and(|(id, schedule)| {
            id == copy.copy_id() && schedule.is_as_of(copy.commit_number()) && !schedule.is_due()
        });
        if !leads() || has_nothing_due {
            return;
        }
        let mut session = local.engine().session_on(copy, loop_index());
        let schedule = self.delete_due_keys(&mut session).await;
        if let Err(error) = &schedule
            && !last.has_failed
            && leads()
        {
            tracing::warn!("cannot reclaim the cache's keys: {error}");
        }
        last.has_failed = schedule.is_err();
        last.schedule = schedule.ok().map(|schedule| (copy.copy_id(), schedule));
    }

    async fn delete_due_keys(&self, session: &mut Session) -> Result<MaintenanceSchedule> {
        if let Some(schedule) = MaintenanceSchedule::without_cache(session).await? {
            return Ok(schedule);
        }
        let cache = &self.of(session.database()).keys;
        let loop_index = session.loop_index();
        loop {
            let schedule = cache.maintenance_schedule(session, loop_index).await?;
            if !schedule.is_due() {
                return Ok(schedule);
            }
            let has_more = cache.maintain(session).await?;
            session.wait_until_durable().await?;
            // Keys that have expired meanwhile wait for the next round, so that many share a commit.
            if !has_more {
                return Ok(schedule);
            }
            yield_now().await;
        }
    }
}
