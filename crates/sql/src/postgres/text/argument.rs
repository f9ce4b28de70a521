//! Reads the arguments of the functions on text, arrays and JSON, and bounds what one call may cost.

use std::borrow::Cow;

use crate::postgres::Type;
use crate::{Code, Error, Result, Value};

/// The longest result that a call may build from shorter arguments. SQLite counts it only once it is complete.
const MAX_RESULT: usize = 64 << 20;

/// The steps that one call may take, since nothing can interrupt it. They last about a second.
const MAX_STEPS: usize = 1 << 27;

/// A number becomes its digits, because a column of any type may hold one.
pub fn string(value: Value<'_>) -> Result<Cow<'_, str>> {
    match value {
        Value::Null => Err(Error::new(Code::NullNotAllowed, "an argument is NULL")),
        Value::Integer(integer) => Ok(integer.to_string().into()),
        Value::Real(real) => Ok(format!("{real:?}").into()),
        Value::Text(bytes) | Value::Blob(bytes) => (str::from_utf8(bytes).map(Cow::from))
            .map_err(|_| Error::new(Code::InvalidEncoding, "a text is not valid UTF-8")),
    }
}

pub fn optional_string(value: Value<'_>) -> Result<Option<Cow<'_, str>>> {
    (value != Value::Null).then(|| string(value)).transpose()
}

pub fn integer(value: Value<'_>) -> Result<i64> {
    let parsed = || value.as_str()?.trim_ascii().parse().ok();
    (value.as_integer().or_else(parsed))
        .ok_or_else(|| Error::new(Code::DatatypeMismatch, "an argument must be an integer"))
}

/// The type whose [`Type::code`] is `value`. Zero stands for an expression of no known type.
pub fn type_of(value: Value<'_>) -> Option<Type> {
    Type::from_code(value.as_integer()?)
}

pub fn check_size(bytes: usize) -> Result<()> {
    match bytes <= MAX_RESULT {
        true => Ok(()),
        false => Err(Error::new(Code::TooBig, "the result is over 64 MiB")),
    }
}

/// The steps that a call has taken.
#[derive(Default)]
pub struct Steps(usize);

impl Steps {
    pub fn take(&mut self, steps: usize) -> Result<()> {
        self.0 = self.0.saturating_add(steps);
        match self.0 <= MAX_STEPS {
            true => Ok(()),
            false => Err(Error::new(
                Code::TooComplex,
                "matching these values would take too long",
            )
            .with_hint("Use a simpler pattern, or shorter values.")),
        }
    }
}
