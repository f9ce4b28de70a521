//! Decodes a parameter, or a field of COPY, into the value that SQLite stores.
//!
//! Text is converted too. SQLite only coerces a text that meets a typed column, so with the text
//! `'0'` bound, `count(*) > $1` would be false, and no error would say why.

use dolerite_sql::postgres::time;
use dolerite_sql::postgres::{Type, Zone, decimal, value};
use dolerite_sql::{Value, Values};
use uuid::Uuid;

use super::{Format, array, numeric};
use crate::postgres::error::{PgError, Result, code, utf8};

const UNKNOWN_OID: u32 = 705;
const BPCHAR_OID: u32 = 1042;

/// How to read one parameter, or one column of COPY.
#[derive(Clone, Copy, PartialEq)]
pub enum Decoder {
    /// No type is known. Text stays text, so that `007` keeps its zeros, and binary input becomes a blob.
    Untyped,
    /// The client named the type.
    Named(Type),
    /// The SQL suggests the type. SQLite compares and stores numbers of any kind together, so
    /// `1.5` is accepted beside an integer column, as it is by SQLite itself.
    Inferred(Type),
    /// A `numeric` on its way to a text column, which keeps every digit.
    Digits,
    /// A type that SQLite has no counterpart of. Its text is stored as it comes.
    Foreign(u32),
}

impl Decoder {
    /// The decoder for a parameter to which Parse gave `oid`, which is zero if the client left the type to the server.
    pub fn for_parameter(oid: u32, inferred: Option<Type>) -> Self {
        match (oid, Type::from_oid(oid), inferred) {
            (0 | UNKNOWN_OID, _, inferred) => inferred.map_or(Self::Untyped, Self::Inferred),
            (_, Some(Type::Numeric), Some(Type::Text | Type::Varchar)) => Self::Digits,
            (_, Some(Type::Numeric), Some(Type::Decimal(_))) => Self::Named(Type::DECIMAL),
            (_, Some(named), _) => Self::Named(named),
            (_, None, _) => Self::Foreign(oid),
        }
    }

    pub fn oid(self) -> u32 {
        match self {
            Self::Untyped => 0,
            Self::Named(kind) | Self::Inferred(kind) => kind.oid(),
            Self::Digits => Type::Numeric.oid(),
            Self::Foreign(oid) => oid,
        }
    }

    #[inline]
    pub fn push(
        self,
        bytes: &[u8],
        format: Format,
        zone: &Zone,
        values: &mut Values,
    ) -> Result<()> {
        // Integer keys are by far the most common values, so they have a fast path.
        if let (Self::Inferred(Type::Int8) | Self::Named(Type::Int8), Format::Text) = (self, format)
            && let Some(integer) = plain_integer(bytes)
        {
            values.push(Value::Integer(integer));
            return Ok(());
        }
        self.push_any(bytes, format, zone, values)
    }

    fn push_any(
        self,
        bytes: &[u8],
        format: Format,
        zone: &Zone,
        values: &mut Values,
    ) -> Result<()> {
        match (self, format) {
            (Self::Named(kind) | Self::Inferred(kind), Format::Text) => {
                return self.push_text(kind, utf8(bytes)?, zone, values);
            }
            (Self::Named(kind) | Self::Inferred(kind), Format::Binary) => {
                return push_binary(kind, bytes, values);
            }
            (_, Format::Text) | (Self::Foreign(BPCHAR_OID), _) => values.push(text(utf8(bytes)?)),
            (Self::Untyped, Format::Binary) => values.push(Value::Blob(bytes)),
            (Self::Digits, Format::Binary) => {
                let digits = numeric::binary_to_text(bytes);
                values.push(text(&digits.ok_or_else(|| invalid_binary(Type::Numeric))?));
            }
            (Self::Foreign(oid), Format::Binary) => return Err(no_binary_form(oid)),
        }
        Ok(())
    }

    fn push_text(self, kind: Type, input: &str, zone: &Zone, values: &mut Values) -> Result<()> {
        match self {
            _ if kind.is_text() => values.push(text(input)),
            _ => match value::parse(input, kind, zone) {
                Ok(stored) => values.push(stored.as_value()),
                Err(error) => values.push(self.unusual_integer(kind, input).ok_or(error)?),
            },
        }
        Ok(())
    }

