//! The cache: strings and hashes with expiry, in ordinary tables.
//!
//! A [`Batch`] of [`Command`]s runs on one snapshot, or in one transaction if any of them writes. All that
//! matters is in the tables, so a batch can run on any session of any node that has them. What a [`Cache`]
//! keeps in memory only saves time, or helps to choose what to evict.
//!
//! Invariants:
//!
//! 1. An expired key is missing to every command, whether or not its row has been reclaimed.
//! 2. A batch that only reads writes nothing, and creates no table.
//! 3. An in-memory copy of a key is used only at a commit where SQLite would give the same value.

mod command;
mod eviction;
mod glob;
mod hashes;
mod hot;
mod keys;
mod keyspace;
mod listing;
mod maintenance;
mod presence;
mod recency;
mod statements;
mod tables;
mod transaction;
mod triggers;
mod watch;

use std::hash::BuildHasher;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use dolerite_engine::{Error, ErrorKind, Result, Session};
use dolerite_platform::clock;
use dolerite_store::{CommitNumber, Database};
use parking_lot::{Mutex, MutexGuard};

use crate::{sql, statement};
pub use command::*;
use eviction::Evictor;
pub use glob::matches as matches_pattern;
use hot::{Found, HotKeys, PageChanges};
use keyspace::{Entry, stored};
pub use maintenance::MaintenanceSchedule;
pub use presence::{Presence, mark_if_unused, presence};
use recency::Recency;
use tables::Layouts;
use transaction::Transaction;
use watch::RecentWrites;

/// A write is dropped if it has waited this long for the write lock and its client has left, since the client has
/// probably timed out and will send it again. A client that leaves sooner may just not want the reply.
const LONG_WAIT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The most bytes of names and values, over all numbered databases.
    pub max_size: u64,
    /// The most bytes of in-memory copies of keys that each event loop keeps.
    pub hot_memory: usize,
    /// The most bytes in one value, and in one reply.
    pub max_message: usize,
}

/// What one node keeps in memory for the cache in one database.
pub struct Cache {
    options: Options,
    hasher: foldhash::quality::RandomState,
    loops: Box<[CachePadded<Mutex<LoopCache>>]>,
    changes: std::sync::Arc<PageChanges>,
    recency: Recency,
    writes: RecentWrites,
    /// Only the holder of the database's write lock locks this, so it is never contended.
    writer: CachePadded<tokio::sync::Mutex<Writer>>,
}

/// What one event loop caches. A reader that finds it locked goes to SQLite instead, so a read never waits.
#[derive(Default)]
struct LoopCache {
    layouts: Layouts,
    /// The latest commit that is known to have the schema of `layouts`.
    commit: Option<CommitNumber>,
    hot: HotKeys,
}

/// The state of writers. They run on the tip, whose schema may be newer than the one that readers see.
#[derive(Default)]
struct Writer {
    layouts: Layouts,
    evictor: Evictor,
}

impl Writer {
    async fn enter<'a>(
        &self,
        cache: &'a Cache,
        session: &'a mut Session,
    ) -> Result<Transaction<'a>> {
        let layouts = self.layouts.at(tables::schema(session).await?);
        Ok(Transaction::new(cache, session, layouts))
    }
}

/// The time in milliseconds since 1970.
pub fn now() -> i64 {
    clock::unix_time().as_millis() as i64
}

/// Takes the time as a function, so that a key with no expiry costs no reading of the clock.
#[inline]
fn is_live(expires_at: Option<i64>, now: impl FnOnce() -> i64) -> bool {
    expires_at.is_none_or(|end| now() <= end)
}

impl Cache {
    pub fn new(database: &Database, options: Options, loop_count: usize) -> Self {
        Self {
            options,
            hasher: Default::default(),
            loops: (0..loop_count).map(|_| Default::default()).collect(),
            changes: PageChanges::follow(database),
            recency: Recency::default(),
            writes: RecentWrites::new(),
            writer: Default::default(),
        }
    }

