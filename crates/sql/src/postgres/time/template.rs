//! The templates of `to_char`, `to_date` and `to_timestamp`, such as `YYYY-MM-DD HH24:MI`.

use super::calendar::{
    DAY, Date, HOUR, JULIAN_DAY, MINUTE, MONTHS, SECOND, WEEKDAYS, write_number, write_offset,
};
use super::input::overflow;
use super::moment::Moment;
use super::scanner::{Clock, Scanner, number};
use super::value::Temporal;
use super::zone::Zone;
use crate::postgres::Type;
use crate::{Code, Error, Result, excerpt};

const LONGEST: usize = 10_000;

/// All of PostgreSQL's patterns, with each before those that it starts with. One that is not implemented is listed
/// too, so that it is refused and not copied as text.
#[rustfmt::skip]
const PATTERNS: [&str; 55] = [
    "A.D.", "A.M.", "AD", "AM", "B.C.", "BC", "CC", "DAY", "DDD", "DD", "DY", "D", "FF1", "FF2", "FF3", "FF4",
    "FF5", "FF6", "FX", "HH24", "HH12", "HH", "IDDD", "ID", "IW", "IYYY", "IYY", "IY", "I", "J", "MI", "MM",
    "MONTH", "MON", "MS", "OF", "P.M.", "PM", "Q", "RM", "SSSSS", "SSSS", "SS", "TZH", "TZM", "TZ", "US", "WW",
    "W", "Y,YYY", "YYYY", "YYY", "YY", "Y", "SP",
];

enum Item<'a> {
    Text(u8),
    Pattern(Pattern<'a>),
}

struct Pattern<'a> {
    name: &'static str,
    /// As the template has it. Its case is that of a name in the result.
    written: &'a [u8],
    /// `FM` came before it.
    is_unpadded: bool,
    /// `th` or `TH`, if it came after.
    ordinal: Option<&'a [u8]>,
}

fn items(template: &[u8]) -> Result<Vec<Item<'_>>> {
    if template.len() > LONGEST {
        return Err(Error::new(
            Code::TooBig,
            format!("a template can have {LONGEST} bytes"),
        ));
    }
    let (mut items, mut rest, mut is_quoted) = (Vec::new(), template, false);
    while let [first, after @ ..] = rest {
        match (first, after) {
            (b'\\', [escaped, after @ ..]) if is_quoted || *escaped == b'"' => {
                items.push(Item::Text(*escaped));
                rest = after;
            }
            (b'"', _) => (is_quoted, rest) = (!is_quoted, after),
            _ => {
                let is_unpadded = !is_quoted && take(&mut rest, &["FM", "fm"]).is_some();
                // Names are only ever English, so a translated one differs only in having no padding.
                let is_translated =
                    !is_quoted && !is_unpadded && take(&mut rest, &["TM", "tm"]).is_some();
                match (!is_quoted).then(|| pattern(&mut rest)).flatten() {
                    Some((name, written)) => items.push(Item::Pattern(Pattern {
                        name,
                        written,
                        is_unpadded: is_unpadded
                            || (is_translated && matches!(name, "DAY" | "MONTH")),
                        ordinal: take(&mut rest, &["TH", "th"]),
                    })),
                    None if is_unpadded || is_translated => {}
                    None => items.extend(rest.split_off_first().map(|&byte| Item::Text(byte))),
                }
            }
        }
    }
    Ok(items)
}

fn take<'a>(rest: &mut &'a [u8], choices: &[&str]) -> Option<&'a [u8]> {
    let found = choices
        .iter()
        .find(|choice| rest.starts_with(choice.as_bytes()))?;
    rest.split_off(..found.len())
}

/// A pattern is all in upper case or all in lower case, except that a name may have a capital.
fn pattern<'a>(rest: &mut &'a [u8]) -> Option<(&'static str, &'a [u8])> {
    let name = PATTERNS.into_iter().find(|name| {
        rest.get(..name.len()).is_some_and(|written| {
            let skipped = usize::from(matches!(*name, "DAY" | "DY" | "MONTH" | "MON"));
            let is_lower = !written[skipped..].iter().any(u8::is_ascii_uppercase);
            written == name.as_bytes()
                || (is_lower && written.eq_ignore_ascii_case(name.as_bytes()))
        })
    })?;
    Some((name, rest.split_off(..name.len())?))
}

