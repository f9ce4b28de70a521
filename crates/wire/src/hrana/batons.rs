//! Streams between requests, and the batons that take them up again.
//!
//! A parked stream has no task. Its session is polled once, with a waker that queues it to be polled again,
//! so it costs nothing until a timeout is due or the server stops.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use dolerite_node::{Advice, Identity, Node};
use dolerite_platform::clock;
use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::stored::StoredSql;
use crate::connection::ParkedSession;
use crate::http::Failure;

/// Towards `--max-streams`, a stream counts as one more for each time that it stores this much SQL.
const STORED_BYTES_PER_STREAM: usize = 64 << 10;
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Stream {
    pub session: ParkedSession,
    pub stored: StoredSql,
}

/// A baton works only for the login and database that it was given to.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Owner {
    pub identity: Identity,
    pub database: String,
}

#[derive(Clone, Copy)]
struct Baton {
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
    baton: Baton,
    /// Where to send the stream, if the client comes for it early.
    claim: oneshot::Receiver<oneshot::Sender<Stream>>,
    claimant: Option<oneshot::Sender<Stream>>,
}

impl Reservation {
    pub fn baton(&self) -> String {
        self.baton.to_string()
    }

    /// Ready once the next request is waiting for the stream, or none ever will.
    pub async fn claimed(&mut self) {
        if !self.claim.is_terminated() {
            self.claimant = (&mut self.claim).await.ok();
        }
    }
}

pub(crate) struct Batons {
    table: Mutex<Table>,
    woken: mpsc::UnboundedSender<Arc<Parked>>,
    max_streams: usize,
    idle_limit: Duration,
}

#[derive(Default)]
struct Table {
    by_owner: HashMap<Owner, OwnerStreams>,
    last_serial: u64,
    weight: usize,
}

#[derive(Default)]
struct OwnerStreams {
    /// The key is whether the stream has a transaction open, and its serial number. That is the order of eviction.
    entries: BTreeMap<(bool, u64), Entry>,
    weight: usize,
}

struct Entry {
    secret: u128,
    weight: usize,
    since: Instant,
    location: Location,
}

enum Location {
    Parked(ParkedHandle),
    InUse(oneshot::Sender<oneshot::Sender<Stream>>),
}

struct Parked {
    stream: Mutex<Option<Stream>>,
    woken: mpsc::UnboundedSender<Arc<Parked>>,
}

/// Dropping the handle ends the stream, which its own waker would otherwise keep alive.
struct ParkedHandle(Arc<Parked>);

impl Drop for ParkedHandle {
    fn drop(&mut self) {
        self.0.stream.lock().take();
    }
}

impl Wake for Parked {
    fn wake(self: Arc<Self>) {
        // The receiving task lasts as long as the process.
        let _ = self.woken.clone().send(self);
    }
}

impl Parked {
    fn poll(self: &Arc<Self>) {
        let waker = Waker::from(self.clone());
        let mut context = Context::from_waker(&waker);
        let mut stream = self.stream.lock();
        stream.take_if(|stream| stream.session.poll_stopped(&mut context).is_ready());
    }
}

