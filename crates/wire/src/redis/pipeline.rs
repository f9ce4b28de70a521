//! How long the writes of one pipeline may wait.
//!
//! go-redis sends a whole pipeline again if its replies take more than 3 or 5 seconds, which would repeat the
//! writes that had run. So a pipeline that is held up must be answered sooner than that.

use std::time::Duration;

use dolerite_node::cache::Batch;
use dolerite_node::{Advice, Error};

/// The longest that a pipeline's writes wait for the write lock or for a leader.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// A new pipeline begins whenever all that the client has sent has been answered.
#[derive(Default)]
pub struct Pipeline {
    has_written: bool,
    /// Why a write could not run. The later ones get this error too, and do not wait as long again.
    failure: Option<Error>,
}

impl Pipeline {
    /// How long `batch` may wait, given `--lock-timeout`. Zero is no limit.
    pub fn admit(&mut self, batch: &Batch, lock_timeout: Duration) -> Result<Duration, Error> {
        if !batch.writes() {
            return Ok(lock_timeout);
        }
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let is_first = !std::mem::replace(&mut self.has_written, true);
        let is_alone = is_first && (batch.is_atomic || batch.commands.len() == 1);
        Ok(match lock_timeout {
            _ if is_alone => lock_timeout,
            Duration::ZERO => LONGEST_WAIT,
            _ => lock_timeout.min(LONGEST_WAIT),
        })
    }

    pub fn record_failure(&mut self, error: &Error) {
        if error.advice() == Advice::Retry {
            self.failure = Some(error.clone());
        }
    }
}
