//! Reads an interval in PostgreSQL's style (`1 day 2 hours ago`), SQL's (`1-2 3 4:05:06`) or ISO 8601's (`P1DT2H`).

use super::calendar::DAY;
use super::input::invalid;
use super::interval::{Interval, MONTH_DAYS, out_of_range};
use super::scanner::{Clock, Scanner, number};
use super::unit::{Length, Unit};
use crate::postgres::Type;
use crate::{Code, Error, Result};

const LONGEST: usize = 256;

/// The fields that follow a literal, as in `INTERVAL '1 2' DAY TO HOUR`. One field is both the first and the last.
type Qualifier = (Unit, Unit);

/// A number whose whole part and fraction both have its sign.
#[derive(Clone, Copy)]
struct Amount {
    whole: i64,
    fraction: f64,
}

#[derive(Default)]
struct Sum {
    months: i128,
    days: i128,
    micros: i128,
    /// A bit for each unit that has been given, since none may come twice.
    seen: u16,
}

pub fn parse(text: &str, qualifier: Option<Qualifier>) -> Result<Interval> {
    let (mut scanner, mut sum) = (Scanner::new(text.as_bytes()), Sum::default());
    let read = match scanner.take(b'P') {
        _ if text.len() > LONGEST => None,
        true => sum.read_iso(scanner),
        false => sum.read_words(scanner, qualifier),
    };
    if read.is_none() || sum.seen == 0 {
        return Err(invalid(text, Type::Interval));
    }
    let interval = Interval::new(sum.months, sum.days, sum.micros)?;
    match qualifier {
        Some((_, last)) if last != Unit::Second => {
            interval.truncated(last).ok_or_else(out_of_range)
        }
        _ => Ok(interval),
    }
}

/// The text of the interval that a literal with fields means, such as `INTERVAL '1:30' HOUR TO MINUTE`.
pub fn with_fields(text: &str, first: &str, last: &str) -> Result<String> {
    let fields = Unit::from_name(first.as_bytes()).zip(Unit::from_name(last.as_bytes()));
    let fields = fields.filter(|(first, last)| first >= last);
    let fields =
        fields.ok_or_else(|| Error::new(Code::Syntax, "invalid fields for an interval"))?;
    let mut plain = Vec::new();
    parse(text, Some(fields))?.write(&mut plain);
    Ok(String::from_utf8_lossy(&plain).into_owned())
}

