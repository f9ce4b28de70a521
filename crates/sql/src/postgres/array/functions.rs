//! The functions on arrays. One that reads or compares elements is given the code of their type.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt::Write;

use super::form::{Element, write_element};
use super::{Array, Builder, element_text, literal};
use crate::postgres::text::argument::{check_size, integer, optional_string, string, type_of};
use crate::postgres::time::Zone;
use crate::postgres::{Type, json, value};
use crate::{Datum, Error, Function, Result, Value};

pub const FUNCTIONS: &[Function] = &[
    Function::scalar("pg_array_element", Some(2), |values| {
        let mut text = String::new();
        write_element(element(values[0], values[1])?.as_deref(), &mut text);
        Ok(text.into())
    }),
    Function::scalar("pg_array", None, construct),
    Function::strict("pg_array_json", 2, to_json),
    Function::scalar("pg_array_zip", None, zip),
    Function::strict("pg_array_subscripts", 2, subscripts),
    Function::strict("pg_array_get", 3, get),
    Function::strict("pg_array_slice", 3, slice),
    Function::strict("pg_array_length", 2, |values| {
        measure(values, |array| array.length() as i64)
    }),
    Function::strict("pg_array_lower", 2, |values| measure(values, |a| a.lower())),
    Function::strict("pg_array_upper", 2, |values| measure(values, upper)),
    Function::strict("pg_cardinality", 1, |values| {
        Ok(Datum::Integer(Array::stored(values[0])?.length() as i64))
    }),
    Function::scalar("pg_array_cat", Some(2), concatenate),
    Function::scalar("pg_array_position", Some(3), position),
    Function::scalar("pg_array_remove", Some(3), |values| replace(values, None)),
    Function::scalar("pg_array_replace", Some(4), |values| {
        replace(values, Some(element(values[3], values[2])?))
    }),
    Function::strict("pg_array_contains", 3, |values| {
        Ok(shared(values)?.iter().all(|is_shared| *is_shared).into())
    }),
    Function::strict("pg_array_overlaps", 3, |values| {
        Ok(shared(values)?.contains(&true).into())
    }),
    Function::strict("pg_array_key", 2, sort_key),
    Function::scalar("pg_array_to_string", Some(3), join),
    Function::scalar("pg_string_to_array", Some(3), split),
];

/// Evaluates to the array in an argument, or makes the function return NULL.
macro_rules! array_or_null {
    ($value:expr) => {
        match $value {
            Value::Null => return Ok(Datum::Null),
            value => Array::stored(value)?,
        }
    };
}

fn element(value: Value<'_>, code: Value<'_>) -> Result<Element<'static>> {
    let text = || element_text(value, type_of(code), &Zone::default()).map(Cow::from);
    (value != Value::Null).then(text).transpose()
}

fn stored(element: Element<'_>, code: Value<'_>) -> Result<Datum> {
    let kind = type_of(code).unwrap_or(Type::Text);
    element.map_or(Ok(Datum::Null), |text| {
        value::parse(&text, kind, &Zone::default())
    })
}

/// Bytes that sort as the elements do, with NULL last, and of which none starts another.
fn key(element: &Element<'_>, code: Value<'_>) -> Result<Vec<u8>> {
    let Some(text) = element else {
        return Ok(vec![0xff]);
    };
    let mut key = vec![1];
    match type_of(code).unwrap_or(Type::Text) {
        kind if kind.is_number() && text.ends_with("Infinity") => {
            key.push(if text.starts_with('-') { 0 } else { 0xff });
        }
        kind if kind.is_number() || kind == Type::Jsonb => json::write_key(text, &mut key)?,
        kind @ (Type::Json | Type::Interval) => {
            return Err(Error::unsupported(format!(
                "arrays of {kind} cannot be compared"
            )));
        }
        _ => key.extend(text.bytes().chain([0])),
    }
    Ok(key)
}