    #[inline]
    fn hash(&self, database: u8, key: &[u8]) -> u64 {
        self.hasher.hash_one((database, key))
    }

    #[inline]
    fn loop_cache(&self, loop_index: usize) -> Option<MutexGuard<'_, LoopCache>> {
        self.loops[loop_index].try_lock()
    }

    /// Runs `batch` as one transaction, and creates the tables that it needs.
    pub async fn write(&self, session: &mut Session, batch: &Batch) -> Result<Outcome> {
        begin_write(session).await?;
        let outcome = self.run_and_evict(session, batch).await;
        sql::end(session, outcome).await
    }

    /// Like [`Cache::write`], but writes nothing and returns `None` if the database has no cache tables at all. The
    /// check is made under the write lock, so that a concurrent `DROP TABLE` cannot slip in after it.
    pub async fn write_if_present(
        &self,
        session: &mut Session,
        batch: &Batch,
    ) -> Result<Option<Outcome>> {
        begin_write(session).await?;
        let outcome = async {
            let schema = tables::schema(session).await?;
            let has_tables = self.writer.lock().await.layouts.has_complete_at(schema)
                || Box::pin(presence(session)).await?.has_tables;
            match has_tables {
                true => self.run_and_evict(session, batch).await.map(Some),
                false => Ok(None),
            }
        }
        .await;
        sql::end(session, outcome).await
    }

    async fn run_and_evict(&self, session: &mut Session, batch: &Batch) -> Result<Outcome> {
        let mut writer = self.writer.lock().await;
        let mut transaction = writer.enter(self, session).await?;
        let outcome = transaction.run(batch).await?;
        let written = transaction.counters.bytes_written;
        self.recency.advance(written, self.options.max_size);
        if writer.evictor.is_due(written) {
            let eviction = writer
                .evictor
                .make_room(&mut transaction, written, usize::MAX);
            Box::pin(eviction).await?;
        }
        writer.layouts = transaction.layouts;
        Ok(outcome)
    }

    /// Runs a `batch` that does not write.
    pub async fn read(
        &self,
        session: &mut Session,
        loop_index: usize,
        batch: &Batch,
    ) -> Result<Outcome> {
        self.begin_read(session, loop_index).await?.run(batch).await
    }

    /// Whether a key or a field of this name, with a value of this length, may be stored.
    pub fn check_size(&self, name: &[u8], length: usize) -> std::result::Result<(), Refusal> {
        if name.len() > LONGEST_NAME {
            Err(Refusal::NameTooLong)
        } else if (name.len() + length) as u64 > self.options.max_size {
            Err(Refusal::LargerThanCache)
        } else if length > self.options.max_message {
            Err(Refusal::LargerThanMessage)
        } else {
            Ok(())
        }
    }

    /// Calls `answer` with a string's value at `commit`, if this event loop has a copy of it in memory.
    #[inline]
    pub fn get_copy<T>(
        &self,
        (loop_index, commit): (usize, CommitNumber),
        (database, key): (u8, &[u8]),
        answer: impl FnOnce(Option<&[u8]>) -> T,
    ) -> Option<T> {
        let mut cached = self
            .loop_cache(loop_index)
            .filter(|cached| cached.commit == Some(commit))?;
        let hash = self.hash(database, key);
        let found = cached
            .hot
            .get((hash, database, key), commit, &self.changes)?;
        let value = found.value_at(now);
        Some(answer(value.inspect(|_| self.recency.touch(hash))))
    }

    /// Reads a string from its table, and keeps a copy in the event loop's cache.
    pub async fn get(
        &self,
        session: &mut Session,
        loop_index: usize,
        (database, key): (u8, &[u8]),
    ) -> Result<Reply> {
        let mut snapshot = self.begin_read(session, loop_index).await?;
        let query = &snapshot.keyspace(database).await?.sql.entry;
        snapshot.session.trace_reads();
        let entry = sql::first_row(snapshot.session, query, &[stored(key)], Entry::read).await?;
        let pages = snapshot.session.take_trace();
        let hash = self.hash(database, key);
        let is_hash = entry.as_ref().is_some_and(|entry| entry.is_hash);
        let found = Found {
            value: entry.as_ref().map(|entry| &entry.value[..]),
            expires_at: entry.as_ref().and_then(|entry| entry.expires_at),
        };
        let is_live = found.value_at(|| snapshot.counters.now).is_some();
        if let Some(mut cached) = snapshot.update_loop_cache().filter(|_| !is_hash) {
            let (place, budget) = ((snapshot.commit, &pages[..]), self.options.hot_memory);
            cached.hot.put((hash, database, key), &found, place, budget);
        }
        Ok(match entry.filter(|_| is_live) {
            None => Reply::Nil,
            Some(_) if is_hash => Reply::Refused(Refusal::WrongKind),
            Some(entry) if entry.value.len() > self.options.max_message => {
                Reply::Refused(Refusal::LargerThanMessage)
            }
            Some(entry) => {
                self.recency.touch(hash);
                Reply::Bytes(entry.value)
            }
        })
    }

    async fn begin_read<'a>(
        &'a self,
        session: &'a mut Session,
        loop_index: usize,
    ) -> Result<ReadTransaction<'a>> {
        let layouts = self
            .loop_cache(loop_index)
            .map(|cached| cached.layouts)
            .unwrap_or_default();
        let (commit, schema) = pin(session).await.inspect_err(|_| session.rollback())?;
        Ok(ReadTransaction {
            transaction: Transaction::new(self, session, layouts.at(schema)),
            loop_index,
            commit,
        })
    }
}

