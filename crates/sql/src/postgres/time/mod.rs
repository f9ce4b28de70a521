//! Dates and timestamps: ISO 8601 text in SQLite, and on the wire either that or a count of days
//! or microseconds from the year 2000.

use jiff::SignedDuration;
use jiff::civil::{DateTime, Time};
use jiff::fmt::temporal::Pieces;

use super::Type;
use super::value::write as print;
use crate::{Code, Datum, Error, Result};

const EPOCH: DateTime = DateTime::constant(2000, 1, 1, 0, 0, 0, 0);
const MICROS_PER_DAY: i64 = 86_400_000_000;

/// A session's time zone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Zone(());

impl Zone {
    pub fn named(name: &str) -> Option<Self> {
        name.eq_ignore_ascii_case("UTC").then(Self::default)
    }

    pub fn name(&self) -> &str {
        "UTC"
    }
}

/// The stored form of a text.
pub fn parse(text: &str, kind: Type, _zone: &Zone, excess: Excess) -> Result<Datum> {
    let Some(moment) = Moment::parse(text.trim_ascii(), kind, excess) else {
        let example = match kind {
            Type::Date => "2026-01-31",
            Type::Timestamp => "2026-01-31 23:59:59.5",
            _ => "2026-01-31 23:59:59.5+01:00",
        };
        let message = super::value::invalid_text(kind, text).to_string();
        return Err(Error::new(Code::InvalidDatetime, message)
            .with_hint(format!("Write it like {example}.")));
    };
    let mut stored = Vec::with_capacity(32);
    moment.write_stored(kind, &mut stored);
    Ok(Datum::Text(stored))
}

/// What to do with the parts of a text that its type has no room for.
#[derive(Clone, Copy, PartialEq)]
pub enum Excess {
    /// Drivers spell every date with a time and every timestamp with their own offset, and count
    /// on PostgreSQL to ignore them.
    Ignore,
    /// Extra parts are refused, except that nanoseconds are rounded as PostgreSQL does.
    RefuseButRound,
    Refuse,
}

/// A value of type `date`, `timestamp` or `timestamptz`. The last is in UTC.
#[derive(Clone, Copy)]
pub enum Moment {
    MinusInfinity,
    At(DateTime),
    Infinity,
}

impl Moment {
    /// Years are limited to four digits, so that the stored texts sort in order of time.
    fn new(moment: DateTime) -> Option<Self> {
        (moment.year() >= 1).then_some(Self::At(moment))
    }

    pub fn parse(text: &str, kind: Type, excess: Excess) -> Option<Self> {
        if text.eq_ignore_ascii_case("infinity") {
            return Some(Self::Infinity);
        } else if text.eq_ignore_ascii_case("-infinity") {
            return Some(Self::MinusInfinity);
        }
        // JDBC spells a date `2026-01-31 +01`.
        let text = match text.get(10..12) {
            Some(" +" | " -") if excess == Excess::Ignore => &text[..10],
            _ => text,
        };
        let pieces = Pieces::parse(text).ok()?;
        let time = pieces.time().unwrap_or(Time::midnight());
        let offset = pieces
            .to_numeric_offset()
            .map_or(0, |offset| offset.seconds());
        let nanos = i64::from(time.subsec_nanosecond() % 1000);
        let has_excess = (kind != Type::TimestampTz && offset != 0)
            || (kind == Type::Date && time != Time::midnight())
            || (excess == Excess::Refuse && nanos != 0);
        if (has_excess && excess != Excess::Ignore) || pieces.time_zone_annotation().is_some() {
            return None;
        }
        if kind == Type::Date {
            return Self::new(pieces.date().to_datetime(Time::midnight()));
        }
        let moment = pieces.date().to_datetime(time);
        if nanos == 0 && offset == 0 {
            return Self::new(moment);
        }
        let rounding = SignedDuration::from_nanos(if nanos < 500 { -nanos } else { 1000 - nanos });
        let to_utc = if kind == Type::TimestampTz {
            -offset
        } else {
            0
        };
        let shift = rounding + SignedDuration::from_secs(to_utc.into());
        Self::new(moment.checked_add(shift).ok()?)
    }

    pub fn from_binary(bytes: &[u8], kind: Type) -> Option<Self> {
        let micros = match kind {
            Type::Date => match i32::from_be_bytes(bytes.try_into().ok()?) {
                i32::MIN => i64::MIN,
                i32::MAX => i64::MAX,
                days => i64::from(days).checked_mul(MICROS_PER_DAY)?,
            },
            _ => i64::from_be_bytes(bytes.try_into().ok()?),
        };
        match micros {
            i64::MIN => Some(Self::MinusInfinity),
            i64::MAX => Some(Self::Infinity),
            _ => Self::new(
                EPOCH
                    .checked_add(SignedDuration::from_micros(micros))
                    .ok()?,
            ),
        }
    }

    pub fn write_binary(self, kind: Type, out: &mut Vec<u8>) {
        let (days, micros) = match self {
            Self::MinusInfinity => (i32::MIN, i64::MIN),
            Self::Infinity => (i32::MAX, i64::MAX),
            Self::At(moment) => {
                let micros = moment.duration_since(EPOCH).as_micros() as i64;
                ((micros / MICROS_PER_DAY) as i32, micros)
            }
        };
        match kind {
            Type::Date => out.extend(days.to_be_bytes()),
            _ => out.extend(micros.to_be_bytes()),
        }
    }

    /// Appends the form that SQLite's own `date()` and `CURRENT_TIMESTAMP` give.
    pub fn write_stored(self, kind: Type, out: &mut Vec<u8>) {
        match self {
            Self::MinusInfinity => out.extend(b"-infinity"),
            Self::Infinity => out.extend(b"infinity"),
            Self::At(moment) if kind == Type::Date => {
                print(out, format_args!("{}", moment.date()));
            }
            Self::At(moment) => print(out, format_args!("{} {}", moment.date(), moment.time())),
        }
    }

    pub fn write_text(self, kind: Type, out: &mut Vec<u8>) {
        self.write_stored(kind, out);
        if kind == Type::TimestampTz && matches!(self, Self::At(_)) {
            out.extend(b"+00");
        }
    }
}

/// The text of a binary `time`, which counts microseconds since midnight.
pub fn time_of_day(bytes: &[u8]) -> Option<String> {
    let micros = SignedDuration::from_micros(i64::from_be_bytes(bytes.try_into().ok()?));
    Some(Time::midnight().checked_add(micros).ok()?.to_string())
}
