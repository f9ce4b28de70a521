//! Finds out whether a connection has temporary objects or attached databases.

use crate::connection::Connection;
use crate::{Result, Value, Values};

/// Each of these gives 0 on a connection that has none.
const QUERIES: [&str; 4] = [
    "SELECT count(*) FROM temp.sqlite_schema",
    "SELECT count(*) FROM pragma_database_list WHERE seq > 1",
    "PRAGMA temp.user_version",
    "PRAGMA temp.application_id",
];

/// The answer, if it takes no [`search`]. Objects that the open transaction has dropped still count, since a rollback
/// would bring them back.
pub(super) fn known(connection: Option<&Connection>) -> Option<bool> {
    match connection {
        Some(connection) if connection.has_had_temp_objects => {
            connection.handle.has_written_temp().then_some(true)
        }
        _ => Some(false),
    }
}

/// A query that fails counts as having found something.
pub(super) fn search(mut query: impl FnMut(&str) -> Result<Vec<Values>>) -> bool {
    QUERIES
        .iter()
        .any(|sql| !query(sql).is_ok_and(|rows| rows[0].get(0) == Value::Integer(0)))
}
