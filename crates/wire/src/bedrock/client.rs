//! One client's requests: receiving each, logging its sender in, and running it.

use std::time::{Duration, Instant};

use dolerite_node::jobs::{Command, Reply as JobsReply, Take, Taken};
use dolerite_node::{CommitNumber, yield_now};
use dolerite_platform::clock::{self, timeout};

use super::action::{Action, deadline_of, delay_of, time_left, write_deadline};
use super::input::{Body, Input};
use super::query::Query;
use super::reply::Reply;
use super::request::Request;
use super::{Answer, Bedrock, cache, jobs, status};
use crate::connection::{Connection, FLUSH_SIZE, Interrupted};
use crate::jobs::Verb;
use crate::login::identify;

/// Replies are sent once there are this many, even if more requests are waiting.
const MAX_UNSENT_REPLIES: usize = 256;
/// The limit on the head of a request from a client that has not logged in yet.
const LONGEST_ANONYMOUS_HEAD: usize = 4 << 20;

pub struct Client<'a> {
    connection: &'a mut Connection<Bedrock>,
    input: Input,
    /// The `Authorization` header that the connection's identity came from.
    credentials: Option<Vec<u8>>,
    /// Whether the latest request used the session on the cache, and not the main one.
    was_for_cache: bool,
    unsent_replies: usize,
    unsent_size: usize,
}

/// Why a connection ends.
enum End {
    /// The client has left or asked for it, or the server is stopping.
    Quietly,
    With(Reply),
}

impl From<Reply> for End {
    fn from(reply: Reply) -> Self {
        Self::With(reply)
    }
}

impl From<Interrupted> for End {
    fn from(interrupted: Interrupted) -> Self {
        match interrupted {
            Interrupted::CommitLost(error) => Self::With(error.into()),
            Interrupted::Closed => Self::Quietly,
        }
    }
}

impl<'a> Client<'a> {
    pub fn new(connection: &'a mut Connection<Bedrock>) -> Self {
        Self {
            connection,
            input: Input::default(),
            credentials: None,
            was_for_cache: false,
            unsent_replies: 0,
            unsent_size: 0,
        }
    }

    pub async fn serve(mut self) {
        let end = loop {
            if let Err(end) = self.answer_next().await {
                break end;
            }
        };
        if let End::With(reply) = end {
            self.connection.defer_reply(Answer::fatal(reply));
        }
        // The connection ends whether or not this succeeds.
        let _ = self.flush().await;
    }

    async fn answer_next(&mut self) -> Result<(), End> {
        let (request, action) = self.receive().await?;
        if let Some(delay) = delay_of(&request, action)? {
            Box::pin(self.run_detached(&request, action, delay)).await?;
            return Err(End::Quietly);
        }
        let began = clock::now();
        let ran = self.run(&request, action, began, false).await;
        let is_last = request.is("Connection", "close");
        let answer = Answer {
            began: Some(began),
            is_last,
            ..ran.unwrap_or_else(Answer::from)
        };
        self.unsent_replies += 1;
        self.unsent_size += answer.reply.size();
        self.connection.defer_reply(answer);
        if self.unsent_replies >= MAX_UNSENT_REPLIES || self.unsent_size >= FLUSH_SIZE {
            self.flush().await?;
            yield_now().await;
        }
        if is_last || self.connection.is_closed() {
            return Err(End::Quietly);
        }
        Ok(())
    }

    /// Each request carries its own credentials, and its body is not read before they have been checked.
    async fn receive(&mut self) -> Result<(Request, Action), End> {
        let limit = self.connection.limits().max_message;
        let is_logged_in = self.connection.identity().is_some();
        let head_limit = match !is_logged_in && self.connection.authenticator().requires_login() {
            true => limit.min(LONGEST_ANONYMOUS_HEAD),
            false => limit,
        };
        self.connection.renew_login_deadline();
        let mut request = loop {
            match self.input.head(head_limit)? {
                Some(request) => break request,
                None => self.read(0).await?,
            }
        };
        let action = Action::of(&request)?;
        let mut rest = Body::of(&request, limit)?;
        let credentials = request.get("Authorization");
        if credentials.is_some() || action.needs_login() || !matches!(rest, Body::Bytes(0)) {
            // A session finds out by itself when a login has been revoked, but `Status` needs no session.
            let is_known = is_logged_in && self.credentials.as_deref() == credentials;
            if !is_known || action == Action::Status {
                Box::pin(self.log_in(credentials)).await?;
            }
        }
        while !self.input.body(&mut rest, &mut request.body, limit)? {
            self.read(request.size()).await?;
        }
        Ok((request, action))
    }

