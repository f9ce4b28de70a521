//! What the server knows about SQL without running it.
//!
//! Every protocol uses the tokens, the values and the kinds of statement. Only PostgreSQL's port uses [`postgres`],
//! which parses a statement, binds its names and types, and emits SQLite.

pub mod definition;
mod error;
mod function;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod postgres;
pub mod statement;
mod syntax;
mod token;
mod value;

pub use error::{Code, Error, Result, excerpt};
pub use function::{Aggregate, Body, Function};
pub use statement::{Statement, Verb};
pub use token::{
    Kind, Reader, Token, Tokens, postgres_tokens, quote_name, quote_text, split, split_postgres,
    tokens,
};
pub use value::{Datum, Row, Value, Values};
