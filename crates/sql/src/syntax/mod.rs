//! A parser of SQLite's queries and changes to rows, which also reads the PostgreSQL spellings that people use.
//!
//! Each node knows exactly which bytes it came from, so that a translation can replace some of them and leave the
//! rest as the client wrote it. No library gives such spans for both grammars. Precedence is SQLite's.

mod call;
mod change;
mod expression;
mod from;
mod parser;
mod query;
mod tree;

pub use change::statement;
pub use expression::expression;
pub use parser::{DEEPEST, Parser, QUERY_DEPTH, too_complex};
pub use query::{query, row};
pub use tree::*;
