//! PostgreSQL's types and spellings, on SQLite.

pub mod array;
mod bind;
pub mod catalog;
pub(crate) mod ddl;
pub mod decimal;
mod emit;
pub(crate) mod json;
mod rules;
pub mod scalar;
mod template;
pub mod text;
pub mod time;
mod translate;
mod types;
pub mod value;

pub use bind::{Relations, Schema};
pub use emit::{Given, Inferred};
pub use template::parameterize;
pub use time::Zone;
pub use translate::{Context, Translation, translate};
pub use types::{Digits, Type};

use crate::Function;

/// The functions that translated statements call. Each name starts with `pg_`.
pub fn functions() -> impl Iterator<Item = &'static Function> {
    let families: &[&[Function]] = &[
        value::FUNCTIONS,
        catalog::FUNCTIONS,
        decimal::FUNCTIONS,
        scalar::FUNCTIONS,
        rules::FUNCTIONS,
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
