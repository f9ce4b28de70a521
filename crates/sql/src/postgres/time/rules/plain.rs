//! Dates and times in stored definitions, written with the functions of SQLite 3.40.
//!
//! A definition runs without a session, so it computes in UTC. What has no form here is refused by its rule.

use super::operand::{as_type, literal, temporal};
use crate::postgres::Type;
use crate::postgres::emit::{Emitter, Typed};
use crate::postgres::rules::{Comparison, Outcome, Test};
use crate::postgres::time::Zone;
use crate::postgres::time::calendar::SECOND;
use crate::postgres::time::fields::Field;
use crate::postgres::time::interval::Interval;
use crate::postgres::time::template::to_strftime;
use crate::postgres::time::unit::Unit;
use crate::syntax::{Operator, Span};
use crate::{Error, Result, quote_text, tokens};

/// A time from SQLite's clock, which has milliseconds, in the one spelling that this port writes.
fn from_clock(arguments: &str) -> String {
    format!("rtrim(rtrim(strftime('%Y-%m-%d %H:%M:%f', {arguments}), '0'), '.')")
}

/// Whether the definition is a view or a trigger. The others see one row, and are kept as they are where SQLite
/// can read them, since tools compare their text and SQLite matches an index's with a query's.
pub fn is_in_query(emitter: &Emitter<'_>) -> bool {
    let statement = emitter.source(Span {
        start: 0,
        end: emitter.source_length(),
    });
    let mut words = tokens(statement)
        .skip_while(|word| word.is_any(&["CREATE", "OR", "REPLACE", "TEMP", "TEMPORARY"]));
    words
        .next()
        .is_some_and(|word| word.is_any(&["VIEW", "TRIGGER"]))
}

/// To SQLite this is a cast to text. Its first word tells the binder the type of the view's column.
pub fn labelled(emitter: &Emitter<'_>, sql: String, kind: Type) -> String {
    match is_in_query(emitter) {
        true => format!("CAST({sql} AS {kind} text)"),
        false => sql,
    }
}

pub fn replace(emitter: &mut Emitter<'_>, span: Span, sql: String, kind: Type) -> Typed {
    emitter.replace(span, labelled(emitter, sql, kind), kind)
}

pub fn now(emitter: &mut Emitter<'_>, span: Span, kind: Type) -> Typed {
    let is_sqlites = ["current_timestamp", "current_date"]
        .iter()
        .any(|word| emitter.source(span).eq_ignore_ascii_case(word));
    let sql = match kind {
        _ if is_sqlites && !is_in_query(emitter) => return Typed::new(span, kind),
        Type::Date => "date('now')".to_owned(),
        Type::Time => format!("substr({}, 12)", from_clock("'now'")),
        _ => from_clock("'now'"),
    };
    replace(emitter, span, sql, kind)
}

fn is_now(emitter: &Emitter<'_>, value: &Typed) -> bool {
    let (sql, now) = (emitter.sql(value), from_clock("'now'"));
    let bare = |sql: &str| sql.replace(['(', ')'], "").to_ascii_lowercase();
    let forms = [
        labelled(emitter, now.clone(), Type::Timestamp),
        labelled(emitter, now, Type::TimestampTz),
    ];
    bare(&sql) == "current_timestamp" || forms.iter().any(|form| bare(form) == bare(&sql))
}

pub fn round(emitter: &Emitter<'_>, value: &Typed, digits: i64) -> Option<String> {
    match digits {
        _ if !emitter.is_stored() || !is_now(emitter, value) => None,
        0 => Some("datetime('now', '+0.5 seconds')".to_owned()),
        3.. => Some(from_clock("'now'")),
        _ => None,
    }
}

pub fn is_utc(name: &str) -> bool {
    Zone::from_abbreviation_or_name(name).is_some_and(|zone| zone.is_utc())
}

