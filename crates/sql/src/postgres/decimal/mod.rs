//! PostgreSQL's `numeric`, a decimal of any length, as SQLite's integers and reals.

mod stored;

pub use stored::{parse, text};
