//! One statement's text, and what its words say about it. Every protocol goes by this one reading.
//!
//! For SQLite's own statements the words only choose the quickest route. One that they misjudge still runs
//! correctly, and one that they do not know goes to SQLite as it is. The commands that SQLite never sees are read
//! to their end.

mod accounts;
mod classification;
mod command;
mod connection;
mod databases;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod requirements;
mod settings;
mod transaction;
mod words;

use std::hash::BuildHasher;
use std::ops::Deref;
use std::sync::Arc;

use foldhash::fast::FixedState;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Kind, tokens};

pub use accounts::{AccountCommand, AccountRequest, Privileges, UserOptions};
pub use classification::{Classification, HEADER_FIELDS, Verb};
pub use command::{Command, Listing, Subject};
pub use connection::ConnectionCommand;
pub use databases::{AsOf, DatabaseCommand, NewDatabase, Source};
pub use requirements::{Requirements, RowLock, SchemaRead};
pub use settings::{Assignment, DEFAULT_READ_ONLY, READ_ONLY};
pub use transaction::Begin;
pub use words::Words;

#[derive(Clone, Debug)]
pub struct Statement(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    sql: Box<str>,
    hash: u64,
    classification: Classification,
    /// Only a statement from PostgreSQL's port has them.
    requirements: Option<Requirements>,
}

impl Statement {
    pub fn new(sql: &str) -> Self {
        Self::with(sql, None)
    }

    /// A statement that PostgreSQL's port has translated, whether or not that changed its text.
    pub fn translated(sql: &str, requirements: Requirements) -> Self {
        Self::with(sql, Some(requirements))
    }

    fn with(sql: &str, requirements: Option<Requirements>) -> Self {
        Self(Arc::new(Inner {
            sql: sql.into(),
            hash: FixedState::default().hash_one(sql),
            classification: Classification::of(sql),
            requirements,
        }))
    }

    #[inline]
    pub fn sql(&self) -> &str {
        &self.0.sql
    }

    /// A hash of the text, which is the same on every node.
    #[inline]
    pub fn hash(&self) -> u64 {
        self.0.hash
    }

    #[inline]
    pub fn is_translated(&self) -> bool {
        self.0.requirements.is_some()
    }

    #[inline]
    pub fn schema_reads(&self) -> &[Arc<SchemaRead>] {
        (self.0.requirements.as_ref()).map_or(&[], |required| &required.schema)
    }

    #[inline]
    pub fn row_lock(&self) -> Option<RowLock> {
        self.0.requirements.as_ref()?.lock
    }

    /// This and [`Statement::has_returning`] read the whole text.
    pub fn has_parameters(&self) -> bool {
        tokens(self.sql()).any(|token| token.kind == Kind::Parameter)
    }

    pub fn has_returning(&self) -> bool {
        tokens(self.sql()).any(|token| token.is("RETURNING"))
    }

    /// Roughly the bytes that the statement takes in a message.
    pub fn size(&self) -> usize {
        self.sql().len() + self.0.requirements.as_ref().map_or(0, Requirements::size)
    }
}

impl Deref for Statement {
    type Target = Classification;

    #[inline]
    fn deref(&self) -> &Classification {
        &self.0.classification
    }
}

/// Statements with the same text compile to the same program.
impl PartialEq for Statement {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.sql() == other.sql()
    }
}

impl Serialize for Statement {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        (self.sql(), &self.0.requirements).serialize(to)
    }
}

impl<'a> Deserialize<'a> for Statement {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        let (sql, requirements) = <(&str, _)>::deserialize(from)?;
        Ok(Self::with(sql, requirements))
    }
}
