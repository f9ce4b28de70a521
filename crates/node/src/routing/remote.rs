//! The origin's handle on a remote session.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use dolerite_engine::{Cursor, Error, ErrorKind, LazyTimer, ReceiptSet, Result, TransactionState};
use dolerite_platform::clock;

use super::in_flight::{InFlight, Outcome, Tracker};
use super::messages::{Destination, Open, Reply, RequestHeader, Signal, TransactionStatus};
use super::sql::CursorId;
use super::work::{CommitTracking, Work};
use crate::local_session::LocalSession;
use crate::rpc::{Deadline, Rpc, Stream, decode, may_retry_elsewhere};

/// Dropping the handle closes the remote session, which rolls back.
pub(super) struct RemoteHandle {
    stream: Stream,
    destination: Destination,
    status: TransactionStatus,
    last_sent: Instant,
    /// The cursors that have more rows on the leader, by the number of the origin's cursor.
    cursors: BTreeMap<usize, CursorId>,
    timer: LazyTimer,
}

impl RemoteHandle {
    /// Does not wait for the leader, which declines the first request if it cannot open the session.
    pub fn open(stream: Stream, open: &Open) -> Self {
        stream.notify(Open::TAG, open);
        Self {
            stream,
            destination: open.destination,
            status: TransactionStatus::IDLE,
            last_sent: clock::now(),
            cursors: BTreeMap::new(),
            timer: LazyTimer::default(),
        }
    }

    #[inline]
    pub fn status(&self) -> &TransactionStatus {
        &self.status
    }

    /// Whether the session is still on the leader of `destination`, and that node is responsive.
    pub fn serves(&self, destination: Destination) -> bool {
        self.destination == destination && self.stream.is_usable()
    }

    /// A number that differs for each leader of each shard, since their schema versions cannot be compared.
    pub fn leader_key(&self) -> u64 {
        u64::from(self.stream.term()) ^ u64::from(self.stream.shard()) << 48
    }

    /// Sends `work` once, and waits for its outcome. Fails only before anything is sent.
    pub async fn send<W: Work>(
        &mut self,
        local: &mut LocalSession,
        work: &W,
        commit: CommitTracking,
        deadline: Deadline,
    ) -> Result<Outcome> {
        self.stream.require(W::SINCE)?;
        local.engine().control().check()?;
        // A transaction that has so far only read on this node goes along, to be replayed on the leader.
        let transfer = local.engine_mut().transfer()?;
        let view = &local.components().view;
        let tracker =
            (commit == CommitTracking::WithRequestId).then(|| Tracker::new(view, &self.stream));
        let mut settings = local.engine().settings;
        // A forwarded write ignores `synchronous_commit = off`, since this node would not learn of a later loss.
        settings.synchronous_commit = true;
        let header = RequestHeader {
            term: self.stream.term(),
            id: tracker.as_ref().map(Tracker::id),
            settings,
            session_state: local.engine().session_state(),
            transfer,
        };
        self.last_sent = clock::now();
        let Some(replies) = self.stream.ask(W::TAG, &(header, work)) else {
            return Ok(Outcome::NotCommitted);
        };
        let may_commit = commit != CommitTracking::NoCommit;
        let request = InFlight::new(replies, may_commit, deadline, W::ABANDON_AFTER);
        let outcome = (request.wait(local, &self.stream, &mut self.timer, tracker.as_ref())).await;
        if let Outcome::Answered(answer) = &outcome {
            self.status = answer.executed.status;
        }
        Ok(outcome)
    }

    /// Rolls back without waiting. The receipt covers what the transaction has seen.
    pub fn rollback(&mut self, rpc: &Rpc) -> ReceiptSet {
        let was_explicit = self.status.state == TransactionState::Explicit;
        self.status = TransactionStatus {
            has_temp_objects: self.status.has_temp_objects,
            has_session_locks: self.status.has_session_locks,
            has_transaction_locks: self.status.has_transaction_locks,
            ..TransactionStatus::IDLE
        };
        let replies = self.stream.ask(Signal::TAG, &Signal::Rollback);
        let durable = async move {
            let reply = replies.ok_or_else(transaction_lost)?.next().await;
            match decode(&reply.ok_or_else(transaction_lost)??)?.0 {
                Reply::Durable(durable) => durable,
                _ => Err(transaction_lost()),
            }
        };
        let (receipt, resolve) = ReceiptSet::remote();
        rpc.spawn(async move {
            resolve(match durable.await {
                Ok(_) => Ok(()),
                // The client of an explicit transaction knows that nothing in it counts until it commits.
                Err(_) if was_explicit => Ok(()),
                Err(error) if may_retry_elsewhere(&error) => Err(transaction_lost()),
                Err(error) => Err(error),
            });
        });
        receipt
    }

    pub fn release_transaction_locks(&mut self) {
        if std::mem::take(&mut self.status.has_transaction_locks) {
            (self.stream).notify(Signal::TAG, &Signal::ReleaseTransactionLocks);
        }
    }

    /// Keeps the leader from timing the transaction out while the client is sending or reading slowly.
    pub fn keep_alive(&mut self, idle_timeout: Duration) {
        if clock::since(self.last_sent) > idle_timeout / 4 {
            self.last_sent = clock::now();
            self.stream.notify(Signal::TAG, &Signal::KeepAlive);
        }
    }

    pub fn add_cursor(&mut self, cursor: &Cursor, remote: CursorId) {
        self.cursors.insert(cursor.number(), remote);
    }

    pub fn cursor(&self, cursor: &Cursor) -> Option<CursorId> {
        self.cursors.get(&cursor.number()).copied()
    }

    pub fn close_cursor(&mut self, cursor: &Cursor) {
        if let Some(remote) = self.cursors.remove(&cursor.number()) {
            let signal = Signal::CloseCursor(remote);
            self.stream.notify(Signal::TAG, &signal);
        }
    }
}

pub(super) fn transaction_lost() -> Error {
    let message =
        "the transaction was rolled back, because its leader was replaced or cannot be reached";
    Error::new(ErrorKind::NotLeader, message)
}
