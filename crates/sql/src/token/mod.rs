//! Reading SQL text without compiling it: tokens, statement boundaries and quoting.
//!
//! Nothing here decides whether SQL is valid. That is SQLite's job.

mod lexer;
mod postgres;
mod reader;
mod split;

pub use lexer::{Kind, Token, Tokens, postgres_tokens, tokens};
pub(crate) use postgres::string_value;
pub use reader::Reader;
pub use split::{split, split_postgres};

/// Writes `name` as an identifier.
pub fn quote_name(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Writes `text` as a string literal.
pub fn quote_text(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}
