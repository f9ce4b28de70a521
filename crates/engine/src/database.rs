//! What the sessions of one database share: idle connections, and the write lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam_utils::CachePadded;
use crossbeam_utils::atomic::AtomicCell;
use dolerite_store::Shard;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::catalog::SharedSchema;
use crate::connection::Connection;
use crate::{Limits, Result, Statistics};

/// How many idle connections a pool keeps beside its first.
const MAX_SPARE_CONNECTIONS: usize = 64;

/// The right to write to one database. Dropping it passes it to whoever has waited longest.
pub(crate) type WriteLock = OwnedSemaphorePermit;

/// The count of sessions that are queued for the write lock.
#[derive(Clone, Default)]
pub(crate) struct WaitingWriters(Arc<AtomicUsize>);

impl WaitingWriters {
    pub fn any(&self) -> bool {
        self.0.load(Relaxed) > 0
    }
}

/// One event loop's idle connections, so that a read touches nothing that another core does.
#[derive(Default)]
struct Pool {
    /// The connection that is borrowed first, without a lock.
    first: AtomicCell<Option<Box<Connection>>>,
    /// These serve while the first is borrowed, as by an open transaction.
    #[expect(clippy::vec_box, reason = "connections come and go in their boxes")]
    spares: Mutex<Vec<Box<Connection>>>,
}

impl Pool {
    fn keep_spare(&self, connection: Box<Connection>) {
        let mut spares = self.spares.lock();
        if spares.len() < MAX_SPARE_CONNECTIONS {
            spares.push(connection);
        }
    }

    fn sweep(&self) -> bool {
        let survives = |connection: &mut Box<Connection>| std::mem::take(&mut connection.was_used);
        let mut spares = std::mem::take(&mut *self.spares.lock());
        spares.retain_mut(survives);
        let mut any_left = !spares.is_empty();
        if let Some(connection) = self.first.take().take_if(survives) {
            any_left = true;
            spares.extend(self.first.swap(Some(connection)));
        }
        spares.into_iter().for_each(|spare| self.keep_spare(spare));
        any_left
    }
}

pub(crate) struct Database {
    pub store: Arc<dolerite_store::Database>,
    pub shard: Arc<Shard>,
    pub limits: Limits,
    pub statistics: Arc<Statistics>,
    pools: Box<[CachePadded<Pool>]>,
    /// All writers share one connection, whose cache then always holds the tip.
    writers_pool: CachePadded<Pool>,
    write_lock: Arc<Semaphore>,
    waiting: WaitingWriters,
    catalog_schema: SharedSchema,
}

impl Database {
    pub fn new(
        store: Arc<dolerite_store::Database>,
        shard: Arc<Shard>,
        limits: Limits,
        statistics: Arc<Statistics>,
        loop_count: usize,
    ) -> Self {
        Self {
            store,
            shard,
            limits,
            statistics,
            pools: (0..loop_count).map(|_| CachePadded::default()).collect(),
            writers_pool: CachePadded::default(),
            write_lock: Arc::new(Semaphore::new(1)),
            waiting: WaitingWriters::default(),
            catalog_schema: SharedSchema::default(),
        }
    }

    /// Fails unless this node takes the database's writes now.
    #[inline]
    pub fn check_is_leader(&self) -> Result<()> {
        match self.shard.writable_term() {
            Some(_) => Ok(self.store.check_ownership()?),
            None => Err(dolerite_store::Error::NotLeader.into()),
        }
    }

    fn pool(&self, loop_index: usize, for_writer: bool) -> &Pool {
        if for_writer {
            &self.writers_pool
        } else {
            &self.pools[loop_index]
        }
    }

    #[inline]
    pub fn check_out(&self, loop_index: usize, for_writer: bool) -> Result<Box<Connection>> {
        let idle = self.pool(loop_index, for_writer).first.take();
        let mut connection = match idle.or_else(|| self.pools[loop_index].spares.lock().pop()) {
            Some(connection) => connection,
            None => self.open_connection()?,
        };
        connection.is_writers = for_writer;
        connection.was_used = true;
        Ok(connection)
    }

    fn open_connection(&self) -> Result<Box<Connection>> {
        let mut connection = Connection::open(&self.store, self.limits, self.waiting.clone())?;
        connection.progress().age.shard = Some(self.shard.clone());
        connection.handle.context_mut().catalog.shared = self.catalog_schema.clone();
        Ok(connection)
    }

    #[inline]
    pub fn check_in(&self, loop_index: usize, connection: Box<Connection>) {
        let pool = self.pool(loop_index, connection.is_writers);
        if let Some(displaced) = pool.first.swap(Some(connection)) {
            self.pools[loop_index].keep_spare(displaced);
        }
    }

    /// Closes the connections that nobody has borrowed since the last call. Returns whether any are left.
    pub fn sweep(&self) -> bool {
        let pools = self.pools.iter().chain([&self.writers_pool]);
        pools.fold(false, |any_left, pool| any_left | pool.sweep())
    }

    /// Takes the write lock if it is free, which it never is while someone waits.
    #[inline]
    pub fn try_lock_for_writing(&self) -> Option<WriteLock> {
        self.write_lock.clone().try_acquire_owned().ok()
    }

    /// Waits for the write lock, first come first served.
    pub async fn lock_for_writing(&self) -> WriteLock {
        struct Waiting<'a>(&'a AtomicUsize);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Relaxed);
            }
        }
        self.waiting.0.fetch_add(1, Relaxed);
        let _waiting = Waiting(&self.waiting.0);
        let lock = self.write_lock.clone().acquire_owned().await;
        lock.expect("the semaphore is never closed")
    }

    pub fn has_waiting_writers(&self) -> bool {
        self.waiting.any()
    }
}
