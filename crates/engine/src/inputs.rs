//! The random bytes and clock readings that a transaction has drawn, recorded so that a replay draws the same.

use std::ops::Range;
use std::time::UNIX_EPOCH;

use dolerite_platform::clock;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct RecordedInputs {
    pub random: Input,
    clock: Input,
    /// The time at which PostgreSQL's `now()` has stopped the transaction's clock.
    stopped_at: Option<i64>,
    /// Where the newest statement's draws begin.
    statement_start: Mark,
    #[serde(skip)]
    is_playing: bool,
}

/// A position in both inputs.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Mark {
    random: usize,
    clock: usize,
    is_stopped: bool,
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
    /// The milliseconds since 1970, even if the transaction's clock has stopped.
    pub fn running_time(&mut self) -> i64 {
        let mut bytes = [0; 8];
        self.clock.draw(&mut bytes, |bytes| {
            let since = clock::wall_time().duration_since(UNIX_EPOCH);
            bytes.copy_from_slice(&(since.unwrap_or_default().as_millis() as i64).to_le_bytes());
        });
        i64::from_le_bytes(bytes)
    }

    /// SQLite's `'now'`. It stops with `now()`, or a row that took `DEFAULT now()` would be later than `now()`.
    pub fn time(&mut self) -> i64 {
        self.stopped_at.unwrap_or_else(|| self.running_time())
    }

    /// PostgreSQL's `now()`, which is the same for the rest of the transaction.
    pub fn stop_clock(&mut self) -> i64 {
        let time = self.time();
        *self.stopped_at.insert(time)
    }

    pub fn start_clock(&mut self) {
        self.stopped_at = None;
    }

    /// Drops the recording of a transaction that has been replayed and goes on.
    pub fn finish_replay(&mut self) {
        *self = Self {
            stopped_at: self.stopped_at,
            ..Self::default()
        };
    }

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
        self.stopped_at
            .take_if(|_| !self.statement_start.is_stopped);
    }

    pub fn mark(&self) -> Mark {
        Mark {
            random: self.random.bytes.len(),
            clock: self.clock.bytes.len(),
            is_stopped: self.stopped_at.is_some(),
        }
    }

    /// Whether a replay is under way.
    pub fn is_playing(&self) -> bool {
        self.is_playing
    }

    pub fn has_overflowed(&self) -> bool {
        self.random.has_overflowed || self.clock.has_overflowed
    }

    /// Stops recording, and gives the next draws what was recorded between two marks.
    pub fn play(&mut self, from: Mark, to: Mark) {
        self.stopped_at.take_if(|_| !from.is_stopped);
        self.is_playing = true;
        self.begin_statement(0);
        self.random.playing = from.random..to.random;
        self.clock.playing = from.clock..to.clock;
    }
}
