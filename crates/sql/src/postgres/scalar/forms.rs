//! The text forms of these types, and the stored values that count as one of each.

use uuid::Uuid;

use crate::postgres::Type;
use crate::postgres::value::{invalid_text, out_of_range, write, write_integer};
use crate::{Code, Datum, Error, Result, Value};

/// The texts that count as false and as true in a boolean column. Comparisons look for each, so no other is shown as
/// a boolean.
pub const BOOL_SPELLINGS: [&[&str]; 2] = [
    &[
        "f", "F", "false", "False", "FALSE", "n", "N", "no", "No", "NO", "off", "Off", "OFF",
    ],
    &[
        "t", "T", "true", "True", "TRUE", "y", "Y", "yes", "Yes", "YES", "on", "On", "ON",
    ],
];

pub fn parse(text: &str, kind: Type) -> Result<Datum> {
    let trimmed = text.trim_ascii();
    let invalid = || invalid_text(kind, text);
    Ok(match kind {
        Type::Bool => parse_bool(trimmed).ok_or_else(invalid)?.into(),
        Type::Bytea => Datum::Blob(parse_bytea(text).ok_or_else(invalid)?),
        Type::Uuid => parse_uuid(trimmed).ok_or_else(invalid)?.to_string().into(),
        Type::Float4 | Type::Float8 => {
            let parsed: f64 = trimmed.parse().map_err(|_| invalid())?;
            // A `float4` is kept as the double that prints as it does.
            let parsed = match kind {
                Type::Float4 => trimmed.parse().map(widen).map_err(|_| invalid())?,
                _ => parsed,
            };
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
        _ => {
            let integer = parse_integer(trimmed).ok_or_else(invalid)?;
            let integer = i64::try_from(integer)
                .ok()
                .filter(|&integer| is_in_range(kind, integer));
            Datum::Integer(integer.ok_or_else(|| out_of_range(kind, text))?)
        }
    })
}

pub fn print(value: Value<'_>, kind: Type, out: &mut Vec<u8>) -> Option<()> {
    match kind {
        Type::Bool => out.push(if boolean(value)? { b't' } else { b'f' }),
        Type::Bytea => hex_text(bytes(value)?, out),
        Type::Uuid => write(out, format_args!("{}", uuid(value)?)),
        Type::Float4 => real_text(widen(narrow(value)?), 1e6, out),
        Type::Float8 => real_text(real(value)?, 1e15, out),
        _ => write_integer(
            integer(value).filter(|&integer| is_in_range(kind, integer))?,
            out,
        ),
    }
    Some(())
}

pub fn is_in_range(kind: Type, integer: i64) -> bool {
    match kind {
        Type::Int2 => i16::try_from(integer).is_ok(),
        Type::Int4 => i32::try_from(integer).is_ok(),
        Type::Int8 => true,
        _ => u32::try_from(integer).is_ok(),
    }
}

fn widen(real: f32) -> f64 {
    real.to_string().parse().expect("a float prints as one")
}

/// Reads digits, which may have underscores between them and a prefix such as `0x`. A number too large saturates.
fn parse_integer(text: &str) -> Option<i128> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (radix, digits) = match unsigned.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => (16, digits),
        Some(("0o" | "0O", digits)) => (8, digits),
        Some(("0b" | "0B", digits)) => (2, digits),
        _ => (10, unsigned),
    };
    let mut magnitude = 0_i128;
    for group in digits.split('_') {
        (!group.is_empty()).then_some(())?;
        for digit in group.chars() {
            magnitude = magnitude
                .saturating_mul(radix.into())
                .saturating_add(digit.to_digit(radix)?.into());
        }
    }
    Some(if text.starts_with('-') {
        -magnitude
    } else {
        magnitude
    })
}

/// Reads `1`, `0`, `on` or `off`, or the start of `true`, `false`, `yes` or `no`, in either case.
pub fn parse_bool(text: &str) -> Option<bool> {
    let begins = |word: &&str| {
        word.get(..text.len())
            .is_some_and(|start| start.eq_ignore_ascii_case(text))
    };
    match (
        ["true", "yes", "on", "1"].iter().any(begins),
        ["false", "no", "off", "0"].iter().any(begins),
    ) {
        (true, true) | (false, false) => None,
        (truth, _) => Some(truth),
    }
}

/// Reads 32 hex digits, which may be in braces and have a hyphen after any four.
fn parse_uuid(text: &str) -> Option<Uuid> {
    Uuid::try_parse(text).ok().or_else(|| {
        let bare = text
            .strip_prefix('{')
            .map_or(Some(text), |rest| rest.strip_suffix('}'))?;
        let is_grouped = bare
            .split('-')
            .all(|group| !group.is_empty() && group.len() % 4 == 0);
        Uuid::try_parse(&bare.replace('-', ""))
            .ok()
            .filter(|_| is_grouped)
    })
}

/// Reads pairs of hex digits, which may have white space between them.
pub fn parse_hex(text: &str) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(text.len() / 2);
    for digits in text.split_ascii_whitespace() {
        let start = bytes.len();
        bytes.resize(start + digits.len() / 2, 0);
        hex::decode_to_slice(digits, &mut bytes[start..]).ok()?;
    }
    Some(bytes)
}

/// Parses the hex format, which starts with `\x`, or else the escape format, with its `\\` and octal `\ooo`.
pub fn parse_bytea(text: &str) -> Option<Vec<u8>> {
    if let Some(digits) = text.strip_prefix("\\x") {
        return parse_hex(digits);
    }
    let mut bytes = Vec::with_capacity(text.len());
    let mut rest = text;
    while let Some((plain, escaped)) = rest.split_once('\\') {
        bytes.extend(plain.as_bytes());
        let (byte, length) = match escaped.starts_with('\\') {
            true => (b'\\', 1),
            false => (
                u8::from_str_radix(
                    escaped.get(..3).filter(|digits| !digits.starts_with('+'))?,
                    8,
                )
                .ok()?,
                3,
            ),
        };
        bytes.push(byte);
        rest = &escaped[length..];
    }
    bytes.extend(rest.as_bytes());
    Some(bytes)
}

/// Appends the shortest digits that read back as `real`, laid out as PostgreSQL does.
fn real_text(real: f64, plain_below: f64, out: &mut Vec<u8>) {
    if real.is_infinite() {
        out.extend(infinity(real).as_bytes());
    } else if real == 0.0 || (1e-4..plain_below).contains(&real.abs()) {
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
        Value::Text(text) => [false, true].into_iter().find(|&truth| {
            BOOL_SPELLINGS[usize::from(truth)]
                .iter()
                .any(|word| word.as_bytes() == text)
        }),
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
        // Comparisons look for these spellings only, so no other is shown as a UUID.
        Value::Text(text) => {
            let is_mixed =
                text.iter().any(u8::is_ascii_lowercase) && text.iter().any(u8::is_ascii_uppercase);
            Uuid::try_parse_ascii(text)
                .ok()
                .filter(|_| text.len() <= 36 && !is_mixed)
        }
        Value::Blob(bytes) => Uuid::from_slice(bytes).ok(),
        _ => None,
    }
}
