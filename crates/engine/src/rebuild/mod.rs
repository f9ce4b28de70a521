//! The changes to a schema that SQLite has no statement for: most of `ALTER TABLE`, `TRUNCATE`, and `DROP … CASCADE`.
//!
//! Each is a series of SQLite's statements inside a savepoint, so to its session it is one write like any other: it
//! asks for the write lock at its first change, obeys cancels and limits, and can be replayed. Foreign keys are off
//! meanwhile, so that no action fires, and are checked afterwards.

mod alter;
mod drop;
mod schema;
mod table;

use dolerite_sql::definition::Change;

use crate::connection::{Connection, TransactionCommand};
use crate::orphans::OrphanCheck;
use crate::pragmas::{FOREIGN_KEYS, IGNORE_CHECK_CONSTRAINTS};
use crate::{Error, ErrorKind, Result, Statement, Verb};
use schema::Schema;

const SAVEPOINT: &str = "dolerite_rebuild";

/// Who runs a statement.
pub(crate) enum Runner {
    Sqlite,
    /// SQLite gets a statement that we cannot read. If it cannot either, this may be the better error.
    SqliteOr(Error),
    Rebuild,
}

pub(crate) fn runner(connection: &mut Connection, statement: &Statement) -> Result<Runner> {
    if !matches!(statement.verb(), Verb::Alter | Verb::Drop | Verb::Truncate) {
        return Ok(Runner::Sqlite);
    }
    let change = match Change::parse(statement.sql()) {
        Ok(change) => change,
        Err(error) => return Ok(Runner::SqliteOr(error.into())),
    };
    let is_native = match change.plain_drop_of_column() {
        Some((table, column)) => {
            !alter::is_entangled(&mut Schema::new(connection, false), table, column)?
        }
        None => change.is_native(statement.sql()),
    };
    Ok(if is_native {
        Runner::Sqlite
    } else {
        Runner::Rebuild
    })
}

/// Makes the change, or leaves no trace. `check` is the open transaction's, if there is one.
pub(crate) fn run(
    connection: &mut Connection,
    statement: &Statement,
    check: Option<&mut OrphanCheck>,
) -> Result<()> {
    let change = Change::parse(statement.sql())?;
    // SQLite only counts deferred violations, and could never count these down again.
    if connection.handle.has_deferred_violations() {
        let message = "cannot change tables while a deferred foreign key is violated; put the rows right first";
        return Err(Error::new(ErrorKind::ObjectInUse, message));
    }
    let (pragmas, counters) = (connection.pragmas(), connection.handle.counters());
    let is_alone = !connection.handle.in_transaction();
    match is_alone {
        true => connection.run_command(TransactionCommand::Begin)?,
        false => connection.for_each_row(&format!("SAVEPOINT {SAVEPOINT}"), |_| ())?,
    }
    let mut outcome = make_change(connection, statement.sql(), &change, check);
    outcome = outcome.and_then(|()| connection.apply_pragmas(&pragmas));
    outcome = outcome.and_then(|()| match is_alone {
        true => connection.run_command(TransactionCommand::Commit),
        false => connection
            .run_internal(&format!("RELEASE {SAVEPOINT}"))
            .map(|_| ()),
    });
    if outcome.is_err() {
        undo(connection, is_alone);
    }
    connection.handle.set_counters(counters);
    // The position of a mistake is in one of our statements, which the client has not seen.
    outcome.map_err(|error| error.reworded(str::to_owned))
}

fn make_change(
    connection: &mut Connection,
    sql: &str,
    change: &Change<'_>,
    check: Option<&mut OrphanCheck>,
) -> Result<()> {
    let checks_keys = connection.pragma(FOREIGN_KEYS) != 0;
    let mut pragmas = connection.pragmas();
    pragmas.0[FOREIGN_KEYS] = 0;
    pragmas.0[IGNORE_CHECK_CONSTRAINTS] = 0;
    connection.apply_pragmas(&pragmas)?;
    let schema = &mut Schema::new(connection, checks_keys);
    match change {
        Change::AlterTable {
            if_exists,
            table,
            actions,
            ..
        } => alter::alter_table(schema, sql, table, *if_exists, actions),
        Change::RenameIndex {
            if_exists,
            index,
            to,
        } => alter::rename_index(schema, index, *if_exists, &to.text),
        Change::Drop {
            kind,
            if_exists,
            names,
            dependents,
        } => drop::drop_objects(schema, *kind, names, *if_exists, *dependents, check),
        Change::Truncate {
            tables,
            restarts_identity,
            dependents,
        } => drop::truncate(schema, tables, *restarts_identity, *dependents),
    }
}

/// After a cancel or a failed write, SQLite has rolled the whole transaction back already.
fn undo(connection: &mut Connection, is_alone: bool) {
    if !connection.handle.in_transaction() {
        return;
    }
    let undone = match is_alone {
        true => connection.run_command(TransactionCommand::Rollback),
        false => ["ROLLBACK TO", "RELEASE"].iter().try_for_each(|verb| {
            connection
                .run_internal(&format!("{verb} {SAVEPOINT}"))
                .map(|_| ())
        }),
    };
    if undone.is_err() {
        connection.view_mut().forbid_commit();
    }
}
