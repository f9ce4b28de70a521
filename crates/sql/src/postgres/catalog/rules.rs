//! Translates the catalog's functions, and the casts and operators of `regclass` and its kin.

use std::sync::Arc;

use super::functions::{self, CALL, Procedure, TO_NAME, TO_OID};
use super::model::Namespace;
use super::types;
use crate::postgres::emit::{Emitter, Origin, Typed};
use crate::postgres::rules::{
    self, Binary, Call, Coercion, Family, Outcome, RowSource, Rows, RowsColumn, coerce,
};
use crate::postgres::{Type, array};
use crate::syntax::{Operator, Span};
use crate::{Result, quote_text};

pub struct Rules;

impl Family for Rules {
    fn call(&self, emitter: &mut Emitter<'_>, call: &Call<'_>) -> Outcome {
        let (span, context) = (call.span, emitter.context());
        match (call.name(), &call.arguments[..]) {
            ("current_database", []) => constant(emitter, span, context.database, Type::Name),
            ("current_schema", []) => self.keyword(emitter, span, call.name()),
            ("version", []) => {
                let version = format!("PostgreSQL {}", context.server_version);
                constant(emitter, span, &version, Type::Text)
            }
            ("pg_backend_pid", []) => {
                let facts = emitter.session_facts(span)?;
                Ok(Some(emitter.replace(
                    span,
                    format!("({facts} ->> 'pid')"),
                    Type::Int4,
                )))
            }
            ("current_setting", [name, missing_ok @ ..]) if missing_ok.len() < 2 => {
                let name = argument(emitter, name, Type::Text)?;
                let missing_ok = (missing_ok.first())
                    .map_or(Ok("0".to_owned()), |it| argument(emitter, it, Type::Bool))?;
                let arguments = [&*emitter.session_facts(span)?, &name, &missing_ok];
                (emitter.call(span, "pg_current_setting", &arguments, Type::Text)).map(Some)
            }
            (name @ ("current_user" | "session_user" | "current_catalog"), []) => {
                self.keyword(emitter, span, name)
            }
            ("pg_typeof", [value]) => type_of(emitter, span, value).map(Some),
            (name, arguments) => match functions::named(name) {
                Some(found) if found.takes(arguments.len()) => {
                    inquire(emitter, call, found).map(Some)
                }
                Some(_) => Err(call.undefined()),
                None => show_arguments(emitter, call).map(|()| None),
            },
        }
    }

    fn keyword(&self, emitter: &mut Emitter<'_>, span: Span, word: &str) -> Outcome {
        let context = emitter.context();
        let name = match word {
            "current_catalog" => context.database,
            "current_schema" => Namespace::Public.name(),
            "current_user" | "current_role" | "session_user" => context.user,
            _ => return Ok(None),
        };
        constant(emitter, span, name, Type::Name)
    }

    fn binary(&self, emitter: &mut Emitter<'_>, binary: &Binary) -> Outcome {
        let (mut left, mut right) = (binary.left.clone(), binary.right.clone());
        let is_reference = |value: &Typed| value.foreign().is_some_and(Type::is_reference);
        let is_array = |value: &Typed| value.kind().and_then(Type::element).is_some();
        let operator = match binary.operator {
            // The catalog's names are compared without regard to case, and psql folds what its user types.
            Operator::Regex if left.kind() == Some(Type::Name) && left.has_columns => {
                Operator::IRegex
            }
            Operator::Concat
                if (is_reference(&left) || is_reference(&right))
                    && !(is_array(&left) || is_array(&right)) =>
            {
                for side in [&mut left, &mut right]
                    .into_iter()
                    .filter(|it| is_reference(it))
                {
                    *side = coerce(emitter, side, Type::Text, Coercion::Implicit)?;
                }
                Operator::Concat
            }
            _ => return Ok(None),
        };
        let escape = binary.escape.clone();
        let binary = Binary {
            operator,
            left,
            right,
            escape,
            ..*binary
        };
        rules::binary(emitter, &binary).map(Some)
    }

    fn convert(&self, emitter: &mut Emitter<'_>, value: &Typed, to: Type, _: Coercion) -> Outcome {
        let from = value.kind();
        let (from_element, to_element) = (from.map(scalar), scalar(to));
        let is_oid =
            |kind: Type| kind.is_integer() || kind.is_reference() || kind == Type::OidVector;
        let is_same_shape = from.and_then(Type::element).is_some() == to.element().is_some();
        let is_parameter = matches!(value.origin, Origin::Parameter(_));
        Ok(Some(match from {
            Some(from) if is_shown_by_name(from) && to_element.is_text() => Typed {
                own: to.into(),
                ..to_name(emitter, value, from)?
            },
            Some(from) if from.is_reference() && to.is_integer() => Typed::new(value.span, to),
            _ if !to_element.is_reference() => return Ok(None),
            // A client may send a name for a parameter that it has declared as a `regclass`.
            _ if from_element.is_some_and(is_oid) && is_same_shape && !is_parameter => {
                Typed::new(value.span, to)
            }
            _ => {
                if value.is_untyped() {
                    emitter.note(value, Type::Text);
                }
                convert(emitter, value, TO_OID, to)?
            }
        }))
    }

