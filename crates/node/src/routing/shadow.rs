//! The leader's side: for each session that another node forwards from, a task with a session of its own.
//! All of them end with their link.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use dolerite_cluster::Link;
use dolerite_engine::{Control, Handoff};
use hashbrown::HashMap;
use tokio::sync::mpsc;

use super::channel::Outbox;
use super::flight::result_lost;
use super::messages::{Done, Message, Opening, Piece, Product, Reply, Request, Standing, Work};
use super::tails::closed;
use super::{chores, not_leader};
use crate::runtime::current_lane;
use crate::{Cursor, Description, Error, Node, Receipt, Result, Session, TransactionState, Verb};

/// A result travels in pieces of about this size, each when the origin asks for it.
const PIECE_SIZE: usize = 1 << 20;

/// The link's hold on one task. Dropping it ends the task.
struct Guest {
    mailbox: mpsc::UnboundedSender<Message>,
    control: Arc<Control>,
    hangup: Arc<AtomicBool>,
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.control.stop();
    }
}

/// A task's end of the link. The link stays open for as long as there is one.
pub(super) struct Line {
    pub mailbox: mpsc::UnboundedReceiver<Message>,
    outbox: Arc<Outbox>,
}

impl Line {
    pub fn reply(&self, ticket: u64, reply: Reply) {
        self.outbox.send(&(ticket, reply));
    }

    /// Answers whatever is left, and from then on the link does.
    pub fn close(mut self) {
        self.mailbox.close();
        while let Ok(message) = self.mailbox.try_recv() {
            decline(&self.outbox, &message, not_leader());
        }
    }
}

fn decline(outbox: &Outbox, message: &Message, error: Error) {
    let (ticket, reply) = match message {
        Message::Request(request) => (request.ticket, Reply::Declined(error)),
        Message::Rollback { ticket } => (*ticket, Reply::Settled(Err(error))),
        Message::Chore { ticket, .. } => (*ticket, Reply::Chore(Err(error))),
        _ => return,
    };
    outbox.send(&(ticket, reply));
}

impl Node {
    pub(super) async fn accept_links(self: Arc<Self>) {
        loop {
            let link = self.router().cluster.accept().await;
            self.spawn_anywhere(self.clone().serve_link(link));
        }
    }

    async fn serve_link(self: Arc<Self>, link: Link) {
        // Counted as a client, so that the node does not stop before the last replies are out.
        let control = Arc::<Control>::default();
        let Ok(key) = self.clients.add(control.clone()) else {
            return;
        };
        let outbox = Arc::<Outbox>::default();
        let mut guests = HashMap::new();
        let receive = |(number, message)| self.deliver(&mut guests, &outbox, number, message);
        let keep = || {
            if control.check_stopped().is_err() && Arc::strong_count(&outbox) == 1 {
                outbox.send(&(0_u64, Reply::Leaving));
                outbox.close();
            }
            true
        };
        outbox.run(link, receive, keep).await;
        self.clients.remove(key);
    }

    fn deliver(
        self: &Arc<Self>,
        guests: &mut HashMap<u64, Guest>,
        outbox: &Arc<Outbox>,
        number: u64,
        message: Message,
    ) {
        let admit = |control: &Arc<Control>| {
            let (sender, mailbox) = mpsc::unbounded_channel();
            let guest = Guest {
                mailbox: sender,
                control: control.clone(),
                hangup: Arc::default(),
            };
            control.watch_for(guest.hangup.clone());
            let outbox = outbox.clone();
            (guest, Line { mailbox, outbox })
        };
        let message = match message {
            Message::Open(opening) => {
                let takes_reads = opening.takes_reads;
                let session = self.open_shadow(opening);
                let control = session.as_ref().map(|one| one.engine.control().clone());
                let (guest, line) = admit(&control.unwrap_or_default());
                guests.insert(number, guest);
                return self.spawn(serve(session, line, takes_reads));
            }
            Message::Close => return drop(guests.remove(&number)),
            Message::Chore { .. } if !guests.contains_key(&number) => {
                let (guest, line) = admit(&Arc::default());
                guests.insert(number, guest);
                self.spawn(chores::serve(self.clone(), line));
                message
            }
            message => message,
        };
        let Some(guest) = guests.get(&number) else {
            return decline(outbox, &message, not_leader());
        };
        match message {
            Message::Cancel => return guest.control.cancel(),
            Message::HangUp => return guest.hangup.store(true, SeqCst),
            // Either may have come too late for the request before.
            Message::Request(_) => {
                guest.control.forget_cancel();
                guest.hangup.store(false, SeqCst);
            }
            _ => {}
        }
        if let Err(unsent) = guest.mailbox.send(message) {
            decline(outbox, &unsent.0, not_leader());
        }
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
            true => (self.shards.stand_ins).session_on(
                &held.shard().stand_in(id, &opening.database),
                current_lane(),
            ),
            false => held.engine.session_on(
                &held.shard().database_by_id(id).ok_or_else(not_leader)?,
                current_lane(),
            ),
        };
        let mut session = Session::unchecked(self.clone(), opening.identity, engine)?;
        session.route().is_shadow = true;
        session.meter.is_counted = false;
        Ok(session)
    }
}

