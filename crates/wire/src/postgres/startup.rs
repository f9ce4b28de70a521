//! From a new socket to a session: encryption requests, cancel requests and the startup message.
//!
//! Packets here are read by their exact length, so nothing that the client sent early is left in a
//! buffer when TLS or the session starts.

use std::sync::Arc;

use dolerite_node::{CancelKey, Credentials, FIRST_DATABASE, Node, Session, Socket};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::error::{PgError, Result, Severity, utf8};
use super::input::Body;
use super::reply::{self, tag};
use super::scram;
use crate::tls::{Stream, Tls};

/// PostgreSQL's own bound on a packet from a client that it does not know yet.
pub const MAX_PACKET: usize = 10_000;

const PROTOCOL_3_0: u32 = 3 << 16;
const CANCEL_REQUEST: u32 = 1234 << 16 | 5678;
const SSL_REQUEST: u32 = 1234 << 16 | 5679;
const GSSENC_REQUEST: u32 = 1234 << 16 | 5680;

/// A client that has been let in.
pub struct Login {
    pub session: Session,
    pub user: String,
    /// The variables that it asked for, in order.
    pub settings: Vec<(String, String)>,
    /// Replies still to send, ending in AuthenticationOk.
    pub replies: Vec<u8>,
}

#[derive(Default)]
pub struct Request {
    pub user: String,
    pub database: String,
    pub settings: Vec<(String, String)>,
    /// Protocol extensions, of which we know none.
    extensions: Vec<String>,
    minor_version: u16,
}

/// Returns `None` if the connection is over: it was refused, or was a cancel request.
pub async fn log_in(node: &Arc<Node>, socket: Socket, tls: &Tls) -> Option<(Stream, Login)> {
    let mut stream = tls.accept(socket).await.ok()?;
    let request = loop {
        match read_request(node, &mut stream).await.transpose() {
            Some(request) => break request,
            None => stream = stream.encrypt().await.ok()?,
        }
    };
    let login = async { open_session(node, &mut stream, request?).await };
    match login.await {
        Ok(mut login) => {
            login.session.watch(stream.socket().hangup());
            Some((stream, login))
        }
        Err(error) if error.0.severity == Severity::Disconnected => None,
        Err(error) => {
            let mut refusal = Vec::new();
            reply::error(&mut refusal, &error.fatal());
            send(&mut stream, &refusal).await.ok();
            None
        }
    }
}

pub async fn send(stream: &mut Stream, bytes: &[u8]) -> std::io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

/// Returns `None` when a TLS handshake is to follow.
async fn read_request(node: &Node, stream: &mut Stream) -> Result<Option<Request>> {
    let mut declined = Vec::new();
    loop {
        let packet = read_packet(stream).await?;
        let mut body = Body(&packet);
        match body.u32()? {
            SSL_REQUEST if stream.can_encrypt() => {
                send(stream, b"S").await?;
                return Ok(None);
            }
            request @ (SSL_REQUEST | GSSENC_REQUEST) if !declined.contains(&request) => {
                declined.push(request);
                send(stream, b"N").await?;
            }
            CANCEL_REQUEST => {
                let (id, secret) = (body.u32()?, body.u32()?);
                node.cancel(CancelKey { id, secret });
                return Err(PgError::disconnected());
            }
            version if version >> 16 == 3 => return parse_request(version as u16, body).map(Some),
            version => {
                let (major, minor) = (version >> 16, version as u16);
                return Err(PgError::unsupported(format!(
                    "unsupported frontend protocol {major}.{minor}: the server speaks 3.0"
                )));
            }
        }
    }
}

async fn read_packet(stream: &mut Stream) -> Result<Vec<u8>> {
    let length = stream.read_u32().await? as usize;
    if !(8..=MAX_PACKET).contains(&length) {
        return Err(PgError::protocol(
            "invalid length of startup packet: this port speaks the PostgreSQL protocol",
        ));
    }
    let mut packet = vec![0; length - 4];
    stream.read_exact(&mut packet).await?;
    Ok(packet)
}

pub fn parse_request(minor_version: u16, mut body: Body<'_>) -> Result<Request> {
    let mut request = Request {
        minor_version,
        ..Request::default()
    };
    loop {
        let name = utf8(body.string()?)?;
        if name.is_empty() {
            body.end()?;
            return Ok(request);
        }
        let value = utf8(body.string()?)?.to_owned();
        match name {
            "user" => request.user = value,
            "database" => request.database = value,
            "options" => request.settings.extend(parse_options(&value)?),
            _ if name.starts_with("_pq_.") => request.extensions.push(name.to_owned()),
            _ => request.settings.push((name.to_owned(), value)),
        }
    }
}

/// Reads `-c name=value --name=value`, where a backslash makes a space part of a word.
fn parse_options(options: &str) -> Result<Vec<(String, String)>> {
    let mut words = vec![String::new()];
    let mut characters = options.chars();
    while let Some(character) = characters.next() {
        let last = words.len() - 1;
        match character {
            '\\' => words[last].extend(characters.next()),
            _ if character.is_ascii_whitespace() => words.push(String::new()),
            _ => words[last].push(character),
        }
    }
    let settings = words
        .iter()
        .filter(|word| !matches!(word.as_str(), "" | "-c"));
    settings
        .map(|word| {
            let setting = word.strip_prefix("-c").or(word.strip_prefix("--"));
            let (name, value) = setting.unwrap_or(word).split_once('=').ok_or_else(|| {
                PgError::protocol(format!(
                    "option \"{word}\" is not of the form -c name=value"
                ))
            })?;
            Ok((name.replace('-', "_"), value.to_owned()))
        })
        .collect()
}

async fn open_session(node: &Arc<Node>, stream: &mut Stream, request: Request) -> Result<Login> {
    stream.admitted()?;
    let database = match request.database.as_str() {
        "" => FIRST_DATABASE,
        named => named,
    };
    let mut replies = Vec::new();
    if request.minor_version > 0 || !request.extensions.is_empty() {
        reply::message(&mut replies, tag::NEGOTIATE_PROTOCOL_VERSION, |out| {
            out.extend(PROTOCOL_3_0.to_be_bytes());
            out.extend((request.extensions.len() as u32).to_be_bytes());
            for extension in &request.extensions {
                reply::string(out, extension);
            }
        });
    }
    let user = &request.user;
    node.prepare_for_login().await?;
    let identity = match node.requires_login() {
        true => scram::authenticate(node, stream, user, &mut replies).await?,
        false => node.authenticate(Credentials::None { user }).await?,
    };
    let session = node.connect(&identity, database).await?;
    reply::message(&mut replies, tag::AUTHENTICATION, |out| out.extend([0; 4]));
    Ok(Login {
        session,
        user: request.user,
        settings: request.settings,
        replies,
    })
}
