//! The simple protocol: a string of statements, which run as one transaction.

use dolerite_node::{TransactionState, Values, sql, yield_now};
use dolerite_sql::statement::Classification;

use super::backend::{Backend, admit};
use super::error::{PgError, Result, utf8};
use super::execute::{Describe, Next, Step, run};
use super::input::Frame;
use super::pieces::Outcome;
use super::plan::Lookahead;
use super::planner::Purpose;
use super::portal::Portal;
use super::reply::{self, tag};

/// A long script lets other clients run after this many statements.
const STATEMENTS_PER_YIELD: usize = 64;

pub async fn query(backend: &mut Backend<'_>, frame: Frame) -> Result<()> {
    let mut body = backend.channel.input.body(frame);
    // The text is copied, since a COPY among the statements reads more input and so overwrites the buffer.
    let bytes = body.string()?;
    let script =
        utf8(bytes).inspect_err(|_| backend.trigger_pieces.skip(&String::from_utf8_lossy(bytes)));
    let script = script?.to_owned();
    body.end()?;
    backend.registry.close_statement(b"");
    backend
        .registry
        .close_portal(b"", backend.channel.session());
    match backend.trigger_pieces.concerns(&script) {
        true => Box::pin(run_piece(backend, &script, Next::EndOfQuery)).await,
        false => run_script(backend, &script, Next::EndOfQuery).await,
    }
}

/// Runs a text that may be a [piece](super::pieces) of a trigger. `end` is what comes after it.
pub async fn run_piece(backend: &mut Backend<'_>, text: &str, end: Next) -> Result<()> {
    match backend.take_piece(text, end != Next::EndOfQuery)? {
        Outcome::Whole => run_script(backend, text, end).await,
        Outcome::Held => {
            reply::bare(backend.channel.output(), tag::EMPTY_QUERY);
            Ok(())
        }
        Outcome::Ignored => {
            reply::complete(
                backend.channel.output(),
                Classification::of(text).tag(),
                None,
            );
            Ok(())
        }
        Outcome::Assembled(script) => {
            let result = run_script(backend, &script, end).await;
            // A position in the whole trigger would mislead, since the client shows it in the last piece.
            result.map_err(PgError::without_position)?;
            let origin = backend.origin(false);
            if origin.is_psql && !origin.is_in_block {
                reply::notice(backend.channel.output(), "the trigger is complete");
            }
            Ok(())
        }
    }
}

async fn run_script(backend: &mut Backend<'_>, script: &str, end: Next) -> Result<()> {
    let mut statements = sql::split_postgres(script).enumerate().peekable();
    if statements.peek().is_none() {
        reply::bare(backend.channel.output(), tag::EMPTY_QUERY);
    }
    // The first later statement that writes or ends the transaction is remembered, so that none is examined twice.
    let mut horizon = (0, Lookahead::Ends);
    while let Some((index, text)) = statements.next() {
        let is_last = statements.peek().is_none();
        if !is_last
            && horizon.0 <= index
            && backend.channel.session().state() == TransactionState::Idle
        {
            let mut later = statements.clone();
            let found = later.find_map(|(index, text)| Some((index, Lookahead::of(text)?)));
            horizon = found.unwrap_or((usize::MAX, Lookahead::Ends));
        }
        let next = match is_last {
            true => end,
            false => Next::Statements {
                writes: horizon.1 == Lookahead::Writes,
            },
        };
        let result = run_text(backend, text, next).await;
        result.map_err(|error| error.locate(script, text))?;
        if backend.channel.is_output_full() {
            backend.channel.flush_and_yield().await?;
        } else if (index + 1) % STATEMENTS_PER_YIELD == 0 {
            yield_now().await;
        }
    }
    Ok(())
}

async fn run_text(backend: &mut Backend<'_>, text: &str, next: Next) -> Result<()> {
    let step = Step {
        describe: Describe::IfRows,
        limit: u64::MAX,
        next,
    };
    let (zone, session) = (
        backend.transaction.settings().zone(),
        backend.channel.session(),
    );
    // Turning the literals into parameters lets texts that differ only in them share a plan.
    let mut parameterized = match backend
        .planner
        .plan_parameterized(text, zone, session)
        .await
    {
        Ok(parameterized) => parameterized,
        Err(error) => return admit(session, Err(error)).map(drop),
    };
    loop {
        let is_parameterized = parameterized.is_some();
        let (plan, literals) = match parameterized.take() {
            Some(parameterized) => parameterized,
            None => (
                backend.plan(text, &[], Purpose::RunNow).await?,
                Values::new(),
            ),
        };
        let result_columns = plan.shape.clone();
        let mut portal = Portal::new(plan, result_columns, backend.registry.take_spare_portal());
        (portal.parameters, portal.is_parameterized) = (literals, is_parameterized);
        let result = run(backend, &mut portal, step).await;
        backend.retire(portal);
        match result {
            // The literals were converted for the old schema, so the text runs as it is.
            Err(error) if is_parameterized && error.is_stale_plan() => {}
            // Error positions refer to the parameterised SQL, so drop them.
            Err(error) if is_parameterized => return Err(error.at(None)),
            result => return result,
        }
    }
}
