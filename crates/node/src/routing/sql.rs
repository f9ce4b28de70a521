//! A session's SQL calls as [`Work`], and the service that runs them.

use std::borrow::Cow;
use std::sync::Arc;

use dolerite_cluster::ClusterVersion;
use dolerite_engine::sql::postgres::catalog;
use dolerite_engine::sql::statement::RowLock;
use dolerite_engine::{
    Column, Cursor, Description, ReadConsistency, Scope, Statement, TransactionState, Values, Verb,
};
use serde::{Deserialize, Serialize};

use super::work::{CommitTracking, RunsOn, Service, Work};
use crate::commands::CommandKind;
use crate::error::not_leader;
use crate::local_session::{Attempt, AttemptError, LocalSession};

pub(crate) struct Sql;

/// Names a cursor within one remote session.
pub(super) type CursorId = usize;

/// The origin lends the statement and its parameters, and the leader decodes its own.
#[derive(Serialize, Deserialize)]
pub(crate) struct Execute<'a> {
    pub(super) statement: Cow<'a, Statement>,
    pub(super) parameters: Cow<'a, Values>,
    pub(super) scope: Scope,
}

/// The rows themselves travel in [batches](super::messages::RowBatch).
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ExecuteResult {
    pub(super) columns: Arc<[Column]>,
    pub(super) changes: u64,
    /// The cursor that stays open on the leader, if the result has more rows than were sent.
    pub(super) rest: Option<CursorId>,
}

impl Execute<'_> {
    /// Gives `None` for a statement that SQLite runs, as against one of the server's own commands.
    /// One that cannot be parsed has been refused already.
    #[inline]
    fn command_kind(&self) -> Option<CommandKind> {
        self.statement.command().ok()?.map(CommandKind::of)
    }
}

impl Work for Execute<'_> {
    type Response = ExecuteResult;
    const TAG: &'static str = "sql.execute";
    const SINCE: ClusterVersion = ClusterVersion::V2;

    fn commit_tracking(&self, state: TransactionState) -> CommitTracking {
        let is_alone = self.scope == Scope::Autocommit || self.statement.runs_alone();
        match self.statement.verb() {
            // Such a command commits through a session of the server's own.
            _ if self.command_kind() == Some(CommandKind::WritesSystemShard) => {
                CommitTracking::WithoutRequestId
            }
            Verb::Vacuum => CommitTracking::WithoutRequestId,
            Verb::Commit | Verb::Release => CommitTracking::WithRequestId,
            Verb::Begin | Verb::Savepoint => CommitTracking::NoCommit,
            _ if state != TransactionState::Idle || !is_alone => CommitTracking::NoCommit,
            Verb::Select => CommitTracking::Query,
            _ => CommitTracking::WithRequestId,
        }
    }

    #[inline]
    fn runs_on(&self) -> RunsOn {
        match self.command_kind() {
            Some(CommandKind::SessionOnly | CommandKind::ReadsSystemShard) => RunsOn::Origin,
            _ => RunsOn::Transaction,
        }
    }

    fn row_lock(&self) -> Option<RowLock> {
        self.statement.row_lock()
    }

    fn response_of_commit(&self) -> Option<ExecuteResult> {
        (self.statement.verb() == Verb::Commit).then(ExecuteResult::default)
    }
}

impl Service<Execute<'_>> for Sql {
    type Output = Cursor;

    async fn run(&self, work: &Execute<'_>, session: &mut LocalSession) -> Attempt<Cursor> {
        let kind = work.command_kind();
        let takes_snapshot = match kind {
            None => session.engine().would_read(&work.statement, work.scope),
            Some(kind) => kind == CommandKind::ReadsDatabase && !session.engine().is_pinned(),
        };
        if takes_snapshot {
            session.before_read().await?;
            session.notice_drop();
        } else {
            session.before_write().await?;
        }
        let is_linearizable =
            session.engine().settings.read_consistency == ReadConsistency::Linearizable;
        let system_shard = session.components().view.system_shard();
        if kind == Some(CommandKind::WritesSystemShard) && system_shard.writable_term().is_none() {
            return Err(not_leader().into());
        }
        // A rejected change, such as a `CREATE USER` of a name that exists, logs nothing. So confirm first that this
        // node's view of the users and databases is current.
        if kind == Some(CommandKind::WritesSystemShard)
            || kind == Some(CommandKind::ReadsSystemShard) && is_linearizable
        {
            let caught_up = Box::pin(session.catch_up_with_system_shard()).await;
            caught_up.map_err(AttemptError::Failed)?;
        } else if is_linearizable
            && session.engine().shard().number() != 0
            && catalog::lists_users_or_databases(work.statement.sql())
        {
            Box::pin(session.try_catch_up_with_system_shard()).await;
        }
        let started = session.execute(&work.statement, &work.parameters, work.scope);
        Ok(started.await?)
    }
}

