//! What the server's own databases have in common: tables that the first write creates, and plain SQL on them.

use dolerite_engine::{Error, ErrorKind, Result, Session, Statement, Value};
use dolerite_services::{sql, statement};

pub(crate) struct Schema {
    /// What an error message calls the rows.
    pub subject: &'static str,
    /// The value of `PRAGMA user_version`, which is 0 until the tables exist.
    pub format: i64,
    pub definition: &'static str,
}

impl Schema {
    /// Whether a database with this `user_version` has the tables. Fails if they are in an unknown format.
    pub fn is_at(&self, user_version: Value<'_>) -> Result<bool> {
        match sql::integer(user_version).unwrap_or_default() {
            0 => Ok(false),
            format if format == self.format => Ok(true),
            other => {
                let subject = self.subject;
                let message =
                    format!("{subject} have format version {other}, which needs a newer Dolerite");
                Err(Error::new(ErrorKind::Corrupt, message))
            }
        }
    }

    pub async fn is_in(&self, session: &mut Session) -> Result<bool> {
        let query = statement!("PRAGMA user_version");
        let found = sql::first_row(session, query, &[], |row| self.is_at(row.get(0))).await?;
        found.expect("the pragma gives a row")
    }

    /// Creates the tables in the session's open transaction, and returns `false` if they were there already.
    pub async fn create_if_missing(&self, session: &mut Session) -> Result<bool> {
        if self.is_in(session).await? {
            return Ok(false);
        }
        let script = format!("{}; PRAGMA user_version = {}", self.definition, self.format);
        for step in dolerite_engine::sql::split(&script) {
            run(session, step, &[]).await?;
        }
        Ok(true)
    }
}

pub(crate) async fn run(session: &mut Session, text: &str, parameters: &[Value<'_>]) -> Result<()> {
    sql::run(session, &Statement::new(text), parameters).await?;
    Ok(())
}

/// Commits the session's transaction, and waits until it is durable.
pub(crate) async fn commit(session: &mut Session) -> Result<()> {
    run(session, "COMMIT", &[]).await?;
    session.wait_until_durable().await
}

/// SQLite has no unsigned integers, so a large number is stored with the same bits as a negative one.
pub(crate) fn integer(number: impl Into<u64>) -> Value<'static> {
    Value::Integer(number.into().cast_signed())
}
