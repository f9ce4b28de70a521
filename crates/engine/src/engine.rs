//! Hands out sessions, and lets go of databases that are not in use.

use std::sync::Arc;

use dolerite_store::{CopyId, DatabaseId, Shard};
use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::database::Database;
use crate::{Error, ErrorKind, Limits, Result, Session, Statistics, ffi};

/// The engine of one shard.
pub struct Engine {
    shard: Arc<Shard>,
    limits: Limits,
    statistics: Arc<Statistics>,
    loop_count: usize,
    databases: Mutex<OpenDatabases>,
}

#[derive(Default)]
struct OpenDatabases {
    entries: HashMap<CopyId, Entry>,
    /// Counts the calls of [`Engine::open`], to order the entries by their last use.
    clock: u64,
    /// The number of entries at which idle ones are next looked for.
    high_water: usize,
}

struct Entry {
    database: Arc<Database>,
    used_at: u64,
}

impl Entry {
    /// Whether no session uses the database. Only the holder of the map's lock can hand out another reference.
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.database) == 1
    }
}

impl Engine {
    /// `loop_count` is the number of event loops that will run sessions. SQLite must not have been
    /// used in the process before the first engine is made.
    pub fn new(shard: Arc<Shard>, limits: Limits, loop_count: usize) -> Result<Self> {
        ffi::initialize()?;
        Ok(Self {
            shard,
            limits,
            statistics: Arc::default(),
            loop_count,
            databases: Mutex::default(),
        })
    }

    /// An engine for another of the node's shards, with the same limits and statistics.
    pub fn for_shard(&self, shard: Arc<Shard>) -> Self {
        Self {
            shard,
            limits: self.limits,
            statistics: self.statistics.clone(),
            loop_count: self.loop_count,
            databases: Mutex::default(),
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
        self.loop_count
    }

    pub fn statistics(&self) -> &Statistics {
        &self.statistics
    }

    /// A session on the named database, which will mostly run on the event loop with this index.
    pub fn session(&self, name: &str, loop_index: usize) -> Result<Session> {
        let store = self.shard.database(name).ok_or_else(|| {
            let message = format!("database \"{name}\" does not exist");
            Error::new(ErrorKind::UnknownDatabase, message)
        })?;
        Ok(self.session_on(&store, loop_index))
    }

    /// `store` is one of the shard's databases.
    pub fn session_on(&self, store: &Arc<dolerite_store::Database>, loop_index: usize) -> Session {
        self.new_session(self.open(store), loop_index)
    }

    /// Takes a database's write lock, and holds it until the result is dropped.
    pub async fn lock_for_writing(
        &self,
        store: &Arc<dolerite_store::Database>,
    ) -> impl Send + use<> {
        let database = self.open(store);
        (database.lock_for_writing().await, database)
    }

    /// A session on a database that has no copy on this node. It has settings and cursors, and can begin a transaction,
    /// but every read and write fails with [`ErrorKind::NotLeader`].
    pub fn session_without_copy(&self, id: DatabaseId, name: &str, loop_index: usize) -> Session {
        self.new_session(self.placeholder(id, name), loop_index)
    }

    /// A session on a database of its own that has no tables, and in which it must not be allowed to write.
    pub fn empty_session(&self, name: &str, loop_index: usize) -> Result<Session> {
        let database = self.new_database(self.shard.empty_database(name)?);
        Ok(self.new_session(database, loop_index))
    }

    fn new_session(&self, database: Arc<Database>, loop_index: usize) -> Session {
        Session::new(database, loop_index % self.loop_count, Arc::default())
    }

    pub(crate) fn placeholder(&self, id: DatabaseId, name: &str) -> Arc<Database> {
        self.new_database(self.shard.stand_in(id, name))
    }

    fn new_database(&self, store: Arc<dolerite_store::Database>) -> Arc<Database> {
        Arc::new(Database::new(
            store,
            self.shard.clone(),
            self.limits,
            self.statistics.clone(),
            self.loop_count,
        ))
    }

    pub(crate) fn open(&self, store: &Arc<dolerite_store::Database>) -> Arc<Database> {
        let mut open = self.databases.lock();
        open.clock += 1;
        let used_at = open.clock;
        let entry = open
            .entries
            .entry(store.copy_id())
            .or_insert_with(|| Entry {
                database: self.new_database(store.clone()),
                used_at,
            });
        entry.used_at = used_at;
        let database = entry.database.clone();
        let evicted = open.evict(self.limits.max_idle_databases);
        // Closing connections is slow, so it must not happen under the lock.
        drop(open);
        drop(evicted);
        database
    }

    /// Closes the connections that have not been used since the last call.
    pub fn sweep(&self) {
        let databases = Vec::from_iter(
            self.databases
                .lock()
                .entries
                .values()
                .map(|entry| entry.database.clone()),
        );
        let cold = databases.into_iter().filter(|database| !database.sweep());
        let cold = Vec::from_iter(cold.map(|database| database.store.copy_id()));
        let entries = &mut self.databases.lock().entries;
        for id in cold {
            if entries.get(&id).is_some_and(Entry::is_idle) {
                entries.remove(&id);
            }
        }
    }
}

impl OpenDatabases {
    /// Removes the least recently used of the idle databases, half the limit at a time so that it is seldom done.
    fn evict(&mut self, limit: usize) -> Vec<Entry> {
        if self.entries.len() <= self.high_water.max(limit) {
            return Vec::new();
        }
        let idle = self.entries.iter().filter(|(_, entry)| entry.is_idle());
        let mut idle = Vec::from_iter(idle.map(|(id, entry)| (entry.used_at, *id)));
        idle.sort_unstable();
        idle.truncate(idle.len().saturating_sub(limit / 2));
        let evicted = idle
            .iter()
            .filter_map(|(_, id)| self.entries.remove(id))
            .collect();
        self.high_water = self.entries.len() + limit / 2;
        evicted
    }
}
