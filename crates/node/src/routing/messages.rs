//! The messages between the origin and a remote session.
//!
//! ```text
//! origin                         leader
//!   Open                 ---->
//!   RequestHeader, work  ---->
//!                        <----   Rows                  any number of times,
//!   Signal::MoreRows     ---->                         each answered like this
//!                        <----   Executed, the response
//!                        <----   Durable               if Executed says that it follows
//! ```
//!
//! The leader may instead decline a request. It has then done nothing, and holds no transaction.

use dolerite_cluster::ClusterVersion;
use dolerite_engine::{
    Error, ErrorKind, Result, SessionState, Settings, TransactionState, TransactionTransfer, Values,
};
use dolerite_store::{CommitNumber, CopyId, DatabaseId, LogIndex, RequestId, Term};
use serde::{Deserialize, Serialize};

use super::sql::CursorId;
use crate::identity::Identity;
use crate::rpc::{Request, Retry};

/// Opens a remote session, which lasts until the stream closes.
#[derive(Serialize, Deserialize)]
pub(crate) struct Open {
    pub identity: Identity,
    pub database: String,
    pub database_id: DatabaseId,
    pub destination: Destination,
    /// The origin has no copy of the database, so every query comes to the leader.
    pub serves_reads: bool,
}

impl Open {
    pub const TAG: &str = "session.open";
}

/// Where a session's forwarded work goes.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Destination {
    pub shard: u32,
    /// The shard's copy of the database. A session that only changes users or databases needs none.
    pub copy: Option<CopyId>,
}

/// Precedes each piece of work, and carries the session's state, of which the origin keeps the master copy.
#[derive(Serialize, Deserialize)]
pub(crate) struct RequestHeader {
    /// The term in which the origin believes the other node to lead.
    pub term: Term,
    pub id: Option<RequestId>,
    pub settings: Settings,
    pub session_state: SessionState,
    /// A transaction that began on the origin, and that the leader is to continue.
    pub transfer: Option<TransactionTransfer>,
}

/// A message to a remote session that is not a piece of work.
#[derive(Serialize, Deserialize)]
pub(crate) enum Signal {
    MoreRows,
    /// The leader answers this with [`Reply::Durable`] alone.
    Rollback,
    CloseCursor(CursorId),
    Cancel,
    /// The client has closed its connection.
    Hangup,
    /// The client is still sending or reading, although it has sent no whole statement.
    KeepAlive,
    ReleaseTransactionLocks,
}

impl Signal {
    pub const TAG: &str = "session.signal";
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Rows(RowBatch),
    /// The work's response, or its error, follows in the same message.
    Executed(Box<Executed>),
    /// All that the request wrote or saw is durable, and is included in this commit.
    Durable(Result<CommitNumber>),
}

/// Holds whole rows of `width` values each.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct RowBatch {
    pub width: usize,
    pub values: Values,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Executed {
    pub last_rows: RowBatch,
    pub session_state: SessionState,
    pub status: TransactionStatus,
    /// The newest commit that readers saw on the leader, which need not include this work's.
    pub applied_commit: CommitNumber,
    /// The session's new identity, if the work has changed it by creating the server's first user.
    pub identity: Option<Identity>,
    /// [`Reply::Durable`] follows, and the client must hear nothing until then (invariant 3).
    pub awaits_durability: bool,
}

/// Tells the origin what a remote session holds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct TransactionStatus {
    pub state: TransactionState,
    pub has_savepoints: bool,
    pub has_written: bool,
    pub has_temp_objects: bool,
    pub has_session_locks: bool,
    pub has_transaction_locks: bool,
    /// SQLite's schema cookie, unless the transaction has a schema of its own, which no cookie identifies.
    pub schema: Option<u32>,
}

impl TransactionStatus {
    pub const IDLE: Self = Self {
        state: TransactionState::Idle,
        has_savepoints: false,
        has_written: false,
        has_temp_objects: false,
        has_session_locks: false,
        has_transaction_locks: false,
        schema: None,
    };

    pub fn holds_anything(&self) -> bool {
        self.state != TransactionState::Idle || self.has_temp_objects || self.has_locks()
    }

    pub fn has_locks(&self) -> bool {
        self.has_session_locks || self.has_transaction_locks
    }
}

/// Asks a shard's leader whether a request has committed. The response is `None` while it still might.
#[derive(Serialize, Deserialize)]
pub(crate) struct GetOutcome {
    pub id: RequestId,
    /// An entry that was committed before the request was sent, from which the search of the log can start.
    pub sent_after: LogIndex,
}

impl Request for GetOutcome {
    type Response = Option<bool>;
    const TAG: &str = "session.get_outcome";
    const SINCE: ClusterVersion = ClusterVersion::V2;
    const RETRY: Retry = Retry::Idempotent;
}

pub(super) fn result_lost() -> Error {
    let message = "the statement ran on the leader and may have committed, but its result was lost";
    Error::new(ErrorKind::OutcomeUnknown, message)
}

pub(super) fn cursor_closed() -> Error {
    let message = "the result is closed, because its transaction has ended";
    Error::new(ErrorKind::NoTransaction, message)
}