/// Refuses what would give other dates in the definition than in the session that writes it.
fn check_zone(emitter: &Emitter<'_>, value: &Typed) -> Result<()> {
    if emitter.zone().is_utc() || !value.has_columns {
        return Ok(());
    }
    let error = Error::unsupported("a stored definition cannot depend on the session's time zone");
    Err(error
        .with_hint("Add AT TIME ZONE 'UTC' to the value, or SET TIME ZONE 'UTC'.")
        .at(value.span.start))
}

/// The first arguments of SQLite's date functions for a value. Given the value itself, they would round its fraction
/// of a second, move a date by an offset after it, and not know an offset such as `+02`.
fn whole_seconds(emitter: &Emitter<'_>, value: &Typed) -> String {
    let sql = emitter.sql(value);
    let local = format!(
        "substr({sql}, 1, 16), ((substr({sql}, 17, 1) = ':') * substr({sql}, 18, 2)) || ' seconds'"
    );
    // The offset's hours and minutes as one number, such as 530.
    let offset = format!(
        "substr(replace(ltrim(substr({sql}, 17), ':.0123456789 '), ':', '') || '00', 1, 5)"
    );
    match temporal(value) {
        _ if is_now(emitter, value) => "'now'".to_owned(),
        Some(Type::Date) => format!("substr({sql}, 1, 10)"),
        _ if !value.is_stored => format!("substr({sql}, 1, 19)"),
        Some(Type::Timestamp) => local,
        _ => format!("{local}, ({offset} / 100 * 40 - {offset}) || ' minutes'"),
    }
}

/// The fraction of a timestamp's second, as a text that starts with its point or is empty.
fn fraction(emitter: &Emitter<'_>, value: &Typed) -> String {
    let rest = format!("substr({}, 20)", emitter.sql(value));
    match value.is_stored {
        true => format!(
            "rtrim(rtrim(substr(printf('%.6f', ({rest} LIKE '.%') * {rest}), 2), '0'), '.')"
        ),
        false => rest,
    }
}

/// Leaves an infinity as it is. So too a number, which SQLite's functions would misread, and which fails when shown.
fn if_date(emitter: &Emitter<'_>, value: &Typed, sql: String) -> String {
    match value.has_columns || literal(&emitter.sql(value)).is_some() {
        true => format!("iif({0} LIKE '____-%', {sql}, {0})", emitter.operand(value)),
        false => format!("({sql})"),
    }
}

/// A moment as a `kind` in the one spelling, unless it is that already.
pub fn canonical(emitter: &Emitter<'_>, value: &Typed, kind: Type) -> Option<String> {
    let from = temporal(value).filter(|from| from.is_moment())?;
    let whole = whole_seconds(emitter, value);
    let sql = match (from, kind) {
        _ if !value.is_stored && (from == Type::Date) == (kind == Type::Date) => return None,
        (_, Type::Date) => format!("date({whole})"),
        (Type::Date, _) => format!("datetime({whole})"),
        _ => format!("datetime({whole}) || {}", fraction(emitter, value)),
    };
    Some(if_date(emitter, value, sql))
}

pub fn convert(emitter: &mut Emitter<'_>, value: &Typed, from: Type, to: Type) -> Outcome {
    if !from.is_moment() || to == Type::Interval || (from, to) == (Type::Date, Type::Time) {
        return Ok(None);
    } else if from == Type::TimestampTz || to == Type::TimestampTz {
        check_zone(emitter, value)?;
    }
    let sql = canonical(emitter, value, if to == Type::Time { from } else { to });
    Ok(Some(match (sql, to) {
        (sql, Type::Time) => {
            let sql = format!(
                "nullif(substr({}, 12), '')",
                sql.unwrap_or_else(|| emitter.sql(value))
            );
            replace(emitter, value.span, sql, to)
        }
        (Some(sql), _) => replace(emitter, value.span, sql, to),
        (None, _) if is_now(emitter, value) => now(emitter, value.span, to),
        (None, _) if is_in_query(emitter) => replace(emitter, value.span, emitter.sql(value), to),
        (None, _) => Typed::new(value.span, to),
    }))
}

