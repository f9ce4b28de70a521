//! What must hold whatever a PostgreSQL client sends.

mod messages;
mod values;

pub use super::copy::fuzz::COPY;
pub use messages::{LOGINS, MESSAGES};
pub use values::VALUES;
