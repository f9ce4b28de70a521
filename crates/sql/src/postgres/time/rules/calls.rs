//! PostgreSQL's functions on dates, times and intervals.

use super::operand::{apply, as_type, code, plain_argument, temporal, timestamp_type};
use super::{compare, plain};
use crate::Result;
use crate::postgres::Digits;
use crate::postgres::Type::{
    self, Date, Float8, Int4, Interval, Text, Time, Timestamp, TimestampTz,
};
use crate::postgres::emit::{Emitter, Typed};
use crate::postgres::rules::{Call, Coercion, Outcome, coerce, unify};
use crate::postgres::time::fields::Field;
use crate::syntax::Span;

const NOW: &str = "pg_to_timestamp(pg_now())";

/// The type of a keyword that stands for the present.
pub fn clock_type(word: &str) -> Option<Type> {
    Some(match word {
        "current_timestamp" => TimestampTz,
        "localtimestamp" => Timestamp,
        "current_date" => Date,
        "localtime" => Time,
        _ => return None,
    })
}

/// Replaces `span` by the transaction's time.
pub fn now(emitter: &mut Emitter<'_>, span: Span, kind: Type) -> Result<Typed> {
    if emitter.is_stored() {
        return Ok(plain::now(emitter, span, kind));
    }
    let instant = emitter.replace(span, NOW, TimestampTz);
    coerce(emitter, &instant, kind, Coercion::Explicit)
}

/// The literals `'now'`, `'today'`, `'tomorrow'` and `'yesterday'`.
pub fn relative(emitter: &mut Emitter<'_>, literal: &Typed, to: Type) -> Outcome {
    let text = literal
        .string()
        .filter(|_| to.is_moment() || to == Time)
        .unwrap_or_default();
    let is = |word: &str| text.trim_ascii().eq_ignore_ascii_case(word);
    let days = ["yesterday", "today", "tomorrow"]
        .into_iter()
        .position(is)
        .filter(|_| to != Time);
    if days.is_none() && !is("now") {
        return Ok(None);
    }
    // PostgreSQL would store the time at which the definition was made.
    emitter.require_direct(literal.span)?;
    let Some(days) = days else {
        return now(emitter, literal.span, to).map(Some);
    };
    let today = now(emitter, literal.span, Date)?;
    let date = emitter.replace(
        today.span,
        format!("pg_date_add({}, {days} - 1)", emitter.sql(&today)),
        Date,
    );
    coerce(emitter, &date, to, Coercion::Explicit).map(Some)
}

/// Rounds a value to the decimals that a type such as `timestamp(3)` has.
pub fn round(emitter: &mut Emitter<'_>, value: &Typed, digits: i64) -> Result<Typed> {
    match temporal(value) {
        Some(kind) if kind != Date && digits < 6 => {
            if let Some(sql) = plain::round(emitter, value, digits) {
                return Ok(plain::replace(emitter, value.span, sql, kind));
            }
            let arguments = [emitter.sql(value), code(kind), digits.to_string()];
            apply(emitter, value.span, "pg_time_round", &arguments, kind)
        }
        _ => Ok(value.clone()),
    }
}

/// Rounds a value for a column such as `timestamp(3)`. A definition does so only for the times that it has rewritten.
pub fn round_for_column(emitter: &mut Emitter<'_>, value: &Typed, digits: u8) -> Result<()> {
    let is_rewritten =
        emitter.is_changed(value.span) && plain::round(emitter, value, digits.into()).is_some();
    if !emitter.is_stored() || is_rewritten {
        round(emitter, value, digits.into())?;
    }
    Ok(())
}

