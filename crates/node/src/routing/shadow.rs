//! The leader's side: for each session that another node forwards from, a task with a session of its own.
//! All of them end with their link.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use dolerite_engine::{Control, Handoff};
use hashbrown::HashMap;
use tokio::sync::mpsc;

use super::flight::result_lost;
use super::messages::{Done, Message, Opening, Piece, Product, Reply, Request, Standing, Work};
use super::not_leader;
use super::tails::closed;
use crate::rpc::{Incoming, Receiver, Responder, decode};
use crate::{Cursor, Description, Node, Receipt, Result, Session, TransactionState, Verb};
use dolerite_runtime::loop_index;

/// A result travels in pieces of about this size, each when the origin asks for it.
const PIECE_SIZE: usize = 1 << 20;

type Mailbox = mpsc::UnboundedReceiver<(Message, Incoming)>;

struct Guest(Arc<Control>);

impl Drop for Guest {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Node {
    pub(super) fn accept_shadows(self: &Arc<Self>) {
        let node = self.clone();
        self.rpc
            .register_stream("session.open", move |body| match node.admit_shadow(body) {
                Ok(receiver) => receiver,
                Err(error) => {
                    Box::new(move |mut incoming| incoming.accept().decline(error.clone()))
                }
            });
    }

    fn admit_shadow(self: &Arc<Self>, body: &bytes::Bytes) -> Result<Receiver> {
        let opening: Opening = decode(body)?.0;
        let takes_reads = opening.takes_reads;
        let session = self.open_shadow(opening)?;
        let guest = Guest(session.engine.control().clone());
        let hangup = Arc::<AtomicBool>::default();
        guest.0.watch_for(hangup.clone());
        let (sender, mailbox) = mpsc::unbounded_channel();
        self.spawn(serve(session, mailbox, takes_reads));
        Ok(Box::new(move |incoming| {
            let guest = &guest;
            let Ok((message, _)) = decode(incoming.body()) else {
                return;
            };
            match message {
                Message::Cancel => return guest.0.cancel(),
                Message::HangUp => return hangup.store(true, SeqCst),
                // Either may have come too late for the request before.
                Message::Request(_) => {
                    guest.0.forget_cancel();
                    hangup.store(false, SeqCst);
                }
                _ => {}
            }
            let _ = sender.send((message, incoming));
        }))
    }

    /// The user's rights are checked with each request.
    fn open_shadow(self: &Arc<Self>, opening: Opening) -> Result<Session> {
        let (shard, id) = opening.home;
        let held = self
            .shards
            .get(shard)
            .filter(|held| held.shard().leader_term().is_some());
        let held = held.ok_or_else(not_leader)?;
        // If it has been dropped, the origin is about to learn that.
        let engine = match opening.is_delegate {
            true => (self.shards.stand_ins)
                .session_on(&held.shard().stand_in(id, &opening.database), loop_index()),
            false => held.engine.session_on(
                &held.shard().database_by_id(id).ok_or_else(not_leader)?,
                loop_index(),
            ),
        };
        let mut session = Session::unchecked(self.clone(), opening.identity, engine)?;
        session.route().is_shadow = true;
        session.meter.stop_counting();
        Ok(session)
    }
}

async fn serve(session: Session, mailbox: Mailbox, takes_reads: bool) {
    let mut shadow = Shadow {
        session,
        mailbox,
        last_tail: 0,
        tails: HashMap::new(),
        piece: Piece::default(),
        has_own_objects: false,
        takes_reads,
    };
    while let Some((message, mut incoming)) = shadow.receive().await {
        match message {
            Message::Request(request) => shadow.answer(*request, incoming.accept()).await,
            Message::Rollback => {
                let ticket = &incoming.accept();
                shadow.session.rollback();
                let receipt = shadow.session.take_receipt().unwrap_or_default();
                shadow.settle(&receipt, ticket).await;
            }
            Message::DropTail(tail) => {
                if let Some(cursor) = shadow.tails.remove(&tail) {
                    shadow.session.finish(cursor);
                }
            }
            _ => {}
        }
    }
}

struct Shadow {
    session: Session,
    mailbox: Mailbox,
    last_tail: u64,
    tails: HashMap<u64, Cursor>,
    /// Rows that have yet to be sent.
    piece: Piece,
    has_own_objects: bool,
    takes_reads: bool,
}

impl Shadow {
    async fn receive(&mut self) -> Option<(Message, Incoming)> {
        let received = self.session.wait_for_client(self.mailbox.recv());
        received.await.ok().flatten()
    }

