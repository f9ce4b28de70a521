//! A decimal of any length, with PostgreSQL's rules for the digits that each operation keeps.

use std::cmp::Ordering;
use std::fmt;

use dashu_int::IBig;
use dashu_int::ops::{Abs, BitTest, DivRem};

use crate::{Code, Error, Result, Value};

/// The most digits on either side of the point, which is enough for any double.
pub const MAX_DIGITS: u32 = 1100;
/// A quotient has at least this many significant digits.
const QUOTIENT_DIGITS: i64 = 16;
const MAX_QUOTIENT_SCALE: i64 = 1000;

/// `units` divided by ten to the power of `scale`. The scale is also the number of digits shown after the point.
#[derive(Clone, Debug, Default)]
pub struct Decimal {
    units: IBig,
    scale: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    /// A half goes away from zero.
    Nearest,
    TowardZero,
    Floor,
    Ceiling,
}

impl From<i64> for Decimal {
    fn from(integer: i64) -> Self {
        Self {
            units: integer.into(),
            scale: 0,
        }
    }
}

impl Decimal {
    /// Reads digits with an optional sign, point and exponent. Returns `None` for any other text.
    pub fn parse(text: &str) -> Option<Result<Self>> {
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let unsigned = mantissa.strip_prefix(['+', '-']).unwrap_or(mantissa);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let digits = whole.bytes().chain(fraction.bytes());
        let count = whole.len() + fraction.len();
        if count == 0 || !digits.clone().all(|digit| digit.is_ascii_digit()) {
            return None;
        }
        let scale = fraction.len() as i64 - i64::from(exponent.parse::<i32>().ok()?);
        if count > 2 * MAX_DIGITS as usize || scale.unsigned_abs() > MAX_DIGITS.into() {
            return Some(Err(overflow()));
        }
        let digits = digits.map(|digit| digit - b'0');
        let units = match count {
            ..=18 => digits
                .fold(0, |sum, digit| sum * 10 + i64::from(digit))
                .into(),
            _ => [whole, fraction].concat().parse::<IBig>().ok()?,
        };
        Some(Self::new(
            if mantissa.starts_with('-') {
                -units
            } else {
                units
            },
            scale,
        ))
    }

    /// The shortest decimal that reads back as `real`, unless that is infinite.
    pub fn from_real(real: f64) -> Option<Self> {
        // Most stored decimals have few places, and this finds them without printing.
        for (scale, power) in [1.0, 1e1, 1e2, 1e3, 1e4].into_iter().enumerate() {
            let units = (real * power).round();
            if units.abs() < 1e15 && units / power == real {
                return Some(Self {
                    units: (units as i64).into(),
                    scale: scale as u32,
                });
            }
        }
        Self::parse(&format!("{real:e}"))?.ok()
    }

    /// `real` rounded to a number of significant `digits`, unless it is infinite.
    pub fn from_rounded_real(real: f64, digits: u32) -> Option<Self> {
        let rounded = Self::parse(&format!("{real:.*e}", digits as usize - 1))?;
        Some(rounded.ok()?.trimmed())
    }

    /// The decimal that a stored number or a computed text stands for.
    pub fn from_value(value: Value<'_>) -> Option<Self> {
        match value {
            Value::Integer(integer) => Some(integer.into()),
            Value::Real(real) => Self::from_real(real),
            _ => Self::parse(value.as_str()?)?.ok(),
        }
    }

    fn new(units: IBig, scale: i64) -> Result<Self> {
        let (units, scale) = match u32::try_from(scale) {
            Ok(scale) => (units, scale),
            Err(_) => (units * power_of_ten(scale.unsigned_abs() as u32), 0),
        };
        // A digit takes a little less than 10/3 bits.
        match scale > MAX_DIGITS || units.bit_len() * 3 / 10 > (MAX_DIGITS + scale) as usize {
            true => Err(overflow()),
            false => Ok(Self { units, scale }),
        }
    }

    pub fn scale(&self) -> u32 {
        self.scale
    }

    pub fn sign(&self) -> i64 {
        self.units.cmp(&IBig::ZERO) as i64
    }

    fn magnitude(&self) -> IBig {
        (&self.units).abs()
    }

    /// The number of digits from the first that is not zero to the last that is shown.
    pub fn precision(&self) -> u32 {
        match u128::try_from(self.magnitude()) {
            Ok(units) => units.checked_ilog10().map_or(0, |power| power + 1),
            Err(_) => self.magnitude().to_string().len() as u32,
        }
    }

    fn units_at(&self, scale: u32) -> IBig {
        match scale - self.scale {
            0 => self.units.clone(),
            more => &self.units * power_of_ten(more),
        }
    }

    /// The same value with at least `scale` digits after the point.
    pub fn padded(self, scale: u32) -> Self {
        match scale > self.scale {
            true => Self {
                units: self.units_at(scale),
                scale,
            },
            false => self,
        }
    }

    /// The same value without zeros at the end of its fraction.
    pub fn trimmed(mut self) -> Self {
        while self.scale > 0 && &self.units % 10_i32 == 0 {
            self.units /= 10_i32;
            self.scale -= 1;
        }
        self
    }

