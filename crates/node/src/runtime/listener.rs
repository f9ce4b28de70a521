//! Accepts connections, counts them, and deals them out to the loops.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_lite::future::or;
use futures_timer::Delay;
use mio::net::{TcpListener, TcpStream};
use socket2::SockRef;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use super::descriptors::Descriptors;
use super::reactor::Readiness;
use super::{Runtime, Socket};
use crate::{Error, ErrorKind, Frontend, Origin, Result};

const BACKLOG: i32 = 4096;
/// This many connections past the limit stay long enough to be told why, or to cancel a statement. Any
/// more wait for one of them to end.
const MAX_TURNED_AWAY: usize = 256;
/// Such a connection is not closed to make room for another until it has had this long to speak.
const REFUSAL_GRACE: Duration = Duration::from_millis(250);
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// The count of open connections, over all listeners.
pub(crate) struct Admission {
    limit: usize,
    admitted: AtomicUsize,
    descriptors: Descriptors,
    /// Places for connections that are being refused.
    turned_away: Arc<Semaphore>,
    /// Rung when one of those is wanted.
    make_room: Notify,
    traffic: [Traffic; Frontend::ALL.len()],
}

/// The connections of one protocol.
#[derive(Default)]
pub(crate) struct Traffic {
    pub open: AtomicU64,
    pub accepted: AtomicU64,
    pub refused: AtomicU64,
}

/// One connection's place in the count.
pub(super) struct Ticket {
    admission: Arc<Admission>,
    frontend: Frontend,
    refusal: Option<(Error, OwnedSemaphorePermit)>,
}

impl Admission {
    pub fn new(limit: usize) -> Arc<Self> {
        let descriptors = Descriptors::of_process();
        if descriptors.below_reserve() < limit {
            tracing::warn!(
                "the limit of {} open files (ulimit -n) leaves room for fewer than {} connections, not \
                 the {limit} of --max-connections",
                descriptors.limit(),
                descriptors.below_reserve()
            );
        }
        let places = MAX_TURNED_AWAY.min(descriptors.for_refusals());
        Arc::new(Self {
            limit,
            admitted: AtomicUsize::new(0),
            descriptors,
            turned_away: Arc::new(Semaphore::new(places)),
            make_room: Notify::new(),
            traffic: Default::default(),
        })
    }

    pub fn traffic(&self, frontend: Frontend) -> &Traffic {
        &self.traffic[frontend as usize]
    }

    fn admit(&self, stream: &TcpStream) -> Result<()> {
        let enter = |count| (count < self.limit).then_some(count + 1);
        let reason = if self.descriptors.is_reserved(stream) {
            let limit = self.descriptors.limit();
            format!("the server may open only {limit} files (ulimit -n)")
        } else if self.admitted.fetch_update(SeqCst, SeqCst, enter).is_err() {
            format!("the limit is {} (--max-connections)", self.limit)
        } else {
            return Ok(());
        };
        let message = format!("too many connections: {reason}");
        Err(Error::new(ErrorKind::TooManyConnections, message))
    }

    async fn ticket(self: &Arc<Self>, frontend: Frontend, stream: &TcpStream) -> Ticket {
        let traffic = self.traffic(frontend);
        let refusal = match self.admit(stream) {
            Ok(()) => {
                traffic.open.fetch_add(1, SeqCst);
                traffic.accepted.fetch_add(1, SeqCst);
                None
            }
            Err(error) => {
                traffic.refused.fetch_add(1, SeqCst);
                Some((error, self.place_for_refusal().await))
            }
        };
        Ticket {
            admission: self.clone(),
            frontend,
            refusal,
        }
    }

    async fn place_for_refusal(&self) -> OwnedSemaphorePermit {
        let keep_asking = async {
            loop {
                self.make_room.notify_waiters();
                Delay::new(REFUSAL_GRACE / 10).await;
            }
        };
        let place = or(self.turned_away.clone().acquire_owned(), keep_asking);
        place.await.expect("the semaphore is never closed")
    }

    /// Ends when a connection that is being refused has to make room for another.
    async fn eviction(self: Arc<Self>) {
        Delay::new(REFUSAL_GRACE).await;
        self.make_room.notified().await;
    }
}

impl Ticket {
    pub fn check(&self) -> Result<()> {
        (self.refusal.as_ref()).map_or(Ok(()), |(error, _)| Err(error.clone()))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.refusal.is_none() {
            let admission = &self.admission;
            admission.traffic(self.frontend).open.fetch_sub(1, SeqCst);
            admission.admitted.fetch_sub(1, SeqCst);
        }
    }
}

pub(crate) struct Listener {
    listener: TcpListener,
    frontend: Frontend,
    readiness: Arc<Readiness>,
}

impl Listener {
    pub fn bind(runtime: &Runtime, frontend: Frontend, address: SocketAddr) -> io::Result<Self> {
        let mut listener = TcpListener::bind(address)?;
        SockRef::from(&listener).listen(BACKLOG)?;
        let (_, readiness) = runtime.loops[0].reactor.register(&mut listener)?;
        Ok(Self {
            listener,
            frontend,
            readiness,
        })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    pub async fn run<F: Future<Output = ()> + Send + 'static>(
        self,
        runtime: &Runtime,
        admission: &Arc<Admission>,
        serve: impl Fn(Socket) -> F + Sync,
    ) {
        loop {
            let accepted = async {
                let (frontend, (stream, address)) = (self.frontend, self.listener.accept()?);
                let ticket = admission.ticket(frontend, &stream).await;
                let (home, is_admitted) = (runtime.next_loop(), ticket.check().is_ok());
                let served = serve(Socket::new(
                    stream,
                    home,
                    ticket,
                    Origin { frontend, address },
                )?);
                match is_admitted {
                    true => home.spawn(served).detach(),
                    false => home
                        .spawn(or(served, admission.clone().eviction()))
                        .detach(),
                }
                io::Result::Ok(())
            };
            match accepted.await {
                Ok(()) => crate::yield_now().await,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    poll_fn(|context| self.readiness.read.poll_take(context)).await;
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    // Most likely out of descriptors, which closing connections will free.
                    tracing::warn!("cannot accept a connection: {error}");
                    Delay::new(RETRY_DELAY).await;
                }
            }
        }
    }
}
