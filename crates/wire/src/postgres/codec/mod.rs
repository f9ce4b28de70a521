//! Converts values between SQLite's storage classes and PostgreSQL's types, in text and in binary.
//!
//! A conversion either keeps the value or fails. SQLite has no booleans, dates or UUIDs, so each
//! is stored in one form, whatever the driver's spelling, and equal values compare equal:
//! 0 and 1, `2026-01-31`, `2026-01-31 12:00:00.25`, and lower-case hex with hyphens.

mod datetime;
mod decode;
mod encode;
mod numeric;

use std::fmt;
use std::io::Write;

pub use decode::{Decoder, parse_bool};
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

fn print(out: &mut Vec<u8>, text: fmt::Arguments<'_>) {
    out.write_fmt(text).expect("a Vec takes any write");
}
