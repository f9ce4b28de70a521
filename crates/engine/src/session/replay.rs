//! Moves a transaction from its snapshot to the tip, by running it again.
//!
//! If the client would have got the same answers, it would have sent the same statements. So the transaction may as
//! well have run on the tip all along.

use bytesize::ByteSize;
use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

use super::block::Block;
use super::borrowed::BorrowedConnection;
use super::history::{Answers, Call, History, Status, is_transient};
use super::transaction::Transaction;
use super::{Cursor, Session};
use crate::connection::Connection;
use crate::database::WriteLock;
use crate::inputs::{Mark, RecordedInputs};
use crate::view::Pin;
use crate::{Error, ErrorKind, Result};

fn conflict(reason: &str) -> Error {
    let message = format!("could not serialize access: {reason}");
    Error::new(ErrorKind::Conflict, message)
}

pub(super) fn answers_differ() -> Error {
    conflict("another transaction changed what this one was told")
}

/// All that is needed to run a transaction again, here or on another node.
#[derive(Serialize, Deserialize)]
pub(super) struct Recording {
    pub block: Block,
    pub history: Option<Box<History>>,
    pub inputs: RecordedInputs,
}

/// The results that a replay has open, by the numbers of the cursors that they repeat.
pub(super) type OpenCursors = HashMap<usize, Cursor>;

impl Recording {
    /// Takes the recording out of a transaction that is about to be rolled back.
    pub fn take(transaction: &mut Transaction, connection: &mut Connection) -> Self {
        Self {
            block: transaction.block().cloned().unwrap_or_default(),
            history: transaction.take_history(),
            inputs: std::mem::take(connection.inputs()),
        }
    }

    /// Copies the recording of the open transaction, if there is one.
    pub fn copy(transaction: &mut Transaction, borrowed: &mut BorrowedConnection) -> Option<Self> {
        let block = transaction.block()?.clone();
        let inputs = borrowed
            .get_mut()
            .map(|connection| connection.inputs().clone());
        Some(Self {
            block,
            history: transaction.clone_history(),
            inputs: inputs.unwrap_or_default(),
        })
    }

    /// Runs the transaction on the tip, in a session that has none open. After an error the caller must roll back.
    pub fn replay(mut self, session: &mut Session, lock: WriteLock) -> Result<OpenCursors> {
        let inputs = std::mem::take(&mut self.inputs);
        let history = self.replayable_history(&inputs, session.limits().max_replay_size)?;
        session.borrowed.set_variables(history.variables);
        session.borrowed.pin(Pin::Tip)?;
        session.transaction.acquire(lock);
        session.check_no_commit_lost()?;
        session.borrowed.load_counters();
        *session.borrowed.connection().inputs() = inputs;
        // A transaction that a savepoint began ends with that savepoint's release, so the savepoint must begin it again.
        if !self.block.began_with_savepoint() {
            session.transaction.begin(Block::default(), false);
        }

        let mut replay = Replay {
            session,
            history,
            answers: history.answers.blank(),
            cursors: HashMap::new(),
        };
        let outcome = replay.run();
        let cursors = replay.cursors;
        if let Err(error) = outcome {
            for cursor in cursors.into_values() {
                session.finish(cursor);
            }
            return Err(error);
        }
        session.borrowed.connection().inputs().finish_replay();
        session.transaction.finish_replay(&self.block);
        Ok(cursors)
    }

    fn replayable_history(&self, inputs: &RecordedInputs, limit: usize) -> Result<&History> {
        let history = self.history.as_deref();
        match history.filter(|history| history.status != Status::Incomplete) {
            Some(history) if history.is_recording() && !inputs.has_overflowed() => Ok(history),
            Some(_) => Err(conflict(&format!(
                "the database has changed, and this transaction is too large to replay ({}, \
                 --max-replay-size); use BEGIN IMMEDIATE",
                ByteSize(limit as u64)
            ))),
            None => Err(conflict(
                "the database changed after this transaction read it",
            )),
        }
    }
}

struct Replay<'a> {
    session: &'a mut Session,
    history: &'a History,
    answers: Answers,
    cursors: OpenCursors,
}

impl Replay<'_> {
    fn run(&mut self) -> Result<()> {
        let mut start = Mark::default();
        for (call, end) in &self.history.calls {
            self.session
                .borrowed
                .connection()
                .inputs()
                .play(start, *end);
            self.repeat(call)?;
            // The original transaction was still open after this call.
            if !self.session.transaction.holds_lock() {
                return Err(answers_differ());
            }
            start = *end;
        }
        if self.answers != self.history.answers {
            return Err(answers_differ());
        }
        Ok(())
    }

    fn repeat(&mut self, call: &Call) -> Result<()> {
        let session = &mut *self.session;
        match call {
            Call::Execute {
                statement,
                parameters,
                result,
            } => {
                let parameters = self.history.parameters(parameters.clone());
                let started = session.start(statement, &parameters, None);
                match (session.conclude(statement, started), result) {
                    (Ok(cursor), Some((number, original)))
                        if *session.columns(&cursor) == original.columns =>
                    {
                        self.cursors.insert(*number, cursor);
                    }
                    (Ok(cursor), _) => {
                        session.finish(cursor);
                        return Err(answers_differ());
                    }
                    (Err(error), _) if error.kind() == ErrorKind::SchemaChanged => {
                        return Err(conflict(
                            "another transaction changed a table that this one used",
                        ));
                    }
                    (Err(error), _) if is_transient(&error) => return Err(error),
                    (Err(error), None) => self.answers.add_error(&error),
                    (Err(_), Some(_)) => return Err(answers_differ()),
                }
            }
            Call::Fetch { cursor, times } => {
                for _ in 0..*times {
                    match session.next_row(&self.cursors[cursor]) {
                        Ok(row) => self.answers.add_row(row),
                        Err(error) if is_transient(&error) => return Err(error),
                        Err(error) => self.answers.add_error(&error),
                    }
                }
            }
            Call::Finish { cursor } => {
                let cursor = self.cursors.remove(cursor).expect("the cursor was opened");
                let completion = session.finish(cursor);
                self.answers
                    .add_completion(session.client.as_reported(completion));
            }
        }
        Ok(())
    }
}
