//! Translates `->`, `->>`, `#>` and `#>>`.
//!
//! SQLite has the first two, but its `->>` gives a number for a JSON number, and 1 for `true`. PostgreSQL's gives text.
//! SQLite's meaning is kept where PostgreSQL has none: with a path such as `'$.a'`, and beside a number or a boolean.

use std::sync::Arc;

use super::functions::{AS_JSONB, AS_TEXT};
use crate::postgres::Type;
use crate::postgres::array::Array;
use crate::postgres::emit::{Emitter, Extraction, Inferred, Origin, Typed};
use crate::postgres::rules::{Binary, Comparison, Outcome, Test};
use crate::postgres::text::operand::{constant_integer, constant_text, converted};
use crate::syntax::{Operator, Span};
use crate::{Result, quote_text};

pub fn flags(kind: Type, as_text: bool) -> i64 {
    (i64::from(kind == Type::Jsonb) * AS_JSONB) | (i64::from(as_text) * AS_TEXT)
}

pub fn is_sqlite_path(text: &str) -> bool {
    text == "$" || text.starts_with("$.") || text.starts_with("$[")
}

/// `->` and `->>`.
pub fn by_key(emitter: &mut Emitter<'_>, binary: &Binary<'_>, kind: Type) -> Outcome {
    let (span, document, key) = (binary.span, &binary.left, &binary.right);
    let as_text = binary.operator == Operator::ArrowText;
    if key.string().is_some_and(is_sqlite_path) {
        let own = if as_text {
            Inferred::Unknown
        } else {
            Type::Text.into()
        };
        return Ok(Some(Typed::native(span, own)));
    }
    if key.foreign().is_some() {
        return Ok(None);
    }
    emitter.note(key, Type::Text);
    let step = match constant_integer(key) {
        Some(index @ 0..) => Some(format!("[{index}]")),
        Some(index) => Some(format!("[#{index}]")),
        None => constant_text(emitter, key).and_then(|key| key_step(&key)),
    };
    let key = emitter.sql(key);
    let extraction = step.map(|step| extended(emitter, document, &step, Some(&key), as_text));
    finish(
        emitter,
        span,
        ("pg_json_get", document, &key),
        extraction,
        kind,
        as_text,
    )
    .map(Some)
}

/// `#>` and `#>>`. `path` is the SQL of an array of texts.
pub fn by_path(
    emitter: &mut Emitter<'_>,
    span: Span,
    document: &Typed,
    path: &Typed,
    kind: Type,
    as_text: bool,
) -> Result<Typed> {
    let sql = converted(emitter, path, Type::Text.array())?;
    // A number in a path is an index or a key, as the document decides, and SQLite's paths cannot say that.
    let steps = constant_text(emitter, path).and_then(|path| {
        let keys = Array::parse(&path).ok()?.elements();
        keys.map(|key| key_step(key.filter(|key| key.parse::<i64>().is_err()).as_deref()?))
            .collect::<Option<String>>()
    });
    let extraction = steps.map(|steps| extended(emitter, document, &steps, None, as_text));
    finish(
        emitter,
        span,
        ("pg_json_get_path", document, &sql),
        extraction,
        kind,
        as_text,
    )
}

/// Older versions of SQLite compare a key with its escapes as they are written.
fn key_step(key: &str) -> Option<String> {
    let is_plain = !key.is_empty() && !key.contains(|c| matches!(c, '"' | '\\' | ..' '));
    is_plain.then(|| format!(".\"{key}\""))
}

/// What is known of the part of `document` that is `steps` further in. `key` is the client's spelling of one step.
fn extended(
    emitter: &Emitter<'_>,
    document: &Typed,
    steps: &str,
    key: Option<&str>,
    as_text: bool,
) -> Extraction {
    let start = match &document.origin {
        Origin::Extracted(outer) => Extraction::clone(outer),
        _ => Extraction {
            document: emitter.operand(document),
            path: "$".to_owned(),
            native: emitter.operand(document),
            may_be_indexed: document
                .column()
                .is_some_and(|column| column.has_expression_index),
        },
    };
    // SQLite reads a bare key that starts with a bracket or a dollar sign as a path.
    let is_bare = |key: &&str| !steps.starts_with(".\"[") && !key.starts_with("'$");
    let key = key
        .filter(is_bare)
        .map_or(quote_text(&format!("${steps}")), str::to_owned);
    Extraction {
        native: format!(
            "({} {} {key})",
            start.native,
            if as_text { "->>" } else { "->" }
        ),
        path: start.path + steps,
        ..start
    }
}

