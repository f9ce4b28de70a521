//! Copies of whole databases: imports and exports as SQLite files, and branches (`CREATE DATABASE … FROM`).

mod export;
pub(crate) mod import;

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use dolerite_archive::Point;
use dolerite_cluster::{ClusterVersion, Placement};
use dolerite_engine::{Error, ErrorKind, Result, Session, inspect};
use dolerite_store::{CopyId, Database, Handle, PinnedExport, SealedFile, StagedFile};
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::accounts::Accounts;
use crate::catalog::Catalog;
use crate::cluster_view::ClusterView;
use crate::config::is_reserved;
use crate::error::{invalid, not_leader, unknown_database};
use crate::history::{History, wait_for_history};
use crate::identity::Identity;
use crate::placement::Placements;
use crate::rpc::{CHUNK_SIZE, Context, Handler, Request, Retry, Rpc, Stream};
use crate::tasks::run_on_thread;
pub use export::Export;
use export::Source;
pub use import::Import;

pub struct Transfers {
    view: Arc<ClusterView>,
    rpc: Arc<Rpc>,
    placements: Arc<Placements>,
    accounts: Arc<Accounts>,
    history: Arc<History>,
    catalog: Arc<Catalog>,
    /// Each transfer takes as much disk as its database, so only `limit` of them run at a time.
    permits: Arc<Semaphore>,
    limit: u16,
}

/// Where to find a copy of a database that has every commit acknowledged so far.
enum CurrentCopy {
    Local(Arc<Database>),
    Remote { shard: u32, id: CopyId },
}

impl Transfers {
    pub(crate) fn start(
        catalog: &Arc<Catalog>,
        rpc: Arc<Rpc>,
        history: Arc<History>,
        limit: u16,
    ) -> Arc<Self> {
        let transfers = Arc::new(Self {
            view: catalog.view.clone(),
            placements: catalog.placements.clone(),
            accounts: catalog.accounts.clone(),
            catalog: catalog.clone(),
            rpc,
            history,
            permits: Arc::new(Semaphore::new(limit.into())),
            limit,
        });
        transfers.rpc.register::<ReadCopy>(&transfers);
        import::register_handlers(&transfers);
        transfers
    }

    fn permit(&self) -> Result<OwnedSemaphorePermit> {
        self.permits.clone().try_acquire_owned().map_err(|_| {
            let limit = self.limit;
            let message =
                format!("{limit} imports, exports and branches are running (--max-transfers)");
            Error::new(ErrorKind::TooManyConnections, message)
        })
    }

    /// Catches up with shard 0 for a client whose rights have yet to be checked.
    async fn catch_up(&self) -> Result<()> {
        let caught_up = self.accounts.catch_up().await;
        caught_up.map_err(|error| self.view.for_anyone(error))
    }

    /// Begins an import. It fails at once if `name` is taken, unless the database of that name is to be replaced.
    pub async fn import(
        self: &Arc<Self>,
        identity: &Identity,
        name: &str,
        replaces: bool,
    ) -> Result<Import> {
        self.catch_up().await?;
        match self.catalog.check_may_create(identity, name) {
            Err(error) if error.kind() == ErrorKind::DuplicateDatabase && replaces => {}
            Err(error) if error.kind() == ErrorKind::DuplicateDatabase => {
                let message = format!("{error}; choose another name, or pass --replace");
                return Err(Error::new(error.kind(), message));
            }
            checked => checked?,
        }
        Import::new(self.clone(), identity, name, replaces)
    }

