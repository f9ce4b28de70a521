//! The operators, calls and casts that have a decimal operand.

use super::operand::{
    self, collated, computed, exact, is_computed, is_decimal, is_float, may_be_number, scale, text,
    uncollated,
};
use super::{compare, plain};
use crate::postgres::emit::{Emitter, Origin, Typed};
use crate::postgres::rules::{self, Binary, Call, Coercion, Comparison, Family, Outcome, coerce};
use crate::postgres::{Digits, Type, value};
use crate::syntax::{Operator, Prefix, Span};
use crate::{Datum, Result};

pub struct Rules;

impl Family for Rules {
    fn unary(
        &self,
        emitter: &mut Emitter<'_>,
        span: Span,
        prefix: Prefix,
        operand: &Typed,
    ) -> Outcome {
        let own = computed(scale(operand));
        match prefix == Prefix::Minus && is_decimal(operand) {
            true if emitter.is_stored() => Ok(Some(Typed::new(span, own))),
            true => emitter
                .call(span, "pg_decimal_negate", &[&emitter.sql(operand)], own)
                .map(Some),
            false => Ok(None),
        }
    }

    fn binary(&self, emitter: &mut Emitter<'_>, binary: &Binary) -> Outcome {
        let operands = [&binary.left, &binary.right];
        match operands.into_iter().any(is_decimal) && operands.into_iter().all(may_be_number) {
            true => arithmetic(emitter, binary.span, binary.operator, operands),
            false => Ok(None),
        }
    }

    fn compare(&self, emitter: &mut Emitter<'_>, comparison: &Comparison) -> Outcome {
        compare::compare(emitter, comparison)
    }

    fn call(&self, emitter: &mut Emitter<'_>, call: &Call<'_>) -> Outcome {
        let has_decimal = call.arguments.iter().any(is_decimal);
        if !call.arguments.iter().all(may_be_number) {
            return Ok(None);
        }
        match (call.name(), &call.arguments[..]) {
            ("mod", [left, right]) if has_decimal => {
                arithmetic(emitter, call.span, Operator::Modulo, [left, right])
            }
            ("div", [left, right]) => {
                let (left, right) = (exact(emitter, left), exact(emitter, right));
                emitter
                    .call(
                        call.span,
                        "pg_decimal_div",
                        &[&left, &right],
                        computed(Some(0)),
                    )
                    .map(Some)
            }
            ("min" | "max" | "nullif", _) if has_decimal && !emitter.is_stored() => {
                choose(emitter, call)
            }
            ("scale" | "trim_scale", [_]) => function(emitter, call),
            ("sum" | "avg" | "abs" | "sign" | "ceil" | "ceiling" | "floor", [value])
            | ("round" | "trunc", [value] | [value, _])
                if is_decimal(value) =>
            {
                function(emitter, call)
            }
            // SQLite's `trunc` has no places.
            ("trunc", [_, _]) => function(emitter, call),
            _ => Ok(None),
        }
    }

    fn convert(&self, emitter: &mut Emitter<'_>, value: &Typed, to: Type, _: Coercion) -> Outcome {
        let is_exact = matches!(value.origin, Origin::Exact(_)) && !emitter.is_stored();
        let span = value.span;
        if let Some(literal) = operand::literal(value)
            && (matches!(to, Type::Decimal(_)) || to.is_integer() || to.is_text())
        {
            let literal = Datum::from(literal.to_string());
            let own = if to == Type::DECIMAL {
                computed(scale(value))
            } else {
                to
            };
            let form = if to == Type::DECIMAL && emitter.is_stored() {
                Type::Numeric
            } else {
                to
            };
            let datum = value::cast(
                literal.as_value(),
                Some(Type::DECIMAL),
                form,
                emitter.zone(),
            );
            let sql = datum.map_err(|error| error.at(span.start))?.to_literal();
            return Ok(Some(match sql == emitter.sql(value) {
                true => Typed {
                    own: own.into(),
                    ..value.clone()
                },
                false => emitter.replace(span, sql, own),
            }));
        }
        let is_same = value.kind() == Some(to) && to != Type::DECIMAL;
        match to {
            _ if is_same || !may_be_number(value) => Ok(None),
            Type::Decimal(digits) if emitter.is_stored() => {
                Ok(convert_in_definition(emitter, value, digits))
            }
            _ if emitter.is_stored() && is_decimal(value) && to.is_integer() => {
                Ok(Some(emitter.replace(
                    span,
                    format!("CAST(round({}) AS INTEGER)", emitter.sql(value)),
                    to,
                )))
            }
            _ if emitter.is_stored()
                || is_float(value)
                || value.kind().is_some_and(Type::is_text) =>
            {
                Ok(None)
            }
            Type::DECIMAL if value.kind().is_some() => {
                let sql = text(emitter, value);
                Ok(Some(emitter.replace(span, sql, computed(scale(value)))))
            }
            _ if matches!(to, Type::Decimal(_))
                && (is_exact || value.kind() == Some(Type::Numeric))
                || is_exact && to.is_integer() =>
            {
                let (sql, from) = (exact(emitter, value), Type::DECIMAL.code().to_string());
                emitter
                    .call(span, "pg_cast", &[&sql, &from, &to.code().to_string()], to)
                    .map(Some)
            }
            _ => Ok(None),
        }
    }

    fn canonical(&self, emitter: &mut Emitter<'_>, value: &Typed) -> Outcome<String> {
        Ok((is_computed(value) && !emitter.is_stored()).then(|| collated(emitter, value)))
    }
}

