//! The leader's side of forwarding: runs each remote session as a task with a [`LocalSession`] of its own.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use dolerite_engine::{Control, Cursor, Handoff, Receipt, Result, TransactionState, Verb};
use dolerite_runtime::loop_index;
use parking_lot::RwLock;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use super::messages::{
    Done, GetOutcome, Open, Reply, RequestHeader, RowBatch, Signal, TransactionStatus,
    cursor_closed, result_lost,
};
use super::sql::{CommitBatch, CursorId, Describe, Execute, Executed, Fetch, Fetched, Peek, Sql};
use super::work::{Service, Site, Work};
use crate::error::not_leader;
use crate::local_session::{Components, LocalSession};
use crate::rpc::{Context, Handler, Incoming, Receiver, Responder, decode, unknown_request};

/// A result travels in batches of about this many bytes, each when the origin asks for it.
const BATCH_SIZE: usize = 1 << 20;

type BoxFuture<'a> = Pin<Box<dyn Future<Output = ()> + Send + 'a>>;
/// Decodes one type of work, runs it and replies.
type Serve = Box<dyn for<'a> Fn(&'a mut ServedSession, Incoming) -> BoxFuture<'a> + Send + Sync>;

/// Accepts remote sessions from other nodes.
pub(crate) struct SessionServer {
    components: Arc<Components>,
    services: RwLock<BTreeMap<&'static [u8], Serve>>,
}

impl SessionServer {
    pub fn start(components: Arc<Components>) -> Arc<Self> {
        let server = Arc::new(Self {
            components,
            services: RwLock::default(),
        });
        server.add::<Execute<'_>, _>(|| Some(Statements));
        server.add::<Fetch, _>(|| Some(Statements));
        server.add::<Describe<'_>, _>(|| Some(Plain(&Sql)));
        server.add::<Peek<'_>, _>(|| Some(Plain(&Sql)));
        server.add::<CommitBatch, _>(|| Some(Plain(&Sql)));
        let rpc = &server.components.rpc;
        rpc.register::<GetOutcome>(&server);
        let weak = Arc::downgrade(&server);
        rpc.register_stream(Open::TAG, move |message| {
            Self::open(&weak, message).unwrap_or_else(|error| {
                Box::new(move |mut request| request.accept().decline(error.clone()))
            })
        });
        server
    }

    /// Lets other nodes forward work of type `W` to `service`, of which only a weak reference is kept.
    pub fn register<W: Work + DeserializeOwned + Send + 'static>(
        &self,
        service: &Arc<impl Service<W, Output = W::Response> + 'static>,
    ) {
        let service = Arc::downgrade(service);
        self.add::<W, _>(move || service.upgrade().map(Plain));
    }

    fn add<W: Work + DeserializeOwned + Send + 'static, P: Perform<W> + 'static>(
        &self,
        performer: impl Fn() -> Option<P> + Send + Sync + 'static,
    ) {
        let serve: Serve = Box::new(move |session, request| match performer() {
            Some(performer) => Box::pin(session.answer(request, performer)),
            None => Box::pin(async {}),
        });
        let earlier = self.services.write().insert(W::TAG.as_bytes(), serve);
        assert!(earlier.is_none(), "two services have the tag {}", W::TAG);
    }

    /// Starts a remote session's task. The user's rights are checked with each request.
    fn open(server: &Weak<Self>, message: &Bytes) -> Result<Receiver> {
        let server = server.upgrade().ok_or_else(not_leader)?;
        let components = server.components.clone();
        let open: Open = decode(message)?.0;
        let shard = (components.view.shards().get(open.destination.shard))
            .filter(|local| local.shard().leader_term().is_some())
            .ok_or_else(not_leader)?;
        let engine = match open.destination.copy {
            Some(id) => {
                // If the copy has been dropped, the origin is about to learn that from its own log.
                let copy = shard.shard().database_by_id(id).ok_or_else(not_leader)?;
                shard.engine().session_on(&copy, loop_index())
            }
            None => {
                (shard.engine()).detached_session(open.database_id, &open.database, loop_index())
            }
        };
        let (sender, messages) = mpsc::unbounded_channel();
        let mailbox = Mailbox {
            sender,
            control: engine.control().clone(),
            has_hung_up: Arc::default(),
        };
        mailbox.control.watch_hangup(mailbox.has_hung_up.clone());
        let mut local = LocalSession::open(components.clone(), open.identity, engine)?;
        // The origin counts the session's statements.
        local.meter().stop_counting();
        let session = ServedSession {
            local,
            messages,
            cursors: BTreeMap::new(),
            rows: RowBatch::default(),
            has_temp_objects: false,
            serves_reads: open.serves_reads,
        };
        components.rpc.spawn(session.run(server));
        Ok(Box::new(move |message| mailbox.deliver(message)))
    }
}

impl Handler<GetOutcome> for SessionServer {
    async fn handle(
        self: Arc<Self>,
        query: GetOutcome,
        context: &mut Context,
    ) -> Result<Option<bool>> {
        Ok(context
            .shard()
            .shard()
            .outcome_of(query.id, query.sent_after))
    }
}

