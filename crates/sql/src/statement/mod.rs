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
mod settings;
mod transaction;
mod words;

use std::hash::BuildHasher;
use std::ops::Deref;
use std::sync::Arc;

use foldhash::fast::FixedState;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use accounts::{AccountCommand, AccountRequest, Privileges, UserOptions};
pub use classification::{Classification, HEADER_FIELDS, Verb};
pub use command::{Command, Listing, Subject};
pub use connection::ConnectionCommand;
pub use databases::{AsOf, DatabaseCommand, NewDatabase, Source};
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
}

impl Statement {
    pub fn new(sql: &str) -> Self {
        Self(Arc::new(Inner {
            sql: sql.into(),
            hash: FixedState::default().hash_one(sql),
            classification: Classification::of(sql),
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
}

impl Deref for Statement {
    type Target = Classification;

    #[inline]
    fn deref(&self) -> &Classification {
        &self.0.classification
    }
}

impl PartialEq for Statement {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.sql() == other.sql()
    }
}

impl Serialize for Statement {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.sql())
    }
}

impl<'a> Deserialize<'a> for Statement {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        <&str>::deserialize(from).map(Self::new)
    }
}
