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
//! 3. A copy of a key is used only at a commit where SQLite would give the same.

mod command;
mod eviction;
mod glob;
mod hashes;
mod hot;
mod keys;
mod keyspace;
mod listing;
mod presence;
mod recency;
mod statements;
mod tables;
mod transaction;
mod triggers;
mod upkeep;
mod watch;

use std::hash::BuildHasher;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant, SystemTime};

use crossbeam_utils::CachePadded;
use dolerite_engine::{Error, ErrorKind, Result, Session};
use dolerite_store::Database;
use parking_lot::{Mutex, MutexGuard};

use crate::{sql, statement};
pub use command::*;
use eviction::Evictor;
pub use glob::matches as matches_pattern;
use hot::{Found, HotKeys, PageChanges};
use keyspace::{Entry, stored};
pub use presence::{Presence, claim, presence};
use recency::Recency;
use tables::Layouts;
use transaction::Transaction;
pub use upkeep::Outlook;
use watch::RecentWrites;

/// A client that leaves while its write has waited this long has given up on it, and may send it again. One
/// that leaves sooner may only not care for the reply.
const LONG_WAIT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Bytes of names and values, over all numbered databases.
    pub max_size: u64,
    /// Bytes of copies of keys that each core keeps.
    pub hot_memory: usize,
    /// Bytes in one value, and in one reply.
    pub max_message: usize,
}

/// What one node keeps in memory for the cache in one database.
pub struct Cache {
    options: Options,
    hasher: foldhash::quality::RandomState,
    lanes: Box<[CachePadded<Mutex<Lane>>]>,
    changes: std::sync::Arc<PageChanges>,
    recency: Recency,
    writes: RecentWrites,
    /// Taken with the turn to write, so nobody ever waits for it.
    writer: CachePadded<tokio::sync::Mutex<Writer>>,
}

/// One core's own. Whoever finds it taken does without, so a read never waits.
#[derive(Default)]
struct Lane {
    layouts: Layouts,
    /// The latest commit that is known to have the schema of `layouts`.
    commit: Option<u64>,
    hot: HotKeys,
}

/// Writers are ahead of readers, and may see another schema.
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

/// In milliseconds since 1970.
pub fn now() -> i64 {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    elapsed.as_millis() as i64
}

/// The clock is read only for a key that expires.
#[inline]
fn is_live(expires_at: Option<i64>, now: impl FnOnce() -> i64) -> bool {
    expires_at.is_none_or(|end| now() <= end)
}