pub fn call(emitter: &mut Emitter<'_>, call: &Call<'_>) -> Outcome {
    let (span, name) = (call.span, call.name());
    let first = call.arguments.first().and_then(temporal);
    let result = match (name, &call.arguments[..]) {
        ("min" | "max", all) if all.iter().any(|value| temporal(value).is_some()) => {
            return extreme(emitter, call);
        }
        ("sum" | "avg", [value]) if matches!(first, Some(Interval | Time)) => {
            emitter.require_direct(span)?;
            let sql = call.aggregate(emitter, &format!("pg_interval_{name}"), &emitter.sql(value));
            Ok(emitter.replace(span, sql, Interval))
        }
        _ if call.syntax.tail.is_some() || call.syntax.is_distinct => return Ok(None),
        ("make_interval", _) => make_interval(emitter, call),
        _ if !call.syntax.argument_names.is_empty() => return Ok(None),
        ("now" | "transaction_timestamp", []) => now(emitter, span, TimestampTz),
        ("clock_timestamp" | "statement_timestamp", []) if emitter.is_stored() => {
            now(emitter, span, TimestampTz)
        }
        ("clock_timestamp", []) => {
            Ok(emitter.replace(span, "pg_to_timestamp(pg_clock())", TimestampTz))
        }
        // SQLite evaluates a subquery that uses no row only once.
        ("statement_timestamp", []) => {
            Ok(emitter.replace(span, "(SELECT pg_to_timestamp(pg_clock()))", TimestampTz))
        }
        (_, [digits]) if let Some(kind) = clock_type(name) => {
            let digits = digits.number().and_then(|digits| digits.parse::<u8>().ok());
            let digits = digits.ok_or_else(|| call.undefined())?;
            now(emitter, span, kind).and_then(|now| round(emitter, &now, digits.into()))
        }
        // SQLite's `date()` is in UTC, and reads numbers too.
        ("date", [value]) if first == Some(TimestampTz) && !emitter.is_stored() => {
            let date = coerce(emitter, value, Date, Coercion::Explicit)?;
            Ok(emitter.replace(span, emitter.sql(&date), Date))
        }
        ("date", [_]) if first.is_some_and(Type::is_moment) => {
            Ok(match plain::is_in_query(emitter) {
                true => plain::replace(emitter, span, emitter.text(span), Date),
                false => Typed::new(span, Date),
            })
        }
        ("extract" | "date_part", [field, value]) => extract(emitter, call, field, value),
        ("date_trunc", [unit, value, zone @ ..]) if zone.len() <= 1 => {
            truncate(emitter, span, unit, value, zone.first())
        }
        ("timezone", [zone, value]) => at_time_zone(emitter, span, zone, value),
        ("age", [start]) => {
            let (today, kind) = (emitter.placeholder(String::new()), timestamp_type([start]));
            let today = now(emitter, today, Date)?;
            age(emitter, span, &today, start, kind)
        }
        ("age", [end, start]) => age(emitter, span, end, start, timestamp_type([end, start])),
        ("to_char", [value, template]) if let Some(kind) = first => {
            if emitter.is_stored()
                && let Some(sql) = plain::to_char(emitter, value, template)?
            {
                return Ok(Some(emitter.replace(span, sql, Text)));
            }
            let kind = if kind == Date { TimestampTz } else { kind };
            let value = as_type(emitter, value, kind)?;
            let template = plain_argument(emitter, template, Text)?;
            let arguments = [
                emitter.sql(&value),
                code(kind),
                template,
                emitter.zone_literal(),
            ];
            apply(emitter, span, "pg_time_to_char", &arguments, Text)
        }
        ("date_bin", [stride, value, origin]) => {
            let kind = timestamp_type([value, origin]);
            let values = [
                as_type(emitter, stride, Interval)?,
                as_type(emitter, value, kind)?,
                as_type(emitter, origin, kind)?,
            ];
            apply(
                emitter,
                span,
                "pg_date_bin",
                &[emitter.list(&values), code(kind)],
                kind,
            )
        }
        ("isfinite", [value]) if first.is_some_and(|kind| kind != Time) => Ok(emitter.replace(
            span,
            format!("({} NOT LIKE '%infinity')", emitter.operand(value)),
            Type::Bool,
        )),
        ("justify_days" | "justify_hours" | "justify_interval", [value]) => {
            let value = as_type(emitter, value, Interval)?;
            apply(
                emitter,
                span,
                &format!("pg_{name}"),
                &[emitter.sql(&value)],
                Interval,
            )
        }
        _ => return construct(emitter, call),
    };
    result.map(Some)
}

