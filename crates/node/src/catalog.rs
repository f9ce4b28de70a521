//! The databases as clients see them: finding, creating, moving and dropping them by name, within a user's rights.
//!
//! No answer reveals a creation or a drop that could still be lost.

use std::sync::Arc;

use dolerite_cluster::{Cluster, Placement};
use dolerite_engine::{Error, ErrorKind, Result};
use dolerite_runtime::Runtime;
use dolerite_store::{Database, SealedFile};
use serde::Serialize;

use crate::accounts::{Access, Accounts};
use crate::cluster_view::ClusterView;
use crate::config::is_reserved;
use crate::error::{invalid, unknown_database};
use crate::identity::Identity;
use crate::placement::{Coordinator, Placements};
use crate::tasks::run_to_completion;

pub struct Catalog {
    pub(crate) view: Arc<ClusterView>,
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) placements: Arc<Placements>,
    pub(crate) coordinator: Arc<Coordinator>,
    pub(crate) accounts: Arc<Accounts>,
    pub(crate) jobs_database: String,
}

/// What a user may do on this server, so that a tool such as the console can offer only that.
#[derive(Serialize)]
pub struct Profile {
    user: String,
    is_superuser: bool,
    requires_login: bool,
    databases: Vec<UsableDatabase>,
}

#[derive(Serialize)]
struct UsableDatabase {
    name: String,
    may_write: bool,
    holds_jobs: bool,
}

impl Catalog {
    pub fn database_count(&self) -> usize {
        self.placements.all_existing().map_or(0, |all| all.len())
    }

    /// A database that `identity` may not read gives the same error as one that does not exist.
    pub(crate) fn find(&self, identity: &Identity, name: &str) -> Result<(Placement, Access)> {
        let directory = self.accounts.directory();
        // The login is checked first, so that one which has lapsed gets the same answer for every name.
        directory.check_is_current()?;
        directory.restricted_user(identity)?;
        let placement = self.placements.existing(name)?;
        let access = directory.access(identity, placement.database_id)?;
        Ok((placement, access.ok_or_else(|| unknown_database(name))?))
    }

    /// Finds the database for a new session. Also returns whether the search has passed shard 0's read barrier,
    /// in which case a first read in that shard needs no other.
    pub(crate) async fn find_for_session(
        &self,
        identity: &Identity,
        name: &str,
    ) -> Result<(Placement, bool)> {
        self.view.check_not_halted()?;
        // A database in another shard must not depend on shard 0's leader. Skipping the barrier is safe, since a
        // drop or a revocation is broadcast to the nodes before it is acknowledged.
        let is_current = |cluster: &Arc<Cluster>| {
            self.view.system_shard().applied_index() >= cluster.committed(0)
        };
        if self.view.is_sharded()
            && self.view.cluster().is_some_and(is_current)
            && let Ok((placement, _)) = self.find(identity, name)
            && placement.home.shard != 0
        {
            return Ok((placement, false));
        }
        self.find_briefly(identity, name).await
    }

    /// Finds a database behind shard 0's read barrier, or by this node's own copy if no majority answers soon. Also
    /// returns whether it has passed the barrier.
    pub(crate) async fn find_briefly(
        &self,
        identity: &Identity,
        name: &str,
    ) -> Result<(Placement, bool)> {
        // This is asked first, so that the accounts are read after the cluster's data has arrived.
        let has_joined = self.view.check_has_joined();
        if self.accounts.catch_up_briefly().await {
            return Ok((self.find(identity, name)?.0, true));
        }
        has_joined?;
        match self.find(identity, name) {
            // The database may have been created or granted since this node last heard from the others.
            Err(error) if error.kind() == ErrorKind::UnknownDatabase => {
                let message = format!(
                    "this node cannot tell whether database \"{name:.128}\" exists, because it is out of touch \
                     with a majority of the cluster; try again, or use another node"
                );
                Err(Error::new(ErrorKind::Unavailable, message))
            }
            found => Ok((found?.0, false)),
        }
    }

    /// Lists the databases that `identity` may read, sorted by name.
    pub(crate) fn visible_to(&self, identity: &Identity) -> Result<Vec<(Placement, Access)>> {
        let mut visible = Vec::new();
        for placement in self.placements.all_existing()? {
            if let Some(access) = self.accounts.access(identity, placement.database_id)? {
                visible.push((placement, access));
            }
        }
        Ok(visible)
    }

    /// Whether `identity` may know that `database` exists.
    pub(crate) fn is_visible(&self, identity: &Identity, database: &Database) -> bool {
        let access = self.accounts.access(identity, database.database_id());
        !is_reserved(database.name()) && matches!(access, Ok(Some(_)))
    }

