//! Comparisons with a decimal. A stored one stays as it is where it can, so that its index is used.

use super::operand::{
    self, collated, exact, is_computed, is_decimal, is_float, may_be_number, uncollated,
};
use crate::postgres::Type;
use crate::postgres::emit::{Emitter, Origin, Typed};
use crate::postgres::rules::{Coercion, Comparison, Outcome, Test, coerce};
use crate::syntax::Operator::{self, *};
use crate::syntax::Span;

pub fn compare(emitter: &mut Emitter<'_>, comparison: &Comparison) -> Outcome {
    let Comparison {
        subject,
        operands,
        test,
        span,
        ..
    } = comparison;
    let all = || std::iter::once(subject).chain(operands);
    if !all().any(is_decimal) || !all().all(may_be_number) {
        return Ok(None);
    }
    let is_query = matches!(test, Test::InQuery(_));
    let in_reach = || all().take(if is_query { 1 } else { usize::MAX });
    let is_query_text = is_query && operands.iter().any(is_computed);
    let is_ordered = !matches!(
        test,
        Test::InList | Test::InQuery(_) | Test::Operator(Equal | NotEqual | Is | IsNot)
    );
    let has_null = matches!(&operands[..], [only] if only.is_null());
    match (*test, &operands[..]) {
        // In a definition every decimal is a number.
        _ if emitter.is_stored() || has_null || all().all(is_number) => {}
        _ if is_query_text => {
            let sql = collated(emitter, subject);
            emitter.edit(subject.span, sql);
        }
        _ if all().any(is_float) => {
            for value in in_reach().filter(|value| is_computed(value)) {
                coerce(emitter, value, Type::Float8, Coercion::Implicit)?;
            }
        }
        // A row may be compared with a query by any operator.
        (Test::InQuery(query), _) if query == Span::default() => {
            convert(emitter, subject, "pg_decimal_number")
        }
        (Test::InQuery(_), _) => convert(emitter, subject, "pg_decimal_exactly"),
        (Test::Operator(operator), [operand]) if span.is_some() && is_number(subject) => {
            convert(emitter, operand, bound(operator, false));
        }
        (Test::Operator(operator), [operand]) if span.is_some() && is_number(operand) => {
            convert(emitter, subject, bound(operator, true));
        }
        (Test::Between, [low, high]) if span.is_some() && is_number(subject) => {
            convert(emitter, low, bound(GreaterOrEqual, false));
            convert(emitter, high, bound(LessOrEqual, false));
        }
        _ if !is_ordered && is_number(subject) => {
            operands
                .iter()
                .for_each(|value| convert(emitter, value, "pg_decimal_exactly"));
        }
        _ if !is_ordered => {
            for value in all() {
                let sql = exact(emitter, value);
                emitter.edit(value.span, format!("pg_decimal_trim_scale({sql})"));
            }
        }
        // In a row, a bound that is only near would make a tie, which the next column would then decide.
        _ if subject.column().is_some()
            && is_number(subject)
            && operands.iter().all(|value| !value.has_columns) =>
        {
            operands
                .iter()
                .for_each(|value| convert(emitter, value, "pg_decimal_number"));
        }
        _ => {
            for value in all() {
                let sql = collated(emitter, value);
                emitter.edit(value.span, sql);
            }
            if let Some(span) = *span {
                emitter.edit(span, uncollated(&emitter.text(span)));
            }
        }
    }
    Ok(Some(Typed::native(span.unwrap_or_default(), Type::Bool)))
}

/// Whether SQLite has the exact value as an integer or a real.
fn is_number(value: &Typed) -> bool {
    match (&value.origin, value.kind()) {
        (Origin::Number(_), _) => {
            operand::literal(value).is_none_or(|literal| literal.to_number().is_some())
        }
        (Origin::Exact(Some(_)), _) | (Origin::Parameter(_), Some(Type::Numeric)) => false,
        (_, Some(kind)) => !is_computed(value) && !kind.is_text(),
        (_, None) => value.parameters.is_empty(),
    }
}

/// The function whose result stands in for an operand of `operator`, and gives the same answer beside any number.
fn bound(operator: Operator, is_left: bool) -> &'static str {
    match (operator, is_left) {
        (Greater | LessOrEqual, false) | (Less | GreaterOrEqual, true) => "pg_decimal_at_most",
        (Greater | LessOrEqual | Less | GreaterOrEqual, _) => "pg_decimal_at_least",
        _ => "pg_decimal_exactly",
    }
}

fn convert(emitter: &mut Emitter<'_>, value: &Typed, function: &str) {
    if !is_number(value) {
        let sql = exact(emitter, value);
        emitter.edit(value.span, format!("{function}({sql})"));
    }
}
