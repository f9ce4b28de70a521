//! Running a portal: starting its statement, describing its columns and streaming its rows.

use std::sync::Arc;

use dolerite_node::{Cursor, Error, Scope, Statement, TransactionState, Value, Values};

use super::command::Command;
use super::connection::{Block, Connection, failed_block};
use super::error::{PgError, Result, code};
use super::plan::{Action, Count, Plan, Purpose};
use super::portal::{Portal, Record, Rows, Stage};
use super::reply::{self, tag};
use super::shape::Shape;

/// One request to run a portal.
#[derive(Clone, Copy)]
pub struct Step {
    pub describe: Describe,
    /// The most rows to send before the portal is suspended.
    pub limit: u64,
    pub next: Next,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Describe {
    No,
    IfRows,
    /// A statement without rows is described as NoData.
    Always,
}

/// What comes after a statement, which decides the transaction that it runs in.
#[derive(Clone, Copy, PartialEq)]
pub enum Next {
    Sync,
    EndOfQuery,
    Statements { writes: bool },
}

impl Next {
    pub fn scope(self, plan: &Plan) -> Scope {
        let can_fail_after_writing = match &plan.action {
            // A value from RETURNING may not fit its type, and then the error must undo the write.
            Action::Sql(sql) if sql.count == Count::Changes => plan.shape.is_some(),
            Action::Sql(sql) => sql.statements.len() > 1,
            _ => false,
        };
        match self {
            Self::Statements { writes } => Scope::Batch {
                writes: writes || plan.writes,
            },
            _ if can_fail_after_writing => Scope::Batch {
                writes: plan.writes,
            },
            _ => Scope::Alone,
        }
    }
}

impl Connection {
    pub async fn plan(&mut self, text: &str) -> Result<Arc<Plan>> {
        let plan = self
            .planner
            .plan(
                text,
                Purpose::RunNow,
                &mut self.session,
                &self.settings.user,
            )
            .await;
        self.admit(plan)
    }

    /// In a failed block, a missing table may be one that the rollback took away.
    pub fn admit(&self, plan: Result<Arc<Plan>>) -> Result<Arc<Plan>> {
        match plan {
            Ok(plan) => self.check_block(&plan).map(|()| plan),
            Err(_) if self.block == Block::Failed => Err(failed_block()),
            Err(error) => Err(error),
        }
    }

    pub fn begin_statement(&mut self) {
        self.output
            .begin_statement(self.session.state() == TransactionState::Batch);
    }

    /// Every statement that the engine runs for this client goes through here, for its receipt.
    pub async fn open(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        scope: Scope,
    ) -> Result<Cursor, Error> {
        let cursor = self.session.execute(statement, parameters, scope).await;
        self.output.hold(self.session.take_receipt());
        cursor
    }

    /// Runs a statement that has no parameters, for its effect.
    pub async fn perform(&mut self, statement: &Statement, scope: Scope) -> Result<(), Error> {
        let cursor = self.open(statement, &Values::new(), scope).await?;
        self.session.finish(cursor);
        Ok(())
    }

    pub async fn run(&mut self, portal: &mut Portal, step: Step) -> Result<()> {
        self.check_block(&portal.plan)?;
        self.begin_statement();
        if portal.stage == Stage::Complete && portal.shape.is_none() {
            return Err(PgError::new(
                code::WRONG_STATE,
                "the portal has already run",
            ));
        }
        match &portal.plan.action {
            Action::Sql(_) | Action::Catalog(_) | Action::Command(Command::Show(_)) => {}
            Action::Command(_) => return Box::pin(self.run_command(portal, step)).await,
            Action::Empty => {
                self.send_description(portal, step.describe);
                reply::bare(&mut self.output.bytes, tag::EMPTY_QUERY);
                return Ok(());
            }
        }
        if portal.stage == Stage::Bound {
            let may_retype = step.describe != Describe::No && !portal.frozen;
            self.start(portal, step.next.scope(&portal.plan), may_retype)
                .await?;
        }
        self.send_description(portal, step.describe);
        let mut sent = 0;
        if let Some(shape) = &portal.shape {
            let data_row =
                |row: Record<'_>, out: &mut _| shape.data_row(&row, &portal.formats, out);
            sent = self
                .stream(&mut portal.rows, shape.width(), step.limit, data_row)
                .await?;
            if sent == step.limit {
                reply::bare(&mut self.output.bytes, tag::PORTAL_SUSPENDED);
                return Ok(());
            }
        }
        portal.rows.finish(&mut self.session);
        portal.stage = Stage::Complete;
        let (command, count) = match &portal.plan.action {
            Action::Sql(sql) => match sql.count {
                Count::Rows => (sql.tag.as_str(), Some(sent)),
                Count::Changes => (sql.tag.as_str(), Some(portal.rows.changes)),
                Count::Nothing => (sql.tag.as_str(), None),
            },
            Action::Catalog(_) => ("SELECT", Some(sent)),
            _ => ("SHOW", None),
        };
        self.complete(command, count, step.next).await
    }