enum Message {
    Request(Incoming),
    Signal(Signal, Incoming),
}

/// Passes a stream's messages to its session's task. Dropping it stops that task.
struct Mailbox {
    sender: mpsc::UnboundedSender<Message>,
    control: Arc<Control>,
    has_hung_up: Arc<AtomicBool>,
}

impl Mailbox {
    /// Acts at once on the signals that must reach a session while it is busy, and queues all other messages.
    fn deliver(&self, mut incoming: Incoming) {
        let message = if incoming.tag() == Signal::TAG.as_bytes() {
            match decode(incoming.body()) {
                Ok((Signal::Cancel, _)) => return self.control.cancel(),
                Ok((Signal::Hangup, _)) => return self.has_hung_up.store(true, SeqCst),
                Ok((signal, _)) => Message::Signal(signal, incoming),
                Err(error) => return incoming.accept().decline(error),
            }
        } else {
            // A cancel or a hangup that came too late for the previous request is not meant for this one.
            self.control.clear_cancel();
            self.has_hung_up.store(false, SeqCst);
            Message::Request(incoming)
        };
        // If the task has ended, dropping the message declines it.
        let _ = self.sender.send(message);
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.control.stop();
    }
}

/// Runs work for a remote session. Unlike a [`Service`], it can use the session's cursors and send rows.
trait Perform<W: Work>: Send + Sync {
    fn perform(
        &self,
        work: &W,
        session: &mut ServedSession,
        responder: &Responder,
    ) -> impl Future<Output = Result<W::Response>> + Send;
}

/// Performs the work of a service whose output is its response.
struct Plain<S>(S);

impl<W: Work, S> Perform<W> for Plain<S>
where
    S: std::ops::Deref<Target: Service<W, Output = W::Response>> + Send + Sync,
{
    async fn perform(
        &self,
        work: &W,
        session: &mut ServedSession,
        _: &Responder,
    ) -> Result<W::Response> {
        Ok(self.0.run(work, &mut session.local).await?)
    }
}

/// Performs the work that returns rows.
struct Statements;

impl Perform<Execute<'static>> for Statements {
    async fn perform(
        &self,
        work: &Execute<'static>,
        session: &mut ServedSession,
        responder: &Responder,
    ) -> Result<Executed> {
        let local = &mut session.local;
        local.meter().begin_statement(&work.statement);
        let started = Sql.run(work, local).await.map_err(Into::into);
        local.meter().statement_started(&started);
        let cursor = started?;
        let columns = local.engine().columns(&cursor).clone();
        // A query's cursor can stay open if the client's next requests are sure to come here too.
        let gets_next_request = local.engine().state() != TransactionState::Idle
            || session.has_temp_objects
            || session.serves_reads;
        let is_complete = match gets_next_request && work.statement.verb() == Verb::Select {
            true => session.fill_batch(&cursor),
            false => session.send_rows(&cursor, responder).await.map(|()| true),
        };
        let mut executed = Executed {
            columns,
            ..Executed::default()
        };
        if let Ok(false) = is_complete {
            executed.rest = Some(cursor.number());
            session.cursors.insert(cursor.number(), cursor);
        } else {
            executed.changes = session.local.finish(cursor).changes;
        }
        is_complete.map(|_| executed)
    }
}

impl Perform<Fetch> for Statements {
    async fn perform(
        &self,
        work: &Fetch,
        session: &mut ServedSession,
        _: &Responder,
    ) -> Result<Fetched> {
        let cursor = session.cursors.remove(&work.0).ok_or_else(cursor_closed)?;
        let is_last = session.fill_batch(&cursor);
        session.cursors.insert(work.0, cursor);
        is_last.map(|is_last| Fetched { is_last })
    }
}

/// A remote session as the leader sees it.
struct ServedSession {
    local: LocalSession,
    messages: mpsc::UnboundedReceiver<Message>,
    /// The cursors whose rows the origin has not fetched to the end.
    cursors: BTreeMap<CursorId, Cursor>,
    /// The rows that go out with the next reply.
    rows: RowBatch,
    has_temp_objects: bool,
    serves_reads: bool,
}

impl ServedSession {
    async fn run(mut self, server: Arc<SessionServer>) {
        while let Some(message) = self.receive().await {
            match message {
                Message::Request(mut request) => {
                    let answer = match server.services.read().get(request.tag()) {
                        Some(serve) => serve(&mut self, request),
                        None => {
                            request.accept().decline(unknown_request(request.tag()));
                            continue;
                        }
                    };
                    answer.await;
                }
                Message::Signal(Signal::Rollback, mut request) => {
                    self.local.engine_mut().rollback();
                    let receipt = self.local.take_receipt().unwrap_or_default();
                    self.reply_when_durable(&receipt, &request.accept()).await;
                }
                Message::Signal(Signal::CloseCursor(id), _) => {
                    if let Some(cursor) = self.cursors.remove(&id) {
                        self.local.finish(cursor);
                    }
                }
                // Receiving a keep-alive is all that it takes to restart the idle timeout.
                Message::Signal(..) => {}
            }
        }
    }

