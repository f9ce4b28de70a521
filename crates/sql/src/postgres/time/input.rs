//! Reads dates and times as people and drivers write them.
//!
//! PostgreSQL guesses at the meaning of almost any list of numbers. This reads the usual forms, and refuses the rest.

use super::calendar::{Date, MONTHS, SECOND, UNIX_EPOCH, WEEKDAYS};
use super::moment::{Moment, out_of_range};
use super::scanner::{Clock, Scanner, number};
use super::zone::{self, Zone};
use crate::postgres::Type;
use crate::{Code, Error, Result, excerpt};

const LONGEST: usize = 200;

/// A number or a month's name in a date.
#[derive(Clone, Copy)]
enum Part {
    Number { value: i64, width: usize },
    Month(i64),
}

/// What a text says, before any of it is checked against the calendar.
#[derive(Default)]
struct Fields {
    date: Vec<Part>,
    clock: Option<Clock>,
    is_afternoon: Option<bool>,
    zone: Option<Zone>,
    has_weekday: bool,
    is_bc: bool,
}

/// A `timestamptz` without a zone of its own is in the session's. The other types ignore what they have no room for,
/// since drivers spell every date with a time and an offset.
pub fn moment(text: &str, kind: Type, session: &Zone) -> Result<Moment> {
    let trimmed = text.trim_ascii().as_bytes();
    if (kind != Type::TimestampTz || session.is_utc())
        && let Some(moment) = Moment::read(trimmed, kind)
    {
        return Ok(moment);
    } else if let Some(infinite) = Moment::infinite(trimmed) {
        return Ok(infinite);
    } else if trimmed.eq_ignore_ascii_case(b"+infinity") {
        return Ok(Moment::INFINITY);
    } else if trimmed.eq_ignore_ascii_case(b"epoch") {
        return Moment::new(UNIX_EPOCH);
    }
    let fields = Fields::read(text, kind)?;
    let (year, month, day) = fields.date(session).ok_or_else(|| invalid(text, kind))?;
    let date = Date::new(year, month, day).filter(|_| year > 0);
    let (date, time) = date.zip(fields.time()).ok_or_else(|| overflow(text))?;
    Moment::new(match kind {
        _ if fields.is_bc => return Err(out_of_range()),
        Type::Date => date.midnight(),
        Type::Timestamp => date.midnight() + time,
        _ => fields
            .zone
            .as_ref()
            .unwrap_or(session)
            .to_instant(date.midnight() + time),
    })
}

/// The microseconds since midnight.
pub fn time(text: &str) -> Result<i64> {
    let fields = Fields::read(text, Type::Time)?;
    let has_valid_date = || {
        let date = fields.date(&Zone::UTC);
        date.is_some_and(|(year, month, day)| Date::new(year, month, day).is_some())
    };
    if fields.clock.is_none() || !(fields.date.is_empty() || has_valid_date()) {
        return Err(invalid(text, Type::Time));
    }
    fields.time().ok_or_else(|| overflow(text))
}

impl Fields {
    fn read(text: &str, kind: Type) -> Result<Self> {
        let (mut fields, mut scanner) = (Self::default(), Scanner::new(text.as_bytes()));
        loop {
            scanner.take_while(|&byte| byte.is_ascii_whitespace() || byte == b',');
            let start = scanner;
            let read = match scanner.peek() {
                None => return Ok(fields),
                _ if text.len() > LONGEST => None,
                Some(b'0'..=b'9') => fields.read_number(&mut scanner, kind),
                Some(b'+' | b'-') => (scanner.offset().and_then(Zone::fixed))
                    .and_then(|zone| set(&mut fields.zone, zone)),
                Some(_) => fields.read_word(&mut scanner),
            };
            if read.is_none() {
                let word = { start }.take_while(|byte| !byte.is_ascii_whitespace());
                let is_zone = fields.clock.is_some() && word.contains(&b'/');
                return Err(if is_zone {
                    zone::unknown(word)
                } else {
                    invalid(text, kind)
                });
            }
        }
    }

    fn read_number(&mut self, scanner: &mut Scanner<'_>, kind: Type) -> Option<()> {
        let digits = scanner.digits();
        let (value, width) = (number(digits)?, digits.len());
        let wants_clock = self.date.len() == 3 || kind == Type::Time;
        match (scanner.peek(), width) {
            (Some(b':'), _) => set(&mut self.clock, scanner.clock_after(value)?),
            (next, 4 | 6) if wants_clock && (next != Some(b'-') || !self.date.is_empty()) => {
                let value = if width == 4 { value * 100 } else { value };
                let fraction = if width == 6 { scanner.micros() } else { 0 };
                set(
                    &mut self.clock,
                    Clock {
                        hours: value / 10_000,
                        minutes: value / 100 % 100,
                        micros: value % 100 * SECOND + fraction,
                        has_seconds: true,
                    },
                )
            }
            (_, 8) if self.date.is_empty() => {
                let parts = [
                    (value / 10_000, 4),
                    (value / 100 % 100, 2),
                    (value % 100, 2),
                ];
                self.date
                    .extend(parts.map(|(value, width)| Part::Number { value, width }));
                Some(())
            }
            _ => self.read_date(Part::Number { value, width }, scanner),
        }
    }

