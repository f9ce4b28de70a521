//! PostgreSQL's types and spellings, on SQLite.

pub mod array;
pub mod decimal;
pub(crate) mod json;
pub mod scalar;
pub mod text;
pub mod time;
mod types;
pub mod value;

pub use time::Zone;
pub use types::{Digits, Type};

use crate::Function;

/// The functions that translated statements call. Each name starts with `pg_`.
pub fn functions() -> impl Iterator<Item = &'static Function> {
    let families: &[&[Function]] = &[
        value::FUNCTIONS,
        decimal::FUNCTIONS,
        scalar::FUNCTIONS,
        array::FUNCTIONS,
        json::FUNCTIONS,
        text::FUNCTIONS,
        time::FUNCTIONS,
    ];
    families.iter().copied().flatten()
}

/// Whether `sql` may call one of [`functions`].
pub fn may_call_function(sql: &str) -> bool {
    memchr::memmem::find(sql.as_bytes(), b"pg_").is_some()
}