fn arithmetic(
    emitter: &mut Emitter<'_>,
    span: Span,
    operator: Operator,
    operands: [&Typed; 2],
) -> Outcome {
    let Some(function) = operand::function_of(operator) else {
        return Ok(None);
    };
    if operands.into_iter().any(is_float) {
        return float_arithmetic(emitter, span, operator, operands);
    }
    let prepare = |emitter: &mut Emitter<'_>, value: &Typed| match value.is_untyped() {
        true => coerce(emitter, value, Type::DECIMAL, Coercion::Implicit),
        false => Ok(value.clone()),
    };
    let (left, right) = (
        prepare(emitter, operands[0])?,
        prepare(emitter, operands[1])?,
    );
    let scale = scale(&left)
        .zip(scale(&right))
        .and_then(|(left, right)| match operator {
            Operator::Multiply => left.checked_add(right),
            Operator::Divide => None,
            _ => Some(left.max(right)),
        });
    if emitter.is_stored() {
        return plain::arithmetic(emitter, span, operator, [&left, &right], scale).map(Some);
    }
    // A result of no fixed scale takes its own from the operands' zeros.
    let argument = if scale.is_some() { exact } else { text };
    let (left, right) = (argument(emitter, &left), argument(emitter, &right));
    emitter
        .call(span, function, &[&left, &right], computed(scale))
        .map(Some)
}

fn float_arithmetic(
    emitter: &mut Emitter<'_>,
    span: Span,
    operator: Operator,
    operands: [&Typed; 2],
) -> Outcome {
    if operator == Operator::Modulo {
        return Ok(None);
    }
    for value in operands.into_iter().filter(|value| is_decimal(value)) {
        coerce(emitter, value, Type::Float8, Coercion::Implicit)?;
    }
    if operator == Operator::Divide && !emitter.is_stored() {
        emitter.edit(
            operands[1].span,
            format!("pg_divisor({})", emitter.sql(operands[1])),
        );
    }
    Ok(Some(Typed::new(span, Type::Float8)))
}

/// A function of one decimal, and perhaps a number of places.
fn function(emitter: &mut Emitter<'_>, call: &Call<'_>) -> Outcome {
    let (name, value) = (call.name(), &call.arguments[0]);
    let (places_sql, places) = match call.arguments.get(1) {
        Some(places) => {
            let sql = coerce(emitter, places, Type::Int8, Coercion::Implicit)
                .map(|places| emitter.sql(&places))?;
            (
                sql,
                places
                    .number()
                    .and_then(|digits| digits.parse::<i64>().ok()),
            )
        }
        None => ("0".to_owned(), Some(0)),
    };
    if emitter.is_stored() {
        return plain::call(
            emitter,
            call,
            places.and_then(|places| places.try_into().ok()),
        );
    }
    let own = match name {
        "scale" => Type::Int4,
        "sum" | "abs" => computed(scale(value)),
        "avg" | "trim_scale" => Type::DECIMAL,
        _ => computed(places.and_then(|places| places.max(0).try_into().ok())),
    };
    let arguments = match name {
        // `DISTINCT` has given a computed argument its collation, which must stay.
        "avg" | "scale" if !(call.syntax.is_distinct && is_computed(value)) => text(emitter, value),
        "round" | "trunc" | "floor" | "ceil" | "ceiling" => {
            format!("{}, {places_sql}", exact(emitter, value))
        }
        _ => exact(emitter, value),
    };
    let function = format!(
        "pg_decimal_{}",
        if name == "ceiling" { "ceil" } else { name }
    );
    let sql = call.aggregate(emitter, &function, &arguments);
    Ok(Some(emitter.replace(call.span, sql, own)))
}

/// `min`, `max` or `nullif`, which compare their arguments and give one of them.
fn choose(emitter: &mut Emitter<'_>, call: &Call<'_>) -> Outcome {
    let mut choices = call.arguments.clone();
    let is_nullif = call.name() == "nullif";
    let (first, union) = (
        choices[0].clone(),
        rules::unify(emitter, call.span, &mut choices)?,
    );
    if !is_computed(&union) {
        return Ok(Some(union));
    }
    let own = if is_nullif {
        computed(scale(&first)).into()
    } else {
        union.own
    };
    let arguments = Vec::from_iter(choices.iter().map(|choice| collated(emitter, choice)));
    let sql = call.aggregate(emitter, call.name(), &arguments.join(", "));
    Ok(Some(emitter.replace(call.span, uncollated(&sql), own)))
}

fn convert_in_definition(
    emitter: &mut Emitter<'_>,
    value: &Typed,
    digits: Digits,
) -> Option<Typed> {
    let (sql, own_scale) = (emitter.operand(value), scale(value));
    let sql = match value.kind() {
        Some(kind) if !kind.is_text() => sql,
        _ => format!("CAST({sql} AS NUMERIC)"),
    };
    Some(match digits.scale {
        Some(places) if own_scale.is_none_or(|scale| scale > places) => emitter.replace(
            value.span,
            plain::rounded("round", &sql, own_scale, places),
            Type::Decimal(digits),
        ),
        Some(_) => Typed::new(value.span, Type::Decimal(digits)),
        None if value.kind().is_some_and(Type::is_number) => {
            Typed::new(value.span, computed(own_scale))
        }
        None => emitter.replace(value.span, sql, Type::DECIMAL),
    })
}

/// Hands a computed decimal to one of SQLite's own functions as a number.
pub fn make_number(emitter: &mut Emitter<'_>, value: &Typed) -> Result<()> {
    if is_computed(value) && !emitter.is_stored() {
        coerce(emitter, value, Type::Numeric, Coercion::Implicit)?;
    }
    Ok(())
}
