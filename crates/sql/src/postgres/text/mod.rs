//! Patterns, and the functions on text that SQLite lacks.

pub(super) mod argument;
mod class;
mod functions;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod glob;
mod hash;
mod like;
pub(super) mod operand;
mod pattern;
mod regex;
mod rules;

pub use functions::quote_ident;
pub(super) use functions::{FUNCTIONS, matches};
pub(super) use rules::Rules;
