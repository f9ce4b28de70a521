//! What a client can change with `SET`.

use std::time::Duration;

use dolerite_store::CommitNumber;
use serde::{Deserialize, Serialize};

use crate::Limits;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReadConsistency {
    Linearizable,
    Local,
}

/// A timeout of zero means none. The engine does not enforce the last two settings: its caller does, before a
/// statement that [`Session::would_read`](super::Session::would_read).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub synchronous_commit: bool,
    pub statement_timeout: Duration,
    pub lock_timeout: Duration,
    pub read_consistency: ReadConsistency,
    pub min_commit_number: CommitNumber,
}

impl Settings {
    /// The server's own statements have no timeout.
    pub(super) fn new(limits: &Limits, is_for_client: bool) -> Self {
        Self {
            synchronous_commit: true,
            statement_timeout: if is_for_client {
                limits.statement_timeout
            } else {
                Duration::ZERO
            },
            lock_timeout: limits.lock_timeout,
            read_consistency: ReadConsistency::Linearizable,
            min_commit_number: CommitNumber::default(),
        }
    }
}
