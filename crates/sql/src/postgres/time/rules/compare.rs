//! Comparisons of dates, times and intervals.
//!
//! A computed value has one spelling, which SQLite compares rightly as text. A stored one may have any, so it is
//! compared by its key, and `search.rs` adds what lets an index find it.

use super::operand::{as_type, is_sqlites_clock, temporal};
use super::plain;
use super::search::{self, Search};
use crate::Result;
use crate::postgres::Type;
use crate::postgres::emit::{Emitter, Typed, common_type};
use crate::postgres::rules::{Comparison, Outcome, Test, undefined_operator};
use crate::syntax::{Operator, Span};

/// The SQL of an integer by which `value` compares with others as a `common`.
pub fn key(emitter: &Emitter<'_>, value: &Typed, common: Type) -> String {
    key_of(
        emitter,
        &emitter.sql(value),
        temporal(value).unwrap_or(common),
        common,
    )
}

pub fn key_of(emitter: &Emitter<'_>, sql: &str, kind: Type, common: Type) -> String {
    match is_local(emitter, kind, common) {
        true => format!(
            "pg_time_key({sql}, {}, {})",
            kind.code(),
            emitter.zone_literal()
        ),
        false => format!("pg_time_key({sql}, {})", kind.code()),
    }
}

/// Whether a `kind` must be read on the session's clocks to be compared as a `common`.
pub fn is_local(emitter: &Emitter<'_>, kind: Type, common: Type) -> bool {
    common == Type::TimestampTz && kind != common && !emitter.zone().is_utc()
}

pub fn canonical(emitter: &Emitter<'_>, value: &Typed) -> Outcome<String> {
    let Some(kind) = temporal(value) else {
        return Ok(None);
    };
    if emitter.is_stored() {
        if kind == Type::Interval {
            emitter.require_direct(value.span)?;
        }
        let sql = plain::canonical(emitter, value, kind).filter(|_| plain::is_in_query(emitter));
        return Ok(sql.map(|sql| plain::labelled(emitter, sql, kind)));
    }
    let normal = || format!("pg_time_normal({}, {})", emitter.sql(value), kind.code());
    Ok(match kind {
        // `1 day` and `24:00:00` are equal, but each keeps its form.
        Type::Interval => Some(format!("({} COLLATE pg_interval)", normal())),
        _ => value.is_stored.then(normal),
    })
}

fn all(comparison: &Comparison) -> impl Iterator<Item = &Typed> + Clone {
    std::iter::once(&comparison.subject).chain(&comparison.operands)
}

/// The type in which the values are compared, if any of them is of this family.
fn common(emitter: &Emitter<'_>, comparison: &Comparison) -> Outcome<Type> {
    let Some(first) = all(comparison).find(|value| temporal(value).is_some()) else {
        return Ok(None);
    };
    all(comparison).try_fold(temporal(first), |common, value| {
        Ok(match (common, value.kind()) {
            (Some(Type::Date), _) if is_sqlites_clock(emitter, value) => Some(Type::Timestamp),
            (Some(Type::Time | Type::Interval), Some(kind @ (Type::Time | Type::Interval))) if common != Some(kind) => {
                Some(Type::Interval)
            }
            (Some(common), Some(kind)) if !kind.is_text() => Some(common_type(common, kind).ok_or_else(|| {
                let operator = if let Test::Operator(operator) = comparison.test { operator } else { Operator::Equal };
                let error = undefined_operator(value.span, first, operator.spelling(), value);
                match kind.is_number() {
                    true => error.with_hint("If the column holds numbers, cast it, as in at::bigint. If not, use to_timestamp()."),
                    false => error,
                }
            })?),
            _ => common,
        })
    })
}

