//! Finding, creating and dropping the databases that clients can name. No answer reveals a creation or a
//! drop that could still be lost.

use std::sync::Arc;

use dolerite_store::{Database, SealedFile};

use crate::accounts::{Access, SYSTEM_DATABASE};
use crate::{Error, ErrorKind, Identity, Node, Result};

/// Also what a user is told of a database that is none of theirs.
pub(crate) fn unknown_database(name: &str) -> Error {
    let message = format!(
        "database \"{name:.128}\" does not exist, or has not been granted to this user; connect to \
         another, where SHOW DATABASES lists them and CREATE DATABASE makes one"
    );
    Error::new(ErrorKind::UnknownDatabase, message)
}

pub(crate) fn is_for_clients(database: &Database) -> bool {
    database.name() != SYSTEM_DATABASE
}

impl Node {
    pub fn database_count(&self) -> usize {
        let databases = self.engine.shard().databases();
        databases.iter().filter(|one| is_for_clients(one)).count()
    }

    pub(crate) fn client_database(&self, name: &str) -> Result<Arc<Database>> {
        let found = self.engine.shard().database(name);
        (found.filter(|one| is_for_clients(one))).ok_or_else(|| unknown_database(name))
    }

    pub(crate) fn find_database(
        &self,
        identity: &Identity,
        name: &str,
    ) -> Result<(Arc<Database>, Access)> {
        let directory = self.accounts.directory();
        // First, so that a login which has lapsed gets one answer for every name.
        directory.restricted_user(identity)?;
        let database = self.client_database(name)?;
        let access = directory.access(identity, database.id())?;
        Ok((database, access.ok_or_else(|| unknown_database(name))?))
    }

    /// Sorted by name.
    pub(crate) fn databases_visible_to(&self, identity: &Identity) -> Result<Vec<Arc<Database>>> {
        let databases = self.engine.shard().databases();
        let directory = self.accounts.directory();
        let mut visible = Vec::new();
        for database in databases.into_iter().filter(|one| is_for_clients(one)) {
            let access = directory.access(identity, database.id())?;
            visible.extend(access.and(Some(database)));
        }
        Ok(visible)
    }

    /// Fails as creating a database would, if that is known already.
    pub(crate) fn check_may_create(&self, identity: &Identity, name: &str) -> Result<()> {
        (self.accounts.directory()).require_superuser(identity, "create databases")?;
        if name.eq_ignore_ascii_case(SYSTEM_DATABASE) {
            let message = format!("the name \"{name}\" is reserved for the server's own database");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        match self.client_database(name) {
            Ok(_) => Err(dolerite_store::Error::Exists(name.to_owned()).into()),
            Err(_) => Ok(()),
        }
    }

    /// Returns once the database is durable. Without `contents` it is empty.
    pub(crate) async fn create_database(
        &self,
        identity: &Identity,
        name: &str,
        contents: Option<SealedFile>,
    ) -> Result<()> {
        self.check_may_create(identity, name)?;
        match self.engine.shard().create_database(name, contents) {
            Ok(created) => Ok(created.durable().await?),
            Err(dolerite_store::Error::BeingCreated(name, rival)) => {
                rival.durable().await?;
                Err(dolerite_store::Error::Exists(name).into())
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Returns once the drop is durable. It does not wait for the database's sessions.
    pub(crate) async fn drop_database(self: &Arc<Self>, database: Arc<Database>) -> Result<()> {
        let node = self.clone();
        self.run_to_the_end(async move {
            match node.engine.shard().drop_database(&database) {
                Ok(dropped) => dropped.durable().await?,
                Err(error) => return Err(confirm_drop(&database, error.into()).await),
            }
            node.accounts.announce_change();
            if let Err(error) = node.forget_grants(database.id()).await {
                tracing::warn!("cannot remove the grants on a dropped database: {error}");
            }
            Ok(())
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
