//! Translates the operators and functions of `json` and `jsonb`.
//!
//! PostgreSQL has most of them only for `jsonb`. Here `json` has them too, since SQLite's users declare that.

use super::build;
use super::extract::{self, flags};
use crate::Result;
use crate::postgres::Type::{self, Bool, Int4, Json, Jsonb, Text};
use crate::postgres::array;
use crate::postgres::emit::{Emitter, Origin, Typed};
use crate::postgres::rules::{
    ArrayForm, Binary, Call, Coercion, Comparison, Family, Outcome, RowSource, Rows, RowsColumn,
    Test, is_builtin, undefined_operator,
};
use crate::postgres::text::operand::{constant, constant_text, converted, plain};
use crate::syntax::{Operator, Span};

const TEXTS: Type = Type::Array(&Text);

pub struct Rules;

fn json_type(value: &Typed) -> Option<Type> {
    value.foreign().filter(|kind| kind.is_json())
}

/// The SQL of an argument that must be JSON. One that is already is read as it is stored.
fn document(emitter: &mut Emitter<'_>, value: &Typed, kind: Type) -> Outcome<String> {
    match value.foreign() {
        _ if value.is_untyped() => converted(emitter, value, kind).map(Some),
        Some(other) if !other.is_json() => Ok(None),
        _ => Ok(Some(emitter.sql(value))),
    }
}

impl Family for Rules {
    fn binary(&self, emitter: &mut Emitter<'_>, binary: &Binary) -> Outcome {
        use Operator::*;
        let (span, left, right) = (binary.span, &binary.left, &binary.right);
        if binary.operator.is_arithmetic() && (left.is_json_text || right.is_json_text) {
            for side in [left, right] {
                extract::make_native(emitter, &mut side.clone())?;
            }
        }
        let is_json =
            |value: &Typed| json_type(value).is_some() || value.is_untyped() || value.is_null();
        let Some(kind) = json_type(left)
            .or(json_type(right))
            .filter(|_| is_json(left))
        else {
            return Ok(None);
        };
        let (function, wanted, result) = match binary.operator {
            Contains | ContainedBy if right.foreign().is_none() || is_json(right) => {
                ("pg_jsonb_contains", Jsonb, Bool)
            }
            // Between `json` and a literal, and beside a text, `||` joins texts.
            Concat
                if is_json(right)
                    && (kind == Jsonb || json_type(left).and(json_type(right)).is_some()) =>
            {
                ("pg_jsonb_concat", Jsonb, Jsonb)
            }
            _ if json_type(left).is_none() => return Ok(None),
            Arrow | ArrowText => return extract::by_key(emitter, binary, kind),
            Path | PathText => {
                return extract::by_path(
                    emitter,
                    span,
                    left,
                    right,
                    kind,
                    binary.operator == PathText,
                )
                .map(Some);
            }
            HasKey => ("pg_jsonb_exists", Text, Bool),
            HasAnyKey => ("pg_jsonb_exists_any", TEXTS, Bool),
            HasAllKeys => ("pg_jsonb_exists_all", TEXTS, Bool),
            DeletePath => ("pg_jsonb_delete_path", TEXTS, Jsonb),
            Subtract if right.kind().and_then(Type::element).is_some() => {
                ("pg_jsonb_delete_keys", TEXTS, Jsonb)
            }
            Subtract => ("pg_jsonb_delete", Text, Jsonb),
            _ => return Ok(None),
        };
        let operands = (
            document(emitter, left, Jsonb)?,
            argument(emitter, right, wanted)?,
        );
        let (Some(mut first), Some(mut second)) = operands else {
            return Ok(None);
        };
        if binary.operator == ContainedBy {
            std::mem::swap(&mut first, &mut second);
        }
        let value = emitter.call(span, function, &[&first, &second], result)?;
        Ok(Some(Typed {
            is_native: result == Bool,
            ..value
        }))
    }

