//! Waits for the outcome of a forwarded request.
//!
//! The outcome normally comes from the leader's replies. A request that may commit can also be followed in the
//! shard's log: either its id turns up there, and it has committed, or a later term does, and it never will.

use std::future::{pending, poll_fn};
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use dolerite_engine::{
    Control, Error, ErrorKind, LazyTimer, Result, Row, Spool, TransactionState, Value,
};
use dolerite_platform::clock;
use dolerite_store::{RequestId, RequestWatch};
use serde::de::DeserializeOwned;

use super::messages::{Executed, GetOutcome, Reply, RowBatch, Signal, result_lost};
use crate::cluster_view::ClusterView;
use crate::local_session::LocalSession;
use crate::rpc::{Deadline, Replies, Rpc, Stream, decode, may_retry_elsewhere};

/// How long the log is searched for a request whose leader has stopped replying.
const OUTCOME_TIMEOUT: Duration = Duration::from_secs(10);
const OUTCOME_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often a waiting request checks its time limit and its client's connection, since a hangup wakes no task.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Work that is abandoned with its client checks more often, since that client may resend it at once.
const ABANDON_CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// After a timeout or a cancel, the leader has this long to report it, and so to say that nothing was committed.
const LEADER_GRACE: Duration = Duration::from_secs(2);

/// How a forwarded request has ended.
pub(super) enum Outcome {
    /// The leader has answered, and all that the answer reveals is durable (invariant 3).
    Answered(Answer),
    /// The leader has done nothing, for this reason.
    Declined(Error),
    /// The request has not committed and never will, so it may be sent again (invariant 2).
    NotCommitted,
    /// The request has not committed either, but the leader was lost before it replied (invariant 5).
    LeaderLost,
    /// The request has committed, but its result was lost.
    Committed,
    /// The remote session is in an unknown state and must be closed. The client gets this error.
    Failed(Error),
}

pub(super) struct Answer {
    pub executed: Box<Executed>,
    /// The encoded response, or an error on the origin's side that takes its place.
    response: Result<Bytes>,
    pub rows: Option<Box<Spool>>,
}

impl Answer {
    pub fn response<T: DeserializeOwned>(&self) -> Result<T> {
        let bytes = self.response.as_ref().map_err(Error::clone)?;
        decode::<Result<T>>(bytes)?.0
    }
}

/// Gives a request its id, and finds that id in the shard's log.
pub(super) struct Tracker {
    shard: u32,
    query: GetOutcome,
    /// A node that has a replica of the shard watches its own log.
    watch: Option<RequestWatch>,
}

impl Tracker {
    /// Call it before the request is sent on `stream`.
    pub fn new(view: &ClusterView, stream: &Stream) -> Self {
        let shard = stream.shard();
        let replica = view.served_here(shard);
        let watch = replica.map(|local| local.shard().watch_request(stream.term()));
        let id = match &watch {
            Some(watch) => watch.id(),
            None => view.system_shard().new_request_id(stream.term()),
        };
        let cluster = view.cluster().expect("only a cluster forwards");
        let sent_after = cluster.committed(shard);
        Self {
            shard,
            query: GetOutcome { id, sent_after },
            watch,
        }
    }

    pub fn id(&self) -> RequestId {
        self.query.id
    }

    /// Gives whether the request has committed, or `None` if this node's log cannot tell.
    async fn watch_own_log(&self) -> Option<bool> {
        let outcome = self.watch.as_ref()?.outcome();
        match outcome.durable().await.map_err(Error::from) {
            Ok(()) => Some(true),
            Err(error) if error.kind() == ErrorKind::NotLeader => Some(false),
            Err(_) => None,
        }
    }

    /// Waits until this node's log or the shard's next leader says whether the request has committed.
    async fn find_outcome(&self, rpc: &Rpc) -> bool {
        if let Some(has_committed) = self.watch_own_log().await {
            return has_committed;
        }
        loop {
            match rpc.call(self.shard, &self.query).await {
                Ok(Some(has_committed)) => return has_committed,
                _ => clock::sleep(OUTCOME_POLL_INTERVAL).await,
            }
        }
    }
}

