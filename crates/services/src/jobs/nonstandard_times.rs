//! Times that SQL has written in another form than the one in which the queue compares them.
//!
//! As text, `2030-01-01T08:00:00Z` sorts after every time of that day, and a number before any time at all.
//! Such jobs are in an index of their own, and a take rewrites their times before it searches.

use dolerite_engine::{Result, Session, Value};
use jiff::Timestamp;
use jiff::tz::Offset;

use super::job::text_or_null;
use super::schedule::{in_milliseconds, parse_time};
use crate::{sql, statement};

macro_rules! is_nonstandard {
    () => {
        "state IN ('QUEUED', 'RUNQUEUED')
    AND (typeof(nextRun) != 'text' OR substr(nextRun, 11) GLOB '*[-+TZ]*')"
    };
}

pub(super) const INDEX: &str = concat!(
    "CREATE INDEX IF NOT EXISTS main.jobsWithOddTimes ON jobs (jobID) WHERE ",
    is_nonstandard!()
);
pub(super) const QUERY: &str = concat!(
    "SELECT jobID, nextRun FROM main.jobs INDEXED BY jobsWithOddTimes WHERE ",
    is_nonstandard!(),
    " LIMIT 10000"
);
/// The `LIMIT` of [`QUERY`].
const MAX_PER_TAKE: usize = 10_000;
/// A smaller number is read as seconds. This one would be the year 5138 in seconds, and is 1973 in milliseconds.
const MIN_MILLISECONDS: f64 = 1e11;

fn normalize(value: Value<'_>) -> Option<String> {
    let number = match value {
        Value::Integer(integer) => integer as f64,
        Value::Real(real) => real,
        _ => {
            let text = sql::as_text(value)?.trim();
            return parse_time(text.trim_end_matches(" UTC")).map(in_milliseconds);
        }
    };
    let scale = if number < MIN_MILLISECONDS { 1e3 } else { 1.0 };
    let instant = Timestamp::from_millisecond((number * scale) as i64).ok()?;
    Some(in_milliseconds(Offset::UTC.to_datetime(instant)))
}

pub(super) async fn exist(session: &mut Session) -> Result<bool> {
    sql::exists(session, statement!(QUERY), &[]).await
}

/// Rewrites the times in the standard form, and fails the jobs whose time cannot be read. Returns false if more
/// may be left.
pub(super) async fn rewrite(session: &mut Session) -> Result<bool> {
    let mut found = Vec::new();
    sql::each_row(session, statement!(QUERY), &[], |row| {
        found.extend(sql::integer(row.get(0)).map(|id| (id, normalize(row.get(1)))));
        Ok(())
    })
    .await?;
    let update = statement!(
        "UPDATE main.jobs SET nextRun = coalesce(?2, nextRun), state = iif(?2 IS NULL, 'FAILED', state),
             lease = iif(?2 IS NULL, NULL, lease)
         WHERE jobID = ?1"
    );
    for (id, time) in &found {
        let values = [Value::Integer(*id), text_or_null(time.as_deref())];
        sql::run(session, update, &values).await?;
    }
    Ok(found.len() < MAX_PER_TAKE)
}
