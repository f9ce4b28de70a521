//! The operators and functions that change a `jsonb` value. Each gives valid JSON, which its caller normalises.

use std::borrow::Cow;

use super::document::{Json, Kind, write_string};
use crate::{Code, Error, Result, excerpt};

/// What to do at the end of a path.
#[derive(Clone, Copy)]
pub enum Change<'a> {
    Delete,
    Replace(Json<'a>),
    /// Replace, or add what is missing.
    Set(Json<'a>),
    InsertBefore(Json<'a>),
    InsertAfter(Json<'a>),
}

fn invalid(message: &str) -> Error {
    Error::new(Code::InvalidArgument, message)
}

fn joined<'a>(kind: Kind, parts: impl Iterator<Item = Cow<'a, str>>) -> String {
    let mut out = String::from(if kind == Kind::Array { '[' } else { '{' });
    for (index, part) in parts.filter(|part| !part.is_empty()).enumerate() {
        out.extend([if index > 0 { "," } else { "" }, &part]);
    }
    out + if kind == Kind::Array { "]" } else { "}" }
}

/// What is between a container's brackets.
fn inside(container: Json<'_>) -> &str {
    container.text()[1..container.text().len() - 1].trim_ascii()
}

/// `left || right`. Unless both are objects, whatever is no array counts as an array of itself.
pub fn concatenate(left: Json<'_>, right: Json<'_>) -> String {
    let kind = match (left.kind(), right.kind()) {
        (Kind::Object, Kind::Object) => Kind::Object,
        _ => Kind::Array,
    };
    let parts = [left, right].map(|json| match json.kind() == kind {
        true => inside(json).into(),
        false => json.text().into(),
    });
    joined(kind, parts.into_iter())
}

/// `json - key`, for each key that `is_deleted` accepts. An array loses the strings that are equal to one.
pub fn delete_keys(json: Json<'_>, is_deleted: impl Fn(&str) -> bool) -> Result<String> {
    let is_kept = |key: Json<'_>| {
        key.kind() != Kind::String || !key.string().is_ok_and(|key| is_deleted(&key))
    };
    let elements = json.elements().filter(|element| is_kept(*element));
    let members = (json.members().filter(|(key, _)| is_kept(*key)))
        .map(|(key, value)| format!("{}:{}", key.text(), value.text()).into());
    match json.kind() {
        Kind::Array => Ok(joined(Kind::Array, elements.map(|kept| kept.text().into()))),
        Kind::Object => Ok(joined(Kind::Object, members)),
        _ => Err(invalid("cannot delete from scalar")),
    }
}

/// `json - index`.
pub fn delete_index(json: Json<'_>, index: i64) -> Result<String> {
    match json.kind() {
        Kind::Array => change_array(json, index, &[], Change::Delete),
        Kind::Object => Err(invalid("cannot delete from object using integer index")),
        _ => Err(invalid("cannot delete from scalar")),
    }
}

pub fn change(json: Json<'_>, path: &[Cow<'_, str>], change: Change<'_>) -> Result<String> {
    match (json.kind().is_container(), change) {
        (false, Change::Delete) => Err(invalid("cannot delete path in scalar")),
        (false, _) => Err(invalid("cannot set path in scalar")),
        (true, Change::Delete | Change::Replace(_)) if inside(json).is_empty() => {
            Ok(json.text().to_owned())
        }
        (true, _) => change_at(json, path, change),
    }
}

fn change_at(json: Json<'_>, path: &[Cow<'_, str>], change: Change<'_>) -> Result<String> {
    match (json.kind(), path) {
        (Kind::Object, [key, rest @ ..]) => change_object(json, key, rest, change),
        (Kind::Array, [step, rest @ ..]) => {
            let index = step.trim_ascii_start().parse::<i32>().map_err(|_| {
                let step = excerpt(step.as_bytes());
                let message = format!("path element is not an integer: {step}");
                Error::new(Code::InvalidText, message)
            })?;
            change_array(json, index.into(), rest, change)
        }
        _ => Ok(json.text().to_owned()),
    }
}

fn change_object(
    object: Json<'_>,
    key: &str,
    rest: &[Cow<'_, str>],
    change: Change<'_>,
) -> Result<String> {
    let value: Cow<'_, str> = match (object.member(key), rest, change) {
        (Some(old), [_, ..], _) => change_at(old, rest, change)?.into(),
        (None, [_, ..], _) | (None, [], Change::Replace(_)) => return Ok(object.text().to_owned()),
        (_, [], Change::Delete) => return delete_keys(object, |other| other == key),
        (Some(_), [], Change::InsertBefore(_) | Change::InsertAfter(_)) => {
            return Err(invalid("cannot replace existing key").with_hint("Use jsonb_set."));
        }
        (_, [], Change::Replace(new) | Change::Set(new))
        | (None, [], Change::InsertBefore(new) | Change::InsertAfter(new)) => new.text().into(),
    };
    // The last of equal keys wins, so the old member can stay.
    let mut member = String::new();
    write_string(key, &mut member);
    member.extend([":", &value]);
    let parts = [inside(object).into(), member.into()];
    Ok(joined(Kind::Object, parts.into_iter()))
}

fn change_array(
    array: Json<'_>,
    index: i64,
    rest: &[Cow<'_, str>],
    change: Change<'_>,
) -> Result<String> {
    let count = array.elements().count();
    let index = if index < 0 {
        index + count as i64
    } else {
        index
    };
    let at = index.clamp(0, count as i64) as usize;
    let old = array.elements().nth(at).filter(|_| index >= 0);
    // The new element goes in place of those from `start` to `end`.
    let (start, end, new): (_, _, Cow<'_, str>) = match (old, rest, change) {
        (Some(old), [_, ..], _) => (at, at + 1, change_at(old, rest, change)?.into()),
        (None, [_, ..], _) | (None, [], Change::Delete | Change::Replace(_)) => (0, 0, "".into()),
        (Some(_), [], Change::Delete) => (at, at + 1, "".into()),
        (Some(_), [], Change::Replace(new) | Change::Set(new)) => (at, at + 1, new.text().into()),
        (Some(_), [], Change::InsertAfter(new)) => (at + 1, at + 1, new.text().into()),
        (_, [], Change::Set(new) | Change::InsertBefore(new) | Change::InsertAfter(new)) => {
            (at, at, new.text().into())
        }
    };
    let texts = array.elements().map(|element| element.text().into());
    let parts = texts
        .clone()
        .take(start)
        .chain([new])
        .chain(texts.skip(end));
    Ok(joined(Kind::Array, parts))
}
