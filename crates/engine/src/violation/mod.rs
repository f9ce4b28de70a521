//! Says which constraint a statement has broken, for clients that branch on its name.
//!
//! SQLite's message names columns or quotes an expression, and these are looked up in the definitions of the tables
//! that the statement writes. This happens before the transaction ends, since that may take the table away. A field
//! that cannot be told for certain is left out.

mod foreign_key;

use std::collections::BTreeSet;

use dolerite_sql::definition::{self, Constraint, Definition, Index, Rule};
use serde::{Deserialize, Serialize};

use crate::connection::Connection;
use crate::orphans::Table;
use crate::sql::{quote_name, quote_text, tokens};
use crate::{Advice, Error, ErrorKind, Result, Statement, Values, Verb};

/// A statement that has run for more progress checks than this is not run again, since other writers wait meanwhile.
/// That is five million of SQLite's instructions.
const MAX_REPEATED_CHECKS: u32 = 50_000;

/// The constraint that an error is about.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Violation {
    pub schema: String,
    /// For a foreign key, this is the table that refers to the other.
    pub table: String,
    pub column: Option<String>,
    pub constraint: Option<String>,
    /// A sentence that shows the values at fault.
    pub detail: Option<String>,
}

impl Violation {
    fn of(table: &Table) -> Self {
        Self {
            schema: table.schema.clone(),
            table: table.name.clone(),
            ..Self::default()
        }
    }

    fn named(table: &Table, constraint: &str) -> Self {
        Self {
            constraint: Some(constraint.to_owned()),
            ..Self::of(table)
        }
    }
}

/// Adds what can be found out to the error of `statement`, which SQLite has just undone.
#[cold]
pub(crate) fn explain(
    connection: &mut Connection,
    statement: &Statement,
    parameters: &Values,
    error: Error,
) -> Error {
    use ErrorKind::*;
    let is_long = connection.progress().checks_of_statement() > MAX_REPEATED_CHECKS;
    let found = match error.kind() {
        ForeignKeyViolation if statement.verb() == Verb::Release => {
            foreign_key::find_deferred(connection)
        }
        UniqueViolation if statement.verb() == Verb::Create && !connection.has_had_temp_objects => {
            Ok(Index::parse(statement.sql()).ok().map(|index| {
                let (schema, name) = ("main".to_owned(), index.table.name.text.to_string());
                Violation::named(&Table { schema, name }, &index.header.name.name.text)
            }))
        }
        _ if !statement.verb().changes_rows() => return error,
        ForeignKeyViolation => written_tables(connection, statement).and_then(|tables| {
            let may_repeat = !is_long && !may_roll_back(connection, statement, &tables)?;
            foreign_key::find(
                connection,
                may_repeat.then_some(statement),
                parameters,
                &tables,
            )
        }),
        UniqueViolation | NotNullViolation | CheckViolation => {
            find_by_message(connection, statement, &error)
        }
        _ => return error,
    };
    with_finding(error, found)
}

/// Adds what can be found out to the error of a commit, whose transaction is still open.
#[cold]
pub(crate) fn explain_commit(connection: &mut Connection, error: Error) -> Error {
    if error.kind() != ErrorKind::ForeignKeyViolation {
        return error;
    }
    with_finding(error, foreign_key::find_deferred(connection))
}

/// Names the constraint of a table's new `definition` that its rows do not meet. `new_key` is the position of the only
/// foreign key that can be at fault.
pub(crate) fn explain_change(
    error: Error,
    table: &Table,
    definition: &definition::Table<'_>,
    new_key: Option<usize>,
) -> Error {
    let found = match new_key.filter(|_| error.kind() == ErrorKind::ForeignKeyViolation) {
        Some(key) => {
            (definition.constraint_names()[key].as_ref()).map(|name| Violation::named(table, name))
        }
        None => common_part(matches(&error, table, definition)),
    };
    with_finding(error, Ok(found))
}

fn with_finding(error: Error, found: Result<Option<Violation>>) -> Error {
    match found {
        Ok(Some(violation)) => error.with_violation(violation),
        // A cancel or a timeout may have rolled the whole transaction back, which the client has to learn.
        Err(interruption) if interruption.advice() != Advice::Fix => interruption,
        _ => error,
    }
}

/// The tables that `statement` may write, with those of its triggers and of its foreign keys' actions.
fn written_tables(connection: &mut Connection, statement: &Statement) -> Result<Vec<Table>> {
    let handle = &mut connection.handle;
    handle.context_mut().authorizer.written = Some(Vec::new());
    let prepared = handle.prepare(statement.sql(), false);
    let written = handle.context_mut().authorizer.written.take();
    handle.finalize(prepared?.0);
    Ok(written.unwrap_or_default())
}

