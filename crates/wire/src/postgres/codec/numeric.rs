//! PostgreSQL's `numeric`, a decimal of any length, as SQLite's integers and reals.
//!
//! Its binary form is a count, a weight, a sign and a scale, then digits in base 10,000, the first
//! of which is worth 10,000 to the power of the weight.

use std::fmt::Write;

use dolerite_node::Value;

const POSITIVE: u16 = 0x0000;
const NEGATIVE: u16 = 0x4000;
const NAN: u16 = 0xc000;
const INFINITY: u16 = 0xd000;
const MINUS_INFINITY: u16 = 0xf000;

/// No double has more significant digits than this, even written out in full.
const EXACT_DIGITS: usize = 767;
/// No double has this many decimal places. Without a bound, ten bytes could stand for 130,000 digits.
const MAX_PLACES: u16 = 1200;

pub enum ParseError {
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
pub fn parse(text: &str) -> Result<Value<'static>, ParseError> {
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

/// The text form of a binary numeric, or `None` if it is malformed or out of range.
pub fn binary_to_text(bytes: &[u8]) -> Option<String> {
    let (words, []) = bytes.as_chunks::<2>() else {
        return None;
    };
    let (header, groups) = words.split_first_chunk::<4>()?;
    let [count, weight, sign, scale] = header.map(u16::from_be_bytes);
    let mut text = String::from(match sign {
        POSITIVE => "",
        NEGATIVE => "-",
        NAN => return Some("NaN".into()),
        INFINITY => return Some("Infinity".into()),
        MINUS_INFINITY => return Some("-Infinity".into()),
        _ => return None,
    });
    let valid = |&group| u16::from_be_bytes(group) < 10_000;
    if groups.len() != usize::from(count) || !groups.iter().all(valid) {
        return None;
    }
    if weight.cast_signed().unsigned_abs() > MAX_PLACES / 4 || scale > MAX_PLACES {
        return None;
    }
    let weight = i32::from(weight.cast_signed());
    let group_at = |power: i32| {
        let group = usize::try_from(weight - power)
            .ok()
            .and_then(|index| groups.get(index));
        group.map_or(0, |&group| u16::from_be_bytes(group))
    };
    write!(text, "{}", group_at(weight.max(0))).ok()?;
    for power in (0..weight).rev() {
        write!(text, "{:04}", group_at(power)).ok()?;
    }
    let mut fraction = String::new();
    for power in (weight + 1 - i32::from(count)..0).rev() {
        write!(fraction, "{:04}", group_at(power)).ok()?;
    }
    let fraction = fraction.trim_end_matches('0');
    if scale > 0 || !fraction.is_empty() {
        write!(text, ".{fraction:0<width$}", width = usize::from(scale)).ok()?;
    }
    Some(text)
}

/// Appends the binary form of `text`, which is `Infinity` or digits with a point, perhaps negated.
pub fn text_to_binary(text: &str, out: &mut Vec<u8>) {
    let mut words = |words: &[u16]| out.extend(words.iter().flat_map(|word| word.to_be_bytes()));
    let (sign, magnitude) = match text {
        "Infinity" => return words(&[0, 0, INFINITY, 0]),
        "-Infinity" => return words(&[0, 0, MINUS_INFINITY, 0]),
        _ => text
            .strip_prefix('-')
            .map_or((POSITIVE, text), |rest| (NEGATIVE, rest)),
    };
    let (whole, fraction) = magnitude.split_once('.').unwrap_or((magnitude, ""));
    let (left, right) = (
        whole.len().next_multiple_of(4),
        fraction.len().next_multiple_of(4),
    );
    let padded = format!("{whole:0>left$}{fraction:0<right$}");
    let value = |group: &[u8]| {
        group
            .iter()
            .fold(0, |sum, digit| sum * 10 + u16::from(digit - b'0'))
    };
    let groups: Vec<u16> = padded.as_bytes().chunks(4).map(value).collect();
    let scale = fraction.len() as u16;
    let Some(last) = groups.iter().rposition(|&group| group != 0) else {
        return words(&[0, 0, POSITIVE, scale]);
    };
    let first = groups.iter().take_while(|&&group| group == 0).count();
    let weight = (left / 4) as i16 - 1 - first as i16;
    words(&[
        (last + 1 - first) as u16,
        weight.cast_unsigned(),
        sign,
        scale,
    ]);
    words(&groups[first..=last]);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> String {
        match parse(text) {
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

    /// The bytes are what PostgreSQL's `numeric_send` gives.
    #[test]
    fn the_binary_form_is_postgresqls() {
        for (text, bytes) in [
            ("0", "0000000000000000"),
            ("10000", "00010001000000000001"),
            ("-12345.678", "0003000140000003000109291a7c"),
            ("0.00001", "0001fffe0000000503e8"),
            ("1.50", "000200000000000200011388"),
        ] {
            let mut binary = Vec::new();
            text_to_binary(text, &mut binary);
            assert_eq!(hex::encode(&binary), bytes);
            assert_eq!(binary_to_text(&binary).unwrap(), text);
        }
    }
}
