//! The PostgreSQL functions that clients call by themselves, as SQLite text.

use dolerite_node::sql::{Token, quote_name, quote_text};

use super::{Context, SCHEMA};
use crate::postgres::settings::server_version;
use crate::postgres::typing::PgType;

/// Those that PostgreSQL lets one call without brackets.
pub const KEYWORDS: [&str; 4] = [
    "current_catalog",
    "current_schema",
    "current_user",
    "session_user",
];

const OTHER_WORDS: [&str; 6] = [
    "current_database",
    "generate_series",
    "now",
    "pg_advisory_unlock_all",
    "pg_catalog",
    "version",
];

/// Whether a statement with this word in it needs a closer look.
pub fn may_be_one(word: &Token<'_>) -> bool {
    word.is_any(&KEYWORDS) || word.is_any(&OTHER_WORDS)
}

/// What a call of `name` with no arguments becomes, and its type. A definition outlives the session
/// that made it, so it gets no value that belongs to the session.
pub fn call(name: &str, context: &Context<'_>, in_definition: bool) -> Option<(String, PgType)> {
    let text = match name {
        "now" => return Some(("CURRENT_TIMESTAMP".to_owned(), PgType::TimestampTz)),
        _ if in_definition => return None,
        "current_catalog" | "current_database" => context.database,
        "current_schema" => SCHEMA,
        "current_user" | "session_user" => context.user,
        "pg_advisory_unlock_all" => "",
        "version" => &format!("PostgreSQL {}", server_version()),
        _ => return None,
    };
    Some((quote_text(text), PgType::Text))
}

/// `generate_series(…)` as a table is this, then its bracketed arguments, then `series_end`.
pub const SERIES_START: &str = "(WITH RECURSIVE series_bounds(n, stop, step) AS (VALUES ";

pub fn series_end(column: &str) -> String {
    let within =
        |n| format!("CASE WHEN step > 0 THEN {n} <= stop WHEN step < 0 THEN {n} >= stop END");
    // Adding 0 makes numbers of the bounds: every number is less than a text, so none would stop.
    format!(
        "), series_values(n, stop, step) AS (\
         SELECT * FROM (SELECT n + 0 AS n, stop + 0 AS stop, step + 0 AS step FROM series_bounds) WHERE {} \
         UNION ALL SELECT n + step, stop, step FROM series_values WHERE {}) \
         SELECT n AS {} FROM series_values)",
        within("n"),
        within("n + step"),
        quote_name(column),
    )
}
