//! The functions on JSON.
//!
//! One that serves both types takes `json` as it is written, and is told by a flag when to normalise its result.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::collections::HashSet;

use super::document::{Json, Kind, write_string};
use super::edit::{self, Change};
use super::jsonb::{self, Style};
use super::{normalised, stored, text_of};
use crate::postgres::array::{Array, element_text};
use crate::postgres::text::argument::{check_size, integer, string, type_of};
use crate::postgres::time::Zone;
use crate::postgres::{Type, value};
use crate::{Code, Datum, Error, Function, Result, Value};

/// The bits of the flags that say how to give a part of a document.
pub const AS_JSONB: i64 = 1;
pub const AS_TEXT: i64 = 2;

/// No path can be longer than a document is deep, and a change recurses along it.
const MAX_PATH: usize = 1_000;

pub const FUNCTIONS: &[Function] = &[
    Function::strict("pg_json_get", 3, get),
    Function::strict("pg_json_get_path", 3, get_path),
    Function::strict("pg_json_native", 1, native),
    Function::strict("pg_json_text", 1, |values| {
        Ok(text_of(values[0])?.into_owned().into())
    }),
    Function::collation("pg_jsonb", collate),
    Function::strict("pg_json_typeof", 1, |values| {
        with(values[0], |json| Ok(json.kind().name().to_owned().into()))
    }),
    Function::strict("pg_json_array_length", 1, |values| {
        with(values[0], |json| {
            let array = expect(json, Kind::Array, "get the array length of")?;
            Ok(Datum::Integer(array.elements().count() as i64))
        })
    }),
    Function::strict("pg_json_elements", 2, elements),
    Function::strict("pg_json_members", 2, members),
    Function::strict("pg_jsonb_key", 1, |values| {
        let mut key = Vec::new();
        super::write_key(&text_of(values[0])?, &mut key).map(|()| Datum::Blob(key))
    }),
    Function::strict("pg_jsonb_contains", 2, |values| {
        with(values[0], |outer| {
            with(values[1], |inner| Ok(jsonb::contains(outer, inner)?.into()))
        })
    }),
    Function::strict("pg_jsonb_exists", 2, |values| {
        let key = string(values[1])?;
        with(values[0], |json| {
            Ok(keys(json).any(|one| one.is_string(&key)).into())
        })
    }),
    Function::strict("pg_jsonb_exists_any", 2, |values| {
        count_keys(values, |found, _| found > 0)
    }),
    Function::strict("pg_jsonb_exists_all", 2, |values| {
        count_keys(values, |found, wanted| found == wanted)
    }),
    Function::strict("pg_jsonb_concat", 2, |values| {
        with(values[0], |left| {
            with(values[1], |right| edited(edit::concatenate(left, right)))
        })
    }),
    Function::strict("pg_jsonb_delete", 2, |values| {
        with(values[0], |json| match values[1] {
            Value::Integer(index) => edited(edit::delete_index(json, index)?),
            key => string(key).and_then(|key| edited(edit::delete_keys(json, |one| one == key)?)),
        })
    }),
    Function::strict("pg_jsonb_delete_keys", 2, |values| {
        let keys = key_set(values[1])?;
        with(values[0], |json| {
            edited(edit::delete_keys(json, |key| keys.contains(key))?)
        })
    }),
    Function::strict("pg_jsonb_delete_path", 2, |values| {
        change(values, Change::Delete)
    }),
    Function::strict("pg_json_set", 4, |values| {
        with(values[2], |new| match integer(values[3])? {
            0 => change(values, Change::Replace(new)),
            _ => change(values, Change::Set(new)),
        })
    }),
    Function::strict("pg_json_insert", 4, |values| {
        with(values[2], |new| match integer(values[3])? {
            0 => change(values, Change::InsertBefore(new)),
            _ => change(values, Change::InsertAfter(new)),
        })
    }),
    Function::strict("pg_json_pretty", 1, |values| {
        with(values[0], |json| {
            Ok(jsonb::normalise(json, Style::Pretty)?.into())
        })
    }),
    Function::strict("pg_json_strip_nulls", 1, |values| {
        with(values[0], |json| {
            jsonb::normalise(json, Style::WithoutNulls).map(stored)
        })
    }),
    Function::strict("pg_to_json", 3, to_json),
    Function::scalar("pg_json_of", Some(3), to_json),
    Function::scalar("pg_json_key_of", Some(3), key_of),
];

fn with<T>(value: Value<'_>, run: impl FnOnce(Json<'_>) -> Result<T>) -> Result<T> {
    run(Json::parse(&text_of(value)?)?)
}

