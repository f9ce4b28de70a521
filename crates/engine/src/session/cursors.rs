//! Results that the client has yet to read.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Session;
use crate::scratch::Scratch;
use crate::spool::Spool;
use crate::statement_cache::Compiled;
use crate::tape::Mark;
use crate::{Column, Description, Error, ErrorKind, Result, Row, Statement, Values};

/// An open result. Give it back with [`Session::finish`].
#[must_use]
#[derive(Debug)]
pub struct Cursor(usize);

impl Cursor {
    /// No other open result of its session has it.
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

pub(super) struct Open {
    description: Arc<Description>,
    source: Source,
    completion: Completion,
    /// Its statement is in the history.
    is_recorded: bool,
}

pub(super) enum Source {
    /// `has_row`: the statement is on a row that the client has not been given.
    Running {
        compiled: Compiled,
        has_row: bool,
    },
    Spooled(Box<Spool>),
    Done,
    Failed(Error),
}

impl Session {
    #[inline]
    pub(super) fn open_cursor(
        &mut self,
        description: Arc<Description>,
        source: Source,
        changes: u64,
    ) -> Cursor {
        self.running += usize::from(matches!(source, Source::Running { .. }));
        let completion = self.completion(changes);
        Cursor(self.cursors.insert(Open {
            description,
            source,
            completion,
            is_recorded: false,
        }))
    }

    #[inline]
    pub(super) fn record_execute(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        result: &Result<Cursor>,
    ) {
        if self.history.is_recording() {
            let mark = self.tape_mark();
            let result = result.as_ref().map(|&Cursor(slot)| {
                let open = &mut self.cursors[slot];
                open.is_recorded = true;
                (slot, &open.description)
            });
            self.history
                .add_execute(statement, parameters, result, mark);
        }
    }

    #[inline]
    pub(super) fn end_history(&mut self) {
        self.history.end();
        if !self.cursors.is_empty() {
            (self.cursors.iter_mut()).for_each(|(_, open)| open.is_recorded = false);
        }
    }

    fn tape_mark(&self) -> Mark {
        let connection = self.connection.as_ref();
        connection.map_or_else(Mark::default, |one| one.handle.context().tapes.mark())
    }

    /// The part of `completion` that the protocol passes on.
    pub(super) fn as_told(&self, mut completion: Completion) -> Completion {
        completion.last_insert_rowid *= i64::from(self.reports_row_ids);
        completion
    }

    /// The client's cursor in `slot` goes on from where a replay has brought `stand_in`.
    pub(super) fn continue_from(&mut self, slot: usize, stand_in: Cursor) {
        self.cursors[slot] = self.cursors.remove(stand_in.0);
    }

    /// A result made by the server and not by SQLite.
    pub fn reply(
        &mut self,
        description: Arc<Description>,
        rows: impl IntoIterator<Item = Values>,
    ) -> Result<Cursor> {
        let mut spool = self.spool();
        for row in rows {
            spool.push(Row::from(&row))?;
        }
        Ok(self.open_cursor(description, Source::Spooled(spool), 0))
    }

    pub fn spool(&self) -> Box<Spool> {
        let limit = self.database.limits.max_temp_size;
        Box::new(Spool::new(Scratch::new(self.database.store.clone(), limit)))
    }

    /// The result of a statement that ran on another node.
    pub fn relay(
        &mut self,
        columns: Arc<[Column]>,
        rows: Option<Box<Spool>>,
        changes: u64,
    ) -> Cursor {
        let description = Arc::new(Description {
            columns,
            ..Description::default()
        });
        self.open_cursor(
            description,
            rows.map_or(Source::Done, Source::Spooled),
            changes,
        )
    }

    /// Whether the client has had all the rows that have been relayed so far.
    pub fn is_exhausted(&self, cursor: &Cursor) -> bool {
        match &self.cursors[cursor.0].source {
            Source::Spooled(spool) => spool.is_exhausted(),
            _ => true,
        }
    }

    /// Gives a relayed result its next rows, or its end.
    pub fn refill(&mut self, cursor: &Cursor, rows: Result<Option<Box<Spool>>>) {
        let source = rows.map(|rows| rows.map_or(Source::Done, Source::Spooled));
        self.replace_source(cursor.0, source.unwrap_or_else(Source::Failed));
    }

    /// Reads every running statement to its end, so that the client can go on without the snapshot.
    pub(super) fn spool_all_running(&mut self) -> Result<()> {
        for slot in self.running_slots() {
            let mut spool = self.spool();
            let filled = loop {
                match self.next_row(&Cursor(slot)) {
                    Ok(Some(row)) => match spool.push(row) {
                        Ok(()) => {}
                        Err(error) => break Err(error),
                    },
                    end => break end.map(drop),
                }
            };
            self.record_finish(slot);
            let source = filled.clone().map(|()| Source::Spooled(spool));
            self.replace_source(slot, source.unwrap_or_else(Source::Failed));
            filled?;
        }
        Ok(())
    }

