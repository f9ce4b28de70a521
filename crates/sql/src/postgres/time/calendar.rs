//! The proleptic Gregorian calendar, in days and microseconds from the year 2000, as PostgreSQL counts them.
//!
//! `jiff` ends with the year 9999, and the last instant of that year is already in the next one east of Greenwich.

pub const SECOND: i64 = 1_000_000;
pub const MINUTE: i64 = 60 * SECOND;
pub const HOUR: i64 = 60 * MINUTE;
pub const DAY: i64 = 24 * HOUR;

pub const UNIX_EPOCH: i64 = -10_957 * DAY;
/// The Julian day number of 2000-01-01.
pub const JULIAN_DAY: i64 = 2_451_545;

pub const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
pub const WEEKDAYS: [&str; 7] = [
    "Sunday",
    "Monday",
    "Tuesday",
    "Wednesday",
    "Thursday",
    "Friday",
    "Saturday",
];

/// The days of 400 years, after which the calendar repeats.
const CYCLE: i64 = 146_097;
/// Years that start in March have the leap day last. The cycle's first such year starts this many days into 2000.
const FIRST_MARCH: i64 = 60;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Date {
    pub year: i64,
    pub month: i64,
    pub day: i64,
}

impl Date {
    /// The date, if the calendar has it and its year has at most six digits.
    pub fn new(year: i64, month: i64, day: i64) -> Option<Self> {
        let is_valid = (0..200_000).contains(&year)
            && (1..=12).contains(&month)
            && (1..=days_in_month(year, month)).contains(&day);
        is_valid.then_some(Self { year, month, day })
    }

    pub fn first_of(year: i64, month: i64) -> Self {
        Self {
            year,
            month,
            day: 1,
        }
    }

    /// The date on which a count of microseconds falls.
    pub fn of(micros: i64) -> Self {
        let days = micros.div_euclid(DAY) - FIRST_MARCH;
        let (cycle, day) = (days.div_euclid(CYCLE), days.rem_euclid(CYCLE));
        let year = (day - day / 1460 + day / 36_524 - day / (CYCLE - 1)) / 365;
        let day = day - (365 * year + year / 4 - year / 100);
        let month = (5 * day + 2) / 153;
        Self {
            year: 2000 + 400 * cycle + year + i64::from(month >= 10),
            month: (month + 2) % 12 + 1,
            day: day - (153 * month + 2) / 5 + 1,
        }
    }

    pub fn days(self) -> i64 {
        let year = self.year - 2000 - i64::from(self.month <= 2);
        let (cycle, year) = (year.div_euclid(400), year.rem_euclid(400));
        let day = (153 * ((self.month + 9) % 12) + 2) / 5 + self.day - 1;
        FIRST_MARCH + cycle * CYCLE + 365 * year + year / 4 - year / 100 + day
    }

    pub fn midnight(self) -> i64 {
        self.days() * DAY
    }

    /// Sunday is 0.
    pub fn weekday(self) -> i64 {
        (self.days() + 6).rem_euclid(7)
    }

    /// Monday is 1.
    pub fn iso_weekday(self) -> i64 {
        (self.weekday() + 6) % 7 + 1
    }

    pub fn day_of_year(self) -> i64 {
        self.days() - Self::first_of(self.year, 1).days() + 1
    }

    /// The year and the week of ISO 8601, which are those of the week's Thursday.
    pub fn iso_week(self) -> (i64, i64) {
        let thursday = Self::of(self.midnight() + (4 - self.iso_weekday()) * DAY);
        (thursday.year, (thursday.day_of_year() + 6) / 7)
    }

    /// The same day of another month, or that month's last day.
    pub fn plus_months(self, months: i64) -> Option<Self> {
        let months = self.year * 12 + self.month - 1 + months;
        let (year, month) = (months.div_euclid(12), months.rem_euclid(12) + 1);
        Self::new(year, month, self.day.min(days_in_month(year, month)))
    }

    pub fn write(self, out: &mut Vec<u8>) {
        write_number(self.year, 4, out);
        out.push(b'-');
        write_number(self.month, 2, out);
        out.push(b'-');
        write_number(self.day, 2, out);
    }
}

pub fn days_in_month(year: i64, month: i64) -> i64 {
    match month {
        2 => 28 + i64::from(year % 4 == 0 && (year % 100 != 0 || year % 400 == 0)),
        4 | 6 | 9 | 11 => 30,
        _ => 31,
    }
}

/// Appends the digits of `number` without its sign, with zeros in front up to `width`.
pub fn write_number(number: i64, width: usize, out: &mut Vec<u8>) {
    let mut buffer = itoa::Buffer::new();
    let digits = buffer.format(number.unsigned_abs());
    out.resize(out.len() + width.saturating_sub(digits.len()), b'0');
    out.extend_from_slice(digits.as_bytes());
}

/// Appends a duration without its sign as `HH:MM:SS`, with the decimals that it needs.
pub fn write_clock(micros: i64, out: &mut Vec<u8>) {
    write_number(micros / HOUR, 2, out);
    out.push(b':');
    write_number(micros % HOUR / MINUTE, 2, out);
    out.push(b':');
    write_seconds(micros % MINUTE, 2, out);
}

pub fn write_seconds(micros: i64, width: usize, out: &mut Vec<u8>) {
    write_number(micros / SECOND, width, out);
    if micros % SECOND != 0 {
        out.push(b'.');
        write_number(micros % SECOND, 6, out);
        while out.pop_if(|digit| *digit == b'0').is_some() {}
    }
}

/// Appends an offset from UTC as `+01`, `-03:30` or `+00:53:28`.
pub fn write_offset(micros: i64, out: &mut Vec<u8>) {
    out.push(if micros < 0 { b'-' } else { b'+' });
    write_clock(micros, out);
    for _ in 0..2 {
        if out.ends_with(b":00") {
            out.truncate(out.len() - 3);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_calendar_agrees_with_jiff() {
        let mut expected = jiff::civil::date(1, 1, 1);
        let mut micros = Date::first_of(1, 1).midnight();
        while let Ok(next) = expected.checked_add(jiff::SignedDuration::from_hours(97 * 24)) {
            let (date, week) = (Date::of(micros), expected.iso_week_date());
            let parts = (
                expected.year().into(),
                expected.month().into(),
                expected.day().into(),
            );
            assert_eq!((date.year, date.month, date.day), parts);
            assert_eq!(date.midnight(), micros);
            assert_eq!(date.iso_week(), (week.year().into(), week.week().into()));
            (expected, micros) = (next, micros + 97 * DAY);
        }
        assert_eq!(Date::first_of(1970, 1).midnight(), UNIX_EPOCH);
    }
}
