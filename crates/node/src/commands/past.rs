//! `BEGIN AS OF`, and the `AS OF` of a branch.

use dolerite_archive::Point;
use dolerite_engine::Result;
use dolerite_engine::sql::Kind;

use super::Context;
use super::words::Words;
use crate::error::invalid;

/// Parses `AS OF COMMIT n` or `AS OF TIME '…'`, if that comes next.
pub(super) fn parse_point(words: &mut Words<'_>) -> Result<Option<Point>> {
    if !words.skip_all(&["AS", "OF"]) {
        return Ok(None);
    }
    if words.skip("COMMIT") {
        let number = words.take(&[Kind::Number, Kind::String], "a commit number")?;
        let not_a_number = |_| invalid(format!("{number:.64} is not a commit number"));
        let commit: u64 = number.parse().map_err(not_a_number)?;
        Ok(Some(Point::Commit(commit.into())))
    } else if words.skip("TIME") || words.skip("TIMESTAMP") {
        let time = words.take(&[Kind::String], "a time in single quotes")?;
        Ok(Some(Point::Time(time.parse().map_err(invalid)?)))
    } else {
        Err(words.expected("COMMIT or TIME"))
    }
}

/// Parses `[TRANSACTION] [READ ONLY] AS OF … [READ ONLY]`, and gives `None` for any other `BEGIN`.
pub(super) fn parse_begin(words: &mut Words<'_>) -> Result<Option<Point>> {
    words.skip("TRANSACTION");
    words.skip_all(&["READ", "ONLY"]);
    let point = parse_point(words)?;
    words.skip_all(&["READ", "ONLY"]);
    Ok(point)
}

pub(super) async fn begin(context: Context<'_>, point: Point) -> Result<()> {
    let engine = context.engine;
    engine.wait_for_own_commits().await?;
    let history = &context.commands.history;
    let past = history.for_session(engine, context.identity, point).await?;
    engine.begin_in_past(past).await
}
