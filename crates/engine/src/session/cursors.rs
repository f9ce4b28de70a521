//! The results that a session's client has yet to read.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use slab::Slab;

use super::borrowed::BorrowedConnection;
use crate::budget::RowCopies;
use crate::connection::Connection;
use crate::control::Queueing;
use crate::spool::Spool;
use crate::statement_cache::Compiled;
use crate::{Description, Error, Limits, MemoryReservation, Result, Row};

/// An open result. Close it with [`Session::finish`](super::Session::finish).
#[must_use]
#[derive(Debug)]
pub struct Cursor(pub(super) usize);

impl Cursor {
    /// A number that no other open result of the session has.
    pub fn number(&self) -> usize {
        self.0
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Completion {
    /// Rows inserted, updated or deleted by the statement itself.
    pub changes: u64,
    pub last_insert_rowid: i64,
}

/// Where a cursor's next rows come from.
pub(super) enum Source {
    Running {
        compiled: Compiled,
        /// The statement is on a row that the client has not been given.
        has_row: bool,
    },
    Spooled(Box<Spool>),
    Done,
    Failed(Error),
}

impl From<Result<Option<Box<Spool>>>> for Source {
    fn from(rows: Result<Option<Box<Spool>>>) -> Self {
        match rows {
            Ok(Some(spool)) => Self::Spooled(spool),
            Ok(None) => Self::Done,
            Err(error) => Self::Failed(error),
        }
    }
}

pub(super) struct Entry {
    pub description: Arc<Description>,
    pub source: Source,
    pub completion: Completion,
    /// The statement is in the transaction's history, so its fetches belong there too.
    pub is_recorded: bool,
}

pub(super) struct Cursors {
    entries: Slab<Entry>,
    /// How many of the entries are [`Source::Running`].
    running: usize,
    /// Covers the rows that writes have returned.
    spool_memory: MemoryReservation,
    row_copies: RowCopies,
}

impl Cursors {
    pub fn new(limits: &Limits) -> Self {
        Self {
            entries: Slab::new(),
            running: 0,
            spool_memory: limits.memory_reservation(),
            row_copies: RowCopies::new(limits.memory_reservation()),
        }
    }

    #[inline]
    pub fn open(
        &mut self,
        description: Arc<Description>,
        source: Source,
        completion: Completion,
    ) -> Cursor {
        self.running += usize::from(matches!(source, Source::Running { .. }));
        Cursor(self.entries.insert(Entry {
            description,
            source,
            completion,
            is_recorded: false,
        }))
    }

    /// Closes a cursor whose statement is not running.
    #[inline]
    pub fn close(&mut self, cursor: Cursor) -> Completion {
        self.release_row();
        if self.entries.len() == 1 {
            self.spool_memory.resize(0);
        }
        self.entries.remove(cursor.0).completion
    }

    /// Makes the client's `cursor` go on from where a replay has brought `replayed`.
    pub fn replace(&mut self, cursor: &Cursor, replayed: Cursor) {
        self.entries[cursor.0] = self.entries.remove(replayed.0);
    }

    #[inline]
    pub fn get(&self, cursor: &Cursor) -> &Entry {
        &self.entries[cursor.0]
    }

    /// Gives a cursor another source of rows, and stops its statement if that is running.
    #[inline]
    pub fn set_source(
        &mut self,
        cursor: &Cursor,
        source: Source,
        borrowed: &mut BorrowedConnection,
    ) {
        let old = std::mem::replace(&mut self.entries[cursor.0].source, source);
        if let Source::Running { compiled, .. } = old {
            self.running -= 1;
            borrowed.retire(compiled);
        }
    }

    #[inline]
    pub fn any_running(&self) -> bool {
        self.running > 0
    }

    pub fn running(&self) -> Vec<Cursor> {
        let entries = self.entries.iter();
        entries
            .filter(|(_, entry)| matches!(entry.source, Source::Running { .. }))
            .map(|(number, _)| Cursor(number))
            .collect()
    }

    /// Stops every running statement. Reading on from its cursor gives `reason`.
    #[inline]
    pub fn stop_all(&mut self, borrowed: &mut BorrowedConnection, reason: impl Fn() -> Error) {
        if self.any_running() {
            for cursor in self.running() {
                self.set_source(&cursor, Source::Failed(reason()), borrowed);
            }
        }
    }

    /// Moves a running statement to its next row. Gives `Ok(false)` or an error if the statement has stopped.
    #[inline]
    pub fn step(
        &mut self,
        cursor: &Cursor,
        borrowed: &mut BorrowedConnection,
        queueing: Queueing,
    ) -> Result<bool> {
        let Source::Running { compiled, has_row } = &mut self.entries[cursor.0].source else {
            return Ok(true);
        };
        if !std::mem::take(has_row) {
            borrowed.control.check()?;
            let handle = &mut borrowed.connection().handle;
            if !handle.step_with_slot(&compiled.key, queueing)? {
                return Ok(false);
            }
        }
        self.row_copies
            .cover(&borrowed.connection().handle.row(&compiled.key))?;
        Ok(true)
    }

    /// The row that [`Cursors::step`] has reached, or the next one of a spool.
    #[inline]
    pub fn row<'a>(
        &'a mut self,
        cursor: &Cursor,
        borrowed: &'a BorrowedConnection,
    ) -> Result<Option<Row<'a>>> {
        match &mut self.entries[cursor.0].source {
            Source::Running { compiled, .. } => {
                // A stopping server frees pages without regard for readers, so the row may be wrong.
                borrowed.control.check_stopped()?;
                Ok(borrowed
                    .get()
                    .map(|connection| connection.handle.row(&compiled.key)))
            }
            Source::Spooled(spool) => spool.next_row(),
            Source::Done => Ok(None),
            Source::Failed(error) => Err(error.clone()),
        }
    }