    async fn receive(&mut self) -> Option<Message> {
        let state = self.local.engine().state();
        let received = self.local.wait_for_client(state, self.messages.recv());
        received.await.ok().flatten()
    }

    async fn answer<W: Work + DeserializeOwned>(
        &mut self,
        mut request: Incoming,
        performer: impl Perform<W>,
    ) {
        let responder = request.accept();
        let (header, work): (RequestHeader, W) = match decode(request.body()) {
            Ok((decoded, _)) => decoded,
            Err(error) => return responder.decline(error),
        };
        drop(request);
        let is_fetch = work.site() == Site::Cursor;
        let engine = self.local.engine();
        // A transaction or a result that is under way may finish while leadership is being handed over.
        let is_under_way = engine.state() != TransactionState::Idle || is_fetch;
        if !is_under_way && engine.shard().leader_term() != Some(header.term) {
            return responder.decline(not_leader());
        }
        let identity = self.local.identity().clone();
        let response = match self.begin_request(header).await {
            Ok(()) => performer.perform(&work, self, &responder).await,
            Err(error) if self.local.engine().state() == TransactionState::Idle => {
                return responder.decline(error);
            }
            Err(error) => Err(error),
        };
        let receipt = self.local.take_receipt();
        let done = Done {
            status: self.status(is_fetch),
            last_rows: std::mem::take(&mut self.rows),
            session_state: self.local.engine().session_state(),
            durable_commit: self.local.applied_commit(),
            identity: Some(self.local.identity())
                .filter(|now| **now != identity)
                .cloned(),
            awaits_durability: receipt.is_some(),
        };
        // The result goes ahead of the commit, so that the origin has it if this node is lost afterwards.
        reply(&responder, Reply::Done(Box::new(done)), &response);
        if let Some(receipt) = receipt {
            self.reply_when_durable(&receipt, &responder).await;
        }
    }

    /// Gives the session the state that the origin has sent.
    async fn begin_request(&mut self, header: RequestHeader) -> Result<()> {
        self.local.check_node_is_running()?;
        // The receipt of a transaction that has timed out meanwhile says nothing about this request.
        self.local.take_receipt();
        let engine = self.local.engine_mut();
        engine.settings = header.settings;
        engine.request = header.id;
        engine.restore_session_state(&header.session_state);
        match header.handoff {
            Some(handoff) => Box::pin(self.adopt(handoff)).await,
            None => Ok(()),
        }
    }

    async fn adopt(&mut self, handoff: Handoff) -> Result<()> {
        self.local.before_write().await?;
        self.local.enforce_rights()?;
        self.local.engine_mut().adopt(handoff).await
    }

    fn status(&mut self, is_fetch: bool) -> TransactionStatus {
        let engine = self.local.engine_mut();
        if !is_fetch {
            // A rollback can bring back the objects that this transaction has dropped, and its reply has no status.
            let may_return = self.has_temp_objects && engine.state() != TransactionState::Idle;
            self.has_temp_objects = may_return || engine.has_temp_objects();
        }
        TransactionStatus {
            state: engine.state(),
            has_savepoints: engine.has_savepoints(),
            has_written: engine.has_written(),
            has_temp_objects: self.has_temp_objects,
            schema: engine.pinned_schema(),
        }
    }

    /// Reads rows into the next batch, and returns whether it has reached the end of the result.
    fn fill_batch(&mut self, cursor: &Cursor) -> Result<bool> {
        while self.rows.values.size() < BATCH_SIZE {
            let Some(row) = self.local.next_row(cursor)? else {
                return Ok(true);
            };
            self.rows.width = row.len();
            row.iter().for_each(|value| self.rows.values.push(value));
        }
        Ok(false)
    }

    /// Sends all batches but the last, which goes out with [`Reply::Done`].
    async fn send_rows(&mut self, cursor: &Cursor, responder: &Responder) -> Result<()> {
        while !self.fill_batch(cursor)? {
            reply(responder, Reply::Rows(std::mem::take(&mut self.rows)), &());
            if !matches!(
                self.receive().await,
                Some(Message::Signal(Signal::MoreRows, _))
            ) {
                // A statement that may have committed must not look refused, or the origin would send it again.
                return Err(match self.local.engine().state() {
                    TransactionState::Idle => result_lost(),
                    _ => not_leader(),
                });
            }
        }
        Ok(())
    }

    async fn reply_when_durable(&mut self, receipt: &Receipt, responder: &Responder) {
        let durable = (self.local.engine_mut()).wait_uninterruptibly(receipt.durable());
        let commit = durable.await.map(|()| self.local.applied_commit());
        reply(responder, Reply::Durable(commit), &());
    }
}

fn reply(responder: &Responder, reply: Reply, response: &impl Serialize) {
    responder.reply(&(reply, response));
}
