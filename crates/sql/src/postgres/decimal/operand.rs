//! What the rules know of a number that meets a decimal.

use super::Decimal;
use crate::postgres::emit::{Emitter, Origin, Typed};
use crate::postgres::{Digits, Type};
use crate::quote_text;
use crate::syntax::Operator;

/// The longest SQL that is kept in case native arithmetic meets a decimal. It is copied at each operator.
const LONGEST_EXACT: usize = 2000;

pub fn is_decimal(value: &Typed) -> bool {
    matches!(value.foreign(), Some(Type::Decimal(_)))
}

/// Whether the value is a decimal that may be text.
pub fn is_computed(value: &Typed) -> bool {
    matches!(
        value.foreign(),
        Some(Type::Decimal(Digits {
            precision: None,
            ..
        }))
    )
}

/// Whether the value is a float to PostgreSQL too, where `0.5` is a decimal.
pub fn is_float(value: &Typed) -> bool {
    value.kind().is_some_and(Type::is_float)
        && !matches!(value.origin, Origin::Number(_) | Origin::Exact(_))
}

/// Whether the value can be read as a number. One of no known type is checked when the statement runs.
pub fn may_be_number(value: &Typed) -> bool {
    value
        .kind()
        .is_none_or(|kind| kind.is_number() || kind.is_text() || kind == Type::Bool)
}

pub fn literal(value: &Typed) -> Option<Decimal> {
    Decimal::parse(&value.number()?.replace('_', ""))?.ok()
}

/// The digits after the point, if every value has the same number of them.
pub fn scale(value: &Typed) -> Option<u8> {
    match (literal(value), value.kind()?) {
        (Some(literal), _) => literal.scale().try_into().ok(),
        (_, Type::Decimal(digits)) => digits.scale,
        (_, kind) => (kind.is_integer() || kind == Type::Bool)
            .then_some(0)
            .filter(|_| value.parameters.is_empty()),
    }
}

pub fn computed(scale: Option<u8>) -> Type {
    Type::Decimal(Digits {
        precision: None,
        scale,
    })
}

/// SQL that gives a decimal function the exact value. A parameter is then bound with all its digits.
pub fn exact(emitter: &mut Emitter<'_>, value: &Typed) -> String {
    if value.kind().is_none_or(|kind| kind == Type::Numeric) {
        emitter.note(value, Type::DECIMAL);
    }
    exact_sql(emitter, value)
}

fn exact_sql(emitter: &Emitter<'_>, value: &Typed) -> String {
    match (literal(value), &value.origin) {
        (Some(literal), _) => quote_text(&literal.to_string()),
        (_, Origin::Exact(Some(sql))) => sql.to_string(),
        _ => emitter.sql(value),
    }
}

/// SQL for the value as text, with the zeros that its scale asks for.
pub fn text(emitter: &mut Emitter<'_>, value: &Typed) -> String {
    let sql = exact(emitter, value);
    match literal(value) {
        Some(_) => sql,
        None => format!("pg_decimal({sql}, {})", scale(value).unwrap_or(0)),
    }
}

/// SQL for the value as text that SQLite compares and sorts as a number.
pub fn collated(emitter: &mut Emitter<'_>, value: &Typed) -> String {
    format!("({} COLLATE pg_decimal)", text(emitter, value))
}

/// SQLite hands an operand's collation on to every expression around it, such as a `CASE` that gives names.
pub fn uncollated(sql: &str) -> String {
    format!("(({sql}) COLLATE BINARY)")
}

pub fn function_of(operator: Operator) -> Option<&'static str> {
    Some(match operator {
        Operator::Add => "pg_decimal_add",
        Operator::Subtract => "pg_decimal_subtract",
        Operator::Multiply => "pg_decimal_multiply",
        Operator::Divide => "pg_decimal_divide",
        Operator::Modulo => "pg_decimal_mod",
        _ => return None,
    })
}

/// The origin of a value that SQLite computes from `operands`, which `operator` combines or of which it is one.
///
/// `1 + 0.075` is SQLite's, in floating point. But in `price * (1 + 0.075)` it must be as exact as in PostgreSQL.
pub fn native_origin(
    emitter: &Emitter<'_>,
    operator: Option<Operator>,
    operands: &[&Typed],
) -> Origin {
    let is_exact = |value: &Typed| match (&value.origin, operator) {
        (Origin::Number(_) | Origin::Exact(None), _) | (Origin::Exact(_), Some(_)) => true,
        // These may be whole, and then SQLite's quotient is too.
        (_, None | Some(Operator::Divide | Operator::Modulo)) => false,
        (origin, _) => value
            .kind()
            .map_or(matches!(origin, Origin::Parameter(_)), |kind| {
                kind == Type::Numeric
            }),
    };
    let is_whole = |value: &Typed| value.is_null() || value.kind().is_some_and(Type::is_integer);
    if operands.iter().all(|value| is_whole(value))
        || !operands
            .iter()
            .all(|value| is_exact(value) || is_whole(value))
    {
        return Origin::Computed;
    }
    let sql = operator.and_then(function_of).map(|function| {
        let arguments = Vec::from_iter(operands.iter().map(|value| exact_sql(emitter, value)));
        format!("{function}({})", arguments.join(", "))
    });
    match sql {
        Some(sql) if sql.len() > LONGEST_EXACT => Origin::Computed,
        sql => Origin::Exact(sql.map(Into::into)),
    }
}