/// The functions that make a value from numbers or texts.
fn construct(emitter: &mut Emitter<'_>, call: &Call<'_>) -> Outcome {
    const TIMESTAMP: &[Type] = &[Int4, Int4, Int4, Int4, Int4, Float8, Text];
    let (span, zone) = (call.span, emitter.zone_literal());
    let (name, wanted, kind): (_, &[Type], _) = match (call.name(), call.arguments.len()) {
        ("make_date", 3) => ("pg_make_date", &[Int4; 3], Date),
        ("make_time", 3) => ("pg_make_time", &[Int4, Int4, Float8], Time),
        ("make_timestamp", 6) => ("pg_make_timestamp", TIMESTAMP, Timestamp),
        ("make_timestamptz", 6 | 7) => ("pg_make_timestamp", TIMESTAMP, TimestampTz),
        ("to_timestamp", 1) => ("pg_to_timestamp", &[Float8], TimestampTz),
        ("to_timestamp", 2) => ("pg_time_from_char", &[Text; 2], TimestampTz),
        ("to_date", 2) => ("pg_time_from_char", &[Text; 2], Date),
        _ => return Ok(None),
    };
    let arguments = call.arguments.iter().zip(wanted);
    let mut arguments: Vec<_> = arguments
        .map(|(value, &wanted)| plain_argument(emitter, value, wanted))
        .collect::<Result<_>>()?;
    match (name, kind, arguments.len()) {
        ("pg_time_from_char", ..) => arguments.extend([code(kind), zone]),
        ("pg_make_timestamp", Timestamp, _) => arguments.push("'UTC'".to_owned()),
        ("pg_make_timestamp", _, 6) => arguments.push(zone),
        _ => {}
    }
    apply(emitter, span, name, &arguments, kind).map(Some)
}

fn make_interval(emitter: &mut Emitter<'_>, call: &Call<'_>) -> Result<Typed> {
    const NAMES: [&str; 7] = ["years", "months", "weeks", "days", "hours", "mins", "secs"];
    let names = &call.syntax.argument_names;
    let named = names
        .iter()
        .map(|name| NAMES.iter().position(|known| *known == name.folded()));
    let positions = (0..call.arguments.len().saturating_sub(names.len()))
        .map(Some)
        .chain(named);
    let mut arguments = [const { None }; NAMES.len()];
    for (position, value) in positions.zip(&call.arguments) {
        let sql = plain_argument(
            emitter,
            value,
            if position == Some(6) { Float8 } else { Int4 },
        )?;
        let slot = position.and_then(|position| arguments.get_mut(position));
        *slot
            .filter(|slot| slot.is_none())
            .ok_or_else(|| call.undefined())? = Some(sql);
    }
    let arguments = arguments.map(|sql| sql.unwrap_or("0".to_owned()));
    apply(emitter, call.span, "pg_make_interval", &arguments, Interval)
}

/// `min` and `max`, as aggregates or over several arguments.
fn extreme(emitter: &mut Emitter<'_>, call: &Call<'_>) -> Outcome {
    let mut values = call.arguments.clone();
    let kind = unify(emitter, call.span, &mut values)?.own;
    for value in &values {
        if let Some(sql) = compare::canonical(emitter, value)? {
            emitter.edit(value.span, sql);
        }
    }
    Ok(Some(Typed::new(call.span, kind)))
}

