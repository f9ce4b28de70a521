//! A reply: a status line, headers and a body.

use std::borrow::Cow;
use std::io::Write;
use std::time::Duration;

use dolerite_node::{Advice, CommitNumber, Error, ErrorKind};

use crate::connection::Interrupted;
use crate::errors::{advice_name, is_constraint_violation, truncated};

#[derive(Clone, Debug)]
pub struct Reply(Box<Parts>);

#[derive(Clone, Debug)]
struct Parts {
    status: Cow<'static, str>,
    headers: Vec<(&'static str, Vec<u8>)>,
    body: Vec<u8>,
    has_commit_count: bool,
    is_of_write: bool,
}

impl Reply {
    pub fn new(status: impl Into<Cow<'static, str>>) -> Self {
        Self(Box::new(Parts {
            status: status.into(),
            headers: Vec::with_capacity(6),
            body: Vec::new(),
            has_commit_count: true,
            is_of_write: false,
        }))
    }

    pub fn ok() -> Self {
        Self::new("200 OK")
    }

    pub fn missing(parameter: &str) -> Self {
        Self::new(format!("402 Missing {parameter}"))
    }

    pub fn malformed(parameter: &str) -> Self {
        Self::new(format!("402 Malformed {parameter}"))
    }

    /// Bedrock's clients retry this whatever the command, so nothing may have been committed.
    pub fn timeout() -> Self {
        Self::new("555 Timeout").without_commit_count()
    }

    pub fn error(code: u16, title: &str, message: impl AsRef<str>) -> Self {
        Self::new(format!("{code} {title}")).header("error", truncated(message.as_ref()))
    }

    /// The reply to bytes after which the start of the next request cannot be found.
    pub fn broken(message: impl AsRef<str>) -> Self {
        Self::error(400, "Malformed request", message)
    }

    pub fn header(mut self, name: &'static str, value: impl Into<Vec<u8>>) -> Self {
        self.0.headers.push((name, value.into()));
        self
    }

    pub fn number(self, name: &'static str, value: impl itoa::Integer) -> Self {
        self.header(name, itoa::Buffer::new().format(value))
    }

    pub fn body(mut self, body: impl Into<Vec<u8>>) -> Self {
        self.0.body = body.into();
        self
    }

    pub fn without_commit_count(mut self) -> Self {
        self.0.has_commit_count = false;
        self
    }

    /// Marks this as the reply to a write, which decides the header that [`Self::took`] adds.
    pub fn of_write(mut self) -> Self {
        self.0.is_of_write = true;
        self
    }

    /// Bedrock's PHP client knows a write by a `processTime` above zero.
    pub fn took(self, time: Duration) -> Self {
        let phase = if self.0.is_of_write {
            "processTime"
        } else {
            "peekTime"
        };
        let microseconds = time.as_micros().max(1);
        self.number(phase, microseconds)
            .number("totalTime", microseconds)
    }

    pub fn size(&self) -> usize {
        self.0.body.len()
    }

    pub fn write(mut self, commit_count: Option<CommitNumber>, out: &mut Vec<u8>) {
        if let Some(count) = commit_count.filter(|_| self.0.has_commit_count) {
            self = self.number("commitCount", u64::from(count));
        }
        let parts = &mut *self.0;
        parts
            .headers
            .sort_by(|(one, _), (other, _)| lower_case(one).cmp(lower_case(other)));
        out.extend_from_slice(parts.status.as_bytes());
        for (name, value) in &parts.headers {
            for part in ["\r\n", name, ": "] {
                out.extend_from_slice(part.as_bytes());
            }
            for &byte in value.iter() {
                match byte {
                    b'\r' | b'\n' | b'\t' | b'\\' => out.extend(byte.escape_ascii()),
                    byte => out.push(byte),
                }
            }
        }
        let length = parts.body.len();
        write!(out, "\r\nContent-Length: {length}\r\n\r\n").expect("memory takes any write");
        out.extend_from_slice(&parts.body);
    }
}

fn lower_case(name: &str) -> impl Iterator<Item = u8> {
    name.bytes().map(|byte| byte.to_ascii_lowercase())
}

/// Whether the error has one status whatever the command, and is not a mistake in SQL.
pub fn is_general(error: &Error) -> bool {
    status_of(error).is_some()
}

fn status_of(error: &Error) -> Option<(u16, &'static str)> {
    use ErrorKind::*;
    Some(match (error.kind(), error.advice()) {
        _ if is_constraint_violation(error) => (400, "Unique Constraints Violation"),
        (Unauthenticated, _) => (401, "Unauthorized"),
        (PermissionDenied, _) => (403, "Forbidden"),
        (StatementTimeout | LockTimeout, _) => (555, "Timeout"),
        (UnknownDatabase, _) => (501, "No such database"),
        (_, Advice::Retry) => (503, "Unavailable"),
        (_, Advice::OutcomeUnknown) => (500, "Outcome unknown"),
        (_, Advice::Fix) => return None,
    })
}

impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        let (code, title) = status_of(&error).unwrap_or((502, "Query failed"));
        let reply = Self::error(code, title, error.message());
        match error.advice() {
            _ if code == 400 => reply.without_commit_count(),
            Advice::Fix => reply,
            advice => reply.header("advice", advice_name(advice)),
        }
    }
}

impl From<Interrupted> for Reply {
    fn from(interrupted: Interrupted) -> Self {
        match interrupted {
            Interrupted::CommitLost(error) => error.into(),
            Interrupted::Closed => Self::timeout(),
        }
    }
}
