//! What the catalog asks of the connection and of the node on which a statement runs.

use std::any::Any;
use std::sync::Arc;

use super::Schema;
use crate::{Result, Value};

pub type Memory = dyn Any + Send + Sync;

/// The connection that is running a statement.
pub trait Host {
    fn database_name(&self) -> &str;

    /// Whether SQLite has opened its temporary database. A query on it would, in a connection that others will use.
    fn has_temporary_database(&self) -> bool;

    /// The schema as the statement sees it: that of [`Schema::load`], perhaps from a cache.
    fn schema(&self) -> Result<Arc<Schema>>;

    /// Runs a query in the statement's transaction. Returns `false` if SQLite finds a mistake in it, as it does in
    /// a view whose table is gone.
    fn query(&self, sql: &str, visit: &mut dyn FnMut(&[Value<'_>])) -> Result<bool>;

    /// An account for the memory of one schema, which is given back when the account is dropped.
    fn memory(&self) -> Box<Memory>;

    /// Adds to an account that this or another connection has made.
    fn reserve(&self, memory: &Memory, bytes: usize) -> Result<()>;

    fn keywords(&self) -> Vec<String>;

    fn users(&self) -> Result<Users>;

    /// The databases that the session's user may read.
    fn databases(&self) -> Result<Vec<Database>>;
}

/// The users that the session's user may know of, who is one of them.
pub struct Users {
    pub current: String,
    pub all: Vec<User>,
}

pub struct User {
    pub name: String,
    pub is_superuser: bool,
    /// What the user has been granted on the session's database.
    pub grant: Option<Grant>,
}

pub struct Database {
    pub name: String,
    /// The size in bytes, if this node has a copy.
    pub size: Option<u64>,
    /// The grants of those users that the session's user may know of.
    pub grants: Vec<(String, Grant)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Grant {
    Read,
    Write,
}