/// What is no JSON comes after all that is, in the order of its bytes.
fn collate(left: &[u8], right: &[u8]) -> Ordering {
    let key = |text: &[u8]| {
        let mut key = Vec::new();
        let is_json =
            str::from_utf8(text).is_ok_and(|text| super::write_key(text, &mut key).is_ok());
        (!is_json, if is_json { key } else { text.to_vec() })
    };
    match left == right {
        true => Ordering::Equal,
        false => key(left).cmp(&key(right)),
    }
}

fn to_json(values: &[Value<'_>]) -> Result<Datum> {
    let (zone, mut out) = (Zone::from_argument(values[2])?, String::new());
    write_value(values[0], type_of(values[1]), &zone, &mut out)?;
    Ok(out.into())
}

fn edited(text: String) -> Result<Datum> {
    normalised(&text).map(stored)
}

fn expect<'a>(json: Json<'a>, kind: Kind, action: &str) -> Result<Json<'a>> {
    let message = || format!("cannot {action} a JSON {}", json.kind().name());
    (json.kind() == kind)
        .then_some(json)
        .ok_or_else(|| Error::new(Code::InvalidArgument, message()))
}

/// The text of a part of a document, or `None` for SQL's NULL.
fn part(json: Json<'_>, flags: i64) -> Result<Option<Cow<'_, str>>> {
    Ok(Some(match json.kind() {
        Kind::Null if flags & AS_TEXT != 0 => return Ok(None),
        Kind::String if flags & AS_TEXT != 0 => json.string()?,
        _ if flags & AS_JSONB != 0 => jsonb::normalise(json, Style::Normal)?.into(),
        _ => json.text().into(),
    }))
}

fn result(found: Option<Json<'_>>, flags: i64) -> Result<Datum> {
    Ok(
        match found.map(|json| part(json, flags)).transpose()?.flatten() {
            None => Datum::Null,
            Some(text) if flags & AS_TEXT != 0 => text.into_owned().into(),
            Some(text) => stored(text.into_owned()),
        },
    )
}

/// `->` and `->>`.
fn get(values: &[Value<'_>]) -> Result<Datum> {
    let flags = integer(values[2])?;
    with(values[0], |json| {
        let found = match values[1] {
            // To `jsonb`, a scalar is an array of itself.
            Value::Integer(0 | -1) if flags & AS_JSONB != 0 && !json.kind().is_container() => {
                Some(json)
            }
            Value::Integer(index) => json.element(index),
            key => {
                let key = string(key)?;
                let found = json.member(&key);
                if found.is_none() && super::extract::is_sqlite_path(&key) {
                    let message = "after -> or ->>, one of SQLite's paths must be a literal";
                    return Err(Error::unsupported(message).with_hint("Use json_extract()."));
                }
                found
            }
        };
        result(found, flags)
    })
}

/// `#>` and `#>>`.
fn get_path(values: &[Value<'_>]) -> Result<Datum> {
    let mut path = Array::stored(values[1])?.elements();
    with(values[0], |json| {
        let found = path.try_fold(json, |json, step| match json.kind() {
            Kind::Array => json.element(step?.trim_ascii_start().parse().ok()?),
            _ => json.member(&step?),
        });
        result(found, integer(values[2])?)
    })
}

/// What SQLite's `->>` gives where PostgreSQL's gives this text, unless the JSON value is a string.
fn native(values: &[Value<'_>]) -> Result<Datum> {
    let text = string(values[0])?;
    Ok(match (&*text, text.parse(), text.parse::<f64>()) {
        ("true" | "false", ..) => (text == "true").into(),
        (_, Ok(integer), _) => Datum::Integer(integer),
        (_, _, Ok(real)) if real.is_finite() => Datum::Real(real),
        _ if text.starts_with(['[', '{'])
            && let Ok(json) = Json::parse(&text) =>
        {
            json.without_spaces().into()
        }
        _ => values[0].into(),
    })
}

fn write_part(json: Json<'_>, flags: i64, out: &mut String) -> Result<()> {
    match part(json, flags)? {
        Some(text) => write_string(&text, out),
        None => out.push_str("null"),
    }
    check_size(out.len() / 2)
}

/// An array's elements as a JSON array of texts, for SQLite's `json_each`.
fn elements(values: &[Value<'_>]) -> Result<Datum> {
    let (flags, mut out) = (integer(values[1])?, String::from("["));
    with(values[0], |json| {
        for element in expect(json, Kind::Array, "extract elements from")?.elements() {
            out.extend((out.len() > 1).then_some(','));
            write_part(element, flags, &mut out)?;
        }
        Ok((out + "]").into())
    })
}

/// An object's members as a JSON array of pairs of texts, for SQLite's `json_each`.
fn members(values: &[Value<'_>]) -> Result<Datum> {
    let (flags, mut out) = (integer(values[1])?, String::from("["));
    with(values[0], |json| {
        let object = expect(json, Kind::Object, "extract members from")?;
        let members = match flags & AS_JSONB {
            0 => object.named_members(),
            _ => object.sorted_members(),
        };
        for (key, value) in members? {
            out.push_str(if out.len() > 1 { ",[" } else { "[" });
            write_string(&key, &mut out);
            out.push(',');
            write_part(value, flags, &mut out)?;
            out.push(']');
        }
        Ok((out + "]").into())
    })
}

/// What `?` looks among: an object's keys, an array's elements, or a scalar itself.
fn keys(json: Json<'_>) -> impl Iterator<Item = Json<'_>> {
    let keys = json.members().map(|(key, _)| key);
    (keys.chain(json.elements()).chain([json])).filter(|key| key.kind() == Kind::String)
}

fn key_set(array: Value<'_>) -> Result<HashSet<Cow<'_, str>>> {
    let array = Array::stored(array)?;
    check_size(array.length() * 64)?;
    Ok(array.elements().flatten().collect())
}

fn count_keys(values: &[Value<'_>], is_enough: fn(usize, usize) -> bool) -> Result<Datum> {
    let mut missing = key_set(values[1])?;
    let wanted = missing.len();
    with(values[0], |json| {
        for key in keys(json) {
            missing.remove(&*key.string()?);
        }
        Ok(is_enough(wanted - missing.len(), wanted).into())
    })
}

fn change(values: &[Value<'_>], change: Change<'_>) -> Result<Datum> {
    let path = Array::stored(values[1])?.elements().take(MAX_PATH);
    let path = (path.collect::<Option<Vec<_>>>())
        .ok_or_else(|| Error::new(Code::NullNotAllowed, "a path element is null"))?;
    with(values[0], |json| edited(edit::change(json, &path, change)?))
}

/// Appends a value as PostgreSQL's `to_json` writes it.
fn write_value(value: Value<'_>, kind: Option<Type>, zone: &Zone, out: &mut String) -> Result<()> {
    let kind = match (kind, value) {
        (_, Value::Null) => {
            out.push_str("null");
            return Ok(());
        }
        (Some(kind), _) => kind,
        (None, Value::Integer(_)) => Type::Int8,
        (None, Value::Real(_)) => Type::Float8,
        (None, Value::Text(_)) => Type::Text,
        (None, Value::Blob(_)) => Type::Bytea,
    };
    let text = element_text(value, Some(kind), zone)?;
    let Some(element) = kind.element() else {
        return write_printed(&text, kind, out);
    };
    out.push('[');
    for (index, text) in Array::parse(&text)?.elements().enumerate() {
        out.extend((index > 0).then_some(','));
        match text {
            Some(text) => write_printed(&text, element, out)?,
            None => out.push_str("null"),
        }
    }
    out.push(']');
    Ok(())
}

/// Appends the value that a `kind` prints as `text`.
fn write_printed(text: &str, kind: Type, out: &mut String) -> Result<()> {
    match kind {
        Type::Bool => out.push_str(if text == "t" { "true" } else { "false" }),
        Type::Json | Type::Jsonb => {
            Json::parse(text).map_err(|_| value::misfit(kind))?;
            out.push_str(text);
        }
        Type::Timestamp | Type::TimestampTz => {
            // The offset always has its minutes here.
            let has_only_hours = matches!(text.as_bytes(), [.., b'+' | b'-', _, _]);
            let minutes = if has_only_hours { ":00" } else { "" };
            write_string(&(text.replacen(' ', "T", 1) + minutes), out);
        }
        _ if kind.is_number() && kind != Type::Oid && !text.ends_with("Infinity") => {
            out.push_str(text);
        }
        _ => write_string(text, out),
    }
    Ok(())
}

/// A value as the key of an object, in quotes.
fn key_of(values: &[Value<'_>]) -> Result<Datum> {
    let (kind, mut text) = (type_of(values[1]), String::new());
    if values[0] == Value::Null {
        let message = "null value not allowed for object key";
        return Err(Error::new(Code::NullNotAllowed, message));
    }
    if kind.is_some_and(|kind| kind.is_json() || kind.element().is_some()) {
        let message = "key value must be scalar, not array, composite, or json";
        return Err(Error::new(Code::InvalidArgument, message));
    }
    write_value(values[0], kind, &Zone::from_argument(values[2])?, &mut text)?;
    Ok(if text.starts_with('"') {
        text
    } else {
        format!("\"{text}\"")
    }
    .into())
}
