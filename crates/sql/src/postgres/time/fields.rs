//! `extract` and `date_trunc`.

use super::calendar::{DAY, Date, HOUR, JULIAN_DAY, MINUTE, SECOND, UNIX_EPOCH};
use super::interval::{Interval, MONTH_DAYS};
use super::moment::Moment;
use super::unit::{Length, Unit};
use super::value::Temporal;
use super::zone::Zone;
use crate::postgres::Type;
use crate::{Code, Datum, Error, Result, excerpt};

#[derive(Clone, Copy, PartialEq)]
pub enum Field {
    Unit(Unit),
    Epoch,
    Weekday,
    IsoWeekday,
    DayOfYear,
    IsoYear,
    Julian,
    Offset,
    OffsetHours,
    OffsetMinutes,
}

const NAMES: [(&str, Field); 9] = [
    ("epoch", Field::Epoch),
    ("dow", Field::Weekday),
    ("isodow", Field::IsoWeekday),
    ("doy", Field::DayOfYear),
    ("isoyear", Field::IsoYear),
    ("julian", Field::Julian),
    ("timezone", Field::Offset),
    ("timezone_hour", Field::OffsetHours),
    ("timezone_minute", Field::OffsetMinutes),
];

impl Field {
    /// The field of that name, if values of the type have it.
    pub fn of(name: &[u8], kind: Type) -> Result<Self> {
        let named = NAMES
            .iter()
            .find(|known| known.0.as_bytes().eq_ignore_ascii_case(name));
        let field = (named.map(|known| known.1)).or_else(|| Unit::from_name(name).map(Self::Unit));
        let field = field.ok_or_else(|| unknown_unit(name, kind))?;
        let exists = match (field, kind) {
            (Self::Epoch, _) | (_, Type::TimestampTz) => true,
            (Self::Offset | Self::OffsetHours | Self::OffsetMinutes, _) => false,
            (Self::Unit(unit), Type::Date) => unit >= Unit::Day,
            (Self::Unit(unit), Type::Time) => unit < Unit::Day,
            (Self::Unit(_), _) => true,
            _ => kind.is_moment(),
        };
        exists
            .then_some(field)
            .ok_or_else(|| unsupported_unit(name, kind))
    }

    /// The decimals that `extract` gives the field, if that is a fixed number.
    pub fn scale(self, kind: Type) -> Option<u8> {
        match self {
            _ if kind == Type::Date => Some(0),
            Self::Epoch | Self::Unit(Unit::Second) => Some(6),
            Self::Unit(Unit::Millisecond) => Some(3),
            Self::Julian => None,
            _ => Some(0),
        }
    }
}

/// The value of a field.
#[derive(Clone, Copy)]
pub enum Amount {
    Whole(i64),
    /// Microseconds, and the length of their unit.
    Ratio(i128, i64),
    /// The same for the seconds of a minute, which PostgreSQL rounds in another way.
    Seconds(i64, i64),
    /// Whether the infinity is the positive one.
    Infinite(bool),
}

impl Amount {
    pub fn to_real(self) -> Datum {
        Datum::Real(match self {
            Self::Whole(whole) => whole as f64,
            Self::Ratio(micros, DAY) => {
                (micros / DAY as i128) as f64 + (micros % DAY as i128) as f64 / DAY as f64
            }
            Self::Ratio(micros, unit) => micros as f64 / unit as f64,
            Self::Seconds(micros, unit) => {
                (micros / SECOND * SECOND / unit) as f64 + (micros % SECOND) as f64 / unit as f64
            }
            Self::Infinite(true) => f64::INFINITY,
            Self::Infinite(false) => f64::NEG_INFINITY,
        })
    }

    /// A fraction is given as text, since an epoch has more digits than a real.
    pub fn to_decimal(self) -> Result<Datum> {
        match self {
            Self::Whole(whole) => Ok(Datum::Integer(whole)),
            Self::Ratio(micros, unit) if unit <= SECOND => {
                let (size, sign) = (micros.abs(), if micros < 0 { "-" } else { "" });
                let (width, unit) = (unit.ilog10() as usize, i128::from(unit));
                Ok(format!("{sign}{}.{:0width$}", size / unit, size % unit).into())
            }
            Self::Seconds(micros, 1) => Ok(Datum::Integer(micros)),
            Self::Seconds(micros, unit) => Self::Ratio(micros.into(), unit).to_decimal(),
            _ => Err(Error::unsupported("this field has no exact decimal value")
                .with_hint("Use date_part().")),
        }
    }
}

/// The fields that go round, such as the month, have no value at an infinity.
pub fn extract(field: Field, value: Temporal, zone: &Zone) -> Option<Amount> {
    Some(match value {
        Temporal::Time(micros) => of_interval(field, Interval::from_micros(micros)),
        Temporal::Interval(interval) => of_interval(field, interval),
        Temporal::Moment(moment, kind) => match moment.finite() {
            Some(micros) if kind == Type::TimestampTz => {
                of_moment(field, micros, zone.offset_at(micros))
            }
            Some(micros) if kind == Type::Date && field == Field::Epoch => {
                Amount::Whole((micros - UNIX_EPOCH) / SECOND)
            }
            Some(micros) if kind == Type::Date && field == Field::Julian => {
                Amount::Whole(micros / DAY + JULIAN_DAY)
            }
            Some(micros) => of_moment(field, micros, 0),
            None => match field {
                Field::Unit(unit) if unit < Unit::Year => return None,
                Field::Unit(_) | Field::Epoch | Field::IsoYear | Field::Julian => {
                    Amount::Infinite(moment == Moment::INFINITY)
                }
                _ => return None,
            },
        },
    })
}