pub(super) struct InFlight {
    replies: Replies,
    may_commit: bool,
    deadline: Deadline,
    abandon_after: Option<Duration>,
    /// The rows so far. If they cannot be stored the rest are still fetched, since the request may have committed.
    rows: Result<Option<Box<Spool>>>,
    /// The leader's answer, while its commit is not known to be durable.
    answer: Option<Answer>,
    /// Whether the request has committed, once the log has shown that.
    has_committed: Option<bool>,
    give_up_at: Option<Instant>,
    next_check: Instant,
    /// The cancel or shutdown that has interrupted the session.
    interruption: Option<Error>,
}

enum Event {
    Reply(Result<Bytes>),
    /// The leader has answered, and the log has shown the outcome before the leader did.
    OutcomeLogged,
    NoMoreReplies,
    TimedOut,
}

impl InFlight {
    pub fn new(
        replies: Replies,
        may_commit: bool,
        deadline: Deadline,
        abandon_after: Option<Duration>,
    ) -> Self {
        Self {
            replies,
            may_commit,
            deadline,
            abandon_after,
            rows: Ok(None),
            answer: None,
            has_committed: None,
            give_up_at: deadline.statement_expiry().map(|at| at + LEADER_GRACE),
            next_check: deadline.start() + abandon_after.unwrap_or(CHECK_INTERVAL),
            interruption: None,
        }
    }

    pub async fn wait(
        mut self,
        local: &mut LocalSession,
        stream: &Stream,
        timer: &mut LazyTimer,
        tracker: Option<&Tracker>,
    ) -> Outcome {
        assert!(self.may_commit || tracker.is_none(), "invariant 2");
        let mut logged = pin!(async {
            if let Some(tracker) = tracker
                && let Some(has_committed) = tracker.watch_own_log().await
            {
                return has_committed;
            }
            pending().await
        });
        let control = local.engine().control().clone();
        let event = loop {
            let event =
                poll_fn(
                    |context| match self.poll_leader_and_log(context, logged.as_mut()) {
                        Poll::Pending => self.poll_client(context, &control, stream, timer),
                        ready => ready,
                    },
                );
            match event.await {
                Event::Reply(Ok(reply)) => match self.receive(&reply, local, stream) {
                    Ok(None) => {}
                    Ok(Some(outcome)) => return outcome,
                    Err(error) => return Outcome::Failed(error),
                },
                event => break event,
            }
        };
        match (event, tracker) {
            (Event::Reply(Err(reason)), _) => return Outcome::Declined(reason),
            (Event::NoMoreReplies, _) if !self.may_commit => self.has_committed = Some(false),
            (Event::NoMoreReplies, Some(tracker)) if self.has_committed.is_none() => {
                self.has_committed = Box::pin(self.search_log(local, tracker)).await;
            }
            (Event::TimedOut, _) if !self.may_commit => {
                let timeout = || self.deadline.expired("the leader's answer");
                return Outcome::Failed(self.interruption.unwrap_or_else(timeout));
            }
            _ => {}
        }
        match (self.has_committed, self.answer) {
            (Some(true), Some(answer)) => Outcome::Answered(answer),
            (Some(true), None) => Outcome::Committed,
            (Some(false), None) if !self.replies.has_server_shut_down() => Outcome::LeaderLost,
            (Some(false), _) => Outcome::NotCommitted,
            (None, _) => {
                let message = "the leader stopped answering, and this node cannot tell whether the request \
                               was committed";
                Outcome::Failed(Error::new(ErrorKind::OutcomeUnknown, message))
            }
        }
    }

    async fn search_log(&self, local: &mut LocalSession, tracker: &Tracker) -> Option<bool> {
        let limit = clock::now() + OUTCOME_TIMEOUT;
        let limit = (self.deadline.statement_expiry()).map_or(limit, |own| own.min(limit));
        let rpc = local.components().rpc.clone();
        let found = (local.engine_mut()).wait_until(tracker.find_outcome(&rpc), Some(limit));
        found.await.unwrap_or_default()
    }

    /// Polls the leader's replies and this node's log.
    fn poll_leader_and_log(
        &mut self,
        context: &mut Context<'_>,
        logged: Pin<&mut impl Future<Output = bool>>,
    ) -> Poll<Event> {
        if let Poll::Ready(reply) = self.replies.poll_next(context) {
            return Poll::Ready(reply.map_or(Event::NoMoreReplies, Event::Reply));
        }
        if self.has_committed.is_none()
            && let Poll::Ready(has_committed) = logged.poll(context)
        {
            self.has_committed = Some(has_committed);
        }
        // The log alone does not end the wait, since only an answer shows that the leader survived the request.
        match self.has_committed.is_some() && self.answer.is_some() {
            true => Poll::Ready(Event::OutcomeLogged),
            false => Poll::Pending,
        }
    }

