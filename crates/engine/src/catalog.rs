//! What a connection keeps for PostgreSQL's catalog, whose tables and functions the `sql` crate defines.

use std::rc::Rc;
use std::sync::{Arc, Weak};

use dolerite_sql::postgres::catalog::{Cache, Database, Schema, Users};
use parking_lot::Mutex;

use crate::{Result, SchemaVersion};

/// What the node tells one session of users and databases. Each list has only what the session's user may know of.
pub trait Directory: Send + Sync {
    fn users(&self) -> Result<Users>;

    fn databases(&self) -> Result<Vec<Database>>;
}

/// The model of the schema that a database's connections made last. It goes when the last of them that used it does.
#[derive(Clone, Default)]
pub(crate) struct SharedSchema(Arc<Mutex<(SchemaVersion, Weak<Schema>)>>);

#[derive(Default)]
pub(crate) struct CatalogState {
    pub shared: SharedSchema,
    version: SchemaVersion,
    schema: Option<Arc<Schema>>,
    cache: Option<Rc<Cache>>,
}

impl CatalogState {
    /// Call it before each statement, and when the schema changes.
    #[inline]
    pub fn reset(&mut self, version: SchemaVersion) {
        self.cache = None;
        if self.version != version {
            (self.version, self.schema) = (version, None);
        }
    }

    pub fn cache(&mut self) -> Rc<Cache> {
        self.cache.get_or_insert_default().clone()
    }

    /// The model of the current schema, if any connection has made it.
    pub fn schema(&mut self) -> Option<Arc<Schema>> {
        if self.schema.is_none() {
            let (version, schema) = &*self.shared.0.lock();
            self.schema = (*version == self.version).then(|| schema.upgrade())?;
        }
        self.schema.clone()
    }

    /// A statement that writes may be changing the schema before its version says so. What it has made is not shared.
    pub fn keep(&mut self, schema: &Arc<Schema>, has_written: bool) {
        if self.version.private == 0 && !has_written {
            *self.shared.0.lock() = (self.version, Arc::downgrade(schema));
        }
        self.schema = Some(schema.clone());
    }
}
