//! The SQL functions that the rules for dates and times emit. A type is passed as its code, and a zone as its literal.

use std::cmp::Ordering;

use super::calendar::{DAY, Date, HOUR, MINUTE, SECOND, UNIX_EPOCH};
use super::fields::{self, Amount, Field};
use super::interval::{self, Interval};
use super::moment::{self, Moment};
use super::scanner::Scanner;
use super::value::{Temporal, is_temporal, unreadable};
use super::zone::{self, Zone};
use super::{arithmetic, bounds, template};
use crate::postgres::Type;
use crate::postgres::text::argument::check_size;
use crate::{Aggregate, Body, Code, Datum, Error, Function, Result, Value};

pub(crate) const FUNCTIONS: &[Function] = &[
    Function::strict("pg_time_key", 2, key),
    Function::strict("pg_time_key", 3, instant_key),
    Function::strict("pg_time_normal", 2, |values| {
        temporal(values[0], values[1]).map(Datum::from)
    }),
    Function {
        name: "pg_time_lower",
        arity: Some(5),
        body: Body::Scalar(lower),
    },
    Function {
        name: "pg_time_upper",
        arity: Some(4),
        body: Body::Scalar(|values| bound(values, bounds::upper)),
    },
    Function {
        name: "pg_interval",
        arity: None,
        body: Body::Collation(collate),
    },
    Function::strict("pg_interval_negate", 1, |values| {
        interval(values[0])?.negated().map(Datum::from)
    }),
    Function::strict("pg_time_add", 4, |values| add(values, interval(values[2])?)),
    Function::strict("pg_time_subtract", 4, |values| {
        add(values, interval(values[2])?.negated()?)
    }),
    Function::strict("pg_time_difference", 3, difference),
    Function::strict("pg_date_add", 2, add_days),
    Function::strict("pg_interval_multiply", 2, multiply),
    Function::strict("pg_interval_divide", 2, |values| {
        divide(interval(values[0])?, real(values[1])?)
    }),
    Function::strict("pg_justify_hours", 1, |values| {
        interval(values[0])?.justify_hours().map(Datum::from)
    }),
    Function::strict("pg_justify_days", 1, |values| {
        interval(values[0])?.justify_days().map(Datum::from)
    }),
    Function::strict("pg_justify_interval", 1, |values| {
        interval(values[0])?.justify().map(Datum::from)
    }),
    Function::strict("pg_time_round", 3, round),
    Function::strict("pg_at_time_zone", 4, at_time_zone),
    Function::strict("pg_date_trunc", 4, truncate),
    Function::strict("pg_extract", 4, |values| {
        extract(values, Amount::to_decimal)
    }),
    Function::strict("pg_date_part", 4, |values| {
        extract(values, |amount| Ok(amount.to_real()))
    }),
    Function::strict("pg_age", 4, age),
    Function::strict("pg_date_bin", 4, bin),
    Function::strict("pg_time_to_char", 4, to_char),
    Function::strict("pg_time_from_char", 4, from_char),
    Function::strict("pg_to_timestamp", 1, from_unix_time),
    Function::strict("pg_make_date", 3, make_date),
    Function::strict("pg_make_time", 3, |values| {
        Ok(Temporal::Time(time_of(values)?).into())
    }),
    Function::strict("pg_make_timestamp", 7, make_timestamp),
    Function::strict("pg_make_interval", 7, make_interval),
    Function::strict("pg_time_series", 5, series),
    Function {
        name: "pg_interval_sum",
        arity: Some(1),
        body: Body::Aggregate(|| Box::<Total<false>>::default()),
    },
    Function {
        name: "pg_interval_avg",
        arity: Some(1),
        body: Body::Aggregate(|| Box::<Total<true>>::default()),
    },
];

impl From<Interval> for Datum {
    fn from(interval: Interval) -> Self {
        Temporal::Interval(interval).into()
    }
}

fn expected(what: &str) -> Error {
    Error::new(Code::InvalidArgument, format!("an argument must be {what}"))
}

/// Sorts and comparisons call this for each row, so it does not search the list of all types.
fn kind(code: Value<'_>) -> Result<Type> {
    let kind = match code {
        Value::Integer(1082) => Some(Type::Date),
        Value::Integer(1114) => Some(Type::Timestamp),
        Value::Integer(1184) => Some(Type::TimestampTz),
        _ => code.as_integer().and_then(Type::from_code),
    };
    kind.filter(|&kind| is_temporal(kind))
        .ok_or_else(|| expected("the code of a type of date or time"))
}

fn temporal(value: Value<'_>, code: Value<'_>) -> Result<Temporal> {
    Temporal::read(value, kind(code)?)
}