    /// Blocks while it copies the database. The export has every commit that was acknowledged before the call.
    pub async fn export(&self, identity: &Identity, name: &str) -> Result<Export> {
        let placement = if self.view.is_sharded() {
            // A database in another shard can be exported while shard 0 has no leader.
            self.catalog.find_briefly(identity, name).await?.0
        } else {
            self.catch_up().await?;
            self.catalog.find(identity, name)?.0
        };
        let permit = self.permit()?;
        let granted_at = self.accounts.granted_at(identity, placement.database_id)?;
        // Free pages hold the remains of rows that were deleted before the user's grant.
        let must_vacuum = granted_at.is_some_and(|granted_at| !granted_at.covers_all_history());
        let source = match self.find_current(&placement).await? {
            current if must_vacuum => Source::Vacuumed(self.vacuumed_copy(current).await?),
            CurrentCopy::Local(database) => self.local_source(&database)?,
            CurrentCopy::Remote { shard, id } => {
                let file = self.view.system_shard().scratch_file()?;
                let fetched = self.fetch(shard, id, &file).await;
                fetched.map_err(|error| advise_another_node(error, shard))?;
                Source::Copy(file)
            }
        };
        Export::new(source, permit)
    }

    fn local_source(&self, database: &Arc<Database>) -> Result<Source> {
        if self.has_room_for(database.state().file_size()) {
            match dolerite_store::Export::new(database) {
                Err(error) if error.is_disk_full() => {}
                copied => return Ok(Source::Copy(copied?.file)),
            }
        }
        Ok(Source::Pinned(PinnedExport::new(database)?))
    }

    fn has_room_for(&self, size: u64) -> bool {
        self.view.shards().volume().has_room_for_copy(size)
    }

    async fn vacuumed_copy(&self, current: CurrentCopy) -> Result<StagedFile> {
        const ADVICE: &str = "a superuser can export it as it is";
        let copy = self.view.system_shard().stage()?;
        match current {
            CurrentCopy::Local(database) => {
                if !self.has_room_for(2 * database.state().file_size()) {
                    let message =
                        format!("the disk has no room to vacuum a copy of the database; {ADVICE}");
                    return Err(Error::new(ErrorKind::DiskFull, message));
                }
                let mut pages = PinnedExport::new(&database)?;
                let mut offset = 0;
                while offset < pages.size() {
                    let bytes = pages.read(CHUNK_SIZE as usize)?;
                    copy.file().write_at(&bytes, offset)?;
                    offset += bytes.len() as u64;
                }
            }
            CurrentCopy::Remote { shard, id } => {
                self.fetch(shard, id, copy.file()).await?;
            }
        }
        let vacuumed = self.view.system_shard().stage()?;
        // SQLite would take a relative path that starts with `file:` for a URI.
        let target = Path::new(".").join(vacuumed.path());
        let target = target.to_string_lossy().replace('\'', "''");
        inspect::query(copy.path(), &format!("VACUUM INTO '{target}'")).map_err(|error| {
            let cause = error.message().trim_start_matches("the file is corrupt: ");
            let message = format!("cannot vacuum a copy of the database: {cause}; {ADVICE}");
            self.view.for_anyone(invalid(message))
        })?;
        Ok(vacuumed)
    }

