//! The leader's side of forwarding: runs each remote session as a task with a [`LocalSession`] of its own.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use bytes::Bytes;
use dolerite_engine::sql::statement::RowLock;
use dolerite_engine::{
    Control, Cursor, Error, ReceiptSet, Result, TransactionState, TransactionTransfer, Verb,
};
use dolerite_runtime::loop_index;
use parking_lot::RwLock;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use super::locks::Locks;
use super::messages::{
    Executed, GetOutcome, Open, Reply, RequestHeader, RowBatch, Signal, TransactionStatus,
    cursor_closed, result_lost,
};
use super::sql::{
    CommitImplicit, CursorId, Describe, Execute, ExecuteResult, Fetch, Fetched, QuerySchema, Sql,
};
use super::work::{RunsOn, Service, Work};
use crate::advisory::LockRequest;
use crate::error::not_leader;
use crate::identity::Identity;
use crate::local_session::{Components, LocalSession};
use crate::rpc::{
    BoxFuture, Context, Handler, Incoming, Receiver, Responder, decode, unknown_request,
};

/// A result travels in batches of about this many bytes, each when the origin asks for it.
const BATCH_SIZE: usize = 1 << 20;

/// Decodes one type of work, runs it and replies. It gives `None` if it has declined the request.
type Serve =
    Box<dyn for<'a> Fn(&'a mut RemoteSession, Incoming) -> BoxFuture<'a, Option<()>> + Send + Sync>;

/// Accepts remote sessions from other nodes.
pub(crate) struct SessionServer {
    components: Arc<Components>,
    services: RwLock<BTreeMap<&'static [u8], Serve>>,
    /// The services are held weakly, so these two are kept alive here.
    sql: Arc<Sql>,
    locks: Arc<Locks>,
}

impl SessionServer {
    pub fn start(components: Arc<Components>) -> Arc<Self> {
        let server = Arc::new(Self {
            components,
            services: RwLock::default(),
            sql: Arc::new(Sql),
            locks: Arc::new(Locks),
        });
        let execute: Serve = Box::new(|session, request| Box::pin(session.serve_execute(request)));
        let fetch: Serve = Box::new(|session, request| Box::pin(session.serve_fetch(request)));
        server.add(Execute::TAG, execute);
        server.add(Fetch::TAG, fetch);
        server.register::<Describe<'_>>(&server.sql);
        server.register::<QuerySchema<'_>>(&server.sql);
        server.register::<CommitImplicit>(&server.sql);
        server.register::<LockRequest>(&server.locks);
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
        let serve: Serve = Box::new(move |session, request| {
            let service = service.clone();
            Box::pin(async move {
                let service = service.upgrade()?;
                let (work, accepted) = session.accept::<W>(request).await?;
                let response = service.run(&work, &mut session.local).await;
                let response = response.map_err(Error::from);
                session.respond(accepted, response).await;
                Some(())
            })
        });
        self.add(W::TAG, serve);
    }

    fn add(&self, tag: &'static str, serve: Serve) {
        let earlier = self.services.write().insert(tag.as_bytes(), serve);
        assert!(earlier.is_none(), "two services have the tag {tag}");
    }

