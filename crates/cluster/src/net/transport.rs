//! Byte streams between nodes. The server uses [`Tcp`], and a simulation brings a network of its own.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

pub type Socket = Box<dyn Stream>;
pub type ReadHalf = Box<dyn AsyncRead + Send + Unpin>;
pub type WriteHalf = Box<dyn AsyncWrite + Send + Unpin>;
pub type Connecting = Pin<Box<dyn Future<Output = io::Result<Socket>> + Send>>;

/// Addresses have the form `HOST:PORT`.
pub trait Transport: Send + Sync {
    fn listen(&self, address: &str) -> io::Result<Box<dyn Listener>>;
    fn connect(&self, address: &str) -> Connecting;
}

pub trait Listener: Send {
    fn local_addr(&self) -> io::Result<SocketAddr>;
    fn poll_accept(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Socket>>;
}

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {
    fn local_addr(&self) -> io::Result<SocketAddr>;
    fn peer_addr(&self) -> io::Result<SocketAddr>;
    /// Makes the stream fail once the peer has acknowledged nothing for `timeout`, even while the stream is idle.
    fn set_peer_timeout(&self, timeout: Duration) -> io::Result<()>;
    fn into_split(self: Box<Self>) -> (ReadHalf, WriteHalf);
}

/// The operating system's sockets. They must be opened within a tokio runtime.
pub struct Tcp;

impl Transport for Tcp {
    fn listen(&self, address: &str) -> io::Result<Box<dyn Listener>> {
        let mut addresses = Vec::from_iter(address.to_socket_addrs()?);
        addresses.sort_by_key(SocketAddr::is_ipv6);
        let listener = std::net::TcpListener::bind(&addresses[..])?;
        listener.set_nonblocking(true)?;
        Ok(Box::new(TcpListener::from_std(listener)?))
    }

    fn connect(&self, address: &str) -> Connecting {
        let address = address.to_owned();
        Box::pin(async move { without_delay(TcpStream::connect(address).await?) })
    }
}

fn without_delay(stream: TcpStream) -> io::Result<Socket> {
    stream.set_nodelay(true)?;
    Ok(Box::new(stream))
}

impl Listener for TcpListener {
    fn local_addr(&self) -> io::Result<SocketAddr> {
        TcpListener::local_addr(self)
    }

    fn poll_accept(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Socket>> {
        let (stream, _) = ready!(TcpListener::poll_accept(self, context))?;
        Poll::Ready(without_delay(stream))
    }
}

impl Stream for TcpStream {
    fn local_addr(&self) -> io::Result<SocketAddr> {
        TcpStream::local_addr(self)
    }

    fn peer_addr(&self) -> io::Result<SocketAddr> {
        TcpStream::peer_addr(self)
    }

    fn set_peer_timeout(&self, timeout: Duration) -> io::Result<()> {
        dolerite_platform::process::set_peer_timeout(&SockRef::from(self), timeout)
    }

    fn into_split(self: Box<Self>) -> (ReadHalf, WriteHalf) {
        let (reader, writer) = TcpStream::into_split(*self);
        (Box::new(reader), Box::new(writer))
    }
}
