//! Giving a value another type: for an operator, for a column that it is stored in, or by a cast.

use super::{Coercion, ask, describe};
use crate::postgres::emit::{Emitter, Inferred, Origin, Strength, Target, Typed, common_type};
use crate::postgres::{Type, decimal, json, time, value};
use crate::syntax::{self, Span, TypeName};
use crate::{Code, Error, Result};

/// Makes `value` a `to`. A literal is converted now and a parameter as it is bound, so indexes stay usable.
pub fn coerce(emitter: &mut Emitter<'_>, value: &Typed, to: Type, why: Coercion) -> Result<Typed> {
    let to = match (to, why) {
        (Type::Decimal(_), Coercion::Implicit) => Type::DECIMAL,
        _ => to,
    };
    let strength = if why == Coercion::Explicit {
        Strength::Cast
    } else {
        Strength::Use
    };
    let converted = Typed {
        has_columns: value.has_columns,
        ..Typed::new(value.span, to)
    };
    match &value.origin {
        _ if emitter.target() == Target::Existing => return Ok(value.clone()),
        _ if value.is_null() => return Ok(converted),
        Origin::String(_) if let Some(moment) = time::rules::relative(emitter, value, to)? => {
            return Ok(moment);
        }
        Origin::String(text) if !is_looked_up(to) => {
            // A definition has no functions to read a decimal's text with.
            let form = if to == Type::DECIMAL && emitter.is_stored() {
                Type::Numeric
            } else {
                to
            };
            let datum = value::parse(text, form, emitter.zone())
                .map_err(|error| error.at(value.span.start))?;
            if datum.as_value().as_str() != Some(text) || emitter.is_changed(value.span) {
                emitter.edit(value.span, datum.to_literal());
            }
            return Ok(converted);
        }
        &(Origin::Parameter(number) | Origin::LiftedString(number))
            if value.is_untyped() && !is_looked_up(to) =>
        {
            emitter.parameters.convert(number, to, strength);
            return Ok(converted);
        }
        _ if value.own == Inferred::Null && !is_looked_up(to) => {
            let whole = if let Type::Decimal(_) = to {
                Type::DECIMAL
            } else {
                to
            };
            emitter.parameters.note(value, whole, Strength::Use);
        }
        _ => {}
    }
    if let Some(answer) = ask(emitter, |family, emitter| {
        family.convert(emitter, value, to, why)
    })? {
        return Ok(Typed {
            has_columns: value.has_columns,
            ..answer
        });
    }
    if value
        .own
        .known()
        .is_some_and(|from| is_already(from, to, why))
    {
        let is_relabelled = why != Coercion::Implicit;
        return Ok(Typed {
            own: if is_relabelled { to.into() } else { value.own },
            is_native: false,
            ..value.clone()
        });
    }
    convert_when_run(emitter, value, to, why).map(|()| converted)
}

/// Whether a text of this type names something in the catalog, which only the running statement can read.
fn is_looked_up(kind: Type) -> bool {
    crate::postgres::catalog::is_shown_by_name(kind)
}

/// Whether every stored `from` is also a stored `to`.
fn is_already(from: Type, to: Type, why: Coercion) -> bool {
    match (from, to) {
        _ if from == to => true,
        (Type::Decimal(_), _) if to == Type::DECIMAL => true,
        (Type::Int2, Type::Int4) => true,
        (_, Type::Int8) => from.is_integer(),
        (_, Type::Bool) => why == Coercion::Implicit && from.is_number(),
        _ if to == Type::DECIMAL => {
            from.is_integer() || why == Coercion::Implicit && from.is_number()
        }
        _ => from.is_text() && to.is_text(),
    }
}

