//! Accepts connections, counts them, and deals them out to the loops.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_timer::Delay;
use mio::net::TcpListener;
use socket2::SockRef;

use super::reactor::Readiness;
use super::{Runtime, Socket};
use crate::{Error, ErrorKind, Result};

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
}

/// One connection's place in the count.
pub(super) struct Ticket {
    admission: Arc<Admission>,
    is_admitted: bool,
}

impl Admission {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit,
            admitted: AtomicUsize::new(0),
            turned_away: AtomicUsize::new(0),
        })
    }

    fn ticket(self: &Arc<Self>) -> Option<Ticket> {
        let enter = |count: &AtomicUsize, limit| {
            let entered = count.fetch_update(SeqCst, SeqCst, |n| (n < limit).then_some(n + 1));
            entered.is_ok()
        };
        let is_admitted = enter(&self.admitted, self.limit);
        (is_admitted || enter(&self.turned_away, MAX_TURNED_AWAY)).then(|| Ticket {
            admission: self.clone(),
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
        match self.is_admitted {
            true => self.admission.admitted.fetch_sub(1, SeqCst),
            false => self.admission.turned_away.fetch_sub(1, SeqCst),
        };
    }
}

pub(crate) struct Listener {
    listener: TcpListener,
    readiness: Arc<Readiness>,
}

impl Listener {
    pub fn bind(runtime: &Runtime, address: SocketAddr) -> io::Result<Self> {
        let mut listener = TcpListener::bind(address)?;
        SockRef::from(&listener).listen(BACKLOG)?;
        let (_, readiness) = runtime.loops[0].reactor.register(&mut listener)?;
        Ok(Self {
            listener,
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
            let accepted = self.listener.accept().and_then(|(stream, _)| {
                if let Some(ticket) = admission.ticket() {
                    let home = runtime.next_loop();
                    home.spawn(serve(Socket::new(stream, home, ticket)?))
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
