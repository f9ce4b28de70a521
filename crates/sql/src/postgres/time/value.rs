//! A value of any of the five types: how it is stored, shown, sent in binary and cast.

use super::calendar::{DAY, Date, write_clock, write_offset};
use super::input;
use super::interval::Interval;
use super::moment::Moment;
use super::zone::Zone;
use crate::postgres::Type;
use crate::postgres::value::{self, misfit};
use crate::{Code, Datum, Error, Result, Value};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Temporal {
    /// The type is `date`, `timestamp` or `timestamptz`.
    Moment(Moment, Type),
    /// The microseconds since midnight.
    Time(i64),
    Interval(Interval),
}

/// Whether the type belongs to this family.
pub fn is_temporal(kind: Type) -> bool {
    kind.is_moment() || matches!(kind, Type::Time | Type::Interval)
}

/// The stored form of a client's text.
pub fn parse(text: &str, kind: Type, zone: &Zone) -> Result<Datum> {
    Temporal::parse(text, kind, zone).map(Datum::from)
}

/// Appends the text that a client is shown for a stored value.
pub fn print(value: Value<'_>, kind: Type, zone: &Zone, out: &mut Vec<u8>) -> Option<()> {
    Temporal::try_read(value, kind).map(|value| value.print(zone, out))
}

/// A cast from or to one of these types.
pub fn cast(value: Value<'_>, from: Type, to: Type, zone: &Zone) -> Result<Datum> {
    if !is_temporal(from) {
        return match value {
            Value::Text(text) if from.is_text() => parse(&String::from_utf8_lossy(text), to, zone),
            _ => Err(cannot_cast(from, to)),
        };
    }
    match (Temporal::read(value, from), value) {
        (Ok(_), _) if to.is_text() => value::cast_through_text(value, from, to, zone),
        (Ok(read), _) => Ok(read.cast(to, zone)?.map_or(Datum::Null, Datum::from)),
        // These casts get at what an import has left in a column: a Unix time, an odd text, or an offset.
        (_, Value::Integer(_) | Value::Real(_)) if to.is_number() => {
            value::cast(value, None, to, zone)
        }
        _ if to.is_text() => value::cast(value, None, to, zone),
        (Err(error), _) if to == Type::TimestampTz => {
            Temporal::read(value, to).map(Datum::from).or(Err(error))
        }
        (Err(error), _) => Err(error),
    }
}

/// The stored form of PostgreSQL's binary one.
pub fn from_binary(bytes: &[u8], kind: Type) -> Option<Datum> {
    let long = |bytes: &[u8]| bytes.try_into().ok().map(i64::from_be_bytes);
    let short = |bytes: &[u8]| bytes.try_into().ok().map(i32::from_be_bytes);
    let moment = |key| Some(Temporal::Moment(Moment::from_key(key).ok()?, kind));
    Some(Datum::from(match kind {
        Type::Date => moment(match short(bytes)? {
            i32::MIN => i64::MIN,
            i32::MAX => i64::MAX,
            days => i64::from(days).checked_mul(DAY)?,
        })?,
        Type::Time => Temporal::Time(long(bytes).filter(|micros| (0..=DAY).contains(micros))?),
        Type::Interval => {
            let (micros, days) = (long(bytes.get(..8)?)?, short(bytes.get(8..12)?)?);
            let months = short(&bytes[12..])?;
            Temporal::Interval(Interval::new(months.into(), days.into(), micros.into()).ok()?)
        }
        _ => moment(long(bytes)?)?,
    }))
}

pub fn to_binary(value: Value<'_>, kind: Type, out: &mut Vec<u8>) -> Option<()> {
    match Temporal::try_read(value, kind)? {
        Temporal::Moment(moment, Type::Date) => {
            let infinite = if moment.key() < 0 { i32::MIN } else { i32::MAX };
            out.extend(
                moment
                    .finite()
                    .map_or(infinite, |micros| (micros / DAY) as i32)
                    .to_be_bytes(),
            );
        }
        Temporal::Moment(moment, _) => out.extend(moment.key().to_be_bytes()),
        Temporal::Time(micros) => out.extend(micros.to_be_bytes()),
        Temporal::Interval(interval) => {
            out.extend(interval.micros.to_be_bytes());
            out.extend(interval.days.to_be_bytes());
            out.extend(interval.months.to_be_bytes());
        }
    }
    Some(())
}

impl Temporal {
    pub fn parse(text: &str, kind: Type, zone: &Zone) -> Result<Self> {
        Ok(match kind {
            Type::Time => Self::Time(input::time(text)?),
            Type::Interval => Self::Interval(Interval::parse(text)?),
            _ => Self::Moment(input::moment(text, kind, zone)?, kind),
        })
    }