    /// Passes the client's cancel or hangup on to the leader, and watches the time limit.
    fn poll_client(
        &mut self,
        context: &mut Context<'_>,
        control: &Control,
        stream: &Stream,
        timer: &mut LazyTimer,
    ) -> Poll<Event> {
        control.register(context.waker());
        if self.interruption.is_none()
            && let Err(interruption) = control.check()
        {
            // A node that is shutting down lets the request finish if it is quick.
            if interruption.kind() != ErrorKind::ShuttingDown {
                stream.notify(Signal::TAG, &Signal::Cancel);
            }
            self.interruption = Some(interruption);
            self.give_up_at = Some(clock::now() + LEADER_GRACE);
        }
        while timer.poll(context, self.next_check).is_ready() {
            let now = clock::now();
            if self.give_up_at.is_some_and(|limit| limit <= now) {
                return Poll::Ready(Event::TimedOut);
            }
            if control.has_hung_up() {
                let signal = match self.abandon_after.take() {
                    Some(_) => Signal::Cancel,
                    None => Signal::Hangup,
                };
                stream.notify(Signal::TAG, &signal);
            }
            self.next_check = match self.abandon_after {
                Some(_) => now + ABANDON_CHECK_INTERVAL,
                None => now + CHECK_INTERVAL,
            };
        }
        Poll::Pending
    }

    /// Handles one reply, and returns `None` if more are to come.
    fn receive(
        &mut self,
        reply: &Bytes,
        local: &mut LocalSession,
        stream: &Stream,
    ) -> Result<Option<Outcome>> {
        let (reply, response) = decode(reply)?;
        match (reply, self.answer.take()) {
            (Reply::Rows(batch), None) => {
                self.store_rows(&batch, local);
                if self.rows.is_err() && !self.may_commit {
                    stream.notify(Signal::TAG, &Signal::Cancel);
                }
                stream.notify(Signal::TAG, &Signal::MoreRows);
                Ok(None)
            }
            (Reply::Executed(executed), None) => self.receive_executed(executed, response, local),
            (Reply::Durable(Err(error)), Some(_)) if may_retry_elsewhere(&error) => {
                Ok(Some(Outcome::NotCommitted))
            }
            (Reply::Durable(durable), Some(mut answer)) => {
                match durable {
                    Ok(commit) => local.observe_commit(commit),
                    Err(error) => answer.response = Err(error),
                }
                Ok(Some(Outcome::Answered(answer)))
            }
            _ => {
                let message = "the leader's replies came in the wrong order";
                Err(Error::new(ErrorKind::Internal, message))
            }
        }
    }

    fn receive_executed(
        &mut self,
        executed: Box<Executed>,
        response: Bytes,
        local: &LocalSession,
    ) -> Result<Option<Outcome>> {
        self.store_rows(&executed.last_rows, local);
        let (response, rows) = match std::mem::replace(&mut self.rows, Ok(None)) {
            Ok(rows) => (Ok(response), rows),
            // The statement took effect although its client gets an error, so its transaction must not commit.
            Err(error) if executed.status.state != TransactionState::Idle => return Err(error),
            Err(_) if executed.awaits_durability => (Err(result_lost()), None),
            Err(error) => (Err(error), None),
        };
        let answer = Answer {
            executed,
            response,
            rows,
        };
        if !answer.executed.awaits_durability {
            return Ok(Some(Outcome::Answered(answer)));
        }
        // The result is here, so the limit is now the commit's timeout. After a cancel, the limit that the cancel
        // set stays, since the client no longer wants to wait.
        if self.interruption.is_none() {
            let commit_deadline = local.engine().commit_deadline();
            self.give_up_at = commit_deadline.map(|at| at + LEADER_GRACE);
        }
        self.answer = Some(answer);
        Ok(None)
    }

    fn store_rows(&mut self, batch: &RowBatch, local: &LocalSession) {
        let mut row: Vec<Value<'_>> = Vec::new();
        for value in batch.values.iter() {
            let Ok(rows) = &mut self.rows else { return };
            row.push(value);
            if row.len() == batch.width {
                let spool = rows.get_or_insert_with(|| local.engine().spool());
                if let Err(error) = spool.push(Row::from(&row[..])) {
                    self.rows = Err(error);
                }
                row.clear();
            }
        }
    }
}
