//! Reads the numbers, words, clocks and offsets of which dates and intervals are made.

use super::calendar::{DAY, HOUR, MINUTE, SECOND};

/// The furthest that a written offset may be from UTC.
pub const MAX_OFFSET: i64 = 16 * HOUR - SECOND;

#[derive(Clone, Copy)]
pub struct Scanner<'a>(&'a [u8]);

/// `H:M[:S[.F]]`, with no check of the ranges.
#[derive(Clone, Copy)]
pub struct Clock {
    pub hours: i64,
    pub minutes: i64,
    /// The seconds and their fraction.
    pub micros: i64,
    pub has_seconds: bool,
}

impl Clock {
    /// A leap second runs into the next minute.
    pub fn duration(self) -> Option<i64> {
        let rest = (self.minutes < 60 && self.micros < MINUTE + SECOND)
            .then(|| self.minutes * MINUTE + self.micros)?;
        self.hours.checked_mul(HOUR)?.checked_add(rest)
    }

    /// The day ends with `24:00:00`.
    pub fn time_of_day(self) -> Option<i64> {
        self.duration().filter(|&micros| micros <= DAY)
    }
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self(text)
    }

    pub fn rest(self) -> &'a [u8] {
        self.0
    }

    pub fn is_done(self) -> bool {
        self.0.is_empty()
    }

    pub fn peek(self) -> Option<u8> {
        self.0.first().copied()
    }

    pub fn take(&mut self, byte: u8) -> bool {
        self.take_any(&[byte]).is_some()
    }

    pub fn take_any(&mut self, bytes: &[u8]) -> Option<u8> {
        let byte = self.peek().filter(|byte| bytes.contains(byte))?;
        self.0 = &self.0[1..];
        Some(byte)
    }

    /// Takes `text` in any case, if it comes next.
    pub fn take_text(&mut self, text: &str) -> bool {
        let found = (self.0.split_at_checked(text.len()))
            .filter(|(start, _)| start.eq_ignore_ascii_case(text.as_bytes()));
        found.map(|(_, rest)| self.0 = rest).is_some()
    }

    pub fn take_while(&mut self, belongs: impl Fn(&u8) -> bool) -> &'a [u8] {
        let length = self.0.iter().take_while(|byte| belongs(byte)).count();
        let taken;
        (taken, self.0) = self.0.split_at(length);
        taken
    }

    pub fn skip_spaces(&mut self) {
        self.take_while(u8::is_ascii_whitespace);
    }

    pub fn letters(&mut self) -> &'a [u8] {
        self.take_while(u8::is_ascii_alphabetic)
    }

    pub fn digits(&mut self) -> &'a [u8] {
        self.take_while(u8::is_ascii_digit)
    }

    pub fn number(&mut self) -> Option<i64> {
        number(self.digits())
    }

    /// Exactly `width` digits, whatever follows them.
    pub fn fixed(&mut self, width: usize) -> Option<i64> {
        let (digits, rest) = self.0.split_at_checked(width)?;
        let value = digits
            .iter()
            .all(u8::is_ascii_digit)
            .then(|| number(digits))??;
        self.0 = rest;
        Some(value)
    }

    /// 1 or -1.
    pub fn sign(&mut self) -> Option<i64> {
        self.take_any(b"+-")
            .map(|sign| if sign == b'-' { -1 } else { 1 })
    }

    /// The value of a point and its digits, or zero if none comes next.
    pub fn fraction(&mut self) -> f64 {
        let start = self.0;
        let length = if self.take(b'.') {
            1 + self.digits().len()
        } else {
            0
        };
        let text = str::from_utf8(&start[..length]);
        text.ok().and_then(|text| text.parse().ok()).unwrap_or(0.0)
    }

    /// A fraction of a second in microseconds, rounded as PostgreSQL rounds it.
    pub fn micros(&mut self) -> i64 {
        let mut ahead = *self;
        if !ahead.take(b'.') {
            return 0;
        }
        match ahead.digits() {
            digits if digits.len() <= 6 => {
                *self = ahead;
                number(digits).unwrap_or(0) * 10_i64.pow(6 - digits.len() as u32)
            }
            _ => (self.fraction() * 1e6).round_ties_even() as i64,
        }
    }

    /// What follows the hours of a clock. With a fraction and only one colon, the clock is minutes and seconds.
    pub fn clock_after(&mut self, first: i64) -> Option<Clock> {
        let second = self.take(b':').then(|| self.number())??;
        let (hours, minutes, seconds) = match self.take(b':') {
            true => (first, second, Some(self.number()?)),
            false if self.peek() == Some(b'.') => (0, first, Some(second)),
            false => (first, second, None),
        };
        let whole = seconds.unwrap_or(0).checked_mul(SECOND)?;
        Some(Clock {
            hours,
            minutes,
            micros: whole.checked_add(self.micros())?,
            has_seconds: seconds.is_some(),
        })
    }

    /// `+1`, `-0330` or `+05:30[:15]`, in microseconds.
    pub fn offset(&mut self) -> Option<i64> {
        let sign = self.sign()?;
        let digits = self.digits();
        let first = number(digits)?;
        let (hours, minutes, seconds) = match self.take(b':') {
            true => (
                first,
                self.number()?,
                if self.take(b':') { self.number()? } else { 0 },
            ),
            false if digits.len() > 2 => (first / 100, first % 100, 0),
            false => (first, 0, 0),
        };
        let is_valid = hours <= MAX_OFFSET / HOUR && minutes < 60 && seconds < 60;
        is_valid.then(|| sign * (hours * HOUR + minutes * MINUTE + seconds * SECOND))
    }
}

pub fn number(digits: &[u8]) -> Option<i64> {
    let add = |sum: i64, digit: &u8| sum.checked_mul(10)?.checked_add((digit - b'0').into());
    digits
        .iter()
        .try_fold(0, add)
        .filter(|_| !digits.is_empty())
}