    /// A whole number with a point or an exponent. Where the SQL only suggests an integer, also a fraction or a boolean.
    #[cold]
    fn unusual_integer(self, kind: Type, input: &str) -> Option<Value<'static>> {
        let is_inferred = matches!(self, Self::Inferred(_));
        match input.trim_ascii() {
            _ if !kind.is_integer() => None,
            "t" | "true" | "TRUE" if is_inferred => Some(Value::Integer(1)),
            "f" | "false" | "FALSE" if is_inferred => Some(Value::Integer(0)),
            _ => decimal::parse_number(input, kind)
                .ok()
                .filter(|&number| match number {
                    Value::Real(_) => is_inferred,
                    _ => super::fits(number, kind),
                }),
        }
    }
}

pub(super) fn push_binary(kind: Type, bytes: &[u8], values: &mut Values) -> Result<()> {
    fn sized<const N: usize>(kind: Type, bytes: &[u8]) -> Result<[u8; N]> {
        bytes.try_into().map_err(|_| invalid_binary(kind))
    }
    let invalid = || invalid_binary(kind);
    let value = match kind {
        Type::Bool => Value::Integer((sized(kind, bytes)? != [0]).into()),
        Type::Int2 => Value::Integer(i16::from_be_bytes(sized(kind, bytes)?).into()),
        Type::Int4 => Value::Integer(i32::from_be_bytes(sized(kind, bytes)?).into()),
        Type::Int8 => Value::Integer(i64::from_be_bytes(sized(kind, bytes)?)),
        Type::Float4 => real(f32::from_be_bytes(sized(kind, bytes)?).into())?,
        Type::Float8 => real(f64::from_be_bytes(sized(kind, bytes)?))?,
        Type::Oid => Value::Integer(u32::from_be_bytes(sized(kind, bytes)?).into()),
        Type::Numeric | Type::Decimal(_) => {
            let digits = numeric::binary_to_text(bytes).ok_or_else(invalid)?;
            values.push(value::parse(&digits, kind, &Zone::default())?.as_value());
            return Ok(());
        }
        Type::Text | Type::Varchar | Type::Name | Type::Char => text(utf8(bytes)?),
        Type::Json | Type::Jsonb => {
            let version: &[u8] = if kind == Type::Jsonb { &[1] } else { &[] };
            let json = utf8(bytes.strip_prefix(version).ok_or_else(invalid)?)?;
            values.push(value::parse(json, kind, &Zone::default())?.as_value());
            return Ok(());
        }
        Type::Array(element) => {
            values.push(array::read(bytes, *element)?.as_value());
            return Ok(());
        }
        Type::Bytea => Value::Blob(bytes),
        Type::Uuid => {
            push_uuid(Uuid::from_bytes(sized(kind, bytes)?), values);
            return Ok(());
        }
        _ if time::is_temporal(kind) => {
            let stored = time::from_binary(bytes, kind);
            let stored = stored.ok_or_else(|| invalid().hint("Years run from 1 to 9999."))?;
            values.push(stored.as_value());
            return Ok(());
        }
        _ => return Err(no_binary_form(kind.oid())),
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

fn real(real: f64) -> Result<Value<'static>> {
    if real.is_nan() {
        let message = "SQLite has no NaN, and would store NULL in its place";
        return Err(PgError::new(code::OUT_OF_RANGE, message));
    }
    Ok(Value::Real(real))
}

fn push_uuid(uuid: Uuid, values: &mut Values) {
    values.push(text(
        uuid.hyphenated().encode_lower(&mut Uuid::encode_buffer()),
    ));
}

#[cold]
pub(super) fn invalid_binary(kind: Type) -> PgError {
    PgError::new(
        code::INVALID_BINARY,
        format!("invalid binary value for type {kind}"),
    )
}

#[cold]
fn no_binary_form(oid: u32) -> PgError {
    let message = format!("the type with OID {oid} is not supported in binary format");
    PgError::unsupported(message).hint("Send the value as text.")
}
