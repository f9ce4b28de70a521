//! Encodes a value from SQLite in the type and format that were described to the client.

use dolerite_node::Value;
use uuid::Uuid;

use super::datetime::{Excess, Moment};
use super::{Format, numeric, parse_bool, print};
use crate::postgres::typing::PgType;

/// Appends `value` as a `kind`, or returns `None` if it would not be the same value then.
/// A column of no `kind` is described as text, and holds the text of a value of any kind.
#[inline]
pub fn encode(
    value: Value<'_>,
    kind: Option<PgType>,
    format: Format,
    out: &mut Vec<u8>,
) -> Option<()> {
    match (kind, value, format) {
        (Some(PgType::Int8), Value::Integer(integer), Format::Text) => integer_text(integer, out),
        (Some(PgType::Int8), Value::Integer(integer), Format::Binary) => {
            out.extend(integer.to_be_bytes());
        }
        (Some(kind), ..) => convert(value, kind, format, out)?,
        (None, Value::Blob(bytes), _) => hex_text(bytes, out),
        (None, ..) => text(value, out)?,
    }
    Some(())
}

/// Whether [`encode`] can send `value` as a `kind`.
#[inline]
pub fn fits(value: Value<'_>, kind: PgType) -> bool {
    match (kind, value) {
        (_, Value::Null)
        | (PgType::Int8, Value::Integer(_))
        | (PgType::Float8, Value::Real(_))
        | (PgType::Numeric, Value::Integer(_) | Value::Real(_))
        | (PgType::Text | PgType::Varchar | PgType::Json | PgType::Jsonb, Value::Text(_))
        | (PgType::Bytea, Value::Blob(_)) => true,
        _ => convert(value, kind, Format::Binary, &mut Vec::new()).is_some(),
    }
}

fn convert(value: Value<'_>, kind: PgType, format: Format, out: &mut Vec<u8>) -> Option<()> {
    use Format::{Binary, Text};
    match (kind, format) {
        (PgType::Text | PgType::Varchar | PgType::Json, _) | (PgType::Jsonb, Text) => {
            text(value, out)?;
        }
        (PgType::Jsonb, Binary) => {
            out.push(1);
            text(value, out)?;
        }
        (PgType::Bool, Text) => out.push(if boolean(value)? { b't' } else { b'f' }),
        (PgType::Bool, Binary) => out.push(boolean(value)?.into()),
        (PgType::Int2, Text) => integer_text(integer::<i16>(value)?, out),
        (PgType::Int4, Text) => integer_text(integer::<i32>(value)?, out),
        (PgType::Int8, Text) => integer_text(integer::<i64>(value)?, out),
        (PgType::Int2, Binary) => out.extend(integer::<i16>(value)?.to_be_bytes()),
        (PgType::Int4, Binary) => out.extend(integer::<i32>(value)?.to_be_bytes()),
        (PgType::Int8, Binary) => out.extend(integer::<i64>(value)?.to_be_bytes()),
        (PgType::Float4, Text) => real_text(narrow(value)?.to_string().parse().ok()?, out),
        (PgType::Float4, Binary) => out.extend(narrow(value)?.to_be_bytes()),
        (PgType::Float8, Text) => real_text(real(value)?, out),
        (PgType::Float8, Binary) => out.extend(real(value)?.to_be_bytes()),
        (PgType::Numeric, Text) => out.extend(decimal(value)?.as_bytes()),
        (PgType::Numeric, Binary) => numeric::text_to_binary(&decimal(value)?, out),
        (PgType::Bytea, Text) => hex_text(bytes(value)?, out),
        (PgType::Bytea, Binary) => out.extend_from_slice(bytes(value)?),
        (PgType::Date | PgType::Timestamp | PgType::TimestampTz, _) => {
            let moment = Moment::parse(string(value)?, kind, Excess::Refuse)?;
            match format {
                Text => moment.write_text(kind, out),
                Binary => moment.write_binary(kind, out),
            }
        }
        (PgType::Uuid, Text) => print(out, format_args!("{}", uuid(value)?)),
        (PgType::Uuid, Binary) => out.extend(uuid(value)?.as_bytes()),
    }
    Some(())
}

