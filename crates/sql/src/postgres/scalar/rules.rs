//! The operators, calls and casts of booleans, UUIDs and `bytea`, and those that turn any foreign value into text.

use super::cast::check_cast;
use super::compare::{self, canonical, is_taken_as_stored, make_canonical};
use super::{extreme, takes};
use crate::Result;
use crate::postgres::Type;
use crate::postgres::emit::{Emitter, Indexed, Typed};
use crate::postgres::rules::{self, Binary, Call, Coercion, Comparison, Family, Outcome, coerce};
use crate::syntax::Operator;

/// A UUID of version 4. A default can hold this, and a replay repeats SQLite's random numbers.
const RANDOM_UUID: &str = "lower(hex(randomblob(4)) || '-' || hex(randomblob(2)) || '-4' || \
    substr(hex(randomblob(2)), 2) || '-' || substr('89ab', 1 + (random() & 3), 1) || \
    substr(hex(randomblob(2)), 2) || '-' || hex(randomblob(6)))";

pub struct Rules;

impl Family for Rules {
    fn binary(&self, emitter: &mut Emitter<'_>, binary: &Binary) -> Outcome {
        let operands = [&binary.left, &binary.right];
        if binary.operator == Operator::Concat
            && operands
                .iter()
                .any(|value| value.foreign() == Some(Type::Bytea))
        {
            return concatenate(emitter, binary);
        }
        if binary.operator.is_arithmetic() {
            operands
                .into_iter()
                .filter(|value| is_bool(value))
                .for_each(|value| make_canonical(emitter, value));
        }
        Ok(None)
    }

    fn compare(&self, emitter: &mut Emitter<'_>, comparison: &Comparison) -> Outcome {
        compare::compare(emitter, comparison)
    }

    fn condition(&self, emitter: &mut Emitter<'_>, value: &Typed) -> Outcome {
        if is_bool(value) && !is_taken_as_stored(value) {
            make_canonical(emitter, value);
        }
        Ok(None)
    }

    fn call(&self, emitter: &mut Emitter<'_>, call: &Call<'_>) -> Outcome {
        let (span, name) = (call.span, call.name());
        let has_bytea = call
            .arguments
            .first()
            .is_some_and(|first| first.foreign() == Some(Type::Bytea));
        Ok(Some(match (name, &call.arguments[..]) {
            ("gen_random_uuid" | "uuid_generate_v4" | "uuidv4", []) => {
                emitter.replace(span, RANDOM_UUID, Type::Uuid)
            }
            ("greatest" | "least", [_, ..]) => extreme::call(emitter, call)?,
            ("bool_and" | "every" | "bool_or", [value]) => {
                rules::condition(emitter, value)?;
                let function = if name == "bool_or" { "max" } else { "min" };
                let sql = call.aggregate(
                    emitter,
                    function,
                    &format!("{} <> 0", emitter.operand(value)),
                );
                emitter.replace(span, sql, Type::Bool)
            }
            ("encode", [_, _]) => typed_call(
                emitter,
                call,
                "pg_encode",
                [Type::Bytea, Type::Text],
                Type::Text,
            )?,
            ("decode", [_, _]) => {
                typed_call(emitter, call, "pg_decode", [Type::Text; 2], Type::Bytea)?
            }
            ("substr" | "substring", [_, _] | [_, _, _]) if has_bytea && !emitter.is_stored() => {
                typed_call(
                    emitter,
                    call,
                    "pg_bytea_substr",
                    [Type::Bytea, Type::Int8, Type::Int8],
                    Type::Bytea,
                )?
            }
            ("nullif", [value, _]) if value.foreign().is_some_and(takes) => {
                let mut choices = call.arguments.clone();
                let union = rules::unify(emitter, span, &mut choices)?;
                choices
                    .iter()
                    .for_each(|choice| make_canonical(emitter, choice));
                union
            }
            ("sum" | "total" | "avg" | "min" | "max" | "length", arguments) => {
                arguments
                    .iter()
                    .for_each(|value| make_canonical(emitter, value));
                return Ok(None);
            }
            // These write each argument as it is shown, so a boolean is `t`, where a cast gives `true`.
            ("concat" | "concat_ws" | "group_concat" | "string_agg", arguments)
                if !emitter.is_stored() =>
            {
                for (value, kind) in arguments
                    .iter()
                    .filter_map(|value| Some((value, value.foreign()?)))
                {
                    let sql = coerce(emitter, value, Type::Text, Coercion::Explicit)
                        .map(|text| emitter.sql(&text))?;
                    if kind == Type::Bool {
                        emitter.edit(value.span, format!("substr({sql}, 1, 1)"));
                    }
                }
                return Ok(None);
            }
            _ => return Ok(None),
        }))
    }

