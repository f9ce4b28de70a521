//! Times, and the rules that say when a job is next due. Steps do what SQLite's date modifiers do.

use dolerite_platform::clock;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};

/// A schedule with a shorter step than this skips the runs that it has missed.
const CATCH_UP_STEP: SignedDuration = SignedDuration::from_hours(4);
const MILLISECONDS_LENGTH: usize = ".000".len();

/// One reading of the clock, which a whole command uses.
pub(super) struct Now {
    pub time: DateTime,
    text: String,
}

impl Now {
    pub fn read() -> Self {
        let instant = Timestamp::try_from(clock::wall_time()).expect("it is before the year 9999");
        let time = Offset::UTC.to_datetime(instant);
        let text = in_milliseconds(time);
        Self { time, text }
    }

    pub fn milliseconds(&self) -> &str {
        &self.text
    }

    pub fn seconds(&self) -> &str {
        &self.text[..self.text.len() - MILLISECONDS_LENGTH]
    }
}

pub(super) fn in_milliseconds(time: DateTime) -> String {
    format!("{} {:.3}", time.date(), time.time())
}

pub(super) fn in_seconds(time: DateTime) -> String {
    format!("{} {:.0}", time.date(), time.time())
}

/// An ISO 8601 date or time, in UTC unless it has an offset.
pub(super) fn parse_time(text: &str) -> Option<DateTime> {
    match text.parse::<Timestamp>() {
        Ok(instant) => Some(Offset::UTC.to_datetime(instant)),
        Err(_) => text.parse().ok(),
    }
}