pub fn compare(emitter: &mut Emitter<'_>, comparison: &Comparison) -> Outcome {
    let Some(common) = common(emitter, comparison)? else {
        return Ok(None);
    };
    let is_query = matches!(comparison.test, Test::InQuery(_));
    let mut values = Vec::from_iter(all(comparison).cloned());
    for value in values
        .iter_mut()
        .take(if is_query { 1 } else { usize::MAX })
    {
        if temporal(value).is_none() {
            *value = as_type(emitter, value, common)?;
        }
    }
    let is_as_text = |value: &Typed| temporal(value) == Some(common) && !value.is_stored;
    let whole = Typed::native(comparison.span.unwrap_or_default(), Type::Bool);
    match (comparison.span, comparison.test) {
        _ if common != Type::Interval && values.iter().all(is_as_text) => {}
        _ if emitter.is_stored() => plain::compare(emitter, comparison, &values, common)?,
        (Some(span), Test::InQuery(query)) if query != Span::default() => {
            let member = temporal(&values[1]).unwrap_or(common);
            let found = search::is_among(emitter, &values[0], &emitter.text(query), member);
            emitter.edit(
                span,
                if comparison.is_negated {
                    format!("(NOT {found})")
                } else {
                    found
                },
            );
        }
        (_, Test::InQuery(_)) => {
            if temporal(&values[1]) != Some(common) || values[1].is_stored {
                return Err(undefined_operator(
                    values[0].span,
                    &values[0],
                    "=",
                    &values[1],
                ));
            }
            let subject = as_type(emitter, &values[0], common)?;
            canonical(emitter, &subject)?
                .into_iter()
                .for_each(|sql| emitter.edit(subject.span, sql));
        }
        (Some(span), Test::InList)
            if !comparison.is_negated && search::can_look_up(&values[0], &values[1..]) =>
        {
            let rows = values[1..].iter().map(|item| {
                let item = as_type(emitter, item, common)?;
                Ok(format!("({})", emitter.sql(&item)))
            });
            let rows = rows.collect::<Result<Vec<_>>>()?.join(", ");
            let found = search::is_among(emitter, &values[0], &format!("VALUES {rows}"), common);
            emitter.edit(span, found);
        }
        (span, _) => {
            let ranges = span.and_then(|_| ranges(emitter, comparison, &values, common));
            // `nullif` gives its first operand as its result, and SQLite can index a computed column for a join.
            let is_computed_column = |value: &Typed| is_as_text(value) && value.has_columns;
            let keeps_value = comparison.test == Test::Operator(Operator::Equal)
                && (span.is_none() || values.iter().any(is_computed_column));
            for value in &values {
                let sql = match keeps_value {
                    true => as_type(emitter, value, common)
                        .and_then(|value| canonical(emitter, &value))?,
                    false => Some(key(emitter, value, common)),
                };
                sql.into_iter()
                    .for_each(|sql| emitter.edit(value.span, sql));
            }
            if let Some((span, ranges)) = span.zip(ranges) {
                emitter.edit(span, format!("({ranges} AND {})", emitter.text(span)));
            }
        }
    }
    Ok(Some(whole))
}

/// For a column of a comparison of rows, the range that the comparison implies.
pub fn implied(emitter: &Emitter<'_>, comparison: &Comparison) -> Option<String> {
    let values = Vec::from_iter(all(comparison).cloned());
    let common = common(emitter, comparison).ok()??;
    let is_ready = !emitter.is_stored() && values.iter().all(|value| temporal(value).is_some());
    is_ready.then(|| ranges(emitter, comparison, &values, common))?
}

/// The conditions on raw text that hold wherever the comparison does, for each side that has an index.
fn ranges(
    emitter: &Emitter<'_>,
    comparison: &Comparison,
    values: &[Typed],
    common: Type,
) -> Option<String> {
    use Operator::*;
    let pairs = match (comparison.test, values) {
        _ if comparison.is_negated => return None,
        (Test::Operator(operator), [left, right]) => vec![(left, operator, right)],
        (Test::Between, [subject, low, high]) => {
            vec![(subject, GreaterOrEqual, low), (subject, LessOrEqual, high)]
        }
        _ => return None,
    };
    let mirrored = pairs
        .iter()
        .map(|&(left, operator, right)| (right, operator.mirrored(), left));
    let mut ranges = Vec::new();
    for (column, operator, other) in pairs.iter().copied().chain(mirrored) {
        let key = key(emitter, other, common);
        let Some(search) = Search::new(emitter, column, common)
            .filter(|_| column.is_searched && search::can_repeat(&key))
        else {
            continue;
        };
        if matches!(operator, Equal | Greater | GreaterOrEqual) {
            ranges.push(format!(
                "{} >= {}",
                emitter.operand(column),
                search.lower(&key)
            ));
        }
        if matches!(operator, Equal | Less | LessOrEqual) {
            ranges.push(format!(
                "{} <= {}",
                emitter.operand(column),
                search.upper(&key)
            ));
        }
    }
    (!ranges.is_empty()).then(|| ranges.join(" AND "))
}