    fn convert(
        &self,
        emitter: &mut Emitter<'_>,
        value: &Typed,
        to: Type,
        why: Coercion,
    ) -> Outcome {
        let Some(from) = value.kind().filter(|&from| takes(from) && takes(to)) else {
            return Ok(None);
        };
        // A column of one of SQLite's types may hold a value that can be converted, whatever its declaration says.
        if value.foreign().is_some() && !(matches!(from, Type::Decimal(_)) && to.is_number()) {
            check_cast(from, to).map_err(|error| error.at(value.span.start))?;
        }
        let (span, sql) = (value.span, emitter.sql(value));
        let sql = match (from, to) {
            (_, Type::Bool) if matches!(value.number(), Some("0" | "1")) => {
                return Ok(Some(Typed::new(span, to)));
            }
            (Type::Bool, Type::Bool)
                if why == Coercion::Assignment && value.is_stored && !emitter.is_stored() =>
            {
                format!("pg_bool({sql})")
            }
            _ if !emitter.is_stored() => return Ok(None),
            (_, Type::Bool) if from.is_integer() => format!("(({sql}) <> 0)"),
            (Type::Bool, _) if to.is_text() => {
                format!("(CASE ({sql}) <> 0 WHEN 1 THEN 'true' WHEN 0 THEN 'false' END)")
            }
            _ if (from == Type::Bool || from.is_integer()) && to.is_integer() => {
                return Ok(Some(Typed::new(span, to)));
            }
            _ => return Ok(None),
        };
        Ok(Some(emitter.replace(span, sql, to)))
    }

    fn canonical(&self, emitter: &mut Emitter<'_>, value: &Typed) -> Outcome<String> {
        Ok(canonical(emitter, value))
    }

    /// A key sorts as its index does. That is the right order as long as the column keeps to one spelling.
    fn sort_key(&self, emitter: &mut Emitter<'_>, value: &Typed) -> Outcome<String> {
        let is_key = !is_bool(value)
            && value
                .column()
                .is_some_and(|column| column.indexed != Indexed::No);
        Ok(canonical(emitter, value).filter(|_| !is_key && !is_taken_as_stored(value)))
    }

    fn result(&self, emitter: &mut Emitter<'_>, value: &Typed) -> Outcome {
        let checked = canonical(emitter, value).filter(|_| is_taken_as_stored(value));
        Ok(checked.map(|sql| emitter.replace(value.span, sql, Type::Bool)))
    }
}

fn is_bool(value: &Typed) -> bool {
    value.foreign() == Some(Type::Bool)
}

/// Calls `function` with each argument converted to the type at its place.
fn typed_call<const N: usize>(
    emitter: &mut Emitter<'_>,
    call: &Call<'_>,
    function: &str,
    types: [Type; N],
    own: Type,
) -> Result<Typed> {
    for (argument, kind) in call.arguments.iter().zip(types) {
        coerce(emitter, argument, kind, Coercion::Implicit)?;
    }
    emitter.call(call.span, function, &[&emitter.list(&call.arguments)], own)
}

fn concatenate(emitter: &mut Emitter<'_>, binary: &Binary) -> Outcome {
    let operands = [&binary.left, &binary.right];
    let are_all = |is_wanted: fn(Type) -> bool| {
        operands
            .iter()
            .all(|value| value.kind().is_none_or(is_wanted))
    };
    let (kind, class) = if are_all(|kind| kind == Type::Bytea) {
        (Type::Bytea, "BLOB")
    } else if are_all(|kind| kind == Type::Bytea || kind.is_text()) {
        (Type::Text, "TEXT")
    } else {
        return Ok(None);
    };
    for value in operands {
        coerce(emitter, value, kind, Coercion::Implicit)?;
    }
    let [left, right] = operands.map(|value| emitter.operand(value));
    Ok(Some(emitter.replace(
        binary.span,
        format!("CAST({left} || {right} AS {class})"),
        kind,
    )))
}
