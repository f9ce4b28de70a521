//! Casts between booleans, numbers, text, `bytea` and `uuid`.

use super::{boolean, is_in_range};
use crate::postgres::value::{cast_through_text, misfit, out_of_range, parse};
use crate::postgres::{Type, Zone, decimal};
use crate::{Code, Datum, Error, Result, Value};

/// Refuses a cast that PostgreSQL does not have, and that would have no one meaning.
pub fn check_cast(from: Type, to: Type) -> Result<()> {
    let is_bit = |one: Type, other: Type| one == Type::Bool && other.is_integer();
    let is_allowed = from == to
        || from.is_text()
        || to.is_text()
        || (from.is_number() && to.is_number())
        || is_bit(from, to)
        || is_bit(to, from)
        // A boolean still works as an integer, and SQLite's NUMERIC may hold one.
        || (from == Type::Bool && to.is_number())
        || (from == Type::Numeric && to == Type::Bool)
        // A UUID may be kept in a BLOB column.
        || (from == Type::Bytea && to == Type::Uuid);
    match is_allowed {
        true => Ok(()),
        false => Err(Error::new(
            Code::CannotCast,
            format!("cannot cast type {from} to {to}"),
        )),
    }
}

pub fn cast(value: Value<'_>, from: Type, to: Type) -> Result<Datum> {
    // A column of one of SQLite's own types holds values of any kind, and each is converted as what it is.
    let from = match value {
        // A cast can repair a value in a spelling that is not shown.
        Value::Text(_) if matches!(from, Type::Bool | Type::Uuid) => {
            let usual = cast(value, Type::Text, from)?;
            return match from {
                Type::Bool => cast(usual.as_value(), from, to),
                _ => check_cast(from, to).map(|()| usual),
            };
        }
        _ if from.is_foreign() => from,
        Value::Real(_) if from.is_float() => from,
        Value::Real(_) => Type::Numeric,
        Value::Integer(_) => Type::Int8,
        Value::Blob(_) => Type::Bytea,
        Value::Text(_) | Value::Null => Type::Text,
    };
    check_cast(from, to)?;
    let zone = Zone::default();
    match (value, from, to) {
        (_, Type::Bool, _) => {
            let truth = boolean(value).ok_or_else(|| misfit(from))?;
            match to.is_text() {
                true => Ok(truth.to_string().into()),
                false => cast(Value::Integer(truth.into()), Type::Int8, to),
            }
        }
        (Value::Integer(integer), Type::Int8, Type::Bool) => Ok((integer != 0).into()),
        (Value::Integer(integer), ..) if to.is_integer() && is_in_range(to, integer) => {
            Ok(Datum::Integer(integer))
        }
        (Value::Real(real), Type::Float4 | Type::Float8, _) if to.is_integer() => {
            let integer = i64::try_from(real.round_ties_even() as i128).ok();
            let integer = integer.filter(|&integer| is_in_range(to, integer));
            integer
                .map(Datum::Integer)
                .ok_or_else(|| out_of_range(to, &format!("{real:?}")))
        }
        (Value::Real(real), Type::Float4, Type::Float8) => Ok(Datum::Real((real as f32).into())),
        (Value::Real(real), Type::Float8 | Type::Numeric, Type::Float8) => Ok(Datum::Real(real)),
        (Value::Real(real), Type::Float8, Type::Float4) => parse(&real.to_string(), to, &zone),
        (Value::Blob(_), Type::Bytea, Type::Uuid) => cast_through_text(value, to, to, &zone),
        _ if from.is_number() && to.is_number() => decimal::cast(value, from, to),
        _ => cast_through_text(value, from, to, &zone),
    }
}
