//! Calls, and the types of the arguments and results of SQLite's own functions.

use super::operators::is_for_sqlite;
use super::{Call, Comparison, Test, arithmetic, ask, compare, condition, unify};
use crate::Result;
use crate::postgres::Type::{self, Bytea, Float8, Int8, Numeric, Text};
use crate::postgres::emit::{Emitter, Inferred, Origin, Target, Typed};
use crate::postgres::{Digits, decimal};
use crate::syntax::{CallForm, Operator};

enum Returns {
    Always(Type),
    /// A number of the kind that its arguments are.
    Arithmetic,
    /// Text, or a blob if its first argument is one.
    Piece,
    Anything,
}

/// A function's result, and what its first arguments are. `None` takes a value of any type.
fn signature(name: &str) -> Option<(Returns, &'static [Option<Type>])> {
    use Returns::*;
    const TEXT: Option<Type> = Some(Text);
    const WHOLE: Option<Type> = Some(Int8);
    const NUMBER: Option<Type> = Some(Numeric);
    const REAL: Option<Type> = Some(Float8);
    Some(match name {
        "count"
        | "length"
        | "octet_length"
        | "instr"
        | "random"
        | "changes"
        | "total_changes"
        | "last_insert_rowid"
        | "row_number"
        | "rank"
        | "dense_rank"
        | "json_valid"
        | "json_array_length"
        | "json_error_position" => (Always(Int8), &[]),
        "unicode" | "like" | "glob" => (Always(Int8), &[TEXT; 3]),
        "sign" => (Always(Int8), &[NUMBER]),
        "ntile" => (Always(Int8), &[WHOLE]),
        "avg" | "total" => (Always(Float8), &[NUMBER]),
        "round" => (Always(Float8), &[NUMBER, WHOLE]),
        "julianday" | "percent_rank" | "cume_dist" | "bm25" => (Always(Float8), &[]),
        "sqrt" | "exp" | "ln" | "log" | "log2" | "log10" | "pow" | "power" | "mod" | "pi"
        | "sin" | "cos" | "tan" | "asin" | "acos" | "atan" | "atan2" | "sinh" | "cosh" | "tanh"
        | "asinh" | "acosh" | "atanh" | "degrees" | "radians" => (Always(Float8), &[REAL; 2]),
        "sum" | "abs" | "ceil" | "ceiling" | "floor" | "trunc" => (Arithmetic, &[NUMBER]),
        "lower" | "upper" | "trim" | "ltrim" | "rtrim" | "replace" | "unistr" | "soundex" => {
            (Always(Text), &[TEXT; 3])
        }
        "concat" | "concat_ws" => (Always(Text), &[TEXT; 16]),
        "char" => (Always(Text), &[WHOLE; 16]),
        "substr" | "substring" => (Piece, &[None, WHOLE, WHOLE]),
        "group_concat" | "string_agg" => (Always(Text), &[None, TEXT]),
        "printf" | "format" | "strftime" => (Always(Text), &[TEXT]),
        "date" | "time" | "datetime" => (Always(Text), &[None, TEXT, TEXT, TEXT, TEXT]),
        "highlight" => (Always(Text), &[None, WHOLE, TEXT, TEXT]),
        "snippet" => (Always(Text), &[None, WHOLE, TEXT, TEXT, TEXT, WHOLE]),
        "hex" | "quote" | "typeof" | "timediff" | "sqlite_version" | "sqlite_source_id"
        | "json" | "json_array" | "json_object" | "json_quote" | "json_patch" | "json_pretty"
        | "json_group_array" | "json_group_object" => (Always(Text), &[]),
        "json_set" | "json_insert" | "json_replace" | "json_remove" | "json_type" => {
            (Always(Text), &[None, TEXT])
        }
        "json_extract" | "jsonb_extract" => (Anything, &[None, TEXT]),
        "randomblob" | "zeroblob" => (Always(Bytea), &[WHOLE]),
        "unhex" => (Always(Bytea), &[TEXT; 2]),
        "jsonb" | "jsonb_array" | "jsonb_object" | "jsonb_patch" | "jsonb_set" | "jsonb_insert"
        | "jsonb_replace" | "jsonb_remove" | "jsonb_group_array" | "jsonb_group_object" => {
            (Always(Bytea), &[])
        }
        "coalesce" | "ifnull" | "min" | "max" | "iif" | "if" | "nullif" | "likely" | "unlikely"
        | "likelihood" | "first_value" | "last_value" | "lag" | "lead" | "nth_value"
        | "unixepoch" => (Anything, &[]),
        _ => return None,
    })
}

/// Whether SQLite has a function of this name.
pub fn is_builtin(name: &str) -> bool {
    signature(name).is_some()
}

