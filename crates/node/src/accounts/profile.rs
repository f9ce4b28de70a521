//! What a user may do here, so that a tool can offer only that.

use serde::Serialize;

use super::{Access, Identity};
use crate::{Node, Result};

#[derive(Serialize)]
pub struct Profile {
    user: String,
    is_superuser: bool,
    requires_login: bool,
    databases: Vec<Usable>,
}

#[derive(Serialize)]
struct Usable {
    name: String,
    may_write: bool,
    holds_jobs: bool,
}

impl Node {
    pub async fn profile(&self, identity: &Identity) -> Result<Profile> {
        self.catch_up_briefly().await;
        let requires_login = self.requires_login();
        // An operator can still log in to a node that is out of touch, to see its status.
        let is_current = self.accounts.directory().check_is_current().is_ok();
        let visible = match is_current {
            true => self.databases_visible_to(identity)?,
            false => Vec::new(),
        };
        let directory = self.accounts.directory();
        let mut databases = Vec::new();
        for database in visible {
            let access = directory.access(identity, database.database_id)?;
            databases.push(Usable {
                name: database.name.clone(),
                may_write: matches!(access, Some(Access::Write)),
                holds_jobs: database.name == self.jobs_database(),
            });
        }
        Ok(Profile {
            user: identity.user().to_owned(),
            is_superuser: directory.restricted_user(identity)?.is_none(),
            requires_login,
            databases,
        })
    }
}
