//! The binary form of an array: its dimensions, a flag for NULLs, its elements' type, each dimension's length and
//! lower bound, and then each element after its length.

use dolerite_sql::postgres::array::{Array, Builder, element_text, exact, too_many_dimensions};
use dolerite_sql::postgres::{Type, Zone, value};
use dolerite_sql::{Datum, Value, Values};

use super::decode::{invalid_binary, push_binary};
use super::encode;
use crate::postgres::error::Result;

const NULL_LENGTH: i32 = -1;

pub fn write(value: Value<'_>, kind: Type, out: &mut Vec<u8>) -> Option<()> {
    let (array, kind) = (Array::stored(value).ok()?, exact(kind));
    let (length, has_nulls) = (array.length(), array.elements().any(|one| one.is_none()));
    let header = [(length > 0).into(), has_nulls.into(), kind.oid() as i32];
    let bounds = [length.try_into().ok()?, array.lower().try_into().ok()?];
    let numbers = header.iter().chain(bounds.iter().filter(|_| length > 0));
    out.extend(numbers.flat_map(|number| number.to_be_bytes()));
    for element in array.elements() {
        out.extend(NULL_LENGTH.to_be_bytes());
        let Some(text) = element else { continue };
        let (start, stored) = (out.len(), value::parse(&text, kind, &Zone::default()).ok()?);
        encode::binary(stored.as_value(), kind, out)?;
        let length = i32::try_from(out.len() - start).ok()?;
        out[start - 4..start].copy_from_slice(&length.to_be_bytes());
    }
    Some(())
}

pub fn read(mut bytes: &[u8], kind: Type) -> Result<Datum> {
    let kind = exact(kind);
    let invalid = || invalid_binary(kind.array());
    let number = |bytes: &mut &[u8]| {
        let four = bytes.split_off(..4).and_then(|four| four.try_into().ok());
        four.map(i32::from_be_bytes).ok_or_else(invalid)
    };
    let (dimensions, _, oid) = (
        number(&mut bytes)?,
        number(&mut bytes)?,
        number(&mut bytes)?,
    );
    let (length, lower) = match dimensions {
        0 => (0, 1),
        1 => (number(&mut bytes)?, number(&mut bytes)?),
        2.. => return Err(too_many_dimensions().into()),
        _ => return Err(invalid()),
    };
    if oid as u32 != kind.oid() || length < 0 || lower.checked_add(length).is_none() {
        return Err(invalid());
    }
    let (mut builder, mut scratch) = (Builder::default(), Values::new());
    for _ in 0..length {
        match number(&mut bytes)? {
            NULL_LENGTH => builder.push(None),
            size => {
                let element = bytes.split_off(..size as usize).ok_or_else(invalid)?;
                scratch.clear();
                push_binary(kind, element, &mut scratch)?;
                builder.push(Some(&element_text(
                    scratch.get(0),
                    Some(kind),
                    &Zone::default(),
                )?));
            }
        }
        builder.check_size()?;
    }
    match bytes.is_empty() {
        true => Ok(builder.finish_from(lower.into()).into()),
        false => Err(invalid()),
    }
}
