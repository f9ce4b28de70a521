//! Patterns, and the functions on text that SQLite lacks.

pub(super) mod argument;
mod class;
mod functions;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod glob;
mod like;
mod pattern;
mod regex;

pub(super) use functions::FUNCTIONS;
pub use functions::quote_ident;
