//! Exit statuses. Scripts rely on them; `help.rs` and `docs/operations.md` list them.

use std::fmt;
use std::process::ExitCode;

/// A failure that has a status of its own. Any other has 1, and clap gives 2 for bad usage.
#[derive(Debug)]
pub enum Failure {
    /// In the flags, the environment or the `--config` file. systemd does not restart after one.
    Mistake(String),
    NoReply(String),
    NotAllowed(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Mistake(message) | Self::NoReply(message) | Self::NotAllowed(message)) = self;
        formatter.write_str(message)
    }
}

impl std::error::Error for Failure {}

/// Marks an error as one that trying again with the same flags cannot mend.
pub fn mistake(error: impl Into<anyhow::Error>) -> anyhow::Error {
    Failure::Mistake(format!("{:#}", error.into())).into()
}

pub fn status(error: &anyhow::Error) -> ExitCode {
    ExitCode::from(match error.downcast_ref() {
        None => 1,
        Some(Failure::Mistake(_)) => 2,
        Some(Failure::NoReply(_)) => 3,
        Some(Failure::NotAllowed(_)) => 4,
    })
}