fn convert_when_run(
    emitter: &mut Emitter<'_>,
    value: &Typed,
    to: Type,
    why: Coercion,
) -> Result<()> {
    let (sql, from) = (emitter.sql(value), value.own.known());
    if !emitter.is_stored() {
        let (from, zone) = (from.map_or(0, Type::code), emitter.zone_literal());
        emitter.edit(
            value.span,
            format!("pg_cast({sql}, {from}, {}, {zone})", to.code()),
        );
    } else if to.is_text()
        && value
            .foreign()
            .is_none_or(|from| matches!(from, Type::Uuid | Type::Json | Type::Date))
    {
        emitter.edit(value.span, format!("CAST({sql} AS TEXT)"));
    } else if to.is_float() && from.is_some_and(Type::is_number) {
        emitter.edit(value.span, format!("CAST({sql} AS REAL)"));
    } else if why == Coercion::Explicit || value.foreign().is_some() {
        // Otherwise the definition is SQLite's own, such as a trigger that stores `datetime('now')`.
        emitter.require_direct(value.span)?;
    }
    Ok(())
}

/// Prepares `value` to be stored in `column`, whose declared type decides what it becomes.
pub fn store(emitter: &mut Emitter<'_>, value: &Typed, column: &Typed) -> Result<()> {
    if let Some(column) = column.column().filter(|column| column.is_always_identity) {
        let message = format!(
            "column \"{}\" is GENERATED ALWAYS AS IDENTITY, so it takes no value",
            column.name
        );
        let hint = "Leave it out, or write OVERRIDING SYSTEM VALUE in an INSERT.";
        return Err(Error::new(Code::GeneratedAlways, message)
            .with_hint(hint)
            .at(value.span.start));
    }
    let is_parameter = matches!(value.origin, Origin::Parameter(_));
    let to = match (column.foreign(), column.own.known(), value.foreign()) {
        (Some(to), ..) => to,
        (_, Some(to), Some(from)) if from.is_reference() && to.is_text() => to,
        (_, Some(Type::Bytea), _) if is_hex_string(value) => Type::Bytea,
        (_, Some(to), Some(Type::Decimal(_)))
            if !is_parameter && (to.is_integer() || to.is_text()) =>
        {
            to
        }
        (_, Some(to), Some(Type::Bool | Type::Bytea))
            if !is_parameter && to.is_text() && !emitter.is_stored() =>
        {
            to
        }
        // A text column gets SQLite's own form, which has no decimals.
        _ if emitter
            .source(value.span)
            .eq_ignore_ascii_case("current_timestamp") =>
        {
            emitter.adjust(value.span, "CURRENT_TIMESTAMP".to_owned());
            return Ok(());
        }
        _ if decimal::is_computed(value) => return decimal::make_number(emitter, value),
        _ => {
            emitter.parameters.note_like(value, column, Strength::Use);
            return Ok(());
        }
    };
    let converted = coerce(emitter, value, to, Coercion::Assignment)?;
    match column.column().and_then(|column| column.precision) {
        Some(digits) => time::rules::round_for_column(emitter, &converted, digits),
        _ => Ok(()),
    }
}

/// A `BLOB` is described as a `bytea`, so a client may write one as PostgreSQL shows it.
pub(super) fn is_hex_string(value: &Typed) -> bool {
    value.string().is_some_and(|text| text.starts_with("\\x"))
}

/// Beside SQLite's text, as in `coalesce(note, CURRENT_DATE)`, the keywords for the present are SQLite's text too.
/// PostgreSQL has no meaning for such a mix.
pub(super) fn keep_sqlites_clock(emitter: &mut Emitter<'_>, values: Vec<&mut Typed>) {
    let is_clock = |value: &Typed| {
        let word = emitter.source(value.span);
        ["current_timestamp", "current_date"]
            .iter()
            .any(|clock| word.eq_ignore_ascii_case(clock))
    };
    let is_sqlites_text = |value: &Typed| match value.kind() {
        Some(kind) => kind.is_text() && !value.is_json_text && (value.is_native || value.is_stored),
        None => value.column().is_some(),
    };
    let (foreign, own): (Vec<_>, Vec<_>) = values
        .into_iter()
        .partition(|value| value.foreign().is_some());
    if foreign.iter().all(|value| is_clock(value)) && own.iter().any(|value| is_sqlites_text(value))
    {
        for value in foreign {
            emitter.adjust(value.span, emitter.source(value.span).to_owned());
            *value = Typed::native(value.span, Type::Text);
        }
    }
}

