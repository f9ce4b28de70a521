//! The functions that operators and calls on booleans, `bytea` and `uuid` become.

use std::cmp::Ordering;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::extreme::choose;
use super::forms::{BOOL_SPELLINGS, parse_bytea, parse_hex};
use super::{boolean, bytes, uuid};
use crate::postgres::Type;
use crate::postgres::value::{misfit, write};
use crate::{Body, Code, Datum, Error, Function, Result, Value, excerpt};

/// The characters in a line of base64.
const LINE: usize = 76;
/// The most bytes that `encode` takes. SQLite limits a result only once it has been made.
const MAX_ENCODED: usize = 64 << 20;

pub const FUNCTIONS: &[Function] = &[
    // These give the usual form of a stored value. One that is not of the type stays as it is.
    Function::strict("pg_bool", 1, |x| {
        Ok(boolean(x[0]).map_or_else(|| x[0].into(), Datum::from))
    }),
    Function::strict("pg_uuid", 1, |x| {
        Ok(uuid(x[0]).map_or_else(|| x[0].into(), |uuid| spell_uuid(uuid, 0)))
    }),
    Function::strict("pg_bool_in_index", 1, |x| match x[0] {
        Value::Text(_) => Err(Error::new(
            Code::DatatypeMismatch,
            "a boolean column that a partial index tests holds text",
        )
        .with_hint("Repair it with UPDATE t SET c = c WHERE typeof(c) = 'text'.")),
        other => Ok(other.into()),
    }),
    Function::strict("pg_spelling", 3, spelling),
    Function::strict("pg_encode", 2, encode),
    Function::strict("pg_decode", 2, decode),
    Function::strict("pg_bytea_substr", 2, substring),
    Function::strict("pg_bytea_substr", 3, substring),
    Function {
        name: "pg_greatest",
        arity: None,
        body: Body::Scalar(|x| choose(x, Ordering::Greater)),
    },
    Function {
        name: "pg_least",
        arity: None,
        body: Body::Scalar(|x| choose(x, Ordering::Less)),
    },
];

/// The number of ways in which a boolean, a UUID or a `bytea` may be stored.
pub fn spelling_count(kind: Type) -> usize {
    match kind {
        Type::Bool => 1 + BOOL_SPELLINGS[0].len(),
        Type::Uuid => 5,
        _ => 2,
    }
}

/// `pg_spelling(value, type, n)` is the way with that number.
fn spelling(arguments: &[Value<'_>]) -> Result<Datum> {
    let (value, number) = (
        arguments[0],
        arguments[2].as_integer().unwrap_or(0) as usize,
    );
    let spelled = match arguments[1].as_integer().and_then(Type::from_code) {
        Some(Type::Bool) => boolean(value).map(|truth| {
            let word = BOOL_SPELLINGS[usize::from(truth)].get(number);
            word.map_or(truth.into(), |word| Value::Text(word.as_bytes()).into())
        }),
        Some(Type::Uuid) => uuid(value).map(|uuid| spell_uuid(uuid, number)),
        _ => bytes(value).map(|bytes| {
            if number == 0 {
                Value::Blob(bytes)
            } else {
                Value::Text(bytes)
            }
            .into()
        }),
    };
    Ok(spelled.unwrap_or_else(|| value.into()))
}

fn spell_uuid(uuid: uuid::Uuid, number: usize) -> Datum {
    let buffer = &mut uuid::Uuid::encode_buffer();
    let text = match number {
        0 => uuid.hyphenated().encode_lower(buffer),
        1 => uuid.hyphenated().encode_upper(buffer),
        2 => uuid.simple().encode_lower(buffer),
        3 => uuid.simple().encode_upper(buffer),
        _ => return Value::Blob(uuid.as_bytes()).into(),
    };
    Value::Text(text.as_bytes()).into()
}

/// Unlike SQLite's `substr`, this counts a negative start from the beginning.
fn substring(arguments: &[Value<'_>]) -> Result<Datum> {
    let data = bytes(arguments[0]).ok_or_else(|| misfit(Type::Bytea))?;
    let integer = |value: &Value<'_>| value.as_integer().ok_or_else(|| misfit(Type::Int4));
    let (start, length) = (
        integer(&arguments[1])?,
        arguments.get(2).map(integer).transpose()?,
    );
    if length.is_some_and(|length| length < 0) {
        return Err(Error::new(
            Code::InvalidArgument,
            "negative substring length not allowed",
        ));
    }
    let end = length.map_or(i64::MAX, |length| start.saturating_add(length));
    let offset = |position: i64| (position.clamp(1, data.len() as i64 + 1) - 1) as usize;
    Ok(Value::Blob(&data[offset(start)..offset(end)]).into())
}

enum Encoding {
    Hex,
    Base64,
    Escape,
}

fn encoding(name: Value<'_>) -> Result<Encoding> {
    let name = bytes(name).unwrap_or_default();
    match name {
        _ if name.eq_ignore_ascii_case(b"hex") => Ok(Encoding::Hex),
        _ if name.eq_ignore_ascii_case(b"base64") => Ok(Encoding::Base64),
        _ if name.eq_ignore_ascii_case(b"escape") => Ok(Encoding::Escape),
        _ => Err(Error::new(
            Code::InvalidArgument,
            format!("unrecognized encoding: {}", excerpt(name)),
        )
        .with_hint("The encodings are hex, base64 and escape.")),
    }
}

fn encode(arguments: &[Value<'_>]) -> Result<Datum> {
    let data = bytes(arguments[0]).ok_or_else(|| misfit(Type::Bytea))?;
    if data.len() > MAX_ENCODED {
        return Err(Error::new(Code::TooBig, "encode() takes at most 64 MiB"));
    }
    let mut text = Vec::new();
    match encoding(arguments[1])? {
        Encoding::Hex => text = hex::encode(data).into_bytes(),
        Encoding::Base64 => {
            let line = LINE / 4 * 3;
            for chunk in data.chunks(line) {
                text.extend(BASE64.encode(chunk).as_bytes());
                text.extend((chunk.len() == line).then_some(b'\n'));
            }
        }
        Encoding::Escape => data.iter().for_each(|&byte| match byte {
            0 | 0x80.. => write(&mut text, format_args!("\\{byte:03o}")),
            b'\\' => text.extend(b"\\\\"),
            _ => text.push(byte),
        }),
    }
    Ok(Datum::Text(text))
}

fn decode(arguments: &[Value<'_>]) -> Result<Datum> {
    let text = arguments[0].as_str().ok_or_else(|| misfit(Type::Text))?;
    let (data, name) = match encoding(arguments[1])? {
        Encoding::Hex => (parse_hex(text), "hex"),
        Encoding::Base64 => (
            BASE64
                .decode(String::from_iter(text.split_ascii_whitespace()))
                .ok(),
            "base64",
        ),
        Encoding::Escape => (
            parse_bytea(text).filter(|_| !text.starts_with("\\x")),
            "escape",
        ),
    };
    let invalid = || {
        Error::new(
            Code::InvalidArgument,
            format!("invalid {name} data: {}", excerpt(text.as_bytes())),
        )
    };
    data.map(Datum::Blob).ok_or_else(invalid)
}
