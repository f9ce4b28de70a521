//! Converts values between their stored forms and PostgreSQL's text, and from one type to another.
//!
//! SQLite has no booleans, dates or UUIDs, so each is stored in one form, whatever the client's spelling, and equal
//! values compare equal: 0 and 1, `2026-01-31`, `2026-01-31 12:00:00.25`, and lower-case hex with hyphens.

use std::fmt;
use std::io::Write;

use super::time::{self, Zone};
use super::{Type, array, decimal, json, scalar};
use crate::{Body, Code, Datum, Error, Function, Result, Value, excerpt};

pub(super) const FUNCTIONS: &[Function] = &[Function {
    name: "pg_cast",
    arity: None,
    body: Body::Strict(pg_cast),
}];

/// The stored form of a literal, a text parameter or a field of COPY.
pub fn parse(text: &str, kind: Type, zone: &Zone) -> Result<Datum> {
    match kind {
        Type::Bool | Type::Bytea | Type::Uuid => scalar::parse(text, kind),
        Type::Json | Type::Jsonb => json::parse(text, kind),
        Type::Array(element) => array::parse(text, *element, zone),
        Type::Numeric | Type::Decimal(_) => decimal::parse(text, kind),
        _ if kind.is_number() => scalar::parse(text, kind),
        _ if time::is_temporal(kind) => time::parse(text, kind, zone),
        _ => Ok(text.to_owned().into()),
    }
}

/// Appends PostgreSQL's text for `value` as a `kind`, or returns `None` if it would not be the same value then.
pub fn print(value: Value<'_>, kind: Type, zone: &Zone, out: &mut Vec<u8>) -> Option<()> {
    match kind {
        Type::Bool | Type::Bytea | Type::Uuid => scalar::print(value, kind, out)?,
        Type::Json | Type::Jsonb => json::print(value, kind, out)?,
        Type::Array(element) => array::print(value, *element, zone, out)?,
        Type::Numeric | Type::Decimal(_) => decimal::print(value, kind, out)?,
        _ if kind.is_number() => scalar::print(value, kind, out)?,
        _ if time::is_temporal(kind) => time::print(value, kind, zone, out)?,
        _ => print_as_text(value, out)?,
    }
    Some(())
}

/// Appends a value of a text column, which may be a number.
#[inline]
pub fn print_as_text(value: Value<'_>, out: &mut Vec<u8>) -> Option<()> {
    match value {
        Value::Integer(integer) => write_integer(integer, out),
        // A real keeps its point, as SQLite prints it, because nothing else tells this 1.0 from the integer 1.
        Value::Real(real) if real.is_finite() => write(out, format_args!("{real:?}")),
        Value::Real(real) => out.extend(scalar::infinity(real).as_bytes()),
        _ => out.extend_from_slice(value.as_str()?.as_bytes()),
    }
    Some(())
}

/// `value::to`, where `from` is the type of the operand if that is known.
pub fn cast(value: Value<'_>, from: Option<Type>, to: Type, zone: &Zone) -> Result<Datum> {
    let from = from.unwrap_or(match value {
        Value::Integer(_) => Type::Int8,
        Value::Real(_) => Type::Numeric,
        Value::Blob(_) => Type::Bytea,
        Value::Text(_) | Value::Null => Type::Text,
    });
    match (from, to) {
        _ if value == Value::Null => Ok(Datum::Null),
        (_, Type::Array(element)) => array::cast(value, from, *element, zone),
        _ if from.is_json() || to.is_json() => json::cast(value, from, to, zone),
        _ if time::is_temporal(from) || time::is_temporal(to) => time::cast(value, from, to, zone),
        _ if scalar::takes(from) && scalar::takes(to) => scalar::cast(value, from, to),
        _ => cast_through_text(value, from, to, zone),
    }
}

pub(super) fn cast_through_text(
    value: Value<'_>,
    from: Type,
    to: Type,
    zone: &Zone,
) -> Result<Datum> {
    let mut text = Vec::new();
    print(value, from, zone, &mut text).ok_or_else(|| misfit(from))?;
    parse(str::from_utf8(&text).map_err(|_| misfit(from))?, to, zone)
}

/// `pg_cast(value, from, to [, zone])`, where a type is its code and `from` is 0 if it is not known.
fn pg_cast(arguments: &[Value<'_>]) -> Result<Datum> {
    let invalid = || Error::new(Code::InvalidArgument, "invalid arguments to pg_cast()");
    let (value, from, to, zone) = match *arguments {
        [value, from, to] => (value, from, to, Some(Zone::default())),
        [value, from, to, zone] => (value, from, to, Some(Zone::from_argument(zone)?)),
        _ => return Err(invalid()),
    };
    let kind = |code: Value<'_>| Type::from_code(code.as_integer()?);
    let (to, zone) = kind(to).zip(zone).ok_or_else(invalid)?;
    cast(value, kind(from), to, &zone)
}

pub(super) fn write(out: &mut Vec<u8>, text: fmt::Arguments<'_>) {
    out.write_fmt(text).expect("a Vec takes any write");
}

#[inline]
pub fn write_integer(integer: i64, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(integer).as_bytes());
}

#[cold]
pub(super) fn invalid_text(kind: Type, text: &str) -> Error {
    let shown = excerpt(text.as_bytes());
    let message = format!("invalid input syntax for type {kind}: {shown}");
    let error = Error::new(Code::InvalidText, message);
    match array::Array::parse(text) {
        Ok(_) => error.with_hint(array::LIST_HINT),
        Err(_) => error,
    }
}

#[cold]
pub(super) fn out_of_range(kind: Type, text: &str) -> Error {
    let shown = excerpt(text.as_bytes());
    Error::new(
        Code::OutOfRange,
        format!("value {shown} is out of range for type {kind}"),
    )
}

/// The error for a stored value that is not of its column's type. It leaves out the value, because an error can
/// reach a log where the rows would not.
#[cold]
pub(super) fn misfit(kind: Type) -> Error {
    Error::new(
        Code::DatatypeMismatch,
        format!("a value does not fit its type, {kind}"),
    )
}
