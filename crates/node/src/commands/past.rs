//! `BEGIN AS OF`, and the `AS OF` of a branch.

use dolerite_archive::Point;
use dolerite_engine::Result;
use dolerite_engine::sql::statement::AsOf;

use super::Context;
use crate::error::invalid;

pub(super) fn point(as_of: &AsOf) -> Result<Point> {
    match as_of {
        AsOf::Commit(number) => Ok(Point::Commit((*number).into())),
        AsOf::Time(time) => time.parse().map(Point::Time).map_err(invalid),
    }
}

pub(super) async fn begin(context: Context<'_>, as_of: &AsOf) -> Result<()> {
    let point = point(as_of)?;
    let engine = context.engine;
    engine.check_may_begin()?;
    engine.wait_for_own_commits().await?;
    let history = &context.commands.history;
    let past = history.for_session(engine, context.identity, point).await?;
    engine.begin_in_past(past).await
}
