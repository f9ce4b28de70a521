//! One client's conversation: reading requests, and sending replies when they may be sent.
//!
//! Replies collect until no whole request is left to run. Only then does the connection wait for the disk,
//! so pipelined writes share one sync. A reply whose commit is lost is replaced by that error.

use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dolerite_node::cache::CacheSession;
use dolerite_node::jobs::Command;
use dolerite_node::{Identity, MemoryReservation, Node, Receipt, Session, timeout, yield_now};
use futures_timer::Delay;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::commands::{Action, delay_of};
use super::input::{Body, Input};
use super::reply::Reply;
use super::request::Request;
use crate::closing::drain;
use crate::login::identify;
use crate::tls::Stream;

/// Replies are sent once this many are held, or this many bytes of them.
const MAX_HELD: usize = 256;
const FLUSH_SIZE: usize = 64 << 10;
/// The head of a request from a client that has not logged in yet.
const LONGEST_UNKNOWN_HEAD: usize = 4 << 20;
/// How long a client that is being dropped has to take its last reply.
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(1);
/// Longer than a round trip to a worker.
const RESET_WAIT: Duration = Duration::from_millis(200);

pub struct Connection {
    pub node: Arc<Node>,
    pub stream: Stream,
    pub input: Input,
    /// Who sent the latest request that said so.
    pub identity: Option<Identity>,
    credentials: Option<Vec<u8>>,
    /// On the database of the jobs.
    pub session: Option<Session>,
    pub cache: Option<CacheSession>,
    pub was_for_cache: bool,
    /// The client has been told that its request is queued, and is not waiting for it.
    pub is_detached: bool,
    /// A write has failed, perhaps in the middle of a reply.
    is_broken: bool,
    held: Vec<Answer>,
    held_size: usize,
    output: Vec<u8>,
    /// For the request that is arriving or running.
    input_claim: MemoryReservation,
}

pub struct Answer {
    pub reply: Reply,
    pub receipt: Option<Receipt>,
    /// What to run if the reply cannot be sent.
    pub undo: Option<Box<Command>>,
    pub began: Option<Instant>,
    pub is_last: bool,
}

impl From<Reply> for Answer {
    fn from(reply: Reply) -> Self {
        Self {
            reply,
            receipt: None,
            undo: None,
            began: None,
            is_last: false,
        }
    }
}

/// Why a connection ends.
pub enum End {
    /// The client has left or asked for it, or the server is stopping.
    Quietly,
    With(Reply),
}

impl From<Reply> for End {
    fn from(reply: Reply) -> Self {
        Self::With(reply)
    }
}

impl Connection {
    pub fn new(node: Arc<Node>, stream: Stream) -> Self {
        Self {
            input_claim: node.limits().engine.claim(),
            node,
            stream,
            input: Input::default(),
            identity: None,
            credentials: None,
            session: None,
            cache: None,
            was_for_cache: false,
            is_detached: false,
            is_broken: false,
            held: Vec::new(),
            held_size: 0,
            output: Vec::new(),
        }
    }

    pub async fn serve(mut self) {
        let mut step = (self.stream.admitted()).map_err(|error| End::With(error.into()));
        while step.is_ok() {
            step = self.answer_next().await;
        }
        if let Err(End::With(reply)) = step {
            let mut answer = Answer::from(reply.without_commit_count());
            answer.is_last = true;
            self.held.push(answer);
        }
        if self.flush().await.is_ok() {
            (self.session, self.cache) = (None, None);
            timeout(FAREWELL_TIMEOUT, self.hang_up()).await;
        }
    }

    async fn hang_up(&mut self) {
        let _ = self.stream.shutdown().await;
        self.input = Input::default();
        drain(&mut self.stream).await;
    }

