//! The extended protocol: Parse, Bind, Describe, Execute and Close.
//!
//! Drivers send these in batches, and each message looks at those behind it in the buffer. A
//! Describe is answered with the Execute that follows it, so that it can see the values, and an
//! Execute that is the last before a Sync is a transaction by itself.

use std::sync::Arc;

use dolerite_node::{Scope, TransactionState, sql};
use dolerite_sql::statement::ConnectionCommand::Fetch;

use super::backend::{Backend, admit, check_not_failed};
use super::command::Command;
use super::error::{PgError, Result, code, excerpt, utf8};
use super::execute::{Describe, Next, Step, run, send_description, start};
use super::input::{Body, Frame, Input, tag};
use super::parameters::{Signature, check_format_count, given, read_formats};
use super::pieces::unfinished;
use super::plan::{Action, Lookahead, Plan};
use super::planner::{Purpose, Request, is_current};
use super::portal::{Portal, Stage};
use super::registry::{Prepared, Registry};
use super::replan::{replan, stale_description};
use super::reply;
use super::shape::Shape;

const STATEMENT: u8 = b'S';
const PORTAL: u8 = b'P';

/// How many messages an Execute examines for a write, which keeps a long batch linear.
const LOOK_AHEAD: usize = 256;
/// The bytes of a Bind message that its portal keeps a copy of.
const MAX_KEPT_BIND: usize = 64 << 10;

pub async fn parse(backend: &mut Backend<'_>, frame: Frame) -> Result<()> {
    let id = backend.channel.new_statement_id();
    let (session, input) = backend.channel.session_and_input();
    let mut body = input.body(frame);
    let (name, bytes) = (body.string()?, body.string()?);
    let script = utf8(bytes)
        .inspect_err(|_| backend.trigger_pieces.skip(&String::from_utf8_lossy(bytes)))?;
    let count = body.u16()?;
    let (oids, _) = body.bytes(4 * usize::from(count))?.as_chunks::<4>();
    body.end()?;
    if name.is_empty() {
        backend.registry.close_statement(name);
    }
    let text = only_statement(script)?;
    let declared = Vec::from_iter(oids.iter().copied().map(u32::from_be_bytes));
    let settings = backend.transaction.settings();
    let request = Request {
        text,
        given: &given(&declared),
        zone: settings.zone(),
        purpose: match name.is_empty() && runs_at_once(input) {
            true => Purpose::RunWithParameters,
            false => Purpose::Prepare,
        },
    };
    let plan = match backend.trigger_pieces.takes_prepared(text) {
        true => Ok(Plan::of_piece(text)),
        false => backend.planner.plan(request, session).await,
    };
    let plan = admit(session, plan).map_err(|error| error.locate(script, text))?;
    let statement = Prepared {
        id,
        signature: Signature::new(&declared, &plan, settings),
        shape: plan.shape.clone(),
        is_shape_fixed: false,
        plan,
    };
    backend.registry.add_statement(name, statement)?;
    reply::bare(backend.channel.output(), reply::tag::PARSE_COMPLETE);
    Ok(())
}

/// Whether the messages already received bind the unnamed statement, and then describe and run its portal. The client
/// then relies on nothing that a new plan could change, so a remembered plan needs no check before it runs.
fn runs_at_once(input: &Input) -> bool {
    let mut ahead = input.ahead();
    let mut next = |tag| {
        ahead
            .next()
            .filter(|frame| frame.tag == tag)
            .map(|frame| input.body(frame).0)
    };
    // Each message begins with the names of the unnamed portal and statement, which are empty.
    next(tag::BIND).is_some_and(|bind| bind.starts_with(b"\0\0") && bind.len() <= MAX_KEPT_BIND)
        && next(tag::DESCRIBE) == Some(b"P\0")
        && next(tag::EXECUTE).is_some_and(|execute| execute.starts_with(b"\0"))
}

/// Drops a Parse that follows an error.
pub fn skip_parse(backend: &mut Backend<'_>, frame: Frame) {
    let mut body = backend.channel.input.body(frame);
    if let Ok(text) = body.string().and_then(|_| body.string()) {
        backend.trigger_pieces.skip(&String::from_utf8_lossy(text));
    }
}

/// The one statement of `script`, which may be empty.
fn only_statement(script: &str) -> Result<&str> {
    let mut statements = sql::split_postgres(script);
    let text = statements.next().unwrap_or(&script[..0]);
    if statements.next().is_some() {
        let message = "cannot insert multiple commands into a prepared statement";
        return Err(PgError::new(code::SYNTAX, message));
    }
    Ok(text)
}

