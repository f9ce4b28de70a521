//! The traits through which routing runs SQL, cache commands and job commands without knowing them.

use std::time::Duration;

use dolerite_cluster::ClusterVersion;
use dolerite_engine::TransactionState;
use dolerite_engine::sql::statement::RowLock;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::local_session::{Attempt, LocalSession};

/// One call on a session, which may be sent to the leader. It commits at most once.
pub(crate) trait Work: Serialize + Sync {
    /// What the leader sends back.
    type Response: Serialize + DeserializeOwned + Send;

    /// Names the work on the wire. A changed encoding needs a new tag.
    const TAG: &'static str;
    /// The first cluster version whose nodes know this tag.
    const SINCE: ClusterVersion;
    /// Whether to send the work again after a leader was lost with it. Work that carries no client's data cannot have
    /// killed that leader, so it is exempt from invariant 5 of the [routing module](super).
    const IS_HARMLESS: bool = false;
    /// Work that has waited for this long is cancelled if its client has left, since that client has probably
    /// timed out and will send it again.
    const ABANDON_AFTER: Option<Duration> = None;

    /// Says whether the work may commit when it runs on a session that is in `state`.
    fn commit_tracking(&self, state: TransactionState) -> CommitTracking;

    fn runs_on(&self) -> RunsOn {
        RunsOn::Transaction
    }

    /// How the work waits for the write lock, which a transaction that moves with it takes first.
    fn row_lock(&self) -> Option<RowLock> {
        None
    }

    /// Gives the response if the work does nothing but end a transaction with a commit. The origin can then report
    /// success when the log shows the commit, although the leader's reply was lost.
    fn response_of_commit(&self) -> Option<Self::Response> {
        None
    }
}

/// Whether work may commit, and how the origin can learn that it did.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CommitTracking {
    NoCommit,
    /// The work is a query. It commits only in rare cases, such as FTS's `optimize()`, which change no row.
    Query,
    /// The commit is logged with the request's id, from which the origin can learn its outcome.
    WithRequestId,
    /// The commit has no room for an id, so its outcome is unknown if the leader is lost.
    WithoutRequestId,
}

impl CommitTracking {
    pub fn only_if(may_commit: bool) -> Self {
        match may_commit {
            true => Self::WithRequestId,
            false => Self::NoCommit,
        }
    }
}

/// Where work has to run.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RunsOn {
    /// The work runs wherever the session's transaction and temporary objects are.
    Transaction,
    /// The work runs there too, but only reads the schema, so a failed attempt leaves nothing to undo.
    Schema,
    /// The work runs on the origin, even while the transaction is on the leader.
    Origin,
    /// The work runs in the remote session that has a cursor open.
    Cursor,
}

/// Runs work of type `W` on this node, which may be the origin or the leader.
pub(crate) trait Service<W: Work>: Send + Sync {
    /// This is `W::Response`, unless the result cannot be sent as it is.
    type Output;

    /// An implementation begins with [`LocalSession::before_read`] or [`LocalSession::before_write`], and checks
    /// the user's rights.
    fn run(
        &self,
        work: &W,
        session: &mut LocalSession,
    ) -> impl Future<Output = Attempt<Self::Output>> + Send;
}
