//! From a new socket to a session: encryption requests, cancel requests and the startup message.

use dolerite_node::{CancelKey, Credentials, ErrorKind, FIRST_DATABASE};

use super::error::{PgError, Result, utf8};
use super::input::{Body, Input};
use super::reply::{self, tag};
use super::{Postgres, scram};
use crate::connection::Connection;
use crate::connection::socket::Handshake;

/// PostgreSQL's own bound on a packet from a client that it does not know yet.
pub const MAX_PACKET: usize = 10_000;

/// Tools connect to one of these to create, drop or list databases, and expect every server to have them.
const MAINTENANCE_DATABASES: [&str; 2] = ["postgres", "template1"];

const PROTOCOL_3_0: u32 = 3 << 16;
const CANCEL_REQUEST: u32 = 1234 << 16 | 5678;
const SSL_REQUEST: u32 = 1234 << 16 | 5679;
const GSSENC_REQUEST: u32 = 1234 << 16 | 5680;

/// The startup message.
#[derive(Default)]
pub struct Startup {
    pub user: String,
    pub database: String,
    /// The variables that the client asks for, in order.
    pub settings: Vec<(String, String)>,
    /// The protocol extensions that the client asks for, none of which is supported.
    extensions: Vec<String>,
    minor_version: u16,
}

/// Reads up to the startup message. Returns `None` if the client was refused, or sent a cancel request.
pub async fn negotiate(mut handshake: Handshake) -> Option<(Startup, Handshake)> {
    loop {
        match read_startup(&mut handshake).await {
            Ok(Some(startup)) => return Some((startup, handshake)),
            Ok(None) => handshake = handshake.encrypt().await.ok()?,
            Err(error) if error.is_disconnect() => return None,
            Err(error) => {
                let mut refusal = Vec::new();
                reply::error(&mut refusal, &error.fatal());
                handshake.send(&refusal).await.ok();
                return None;
            }
        }
    }
}

/// Returns `None` when a TLS handshake is to follow.
async fn read_startup(handshake: &mut Handshake) -> Result<Option<Startup>> {
    let mut declined = Vec::new();
    loop {
        let packet = read_packet(handshake).await?;
        let mut body = Body(&packet);
        match body.u32()? {
            SSL_REQUEST if handshake.can_encrypt() => {
                handshake.send(b"S").await?;
                return Ok(None);
            }
            request @ (SSL_REQUEST | GSSENC_REQUEST) if !declined.contains(&request) => {
                declined.push(request);
                handshake.send(b"N").await?;
            }
            CANCEL_REQUEST => {
                let (id, secret) = (body.u32()?, body.u32()?);
                handshake.cancel(CancelKey { id, secret });
                return Err(PgError::disconnected());
            }
            version if version >> 16 == 3 => return parse_startup(version as u16, body).map(Some),
            version => {
                let (major, minor) = (version >> 16, version as u16);
                return Err(PgError::unsupported(format!(
                    "unsupported frontend protocol {major}.{minor}: the server speaks 3.0"
                )));
            }
        }
    }
}

async fn read_packet(handshake: &mut Handshake) -> Result<Vec<u8>> {
    let mut length = [0; 4];
    handshake.read_exact(&mut length).await?;
    let length = u32::from_be_bytes(length) as usize;
    if !(8..=MAX_PACKET).contains(&length) {
        return Err(PgError::protocol(
            "invalid length of startup packet: this port speaks the PostgreSQL protocol",
        ));
    }
    let mut packet = vec![0; length - 4];
    handshake.read_exact(&mut packet).await?;
    Ok(packet)
}

pub fn parse_startup(minor_version: u16, mut body: Body<'_>) -> Result<Startup> {
    let mut startup = Startup {
        minor_version,
        ..Startup::default()
    };
    loop {
        let name = utf8(body.string()?)?;
        if name.is_empty() {
            body.end()?;
            return Ok(startup);
        }
        let value = utf8(body.string()?)?.to_owned();
        match name {
            "user" => startup.user = value,
            "database" => startup.database = value,
            "options" => startup.settings.extend(parse_options(&value)?),
            _ if name.starts_with("_pq_.") => startup.extensions.push(name.to_owned()),
            _ => startup.settings.push((name.to_owned(), value)),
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

/// Authenticates the client and opens its session. The replies end in AuthenticationOk.
pub async fn log_in(
    connection: &mut Connection<Postgres>,
    input: &mut Input,
    startup: &Startup,
) -> Result<()> {
    if startup.minor_version > 0 || !startup.extensions.is_empty() {
        let output = connection.output();
        reply::message(output, tag::NEGOTIATE_PROTOCOL_VERSION, |out| {
            out.extend(PROTOCOL_3_0.to_be_bytes());
            out.extend((startup.extensions.len() as u32).to_be_bytes());
            for extension in &startup.extensions {
                reply::string(out, extension);
            }
        });
    }
    let (authenticator, user) = (connection.authenticator(), &startup.user);
    let accounts = authenticator.prepare_for_login().await?;
    let identity = match authenticator.requires_login() {
        true => scram::authenticate(connection, input, user, accounts).await?,
        false => {
            authenticator
                .authenticate(Credentials::None { user })
                .await?
        }
    };
    connection.set_identity(Some(identity));
    let database = match startup.database.as_str() {
        "" => FIRST_DATABASE,
        named => named,
    };
    match connection.open_session(database).await {
        Err(error)
            if error.kind() == ErrorKind::UnknownDatabase
                && MAINTENANCE_DATABASES.contains(&database) =>
        {
            connection.open_empty_session(database)?;
        }
        opened => opened?,
    }
    reply::authentication(connection.output(), 0, &[]);
    Ok(())
}
