//! Decodes a parameter, or a field of COPY, into the value that SQLite stores.
//!
//! Text is converted too. SQLite only coerces a text that meets a typed column, so with the text
//! `'0'` bound, `count(*) > $1` would be false, and no error would say why.

use dolerite_node::{Value, Values};
use uuid::Uuid;

use super::Format;
use super::datetime::{self, Excess, Moment};
use super::numeric::{self, ParseError};
use crate::postgres::error::{PgError, Result, code, excerpt, utf8};
use crate::postgres::typing::PgType;

const NAME_OID: u32 = 19;
const UNKNOWN_OID: u32 = 705;
const BPCHAR_OID: u32 = 1042;
const TIME_OID: u32 = 1083;

/// How to read one parameter, or one column of COPY.
#[derive(Clone, Copy)]
pub enum Decoder {
    /// No type is known. Text stays text, so that `007` keeps its zeros, and binary input becomes a blob.
    Untyped,
    /// The client named the type.
    Named(PgType),
    /// The SQL suggests the type. SQLite compares and stores numbers of any kind together, so
    /// `1.5` is accepted beside an integer column, as it is by SQLite itself.
    Inferred(PgType),
    /// The type is that of a COPY's column. A part of a date for which the type has no room is an error here.
    Column(PgType),
    /// A `numeric` on its way to a text column, which keeps every digit.
    Digits,
    /// A type that SQLite has no counterpart of. Its text is stored as it comes.
    Foreign(u32),
}

impl Decoder {
    /// The decoder for a parameter to which Parse gave `oid`, which is zero if the client left the type to the server.
    pub fn for_parameter(oid: u32, inferred: Option<PgType>) -> Self {
        match (oid, PgType::from_oid(oid), inferred) {
            (0 | UNKNOWN_OID, _, inferred) => inferred.map_or(Self::Untyped, Self::Inferred),
            (_, Some(PgType::Numeric), Some(PgType::Text | PgType::Varchar)) => Self::Digits,
            (_, Some(named), _) => Self::Named(named),
            (_, None, _) => Self::Foreign(oid),
        }
    }

    pub fn oid(self) -> u32 {
        match self {
            Self::Untyped => 0,
            Self::Named(kind) | Self::Inferred(kind) | Self::Column(kind) => kind.oid(),
            Self::Digits => PgType::Numeric.oid(),
            Self::Foreign(oid) => oid,
        }
    }

    #[inline]
    pub fn push(self, bytes: &[u8], format: Format, values: &mut Values) -> Result<()> {
        // Integer keys are by far the most common values, so they have a fast path.
        if let (Self::Inferred(PgType::Int8) | Self::Column(PgType::Int8), Format::Text) =
            (self, format)
            && let Some(integer) = plain_integer(bytes)
        {
            values.push(Value::Integer(integer));
            return Ok(());
        }
        self.push_any(bytes, format, values)
    }

    fn push_any(self, bytes: &[u8], format: Format, values: &mut Values) -> Result<()> {
        match (self, format) {
            (Self::Named(kind) | Self::Inferred(kind) | Self::Column(kind), Format::Text) => {
                return self.push_text(kind, utf8(bytes)?, values);
            }
            (Self::Named(kind) | Self::Inferred(kind) | Self::Column(kind), Format::Binary) => {
                return push_binary(kind, bytes, values);
            }
            (_, Format::Text) | (Self::Foreign(NAME_OID | BPCHAR_OID), _) => {
                values.push(text(utf8(bytes)?));
            }
            (Self::Untyped, Format::Binary) => values.push(Value::Blob(bytes)),
            (Self::Digits, Format::Binary) => {
                let digits = numeric::binary_to_text(bytes);
                values.push(text(&digits.ok_or_else(|| invalid_binary("numeric"))?));
            }
            (Self::Foreign(TIME_OID), Format::Binary) => {
                let time = datetime::time_of_day(bytes);
                values.push(text(&time.ok_or_else(|| invalid_binary("time"))?));
            }
            (Self::Foreign(oid), Format::Binary) => {
                let message = format!("the type with OID {oid} is not supported in binary format");
                return Err(PgError::unsupported(message).hint("Send the value as text."));
            }
        }
        Ok(())
    }

