//! The properties of the parsers of dates, times, intervals, zones and templates.

use dolerite_fuzzkit::{Check, random_of, seeds};

use super::calendar::{DAY, MINUTE};
use super::moment::Moment;
use super::value::Temporal;
use super::{FUNCTIONS, Style, Zone, bounds, from_binary, parse, print, template, to_binary};
use crate::postgres::Type;
use crate::{Body, Value};

const KINDS: [Type; 5] = [
    Type::Date,
    Type::Time,
    Type::Timestamp,
    Type::TimestampTz,
    Type::Interval,
];

/// What is read from a text is read again from what is shown for it, and from its binary form.
pub const TEXTS: Check = Check {
    holds: |input| {
        let Ok(text) = str::from_utf8(input) else {
            return false;
        };
        let mut random = random_of(input);
        let name = ["UTC", "America/St_Johns", "Pacific/Apia", "5.75"][random.usize(..4)];
        let style = Style {
            day_first: random.bool(),
            iso_intervals: random.bool(),
        };
        let zone = Zone::from_setting(name).unwrap().with_style(style);
        KINDS
            .into_iter()
            .filter(|&kind| survives(text, kind, &zone))
            .count()
            > 0
    },
    seeds: || {
        seeds([
            "2026-01-31T12:00:00.1234567+01:00",
            "Sat, 2 Jan 2027 1:05 PM Europe/Paris",
            "20240304T120000Z",
            "03/04/2024 24:00",
            "9999-Dec-30 23:59:59.999999 PST",
            "-infinity",
            "04:05:06.789",
            "@ 1.5 years 2 mons -3 days 4:05:06.5 ago",
            "1-2 3 4:05",
            "P1Y2M3W4.5DT5H6M7.25S",
            "P0001-02-03T04:05:06",
            "178956970 years 2147483647 days 2562047788:00:54",
        ])
    },
};

fn survives(text: &str, kind: Type, zone: &Zone) -> bool {
    let Ok(stored) = parse(text, kind, zone) else {
        return false;
    };
    let (mut shown, mut binary) = (Vec::new(), Vec::new());
    print(stored.as_value(), kind, zone, &mut shown).unwrap();
    let shown = String::from_utf8(shown).unwrap();
    if !shown.ends_with("BC") {
        assert_eq!(parse(&shown, kind, zone).as_ref(), Ok(&stored));
    }
    to_binary(stored.as_value(), kind, &mut binary).unwrap();
    assert_eq!(from_binary(&binary, kind), Some(stored));
    true
}

/// Every spelling that a column can hold lies within the bounds of its value, and of each value on the far side.
pub const SPELLINGS: Check = Check {
    holds: |text| {
        let mut random = random_of(text);
        let berlin = Zone::from_setting("Europe/Berlin").unwrap();
        let mut is_read = false;
        for (kind, zone) in [
            (Type::Date, &Zone::UTC),
            (Type::Date, &berlin),
            (Type::Timestamp, &Zone::UTC),
            (Type::Timestamp, &berlin),
            (Type::TimestampTz, &Zone::UTC),
        ] {
            let Some(moment) = Moment::read(text, kind) else {
                continue;
            };
            let key = moment
                .finite()
                .map_or(moment.key(), |local| zone.to_instant(local));
            for distance in [0, 1, random.i64(0..MINUTE), random.i64(0..2 * DAY)] {
                for neighbour in [None, Some(text)] {
                    assert!(
                        &bounds::lower(key.saturating_sub(distance), kind, zone, neighbour)[..]
                            <= text
                    );
                    assert!(
                        &bounds::upper(key.saturating_add(distance), kind, zone, neighbour)[..]
                            >= text
                    );
                }
            }
            is_read = true;
        }
        is_read
    },
    seeds: || {
        seeds([
            "1996-07-04",
            "1996-07-04 00:00:00.000",
            "2026-03-29T02:30Z",
            "2026-10-25 02:59:59.9999999",
            "2026-01-31T23:59:59.5+14:00",
            "2026-01-31 00:00-12",
            "2026-01-31 00:00:00 +0000 UTC",
            "0001-01-01 00:00",
            "9999-12-31T23:59:59.999999",
            "Infinity",
            "-infinity",
        ])
    },
};

/// The input is a template, and also a zone's name and the arguments of each function, none of which may panic.
pub const ARGUMENTS: Check = Check {
    holds: |input| {
        let mut random = random_of(input);
        let zone = str::from_utf8(input)
            .ok()
            .and_then(|name| Zone::from_setting(name).ok());
        if let Some(zone) = &zone {
            let again = Zone::from_argument(Value::Text(zone.name().as_bytes())).unwrap();
            assert_eq!(again.offset_at(0), zone.offset_at(0));
        }
        let texts = [
            "UTC",
            "Asia/Tehran",
            "0001-01-01",
            "9999-12-31 23:59:59",
            "infinity",
            "24:00",
            "century",
            "epoch",
        ];
        let intervals = [
            "-178956970 years",
            "2147483647 days",
            "-2562047788:00:54",
            "100 years",
        ];
        let integers = [
            0,
            1,
            12,
            i32::MIN.into(),
            i32::MAX.into(),
            i64::MIN + 1,
            i64::MAX - 1,
        ];
        for function in FUNCTIONS
            .iter()
            .filter(|function| function.name != "pg_time_series")
        {
            let argument = |_| match random.u8(..8) {
                0 => Value::Text(input),
                1..3 => Value::Text(random.choice(texts).unwrap().as_bytes()),
                3 => Value::Text(random.choice(intervals).unwrap().as_bytes()),
                4 => Value::Integer(random.choice(integers).unwrap()),
                5 => Value::Real(random.choice([0.1, -1e300, f64::INFINITY]).unwrap()),
                _ => Value::Integer(random.choice(KINDS).unwrap().code()),
            };
            if let Body::Strict(run) | Body::Scalar(run) = function.body {
                drop(run(&Vec::from_iter(
                    (0..function.arity.unwrap()).map(argument),
                )));
            }
        }
        let value =
            Temporal::parse("2026-03-04 05:06:07.089", Type::TimestampTz, &Zone::UTC).unwrap();
        let shown = template::format(value, input, zone.as_ref().unwrap_or(&Zone::UTC));
        if let Ok(Some(shown)) = &shown {
            drop(template::parse(shown, input, Type::TimestampTz, &Zone::UTC));
        }
        shown.is_ok() || zone.is_some()
    },
    seeds: || {
        seeds([
            "YYYY-MM-DD\"T\"HH24:MI:SS.US",
            "FMDay, FMDDth Mon YY HH12 am TZ",
            "YYYYMMDD MS",
            "America/New_York",
            "<+05:30>-05:30",
            "CET-1CEST,M3.5.0,M10.5.0/3",
            "interval '-08:00' hour to minute",
        ])
    },
};
