//! Translates the functions that make JSON of SQL values.

use super::write_string;
use crate::postgres::Type;
use crate::postgres::emit::{Emitter, Member, Origin};
use crate::postgres::rules::{Call, Outcome, is_builtin};
use crate::postgres::text::operand::{concatenated, with_type};
use crate::syntax::ExprKind;
use crate::{Code, Error, Result, quote_text};

/// `name` is that of the function for `json`, and `kind` is the type that is wanted.
pub fn call(emitter: &mut Emitter<'_>, call: &Call<'_>, name: &str, kind: Type) -> Outcome {
    let count = call.arguments.len();
    let sql = match (name, count) {
        ("to_json" | "row_to_json" | "array_to_json", 1) => value(emitter, call, 0, "pg_to_json")?,
        ("json_build_array", _) => {
            let values = (0..count).map(|index| value(emitter, call, index, "pg_json_of"));
            joined("[", values.collect::<Result<_>>()?, ", ", "]")
        }
        ("json_build_object", _) if count % 2 == 1 => {
            let message = "argument list must have even number of elements";
            return Err(Error::new(Code::InvalidArgument, message).at(call.span.start));
        }
        ("json_build_object", _) => {
            let members = (0..count)
                .step_by(2)
                .map(|index| member(emitter, call, index));
            joined("{", members.collect::<Result<_>>()?, ", ", "}")
        }
        // With `DISTINCT`, SQLite allows no separator but its own comma, so each piece brings the rest of one.
        ("json_agg", 1) => {
            let first = &call.arguments[0];
            let is_composite = matches!(first.origin, Origin::Row(..))
                || first.kind().and_then(Type::element).is_some();
            let space = if is_composite { " \n " } else { " " };
            let piece = format!("'{space}' || {}", value(emitter, call, 0, "pg_json_of")?);
            let pieces = concatenated(emitter, call, &piece)?;
            format!("('[' || substr({pieces}, {}) || ']')", space.len() + 1)
        }
        ("json_object_agg", 2) => {
            let piece = format!("' ' || {}", member(emitter, call, 0)?);
            format!(
                "('{{' || {} || ' }}')",
                concatenated(emitter, call, &piece)?
            )
        }
        _ => return Ok(None),
    };
    if emitter.is_stored() {
        let message = format!("{}() cannot be stored in a definition", call.name());
        let hint = "A definition must work in any SQLite, so use json_object, json_array, json_group_array or json_group_object.";
        return Err(Error::unsupported(message)
            .with_hint(hint)
            .at(call.span.start));
    }
    let sql = match kind {
        Type::Jsonb => format!("pg_cast({sql}, {}, {})", Type::Json.code(), kind.code()),
        _ => sql,
    };
    Ok(Some(emitter.replace(call.span, sql, kind)))
}

/// The SQL that joins the texts of `parts`, none of which is NULL.
fn joined(open: &str, parts: Vec<String>, separator: &str, close: &str) -> String {
    match parts.is_empty() {
        true => format!("'{open}{close}'"),
        false => format!(
            "('{open}' || concat_ws('{separator}', {}) || '{close}')",
            parts.join(", ")
        ),
    }
}

fn quoted(key: &str, colon: &str) -> String {
    let mut text = String::new();
    write_string(key, &mut text);
    quote_text(&(text + colon))
}

/// The SQL for the text of the argument at `index` as a key, and of the next as its value.
fn member(emitter: &mut Emitter<'_>, call: &Call<'_>, index: usize) -> Result<String> {
    let key = &call.arguments[index];
    let key = match key.string() {
        Some(text) => quoted(text, " : "),
        None => format!(
            "pg_json_key_of({}, {}) || ' : '",
            with_type(emitter, key),
            emitter.zone_literal()
        ),
    };
    Ok(format!(
        "{key} || {}",
        value(emitter, call, index + 1, "pg_json_of")?
    ))
}

/// The SQL for the JSON text of an argument. `function` decides what becomes of NULL.
fn value(
    emitter: &mut Emitter<'_>,
    call: &Call<'_>,
    index: usize,
    function: &str,
) -> Result<String> {
    let mut value = call.arguments[index].clone();
    // SQLite's own functions give JSON as a text.
    if let ExprKind::Call(inner) = &call.syntax.arguments[index].without_brackets().kind
        && inner.name.starts_with("json")
        && is_builtin(&inner.name)
        && value.is_native
        && inner.name != "json_type"
        && matches!(value.kind(), Some(Type::Text | Type::Bytea))
    {
        value.own = Type::Json.into();
    }
    let value = match &value.origin {
        Origin::Row(members, false) => return Ok(row(emitter, members)),
        // Where an outer join has found no row, every column is NULL.
        Origin::Row(members, true) => {
            let columns = Vec::from_iter(members.iter().map(|member| &*member.sql)).join(", ");
            let (null, object) = (format!("{function}(NULL, 0, 'UTC')"), row(emitter, members));
            return Ok(format!(
                "iif(coalesce({columns}, NULL) IS NULL, {null}, {object})"
            ));
        }
        Origin::Record(_) => {
            let error = Error::unsupported("the record of a function cannot become JSON");
            return Err(error
                .with_hint("Move the function to the FROM clause.")
                .at(value.span.start));
        }
        _ => with_type(emitter, &value),
    };
    Ok(format!("{function}({value}, {})", emitter.zone_literal()))
}

fn row(emitter: &Emitter<'_>, members: &[Member]) -> String {
    let member = |Member { name, sql, value }: &Member| {
        let (code, zone) = (value.kind().map_or(0, Type::code), emitter.zone_literal());
        format!("{} || pg_json_of({sql}, {code}, {zone})", quoted(name, ":"))
    };
    joined("{", members.iter().map(member).collect(), ",", "}")
}
