//! A request that has been sent: waiting for the leader's replies, and for what the shard's log says.

use std::future::{pending, poll_fn};
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use dolerite_engine::Spool;
use dolerite_store::{RequestId, RequestWatch};

use super::dispatch::mismatch;
use super::messages::{Done, Message, Piece, Reply};
use super::{Patience, is_refusal};
use crate::rpc::{Replies as Ticket, decode};
use crate::{Error, ErrorKind, Node, Result, Row, Session, TransactionState, Value};

/// How long the log is watched for a request whose link has ended.
const FATE_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a session that waits for the leader looks whether its client has gone.
const HANGUP_INTERVAL: Duration = Duration::from_secs(1);
/// How long past the statement's timeout, or a cancel, the leader has to say so itself.
const TIMEOUT_SLACK: Duration = Duration::from_secs(2);

/// How a request ended.
pub(super) enum Ending {
    /// The leader's answer, which is durable.
    Answered(Box<Done>),
    Declined(Error),
    /// It has committed nothing and never will, for want of a leader.
    Void,
    /// The same, but the leader was lost before it had run the request, which may be what killed it.
    Unanswered,
    /// It has committed, but its answer has not come.
    Committed,
    /// The shadow has to be given up, and this is what to say.
    Failed(Error),
}

/// What the fate of a write is learned by.
pub(super) struct Trace {
    pub id: RequestId,
    shard: u32,
    /// If this node has the shard's log.
    watch: Option<RequestWatch>,
    /// An entry that was committed before the write was sent.
    after: u64,
}

impl Node {
    pub(super) fn trace_request(&self, shard: u32, term: u64) -> Trace {
        let watch = self
            .view
            .served_here(shard)
            .map(|held| held.shard().watch_request(term));
        Trace {
            id: watch.as_ref().map_or_else(
                || self.engine.shard().new_request_id(term),
                RequestWatch::id,
            ),
            shard,
            watch,
            after: self.router().cluster.committed(shard),
        }
    }
}

pub(super) struct Flight {
    ticket: Ticket,
    may_commit: bool,
    patience: Patience,
    /// The rows so far. After an error the rest are still fetched, since the request may have committed.
    pub rows: Result<Option<Box<Spool>>>,
    answer: Option<Box<Done>>,
    /// What the log has said.
    fate: Option<Result<()>>,
    give_up_at: Option<Instant>,
    /// When to look next whether the client has gone.
    look_at: Instant,
    /// The cancel or stop that has been noticed.
    interruption: Option<Error>,
}

enum Event {
    Reply(Result<bytes::Bytes>),
    /// The log has said all that is needed.
    Fate,
    LinkEnded,
    GaveUp,
}

impl Flight {
    pub fn new(ticket: Ticket, may_commit: bool, patience: Patience) -> Self {
        Self {
            ticket,
            may_commit,
            patience,
            rows: Ok(None),
            answer: None,
            fate: None,
            give_up_at: patience
                .statement_expiry()
                .map(|limit| limit + TIMEOUT_SLACK),
            look_at: patience.start() + HANGUP_INTERVAL,
            interruption: None,
        }
    }

    pub async fn follow(&mut self, session: &mut Session, trace: Option<&Trace>) -> Ending {
        let watch = trace.and_then(|trace| trace.watch.as_ref());
        let mut fate = pin!(async {
            match watch {
                Some(watch) => watch.fate().durable().await.map_err(Error::from),
                None => pending().await,
            }
        });
        loop {
            match poll_fn(|context| self.poll(context, session, fate.as_mut())).await {
                Event::Reply(Err(error)) => return Ending::Declined(error),
                Event::Reply(Ok(reply)) => match decode(&reply).map_or_else(
                    |error| Some(Ending::Failed(error)),
                    |(reply, _)| self.take(reply, session),
                ) {
                    Some(ending) => return ending,
                    None => continue,
                },
                Event::LinkEnded if !self.may_commit => return self.void(self.answer.is_some()),
                Event::LinkEnded if let Some(trace) = trace => {
                    let limit = Instant::now() + FATE_TIMEOUT;
                    let limit =
                        (self.patience.statement_expiry()).map_or(limit, |own| own.min(limit));
                    let (known, node) = (self.fate.take(), session.node().clone());
                    let learn = async {
                        let own = match known {
                            None if watch.is_some() => Some(fate.as_mut().await),
                            known => known,
                        };
                        match own {
                            Some(Err(error)) if error.kind() == ErrorKind::NotLeader => Err(error),
                            Some(Ok(())) => Ok(()),
                            // This node lacks the shard, or those of its entries.
                            _ => node.inquire(trace.shard, trace.id, trace.after).await,
                        }
                    };
                    let learned = session
                        .engine
                        .wait_until(Box::pin(learn), Some(limit))
                        .await;
                    self.fate = learned.unwrap_or_default();
                }
                Event::GaveUp if !self.may_commit => {
                    let timeout = || self.patience.expired("the leader's answer");
                    return Ending::Failed(self.interruption.take().unwrap_or_else(timeout));
                }
                Event::Fate | Event::LinkEnded | Event::GaveUp => {}
            }
            return match (self.fate.take(), self.answer.take()) {
                (Some(Ok(())), Some(done)) => Ending::Answered(done),
                (Some(Ok(())), None) => Ending::Committed,
                (Some(Err(error)), answer) if error.kind() == ErrorKind::NotLeader => {
                    self.void(answer.is_some())
                }
                _ => Ending::Failed(outcome_unknown()),
            };
        }
    }

