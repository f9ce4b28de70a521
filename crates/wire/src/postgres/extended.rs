//! The extended protocol: Parse, Bind, Describe, Execute and Close.
//!
//! Drivers send these in batches, and each message looks at those behind it in the buffer. A
//! Describe is answered with the Execute that follows it, so that it can see the values, and an
//! Execute that is the last before a Sync is a transaction by itself.

use std::sync::Arc;

use dolerite_node::{Scope, TransactionState, Value, sql};
use dolerite_sql::postgres::{Given, Type, Zone};
use dolerite_sql::statement::ConnectionCommand::Fetch;

use super::backend::{Backend, admit, check_not_failed};
use super::codec::{Decoder, Format};
use super::command::Command;
use super::error::{PgError, Result, code, excerpt, utf8};
use super::execute::{Describe, Next, Step, run, send_description, stale_description, start};
use super::input::{Body, Frame, tag};
use super::pieces::unfinished;
use super::plan::{Action, Lookahead, Plan, Purpose};
use super::portal::{Portal, Stage};
use super::registry::{Prepared, Registry};
use super::reply;
use super::shape::Shape;

const STATEMENT: u8 = b'S';
const PORTAL: u8 = b'P';

/// How many messages an Execute examines for a write, which keeps a long batch linear.
const LOOK_AHEAD: usize = 256;

pub async fn parse(backend: &mut Backend<'_>, frame: Frame) -> Result<()> {
    let id = backend.channel.new_statement_id();
    let (session, input) = backend.channel.session_and_input();
    let mut body = input.body(frame);
    let (name, bytes) = (body.string()?, body.string()?);
    let script =
        utf8(bytes).inspect_err(|_| backend.pieces.skip(&String::from_utf8_lossy(bytes)))?;
    let count = body.u16()?;
    let (oids, _) = body.bytes(4 * usize::from(count))?.as_chunks::<4>();
    body.end()?;
    if name.is_empty() {
        backend.registry.close_statement(name);
    }
    let text = only_statement(script)?;
    let given = |&oid| Type::from_oid(u32::from_be_bytes(oid)).map_or(Given::Nothing, Given::Type);
    let (given, zone) = (
        Vec::from_iter(oids.iter().map(given)),
        backend.transaction.settings().zone(),
    );
    let plan = match backend.pieces.takes_prepared(text) {
        true => Ok(Plan::of_piece(text)),
        false => {
            backend
                .planner
                .plan(text, &given, zone, Purpose::Prepare, session)
                .await
        }
    };
    let plan = admit(session, plan).map_err(|error| error.locate(script, text))?;

    let fallback = backend
        .transaction
        .settings()
        .describes_untyped_as_text()
        .then_some(Type::Text);
    let decoder = |index: usize| {
        let oid = oids.get(index).map_or(0, |&oid| u32::from_be_bytes(oid));
        match Decoder::for_parameter(oid, plan.parameters.get(index).copied().flatten()) {
            Decoder::Untyped => Decoder::for_parameter(0, fallback),
            typed => typed,
        }
    };
    let statement = Prepared {
        id,
        decoders: (0..oids.len().max(plan.parameters.len()))
            .map(decoder)
            .collect(),
        shape: plan.shape.clone(),
        frozen: false,
        plan,
    };
    backend.registry.add_statement(name, statement)?;
    reply::bare(backend.channel.output(), reply::tag::PARSE_COMPLETE);
    Ok(())
}

/// Drops a Parse that follows an error.
pub fn skip_parse(backend: &mut Backend<'_>, frame: Frame) {
    let mut body = backend.channel.input.body(frame);
    if let Ok(text) = body.string().and_then(|_| body.string()) {
        backend.pieces.skip(&String::from_utf8_lossy(text));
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

pub fn bind(backend: &mut Backend<'_>, frame: Frame) -> Result<()> {
    let (session, input) = backend.channel.session_and_input();
    let mut body = input.body(frame);
    let (name, statement_name) = (body.string()?, body.string()?);
    backend.registry.vacate_portal(name, session)?;
    let spare = backend.registry.take_spare_portal();
    let statement = backend.registry.statement(statement_name)?;
    let mut portal = Portal::new(statement.plan.clone(), statement.shape.clone(), spare);
    portal.frozen = statement.frozen;
    portal.origin.0.extend_from_slice(statement_name);
    portal.origin.1 = Some(statement.id);

    read_formats(&mut body, &mut portal.formats)?;
    let zone = backend.transaction.settings().zone();
    read_parameters(&mut body, &statement.decoders, zone, &mut portal)?;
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
    statement.frozen = true;
    if let Some(shape) = fetched_shape {
        statement.shape = shape;
    }
    let out = backend.channel.output();
    reply::message(out, reply::tag::PARAMETER_DESCRIPTION, |out| {
        out.extend((statement.decoders.len() as u16).to_be_bytes());
        for decoder in &statement.decoders {
            out.extend(decoder.oid().to_be_bytes());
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
    if portal.stage == Stage::Bound && unknown && !portal.frozen && !portal.plan.writes {
        let scope = Scope::Implicit {
            writes: write_is_coming(backend),
        };
        backend.channel.begin_statement();
        start(backend, portal, scope, true).await?;
    }
    if let Some(shape) = shape_of_fetch(&backend.registry, &portal.plan) {
        portal.shape = shape;
    }
    portal.frozen = true;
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
        Action::Command(Command::Piece(text)) => backend.pieces.concerns(text),
        _ if !backend.pieces.is_inside() => true,
        Action::Empty => true,
        Action::Command(Command::Rollback) => {
            let origin = backend.origin(true);
            backend.pieces.abandon(origin)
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

fn read_formats(body: &mut Body<'_>, formats: &mut Vec<Format>) -> Result<()> {
    formats.clear();
    for _ in 0..body.u16()? {
        formats.push(Format::from_code(body.u16()?)?);
    }
    Ok(())
}

fn check_format_count(formats: &[Format], count: usize, items: &str) -> Result<()> {
    if formats.len() > 1 && formats.len() != count {
        let message = format!(
            "bind message has {} formats for {count} {items}",
            formats.len()
        );
        return Err(PgError::protocol(message));
    }
    Ok(())
}

fn read_parameters(
    body: &mut Body<'_>,
    decoders: &[Decoder],
    zone: &Zone,
    portal: &mut Portal,
) -> Result<()> {
    let (given, needed) = (usize::from(body.u16()?), decoders.len());
    if given != needed {
        return Err(PgError::protocol(format!(
            "bind message supplies {given} parameters, but the statement requires {needed}"
        )));
    }
    check_format_count(&portal.formats, given, "parameters")?;
    for (index, decoder) in decoders.iter().enumerate() {
        match body.value()? {
            // Parse may declare parameters that the text never uses.
            _ if index >= portal.plan.parameters.len() => {}
            None => portal.parameters.push(Value::Null),
            Some(bytes) => decoder
                .push(
                    bytes,
                    Format::of_item(&portal.formats, index),
                    zone,
                    &mut portal.parameters,
                )
                .map_err(|error| error.context(format!("parameter ${}", index + 1)))?,
        }
    }
    Ok(())
}