    fn try_read(value: Value<'_>, kind: Type) -> Option<Self> {
        match value {
            Value::Text(text) if kind.is_moment() => {
                Some(Self::Moment(Moment::read(text, kind)?, kind))
            }
            _ => Self::parse(
                value.as_str().filter(|_| is_temporal(kind))?,
                kind,
                &Zone::UTC,
            )
            .ok(),
        }
    }

    /// Reads a stored value.
    pub fn read(value: Value<'_>, kind: Type) -> Result<Self> {
        Self::try_read(value, kind).ok_or_else(|| unreadable(value, kind))
    }

    pub fn kind(self) -> Type {
        match self {
            Self::Moment(_, kind) => kind,
            Self::Time(_) => Type::Time,
            Self::Interval(_) => Type::Interval,
        }
    }

    fn write(self, out: &mut Vec<u8>) {
        match self {
            Self::Moment(moment, kind) => moment.write(kind, out),
            Self::Time(micros) => write_clock(micros, out),
            Self::Interval(interval) => interval.write(out),
        }
    }

    fn print(self, zone: &Zone, out: &mut Vec<u8>) {
        match self {
            Self::Moment(moment, Type::TimestampTz) if moment.finite().is_some() => {
                let offset = zone.offset_at(moment.key());
                let local = moment.key() + offset;
                let date = Date::of(local);
                // West of Greenwich, the first hours of the year 1 are still in 1 BC.
                Date {
                    year: date.year.max(1),
                    ..date
                }
                .write(out);
                out.push(b' ');
                write_clock(local.rem_euclid(DAY), out);
                write_offset(offset, out);
                out.extend(if date.year == 0 { &b" BC"[..] } else { b"" });
            }
            Self::Interval(interval) if zone.style().iso_intervals => interval.write_iso(out),
            _ => self.write(out),
        }
    }

    /// An infinite moment has no time of day, which gives `None`.
    pub fn cast(self, to: Type, zone: &Zone) -> Result<Option<Self>> {
        let local = |micros| match self.kind() {
            Type::TimestampTz => zone.to_local(micros),
            _ => micros,
        };
        Ok(Some(match (self, to) {
            _ if self.kind() == to => self,
            (Self::Moment(moment, _), Type::TimestampTz) => {
                Self::Moment(moment.map(|micros| Some(zone.to_instant(micros)))?, to)
            }
            (Self::Moment(moment, _), Type::Timestamp) => {
                Self::Moment(moment.map(|micros| Some(local(micros)))?, to)
            }
            (Self::Moment(moment, _), Type::Date) => Self::Moment(
                moment.map(|micros| Some(local(micros).div_euclid(DAY) * DAY))?,
                to,
            ),
            (Self::Moment(moment, Type::Timestamp | Type::TimestampTz), Type::Time) => {
                return Ok(moment
                    .finite()
                    .map(|micros| Self::Time(local(micros).rem_euclid(DAY))));
            }
            (Self::Time(micros), Type::Interval) => Self::Interval(Interval::from_micros(micros)),
            (Self::Interval(interval), Type::Time) => Self::Time(interval.micros.rem_euclid(DAY)),
            _ => return Err(cannot_cast(self.kind(), to)),
        }))
    }
}

impl From<Temporal> for Datum {
    fn from(value: Temporal) -> Self {
        let mut text = Vec::with_capacity(32);
        value.write(&mut text);
        Self::Text(text)
    }
}

pub fn cannot_cast(from: Type, to: Type) -> Error {
    Error::new(Code::CannotCast, format!("cannot cast type {from} to {to}"))
}

/// The error for a stored value that is not of its column's type, with a hint that says why.
#[cold]
pub fn unreadable(value: Value<'_>, kind: Type) -> Error {
    misfit(kind).with_hint(unreadable_hint(value, kind))
}

pub fn unreadable_hint(value: Value<'_>, kind: Type) -> &'static str {
    match value {
        Value::Text(text)
            if kind == Type::Timestamp && Moment::read(text, Type::TimestampTz).is_some() =>
        {
            "It has an offset from UTC. Cast the column to timestamptz, or change its type to that."
        }
        Value::Integer(_) | Value::Real(_) => {
            "It is a number, which does not say what it counts. Convert it, as with datetime(x, 'unixepoch') for \
             seconds since 1970, or cast it to a number."
        }
        _ => "Cast it to text to see it, and store it in the form of ISO 8601.",
    }
}
