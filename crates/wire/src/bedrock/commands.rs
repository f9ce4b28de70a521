//! What each request does.

use std::time::{Duration, Instant, SystemTime};

use dolerite_node::jobs::{Command, Reply as JobsReply, Take};
use dolerite_node::{Session, timeout};

use super::cache;
use super::connection::{Answer, Connection, departure};
use super::jobs;
use super::query::{Query, is_query};
use super::reply::Reply;
use super::request::Request;
use super::status;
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
    pub fn is_open(self) -> bool {
        matches!(self, Self::Ping | Self::IsFollower | Self::HandlingCommands)
    }
}

const LONGEST_DELAY: Duration = Duration::from_secs(24 * 3600);

/// For a request whose client will not wait for it, how long it is to be put off.
pub fn delay_of(request: &Request, action: Action) -> Result<Option<Duration>, Reply> {
    let later = request
        .number("commandExecuteTime")
        .ok()
        .flatten()
        .and_then(|microseconds| {
            let now = SystemTime::UNIX_EPOCH.elapsed().ok()?;
            Duration::from_micros(microseconds).checked_sub(now)
        });
    match later {
        // It would keep a connection's place for someone who has not logged in.
        Some(_) if action.is_open() => Ok(Some(Duration::ZERO)),
        Some(delay) if delay > LONGEST_DELAY => {
            Err(Reply::new("402 commandExecuteTime is more than a day away"))
        }
        _ => Ok(later.or(request.is("Connection", "forget").then_some(Duration::ZERO))),
    }
}

pub fn time_left(deadline: Instant) -> Result<Duration, Reply> {
    let left = deadline.saturating_duration_since(Instant::now());
    (!left.is_zero()).then_some(left).ok_or_else(Reply::timeout)
}

/// More than 49 days is taken for that.
fn milliseconds(request: &Request, name: &str) -> Result<Option<Duration>, Reply> {
    let duration = |count: i64| Duration::from_millis(count.clamp(0, u32::MAX.into()) as u64);
    Ok(request.number(name)?.map(duration))
}

/// The deadline of a command that writes.
fn write_deadline(request: &Request, deadline: Instant) -> Result<Instant, Reply> {
    let limit = milliseconds(request, "processTimeout")?;
    Ok(limit.map_or(deadline, |limit| deadline.min(Instant::now() + limit)))
}

impl Connection {
    pub async fn run(&mut self, request: &Request, action: Action) -> Answer {
        let began = Instant::now();
        let mut answer = (self.dispatch(request, action, began).await).unwrap_or_else(Answer::from);
        if let Some(session) = &mut self.session {
            answer.receipt = session.take_receipt();
        }
        if let Some(cache) = &mut self.cache {
            answer.receipt = answer.receipt.or(cache.take_receipt());
        }
        answer.began = Some(began);
        answer
    }

    async fn dispatch(
        &mut self,
        request: &Request,
        action: Action,
        began: Instant,
    ) -> Result<Answer, Reply> {
        if action.is_open() || action == Action::Status {
            let reply = status::answer(&self.node, self.identity.as_ref(), action);
            return Ok(Box::pin(reply).await.without_commit_count().into());
        }
        if request.has("mockRequest") {
            let message = "load-test mode is not supported, so the request was not run";
            return Err(Reply::error(402, "Malformed mockRequest", message));
        }
        let mut usual = if self.is_detached {
            DETACHED_TIMEOUT
        } else {
            DEFAULT_TIMEOUT
        };
        let statement_timeout = self.node.limits().engine.statement_timeout;
        // A worker's wait for a job is no statement.
        if !statement_timeout.is_zero() && !request.is("Connection", "wait") {
            usual = usual.min(statement_timeout);
        }
        let deadline = began + milliseconds(request, "timeout")?.unwrap_or(usual);
        let is_for_cache = matches!(action, Action::ReadCache | Action::WriteCache);
        // A session's reads wait for its own writes, but not for the other session's.
        if std::mem::replace(&mut self.was_for_cache, is_for_cache) != is_for_cache {
            self.flush().await.map_err(|_| Reply::timeout())?;
            self.note_request();
        }
        // The cache's users need the session only for `commitCount`, and may have no right to it.
        let opened = self.open_session().await;
        if !is_for_cache {
            opened?;
        }
        if let Some(count) = request
            .number("commitCount")?
            .filter(|_| self.session.is_some())
        {
            self.catch_up(count, deadline).await?;
        }
        match action {
            Action::Query => self.query(request, deadline).await.map(Answer::from),
            Action::Jobs(verb) => self.jobs(verb, request, deadline).await,
            _ if is_for_cache => self
                .cache(action, request, deadline)
                .await
                .map(Answer::from),
            _ => Err(Reply::new("430 Unrecognized command")),
        }
    }

