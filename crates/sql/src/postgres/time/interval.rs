//! An `interval`, its arithmetic and its text.

use super::calendar::{DAY, HOUR, MINUTE, SECOND, write_clock, write_number, write_seconds};
use super::interval_input;
use super::unit::{Length, Unit};
use crate::{Code, Error, Result};

/// The days of a month, wherever an interval has no calendar to tell it better.
pub const MONTH_DAYS: i64 = 30;

/// The three counts stay apart, because months differ in days and days differ in hours.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Interval {
    pub months: i32,
    pub days: i32,
    pub micros: i64,
}

impl Interval {
    pub fn new(months: i128, days: i128, micros: i128) -> Result<Self> {
        match (months.try_into(), days.try_into(), micros.try_into()) {
            // PostgreSQL keeps the extremes for its infinite intervals.
            (Ok(months), Ok(days), Ok(micros)) if micros != i64::MIN && micros != i64::MAX => {
                Ok(Self {
                    months,
                    days,
                    micros,
                })
            }
            _ => Err(out_of_range()),
        }
    }

    pub fn from_micros(micros: i64) -> Self {
        Self {
            micros,
            ..Self::default()
        }
    }

    pub fn parse(text: &str) -> Result<Self> {
        interval_input::parse(text, None)
    }

    pub fn counts(self) -> [i128; 3] {
        [self.months.into(), self.days.into(), self.micros.into()]
    }

    /// The length by which intervals compare.
    pub fn span(self) -> i128 {
        let [months, days, micros] = self.counts();
        (months * i128::from(MONTH_DAYS) + days) * i128::from(DAY) + micros
    }

    pub fn plus(self, other: Self) -> Result<Self> {
        let (left, right) = (self.counts(), other.counts());
        Self::new(left[0] + right[0], left[1] + right[1], left[2] + right[2])
    }

    pub fn negated(self) -> Result<Self> {
        let [months, days, micros] = self.counts();
        Self::new(-months, -days, -micros)
    }

    /// Multiplies or divides each count with `scale`. A fraction of a month becomes days, and one of a day becomes
    /// time. The steps round to microseconds where PostgreSQL's do.
    pub fn scaled(self, scale: impl Fn(f64) -> f64) -> Result<Self> {
        let round = |value: f64| (value * 1e6).round_ties_even() / 1e6;
        let day_seconds = (DAY / SECOND) as f64;
        let (months, days) = (scale(self.months.into()), scale(self.days.into()));
        let spare_days = round(months.fract() * MONTH_DAYS as f64);
        let seconds = round((days - days.trunc() + spare_days - spare_days.trunc()) * day_seconds);
        let carried = (seconds / day_seconds).trunc();
        let micros = scale(self.micros as f64) + (seconds - carried * day_seconds) * 1e6;
        if !(months + days + micros).is_finite() {
            return Err(out_of_range());
        }
        let days = days.trunc() + carried + spare_days.trunc();
        Self::new(
            months as i128,
            days as i128,
            micros.round_ties_even() as i128,
        )
    }

    /// Turns each 24 hours into a day, and gives the days and the time one sign.
    pub fn justify_hours(self) -> Result<Self> {
        let ([months, days, micros], day) = (self.counts(), i128::from(DAY));
        let total = days * day + micros;
        Self::new(months, total / day, total % day)
    }

    /// Turns each 30 days into a month, and gives the months and the days one sign.
    pub fn justify_days(self) -> Result<Self> {
        let ([months, days, micros], month) = (self.counts(), i128::from(MONTH_DAYS));
        let total = months * month + days;
        Self::new(total / month, total % month, micros)
    }

    pub fn justify(self) -> Result<Self> {
        let (span, day, month) = (self.span(), i128::from(DAY), i128::from(MONTH_DAYS));
        Self::new(span / day / month, span / day % month, span % day)
    }

    /// Drops what is less than `unit`. Weeks do not divide months, so they give `None`.
    pub fn truncated(self, unit: Unit) -> Option<Self> {
        Some(match unit.length() {
            Length::Micros(length) => Self {
                micros: self.micros / length * length,
                ..self
            },
            Length::Days(1) => Self { micros: 0, ..self },
            Length::Days(_) => return None,
            Length::Months(length) => Self {
                months: self.months / length as i32 * length as i32,
                ..Self::default()
            },
        })
    }

    /// The years, months and days, each with its name and its letter in ISO 8601.
    fn date_parts(self) -> impl Iterator<Item = (i64, &'static str, u8)> {
        let (months, days) = (i64::from(self.months), i64::from(self.days));
        let parts = [
            (months / 12, " year", b'Y'),
            (months % 12, " mon", b'M'),
            (days, " day", b'D'),
        ];
        parts.into_iter().filter(|part| part.0 != 0)
    }

    /// Appends the stored form, which is that of PostgreSQL's default `IntervalStyle`.
    pub fn write(self, out: &mut Vec<u8>) {
        let mut previous = None;
        let mut start = |count: i64, out: &mut Vec<u8>| {
            out.extend(previous.map(|_| b' '));
            match previous.replace(count) {
                _ if count < 0 => out.push(b'-'),
                Some(..0) => out.push(b'+'),
                _ => {}
            }
        };
        for (count, name, _) in self.date_parts() {
            start(count, out);
            write_number(count, 1, out);
            out.extend(name.as_bytes());
            out.extend((count != 1).then_some(b's'));
        }
        if self.micros != 0 || self == Self::default() {
            start(self.micros, out);
            write_clock(self.micros, out);
        }
    }

    pub fn write_iso(self, out: &mut Vec<u8>) {
        let part = |count: i64, letter: u8, out: &mut Vec<u8>| {
            out.extend((count < 0).then_some(b'-'));
            match letter {
                b'S' => write_seconds(count, 1, out),
                _ => write_number(count, 1, out),
            }
            out.push(letter);
        };
        out.push(b'P');
        self.date_parts()
            .for_each(|(count, _, letter)| part(count, letter, out));
        if self == Self::default() {
            out.extend(b"T0S");
        } else if self.micros != 0 {
            out.push(b'T');
            let micros = self.micros;
            let parts = [
                (micros / HOUR, b'H'),
                (micros % HOUR / MINUTE, b'M'),
                (micros % MINUTE, b'S'),
            ];
            for (count, letter) in parts.into_iter().filter(|part| part.0 != 0) {
                part(count, letter, out);
            }
        }
    }
}

pub fn out_of_range() -> Error {
    Error::new(Code::DatetimeOverflow, "interval out of range")
}
