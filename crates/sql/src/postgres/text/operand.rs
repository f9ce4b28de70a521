//! Prepares the operands of the rules for text, arrays and JSON.

use crate::postgres::Type;
use crate::postgres::emit::{Emitter, Typed};
use crate::postgres::rules::{Call, Coercion, ask, coerce};
use crate::{Datum, Error, Kind, Result, tokens};

/// The value of `sql`, if that is one literal. A fraction is given as its digits.
pub fn constant(sql: &str) -> Option<Datum> {
    let mut rest = tokens(sql).filter(|token| !token.is_any(&["(", ")"]));
    let first = rest.next()?;
    let (sign, token) = match first.is("-") {
        true => ("-", rest.next().filter(|next| next.kind == Kind::Number)?),
        false => ("", first),
    };
    let datum = match token.kind {
        Kind::String => token.unquoted().into_owned().into(),
        Kind::Number if !token.text.contains(['x', 'X', '_']) => {
            let digits = format!("{sign}{}", token.text);
            digits.parse().map_or(digits.into(), Datum::Integer)
        }
        _ if token.is("NULL") => Datum::Null,
        _ => return None,
    };
    rest.next().is_none().then_some(datum)
}

/// The text of a string literal, even one that has been cast.
pub fn constant_text(emitter: &Emitter<'_>, value: &Typed) -> Option<String> {
    let constant = constant(&emitter.sql(value)).filter(|_| value.number().is_none())?;
    constant.as_value().as_str().map(str::to_owned)
}

pub fn constant_integer(value: &Typed) -> Option<i64> {
    value.number()?.parse().ok()
}

/// The SQL of `value` as a `kind`.
pub fn converted(emitter: &mut Emitter<'_>, value: &Typed, kind: Type) -> Result<String> {
    let value = coerce(emitter, value, kind, Coercion::Implicit)?;
    Ok(emitter.sql(&value))
}

/// The SQL of an argument that SQLite's own types can be, or `None` for one of a foreign type.
pub fn plain(emitter: &mut Emitter<'_>, value: &Typed, kind: Type) -> Option<String> {
    emitter.note(value, kind);
    value.foreign().is_none().then(|| emitter.sql(value))
}

/// The SQL of a value and the code of its type, with a comma between them, for a function that prints it.
pub fn with_type(emitter: &mut Emitter<'_>, value: &Typed) -> String {
    // PostgreSQL reads `1.50` as a decimal, and prints all of its digits.
    if let Some(digits) = value
        .number()
        .filter(|_| value.kind() == Some(Type::Float8))
    {
        return format!("'{digits}', {}", Type::DECIMAL.code());
    }
    let kind = value.kind().filter(|_| value.parameters.is_empty());
    format!("{}, {}", emitter.sql(value), kind.map_or(0, Type::code))
}

/// `group_concat(piece)` with the clauses of `call`. Like SQLite's other aggregates, it has its memory counted.
pub fn concatenated(emitter: &mut Emitter<'_>, call: &Call<'_>, piece: &str) -> Result<String> {
    if call.syntax.is_distinct
        && call
            .arguments
            .iter()
            .any(|it| it.kind() == Some(Type::Interval))
    {
        let error = Error::unsupported(format!("{}() cannot take distinct intervals", call.name()));
        return Err(error
            .with_hint("Use SELECT DISTINCT in a subquery.")
            .at(call.span.start));
    }
    let mut arguments = piece.to_owned();
    // PostgreSQL finds the distinct values by sorting them, and programs rely on that order.
    if let Some(value) = call.arguments.first()
        && call.syntax.is_distinct
        && call.syntax.order.is_empty()
    {
        let key = match value.foreign() {
            Some(_) => ask(emitter, |family, emitter| family.sort_key(emitter, value))?,
            None => None,
        };
        let key = key.unwrap_or_else(|| emitter.operand(value));
        arguments += &format!(" ORDER BY {key} NULLS LAST");
    }
    Ok(call.aggregate(emitter, "group_concat", &arguments))
}