pub fn add_days(emitter: &mut Emitter<'_>, span: Span, date: &Typed, days: &str) -> Typed {
    let sum = format!(
        "date({}, ({days}) || ' days')",
        whole_seconds(emitter, date)
    );
    replace(emitter, span, if_date(emitter, date, sum), Type::Date)
}

pub fn days_between(emitter: &mut Emitter<'_>, span: Span, end: &Typed, start: &Typed) -> Typed {
    let (end, start) = (whole_seconds(emitter, end), whole_seconds(emitter, start));
    emitter.replace(
        span,
        format!("CAST(julianday({end}) - julianday({start}) AS INTEGER)"),
        Type::Int4,
    )
}

/// A moment plus or minus a literal interval of whole seconds.
pub fn shift(
    emitter: &Emitter<'_>,
    value: &Typed,
    kind: Type,
    interval: &Typed,
    is_backwards: bool,
) -> Outcome<String> {
    let text = literal(&emitter.sql(interval)).filter(|_| kind.is_moment());
    let interval = text.and_then(|text| Interval::parse(text.as_value().as_str()?).ok());
    let Some(interval) = interval.filter(|interval| interval.micros % SECOND == 0) else {
        return Ok(None);
    };
    let Interval {
        months,
        days,
        micros,
    } = if is_backwards {
        interval.negated()?
    } else {
        interval
    };
    if kind == Type::TimestampTz && (months, days) != (0, 0) {
        check_zone(emitter, value)?;
    }
    let mut arguments = whole_seconds(emitter, value);
    if months != 0 {
        // SQLite would run on into the next month, where PostgreSQL stops at the last day.
        let last_day = format!(
            "date({arguments}, 'start of month', '{:+} months', '-1 day')",
            i64::from(months) + 1
        );
        arguments = format!(
            "min(date({arguments}, '{months:+} months'), {last_day}) || strftime(' %H:%M:%f', {arguments})"
        );
    }
    for (count, unit) in [(days.into(), "days"), (micros / SECOND, "seconds")] {
        arguments.extend((count != 0).then(|| format!(", '{count:+} {unit}'")));
    }
    Ok(Some(match kind {
        _ if is_now(emitter, value) => from_clock(&arguments),
        Type::Date => if_date(emitter, value, format!("datetime({arguments})")),
        _ => if_date(
            emitter,
            value,
            format!("datetime({arguments}) || {}", fraction(emitter, value)),
        ),
    }))
}

pub fn truncate(emitter: &Emitter<'_>, unit: &Typed, value: &Typed) -> Outcome<String> {
    let unit = unit
        .string()
        .and_then(|name| Unit::from_name(name.as_bytes()));
    let whole = whole_seconds(emitter, value);
    let sql = match unit.filter(|_| temporal(value).is_some_and(Type::is_moment)) {
        Some(Unit::Second) => format!("datetime({whole})"),
        Some(Unit::Minute) => format!("strftime('%Y-%m-%d %H:%M:00', {whole})"),
        Some(Unit::Hour) => format!("strftime('%Y-%m-%d %H:00:00', {whole})"),
        Some(Unit::Day) => format!("datetime({whole}, 'start of day')"),
        Some(Unit::Week) => format!("datetime({whole}, 'start of day', '-6 days', 'weekday 1')"),
        Some(Unit::Month) => format!("datetime({whole}, 'start of month')"),
        Some(Unit::Quarter) => {
            format!(
                "datetime({whole}, 'start of month', -((strftime('%m', {whole}) - 1) % 3) || ' months')"
            )
        }
        Some(Unit::Year) => format!("datetime({whole}, 'start of year')"),
        _ => return Ok(None),
    };
    if temporal(value) != Some(Type::Timestamp) {
        check_zone(emitter, value)?;
    }
    Ok(Some(if_date(emitter, value, sql)))
}

