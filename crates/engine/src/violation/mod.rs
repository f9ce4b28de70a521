//! Says which constraint a statement has broken, for clients that branch on its name.
//!
//! SQLite's message names columns or quotes an expression, and these are looked up in the definitions of the tables
//! that the statement writes. This happens before the transaction ends, since that may take the table away. A field
//! that cannot be told for certain is left out.

mod foreign_key;

use dolerite_sql::definition::{self, Index, Rule};
use serde::{Deserialize, Serialize};

use crate::connection::Connection;
use crate::orphans::Table;
use crate::sql::{quote_name, quote_text, tokens};
use crate::{Advice, Error, ErrorKind, Result, Statement, Values, Verb};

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
    let found = match error.kind() {
        ForeignKeyViolation if statement.verb() == Verb::Release => {
            foreign_key::find_deferred(connection)
        }
        _ if !statement.verb().changes_rows() => return error,
        ForeignKeyViolation => written_tables(connection, statement)
            .and_then(|tables| foreign_key::find(connection, statement, parameters, &tables)),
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
    let Some((_, subject)) = error.message().split_once(" constraint failed: ") else {
        return Ok(None);
    };
    let mut found: Vec<Violation> = Vec::new();
    for table in written_tables(connection, statement)? {
        let name = quote_text(&table.name);
        let condition = format!("tbl_name = {name} COLLATE NOCASE AND type <> 'trigger'");
        let texts = definitions(connection, &table.schema, &condition)?;
        let Some(definition) = (texts.iter()).find_map(|sql| definition::Table::parse(sql).ok())
        else {
            continue;
        };
        let named = |name| Violation {
            constraint: Some(name),
            ..Violation::of(&table)
        };
        if error.kind() == ErrorKind::NotNullViolation {
            let names = definition.columns.iter().map(|column| &*column.name.text);
            let names = names.filter(|name| is_list_of(subject, &table, [*name]));
            found.extend(names.map(|name| Violation {
                column: Some(name.to_owned()),
                ..Violation::of(&table)
            }));
            continue;
        }
        let is_unique = error.kind() == ErrorKind::UniqueViolation;
        let names = definition.constraint_names();
        for (constraint, name) in definition.constraints.iter().zip(names) {
            let is_subject = match (&constraint.rule, &constraint.name) {
                (Rule::PrimaryKey(_) | Rule::Unique(_), _) if is_unique => {
                    let columns = constraint.key_columns();
                    is_list_of(subject, &table, columns.iter().map(|name| &*name.text))
                }
                _ if is_unique => false,
                (Rule::Check(_), Some(name)) => name.text == subject,
                (Rule::Check(expression), None) => is_check(subject, definition.text(expression)),
                _ => false,
            };
            found.extend(name.filter(|_| is_subject).map(named));
        }
        let indexes = texts.iter().filter_map(|sql| Index::parse(sql).ok());
        let indexes = indexes.filter(|index| is_unique && is_index(subject, &table, index));
        found.extend(indexes.map(|index| named(index.header.name.name.text.to_string())));
    }
    // Several constraints can give one message, such as two partial indexes on the same column.
    Ok(match &found[..] {
        [_] => found.pop(),
        [first, rest @ ..]
            if (rest.iter()).all(|it| (&it.schema, &it.table) == (&first.schema, &first.table)) =>
        {
            Some(Violation {
                constraint: None,
                ..first.clone()
            })
        }
        _ => None,
    })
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
fn is_index(subject: &str, table: &Table, index: &Index<'_>) -> bool {
    let columns = (index.terms.iter()).map(|term| Some(&*term.column.as_ref()?.text));
    index.unique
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
        Some(first) => first.unquoted() == subject,
        None => (tokens(subject).map(|token| token.text)).eq(tokens(expression).map(|it| it.text)),
    }
}