fn text(value: Value<'_>, out: &mut Vec<u8>) -> Option<()> {
    match value {
        Value::Integer(integer) => integer_text(integer, out),
        // A real keeps its point, as SQLite prints it, because nothing else tells this 1.0 from the integer 1.
        Value::Real(real) if real.is_finite() => print(out, format_args!("{real:?}")),
        Value::Real(real) => real_text(real, out),
        _ => out.extend_from_slice(string(value)?.as_bytes()),
    }
    Some(())
}

fn integer_text(integer: impl itoa::Integer, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(integer).as_bytes());
}

/// Appends the shortest digits that read back as `real`, laid out as PostgreSQL does.
fn real_text(real: f64, out: &mut Vec<u8>) {
    if real.is_infinite() {
        out.extend(infinity(real).as_bytes());
    } else if real == 0.0 || (1e-4..1e15).contains(&real.abs()) {
        print(out, format_args!("{real}"));
    } else {
        let text = format!("{real:e}");
        let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
        let (sign, digits) = exponent
            .strip_prefix('-')
            .map_or(('+', exponent), |rest| ('-', rest));
        print(out, format_args!("{mantissa}e{sign}{digits:0>2}"));
    }
}

fn infinity(real: f64) -> &'static str {
    if real < 0.0 { "-Infinity" } else { "Infinity" }
}

fn hex_text(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend(b"\\x");
    let start = out.len();
    out.resize(start + 2 * bytes.len(), 0);
    hex::encode_to_slice(bytes, &mut out[start..]).expect("there is room for two digits a byte");
}

fn string(value: Value<'_>) -> Option<&str> {
    match value {
        Value::Text(bytes) => str::from_utf8(bytes).ok(),
        _ => None,
    }
}

fn bytes(value: Value<'_>) -> Option<&[u8]> {
    match value {
        Value::Text(bytes) | Value::Blob(bytes) => Some(bytes),
        _ => None,
    }
}

fn boolean(value: Value<'_>) -> Option<bool> {
    match value {
        Value::Text(_) => parse_bool(string(value)?),
        _ => integer::<u8>(value)
            .filter(|&bit| bit <= 1)
            .map(|bit| bit == 1),
    }
}

fn integer<T: TryFrom<i128>>(value: Value<'_>) -> Option<T> {
    match value {
        Value::Integer(integer) => T::try_from(integer.into()).ok(),
        Value::Real(real) if real.fract() == 0.0 => T::try_from(real as i128).ok(),
        _ => None,
    }
}

fn real(value: Value<'_>) -> Option<f64> {
    match value {
        Value::Real(real) => Some(real),
        Value::Integer(integer) => {
            Some(integer as f64).filter(|&real| real as i128 == integer.into())
        }
        _ => None,
    }
}

/// The `float4` that equals `value` or prints as it, if there is one.
fn narrow(value: Value<'_>) -> Option<f32> {
    let real = real(value)?;
    let narrow = real as f32;
    (f64::from(narrow) == real || narrow.to_string().parse() == Ok(real)).then_some(narrow)
}

fn decimal(value: Value<'_>) -> Option<String> {
    match value {
        Value::Integer(integer) => Some(integer.to_string()),
        Value::Real(real) if real.is_finite() => Some(real.to_string()),
        Value::Real(real) => Some(infinity(real).to_owned()),
        _ => None,
    }
}

fn uuid(value: Value<'_>) -> Option<Uuid> {
    match value {
        Value::Text(text) => Uuid::try_parse_ascii(text).ok(),
        Value::Blob(bytes) => Uuid::from_slice(bytes).ok(),
        _ => None,
    }
}
