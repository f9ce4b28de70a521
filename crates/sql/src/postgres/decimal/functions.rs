//! The functions that decimal operators become. Each takes numbers or text, and a decimal result is text.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use super::exact::{MAX_DIGITS, division_by_zero};
use super::stored::inexact;
use super::{Decimal, Rounding, read};
use crate::postgres::Type;
use crate::postgres::value::misfit;
use crate::{Aggregate, Body, Datum, Function, Result, Value};

pub const FUNCTIONS: &[Function] = &[
    Function::strict("pg_decimal", 2, |x| {
        let scale = places(x[1])?.clamp(0, MAX_DIGITS.into());
        text(read(x[0])?.padded(scale as u32))
    }),
    Function::strict("pg_decimal_add", 2, |x| text(read(x[0])?.add(read(x[1])?)?)),
    Function::strict("pg_decimal_subtract", 2, |x| {
        text(read(x[0])?.add(read(x[1])?.negated())?)
    }),
    Function::strict("pg_decimal_multiply", 2, |x| {
        text(read(x[0])?.multiply(read(x[1])?)?)
    }),
    Function::strict("pg_decimal_divide", 2, |x| {
        text(read(x[0])?.divide(read(x[1])?)?)
    }),
    Function::strict("pg_decimal_mod", 2, |x| {
        text(read(x[0])?.remainder(read(x[1])?)?)
    }),
    Function::strict("pg_decimal_div", 2, |x| {
        text(read(x[0])?.divide_to(&read(x[1])?, 0, Rounding::TowardZero)?)
    }),
    Function::strict("pg_decimal_round", 2, |x| round(x, Rounding::Nearest)),
    Function::strict("pg_decimal_trunc", 2, |x| round(x, Rounding::TowardZero)),
    Function::strict("pg_decimal_floor", 2, |x| round(x, Rounding::Floor)),
    Function::strict("pg_decimal_ceil", 2, |x| round(x, Rounding::Ceiling)),
    Function::strict("pg_decimal_negate", 1, |x| text(read(x[0])?.negated())),
    Function::strict("pg_decimal_abs", 1, |x| {
        let decimal = read(x[0])?;
        text(if decimal.sign() < 0 {
            decimal.negated()
        } else {
            decimal
        })
    }),
    Function::strict("pg_decimal_sign", 1, |x| text(read(x[0])?.sign().into())),
    Function::strict("pg_decimal_trim_scale", 1, |x| text(read(x[0])?.trimmed())),
    Function::strict("pg_decimal_scale", 1, |x| {
        Ok(Datum::Integer(read(x[0])?.scale().into()))
    }),
    // A stored decimal is compared with these, so that its index can be used. No number equals a blob.
    Function::strict("pg_decimal_exactly", 1, |x| {
        Ok(read(x[0])?.to_number().unwrap_or(Value::Blob(&[])).into())
    }),
    Function::strict("pg_decimal_number", 1, |x| {
        let decimal = read(x[0])?;
        decimal
            .to_number()
            .map(Datum::from)
            .ok_or_else(|| inexact(&decimal.to_string()))
    }),
    // SQLite would give NULL where a float is divided by a decimal zero.
    Function::strict("pg_divisor", 1, |x| match x[0] {
        Value::Integer(0) | Value::Real(0.0) => Err(division_by_zero()),
        divisor => Ok(divisor.into()),
    }),
    Function::strict("pg_decimal_at_most", 1, |x| {
        bound(&read(x[0])?, Rounding::Floor)
    }),
    Function::strict("pg_decimal_at_least", 1, |x| {
        bound(&read(x[0])?, Rounding::Ceiling)
    }),
    Function {
        name: "pg_decimal_sum",
        arity: Some(1),
        body: Body::Aggregate(|| Box::new(Sum::default())),
    },
    Function {
        name: "pg_decimal_avg",
        arity: Some(1),
        body: Body::Aggregate(|| Box::new(Average::default())),
    },
    Function {
        name: "pg_decimal",
        arity: None,
        body: Body::Collation(collate),
    },
];