/// Gives one type to the alternatives of a `CASE`, a `UNION` or the like, and returns the value that is any of them.
pub fn unify(emitter: &mut Emitter<'_>, span: Span, choices: &mut [Typed]) -> Result<Typed> {
    json::make_native_beside_numbers(emitter, &mut *choices)?;
    keep_sqlites_clock(emitter, Vec::from_iter(&mut *choices));
    if let Some(first) = choices
        .iter()
        .find_map(Typed::foreign)
        .filter(|_| emitter.target() != Target::Existing)
    {
        let mut common = first;
        for choice in choices.iter() {
            let Some(kind) = choice.kind().filter(|kind| !kind.is_text()) else {
                continue;
            };
            let kind = if first == Type::Bool
                && kind.is_integer()
                && choice.number().is_some_and(|bit| ["0", "1"].contains(&bit))
            {
                Type::Bool
            } else if matches!(first, Type::Decimal(_))
                && matches!(choice.origin, Origin::Number(_) | Origin::Exact(_))
            {
                Type::DECIMAL
            } else {
                kind
            };
            common = common_type(common, kind).ok_or_else(|| {
                let message = format!("types {common} and {} cannot be matched", describe(choice));
                Error::new(Code::DatatypeMismatch, message).at(choice.span.start)
            })?;
        }
        let has_text = choices
            .iter()
            .any(|choice| choice.kind().is_some_and(Type::is_text));
        let common = if has_text && !common.is_moment() && !common.is_json() {
            Type::Text
        } else {
            common
        };
        let is_decimal = matches!(first, Type::Decimal(_));
        let is_uniform = choices
            .iter()
            .all(|choice| choice.is_null() || choice.kind() == Some(first));
        if is_decimal && !is_uniform || !is_decimal && common.is_foreign() {
            for choice in choices.iter_mut().filter(|choice| !choice.is_null()) {
                let own = coerce(emitter, choice, common, Coercion::Implicit)?;
                *choice = if choice.number().is_some() {
                    Typed {
                        own: common.into(),
                        ..own
                    }
                } else {
                    own
                };
            }
        }
    }
    let union = Typed::any_of(span, &*choices);
    if choices
        .iter()
        .all(|choice| choice.number().is_some() || choice.own == Inferred::Null)
        && union.own != Inferred::Null
    {
        emitter
            .parameters
            .note(&union, Type::Numeric, Strength::Hint);
    } else {
        emitter.parameters.note_like(&union, &union, Strength::Hint);
    }
    let origin = decimal::native_origin(emitter, None, &Vec::from_iter(&*choices));
    Ok(Typed { origin, ..union })
}

pub fn named_type(name: &TypeName) -> Result<Type> {
    let Some(kind) = Type::from_name(&name.name, &name.sizes) else {
        let known = Vec::from_iter(Type::scalars().map(|kind| kind.to_string())).join(", ");
        let error = Error::new(
            Code::UndefinedObject,
            format!(
                "type {} does not exist",
                crate::excerpt(name.name.as_bytes())
            ),
        );
        return Err(error
            .with_hint(format!("The types are {known}."))
            .at(name.span.start));
    };
    Ok(if name.is_array { kind.array() } else { kind })
}

