//! The functions on arrays. One that reads or compares elements is given the code of their type.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt::Write;

use super::form::{Element, write_element};
use super::{Array, Builder, element_text, literal, order};
use crate::postgres::text::argument::{
    Steps, check_size, integer, optional_string, string, type_of,
};
use crate::postgres::time::Zone;
use crate::postgres::{Type, json, text, value};
use crate::{Code, Datum, Error, Function, Result, Value};

pub const FUNCTIONS: &[Function] = &[
    Function::scalar("pg_array_element", Some(2), |values| {
        let mut text = String::new();
        write_element(element(values[0], values[1])?.as_deref(), &mut text);
        Ok(text.into())
    }),
    Function::strict("pg_not_array", 1, not_array),
    Function::scalar("pg_array", None, construct),
    Function::strict("pg_array_json", 2, to_json),
    Function::strict("pg_array_subscripts", 2, subscripts),
    Function::strict("pg_array_get", 3, get),
    Function::strict("pg_array_length", 2, |values| {
        measure(values, |array| array.length() as i64)
    }),
    Function::strict("pg_array_lower", 2, |values| measure(values, |a| a.lower())),
    Function::strict("pg_array_upper", 2, |values| measure(values, upper)),
    Function::strict("pg_cardinality", 1, |values| {
        Ok(Datum::Integer(Array::stored(values[0])?.length() as i64))
    }),
    Function::scalar("pg_array_cat", None, |values| concatenate(values, false)),
    Function::scalar("pg_array_prepend", Some(2), |values| {
        concatenate(values, true)
    }),
    Function::scalar("pg_array_any", Some(6), any),
    Function::scalar("pg_array_position", Some(3), position),
    Function::scalar("pg_array_remove", Some(3), |values| replace(values, None)),
    Function::scalar("pg_array_replace", Some(4), |values| {
        replace(values, Some(element(values[3], values[0])?))
    }),
    Function::strict("pg_array_contains", 3, |values| {
        Ok(shared(values)?.iter().all(|is_shared| *is_shared).into())
    }),
    Function::strict("pg_array_overlaps", 3, |values| {
        Ok(shared(values)?.contains(&true).into())
    }),
    Function::collation("pg_array_of_texts", |a, b| order::collate(a, b, false)),
    Function::collation("pg_array_of_values", |a, b| order::collate(a, b, true)),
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

fn key(element: &Element<'_>, code: Value<'_>) -> Result<Vec<u8>> {
    let is_by_value = order::is_ordered_by_value(type_of(code).unwrap_or(Type::Text))?;
    Ok(order::key(element.as_deref(), is_by_value))
}

/// `pg_array_any(value, its type, operator, whether that is negated, array, its elements' type)`.
fn any(values: &[Value<'_>]) -> Result<Datum> {
    let (array, code, operator) = (array_or_null!(values[4]), values[5], string(values[2])?);
    let (subject, mut result) = (element(values[0], values[1])?, Datum::Integer(0));
    let (subject_key, mut steps) = (key(&subject, code)?, Steps::default());
    for element in array.elements() {
        let (Some(text), Some(other)) = (&subject, &element) else {
            result = Datum::Null;
            continue;
        };
        let order = || key(&element, code).map(|key| subject_key.cmp(&key));
        let holds = match &*operator {
            "=" => order()?.is_eq(),
            "<>" => order()?.is_ne(),
            "<" => order()?.is_lt(),
            "<=" => order()?.is_le(),
            ">" => order()?.is_gt(),
            ">=" => order()?.is_ge(),
            _ => text::matches(text, &operator, other, Some('\\'), &mut steps)?,
        };
        if holds == (values[3] == Value::Integer(0)) {
            return Ok(true.into());
        }
    }
    Ok(result)
}

fn not_array(values: &[Value<'_>]) -> Result<Datum> {
    match values[0].as_str().map(Array::parse) {
        Some(Ok(_)) => {
            let error = Error::new(
                Code::UndefinedFunction,
                "the parameter in NOT IN is an array",
            );
            Err(error.with_hint(super::LIST_HINT))
        }
        _ => Ok(values[0].into()),
    }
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

/// The elements' stored values as a JSON array, for SQLite's `json_each`. JSON has no blobs, so a `bytea` is in hex.
fn to_json(values: &[Value<'_>]) -> Result<Datum> {
    let mut out = String::from("[");
    for (index, element) in Array::stored(values[0])?.elements().enumerate() {
        out.extend((index > 0).then_some(','));
        match stored(element, values[1])?.as_value() {
            Value::Null => out.push_str("null"),
            Value::Integer(integer) => _ = write!(out, "{integer}"),
            Value::Real(real) => out.push_str(&format!("{real:?}").replace("inf", "9e999")),
            Value::Blob(bytes) if type_of(values[1]) == Some(Type::Bytea) => {
                json::write_string(&hex::encode(bytes), &mut out);
            }
            text => json::write_string(&string(text)?, &mut out),
        }
    }
    Ok((out + "]").into())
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

/// An empty array has no dimension to measure.
fn measure(values: &[Value<'_>], read: fn(Array<'_>) -> i64) -> Result<Datum> {
    let array = Array::stored(values[0])?;
    Ok(match integer(values[1])? == 1 && array.length() > 0 {
        true => Datum::Integer(read(array)),
        false => Datum::Null,
    })
}

/// NULL counts as an empty array, unless all are NULL. The subscripts start as those of the first array, or of the last.
fn concatenate(values: &[Value<'_>], keeps_last: bool) -> Result<Datum> {
    let arrays = values.iter().filter(|value| **value != Value::Null);
    let arrays = arrays
        .map(|value| Array::stored(*value))
        .collect::<Result<Vec<_>>>()?;
    if arrays.is_empty() {
        return Ok(Datum::Null);
    }
    let mut filled = arrays.iter().filter(|array| array.length() > 0);
    let first = if keeps_last {
        filled.next_back()
    } else {
        filled.next()
    };
    check_size(
        values
            .iter()
            .filter_map(|value| value.as_str())
            .map(str::len)
            .sum(),
    )?;
    let builder = Builder::from_iter(arrays.iter().flat_map(|array| array.elements()));
    Ok(builder
        .finish_from(first.map_or(1, |array| array.lower()))
        .into())
}

fn position(values: &[Value<'_>]) -> Result<Datum> {
    let (array, code) = (array_or_null!(values[1]), values[0]);
    let wanted = key(&element(values[2], code)?, code)?;
    for (subscript, element) in (array.lower()..).zip(array.elements()) {
        if key(&element, code)? == wanted {
            return Ok(Datum::Integer(subscript));
        }
    }
    Ok(Datum::Null)
}

/// Puts `new`, or nothing, in place of each element that equals the one that is sought.
fn replace(values: &[Value<'_>], new: Option<Element<'_>>) -> Result<Datum> {
    let (array, code) = (array_or_null!(values[1]), values[0]);
    let (old, mut builder) = (key(&element(values[2], code)?, code)?, Builder::default());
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
