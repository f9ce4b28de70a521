//! Encodes a value from SQLite in the type and format that were described to the client.

use dolerite_sql::Value;
use dolerite_sql::postgres::scalar::{boolean, bytes, integer, narrow, real, uuid};
use dolerite_sql::postgres::time;
use dolerite_sql::postgres::value::{print, print_as_text, write_integer};
use dolerite_sql::postgres::{Type, Zone};

use super::{Format, array, numeric};

/// Appends `value` as a `kind`, or returns `None` if it would not be the same value then.
/// A column of no `kind` is described as text, and holds the text of a value of any kind.
#[inline]
pub fn encode(
    value: Value<'_>,
    kind: Option<Type>,
    format: Format,
    zone: &Zone,
    out: &mut Vec<u8>,
) -> Option<()> {
    match (kind, value, format) {
        (Some(Type::Int8), Value::Integer(integer), Format::Text) => write_integer(integer, out),
        (Some(Type::Int8), Value::Integer(integer), Format::Binary) => {
            out.extend(integer.to_be_bytes());
        }
        (None, Value::Blob(_), _) => print(value, Type::Bytea, zone, out)?,
        (None | Some(Type::Text), ..) => print_as_text(value, out)?,
        (Some(kind), _, Format::Text) => print(value, kind, zone, out)?,
        (Some(kind), _, Format::Binary) => binary(value, kind, out)?,
    }
    Some(())
}

/// Whether [`encode`] can send `value` as a `kind`.
#[inline]
pub fn fits(value: Value<'_>, kind: Type) -> bool {
    match (kind, value) {
        (_, Value::Null)
        | (Type::Int8, Value::Integer(_))
        | (Type::Float8, Value::Real(_))
        | (Type::Numeric, Value::Integer(_) | Value::Real(_))
        | (Type::Text | Type::Varchar, Value::Text(_))
        | (Type::Bytea, Value::Blob(_)) => true,
        _ => binary(value, kind, &mut Vec::new()).is_some(),
    }
}

pub(super) fn binary(value: Value<'_>, kind: Type, out: &mut Vec<u8>) -> Option<()> {
    // No binary form depends on the session's zone.
    let text = |out: &mut Vec<u8>| print(value, kind, &Zone::default(), out);
    match kind {
        Type::Bool => out.push(boolean(value)?.into()),
        Type::Int2 => out.extend(integer::<i16>(value)?.to_be_bytes()),
        Type::Int4 => out.extend(integer::<i32>(value)?.to_be_bytes()),
        Type::Int8 => out.extend(integer::<i64>(value)?.to_be_bytes()),
        Type::Oid => out.extend(integer::<u32>(value)?.to_be_bytes()),
        Type::Float4 => out.extend(narrow(value)?.to_be_bytes()),
        Type::Float8 => out.extend(real(value)?.to_be_bytes()),
        Type::Numeric | Type::Decimal(_) => {
            let mut digits = Vec::new();
            text(&mut digits)?;
            numeric::text_to_binary(str::from_utf8(&digits).ok()?, out);
        }
        Type::Bytea => out.extend_from_slice(bytes(value)?),
        Type::Uuid => out.extend(uuid(value)?.as_bytes()),
        _ if time::is_temporal(kind) => time::to_binary(value, kind, out)?,
        Type::Jsonb => {
            out.push(1);
            text(out)?;
        }
        Type::Text | Type::Varchar | Type::Name | Type::Char | Type::Json => text(out)?,
        // Only the catalog's vectors may lack their braces.
        Type::Array(element) if value.as_str()?.contains('{') => {
            array::write(value, *element, out)?
        }
        Type::Int2Vector => array::write(value, Type::Int2, out)?,
        Type::OidVector => array::write(value, Type::Oid, out)?,
        _ => return None,
    }
    Some(())
}