    /// The memory of the open results that SQLite does not hold.
    pub(super) fn spooled_memory(&self) -> u64 {
        let memory = |(_, open): (usize, &Open)| match &open.source {
            Source::Spooled(spool) => spool.memory() as u64,
            _ => 0,
        };
        self.cursors.iter().map(memory).sum()
    }

    pub fn columns(&self, cursor: &Cursor) -> &Arc<[Column]> {
        &self.cursors[cursor.0].description.columns
    }

    #[inline]
    pub fn next_row(&mut self, cursor: &Cursor) -> Result<Option<Row<'_>>> {
        self.silent_since = None;
        let queueing = self.queueing();
        if let Source::Running { compiled, has_row } = &mut self.cursors[cursor.0].source {
            let handle = &mut self
                .connection
                .as_mut()
                .expect("a statement is running")
                .handle;
            let mut stepped = match std::mem::take(has_row) {
                true => Ok(true),
                false => (self.control.check())
                    .and_then(|()| handle.step_with_slot(&compiled.key, queueing)),
            };
            if let Ok(true) = stepped {
                stepped = self
                    .row_copies
                    .cover(&handle.row(&compiled.key))
                    .map(|()| true);
            }
            if !matches!(stepped, Ok(true)) {
                self.stop_running(cursor.0, stepped.err());
            }
        }
        let is_recorded = self.history.is_recording() && self.cursors[cursor.0].is_recorded;
        let mark = is_recorded.then(|| self.tape_mark());
        let row = match (&mut self.cursors[cursor.0].source, &self.connection) {
            (Source::Running { compiled, .. }, Some(connection)) => {
                // Readers are disregarded once the server is stopping, so the row may be wrong.
                self.control.check_stopped()?;
                Ok(Some(connection.handle.row(&compiled.key)))
            }
            (Source::Spooled(spool), _) => spool.next_row(),
            (Source::Failed(error), _) => Err(error.clone()),
            _ => Ok(None),
        };
        if let Some(mark) = mark {
            self.history.add_fetch(cursor.0, &row, mark);
        }
        row
    }

    /// Closes a result, whether or not it has been read to its end.
    #[inline]
    pub fn finish(&mut self, cursor: Cursor) -> Completion {
        if let Source::Running { .. } = self.cursors[cursor.0].source {
            let state = self.state();
            self.stop_running(cursor.0, None);
            if let Source::Failed(error) = &self.cursors[cursor.0].source {
                self.abort_with(error.clone(), state);
            }
        }
        self.record_finish(cursor.0);
        self.row_copies.release();
        if self.cursors.len() == 1 {
            self.spooled.resize(0);
        }
        self.cursors.remove(cursor.0).completion
    }

    #[inline]
    fn record_finish(&mut self, slot: usize) {
        if self.history.is_recording() && std::mem::take(&mut self.cursors[slot].is_recorded) {
            let (told, mark) = (
                self.as_told(self.cursors[slot].completion),
                self.tape_mark(),
            );
            self.history.add_finish(slot, told, mark);
        }
    }

    #[inline]
    fn stop_running(&mut self, slot: usize, error: Option<Error>) {
        self.replace_source(slot, Source::Done);
        let error = match error {
            Some(_) if self.take_wish_for_turn() => Some(self.after_failure(late_write())),
            Some(error) => Some(self.after_failure(error)),
            None => self.after_statement().err(),
        };
        if let Some(error) = error {
            self.cursors[slot].source = Source::Failed(error);
        }
    }

    #[inline]
    fn replace_source(&mut self, slot: usize, new: Source) {
        let old = std::mem::replace(&mut self.cursors[slot].source, new);
        if let Source::Running { compiled, .. } = old {
            self.running -= 1;
            self.retire(compiled);
        }
    }

    /// Stops every running statement. Reading on from its cursor gives `reason`.
    #[inline]
    pub(super) fn stop_all_running(&mut self, reason: impl Fn() -> Error) {
        if self.running == 0 {
            return;
        }
        for slot in self.running_slots() {
            self.replace_source(slot, Source::Failed(reason()));
        }
    }

    fn running_slots(&self) -> Vec<usize> {
        let is_running = |(slot, open): (usize, &Open)| {
            matches!(open.source, Source::Running { .. }).then_some(slot)
        };
        self.cursors.iter().filter_map(is_running).collect()
    }
}

fn late_write() -> Error {
    let message = "this query began to write after its first row; run it after BEGIN IMMEDIATE";
    Error::new(ErrorKind::ReadOnly, message)
}
