//! The arguments of the commands that concern the connection and the server.

use bytes::Bytes;
use dolerite_node::cache::DATABASES;

use super::data::pattern;
use super::{COMMANDS, Hello, Local, Login, Request, named};
use crate::redis::arguments::{Arguments, Keyword};
use crate::redis::error::{RedisError, Result, SYNTAX, error, fixed, quote, wrong_arity};

pub fn ping(arguments: &mut Arguments<'_>) -> Result<Request> {
    match arguments.len() {
        0 => Ok(Local::Status("PONG").into()),
        1 => Ok(Local::Echo(arguments.bytes()?).into()),
        _ => Err(wrong_arity("ping")),
    }
}

pub fn select(arguments: &mut Arguments<'_>) -> Result<Request> {
    match u8::try_from(arguments.integer()?) {
        Ok(database @ ..DATABASES) => Ok(Local::Select(database).into()),
        _ => Err(error("DB index is out of range")),
    }
}

pub fn auth(arguments: &mut Arguments<'_>) -> Result<Request> {
    let user = match arguments.len() {
        1 => None,
        2 => Some(arguments.bytes()?),
        _ => return Err(SYNTAX),
    };
    let password = arguments.bytes()?;
    Ok(Request::Auth(Login { user, password }))
}

pub fn hello(arguments: &mut Arguments<'_>) -> Result<Request> {
    let mut hello = Hello::default();
    if arguments.len() > 0 {
        hello.is_resp3 = match arguments.integer() {
            Ok(version @ (2 | 3)) => Some(version == 3),
            Ok(_) => return Err(fixed("NOPROTO unsupported protocol version")),
            Err(_) => return Err(error("Protocol version is not an integer or out of range")),
        };
    }
    while let Some(option) = arguments.next() {
        match (Keyword::new(option).letters(), arguments.len()) {
            (b"auth", 2..) => {
                let (user, password) = (Some(arguments.bytes()?), arguments.bytes()?);
                hello.login = Some(Login { user, password });
            }
            (b"setname", 1..) => hello.name = Some(label(arguments, "Client names")?),
            _ => {
                let option = quote(option);
                return Err(error(format_args!(
                    "Syntax error in HELLO option '{option}'"
                )));
            }
        }
    }
    Ok(Request::Hello(hello))
}

const LONGEST_LABEL: usize = 512;

fn label(arguments: &mut Arguments<'_>, what: &str) -> Result<Bytes> {
    let label = arguments.bytes()?;
    // The limit bounds the reply to a transaction that asks for the name many times.
    if label.len() > LONGEST_LABEL {
        return Err(error(format_args!(
            "{what} cannot have more than {LONGEST_LABEL} bytes."
        )));
    }
    let label = Some(label).filter(|label| label.iter().all(u8::is_ascii_graphic));
    label.ok_or_else(|| {
        error(format_args!(
            "{what} cannot contain spaces, newlines or special characters."
        ))
    })
}

fn unknown_subcommand(name: &[u8], command: &str) -> RedisError {
    error(format_args!(
        "unknown subcommand '{}'. Try {command} HELP.",
        quote(name)
    ))
}

pub fn client(arguments: &mut Arguments<'_>) -> Result<Request> {
    let name = arguments.word()?;
    let local = match (Keyword::new(name).letters(), arguments.len()) {
        (b"id", 0) => Local::GetId,
        (b"getname", 0) => Local::GetName,
        (b"setname", 1) => Local::SetName(label(arguments, "Client names")?),
        (b"setinfo", 2) => {
            let option = arguments.word()?;
            if !matches!(Keyword::new(option).letters(), b"lib-name" | b"lib-ver") {
                return Err(error(format_args!(
                    "Unrecognized option '{}'",
                    quote(option)
                )));
            }
            label(arguments, &quote(option)).map(|_| Local::Status("OK"))?
        }
        (known @ (b"id" | b"getname" | b"setname" | b"setinfo"), _) => {
            return Err(wrong_arity(&format!("client|{}", quote(known))));
        }
        _ => return Err(unknown_subcommand(name, "CLIENT")),
    };
    Ok(local.into())
}

pub fn config(arguments: &mut Arguments<'_>) -> Result<Request> {
    let name = arguments.word()?;
    match (Keyword::new(name).letters(), arguments.len()) {
        (b"get", 0) => Err(wrong_arity("config|get")),
        (b"get", count) => {
            let patterns = (0..count).map(|_| pattern(arguments));
            Ok(Local::Settings(patterns.collect::<Result<_>>()?).into())
        }
        _ => Err(unknown_subcommand(name, "CONFIG")),
    }
}

pub fn command(arguments: &mut Arguments<'_>) -> Result<Request> {
    let name = arguments.next().unwrap_or(b"info");
    let local = match (Keyword::new(name).letters(), arguments.len()) {
        (b"info", 0) => Local::Describe(COMMANDS.iter().map(Some).collect()),
        (b"info", _) => Local::Describe(arguments.map(named).collect()),
        (b"count", 0) => Local::CountCommands,
        (b"list", 0) => Local::ListCommands,
        (b"docs", _) => Local::Documentation,
        (b"count" | b"list", _) => return Err(SYNTAX),
        _ => return Err(unknown_subcommand(name, "COMMAND")),
    };
    Ok(local.into())
}
