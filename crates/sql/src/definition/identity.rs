//! Edits to a column that takes the next id.
//!
//! SQLite counts only for an `INTEGER PRIMARY KEY`. A column that loses its key gets the type `bigserial`, which to
//! SQLite is only a name, and counts again when it gets the key back.

use super::draft::{Edits, forbid_null, write_type};
use super::{Span, Table};
use crate::postgres::Type;
use crate::{Error, Result, tokens};

/// The comment by which a stored definition remembers that its ids may not be given by hand.
pub const ALWAYS_IDENTITY: &str = "/* GENERATED ALWAYS AS IDENTITY */";

/// The column with `AUTOINCREMENT`.
pub(super) fn counted_column(table: &Table<'_>) -> Option<usize> {
    table
        .primary_key()
        .filter(|(_, key)| key.autoincrement)
        .and(table.rowid_column())
}

pub(super) fn is_serial(table: &Table<'_>, column: usize) -> bool {
    Type::is_serial(table.declared_type(column))
}

/// Only the exact type `INTEGER` makes a key take the next id. It has 64 bits, so it serves for any integer type.
pub(super) fn set_type(table: &Table<'_>, column: usize, declared: &str) -> Edits {
    let takes_ids = table.rowid_column() == Some(column) || is_serial(table, column);
    match takes_ids && Type::from_declared(declared).is_some_and(Type::is_integer) {
        true => Edits::new(),
        false => drop_identity(table, column, declared),
    }
}

/// Gives a column a type with which it takes no ids.
pub(super) fn drop_identity(table: &Table<'_>, column: usize, declared: &str) -> Edits {
    let mut edits = vec![write_type(table, column, declared)];
    if let Some((key, _)) = table
        .primary_key()
        .filter(|_| table.rowid_column() == Some(column))
    {
        let start = key.span.start;
        let words = tokens(table.text(&key.span)).filter(|word| word.is("AUTOINCREMENT"));
        edits.extend(words.map(|word| (start + word.start..start + word.end(), String::new())));
        edits.extend(forbid_null(table, column));
    }
    edits
}

/// The error for a column that asks for ids, and cannot be an `INTEGER PRIMARY KEY`.
fn identity_needs_key(column: &str) -> Error {
    let condition = "only if it alone is the primary key of a table with rowids";
    Error::unsupported(format!(
        "column \"{column}\" can take the next id {condition}"
    ))
    .with_hint(
        "Make it the PRIMARY KEY, and declare any other key UNIQUE. SQLite has no sequences.",
    )
}

/// The edits that make `column`, which is the whole primary key, an `INTEGER PRIMARY KEY AUTOINCREMENT`.
pub fn add_identity(table: &Table<'_>, column: usize, always: bool) -> Result<Vec<(Span, String)>> {
    let name = &table.columns[column].name.text;
    let key = table.primary_key().filter(|(_, key)| {
        key.terms.len() == 1 && table.is_in_primary_key(column) && !table.without_rowid
    });
    let (constraint, key) = key
        .filter(|(constraint, key)| constraint.column.is_none() || !key.terms[0].descending)
        .ok_or_else(|| identity_needs_key(name))?;
    let mut edits = vec![write_type(table, column, "INTEGER")];
    if always && !table.is_always_identity(column) {
        let end = table.columns[column].name.span.end;
        edits.insert(0, (end..end, format!(" {ALWAYS_IDENTITY}")));
    }
    if !key.autoincrement {
        let text = table.text(&constraint.span);
        let bracket = tokens(text)
            .filter(|token| token.is(")"))
            .last()
            .filter(|_| constraint.column.is_none());
        let place = bracket.map_or(constraint.span.end, |bracket| {
            constraint.span.start + bracket.start
        });
        edits.push((place..place, " AUTOINCREMENT".to_owned()));
    }
    Ok(edits)
}
