//! A session's SQL calls as [`Work`], and the service that runs them.

use std::borrow::Cow;
use std::sync::Arc;

use dolerite_cluster::ClusterVersion;
use dolerite_engine::{
    Column, Cursor, Description, ReadConsistency, Scope, Statement, TransactionState, Values, Verb,
};
use serde::{Deserialize, Serialize};

use super::work::{Commit, Service, Site, Work};
use crate::commands::{Command, Reach};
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
pub(crate) struct Executed {
    pub(super) columns: Arc<[Column]>,
    pub(super) changes: u64,
    /// The cursor that stays open on the leader, if the result has more rows than were sent.
    pub(super) rest: Option<CursorId>,
}

impl Execute<'_> {
    /// Gives `None` for a statement that is SQLite's. One that cannot be parsed has been refused already.
    #[inline]
    fn reach(&self) -> Option<Reach> {
        Some(Command::parse(&self.statement).ok()??.reach())
    }
}

impl Work for Execute<'_> {
    type Response = Executed;
    const TAG: &'static str = "sql.execute";
    const SINCE: ClusterVersion = ClusterVersion::V2;

    fn commit(&self, state: TransactionState) -> Commit {
        let is_alone = self.scope == Scope::Alone || self.statement.runs_alone();
        match self.statement.verb() {
            // Such a command commits through a session of the server's own.
            _ if self.reach() == Some(Reach::Leader) => Commit::WithoutRequestId,
            Verb::Vacuum => Commit::WithoutRequestId,
            Verb::Commit | Verb::Release => Commit::WithRequestId,
            Verb::Begin | Verb::Savepoint => Commit::Never,
            _ if state != TransactionState::Idle || !is_alone => Commit::Never,
            Verb::Select => Commit::Rarely,
            _ => Commit::WithRequestId,
        }
    }

    #[inline]
    fn site(&self) -> Site {
        match self.reach() {
            Some(Reach::Session | Reach::Server) => Site::Origin,
            _ => Site::Transaction,
        }
    }

    fn response_of_commit(&self) -> Option<Executed> {
        (self.statement.verb() == Verb::Commit).then(Executed::default)
    }
}

impl Service<Execute<'_>> for Sql {
    type Output = Cursor;

    async fn run(&self, work: &Execute<'_>, session: &mut LocalSession) -> Attempt<Cursor> {
        let reach = work.reach();
        let takes_snapshot = match reach {
            None => session.engine().would_read(&work.statement, work.scope),
            Some(reach) => reach == Reach::Snapshot && !session.engine().is_pinned(),
        };
        if takes_snapshot {
            session.before_read().await?;
            session.notice_drop();
        } else {
            session.before_write().await?;
        }
        let is_linearizable =
            session.engine().settings.read_consistency == ReadConsistency::Linearizable;
        let first_shard = session.components().view.first_shard();
        if reach == Some(Reach::Leader) && first_shard.leader_term().is_none() {
            return Err(not_leader().into());
        }
        // A change needs the barrier too, since no commit confirms the state on which it bases a refusal.
        if reach == Some(Reach::Leader) || reach == Some(Reach::Server) && is_linearizable {
            let caught_up = Box::pin(session.catch_up_with_first_shard()).await;
            caught_up.map_err(AttemptError::Failed)?;
        }
        let started = session.execute(&work.statement, &work.parameters, work.scope);
        Ok(started.await?)
    }
}

/// Asks for the next batch of rows of a cursor on the leader.
#[derive(Serialize, Deserialize)]
pub(super) struct Fetch(pub CursorId);

#[derive(Serialize, Deserialize)]
pub(super) struct Fetched {
    pub is_last: bool,
}

impl Work for Fetch {
    type Response = Fetched;
    const TAG: &'static str = "sql.fetch";
    const SINCE: ClusterVersion = ClusterVersion::V2;

    fn commit(&self, _: TransactionState) -> Commit {
        Commit::Never
    }

    fn site(&self) -> Site {
        Site::Cursor
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Describe<'a>(pub Cow<'a, Statement>);

impl Describe<'_> {
    fn depends_on_schema(&self) -> bool {
        !matches!(self.0.verb(), Verb::Begin | Verb::Commit | Verb::Rollback)
            && matches!(Command::parse(&self.0), Ok(None))
    }
}

impl Work for Describe<'_> {
    type Response = Arc<Description>;
    const TAG: &'static str = "sql.describe";
    const SINCE: ClusterVersion = ClusterVersion::V2;

    fn commit(&self, _: TransactionState) -> Commit {
        Commit::Never
    }

    fn site(&self) -> Site {
        match self.depends_on_schema() {
            true => Site::Schema,
            false => Site::Origin,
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
                && matches!(statement.verb(), Verb::Insert | Verb::Update | Verb::Delete)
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
pub(super) struct Peek<'a> {
    pub sql: Cow<'a, str>,
    pub parameters: Cow<'a, Values>,
}

impl Work for Peek<'_> {
    type Response = Vec<Values>;
    const TAG: &'static str = "sql.peek";
    const SINCE: ClusterVersion = ClusterVersion::V2;

    fn commit(&self, _: TransactionState) -> Commit {
        Commit::Never
    }

    fn site(&self) -> Site {
        Site::Schema
    }
}

impl Service<Peek<'_>> for Sql {
    type Output = Vec<Values>;

    async fn run(&self, work: &Peek<'_>, session: &mut LocalSession) -> Attempt<Vec<Values>> {
        if !session.engine().is_pinned() {
            session.before_read().await?;
        }
        Ok(session.peek(&work.sql, &work.parameters)?)
    }
}

/// Commits the implicit transaction of a batch of statements.
#[derive(Serialize, Deserialize)]
pub(crate) struct CommitBatch;

impl Work for CommitBatch {
    type Response = ();
    const TAG: &'static str = "sql.commit_batch";
    const SINCE: ClusterVersion = ClusterVersion::V2;

    fn commit(&self, _: TransactionState) -> Commit {
        Commit::WithRequestId
    }

    fn response_of_commit(&self) -> Option<()> {
        Some(())
    }
}

impl Service<CommitBatch> for Sql {
    type Output = ();

    async fn run(&self, _: &CommitBatch, session: &mut LocalSession) -> Attempt<()> {
        session.before_write().await?;
        Ok(session.commit_batch()?)
    }
}
