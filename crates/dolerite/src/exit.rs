//! Exit statuses. Scripts rely on them; `help.rs` and `docs/operations.md` list them.

use std::fmt;
use std::process::ExitCode;

/// A failure that has a status of its own. Any other has 1, and clap gives 2 for bad usage.
#[derive(Debug)]
pub enum Failure {
    NoReply(String),
    NotAllowed(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::NoReply(message) | Self::NotAllowed(message)) = self;
        formatter.write_str(message)
    }
}

impl std::error::Error for Failure {}

pub fn status(error: &anyhow::Error) -> ExitCode {
    ExitCode::from(match error.downcast_ref() {
        None => 1,
        Some(Failure::NoReply(_)) => 3,
        Some(Failure::NotAllowed(_)) => 4,
    })
}
