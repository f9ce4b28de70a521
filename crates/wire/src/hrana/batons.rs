//! Streams between requests, and the batons that take them up again.
//!
//! A parked stream has no task. Its session is polled once, with a waker that sends it to the warden, so
//! it costs nothing until a timeout is due or the server stops.

use std::collections::BTreeMap;
use std::fmt;
use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use dolerite_node::{Advice, Identity, Node};
use futures_lite::future::or;
use futures_timer::Delay;
use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::stream::Stream;
use crate::http::Failure;

/// A stream counts as one more for each of these that it stores.
const STORED_BYTES_PER_PLACE: usize = 64 << 10;
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// A baton works only for the login and database that it was given to.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Owner {
    pub identity: Identity,
    pub database: String,
}

#[derive(Clone, Copy)]
pub(super) struct Baton {
    serial: u64,
    secret: u128,
}

impl fmt::Display for Baton {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:x}-{:032x}", self.serial, self.secret)
    }
}

impl Baton {
    fn parse(text: &str) -> Option<Self> {
        let (serial, secret) = text.split_once('-')?;
        Some(Self {
            serial: u64::from_str_radix(serial, 16).ok()?,
            secret: u128::from_str_radix(secret, 16).ok()?,
        })
    }
}

/// A baton that may be sent before its stream is parked.
pub(super) struct Reservation {
    pub baton: Baton,
    /// Where to send the stream, if the client comes for it early.
    claim: oneshot::Receiver<oneshot::Sender<Stream>>,
    claimant: Option<oneshot::Sender<Stream>>,
}

impl Reservation {
    /// Ready once the next request is waiting for the stream, or none ever will.
    pub async fn claimed(&mut self) {
        if !self.claim.is_terminated() {
            self.claimant = (&mut self.claim).await.ok();
        }
    }
}

pub(crate) struct Batons {
    table: Mutex<Table>,
    warden: mpsc::UnboundedSender<Arc<Parked>>,
    max_streams: usize,
    idle_limit: Duration,
}

#[derive(Default)]
struct Table {
    by_owner: HashMap<Owner, Holdings>,
    last_serial: u64,
    places: usize,
}

#[derive(Default)]
struct Holdings {
    /// By whether work would be lost with the stream, then by age: the order in which they are given up.
    entries: BTreeMap<(bool, u64), Entry>,
    places: usize,
}

struct Entry {
    secret: u128,
    places: usize,
    since: Instant,
    whereabouts: Whereabouts,
}

enum Whereabouts {
    Parked(Spot),
    InUse(oneshot::Sender<oneshot::Sender<Stream>>),
}

struct Parked {
    stream: Mutex<Option<Stream>>,
    warden: mpsc::UnboundedSender<Arc<Parked>>,
}

/// Dropping it ends the stream, which its own waker would otherwise keep alive.
struct Spot(Arc<Parked>);

impl Drop for Spot {
    fn drop(&mut self) {
        self.0.stream.lock().take();
    }
}

impl Wake for Parked {
    fn wake(self: Arc<Self>) {
        // The warden lasts as long as the process.
        let _ = self.warden.clone().send(self);
    }
}

impl Parked {
    fn police(self: &Arc<Self>) {
        let waker = Waker::from(self.clone());
        self.stream.lock().take_if(|stream| {
            let waiting = pin!(stream.session.wait_for_client(pending::<()>()));
            waiting.poll(&mut Context::from_waker(&waker)).is_ready()
        });
    }
}

impl Batons {
    pub fn start(node: &Node) -> Arc<Self> {
        let (warden, mut woken) = mpsc::unbounded_channel();
        let batons = Arc::new(Self {
            table: Mutex::default(),
            warden,
            max_streams: node.limits().max_streams,
            idle_limit: node.limits().idle_stream_timeout,
        });
        node.spawn(async move {
            while let Some(parked) = woken.recv().await {
                parked.police();
            }
        });
        let swept = batons.clone();
        node.spawn(async move {
            loop {
                Delay::new(SWEEP_INTERVAL).await;
                swept.sweep();
            }
        });
        batons
    }

