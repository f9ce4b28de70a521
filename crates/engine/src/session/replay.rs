//! Moves a transaction from its snapshot to the tip, by running it again.
//!
//! If the client would have been told the same, it would have asked the same, so the transaction may as
//! well have run on the tip all along.

use bytesize::ByteSize;
use hashbrown::HashMap;

use super::history::{Answers, Call, History, Status, is_accident};
use super::transactions::{Transaction, ended};
use super::{Cursor, Session};
use crate::database::Turn;
use crate::tape::{Mark, Tapes};
use crate::{Error, ErrorKind, Result, Statement, Values, Verb};

fn conflict(reason: &str) -> Error {
    let message = format!("could not serialize access: {reason}");
    Error::new(ErrorKind::Conflict, message)
}

fn differs() -> Error {
    conflict("another transaction changed what this one was told")
}

/// A replay in progress.
struct Replay {
    answers: Answers,
    /// By the slots of the cursors that they stand in for.
    cursors: HashMap<usize, Cursor>,
}

impl Session {
    /// Starts the history if `statement` is the first of a transaction that may come to need one.
    #[inline]
    pub(super) fn begin_history(&mut self, statement: &Statement) -> bool {
        let is_first = match &self.transaction {
            Some(transaction) => !transaction.is_open_in_sqlite,
            None => statement.verb() == Verb::Savepoint,
        };
        if is_first && self.turn.is_none() && self.may_write() {
            self.history.end();
            let limit = self.database.limits.max_replay_size;
            self.history.begin((self.counters, self.pragmas), limit);
            self.history.began_with_savepoint = self.transaction.is_none();
        }
        is_first && self.history.is_recording()
    }

    /// Rolls back, and runs the transaction again with `turn`. After an error it is gone.
    pub(super) fn replay(&mut self, turn: Turn) -> Result<()> {
        let history = std::mem::take(&mut self.history);
        let tapes = std::mem::take(&mut self.connection().handle.context_mut().tapes);
        let is_implicit = self.transaction.as_ref().is_some_and(|t| t.is_implicit);
        self.abort_in_sqlite(differs);
        self.replay_from(turn, &history, tapes, is_implicit, Self::continue_from)
    }

    /// `pass_on` gets each result that is still open, with the slot of the one that it stands in for.
    pub(super) fn replay_from(
        &mut self,
        turn: Turn,
        history: &History,
        tapes: Tapes,
        is_implicit: bool,
        pass_on: fn(&mut Self, usize, Cursor),
    ) -> Result<()> {
        let outcome = self.check_replayable(history, &tapes).and_then(|()| {
            (self.counters, self.pragmas) = history.start;
            self.pin(true)?;
            self.turn = Some(turn);
            self.check_unconfirmed()?;
            self.run_again(history, tapes, is_implicit, pass_on)
        });
        if let Err(error) = &outcome {
            self.abort_in_sqlite(ended);
            if error.kind() == ErrorKind::Conflict {
                self.database.statistics.conflicts.add_one();
                self.head_start.note_conflict();
            }
        }
        outcome
    }

    fn check_replayable(&self, history: &History, tapes: &Tapes) -> Result<()> {
        match history.status {
            Status::Recording if !tapes.has_overflowed() => Ok(()),
            Status::Recording | Status::TooLarge => Err(conflict(&format!(
                "the database has changed, and this transaction is too large to replay ({}, \
                 --max-replay-size); use BEGIN IMMEDIATE",
                ByteSize(self.database.limits.max_replay_size as u64)
            ))),
            _ => Err(conflict(
                "the database changed after this transaction read it",
            )),
        }
    }

    fn run_again(
        &mut self,
        history: &History,
        tapes: Tapes,
        is_implicit: bool,
        pass_on: fn(&mut Self, usize, Cursor),
    ) -> Result<()> {
        let counters = self.counters;
        let handle = &mut self.connection().handle;
        handle.set_counters(counters);
        handle.context_mut().tapes = tapes;
        // A transaction that a savepoint began ends with that savepoint's release, so it must again.
        self.transaction = (!history.began_with_savepoint).then(Transaction::default);

        let mut replay = Replay {
            answers: history.answers.blank(),
            cursors: HashMap::new(),
        };
        let mut from = Mark::default();
        let repeated = history.calls.iter().try_for_each(|(call, to)| {
            let from = std::mem::replace(&mut from, *to);
            self.connection().handle.context_mut().tapes.play(from, *to);
            self.repeat(call, history, &mut replay)?;
            self.turn.as_ref().map(drop).ok_or_else(differs)
        });
        let is_same = replay.answers == history.answers;
        let outcome = repeated.and_then(|()| is_same.then_some(()).ok_or_else(differs));
        for (slot, cursor) in replay.cursors {
            match outcome {
                Ok(()) => pass_on(self, slot, cursor),
                Err(_) => drop(self.finish(cursor)),
            }
        }
        outcome?;
        self.connection().handle.context_mut().tapes = Tapes::default();
        let transaction = self.transaction.as_mut().expect("it has the turn");
        (transaction.is_implicit, transaction.was_replayed) = (is_implicit, true);
        Ok(())
    }

    fn repeat(&mut self, call: &Call, history: &History, replay: &mut Replay) -> Result<()> {
        let Replay { answers, cursors } = replay;
        match call {
            Call::Execute {
                statement,
                parameters,
                result,
            } => {
                let values = parameters.clone().map(|at| history.parameters.get(at));
                let started = self.start(statement, &Values::from_iter(values), None);
                match (self.conclude(statement, started), result) {
                    (Ok(cursor), Some((slot, then))) if *self.columns(&cursor) == then.columns => {
                        cursors.insert(*slot, cursor);
                    }
                    (Ok(cursor), _) => {
                        self.finish(cursor);
                        return Err(differs());
                    }
                    (Err(error), _) if is_accident(&error) => return Err(error),
                    (Err(error), None) => answers.add_error(&error),
                    (Err(_), Some(_)) => return Err(differs()),
                }
            }
            Call::Fetch { slot, times } => {
                for _ in 0..*times {
                    match self.next_row(&cursors[slot]) {
                        Ok(row) => answers.add_row(row),
                        Err(error) if is_accident(&error) => return Err(error),
                        Err(error) => answers.add_error(&error),
                    }
                }
            }
            Call::Finish { slot } => {
                let completion = self.finish(cursors.remove(slot).expect("it was opened"));
                answers.add_completion(self.as_told(completion));
            }
        }
        Ok(())
    }
}
