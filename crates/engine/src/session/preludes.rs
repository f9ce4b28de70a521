//! What a few statements need done between their compilation and their first step.

use super::Session;
use crate::orphans::{Table, text};
use crate::policy::Prelude;
use crate::pragmas::FOREIGN_KEYS;
use crate::sql::{quote_name, tokens};
use crate::{Advice, Result, Statement};

impl Session {
    #[cold]
    pub(super) fn run_prelude(&mut self, prelude: &Prelude) -> Result<()> {
        match prelude {
            Prelude::Drop(table) => self.spare_children(table),
            Prelude::IntegrityCheck => self.refresh_text_indexes(),
        }
    }

    fn spare_children(&mut self, table: &Table) -> Result<()> {
        let will_be_refused = table.schema == "main" && !self.may_write();
        let connection = self.connection.as_mut().expect("it has compiled");
        if connection.pragma(FOREIGN_KEYS) == 0 || will_be_refused {
            return Ok(());
        }
        let children = table.children(connection)?;
        let Some(child) = children.first() else {
            return Ok(());
        };
        let Some(transaction) = &mut self.transaction else {
            return Err(table.refusal(child));
        };
        (transaction.orphan_check.get_or_insert_default()).add(connection, table, &children)?;
        // The next statement gets the session's own setting back.
        connection.set_foreign_keys(false);
        Ok(())
    }

    /// Fails if a commit would leave rows whose parents went with a dropped table.
    #[inline]
    pub(super) fn check_orphans(&mut self) -> Result<()> {
        let transaction = self.transaction.as_ref();
        match transaction.and_then(|open| open.orphan_check.as_ref()) {
            Some(check) => {
                let connection = self.connection.as_mut().expect("it has written");
                connection.handle.context_mut().watch.deadline = self.deadline;
                check.run(connection)
            }
            None => Ok(()),
        }
    }

    /// Releasing the savepoint that began a transaction commits it.
    pub(super) fn check_release(&mut self, statement: &Statement) -> Result<()> {
        let first = (self.transaction.as_ref()).and_then(|open| open.first_savepoint.as_ref());
        match first.is_some_and(|name| **name == savepoint_name(statement)) {
            true => self.check_orphans(),
            false => Ok(()),
        }
    }

    /// FTS5 checks its index against what it last cached, which may be from before other connections'
    /// commits, and then reports damage where there is none. A query makes it look again.
    fn refresh_text_indexes(&mut self) -> Result<()> {
        const TABLES: &str = "SELECT name FROM main.sqlite_schema \
                              WHERE type = 'table' AND rootpage = 0 AND instr(upper(sql), 'FTS5')";
        let (connection, mut names) = (self.connection(), Vec::new());
        // The check itself reports what is wrong with the schema or a table.
        let pass_over = |outcome: Result<()>| match outcome {
            Err(error) if error.advice() == Advice::Fix => Ok(()),
            outcome => outcome,
        };
        pass_over(connection.for_each_row(TABLES, |row| names.push(text(row.get(0)))))?;
        names.iter().try_for_each(|name| {
            let sql = format!("SELECT 1 FROM main.{} WHERE rowid = 0", quote_name(name));
            pass_over(connection.for_each_row(&sql, |_| ()))
        })
    }
}

/// The name in a `SAVEPOINT` or `RELEASE`, in lower case.
pub(super) fn savepoint_name(statement: &Statement) -> String {
    let name = tokens(statement.sql())
        .filter(|token| !token.is(";"))
        .last();
    name.map_or_else(String::new, |name| name.unquoted().to_ascii_lowercase())
}