pub fn extract(emitter: &Emitter<'_>, field: Field, value: &Typed) -> Outcome<String> {
    let whole = whole_seconds(emitter, value);
    let number = |letter: char| format!("CAST(strftime('%{letter}', {whole}) AS INTEGER)");
    let sql = match field {
        _ if !temporal(value).is_some_and(Type::is_moment) => return Ok(None),
        Field::Epoch if temporal(value) == Some(Type::Date) => number('s'),
        Field::Epoch => {
            return Ok(Some(format!(
                "({} + ('0' || {}))",
                number('s'),
                fraction(emitter, value)
            )));
        }
        Field::Unit(Unit::Year) => number('Y'),
        Field::Unit(Unit::Quarter) => format!("(({} + 2) / 3)", number('m')),
        Field::Unit(Unit::Month) => number('m'),
        Field::Unit(Unit::Day) => number('d'),
        Field::Unit(Unit::Hour) => number('H'),
        Field::Unit(Unit::Minute) => number('M'),
        Field::Weekday => number('w'),
        Field::IsoWeekday => format!("(({} + 6) % 7 + 1)", number('w')),
        Field::DayOfYear => number('j'),
        _ => return Ok(None),
    };
    if temporal(value) == Some(Type::TimestampTz) {
        check_zone(emitter, value)?;
    }
    Ok(Some(sql))
}

pub fn to_char(emitter: &Emitter<'_>, value: &Typed, template: &Typed) -> Outcome<String> {
    let format = template
        .string()
        .filter(|_| temporal(value).is_some_and(Type::is_moment))
        .and_then(to_strftime);
    if format.is_some() && temporal(value) == Some(Type::TimestampTz) {
        check_zone(emitter, value)?;
    }
    Ok(format.map(|format| {
        format!(
            "strftime({}, {})",
            quote_text(&format),
            whole_seconds(emitter, value)
        )
    }))
}

/// Compares `values` in their one spelling. An index serves a view through a range of whole days around a constant.
pub fn compare(
    emitter: &mut Emitter<'_>,
    comparison: &Comparison,
    values: &[Typed],
    common: Type,
) -> Result<()> {
    if common == Type::Interval {
        return emitter.require_direct(comparison.span.unwrap_or(values[0].span));
    }
    let is_in_query = is_in_query(emitter);
    let range =
        day_range(emitter, comparison, values).filter(|_| is_in_query && common.is_moment());
    let in_reach = if matches!(comparison.test, Test::InQuery(_)) {
        &values[..1]
    } else {
        values
    };
    for value in in_reach {
        if (temporal(value) == Some(Type::Date)) != (common == Type::Date) {
            as_type(emitter, value, common)?;
        } else if let Some(sql) = canonical(emitter, value, common).filter(|_| is_in_query) {
            emitter.edit(value.span, sql);
        }
    }
    if let Some((span, range)) = comparison.span.zip(range) {
        emitter.edit(span, format!("({range} AND {})", emitter.text(span)));
    }
    Ok(())
}

fn day_range(emitter: &Emitter<'_>, comparison: &Comparison, values: &[Typed]) -> Option<String> {
    use Operator::*;
    let (low, high) = match (comparison.test, values) {
        _ if comparison.is_negated || values[0].column().is_none() => return None,
        _ if values[1..].iter().any(|value| value.has_columns) => return None,
        (Test::Operator(Equal), [_, only]) => (Some(only), Some(only)),
        (Test::Operator(Greater | GreaterOrEqual), [_, low]) => (Some(low), None),
        (Test::Operator(Less | LessOrEqual), [_, high]) => (None, Some(high)),
        (Test::Between, [_, low, high]) => (Some(low), Some(high)),
        _ => return None,
    };
    let column = emitter.operand(&values[0]);
    let low = low.map(|low| {
        format!(
            "{column} >= coalesce(date({}, '-2 days'), '')",
            emitter.sql(low)
        )
    });
    let high = high.map(|high| {
        format!(
            "{column} < coalesce(date({}, '+2 days'), '~')",
            emitter.sql(high)
        )
    });
    Some(Vec::from_iter(low.into_iter().chain(high)).join(" AND "))
}