    async fn open_session(&mut self) -> Result<(), Reply> {
        // Another database may have been made in its place.
        self.session.take_if(Session::is_dropped);
        if self.session.is_none() {
            let identity = self
                .identity
                .as_ref()
                .expect("the request has been authenticated");
            let session = self
                .session
                .insert(self.node.connect_to_jobs(identity).await?);
            match self.is_detached {
                true => session.set_origin(self.stream.socket().origin()),
                false => session.watch(self.stream.socket().hangup()),
            }
        }
        Ok(())
    }

    async fn cache(
        &mut self,
        action: Action,
        request: &Request,
        deadline: Instant,
    ) -> Result<Reply, Reply> {
        self.cache.take_if(|cache| cache.is_outdated());
        let cache = match &mut self.cache {
            Some(cache) => cache,
            none => {
                let identity = self
                    .identity
                    .as_ref()
                    .expect("the request has been authenticated");
                let cache = none.insert(self.node.open_cache(identity).await?);
                cache.session().set_origin(self.stream.socket().origin());
                cache
            }
        };
        cache.session().limit_time(time_left(deadline)?);
        match action {
            Action::ReadCache => cache::read(cache, request).await,
            _ => cache::write(cache, request).await,
        }
    }

    fn session(&mut self) -> &mut Session {
        self.session.as_mut().expect("it has been opened")
    }

    async fn catch_up(&mut self, count: u64, deadline: Instant) -> Result<(), Reply> {
        if self.session().applied_commit() >= count {
            return Ok(());
        }
        self.flush().await.map_err(|_| Reply::timeout())?;
        let (
            left,
            Self {
                session,
                stream,
                input,
                ..
            },
        ) = (time_left(deadline)?, self);
        let session = session.as_mut().expect("it has been opened");
        let gone = async {
            departure(stream, input).await;
            None
        };
        let reached = futures_lite::future::or(timeout(left, session.wait_for_commit(count)), gone);
        Ok(reached.await.ok_or_else(Reply::timeout)??)
    }

    async fn query(&mut self, request: &Request, mut deadline: Instant) -> Result<Reply, Reply> {
        let query = Query::read(request, self.node.limits().max_message)?;
        if query.is_write {
            deadline = write_deadline(request, deadline)?;
        }
        let session = self.session();
        let reply = query.run(session, deadline).await;
        if query.leaves_state() {
            session.reset();
            // The wait for the commit is still to come.
            session.limit_time(time_left(deadline).unwrap_or(Duration::from_millis(1)));
        } else if reply.is_err() {
            session.rollback();
        }
        reply
    }

    async fn jobs(
        &mut self,
        verb: Verb,
        request: &Request,
        deadline: Instant,
    ) -> Result<Answer, Reply> {
        let command = jobs::read(verb, request, self.node.limits().max_message)?;
        let session = self.session();
        session.limit_time(time_left(write_deadline(request, deadline)?)?);
        let mut result = session.run_jobs(&command).await?;
        if let (Command::Take(take), JobsReply::Taken(taken)) = (&command, &result)
            && taken.jobs.is_empty()
            && request.is("Connection", "wait")
        {
            result = Box::pin(self.wait(take, deadline)).await?;
        }
        let reply = jobs::reply(verb, &result);
        let mut answer = Answer::from(if command.is_write() {
            reply.of_write()
        } else {
            reply
        });
        if let JobsReply::Taken(taken) = &result {
            answer.undo = taken.undo().map(Box::new);
        }
        Ok(answer)
    }

    async fn wait(&mut self, take: &Take, deadline: Instant) -> Result<JobsReply, Reply> {
        // "No job" must not rest on a take that is lost, and earlier replies must not wait for this one.
        self.session()
            .take_receipt()
            .unwrap_or_default()
            .durable()
            .await?;
        self.flush().await.map_err(|_| Reply::timeout())?;
        let Self {
            session,
            stream,
            input,
            ..
        } = self;
        let left = deadline.saturating_duration_since(Instant::now());
        let give_up = async {
            timeout(left, departure(stream, input)).await;
        };
        let session = session.as_mut().expect("it has been opened");
        Ok(JobsReply::Taken(
            session.wait_for_jobs(take, give_up).await?,
        ))
    }
}