impl Sum {
    fn read_words(&mut self, mut scanner: Scanner<'_>, qualifier: Option<Qualifier>) -> Option<()> {
        scanner.skip_spaces();
        scanner.take(b'@');
        let skip = |scanner: &mut Scanner<'_>| {
            scanner.take_while(|&byte| byte.is_ascii_whitespace() || byte == b',');
        };
        // A number without a unit, which is days if hours follow it.
        let mut bare = None;
        loop {
            skip(&mut scanner);
            let is_ago = bare.is_none() && scanner.take_text("ago");
            if is_ago || scanner.is_done() {
                if let Some(amount) = bare {
                    self.add(amount, qualifier.map_or(Unit::Second, |fields| fields.1))?;
                }
                if is_ago {
                    (self.months, self.days, self.micros) =
                        (-self.months, -self.days, -self.micros);
                }
                scanner.skip_spaces();
                return scanner.is_done().then_some(());
            }
            let sign = scanner.sign().unwrap_or(1);
            scanner.skip_spaces();
            let mut ahead = scanner;
            match (ahead.number(), ahead.peek()) {
                (Some(first), Some(b':')) => {
                    let mut clock = ahead.clock_after(first)?;
                    if qualifier == Some((Unit::Minute, Unit::Second)) && !clock.has_seconds {
                        let micros = clock.minutes.checked_mul(1_000_000)?;
                        clock = Clock {
                            hours: 0,
                            minutes: clock.hours,
                            micros,
                            ..clock
                        };
                    }
                    self.add_days(bare.take())?;
                    self.add_clock(sign, clock)?;
                    scanner = ahead;
                }
                (Some(years), Some(b'-')) if bare.is_none() => {
                    ahead.take(b'-');
                    let months = ahead.number().filter(|&months| months < 12)?;
                    let whole = sign * years.checked_mul(12)?.checked_add(months)?;
                    self.add(
                        Amount {
                            whole,
                            fraction: 0.0,
                        },
                        Unit::Month,
                    )?;
                    scanner = ahead;
                }
                _ => {
                    let amount = amount(&mut scanner, sign)?;
                    self.read_unit(amount, &mut scanner, &mut bare, qualifier)?;
                    continue;
                }
            }
            scanner
                .peek()
                .is_none_or(|next| next.is_ascii_whitespace())
                .then_some(())?;
        }
    }

    fn read_unit(
        &mut self,
        amount: Amount,
        scanner: &mut Scanner<'_>,
        bare: &mut Option<Amount>,
        qualifier: Option<Qualifier>,
    ) -> Option<()> {
        let mut ahead = *scanner;
        ahead.skip_spaces();
        let Some(unit) = Unit::from_name(ahead.letters()) else {
            scanner
                .peek()
                .is_none_or(|next| next.is_ascii_whitespace())
                .then_some(())?;
            let days = bare.replace(amount);
            (days.is_none() || matches!(qualifier, Some((_, Unit::Hour)))).then_some(())?;
            return self.add_days(days);
        };
        *scanner = ahead;
        let is_apart = !matches!(scanner.peek(), Some(b'-' | b'+' | b'.'));
        (is_apart && unit != Unit::Quarter && bare.is_none()).then(|| self.add(amount, unit))?
    }

    fn read_iso(&mut self, mut scanner: Scanner<'_>) -> Option<()> {
        let mut is_time = false;
        while !scanner.is_done() {
            if !is_time && scanner.take(b'T') {
                is_time = true;
            }
            let sign = if scanner.take(b'-') { -1 } else { 1 };
            let start = scanner.rest();
            let mut first = amount(&mut scanner, sign)?;
            // PostgreSQL reads this style's numbers as reals, whose rounding decides if 0.8 months are 24 days.
            let written = str::from_utf8(&start[..start.len() - scanner.rest().len()]).ok()?;
            first.fraction = sign as f64 * written.parse::<f64>().ok()? - first.whole as f64;
            let unit = match (scanner.take_any(b"YMWDHS-:")?, is_time) {
                (b'Y', false) => Unit::Year,
                (b'M', false) => Unit::Month,
                (b'W', false) => Unit::Week,
                (b'D', false) => Unit::Day,
                (b'H', true) => Unit::Hour,
                (b'M', true) => Unit::Minute,
                (b'S', true) => Unit::Second,
                // The alternative format, `P0001-02-03T04:05:06`.
                (mark @ b'-', false) | (mark @ b':', true) => {
                    let units = match is_time {
                        true => [Unit::Hour, Unit::Minute, Unit::Second],
                        false => [Unit::Year, Unit::Month, Unit::Day],
                    };
                    self.add(first, units[0])?;
                    self.add(amount(&mut scanner, 1)?, units[1])?;
                    self.add(
                        scanner.take(mark).then(|| amount(&mut scanner, 1))??,
                        units[2],
                    )?;
                    matches!(scanner.peek(), None | Some(b'T')).then_some(())?;
                    continue;
                }
                _ => return None,
            };
            self.add(first, unit)?;
        }
        Some(())
    }

    fn mark(&mut self, units: std::ops::RangeInclusive<Unit>) -> Option<()> {
        let bits = (2 << *units.end() as u16) - (1 << *units.start() as u16);
        (self.seen & bits == 0).then(|| self.seen |= bits)
    }

    fn add_days(&mut self, days: Option<Amount>) -> Option<()> {
        days.map_or(Some(()), |days| self.add(days, Unit::Day))
    }

    fn add_clock(&mut self, sign: i64, clock: Clock) -> Option<()> {
        self.micros += i128::from(sign * clock.duration()?);
        self.mark(Unit::Microsecond..=Unit::Hour)
    }

    /// A fraction of a year is rounded to months. Other fractions run down to microseconds.
    fn add(&mut self, Amount { whole, fraction }: Amount, unit: Unit) -> Option<()> {
        let whole = i128::from(whole);
        match unit.length() {
            Length::Micros(length) => {
                self.micros += whole * i128::from(length);
                self.add_micros(fraction * length as f64);
            }
            Length::Days(length) => {
                self.days += whole * i128::from(length);
                self.add_fractional_days(fraction * length as f64);
            }
            Length::Months(1) => {
                self.months += whole;
                self.add_fractional_days(fraction * MONTH_DAYS as f64);
            }
            Length::Months(length) => {
                self.months += whole * i128::from(length);
                self.months += (fraction * (length / 12) as f64 * 12.0).round_ties_even() as i128;
            }
        }
        match unit {
            Unit::Second if fraction != 0.0 => self.mark(Unit::Microsecond..=unit),
            _ => self.mark(unit..=unit),
        }
    }

    fn add_fractional_days(&mut self, days: f64) {
        self.days += days as i128;
        self.add_micros(days.fract() * DAY as f64);
    }

    fn add_micros(&mut self, micros: f64) {
        self.micros += micros as i128 + micros.fract().round_ties_even() as i128;
    }
}

fn amount(scanner: &mut Scanner<'_>, sign: i64) -> Option<Amount> {
    let whole = match (scanner.digits(), scanner.rest()) {
        ([], [b'.', b'0'..=b'9', ..]) => 0,
        (digits, _) => number(digits)?,
    };
    Some(Amount {
        whole: sign * whole,
        fraction: sign as f64 * scanner.fraction(),
    })
}