    /// Keeps `places` digits after the point. A negative number rounds to tens, hundreds and so on.
    pub fn round(&self, places: i64, rounding: Rounding) -> Result<Self> {
        let places = places.clamp(-i64::from(MAX_DIGITS) - 9, i64::from(MAX_DIGITS) + 1);
        let units = match u32::try_from(i64::from(self.scale) - places) {
            Ok(dropped) => quotient(&self.units, &power_of_ten(dropped), rounding),
            Err(_) => self.units_at(places as u32),
        };
        Self::new(units, places)
    }

    pub fn negated(self) -> Self {
        Self {
            units: -self.units,
            ..self
        }
    }

    pub fn compare(&self, other: &Self) -> Ordering {
        let scale = self.scale.max(other.scale);
        self.units_at(scale).cmp(&other.units_at(scale))
    }

    pub fn add(self, other: Self) -> Result<Self> {
        let scale = self.scale.max(other.scale);
        Self::new(
            self.padded(scale).units + other.padded(scale).units,
            scale.into(),
        )
    }

    pub fn multiply(self, other: Self) -> Result<Self> {
        Self::new(self.units * other.units, (self.scale + other.scale).into())
    }

    pub fn divide(self, divisor: Self) -> Result<Self> {
        let ((own_weight, own_group), (weight, group)) =
            (self.first_group(), divisor.first_group());
        let estimate = own_weight - weight - i64::from(own_group <= group);
        let scale = (QUOTIENT_DIGITS - 4 * estimate).max(self.scale.max(divisor.scale).into());
        self.divide_to(
            &divisor,
            scale.min(MAX_QUOTIENT_SCALE) as u32,
            Rounding::Nearest,
        )
    }

    pub fn divide_to(&self, divisor: &Self, scale: u32, rounding: Rounding) -> Result<Self> {
        if divisor.sign() == 0 {
            return Err(division_by_zero());
        }
        let dividend = &self.units * power_of_ten(divisor.scale + scale);
        let divisor = &divisor.units * power_of_ten(self.scale);
        Self::new(quotient(&dividend, &divisor, rounding), scale.into())
    }

    pub fn remainder(self, divisor: Self) -> Result<Self> {
        let whole = self.divide_to(&divisor, 0, Rounding::TowardZero)?;
        self.add(whole.multiply(divisor)?.negated())
    }

    /// The place and the value of the first digit in base 10,000, by which PostgreSQL chooses a quotient's scale.
    fn first_group(&self) -> (i64, IBig) {
        if self.sign() == 0 {
            return (0, IBig::ZERO);
        }
        let weight = (i64::from(self.precision()) - 1 - i64::from(self.scale)).div_euclid(4);
        let units = self.magnitude() * 1000_i32;
        (
            weight,
            units / power_of_ten((i64::from(self.scale) + 4 * weight + 3) as u32),
        )
    }

    /// The value, if it is whole and fits.
    pub fn to_integer(&self) -> Option<i64> {
        let whole = self.clone().trimmed();
        i64::try_from(whole.units).ok().filter(|_| whole.scale == 0)
    }

    /// Every computed value passes through here, so it avoids the formatting machinery.
    pub fn to_text(&self) -> String {
        let (mut buffer, long);
        let signed = if let Ok(units) = i128::try_from(&self.units) {
            buffer = itoa::Buffer::new();
            buffer.format(units)
        } else {
            long = self.units.to_string();
            &long
        };
        let (sign, digits) = signed.split_at(usize::from(signed.starts_with('-')));
        let scale = self.scale as usize;
        let (whole, fraction) = digits.split_at(digits.len().saturating_sub(scale));
        let mut text = String::with_capacity(signed.len() + scale + 2);
        text.extend([
            sign,
            if whole.is_empty() { "0" } else { whole },
            if scale > 0 { "." } else { "" },
        ]);
        text.extend(std::iter::repeat_n('0', scale - fraction.len()));
        text + fraction
    }

    /// The nearest double.
    pub fn to_real(&self) -> f64 {
        let text = format!("{}e-{}", self.units, self.scale);
        text.parse().expect("digits and an exponent are a number")
    }

    /// The integer or real that stands for exactly this value, if there is one.
    pub fn to_number(&self) -> Option<Value<'static>> {
        self.to_integer().map(Value::Integer).or_else(|| {
            let real = self.to_real();
            Self::from_real(real)?
                .compare(self)
                .is_eq()
                .then_some(Value::Real(real))
        })
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.to_text())
    }
}

fn power_of_ten(exponent: u32) -> IBig {
    (10_u64.checked_pow(exponent)).map_or_else(|| IBig::from(10).pow(exponent as usize), IBig::from)
}

fn quotient(dividend: &IBig, divisor: &IBig, rounding: Rounding) -> IBig {
    let (whole, rest) = dividend.div_rem(divisor);
    let sign = rest.signum() * divisor.signum();
    let goes_away_from_zero = match rounding {
        Rounding::Nearest => rest.abs() * 2_i32 >= divisor.abs(),
        Rounding::TowardZero => false,
        Rounding::Floor => sign < IBig::ZERO,
        Rounding::Ceiling => sign > IBig::ZERO,
    };
    if goes_away_from_zero {
        whole + sign
    } else {
        whole
    }
}

#[cold]
pub fn division_by_zero() -> Error {
    Error::new(Code::DivisionByZero, "division by zero")
}

#[cold]
fn overflow() -> Error {
    let message = format!("a numeric may have {MAX_DIGITS} digits on each side of its point");
    Error::new(Code::OutOfRange, message)
}