    /// `taken` bytes of the request have left the input already.
    async fn read(&mut self, taken: usize) -> Result<(), Interrupted> {
        self.flush().await?;
        self.connection.receive(self.input.buffer(), taken).await
    }

    async fn log_in(&mut self, credentials: Option<&[u8]>) -> Result<(), End> {
        let origin = self.connection.origin();
        let identity = identify(self.connection.authenticator(), origin, credentials).await;
        let identity = identity.map_err(Reply::from)?;
        if self.connection.identity() != Some(&identity) {
            self.flush().await?;
            self.connection.set_identity(Some(identity));
        }
        self.credentials = credentials.map(<[u8]>::to_vec);
        Ok(())
    }

    /// Sends the replies so far, and puts back the jobs of those that did not reach the client.
    async fn flush(&mut self) -> Result<(), Interrupted> {
        self.unsent_replies = 0;
        self.unsent_size = 0;
        let flushed = self.connection.flush().await;
        if self.connection.protocol().undos.is_empty() {
            return flushed;
        }
        let delivered = match flushed {
            Ok(()) if Box::pin(self.connection.was_reset()).await => 0,
            Ok(()) => {
                self.connection.protocol().undos.clear();
                return Ok(());
            }
            Err(Interrupted::CommitLost(_)) => return flushed,
            Err(Interrupted::Closed) => {
                self.connection.output().len() - self.connection.output_size()
            }
        };
        // No more may be sent, since the rest holds jobs that are put back now.
        self.connection.abandon_output();
        for (end, undo) in std::mem::take(&mut self.connection.protocol().undos) {
            if end > delivered {
                Box::pin(self.put_back(&undo)).await;
            }
        }
        Err(Interrupted::Closed)
    }

    /// If this fails, the jobs are where they would be had their worker died.
    async fn put_back(&mut self, undo: &Command) {
        if let Some(session) = self.connection.try_session() {
            session.put_back(undo).await;
        }
    }

    /// Tells the client that its request is queued, and runs it after `delay`.
    async fn run_detached(
        &mut self,
        request: &Request,
        action: Action,
        delay: Duration,
    ) -> Result<(), Interrupted> {
        self.flush().await?;
        let queued = Reply::new("202 Successfully queued").header("Connection", "close");
        queued.write(None, self.connection.output());
        self.connection.detach().await;
        if !delay.is_zero() {
            clock::sleep(delay).await;
        }
        let answer = self.run(request, action, clock::now(), true).await;
        let durable = self.connection.wait_until_durable().await;
        // Nobody receives the jobs that the request took. Putting back passes over any whose take was lost.
        if let Some(undo) = answer.ok().and_then(|answer| answer.undo) {
            self.put_back(&undo).await;
        }
        durable
    }

    async fn run(
        &mut self,
        request: &Request,
        action: Action,
        began: Instant,
        is_detached: bool,
    ) -> Result<Answer, Reply> {
        if !action.needs_login() || action == Action::Status {
            let reply = Box::pin(self.status(action)).await?;
            return Ok(reply.without_commit_count().into());
        }
        if request.has("mockRequest") {
            let message = "load-test mode is not supported, so the request was not run";
            return Err(Reply::error(402, "Malformed mockRequest", message));
        }
        let deadline = deadline_of(request, began, self.connection.limits(), is_detached)?;
        let is_for_cache = matches!(action, Action::ReadCache | Action::WriteCache);
        // A session's reads wait for its own writes, but not for those of the connection's other session.
        if std::mem::replace(&mut self.was_for_cache, is_for_cache) != is_for_cache {
            self.flush().await?;
            self.connection.begin_requests();
        }
        // Users of the cache need the main session only for `commitCount`, and may have no right to it.
        let opened = self.connection.open_jobs().await.map(drop);
        if let Err(error) = opened.clone()
            && !is_for_cache
        {
            return Err(error.into());
        }
        if let Some(count) = request.number::<u64>("commitCount")?
            && opened.is_ok()
        {
            self.wait_for_commit(count.into(), deadline).await?;
        }
        match action {
            Action::Query => self.query(request, deadline).await.map(Answer::from),
            Action::Jobs(verb) => self.jobs(verb, request, deadline).await,
            _ if is_for_cache => Ok(self.cache(action, request, deadline).await?.into()),
            _ => Err(Reply::new("430 Unrecognized command")),
        }
    }

