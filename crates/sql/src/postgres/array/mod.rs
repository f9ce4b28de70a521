//! Arrays of one dimension, held as PostgreSQL's canonical text, such as `{1,NULL,"a b"}`.
//!
//! Each element has the text that its type prints in UTC, so equal arrays are mostly equal texts.

mod form;
mod functions;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod order;
mod quantified;
mod rules;

pub use form::{Array, Builder, literal, too_many_dimensions};
pub(super) use functions::FUNCTIONS;
pub(super) use quantified::refuse_list;
pub(super) use rules::{Rules, aggregate, rows};

use super::time::Zone;
use super::{Type, value};
use crate::{Code, Datum, Error, Result, Value};

/// For an array where one value is wanted, which is how a driver sends a list.
pub(super) const LIST_HINT: &str =
    "For a list, write = ANY(list) in place of IN, and <> ALL(list) in place of NOT IN.";

/// The stored form of a literal or a parameter.
pub(super) fn parse(text: &str, element: Type, zone: &Zone) -> Result<Datum> {
    respell(Array::parse(text)?, element, zone, &Zone::default()).map(Datum::from)
}

pub(super) fn print(value: Value<'_>, element: Type, zone: &Zone, out: &mut Vec<u8>) -> Option<()> {
    let array = Array::parse(value.as_str()?).ok()?;
    out.extend(
        respell(array, element, &Zone::default(), zone)
            .ok()?
            .bytes(),
    );
    Some(())
}

/// A cast to an array.
pub(super) fn cast(value: Value<'_>, from: Type, element: Type, zone: &Zone) -> Result<Datum> {
    let from = match element_type(from) {
        Some(from) => from,
        None if from.is_text() => {
            return value::cast_through_text(value, from, element.array(), zone);
        }
        None => {
            let message = format!("cannot cast type {from} to {element}[]");
            return Err(Error::new(Code::CannotCast, message));
        }
    };
    let element = exact(element);
    if from == element {
        return map(Array::stored(value)?, |text| Ok(text.to_owned())).map(Datum::from);
    }
    let utc = Zone::default();
    let converted = map(Array::stored(value)?, |text| match from {
        _ if from.is_text() => respell_element(text, element, zone, &utc),
        _ => {
            let old = value::parse(text, from, &utc)?;
            let new = value::cast(old.as_value(), Some(from), element, zone)?;
            element_text(new.as_value(), Some(element), &utc)
        }
    });
    converted.map(Datum::from)
}

/// The type of the elements of an array, or of one of the catalog's vectors.
pub(super) fn element_type(kind: Type) -> Option<Type> {
    match kind {
        Type::Int2Vector => Some(Type::Int2),
        Type::OidVector => Some(Type::Oid),
        _ => kind.element().map(exact),
    }
}

/// The numbers in an array keep their scales, as decimals do.
pub fn exact(element: Type) -> Type {
    match element {
        Type::Numeric => Type::DECIMAL,
        _ => element,
    }
}

/// The text of a value that is not NULL. One of no known type is read as its storage class.
pub fn element_text(value: Value<'_>, kind: Option<Type>, zone: &Zone) -> Result<String> {
    let kind = kind.unwrap_or(match value {
        Value::Blob(_) => Type::Bytea,
        _ => Type::Text,
    });
    let mut text = Vec::new();
    value::print(value, kind, zone, &mut text).ok_or_else(|| value::misfit(kind))?;
    String::from_utf8(text).map_err(|_| value::misfit(kind))
}

pub(super) fn map(array: Array<'_>, convert: impl Fn(&str) -> Result<String>) -> Result<String> {
    let mut builder = Builder::default();
    for element in array.elements() {
        let new = element.as_deref().map(&convert).transpose()?;
        builder.push(new.as_deref());
        builder.check_size()?;
    }
    Ok(builder.finish_from(array.lower()))
}

fn respell(array: Array<'_>, element: Type, from: &Zone, to: &Zone) -> Result<String> {
    map(array, |text| {
        respell_element(text, exact(element), from, to)
    })
}

fn respell_element(text: &str, kind: Type, from: &Zone, to: &Zone) -> Result<String> {
    let stored = value::parse(text, kind, from)?;
    element_text(stored.as_value(), Some(kind), to)
}
