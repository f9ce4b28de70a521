//! The limit on clients' connections, which all listeners share.
//!
//! A connection over the limit is not closed at once. It stays open long enough to be told why it is refused, or to
//! cancel a statement.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use dolerite_engine::{Error, ErrorKind, Result};
use dolerite_platform::clock;
use futures_lite::future::or;
use mio::net::TcpStream;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use crate::descriptors::Descriptors;

/// The most connections over the limit that are open at once. Any more wait for one of them to end.
const MAX_REFUSED: usize = 256;
/// A refused connection is not closed to make room for another until it has had this long to speak.
const REFUSAL_GRACE: Duration = Duration::from_millis(250);

pub struct Admission {
    limit: usize,
    admitted: AtomicUsize,
    descriptors: Descriptors,
    /// Each open connection that is over the limit holds one of these.
    refusal_slots: Arc<Semaphore>,
    refusal_slot_wanted: Notify,
    counts: Box<[ConnectionCounts]>,
}

/// The connections of one protocol.
#[derive(Default)]
pub struct ConnectionCounts {
    pub open: AtomicU64,
    pub accepted: AtomicU64,
    pub refused: AtomicU64,
}

/// Counts one connection, as admitted or as refused, until it is dropped.
pub(crate) struct Permit {
    admission: Arc<Admission>,
    protocol: usize,
    refusal: Option<(Error, OwnedSemaphorePermit)>,
}

impl Admission {
    /// Connections are also counted by protocol, which is a number below `protocol_count`.
    pub fn new(limit: usize, protocol_count: usize) -> Arc<Self> {
        let descriptors = Descriptors::of_process();
        if descriptors.below_reserve() < limit {
            tracing::warn!(
                "the limit of {} open files (ulimit -n) leaves room for fewer than {} connections, not \
                 the {limit} of --max-connections",
                descriptors.limit(),
                descriptors.below_reserve()
            );
        }
        Arc::new(Self {
            limit,
            admitted: AtomicUsize::new(0),
            descriptors,
            refusal_slots: Arc::new(Semaphore::new(MAX_REFUSED.min(descriptors.for_refusals()))),
            refusal_slot_wanted: Notify::new(),
            counts: (0..protocol_count)
                .map(|_| ConnectionCounts::default())
                .collect(),
        })
    }

    pub fn counts(&self, protocol: usize) -> &ConnectionCounts {
        &self.counts[protocol]
    }

    pub(crate) async fn permit(self: &Arc<Self>, protocol: usize, stream: &TcpStream) -> Permit {
        let counts = self.counts(protocol);
        let refusal = match self.admit(stream) {
            Ok(()) => {
                counts.open.fetch_add(1, SeqCst);
                counts.accepted.fetch_add(1, SeqCst);
                None
            }
            Err(error) => {
                counts.refused.fetch_add(1, SeqCst);
                Some((error, self.refusal_slot().await))
            }
        };
        Permit {
            admission: self.clone(),
            protocol,
            refusal,
        }
    }

    fn admit(&self, stream: &TcpStream) -> Result<()> {
        let increment = |count| (count < self.limit).then_some(count + 1);
        let reason = if self.descriptors.is_reserved(stream) {
            let limit = self.descriptors.limit();
            format!("the server may open only {limit} files (ulimit -n)")
        } else if self
            .admitted
            .fetch_update(SeqCst, SeqCst, increment)
            .is_err()
        {
            format!("the limit is {} (--max-connections)", self.limit)
        } else {
            return Ok(());
        };
        let message = format!("too many connections: {reason}");
        Err(Error::new(ErrorKind::TooManyConnections, message))
    }

    async fn refusal_slot(&self) -> OwnedSemaphorePermit {
        let keep_evicting = async {
            loop {
                self.refusal_slot_wanted.notify_waiters();
                clock::sleep(REFUSAL_GRACE / 10).await;
            }
        };
        let slot = or(self.refusal_slots.clone().acquire_owned(), keep_evicting);
        slot.await.expect("the semaphore is never closed")
    }

    /// Completes when a refused connection has to make room for another.
    pub(crate) async fn eviction(self: Arc<Self>) {
        clock::sleep(REFUSAL_GRACE).await;
        self.refusal_slot_wanted.notified().await;
    }
}

impl Permit {
    pub fn check(&self) -> Result<()> {
        match &self.refusal {
            None => Ok(()),
            Some((error, _)) => Err(error.clone()),
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if self.refusal.is_none() {
            self.admission
                .counts(self.protocol)
                .open
                .fetch_sub(1, SeqCst);
            self.admission.admitted.fetch_sub(1, SeqCst);
        }
    }
}
