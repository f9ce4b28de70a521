//! Booleans, integers, floats, `bytea` and `uuid`.

mod cast;
mod compare;
mod extreme;
mod forms;
mod functions;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod rules;

pub(super) use cast::cast;
pub(super) use compare::{in_query, is_stored_uuid, join_by_index, join_keys};
pub use forms::{boolean, bytes, integer, narrow, parse_bool, real, uuid};
pub(super) use forms::{infinity, is_in_range, parse, print};
pub(super) use functions::FUNCTIONS;
pub(super) use rules::Rules;

use super::Type;

/// Whether [`cast`] converts to and from the type.
pub(super) fn takes(kind: Type) -> bool {
    kind.is_number() || kind.is_text() || matches!(kind, Type::Bool | Type::Bytea | Type::Uuid)
}