    async fn answer_next(&mut self) -> Result<(), End> {
        let (request, action) = self.receive().await?;
        if let Some(delay) = delay_of(&request, action)? {
            Box::pin(self.forget(&request, action, delay)).await?;
            return Err(End::Quietly);
        }
        let mut answer = self.run(&request, action).await;
        let is_last = request.is("Connection", "close");
        answer.is_last = is_last;
        self.held_size += answer.reply.size();
        self.held.push(answer);
        if self.is_broken || self.held.len() >= MAX_HELD || self.held_size >= FLUSH_SIZE {
            self.flush().await?;
            yield_now().await;
        }
        if is_last { Err(End::Quietly) } else { Ok(()) }
    }

    /// Each request says who it is from. Nobody's body is read before that is known.
    async fn receive(&mut self) -> Result<(Request, Action), End> {
        let (limit, login_timeout) = (
            self.node.limits().max_message,
            self.node.limits().login_timeout,
        );
        let mut request = if self.identity.is_none() && self.node.requires_login() {
            let head = Box::pin(self.receive_head(limit.min(LONGEST_UNKNOWN_HEAD)));
            timeout(login_timeout, head).await.ok_or(End::Quietly)??
        } else {
            self.receive_head(limit).await?
        };
        let action = Action::of(&request)?;
        let mut rest = Body::of(&request, limit)?;
        let credentials = request.get("Authorization");
        if credentials.is_some() || !action.is_open() || !matches!(rest, Body::Bytes(0)) {
            // A session finds out by itself when a login has lapsed, but `Status` uses none.
            let is_known = self.identity.is_some() && self.credentials.as_deref() == credentials;
            if !is_known || action == Action::Status {
                Box::pin(self.log_in(credentials)).await?;
            }
        }
        while !self.input.body(&mut rest, &mut request.body, limit)? {
            self.read(request.size()).await?;
        }
        Ok((request, action))
    }

    async fn log_in(&mut self, credentials: Option<&[u8]>) -> Result<(), End> {
        let origin = self.stream.socket().origin();
        let identity = identify(&self.node, origin, credentials).await;
        let identity = Some(identity.map_err(Reply::from)?);
        if self.identity != identity {
            self.flush().await?;
            (self.session, self.cache) = (None, None);
        }
        (self.identity, self.credentials) = (identity, credentials.map(<[u8]>::to_vec));
        Ok(())
    }

    /// Reads from now on must see every write that has been acknowledged, by any node or session.
    pub fn note_request(&mut self) {
        let cache = self.cache.as_mut().map(CacheSession::session);
        self.session
            .iter_mut()
            .chain(cache)
            .for_each(Session::note_request);
    }

    async fn receive_head(&mut self, limit: usize) -> Result<Request, End> {
        loop {
            match self.input.head(limit)? {
                Some(request) => return Ok(request),
                None => self.read(0).await?,
            }
        }
    }

    /// `taken` bytes of the request have left the input already.
    async fn read(&mut self, taken: usize) -> Result<(), End> {
        let covered = self.input_claim.cover(taken + self.input.len());
        covered.map_err(Reply::from)?;
        self.flush().await?;
        let read = self.stream.read_buf(self.input.room());
        let count = patiently(&mut self.session, &mut self.cache, read).await?;
        self.note_request();
        match count {
            Ok(count @ 1..) if count >= Input::READ_SIZE / 2 => yield_now().await,
            Ok(1..) => {}
            _ => return Err(End::Quietly),
        }
        Ok(())
    }

    /// The socket stays open while the request runs, so `--max-connections` bounds how many do.
    async fn forget(
        &mut self,
        request: &Request,
        action: Action,
        delay: Duration,
    ) -> Result<(), End> {
        self.flush().await?;
        let queued = Reply::new("202 Successfully queued").header("Connection", "close");
        queued.write(None, &mut self.output);
        (self.is_detached, self.session) = (true, None);
        // The client need not stay for its request to be run.
        let farewell = async {
            let _ = self.stream.write_all(&self.output).await;
            let _ = self.stream.shutdown().await;
        };
        timeout(FAREWELL_TIMEOUT, farewell).await;
        self.output.clear();
        if !delay.is_zero() {
            Delay::new(delay).await;
        }
        let Answer { receipt, undo, .. } = self.run(request, action).await;
        let _ = receipt.unwrap_or_default().durable().await;
        if let Some(undo) = undo {
            self.undo(&undo).await;
        }
        Ok(())
    }