async fn serve(session: Result<Session>, mut line: Line, takes_reads: bool) {
    let session = match session {
        Ok(session) => session,
        Err(error) => {
            if let Some(message) = line.mailbox.recv().await {
                decline(&line.outbox, &message, error);
            }
            return line.close();
        }
    };
    let mut shadow = Shadow {
        session,
        line,
        tails: HashMap::new(),
        piece: Piece::default(),
        has_own_objects: false,
        takes_reads,
    };
    while let Some(message) = shadow.receive().await {
        match message {
            Message::Request(request) => shadow.answer(*request).await,
            Message::Rollback { ticket } => {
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
    drop(shadow.session);
    shadow.line.close();
}

struct Shadow {
    session: Session,
    line: Line,
    tails: HashMap<u64, Cursor>,
    /// Rows that have yet to be sent.
    piece: Piece,
    has_own_objects: bool,
    takes_reads: bool,
}

impl Shadow {
    async fn receive(&mut self) -> Option<Message> {
        let received = self.session.wait_for_client(self.line.mailbox.recv());
        received.await.ok().flatten()
    }

    async fn answer(&mut self, request: Request) {
        let (session, ticket) = (&mut self.session, request.ticket);
        let is_idle = session.state() == TransactionState::Idle;
        // A transaction that is under way has a moment to finish when leadership is handed over.
        let is_fetch = matches!(request.work, Work::Fetch { .. });
        if is_idle && !is_fetch && session.engine.shard().leader_term() != Some(request.term) {
            return self.line.reply(ticket, Reply::Declined(not_leader()));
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
            Ok(()) => self.perform(request.work, ticket).await,
            Err(error) if session.state() == TransactionState::Idle => {
                return self.line.reply(ticket, Reply::Declined(error));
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
        self.line.reply(ticket, Reply::Done(Box::new(done)));
        if let Some(receipt) = receipt {
            self.settle(&receipt, ticket).await;
        }
    }

    async fn perform(&mut self, work: Work, ticket: u64) -> Result<Product> {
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
                        self.tails.insert(ticket, cursor);
                        (0, Some(ticket))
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
    async fn send_rows(&mut self, cursor: &Cursor, ticket: u64) -> Result<()> {
        while !self.fill_piece(cursor)? {
            (self.line).reply(ticket, Reply::Rows(std::mem::take(&mut self.piece)));
            if !matches!(self.receive().await, Some(Message::More)) {
                // It must not pass for a refusal if the statement may have committed.
                return Err(match self.session.state() {
                    TransactionState::Idle => result_lost(),
                    _ => not_leader(),
                });
            }
        }
        Ok(())
    }

    async fn settle(&mut self, receipt: &Receipt, ticket: u64) {
        let durable = self.session.wait_uninterruptibly(receipt.durable()).await;
        let commit = durable.map(|()| self.session.applied_commit());
        self.line.reply(ticket, Reply::Settled(commit));
    }
}

async fn adopt(session: &mut Session, handoff: Handoff) -> Result<()> {
    session.prepare(false).await?;
    session.enforce_rights()?;
    session.engine.adopt(handoff).await
}