fn extract(
    emitter: &mut Emitter<'_>,
    call: &Call<'_>,
    field: &Typed,
    value: &Typed,
) -> Result<Typed> {
    let is_exact = call.name() == "extract";
    let kind = match temporal(value) {
        Some(Date) if !is_exact => Timestamp,
        kind => kind.unwrap_or(Timestamp),
    };
    let known = field
        .string()
        .map(|name| Field::of(name.as_bytes(), kind))
        .transpose();
    let known = known.map_err(|error| error.at(field.span.start))?;
    let result = match (is_exact, known.and_then(|field| field.scale(kind))) {
        (false, _) => Float8,
        // With a precision, a decimal is a number to SQLite.
        (true, scale) => Type::Decimal(Digits {
            precision: (scale == Some(0)).then_some(15),
            scale,
        }),
    };
    if emitter.is_stored()
        && let Some(field) = known
        && let Some(sql) = plain::extract(emitter, field, value)?
    {
        let sql = if is_exact {
            sql
        } else {
            format!("CAST({sql} AS REAL)")
        };
        return Ok(emitter.replace(call.span, sql, result));
    }
    let value = as_type(emitter, value, kind)?;
    let arguments = [
        plain_argument(emitter, field, Text)?,
        emitter.sql(&value),
        code(kind),
        emitter.zone_literal(),
    ];
    apply(
        emitter,
        call.span,
        &format!("pg_{}", call.name()),
        &arguments,
        result,
    )
}

fn truncate(
    emitter: &mut Emitter<'_>,
    span: Span,
    unit: &Typed,
    value: &Typed,
    zone: Option<&Typed>,
) -> Result<Typed> {
    let kind = match temporal(value) {
        _ if zone.is_some() => TimestampTz,
        Some(Interval | Time) => Interval,
        _ => timestamp_type([value]),
    };
    if emitter.is_stored()
        && zone.is_none()
        && let Some(sql) = plain::truncate(emitter, unit, value)?
    {
        return Ok(plain::replace(emitter, span, sql, kind));
    }
    let value = as_type(emitter, value, kind)?;
    let zone = zone_argument(emitter, zone)?;
    let arguments = [
        plain_argument(emitter, unit, Text)?,
        emitter.sql(&value),
        code(kind),
        zone,
    ];
    apply(emitter, span, "pg_date_trunc", &arguments, kind)
}

/// The zone that a call names, or else the session's.
fn zone_argument(emitter: &mut Emitter<'_>, zone: Option<&Typed>) -> Result<String> {
    match zone {
        Some(zone) => plain_argument(emitter, zone, Text),
        None => Ok(emitter.zone_literal()),
    }
}

fn at_time_zone(
    emitter: &mut Emitter<'_>,
    span: Span,
    zone: &Typed,
    value: &Typed,
) -> Result<Typed> {
    let kind = timestamp_type([value]);
    let (value, result) = (
        as_type(emitter, value, kind)?,
        if kind == Timestamp {
            TimestampTz
        } else {
            Timestamp
        },
    );
    if emitter.is_stored() && zone.string().is_some_and(plain::is_utc) {
        let sql =
            plain::canonical(emitter, &value, kind).unwrap_or_else(|| emitter.operand(&value));
        return Ok(plain::replace(emitter, span, sql, result));
    }
    let is_offset = temporal(zone) == Some(Interval);
    let zone = if is_offset {
        emitter.sql(zone)
    } else {
        plain_argument(emitter, zone, Text)?
    };
    let arguments = [
        emitter.sql(&value),
        code(kind),
        zone,
        u8::from(is_offset).to_string(),
    ];
    apply(emitter, span, "pg_at_time_zone", &arguments, result)
}

fn age(
    emitter: &mut Emitter<'_>,
    span: Span,
    end: &Typed,
    start: &Typed,
    kind: Type,
) -> Result<Typed> {
    emitter.require_direct(span)?;
    let (end, start) = (as_type(emitter, end, kind)?, as_type(emitter, start, kind)?);
    let zone = if kind == TimestampTz {
        emitter.zone_literal()
    } else {
        "'UTC'".to_owned()
    };
    apply(
        emitter,
        span,
        "pg_age",
        &[emitter.sql(&end), emitter.sql(&start), code(kind), zone],
        Interval,
    )
}
