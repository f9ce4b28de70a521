//! The order of arrays and of their elements.

use std::cmp::Ordering;

use super::Array;
use crate::postgres::{Type, json};
use crate::{Error, Result, Value};

/// Whether such elements are ordered as JSON values are. The others are ordered as their texts.
pub fn is_ordered_by_value(element: Type) -> Result<bool> {
    match element {
        Type::Json | Type::Interval => Err(Error::unsupported(format!(
            "the elements of {element}[] cannot be compared"
        ))),
        _ => Ok(element.is_number() || element == Type::Jsonb),
    }
}

/// Bytes that sort as the elements do, with NULL last.
pub fn key(element: Option<&str>, is_by_value: bool) -> Vec<u8> {
    let mut key = vec![1];
    match element {
        None => vec![4],
        Some("-Infinity") if is_by_value => vec![0],
        Some(text) if is_by_value && json::write_key(text, &mut key).is_ok() => key,
        // This takes in `Infinity`, which so comes after every number.
        Some(text) => [&[2], text.as_bytes()].concat(),
    }
}

/// What is no array comes after every array, in the order of its bytes.
pub fn collate(left: &[u8], right: &[u8], is_by_value: bool) -> Ordering {
    let keys = |array: Array<'_>, other: Array<'_>| {
        let key = |element: super::form::Element<'_>| key(element.as_deref(), is_by_value);
        let order = array.elements().map(key).cmp(other.elements().map(key));
        order.then((array.lower()).cmp(&other.lower()))
    };
    match [left, right].map(|text| Array::stored(Value::Text(text)).ok()) {
        [Some(left), Some(right)] => keys(left, right),
        [a, b] => (a.is_none(), left).cmp(&(b.is_none(), right)),
    }
}
