//! Accepts connections, counts them, and deals them out to the loops.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_timer::Delay;
use mio::net::TcpListener;
use socket2::SockRef;

use super::reactor::Readiness;
use super::{Runtime, Socket};
use crate::{Error, ErrorKind, Frontend, Origin, Result};

const BACKLOG: i32 = 4096;
/// This many connections past the limit stay long enough to be told why, or to cancel a statement. Any
/// more are closed at once.
const MAX_TURNED_AWAY: usize = 256;
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// The count of open connections, over all listeners.
pub(crate) struct Admission {
    limit: usize,
    admitted: AtomicUsize,
    turned_away: AtomicUsize,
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
    is_admitted: bool,
}

impl Admission {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            admitted: AtomicUsize::new(0),
            turned_away: AtomicUsize::new(0),
            traffic: Default::default(),
        })
    }

    pub fn traffic(&self, frontend: Frontend) -> &Traffic {
        &self.traffic[frontend as usize]
    }

    fn ticket(self: &Arc<Self>, frontend: Frontend) -> Option<Ticket> {
        let enter = |count: &AtomicUsize, limit| {
            let entered = count.fetch_update(SeqCst, SeqCst, |n| (n < limit).then_some(n + 1));
            entered.is_ok()
        };
        let is_admitted = enter(&self.admitted, self.limit);
        let traffic = self.traffic(frontend);
        if is_admitted {
            traffic.open.fetch_add(1, SeqCst);
            traffic.accepted.fetch_add(1, SeqCst);
        } else {
            traffic.refused.fetch_add(1, SeqCst);
        }
        (is_admitted || enter(&self.turned_away, MAX_TURNED_AWAY)).then(|| Ticket {
            admission: self.clone(),
            frontend,
            is_admitted,
        })
    }
}

impl Ticket {
    pub fn check(&self) -> Result<()> {
        self.is_admitted.then_some(()).ok_or_else(|| {
            let limit = self.admission.limit;
            let message = format!("too many connections: the limit is {limit} (--max-connections)");
            Error::new(ErrorKind::TooManyConnections, message)
        })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let admission = &self.admission;
        if self.is_admitted {
            admission.traffic(self.frontend).open.fetch_sub(1, SeqCst);
            admission.admitted.fetch_sub(1, SeqCst);
        } else {
            admission.turned_away.fetch_sub(1, SeqCst);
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
        serve: impl Fn(Socket) -> F,
    ) {
        loop {
            let accepted = self.listener.accept().and_then(|(stream, address)| {
                let frontend = self.frontend;
                if let Some(ticket) = admission.ticket(frontend) {
                    let (home, origin) = (runtime.next_loop(), Origin { frontend, address });
                    home.spawn(serve(Socket::new(stream, home, ticket, origin)?))
                        .detach();
                }
                Ok(())
            });
            match accepted {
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
