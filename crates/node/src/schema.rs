//! The tables of the server's own databases, which are made by the first write.

use dolerite_engine::Session;
use dolerite_services::sql::{first_row, integer, run};
use dolerite_services::statement;

use crate::{Error, ErrorKind, Result, Statement, Value, sql};

pub(crate) struct Schema {
    /// What an error calls the rows.
    pub subject: &'static str,
    /// Kept in `PRAGMA user_version`, which is 0 until the tables are there.
    pub format: i64,
    pub definition: &'static str,
}

impl Schema {
    /// Whether a database with this `user_version` has the tables.
    pub fn is_at(&self, user_version: Value<'_>) -> Result<bool> {
        match integer(user_version).unwrap_or_default() {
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
        let found = first_row(session, query, &[], |row| self.is_at(row.get(0))).await?;
        found.expect("the pragma gives a row")
    }

    /// In the session's open transaction. Returns whether they were made.
    pub async fn create_if_missing(&self, session: &mut Session) -> Result<bool> {
        if self.is_in(session).await? {
            return Ok(false);
        }
        let Self {
            definition, format, ..
        } = self;
        for one in sql::split(&format!("{definition}; PRAGMA user_version = {format}")) {
            run(session, &Statement::new(one), &[]).await?;
        }
        Ok(true)
    }
}
