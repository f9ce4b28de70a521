//! `json` and `jsonb`, both held as text.
//!
//! A column declared with either name has NUMERIC affinity, which turns the text of a bare number into an integer or
//! a real. A number that would lose its spelling that way, such as `1.10`, is held as a blob of a space and its text.
//! Affinity leaves blobs alone, and SQLite's JSON functions read this one as text, because the space keeps it from
//! being valid in SQLite's own binary JSON.

mod blob;
mod build;
mod document;
mod edit;
mod extract;
mod functions;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod jsonb;
mod number;
mod rules;

use std::borrow::Cow;

pub(super) use document::write_string;
pub(super) use extract::{in_view, make_native_beside_numbers, use_index};
pub(super) use functions::FUNCTIONS;
pub(super) use rules::Rules;

use super::time::Zone;
use super::{Type, value};
use crate::{Code, Datum, Error, Result, Value};
use document::{Json, Kind};
use jsonb::Style;

/// A real keeps this many digits, in any version of SQLite.
const SAFE_DIGITS: usize = 15;

/// The stored form of a literal or a parameter.
pub(super) fn parse(text: &str, kind: Type) -> Result<Datum> {
    let json = Json::parse(text)?;
    Ok(stored(match kind {
        Type::Jsonb => jsonb::normalise(json, Style::Normal)?,
        _ => text.to_owned(),
    }))
}

pub(super) fn print(value: Value<'_>, kind: Type, out: &mut Vec<u8>) -> Option<()> {
    let text = text_of(value).ok()?;
    match kind {
        Type::Jsonb => out.extend(normalised(&text).ok()?.bytes()),
        _ => out.extend(Json::parse(&text).ok().map(|_| text.bytes())?),
    }
    Some(())
}

/// A cast from or to `json` or `jsonb`.
pub(super) fn cast(value: Value<'_>, from: Type, to: Type, zone: &Zone) -> Result<Datum> {
    if !from.is_json() || to.is_json() {
        // SQLite's users store numbers and its binary JSON in such columns, so any type's value is read as JSON.
        return parse(&text_of(value)?, to);
    }
    let text = text_of(value)?;
    let json = Json::parse(&text)?;
    match json.kind() {
        _ if to.is_text() => value::cast_through_text(value, from, to, zone),
        Kind::Null => Ok(Datum::Null),
        Kind::Boolean if to == Type::Bool => Ok((json.text() == "true").into()),
        Kind::Number if to.is_integer() => {
            let number = value::parse(json.text(), Type::DECIMAL, zone)?;
            value::cast(number.as_value(), Some(Type::DECIMAL), to, zone)
        }
        Kind::Number if to.is_number() => value::parse(json.text(), to, zone),
        kind => {
            let message = format!("cannot cast {from} {} to type {to}", kind.name());
            Err(Error::new(Code::InvalidArgument, message))
        }
    }
}

/// Appends bytes that sort as the `jsonb` values do, and are the same for equal values.
pub(super) fn write_key(text: &str, out: &mut Vec<u8>) -> Result<()> {
    jsonb::write_key(Json::parse(text)?, out)
}

fn normalised(text: &str) -> Result<String> {
    jsonb::normalise(Json::parse(text)?, Style::Normal)
}

/// The stored form of valid JSON.
fn stored(text: String) -> Datum {
    if !(text.trim_ascii_start()).starts_with(|first| matches!(first, '-' | '0'..='9')) {
        return text.into();
    }
    let is_short = text.len() <= SAFE_DIGITS + 1 && !text.contains('e');
    match (text.parse::<i64>(), text.parse::<f64>()) {
        (Ok(integer), _) if integer.to_string() == text => Datum::Integer(integer),
        (_, Ok(real)) if is_short && real.fract() != 0.0 && format!("{real:?}") == text => {
            Datum::Real(real)
        }
        _ => Datum::Blob(format!(" {text}").into_bytes()),
    }
}

/// The text of a stored value, whoever stored it. The text is not checked.
fn text_of(value: Value<'_>) -> Result<Cow<'_, str>> {
    let string = super::text::argument::string;
    match value {
        Value::Blob([b' ', text @ ..]) => string(Value::Text(text)),
        Value::Blob(bytes) => blob::to_text(bytes).map_or(string(value), |text| Ok(text.into())),
        _ => string(value),
    }
}
