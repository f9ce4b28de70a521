//! A point in time, as the log records it and as people write it.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use dolerite_platform::clock;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use serde::{Deserialize, Serialize};

/// Microseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub u64);

impl Time {
    pub fn now() -> Self {
        Self(clock::unix_time().as_micros() as u64)
    }

    pub fn age(self) -> Duration {
        Duration::from_micros(Self::now().0.saturating_sub(self.0))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let timestamp = Timestamp::from_microsecond(self.0.cast_signed()).unwrap_or(Timestamp::MAX);
        write!(formatter, "{timestamp:.6}")
    }
}

impl FromStr for Time {
    type Err = String;

    /// Parses RFC 3339. A space may replace the T or precede the offset, and a time without an offset is in UTC.
    fn from_str(text: &str) -> Result<Self, String> {
        let upper = text.trim().to_ascii_uppercase();
        let compact = upper
            .replace(" UTC", "Z")
            .replace(" +", "+")
            .replace(" -", "-");
        let in_utc = |_| Offset::UTC.to_timestamp(compact.parse::<DateTime>()?);
        let timestamp = compact.parse::<Timestamp>().or_else(in_utc).map_err(|_| {
            format!(
                "\"{text:.64}\" is not a time; write it as 2026-03-01 14:30:00, which is UTC, or with \
                 an offset, as 2026-03-01T14:30:00+01:00"
            )
        })?;
        Ok(Self(timestamp.as_microsecond().max(0).cast_unsigned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_as_people_write_it() {
        for text in [
            "2026-03-01T14:30:00Z",
            "2026-03-01t14:30:00.000z",
            " 2026-03-01 14:30:00\n",
            "2026-03-01 14:30",
            "2026-03-01 14:30:00 UTC",
            "2026-03-01 15:30:00+01",
            "2026-03-01T20:00:00+05:30",
            "2026-03-01 09:30:00 -0500",
        ] {
            let time: Time = text.parse().unwrap();
            assert_eq!(time.to_string(), "2026-03-01T14:30:00.000000Z", "{text}");
        }
        for text in [
            "",
            "yesterday",
            "2026-02-30 10:00",
            "2026-03-01 14:30 CET",
            "14:30",
        ] {
            assert!(text.parse::<Time>().is_err(), "{text}");
        }
    }
}
