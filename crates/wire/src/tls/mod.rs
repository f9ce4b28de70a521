//! TLS for every listener. One port takes both kinds of client, told apart by their first byte.

mod certificate;
mod files;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod x509;

use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use dolerite_node::{Error, ErrorKind, Result, Socket};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

pub use certificate::Certificate;
use certificate::Loaded;

/// The first byte of a TLS handshake. No request of any protocol here starts with it.
const HANDSHAKE_RECORD: u8 = 0x16;

/// The addresses from which a server that has a certificate still takes connections without TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plaintext {
    Nowhere,
    Loopback,
    Anywhere,
}

/// A protocol's names in ALPN, which keep a client of one protocol from being steered to another's port.
#[derive(Clone, Copy)]
pub struct Protocol(&'static [&'static str]);

impl Protocol {
    /// Load balancers ask this port for its health over HTTP.
    pub const BEDROCK: Self = Self(&["bedrock", "http/1.1", "http/1.0"]);
    pub const HTTP: Self = Self(&["http/1.1", "http/1.0"]);
    pub const POSTGRES: Self = Self(&["postgresql"]);
    pub const REDIS: Self = Self(&["redis"]);
}

/// How one listener encrypts. It is cheap to clone, and the default is not to.
#[derive(Clone, Default)]
pub struct Tls(Option<Arc<Setup>>);

struct Setup {
    certificate: Arc<Certificate>,
    plaintext: Plaintext,
    protocol: Protocol,
}

impl Tls {
    pub fn new(certificate: Arc<Certificate>, plaintext: Plaintext, protocol: Protocol) -> Self {
        Self(Some(Arc::new(Setup {
            certificate,
            plaintext,
            protocol,
        })))
    }

    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// Does the handshake, if TLS is on and the client opens with one. The caller bounds the time.
    pub(crate) async fn accept(&self, mut socket: Socket) -> io::Result<Stream> {
        let first = match self.is_on() {
            true => Some(socket.read_u8().await?),
            false => None,
        };
        let stream = Stream {
            layer: Layer::Plain(Sniffed { first, socket }),
            tls: self.clone(),
        };
        match first {
            Some(HANDSHAKE_RECORD) => stream.encrypt().await,
            _ => Ok(stream),
        }
    }
}

/// A client's connection, encrypted or not. What is written may stay here until it is flushed.
pub(crate) struct Stream {
    layer: Layer,
    tls: Tls,
}

enum Layer {
    Plain(Sniffed),
    /// The second field is the certificate that the client was shown.
    Encrypted(Box<TlsStream<Sniffed>>, Arc<Loaded>),
}

/// A socket whose first byte may have been read ahead.
struct Sniffed {
    first: Option<u8>,
    socket: Socket,
}

impl Stream {
    pub fn socket(&self) -> &Socket {
        match &self.layer {
            Layer::Plain(plain) => &plain.socket,
            Layer::Encrypted(encrypted, _) => &encrypted.get_ref().0.socket,
        }
    }

    pub fn is_encrypted(&self) -> bool {
        matches!(self.layer, Layer::Encrypted(..))
    }

    pub fn can_encrypt(&self) -> bool {
        self.tls.is_on() && !self.is_encrypted()
    }

    /// Takes all that has not been read yet as a handshake, so plaintext that was sent ahead fails it.
    pub async fn encrypt(self) -> io::Result<Self> {
        let (Layer::Plain(plain), Some(setup)) = (self.layer, &self.tls.0) else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        let loaded = setup.certificate.current();
        let acceptor = {
            let (mut config, Protocol(names)) = (loaded.config.clone(), setup.protocol);
            config.alpn_protocols = names.iter().map(|&name| name.into()).collect();
            TlsAcceptor::from(Arc::new(config))
        };
        let encrypted = Box::pin(acceptor.accept(plain)).await?;
        let layer = Layer::Encrypted(Box::new(encrypted), loaded);
        Ok(Self { layer, ..self })
    }

    /// What ties a login to this server's certificate, if the connection has that.
    pub fn channel_binding(&self) -> Option<&[u8]> {
        match &self.layer {
            Layer::Plain(_) => None,
            Layer::Encrypted(_, loaded) => loaded.binding.as_ref().map(AsRef::as_ref),
        }
    }

    /// Fails if the connection came past `--max-connections`, or needs TLS and lacks it.
    pub fn admitted(&self) -> Result<()> {
        self.socket().admitted()?;
        let Some(setup) = self.tls.0.as_ref().filter(|_| !self.is_encrypted()) else {
            return Ok(());
        };
        let peer = self.socket().peer_address();
        if peer.is_ok_and(|peer| setup.plaintext.allows(peer.ip())) {
            return Ok(());
        }
        let message = "this server needs TLS: connect with https://, rediss:// or sslmode=require (--plaintext)";
        Err(Error::new(ErrorKind::PermissionDenied, message))
    }
}

impl Plaintext {
    fn allows(self, peer: IpAddr) -> bool {
        match self {
            Self::Nowhere => false,
            Self::Loopback => peer.to_canonical().is_loopback(),
            Self::Anywhere => true,
        }
    }
}

impl AsyncRead for Sniffed {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Some(first) = self.first.take_if(|_| buffer.remaining() > 0) else {
            return Pin::new(&mut self.socket).poll_read(context, buffer);
        };
        buffer.put_slice(&[first]);
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Stream {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match &mut self.layer {
            Layer::Plain(plain) => Pin::new(plain).poll_read(context, buffer),
            Layer::Encrypted(encrypted, _) => Pin::new(encrypted).poll_read(context, buffer),
        }
    }
}

type Writer<'a> = Pin<&'a mut (dyn AsyncWrite + Unpin)>;

impl Sniffed {
    fn writer(&mut self) -> Writer<'_> {
        Pin::new(&mut self.socket)
    }
}

impl Stream {
    fn writer(&mut self) -> Writer<'_> {
        match &mut self.layer {
            Layer::Plain(plain) => plain.writer(),
            Layer::Encrypted(encrypted, _) => Pin::new(encrypted),
        }
    }
}

macro_rules! pass_writes_on {
    ($type:ty) => {
        impl AsyncWrite for $type {
            fn poll_write(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
                bytes: &[u8],
            ) -> Poll<io::Result<usize>> {
                self.writer().poll_write(context, bytes)
            }

            fn poll_write_vectored(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
                slices: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                self.writer().poll_write_vectored(context, slices)
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
            ) -> Poll<io::Result<()>> {
                self.writer().poll_flush(context)
            }

            fn poll_shutdown(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
            ) -> Poll<io::Result<()>> {
                self.writer().poll_shutdown(context)
            }
        }
    };
}

pass_writes_on!(Sniffed);
pass_writes_on!(Stream);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_is_told_from_other_addresses_in_both_families() {
        for (peer, is_allowed) in [
            ("127.0.0.1", true),
            ("::1", true),
            ("::ffff:127.0.0.1", true),
            ("192.0.2.1", false),
            ("::ffff:192.0.2.1", false),
        ] {
            let allows = Plaintext::Loopback.allows(peer.parse().unwrap());
            assert_eq!(allows, is_allowed, "{peer}");
        }
    }
}