    /// Waits for the commits that the held replies reveal, and sends them.
    pub async fn flush(&mut self) -> Result<(), End> {
        if self.is_broken {
            return Err(End::Quietly);
        }
        if self.held.is_empty() {
            return Ok(());
        }
        let mut undos = Vec::new();
        let mut held = std::mem::take(&mut self.held);
        for mut answer in held.drain(..) {
            if let Some(receipt) = &answer.receipt
                && let Err(error) = receipt.durable().await
            {
                self.node.note_lost_commit(&error);
                (answer.reply, answer.undo) = (error.into(), None);
            }
            let undo = answer.undo.take();
            self.encode(answer);
            undos.extend(undo.map(|undo| (self.output.len(), undo)));
        }
        (self.held, self.held_size) = (held, 0);
        let mut unsent = &self.output[..];
        let mut claim = self.node.limits().engine.claim();
        let send = async {
            claim.cover(unsent.len()).map_err(std::io::Error::other)?;
            self.stream.write_all_buf(&mut unsent).await?;
            self.stream.flush().await
        };
        let outcome = patiently(&mut self.session, &mut self.cache, send).await;
        let mut sent = self.output.len() - unsent.len();
        self.output.clear();
        self.output.shrink_to(Input::READ_SIZE);
        if let Ok(Ok(())) = outcome {
            if undos.is_empty() || !Box::pin(self.was_reset()).await {
                return Ok(());
            }
            sent = 0;
        }
        self.is_broken = true;
        for (_, undo) in undos.iter().filter(|(end, _)| *end > sent) {
            Box::pin(self.undo(undo)).await;
        }
        Err(End::Quietly)
    }

    /// Whether what was just sent went to a client that had gone. One that has closed its side may still be
    /// reading, as `nc -N` is, and only the reset with which its machine answers tells the two apart.
    async fn was_reset(&mut self) -> bool {
        if !self.session.as_ref().is_some_and(Session::has_hung_up) {
            return false;
        }
        Delay::new(RESET_WAIT).await;
        self.stream.socket().peer_address().is_err()
    }

    /// If it fails, the jobs are where they would be had their worker died.
    async fn undo(&mut self, command: &Command) {
        if let Some(session) = &mut self.session {
            session.put_back(command).await;
        }
    }

    fn encode(&mut self, answer: Answer) {
        let mut reply = answer.reply.header("nodeName", self.node.name());
        if let Some(began) = answer.began {
            reply = reply.took(began.elapsed());
        }
        if answer.is_last {
            reply = reply.header("Connection", "close");
        }
        reply.write(
            self.session.as_ref().map(Session::applied_commit),
            &mut self.output,
        );
    }
}

/// A connection that has a session must end when the server stops, or either session is killed.
async fn patiently<T>(
    session: &mut Option<Session>,
    cache: &mut Option<CacheSession>,
    wait: impl Future<Output = T>,
) -> Result<T, End> {
    let wait = attended(cache.as_mut().map(CacheSession::session), wait);
    attended(session.as_mut(), wait).await?
}

async fn attended<T>(
    session: Option<&mut Session>,
    wait: impl Future<Output = T>,
) -> Result<T, End> {
    match session {
        Some(session) => (session.wait_for_client(wait).await).map_err(|_| End::Quietly),
        None => Ok(wait.await),
    }
}

/// Ends when the client closes its side. What it sends meanwhile is kept, up to a point.
pub async fn departure(stream: &mut Stream, input: &mut Input) {
    while input.len() < FLUSH_SIZE {
        let Ok(1..) = stream.read_buf(input.room()).await else {
            return;
        };
    }
    pending().await
}