    /// Reads a part that stands alone, or all three if they are joined by `-`, `/` or `.`.
    fn read_date(&mut self, first: Part, scanner: &mut Scanner<'_>) -> Option<()> {
        self.date.push(first);
        if let Some(mark) = scanner.take_any(b"-/.") {
            (self.clock.is_none() && self.zone.is_none() && !self.has_weekday).then_some(())?;
            self.date.push(joined_part(scanner)?);
            self.date
                .push(scanner.take(mark).then(|| joined_part(scanner))??);
            let is_apart = |next: u8| next.is_ascii_whitespace() || b"Tt,+".contains(&next);
            scanner.peek().is_none_or(is_apart).then_some(())?;
        }
        (self.date.len() <= 3).then_some(())
    }

    fn read_word(&mut self, scanner: &mut Scanner<'_>) -> Option<()> {
        let start = *scanner;
        let word = scanner.letters();
        let is = |known: &str| word.eq_ignore_ascii_case(known.as_bytes());
        if let Some(month) = month(word) {
            self.read_date(month, scanner)
        } else if is("t") {
            let has_time = scanner.peek().is_some_and(|next| next.is_ascii_digit());
            (has_time && self.clock.is_none() && matches!(self.date.len(), 0 | 3)).then_some(())
        } else if is("am") || is("pm") {
            self.clock.and(set(&mut self.is_afternoon, is("pm")))
        } else if is("ad") || is("bc") {
            self.is_bc |= is("bc");
            Some(())
        } else if position(&WEEKDAYS, word).is_some() {
            (!std::mem::replace(&mut self.has_weekday, true) && self.date.is_empty()).then_some(())
        } else {
            *scanner = start;
            let name =
                scanner.take_while(|byte| byte.is_ascii_alphanumeric() || b"/_+-:".contains(byte));
            let zone = Zone::from_abbreviation_or_name(str::from_utf8(name).ok()?);
            set(&mut self.zone, zone.filter(|_| !word.is_empty())?)
        }
    }

    /// The year, the month and the day. A year needs three digits, unless it comes last in a date of numbers.
    fn date(&self, session: &Zone) -> Option<(i64, i64, i64)> {
        use Part::{Month, Number};
        let full = |year, width| match year {
            0..70 if width <= 2 => year + 2000,
            _ if width <= 2 => year + 1900,
            _ => year,
        };
        match self.date[..] {
            [
                Number {
                    value: year,
                    width: 3..=5,
                },
                Month(month)
                | Number {
                    value: month,
                    width: 1 | 2,
                },
                Number {
                    value: day,
                    width: 1 | 2,
                },
            ] => Some((year, month, day)),
            [
                Month(month),
                Number {
                    value: day,
                    width: 1 | 2,
                },
                Number {
                    value: year,
                    width: width @ 2..=5,
                },
            ]
            | [
                Number {
                    value: day,
                    width: 1 | 2,
                },
                Month(month),
                Number {
                    value: year,
                    width: width @ 2..=5,
                },
            ] => Some((full(year, width), month, day)),
            [
                Number {
                    value: first,
                    width: 1 | 2,
                },
                Number {
                    value: second,
                    width: 1 | 2,
                },
                Number {
                    value: year,
                    width: width @ (2 | 4),
                },
            ] => Some(match session.style().day_first {
                true => (full(year, width), second, first),
                false => (full(year, width), first, second),
            }),
            _ => None,
        }
    }

    fn time(&self) -> Option<i64> {
        let Some(mut clock) = self.clock else {
            return Some(0);
        };
        if let Some(is_afternoon) = self.is_afternoon {
            clock.hours =
                (clock.hours <= 12).then_some(clock.hours % 12)? + 12 * i64::from(is_afternoon);
        }
        clock.time_of_day()
    }
}

/// Fills a field that must not be given twice.
fn set<T>(field: &mut Option<T>, value: T) -> Option<()> {
    field.replace(value).is_none().then_some(())
}

fn joined_part(scanner: &mut Scanner<'_>) -> Option<Part> {
    match scanner.digits() {
        [] => month(scanner.letters()),
        digits => Some(Part::Number {
            value: number(digits)?,
            width: digits.len(),
        }),
    }
}

fn month(word: &[u8]) -> Option<Part> {
    let word = if word.eq_ignore_ascii_case(b"sept") {
        b"sep"
    } else {
        word
    };
    position(&MONTHS, word).map(|index| Part::Month(index as i64 + 1))
}

/// Finds a name by all of its letters or by the first three.
fn position(names: &[&str], word: &[u8]) -> Option<usize> {
    let is = |name: &str| name.as_bytes().eq_ignore_ascii_case(word);
    names.iter().position(|name| is(name) || is(&name[..3]))
}

pub fn invalid(text: &str, kind: Type) -> Error {
    let example = match kind {
        Type::Date => "2026-01-31",
        Type::Time => "23:59:59.5",
        Type::Timestamp => "2026-01-31 23:59:59.5",
        Type::Interval => "3 days 04:05:06",
        _ => "2026-01-31 23:59:59.5+01:00",
    };
    let message = format!(
        "invalid input syntax for type {kind}: {}",
        excerpt(text.as_bytes())
    );
    Error::new(Code::InvalidDatetime, message).with_hint(format!("Write it like {example}."))
}

pub fn overflow(text: &str) -> Error {
    let message = format!(
        "date/time field value out of range: {}",
        excerpt(text.as_bytes())
    );
    Error::new(Code::DatetimeOverflow, message)
}