impl Pattern<'_> {
    fn unsupported(&self, place: &str) -> Error {
        Error::unsupported(format!(
            "the pattern {} is not supported {place}",
            excerpt(self.written)
        ))
    }

    fn write_number(&self, value: i64, width: usize, out: &mut Vec<u8>) {
        let is_fraction = matches!(self.name, "MS" | "US" | "TZM") || self.name.starts_with("FF");
        write_number(
            value,
            if self.is_unpadded && !is_fraction {
                1
            } else {
                width
            },
            out,
        );
        if let Some(written) = self.ordinal {
            let suffix = match (value % 100, value % 10) {
                (11..=13, _) => "th",
                (_, 1) => "st",
                (_, 2) => "nd",
                (_, 3) => "rd",
                _ => "th",
            };
            write_in_case_of(written, suffix, out);
        }
    }

    fn write_name(&self, name: &str, out: &mut Vec<u8>) {
        let end = out.len() + "September".len();
        let is_short = matches!(self.name, "DY" | "MON");
        write_in_case_of(self.written, if is_short { &name[..3] } else { name }, out);
        if !is_short && !self.is_unpadded {
            out.resize(end, b' ');
        }
    }

    /// Writes a pattern for a time of day, or for the time of an interval.
    fn write_clock(&self, micros: i64, out: &mut Vec<u8>) -> Option<()> {
        let hours = micros / HOUR;
        let (value, width) = match self.name {
            "HH24" => (hours, 2),
            "HH" | "HH12" => ((hours + 11) % 12 + 1, 2),
            "MI" => (micros % HOUR / MINUTE, 2),
            "SS" => (micros % MINUTE / SECOND, 2),
            "SSSS" | "SSSSS" => (micros / SECOND, 1),
            "MS" => (micros % SECOND / 1000, 3),
            "US" => (micros % SECOND, 6),
            "AM" | "PM" | "A.M." | "P.M." => {
                let half = if hours % 24 < 12 { "A" } else { "P" };
                write_in_case_of(self.written, &format!("{half}{}", &self.name[1..]), out);
                return Some(());
            }
            name => {
                let digits: u32 = name.strip_prefix("FF")?.parse().ok()?;
                (micros % SECOND / 10_i64.pow(6 - digits), digits as usize)
            }
        };
        self.write_number(value, width, out);
        Some(())
    }

    fn write_date(&self, date: Date, out: &mut Vec<u8>) -> Option<()> {
        let last_digits = |year: i64| (year % 10_i64.pow(self.name.len() as u32), self.name.len());
        let (value, width) = match self.name {
            "YYYY" => (date.year, 4),
            "YYY" | "YY" | "Y" => last_digits(date.year),
            "IYYY" => (date.iso_week().0, 4),
            "IYY" | "IY" | "I" => last_digits(date.iso_week().0),
            "CC" => ((date.year + 99) / 100, 2),
            "Q" => ((date.month + 2) / 3, 1),
            "MM" => (date.month, 2),
            "WW" => ((date.day_of_year() + 6) / 7, 2),
            "W" => ((date.day + 6) / 7, 1),
            "IW" => (date.iso_week().1, 2),
            "DDD" => (date.day_of_year(), 3),
            "DD" => (date.day, 2),
            "D" => (date.weekday() + 1, 1),
            "ID" => (date.iso_weekday(), 1),
            "J" => (date.days() + JULIAN_DAY, 1),
            name => {
                match name {
                    "MONTH" | "MON" => self.write_name(MONTHS[date.month as usize - 1], out),
                    "DAY" | "DY" => self.write_name(WEEKDAYS[date.weekday() as usize], out),
                    "AD" | "BC" => write_in_case_of(self.written, "AD", out),
                    _ => return None,
                }
                return Some(());
            }
        };
        self.write_number(value, width, out);
        Some(())
    }

    fn write_zone(&self, zone: Option<&Zone>, instant: i64, out: &mut Vec<u8>) -> Option<()> {
        let offset = zone.map_or(0, |zone| zone.offset_at(instant)) / MINUTE * MINUTE;
        match self.name {
            "TZ" => write_in_case_of(
                self.written,
                &zone.map_or_else(String::new, |zone| zone.abbreviation_at(instant)),
                out,
            ),
            "OF" if !self.is_unpadded => write_offset(offset, out),
            "TZH" => {
                out.push(if offset < 0 { b'-' } else { b'+' });
                write_number(offset / HOUR, 2, out);
            }
            "TZM" => write_number(offset % HOUR / MINUTE, 2, out),
            _ => return None,
        }
        Some(())
    }

    fn write(&self, value: Temporal, zone: &Zone, out: &mut Vec<u8>) -> Option<()> {
        match value {
            Temporal::Moment(moment, kind) => {
                let zone = (kind == Type::TimestampTz).then_some(zone);
                let local = zone.map_or(moment.key(), |zone| zone.to_local(moment.key()));
                let date = Some(Date::of(local)).filter(|date| date.year > 0)?;
                (self.write_date(date, out))
                    .or_else(|| self.write_clock(local.rem_euclid(DAY), out))
                    .or_else(|| self.write_zone(zone, moment.key(), out))
            }
            Temporal::Time(micros) => self.write_clock(micros, out),
            Temporal::Interval(interval) if interval.counts().iter().any(|&count| count < 0) => {
                None
            }
            Temporal::Interval(interval) => {
                let (value, width) = match self.name {
                    "YYYY" => (interval.months / 12, 4),
                    "MM" => (interval.months % 12, 2),
                    "DD" => (interval.days, 2),
                    _ => return self.write_clock(interval.micros, out),
                };
                self.write_number(value.into(), width, out);
                Some(())
            }
        }
    }
}