    fn push_text(self, kind: PgType, input: &str, values: &mut Values) -> Result<()> {
        let trimmed = input.trim_ascii();
        let invalid = || invalid_text(kind, input);
        match kind {
            PgType::Text | PgType::Varchar | PgType::Json | PgType::Jsonb => {
                values.push(text(input));
            }
            PgType::Int2 | PgType::Int4 | PgType::Int8 => values.push(match trimmed.parse() {
                Ok(integer) if is_in_range(kind, integer) => Value::Integer(integer),
                _ => self.unusual_integer(kind, trimmed)?,
            }),
            PgType::Float4 | PgType::Float8 => {
                let parsed: f64 = trimmed.parse().map_err(|_| invalid())?;
                let mut mantissa = trimmed.bytes().take_while(|byte| !b"eE".contains(byte));
                let has_digits = mantissa.any(|byte| matches!(byte, b'1'..=b'9'));
                if has_digits && (parsed.is_infinite() || parsed == 0.0) {
                    return Err(out_of_range(kind, input));
                }
                values.push(real(parsed)?);
            }
            PgType::Numeric => values.push(number(kind, trimmed)?),
            PgType::Bool => values.push(Value::Integer(
                parse_bool(trimmed).ok_or_else(invalid)?.into(),
            )),
            PgType::Bytea => values.push(Value::Blob(&parse_bytea(input).ok_or_else(invalid)?)),
            PgType::Uuid => push_uuid(Uuid::try_parse(trimmed).map_err(|_| invalid())?, values),
            PgType::Date | PgType::Timestamp | PgType::TimestampTz => {
                let excess = match self {
                    Self::Column(_) => Excess::RefuseButRound,
                    _ => Excess::Ignore,
                };
                let moment = Moment::parse(trimmed, kind, excess).ok_or_else(invalid)?;
                push_moment(moment, kind, values);
            }
        }
        Ok(())
    }

    #[cold]
    fn unusual_integer(self, kind: PgType, input: &str) -> Result<Value<'static>> {
        if let (Self::Inferred(_), "t" | "f" | "true" | "false" | "TRUE" | "FALSE") = (self, input)
        {
            return Ok(Value::Integer(input.starts_with(['t', 'T']).into()));
        }
        match (self, number(kind, input)?) {
            (_, Value::Integer(integer)) if is_in_range(kind, integer) => {
                Ok(Value::Integer(integer))
            }
            (_, Value::Integer(_)) => Err(out_of_range(kind, input)),
            (Self::Inferred(_), number) => Ok(number),
            _ => Err(invalid_text(kind, input)),
        }
    }
}

fn push_binary(kind: PgType, bytes: &[u8], values: &mut Values) -> Result<()> {
    fn sized<const N: usize>(kind: PgType, bytes: &[u8]) -> Result<[u8; N]> {
        bytes.try_into().map_err(|_| invalid_binary(kind.name()))
    }
    let invalid = || invalid_binary(kind.name());
    let value = match kind {
        PgType::Bool => Value::Integer((sized(kind, bytes)? != [0]).into()),
        PgType::Int2 => Value::Integer(i16::from_be_bytes(sized(kind, bytes)?).into()),
        PgType::Int4 => Value::Integer(i32::from_be_bytes(sized(kind, bytes)?).into()),
        PgType::Int8 => Value::Integer(i64::from_be_bytes(sized(kind, bytes)?)),
        PgType::Float4 => real(f32::from_be_bytes(sized(kind, bytes)?).into())?,
        PgType::Float8 => real(f64::from_be_bytes(sized(kind, bytes)?))?,
        PgType::Numeric => number(kind, &numeric::binary_to_text(bytes).ok_or_else(invalid)?)?,
        PgType::Text | PgType::Varchar | PgType::Json => text(utf8(bytes)?),
        PgType::Jsonb => text(utf8(bytes.strip_prefix(&[1]).ok_or_else(invalid)?)?),
        PgType::Bytea => Value::Blob(bytes),
        PgType::Uuid => {
            push_uuid(Uuid::from_bytes(sized(kind, bytes)?), values);
            return Ok(());
        }
        PgType::Date | PgType::Timestamp | PgType::TimestampTz => {
            let moment = Moment::from_binary(bytes, kind);
            let moment = moment.ok_or_else(|| invalid().hint("Years run from 1 to 9999."))?;
            push_moment(moment, kind, values);
            return Ok(());
        }
    };
    values.push(value);
    Ok(())
}

