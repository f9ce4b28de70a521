//! Time zones by the names that PostgreSQL gives them, and the session's other settings for dates.

use std::borrow::Cow;
use std::cell::RefCell;
use std::hash::{Hash, Hasher};

use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use jiff::{SignedDuration, Timestamp, civil};

use super::calendar::{DAY, HOUR, MINUTE, SECOND, UNIX_EPOCH, write_offset};
use super::interval::Interval;
use super::moment::Moment;
use super::scanner::{MAX_OFFSET, Scanner};
use crate::{Code, Error, Result, Value, excerpt, quote_text};

const LONGEST_NAME: usize = 100;

/// Abbreviations that stand for one offset all year, in minutes east of UTC.
#[rustfmt::skip]
const ABBREVIATIONS: [(&str, i64); 41] = [
    ("UTC", 0), ("Z", 0), ("GMT", 0), ("UT", 0), ("UCT", 0), ("ZULU", 0), ("WET", 0), ("BST", 60),
    ("CET", 60), ("MET", 60), ("CEST", 120), ("MEST", 120), ("EET", 120), ("SAST", 120), ("EEST", 180),
    ("HKT", 480), ("AWST", 480), ("JST", 540), ("KST", 540), ("ACST", 570), ("AEST", 600), ("ACDT", 630),
    ("AEDT", 660), ("NZST", 720), ("NZDT", 780), ("NDT", -150), ("BRT", -180), ("ADT", -180), ("NST", -210),
    ("AST", -240), ("EDT", -240), ("EST", -300), ("CDT", -300), ("CST", -360), ("MDT", -360), ("MST", -420),
    ("PDT", -420), ("PST", -480), ("AKDT", -480), ("AKST", -540), ("HST", -600),
];

/// A time zone. The session's also carries `DateStyle` and `IntervalStyle`, since the same conversions need all three.
#[derive(Clone, Debug)]
pub struct Zone {
    name: Cow<'static, str>,
    offsets: Offsets,
    style: Style,
}

#[derive(Clone, Debug)]
enum Offsets {
    Fixed(i64),
    Changing(TimeZone),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Style {
    /// `03/04/2026` is in April.
    pub day_first: bool,
    /// Intervals are shown as in ISO 8601.
    pub iso_intervals: bool,
}

impl Zone {
    pub const UTC: Self = Self {
        name: Cow::Borrowed("UTC"),
        offsets: Offsets::Fixed(0),
        style: Style {
            day_first: false,
            iso_intervals: false,
        },
    };

    fn new(name: &str, offsets: Offsets) -> Self {
        Self {
            name: name.to_owned().into(),
            offsets,
            style: Style::default(),
        }
    }

    /// The zone that a value of the setting `TimeZone` means: a name, hours east of UTC, or `INTERVAL '+01:00'`.
    pub fn from_setting(value: &str) -> Result<Self> {
        let mut scanner = Scanner::new(value.as_bytes());
        let offset = match scanner.take_text("interval") {
            true => (value.split('\'').nth(1))
                .and_then(|text| Interval::parse(text).ok())
                .filter(|interval| interval.months == 0 && interval.days == 0)
                .map(|interval| interval.micros),
            false => (value.parse().ok())
                .filter(|hours: &f64| hours.is_finite())
                .map(|hours| (hours * HOUR as f64) as i64),
        };
        match offset {
            Some(offset) => Self::fixed(offset),
            None if value.eq_ignore_ascii_case("z") => Some(Self::UTC),
            None => Self::named(value),
        }
        .ok_or_else(|| unknown(value.as_bytes()))
    }

    /// The zone that is `offset` microseconds east of UTC.
    pub(super) fn fixed(offset: i64) -> Option<Self> {
        let offset = (-MAX_OFFSET..=MAX_OFFSET)
            .contains(&offset)
            .then(|| offset / SECOND * SECOND)?;
        let mut text = Vec::new();
        write_offset(offset, &mut text);
        let text = String::from_utf8_lossy(&text);
        let opposite = if offset < 0 { '+' } else { '-' };
        Some(Self::new(
            &format!("<{text}>{opposite}{}", &text[1..]),
            Offsets::Fixed(offset),
        ))
    }

    /// The zone that a timestamp's text or `AT TIME ZONE` names. An abbreviation comes before a zone of that name.
    pub(super) fn from_abbreviation_or_name(name: &str) -> Option<Self> {
        match ABBREVIATIONS
            .iter()
            .find(|known| known.0.eq_ignore_ascii_case(name))
        {
            Some(&(name, minutes)) => Some(Self {
                name: name.into(),
                offsets: Offsets::Fixed(minutes * MINUTE),
                ..Self::UTC
            }),
            None => Self::named(name),
        }
    }

    /// A zone of the IANA database, or one in POSIX's notation, where `UTC+3` is west of Greenwich.
    fn named(name: &str) -> Option<Self> {
        thread_local! {
            /// A function names its zone again for each row, and the database takes a lock that all threads share.
            static LAST: RefCell<Zone> = const { RefCell::new(Zone::UTC) };
        }
        if name.eq_ignore_ascii_case("UTC") {
            return Some(Self::UTC);
        }
        LAST.with_borrow_mut(|last| {
            if !last.name.eq_ignore_ascii_case(name) {
                *last = Self::look_up(name)?;
            }
            Some(last.clone())
        })
    }

