//! The range of texts in which a column can hold a moment, whatever its spelling.
//!
//! An index sorts a column's raw text. By `Moment::read`, that is a date and a time on the writer's clock, so:
//!
//! 1. Within one date, the bare date comes first, then each time after a space, and then each time after a `T`.
//! 2. Within one of those, texts are in order of time to the minute. What ends a text, such as `Z`, can sort after
//!    the seconds of another.
//! 3. A `timestamptz` may be written on a clock from `WESTMOST` to `EASTMOST`.

use super::calendar::{DAY, Date, write_clock};
use super::moment::{EASTMOST, Moment, WESTMOST};
use super::zone::Zone;
use crate::postgres::Type;

/// Sorts after any text that is read as a moment, and after any continuation of one.
const END: u8 = b'~';
const DATE_LENGTH: usize = "2026-01-31".len();
const MINUTE_LENGTH: usize = "2026-01-31 12:00".len();

/// A text that is not above any spelling of a `kind` from `key` on.
///
/// With a `zone`, `key` is an instant and the column has that zone's local times. `next` is the column's first text
/// from the bound on, if it is known, and can show that the rest of the date has no times after a space.
pub fn lower(key: i64, kind: Type, zone: &Zone, next: Option<&[u8]>) -> Vec<u8> {
    let offset = match kind {
        Type::TimestampTz => WESTMOST,
        _ => nearby_offsets(key, zone).min().unwrap_or(0),
    };
    // More than six decimals can round up to the key.
    let earliest = key.saturating_add(offset).saturating_sub(1);
    if key == Moment::INFINITY.key() {
        return b"I".to_vec();
    } else if earliest < Moment::FIRST - DAY {
        return b"-".to_vec();
    } else if kind == Type::Date {
        return text(earliest.saturating_add(DAY))[..DATE_LENGTH].to_vec();
    }
    let mut text = text(earliest);
    if next.is_some_and(|next| has_t_on_date_of(&text, next)) {
        text[DATE_LENGTH] = b'T';
    }
    text
}

/// A text that is not below any spelling of a `kind` up to `key`.
///
/// `previous` is the column's last text up to the bound, if it is known, and can show that the date has no times
/// after a `T` so far.
pub fn upper(key: i64, kind: Type, zone: &Zone, previous: Option<&[u8]>) -> Vec<u8> {
    let offset = match kind {
        Type::TimestampTz => EASTMOST,
        _ => nearby_offsets(key, zone).max().unwrap_or(0),
    };
    if key == Moment::INFINITY.key() {
        return vec![END];
    } else if key == Moment::MINUS_INFINITY.key() {
        return vec![b'-', END];
    }
    let mut text = text(key.saturating_add(offset));
    text.truncate(if kind == Type::Date {
        DATE_LENGTH
    } else {
        MINUTE_LENGTH
    });
    if kind != Type::Date && previous.is_none_or(|previous| has_t_on_date_of(&text, previous)) {
        text[DATE_LENGTH] = b'T';
    }
    text.push(END);
    text
}

/// Local times near a change of the clocks are not in the order of their instants.
fn nearby_offsets(instant: i64, zone: &Zone) -> impl Iterator<Item = i64> {
    [-2 * DAY, 0, 2 * DAY]
        .into_iter()
        .map(move |shift| zone.offset_at(instant.saturating_add(shift)))
}

fn text(micros: i64) -> Vec<u8> {
    let (micros, mut text) = (
        micros.clamp(Moment::FIRST - DAY, Moment::LAST),
        Vec::with_capacity(32),
    );
    Date::of(micros).write(&mut text);
    text.push(b' ');
    write_clock(micros.rem_euclid(DAY), &mut text);
    text
}

fn has_t_on_date_of(bound: &[u8], stored: &[u8]) -> bool {
    stored.starts_with(&bound[..DATE_LENGTH]) && stored.get(DATE_LENGTH) == Some(&b'T')
}
