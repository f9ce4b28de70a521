//! What a request asks for, when it is to run, and how long it may take.

use std::time::{Duration, Instant, UNIX_EPOCH};

use dolerite_node::Limits;
use dolerite_platform::clock;

use super::query::is_query;
use super::reply::Reply;
use super::request::Request;
use crate::jobs::Verb;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(110);
const DETACHED_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Ping,
    IsFollower,
    HandlingCommands,
    Status,
    Query,
    Jobs(Verb),
    ReadCache,
    WriteCache,
    Unknown,
}

impl Action {
    /// Fails for HTTP, which any web page can make a browser send here with a body of its choosing.
    pub fn of(request: &Request) -> Result<Self, Reply> {
        let line = request.line.as_str();
        if let Some((start, version)) = line.rsplit_once(' ')
            && version.starts_with("HTTP/")
        {
            return match start {
                "GET /status/isFollower" => Ok(Self::IsFollower),
                "GET /status/handlingCommands" => Ok(Self::HandlingCommands),
                _ => Err(Reply::new("HTTP/1.1 400 Bad Request")
                    .body("This port speaks Bedrock's protocol, not HTTP.\n")),
            };
        }
        Ok(match Verb::named(request.verb()) {
            Some(verb) => Self::Jobs(verb),
            None if is_query(request) => Self::Query,
            None if request.verb().eq_ignore_ascii_case("ReadCache") => Self::ReadCache,
            None if request.verb().eq_ignore_ascii_case("WriteCache") => Self::WriteCache,
            None if line.eq_ignore_ascii_case("Ping") => Self::Ping,
            None if line.eq_ignore_ascii_case("Status") => Self::Status,
            None => Self::Unknown,
        })
    }

    /// Health checks need no login.
    pub fn needs_login(self) -> bool {
        !matches!(self, Self::Ping | Self::IsFollower | Self::HandlingCommands)
    }
}

const LONGEST_DELAY: Duration = Duration::from_secs(24 * 3600);

/// How long to put off a request whose client will not wait for it, or `None` if the client waits.
pub fn delay_of(request: &Request, action: Action) -> Result<Option<Duration>, Reply> {
    let later = request
        .number("commandExecuteTime")
        .ok()
        .flatten()
        .and_then(|microseconds| {
            let now = clock::wall_time().duration_since(UNIX_EPOCH).ok()?;
            Duration::from_micros(microseconds).checked_sub(now)
        });
    match later {
        // A delay would let a client that has not logged in use up one of `--max-connections`.
        Some(_) if !action.needs_login() => Ok(Some(Duration::ZERO)),
        Some(delay) if delay > LONGEST_DELAY => {
            Err(Reply::new("402 commandExecuteTime is more than a day away"))
        }
        _ => Ok(later.or(request.is("Connection", "forget").then_some(Duration::ZERO))),
    }
}

pub fn time_left(deadline: Instant) -> Result<Duration, Reply> {
    let left = deadline.saturating_duration_since(clock::now());
    (!left.is_zero()).then_some(left).ok_or_else(Reply::timeout)
}

/// Reads a duration in milliseconds, which is cut to 49 days.
fn milliseconds(request: &Request, name: &str) -> Result<Option<Duration>, Reply> {
    let duration = |count: i64| Duration::from_millis(count.clamp(0, u32::MAX.into()) as u64);
    Ok(request.number(name)?.map(duration))
}

/// The deadline of a command that writes.
pub fn write_deadline(request: &Request, deadline: Instant) -> Result<Instant, Reply> {
    let limit = milliseconds(request, "processTimeout")?;
    Ok(limit.map_or(deadline, |limit| deadline.min(clock::now() + limit)))
}

/// The deadline of a request that began to run at `began`. `is_detached` says that its client does not wait.
pub fn deadline_of(
    request: &Request,
    began: Instant,
    limits: &Limits,
    is_detached: bool,
) -> Result<Instant, Reply> {
    let mut default = match is_detached {
        true => DETACHED_TIMEOUT,
        false => DEFAULT_TIMEOUT,
    };
    let statement_timeout = limits.engine.statement_timeout;
    // A worker's wait for a job is not a statement.
    if !statement_timeout.is_zero() && !request.is("Connection", "wait") {
        default = default.min(statement_timeout);
    }
    Ok(began + milliseconds(request, "timeout")?.unwrap_or(default))
}
