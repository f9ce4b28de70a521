//! The text forms of these types, and the stored values that count as one of each.

use uuid::Uuid;

use crate::postgres::value::{invalid_text, out_of_range, write, write_integer};
use crate::postgres::{Type, decimal};
use crate::{Code, Datum, Error, Result, Value};

pub fn parse(text: &str, kind: Type) -> Result<Datum> {
    let trimmed = text.trim_ascii();
    let invalid = || invalid_text(kind, text);
    Ok(match kind {
        Type::Bool => parse_bool(trimmed).ok_or_else(invalid)?.into(),
        Type::Bytea => Datum::Blob(parse_bytea(text).ok_or_else(invalid)?),
        Type::Uuid => Uuid::try_parse(trimmed)
            .map_err(|_| invalid())?
            .to_string()
            .into(),
        Type::Float4 | Type::Float8 => {
            let parsed: f64 = trimmed.parse().map_err(|_| invalid())?;
            let mut mantissa = trimmed.bytes().take_while(|byte| !b"eE".contains(byte));
            let has_digits = mantissa.any(|byte| matches!(byte, b'1'..=b'9'));
            if has_digits && (parsed.is_infinite() || parsed == 0.0) {
                return Err(out_of_range(kind, text));
            }
            if parsed.is_nan() {
                let message = "SQLite has no NaN, and would store NULL in its place";
                return Err(Error::new(Code::OutOfRange, message));
            }
            Datum::Real(parsed)
        }
        _ => match decimal::parse(text, kind)? {
            Value::Integer(integer) if is_in_range(kind, integer) => Datum::Integer(integer),
            Value::Integer(_) => return Err(out_of_range(kind, text)),
            _ => return Err(invalid()),
        },
    })
}

pub fn print(value: Value<'_>, kind: Type, out: &mut Vec<u8>) -> Option<()> {
    match kind {
        Type::Bool => out.push(if boolean(value)? { b't' } else { b'f' }),
        Type::Bytea => hex_text(bytes(value)?, out),
        Type::Uuid => write(out, format_args!("{}", uuid(value)?)),
        Type::Float4 => real_text(narrow(value)?.to_string().parse().ok()?, out),
        Type::Float8 => real_text(real(value)?, out),
        _ => write_integer(
            integer(value).filter(|&integer| is_in_range(kind, integer))?,
            out,
        ),
    }
    Some(())
}

fn is_in_range(kind: Type, integer: i64) -> bool {
    match kind {
        Type::Int2 => i16::try_from(integer).is_ok(),
        Type::Int4 => i32::try_from(integer).is_ok(),
        Type::Int8 => true,
        _ => u32::try_from(integer).is_ok(),
    }
}

pub fn parse_bool(text: &str) -> Option<bool> {
    let among = |words: [&str; 6]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    if among(["t", "true", "1", "on", "y", "yes"]) {
        Some(true)
    } else {
        among(["f", "false", "0", "off", "n", "no"]).then_some(false)
    }
}

/// Parses the hex format, which starts with `\x`, or else the escape format, with its `\\` and octal `\ooo`.
fn parse_bytea(text: &str) -> Option<Vec<u8>> {
    if let Some(digits) = text.strip_prefix("\\x") {
        return hex::decode(digits).ok();
    }
    let mut bytes = Vec::with_capacity(text.len());
    let mut rest = text;
    while let Some((plain, escaped)) = rest.split_once('\\') {
        bytes.extend(plain.as_bytes());
        let (byte, length) = match escaped.starts_with('\\') {
            true => (b'\\', 1),
            false => (u8::from_str_radix(escaped.get(..3)?, 8).ok()?, 3),
        };
        bytes.push(byte);
        rest = &escaped[length..];
    }
    bytes.extend(rest.as_bytes());
    Some(bytes)
}

/// Appends the shortest digits that read back as `real`, laid out as PostgreSQL does.
fn real_text(real: f64, out: &mut Vec<u8>) {
    if real.is_infinite() {
        out.extend(infinity(real).as_bytes());
    } else if real == 0.0 || (1e-4..1e15).contains(&real.abs()) {
        write(out, format_args!("{real}"));
    } else {
        let text = format!("{real:e}");
        let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, "0"));
        let (sign, digits) = exponent
            .strip_prefix('-')
            .map_or(('+', exponent), |rest| ('-', rest));
        write(out, format_args!("{mantissa}e{sign}{digits:0>2}"));
    }
}

pub fn infinity(real: f64) -> &'static str {
    if real < 0.0 { "-Infinity" } else { "Infinity" }
}

fn hex_text(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend(b"\\x");
    let start = out.len();
    out.resize(start + 2 * bytes.len(), 0);
    hex::encode_to_slice(bytes, &mut out[start..]).expect("there is room for two digits a byte");
}

pub fn bytes(value: Value<'_>) -> Option<&[u8]> {
    match value {
        Value::Text(bytes) | Value::Blob(bytes) => Some(bytes),
        _ => None,
    }
}

pub fn boolean(value: Value<'_>) -> Option<bool> {
    match value {
        Value::Text(_) => parse_bool(value.as_str()?),
        _ => integer::<u8>(value)
            .filter(|&bit| bit <= 1)
            .map(|bit| bit == 1),
    }
}

pub fn integer<T: TryFrom<i128>>(value: Value<'_>) -> Option<T> {
    match value {
        Value::Integer(integer) => T::try_from(integer.into()).ok(),
        Value::Real(real) if real.fract() == 0.0 => T::try_from(real as i128).ok(),
        _ => None,
    }
}

pub fn real(value: Value<'_>) -> Option<f64> {
    match value {
        Value::Real(real) => Some(real),
        Value::Integer(integer) => {
            Some(integer as f64).filter(|&real| real as i128 == integer.into())
        }
        _ => None,
    }
}

/// The `float4` that equals `value` or prints as it, if there is one.
pub fn narrow(value: Value<'_>) -> Option<f32> {
    let real = real(value)?;
    let narrow = real as f32;
    (f64::from(narrow) == real || narrow.to_string().parse() == Ok(real)).then_some(narrow)
}

pub fn uuid(value: Value<'_>) -> Option<Uuid> {
    match value {
        Value::Text(text) => Uuid::try_parse_ascii(text).ok(),
        Value::Blob(bytes) => Uuid::from_slice(bytes).ok(),
        _ => None,
    }
}