/// A pattern with only a capital leaves `text` as it is.
fn write_in_case_of(written: &[u8], text: &str, out: &mut Vec<u8>) {
    out.extend(text.bytes().map(|byte| match written {
        [b'a'..=b'z', ..] => byte.to_ascii_lowercase(),
        [_, b'a'..=b'z', ..] => byte,
        _ => byte.to_ascii_uppercase(),
    }));
}

/// An infinite value and an empty template give no text.
pub fn format(value: Temporal, template: &[u8], zone: &Zone) -> Result<Option<Vec<u8>>> {
    if template.is_empty()
        || matches!(value, Temporal::Moment(moment, _) if moment.finite().is_none())
    {
        return Ok(None);
    }
    let mut out = Vec::new();
    for item in items(template)? {
        match item {
            Item::Text(byte) => out.push(byte),
            Item::Pattern(pattern) => (pattern.write(value, zone, &mut out))
                .ok_or_else(|| pattern.unsupported(&format!("for this {}", value.kind())))?,
        }
    }
    Ok(Some(out))
}

/// The format with which SQLite's `strftime` writes the same, if there is one.
pub fn to_strftime(template: &str) -> Option<String> {
    let mut format = Vec::new();
    for item in items(template.as_bytes()).ok()? {
        match item {
            Item::Text(b'%') => format.extend(b"%%"),
            Item::Text(byte) => format.push(byte),
            Item::Pattern(pattern) if pattern.is_unpadded || pattern.ordinal.is_some() => {
                return None;
            }
            Item::Pattern(pattern) => format.extend(match pattern.name {
                "YYYY" => b"%Y",
                "MM" => b"%m",
                "DDD" => b"%j",
                "DD" => b"%d",
                "HH24" => b"%H",
                "MI" => b"%M",
                "SS" => b"%S",
                _ => return None,
            }),
        }
    }
    String::from_utf8(format)
        .ok()
        .filter(|format| !format.is_empty())
}

/// What the patterns have read. Those that a template lacks keep their first value.
#[derive(Default)]
struct Parsed {
    year: Option<i64>,
    month: Option<i64>,
    day: Option<i64>,
    hours: Option<i64>,
    minutes: Option<i64>,
    seconds: Option<i64>,
    micros: Option<i64>,
    /// 0 before noon and 12 after.
    half: Option<i64>,
    has_twelve_hours: bool,
}

