//! How long a connection may wait for its client. Every wait shares one [`Alarm`], so a busy connection
//! sets no timer for each request.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use dolerite_node::{Alarm, Limits};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

#[derive(Clone)]
pub(crate) struct Patience {
    pub limit: Duration,
    clock: Arc<Mutex<Clock>>,
}

struct Clock {
    alarm: Alarm,
    /// Takes the place of the limit for the head of the first request.
    login_deadline: Option<Instant>,
}

impl Patience {
    pub fn new(limits: &Limits) -> Self {
        let clock = Clock {
            alarm: Alarm::default(),
            login_deadline: Some(Instant::now() + limits.login_timeout),
        };
        Self {
            limit: limits.http_timeout,
            clock: Arc::new(Mutex::new(clock)),
        }
    }

    /// Ready when the limit has passed, counting from now.
    pub fn start(&self) -> Deadline {
        Deadline {
            at: Instant::now() + self.limit,
            clock: self.clock.clone(),
        }
    }
}

pub(crate) struct Deadline {
    at: Instant,
    clock: Arc<Mutex<Clock>>,
}

impl Future for Deadline {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.clock.lock().alarm.poll(context, self.at)
    }
}

impl hyper::rt::Sleep for Deadline {}

/// hyper's only timeout is the wait for a request's head.
impl hyper::rt::Timer for Patience {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn hyper::rt::Sleep>> {
        self.sleep_until(Instant::now() + duration)
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn hyper::rt::Sleep>> {
        let at = self.clock.lock().login_deadline.take().unwrap_or(deadline);
        let clock = self.clock.clone();
        Box::pin(Deadline { at, clock })
    }
}

/// A connection whose writes fail once the client has taken nothing for too long.
pub(super) struct TimedWrites<S> {
    stream: S,
    patience: Patience,
    stall: Option<Deadline>,
}

impl<S: Unpin> TimedWrites<S> {
    pub fn new(stream: S, patience: Patience) -> Self {
        Self {
            stream,
            patience,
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
        let stall = self.stall.get_or_insert_with(|| self.patience.start());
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
