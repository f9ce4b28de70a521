//! Comparisons of booleans, UUIDs and `bytea`, which must find a stored value however it is spelled.
//!
//! A column is looked up under each spelling, so that its index is used. Any other stored value is respelled.

use super::functions::spelling_count;
use crate::postgres::Type;
use crate::postgres::emit::{Emitter, Indexed, Typed};
use crate::postgres::rules::{Coercion, Comparison, Outcome, Test, coerce};
use crate::postgres::time::rules::can_repeat;
use crate::quote_name;
use crate::syntax::Operator::*;
use crate::syntax::Span;

/// SQL for the usual spelling of a value that may have another.
pub fn canonical(emitter: &Emitter<'_>, value: &Typed) -> Option<String> {
    let kind = value
        .foreign()
        .filter(|_| value.is_stored && !emitter.is_stored())?;
    let sql = || emitter.sql(value);
    match kind {
        Type::Bool if is_taken_as_stored(value) => Some(format!("pg_bool_in_index({})", sql())),
        Type::Bool => Some(format!("pg_bool({})", sql())),
        Type::Uuid => Some(format!("pg_uuid({})", sql())),
        Type::Bytea => Some(format!("CAST({} AS BLOB)", sql())),
        _ => None,
    }
}

pub fn make_canonical(emitter: &mut Emitter<'_>, value: &Typed) {
    if let Some(sql) = canonical(emitter, value) {
        emitter.edit(value.span, sql);
    }
}

/// Whether the value is a boolean column that a partial index tests. SQLite uses that index only for a condition that
/// is written as the index's is, and the index lacks a row that holds `'true'`. So the condition stays, and such a
/// text is never shown as a boolean.
pub fn is_taken_as_stored(value: &Typed) -> bool {
    value.foreign() == Some(Type::Bool)
        && value
            .column()
            .is_some_and(|column| column.is_in_index_condition)
}

pub fn compare(emitter: &mut Emitter<'_>, comparison: &Comparison) -> Outcome {
    let mut values = Vec::from_iter(
        [&comparison.subject]
            .into_iter()
            .chain(&comparison.operands)
            .cloned(),
    );
    let Some(kind @ (Type::Bool | Type::Uuid | Type::Bytea)) =
        values.iter().find_map(Typed::foreign)
    else {
        return Ok(None);
    };
    let is_kind = |value: &Typed| {
        value
            .kind()
            .is_some_and(|own| own == kind || kind == Type::Bool && own.is_number())
    };
    let is_convertible = |value: &Typed| value.kind().is_none_or(Type::is_text);
    if emitter.is_stored()
        || !values
            .iter()
            .all(|value| is_kind(value) || is_convertible(value))
    {
        return Ok(None);
    }
    let answer = Some(Typed::native(
        comparison.span.unwrap_or_default(),
        Type::Bool,
    ));
    values.truncate(if let Test::InQuery(_) = comparison.test {
        1
    } else {
        usize::MAX
    });
    for value in values
        .iter_mut()
        .filter(|value| is_convertible(value) && !value.is_null())
    {
        *value = coerce(emitter, value, kind, Coercion::Implicit)?;
    }
    let is_null_test = matches!(&values[..], [_, only] if only.is_null());
    if is_null_test || look_up(emitter, comparison, &values, kind) {
        return Ok(answer);
    }
    let bound = index_bound(emitter, comparison, &values);
    for value in values.iter().filter(|value| !is_taken_as_stored(value)) {
        make_canonical(emitter, value);
    }
    if let Some((span, bound)) = comparison.span.zip(bound) {
        emitter.edit(span, format!("({bound} AND {})", emitter.text(span)));
    }
    Ok(answer)
}

fn is_indexed(value: &Typed) -> bool {
    let is_indexed = value
        .column()
        .is_some_and(|column| column.indexed != Indexed::No);
    is_indexed && value.foreign().is_some() && !is_taken_as_stored(value)
}

fn has_index(value: &Typed) -> bool {
    is_indexed(value) && !value.is_from_query
}

fn is_reference(value: &Typed) -> bool {
    value.column().is_some_and(|column| column.is_foreign_key)
}

pub fn is_stored_uuid(value: &Typed) -> bool {
    value.is_stored && value.foreign() == Some(Type::Uuid)
}

/// Whether a join of two UUIDs must mind their spellings, and cannot count on an index on each side.
fn needs_help(own: &Typed, other: &Typed) -> bool {
    let both = [own, other];
    is_stored_uuid(own)
        && other.foreign() == Some(Type::Uuid)
        && other.has_columns
        && !both.into_iter().any(is_reference)
        && !both.into_iter().all(has_index)
}

/// A join's only condition, if `own`, a column of the table being joined, has the only index.
pub fn join_by_index(emitter: &mut Emitter<'_>, own: &Typed, other: &Typed) -> Option<String> {
    (needs_help(own, other) && has_index(own)).then(|| equals(emitter, own, other, Type::Uuid))
}

/// The usual spellings of both sides of a join's only condition, where `own` is a column of `table`.
pub fn join_keys(
    emitter: &Emitter<'_>,
    own: &Typed,
    other: &Typed,
    table: &str,
) -> Option<(String, String)> {
    let key = |value| canonical(emitter, value).unwrap_or_else(|| emitter.operand(value));
    (needs_help(own, other) && can_repeat(table)).then(|| (key(own), key(other)))
}

