//! Translates the statements that define things.

mod commands;
mod grammar;

use super::Translation;
use super::bind::Binder;
use crate::Result;

/// Gives `None` if `sql` is for SQLite as it is.
pub fn translate(_: &mut Binder<'_>, sql: &str) -> Result<Option<Translation>> {
    let shorter = commands::without_fill_factor(sql);
    Ok(commands::rewrite(sql).or_else(|| (shorter != sql).then(|| Translation::of(shorter))))
}