pub fn cast(
    emitter: &mut Emitter<'_>,
    span: Span,
    operand: &Typed,
    cast: &syntax::Cast<'_>,
) -> Result<Typed> {
    // SQLAlchemy writes `a / CAST($1::INTEGER AS NUMERIC)`, which SQLite could not have meant.
    let is_of_postgres =
        matches!(&cast.operand.kind, syntax::ExprKind::Cast(inner) if !inner.is_call);
    if cast.is_call && !is_of_postgres && is_sqlites_cast(emitter, operand, &cast.target) {
        return Ok(sqlites_cast(emitter, span, operand, &cast.target));
    }
    let to = named_type(&cast.target)?;
    let converted = coerce(emitter, operand, to, Coercion::Explicit)?;
    let converted = match cast.target.sizes[..] {
        [digits] => time::rules::round(emitter, &converted, digits)?,
        _ => converted,
    };
    let sql = match (to.is_text(), &cast.target.sizes[..]) {
        (true, [length]) => format!("substr({}, 1, {length})", emitter.sql(&converted)),
        (true, []) if ["char", "character"].contains(&cast.target.name.as_str()) => {
            format!("substr({}, 1, 1)", emitter.sql(&converted))
        }
        _ if cast.is_call => emitter.operand(&converted),
        _ => emitter.sql(&converted),
    };
    emitter.edit(span, sql);
    // The cast has used up a literal, but a column stays in reach of its indexes.
    let origin = match converted.origin {
        kept @ Origin::Column(_) => kept,
        _ => Origin::Computed,
    };
    Ok(Typed {
        span,
        origin,
        parameters: Vec::new(),
        is_native: false,
        is_json_text: false,
        ..converted
    })
}

/// Whether `CAST(operand AS target)` has only SQLite's types on both sides.
fn is_sqlites_cast(emitter: &Emitter<'_>, operand: &Typed, target: &TypeName) -> bool {
    let is_native_type = match Type::from_name(&target.name, &target.sizes) {
        _ if emitter.source(target.span).contains('.') && target.sizes.is_empty() => false,
        Some(Type::Name | Type::Oid) => false,
        Some(kind) => !kind.is_foreign() || kind == Type::DECIMAL || target.name == "blob",
        None => return !target.is_array,
    };
    // These are how a client reads a value that does not fit its column's type.
    let reads_storage = operand.column().is_some() && target.name == "blob";
    emitter.target() == Target::Existing
        || is_native_type && !target.is_array && (operand.foreign().is_none() || reads_storage)
}

/// The result follows the affinity of the name, whatever the name says.
fn sqlites_cast(
    emitter: &mut Emitter<'_>,
    span: Span,
    operand: &Typed,
    target: &TypeName,
) -> Typed {
    if emitter.source(target.span).contains(['"', '\'', '`', '[']) {
        // Of a name that starts with a quoted word, SQLite reads that word alone.
        return Typed::new(span, Inferred::Unknown);
    }
    let has = |parts: &[&str]| parts.iter().any(|part| target.name.contains(part));
    let named = Type::from_declared(&target.name);
    // This is how a definition gives a computed date or time its type.
    if named.is_some_and(time::is_temporal) && target.name.ends_with(" text") {
        return Typed::new(span, named);
    }
    let result = match named {
        _ if has(&["int"]) => Type::Int8,
        _ if has(&["char", "clob", "text"]) => Type::Text,
        _ if has(&["blob"]) => Type::Bytea,
        _ if has(&["real", "floa", "doub"]) => Type::Float8,
        Some(Type::Bool) => Type::Bool,
        _ => Type::Numeric,
    };
    // `CAST(coalesce($1, a) AS TEXT)` says less about `$1` than `CAST($1 AS TEXT)` does.
    match (named, operand.own) {
        (Some(named), Inferred::Null) => emitter.parameters.note(operand, named, Strength::Cast),
        (Some(named), Inferred::Unknown | Inferred::Mixed) => {
            emitter.parameters.note(operand, named, Strength::Hint)
        }
        _ => {}
    }
    Typed {
        is_json_text: operand.is_json_text
            && result == Type::Text
            && emitter.target() == Target::Existing,
        ..Typed::native(span, result)
    }
}