    fn compare(&self, emitter: &mut Emitter<'_>, comparison: &Comparison) -> Outcome {
        let subject = &comparison.subject;
        let all = || std::iter::once(subject).chain(&comparison.operands);
        let Some(json) = all().find(|value| json_type(value).is_some()) else {
            return Ok(None);
        };
        if let Some(other) = all().find(|value| {
            value
                .kind()
                .is_some_and(|kind| !kind.is_json() && !kind.is_text())
        }) {
            return Err(undefined_operator(subject.span, json, "=", other));
        }
        // A definition compares the stored texts, which this port has normalised.
        if comparison.is_ordering() {
            emitter.require_direct(subject.span)?;
        }
        let is_in_query = matches!(comparison.test, Test::InQuery(_));
        let has_part = all().any(|value| matches!(value.origin, Origin::Extracted(_)));
        for value in all().take(if is_in_query { 1 } else { usize::MAX }) {
            // Keys are the faster, but `nullif` gives back its operand.
            let sql = match comparison.span.is_some() && !is_in_query {
                _ if emitter.is_stored() && has_part => format!("json({})", emitter.sql(value)),
                _ if emitter.is_stored() => continue,
                true => format!("pg_jsonb_key({})", emitter.sql(value)),
                false => collated(emitter, value),
            };
            emitter.edit(value.span, sql);
        }
        Ok(Some(Typed::native(subject.span, Bool)))
    }

    fn condition(&self, emitter: &mut Emitter<'_>, value: &Typed) -> Outcome {
        extract::make_native(emitter, &mut value.clone()).map(|()| None)
    }

    fn call(&self, emitter: &mut Emitter<'_>, call: &Call<'_>) -> Outcome {
        if !call.name().contains("json") {
            return Ok(None);
        }
        let kind = if call.name().contains("jsonb") {
            Jsonb
        } else {
            Json
        };
        let name = call.name().replace("jsonb", "json");
        let (types, result): (&[Type], _) = match (call.name(), &call.arguments[..]) {
            ("jsonb_set" | "jsonb_insert", [_, path, _, ..]) if is_postgres_path(emitter, path) => {
                (&[Jsonb, TEXTS, Jsonb, Bool], Jsonb)
            }
            (name, _) if is_builtin(name) => return keep_json(emitter, call),
            ("json_typeof" | "jsonb_typeof", [value]) if emitter.is_stored() => {
                let sql = format!(
                    "(CASE json_type({0}) WHEN 'text' THEN 'string' WHEN 'integer' THEN 'number' WHEN 'real' THEN 'number' \
                     WHEN 'true' THEN 'boolean' WHEN 'false' THEN 'boolean' ELSE json_type({0}) END)",
                    emitter.sql(value)
                );
                return Ok(Some(emitter.replace(call.span, sql, Text)));
            }
            ("jsonb_array_length", [value]) if emitter.is_stored() => {
                let sql = format!("json_array_length({})", emitter.sql(value));
                return Ok(Some(emitter.replace(call.span, sql, Int4)));
            }
            ("json_typeof" | "jsonb_typeof" | "jsonb_pretty", [_]) => (&[Json], Text),
            ("jsonb_array_length", [_]) => (&[Json], Int4),
            ("jsonb_strip_nulls", [_]) => (&[Json], Jsonb),
            (_, [value, keys @ ..])
                if let "json_extract_path" | "json_extract_path_text" = &*name =>
            {
                document(emitter, value, kind)?.ok_or_else(|| call.undefined())?;
                let span = emitter.placeholder(String::new());
                let path = array::Rules.array(emitter, span, &ArrayForm::List(keys, Some(Text)))?;
                let path = path.ok_or_else(|| call.undefined())?;
                return extract::by_path(
                    emitter,
                    call.span,
                    value,
                    &path,
                    kind,
                    name.ends_with("text"),
                )
                .map(Some);
            }
            _ => return build::call(emitter, call, &name, kind),
        };
        let mut list = Vec::new();
        for (position, value) in call.arguments.iter().enumerate() {
            let wanted = types.get(position).ok_or_else(|| call.undefined())?;
            let wanted = if *wanted == Json { kind } else { *wanted };
            list.push(argument(emitter, value, wanted)?.ok_or_else(|| call.undefined())?);
        }
        // The last argument of `jsonb_set` is true by default, and that of `jsonb_insert` false.
        list.resize(types.len(), u8::from(name == "json_set").to_string());
        emitter
            .call(
                call.span,
                &format!("pg_{name}"),
                &[&list.join(", ")],
                result,
            )
            .map(Some)
    }

    /// A function may give a bare number as text, which a column would alter.
    fn convert(
        &self,
        emitter: &mut Emitter<'_>,
        value: &Typed,
        to: Type,
        why: Coercion,
    ) -> Outcome {
        let is_stored_form = matches!(value.origin, Origin::Parameter(_) | Origin::Column(_));
        match json_type(value) {
            Some(from) if to.is_json() && emitter.is_stored() && from != to => {
                Ok(Some(Typed::new(value.span, to)))
            }
            Some(from)
                if from == to
                    && why == Coercion::Assignment
                    && !is_stored_form
                    && !emitter.is_stored() =>
            {
                let sql = emitter.sql(value);
                if constant(&sql).is_some_and(|it| {
                    it.as_value()
                        .as_str()
                        .is_some_and(|it| it.starts_with(['{', '[']))
                }) {
                    return Ok(None);
                }
                let code = to.code().to_string();
                emitter
                    .call(value.span, "pg_cast", &[&sql, &code, &code], to)
                    .map(Some)
            }
            _ => Ok(extract::plain_number(emitter, value, to)),
        }
    }

