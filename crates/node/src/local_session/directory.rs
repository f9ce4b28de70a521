//! Tells PostgreSQL's catalog of the users and databases that a session's user may know of, as `SHOW` would.

use std::collections::BTreeMap;
use std::sync::Arc;

use dolerite_engine::sql::postgres::catalog::{Database, Grant, User, Users};
use dolerite_engine::{Directory, Result};
use dolerite_store::DatabaseId;
use parking_lot::Mutex;

use super::Components;
use crate::accounts::Access;
use crate::identity::Identity;

pub(super) struct SessionDirectory {
    components: Arc<Components>,
    database: DatabaseId,
    identity: Mutex<Identity>,
}

impl SessionDirectory {
    pub fn new(components: Arc<Components>, database: DatabaseId, identity: Identity) -> Self {
        Self {
            components,
            database,
            identity: Mutex::new(identity),
        }
    }

    pub fn set_identity(&self, identity: &Identity) {
        self.identity.lock().clone_from(identity);
    }
}

fn grant(access: Access) -> Grant {
    match access {
        Access::Read => Grant::Read,
        Access::Write => Grant::Write,
    }
}

impl Directory for SessionDirectory {
    fn users(&self) -> Result<Users> {
        let identity = self.identity.lock().clone();
        let directory = self.components.accounts.directory();
        let mut all = Vec::from_iter(directory.users_visible_to(&identity)?.iter().map(|user| {
            let here = user.grants().find(|(id, _)| *id == self.database);
            User {
                name: user.name().to_owned(),
                is_superuser: user.is_superuser(),
                grant: here.map(|(_, access)| grant(access)),
            }
        }));
        let current = identity.user().to_owned();
        // While the server has no users, a client goes by any name and may do everything.
        if !directory.has_users() {
            all.push(User {
                name: current.clone(),
                is_superuser: true,
                grant: None,
            });
        }
        Ok(Users { current, all })
    }

    fn databases(&self) -> Result<Vec<Database>> {
        let identity = self.identity.lock().clone();
        let visible = self.components.commands.catalog.visible_to(&identity)?;
        let mut grants = BTreeMap::<_, Vec<_>>::new();
        for user in self
            .components
            .accounts
            .directory()
            .users_visible_to(&identity)?
        {
            for (id, access) in user.grants() {
                let entry = (user.name().to_owned(), grant(access));
                grants.entry(id).or_default().push(entry);
            }
        }
        let databases = visible.into_iter().map(|(placement, _)| {
            let copy = self.components.placements.local_copy(&placement);
            let state = copy.map(|(_, _, copy)| copy.state());
            Database {
                size: state.map(|state| u64::from(state.page_size) * u64::from(state.page_count)),
                grants: grants.remove(&placement.database_id).unwrap_or_default(),
                name: placement.name,
            }
        });
        Ok(databases.collect())
    }
}