/// PostgreSQL's `->>` in plain SQLite. Only an array or an object comes out otherwise, with no spaces.
fn plain_text(Extraction { document, path, .. }: &Extraction) -> String {
    let path = quote_text(path);
    format!(
        "(CASE WHEN json_type({document}, {path}) IN ('text', 'null') THEN {document} ->> {path} ELSE {document} -> {path} END)"
    )
}

fn finish(
    emitter: &mut Emitter<'_>,
    span: Span,
    (function, document, key): (&str, &Typed, &str),
    extraction: Option<Extraction>,
    kind: Type,
    as_text: bool,
) -> Result<Typed> {
    let own = if as_text { Type::Text } else { kind };
    let result = match &extraction {
        Some(part) if emitter.is_stored() && as_text => {
            emitter.replace(span, plain_text(part), own)
        }
        Some(part) if emitter.is_stored() => emitter.replace(span, &part.native, own),
        _ => {
            let arguments = [
                &*emitter.sql(document),
                key,
                &flags(kind, as_text).to_string(),
            ];
            emitter.call(span, function, &arguments, own)?
        }
    };
    Ok(Typed {
        origin: extraction.map_or(Origin::Computed, |part| Origin::Extracted(Arc::new(part))),
        is_json_text: as_text,
        ..result
    })
}

/// Gives the result of `->>` the value that SQLite's would have.
pub fn make_native(emitter: &mut Emitter<'_>, value: &mut Typed) -> Result<()> {
    *value = match &value.origin {
        _ if !value.is_json_text || value.span == Span::default() => return Ok(()),
        Origin::Extracted(part) => emitter.replace(value.span, &part.native, Inferred::Unknown),
        _ => emitter.call(
            value.span,
            "pg_json_native",
            &[&emitter.sql(value)],
            Inferred::Unknown,
        )?,
    };
    value.has_columns = true;
    Ok(())
}

/// Does that to each of `values`, if one of the others is a number or a boolean.
pub fn make_native_beside_numbers<'a>(
    emitter: &mut Emitter<'_>,
    values: impl IntoIterator<Item = &'a mut Typed>,
) -> Result<()> {
    let mut values = Vec::from_iter(values);
    let is_number = |kind: Type| kind.is_number() || kind == Type::Bool;
    if values
        .iter()
        .any(|value| value.kind().is_some_and(is_number))
    {
        values
            .iter_mut()
            .try_for_each(|value| make_native(emitter, value))?;
    }
    Ok(())
}

/// Lets `d ->> 'k' = value` use an index on that expression, by adding tests that the rows which it accepts pass too.
/// The index has SQLite's own `->>` if another protocol made it, and otherwise its plain form.
pub fn use_index(emitter: &mut Emitter<'_>, comparison: &Comparison<'_>) {
    let (Some(span), Origin::Extracted(part)) = (comparison.span, &comparison.subject.origin)
    else {
        return;
    };
    let is_equality = matches!(
        comparison.test,
        Test::Operator(Operator::Equal) | Test::InList
    );
    let is_constant = |value: &Typed| !value.has_columns && value.origin != Origin::Computed;
    if !(part.may_be_indexed && comparison.subject.is_json_text && is_equality)
        || comparison.is_negated
        || emitter.is_stored()
        || !comparison
            .operands
            .iter()
            .all(|value| is_constant(value) || value.column().is_some())
    {
        return;
    }
    let both = comparison
        .operands
        .iter()
        .map(|value| format!("{0}, pg_json_native({0})", emitter.sql(value)));
    let (list, exact) = (Vec::from_iter(both).join(", "), emitter.text(span));
    let sql = format!(
        "({} IN ({list}) AND {} IN ({list}) AND {exact})",
        part.native,
        plain_text(part)
    );
    emitter.edit(span, sql);
}
