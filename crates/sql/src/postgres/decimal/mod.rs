//! PostgreSQL's `numeric`, with exact arithmetic.
//!
//! A decimal whose type has a precision, as a column's has, is one of SQLite's integers or reals. A real stands for
//! the shortest decimal that reads back as it, so it keeps any 15 digits. A computed decimal has no precision, and is
//! text, which keeps every digit and sorts by the collation `pg_decimal`. Each function takes either form.

mod compare;
mod exact;
mod functions;
mod operand;
mod plain;
mod rules;
mod stored;

pub(super) use exact::Decimal;
use exact::Rounding;
pub(super) use functions::FUNCTIONS;
pub(super) use operand::{is_computed, native_origin};
pub(super) use rules::{Rules, make_number};
pub use stored::parse as parse_number;

use super::value::{invalid_text, misfit, out_of_range, write};
use super::{Digits, Type, scalar};
use crate::{Code, Datum, Error, Result, Value};

pub(super) fn parse(text: &str, kind: Type) -> Result<Datum> {
    let Type::Decimal(digits) = kind else {
        return parse_number(text, kind).map(Datum::from);
    };
    let trimmed = text.trim_ascii();
    match Decimal::parse(trimmed) {
        Some(decimal) => convert(decimal?, digits),
        None if trimmed.parse::<f64>().is_ok() => Err(not_finite()),
        None => Err(invalid_text(kind, text)),
    }
}

/// A value with more places than its type's scale was stored by another program, and is shown with all of them.
pub(super) fn print(value: Value<'_>, kind: Type, out: &mut Vec<u8>) -> Option<()> {
    let start = out.len();
    match value {
        Value::Integer(integer) => super::value::write_integer(integer, out),
        Value::Real(real) if real.is_infinite() => {
            out.extend(scalar::infinity(real).as_bytes());
            return Some(());
        }
        // A view computes in floating point, which has lost digits by this size.
        Value::Real(real)
            if let Type::Decimal(Digits {
                precision: None,
                scale: Some(scale),
            }) = kind
                && real.abs() >= 10_f64.powi(f64::DIGITS as i32 - i32::from(scale)) =>
        {
            return None;
        }
        // The sum turns a negative zero into zero.
        Value::Real(real) => write(out, format_args!("{}", real + 0.0)),
        _ if kind == Type::Numeric => return None,
        _ => write(out, format_args!("{}", Decimal::from_value(value)?)),
    }
    if let Type::Decimal(Digits {
        scale: Some(scale @ 1..),
        ..
    }) = kind
    {
        let point = out[start..].iter().position(|&byte| byte == b'.');
        let point = point.map_or(out.len(), |point| start + point);
        out.extend((point == out.len()).then_some(b'.'));
        out.resize(out.len().max(point + 1 + usize::from(scale)), b'0');
    }
    Some(())
}

/// Converts a number of any type to `to`, which is a number too.
pub(super) fn cast(value: Value<'_>, from: Type, to: Type) -> Result<Datum> {
    let decimal = match (value, from) {
        (Value::Real(real), Type::Float4) => Decimal::from_rounded_real(real, f32::DIGITS),
        (Value::Real(real), Type::Float8) => Decimal::from_rounded_real(real, f64::DIGITS),
        (_, Type::Decimal(Digits { scale, .. })) => {
            Some(read(value)?.padded(scale.unwrap_or(0).into()))
        }
        _ => Some(read(value)?),
    };
    let decimal = decimal.ok_or_else(not_finite)?;
    match to {
        Type::Decimal(digits) => convert(decimal, digits),
        _ if to.is_integer() => {
            let integer = decimal.round(0, Rounding::Nearest)?.to_integer();
            let integer = integer.filter(|&integer| scalar::is_in_range(to, integer));
            integer
                .map(Datum::Integer)
                .ok_or_else(|| out_of_range(to, &decimal.to_string()))
        }
        Type::Numeric => Ok(decimal
            .to_number()
            .unwrap_or_else(|| Value::Real(decimal.to_real()))
            .into()),
        _ => scalar::parse(&decimal.to_string(), to),
    }
}

fn read(value: Value<'_>) -> Result<Decimal> {
    Decimal::from_value(value).ok_or_else(|| match value {
        Value::Real(_) => not_finite(),
        _ => misfit(Type::DECIMAL),
    })
}

/// The form that `decimal` has in a type with these `digits`.
fn convert(decimal: Decimal, digits: Digits) -> Result<Datum> {
    let (Some(precision), Some(scale)) = (digits.precision, digits.scale) else {
        return Ok(decimal.to_string().into());
    };
    let rounded = decimal.round(scale.into(), Rounding::Nearest)?;
    if rounded.precision() > precision.into() {
        let power = i32::from(precision) - i32::from(scale);
        return Err(
            Error::new(Code::OutOfRange, "numeric field overflow").with_hint(format!(
                "A numeric({precision},{scale}) must round to less than 10^{power}."
            )),
        );
    }
    let number = rounded.to_number();
    number
        .map(Datum::from)
        .ok_or_else(|| stored::inexact(&rounded.to_string()))
}

#[cold]
fn not_finite() -> Error {
    Error::new(Code::OutOfRange, "a numeric cannot be infinite or NaN")
}
