//! Exit statuses. Scripts rely on them; `help.rs` and `docs/operations.md` list them.

use std::process::ExitCode;

/// A failure that has a status of its own. Any other has 1, and clap gives 2 for bad usage.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// A mistake in the flags, the environment or the `--config` file. systemd does not restart the server after one.
    #[error("{0}")]
    Mistake(String),
    #[error("{0}")]
    NoReply(String),
    #[error("{0}")]
    NotAllowed(String),
}

/// Marks an error as one that a retry with the same flags cannot fix.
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
