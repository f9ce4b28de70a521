//! `regclass` and its kin: OIDs that are read and shown as names.
//!
//! Within a query such a value is its OID, so that it can be compared with one. It becomes a name where it is cast to
//! text or leaves the query.

use super::functions::Procedure;
use super::model::{Namespace, Relation};
use super::{Catalog, definitions, functions, oid, types};
use crate::postgres::Type;
use crate::postgres::array::{self, Array};
use crate::postgres::text::quote_ident;
use crate::{Code, Datum, Error, Kind, Result, Value, excerpt, tokens};

/// Converts a value of the type `kind`, or each element of one, to its OID or to its name.
pub(super) fn convert(
    catalog: Catalog<'_>,
    value: Value<'_>,
    kind: Type,
    is_to_name: bool,
) -> Result<Datum> {
    let text = |kind, value: Value<'_>| {
        let oid = resolve(catalog, kind, value)?;
        if is_to_name {
            show(catalog, kind, oid)
        } else {
            Ok(oid.to_string())
        }
    };
    match kind.element() {
        Some(kind) => {
            let element = |element: &str| text(kind, Value::Text(element.as_bytes()));
            array::map(Array::stored(value)?, element).map(Datum::from)
        }
        None if is_to_name => text(kind, value).map(Datum::from),
        None => Ok(Datum::Integer(resolve(catalog, kind, value)?.into())),
    }
}

/// The OID that a value stands for, which may be a name.
pub(super) fn resolve(catalog: Catalog<'_>, kind: Type, value: Value<'_>) -> Result<u32> {
    if let Some(oid) = oid::from_value(value) {
        return Ok(oid);
    }
    let name = (value.as_str()).ok_or_else(|| Error::new(Code::OutOfRange, "OID out of range"))?;
    let found = if name == "-" {
        Some(0)
    } else {
        find(catalog, kind, name)?
    };
    found.ok_or_else(|| {
        let (code, what) = match kind {
            Type::RegClass => (Code::UndefinedTable, "relation"),
            Type::RegType => (Code::UndefinedObject, "type"),
            Type::RegProc | Type::RegProcedure => (Code::UndefinedFunction, "function"),
            Type::RegOperator => (Code::UndefinedFunction, "operator"),
            Type::RegRole => (Code::UndefinedObject, "role"),
            _ => (Code::UndefinedObject, "schema"),
        };
        missing(code, what, name)
    })
}

pub(super) fn missing(code: Code, what: &str, name: &str) -> Error {
    let shown = excerpt(name.as_bytes());
    Error::new(code, format!("{what} {shown} does not exist"))
}

/// The relation that an argument names. An OID that is not in use gives `None`, and such a name an error.
pub(super) fn relation<'a>(catalog: Catalog<'a>, value: Value<'_>) -> Result<Option<&'a Relation>> {
    let oid = resolve(catalog, Type::RegClass, value)?;
    Ok(catalog.schema()?.relation(oid))
}

pub(super) fn find(catalog: Catalog<'_>, kind: Type, name: &str) -> Result<Option<u32>> {
    if kind == Type::RegType {
        return Ok(types::named(name));
    } else if kind == Type::RegProcedure {
        let mut all = functions::procedures().iter();
        return Ok(all.find(|it| it.signature() == name).map(|it| it.oid));
    }
    let path = path(name).unwrap_or_default();
    let path = Vec::from_iter(path.iter().map(String::as_str));
    let relation = |home, name| Ok(catalog.schema()?.find(home, name).map(|found| found.oid));
    match (kind, &path[..]) {
        (Type::RegClass, [name]) => relation(None, name),
        (Type::RegClass, [database, _, _]) if *database != catalog.database_name() => Ok(None),
        (Type::RegClass, [.., home, name]) => {
            Namespace::named(home).map_or(Ok(None), |home| relation(Some(home), name))
        }
        (Type::RegNamespace, [name]) => Ok(Namespace::named(name).map(Namespace::oid)),
        (Type::RegRole, [name]) => Ok(catalog.role_named(name)?.map(|role| role.oid)),
        (Type::RegProc, [name] | ["pg_catalog", name]) => {
            Ok(functions::named(name).map(|found| found.oid))
        }
        _ => Ok(None),
    }
}

/// The names in `a."B".c`, which are at most three.
fn path(text: &str) -> Option<Vec<String>> {
    let (mut tokens, mut names) = (tokens(text), Vec::new());
    while names.len() < 3 {
        let token = tokens.next()?;
        names.push(match token.kind {
            Kind::Word => token.text.to_ascii_lowercase(),
            Kind::QuotedName => token.unquoted().into_owned(),
            _ => return None,
        });
        match tokens.next() {
            None => return Some(names),
            Some(dot) if dot.is(".") => {}
            Some(_) => return None,
        }
    }
    None
}

/// The text of an OID. One that is not in use is shown as a number.
pub(super) fn show(catalog: Catalog<'_>, kind: Type, oid: u32) -> Result<String> {
    let name = match kind {
        _ if oid == 0 => Some("-".to_owned()),
        Type::RegClass => {
            let schema = catalog.schema()?;
            (schema.relation(oid)).map(|found| definitions::short_name(schema, found))
        }
        Type::RegType => types::find(oid).map(|entry| match entry.kind {
            Some(kind) => types::sql_name(kind, -1),
            None => entry.name.clone(),
        }),
        Type::RegProc => functions::procedure(oid).map(|found| found.name.to_owned()),
        Type::RegRole => (catalog.role(oid)?).map(|role| quote_ident(&role.name)),
        Type::RegProcedure => functions::procedure(oid).map(Procedure::signature),
        Type::RegNamespace => Namespace::from_oid(oid).map(|found| found.name().to_owned()),
        _ => None,
    };
    Ok(name.unwrap_or_else(|| oid.to_string()))
}
