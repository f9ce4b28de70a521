//! The parts of reporting an error that several protocols share.

use dolerite_node::{Advice, Error, ErrorKind};

/// SQL can raise a message of any length.
const LONGEST_MESSAGE: usize = 4096;

/// As much of `message` as a client is sent.
pub fn truncated(message: &str) -> &str {
    &message[..message.floor_char_boundary(LONGEST_MESSAGE)]
}

pub fn advice_name(advice: Advice) -> &'static str {
    match advice {
        Advice::Fix => "fix",
        Advice::Retry => "retry",
        Advice::OutcomeUnknown => "unknown",
    }
}

pub fn is_constraint_violation(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(
        error.kind(),
        UniqueViolation
            | NotNullViolation
            | ForeignKeyViolation
            | CheckViolation
            | ConstraintViolation
    )
}
