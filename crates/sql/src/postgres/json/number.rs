//! Numbers of any length, read from their text.

use crate::{Code, Error, Result};

/// The limits of PostgreSQL's `numeric`, in digits.
const MAX_WHOLE: i64 = 131_072;
const MAX_SCALE: i64 = 16_383;

pub struct Number {
    is_negative: bool,
    /// With no zero at the start, so there are none for zero itself.
    digits: String,
    /// How many of the digits are before the point. This may be negative, or more than there are.
    point: i64,
    scale: i64,
}

impl Number {
    /// `text` is a number in JSON's syntax.
    pub fn parse(text: &str) -> Result<Self> {
        let overflow = || Error::new(Code::OutOfRange, "value overflows numeric format");
        let unsigned = text.trim_start_matches('-');
        let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let exponent = i64::from(exponent.parse::<i32>().map_err(|_| overflow())?);
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let digits = (whole.chars().chain(fraction.chars())).skip_while(|&digit| digit == '0');
        let (digits, scale) = (String::from_iter(digits), fraction.len() as i64 - exponent);
        let point = match digits.is_empty() {
            true => 0,
            false => digits.len() as i64 - scale,
        };
        if point > MAX_WHOLE || scale > MAX_SCALE {
            return Err(overflow());
        }
        Ok(Self {
            is_negative: text.starts_with('-') && !digits.is_empty(),
            digits,
            point,
            scale,
        })
    }

    /// Appends the number as `numeric` prints it, with no exponent.
    pub fn write(&self, out: &mut String) {
        let digit = |index: i64| {
            let found = usize::try_from(index).map(|index| self.digits.as_bytes().get(index));
            found.ok().flatten().map_or('0', |&digit| char::from(digit))
        };
        out.extend(self.is_negative.then_some('-'));
        out.extend((self.point <= 0).then_some('0'));
        out.extend((0..self.point).map(digit));
        out.extend((self.scale > 0).then_some('.'));
        out.extend((self.point..self.point + self.scale).map(digit));
    }

    /// Appends bytes that sort as the numbers do, and are the same for equal numbers.
    pub fn write_key(&self, out: &mut Vec<u8>) {
        if self.digits.is_empty() {
            return out.push(2);
        }
        let (sign, flip) = if self.is_negative { (1, 0xff) } else { (3, 0) };
        let magnitude = ((self.point + MAX_WHOLE) as u32).to_be_bytes().into_iter();
        let bytes = magnitude.chain(self.digits.trim_end_matches('0').bytes());
        out.push(sign);
        out.extend(bytes.chain([0]).map(|byte| byte ^ flip));
    }
}
