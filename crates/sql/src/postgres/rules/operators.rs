//! The operators that are no comparisons.

use super::{Binary, ask, condition, describe, undefined_operator};
use crate::postgres::emit::{Emitter, Inferred, Origin, Target, Typed};
use crate::postgres::{Type, decimal};
use crate::syntax::{Operator, Prefix, Span};
use crate::{Code, Error, Result};

pub fn unary(
    emitter: &mut Emitter<'_>,
    span: Span,
    prefix: Prefix,
    operand: &Typed,
) -> Result<Typed> {
    if prefix == Prefix::Not {
        return condition(emitter, operand).map(|()| Typed::native(span, Type::Bool));
    }
    if let Some(answer) = ask(emitter, |family, emitter| {
        family.unary(emitter, span, prefix, operand)
    })? {
        return Ok(answer);
    }
    if prefix != Prefix::Plus && !is_for_sqlite(emitter, operand) {
        let message = format!(
            "operator does not exist: {} {}",
            &emitter.source(span)[..1],
            describe(operand)
        );
        return Err(Error::new(Code::UndefinedFunction, message).at(span.start));
    }
    Ok(match prefix {
        // The sign takes a column's affinity away, and an index with it.
        Prefix::Plus => Typed {
            span,
            origin: Origin::Computed,
            ..operand.clone()
        },
        Prefix::Minus => {
            emitter.note(operand, Type::Numeric);
            Typed::native(span, arithmetic(&[operand]))
        }
        _ => {
            emitter.note(operand, Type::Int8);
            Typed::native(span, Type::Int8)
        }
    })
}

/// Whether SQLite's arithmetic may have `value`. Its users add booleans up, as in `sum(done)`.
pub(super) fn is_for_sqlite(emitter: &Emitter<'_>, value: &Typed) -> bool {
    value.foreign().is_none_or(|kind| kind == Type::Bool) || emitter.target() == Target::Existing
}

pub fn binary(emitter: &mut Emitter<'_>, binary: &Binary) -> Result<Typed> {
    use Operator::*;
    if let Some(answer) = ask(emitter, |family, emitter| family.binary(emitter, binary))? {
        return Ok(answer);
    }
    let Binary {
        span,
        operator,
        left,
        right,
        ..
    } = binary;
    // A pattern matches the stored text, as in `at LIKE '2026-%'`.
    let takes_any_type = matches!(operator, Like | Glob | Regexp | Match);
    if !operator.is_in_sqlite()
        || !(takes_any_type || is_for_sqlite(emitter, left) && is_for_sqlite(emitter, right))
    {
        return Err(undefined_operator(*span, left, operator.spelling(), right));
    }
    let (wanted, result) = match operator {
        // Not int8, even beside an integer: drivers would cut 1.5 down to 1 without a word.
        _ if operator.is_arithmetic() => (Type::Numeric, arithmetic(&[left, right])),
        BitAnd | BitOr | ShiftLeft | ShiftRight => (Type::Int8, Type::Int8),
        Concat => (Type::Text, Type::Text),
        Arrow => return Ok(crate::postgres::json::in_view(binary)),
        ArrowText => return Ok(Typed::native(*span, Inferred::Unknown)),
        _ => (Type::Text, Type::Bool),
    };
    for operand in [left, right].into_iter().chain(&binary.escape) {
        emitter.note(operand, wanted);
    }
    let origin = match operator.is_arithmetic() {
        true => decimal::native_origin(emitter, Some(*operator), &[left, right]),
        false => Origin::Computed,
    };
    Ok(Typed {
        origin,
        ..Typed::native(*span, result)
    })
}

/// The type of SQLite's sum, product or the like. Numeric holds whichever an unknown operand makes it.
pub fn arithmetic(operands: &[&Typed]) -> Type {
    let mut types = operands
        .iter()
        .map(|operand| operand.kind().filter(|_| operand.parameters.is_empty()));
    if types
        .clone()
        .all(|kind| kind.is_some_and(|kind| kind.is_integer() || kind == Type::Bool))
    {
        Type::Int8
    } else if types
        .clone()
        .any(|kind| matches!(kind, Some(Type::Numeric | Type::Decimal(_))))
    {
        Type::Numeric
    } else if types.any(|kind| kind.is_some_and(Type::is_float)) {
        Type::Float8
    } else {
        Type::Numeric
    }
}
