//! Decimal arithmetic for a definition, which any SQLite must be able to run.
//!
//! Each result is computed in floating point and then rounded to its scale, which makes it exact to 15 digits. A
//! quotient has no scale, and stays a float.

use super::operand::{computed, scale};
use crate::Result;
use crate::postgres::Type;
use crate::postgres::emit::{Emitter, Typed};
use crate::postgres::rules::{Call, Outcome};
use crate::syntax::{Operator, Span};

/// The places past the last one kept at which a float of no known scale is taken to hold only rounding error.
const GUARD_PLACES: u8 = 7;

pub fn arithmetic(
    emitter: &mut Emitter<'_>,
    span: Span,
    operator: Operator,
    [left, right]: [&Typed; 2],
    scale: Option<u8>,
) -> Result<Typed> {
    let (left, right, sign) = (
        emitter.operand(left),
        emitter.operand(right),
        operator.spelling(),
    );
    let sql = match (operator, scale) {
        (Operator::Divide, _) => format!("(CAST({left} AS REAL) / {right})"),
        (Operator::Modulo, Some(scale @ 1..)) => {
            let unit = power(scale);
            format!("round(round({left} * {unit}) % round({right} * {unit}) / {unit}, {scale})")
        }
        (Operator::Modulo, None) => return emitter.require_direct(span).map(|()| Typed::default()),
        (_, None | Some(0)) => format!("({left} {sign} {right})"),
        (_, Some(scale)) => format!("round({left} {sign} {right}, {scale})"),
    };
    Ok(emitter.replace(span, sql, computed(scale)))
}

pub fn call(emitter: &mut Emitter<'_>, call: &Call<'_>, places: Option<u8>) -> Outcome {
    let (span, value) = (call.span, &call.arguments[0]);
    let (sql, own_scale) = (emitter.operand(value), scale(value));
    Ok(Some(match (call.name(), own_scale, places) {
        // Whole numbers add up with no error.
        ("sum", Some(scale @ 1..), _) => {
            let sum = call.aggregate(emitter, "sum", &format!("round({sql} * {})", power(scale)));
            emitter.replace(
                span,
                format!("round({sum} / {}, {scale})", power(scale)),
                computed(own_scale),
            )
        }
        ("sum" | "abs", ..) => Typed::new(span, computed(own_scale)),
        ("avg", ..) => Typed::new(span, Type::DECIMAL),
        ("ceil" | "ceiling" | "floor" | "sign", ..) => Typed::new(span, computed(Some(0))),
        (name @ ("round" | "trunc"), _, Some(places)) => emitter.replace(
            span,
            rounded(name, &sql, own_scale, places),
            computed(Some(places)),
        ),
        _ => return emitter.require_direct(span).map(|()| None),
    }))
}

/// `function(sql, places)`. SQLite's own `round` would take 1.005 for the float just below it.
pub fn rounded(function: &str, sql: &str, scale: Option<u8>, places: u8) -> String {
    match scale.map_or(GUARD_PLACES, |scale| scale.saturating_sub(places)) {
        0 => format!("round({sql}, {places})"),
        dropped => {
            let unit = power(places);
            format!("round({function}(round({sql} * {unit}, {dropped})) / {unit}, {places})")
        }
    }
}

fn power(places: u8) -> String {
    format!("1e{places}")
}