impl Batons {
    pub fn start(node: &Node) -> Arc<Self> {
        let (woken, mut to_poll) = mpsc::unbounded_channel();
        let batons = Arc::new(Self {
            table: Mutex::default(),
            woken,
            max_streams: node.limits().max_streams,
            idle_limit: node.limits().idle_stream_timeout,
        });
        node.spawn(async move {
            while let Some(parked) = to_poll.recv().await {
                parked.poll();
            }
        });
        let swept = batons.clone();
        node.spawn(async move {
            loop {
                clock::sleep(SWEEP_INTERVAL).await;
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
            weight: 0,
            since: clock::now(),
            location: Location::InUse(notice),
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

    pub(super) fn park(
        &self,
        owner: &Owner,
        mut reservation: Reservation,
        stream: Stream,
        in_transaction: bool,
    ) {
        let key = (in_transaction, reservation.baton.serial);
        let weight = 1 + stream.stored.size() / STORED_BYTES_PER_STREAM;
        let mut table = self.table.lock();
        if table.remove(owner, reservation.baton).is_none() {
            drop(table);
            let claimant = (reservation.claimant).or_else(|| reservation.claim.try_recv().ok());
            if let Some(claimant) = claimant {
                drop(claimant.send(stream));
            }
            return;
        }
        let evicted = table.make_room(self.max_streams.saturating_sub(weight));
        let parked = Arc::new(Parked {
            stream: Mutex::new(Some(stream)),
            woken: self.woken.clone(),
        });
        let entry = Entry {
            secret: reservation.baton.secret,
            weight,
            since: clock::now(),
            location: Location::Parked(ParkedHandle(parked.clone())),
        };
        table.insert(owner, key, entry);
        // Ending a session can take a while, so the lock is released first.
        drop((table, evicted));
        parked.poll();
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
            match entry.location {
                Location::Parked(handle) => {
                    drop(table);
                    let stream = handle.0.stream.lock().take();
                    return stream.filter(|_| clock::since(entry.since) < self.idle_limit);
                }
                // The claim is sent under the lock, so that `park` finds either the entry or the claim.
                Location::InUse(notice) => {
                    let (claimant, handover) = oneshot::channel();
                    notice.send(claimant).ok()?;
                    handover
                }
            }
        };
        handover.await.ok()
    }

    fn sweep(&self) {
        let now = clock::now();
        let is_over = |_: &(bool, u64), entry: &mut Entry| match &entry.location {
            Location::Parked(_) => now.duration_since(entry.since) >= self.idle_limit,
            Location::InUse(notice) => notice.is_closed(),
        };
        let mut ended = Vec::new();
        let mut table = self.table.lock();
        table.by_owner.retain(|_, streams| {
            for (_, entry) in streams.entries.extract_if(.., is_over) {
                streams.weight -= entry.weight;
                ended.push(entry);
            }
            !streams.entries.is_empty()
        });
        table.weight -= ended.iter().map(|entry| entry.weight).sum::<usize>();
        drop((table, ended));
    }
}

impl Table {
    fn insert(&mut self, owner: &Owner, key: (bool, u64), entry: Entry) {
        if !self.by_owner.contains_key(owner) {
            self.by_owner.insert(owner.clone(), OwnerStreams::default());
        }
        let streams = self.by_owner.get_mut(owner).expect("it was just put there");
        streams.weight += entry.weight;
        self.weight += entry.weight;
        streams.entries.insert(key, entry);
    }

    fn remove(&mut self, owner: &Owner, baton: Baton) -> Option<Entry> {
        let streams = self.by_owner.get_mut(owner)?;
        let opens = |key: &(bool, u64)| {
            (streams.entries.get(key)).is_some_and(|entry| entry.secret == baton.secret)
        };
        let keys = [(false, baton.serial), (true, baton.serial)];
        let key = keys.into_iter().find(opens)?;
        let entry = streams.entries.remove(&key)?;
        streams.weight -= entry.weight;
        self.weight -= entry.weight;
        Some(entry)
    }

    /// Evicts from the owner that has most, so that a client that never closes its streams loses its own.
    fn make_room(&mut self, weight: usize) -> Vec<Entry> {
        let mut evicted = Vec::new();
        while self.weight > weight {
            let streams = self.by_owner.values_mut().max_by_key(|one| one.weight);
            let streams = streams.expect("some owner has the weight");
            let mut parked = streams.entries.extract_if(.., |_, entry| entry.weight > 0);
            let (_, entry) = parked.next().expect("only parked streams have weight");
            streams.weight -= entry.weight;
            self.weight -= entry.weight;
            evicted.push(entry);
        }
        evicted
    }
}
