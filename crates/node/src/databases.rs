//! Finding, creating and dropping the databases that clients can name. No answer reveals a creation or a
//! drop that could still be lost.

use std::sync::Arc;

use dolerite_cluster::Placement;
use dolerite_store::{Database, SealedFile};
use tokio::sync::OwnedMutexGuard;

use crate::accounts::{Access, SYSTEM_DATABASE};
use crate::routing::Patience;
use crate::{Error, ErrorKind, Identity, Node, PLACEMENT_DATABASE, Result};

pub(crate) const RESERVED_NAMES: [&str; 2] = [SYSTEM_DATABASE, PLACEMENT_DATABASE];

/// Also what a user is told of a database that is none of theirs.
pub(crate) fn unknown_database(name: &str) -> Error {
    let message = format!(
        "database \"{name:.128}\" does not exist, or has not been granted to this user; connect to \
         another, where SHOW DATABASES lists them and CREATE DATABASE makes one"
    );
    Error::new(ErrorKind::UnknownDatabase, message)
}

pub(crate) fn is_for_clients(database: &Database) -> bool {
    !is_reserved(database.name())
}

pub(crate) fn is_reserved(name: &str) -> bool {
    RESERVED_NAMES.contains(&name)
}

impl Node {
    pub fn database_count(&self) -> usize {
        self.client_databases().map_or(0, |all| all.len())
    }

    pub(crate) fn find_database(
        &self,
        identity: &Identity,
        name: &str,
    ) -> Result<(Placement, Access)> {
        let directory = self.accounts.directory();
        // First, so that a login which has lapsed gets one answer for every name.
        directory.check_is_current()?;
        directory.restricted_user(identity)?;
        let database = self.client_database(name)?;
        let access = directory.access(identity, database.database_id)?;
        Ok((database, access.ok_or_else(|| unknown_database(name))?))
    }

    /// Sorted by name.
    pub(crate) fn databases_visible_to(&self, identity: &Identity) -> Result<Vec<Placement>> {
        let databases = self.client_databases()?;
        let directory = self.accounts.directory();
        let mut visible = Vec::new();
        for database in databases {
            let access = directory.access(identity, database.database_id)?;
            visible.extend(access.and(Some(database)));
        }
        Ok(visible)
    }

    /// Whether `identity` may know that the database exists.
    pub(crate) fn may_read(&self, identity: &Identity, database: &Database) -> bool {
        let access = self
            .accounts
            .directory()
            .access(identity, database.database_id());
        is_for_clients(database) && matches!(access, Ok(Some(_)))
    }

    /// Fails as creating a database would, if that is known already.
    pub(crate) fn check_may_create(&self, identity: &Identity, name: &str) -> Result<()> {
        (self.accounts.directory()).require_superuser(identity, "create databases")?;
        if is_reserved(&name.to_ascii_lowercase()) {
            let message = format!("the name \"{name}\" is reserved for the server's own database");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        match self.client_database(name) {
            Ok(_) => Err(dolerite_store::Error::Exists(name.to_owned()).into()),
            Err(_) => Ok(()),
        }
    }

    async fn lock_name(&self, name: &str) -> Result<OwnedMutexGuard<()>> {
        let lock = self.placements.directing.lock(name.to_owned());
        let message = || {
            format!("database \"{name}\" is still being created, moved or dropped (--lock-timeout)")
        };
        (Patience::of_node(self).wait(lock, "").await)
            .map_err(|_| Error::new(ErrorKind::LockTimeout, message()))
    }

    /// Returns once the database is durable. Without `contents` it is empty.
    pub(crate) async fn create_database(
        self: &Arc<Self>,
        identity: &Identity,
        name: &str,
        contents: Option<SealedFile>,
    ) -> Result<()> {
        self.check_may_create(identity, name)?;
        self.add_database(name, contents).await
    }

    /// The same, for the server itself.
    pub(crate) async fn add_database(
        self: &Arc<Self>,
        name: &str,
        contents: Option<SealedFile>,
    ) -> Result<()> {
        dolerite_store::check_name(name)?;
        let (node, name, lock) = (self.clone(), name.to_owned(), self.lock_name(name).await?);
        self.run_to_the_end(async move {
            let _lock = lock;
            match node.is_sharded() {
                true => node.create_placed(&name, contents.as_ref()).await,
                false => Ok(node
                    .engine
                    .shard()
                    .create_database(&name, contents)?
                    .durable()
                    .await?),
            }
        })
        .await
    }

    /// Returns once the drop is durable. It does not wait for the database's sessions.
    pub(crate) async fn drop_database(
        self: &Arc<Self>,
        Placement {
            name, database_id, ..
        }: Placement,
    ) -> Result<()> {
        let (node, lock) = (self.clone(), self.lock_name(&name).await?);
        self.run_to_the_end(async move {
            let _lock = lock;
            if node.is_sharded() {
                node.drop_placed(&name, database_id).await?;
            } else {
                let shard = node.engine.shard();
                let database = shard
                    .database(&name)
                    .filter(|now| now.database_id() == database_id);
                shard
                    .drop_database(&database.ok_or_else(|| unknown_database(&name))?)?
                    .durable()
                    .await?;
            }
            node.accounts.announce_change();
            if let Err(error) = node.forget_grants(database_id).await {
                tracing::warn!("cannot remove the grants on a dropped database: {error}");
            }
            Ok(())
        })
        .await
    }

    /// Returns once `shard` serves the database.
    pub(crate) async fn move_database(
        self: &Arc<Self>,
        Placement {
            name, database_id, ..
        }: Placement,
        shard: u64,
    ) -> Result<()> {
        let (node, shard) = (self.clone(), self.check_shard(shard)?);
        let lock = self.lock_name(&name).await?;
        self.run_to_the_end(async move {
            let _lock = lock;
            match node.is_sharded() {
                true => node.move_placed(&name, database_id, shard).await,
                false => Ok(()),
            }
        })
        .await
    }
}

/// If `error` tells of a drop, waits for that to be durable. Returns the error to report.
#[cold]
pub(crate) async fn confirm_drop(database: &Database, error: Error) -> Error {
    if error.kind() != ErrorKind::UnknownDatabase {
        return error;
    }
    if let Some(tip) = database.tip_receipt() {
        // What became of it is read below.
        let _ = tip.durable().await;
    }
    if database.is_dropped() {
        return error;
    }
    let name = database.name();
    let message = format!("database \"{name}\" was about to be dropped, but that failed");
    Error::new(ErrorKind::Conflict, message)
}
