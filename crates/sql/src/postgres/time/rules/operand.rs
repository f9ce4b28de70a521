//! What the rules need to know of an operand, and how they pass it to a function.

use crate::postgres::Type;
use crate::postgres::emit::{Emitter, Typed};
use crate::postgres::rules::{Coercion, coerce, describe};
use crate::postgres::time::{FUNCTIONS, is_temporal};
use crate::syntax::Span;
use crate::{Body, Code, Datum, Error, Kind, Result, tokens};

/// The value's type, if that is one of this family's.
pub fn temporal(value: &Typed) -> Option<Type> {
    value.foreign().filter(|&kind| is_temporal(kind))
}

pub fn code(kind: Type) -> String {
    kind.code().to_string()
}

/// The type in which a function that takes timestamps takes these. PostgreSQL prefers `timestamptz`.
pub fn timestamp_type<'a>(values: impl IntoIterator<Item = &'a Typed> + Clone) -> Type {
    let has = |kind| {
        values
            .clone()
            .into_iter()
            .any(|value| temporal(value) == Some(kind))
    };
    if has(Type::Timestamp) && !has(Type::TimestampTz) {
        Type::Timestamp
    } else {
        Type::TimestampTz
    }
}

/// Whether the value is a call such as `datetime('now')`, whose text is in UTC whatever the session's zone.
pub fn is_sqlites_clock(emitter: &Emitter<'_>, value: &Typed) -> bool {
    is_text_of(emitter, value, &["date", "datetime", "strftime"])
}

/// Whether the value is a text that comes from a call of one of `functions`.
pub fn is_text_of(emitter: &Emitter<'_>, value: &Typed, functions: &[&str]) -> bool {
    let mut words = tokens(emitter.source(value.span)).skip_while(|token| token.is("("));
    value.kind() == Some(Type::Text)
        && words.next().is_some_and(|name| name.is_any(functions))
        && words.next().is_some_and(|bracket| bracket.is("("))
}

/// Converts an operand to a type of this family, as PostgreSQL would without a cast. A text is converted too, since
/// SQLite's functions give dates as texts.
pub fn as_type(emitter: &mut Emitter<'_>, value: &Typed, to: Type) -> Result<Typed> {
    let is_implicit = |from: Type| match (from, to) {
        (Type::Date, Type::Timestamp | Type::TimestampTz)
        | (Type::Timestamp, Type::TimestampTz) => true,
        (Type::Time, Type::Interval) => true,
        _ => from == to || from.is_text(),
    };
    if !value.kind().is_none_or(is_implicit) {
        let message = format!("type {} cannot be used as type {to}", describe(value));
        return Err(Error::new(Code::UndefinedFunction, message).at(value.span.start));
    }
    coerce(emitter, value, to, Coercion::Implicit)
}

/// The SQL of an operand that a function takes as an integer, a real or a text.
pub fn plain_argument(emitter: &mut Emitter<'_>, value: &Typed, wanted: Type) -> Result<String> {
    match value.kind() {
        Some(Type::Decimal(_)) if wanted.is_float() => {
            drop(coerce(emitter, value, wanted, Coercion::Explicit)?)
        }
        Some(kind) if kind.is_foreign() || kind.is_text() != wanted.is_text() => {
            let message = format!("type {kind} cannot be used as type {wanted}");
            return Err(Error::new(Code::UndefinedFunction, message).at(value.span.start));
        }
        None if value.is_untyped() && !wanted.is_text() => {
            drop(coerce(emitter, value, wanted, Coercion::Implicit)?)
        }
        _ => emitter.note(value, wanted),
    }
    Ok(emitter.sql(value))
}

/// The value of SQL that is only a string or a number.
pub fn literal(sql: &str) -> Option<Datum> {
    let sql = sql
        .trim_start_matches(['(', ' '])
        .trim_end_matches([')', ' ']);
    match Vec::from_iter(tokens(sql).take(2))[..] {
        [only] if only.kind == Kind::String => Some(only.unquoted().into_owned().into()),
        [only] if only.kind != Kind::Number => None,
        _ => sql
            .parse()
            .map(Datum::Integer)
            .or_else(|_| sql.parse().map(Datum::Real))
            .ok(),
    }
}

/// Replaces an expression by a call of one of this family's functions. A definition cannot call it, but can have its
/// result if the arguments are literals.
pub fn apply(
    emitter: &mut Emitter<'_>,
    span: Span,
    name: &str,
    arguments: &[String],
    kind: Type,
) -> Result<Typed> {
    let function = FUNCTIONS.iter().find(|function| function.name == name);
    if emitter.is_stored()
        && let Some(Body::Strict(run)) = function.map(|function| function.body)
        && let Some(values) = arguments
            .iter()
            .map(|sql| literal(sql))
            .collect::<Option<Vec<_>>>()
    {
        let result = run(&Vec::from_iter(values.iter().map(Datum::as_value)));
        return Ok(emitter.replace(
            span,
            result.map_err(|error| error.at(span.start))?.to_literal(),
            kind,
        ));
    }
    emitter.call(
        span,
        name,
        &Vec::from_iter(arguments.iter().map(String::as_str)),
        kind,
    )
}