    async fn answer(&mut self, request: Request, ticket: Responder) {
        let session = &mut self.session;
        let is_idle = session.state() == TransactionState::Idle;
        // A transaction that is under way has a moment to finish when leadership is handed over.
        let is_fetch = matches!(request.work, Work::Fetch { .. });
        if is_idle && !is_fetch && session.engine.shard().leader_term() != Some(request.term) {
            return ticket.decline(not_leader());
        }
        // That of a transaction which was rolled back meanwhile says nothing about this request.
        session.take_receipt();
        (session.engine.settings, session.engine.request) = (request.settings, request.id);
        session.engine.unpack(&request.session_state);
        let adopted = match request.handoff {
            Some(handoff) => adopt(session, handoff).await,
            None => Ok(()),
        };
        let identity = session.identity.clone();
        let outcome = match adopted {
            Ok(()) => self.perform(request.work, &ticket).await,
            Err(error) if session.state() == TransactionState::Idle => {
                return ticket.decline(error);
            }
            Err(error) => Err(error),
        };
        let session = &mut self.session;
        let receipt = session.take_receipt();
        if !is_fetch {
            // A rollback, which gets no answer, may bring back what this transaction has dropped.
            let may_return = self.has_own_objects && session.state() != TransactionState::Idle;
            self.has_own_objects = may_return || session.engine.has_own_objects();
        }
        let done = Done {
            outcome,
            last_rows: std::mem::take(&mut self.piece),
            standing: Standing {
                state: session.state(),
                has_savepoints: session.has_savepoints(),
                has_written: session.has_written(),
                has_own_objects: self.has_own_objects,
                schema: session.engine.pinned_schema(),
            },
            session_state: session.engine.session_state(),
            commit: session.applied_commit(),
            identity: (session.identity != identity).then(|| session.identity.clone()),
            is_unsettled: receipt.is_some(),
        };
        // Ahead of the commit, so that the origin has it if this node is lost after that.
        ticket.reply(&Reply::Done(Box::new(done)));
        if let Some(receipt) = receipt {
            self.settle(&receipt, &ticket).await;
        }
    }

    async fn perform(&mut self, work: Work, ticket: &Responder) -> Result<Product> {
        let session = &mut self.session;
        match work {
            Work::Execute {
                statement,
                parameters,
                scope,
            } => {
                let cursor = session.execute(&statement, &parameters, scope).await?;
                let columns = session.columns(&cursor).clone();
                let stays = session.state() != TransactionState::Idle
                    || self.has_own_objects
                    || self.takes_reads;
                let is_whole = match stays && statement.verb() == Verb::Select {
                    true => self.fill_piece(&cursor),
                    false => self.send_rows(&cursor, ticket).await.map(|()| true),
                };
                let (changes, tail) = match is_whole {
                    Ok(false) => {
                        self.last_tail += 1;
                        self.tails.insert(self.last_tail, cursor);
                        (0, Some(self.last_tail))
                    }
                    _ => (self.session.finish(cursor).changes, None),
                };
                is_whole.map(|_| Product::Executed {
                    columns,
                    changes,
                    tail,
                })
            }
            Work::Fetch { tail } => {
                let cursor = self.tails.remove(&tail).ok_or_else(closed)?;
                let is_last = self.fill_piece(&cursor);
                self.tails.insert(tail, cursor);
                is_last.map(|is_last| Product::Fetched { is_last })
            }
            Work::Describe(statement) => {
                let description = session.describe(&statement).await?;
                Ok(Product::Described(Description::clone(&description)))
            }
            Work::Peek { sql, parameters } => {
                session.before_peek().await?;
                session.peek(&sql, &parameters).map(Product::Peeked)
            }
            Work::Call(call) => session.on_leader(call).await.map(Product::Answered),
        }
    }

    /// Returns whether it has come to the end of the result.
    fn fill_piece(&mut self, cursor: &Cursor) -> Result<bool> {
        while self.piece.values.size() < PIECE_SIZE {
            let Some(row) = self.session.next_row(cursor)? else {
                return Ok(true);
            };
            self.piece.width = row.len();
            row.iter().for_each(|value| self.piece.values.push(value));
        }
        Ok(false)
    }

    /// Sends all but the last piece.
    async fn send_rows(&mut self, cursor: &Cursor, ticket: &Responder) -> Result<()> {
        while !self.fill_piece(cursor)? {
            ticket.reply(&Reply::Rows(std::mem::take(&mut self.piece)));
            if !matches!(self.receive().await, Some((Message::More, _))) {
                // It must not pass for a refusal if the statement may have committed.
                return Err(match self.session.state() {
                    TransactionState::Idle => result_lost(),
                    _ => not_leader(),
                });
            }
        }
        Ok(())
    }

    async fn settle(&mut self, receipt: &Receipt, ticket: &Responder) {
        let durable = self.session.wait_uninterruptibly(receipt.durable()).await;
        let commit = durable.map(|()| self.session.applied_commit());
        ticket.reply(&Reply::Settled(commit));
    }
}

async fn adopt(session: &mut Session, handoff: Handoff) -> Result<()> {
    session.prepare(false).await?;
    session.enforce_rights()?;
    session.engine.adopt(handoff).await
}
