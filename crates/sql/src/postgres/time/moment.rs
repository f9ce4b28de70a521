//! A `date`, `timestamp` or `timestamptz`, and the spellings in which a column may hold one.

use super::calendar::{DAY, Date, HOUR, MINUTE, SECOND, write_clock};
use super::scanner::Scanner;
use crate::postgres::Type;
use crate::{Code, Error, Result};

/// Microseconds from the year 2000, as on the wire. A date is its midnight, and a `timestamptz` is in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(i64);

/// How far from UTC the offsets of stored values may be. These are the extremes of the world's clocks. A search of
/// an index has to look this far to each side.
pub const WESTMOST: i64 = -12 * HOUR;
pub const EASTMOST: i64 = 14 * HOUR;

impl Moment {
    pub const MINUS_INFINITY: Self = Self(i64::MIN);
    pub const INFINITY: Self = Self(i64::MAX);
    /// Years have four digits, so that stored texts sort in order of time.
    pub const FIRST: i64 = -730_119 * DAY;
    pub const LAST: i64 = 2_921_940 * DAY - 1;

    pub fn new(micros: i64) -> Result<Self> {
        match micros {
            Self::FIRST..=Self::LAST => Ok(Self(micros)),
            _ => Err(out_of_range()),
        }
    }

    /// A number that sorts as the moments do, with the infinities at the ends.
    pub fn key(self) -> i64 {
        self.0
    }

    pub fn from_key(key: i64) -> Result<Self> {
        match key {
            i64::MIN | i64::MAX => Ok(Self(key)),
            _ => Self::new(key),
        }
    }

    pub fn finite(self) -> Option<i64> {
        (self != Self::MINUS_INFINITY && self != Self::INFINITY).then_some(self.0)
    }

    /// Changes a finite moment, and leaves an infinite one as it is.
    pub fn map(self, change: impl FnOnce(i64) -> Option<i64>) -> Result<Self> {
        match self.finite() {
            Some(micros) => Self::new(change(micros).ok_or_else(out_of_range)?),
            None => Ok(self),
        }
    }

    pub fn infinite(text: &[u8]) -> Option<Self> {
        match text {
            [b'-', rest @ ..] => rest
                .eq_ignore_ascii_case(b"infinity")
                .then_some(Self::MINUS_INFINITY),
            _ => text
                .eq_ignore_ascii_case(b"infinity")
                .then_some(Self::INFINITY),
        }
    }

    /// Reads what a column holds: `YYYY-MM-DD`, then perhaps a space or `T` and `HH:MM[:SS[.F]]`, and then perhaps
    /// `Z`, `UTC` or an offset. The ranges in `bounds.rs` rely on nothing else being read.
    ///
    /// A date is the one that is written, whatever follows it. A `timestamp` has no room for an offset but zero.
    pub fn read(text: &[u8], kind: Type) -> Option<Self> {
        match (read_usual(text), kind) {
            (Some(micros), Type::Date) => Some(Self(micros.div_euclid(DAY) * DAY)),
            (Some(micros), _) => Some(Self(micros)),
            (None, _) => Self::read_any(text, kind),
        }
    }

    fn read_any(text: &[u8], kind: Type) -> Option<Self> {
        let mut scanner = Scanner::new(text);
        let Some(year) = scanner.fixed(4) else {
            return Self::infinite(text);
        };
        let mut after = |mark| scanner.take(mark).then(|| scanner.fixed(2))?;
        let midnight = Date::new(year, after(b'-')?, after(b'-')?)?.midnight();
        let (time, offset) = match scanner.take_any(b" T") {
            Some(_) => (read_time(&mut scanner)?, read_offset(&mut scanner)?),
            None => (0, 0),
        };
        let micros = match kind {
            _ if !scanner.is_done() => return None,
            Type::Date => midnight,
            Type::Timestamp if offset != 0 => return None,
            _ => midnight + time - offset,
        };
        Self::new(micros).ok()
    }

    /// Appends the stored form, which is also that of SQLite's own `date()` and `CURRENT_TIMESTAMP`.
    pub fn write(self, kind: Type, out: &mut Vec<u8>) {
        match self {
            Self::MINUS_INFINITY => out.extend(b"-infinity"),
            Self::INFINITY => out.extend(b"infinity"),
            Self(micros) => {
                Date::of(micros).write(out);
                if kind != Type::Date {
                    out.push(b' ');
                    write_clock(micros.rem_euclid(DAY), out);
                }
            }
        }
    }
}

/// Reads the spellings that this port writes. A comparison or a sort does so for each row.
fn read_usual(text: &[u8]) -> Option<i64> {
    let pair = |at: usize| match text[at..] {
        [tens @ b'0'..=b'9', ones @ b'0'..=b'9', ..] => {
            Some(i64::from((tens - b'0') * 10 + (ones - b'0')))
        }
        _ => None,
    };
    let [_, _, _, _, b'-', _, _, b'-', _, _, time @ ..] = text else {
        return None;
    };
    let date =
        Date::new(pair(0)? * 100 + pair(2)?, pair(5)?, pair(8)?).filter(|date| date.year > 0)?;
    let [b' ', _, _, b':', _, _, b':', _, _, fraction @ ..] = time else {
        return time.is_empty().then(|| date.midnight());
    };
    let (hours, minutes, seconds) = (pair(11)?, pair(14)?, pair(17)?);
    let mut scanner = Scanner::new(fraction);
    let micros = if matches!(fraction.len(), 1..=7) {
        scanner.micros()
    } else {
        0
    };
    let is_valid = scanner.is_done() && hours < 24 && minutes < 60 && seconds < 60;
    is_valid.then(|| date.midnight() + hours * HOUR + minutes * MINUTE + seconds * SECOND + micros)
}

fn read_time(scanner: &mut Scanner<'_>) -> Option<i64> {
    let hours = scanner.fixed(2).filter(|&hours| hours < 24)?;
    let mut part = || {
        scanner
            .take(b':')
            .then(|| scanner.fixed(2).filter(|&part| part < 60))
    };
    let start = hours * HOUR + part()?? * MINUTE;
    Some(match part() {
        Some(seconds) => start + seconds? * SECOND + scanner.micros(),
        None => start,
    })
}

fn read_offset(scanner: &mut Scanner<'_>) -> Option<i64> {
    if scanner.is_done() {
        return Some(0);
    }
    scanner.take(b' ');
    if scanner.take_text("Z") || scanner.take_text("UTC") {
        return Some(0);
    }
    let offset = scanner
        .offset()
        .filter(|offset| (WESTMOST..=EASTMOST).contains(offset))?;
    // Go prints a time with its offset and then its zone's name.
    if offset == 0 {
        scanner.take_text(" UTC");
    }
    Some(offset)
}

pub fn out_of_range() -> Error {
    Error::new(Code::DatetimeOverflow, "date or timestamp out of range")
        .with_hint("Years go from 1 to 9999.")
}
