//! What every open transaction has, whichever way it reads and writes: its modes, its savepoints and its last checks.

use serde::{Deserialize, Serialize};

use crate::connection::{Connection, TransactionCommand};
use crate::orphans::OrphanCheck;
use crate::{Result, Statement, Verb, violation};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Block {
    pub is_implicit: bool,
    pub is_read_only: bool,
    /// SQLite gets its `BEGIN` only with the first statement, which decides which connection suits the transaction.
    pub is_open_in_sqlite: bool,
    pub has_savepoints: bool,
    pub is_failed: bool,
    /// The open savepoints, oldest first. Only a transaction that `SAVEPOINT` began tracks them.
    savepoints: Vec<String>,
    /// It is not sent to other nodes, since only a transaction that has not written moves.
    #[serde(skip)]
    orphan_check: OrphanCheck,
}

impl Block {
    pub fn implicit() -> Self {
        Self {
            is_implicit: true,
            ..Self::default()
        }
    }

    pub fn read_only() -> Self {
        Self {
            is_read_only: true,
            ..Self::default()
        }
    }

    /// The transaction that `SAVEPOINT` opens when there is none.
    pub fn of_savepoint(statement: &Statement) -> Self {
        Self {
            is_open_in_sqlite: true,
            has_savepoints: true,
            savepoints: vec![statement.savepoint().to_owned()],
            ..Self::default()
        }
    }

    pub fn orphan_check(&mut self) -> &mut OrphanCheck {
        &mut self.orphan_check
    }

    /// Gives SQLite its `BEGIN` ahead of the first statement, and checks for orphans ahead of a `RELEASE` that commits.
    #[inline]
    pub fn prepare_for(
        &mut self,
        statement: &Statement,
        connection: &mut Connection,
    ) -> Result<()> {
        if statement.verb() == Verb::Release && self.is_committed_by(statement) {
            self.orphan_check.run(connection)?;
        }
        if !self.is_open_in_sqlite {
            connection.run_command(TransactionCommand::Begin)?;
            self.is_open_in_sqlite = true;
        }
        Ok(())
    }

    /// Checks for orphans, and gives SQLite its `COMMIT`.
    #[inline]
    pub fn commit(&self, connection: &mut Connection, names_violations: bool) -> Result<()> {
        self.orphan_check.run(connection)?;
        let committed = connection.run_command(TransactionCommand::Commit);
        committed.map_err(|error| match names_violations {
            true => violation::explain_commit(connection, error),
            false => error,
        })
    }

    pub fn began_with_savepoint(&self) -> bool {
        !self.savepoints.is_empty()
    }

    /// Whether this `RELEASE` names the savepoint that began the transaction, and so commits.
    fn is_committed_by(&self, release: &Statement) -> bool {
        self.find_savepoint(release) == Some(0)
    }

    /// Follows a statement that has succeeded, in case it changed the savepoints.
    #[inline]
    pub fn track_savepoints(&mut self, statement: &Statement) {
        match statement.verb() {
            Verb::Savepoint => {
                self.has_savepoints = true;
                if self.began_with_savepoint() {
                    self.savepoints.push(statement.savepoint().to_owned());
                }
            }
            Verb::Release => {
                if let Some(index) = self.find_savepoint(statement) {
                    self.savepoints.truncate(index);
                }
            }
            Verb::RollbackTo => {
                self.is_failed = false;
                if let Some(index) = self.find_savepoint(statement) {
                    self.savepoints.truncate(index + 1);
                }
            }
            _ => {}
        }
    }

    /// As in SQLite, a name means the newest savepoint that has it, in any case.
    fn find_savepoint(&self, statement: &Statement) -> Option<usize> {
        if !self.began_with_savepoint() {
            return None;
        }
        self.savepoints
            .iter()
            .rposition(|open| open.eq_ignore_ascii_case(statement.savepoint()))
    }
}
