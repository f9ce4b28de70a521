//! How long an HTTP connection may wait for its client. Every wait shares one [`LazyTimer`], so a busy connection
//! sets no timer for each request.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use dolerite_node::{LazyTimer, Limits};
use dolerite_platform::clock;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

#[derive(Clone)]
pub(super) struct Timer {
    limit: Duration,
    shared: Arc<Mutex<Shared>>,
}

struct Shared {
    timer: LazyTimer,
    /// The head of the first request must arrive within `--login-timeout`, not `--http-timeout`.
    login_deadline: Option<Instant>,
}

impl Timer {
    pub fn new(limits: &Limits) -> Self {
        let shared = Shared {
            timer: LazyTimer::default(),
            login_deadline: Some(clock::now() + limits.login_timeout),
        };
        Self {
            limit: limits.http_timeout,
            shared: Arc::new(Mutex::new(shared)),
        }
    }

    /// A deadline that is `--http-timeout` from now.
    pub fn start(&self) -> Deadline {
        Deadline {
            at: clock::now() + self.limit,
            shared: self.shared.clone(),
        }
    }
}

pub struct Deadline {
    at: Instant,
    shared: Arc<Mutex<Shared>>,
}

impl Future for Deadline {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.shared.lock().timer.poll(context, self.at)
    }
}

impl hyper::rt::Sleep for Deadline {}

/// hyper's only timeout is the wait for a request's head.
impl hyper::rt::Timer for Timer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn hyper::rt::Sleep>> {
        self.sleep_until(clock::now() + duration)
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn hyper::rt::Sleep>> {
        let at = self.shared.lock().login_deadline.take().unwrap_or(deadline);
        let shared = self.shared.clone();
        Box::pin(Deadline { at, shared })
    }
}

/// A connection whose writes fail once the client has taken nothing for too long.
pub(super) struct TimedWrites<S> {
    stream: S,
    timer: Timer,
    stall: Option<Deadline>,
}

impl<S: Unpin> TimedWrites<S> {
    pub fn new(stream: S, timer: Timer) -> Self {
        Self {
            stream,
            timer,
            stall: None,
        }
    }

    fn poll_timed<T>(
        &mut self,
        context: &mut Context<'_>,
        write: impl FnOnce(Pin<&mut S>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if let Poll::Ready(written) = write(Pin::new(&mut self.stream), context) {
            self.stall = None;
            return Poll::Ready(written);
        }
        let stall = self.stall.get_or_insert_with(|| self.timer.start());
        ready!(Pin::new(stall).poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for TimedWrites<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for TimedWrites<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_timed(context, |stream, context| stream.poll_write(context, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_timed(context, |stream, context| {
            stream.poll_write_vectored(context, slices)
        })
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_timed(context, S::poll_flush)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_timed(context, S::poll_shutdown)
    }
}
