//! What must hold whatever a PostgreSQL client sends.

mod commands;
mod messages;
mod sql;
mod sqlite;
#[cfg(test)]
mod tests;
mod values;

pub use super::copy::fuzz::COPY;
pub use commands::{CALLS, PIECES};
pub use messages::{LOGINS, MESSAGES};
pub use sql::SQL;
pub use values::VALUES;
