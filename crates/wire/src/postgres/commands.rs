//! Running the commands that concern the connection: blocks, variables and named cursors.

use std::sync::Arc;

use dolerite_node::Scope;
use dolerite_sql::statement::Assignment;
use dolerite_sql::statement::ConnectionCommand::{
    Close, Deallocate, Declare, DiscardAll, Fetch, Nothing,
};

use super::backend::Backend;
use super::codec::Format;
use super::command::Command;
use super::copy::copy;
use super::error::{PgError, Result, code};
use super::execute::{Describe, Step, complete, send_description, start, stream};
use super::plan::Action;
use super::planner::Purpose;
use super::portal::{Portal, Record, Stage};
use super::replan::{replan, stale_description};
use super::reply::{self, tag};
use super::shape::Shape;
use super::simple::run_piece;

/// Only BEGIN, COMMIT and ROLLBACK are frequent, so the futures of the other commands are boxed.
pub async fn run_command(backend: &mut Backend<'_>, portal: &mut Portal, step: Step) -> Result<()> {
    let plan = portal.plan.clone();
    let Action::Command(command) = &plan.action else {
        unreachable!("only commands are run here");
    };
    if !matches!(command, Command::Connection(Fetch { skip: false, .. })) {
        send_description(&mut backend.channel, portal, step.describe);
        portal.stage = Stage::Complete;
    }
    let Backend {
        channel,
        transaction,
        registry,
        ..
    } = backend;
    let (mut tag, mut count) = (plan.tag, None);
    match command {
        Command::Connection(Fetch { name, count, skip }) => {
            let mut cursor = registry.take_portal(name.as_bytes())?;
            let result = Box::pin(fetch(backend, &mut cursor, *count, *skip, portal, step)).await;
            backend.put_portal(name.as_bytes(), cursor)?;
            return result;
        }
        Command::Piece(text) => return Box::pin(run_piece(backend, text, step.next)).await,
        Command::Copy(command) => {
            backend.check_writable(&plan)?;
            count = Some(Box::pin(copy(backend, command, step.next)).await?);
        }
        Command::Begin(begin) => {
            (transaction.begin(channel, begin, step.next.scope(&plan))).await?
        }
        Command::Commit | Command::Rollback => {
            let commit = matches!(command, Command::Commit);
            tag = transaction.end_block(channel, registry, commit).await?;
        }
        _ => Box::pin(run_session_command(backend, command, portal)).await?,
    }
    complete(backend, tag, count, step.next).await
}

async fn run_session_command(
    backend: &mut Backend<'_>,
    command: &Command,
    portal: &mut Portal,
) -> Result<()> {
    let (registry, session) = (&mut backend.registry, backend.channel.session());
    match command {
        Command::Set(Assignment {
            name,
            value,
            is_local,
        }) => {
            (backend
                .transaction
                .set(session, name, value.as_deref(), *is_local))
            .await?
        }
        Command::ResetAll => backend.transaction.reset_all(session).await?,
        Command::Connection(Deallocate(Some(name))) => {
            registry.statement(name.as_bytes())?;
            registry.close_statement(name.as_bytes());
        }
        Command::Connection(Deallocate(None)) => registry.close_statements(0..u64::MAX),
        Command::Connection(Close(Some(name))) => {
            let cursor = registry.take_portal(name.as_bytes())?;
            registry.retire(cursor, session);
        }
        Command::Connection(Close(None)) => registry.close_portals(session),
        Command::Connection(DiscardAll) => discard_all(backend).await?,
        Command::Connection(Declare {
            name,
            binary,
            query,
        }) => declare(backend, name, *binary, query, portal).await?,
        Command::Connection(Nothing) => {}
        _ => unreachable!("the other commands have handlers of their own"),
    }
    Ok(())
}

async fn discard_all(backend: &mut Backend<'_>) -> Result<()> {
    if backend.transaction.is_in_block() {
        let message = "DISCARD ALL cannot run inside a transaction block";
        return Err(PgError::new(code::IN_TRANSACTION, message));
    }
    backend.commit_implicit().await?;
    backend.registry.close_statements(0..u64::MAX);
    backend
        .transaction
        .discard_session(backend.channel.session())
        .await
}

async fn declare(
    backend: &mut Backend<'_>,
    name: &str,
    binary: bool,
    query: &str,
    own: &mut Portal,
) -> Result<()> {
    if !backend.transaction.is_in_block() {
        let message = "DECLARE CURSOR can only be used in transaction blocks";
        return Err(PgError::new(code::NO_TRANSACTION, message));
    }
    backend
        .registry
        .vacate_portal(name.as_bytes(), backend.channel.session())?;
    let plan = backend
        .plan(query, &own.plan.source.given, Purpose::RunNow)
        .await;
    let plan = plan.map_err(|error| error.at(None))?;
    let mut cursor = Portal::new(plan.clone(), plan.shape.clone(), None);
    cursor.parameters = std::mem::take(&mut own.parameters);
    if own.signature.is_some() {
        // The values were decoded for the plan that the query had when the DECLARE was prepared.
        (cursor.signature, cursor.sent) = (own.signature.take(), std::mem::take(&mut own.sent));
        cursor.is_shape_fixed = own.is_shape_fixed;
        replan(backend, &mut cursor, true).await?;
    }
    cursor.formats.extend(binary.then_some(Format::Binary));
    if let Err(error) = start(backend, &mut cursor, Scope::Autocommit, true).await {
        backend.retire(cursor);
        return Err(error.at(None));
    }
    backend.put_portal(name.as_bytes(), cursor)
}

/// Moves `count` rows of `cursor` to the client, as the result of the portal `own`.
async fn fetch(
    backend: &mut Backend<'_>,
    cursor: &mut Portal,
    count: u64,
    skip: bool,
    own: &mut Portal,
    step: Step,
) -> Result<()> {
    if cursor.shape.is_none() {
        return Err(PgError::new(
            code::WRONG_STATE,
            "the cursor returns no rows",
        ));
    }
    if cursor.stage == Stage::Bound {
        let writes = cursor.plan.writes;
        start(backend, cursor, Scope::Implicit { writes }, false).await?;
    }
    let shape = cursor
        .shape
        .clone()
        .expect("a shape that may not change stays");
    let (channel, rows) = (&mut backend.channel, &mut cursor.rows);
    if skip {
        let skipped = stream(channel, rows, shape.width(), count, |_, _| Ok(())).await?;
        return complete(backend, "MOVE", Some(skipped), step.next).await;
    }
    // A prepared FETCH outlives its cursor, whose name another query may then take.
    let is_same = |described: &Arc<Shape>| described.is_described_as(&shape);
    if own.is_shape_fixed && !own.shape.as_ref().is_some_and(is_same) {
        return Err(stale_description());
    }
    own.shape = Some(Arc::clone(&shape));
    if step.describe == Describe::IfRows {
        own.formats.clone_from(&cursor.formats);
    }
    send_description(channel, own, step.describe);
    let zone = backend.transaction.settings().zone();
    let data_row = |row: Record<'_>, out: &mut _| shape.data_row(&row, &own.formats, zone, out);
    let limit = step.limit.min(count - own.fetched);
    let sent = stream(channel, rows, shape.width(), limit, data_row).await?;
    own.fetched += sent;
    if sent == step.limit {
        reply::bare(backend.channel.output(), tag::PORTAL_SUSPENDED);
        return Ok(());
    }
    complete(backend, "FETCH", Some(sent), step.next).await
}
