//! SCRAM-SHA-256's messages (RFC 5802), as PostgreSQL carries them. The node checks the proof.

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use dolerite_node::{AccountsState, Error, ErrorKind, Identity};
use ring::rand::{SystemRandom, generate};

use super::Postgres;
use super::error::{PgError, Result, utf8};
use super::input::{Body, Input};
use super::reply;
use super::startup::MAX_PACKET;
use crate::connection::Connection;

const UNBOUND: &str = "SCRAM-SHA-256";
const BOUND: &str = "SCRAM-SHA-256-PLUS";
const NONCE_SIZE: usize = 18;

const SASL_RESPONSE: u8 = b'p';
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

/// The client's first message.
pub struct Opening<'a> {
    /// What the client must repeat in its last message: this one's header, and any binding.
    channel: Vec<u8>,
    /// All that follows the header.
    bare: &'a str,
    pub nonce: &'a str,
}

/// Runs the exchange, and leaves its last message in the output.
pub async fn authenticate(
    connection: &mut Connection<Postgres>,
    input: &mut Input,
    user: &str,
    accounts: AccountsState,
) -> Result<Identity> {
    let mut offer = Vec::new();
    let bound = connection.channel_binding().map(|_| BOUND);
    for mechanism in bound.into_iter().chain([UNBOUND, ""]) {
        reply::string(&mut offer, mechanism);
    }
    reply::authentication(connection.output(), SASL, &offer);
    let response = exchange(connection, input).await?;
    let opening = Opening::parse(Body(&response), connection.channel_binding())?;

    let challenge = connection.authenticator().challenge(user);
    let nonce = format!("{}{}", opening.nonce, new_nonce()?);
    let (salt, iterations) = (BASE64.encode(challenge.salt()), challenge.iterations());
    let answer = format!("r={nonce},s={salt},i={iterations}");
    reply::authentication(connection.output(), SASL_CONTINUE, answer.as_bytes());
    let response = exchange(connection, input).await?;

    let (closing, proof) = (utf8(&response)?.rsplit_once(",p=")).ok_or_else(malformed)?;
    let mut attributes = closing.split(',');
    if attribute(&mut attributes, "c=")? != BASE64.encode(&opening.channel) {
        return Err(intercepted());
    }
    if attribute(&mut attributes, "r=")? != nonce {
        return Err(malformed());
    }
    let proof = BASE64.decode(proof).map_err(|_| malformed())?;
    let transcript = format!("{},{answer},{closing}", opening.bare);
    let authenticator = connection.authenticator();
    let checked = authenticator.check_proof(challenge, transcript.as_bytes(), &proof);
    let checked = checked.map_err(|error| accounts.qualify(error));
    let origin = connection.origin();
    let (identity, signature) =
        checked.inspect_err(|_| authenticator.record_failed_login(origin, Some(user)))?;
    let last_message = format!("v={}", BASE64.encode(signature));
    reply::authentication(connection.output(), SASL_FINAL, last_message.as_bytes());
    Ok(identity)
}

impl<'a> Opening<'a> {
    pub fn parse(mut body: Body<'a>, binding: Option<&[u8]>) -> Result<Self> {
        let mechanism = utf8(body.string()?)?;
        let message = utf8(body.value()?.ok_or_else(malformed)?)?;
        body.end()?;
        // Between the commas could be another user to act as, which PostgreSQL refuses too.
        let (flag, bare) = message.split_once(",,").ok_or_else(malformed)?;
        let binding = match (mechanism, flag, binding) {
            (BOUND, "p=tls-server-end-point", Some(binding)) => binding,
            (UNBOUND, "n", _) | (UNBOUND, "y", None) => &[],
            // The client supports channel binding but did not see it offered, so the offer was removed on the way.
            (UNBOUND, "y", Some(_)) => return Err(intercepted()),
            _ => return Err(malformed()),
        };
        let mut attributes = bare.split(',');
        // The user is the one in the startup message, and drivers put anything here.
        attribute(&mut attributes, "n=")?;
        Ok(Self {
            channel: [flag.as_bytes(), b",,", binding].concat(),
            bare,
            nonce: attribute(&mut attributes, "r=")?,
        })
    }
}

fn attribute<'a>(rest: &mut impl Iterator<Item = &'a str>, prefix: &str) -> Result<&'a str> {
    let value = rest.next().and_then(|next| next.strip_prefix(prefix));
    value.ok_or_else(malformed)
}

fn new_nonce() -> Result<String> {
    let failed = |_| Error::new(ErrorKind::Internal, "the system gives no random numbers");
    let nonce = generate::<[u8; NONCE_SIZE]>(&SystemRandom::new()).map_err(failed)?;
    Ok(BASE64.encode(nonce.expose()))
}

/// Sends the output, and returns the body of the client's response.
async fn exchange(connection: &mut Connection<Postgres>, input: &mut Input) -> Result<Vec<u8>> {
    connection.flush().await?;
    loop {
        if let Some((tag, length)) = input.header()
            && (tag != SASL_RESPONSE || !(4..=MAX_PACKET).contains(&length))
        {
            return Err(malformed());
        }
        if let Some(frame) = input.peek()? {
            input.take(frame);
            return Ok(input.body(frame).0.to_vec());
        }
        connection.receive(input.buffer(), 0).await?;
    }
}

/// The message quotes nothing, since a confused client may have sent its password.
fn malformed() -> PgError {
    PgError::protocol("malformed SCRAM message: the server takes passwords only by SCRAM-SHA-256")
}

fn intercepted() -> PgError {
    let message = "SCRAM channel binding failed: something between the client and the server has \
                   opened the TLS connection";
    Error::new(ErrorKind::Unauthenticated, message).into()
}
