//! A SQLite file on its way in, to become a new database or to replace the contents of one.
//!
//! The node that the client talks to stages the whole file. If it does not lead the shard concerned by then, it sends
//! the file on to the leader, which runs an import of its own.

use std::sync::Arc;

use bytes::Bytes;
use dolerite_cluster::{ClusterVersion, Placement};
use dolerite_engine::{Engine, Error, ErrorKind, Result, inspect};
use dolerite_store::{Database, SealedFile, Shard, StagedFile};
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedSemaphorePermit;

use super::Transfers;
use crate::error::invalid;
use crate::identity::Identity;
use crate::random::random;
use crate::rpc::{Context, Handler, Request, Retry, Rpc, Stream};

/// The offset of the schema cookie in SQLite's header.
const SCHEMA_COOKIE_OFFSET: u64 = 40;

/// Dropping an import before it has finished leaves nothing behind.
pub struct Import {
    transfers: Arc<Transfers>,
    target: StartImport,
    /// The shard in whose folder the file is staged, and which can so take it without a copy.
    shard: Arc<Shard>,
    staged: StagedFile,
    size: u64,
    _permit: OwnedSemaphorePermit,
}

impl Import {
    pub(super) fn new(
        transfers: Arc<Transfers>,
        identity: &Identity,
        name: &str,
        replaces: bool,
    ) -> Result<Self> {
        let target = StartImport {
            identity: identity.clone(),
            name: name.to_owned(),
            replaces,
        };
        let replaced = target.replaced(&transfers);
        let shard = match replaced.and_then(|old| transfers.placements.local_copy(&old)) {
            Some((_, local, _)) => local.shard().clone(),
            None => transfers.view.system_shard().clone(),
        };
        Ok(Self {
            _permit: transfers.permit()?,
            staged: shard.stage()?,
            transfers,
            target,
            shard,
            size: 0,
        })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        inspect::check_start(bytes, self.size)?;
        self.staged.file().write_at(bytes, self.size)?;
        self.size += bytes.len() as u64;
        Ok(())
    }

    /// Makes the file a database, on whichever node leads by now.
    pub async fn finish(self) -> Result<()> {
        if self.target.replaces && self.size == 0 {
            return Err(invalid(
                "the file is empty, so it replaces nothing; to empty a database, drop it and create it again",
            ));
        }
        let transfers = &self.transfers;
        let shard = match self.target.replaced(transfers) {
            Some(old) if transfers.view.is_sharded() => {
                let located = transfers.placements.locate(&old.name, old.database_id);
                located.await?.0.shard
            }
            _ => 0,
        };
        if self.shard.number() == shard && self.shard.writable_term().is_some() {
            return self.finish_here().await;
        }
        let send = |stream| self.send(stream);
        transfers.rpc.with_leader(shard, send).await?;
        transfers.accounts.catch_up_briefly().await;
        Ok(())
    }

    async fn send(&self, stream: Stream) -> Result<()> {
        stream.call(&self.target).await?;
        stream.send_file(self.staged.file(), ContinueImport).await?;
        stream.call(&FinishImport).await
    }

    /// Checks the file, which blocks for as long as that takes, and makes it a database.
    async fn finish_here(self) -> Result<()> {
        let transfers = &self.transfers;
        let StartImport { identity, name, .. } = &self.target;
        let page_size = inspect::prepare_import(&self.staged)?;
        transfers.accounts.catch_up().await?;
        let replaced = self.target.replaced(transfers);
        if replaced.is_some() {
            randomize_schema_cookie(&self.staged)?;
        }
        let file = self.staged.seal(page_size)?;
        transfers.accounts.require_administrator(identity)?;
        match replaced.map(|old| transfers.placements.local_copy(&old)) {
            None if self.shard.number() == 0 => {
                transfers.catalog.create(identity, name, Some(file)).await
            }
            Some(Some((_, local, old))) if Arc::ptr_eq(local.shard(), &self.shard) => {
                replace(&transfers.rpc, local.engine(), &old, file).await
            }
            _ => Err(moved_meanwhile(name)),
        }
    }
}

