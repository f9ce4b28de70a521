//! What the sessions of one database share: idle connections, and the queue for the turn to write.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam_utils::CachePadded;
use crossbeam_utils::atomic::AtomicCell;
use dolerite_store::Shard;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::connection::Connection;
use crate::{Limits, Result, Statistics};

/// Beyond the one for each lane.
const MAX_SPARE_CONNECTIONS: usize = 64;

type Seat = AtomicCell<Option<Box<Connection>>>;

/// The right to write. Dropping it passes it to whoever has waited longest.
pub(crate) type Turn = OwnedSemaphorePermit;

/// The count of sessions that are queued for the turn.
#[derive(Clone, Default)]
pub(crate) struct WaitingWriters(Arc<AtomicUsize>);

impl WaitingWriters {
    pub fn any(&self) -> bool {
        self.0.load(Relaxed) > 0
    }
}

/// One event loop's idle connections, so that a read touches nothing that another core does.
#[derive(Default)]
struct Lane {
    seat: Seat,
    /// For when the seat's is out, as in an open transaction.
    #[expect(clippy::vec_box, reason = "connections come and go in their boxes")]
    spares: Mutex<Vec<Box<Connection>>>,
}

impl Lane {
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
        if let Some(connection) = self.seat.take().take_if(survives) {
            any_left = true;
            spares.extend(self.seat.swap(Some(connection)));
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
    lanes: Box<[CachePadded<Lane>]>,
    writers_lane: CachePadded<Lane>,
    turn: Arc<Semaphore>,
    waiting: WaitingWriters,
}

impl Database {
    pub fn new(
        store: Arc<dolerite_store::Database>,
        shard: Arc<Shard>,
        limits: Limits,
        statistics: Arc<Statistics>,
        lanes: usize,
    ) -> Self {
        Self {
            store,
            shard,
            limits,
            statistics,
            lanes: (0..lanes).map(|_| CachePadded::default()).collect(),
            writers_lane: CachePadded::default(),
            turn: Arc::new(Semaphore::new(1)),
            waiting: WaitingWriters::default(),
        }
    }

    /// Fails unless this node takes the database's writes now.
    #[inline]
    pub fn check_is_leader(&self) -> Result<()> {
        match self.shard.leader_term() {
            Some(_) => Ok(self.store.check_ownership()?),
            None => Err(dolerite_store::Error::NotLeader.into()),
        }
    }

    fn seat(&self, lane: usize, for_writer: bool) -> &Seat {
        match for_writer {
            true => &self.writers_lane.seat,
            false => &self.lanes[lane].seat,
        }
    }

    #[inline]
    pub fn borrow(&self, lane: usize, for_writer: bool) -> Result<Box<Connection>> {
        let idle = self.seat(lane, for_writer).take();
        let mut connection = match idle.or_else(|| self.lanes[lane].spares.lock().pop()) {
            Some(connection) => connection,
            None => self.open_connection()?,
        };
        (connection.is_seated, connection.was_used) = (for_writer, true);
        Ok(connection)
    }

    fn open_connection(&self) -> Result<Box<Connection>> {
        let mut connection = Connection::open(&self.store, self.limits, self.waiting.clone())?;
        connection.handle.context_mut().watch.age.shard = Some(self.shard.clone());
        Ok(connection)
    }

    #[inline]
    pub fn give_back(&self, lane: usize, connection: Box<Connection>) {
        let seat = self.seat(lane, connection.is_seated);
        if let Some(displaced) = seat.swap(Some(connection)) {
            self.lanes[lane].keep_spare(displaced);
        }
    }

    /// Closes the connections that nobody has borrowed since the last call. Returns whether any are left.
    pub fn sweep(&self) -> bool {
        let lanes = self.lanes.iter().chain([&self.writers_lane]);
        lanes.fold(false, |any_left, lane| any_left | lane.sweep())
    }

    /// The turn, if it is free. It never is while someone waits.
    #[inline]
    pub fn try_turn(&self) -> Option<Turn> {
        self.turn.clone().try_acquire_owned().ok()
    }

    /// Waits for the turn, first come first served.
    pub async fn turn(&self) -> Turn {
        struct Waiting<'a>(&'a AtomicUsize);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Relaxed);
            }
        }
        self.waiting.0.fetch_add(1, Relaxed);
        let _waiting = Waiting(&self.waiting.0);
        let turn = self.turn.clone().acquire_owned().await;
        turn.expect("the semaphore is never closed")
    }

    pub fn has_waiting_writers(&self) -> bool {
        self.waiting.any()
    }
}
