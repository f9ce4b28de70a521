//! Decimal text as the integer or real that SQLite stores.

use crate::postgres::Type;
use crate::postgres::value::invalid_text;
use crate::{Code, Error, Result, Value, excerpt};

/// No double has more significant digits than this, even written out in full.
const EXACT_DIGITS: usize = 767;

/// The number that `text` spells. An error names `kind` as its type.
pub fn parse(text: &str, kind: Type) -> Result<Value<'static>> {
    exactly(text.trim_ascii()).map_err(|error| match error {
        ParseError::NotANumber => invalid_text(kind, text),
        ParseError::Inexact => inexact(text),
    })
}

#[cold]
pub fn inexact(text: &str) -> Error {
    let shown = excerpt(text.as_bytes());
    let message = format!("SQLite's integers and reals cannot hold {shown} exactly");
    Error::new(Code::OutOfRange, message)
        .with_hint("Round it to 15 digits, or keep it in a TEXT column.")
}

enum ParseError {
    NotANumber,
    /// The text is a number, but SQLite cannot store it exactly.
    Inexact,
}

/// A decimal's digits without the zeros at either end, and the power of ten of the last.
#[derive(PartialEq)]
struct Digits(String, i64);

impl Digits {
    /// `text` is a finite number that `f64` can parse. Its sign is ignored.
    fn of(text: &str) -> Option<Self> {
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let all = [whole.trim_start_matches(['+', '-']), fraction].concat();
        let trimmed = all.trim_end_matches('0');
        let zeros = (all.len() - trimmed.len()) as i64;
        let power = i64::from(exponent.parse::<i32>().ok()?) - fraction.len() as i64 + zeros;
        let digits = trimmed.trim_start_matches('0');
        Some(Self(
            digits.to_owned(),
            if digits.is_empty() { 0 } else { power },
        ))
    }

    fn whole(&self) -> Option<i128> {
        if self.0.is_empty() {
            return Some(0);
        }
        let scale = 10_i128.checked_pow(self.1.try_into().ok()?)?;
        self.0.parse::<i128>().ok()?.checked_mul(scale)
    }
}

/// A whole number becomes an integer. Any other becomes a real, if that real prints as the same
/// number or is exactly that number (which is how asyncpg sends a float).
fn exactly(text: &str) -> Result<Value<'static>, ParseError> {
    if let Ok(integer) = text.parse() {
        return Ok(Value::Integer(integer));
    }
    let real: f64 = text.parse().map_err(|_| ParseError::NotANumber)?;
    if !text.contains(|c: char| c.is_ascii_digit()) {
        return if real.is_nan() {
            Err(ParseError::Inexact)
        } else {
            Ok(Value::Real(real))
        };
    }
    // A double keeps any fifteen digits.
    if text.len() <= f64::DIGITS as usize && !text.contains(['e', 'E']) {
        let whole = real as i64;
        return Ok(if whole as f64 == real {
            Value::Integer(whole)
        } else {
            Value::Real(real)
        });
    }
    let digits = Digits::of(text)
        .filter(|_| real.is_finite())
        .ok_or(ParseError::Inexact)?;
    let sign = if real < 0.0 { -1 } else { 1 };
    if let Some(integer) = digits
        .whole()
        .and_then(|whole| i64::try_from(sign * whole).ok())
    {
        return Ok(Value::Integer(integer));
    }
    let same = |printed: String| Digits::of(&printed).as_ref() == Some(&digits);
    let survives = (digits.0.len() <= f64::DIGITS as usize && real.is_normal())
        || same(format!("{real:e}"))
        || same(format!("{real:.EXACT_DIGITS$e}"));
    if survives {
        Ok(Value::Real(real))
    } else {
        Err(ParseError::Inexact)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> String {
        match exactly(text) {
            Ok(Value::Integer(integer)) => format!("integer {integer}"),
            Ok(Value::Real(real)) => format!("real {real:e}"),
            Ok(_) => unreachable!(),
            Err(ParseError::Inexact) => "inexact".into(),
            Err(ParseError::NotANumber) => "not a number".into(),
        }
    }

    #[test]
    fn a_decimal_is_kept_or_refused() {
        for (text, expected) in [
            ("-9223372036854775808.00", "integer -9223372036854775808"),
            ("9007199254740993.0", "integer 9007199254740993"),
            ("12e3", "integer 12000"),
            ("-0.000", "integer 0"),
            ("19.990", "real 1.999e1"),
            ("0.30000000000000004", "real 3.0000000000000004e-1"),
            (
                "0.1000000000000000055511151231257827021181583404541015625",
                "real 1e-1",
            ),
            ("1e30", "real 1e30"),
            ("-Infinity", "real -inf"),
            ("0.10000000000000001", "inexact"),
            ("9223372036854775809", "inexact"),
            ("1e400", "inexact"),
            ("1e-400", "inexact"),
            ("1e99999999999", "inexact"),
            ("NaN", "inexact"),
            ("1,5", "not a number"),
            ("", "not a number"),
        ] {
            assert_eq!(parsed(text), expected, "{text}");
        }
    }
}