    pub async fn profile(&self, identity: &Identity) -> Result<Profile> {
        self.accounts.catch_up_briefly().await;
        // A superuser can still log in to a node that is past `--max-offline-time`, to see its status.
        let is_current = self.accounts.directory().check_is_current().is_ok();
        let visible = match is_current {
            true => self.visible_to(identity)?,
            false => Vec::new(),
        };
        let usable = |(placement, access): (Placement, Access)| UsableDatabase {
            may_write: access == Access::Write,
            holds_jobs: placement.name == self.jobs_database,
            name: placement.name,
        };
        let requires_login = self.accounts.requires_login();
        let directory = self.accounts.directory();
        Ok(Profile {
            user: identity.user().to_owned(),
            is_superuser: directory.restricted_user(identity)?.is_none(),
            requires_login,
            databases: visible.into_iter().map(usable).collect(),
        })
    }

    /// Fails if [`Catalog::create`] is bound to, so that a caller need not prepare the contents in vain.
    pub(crate) fn check_may_create(&self, identity: &Identity, name: &str) -> Result<()> {
        self.accounts
            .require_superuser(identity, "create databases")?;
        if is_reserved(&name.to_ascii_lowercase()) {
            return Err(invalid(format!(
                "the name \"{name}\" is reserved for the server's own database"
            )));
        }
        if self.placements.existing(name).is_ok() {
            return Err(dolerite_store::Error::Exists(name.to_owned()).into());
        }
        Ok(dolerite_store::check_name(name)?)
    }

    /// Returns once the database is durable. Without `contents`, it is empty. This and the other changes must be
    /// made on the leader of shard 0.
    pub(crate) async fn create(
        &self,
        identity: &Identity,
        name: &str,
        contents: Option<SealedFile>,
    ) -> Result<()> {
        self.check_may_create(identity, name)?;
        self.add(name, contents).await
    }

    /// Creates a database on the server's own behalf, without checking any rights.
    pub(crate) async fn add(&self, name: &str, contents: Option<SealedFile>) -> Result<()> {
        let locked = self.coordinator.lock(name).await?;
        let work = async move { locked.create(contents).await };
        run_to_completion(&self.runtime, work).await
    }

    /// Returns once the drop is durable, without waiting for the database's sessions to end. `in_use` names
    /// the database of the session that asks.
    pub(crate) async fn drop_database(
        &self,
        identity: &Identity,
        name: &str,
        in_use: &str,
    ) -> Result<()> {
        self.accounts
            .require_superuser(identity, "drop databases")?;
        // This also keeps the last database, without which nobody could connect to make another.
        if name == in_use {
            let message =
                format!("cannot drop database \"{name}\" while using it: connect to another");
            return Err(Error::new(ErrorKind::ObjectInUse, message));
        }
        let database_id = self.placements.existing(name)?.database_id;
        let locked = self.coordinator.lock(name).await?;
        let accounts = self.accounts.clone();
        let work = async move {
            locked.drop_database(database_id).await?;
            accounts.invalidate_rights();
            if let Err(error) = accounts.remove_grants_on(database_id).await {
                tracing::warn!("cannot remove the grants on a dropped database: {error}");
            }
            Ok(())
        };
        run_to_completion(&self.runtime, work).await
    }

    /// Returns once `shard` serves the database.
    pub(crate) async fn move_database(
        &self,
        identity: &Identity,
        name: &str,
        shard: u64,
    ) -> Result<()> {
        self.accounts
            .require_superuser(identity, "move databases")?;
        let database_id = self.placements.existing(name)?.database_id;
        let shard = self.view.check_shard(shard)?;
        let locked = self.coordinator.lock(name).await?;
        let work = async move { locked.move_to(database_id, shard).await };
        run_to_completion(&self.runtime, work).await
    }
}

/// Returns the error to report in place of `error`. If that says that `database` has been dropped, this first waits
/// for the drop to be durable.
#[cold]
pub(crate) async fn confirm_drop(database: &Database, error: Error) -> Error {
    if error.kind() != ErrorKind::UnknownDatabase {
        return error;
    }
    if let Some(tip) = database.tip_receipt() {
        // Whether the drop succeeded is read from the database below.
        let _ = tip.durable().await;
    }
    if database.is_dropped() {
        return error;
    }
    let name = database.name();
    let message = format!("database \"{name}\" was about to be dropped, but that failed");
    Error::new(ErrorKind::Conflict, message)
}