/// Waits for the write lock and opens a transaction, unless the client has given up meanwhile.
async fn begin_write(session: &mut Session) -> Result<()> {
    let queued_at = clock::now();
    sql::begin(session).await?;
    if session.control().has_hung_up() && clock::since(queued_at) > LONG_WAIT {
        session.rollback();
        let message = "the client left while its write waited for the write lock";
        return Err(Error::new(ErrorKind::Cancelled, message));
    }
    Ok(())
}

/// Opens a transaction that only reads. Returns the commit that it sees, and the schema there.
async fn pin(session: &mut Session) -> Result<(CommitNumber, dolerite_engine::SchemaVersion)> {
    sql::run(session, statement!("BEGIN READ ONLY"), &[]).await?;
    let first_read = statement!("SELECT 1 FROM sqlite_schema LIMIT 0");
    sql::run(session, first_read, &[]).await?;
    let commit = session.commit_number().await?;
    Ok((commit, tables::schema(session).await?))
}

/// A transaction that only reads. It ends when this is dropped.
struct ReadTransaction<'a> {
    transaction: Transaction<'a>,
    loop_index: usize,
    commit: CommitNumber,
}

impl<'a> ReadTransaction<'a> {
    /// Stores the layouts that this transaction found in the event loop's cache, and returns that cache. Returns `None`
    /// if it is locked, or already describes a later commit.
    fn update_loop_cache(&self) -> Option<MutexGuard<'a, LoopCache>> {
        let cache = self.transaction.cache;
        let mut cached = (cache.loop_cache(self.loop_index))
            .filter(|cached| cached.commit <= Some(self.commit))?;
        if cached.layouts.schema != self.layouts.schema {
            cached.hot = HotKeys::default();
        }
        (cached.layouts, cached.commit) = (self.layouts, Some(self.commit));
        Some(cached)
    }
}

impl<'a> Deref for ReadTransaction<'a> {
    type Target = Transaction<'a>;

    fn deref(&self) -> &Self::Target {
        &self.transaction
    }
}

impl DerefMut for ReadTransaction<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.transaction
    }
}

impl Drop for ReadTransaction<'_> {
    fn drop(&mut self) {
        drop(self.update_loop_cache());
        self.session.rollback();
    }
}
