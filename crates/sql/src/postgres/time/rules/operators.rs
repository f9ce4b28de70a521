//! Arithmetic on dates, times and intervals.

use super::operand::{
    apply, as_type, code, is_sqlites_clock, is_text_of, plain_argument, temporal,
};
use super::plain;
use crate::Result;
use crate::postgres::Type::{self, Date, Interval, Time, Timestamp, TimestampTz};
use crate::postgres::emit::{Emitter, Typed, common_type};
use crate::postgres::rules::{Binary, Outcome};
use crate::syntax::Operator::{Add, Divide, Multiply, Subtract};
use crate::syntax::Span;

pub fn binary(emitter: &mut Emitter<'_>, binary: &Binary) -> Outcome {
    let Binary {
        span,
        operator,
        left,
        right,
        ..
    } = binary;
    let Some(known) = temporal(left)
        .or(temporal(right))
        .filter(|_| operator.is_arithmetic())
    else {
        return Ok(None);
    };
    // An operand of no type is taken as PostgreSQL takes it: for the other's type, if there is such an operator.
    let assumed = match (operator, known) {
        (Multiply | Divide, _) => Type::Float8,
        (Add, Date) => Type::Int4,
        (Add, _) => Interval,
        _ => known,
    };
    let kind = |value: &Typed| match value.kind() {
        _ if is_text_of(emitter, value, &["date"]) => Date,
        _ if is_sqlites_clock(emitter, value) => {
            if known == TimestampTz {
                known
            } else {
                Timestamp
            }
        }
        Some(kind) => kind,
        None if known == Date && value.has_columns => Type::Int4,
        None => assumed,
    };
    let is_whole = |kind: Type| kind.is_integer() || kind == Type::Numeric;
    let (span, is_backwards) = (*span, *operator == Subtract);
    let result = match (kind(left), operator, kind(right)) {
        (Date, Add | Subtract, days) if is_whole(days) => {
            add_days(emitter, span, left, right, is_backwards)
        }
        (days, Add, Date) if is_whole(days) => add_days(emitter, span, right, left, false),
        (Time, Subtract, Time) => difference(emitter, span, left, right, Time),
        (Time, Add, Time) => return Ok(None),
        (Interval, Add, kind @ (Date | Timestamp | TimestampTz | Time))
        | (Time, Add, kind @ (Date | Timestamp | TimestampTz)) => {
            shift(emitter, span, (right, kind), left, false)
        }
        (
            kind @ (Date | Timestamp | TimestampTz | Time | Interval),
            Add | Subtract,
            Interval | Time,
        ) => shift(emitter, span, (left, kind), right, is_backwards),
        (end, Subtract, start) if end.is_moment() && start.is_moment() => difference(
            emitter,
            span,
            left,
            right,
            common_type(end, start).unwrap_or(end),
        ),
        (Interval | Time, Multiply, factor) if factor.is_number() => {
            scale(emitter, span, "pg_interval_multiply", left, right)
        }
        (factor, Multiply, Interval | Time) if factor.is_number() => {
            scale(emitter, span, "pg_interval_multiply", right, left)
        }
        (Interval | Time, Divide, divisor) if divisor.is_number() => {
            scale(emitter, span, "pg_interval_divide", left, right)
        }
        _ => return Ok(None),
    };
    result.map(Some)
}

fn add_days(
    emitter: &mut Emitter<'_>,
    span: Span,
    date: &Typed,
    days: &Typed,
    is_backwards: bool,
) -> Result<Typed> {
    let date = as_type(emitter, date, Date)?;
    let days = plain_argument(emitter, days, Type::Int4)?;
    let days = if is_backwards {
        format!("-({days})")
    } else {
        days
    };
    match emitter.is_stored() {
        true => Ok(plain::add_days(emitter, span, &date, &days)),
        false => apply(
            emitter,
            span,
            "pg_date_add",
            &[emitter.sql(&date), days],
            Date,
        ),
    }
}

fn shift(
    emitter: &mut Emitter<'_>,
    span: Span,
    (value, kind): (&Typed, Type),
    interval: &Typed,
    is_backwards: bool,
) -> Result<Typed> {
    let (value, interval) = (
        as_type(emitter, value, kind)?,
        as_type(emitter, interval, Interval)?,
    );
    let result = if kind == Date { Timestamp } else { kind };
    if emitter.is_stored()
        && let Some(sql) = plain::shift(emitter, &value, kind, &interval, is_backwards)?
    {
        return Ok(plain::replace(emitter, span, sql, result));
    }
    let name = if is_backwards {
        "pg_time_subtract"
    } else {
        "pg_time_add"
    };
    let arguments = [
        emitter.sql(&value),
        code(kind),
        emitter.sql(&interval),
        emitter.zone_literal(),
    ];
    apply(emitter, span, name, &arguments, result)
}

fn difference(
    emitter: &mut Emitter<'_>,
    span: Span,
    end: &Typed,
    start: &Typed,
    kind: Type,
) -> Result<Typed> {
    let (end, start) = (as_type(emitter, end, kind)?, as_type(emitter, start, kind)?);
    if emitter.is_stored() && kind == Date {
        return Ok(plain::days_between(emitter, span, &end, &start));
    }
    let arguments = [emitter.sql(&end), emitter.sql(&start), code(kind)];
    apply(
        emitter,
        span,
        "pg_time_difference",
        &arguments,
        if kind == Date { Type::Int4 } else { Interval },
    )
}

fn scale(
    emitter: &mut Emitter<'_>,
    span: Span,
    name: &str,
    interval: &Typed,
    number: &Typed,
) -> Result<Typed> {
    let interval = as_type(emitter, interval, Interval)?;
    let arguments = [
        emitter.sql(&interval),
        plain_argument(emitter, number, Type::Float8)?,
    ];
    apply(emitter, span, name, &arguments, Interval)
}