    /// Starts a remote session's task. The user's rights are checked with each request.
    fn open(server: &Weak<Self>, message: &Bytes) -> Result<Receiver> {
        let server = server.upgrade().ok_or_else(not_leader)?;
        let components = server.components.clone();
        let open: Open = decode(message)?.0;
        let shard = (components.view.shards().get(open.destination.shard))
            .filter(|local| local.shard().writable_term().is_some())
            .ok_or_else(not_leader)?;
        let engine = match open.destination.copy {
            Some(id) => {
                // If the copy has been dropped, the origin is about to learn that from its own log.
                let copy = shard.shard().database_by_id(id).ok_or_else(not_leader)?;
                shard.engine().session_on(&copy, loop_index())
            }
            None => (shard.engine()).session_without_copy(
                open.database_id,
                &open.database,
                loop_index(),
            ),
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
        let session = RemoteSession {
            local,
            messages,
            cursors: BTreeMap::new(),
            rows: RowBatch::default(),
            status: TransactionStatus::IDLE,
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
        let shard = context.shard().shard();
        Ok(shard.outcome_of(query.id, query.sent_after))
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
        let message = if incoming.tag == Signal::TAG.as_bytes() {
            match decode(&incoming.body) {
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

/// A request that a session has begun to run.
struct Accepted {
    responder: Responder,
    identity_before: Identity,
    is_fetch: bool,
}

/// A remote session as the leader sees it.
struct RemoteSession {
    local: LocalSession,
    messages: mpsc::UnboundedReceiver<Message>,
    /// The cursors whose rows the origin has not fetched to the end.
    cursors: BTreeMap<CursorId, Cursor>,
    /// The rows that go out with the next reply.
    rows: RowBatch,
    /// The status that the origin was last sent.
    status: TransactionStatus,
    /// Whether the origin has no copy of the database, and so sends its reads here too.
    serves_reads: bool,
}

impl RemoteSession {
    async fn run(mut self, server: Arc<SessionServer>) {
        while let Some(message) = self.receive().await {
            match message {
                Message::Request(mut request) => {
                    let answer = match server.services.read().get(&*request.tag) {
                        Some(serve) => serve(&mut self, request),
                        None => {
                            request.accept().decline(unknown_request(&request.tag));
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
                Message::Signal(Signal::ReleaseTransactionLocks, _) => {
                    self.local.locks().release_all(true);
                }
                // Receiving a keep-alive is all that it takes to restart the idle timeout.
                Message::Signal(..) => {}
            }
        }
    }

    async fn receive(&mut self) -> Option<Message> {
        let received = self.local.wait_for_client(self.messages.recv());
        received.await.ok().flatten()
    }

    /// Decodes a request and prepares the session for it. Gives `None` if that has failed, and replies then.
    async fn accept<W: Work + DeserializeOwned>(
        &mut self,
        mut request: Incoming,
    ) -> Option<(W, Accepted)> {
        let responder = request.accept();
        let (header, work): (RequestHeader, W) = match decode(&request.body) {
            Ok((decoded, _)) => decoded,
            Err(error) => {
                responder.decline(error);
                return None;
            }
        };
        let accepted = Accepted {
            responder,
            identity_before: self.local.identity().clone(),
            is_fetch: work.runs_on() == RunsOn::Cursor,
        };
        match self
            .begin_request(header, accepted.is_fetch, work.row_lock())
            .await
        {
            Ok(()) => return Some((work, accepted)),
            Err(error) if self.local.engine().state() == TransactionState::Idle => {
                accepted.responder.decline(error);
            }
            Err(error) => self.respond(accepted, Err::<(), _>(error)).await,
        }
        None
    }

    async fn respond(&mut self, accepted: Accepted, response: Result<impl Serialize>) {
        let receipt = self.local.take_receipt();
        self.update_status(accepted.is_fetch);
        let identity = self.local.identity();
        let executed = Executed {
            status: self.status,
            last_rows: std::mem::take(&mut self.rows),
            session_state: self.local.engine().session_state(),
            applied_commit: self.local.applied_commit(),
            identity: (*identity != accepted.identity_before).then(|| identity.clone()),
            awaits_durability: receipt.is_some(),
        };
        // The result goes ahead of the commit, so that the origin has it if this node is lost afterwards.
        let responder = &accepted.responder;
        responder.reply(&(Reply::Executed(Box::new(executed)), response));
        if let Some(receipt) = receipt {
            self.reply_when_durable(&receipt, responder).await;
        }
    }

    /// Gives the session the state that the origin has sent.
    async fn begin_request(
        &mut self,
        header: RequestHeader,
        is_fetch: bool,
        row_lock: Option<RowLock>,
    ) -> Result<()> {
        let engine = self.local.engine();
        // A transaction or a result that is under way may finish while leadership is being handed over.
        let is_under_way = engine.state() != TransactionState::Idle || is_fetch;
        if !is_under_way && engine.shard().writable_term() != Some(header.term) {
            return Err(not_leader());
        }
        self.local.check_node_is_running()?;
        // The receipt of a transaction that has timed out meanwhile says nothing about this request.
        self.local.take_receipt();
        let engine = self.local.engine_mut();
        engine.settings = header.settings;
        engine.request = header.id;
        engine.restore_session_state(&header.session_state);
        match header.transfer {
            Some(transfer) => Box::pin(self.adopt(transfer, row_lock)).await,
            None => Ok(()),
        }
    }

    /// Continues a transaction that began on the origin, by replaying it here under the write lock.
    async fn adopt(
        &mut self,
        transfer: TransactionTransfer,
        row_lock: Option<RowLock>,
    ) -> Result<()> {
        self.local.before_write().await?;
        self.local.enforce_rights()?;
        self.local.engine_mut().adopt(transfer, row_lock).await
    }

    fn update_status(&mut self, is_fetch: bool) {
        let has_session_locks = self.local.locks().has_any(false);
        let has_transaction_locks = self.local.locks().has_any(true);
        let engine = self.local.engine_mut();
        self.status = TransactionStatus {
            has_session_locks,
            has_transaction_locks,
            // A fetch cannot change the objects, and looking for them would restart the statement's timeout.
            has_temp_objects: match is_fetch {
                true => self.status.has_temp_objects,
                false => engine.has_temp_objects(),
            },
            state: engine.state(),
            has_savepoints: engine.has_savepoints(),
            has_written: engine.has_written(),
            schema: engine.pinned_schema(),
        };
    }

    async fn serve_execute(&mut self, request: Incoming) -> Option<()> {
        let (work, accepted) = self.accept(request).await?;
        let response = self.execute(&work, &accepted.responder).await;
        self.respond(accepted, response).await;
        Some(())
    }

    async fn execute(
        &mut self,
        work: &Execute<'_>,
        responder: &Responder,
    ) -> Result<ExecuteResult> {
        self.local.meter().begin_statement(&work.statement);
        let started = Sql.run(work, &mut self.local).await.map_err(Error::from);
        self.local.meter().statement_started(&started);
        let cursor = started?;
        let mut result = ExecuteResult {
            columns: self.local.engine().columns(&cursor).clone(),
            ..ExecuteResult::default()
        };
        // A query's cursor can stay open if the client's next requests are sure to come here too.
        let gets_next_request = self.local.engine().state() != TransactionState::Idle
            || self.status.has_temp_objects
            || self.serves_reads;
        let is_complete = match gets_next_request && work.statement.verb() == Verb::Select {
            true => self.fill_batch(&cursor),
            false => self.send_rows(&cursor, responder).await.map(|()| true),
        };
        if let Ok(false) = is_complete {
            result.rest = Some(cursor.number());
            self.cursors.insert(cursor.number(), cursor);
        } else {
            result.changes = self.local.finish(cursor).changes;
        }
        is_complete.map(|_| result)
    }

    async fn serve_fetch(&mut self, request: Incoming) -> Option<()> {
        let (Fetch(id), accepted) = self.accept(request).await?;
        let cursor = self.cursors.remove(&id).ok_or_else(cursor_closed);
        let response = cursor.and_then(|cursor| {
            let is_last = self.fill_batch(&cursor);
            self.cursors.insert(id, cursor);
            is_last.map(|is_last| Fetched { is_last })
        });
        self.respond(accepted, response).await;
        Some(())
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

    /// Sends all batches but the last, which goes out with [`Reply::Executed`].
    async fn send_rows(&mut self, cursor: &Cursor, responder: &Responder) -> Result<()> {
        while !self.fill_batch(cursor)? {
            responder.reply(&Reply::Rows(std::mem::take(&mut self.rows)));
            let next = self.receive().await;
            if !matches!(next, Some(Message::Signal(Signal::MoreRows, _))) {
                // A statement that may have committed must not look refused, or the origin would send it again.
                return Err(match self.local.engine().state() {
                    TransactionState::Idle => result_lost(),
                    _ => not_leader(),
                });
            }
        }
        Ok(())
    }

    async fn reply_when_durable(&mut self, receipt: &ReceiptSet, responder: &Responder) {
        let durable = self.local.engine_mut().wait_for_receipt(receipt);
        let commit = durable.await.map(|()| self.local.applied_commit());
        responder.reply(&Reply::Durable(commit));
    }
}