/// `pg_array(value, type, value, type, …)`.
fn construct(values: &[Value<'_>]) -> Result<Datum> {
    let mut builder = Builder::default();
    for [value, code] in values.as_chunks().0 {
        builder.push(element(*value, *code)?.as_deref());
        builder.check_size()?;
    }
    Ok(builder.finish().into())
}

/// The elements' stored values as a JSON array, for SQLite's `json_each`. JSON has no blobs, so the elements of
/// `bytea` and of JSON itself stay text, and the query casts them.
fn to_json(values: &[Value<'_>]) -> Result<Datum> {
    let mut out = String::from("[");
    for (index, element) in Array::stored(values[0])?.elements().enumerate() {
        out.extend((index > 0).then_some(','));
        match stored(element, values[1])?.as_value() {
            Value::Null => out.push_str("null"),
            Value::Integer(integer) => _ = write!(out, "{integer}"),
            Value::Real(real) => out.push_str(&format!("{real:?}").replace("inf", "9e999")),
            text => json::write_string(&string(text)?, &mut out),
        }
    }
    Ok((out + "]").into())
}

/// Makes rows of several JSON arrays. The shorter ones are filled with null.
fn zip(values: &[Value<'_>]) -> Result<Datum> {
    let texts = values.iter().map(|value| optional_string(*value));
    let texts = texts.collect::<Result<Vec<_>>>()?;
    let parsed = texts
        .iter()
        .map(|text| json::Json::parse(text.as_deref().unwrap_or("[]")));
    let columns = parsed.map(|array| Ok(array?.elements()));
    let (mut columns, mut out) = (columns.collect::<Result<Vec<_>>>()?, String::from("["));
    loop {
        let row = Vec::from_iter(columns.iter_mut().map(Iterator::next));
        if row.iter().all(Option::is_none) {
            return Ok((out + "]").into());
        }
        let cells = Vec::from_iter(
            row.iter()
                .map(|cell| cell.map_or("null", |cell| cell.text())),
        );
        out.extend([
            if out.len() > 1 { ",[" } else { "[" },
            &cells.join(","),
            "]",
        ]);
        check_size(out.len())?;
    }
}

fn upper(array: Array<'_>) -> i64 {
    array.lower() + array.length() as i64 - 1
}

/// The subscripts of a dimension, as a JSON array.
fn subscripts(values: &[Value<'_>]) -> Result<Datum> {
    let (array, is_first) = (Array::stored(values[0])?, integer(values[1])? == 1);
    check_size(array.length() * 8)?;
    let mut out = String::new();
    for subscript in (array.lower()..=upper(array)).filter(|_| is_first) {
        _ = write!(out, "{subscript},");
    }
    Ok(format!("[{}]", out.trim_end_matches(',')).into())
}

fn get(values: &[Value<'_>]) -> Result<Datum> {
    let array = Array::stored(values[0])?;
    let index = usize::try_from(integer(values[1])?.saturating_sub(array.lower()));
    let found = index.ok().and_then(|index| array.elements().nth(index));
    stored(found.flatten(), values[2])
}

fn slice(values: &[Value<'_>]) -> Result<Datum> {
    let (array, range) = (
        Array::stored(values[0])?,
        integer(values[1])?..=integer(values[2])?,
    );
    let kept = (array.lower()..)
        .zip(array.elements())
        .filter(|(at, _)| range.contains(at));
    Ok(literal(kept.map(|(_, element)| element)).into())
}

/// An empty array has no dimension to measure.
fn measure(values: &[Value<'_>], read: fn(Array<'_>) -> i64) -> Result<Datum> {
    let array = Array::stored(values[0])?;
    Ok(match integer(values[1])? == 1 && array.length() > 0 {
        true => Datum::Integer(read(array)),
        false => Datum::Null,
    })
}

/// NULL counts as an empty array, unless both are NULL.
fn concatenate(values: &[Value<'_>]) -> Result<Datum> {
    let arrays = values.iter().filter(|value| **value != Value::Null);
    let arrays = arrays
        .map(|value| Array::stored(*value))
        .collect::<Result<Vec<_>>>()?;
    if arrays.is_empty() {
        return Ok(Datum::Null);
    }
    let first = arrays.iter().find(|array| array.length() > 0);
    let builder = Builder::from_iter(arrays.iter().flat_map(|array| array.elements()));
    Ok(builder
        .finish_from(first.map_or(1, |array| array.lower()))
        .into())
}

fn position(values: &[Value<'_>]) -> Result<Datum> {
    let (array, code) = (array_or_null!(values[0]), values[2]);
    let wanted = key(&element(values[1], code)?, code)?;
    for (subscript, element) in (array.lower()..).zip(array.elements()) {
        if key(&element, code)? == wanted {
            return Ok(Datum::Integer(subscript));
        }
    }
    Ok(Datum::Null)
}

/// Puts `new`, or nothing, in place of each element that equals the second argument.
fn replace(values: &[Value<'_>], new: Option<Element<'_>>) -> Result<Datum> {
    let (array, code) = (array_or_null!(values[0]), values[2]);
    let (old, mut builder) = (key(&element(values[1], code)?, code)?, Builder::default());
    for element in array.elements() {
        match (key(&element, code)? == old, &new) {
            (false, _) => builder.push(element.as_deref()),
            (true, Some(new)) => builder.push(new.as_deref()),
            (true, None) => {}
        }
        builder.check_size()?;
    }
    Ok(builder.finish_from(array.lower()).into())
}

/// For each element of the second array, whether the first has it. NULL equals nothing.
fn shared(values: &[Value<'_>]) -> Result<Vec<bool>> {
    let (first, second) = (Array::stored(values[0])?, Array::stored(values[1])?);
    check_size(first.length() * 64)?;
    let keys = (first.elements().filter(Option::is_some)).map(|element| key(&element, values[2]));
    let keys = keys.collect::<Result<HashSet<_>>>()?;
    let is_shared = |element| Ok(keys.contains(&key(&element, values[2])?));
    second.elements().map(is_shared).collect()
}

fn sort_key(values: &[Value<'_>]) -> Result<Datum> {
    let (array, mut out) = (Array::stored(values[0])?, Vec::new());
    for element in array.elements() {
        out.extend(key(&element, values[1])?);
        check_size(out.len())?;
    }
    out.push(0);
    let lower = if array.length() > 0 { array.lower() } else { 1 };
    out.extend((lower - i64::from(i32::MIN)).to_be_bytes());
    Ok(Datum::Blob(out))
}

/// `array_to_string(array, separator, text for NULL)`.
fn join(values: &[Value<'_>]) -> Result<Datum> {
    let (array, null) = (array_or_null!(values[0]), optional_string(values[2])?);
    let Some(separator) = optional_string(values[1])? else {
        return Ok(Datum::Null);
    };
    let mut out = String::new();
    let texts = array
        .elements()
        .filter_map(|element| element.or(null.clone()));
    for (index, text) in texts.enumerate() {
        out.extend([if index > 0 { &separator } else { "" }, &text]);
        check_size(out.len())?;
    }
    Ok(out.into())
}

/// `string_to_array(text, separator, text for NULL)`. A separator of NULL parts all characters.
fn split(values: &[Value<'_>]) -> Result<Datum> {
    let (separator, null) = (optional_string(values[1])?, optional_string(values[2])?);
    let Some(text) = optional_string(values[0])? else {
        return Ok(Datum::Null);
    };
    let parts: Box<dyn Iterator<Item = &str>> = match separator.as_deref() {
        _ if text.is_empty() => Box::new(std::iter::empty()),
        None => Box::new(text.split_inclusive(|_| true)),
        Some("") => Box::new(std::iter::once(&*text)),
        Some(separator) => Box::new(text.split(separator)),
    };
    let parts = parts.map(|part| Some(part).filter(|_| Some(part) != null.as_deref()));
    Ok(literal(parts).into())
}