/// Whether a second run could end the open transaction. With its keys deferred the statement gets further than it
/// did, perhaps to an `OR ROLLBACK`, an `ON CONFLICT ROLLBACK` or a `RAISE(ROLLBACK, …)`.
fn may_roll_back(
    connection: &mut Connection,
    statement: &Statement,
    written: &[Table],
) -> Result<bool> {
    if !connection.handle.in_transaction() {
        return Ok(false);
    }
    let names = Vec::from_iter(written.iter().map(|table| quote_text(&table.name))).join(", ");
    let condition =
        format!("tbl_name COLLATE NOCASE IN ({names}) AND instr(upper(sql), 'ROLLBACK')");
    let mut schemas = BTreeSet::from_iter(written.iter().map(|table| &*table.schema));
    // A temporary trigger can be on a table of any schema.
    schemas.extend(connection.has_had_temp_objects.then_some("temp"));
    let mut texts = vec![statement.sql().to_owned()];
    for schema in schemas {
        texts.extend(definitions(connection, schema, &condition)?);
    }
    Ok((texts.iter()).any(|sql| tokens(sql).any(|token| token.is("ROLLBACK"))))
}

/// The text of each definition in `schema` that meets `condition`.
fn definitions(connection: &mut Connection, schema: &str, condition: &str) -> Result<Vec<String>> {
    let schema = quote_name(schema);
    let sql = format!("SELECT sql FROM {schema}.sqlite_schema WHERE {condition} AND sql NOT NULL");
    let mut texts = Vec::new();
    connection.for_each_row(&sql, |row| texts.push(row.text(0)))?;
    Ok(texts)
}

fn find_by_message(
    connection: &mut Connection,
    statement: &Statement,
    error: &Error,
) -> Result<Option<Violation>> {
    let mut found = Vec::new();
    for table in written_tables(connection, statement)? {
        let name = quote_text(&table.name);
        let condition = format!("tbl_name = {name} COLLATE NOCASE AND type <> 'trigger'");
        for sql in definitions(connection, &table.schema, &condition)? {
            match Definition::parse(&sql)? {
                Definition::Table(definition) => found.extend(matches(error, &table, &definition)),
                Definition::Index(index) if is_index(error, &table, &index) => {
                    found.push(Violation::named(&table, &index.header.name.name.text));
                }
                _ => {}
            }
        }
    }
    Ok(common_part(found))
}

/// What SQLite's message says has failed.
fn subject(error: &Error) -> &str {
    let parts = error.message().split_once(" constraint failed: ");
    parts.map_or("", |(_, subject)| subject)
}

/// The constraints of a table that would give `error`.
fn matches(error: &Error, table: &Table, definition: &definition::Table<'_>) -> Vec<Violation> {
    let subject = subject(error);
    if error.kind() == ErrorKind::NotNullViolation {
        let names = definition.columns.iter().map(|column| &*column.name.text);
        let names = names.filter(|name| is_list_of(subject, table, [*name]));
        return Vec::from_iter(names.map(|name| Violation {
            column: Some(name.to_owned()),
            ..Violation::of(table)
        }));
    }
    let is_subject = |constraint: &Constraint<'_>| match (error.kind(), &constraint.rule) {
        (ErrorKind::UniqueViolation, Rule::PrimaryKey(_) | Rule::Unique(_)) => {
            let columns = constraint.key_columns();
            is_list_of(subject, table, columns.iter().map(|name| &*name.text))
        }
        (ErrorKind::CheckViolation, Rule::Check(expression)) => match &constraint.name {
            Some(name) => name.text == subject,
            None => is_check(subject, definition.text(expression)),
        },
        _ => false,
    };
    let named = (definition.constraints.iter()).zip(definition.constraint_names());
    let names = named.filter_map(|(constraint, name)| name.filter(|_| is_subject(constraint)));
    names.map(|name| Violation::named(table, &name)).collect()
}

/// Several constraints can give one message, such as two partial indexes on the same column.
fn common_part(mut found: Vec<Violation>) -> Option<Violation> {
    let mut last = found.pop()?;
    last.constraint.take_if(|_| !found.is_empty());
    let is_alike = |other: &Violation| (&other.schema, &other.table) == (&last.schema, &last.table);
    found.iter().all(is_alike).then_some(last)
}

/// Whether `subject` is how SQLite's message lists these columns.
fn is_list_of<'a>(
    subject: &str,
    table: &Table,
    columns: impl IntoIterator<Item = &'a str>,
) -> bool {
    let qualified = (columns.into_iter()).map(|column| format!("{}.{column}", table.name));
    subject.eq_ignore_ascii_case(&Vec::from_iter(qualified).join(", "))
}

/// SQLite lists an index's columns, and gives its name only if it has an expression.
fn is_index(error: &Error, table: &Table, index: &Index<'_>) -> bool {
    let columns = (index.terms.iter()).map(|term| Some(&*term.column.as_ref()?.text));
    let subject = subject(error);
    index.unique
        && error.kind() == ErrorKind::UniqueViolation
        && match columns.collect::<Option<Vec<_>>>() {
            Some(columns) => is_list_of(subject, table, columns),
            None => subject == format!("index {}", quote_text(&index.header.name.name.text)),
        }
}

/// SQLite calls a check without a name by its text. If that starts with a quote, it keeps only what is quoted.
fn is_check(subject: &str, expression: &str) -> bool {
    let quoted = tokens(expression)
        .next()
        .filter(|first| first.text.starts_with(['"', '\'', '`', '[']));
    match quoted {
        Some(first) if first.unquoted() == subject => true,
        _ => (tokens(subject).map(|token| token.text)).eq(tokens(expression).map(|it| it.text)),
    }
}