fn text(decimal: Decimal) -> Result<Datum> {
    Ok(decimal.to_text().into())
}

fn places(value: Value<'_>) -> Result<i64> {
    value.as_integer().ok_or_else(|| misfit(Type::Int4))
}

fn round(arguments: &[Value<'_>], rounding: Rounding) -> Result<Datum> {
    text(read(arguments[0])?.round(places(arguments[1])?, rounding)?)
}

/// The nearest integer or real that is not past `decimal`, on the side that `rounding` gives.
fn bound(decimal: &Decimal, rounding: Rounding) -> Result<Datum> {
    let real = decimal.to_real();
    // From here on, integers are closer together than doubles.
    if real.abs() >= 2_f64.powi(52)
        && let Some(integer) = decimal.round(0, rounding)?.to_integer()
    {
        return Ok(Datum::Integer(integer));
    }
    let side = Decimal::from_real(real).map_or(real.total_cmp(&0.0), |near| near.compare(decimal));
    Ok(Datum::Real(match (side, rounding) {
        (Ordering::Greater, Rounding::Floor) => real.next_down(),
        (Ordering::Less, Rounding::Ceiling) => real.next_up(),
        _ => real,
    }))
}

/// Orders the texts of decimals by value. It is a total order on other bytes too, as SQLite requires.
fn collate(one: &[u8], other: &[u8]) -> Ordering {
    fn magnitude(text: &[u8]) -> (usize, &[u8], &[u8]) {
        let point = text.iter().position(|&byte| byte == b'.');
        let (whole, fraction) = text.split_at(point.unwrap_or(text.len()));
        let last = fraction.iter().rposition(|byte| !b".0".contains(byte));
        (
            whole.len(),
            whole,
            &fraction[..last.map_or(0, |last| last + 1)],
        )
    }
    match (one.strip_prefix(b"-"), other.strip_prefix(b"-")) {
        (None, None) => magnitude(one).cmp(&magnitude(other)),
        (Some(one), Some(other)) => magnitude(other).cmp(&magnitude(one)),
        (one, other) => other.is_some().cmp(&one.is_some()),
    }
}

#[derive(Default)]
struct Sum {
    total: Decimal,
    /// How many of the values have each scale. The result has the largest that is still in the window.
    scales: BTreeMap<u32, i64>,
}

impl Sum {
    fn change(&mut self, value: Value<'_>, step: i64) -> Result<()> {
        if value != Value::Null {
            let decimal = read(value)?;
            *self.scales.entry(decimal.scale()).or_default() += step;
            let decimal = if step < 0 { decimal.negated() } else { decimal };
            self.total = std::mem::take(&mut self.total).add(decimal)?;
        }
        Ok(())
    }

    fn total(&self) -> Option<Result<Decimal>> {
        let (&scale, _) = self.scales.iter().rfind(|(_, count)| **count > 0)?;
        Some(self.total.round(scale.into(), Rounding::Nearest))
    }
}

impl Aggregate for Sum {
    fn add(&mut self, arguments: &[Value<'_>]) -> Result<()> {
        self.change(arguments[0], 1)
    }

    fn remove(&mut self, arguments: &[Value<'_>]) -> Result<()> {
        self.change(arguments[0], -1)
    }

    fn result(&self) -> Result<Datum> {
        self.total().map_or(Ok(Datum::Null), |total| text(total?))
    }
}

#[derive(Default)]
struct Average(Sum);

impl Aggregate for Average {
    fn add(&mut self, arguments: &[Value<'_>]) -> Result<()> {
        self.0.add(arguments)
    }

    fn remove(&mut self, arguments: &[Value<'_>]) -> Result<()> {
        self.0.remove(arguments)
    }

    fn result(&self) -> Result<Datum> {
        let count: i64 = self.0.scales.values().sum();
        (self.0.total()).map_or(Ok(Datum::Null), |total| text(total?.divide(count.into())?))
    }
}
