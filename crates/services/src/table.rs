//! A table that a service creates on first use. An application's own table of the same name is left alone.

use dolerite_engine::{Error, ErrorKind, Result, Session, Value};

use crate::{sql, statement};

pub struct Table {
    pub name: &'static str,
    /// The service's name, for error messages.
    pub service: &'static str,
    /// A table of this name is the service's if it has at least these columns.
    pub columns: &'static [&'static str],
    /// The statements that create the table.
    pub definition: &'static [&'static str],
}

impl Table {
    /// Returns the table's column names in lower case, or none if it does not exist. Fails if a required one is missing.
    pub async fn inspect(&self, session: &mut Session) -> Result<Vec<String>> {
        let query = statement!("SELECT lower(name) FROM pragma_table_xinfo(?1, 'main')");
        let mut found = Vec::new();
        let name = [Value::Text(self.name.as_bytes())];
        sql::each_row(session, query, &name, |row| {
            found.push(String::from_utf8_lossy(sql::bytes(row.get(0))).into_owned());
            Ok(())
        })
        .await?;
        let is_missing = |column: &&&str| !found.iter().any(|one| one.eq_ignore_ascii_case(column));
        match self.columns.iter().find(is_missing) {
            Some(column) if !found.is_empty() => {
                Err(self.conflict_error(session, &format!("it has no column \"{column}\"")))
            }
            _ => Ok(found),
        }
    }

    /// Creates the table in the session's open transaction, unless it exists.
    pub async fn create_if_missing(&self, session: &mut Session) -> Result<()> {
        if self.inspect(session).await?.is_empty() {
            sql::run_all(session, self.definition).await?;
        }
        Ok(())
    }

    pub fn conflict_error(&self, session: &Session, reason: &str) -> Error {
        let (Self { name, service, .. }, database) = (self, session.database().name());
        let message = format!(
            "table \"{name}\" in database \"{database}\" is not the one that {service} needs: {reason}. \
             It was left alone; rename it, or give {service} another database"
        );
        Error::new(ErrorKind::DuplicateObject, message)
    }
}