fn moment(value: Value<'_>, kind: Type) -> Result<Moment> {
    match Temporal::read(value, kind)? {
        Temporal::Moment(moment, _) => Ok(moment),
        _ => Err(expected("a date or a timestamp")),
    }
}

fn interval(value: Value<'_>) -> Result<Interval> {
    (value.as_str().and_then(|text| Interval::parse(text).ok()))
        .ok_or_else(|| unreadable(value, Type::Interval))
}

fn integer(value: Value<'_>) -> Result<i64> {
    let integer = value
        .as_integer()
        .and_then(|integer| i32::try_from(integer).ok());
    integer
        .map(i64::from)
        .ok_or_else(|| expected("an integer of 32 bits"))
}

fn real(value: Value<'_>) -> Result<f64> {
    match value {
        Value::Integer(integer) => Ok(integer as f64),
        Value::Real(real) => Ok(real),
        _ => Err(expected("a number")),
    }
}

fn text(value: Value<'_>) -> Result<&[u8]> {
    value
        .as_str()
        .map(str::as_bytes)
        .ok_or_else(|| expected("a text"))
}

/// `(value, type)`: an integer by which values compare. A date and a timestamp have the same scale.
fn key(values: &[Value<'_>]) -> Result<Datum> {
    if let (Value::Text(text), Ok(kind)) = (values[0], kind(values[1]))
        && kind.is_moment()
        && let Some(moment) = Moment::read(text, kind)
    {
        return Ok(Datum::Integer(moment.key()));
    }
    Ok(Datum::Integer(match temporal(values[0], values[1])? {
        Temporal::Moment(moment, _) => moment.key(),
        Temporal::Time(micros) => micros,
        Temporal::Interval(interval) => interval
            .span()
            .try_into()
            .map_err(|_| interval::out_of_range())?,
    }))
}

/// `(value, type, zone)`: the key of the instant at which the zone's clocks show a date or a timestamp.
fn instant_key(values: &[Value<'_>]) -> Result<Datum> {
    let (local, zone) = (
        moment(values[0], kind(values[1])?)?,
        Zone::from_argument(values[2])?,
    );
    Ok(Datum::Integer(
        local
            .finite()
            .map_or(local.key(), |local| zone.to_instant(local)),
    ))
}

/// `(key, type, zone, neighbour)`, as `bounds.rs` describes them. The neighbour may be NULL.
fn bound(
    values: &[Value<'_>],
    find: impl Fn(i64, Type, &Zone, Option<&[u8]>) -> Vec<u8>,
) -> Result<Datum> {
    let Value::Integer(key) = values[0] else {
        return Ok(Datum::Null);
    };
    let (kind, zone) = (kind(values[1])?, Zone::from_argument(values[2])?);
    Ok(Datum::Text(find(key, kind, &zone, text(values[3]).ok())))
}

/// The fifth argument is any value of the column, which must not be a number.
fn lower(values: &[Value<'_>]) -> Result<Datum> {
    match values[4] {
        Value::Integer(_) | Value::Real(_) => Err(unreadable(values[4], kind(values[1])?)),
        _ => bound(values, bounds::lower),
    }
}

/// Orders intervals by their length, before any texts that are none.
fn collate(left: &[u8], right: &[u8]) -> Ordering {
    let key = |text| {
        interval(Value::Text(text))
            .map(Interval::span)
            .map_err(|_| text)
    };
    key(left).cmp(&key(right))
}

/// `(value, type, interval, zone)`.
fn add(values: &[Value<'_>], interval: Interval) -> Result<Datum> {
    let (value, zone) = (
        temporal(values[0], values[1])?,
        Zone::from_argument(values[3])?,
    );
    arithmetic::add(value, interval, &zone).map(Datum::from)
}

/// `(end, start, type)`.
fn difference(values: &[Value<'_>]) -> Result<Datum> {
    match (
        temporal(values[0], values[2])?,
        temporal(values[1], values[2])?,
    ) {
        (Temporal::Moment(end, kind), Temporal::Moment(start, _)) => {
            let interval = arithmetic::difference(end, start)?;
            Ok(if kind == Type::Date {
                Datum::Integer(interval.days.into())
            } else {
                interval.into()
            })
        }
        (Temporal::Time(end), Temporal::Time(start)) => {
            Ok(Interval::from_micros(end - start).into())
        }
        _ => Err(expected("a date or a time")),
    }
}

fn add_days(values: &[Value<'_>]) -> Result<Datum> {
    let (date, days) = (moment(values[0], Type::Date)?, integer(values[1])?);
    let sum = date.map(|micros| micros.checked_add(days.checked_mul(DAY)?))?;
    Ok(Temporal::Moment(sum, Type::Date).into())
}

fn multiply(values: &[Value<'_>]) -> Result<Datum> {
    let factor = real(values[1])?;
    interval(values[0])?
        .scaled(|count| count * factor)
        .map(Datum::from)
}

fn divide(interval: Interval, divisor: f64) -> Result<Datum> {
    if divisor == 0.0 {
        return Err(Error::new(Code::DivisionByZero, "division by zero"));
    }
    interval.scaled(|count| count / divisor).map(Datum::from)
}

/// `(value, type, digits)`.
fn round(values: &[Value<'_>]) -> Result<Datum> {
    arithmetic::round(temporal(values[0], values[1])?, integer(values[2])?).map(Datum::from)
}

/// `(value, type, zone, whether the zone is an interval)`. A `timestamptz` becomes a `timestamp`, and the reverse.
fn at_time_zone(values: &[Value<'_>]) -> Result<Datum> {
    let zone = match values[3] {
        Value::Integer(0) => values[2].as_str().and_then(Zone::from_abbreviation_or_name),
        _ => Some(interval(values[2])?)
            .filter(|offset| offset.months == 0 && offset.days == 0)
            .and_then(|offset| Zone::fixed(offset.micros)),
    };
    let zone = zone.ok_or_else(|| zone::unknown(text(values[2]).unwrap_or_default()))?;
    let value = temporal(values[0], values[1])?;
    let to = if value.kind() == Type::TimestampTz {
        Type::Timestamp
    } else {
        Type::TimestampTz
    };
    Ok(value.cast(to, &zone)?.map_or(Datum::Null, Datum::from))
}

fn named_zone(name: Value<'_>) -> Result<Zone> {
    let zone = name.as_str().and_then(Zone::from_abbreviation_or_name);
    zone.map_or_else(|| Zone::from_argument(name), Ok)
}

/// `(unit, value, type, zone)`.
fn truncate(values: &[Value<'_>]) -> Result<Datum> {
    let zone = named_zone(values[3])?;
    fields::truncate(text(values[0])?, temporal(values[1], values[2])?, &zone).map(Datum::from)
}

/// `(field, value, type, zone)`.
fn extract(values: &[Value<'_>], finish: fn(Amount) -> Result<Datum>) -> Result<Datum> {
    let value = temporal(values[1], values[2])?;
    let field = Field::of(text(values[0])?, value.kind())?;
    fields::extract(field, value, &Zone::from_argument(values[3])?).map_or(Ok(Datum::Null), finish)
}

/// `(end, start, type, zone)`.
fn age(values: &[Value<'_>]) -> Result<Datum> {
    let (kind, zone) = (kind(values[2])?, Zone::from_argument(values[3])?);
    arithmetic::age(moment(values[0], kind)?, moment(values[1], kind)?, &zone).map(Datum::from)
}

/// `(stride, value, origin, type)`.
fn bin(values: &[Value<'_>]) -> Result<Datum> {
    let kind = kind(values[3])?;
    let start = arithmetic::bin(
        interval(values[0])?,
        moment(values[1], kind)?,
        moment(values[2], kind)?,
    )?;
    Ok(Temporal::Moment(start, kind).into())
}

/// `(value, type, template, zone)`.
fn to_char(values: &[Value<'_>]) -> Result<Datum> {
    let (value, zone) = (
        temporal(values[0], values[1])?,
        Zone::from_argument(values[3])?,
    );
    Ok(template::format(value, text(values[2])?, &zone)?.map_or(Datum::Null, Datum::Text))
}

/// `(text, template, type, zone)`.
fn from_char(values: &[Value<'_>]) -> Result<Datum> {
    let (kind, zone) = (kind(values[2])?, Zone::from_argument(values[3])?);
    let moment = template::parse(text(values[0])?, text(values[1])?, kind, &zone)?;
    Ok(Temporal::Moment(moment, kind).into())
}

fn from_unix_time(values: &[Value<'_>]) -> Result<Datum> {
    let seconds = real(values[0])? + (UNIX_EPOCH / SECOND) as f64;
    let micros = (seconds * 1e6).round_ties_even() as i64;
    let moment = if seconds.is_finite() {
        Moment::new(micros)
    } else {
        Moment::from_key(micros)
    };
    Ok(Temporal::Moment(moment?, Type::TimestampTz).into())
}

fn field_out_of_range(what: &str) -> Error {
    Error::new(
        Code::DatetimeOverflow,
        format!("{what} field value out of range"),
    )
}

/// The midnight of `(year, month, day)`.
fn date_of(values: &[Value<'_>]) -> Result<i64> {
    let date = Date::new(
        integer(values[0])?,
        integer(values[1])?,
        integer(values[2])?,
    );
    let date = date
        .filter(|date| date.year > 0)
        .ok_or_else(|| field_out_of_range("date"))?;
    Ok(date.midnight())
}

/// The microseconds of `(hour, minute, second)`.
fn time_of(values: &[Value<'_>]) -> Result<i64> {
    let (hours, minutes) = (integer(values[0])?, integer(values[1])?);
    let micros = (real(values[2])? * 1e6).round_ties_even() as i64;
    let is_valid =
        (0..=24).contains(&hours) && (0..60).contains(&minutes) && (0..=MINUTE).contains(&micros);
    let time = is_valid.then(|| hours * HOUR + minutes * MINUTE + micros);
    time.filter(|&time| time <= DAY)
        .ok_or_else(|| field_out_of_range("time"))
}

fn make_date(values: &[Value<'_>]) -> Result<Datum> {
    Ok(Temporal::Moment(Moment::new(date_of(values)?)?, Type::Date).into())
}

/// `(year, month, day, hour, minute, second, zone)`.
fn make_timestamp(values: &[Value<'_>]) -> Result<Datum> {
    let local = date_of(values)?
        .checked_add(time_of(&values[3..])?)
        .ok_or_else(moment::out_of_range)?;
    // Here alone PostgreSQL reads a bare offset as ISO 8601 does.
    let mut scanner = Scanner::new(text(values[6])?);
    let zone = scanner
        .offset()
        .filter(|_| scanner.is_done())
        .and_then(Zone::fixed);
    let zone = zone.map_or_else(|| named_zone(values[6]), Ok)?;
    Ok(Temporal::Moment(Moment::new(zone.to_instant(local))?, Type::TimestampTz).into())
}

/// `(years, months, weeks, days, hours, minutes, seconds)`.
fn make_interval(values: &[Value<'_>]) -> Result<Datum> {
    let count = |index: usize, length: i64| {
        Ok::<_, Error>(i128::from(integer(values[index])?) * i128::from(length))
    };
    let micros = (real(values[6])? * 1e6).round_ties_even() as i128;
    let micros = micros.saturating_add(count(4, HOUR)? + count(5, MINUTE)?);
    Interval::new(
        count(0, 12)? + count(1, 1)?,
        count(2, 7)? + count(3, 1)?,
        micros,
    )
    .map(Datum::from)
}

/// `(start, stop, step, type, zone)`: the rows of `generate_series`, as a JSON array.
fn series(values: &[Value<'_>]) -> Result<Datum> {
    let (kind, zone, step) = (
        kind(values[3])?,
        Zone::from_argument(values[4])?,
        interval(values[2])?,
    );
    let (mut next, stop) = (moment(values[0], kind)?, moment(values[1], kind)?);
    if step.span() == 0 {
        return Err(Error::new(
            Code::InvalidArgument,
            "step size cannot equal zero",
        ));
    }
    let mut json = b"[".to_vec();
    while next == stop || (next < stop) == (step.span() > 0) {
        json.extend(if json.len() > 1 { &b",\""[..] } else { b"\"" });
        next.write(kind, &mut json);
        json.push(b'"');
        check_size(json.len())?;
        next.finite().ok_or_else(moment::out_of_range)?;
        next = arithmetic::shift(next, step, &zone)?;
    }
    json.push(b']');
    Ok(Datum::Text(json))
}

/// `sum` or `avg` of intervals.
#[derive(Default)]
struct Total<const IS_AVERAGE: bool> {
    counts: [i128; 3],
    rows: i128,
}

impl<const IS_AVERAGE: bool> Total<IS_AVERAGE> {
    fn change(&mut self, value: Value<'_>, sign: i128) -> Result<()> {
        if value != Value::Null {
            for (total, count) in self.counts.iter_mut().zip(interval(value)?.counts()) {
                *total += sign * count;
            }
            self.rows += sign;
        }
        Ok(())
    }
}

impl<const IS_AVERAGE: bool> Aggregate for Total<IS_AVERAGE> {
    fn add(&mut self, arguments: &[Value<'_>]) -> Result<()> {
        self.change(arguments[0], 1)
    }

    fn remove(&mut self, arguments: &[Value<'_>]) -> Result<()> {
        self.change(arguments[0], -1)
    }

    fn result(&self) -> Result<Datum> {
        let [months, days, micros] = self.counts;
        match Interval::new(months, days, micros)? {
            _ if self.rows == 0 => Ok(Datum::Null),
            sum if IS_AVERAGE => divide(sum, self.rows as f64),
            sum => Ok(sum.into()),
        }
    }
}
