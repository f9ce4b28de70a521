//! A client's TCP connection.

use std::cell::RefCell;
use std::io::{self, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, ready};

use mio::Token;
use mio::net::TcpStream;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::event_loop::{EventLoop, join_burst};
use super::listener::Ticket;
use super::reactor::Readiness;
use crate::{Origin, Result};

const READ_SIZE: usize = 64 << 10;

thread_local! {
    /// Reading here and copying costs less than zeroing the caller's buffer, which may be uninitialized.
    static INBOX: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_SIZE]);
}

/// Set once the client has closed its side.
#[derive(Clone)]
pub struct Hangup {
    pub(crate) is_set: Arc<AtomicBool>,
    pub origin: Origin,
}

pub struct Socket {
    stream: TcpStream,
    home: Arc<EventLoop>,
    token: Token,
    readiness: Arc<Readiness>,
    ticket: Ticket,
    origin: Origin,
    /// Nothing has been sent since the last request came.
    owes_reply: bool,
}

impl Socket {
    pub(super) fn new(
        mut stream: TcpStream,
        home: &Arc<EventLoop>,
        ticket: Ticket,
        origin: Origin,
    ) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        // Otherwise a client whose machine died would keep its place for ever.
        SockRef::from(&stream).set_keepalive(true)?;
        let (token, readiness) = home.reactor.register(&mut stream)?;
        home.connections.fetch_add(1, SeqCst);
        Ok(Self {
            stream,
            home: home.clone(),
            token,
            readiness,
            ticket,
            origin,
            owes_reply: false,
        })
    }

    pub fn hangup(&self) -> Hangup {
        Hangup {
            is_set: self.readiness.hangup.clone(),
            origin: self.origin,
        }
    }

    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// An error if the connection came past the limit. Tell the client, and close it.
    pub fn admitted(&self) -> Result<()> {
        self.ticket.check()
    }

    pub fn peer_address(&self) -> io::Result<SocketAddr> {
        self.stream.peer_addr()
    }

    fn poll_send(
        &mut self,
        context: &Context<'_>,
        send: impl Fn(&TcpStream) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        if std::mem::take(&mut self.owes_reply) && join_burst() {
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

impl AsyncRead for Socket {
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
        INBOX.with_borrow_mut(|inbox| {
            let inbox = &mut inbox[..READ_SIZE.min(buffer.remaining())];
            loop {
                ready!(read.poll_take(context));
                let received = stream.read(inbox);
                // A short read has emptied the socket, so no second call is needed to learn that.
                let may_have_more = match &received {
                    Ok(count) => *count == inbox.len() || hangup.load(SeqCst),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                    Err(_) => true,
                };
                *owes_reply = true;
                if may_have_more {
                    read.set();
                }
                return Poll::Ready(received.map(|count| buffer.put_slice(&inbox[..count])));
            }
        })
    }
}

impl AsyncWrite for Socket {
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

impl Drop for Socket {
    fn drop(&mut self) {
        self.home.connections.fetch_sub(1, SeqCst);
        self.home.reactor.forget(self.token);
    }
}
