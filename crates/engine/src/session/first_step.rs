//! Compiles a statement and takes its first step in SQLite. Nothing here waits for a lock or ends a transaction.

use std::sync::Arc;

use super::block::Block;
use super::borrowed::BorrowedConnection;
use super::client::Client;
use super::cursors::{Cursors, Source};
use super::transaction::Transaction;
use crate::authorizer::Precondition;
use crate::connection::Connection;
use crate::control::Queueing;
use crate::slots::SlotHolder;
use crate::statement_cache::Compiled;
use crate::{Description, Result, SqlThread, Statement, Values, Verb, rebuild, violation};

/// A statement that has taken its first step, and the source of its rows.
pub(super) type Started = (Arc<Description>, Source);

/// Takes a statement's first step, and all the others if it writes. `borrowed` must be
/// [prepared](BorrowedConnection::prepare).
#[inline]
pub(super) fn take(
    statement: &Statement,
    parameters: &Values,
    slot: Option<SlotHolder>,
    client: &Client,
    transaction: &mut Transaction,
    borrowed: &mut BorrowedConnection,
    cursors: &mut Cursors,
) -> Result<Started> {
    if let Some(block) = transaction.block_mut() {
        block.prepare_for(statement, borrowed.connection())?;
    }
    let _starting = SqlThread::start(statement.hash());
    let compiled = compile_and_bind(statement, parameters, client, transaction, borrowed)?;
    let description = compiled.description.clone();
    let queueing = client.queueing(transaction);
    // An interrupt leaves no trace of a query, while it rolls a write's whole transaction back.
    let is_query = statement.verb() == Verb::Select && description.read_only;
    let first_step = match queueing {
        Queueing::Block if is_query => Queueing::Restart,
        queueing => queueing,
    };
    // A cursor must not keep the write lock of a statement that commits when it ends.
    let may_stream = description.read_only && (transaction.is_open() || !transaction.holds_lock());
    let connection = borrowed.connection();
    connection.progress().begin_statement(statement, slot);
    let source = match connection.handle.step_with_slot(&compiled.key, first_step) {
        Ok(true) if may_stream => {
            let has_row = true;
            return Ok((description, Source::Running { compiled, has_row }));
        }
        Ok(true) => cursors
            .spool_write(connection, &compiled, queueing)
            .map(Source::Spooled),
        Ok(false) => Ok(Source::Done),
        Err(error) => Err(error),
    };
    borrowed.retire(compiled);
    let source = source.map_err(|error| match client.names_violations() {
        true => violation::explain(borrowed.connection(), statement, parameters, error),
        false => error,
    });
    Ok((description, source?))
}

#[inline]
fn compile_and_bind(
    statement: &Statement,
    parameters: &Values,
    client: &Client,
    transaction: &mut Transaction,
    borrowed: &mut BorrowedConnection,
) -> Result<Compiled> {
    let input_limit = match transaction.recording() {
        Some(_) => borrowed.database.limits.max_replay_size,
        None => 0,
    };
    let connection = borrowed.connection();
    connection.inputs().begin_statement(input_limit);
    let is_replay = connection.inputs().is_playing();
    connection.check_schema(statement, is_replay)?;
    let compiled = connection.compile(statement)?;
    let mut ready = connection.bind(&compiled, parameters);
    if let Some(precondition) = &compiled.precondition {
        ready = ready.and_then(|()| establish(precondition, client, transaction, connection));
    }
    if let Err(error) = ready {
        connection.recycle(compiled);
        return Err(error);
    }
    Ok(compiled)
}

#[cold]
fn establish(
    precondition: &Precondition,
    client: &Client,
    transaction: &mut Transaction,
    connection: &mut Connection,
) -> Result<()> {
    let may_write = client.may_write(transaction);
    let check = transaction.block_mut().map(Block::orphan_check);
    match precondition {
        // The VFS is about to refuse the statement, with the error that the client should get.
        Precondition::KeepChildRows { table, .. } if table.schema == "main" && !may_write => Ok(()),
        Precondition::KeepChildRows {
            table,
            needs_keys_off,
        } => {
            if table.check_drop(connection, check)? || *needs_keys_off {
                // The next statement gets the session's own setting back.
                connection.set_foreign_keys(false);
            }
            Ok(())
        }
        Precondition::Rebuild(statement) => rebuild::run(connection, statement, check),
        Precondition::FreshTextIndexes => connection.refresh_text_indexes(),
    }
}
