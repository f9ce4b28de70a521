//! Translates the statements that define things, into definitions that any SQLite can run.
//!
//! The engine itself takes PostgreSQL's forms of `ALTER TABLE`, `DROP` and `TRUNCATE`, so only their names, types and
//! expressions are translated here.

mod alter;
mod column;
mod commands;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod identity;
mod objects;
mod rewrite;
mod table;

use super::Translation;
use super::bind::Binder;
use super::emit::Given;
use crate::definition::{Change, Definition};
use crate::{Code, Kind, Reader, Result, postgres_tokens};
use rewrite::Rewrite;

/// Gives `None` if `sql` is for SQLite as it is.
pub fn translate<'a>(
    binder: &mut Binder<'a>,
    sql: &'a str,
    given: &[Given],
) -> Result<Option<Translation>> {
    let reader = Reader::over(postgres_tokens(sql));
    if !reader.sees(&[
        "CREATE", "ALTER", "DROP", "TRUNCATE", "COMMENT", "VACUUM", "ANALYZE", "REINDEX",
    ]) {
        return Ok(None);
    }
    let mut rewrite = Rewrite::new(binder, sql);
    if let Some(translation) = commands::translate(&mut rewrite, reader.clone())? {
        return Ok(Some(translation));
    }
    let has_parameters = reader.clone().any(|token| token.kind == Kind::Parameter);
    let outcome = match reader.sees(&["CREATE"]) {
        true => Definition::read(sql, reader.clone()).and_then(|definition| match definition {
            Definition::Table(table) if table.query.is_some() => {
                table::from_query(&mut rewrite, &table, given)
            }
            // SQLite refuses these in its own words.
            _ if has_parameters => Ok(()),
            Definition::Table(table) => table::create(&mut rewrite, &table),
            Definition::Index(index) => objects::index(&mut rewrite, &index),
            Definition::View(view) => objects::view(&mut rewrite, &view),
            Definition::Trigger(trigger) => objects::trigger(&mut rewrite, &trigger),
        }),
        false => {
            Change::read(reader.clone()).and_then(|change| alter::change(&mut rewrite, &change))
        }
    };
    match outcome {
        Ok(()) => rewrite.finish(),
        // It may still be SQLite, such as a name in square brackets that looks like a subscript.
        Err(error)
            if error.code() == Code::Syntax
                && !reader
                    .into_iter()
                    .any(|token| token.is_postgres_string() || token.is("::")) =>
        {
            Ok(Some(Translation {
                syntax_error: Some(error),
                ..Translation::of(sql)
            }))
        }
        Err(error) => Err(error),
    }
}