/// Asks for the next batch of rows of a cursor on the leader.
#[derive(Serialize, Deserialize)]
pub(crate) struct Fetch(pub CursorId);

#[derive(Serialize, Deserialize)]
pub(crate) struct Fetched {
    pub is_last: bool,
}

impl Work for Fetch {
    type Response = Fetched;
    const TAG: &'static str = "sql.fetch";
    const SINCE: ClusterVersion = ClusterVersion::V2;

    fn commit_tracking(&self, _: TransactionState) -> CommitTracking {
        CommitTracking::NoCommit
    }

    fn runs_on(&self) -> RunsOn {
        RunsOn::Cursor
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Describe<'a>(pub Cow<'a, Statement>);

impl Describe<'_> {
    fn depends_on_schema(&self) -> bool {
        !self.0.verb().controls_transaction() && matches!(self.0.command(), Ok(None))
    }
}

impl Work for Describe<'_> {
    type Response = Arc<Description>;
    const TAG: &'static str = "sql.describe";
    const SINCE: ClusterVersion = ClusterVersion::V2;

    fn commit_tracking(&self, _: TransactionState) -> CommitTracking {
        CommitTracking::NoCommit
    }

    fn runs_on(&self) -> RunsOn {
        match self.depends_on_schema() {
            true => RunsOn::Schema,
            false => RunsOn::Origin,
        }
    }
}

impl Service<Describe<'_>> for Sql {
    type Output = Arc<Description>;

    async fn run(&self, work: &Describe<'_>, session: &mut LocalSession) -> Attempt<Self::Output> {
        let statement = &*work.0;
        if !work.depends_on_schema() {
            session.before_write().await?;
        } else if !session.engine().is_pinned() {
            // A write with no parameters and no columns can skip the barrier. No newer schema could describe it
            // differently, and running it finds any error.
            if session.needs_barrier()
                && statement.verb().changes_rows()
                && let Ok(description) = session.describe(statement).await
                && description.parameters.is_empty()
                && description.columns.is_empty()
            {
                return Ok(description);
            }
            session.before_read().await?;
        }
        Ok(session.describe(statement).await?)
    }
}

/// A small query on SQLite's catalog, which leaves no trace in the session.
#[derive(Serialize, Deserialize)]
pub(crate) struct QuerySchema<'a> {
    pub sql: Cow<'a, str>,
    pub parameters: Cow<'a, Values>,
}

impl Work for QuerySchema<'_> {
    type Response = Vec<Values>;
    const TAG: &'static str = "sql.query_schema";
    const SINCE: ClusterVersion = ClusterVersion::V2;

    fn commit_tracking(&self, _: TransactionState) -> CommitTracking {
        CommitTracking::NoCommit
    }

    fn runs_on(&self) -> RunsOn {
        RunsOn::Schema
    }
}

impl Service<QuerySchema<'_>> for Sql {
    type Output = Vec<Values>;

    async fn run(
        &self,
        work: &QuerySchema<'_>,
        session: &mut LocalSession,
    ) -> Attempt<Vec<Values>> {
        if !session.engine().is_pinned() {
            session.before_read().await?;
        }
        Ok(session.query_schema(&work.sql, &work.parameters).await?)
    }
}

/// Commits the implicit transaction of a batch of statements.
#[derive(Serialize, Deserialize)]
pub(crate) struct CommitImplicit;

impl Work for CommitImplicit {
    type Response = ();
    const TAG: &'static str = "sql.commit_implicit";
    const SINCE: ClusterVersion = ClusterVersion::V2;

    fn commit_tracking(&self, _: TransactionState) -> CommitTracking {
        CommitTracking::WithRequestId
    }

    fn response_of_commit(&self) -> Option<()> {
        Some(())
    }
}

impl Service<CommitImplicit> for Sql {
    type Output = ();

    async fn run(&self, _: &CommitImplicit, session: &mut LocalSession) -> Attempt<()> {
        session.before_write().await?;
        Ok(session.commit_implicit()?)
    }
}