fn of_moment(field: Field, instant: i64, offset: i64) -> Amount {
    let local = instant + offset;
    let date = Date::of(local);
    Amount::Whole(match field {
        Field::Epoch => return Amount::Ratio((instant - UNIX_EPOCH).into(), SECOND),
        Field::Julian => return Amount::Ratio((local + JULIAN_DAY * DAY).into(), DAY),
        Field::Unit(Unit::Day) => date.day,
        Field::Unit(Unit::Week) => date.iso_week().1,
        Field::Unit(Unit::Month) => date.month,
        Field::Unit(Unit::Quarter) => (date.month + 2) / 3,
        Field::Unit(Unit::Year | Unit::Century | Unit::Millennium) if date.year == 0 => -1,
        Field::Unit(Unit::Year) => date.year,
        Field::Unit(Unit::Decade) => date.year / 10,
        Field::Unit(Unit::Century) => (date.year + 99) / 100,
        Field::Unit(Unit::Millennium) => (date.year + 999) / 1000,
        Field::Unit(_) => return of_interval(field, Interval::from_micros(local.rem_euclid(DAY))),
        Field::Weekday => date.weekday(),
        Field::IsoWeekday => date.iso_weekday(),
        Field::DayOfYear => date.day_of_year(),
        Field::IsoYear => Some(date.iso_week().0)
            .filter(|&year| year > 0)
            .unwrap_or(-1),
        Field::Offset => offset / SECOND,
        Field::OffsetHours => offset / HOUR,
        Field::OffsetMinutes => offset % HOUR / MINUTE,
    })
}

fn of_interval(field: Field, interval: Interval) -> Amount {
    let (months, days, micros) = (
        i64::from(interval.months),
        i64::from(interval.days),
        interval.micros,
    );
    let Field::Unit(unit) = field else {
        // For the epoch, a year has 365.25 days.
        let quarter_days = months / 12 * 1461 + 4 * (months % 12 * MONTH_DAYS + days);
        return Amount::Ratio(
            i128::from(quarter_days) * i128::from(DAY / 4) + i128::from(micros),
            SECOND,
        );
    };
    Amount::Whole(match (unit, unit.length()) {
        (Unit::Hour, _) => micros / HOUR,
        (Unit::Minute, _) => micros % HOUR / MINUTE,
        (_, Length::Micros(length)) => return Amount::Seconds(micros % MINUTE, length),
        (_, Length::Days(length)) => days / length,
        (Unit::Month, _) => months % 12,
        (Unit::Quarter, _) => months % 12 / 3 + if months < 0 { -1 } else { 1 },
        (_, Length::Months(length)) => months / length,
    })
}

pub fn truncate(name: &[u8], value: Temporal, zone: &Zone) -> Result<Temporal> {
    let unit = Unit::from_name(name).ok_or_else(|| unknown_unit(name, value.kind()))?;
    let interval = match value {
        Temporal::Moment(moment, kind) => {
            let zone = if kind == Type::TimestampTz {
                zone
            } else {
                &Zone::UTC
            };
            return Ok(Temporal::Moment(truncate_moment(unit, moment, zone)?, kind));
        }
        Temporal::Time(micros) => Interval::from_micros(micros),
        Temporal::Interval(interval) => interval,
    };
    (interval.truncated(unit).map(Temporal::Interval))
        .ok_or_else(|| unsupported_unit(name, Type::Interval))
}

fn truncate_moment(unit: Unit, moment: Moment, zone: &Zone) -> Result<Moment> {
    moment.map(|instant| {
        let local = zone.to_local(instant);
        let date = Date::of(local);
        let midnight = match unit.length() {
            // The offset is kept, so that an hour which the clocks show twice stays two hours.
            Length::Micros(length) => return Some(instant - local.rem_euclid(length)),
            Length::Days(1) => date.midnight(),
            Length::Days(_) => date.midnight() - (date.iso_weekday() - 1) * DAY,
            Length::Months(length) => {
                // Centuries and millennia are counted from the year 1.
                let first = if unit >= Unit::Century { 12 } else { 0 };
                let months =
                    (date.year * 12 + date.month - 1 - first).div_euclid(length) * length + first;
                Date::new(months / 12, months % 12 + 1, 1)?.midnight()
            }
        };
        Some(zone.to_instant(midnight))
    })
}

fn unknown_unit(name: &[u8], kind: Type) -> Error {
    Error::new(
        Code::InvalidArgument,
        format!("unit {} not recognized for type {kind}", excerpt(name)),
    )
}

fn unsupported_unit(name: &[u8], kind: Type) -> Error {
    Error::unsupported(format!(
        "unit {} not supported for type {kind}",
        excerpt(name)
    ))
}
