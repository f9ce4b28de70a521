//! Sums and differences of dates, times and intervals.

use super::calendar::{DAY, Date, days_in_month};
use super::interval::Interval;
use super::moment::Moment;
use super::value::Temporal;
use super::zone::Zone;
use crate::postgres::Type;
use crate::{Code, Error, Result};

/// A `date` becomes a `timestamp`, and a `time` goes round the clock.
pub fn add(value: Temporal, interval: Interval, zone: &Zone) -> Result<Temporal> {
    Ok(match value {
        Temporal::Moment(moment, Type::TimestampTz) => {
            Temporal::Moment(shift(moment, interval, zone)?, Type::TimestampTz)
        }
        Temporal::Moment(moment, _) => {
            Temporal::Moment(shift(moment, interval, &Zone::UTC)?, Type::Timestamp)
        }
        Temporal::Time(micros) => Temporal::Time((micros + interval.micros % DAY).rem_euclid(DAY)),
        Temporal::Interval(other) => Temporal::Interval(other.plus(interval)?),
    })
}

/// Months and then days are added to what the zone's clocks show, so a day can have 23 or 25 hours.
pub fn shift(moment: Moment, interval: Interval, zone: &Zone) -> Result<Moment> {
    moment.map(|mut instant| {
        if interval.months != 0 {
            let local = zone.to_local(instant);
            let date = Date::of(local).plus_months(interval.months.into())?;
            instant = zone.to_instant(date.midnight() + local.rem_euclid(DAY));
        }
        if interval.days != 0 {
            let days = i64::from(interval.days).checked_mul(DAY)?;
            instant = zone.to_instant(zone.to_local(instant).checked_add(days)?);
        }
        instant.checked_add(interval.micros)
    })
}

pub fn finite(moment: Moment) -> Result<i64> {
    let error = || {
        Error::new(
            Code::DatetimeOverflow,
            "cannot subtract infinite dates or timestamps",
        )
    };
    moment.finite().ok_or_else(error)
}

/// The time from `start` to `end`, in days of 24 hours.
pub fn difference(end: Moment, start: Moment) -> Result<Interval> {
    Interval::from_micros(finite(end)? - finite(start)?).justify_hours()
}

/// The time from `start` to `end` in years, months and days, as the zone's calendars and clocks show them.
pub fn age(end: Moment, start: Moment, zone: &Zone) -> Result<Interval> {
    if end < start {
        return age(start, end, zone)?.negated();
    }
    let (end, start) = (zone.to_local(finite(end)?), zone.to_local(finite(start)?));
    let (last, first) = (Date::of(end), Date::of(start));
    let micros = end.rem_euclid(DAY) - start.rem_euclid(DAY);
    let mut months = (last.year - first.year) * 12 + last.month - first.month;
    let mut days = last.day - first.day + micros.div_euclid(DAY);
    if days < 0 {
        (months, days) = (months - 1, days + days_in_month(first.year, first.month));
    }
    Interval::new(months.into(), days.into(), micros.rem_euclid(DAY).into())
}

/// The start of the step in which `moment` lies, if steps of `stride` are counted from `origin`.
pub fn bin(stride: Interval, moment: Moment, origin: Moment) -> Result<Moment> {
    let length = i64::try_from(stride.span())
        .ok()
        .filter(|&length| length > 0 && stride.months == 0);
    let (Some(length), Some(origin)) = (length, origin.finite()) else {
        let message =
            "date_bin needs a positive stride without months or years, and a finite origin";
        return Err(Error::new(Code::DatetimeOverflow, message));
    };
    moment.map(|micros| micros.checked_sub((micros - origin).rem_euclid(length)))
}

/// Rounds to `digits` decimals of a second, with halves away from zero.
pub fn round(value: Temporal, digits: i64) -> Result<Temporal> {
    let step = 10_i128.pow(6 - digits.clamp(0, 6) as u32);
    let round =
        |micros: i64| (i128::from(micros) + i128::from(micros.signum()) * (step / 2)) / step * step;
    Ok(match value {
        Temporal::Moment(moment, kind) => {
            Temporal::Moment(moment.map(|micros| Some(round(micros) as i64))?, kind)
        }
        Temporal::Time(micros) => Temporal::Time(round(micros) as i64),
        Temporal::Interval(Interval {
            months,
            days,
            micros,
        }) => Temporal::Interval(Interval::new(months.into(), days.into(), round(micros))?),
    })
}
