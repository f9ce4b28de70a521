//! Converts values between SQLite's storage classes and PostgreSQL's types, in text and in binary.
//!
//! A conversion either keeps the value or fails. The text forms are in `dolerite_sql::postgres::value`.

mod array;
mod decode;
mod encode;
mod numeric;

pub use decode::Decoder;
pub use dolerite_sql::postgres::scalar::parse_bool;
pub use encode::{encode, fits};

use super::error::{PgError, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Text = 0,
    Binary = 1,
}

impl Format {
    pub fn from_code(code: u16) -> Result<Self> {
        match code {
            0 => Ok(Self::Text),
            1 => Ok(Self::Binary),
            _ => Err(PgError::protocol(format!(
                "unsupported format code: {code}"
            ))),
        }
    }

    /// A list of formats is empty for all text, has one for all items, or has one for each.
    pub fn of_item(formats: &[Self], index: usize) -> Self {
        *formats
            .get(index)
            .or(formats.first())
            .unwrap_or(&Self::Text)
    }
}
