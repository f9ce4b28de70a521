//! Turns the PostgreSQL spellings that drivers and tools send by themselves into SQLite's.
//!
//! The dialect stays SQLite's. Apart from numbering `$n` as clients mean it, a rewrite applies only
//! to text that SQLite would refuse, and everything else passes byte for byte. Each rewrite is
//! listed in `docs/postgres-dialect.md`.

mod cast;
mod commands;
mod expressions;
mod functions;
mod grammar;
mod output;

use dolerite_node::sql::{Kind, tokens};

use super::error::PgError;
use super::typing::{LARGEST_INFERRED, PgType};
use expressions::Purpose;

pub use output::{SERIES_MARK, marked_type};

/// The schema that holds a database's tables.
pub const SCHEMA: &str = "main";

/// What the session's information functions return.
pub struct Context<'a> {
    pub database: &'a str,
    pub user: &'a str,
}

#[derive(Clone, Debug, Default)]
pub struct Rewritten {
    /// Nearly always one. Several are to be run as one batch.
    pub statements: Vec<String>,
    /// The command tag, when the statements' own would mislead.
    pub tag: Option<&'static str>,
    /// The statement with each cast as a call of a mark, such as `"::date"(x)`. Most casts leave no
    /// trace in what runs, so types are inferred from this text.
    pub(super) marked: Option<String>,
    /// Each `$n::type`, by `n`. These hold even for a statement whose types cannot be inferred.
    pub(super) parameter_casts: Vec<(usize, PgType)>,
}

/// Rewrites one statement.
pub fn rewrite(sql: &str, context: &Context<'_>) -> Result<Rewritten, PgError> {
    if let Some(command) = commands::rewrite(sql) {
        return Ok(command);
    }
    let (numbered, is_plain) = number_parameters(commands::without_fill_factor(sql));
    if is_plain {
        return Ok(Rewritten {
            statements: vec![numbered],
            ..Rewritten::default()
        });
    }
    let runnable = expressions::rewrite(&numbered, context, Purpose::Running)?;
    let marked = if runnable.sql != numbered && numbered.len() <= LARGEST_INFERRED {
        Some(expressions::rewrite(&numbered, context, Purpose::Typing)?.sql)
    } else {
        None
    };
    Ok(Rewritten {
        statements: vec![runnable.sql],
        tag: None,
        marked,
        parameter_casts: runnable.parameter_casts,
    })
}

/// Writes `$n` as `?n`, and says whether that was all there could be to do. To SQLite `$n` is a
/// name, numbered where it first appears, so `$2, $1` would swap two values.
fn number_parameters(sql: &str) -> (String, bool) {
    if commands::creates_virtual_table(sql) {
        // A module's arguments are free text.
        return (sql.to_owned(), true);
    }
    let mut numbered = String::with_capacity(sql.len());
    let mut is_plain = true;
    for token in tokens(sql) {
        match (token.kind, token.text.as_bytes()) {
            (Kind::Parameter, [b'$', digits @ ..]) if digits.iter().all(u8::is_ascii_digit) => {
                numbered.push_str(&sql[numbered.len()..token.start]);
                numbered.push('?');
            }
            (Kind::Symbol, b":") => is_plain = false,
            (Kind::Word, _) if functions::may_be_one(&token) => is_plain = false,
            _ => {}
        }
    }
    numbered.push_str(&sql[numbered.len()..]);
    (numbered, is_plain)
}

#[cfg(test)]
mod tests;
