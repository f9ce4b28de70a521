//! `BEGIN AS OF`, and the `AS OF` of a branch.

use dolerite_archive::Point;

use super::settle_batch;
use super::words::Words;
use crate::sql::Kind;
use crate::{Error, ErrorKind, Result, Session};

/// `AS OF COMMIT n` or `AS OF TIME '…'`, if that comes next.
pub(super) fn parse_point(words: &mut Words<'_>) -> Result<Option<Point>> {
    if !words.skip_all(&["AS", "OF"]) {
        return Ok(None);
    }
    let invalid = |message| Error::new(ErrorKind::Invalid, message);
    if words.skip("COMMIT") {
        let number = words.take(&[Kind::Number, Kind::String], "a commit number")?;
        let commit = number
            .parse()
            .map_err(|_| invalid(format!("{number:.64} is not a commit number")))?;
        Ok(Some(Point::Commit(commit)))
    } else if words.skip("TIME") || words.skip("TIMESTAMP") {
        let time = words.take(&[Kind::String], "a time in single quotes")?;
        Ok(Some(Point::Time(time.parse().map_err(invalid)?)))
    } else {
        Err(words.expected("COMMIT or TIME"))
    }
}

/// `[TRANSACTION] [READ ONLY] AS OF … [READ ONLY]`. `None` for any other `BEGIN`.
pub(super) fn parse_begin(words: &mut Words<'_>) -> Result<Option<Point>> {
    words.skip("TRANSACTION");
    words.skip_all(&["READ", "ONLY"]);
    let point = parse_point(words)?;
    words.skip_all(&["READ", "ONLY"]);
    Ok(point)
}

pub(super) async fn begin(session: &mut Session, point: Point) -> Result<()> {
    session.engine.check_may_begin()?;
    // The statements before it in a batch are not in the past.
    settle_batch(session).await?;
    session.engine.pass_read_barrier().await?;
    let past = session.own_past(point).await?;
    session.engine.begin_in_past(past).await
}
