//! Adds a session's calls to its transaction's [history](super::history), if that is being recorded.

use super::borrowed::BorrowedConnection;
use super::client::Client;
use super::cursors::{Cursor, Cursors};
use super::transaction::Transaction;
use crate::inputs::Mark;
use crate::{Result, Row, Statement, Values};

/// Records one call. A cursor's fetches and its end are recorded only in the history that has its statement.
pub(super) struct Recorder<'a> {
    transaction: &'a mut Transaction,
    cursors: &'a mut Cursors,
    borrowed: &'a BorrowedConnection,
    client: &'a Client,
}

impl<'a> Recorder<'a> {
    #[inline]
    pub fn new(
        transaction: &'a mut Transaction,
        cursors: &'a mut Cursors,
        borrowed: &'a BorrowedConnection,
        client: &'a Client,
    ) -> Self {
        Self {
            transaction,
            cursors,
            borrowed,
            client,
        }
    }

    /// Begins a history. Does nothing for a `SAVEPOINT` that has yet to open its transaction.
    pub fn start(self) {
        if self.transaction.is_open() {
            let limit = self.borrowed.database.limits.max_replay_size;
            let history = self.transaction.new_history();
            history.start(self.borrowed.variables(), limit);
            self.cursors.clear_recorded();
        }
    }

    #[inline]
    pub fn execute(self, statement: &Statement, parameters: &Values, result: &Result<Cursor>) {
        if let Some(history) = self.transaction.recording() {
            if let Ok(cursor) = result {
                self.cursors.set_recorded(cursor, true);
            }
            let result = result
                .as_ref()
                .map(|cursor| (cursor.0, &self.cursors.get(cursor).description));
            history.add_execute(statement, parameters, result, input_mark(self.borrowed));
        }
    }

    /// Gives the row that `cursor` has stepped to, and records it.
    #[inline]
    pub fn fetch(self, cursor: &Cursor) -> Result<Option<Row<'a>>> {
        let history = self.transaction.recording();
        let history = history.filter(|_| self.cursors.get(cursor).is_recorded);
        let row = self.cursors.row(cursor, self.borrowed);
        if let Some(history) = history {
            history.add_fetch(cursor.0, &row, input_mark(self.borrowed));
        }
        row
    }

    #[inline]
    pub fn finish(self, cursor: &Cursor) {
        if self.cursors.get(cursor).is_recorded {
            self.cursors.set_recorded(cursor, false);
            let completion = self.client.as_reported(self.cursors.get(cursor).completion);
            if let Some(history) = self.transaction.recording() {
                history.add_finish(cursor.0, completion, input_mark(self.borrowed));
            }
        }
    }
}

fn input_mark(borrowed: &BorrowedConnection) -> Mark {
    borrowed.get().map_or_else(Mark::default, |connection| {
        connection.handle.context().inputs.mark()
    })
}
