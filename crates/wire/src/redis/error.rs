//! Errors as clients see them: a word that says what kind it is, then a sentence. Where Redis has the same
//! error, the text is the same too, because clients match on it.

use std::borrow::Cow;

use dolerite_node::cache::Refusal;
use dolerite_node::{Advice, Error, ErrorKind};

/// How much of a client's own text an error repeats.
const LONGEST_QUOTE: usize = 128;

#[derive(Clone, Debug)]
pub struct RedisError(pub Cow<'static, str>);

pub type Result<T, E = RedisError> = std::result::Result<T, E>;

pub const SYNTAX: RedisError = fixed("ERR syntax error");
pub const NOT_AN_INTEGER: RedisError = fixed("ERR value is not an integer or out of range");
pub const NO_LOGIN: RedisError = fixed("NOAUTH Authentication required.");

pub const fn fixed(text: &'static str) -> RedisError {
    RedisError(Cow::Borrowed(text))
}

pub fn error(message: impl std::fmt::Display) -> RedisError {
    RedisError(format!("ERR {message}").into())
}

pub fn quote(text: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(&text[..text.len().min(LONGEST_QUOTE)])
}

pub fn wrong_arity(command: &str) -> RedisError {
    error(format_args!(
        "wrong number of arguments for '{command}' command"
    ))
}

pub fn unknown_command<'a>(name: &[u8], arguments: impl Iterator<Item = &'a [u8]>) -> RedisError {
    let mut start = Vec::new();
    for argument in arguments {
        let Some(room @ 1..) = LONGEST_QUOTE.checked_sub(start.len()) else {
            break;
        };
        start.extend([b"'", &argument[..argument.len().min(room)], b"' "].concat());
    }
    let (name, start) = (quote(name), String::from_utf8_lossy(&start));
    error(format_args!(
        "unknown command '{name}', with args beginning with: {start}"
    ))
}

impl From<Refusal> for RedisError {
    fn from(refusal: Refusal) -> Self {
        fixed(match refusal {
            Refusal::NotAnInteger => return NOT_AN_INTEGER,
            Refusal::WrongKind => {
                "WRONGTYPE Operation against a key holding the wrong kind of value"
            }
            Refusal::FieldNotAnInteger => "ERR hash value is not an integer",
            Refusal::Overflow => "ERR increment or decrement would overflow",
            Refusal::NoSuchKey => "ERR no such key",
            Refusal::NameTooLong => "ERR the name of a key or a field may have at most 65536 bytes",
            Refusal::HashNameTooLong => "ERR the name of a hash may have at most 1024 bytes",
            Refusal::LargerThanCache => "OOM the value is larger than the cache (--cache-max)",
            Refusal::LargerThanMessage => {
                "ERR the value or the reply would be larger than a message may be (--max-message)"
            }
        })
    }
}

impl From<Error> for RedisError {
    fn from(error: Error) -> Self {
        Self(Cow::Owned(match (error.kind(), error.advice()) {
            (ErrorKind::Unauthenticated, _) => format!("NOAUTH {error}"),
            (ErrorKind::PermissionDenied, _) => format!("NOPERM {error}"),
            (_, Advice::Fix) => format!("ERR {error}"),
            // Not `TRYAGAIN`, `LOADING`, `READONLY` or `CLUSTERDOWN`. After those, clients send a whole
            // pipeline again, with the commands of it that succeeded.
            (_, Advice::Retry) => format!("ABORTED {error}"),
            (_, Advice::OutcomeUnknown) => format!("UNKNOWN {error}"),
        }))
    }
}
