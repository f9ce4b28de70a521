//! Running a portal: starting its statement, describing its columns and streaming its rows.

use dolerite_node::{Scope, Value, Values, Verb};

use super::backend::{Backend, check_not_failed};
use super::channel::Channel;
use super::command::Command;
use super::commands::run_command;
use super::error::{PgError, Result, code};
use super::plan::{Action, Count, Plan};
use super::planner::MAX_REPLANS;
use super::portal::{Portal, Record, Rows, Stage};
use super::replan::{replan, stale_description};
use super::reply::{self, tag};
use super::shape::Shape;

static NO_VALUES: Values = Values::new();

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
        // A value from RETURNING may not fit its type, and then the error must undo the write.
        let can_fail_after_writing = matches!(&plan.action, Action::Sql(sql) if sql.count == Count::Changes && plan.shape.is_some());
        match self {
            Self::Statements { writes } => Scope::Implicit {
                writes: writes || plan.writes,
            },
            _ if can_fail_after_writing => Scope::Implicit {
                writes: plan.writes,
            },
            _ => Scope::Autocommit,
        }
    }
}

pub async fn run(backend: &mut Backend<'_>, portal: &mut Portal, step: Step) -> Result<()> {
    check_not_failed(backend.channel.session(), &portal.plan)?;
    backend.channel.begin_statement();
    if portal.stage == Stage::Complete && portal.shape.is_none() {
        return Err(PgError::new(
            code::WRONG_STATE,
            "the portal has already run",
        ));
    }
    match &portal.plan.action {
        Action::Sql(_)
        | Action::Deferred
        | Action::Command(Command::Show(_) | Command::Calls(_)) => {}
        Action::Command(_) => return run_command(backend, portal, step).await,
        Action::Empty => {
            send_description(&mut backend.channel, portal, step.describe);
            reply::bare(backend.channel.output(), tag::EMPTY_QUERY);
            return Ok(());
        }
    }
    if portal.stage == Stage::Bound {
        let may_retype = step.describe != Describe::No && !portal.is_shape_fixed;
        start(backend, portal, step.next.scope(&portal.plan), may_retype).await?;
    }
    send_description(&mut backend.channel, portal, step.describe);
    let mut sent = 0;
    if let Some(shape) = &portal.shape {
        let zone = backend.transaction.settings().zone();
        let data_row =
            |row: Record<'_>, out: &mut _| shape.data_row(&row, &portal.formats, zone, out);
        let (channel, rows) = (&mut backend.channel, &mut portal.rows);
        sent = stream(channel, rows, shape.width(), step.limit, data_row).await?;
        if sent == step.limit {
            reply::bare(backend.channel.output(), tag::PORTAL_SUSPENDED);
            return Ok(());
        }
    }
    portal.rows.finish(backend.channel.session());
    portal.stage = Stage::Complete;
    let count = match &portal.plan.action {
        Action::Sql(sql) => match sql.count {
            Count::Rows => Some(sent),
            Count::Changes => Some(portal.rows.changes),
            Count::Nothing => None,
        },
        Action::Command(Command::Calls(_)) => Some(sent),
        _ => None,
    };
    complete(backend, portal.plan.tag, count, step.next).await
}

/// Sends a command tag. The tag of a simple query's last statement says that it has committed.
pub async fn complete(
    backend: &mut Backend<'_>,
    command: &str,
    count: Option<u64>,
    next: Next,
) -> Result<()> {
    if next == Next::EndOfQuery {
        backend.commit_implicit().await?;
    }
    reply::complete(backend.channel.output(), command, count);
    Ok(())
}

