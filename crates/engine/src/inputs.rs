//! The random bytes and clock readings that a transaction has drawn, recorded so that a replay draws the same.

use std::ops::Range;

use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct RecordedInputs {
    pub random: Input,
    pub clock: Input,
    /// Where the newest statement's draws begin.
    statement_start: Mark,
}

/// A position in both inputs.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Mark {
    random: usize,
    clock: usize,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Input {
    bytes: Vec<u8>,
    /// How many bytes may be recorded. Zero turns recording off.
    limit: usize,
    has_overflowed: bool,
    /// The recorded bytes that the next draws get during a replay.
    playing: Range<usize>,
}

impl Input {
    /// Fills `buffer` from the recording if one is playing and has enough, and otherwise from `source`.
    pub fn draw(&mut self, buffer: &mut [u8], source: impl FnOnce(&mut [u8])) {
        if buffer.len() <= self.playing.len() {
            buffer.copy_from_slice(&self.bytes[self.playing.start..][..buffer.len()]);
            self.playing.start += buffer.len();
            return;
        }
        source(buffer);
        if self.bytes.len() + buffer.len() <= self.limit {
            self.bytes.extend_from_slice(buffer);
        } else if self.limit > 0 {
            self.has_overflowed = true;
        }
    }
}

impl RecordedInputs {
    /// Records the statement's draws, as long as each input stays within `limit` bytes.
    pub fn begin_statement(&mut self, limit: usize) {
        self.random.limit = limit;
        self.clock.limit = limit;
        self.statement_start = self.mark();
    }

    /// Forgets the draws of a statement that starts again, since a replay runs it only once.
    pub fn forget_statement(&mut self) {
        self.random.bytes.truncate(self.statement_start.random);
        self.clock.bytes.truncate(self.statement_start.clock);
    }

    pub fn mark(&self) -> Mark {
        Mark {
            random: self.random.bytes.len(),
            clock: self.clock.bytes.len(),
        }
    }

    pub fn has_overflowed(&self) -> bool {
        self.random.has_overflowed || self.clock.has_overflowed
    }

    /// Stops recording, and gives the next draws what was recorded between two marks.
    pub fn play(&mut self, from: Mark, to: Mark) {
        self.begin_statement(0);
        self.random.playing = from.random..to.random;
        self.clock.playing = from.clock..to.clock;
    }
}