/// An ISO 8601 date or time in the form that the table compares.
pub fn normal_time(text: &str) -> Option<String> {
    let time = parse_time(text.trim())?;
    Some(match time.millisecond() {
        0 => in_seconds(time),
        _ => in_milliseconds(time),
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    Seconds(i64),
    Months(i64),
    StartOfHour,
    StartOfDay,
    StartOfMonth,
    StartOfYear,
    /// Sunday is 0.
    Weekday(i8),
}

impl Step {
    /// Reads a `retryAfter`.
    pub fn of_lease(text: &str) -> Option<Self> {
        Self::parse(&text.to_ascii_uppercase()).filter(|step| *step != Self::StartOfHour)
    }

    fn parse(text: &str) -> Option<Self> {
        Some(match text.trim().split_once(' ')? {
            ("START", "OF HOUR") => Self::StartOfHour,
            ("START", "OF DAY") => Self::StartOfDay,
            ("START", "OF MONTH") => Self::StartOfMonth,
            ("START", "OF YEAR") => Self::StartOfYear,
            ("WEEKDAY", day) => Self::Weekday(day.parse().ok().filter(|day| (0..7).contains(day))?),
            (amount, unit) => {
                let digits = amount.strip_prefix(['+', '-'])?.len();
                let amount: i64 = amount.parse().ok()?;
                match (unit.strip_suffix('S').unwrap_or(unit), digits) {
                    ("SECOND", ..=8) => Self::Seconds(amount),
                    ("MINUTE", ..=3) => Self::Seconds(amount * 60),
                    ("HOUR", ..=3) => Self::Seconds(amount * 3600),
                    ("DAY", ..=3) => Self::Seconds(amount * 86_400),
                    ("MONTH", ..=3) => Self::Months(amount),
                    ("YEAR", ..=3) => Self::Months(amount * 12),
                    _ => return None,
                }
            }
        })
    }

    /// Returns `None` past the year 9999.
    pub fn apply(self, time: DateTime) -> Option<DateTime> {
        let days = |count: i8| Self::Seconds(i64::from(count) * 86_400);
        let midnight = |date: Date| Some(date.to_datetime(Time::MIN));
        match self {
            Self::Seconds(count) => time.checked_add(SignedDuration::from_secs(count)).ok(),
            // A day that the month lacks spills into the next.
            Self::Months(count) => {
                let months = jiff::Span::new().try_months(count).ok()?;
                days(time.day() - 1).apply(time.first_of_month().checked_add(months).ok()?)
            }
            Self::StartOfHour => Some(time.date().at(time.hour(), 0, 0, 0)),
            Self::StartOfDay => midnight(time.date()),
            Self::StartOfMonth => midnight(time.date().first_of_month()),
            Self::StartOfYear => midnight(time.date().first_of_year()),
            Self::Weekday(day) => {
                days((day - time.weekday().to_sunday_zero_offset()).rem_euclid(7)).apply(time)
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Base {
    Scheduled,
    Started,
    Finished,
}

pub(super) struct Repeat {
    base: Base,
    steps: Vec<Step>,
}

impl Repeat {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().to_ascii_uppercase();
        let text = match text.as_str() {
            "HOURLY" => "FINISHED, START OF HOUR, +1 HOUR",
            "DAILY" => "FINISHED, START OF DAY, +1 DAY",
            "WEEKLY" => "FINISHED, START OF DAY, +1 DAY, WEEKDAY 0",
            text => text,
        };
        let (base, steps) = text.split_once(',')?;
        let base = match base.trim() {
            "SCHEDULED" => Base::Scheduled,
            "STARTED" => Base::Started,
            "FINISHED" => Base::Finished,
            _ => return None,
        };
        let steps = steps.split(',').map(Step::parse).collect::<Option<_>>()?;
        Some(Self { base, steps })
    }

    pub fn is_scheduled(&self) -> bool {
        self.base == Base::Scheduled
    }

    /// When the job next runs. Returns `None` if the rule counts from a start that has not happened, or leads past the
    /// year 9999.
    pub fn next(&self, scheduled: &str, started: &str, now: DateTime) -> Option<DateTime> {
        let base = match self.base {
            Base::Scheduled => parse_time(scheduled).unwrap_or(now),
            Base::Started => parse_time(started)?,
            Base::Finished => now,
        };
        let base = base.with().subsec_nanosecond(0).build().ok()?;
        let next = (self.steps.iter()).try_fold(base, |time, step| step.apply(time))?;
        let is_offset = |step: &Step| matches!(step, Step::Seconds(_) | Step::Months(_));
        let step = next.duration_since(base);
        let catches_up = self.is_scheduled()
            && self.steps.iter().all(is_offset)
            && step.is_positive()
            && step < CATCH_UP_STEP;
        if next > now || !catches_up {
            return Some(next);
        }
        let missed = now.duration_since(next).as_secs() / step.as_secs() + 1;
        Step::Seconds(missed * step.as_secs()).apply(next)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_give_the_next_slot() {
        // A Sunday.
        let now = parse_time("2026-03-01 10:20:30.999").unwrap();
        for (repeat, expected) in [
            ("hourly", "2026-03-01 11:00:00"),
            ("DAILY", "2026-03-02 00:00:00"),
            ("WEEKLY", "2026-03-08 00:00:00"),
            ("FINISHED, +90 SECONDS", "2026-03-01 10:22:00"),
            ("STARTED,+1 minute", "2026-03-01 10:01:00"),
            ("FINISHED, START OF YEAR, WEEKDAY 1", "2026-01-05 00:00:00"),
            ("FINISHED, START OF MONTH, -1 DAY", "2026-02-28 00:00:00"),
            ("SCHEDULED, +1 MONTH", "2026-03-03 00:07:00"),
            ("SCHEDULED, +10 MINUTES", "2026-03-01 10:27:00"),
            ("SCHEDULED, +4 HOURS", "2026-01-31 04:07:00"),
            ("SCHEDULED, +1 HOUR, START OF HOUR", "2026-01-31 01:00:00"),
        ] {
            let rule = Repeat::parse(repeat).unwrap();
            let next = rule.next("2026-01-31 00:07:00", "2026-03-01 10:00:00", now);
            assert_eq!(in_seconds(next.unwrap()), expected, "{repeat}");
        }
    }

    #[test]
    fn malformed_repeats_are_refused() {
        for repeat in [
            "SCHEDULED",
            "FINISHED,",
            "FINISHED, 1 DAY",
            "FINISHED, +1.5 DAYS",
            "FINISHED, +1000 DAYS",
            "FINISHED, +100000000 SECONDS",
            "FINISHED, WEEKDAY 7",
            "NOW, +1 DAY",
        ] {
            assert!(Repeat::parse(repeat).is_none(), "{repeat}");
        }
    }
}