/// Writes an equality so that an index can answer it. Returns whether the comparison is then complete.
fn look_up(
    emitter: &mut Emitter<'_>,
    comparison: &Comparison,
    values: &[Typed],
    kind: Type,
) -> bool {
    let Some(span) = comparison.span.filter(|_| !comparison.is_negated) else {
        return false;
    };
    let is_column = |value: &Typed| value.column().is_some() && value.foreign().is_some();
    let sql = match (comparison.test, values) {
        (Test::Operator(Equal), [one, other]) if is_column(one) && is_column(other) => {
            let searched = [(one, other), (other, one)]
                .into_iter()
                .filter(|(own, _)| own.is_searched);
            let has_index = |value: &Typed| is_indexed(value) && !value.is_from_query;
            let is_reference =
                |value: &Typed| value.column().is_some_and(|column| column.is_foreign_key);
            if kind == Type::Bool || searched.clone().count() == 0 {
                return false;
            }
            // A foreign key has its parent's spelling. And SQLite makes a missing index for a join only on a plain
            // equality, without which the join would take quadratic time.
            if values.iter().any(is_reference) || !searched.clone().all(|(own, _)| has_index(own)) {
                return true;
            }
            Vec::from_iter(searched.map(|(own, other)| equals(emitter, own, other, kind)))
                .join(" AND ")
        }
        (Test::Operator(Equal), [column, value] | [value, column])
            if is_indexed(column)
                || kind != Type::Bool && is_column(column) && !value.has_columns =>
        {
            equals(emitter, column, value, kind)
        }
        (Test::InList, [column, list @ ..])
            if is_indexed(column)
                && !list.is_empty()
                && list.iter().all(|value| !value.has_columns) =>
        {
            let rows = Vec::from_iter(list.iter().map(|value| emitter.operand(value)));
            is_among(
                emitter,
                column,
                &format!("VALUES {}", rows.join(", ")),
                kind,
            )
        }
        (Test::InQuery(query), [column]) if is_indexed(column) && query != Span::default() => {
            is_among(emitter, column, &emitter.text(query), kind)
        }
        _ => return false,
    };
    emitter.edit(span, format!("({sql})"));
    true
}

fn equals(emitter: &mut Emitter<'_>, column: &Typed, value: &Typed, kind: Type) -> String {
    let sql = emitter.sql(value);
    // A subquery must run only once, since it may choose its row at random.
    if sql.to_ascii_lowercase().contains("select") {
        return is_among(emitter, column, &format!("SELECT {sql}"), kind);
    }
    let spelling = |number| format!("pg_spelling({sql}, {}, {number})", kind.code());
    let spellings = Vec::from_iter((0..spelling_count(kind)).map(spelling));
    format!("{} IN ({})", emitter.sql(column), spellings.join(", "))
}

/// The test that `subject` is in `query`, whose result is `column`, if an index can answer it.
pub fn in_query(
    emitter: &mut Emitter<'_>,
    subject: &Typed,
    query: &str,
    column: &Typed,
) -> Option<String> {
    let kind = subject
        .foreign()
        .filter(|kind| matches!(kind, Type::Bool | Type::Uuid | Type::Bytea))?;
    (is_indexed(subject) && column.kind() == Some(kind) && !emitter.is_stored())
        .then(|| is_among(emitter, subject, query, kind))
}

/// The test that `column` is some spelling of a row of `query`.
fn is_among(emitter: &mut Emitter<'_>, column: &Typed, query: &str, kind: Type) -> String {
    let numbers = Vec::from_iter((0..spelling_count(kind)).map(|number| format!("({number})")));
    let (column, code, rows) = (emitter.sql(column), kind.code(), emitter.new_name());
    format!(
        "{column} IN (WITH {rows} (value) AS MATERIALIZED ({query}) \
         SELECT pg_spelling(value, {code}, column1) FROM {rows}, (VALUES {}))",
        numbers.join(", ")
    )
}

/// A condition that lets an index skip the UUIDs on the wrong side of a constant, as paging by key needs.
fn index_bound(emitter: &Emitter<'_>, comparison: &Comparison, values: &[Typed]) -> Option<String> {
    let (Test::Operator(operator), [subject, bound]) = (comparison.test, values) else {
        return None;
    };
    let (own, bound) = (
        emitter.sql(subject),
        Some(emitter.operand(bound)).filter(|sql| !bound.has_columns && can_repeat(sql))?,
    );
    let column = subject
        .column()
        .filter(|_| is_stored_uuid(subject) && is_indexed(subject))?;
    let can_probe = has_index(subject) && column.indexed == Indexed::First;
    let (name, table) = (
        quote_name(&column.name),
        format!(
            "{}.{}",
            quote_name(&column.database),
            quote_name(&column.table)
        ),
    );
    // Upper case sorts first, then lower case, then text without hyphens, and then blobs.
    Some(match operator {
        Greater | GreaterOrEqual if can_probe => {
            let digits = format!("substr({bound}, 1, 36 - length(ltrim({bound}, '-0123456789')))");
            let capitals = format!(
                "SELECT 1 FROM {table} WHERE {name} >= upper({bound}) AND {name} < {digits} || 'G'"
            );
            format!("{own} >= iif(EXISTS ({capitals}), upper({bound}), {bound})")
        }
        Greater | GreaterOrEqual => format!("{own} >= upper({bound})"),
        // The letter keeps a text of digits from being taken for a number.
        Less | LessOrEqual if can_probe => format!(
            "{own} <= iif(typeof((SELECT max({name}) FROM {table})) = 'blob', unhex({bound}, '-'), replace({bound}, '-', '') || 'z')"
        ),
        _ => return None,
    })
}