/// Replaces the contents in one commit, so that the database keeps its grants, its sessions and its history.
async fn replace(rpc: &Rpc, engine: &Engine, old: &Arc<Database>, file: SealedFile) -> Result<()> {
    let name = old.name();
    let queued = engine.lock_for_writing(old);
    let Ok(write_lock) = rpc.deadline().wait(queued, "the write lock").await else {
        let message = format!(
            "nothing was imported: a transaction is still writing to database \"{name}\" (--lock-timeout)"
        );
        return Err(Error::new(ErrorKind::LockTimeout, message));
    };
    let receipt = old.replace(file).map_err(|error| match error {
        dolerite_store::Error::Moved => moved_meanwhile(name),
        error => error.into(),
    })?;
    drop(write_lock);
    receipt.durable().await?;
    if old.repair_attempt().is_some() {
        // The repair finds nothing wrong with the new contents, and takes the database off the list of damaged ones.
        let repair = old.request_repair();
        let _ = rpc.deadline().wait(repair.wait(), "the repair").await;
    }
    Ok(())
}

/// Connections keep their cached pages and schema while the cookie stays the same, and two files often have the
/// same one. The old cookie may be unreadable, so the new one is random.
fn randomize_schema_cookie(staged: &StagedFile) -> Result<()> {
    let cookie = (u32::from_le_bytes(random()?) >> 2) + (1 << 29);
    let file = staged.file();
    Ok(file.write_at(&cookie.to_be_bytes(), SCHEMA_COOKIE_OFFSET)?)
}

fn moved_meanwhile(name: &str) -> Error {
    let message = format!(
        "nothing was imported: database \"{name}\" was moved, created or dropped meanwhile; try again"
    );
    Error::new(ErrorKind::Conflict, message)
}

pub(super) fn register_handlers(transfers: &Arc<Transfers>) {
    transfers.rpc.register::<StartImport>(transfers);
    transfers.rpc.register::<ContinueImport>(transfers);
    transfers.rpc.register::<FinishImport>(transfers);
}

/// Says who imports under which name. The leader keeps the import in the state of the request's stream.
#[derive(Serialize, Deserialize)]
pub(crate) struct StartImport {
    identity: Identity,
    name: String,
    replaces: bool,
}

impl StartImport {
    /// Gives the database whose contents the import would replace now.
    fn replaced(&self, transfers: &Transfers) -> Option<Placement> {
        let existing = transfers.placements.existing(&self.name);
        existing.ok().filter(|_| self.replaces)
    }
}

impl Request for StartImport {
    type Response = ();
    const TAG: &str = "transfer.start_import";
    const SINCE: ClusterVersion = ClusterVersion::V2;
    const RETRY: Retry = Retry::Idempotent;
}

impl Handler<StartImport> for Transfers {
    async fn handle(self: Arc<Self>, request: StartImport, context: &mut Context) -> Result<()> {
        let import = self.import(&request.identity, &request.name, request.replaces);
        *context.state::<Option<Import>>() = Some(import.await?);
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ContinueImport(Bytes);

impl Request for ContinueImport {
    type Response = ();
    const TAG: &str = "transfer.continue_import";
    const SINCE: ClusterVersion = ClusterVersion::V2;
    const RETRY: Retry = Retry::Idempotent;
}

impl Handler<ContinueImport> for Transfers {
    async fn handle(self: Arc<Self>, request: ContinueImport, context: &mut Context) -> Result<()> {
        let import = context.state::<Option<Import>>().as_mut();
        import.ok_or_else(not_started)?.write(&request.0)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct FinishImport;

impl Request for FinishImport {
    type Response = ();
    const TAG: &str = "transfer.finish_import";
    const SINCE: ClusterVersion = ClusterVersion::V2;
    const RETRY: Retry = Retry::AtMostOnce;
}

impl Handler<FinishImport> for Transfers {
    async fn handle(self: Arc<Self>, _: FinishImport, context: &mut Context) -> Result<()> {
        let import = context.state::<Option<Import>>().take();
        import.ok_or_else(not_started)?.finish_here().await
    }
}

fn not_started() -> Error {
    Error::new(ErrorKind::Internal, "no import was started on this stream")
}
