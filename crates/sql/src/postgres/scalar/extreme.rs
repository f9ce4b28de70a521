//! `greatest` and `least`, for all types. Unlike SQLite's `max` and `min`, they ignore NULLs.

use std::cmp::Ordering;

use crate::postgres::Type;
use crate::postgres::emit::{Emitter, Typed};
use crate::postgres::rules::{Call, Coercion, ask, coerce, unify};
use crate::{Code, Datum, Error, Result, Value};

/// Where each argument is compared with each other in SQL, the text grows with the square of their number.
const MOST_COMPARED: usize = 24;

pub fn call(emitter: &mut Emitter<'_>, call: &Call<'_>) -> Result<Typed> {
    let mut choices = call.arguments.clone();
    if choices
        .iter()
        .any(|choice| choice.kind().is_some_and(Type::is_number) && choice.foreign().is_none())
    {
        for choice in choices
            .iter_mut()
            .filter(|choice| choice.string().is_some())
        {
            *choice = coerce(emitter, choice, Type::Numeric, Coercion::Implicit)?;
        }
    }
    let union = unify(emitter, call.span, &mut choices)?;
    let mut keys = Vec::new();
    for choice in &choices {
        // Keys can be compared only if they are all made in the same way.
        let choice = Typed {
            span: choice.span,
            ..union.clone()
        };
        let key = choice
            .foreign()
            .map(|_| ask(emitter, |family, emitter| family.sort_key(emitter, &choice)));
        keys.push(key.transpose()?.flatten());
    }
    let sql = match emitter.is_stored() || keys.iter().any(Option::is_some) {
        true => compare_each(emitter, call, &choices, keys)?,
        false => format!("pg_{}({})", call.name(), emitter.list(&choices)),
    };
    emitter.edit(call.span, sql);
    Ok(union)
}

fn compare_each(
    emitter: &Emitter<'_>,
    call: &Call<'_>,
    choices: &[Typed],
    keys: Vec<Option<String>>,
) -> Result<String> {
    if choices.len() > MOST_COMPARED {
        let message = format!(
            "{}() takes at most {MOST_COMPARED} arguments here",
            call.name()
        );
        return Err(Error::new(Code::TooBig, message).at(call.span.start));
    }
    let loses = if call.name() == "greatest" { "<" } else { ">" };
    let values = Vec::from_iter(choices.iter().map(|choice| emitter.operand(choice)));
    let keys = Vec::from_iter(
        keys.into_iter()
            .zip(&values)
            .map(|(key, value)| key.unwrap_or_else(|| value.clone())),
    );
    let mut sql = "(CASE".to_owned();
    for (index, (value, key)) in values.iter().zip(&keys).enumerate() {
        sql += &format!(" WHEN {value} IS NOT NULL");
        for later in &keys[index + 1..] {
            sql += &format!(" AND (({key}) {loses} ({later})) IS NOT TRUE");
        }
        sql += &format!(" THEN {value}");
    }
    // A key's collation would otherwise pass to the expression around this one.
    let collation = if keys.iter().any(|key| key.contains("COLLATE pg_")) {
        " COLLATE BINARY"
    } else {
        ""
    };
    Ok(format!("{sql} END{collation})"))
}

/// The first value that no other is `beyond`, in SQLite's order.
pub fn choose(values: &[Value<'_>], beyond: Ordering) -> Result<Datum> {
    let present = values.iter().copied().filter(|value| *value != Value::Null);
    let best = present.reduce(|best, value| {
        if order(value, best) == beyond {
            value
        } else {
            best
        }
    });
    Ok(best.map_or(Datum::Null, Datum::from))
}

fn order(one: Value<'_>, other: Value<'_>) -> Ordering {
    use Value::*;
    match (one, other) {
        (Integer(one), Integer(other)) => one.cmp(&other),
        (Real(one), Real(other)) => one.partial_cmp(&other).unwrap_or(Ordering::Equal),
        (Integer(integer), Real(real)) => {
            order(Real(integer as f64), other).then(i128::from(integer).cmp(&(real as i128)))
        }
        (Real(_), Integer(_)) => order(other, one).reverse(),
        (Text(one), Text(other)) | (Blob(one), Blob(other)) => one.cmp(other),
        (Blob(_), _) | (Text(_), Integer(_) | Real(_)) => Ordering::Greater,
        _ => Ordering::Less,
    }
}