/// What to write in place of a function that only PostgreSQL has.
fn alternative(name: &str) -> Option<&'static str> {
    Some(match name {
        "nextval" | "setval" => {
            "There are no sequences. An INTEGER PRIMARY KEY numbers its rows, and sqlite_sequence has its counter."
        }
        "currval" | "lastval" => "Use RETURNING, or last_insert_rowid().",
        "to_tsvector" | "to_tsquery" | "plainto_tsquery" | "websearch_to_tsquery" => {
            "Use an FTS5 table and MATCH."
        }
        "stddev" | "stddev_pop" | "stddev_samp" | "variance" | "var_pop" | "var_samp" => {
            "Compute it from avg(x) and avg(x * x)."
        }
        "rollup" | "cube" | "grouping" => "Join one query for each grouping with UNION ALL.",
        _ => return None,
    })
}

pub fn call(emitter: &mut Emitter<'_>, mut call: Call<'_>) -> Result<Typed> {
    if let Some(answer) = ask(emitter, |family, emitter| family.call(emitter, &call))? {
        return Ok(answer);
    }
    if let Some(hint) = alternative(call.name()) {
        return Err(call.undefined().with_hint(hint));
    }
    let (span, syntax) = (call.span, call.syntax);
    let has_row = call
        .arguments
        .iter()
        .any(|argument| matches!(argument.origin, Origin::Row(..)));
    if has_row
        || syntax.form == CallForm::Special
            && !(is_builtin(call.name()) && syntax.argument_names.is_empty())
    {
        return Err(call.undefined());
    }
    let result = match (syntax.name.as_str(), &mut call.arguments[..]) {
        ("coalesce" | "ifnull" | "min" | "max", choices) => unify(emitter, span, choices)?,
        ("iif" | "if", arguments) => {
            let mut results = Vec::new();
            for pair in arguments.chunks(2) {
                if let [test, _] = pair {
                    condition(emitter, test)?;
                }
                results.extend(pair.last().cloned());
            }
            unify(emitter, span, &mut results)?
        }
        ("nullif", [value, other]) => {
            let (subject, operands) = (value.clone(), vec![other.clone()]);
            let test = Test::Operator(Operator::Equal);
            compare(
                emitter,
                Comparison {
                    span: None,
                    subject,
                    test,
                    is_negated: false,
                    operands,
                },
            )?;
            Typed::any_of(span, [&*value])
        }
        ("likely" | "unlikely" | "likelihood" | "first_value" | "last_value", [value, ..]) => {
            Typed::any_of(span, [&*value])
        }
        ("lag" | "lead" | "nth_value", [value, rest @ ..]) => {
            rest.iter()
                .take(1)
                .for_each(|distance| emitter.note(distance, Int8));
            let mut choices =
                Vec::from_iter([Some(&*value), rest.get(1)].into_iter().flatten().cloned());
            unify(emitter, span, &mut choices)?
        }
        // It is whole unless a modifier asks for fractions of a second.
        ("unixepoch", [] | [_]) => Typed::native(span, Int8),
        ("unixepoch", _) => Typed::native(span, Numeric),
        _ => match ordinary_call(emitter, &call)? {
            decimal @ Inferred::Known(Type::Decimal(_)) => Typed::new(span, decimal),
            own => Typed::native(span, own),
        },
    };
    if syntax.form == CallForm::Special {
        emitter.edit(
            span,
            format!("{}({})", syntax.name, emitter.list(&call.arguments)),
        );
    }
    Ok(result)
}

fn ordinary_call(emitter: &mut Emitter<'_>, call: &Call<'_>) -> Result<Inferred> {
    let (returns, wanted) = signature(call.name()).unwrap_or((Returns::Anything, &[]));
    for (position, argument) in call.arguments.iter().enumerate() {
        if wanted.get(position) != Some(&Some(Text)) {
            decimal::make_number(emitter, argument)?;
        }
    }
    for (argument, wanted) in call.arguments.iter().zip(wanted) {
        let Some(wanted) = *wanted else {
            continue;
        };
        let is_number = argument.kind().is_some_and(Type::is_number);
        if wanted.is_number() && !is_number && !is_for_sqlite(emitter, argument) {
            return Err(call.undefined());
        }
        emitter.note(argument, wanted);
    }
    let scale = call
        .arguments
        .get(1)
        .and_then(Typed::number)
        .and_then(|scale| scale.parse().ok());
    Ok(
        match (returns, call.arguments.first().and_then(Typed::kind)) {
            // This is how a view spells a decimal's arithmetic.
            (_, Some(Numeric | Type::Decimal(_)))
                if call.name() == "round"
                    && emitter.target() == Target::Existing
                    && scale.is_some() =>
            {
                Type::Decimal(Digits {
                    precision: None,
                    scale,
                })
                .into()
            }
            (_, Some(Numeric | Type::Decimal(_)))
                if call.name() == "round" && emitter.target() == Target::Existing =>
            {
                Numeric.into()
            }
            (Returns::Always(result), _) => result.into(),
            (Returns::Arithmetic, _) => arithmetic(&Vec::from_iter(&call.arguments)).into(),
            (Returns::Piece, whole) => whole
                .map(|kind| if kind == Bytea { Bytea } else { Text })
                .into(),
            (Returns::Anything, _) => Inferred::Unknown,
        },
    )
}