    fn rows(&self, emitter: &mut Emitter<'_>, name: &str, arguments: &[Typed]) -> Outcome<Rows> {
        let column = |name, kind, sql: &'static str| RowsColumn {
            name: Some(name),
            kind: Some(kind),
            sql: Box::new(move |element, _| sql.replace('@', element)),
        };
        let none = || RowSource::Elements("'[]'".to_owned());
        let (source, columns) = match (name, arguments) {
            ("pg_get_keywords", []) => {
                let query =
                    "SELECT rowid AS key, word AS value FROM \"pg_catalog.pg_get_keywords\"";
                let columns = vec![
                    column("word", Type::Text, "@"),
                    column("catcode", Type::Char, "'R'"),
                ];
                (RowSource::Query(query.to_owned()), columns)
            }
            ("pg_available_extensions", []) => {
                let names = ["name", "default_version", "comment"];
                (
                    none(),
                    names.map(|name| column(name, Type::Text, "@")).into(),
                )
            }
            ("pg_options_to_table", [options]) if options.kind() == Some(Type::Text.array()) => {
                let Some(rows) = array::Rules.rows(emitter, "unnest", arguments)? else {
                    return Ok(None);
                };
                let columns = vec![
                    column(
                        "option_name",
                        Type::Text,
                        "substr(@, 1, instr(@ || '=', '=') - 1)",
                    ),
                    column(
                        "option_value",
                        Type::Text,
                        "substr(@, nullif(instr(@, '='), 0) + 1)",
                    ),
                ];
                (rows.source, columns)
            }
            // No table here is a partition.
            ("pg_partition_ancestors", [table]) => {
                emitter.note(table, Type::Oid);
                (none(), vec![column("relid", Type::RegClass, "@")])
            }
            _ => return Ok(None),
        };
        Ok(Some(Rows { source, columns }))
    }

    fn result(&self, emitter: &mut Emitter<'_>, value: &Typed) -> Outcome {
        let kind = value.kind().filter(|kind| is_shown_by_name(*kind));
        kind.map(|kind| to_name(emitter, value, kind)).transpose()
    }
}

fn scalar(kind: Type) -> Type {
    kind.element().unwrap_or(kind)
}

fn constant(emitter: &mut Emitter<'_>, span: Span, text: &str, kind: Type) -> Outcome {
    emitter.require_direct(span)?;
    Ok(Some(emitter.replace(span, quote_text(text), kind)))
}

/// The SQL of an argument. The functions take an OID or a name for an object, as a number or as text.
fn argument(emitter: &mut Emitter<'_>, value: &Typed, kind: Type) -> Result<String> {
    match kind {
        Type::Bool => drop(coerce(emitter, value, kind, Coercion::Implicit)?),
        _ if !value.is_untyped() => {}
        Type::RegClass => emitter.note(value, Type::Text),
        _ => emitter.note(value, kind),
    }
    Ok(emitter.sql(value))
}

fn inquire(emitter: &mut Emitter<'_>, call: &Call<'_>, function: &Procedure) -> Result<Typed> {
    let mut arguments = vec![quote_text(function.name)];
    for (value, &kind) in call.arguments.iter().zip(function.parameters) {
        arguments.push(argument(emitter, value, kind)?);
    }
    emitter.call(call.span, CALL, &[&arguments.join(", ")], function.result)
}

/// Whether the type is `regclass` or one of its kin, or an array of one.
pub fn is_shown_by_name(kind: Type) -> bool {
    scalar(kind).is_reference()
}

fn conversion(sql: &str, how: &str, kind: Type) -> String {
    format!("{CALL}('{how}', {sql}, {})", kind.code())
}

fn convert(emitter: &mut Emitter<'_>, value: &Typed, how: &str, kind: Type) -> Result<Typed> {
    emitter.require_direct(value.span)?;
    let sql = conversion(&emitter.sql(value), how, kind);
    Ok(emitter.replace(value.span, sql, kind))
}

fn to_name(emitter: &mut Emitter<'_>, value: &Typed, kind: Type) -> Result<Typed> {
    convert(emitter, value, TO_NAME, kind)
}

/// Gives a function names in place of OIDs, unless it only counts, compares or passes on its arguments.
fn show_arguments(emitter: &mut Emitter<'_>, call: &Call<'_>) -> Result<()> {
    const KEEP_OIDS: &str = "any_value cardinality coalesce count first_value greatest if ifnull iif lag \
                             last_value lead least max min nth_value nullif";
    for value in &call.arguments {
        if let Some(kind) = value.foreign().filter(|kind| is_shown_by_name(*kind)) {
            let name = call.name();
            let makes_array = name.starts_with("array_") && !name.starts_with("array_to_");
            if !makes_array && !KEEP_OIDS.split(' ').any(|keeper| keeper == name) {
                to_name(emitter, value, kind)?;
            }
        }
    }
    Ok(())
}

/// Does the same for the columns of a whole row, such as `row_to_json` takes.
pub fn show_members(argument: &mut Typed) {
    let Origin::Row(members, _) = &mut argument.origin else {
        return;
    };
    for member in Arc::make_mut(members) {
        if let Some(kind) = member.value.kind().filter(|kind| is_shown_by_name(*kind)) {
            member.sql = conversion(&member.sql, TO_NAME, kind);
        }
    }
}

/// A value of no known type has that of its storage class. The operand stays, since it may be an aggregate.
fn type_of(emitter: &mut Emitter<'_>, span: Span, value: &Typed) -> Result<Typed> {
    emitter.require_direct(span)?;
    let sql = emitter.sql(value);
    let sql = match value.kind().map(Type::oid) {
        None if !value.is_untyped() => {
            let classes = [
                ("integer", Type::Int8),
                ("real", Type::Float8),
                ("text", Type::Text),
                ("blob", Type::Bytea),
            ];
            let cases = classes.map(|(class, kind)| format!("WHEN '{class}' THEN {}", kind.oid()));
            format!(
                "(CASE typeof({sql}) {} ELSE {} END)",
                cases.join(" "),
                types::UNKNOWN
            )
        }
        oid => format!("iif({sql}, {0}, {0})", oid.unwrap_or(types::UNKNOWN)),
    };
    Ok(emitter.replace(span, sql, Type::RegType))
}
