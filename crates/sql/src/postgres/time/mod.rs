//! `date`, `time`, `timestamp`, `timestamptz` and `interval`.
//!
//! Each is stored as text. This port writes one spelling, that of SQLite's `CURRENT_TIMESTAMP` with the decimals that
//! a value needs, and keeps a `timestamptz` in UTC. Imports and other protocols write other spellings, so values are
//! compared by what they mean and not by their text.

mod arithmetic;
mod bounds;
mod calendar;
mod fields;
mod functions;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod input;
mod interval;
mod interval_input;
mod moment;
pub(super) mod rules;
mod scanner;
mod template;
mod unit;
mod value;
mod zone;

pub(super) use functions::FUNCTIONS;
pub(crate) use interval_input::with_fields;
pub(super) use value::{cast, parse, print};
pub use value::{from_binary, is_temporal, to_binary, unreadable_hint};
pub use zone::{Style, Zone};
