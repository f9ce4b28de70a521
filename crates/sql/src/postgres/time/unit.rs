//! The units of time, by the names that intervals, `date_trunc` and `extract` know them by.

use super::calendar::{HOUR, MINUTE, SECOND};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unit {
    Microsecond,
    Millisecond,
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Quarter,
    Year,
    Decade,
    Century,
    Millennium,
}

/// A unit's length in the one of an interval's three counts that measures it exactly.
#[derive(Clone, Copy)]
pub enum Length {
    Micros(i64),
    Days(i64),
    Months(i64),
}

#[rustfmt::skip]
const NAMES: [(Unit, &[&str]); 13] = [
    (Unit::Day, &["day", "days", "d"]),
    (Unit::Month, &["month", "months", "mon", "mons"]),
    (Unit::Year, &["year", "years", "y", "yr", "yrs"]),
    (Unit::Hour, &["hour", "hours", "h", "hr", "hrs"]),
    (Unit::Minute, &["minute", "minutes", "m", "min", "mins"]),
    (Unit::Second, &["second", "seconds", "s", "sec", "secs"]),
    (Unit::Week, &["week", "weeks", "w"]),
    (Unit::Quarter, &["quarter", "qtr"]),
    (Unit::Millisecond, &["millisecond", "milliseconds", "ms", "msec", "msecs", "msecond", "mseconds"]),
    (Unit::Microsecond, &["microsecond", "microseconds", "us", "usec", "usecs", "usecond", "useconds"]),
    (Unit::Decade, &["decade", "decades", "dec", "decs"]),
    (Unit::Century, &["century", "centuries", "c", "cent"]),
    (Unit::Millennium, &["millennium", "millennia", "millenniums", "mil", "mils"]),
];

impl Unit {
    pub fn from_name(name: &[u8]) -> Option<Self> {
        let is = |known: &&str| known.as_bytes().eq_ignore_ascii_case(name);
        NAMES
            .iter()
            .find(|(_, names)| names.iter().any(is))
            .map(|entry| entry.0)
    }

    pub fn length(self) -> Length {
        match self {
            Self::Microsecond => Length::Micros(1),
            Self::Millisecond => Length::Micros(1000),
            Self::Second => Length::Micros(SECOND),
            Self::Minute => Length::Micros(MINUTE),
            Self::Hour => Length::Micros(HOUR),
            Self::Day => Length::Days(1),
            Self::Week => Length::Days(7),
            Self::Month => Length::Months(1),
            Self::Quarter => Length::Months(3),
            Self::Year => Length::Months(12),
            Self::Decade => Length::Months(120),
            Self::Century => Length::Months(1200),
            Self::Millennium => Length::Months(12_000),
        }
    }
}