/// Runs a portal up to its first row. `may_retype` says that its columns are about to be
/// described, to a client that does not rely on an earlier description.
pub async fn start(
    backend: &mut Backend<'_>,
    portal: &mut Portal,
    mut scope: Scope,
    may_retype: bool,
) -> Result<()> {
    backend.check_writable(&portal.plan)?;
    portal.stage = Stage::Started;
    match &portal.plan.action {
        Action::Sql(_) | Action::Deferred => {
            let mut replans = 0..MAX_REPLANS;
            let mut must_plan = portal
                .plan
                .is_outdated(backend.transaction.settings().zone());
            loop {
                if must_plan {
                    Box::pin(replan(backend, portal, may_retype)).await?;
                    backend.check_writable(&portal.plan)?;
                }
                match start_sql(backend, portal, scope).await {
                    Err(error) if error.is_stale_plan() && replans.next().is_some() => {
                        backend.planner.forget(backend.channel.session()).await?;
                        if portal.is_parameterized {
                            return Err(error);
                        }
                        // The schema has changed again since the new plan. In a transaction, a refused write
                        // keeps the write lock, so the schema cannot change before the attempt that follows.
                        if must_plan && portal.plan.writes {
                            scope = Scope::Implicit { writes: true };
                        }
                        must_plan = true;
                    }
                    started => break started?,
                }
            }
        }
        Action::Command(Command::Show(known)) => {
            portal.rows.ahead.push(Value::Text(
                backend.transaction.settings().get(known).as_bytes(),
            ));
        }
        Action::Command(Command::Calls(calls)) => {
            portal.rows.ahead = Box::pin(calls.run(backend, portal)).await?;
        }
        Action::Command(_) | Action::Empty => {}
    }
    if let Some(cursor) = &portal.rows.cursor {
        let columns = backend.channel.session().columns(cursor);
        if !Shape::matches(portal.shape.as_deref(), columns) {
            // A pragma has changed the columns, or the translation could not tell which tables the statement uses.
            backend.planner.forget_plans();
            if !may_retype {
                return Err(stale_description());
            }
            portal.shape = (!columns.is_empty()).then(|| Shape::from_declared(columns.clone()));
            remember_shape(backend, portal);
        }
    }
    if may_retype && let Some(shape) = &portal.shape {
        portal.rows.read_ahead(backend.channel.session()).await?;
        if let Some(fitted) = shape.fitted_to(&portal.rows.ahead) {
            portal.shape = Some(fitted);
            remember_shape(backend, portal);
        }
    }
    Ok(())
}

/// An error that says the plan is stale comes before anything has been done.
async fn start_sql(backend: &mut Backend<'_>, portal: &mut Portal, mut scope: Scope) -> Result<()> {
    let (plan, session) = (&*portal.plan, backend.channel.session());
    let Action::Sql(sql) = &plan.action else {
        unreachable!("SQL is planned as SQL again");
    };
    // Functions such as `current_setting()` read the session's settings and names from an extra parameter.
    let with_facts = sql.needs_session_facts.then(|| {
        let facts = backend.transaction.settings().session_facts(session);
        Values::from_iter(
            portal
                .parameters
                .iter()
                .chain([Value::Text(facts.as_bytes())]),
        )
    });
    let parameters = with_facts.as_ref().unwrap_or(&portal.parameters);
    if sql.statements.len() > 1 {
        let writes = plan.writes || scope == Scope::Implicit { writes: true };
        scope = Scope::Implicit { writes };
    }
    for statement in &sql.statements {
        portal.rows.finish(session);
        // Of the statements that one was translated into, only an INSERT has its parameters.
        let has_parameters = sql.statements.len() == 1 || statement.verb() == Verb::Insert;
        let parameters = if has_parameters {
            parameters
        } else {
            &NO_VALUES
        };
        let cursor = session.execute(statement, parameters, scope).await;
        portal.rows.cursor = Some(cursor.map_err(|error| sql.error(error))?);
        backend.transaction.record_statement(session, statement);
    }
    if !sql.is_described {
        portal.rows.finish(session);
    }
    Ok(())
}

fn remember_shape(backend: &mut Backend<'_>, portal: &Portal) {
    if let Some(statement) = backend.registry.origin_of(portal)
        && !statement.is_shape_fixed
    {
        statement.shape.clone_from(&portal.shape);
    }
}

pub fn send_description(channel: &mut Channel<'_>, portal: &Portal, describe: Describe) {
    match (describe, &portal.shape) {
        (Describe::No, _) | (Describe::IfRows, None) => {}
        (_, Some(shape)) => shape.describe(&portal.formats, channel.output()),
        (Describe::Always, None) => reply::bare(channel.output(), tag::NO_DATA),
    }
}

/// Sends up to `limit` rows, no faster than the client takes them, and returns how many.
pub async fn stream(
    channel: &mut Channel<'_>,
    rows: &mut Rows,
    width: usize,
    limit: u64,
    mut encode: impl FnMut(Record<'_>, &mut Vec<u8>) -> Result<()>,
) -> Result<u64> {
    channel.session().check_may_fetch()?;
    let mut sent = 0;
    while sent < limit {
        let (session, output) = channel.session_and_output();
        if !rows.next(session, width, |row| encode(row, output)).await? {
            break;
        }
        sent += 1;
        if channel.is_output_full() {
            channel.flush_and_yield().await?;
        }
    }
    Ok(sent)
}