fn text(text: &str) -> Value<'_> {
    Value::Text(text.as_bytes())
}

/// Parses text that has only digits, and too few of them to overflow.
#[inline]
fn plain_integer(digits: &[u8]) -> Option<i64> {
    let start = (1..=18).contains(&digits.len()).then_some(0)?;
    digits.iter().try_fold(start, |sum, &digit| {
        digit
            .is_ascii_digit()
            .then(|| sum * 10 + i64::from(digit - b'0'))
    })
}

fn is_in_range(kind: PgType, integer: i64) -> bool {
    match kind {
        PgType::Int2 => i16::try_from(integer).is_ok(),
        PgType::Int4 => i32::try_from(integer).is_ok(),
        _ => true,
    }
}

fn real(real: f64) -> Result<Value<'static>> {
    if real.is_nan() {
        let message = "SQLite has no NaN, and would store NULL in its place";
        return Err(PgError::new(code::OUT_OF_RANGE, message));
    }
    Ok(Value::Real(real))
}

fn number(kind: PgType, input: &str) -> Result<Value<'static>> {
    numeric::parse(input).map_err(|error| match error {
        ParseError::NotANumber => invalid_text(kind, input),
        ParseError::Inexact => {
            let shown = excerpt(input.as_bytes());
            let message = format!("SQLite's integers and reals cannot hold {shown} exactly");
            PgError::new(code::OUT_OF_RANGE, message)
                .hint("Round it to 15 digits, or keep it in a TEXT column.")
        }
    })
}

fn push_uuid(uuid: Uuid, values: &mut Values) {
    values.push(text(
        uuid.hyphenated().encode_lower(&mut Uuid::encode_buffer()),
    ));
}

fn push_moment(moment: Moment, kind: PgType, values: &mut Values) {
    let mut stored = Vec::with_capacity(32);
    moment.write_stored(kind, &mut stored);
    values.push(Value::Text(&stored));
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

#[cold]
fn invalid_text(kind: PgType, input: &str) -> PgError {
    let shown = excerpt(input.as_bytes());
    let message = format!("invalid input syntax for type {}: {shown}", kind.name());
    let example = match kind {
        PgType::Date => "2026-01-31",
        PgType::Timestamp => "2026-01-31 23:59:59.5",
        PgType::TimestampTz => "2026-01-31 23:59:59.5+01:00",
        _ => return PgError::new(code::INVALID_TEXT, message),
    };
    PgError::new(code::INVALID_DATETIME, message).hint(format!("Write it like {example}."))
}

#[cold]
fn invalid_binary(name: &str) -> PgError {
    PgError::new(
        code::INVALID_BINARY,
        format!("invalid binary value for type {name}"),
    )
}

#[cold]
fn out_of_range(kind: PgType, input: &str) -> PgError {
    let shown = excerpt(input.as_bytes());
    let message = format!("value {shown} is out of range for type {}", kind.name());
    PgError::new(code::OUT_OF_RANGE, message)
}