    fn look_up(name: &str) -> Option<Self> {
        if name.len() > LONGEST_NAME || name.contains([';', '\0']) {
            return None;
        }
        if let Ok(zone) = TimeZone::get(name) {
            let name = zone.iana_name()?.to_owned();
            let is_fixed = zone.following(Timestamp::MIN).next().is_none();
            return Some(Self::new(
                &name,
                match is_fixed {
                    true => Offsets::Fixed(micros(zone.to_offset(Timestamp::UNIX_EPOCH))),
                    false => Offsets::Changing(zone),
                },
            ));
        }
        let offsets = match posix_offset(name) {
            Some(offset) => Offsets::Fixed(offset),
            None => Offsets::Changing(TimeZone::posix(name).ok()?),
        };
        Some(Self::new(&name.to_ascii_uppercase(), offsets))
    }

    pub fn with_style(self, style: Style) -> Self {
        Self { style, ..self }
    }

    pub(super) fn style(&self) -> Style {
        self.style
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_utc(&self) -> bool {
        matches!(self.offsets, Offsets::Fixed(0))
    }

    /// The literal by which translated SQL passes the zone to a function. Its semicolon also tells a zone such as
    /// `CET` from the abbreviation.
    pub fn to_literal(&self) -> String {
        let day_first = if self.style.day_first { "dmy" } else { "" };
        let intervals = if self.style.iso_intervals { " iso" } else { "" };
        quote_text(&format!("{};{day_first}{intervals}", self.name))
    }

    pub fn from_argument(value: Value<'_>) -> Result<Self> {
        let text = value.as_str().unwrap_or_default();
        let (name, style) = text.split_once(';').unwrap_or((text, ""));
        let zone = Self::named(name).ok_or_else(|| unknown(name.as_bytes()))?;
        Ok(zone.with_style(Style {
            day_first: style.starts_with("dmy"),
            iso_intervals: style.ends_with("iso"),
        }))
    }

    /// The microseconds by which the zone's clocks are ahead of UTC at an instant.
    pub(super) fn offset_at(&self, instant: i64) -> i64 {
        match &self.offsets {
            Offsets::Fixed(offset) => *offset,
            Offsets::Changing(zone) => micros(zone.to_offset(timestamp(instant))),
        }
    }

    /// What `to_char` shows for `TZ`.
    pub(super) fn abbreviation_at(&self, instant: i64) -> String {
        match &self.offsets {
            Offsets::Changing(zone) => zone
                .to_offset_info(timestamp(instant))
                .abbreviation()
                .to_owned(),
            Offsets::Fixed(offset) => match TimeZone::get(&self.name) {
                Ok(zone) => zone
                    .to_offset_info(timestamp(*offset))
                    .abbreviation()
                    .to_owned(),
                Err(_) => {
                    String::from_utf8_lossy(posix_label(&mut Scanner::new(self.name.as_bytes())))
                        .into()
                }
            },
        }
    }

    pub(super) fn to_local(&self, instant: i64) -> i64 {
        instant + self.offset_at(instant)
    }

    /// A time that the clocks skip or show twice is read as the later of its two possible instants.
    pub(super) fn to_instant(&self, local: i64) -> i64 {
        let zone = match &self.offsets {
            Offsets::Fixed(offset) => return local.saturating_sub(*offset),
            Offsets::Changing(zone) => zone,
        };
        let since = SignedDuration::from_secs(within_jiff(local).div_euclid(SECOND));
        let clock = civil::datetime(2000, 1, 1, 0, 0, 0, 0).saturating_add(since);
        local.saturating_sub(micros(match zone.to_ambiguous_timestamp(clock).offset() {
            AmbiguousOffset::Unambiguous { offset }
            | AmbiguousOffset::Gap { before: offset, .. }
            | AmbiguousOffset::Fold { after: offset, .. } => offset,
        }))
    }
}

impl Default for Zone {
    fn default() -> Self {
        Self::UTC
    }
}

impl PartialEq for Zone {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && self.style == other.style
    }
}

impl Eq for Zone {}

impl Hash for Zone {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (&self.name, self.style).hash(hasher);
    }
}

fn micros(offset: Offset) -> i64 {
    i64::from(offset.seconds()) * SECOND
}

/// No zone changes its offset in the last days of 9999, which `jiff` lacks.
fn within_jiff(micros: i64) -> i64 {
    micros.clamp(Moment::FIRST, Moment::LAST - 3 * DAY)
}

fn timestamp(instant: i64) -> Timestamp {
    let seconds = (within_jiff(instant) - UNIX_EPOCH).div_euclid(SECOND);
    Timestamp::from_second(seconds).unwrap_or_default()
}

fn posix_label<'a>(scanner: &mut Scanner<'a>) -> &'a [u8] {
    if !scanner.take(b'<') {
        return scanner.letters();
    }
    let label = scanner.take_while(|&byte| byte != b'>');
    scanner.take(b'>');
    label
}

/// The offset of a POSIX zone without daylight saving. PostgreSQL allows labels that `jiff` does not, or none.
fn posix_offset(name: &str) -> Option<i64> {
    let mut scanner = Scanner::new(name.as_bytes());
    posix_label(&mut scanner);
    let west = scanner.sign().unwrap_or(1);
    let hours = scanner.number()?;
    let offset = match scanner.is_done() {
        true => hours.checked_mul(HOUR)?,
        false => scanner.clock_after(hours)?.duration()?,
    };
    let is_valid = scanner.is_done() && offset <= MAX_OFFSET && !name.contains('.');
    is_valid.then_some(-west * offset)
}

pub fn unknown(name: &[u8]) -> Error {
    Error::new(
        Code::InvalidArgument,
        format!("time zone {} not recognized", excerpt(name)),
    )
    .with_hint("Use a name such as Europe/Paris or UTC.")
}