/// Reads `text` by a template. PostgreSQL skips over much that does not match; here that is an error.
pub fn parse(text: &[u8], template: &[u8], kind: Type, zone: &Zone) -> Result<Moment> {
    let mismatch = || {
        let message = format!(
            "{} does not match the template {}",
            excerpt(text),
            excerpt(template)
        );
        Error::new(Code::InvalidDatetime, message)
    };
    let (mut scanner, mut parsed, items) =
        (Scanner::new(text), Parsed::default(), items(template)?);
    for (index, item) in items.iter().enumerate() {
        match item {
            _ if scanner.is_done() => break,
            Item::Text(byte) if byte.is_ascii_alphanumeric() || !byte.is_ascii() => {
                scanner.take(*byte).then_some(()).ok_or_else(mismatch)?;
            }
            Item::Text(_) => drop(scanner.take_any(b" -/.,:_")),
            Item::Pattern(pattern) => {
                let is_last = !matches!(items.get(index + 1), Some(Item::Pattern(_)));
                scanner.skip_spaces();
                parsed
                    .read(pattern, is_last, &mut scanner)?
                    .ok_or_else(mismatch)?;
            }
        }
    }
    let local = parsed
        .local(kind)
        .ok_or_else(|| overflow(&String::from_utf8_lossy(text)))?;
    Moment::new(if kind == Type::Date {
        local
    } else {
        zone.to_instant(local)
    })
}

impl Parsed {
    /// A number ends with its digits if it `is_last` before a separator, and otherwise has its pattern's width.
    fn read(
        &mut self,
        pattern: &Pattern<'_>,
        is_last: bool,
        scanner: &mut Scanner<'_>,
    ) -> Result<Option<()>> {
        let mut digits = |width| match is_last || pattern.is_unpadded {
            true => Some(scanner.digits()).and_then(|digits| Some((number(digits)?, digits.len()))),
            false => scanner.fixed(width).map(|value| (value, width)),
        };
        let mut whole = |width| {
            digits(width)
                .map(|found| found.0)
                .filter(|&value| value < 100_000)
        };
        self.has_twelve_hours |= matches!(pattern.name, "HH" | "HH12" | "AM" | "PM");
        let (field, value) = match pattern.name {
            _ if pattern.ordinal.is_some() => return Err(pattern.unsupported("with TH in input")),
            "YYYY" => (&mut self.year, whole(4)),
            "YY" => {
                let year = digits(2).filter(|found| found.1 <= 2).map(|found| found.0);
                (
                    &mut self.year,
                    year.map(|year| year + if year < 70 { 2000 } else { 1900 }),
                )
            }
            "MM" => (&mut self.month, whole(2)),
            "DD" => (&mut self.day, whole(2)),
            "HH24" | "HH12" | "HH" => (&mut self.hours, whole(2)),
            "MI" => (&mut self.minutes, whole(2)),
            "SS" => (&mut self.seconds, whole(2).filter(|&seconds| seconds < 60)),
            "MS" | "US" => {
                let width = if pattern.name == "MS" { 3 } else { 6 };
                let found = digits(width).filter(|found| found.1 <= width);
                (
                    &mut self.micros,
                    found.map(|(value, width)| value * 10_i64.pow(6 - width as u32)),
                )
            }
            "MONTH" | "MON" => {
                let is_next = |name: &&str| {
                    scanner.take_text(if pattern.name == "MON" {
                        &name[..3]
                    } else {
                        name
                    })
                };
                (
                    &mut self.month,
                    MONTHS
                        .iter()
                        .position(is_next)
                        .map(|index| index as i64 + 1),
                )
            }
            "AM" | "PM" => {
                let half = ["AM", "PM"].iter().position(|name| scanner.take_text(name));
                (&mut self.half, half.map(|half| 12 * half as i64))
            }
            _ => return Err(pattern.unsupported("in input")),
        };
        Ok(value
            .filter(|&value| field.replace(value).is_none())
            .map(drop))
    }

    fn local(&self, kind: Type) -> Option<i64> {
        let date = Date::new(self.year?, self.month.unwrap_or(1), self.day.unwrap_or(1))?;
        let hours = match self.hours.unwrap_or(0) {
            hours @ 1..=12 if self.has_twelve_hours => hours % 12 + self.half.unwrap_or(0),
            hours @ 0..24 if !self.has_twelve_hours => hours,
            _ => return None,
        };
        let clock = Clock {
            hours,
            minutes: self.minutes.unwrap_or(0),
            micros: self.seconds.unwrap_or(0) * SECOND + self.micros.unwrap_or(0),
            has_seconds: true,
        };
        let time = clock.time_of_day()?;
        Some(date.midnight() + if kind == Type::Date { 0 } else { time })
    }
}