    /// `d['key']`.
    fn array(&self, emitter: &mut Emitter<'_>, span: Span, form: &ArrayForm<'_>) -> Outcome {
        match *form {
            ArrayForm::Subscript(value, key) if let Some(kind) = json_type(value) => {
                emitter.note(key, Text);
                let path = format!("pg_array({}, 0)", emitter.sql(key));
                let arguments = [&*emitter.sql(value), &path, &flags(kind, false).to_string()];
                emitter
                    .call(span, "pg_json_get_path", &arguments, kind)
                    .map(Some)
            }
            _ => Ok(None),
        }
    }

    fn rows(&self, emitter: &mut Emitter<'_>, name: &str, arguments: &[Typed]) -> Outcome<Rows> {
        let (Some(rest), [value]) = (name.strip_prefix("json"), arguments) else {
            return Ok(None);
        };
        let (kind, rest) = rest
            .strip_prefix('b')
            .map_or((Json, rest), |rest| (Jsonb, rest));
        let as_text = rest.ends_with("_text");
        let column = |name, kind, step: &'static str| RowsColumn {
            name,
            kind: Some(kind),
            sql: Box::new(move |element, _| format!("{element}{step}")),
        };
        let values = if as_text { Text } else { kind };
        // SQLite has `json_each` and `jsonb_each` too. The first is always its own.
        let is_postgres =
            as_text || kind == Jsonb && (value.kind() == Some(Jsonb) || value.is_untyped());
        let (function, columns) = match rest.trim_end_matches("_text") {
            "_array_elements" => ("pg_json_elements", vec![column(Some("value"), values, "")]),
            "_object_keys" if !as_text => ("pg_json_members", vec![column(None, Text, " ->> 0")]),
            "_each" if is_postgres => (
                "pg_json_members",
                vec![
                    column(Some("key"), Text, " ->> 0"),
                    column(Some("value"), values, " ->> 1"),
                ],
            ),
            _ => return Ok(None),
        };
        Ok(document(emitter, value, kind)?.map(|sql| Rows {
            source: RowSource::Elements(format!("{function}({sql}, {})", flags(kind, as_text))),
            columns,
        }))
    }

    fn canonical(&self, emitter: &mut Emitter<'_>, value: &Typed) -> Outcome<String> {
        Ok(json_type(value)
            .filter(|_| !emitter.is_stored())
            .map(|_| collated(emitter, value)))
    }

    fn sort_key(&self, emitter: &mut Emitter<'_>, value: &Typed) -> Outcome<String> {
        if json_type(value).is_none() {
            return Ok(None);
        }
        emitter.require_direct(value.span)?;
        Ok(Some(format!("pg_jsonb_key({})", emitter.sql(value))))
    }
}

/// The value with all of its digits, and a collation that finds `1.0` equal to `1`.
fn collated(emitter: &Emitter<'_>, value: &Typed) -> String {
    format!("(pg_json_text({}) COLLATE pg_jsonb)", emitter.sql(value))
}

fn argument(emitter: &mut Emitter<'_>, value: &Typed, wanted: Type) -> Result<Option<String>> {
    match wanted {
        Json | Jsonb => document(emitter, value, wanted),
        Text => Ok(plain(emitter, value, Text)),
        _ => converted(emitter, value, wanted).map(Some),
    }
}

/// SQLite has `jsonb_set` and `jsonb_insert` too, with paths that start with `$`.
fn is_postgres_path(emitter: &Emitter<'_>, path: &Typed) -> bool {
    match constant_text(emitter, path) {
        Some(text) => !text.starts_with('$'),
        None => path.is_untyped() || path.kind().and_then(Type::element).is_some(),
    }
}

/// SQLite's functions nest an argument as JSON only if one of SQLite's functions or its `->` has made it.
fn keep_json(emitter: &mut Emitter<'_>, call: &Call<'_>) -> Outcome {
    for value in &call.arguments {
        if json_type(value).is_some() && value.column().is_none() {
            emitter.edit(value.span, format!("json({})", emitter.sql(value)));
        } else if matches!(value.origin, Origin::Extracted(_)) {
            extract::make_native(emitter, &mut value.clone())?;
        }
    }
    Ok(None)
}
