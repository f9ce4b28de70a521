//! Reads the definitions of tables, indexes, views and triggers, as `sqlite_schema` stores them and as clients send them.
//!
//! Each part is a range of bytes in the text, and expressions and queries are not looked into. The reader takes all of
//! SQLite's grammar and PostgreSQL's additions to it. It also takes some text that is neither: SQLite decides what is
//! valid.

mod change;
mod comment;
mod constraint;
mod cursor;
mod draft;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod identity;
mod names;
mod object;
mod table;
#[cfg(test)]
mod tests;

pub use change::{Alteration, Change, ColumnChange, Dependents, NewColumn, ObjectKind};
pub use constraint::{Action, Constraint, ForeignKey, Key, Rule, Term};
pub(crate) use cursor::Cursor;
pub use cursor::{Name, QualifiedName};
pub use draft::{Draft, Source, column_named, renamed};
pub(crate) use draft::{Edits, apply, as_default, default_as_expression};
pub(crate) use identity::{ALWAYS_IDENTITY, add_identity};
pub use names::{default_name, mentioned_names};
pub use object::{Definition, Event, Header, Index, Timing, Trigger, View};
pub use table::{Column, Table};

/// A range of bytes in the text of a definition.
pub type Span = std::ops::Range<usize>;
