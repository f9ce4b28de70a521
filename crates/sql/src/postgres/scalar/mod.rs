//! Booleans, integers, floats, `bytea` and `uuid`.

mod forms;

pub use forms::{boolean, bytes, integer, narrow, parse_bool, real, uuid};
pub(super) use forms::{infinity, parse, print};
