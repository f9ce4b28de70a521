//! Comparisons and conditions.

use super::convert::{is_hex_string, keep_sqlites_clock};
use super::{Coercion, Comparison, Test, ask, coerce, undefined_operator};
use crate::Result;
use crate::postgres::emit::{Emitter, Origin, Strength, Target, Typed, common_type};
use crate::postgres::{Type, array, json, value};
use crate::syntax::Span;

/// For a column of a row, gives what [`Family::implied`](super::Family::implied) does.
pub fn compare(emitter: &mut Emitter<'_>, mut comparison: Comparison) -> Result<Option<String>> {
    array::refuse_list(emitter, &comparison)?;
    json::make_native_beside_numbers(emitter, values(&mut comparison, true))?;
    keep_sqlites_clock(emitter, Vec::from_iter(values(&mut comparison, true)));
    let all = || std::iter::once(&comparison.subject).chain(&comparison.operands);
    // A column that is declared with one of SQLite's types holds whatever was stored, and is compared as it is.
    let has_foreign_column = all().any(|value| value.foreign().is_some() && value.has_columns);
    let has_plain_column = all().any(|value| value.column().is_some() && value.foreign().is_none());
    let foreign = all().find_map(Typed::foreign).filter(|kind| {
        let is_decimal = matches!(kind, Type::Decimal(_))
            && !all().any(|value| value.kind().is_some_and(Type::is_text));
        let is_number = |value: &Typed| {
            value
                .kind()
                .is_some_and(|kind| kind.is_integer() || kind.is_float())
        };
        has_foreign_column
            || !has_plain_column
            || is_decimal
            || kind.is_moment() && all().any(is_number)
    });
    let Some(kind) = foreign.filter(|_| emitter.target() != Target::Existing) else {
        for operand in &comparison.operands {
            beside(emitter, &comparison.subject, operand)?;
            if !matches!(comparison.test, Test::InQuery(_)) {
                beside(emitter, operand, &comparison.subject)?;
            }
        }
        json::use_index(emitter, &comparison);
        return Ok(None);
    };
    let is_in_reach = !matches!(comparison.test, Test::InQuery(_));
    for value in values(&mut comparison, is_in_reach).filter(|value| value.is_untyped()) {
        *value = coerce(emitter, value, kind, Coercion::Implicit)?;
    }
    let implied = match comparison.span {
        Some(_) => None,
        None => ask(emitter, |family, emitter| {
            family.implied(emitter, &comparison)
        })?,
    };
    if ask(emitter, |family, emitter| {
        family.compare(emitter, &comparison)
    })?
    .is_some()
    {
        return Ok(implied);
    }
    let mut common = kind;
    for value in std::iter::once(&comparison.subject).chain(&comparison.operands) {
        if let Some(other) = value.kind().filter(|other| !other.is_text()) {
            common = common_type(common, other).ok_or_else(|| {
                let other = comparison
                    .operands
                    .iter()
                    .find(|operand| operand.kind() != comparison.subject.kind());
                undefined_operator(value.span, &comparison.subject, "=", other.unwrap_or(value))
            })?;
        }
    }
    if common.is_foreign() {
        for value in values(&mut comparison, is_in_reach) {
            coerce(emitter, value, common, Coercion::Implicit)?;
        }
    }
    Ok(None)
}

fn values(comparison: &mut Comparison, with_operands: bool) -> impl Iterator<Item = &mut Typed> {
    let operands = comparison
        .operands
        .iter_mut()
        .filter(move |_| with_operands);
    std::iter::once(&mut comparison.subject).chain(operands)
}

/// Prepares `value` for SQLite's comparison with `other`.
///
/// SQLite converts a text only beside a column, so `count(*) > '0'` would be false. Drivers that write parameters
/// into the SQL quote every one of them.
fn beside(emitter: &mut Emitter<'_>, value: &Typed, other: &Typed) -> Result<()> {
    let is_computed = matches!(other.origin, Origin::Computed | Origin::Exact(_))
        && (other.has_columns || !other.is_native);
    let wanted = match other.own.known() {
        Some(Type::Bytea) if is_hex_string(value) && other.column().is_some() => Type::Bytea,
        Some(Type::Bool) if other.origin == Origin::Computed => Type::Bool,
        Some(kind) if kind.is_number() && is_computed => Type::Numeric,
        _ => Type::Text,
    };
    if !(wanted != Type::Text && convert_string(emitter, value, wanted)?) {
        emitter.parameters.note_like(value, other, Strength::Use);
    }
    Ok(())
}

/// Converts a string literal that spells a `wanted`. Any other keeps SQLite's meaning.
fn convert_string(emitter: &mut Emitter<'_>, value: &Typed, wanted: Type) -> Result<bool> {
    let is_convertible = match &value.origin {
        Origin::String(text) => value::parse(text, wanted, emitter.zone()).is_ok(),
        origin => matches!(origin, Origin::LiftedString(_)),
    };
    if is_convertible {
        coerce(emitter, value, wanted, Coercion::Implicit)?;
    }
    Ok(is_convertible)
}

/// Prepares a value that is tested for truth. To SQLite the text `true` is false.
pub fn condition(emitter: &mut Emitter<'_>, value: &Typed) -> Result<()> {
    if convert_string(emitter, value, Type::Bool)?
        || ask(emitter, |family, emitter| family.condition(emitter, value))?.is_some()
    {
        return Ok(());
    }
    emitter.parameters.note(value, Type::Bool, Strength::Hint);
    match value.foreign() {
        Some(kind)
            if kind != Type::Bool && !kind.is_number() && emitter.target() != Target::Existing =>
        {
            Err(not_a_condition(value.span, kind))
        }
        _ => Ok(()),
    }
}

fn not_a_condition(span: Span, kind: Type) -> crate::Error {
    let message = format!("a condition must be a boolean, not type {kind}");
    crate::Error::new(crate::Code::DatatypeMismatch, message).at(span.start)
}