    pub(super) fn reserve(&self, owner: &Owner) -> Reservation {
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).expect("the system gave random bytes when the server started");
        let secret = u128::from_le_bytes(secret);
        let (notice, claim) = oneshot::channel();
        let entry = Entry {
            secret,
            places: 0,
            since: Instant::now(),
            whereabouts: Whereabouts::InUse(notice),
        };
        let mut table = self.table.lock();
        table.last_serial += 1;
        let serial = table.last_serial;
        table.insert(owner, (true, serial), entry);
        Reservation {
            baton: Baton { serial, secret },
            claim,
            claimant: None,
        }
    }

    pub(super) fn park(&self, owner: &Owner, mut reservation: Reservation, stream: Stream) {
        let key = (!stream.is_autocommit(), reservation.baton.serial);
        let places = 1 + stream.stored_size() / STORED_BYTES_PER_PLACE;
        let mut table = self.table.lock();
        if table.remove(owner, reservation.baton).is_none() {
            drop(table);
            let claimant = (reservation.claimant).or_else(|| reservation.claim.try_recv().ok());
            if let Some(claimant) = claimant {
                drop(claimant.send(stream));
            }
            return;
        }
        let evicted = table.make_room(self.max_streams.saturating_sub(places));
        let parked = Arc::new(Parked {
            stream: Mutex::new(Some(stream)),
            warden: self.warden.clone(),
        });
        let entry = Entry {
            secret: reservation.baton.secret,
            places,
            since: Instant::now(),
            whereabouts: Whereabouts::Parked(Spot(parked.clone())),
        };
        table.insert(owner, key, entry);
        // Ending a session can take a while.
        drop((table, evicted));
        parked.police();
    }

    pub(super) async fn take(&self, owner: &Owner, baton: &str) -> Result<Stream, Failure> {
        let stream = match Baton::parse(baton) {
            Some(baton) => self.claim(owner, baton).await,
            None => None,
        };
        stream.ok_or_else(|| {
            let message = "the stream has expired, so this request was not run: its baton was used \
                           before, was idle too long (--idle-stream-timeout), made room for others \
                           (--max-streams), or is not from this run of the server";
            Failure::new("STREAM_EXPIRED", message).with_advice(Advice::Retry)
        })
    }

    async fn claim(&self, owner: &Owner, baton: Baton) -> Option<Stream> {
        let handover = {
            let mut table = self.table.lock();
            let entry = table.remove(owner, baton)?;
            match entry.whereabouts {
                Whereabouts::Parked(spot) => {
                    drop(table);
                    let stream = spot.0.stream.lock().take();
                    return stream.filter(|_| entry.since.elapsed() < self.idle_limit);
                }
                // Under the lock, so that `park` finds either the entry or the claim.
                Whereabouts::InUse(notice) => {
                    let (claimant, handover) = oneshot::channel();
                    notice.send(claimant).ok()?;
                    handover
                }
            }
        };
        handover.await.ok()
    }

    fn sweep(&self) {
        let now = Instant::now();
        let is_over = |_: &(bool, u64), entry: &mut Entry| match &entry.whereabouts {
            Whereabouts::Parked(_) => now.duration_since(entry.since) >= self.idle_limit,
            Whereabouts::InUse(notice) => notice.is_closed(),
        };
        let mut ended = Vec::new();
        let mut table = self.table.lock();
        table.by_owner.retain(|_, holdings| {
            for (_, entry) in holdings.entries.extract_if(.., is_over) {
                holdings.places -= entry.places;
                ended.push(entry);
            }
            !holdings.entries.is_empty()
        });
        table.places -= ended.iter().map(|entry| entry.places).sum::<usize>();
        drop((table, ended));
    }
}

impl Table {
    fn insert(&mut self, owner: &Owner, key: (bool, u64), entry: Entry) {
        if !self.by_owner.contains_key(owner) {
            self.by_owner.insert(owner.clone(), Holdings::default());
        }
        let holdings = self.by_owner.get_mut(owner).expect("it was just put there");
        holdings.places += entry.places;
        self.places += entry.places;
        holdings.entries.insert(key, entry);
    }

    fn remove(&mut self, owner: &Owner, baton: Baton) -> Option<Entry> {
        let holdings = self.by_owner.get_mut(owner)?;
        let opens = |key: &(bool, u64)| {
            (holdings.entries.get(key)).is_some_and(|entry| entry.secret == baton.secret)
        };
        let keys = [(false, baton.serial), (true, baton.serial)];
        let key = keys.into_iter().find(opens)?;
        let entry = holdings.entries.remove(&key)?;
        holdings.places -= entry.places;
        self.places -= entry.places;
        Some(entry)
    }

    /// Takes from whoever has most, so that a client that never closes its streams loses its own.
    fn make_room(&mut self, places: usize) -> Vec<Entry> {
        let mut evicted = Vec::new();
        while self.places > places {
            let holdings = self.by_owner.values_mut().max_by_key(|one| one.places);
            let holdings = holdings.expect("somebody has the places");
            let mut parked = holdings.entries.extract_if(.., |_, entry| entry.places > 0);
            let (_, entry) = parked.next().expect("the places are a parked stream's");
            holdings.places -= entry.places;
            self.places -= entry.places;
            evicted.push(entry);
        }
        evicted
    }
}

/// Waits for `sending`, unless the client comes for the stream first.
pub(super) async fn unless_claimed<T>(
    reservation: &mut Option<Reservation>,
    sending: impl Future<Output = T>,
) -> Option<T> {
    let claimed = async {
        match reservation {
            Some(reservation) => reservation.claimed().await,
            None => pending().await,
        }
        None
    };
    or(async { Some(sending.await) }, claimed).await
}