    /// The end of a request that is known not to have committed.
    fn void(&self, was_answered: bool) -> Ending {
        match was_answered || self.ticket.has_server_shut_down() {
            true => Ending::Void,
            false => Ending::Unanswered,
        }
    }

    /// `None` if more is to come.
    fn take(&mut self, reply: Reply, session: &mut Session) -> Option<Ending> {
        match (reply, self.answer.take()) {
            (Reply::Rows(piece), None) => {
                self.keep(&piece, session);
                if self.rows.is_err() && !self.may_commit {
                    session.shadow().send(Message::Cancel);
                }
                session.shadow().send(Message::More);
            }
            (Reply::Done(mut done), None) => {
                self.keep(&done.last_rows, session);
                if let Err(error) = &self.rows {
                    if done.standing.state != TransactionState::Idle {
                        // The statement took effect, so its transaction must not commit.
                        return Some(Ending::Failed(error.clone()));
                    }
                    done.outcome = Err(if done.is_unsettled {
                        result_lost()
                    } else {
                        error.clone()
                    });
                }
                if !done.is_unsettled {
                    return Some(Ending::Answered(done));
                }
                // The leader's wait for the commit has a timeout of its own.
                let deadline = session.engine.commit_deadline();
                self.give_up_at = deadline.map(|deadline| deadline + TIMEOUT_SLACK);
                self.answer = Some(done);
            }
            (Reply::Settled(Err(error)), Some(_)) if is_refusal(&error) => {
                return Some(Ending::Void);
            }
            (Reply::Settled(settled), Some(mut done)) => {
                match settled {
                    Ok(commit) => session.route().floor = commit.max(session.route().floor),
                    Err(error) => done.outcome = Err(error),
                }
                return Some(Ending::Answered(done));
            }
            _ => return Some(Ending::Failed(mismatch())),
        }
        None
    }

    fn keep(&mut self, Piece { width, values }: &Piece, session: &Session) {
        let mut row: Vec<Value<'_>> = Vec::new();
        for value in values.iter() {
            row.push(value);
            if row.len() == *width
                && let Ok(rows) = &mut self.rows
            {
                let spool = rows.get_or_insert_with(|| session.engine.spool());
                if let Err(error) = spool.push(Row::from(&row[..])) {
                    return self.rows = Err(error);
                }
                row.clear();
            }
        }
    }

    fn poll(
        &mut self,
        context: &mut Context<'_>,
        session: &mut Session,
        fate: Pin<&mut impl Future<Output = Result<()>>>,
    ) -> Poll<Event> {
        if let Poll::Ready(reply) = self.ticket.poll_next(context) {
            return Poll::Ready(reply.map_or(Event::LinkEnded, Event::Reply));
        }
        if self.fate.is_none()
            && let Poll::Ready(fate) = fate.poll(context)
        {
            self.fate = Some(fate);
        }
        match &self.fate {
            // Only an answer shows that the node has survived the request.
            _ if self.answer.is_none() => {}
            Some(Ok(())) => return Poll::Ready(Event::Fate),
            Some(Err(error)) if error.kind() == ErrorKind::NotLeader => {
                return Poll::Ready(Event::Fate);
            }
            _ => {}
        }
        session.engine.control().register(context.waker());
        if self.interruption.is_none()
            && let Err(interruption) = session.engine.control().check()
        {
            // A node that is stopping lets the request finish if it is quick.
            if interruption.kind() != ErrorKind::ShuttingDown {
                session.shadow().send(Message::Cancel);
            }
            self.interruption = Some(interruption);
            self.give_up_at = Some(Instant::now() + TIMEOUT_SLACK);
        }
        while session.route().alarm.poll(context, self.look_at).is_ready() {
            let now = Instant::now();
            if self.give_up_at.is_some_and(|limit| limit <= now) {
                return Poll::Ready(Event::GaveUp);
            }
            if session.engine.control().has_hung_up() {
                session.shadow().send(Message::HangUp);
            }
            self.look_at = now + HANGUP_INTERVAL;
        }
        Poll::Pending
    }
}

pub(super) fn result_lost() -> Error {
    let message = "the statement ran on the leader and may have committed, but its result was lost";
    Error::new(ErrorKind::OutcomeUnknown, message)
}

fn outcome_unknown() -> Error {
    let message =
        "the leader stopped answering, and this node cannot tell whether the request was committed";
    Error::new(ErrorKind::OutcomeUnknown, message)
}
