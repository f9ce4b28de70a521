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
pub fn by_key(emitter: &mut Emitter<'_>, binary: &Binary, kind: Type) -> Outcome {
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
            exact: String::new(),
            column: match &document.origin {
                Origin::Column(column) => Some(column.clone()),
                _ => None,
            },
            is_searched: document.is_searched,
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
    let is_text = format!("json_type({document}, {path}) IN ('text', 'null')");
    format!(
        "CAST(CASE WHEN {is_text} THEN {document} ->> {path} ELSE {document} -> {path} END AS TEXT)"
    )
}

/// Whether the table's indexes have a string that passes `test`.
fn indexes_name(part: &Extraction, test: impl Fn(&str) -> bool) -> bool {
    (part.column.iter()).any(|column| column.index_strings.iter().any(|string| test(string)))
}

/// Whether the part must be written in plain SQLite: in a definition, and in a condition that an index may answer.
fn is_plain(emitter: &Emitter<'_>, part: &Extraction) -> bool {
    emitter.is_stored() || part.is_searched && indexes_name(part, |string| string == part.path)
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
    let exact = format!(
        "{function}({}, {key}, {})",
        emitter.sql(document),
        flags(kind, as_text)
    );
    let sql = match &extraction {
        Some(part) if as_text && is_plain(emitter, part) => plain_text(part),
        Some(part) if emitter.is_stored() => part.native.clone(),
        _ => emitter.require_direct(span).map(|()| exact.clone())?,
    };
    let extracted = |part| Origin::Extracted(Arc::new(Extraction { exact, ..part }));
    Ok(Typed {
        origin: extraction.map_or(Origin::Computed, extracted),
        is_json_text: as_text,
        ..emitter.replace(span, sql, own)
    })
}

/// `(d ->> 'k')::int` in plain SQLite, where that is needed. A text that is no such number is malformed JSON.
pub fn plain_number(emitter: &mut Emitter<'_>, value: &Typed, to: Type) -> Option<Typed> {
    let Origin::Extracted(part) = &value.origin else {
        return None;
    };
    let (types, storage) = match to {
        _ if !value.is_json_text || !is_plain(emitter, part) => return None,
        Type::Int4 | Type::Int8 => ("'integer'", "INTEGER"),
        Type::Float8 => ("'integer', 'real'", "REAL"),
        _ => return None,
    };
    let text = emitter.sql(value);
    let sql = format!(
        "(CASE WHEN json_type({text}) IN ({types}) THEN CAST({text} AS {storage}) ELSE json('?' || {text}) END)"
    );
    Some(emitter.replace(value.span, sql, to))
}

/// The result of `->` in a stored view, where only its type is wanted.
pub fn in_view(binary: &Binary) -> Typed {
    // The paths that this module writes have their keys in quotes.
    let is_sqlites = binary
        .right
        .string()
        .is_some_and(|key| is_sqlite_path(key) && !key.starts_with("$.\""));
    match binary
        .left
        .foreign()
        .filter(|kind| kind.is_json() && !is_sqlites)
    {
        // A cast to text around it is the plain form of `->>`.
        Some(kind) => Typed {
            is_json_text: true,
            ..Typed::new(binary.span, kind)
        },
        None => Typed::native(binary.span, Type::Text),
    }
}

/// Gives the result of `->>` the value that SQLite's would have.
pub fn make_native(emitter: &mut Emitter<'_>, value: &mut Typed) -> Result<()> {
    *value = match &value.origin {
        _ if !value.is_json_text || value.foreign().is_some() || value.span == Span::default() => {
            return Ok(());
        }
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

/// Lets `d ->> 'k' = value` use an index on that expression, by adding a test that the rows which it accepts pass too.
/// The index has the plain form if this port made it, and SQLite's own `->>` if another protocol did.
pub fn use_index(emitter: &mut Emitter<'_>, comparison: &Comparison) {
    let subject = &comparison.subject;
    let (Some(span), Origin::Extracted(part)) = (comparison.span, &subject.origin) else {
        return;
    };
    let can_repeat = |value: &Typed| !value.has_columns || value.column().is_some();
    let is_equality = matches!(
        comparison.test,
        Test::Operator(Operator::Equal) | Test::InList
    );
    let can_search = is_equality
        && subject.is_json_text
        && part.is_searched
        && comparison.operands.iter().all(can_repeat);
    if !can_search || comparison.is_negated || emitter.is_stored() {
        return;
    }
    let indexed = match is_plain(emitter, part) {
        true => plain_text(part),
        false if indexes_name(part, |key| part.native.contains(&quote_text(key))) => {
            part.native.clone()
        }
        false => return,
    };
    let both = |value: &Typed| format!("{0}, pg_json_native({0})", emitter.sql(value));
    let list = Vec::from_iter(comparison.operands.iter().map(both)).join(", ");
    emitter.edit(subject.span, &part.exact);
    emitter.edit(
        span,
        format!("({indexed} IN ({list}) AND {})", emitter.text(span)),
    );
}
