//! `pg_catalog` and `information_schema`: tables and functions that describe the schema, the users and the databases.
//!
//! The engine gives SQLite each [`Table`] as a virtual table, and all the functions as the one function [`CALL`].
//! Both run within the client's statement and read the schema through its connection, the [`Host`]. So they see what
//! the statement sees, and are repeated in a replay like any other read.

mod columns;
mod definitions;
mod functions;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod host;
mod load;
mod model;
mod oid;
mod references;
mod rights;
mod rules;
mod schema;
mod session;
mod sizes;
mod tables;
mod types;

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;

pub use functions::CALL;
pub use host::{Database, Grant, Host, Memory, User, Users};
pub(super) use rules::{Rules, is_shown_by_name, show_members};
pub use schema::Schema;
pub(super) use session::{FUNCTIONS, SETTINGS_COLUMNS, settings_query};
pub use session::{SessionFacts, Setting};
pub use tables::{Column, Groups, Table};

use super::Relations;
use crate::{Code, Datum, Error, Result, Value};
use model::{Namespace, Relation};
use oid::Lookup;
use rights::Role;

/// Whether translated SQL lists users or databases, which a node may know of later than of its own databases' commits.
pub fn lists_users_or_databases(sql: &str) -> bool {
    const NAMES: [&str; 5] = [
        "pg_database",
        "pg_roles",
        "pg_authid",
        "pg_user",
        "pg_auth_members",
    ];
    Table::named_in(sql).any(|table| NAMES.contains(&table.name()))
}

/// What one statement has learnt from its host. Each thing is asked for once, so that the statement's answers agree.
#[derive(Default)]
pub struct Cache {
    schema: OnceCell<Arc<Schema>>,
    /// The session's user is the first.
    roles: OnceCell<Vec<Role>>,
    databases: OnceCell<Vec<Database>>,
    /// What the binder has read in finding the types of views' columns.
    bound_relations: RefCell<Relations>,
    sizes: sizes::Sizes,
    /// These are for keys, by their table's OID and their position in it.
    lookups: RefCell<HashMap<(u32, usize), Rc<Lookup>>>,
}

/// The catalog as one statement sees it.
#[derive(Clone, Copy)]
pub struct Catalog<'a> {
    host: &'a dyn Host,
    cache: &'a Cache,
}

fn get_or_load<T>(cell: &OnceCell<T>, load: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(loaded) => Ok(loaded),
        None => load().map(|loaded| cell.get_or_init(|| loaded)),
    }
}

impl<'a> Catalog<'a> {
    pub fn new(host: &'a dyn Host, cache: &'a Cache) -> Self {
        Self { host, cache }
    }

    /// Runs [`CALL`].
    pub fn call(self, arguments: &[Value<'_>]) -> Result<Datum> {
        functions::call(self, arguments)
    }

    fn database_name(self) -> &'a str {
        self.host.database_name()
    }

    fn schema(self) -> Result<&'a Schema> {
        Ok(get_or_load(&self.cache.schema, || self.host.schema())?)
    }

    fn relations(self) -> Result<&'a [Relation]> {
        Ok(&self.schema()?.relations)
    }

    /// The OID of the relation at a position, or 0 for none.
    fn oid_at(self, position: Option<usize>) -> Result<u32> {
        let relations = self.relations()?;
        Ok(position.map_or(0, |position| relations[position].oid))
    }

    fn columns(self, relation: &'a Relation) -> Result<&'a [model::Column]> {
        if let Some(columns) = relation.columns.get() {
            return Ok(columns);
        }
        let found = columns::find(self, relation)?;
        let names = found.iter().map(|column| column.name.len());
        let size = size_of_val(&found[..]) + names.sum::<usize>();
        self.schema()?.reserve(self.host, size)?;
        Ok(relation.columns.get_or_init(|| found))
    }

    fn namespaces(self) -> Result<&'static [Namespace]> {
        Ok(&Namespace::ALL[usize::from(!self.schema()?.has_temporary_objects)..])
    }

    fn roles(self) -> Result<&'a [Role]> {
        let load = || {
            let Users { current, mut all } = self.host.users()?;
            all.sort_by_key(|user| user.name != current);
            let roles = all.into_iter().map(Role::from);
            Ok(roles.chain([Role::owner()]).collect())
        };
        Ok(get_or_load(&self.cache.roles, load)?)
    }

    fn current_role(self) -> Result<&'a Role> {
        let first = self.roles()?.first().filter(|role| role.is_user());
        first.ok_or_else(|| Error::new(Code::UndefinedObject, "this session has no user"))
    }

    fn role(self, oid: u32) -> Result<Option<&'a Role>> {
        Ok(self.roles()?.iter().find(|role| role.oid == oid))
    }

    fn role_named(self, name: &str) -> Result<Option<&'a Role>> {
        Ok(self.roles()?.iter().find(|role| role.name == name))
    }

    fn databases(self) -> Result<&'a [Database]> {
        Ok(get_or_load(&self.cache.databases, || {
            self.host.databases()
        })?)
    }

    fn lookup(
        self,
        key: (u32, usize),
        make: impl FnOnce() -> Result<Lookup>,
    ) -> Result<Rc<Lookup>> {
        if let Some(lookup) = self.cache.lookups.borrow().get(&key) {
            return Ok(lookup.clone());
        }
        let lookup = Rc::new(make()?);
        self.cache.lookups.borrow_mut().insert(key, lookup.clone());
        Ok(lookup)
    }
}
