//! A client's TCP connection.

use std::cell::RefCell;
use std::io::{self, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, ready};

use dolerite_engine::Result;
use mio::Token;
use mio::net::TcpStream;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::admission::Permit;
use crate::event_loop::{EventLoop, join_reply_batch};
use crate::reactor::Readiness;

const READ_SIZE: usize = 64 << 10;

thread_local! {
    /// Reading here and copying costs less than zeroing the caller's buffer, which may be uninitialized.
    static READ_BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_SIZE]);
}

/// Lets a long statement find out that its client has gone, without touching the socket.
#[derive(Clone)]
pub struct Hangup<Origin> {
    /// Whether the client has closed its side of the connection.
    pub is_set: Arc<AtomicBool>,
    pub origin: Origin,
}

/// `Origin` is the label that the [`Listener`](crate::Listener) was asked to give each connection.
pub struct Socket<Origin> {
    stream: TcpStream,
    event_loop: Arc<EventLoop>,
    token: Token,
    readiness: Arc<Readiness>,
    permit: Permit,
    origin: Origin,
    /// Whether nothing has been sent since the last request arrived.
    owes_reply: bool,
}

impl<Origin: Copy> Socket<Origin> {
    pub(crate) fn new(
        mut stream: TcpStream,
        event_loop: &Arc<EventLoop>,
        permit: Permit,
        origin: Origin,
    ) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        // Otherwise a client whose machine died would count against the limit for ever.
        SockRef::from(&stream).set_keepalive(true)?;
        let (token, readiness) = event_loop.add_connection(&mut stream)?;
        Ok(Self {
            stream,
            event_loop: event_loop.clone(),
            token,
            readiness,
            permit,
            origin,
            owes_reply: false,
        })
    }

    pub fn hangup(&self) -> Hangup<Origin> {
        Hangup {
            is_set: self.readiness.hangup.clone(),
            origin: self.origin,
        }
    }

    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// Fails if the connection is over the limit. The caller then sends the error to the client and drops the socket.
    pub fn admitted(&self) -> Result<()> {
        self.permit.check()
    }

    pub fn peer_address(&self) -> io::Result<SocketAddr> {
        self.stream.peer_addr()
    }

    fn poll_send(
        &mut self,
        context: &Context<'_>,
        send: impl Fn(&TcpStream) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        if std::mem::take(&mut self.owes_reply) && join_reply_batch() {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        loop {
            match send(&self.stream) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    ready!(self.readiness.write.poll_take(context));
                }
                sent => return Poll::Ready(sent),
            }
        }
    }
}

impl<Origin: Unpin> AsyncRead for Socket<Origin> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self {
            readiness,
            stream,
            owes_reply,
            ..
        } = &mut *self;
        let Readiness { read, hangup, .. } = &**readiness;
        READ_BUFFER.with_borrow_mut(|scratch| {
            let scratch = &mut scratch[..READ_SIZE.min(buffer.remaining())];
            loop {
                ready!(read.poll_take(context));
                let received = stream.read(scratch);
                // A short read has emptied the socket, so no second call is needed to learn that.
                let may_have_more = match &received {
                    Ok(count) => *count == scratch.len() || hangup.load(SeqCst),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                    Err(_) => true,
                };
                *owes_reply = true;
                if may_have_more {
                    read.set();
                }
                return Poll::Ready(received.map(|count| buffer.put_slice(&scratch[..count])));
            }
        })
    }
}

impl<Origin: Copy + Unpin> AsyncWrite for Socket<Origin> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_send(context, |mut stream| stream.write(bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_send(context, |mut stream| stream.write_vectored(slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.stream.shutdown(Shutdown::Write))
    }
}

impl<Origin> Drop for Socket<Origin> {
    fn drop(&mut self) {
        self.event_loop.remove_connection(self.token);
    }
}
