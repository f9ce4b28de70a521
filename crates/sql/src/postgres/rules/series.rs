//! `generate_series` over numbers, and the function that lets several sets of rows advance together.

use serde_json::value::RawValue;

use super::{Family, Outcome, RowSource, Rows, RowsColumn, arithmetic};
use crate::postgres::Type;
use crate::postgres::emit::{Emitter, Typed};
use crate::{Body, Code, Datum, Error, Function, Result, Value};

pub const FUNCTIONS: &[Function] = &[
    Function {
        name: "pg_zip",
        arity: None,
        body: Body::Scalar(zip),
    },
    Function::strict("pg_series", 3, series),
];

/// The longest series that is made at once, which is needed only if its bounds come from another table's row.
const LONGEST_SERIES: i64 = 1 << 20;

pub struct Rules;

impl Family for Rules {
    fn rows(&self, emitter: &mut Emitter<'_>, name: &str, arguments: &[Typed]) -> Outcome<Rows> {
        let ("generate_series", [start, stop, step @ ..]) = (name, arguments) else {
            return Ok(None);
        };
        if step.len() > 1
            || arguments
                .iter()
                .any(|argument| argument.foreign().is_some())
        {
            return Ok(None);
        }
        let bounds = Vec::from_iter(std::iter::once(start).chain(step));
        let is_whole = bounds
            .iter()
            .all(|bound| bound.kind().is_none_or(Type::is_integer));
        let kind = if is_whole {
            Type::Int8
        } else {
            arithmetic(&bounds)
        };
        arguments.iter().for_each(|argument| {
            emitter.note(argument, if is_whole { kind } else { Type::Numeric })
        });
        let (start, stop_sql) = (emitter.operand(start), emitter.operand(stop));
        let step = step
            .first()
            .map_or("1".to_owned(), |step| emitter.operand(step));
        let source = if is_whole
            && arguments.iter().any(|argument| argument.has_columns)
            && !emitter.is_stored()
        {
            RowSource::Elements(format!("pg_series({start}, {stop_sql}, {step})"))
        } else {
            let within = |n| {
                format!("CASE WHEN step > 0 THEN {n} <= stop WHEN step < 0 THEN {n} >= stop END")
            };
            // Adding 0 makes numbers of the bounds: every number is less than a text, so none would stop.
            RowSource::Query(format!(
                "WITH RECURSIVE series(key, value, stop, step) AS (\
                 SELECT * FROM (SELECT 0, {start} + 0 AS value, {stop_sql} + 0 AS stop, {step} + 0 AS step) WHERE {} \
                 UNION ALL SELECT key + 1, value + step, stop, step FROM series WHERE {}) \
                 SELECT key, value FROM series",
                within("value"),
                within("value + step"),
            ))
        };
        let column = RowsColumn {
            name: None,
            kind: Some(kind),
            sql: Box::new(|value, _| value.to_owned()),
        };
        Ok(Some(Rows {
            source,
            columns: vec![column],
        }))
    }
}

fn series(arguments: &[Value<'_>]) -> Result<Datum> {
    let &[
        Value::Integer(start),
        Value::Integer(stop),
        Value::Integer(step @ (..=-1 | 1..)),
    ] = arguments
    else {
        return Err(Error::new(
            Code::InvalidArgument,
            "a series needs whole numbers, and a step other than zero",
        ));
    };
    let (start, distance, step) = (
        i128::from(start),
        i128::from(stop) - i128::from(start),
        i128::from(step),
    );
    let count = if distance.signum() == -step.signum() {
        0
    } else {
        distance / step + 1
    };
    if count > LONGEST_SERIES.into() {
        let message = format!(
            "a series whose bounds depend on a row can have at most {LONGEST_SERIES} values"
        );
        return Err(Error::new(Code::TooBig, message));
    }
    to_json(&Vec::from_iter(
        (0..count).map(|index| start + index * step),
    ))
}

/// Makes one JSON array of several. Each of its elements is an array of theirs, with null for one that has ended.
fn zip(arguments: &[Value<'_>]) -> Result<Datum> {
    let parse = |argument: &Value<'_>| {
        serde_json::from_str::<Vec<Box<RawValue>>>(argument.as_str().unwrap_or("[]"))
    };
    let arrays: Vec<_> = arguments
        .iter()
        .map(parse)
        .collect::<Result<_, _>>()
        .map_err(invalid_json)?;
    let longest = arrays.iter().map(Vec::len).max().unwrap_or(0);
    if longest * arrays.len() > 16 * LONGEST_SERIES as usize {
        return Err(Error::new(
            Code::TooBig,
            "the arrays are too long to be read together",
        ));
    }
    to_json(&Vec::from_iter((0..longest).map(|index| {
        Vec::from_iter(arrays.iter().map(|array| array.get(index)))
    })))
}

fn to_json(value: &impl serde::Serialize) -> Result<Datum> {
    serde_json::to_vec(value)
        .map(Datum::Text)
        .map_err(invalid_json)
}

fn invalid_json(error: serde_json::Error) -> Error {
    Error::new(Code::InvalidText, error.to_string())
}
