//! Hands out sessions, and lets go of databases that are not in use.

use std::sync::Arc;

use dolerite_store::Shard;
use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::database::Database;
use crate::{Error, ErrorKind, Limits, Result, Session, Statistics, ffi};

pub struct Engine {
    shard: Arc<Shard>,
    limits: Limits,
    statistics: Arc<Statistics>,
    lanes: usize,
    in_use: Mutex<InUse>,
}

#[derive(Default)]
struct InUse {
    /// By id, each with the count of sessions at which it last got one.
    databases: HashMap<u64, (u64, Arc<Database>)>,
    sessions: u64,
    /// The number of databases at which idle ones are next looked for.
    high_water: usize,
}

/// No session has it. Only the map's lock can hand out another reference.
fn is_idle(database: &Arc<Database>) -> bool {
    Arc::strong_count(database) == 1
}

impl Engine {
    /// `lanes` is the number of threads that will run sessions side by side. SQLite must not have been
    /// used in the process before the first engine is made.
    pub fn new(shard: Arc<Shard>, limits: Limits, lanes: usize) -> Result<Self> {
        ffi::initialize()?;
        Ok(Self {
            shard,
            limits,
            statistics: Arc::default(),
            lanes,
            in_use: Mutex::default(),
        })
    }

    /// One for another of the node's shards, with the same limits and statistics.
    pub fn for_shard(&self, shard: Arc<Shard>) -> Self {
        Self {
            shard,
            limits: self.limits,
            statistics: self.statistics.clone(),
            lanes: self.lanes,
            in_use: Mutex::default(),
        }
    }

    /// Configures SQLite, for a program that uses it directly before it makes an engine.
    pub fn initialize() -> Result<()> {
        ffi::initialize()
    }

    pub fn shard(&self) -> &Arc<Shard> {
        &self.shard
    }

    pub fn loop_count(&self) -> usize {
        self.lanes
    }

    pub fn statistics(&self) -> &Statistics {
        &self.statistics
    }

    /// A session on the named database, which will mostly run on the thread of `lane`.
    pub fn session(&self, name: &str, lane: usize) -> Result<Session> {
        let store = self.shard.database(name).ok_or_else(|| {
            let message = format!("database \"{name}\" does not exist");
            Error::new(ErrorKind::UnknownDatabase, message)
        })?;
        Ok(self.session_on(&store, lane))
    }

    /// `store` is one of the shard's databases, or a stand-in for one.
    pub fn session_on(&self, store: &Arc<dolerite_store::Database>, lane: usize) -> Session {
        Session::new(self.open(store), lane % self.lanes)
    }

    /// Waits in the writers' queue, and keeps them waiting until the result is dropped.
    pub async fn lock_for_writing(
        &self,
        store: &Arc<dolerite_store::Database>,
    ) -> impl Send + use<> {
        let database = self.open(store);
        (database.turn().await, database)
    }

    pub(crate) fn open(&self, store: &Arc<dolerite_store::Database>) -> Arc<Database> {
        let mut in_use = self.in_use.lock();
        in_use.sessions += 1;
        let now = in_use.sessions;
        let open = || {
            (
                0,
                Arc::new(Database::new(
                    store.clone(),
                    self.shard.clone(),
                    self.limits,
                    self.statistics.clone(),
                    self.lanes,
                )),
            )
        };
        let (used_at, database) = in_use.databases.entry(store.id()).or_insert_with(open);
        *used_at = now;
        let database = database.clone();
        let evicted = in_use.evict(self.limits.max_idle_databases);
        drop(in_use);
        drop(evicted);
        database
    }

    /// Closes the connections that have not been used since the last call.
    pub fn sweep(&self) {
        let in_use = self.in_use.lock().databases.clone();
        let is_cold = |(_, (_, database)): &(u64, (u64, Arc<Database>))| !database.sweep();
        let cold: Vec<u64> = in_use
            .into_iter()
            .filter(is_cold)
            .map(|(id, _)| id)
            .collect();
        let databases = &mut self.in_use.lock().databases;
        for id in cold {
            if databases.get(&id).is_some_and(|(_, one)| is_idle(one)) {
                databases.remove(&id);
            }
        }
    }
}

impl InUse {
    /// Drops the longest unused of the idle databases, half the limit at a time so that it is seldom done.
    fn evict(&mut self, limit: usize) -> Vec<(u64, Arc<Database>)> {
        if self.databases.len() <= self.high_water.max(limit) {
            return Vec::new();
        }
        let idle = self.databases.iter().filter(|(_, (_, one))| is_idle(one));
        let mut idle: Vec<(u64, u64)> = idle.map(|(id, (used_at, _))| (*used_at, *id)).collect();
        idle.sort_unstable();
        idle.truncate(idle.len().saturating_sub(limit / 2));
        let evicted = idle.iter().filter_map(|(_, id)| self.databases.remove(id));
        let evicted = evicted.collect();
        self.high_water = self.databases.len() + limit / 2;
        evicted
    }
}
