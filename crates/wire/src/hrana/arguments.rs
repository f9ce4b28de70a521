//! From a statement's arguments to SQLite's parameters.

use std::borrow::Cow;

use base64::Engine;
use dolerite_node::{Value, Values};
use hashbrown::HashMap;

use super::json::BASE64;
use super::request::{Argument, NamedArgument, Text, ValueKind};
use crate::http::Failure;

fn invalid(message: String) -> Failure {
    Failure::new("ARGS_INVALID", message)
}

/// The session checks that there are as many arguments as parameters.
pub(super) fn by_position(arguments: &[Argument<'_>], values: &mut Values) -> Result<(), Failure> {
    (arguments.iter().enumerate()).try_for_each(|(index, argument)| push(argument, index, values))
}

/// A name may lack its prefix, and wins over a position. Every parameter needs a value, and every value a
/// parameter.
pub(super) fn by_name(
    parameters: &[Option<String>],
    positional: &[Argument<'_>],
    named: &[NamedArgument<'_>],
    values: &mut Values,
) -> Result<(), Failure> {
    if positional.len() > parameters.len() {
        let (needed, given) = (parameters.len(), positional.len());
        let message =
            format!("the statement has {needed} parameters, but {given} values were given");
        return Err(invalid(message));
    }
    let places = named.iter().enumerate();
    let places: HashMap<&str, usize> = places.map(|(at, one)| (&*one.name.0, at)).collect();
    let mut is_used = vec![false; named.len()];
    for (index, name) in parameters.iter().enumerate() {
        let name = name.as_deref();
        let place = name.and_then(|name| places.get(name).or_else(|| places.get(&name[1..])));
        let argument = match place {
            Some(&place) => {
                is_used[place] = true;
                &named[place].value
            }
            None => positional.get(index).ok_or_else(|| {
                let name = name.map_or_else(|| format!("?{}", index + 1), str::to_owned);
                invalid(format!("no value was given for the parameter {name}"))
            })?,
        };
        push(argument, index, values)?;
    }
    match is_used.iter().position(|is_used| !is_used) {
        None => Ok(()),
        Some(place) => Err(invalid(format!(
            "the statement has no parameter left for the argument {:?}",
            named[place].name.0
        ))),
    }
}

fn push(argument: &Argument<'_>, index: usize, values: &mut Values) -> Result<(), Failure> {
    let json = argument.value.map_or("null", |value| value.get());
    let string = || serde_json::from_str(json).ok().map(|Text(text)| text);
    let pushed = match argument.kind {
        ValueKind::Null => {
            values.push(Value::Null);
            Ok(())
        }
        ValueKind::Integer => (string().unwrap_or(Cow::Borrowed(json)).parse())
            .map(|integer| values.push(Value::Integer(integer)))
            .map_err(|_| "a 64-bit integer"),
        ValueKind::Float => (json.parse())
            .map(|real| values.push(Value::Real(real)))
            .map_err(|_| "a number"),
        ValueKind::Text => string()
            .map(|text| values.push(Value::Text(text.as_bytes())))
            .ok_or("a string of valid Unicode"),
        ValueKind::Blob => string()
            .and_then(|text| BASE64.decode(&*text).ok())
            .map(|blob| values.push(Value::Blob(&blob)))
            .ok_or("base64"),
    };
    pushed.map_err(|wanted| {
        invalid(format!(
            "the value of parameter {} is not {wanted}",
            index + 1
        ))
    })
}
