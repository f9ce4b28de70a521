//! The calls that a transaction on a snapshot has made and the answers that it got, kept in case it must be replayed.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

use super::borrowed::Variables;
use crate::inputs::Mark;
use crate::{Advice, Completion, Description, Error, ErrorKind, Row, Statement, Values, spool};

/// Answers are kept as they are up to this size, so that a short transaction hashes nothing.
const MAX_UNHASHED_SIZE: usize = 1024;
/// The buffers of a larger history are not kept for the session's next transaction.
const MAX_KEPT_SIZE: usize = 16 << 10;

// Tags in the answers. Lower numbers are those of values.
const END_OF_ROW: u8 = 0x10;
const END_OF_ROWS: u8 = 0x11;
const FAILED: u8 = 0x12;
const COMPLETED: u8 = 0x13;

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Status {
    #[default]
    Recording,
    /// The history outgrew `max_replay_size`.
    TooLarge,
    /// The client was told something that a replay cannot check, such as a timeout.
    Incomplete,
}

/// A call of the session's. Cursors are named by their numbers.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Call {
    Execute {
        statement: Statement,
        parameters: Range<usize>,
        /// The cursor that it opened, unless it failed.
        result: Option<(usize, Arc<Description>)>,
    },
    Fetch {
        cursor: usize,
        times: u64,
    },
    Finish {
        cursor: usize,
    },
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct History {
    pub status: Status,
    /// The session's variables as the transaction found them.
    pub variables: Variables,
    /// Each call, with the position in the recorded inputs at which it ended.
    pub calls: Vec<(Call, Mark)>,
    parameters: Values,
    pub answers: Answers,
    size: usize,
    limit: usize,
}

/// Everything that the client was told, or a hash of it.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Answers {
    bytes: Vec<u8>,
    seed: u64,
}

impl History {
    pub fn start(&mut self, variables: Variables, limit: usize) {
        self.status = Status::Recording;
        self.variables = variables;
        self.limit = limit;
        self.answers.seed = fastrand::u64(..);
    }

    pub fn stop(&mut self, status: Status) {
        self.clear();
        self.status = status;
    }

    pub fn clear(&mut self) {
        if self.size > MAX_KEPT_SIZE {
            *self = Self::default();
        }
        self.size = 0;
        self.calls.clear();
        self.parameters.clear();
        self.answers.bytes.clear();
    }

    #[inline]
    pub fn is_recording(&self) -> bool {
        self.status == Status::Recording
    }

    pub fn parameters(&self, range: Range<usize>) -> Values {
        range.map(|index| self.parameters.get(index)).collect()
    }

    pub fn add_execute(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        result: Result<(usize, &Arc<Description>), &Error>,
        mark: Mark,
    ) {
        if !self.grow(statement.size() + parameters.size()) {
            return;
        }
        let start = self.parameters.len();
        parameters
            .iter()
            .for_each(|value| self.parameters.push(value));
        let call = Call::Execute {
            statement: statement.clone(),
            parameters: start..self.parameters.len(),
            result: result
                .ok()
                .map(|(cursor, description)| (cursor, description.clone())),
        };
        self.calls.push((call, mark));
        if let Err(error) = result {
            self.add_error(error);
        }
    }

    pub fn add_fetch(
        &mut self,
        cursor: usize,
        result: &Result<Option<Row<'_>>, Error>,
        mark: Mark,
    ) {
        if let Some((call, end)) = self.calls.last_mut()
            && let Call::Fetch {
                cursor: last,
                times,
            } = call
            && *last == cursor
        {
            *times += 1;
            *end = mark;
        } else if self.grow(0) {
            self.calls.push((Call::Fetch { cursor, times: 1 }, mark));
        } else {
            return;
        }
        match result {
            Ok(row) => self.answers.add_row(*row),
            Err(error) => self.add_error(error),
        }
    }

    pub fn add_finish(&mut self, cursor: usize, completion: Completion, mark: Mark) {
        if self.grow(0) {
            self.calls.push((Call::Finish { cursor }, mark));
            self.answers.add_completion(completion);
        }
    }

    fn add_error(&mut self, error: &Error) {
        match is_transient(error) {
            true => self.stop(Status::Incomplete),
            false => self.answers.add_error(error),
        }
    }

    /// Counts a call with `size` bytes of text and parameters. Returns whether it may be added.
    fn grow(&mut self, size: usize) -> bool {
        self.size += size + size_of::<(Call, Mark)>();
        if self.size > self.limit {
            self.stop(Status::TooLarge);
        }
        self.is_recording()
    }
}

/// Whether the error was caused by circumstances, so that the same statement on the same data might not repeat it.
pub(super) fn is_transient(error: &Error) -> bool {
    error.advice() != Advice::Fix || error.kind() == ErrorKind::OutOfMemory
}

impl Answers {
    /// No answers yet, with the same seed so that they can be compared with these.
    pub fn blank(&self) -> Self {
        Self {
            bytes: Vec::new(),
            seed: self.seed,
        }
    }

    pub fn add_row(&mut self, row: Option<Row<'_>>) {
        for value in row.iter().flat_map(Row::iter) {
            let (tag, word, bytes) = spool::parts(value);
            self.add(tag, word, bytes);
        }
        self.bytes.push(row.map_or(END_OF_ROWS, |_| END_OF_ROW));
        self.fold();
    }

    pub fn add_error(&mut self, error: &Error) {
        // A violation's detail shows values from the database, so it is part of what the client was told.
        let violation = error.violation().into_iter().flat_map(|it| {
            let optional = [&it.column, &it.constraint, &it.detail];
            [&it.table]
                .into_iter()
                .chain(optional.into_iter().flatten())
        });
        for text in [error.message()]
            .into_iter()
            .chain(violation.map(|it| &**it))
        {
            self.add(FAILED, text.len() as u64, text.as_bytes());
        }
    }

    pub fn add_completion(&mut self, completion: Completion) {
        self.add(
            COMPLETED,
            completion.changes,
            &completion.last_insert_rowid.to_le_bytes(),
        );
    }

    fn add(&mut self, tag: u8, word: u64, bytes: &[u8]) {
        self.bytes.push(tag);
        self.bytes.extend(word.to_le_bytes());
        match bytes.len() > MAX_UNHASHED_SIZE {
            true => self.bytes.extend(self.hash(bytes)),
            false => self.bytes.extend_from_slice(bytes),
        }
        self.fold();
    }

    fn fold(&mut self) {
        if self.bytes.len() > MAX_UNHASHED_SIZE {
            let hash = self.hash(&self.bytes);
            self.bytes.clear();
            self.bytes.extend(hash);
        }
    }

    fn hash(&self, bytes: &[u8]) -> [u8; 16] {
        XxHash3_128::oneshot_with_seed(self.seed, bytes).to_le_bytes()
    }
}