impl Cache {
    pub fn new(database: &Database, options: Options, lanes: usize) -> Self {
        Self {
            options,
            hasher: Default::default(),
            lanes: (0..lanes).map(|_| Default::default()).collect(),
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
    fn lane(&self, lane: usize) -> Option<MutexGuard<'_, Lane>> {
        self.lanes[lane].try_lock()
    }

    /// Runs `batch` as one transaction. Whatever comes of it waits for the session's receipt.
    pub async fn write(&self, session: &mut Session, batch: &Batch) -> Result<Outcome> {
        let queued_at = Instant::now();
        sql::begin(session).await?;
        let outcome = async {
            if session.control().has_hung_up() && queued_at.elapsed() > LONG_WAIT {
                let message = "the client left while its write waited for the write lock";
                return Err(Error::new(ErrorKind::Cancelled, message));
            }
            let mut writer = self.writer.lock().await;
            let mut transaction = writer.enter(self, session).await?;
            let outcome = transaction.run(batch).await?;
            let written = transaction.tally.bytes_written;
            self.recency.advance(written, self.options.max_size);
            if writer.evictor.is_due(written) {
                Box::pin(
                    writer
                        .evictor
                        .make_room(&mut transaction, written, usize::MAX),
                )
                .await?;
            }
            writer.layouts = transaction.layouts;
            Ok(outcome)
        }
        .await;
        sql::end(session, outcome).await
    }

    /// Runs a `batch` that does not write.
    pub async fn read(&self, session: &mut Session, lane: usize, batch: &Batch) -> Result<Outcome> {
        self.snapshot(session, lane).await?.run(batch).await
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

    /// Shows `answer` a string's value at `commit`, if this core has a copy of it.
    #[inline]
    pub fn get_copy<T>(
        &self,
        (lane, commit): (usize, u64),
        (database, key): (u8, &[u8]),
        answer: impl FnOnce(Option<&[u8]>) -> T,
    ) -> Option<T> {
        let mut lane = self.lane(lane).filter(|lane| lane.commit == Some(commit))?;
        let hash = self.hash(database, key);
        let found = lane.hot.get((hash, database, key), commit, &self.changes)?;
        let value = found.value_at(now);
        Some(answer(value.inspect(|_| self.recency.note_use(hash))))
    }

    /// Reads a string from its table, and leaves a copy with the core.
    pub async fn get(
        &self,
        session: &mut Session,
        lane: usize,
        (database, key): (u8, &[u8]),
    ) -> Result<Reply> {
        let mut snapshot = self.snapshot(session, lane).await?;
        let query = &snapshot.keyspace(database).await?.sql.entry;
        snapshot.session.trace_reads();
        let entry = sql::first_row(snapshot.session, query, &[stored(key)], Entry::read).await?;
        let pages = snapshot.session.take_trace();
        let (hash, is_hash) = (
            self.hash(database, key),
            entry.as_ref().is_some_and(|one| one.is_hash),
        );
        let found = Found {
            value: entry.as_ref().map(|entry| &entry.value[..]),
            expires_at: entry.as_ref().and_then(|entry| entry.expires_at),
        };
        let is_live = found.value_at(|| snapshot.tally.now).is_some();
        if let Some(mut lane) = snapshot.update_lane().filter(|_| !is_hash) {
            let (place, budget) = ((snapshot.commit, &pages[..]), self.options.hot_memory);
            lane.hot.put((hash, database, key), &found, place, budget);
        }
        Ok(match entry.filter(|_| is_live) {
            None => Reply::Nil,
            Some(_) if is_hash => Reply::Refused(Refusal::WrongKind),
            Some(entry) if entry.value.len() > self.options.max_message => {
                Reply::Refused(Refusal::LargerThanMessage)
            }
            Some(entry) => {
                self.recency.note_use(hash);
                Reply::Bytes(entry.value)
            }
        })
    }

    async fn snapshot<'a>(&'a self, session: &'a mut Session, lane: usize) -> Result<Snapshot<'a>> {
        let layouts = self.lane(lane).map(|lane| lane.layouts).unwrap_or_default();
        let (commit, schema) = pin(session).await.inspect_err(|_| session.rollback())?;
        Ok(Snapshot {
            transaction: Transaction::new(self, session, layouts.at(schema)),
            lane,
            commit,
        })
    }
}

/// Opens a transaction that only reads. Returns the commit that it sees, and the schema there.
async fn pin(session: &mut Session) -> Result<(u64, dolerite_engine::SchemaVersion)> {
    sql::run(session, statement!("BEGIN READ ONLY"), &[]).await?;
    sql::run(
        session,
        statement!("SELECT 1 FROM sqlite_schema LIMIT 0"),
        &[],
    )
    .await?;
    Ok((
        session.commit_number().await?,
        tables::schema(session).await?,
    ))
}

/// A transaction that only reads. It ends when this is dropped.
struct Snapshot<'a> {
    transaction: Transaction<'a>,
    lane: usize,
    commit: u64,
}

impl<'a> Snapshot<'a> {
    /// Tells the core what this has learnt, and returns it unless it is busy or knows of a later commit.
    fn update_lane(&self) -> Option<MutexGuard<'a, Lane>> {
        let cache = self.transaction.cache;
        let mut lane = (cache.lane(self.lane)).filter(|lane| lane.commit <= Some(self.commit))?;
        if lane.layouts.schema != self.layouts.schema {
            lane.hot = HotKeys::default();
        }
        (lane.layouts, lane.commit) = (self.layouts, Some(self.commit));
        Some(lane)
    }
}

impl<'a> Deref for Snapshot<'a> {
    type Target = Transaction<'a>;

    fn deref(&self) -> &Self::Target {
        &self.transaction
    }
}

impl DerefMut for Snapshot<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.transaction
    }
}

impl Drop for Snapshot<'_> {
    fn drop(&mut self) {
        drop(self.update_lane());
        self.session.rollback();
    }
}