pub async fn bind(backend: &mut Backend<'_>, frame: Frame) -> Result<()> {
    match bind_to_plan(backend, frame) {
        Err(error) => Box::pin(bind_to_new_plan(backend, frame, error)).await,
        bound => bound,
    }
}

/// A value may have been refused for a type that its column no longer has.
async fn bind_to_new_plan(backend: &mut Backend<'_>, frame: Frame, refusal: PgError) -> Result<()> {
    let mut body = backend.channel.input.body(frame);
    let name = body.string().and_then(|_| body.string())?;
    let statement = backend.registry.find_statement(name);
    let Some(statement) = statement.filter(|_| refusal.is_about_value()) else {
        return Err(refusal);
    };
    let mut portal = statement.portal(name, None);
    portal.sent.extend_from_slice(body.0);
    let may_retype =
        !portal.is_shape_fixed && backend.channel.input.next_tag() == Some(tag::DESCRIBE);
    let session = backend.channel.session();
    if session.is_failed() || is_current(&portal.plan, session).await {
        return Err(refusal);
    }
    backend.planner.forget(session).await?;
    replan(backend, &mut portal, may_retype).await?;
    bind_to_plan(backend, frame)
}

fn bind_to_plan(backend: &mut Backend<'_>, frame: Frame) -> Result<()> {
    let (session, input) = backend.channel.session_and_input();
    let mut body = input.body(frame);
    let (name, statement_name) = (body.string()?, body.string()?);
    backend.registry.vacate_portal(name, session)?;
    let spare = backend.registry.take_spare_portal();
    let statement = backend.registry.statement(statement_name)?;
    let mut portal = statement.portal(statement_name, spare);
    if portal.signature.is_some() && body.0.len() <= MAX_KEPT_BIND {
        portal.sent.extend_from_slice(body.0);
    }
    let zone = backend.transaction.settings().zone();
    (statement.signature).decode(&mut body, zone, &mut portal.formats, &mut portal.parameters)?;
    read_formats(&mut body, &mut portal.formats)?;
    body.end()?;
    if let Some(shape) = &portal.shape {
        check_format_count(&portal.formats, shape.width(), "result columns")?;
    }
    check_not_failed(session, &portal.plan)?;
    backend.registry.put_portal(name, portal, session)?;
    reply::bare(backend.channel.output(), reply::tag::BIND_COMPLETE);
    Ok(())
}

pub async fn describe(backend: &mut Backend<'_>, frame: Frame) -> Result<()> {
    let (kind, name) = read_target(backend.channel.input.body(frame))?;
    if kind == STATEMENT {
        return describe_statement(backend, frame);
    }
    let name = name.to_vec();
    // A client that waits for the description sends another message, if only a Flush. Waiting for it keeps the
    // types from depending on where the network cut a batch.
    let next = backend.channel.peek().await?;
    if next.tag == tag::EXECUTE && backend.channel.input.body(next).string()? == name {
        backend.channel.input.take(next);
        return execute(backend, next, Describe::Always).await;
    }
    let mut portal = backend.registry.take_portal(&name)?;
    let result = Box::pin(describe_alone(backend, &mut portal)).await;
    return_portal(backend, &name, portal, result)
}

fn describe_statement(backend: &mut Backend<'_>, frame: Frame) -> Result<()> {
    let (_, name) = read_target(backend.channel.input.body(frame))?;
    let plan = backend.registry.statement(name)?.plan.clone();
    let fetched_shape = shape_of_fetch(&backend.registry, &plan);
    let statement = backend.registry.statement(name)?;
    statement.is_shape_fixed = true;
    if let Some(shape) = fetched_shape {
        statement.shape = shape;
    }
    let out = backend.channel.output();
    reply::message(out, reply::tag::PARAMETER_DESCRIPTION, |out| {
        out.extend((statement.signature.oids().len() as u16).to_be_bytes());
        for oid in statement.signature.oids() {
            out.extend(oid.to_be_bytes());
        }
    });
    match &statement.shape {
        Some(shape) => shape.describe(&[], out),
        None => reply::bare(out, reply::tag::NO_DATA),
    }
    Ok(())
}

/// If `plan` is a FETCH, the columns of the cursor that it names now.
fn shape_of_fetch(registry: &Registry, plan: &Plan) -> Option<Option<Arc<Shape>>> {
    let Action::Command(Command::Connection(Fetch {
        name, skip: false, ..
    })) = &plan.action
    else {
        return None;
    };
    let cursor = registry.find_portal(name.as_bytes());
    Some(cursor.and_then(|cursor| cursor.shape.clone()))
}