    /// Creates `name` as a copy of `source`, as it is now or was at `point`. With a backup, `source` may have been
    /// dropped. This must run on the leader of shard 0.
    pub(crate) async fn branch(
        &self,
        session: &mut Session,
        identity: &Identity,
        name: &str,
        source: &str,
        point: Option<Point>,
    ) -> Result<()> {
        self.catalog.check_may_create(identity, name)?;
        let present = self.placements.get(source)?;
        if present.as_ref().is_some_and(|it| !it.exists()) {
            let message = format!("database \"{source}\" is being created or dropped");
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        if is_reserved(source) || present.is_none() && point.is_none() && !self.history.is_kept() {
            return Err(unknown_database(source));
        }
        let permit = self.permit()?;
        session.wait_for_own_commits().await?;
        let copy = async {
            let stage = self.prepare_branch(source, present, point).await?;
            // The permit goes with the thread, which outlasts a statement that is cancelled.
            run_on_thread("history", move || Ok((stage()?, permit))).await
        };
        let (file, _permit) = wait_for_history(session, copy).await?;
        self.catalog.create(identity, name, Some(file)).await
    }

    /// Finds the contents of a branch, and returns the blocking work that writes them to a file.
    async fn prepare_branch(
        &self,
        source: &str,
        present: Option<Placement>,
        point: Option<Point>,
    ) -> Result<Box<dyn FnOnce() -> dolerite_store::Result<SealedFile> + Send>> {
        let system_shard = self.view.system_shard().clone();
        if let (Some(placement), None) = (&present, point) {
            return Ok(match self.find_current(placement).await? {
                CurrentCopy::Local(database) => {
                    Box::new(move || dolerite_store::Export::stage(&database))
                }
                CurrentCopy::Remote { shard, id } => {
                    let staged = system_shard.stage()?;
                    let page_size = self.fetch(shard, id, staged.file()).await?;
                    Box::new(move || staged.seal(page_size))
                }
            });
        }
        // A commit number is one of the present database, but at a given time another may have had the name.
        let point = point.unwrap_or(Point::Latest);
        let present = present.filter(|_| matches!(point, Point::Commit(_)));
        let database_id = present.map(|placement| placement.database_id);
        let past = self.history.of_name(source, database_id, point).await?;
        Ok(Box::new(move || past.stage_in(&system_shard)))
    }

    /// With one shard, the caller must have passed its read barrier.
    async fn find_current(&self, placement: &Placement) -> Result<CurrentCopy> {
        let Placement {
            name, database_id, ..
        } = placement;
        if !self.view.is_sharded() {
            return match self.placements.replica_of(placement.home, *database_id) {
                Some((_, database)) => Ok(CurrentCopy::Local(database)),
                None => Err(dolerite_store::Error::Dropped(name.clone()).into()),
            };
        }
        let (epoch, status) = self.placements.locate(name, *database_id).await?;
        Ok(match self.placements.replica_of(epoch, *database_id) {
            Some((_, replica)) if replica.commit_number() >= status.commit => {
                CurrentCopy::Local(replica)
            }
            _ => CurrentCopy::Remote {
                shard: epoch.shard,
                id: epoch.copy_id(*database_id),
            },
        })
    }

    /// Fills `file` with a database from the leader of `shard`, and returns its page size.
    async fn fetch(&self, shard: u32, id: CopyId, file: &Handle) -> Result<u32> {
        let attempt = |stream: Stream| async move {
            file.resize(0)?;
            loop {
                let offset = file.size()?;
                let Chunk { page_size, bytes } = stream.call(&ReadCopy { id, offset }).await?;
                if bytes.is_empty() {
                    return Ok(page_size);
                }
                file.write_at(&bytes, offset)?;
            }
        };
        self.rpc.with_leader(shard, attempt).await
    }
}

fn advise_another_node(error: Error, shard: u32) -> Error {
    if error.kind() != ErrorKind::DiskFull {
        return error;
    }
    let message =
        format!("{error}; ask a node that has shard {shard}, which needs no room for this");
    Error::new(error.kind(), message)
}

/// Asks for a part of a database's file. The first request on a stream makes a private copy, which the others read.
#[derive(Serialize, Deserialize)]
pub(crate) struct ReadCopy {
    id: CopyId,
    offset: u64,
}

/// A chunk without bytes marks the end of the file.
#[derive(Serialize, Deserialize)]
pub(crate) struct Chunk {
    page_size: u32,
    bytes: Bytes,
}

impl Request for ReadCopy {
    type Response = Chunk;
    const TAG: &str = "transfer.read_copy";
    const SINCE: ClusterVersion = ClusterVersion::V2;
    const RETRY: Retry = Retry::Idempotent;
}

impl Handler<ReadCopy> for Transfers {
    async fn handle(self: Arc<Self>, request: ReadCopy, context: &mut Context) -> Result<Chunk> {
        let dolerite_store::Export { file, state } = context.state_or_try_insert(|local| {
            let database = local.shard().database_by_id(request.id);
            let database = database.ok_or_else(not_leader)?;
            Ok(dolerite_store::Export::new(&database)?)
        })?;
        let left = state.file_size().saturating_sub(request.offset);
        let mut bytes = vec![0; left.min(CHUNK_SIZE) as usize];
        file.read_at(&mut bytes, request.offset)?;
        Ok(Chunk {
            page_size: state.page_size,
            bytes: bytes.into(),
        })
    }
}
