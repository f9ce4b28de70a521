//! What the node that has the client, the *origin*, and the leader say to each other.
//!
//! A request is answered by `Declined`, or else by any number of `Rows`, each followed by the origin's
//! `More`, then `Done`, and then `Settled` if `Done` says so. The result of a long query comes
//! with its first piece only, and leaves a *tail* that later requests fetch.

use std::sync::Arc;

use dolerite_engine::{Handoff, SessionState, Settings};
use dolerite_store::RequestId;
use serde::{Deserialize, Serialize};

use super::{Answer, Call};
use crate::{
    Column, Description, Identity, Result, Scope, Statement, TransactionState, Values, Verb,
};

/// Goes to the leader with the number of the shadow that it is for. The origin lends its work as `W`.
#[derive(Serialize, Deserialize)]
pub(super) enum Message<W = Work> {
    Request(Box<Request<W>>),
    More,
    /// Answered by `Settled` alone.
    Rollback,
    /// The rest of a result is not wanted.
    DropTail(u64),
    Cancel,
    HangUp,
    /// The client is not silent, although it has sent no whole statement.
    Touch,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Opening {
    pub identity: Identity,
    pub database: String,
    /// The shard, and the database's id there.
    pub home: (u32, u64),
    /// It only takes commands for shard 0, and the id is the database's lineage.
    pub is_delegate: bool,
    /// The origin has no copy, so every query comes here.
    pub takes_reads: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Request<W = Work> {
    /// In which the origin takes the other node to lead.
    pub term: u64,
    pub id: Option<RequestId>,
    pub settings: Settings,
    pub session_state: SessionState,
    pub handoff: Option<Handoff>,
    pub work: W,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Work {
    Execute {
        statement: Statement,
        parameters: Values,
        scope: Scope,
    },
    Fetch {
        tail: u64,
    },
    Describe(Statement),
    Peek {
        sql: String,
        parameters: Values,
    },
    Call(Call),
}

impl Work {
    pub fn verb(&self) -> Option<Verb> {
        match self {
            Self::Execute { statement, .. } => Some(statement.verb()),
            Self::Call(Call::CommitBatch) => Some(Verb::Commit),
            _ => None,
        }
    }

    /// Whether it spends its time asleep and carries no client's SQL, so that a node's death is not its doing.
    pub fn only_waits(&self) -> bool {
        matches!(self, Self::Call(Call::AwaitJobs(_)))
    }

    pub fn may_commit(&self, state: TransactionState) -> bool {
        match self {
            Self::Call(Call::Cache(batch)) => batch.writes(),
            Self::Fetch { .. } | Self::Describe(_) | Self::Peek { .. } => false,
            Self::Call(Call::Jobs(command)) => command.is_write(),
            Self::Call(Call::AwaitJobs(_)) => false,
            Self::Call(Call::PrepareJobs) => state == TransactionState::Idle,
            Self::Call(_) => true,
            Self::Execute {
                statement, scope, ..
            } => match statement.verb() {
                Verb::Commit | Verb::Release => true,
                Verb::Begin | Verb::Savepoint => false,

                _ if state != TransactionState::Idle => false,
                _ => *scope == Scope::Alone || statement.runs_alone(),
            },
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Rows(Piece),
    Done(Box<Done>),
    /// With the commit that has all that the request wrote or saw.
    Settled(Result<u64>),
}

/// Whole rows, one value after another.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Piece {
    pub width: usize,
    pub values: Values,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Done {
    pub outcome: Result<Product>,
    pub last_rows: Piece,
    pub session_state: SessionState,
    pub standing: Standing,
    /// The newest durable commit.
    pub commit: u64,
    /// Who the session is now, if that has changed.
    pub identity: Option<Identity>,
    /// `Settled` follows, and the client must hear nothing until then.
    pub is_unsettled: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Product {
    Executed {
        columns: Arc<[Column]>,
        changes: u64,
        tail: Option<u64>,
    },
    Fetched {
        is_last: bool,
    },
    Described(Description),
    Peeked(Vec<Values>),
    Answered(Answer),
}

/// What a shadow holds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Standing {
    pub state: TransactionState,
    pub has_savepoints: bool,
    pub has_written: bool,
    pub has_own_objects: bool,
    /// The cookie of its schema, if another node's with that cookie is the same.
    pub schema: Option<u32>,
}

impl Standing {
    pub const EMPTY: Self = Self {
        state: TransactionState::Idle,
        has_savepoints: false,
        has_written: false,
        has_own_objects: false,
        schema: None,
    };

    pub fn holds_anything(&self) -> bool {
        self.state != TransactionState::Idle || self.has_own_objects
    }
}
