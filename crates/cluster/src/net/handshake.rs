//! How two nodes prove to each other that they know the cluster's secret, and say who they are.
//!
//! ```text
//! both:      "DOLERITE" | versions [4] | wants TLS u8 | nonce [32]     in the clear; then TLS, if either does
//! dialer:    proof [32] | hello and purpose                            as a frame
//! listener:  proof [32] | hello or refusal                             as a frame; empty if the proof failed
//! ```
//!
//! The connection goes on only if the two ranges of cluster versions overlap.
//!
//! A proof is an HMAC of both greetings, the TLS session and the rest of the frame. The dialer goes first,
//! so whoever merely connects gets nothing to guess the secret from.

use std::io;
use std::num::NonZeroU32;

use ring::{hmac, pbkdf2};
use rustls::ServerConfig;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::link::{decode, invalid};
use super::tls::Tls;
use super::{Link, Socket};
use crate::VersionRange;

const MAGIC: &[u8; 8] = b"DOLERITE";
/// The offset in a greeting of the byte that asks for TLS.
const WANTS_TLS: usize = 8 + 4;
const GREETING_SIZE: usize = WANTS_TLS + 1 + 32;
const PROOF_SIZE: usize = 32;
const MAX_FRAME_BEFORE_PROOF: usize = 4096;
/// The rounds slow down guessing the secret from a recorded handshake.
const KEY_DERIVATION_ROUNDS: NonZeroU32 = NonZeroU32::new(20_000).expect("it is not zero");

pub(super) struct Credentials {
    key: hmac::Key,
    tls: Tls,
    /// Whether the operator has given a certificate. Without one, connections over loopback do not use TLS.
    has_certificate: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Dialer,
    Listener,
}

/// A connection on which nothing has been proved yet.
pub(super) struct Handshake<'a> {
    key: &'a hmac::Key,
    side: Side,
    transcript: Vec<u8>,
    link: Link,
}

impl Credentials {
    pub fn new(secret: &str, tls: Option<&ServerConfig>) -> io::Result<Self> {
        let mut key = [0; 32];
        let algorithm = pbkdf2::PBKDF2_HMAC_SHA256;
        // Without a secret there is nothing to guess.
        let rounds = if secret.is_empty() {
            NonZeroU32::MIN
        } else {
            KEY_DERIVATION_ROUNDS
        };
        pbkdf2::derive(algorithm, rounds, MAGIC, secret.as_bytes(), &mut key);
        Ok(Self {
            key: hmac::Key::new(hmac::HMAC_SHA256, &key),
            tls: tls.map_or_else(Tls::self_signed, Tls::new)?,
            has_certificate: tls.is_some(),
        })
    }

    /// Fails unless the peer can work in one of the cluster `versions`.
    pub async fn greet(
        &self,
        mut socket: Socket,
        side: Side,
        versions: VersionRange,
    ) -> io::Result<Handshake<'_>> {
        let nonce: [u8; 32] = dolerite_platform::random::bytes()?;
        let is_local = socket.peer_addr()?.ip().to_canonical().is_loopback();
        let wants_tls = [u8::from(self.has_certificate || !is_local)];
        let ours = [&MAGIC[..], &versions.to_bytes(), &wants_tls, &nonce].concat();
        socket.write_all(&ours).await?;
        let mut theirs = vec![0; GREETING_SIZE];
        socket.read_exact(&mut theirs[..MAGIC.len()]).await?;
        if !theirs.starts_with(MAGIC) {
            return Err(invalid("it does not speak Dolerite's peer protocol"));
        }
        socket.read_exact(&mut theirs[MAGIC.len()..]).await?;
        let offered = VersionRange::from_bytes([theirs[8], theirs[9], theirs[10], theirs[11]]);
        versions
            .check_overlap(offered)
            .map_err(|error| invalid(error.to_string()))?;
        let uses_tls = ours[WANTS_TLS] != 0 || theirs[WANTS_TLS] != 0;

        let mut transcript = match side {
            Side::Dialer => [ours, theirs].concat(),
            Side::Listener => [theirs, ours].concat(),
        };
        let link = if uses_tls {
            let (stream, binding) = match side {
                Side::Dialer => self.tls.connect(socket).await?,
                Side::Listener => self.tls.accept(socket).await?,
            };
            transcript.extend(binding);
            let (reader, writer) = tokio::io::split(stream);
            Link::new(Box::new(reader), Box::new(writer), MAX_FRAME_BEFORE_PROOF)
        } else {
            let (reader, writer) = socket.into_split();
            Link::new(reader, writer, MAX_FRAME_BEFORE_PROOF)
        };
        Ok(Handshake {
            key: &self.key,
            side,
            transcript,
            link,
        })
    }
}

impl Handshake<'_> {
    fn signed_text(&self, is_ours: bool, body: &[u8]) -> Vec<u8> {
        let is_dialers = is_ours == (self.side == Side::Dialer);
        [&[u8::from(is_dialers)], &self.transcript[..], body].concat()
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
        let proof = hmac::sign(self.key, &self.signed_text(true, &body));
        self.link.writer.queue(&[proof.as_ref(), &body].concat());
        self.link.writer.flush().await
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let frame = self.link.reader.receive().await?;
        let (proof, body) = frame.split_at(frame.len().min(PROOF_SIZE));
        if hmac::verify(self.key, &self.signed_text(false, body), proof).is_ok() {
            return decode(body);
        }
        self.link.writer.queue(&[]);
        // The empty frame lets the other end report the cause too, so it does not matter if it is lost.
        let _ = self.link.writer.flush().await;
        let message = "the two nodes have different secrets (--cluster-secret)";
        Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
    }

    pub fn finish(mut self) -> Link {
        self.link.trust();
        self.link
    }
}