    /// Sends a command tag. That of a simple query's last statement says that it has committed.
    pub async fn complete(&mut self, command: &str, count: Option<u64>, next: Next) -> Result<()> {
        if next == Next::EndOfQuery {
            self.commit_implicit().await?;
        }
        reply::complete(&mut self.output.bytes, command, count);
        Ok(())
    }

    /// Runs a portal up to its first row. `may_retype` says that its columns are about to be
    /// described, to a client that does not rely on an earlier description.
    pub async fn start(
        &mut self,
        portal: &mut Portal,
        scope: Scope,
        may_retype: bool,
    ) -> Result<()> {
        self.check_writable(&portal.plan)?;
        portal.stage = Stage::Started;
        match &portal.plan.action {
            Action::Sql(sql) => {
                for statement in &sql.statements {
                    portal.rows.finish(&mut self.session);
                    let cursor = self.open(statement, &portal.parameters, scope).await;
                    portal.rows.cursor = Some(cursor.map_err(|error| sql.error(error))?);
                }
                self.follow_session();
                if !sql.is_described() {
                    portal.rows.finish(&mut self.session);
                }
            }
            Action::Catalog(query) => {
                for row in Box::pin(query.answer(&mut self.session, &portal.parameters)).await? {
                    row.iter().for_each(|value| portal.rows.ahead.push(value));
                }
                self.output.hold(self.session.take_receipt());
            }
            Action::Command(Command::Show(known)) => {
                portal
                    .rows
                    .ahead
                    .push(Value::Text(self.settings.get(known).as_bytes()));
            }
            Action::Command(_) | Action::Empty => {}
        }
        if let Some(cursor) = &portal.rows.cursor {
            let columns = self.session.columns(cursor);
            let shape = portal.shape.as_ref();
            if !shape.map_or(columns.is_empty(), |shape| shape.has_columns(columns)) {
                if !may_retype {
                    return Err(stale_description());
                }
                portal.shape = (!columns.is_empty()).then(|| Shape::from_declared(columns.clone()));
                self.remember_shape(portal);
            }
        }
        if may_retype && let Some(shape) = &portal.shape {
            portal.rows.read_ahead(&mut self.session)?;
            if let Some(fitted) = shape.fitted_to(&portal.rows.ahead) {
                portal.shape = Some(fitted);
                self.remember_shape(portal);
            }
        }
        Ok(())
    }

    /// SQLite's own statements open and close blocks too: SAVEPOINT does, and RELEASE.
    pub fn follow_session(&mut self) {
        self.block = match self.session.state() {
            TransactionState::Explicit => Block::Open,
            TransactionState::Idle | TransactionState::Batch => Block::None,
        };
    }

    pub fn check_writable(&self, plan: &Plan) -> Result<()> {
        if plan.writes && self.settings.is_read_only() {
            return Err(PgError::new(
                code::READ_ONLY,
                "cannot write in a read-only transaction",
            ));
        }
        Ok(())
    }

    fn remember_shape(&mut self, portal: &Portal) {
        if let Some(statement) = self.registry.find_statement(&portal.origin.0)
            && Some(statement.id) == portal.origin.1
            && !statement.frozen
        {
            statement.shape.clone_from(&portal.shape);
        }
    }

    pub fn send_description(&mut self, portal: &Portal, describe: Describe) {
        match (describe, &portal.shape) {
            (Describe::No, _) | (Describe::IfRows, None) => {}
            (_, Some(shape)) => shape.describe(&portal.formats, &mut self.output.bytes),
            (Describe::Always, None) => reply::bare(&mut self.output.bytes, tag::NO_DATA),
        }
    }

    /// Sends up to `limit` rows, no faster than the client takes them, and returns how many.
    pub async fn stream(
        &mut self,
        rows: &mut Rows,
        width: usize,
        limit: u64,
        mut encode: impl FnMut(Record<'_>, &mut Vec<u8>) -> Result<()>,
    ) -> Result<u64> {
        self.session.check_may_fetch()?;
        let mut sent = 0;
        while sent < limit
            && rows.next(&mut self.session, width, |row| {
                encode(row, &mut self.output.bytes)
            })?
        {
            sent += 1;
            if self.output.is_full() {
                self.flush_and_yield().await?;
            }
        }
        Ok(sent)
    }
}

/// asyncpg and JDBC know this error by its routine, and prepare the statement again.
#[cold]
pub fn stale_description() -> PgError {
    PgError::unsupported("cached plan must not change result type")
        .hint("The schema has changed. Prepare the statement again.")
        .routine("RevalidateCachedQuery")
}