    async fn status(&mut self, action: Action) -> Result<Reply, Reply> {
        let mut commit_count = CommitNumber::default();
        if action == Action::Status {
            // A new session checks that the user may still see the database.
            self.flush().await?;
            self.connection.close_sessions();
            if let Ok(session) = self.connection.open_jobs().await {
                commit_count = session.applied_commit();
            }
        }
        let node_name = self.connection.protocol().node_name.clone();
        Ok(status::answer(
            self.connection.node_status(),
            &node_name,
            commit_count,
            action,
        )
        .await)
    }

    async fn cache(
        &mut self,
        action: Action,
        request: &Request,
        deadline: Instant,
    ) -> Result<Reply, Reply> {
        let open = self.connection.cache_and_output();
        if open.is_some_and(|(cache, _)| cache.is_outdated()) {
            self.connection.close_cache();
        }
        let cache = self.connection.open_cache().await?;
        cache.limit_time(time_left(deadline)?);
        match action {
            Action::ReadCache => cache::read(cache, request).await,
            _ => cache::write(cache, request).await,
        }
    }

    async fn wait_for_commit(
        &mut self,
        count: CommitNumber,
        deadline: Instant,
    ) -> Result<(), Reply> {
        if self.connection.session().applied_commit() >= count {
            return Ok(());
        }
        self.flush().await?;
        let left = time_left(deadline)?;
        let (session, disconnect) = self.connection.session_and_disconnect(self.input.buffer());
        let gone = async {
            disconnect.await;
            None
        };
        let reached = futures_lite::future::or(timeout(left, session.wait_for_commit(count)), gone);
        let reached = Box::pin(reached).await;
        self.connection.begin_requests();
        Ok(reached.ok_or_else(Reply::timeout)??)
    }

    async fn query(&mut self, request: &Request, mut deadline: Instant) -> Result<Reply, Reply> {
        let query = Query::read(request, self.connection.limits().max_message)?;
        if query.is_write() {
            deadline = write_deadline(request, deadline)?;
        }
        let session = self.connection.session();
        let reply = query.run(session, deadline).await;
        if query.leaves_state() {
            session.reset();
            // The reset has lifted the limit, which must still bound the wait for the disk.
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
        let command = jobs::read(verb, request, self.connection.limits().max_message)?;
        let session = self.connection.session();
        session.limit_time(time_left(write_deadline(request, deadline)?)?);
        let mut result = session.run_jobs(&command).await?;
        if let (Command::Take(take), JobsReply::Taken(taken)) = (&command, &result)
            && taken.jobs.is_empty()
            && request.is("Connection", "wait")
        {
            result = JobsReply::Taken(Box::pin(self.wait_for_jobs(take, deadline)).await?);
        }
        let mut reply = jobs::reply(verb, &result);
        if command.is_write() {
            reply = reply.of_write();
        }
        let mut answer = Answer::from(reply);
        if let JobsReply::Taken(taken) = &result {
            answer.undo = taken.undo().map(Box::new);
        }
        Ok(answer)
    }

    async fn wait_for_jobs(&mut self, take: &Take, deadline: Instant) -> Result<Taken, Reply> {
        // Earlier replies must not wait for this one.
        self.flush().await?;
        let left = deadline.saturating_duration_since(clock::now());
        let (session, disconnect) = self.connection.session_and_disconnect(self.input.buffer());
        let give_up = async {
            timeout(left, disconnect).await;
        };
        let taken = session.wait_for_jobs(take, give_up).await;
        self.connection.begin_requests();
        Ok(taken?)
    }
}