    /// Gives up the memory that was reserved for the protocol's copy of the last row.
    #[inline]
    pub fn release_row(&mut self) {
        self.row_copies.release();
    }

    /// Steps a write from its first row to its end, so that it commits before anyone sees a row of it.
    pub fn spool_write(
        &mut self,
        connection: &mut Connection,
        compiled: &Compiled,
        queueing: Queueing,
    ) -> Result<Box<Spool>> {
        let reserved = self.reserve_for_spools(connection.view().limits());
        let mut spool = Box::new(Spool::new(connection.view().scratch()));
        let handle = &mut connection.handle;
        // Errors interrupt the statement, because merely resetting it would commit it.
        if let Err(error) = reserved {
            handle.context_mut().interrupt(error);
        }
        loop {
            let row = handle.row(&compiled.key);
            // `PRAGMA incremental_vacuum` stops at each page, with no columns.
            if !row.is_empty()
                && let Err(error) = self.row_copies.cover(&row).and_then(|()| spool.push(row))
            {
                handle.context_mut().interrupt(error);
            }
            if !handle.step_with_slot(&compiled.key, queueing)? {
                return Ok(spool);
            }
        }
    }

    fn reserve_for_spools(&mut self, limits: &Limits) -> Result<()> {
        let memory = |(_, entry): (usize, &Entry)| match &entry.source {
            Source::Spooled(spool) => spool.memory(),
            _ => 0,
        };
        let total: usize = self.entries.iter().map(memory).sum();
        if total as u64 > limits.max_statement_memory {
            return Err(limits.out_of_memory());
        }
        self.spool_memory.try_resize(total)
    }

    pub fn set_recorded(&mut self, cursor: &Cursor, is_recorded: bool) {
        self.entries[cursor.0].is_recorded = is_recorded;
    }

    /// Keeps the cursors of earlier transactions out of a new history.
    pub fn clear_recorded(&mut self) {
        for (_, entry) in &mut self.entries {
            entry.is_recorded = false;
        }
    }
}