/// Describes a portal that no Execute follows. A read may start early, so that its rows decide the column types.
async fn describe_alone(backend: &mut Backend<'_>, portal: &mut Portal) -> Result<()> {
    check_not_failed(backend.channel.session(), &portal.plan)?;
    check_amid_pieces(backend, &portal.plan)?;
    let unknown = portal
        .shape
        .as_ref()
        .is_some_and(|shape| shape.expected.contains(&None));
    if portal.stage == Stage::Bound && unknown && !portal.is_shape_fixed && !portal.plan.writes {
        let scope = Scope::Implicit {
            writes: write_is_coming(backend),
        };
        backend.channel.begin_statement();
        start(backend, portal, scope, true).await?;
    }
    if let Some(shape) = shape_of_fetch(&backend.registry, &portal.plan) {
        portal.shape = shape;
    }
    portal.is_shape_fixed = true;
    send_description(&mut backend.channel, portal, Describe::Always);
    Ok(())
}

/// `describe` says whether a Describe of the same portal is still to be answered.
pub async fn execute(backend: &mut Backend<'_>, frame: Frame, describe: Describe) -> Result<()> {
    let mut body = backend.channel.input.body(frame);
    let name = body.string()?.to_vec();
    let limit = match body.u32()?.cast_signed() {
        ..=0 => u64::MAX,
        limit => limit as u64,
    };
    body.end()?;
    let mut portal = backend.registry.take_portal(&name)?;
    let next = match backend.channel.input.next_tag() {
        Some(tag::SYNC) => Next::Sync,
        _ => Next::Statements {
            writes: portal.plan.writes || write_is_coming(backend),
        },
    };
    let step = Step {
        describe,
        limit,
        next,
    };
    let result = match check_amid_pieces(backend, &portal.plan) {
        Ok(()) => run(backend, &mut portal, step).await,
        Err(error) => Err(error),
    };
    return_portal(backend, &name, portal, result)
}

/// A piece of a trigger means nothing outside it, and a statement that was prepared outside cannot be a piece.
#[inline]
fn check_amid_pieces(backend: &mut Backend<'_>, plan: &Plan) -> Result<()> {
    let may_run = match &plan.action {
        Action::Command(Command::Piece(text)) => backend.trigger_pieces.concerns(text),
        _ if !backend.trigger_pieces.is_inside() => true,
        Action::Empty => true,
        Action::Command(Command::Rollback) => {
            let origin = backend.origin(true);
            backend.trigger_pieces.abandon(origin)
        }
        _ => {
            return Err(unfinished(
                "a statement that was prepared earlier cannot be part of its body",
            ));
        }
    };
    may_run.then_some(()).ok_or_else(stale_description)
}

fn return_portal(
    backend: &mut Backend<'_>,
    name: &[u8],
    portal: Box<Portal>,
    result: Result<()>,
) -> Result<()> {
    // A DECLARE can take the name of the portal that it ran in.
    if result.is_err() || backend.registry.find_portal(name).is_some() {
        backend.retire(portal);
        return result;
    }
    backend.put_portal(name, portal)
}

/// Whether a transaction begins here, and the messages already received show that it writes.
fn write_is_coming(backend: &mut Backend<'_>) -> bool {
    if backend.channel.session().state() != TransactionState::Idle {
        return false;
    }
    let (input, registry) = (&backend.channel.input, &mut backend.registry);
    let lookahead = input.ahead().take(LOOK_AHEAD).find_map(|frame| {
        let mut body = input.body(frame);
        let mut second_string = || body.string().and_then(|_| body.string()).ok();
        match frame.tag {
            tag::SYNC | tag::QUERY => Some(Lookahead::Ends),
            tag::PARSE => Lookahead::of(sql::split_postgres(utf8(second_string()?).ok()?).next()?),
            tag::BIND => registry.find_statement(second_string()?)?.plan.lookahead(),
            _ => None,
        }
    });
    lookahead == Some(Lookahead::Writes)
}

pub fn close(backend: &mut Backend<'_>, frame: Frame) -> Result<()> {
    let (session, input) = backend.channel.session_and_input();
    match read_target(input.body(frame))? {
        (STATEMENT, name) => backend.registry.close_statement(name),
        (_, name) => backend.registry.close_portal(name, session),
    }
    reply::bare(backend.channel.output(), reply::tag::CLOSE_COMPLETE);
    Ok(())
}

/// What a Describe or a Close is about.
fn read_target(mut body: Body<'_>) -> Result<(u8, &[u8])> {
    let (kind, name) = (body.u8()?, body.string()?);
    body.end()?;
    if kind != STATEMENT && kind != PORTAL {
        let shown = excerpt(&[kind]);
        return Err(PgError::protocol(format!(
            "{shown} is neither a statement nor a portal"
        )));
    }
    Ok((kind, name))
}
