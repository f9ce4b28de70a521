//! The functions that operators and calls on booleans, `bytea` and `uuid` become.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::forms::{parse_bytea, parse_hex};
use super::{boolean, bytes, uuid};
use crate::postgres::Type;
use crate::postgres::value::{misfit, write};
use crate::{Code, Datum, Error, Function, Result, Value, excerpt};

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
        Ok(uuid(x[0]).map_or_else(|| x[0].into(), |uuid| uuid.to_string().into()))
    }),
    Function::strict("pg_uuid_spelling", 2, uuid_spelling),
    Function::strict("pg_encode", 2, encode),
    Function::strict("pg_decode", 2, decode),
];

/// The number of ways in which a UUID may be stored.
pub const UUID_SPELLINGS: i64 = 5;

/// `pg_uuid_spelling(uuid, n)` is the way with that number.
fn uuid_spelling(arguments: &[Value<'_>]) -> Result<Datum> {
    let Some(uuid) = uuid(arguments[0]) else {
        return Ok(arguments[0].into());
    };
    let buffer = &mut uuid::Uuid::encode_buffer();
    let text = match arguments[1].as_integer() {
        Some(0) => uuid.hyphenated().encode_lower(buffer),
        Some(1) => uuid.hyphenated().encode_upper(buffer),
        Some(2) => uuid.simple().encode_lower(buffer),
        Some(3) => uuid.simple().encode_upper(buffer),
        _ => return Ok(Value::Blob(uuid.as_bytes()).into()),
    };
    Ok(Value::Text(text.as_bytes()).into())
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
