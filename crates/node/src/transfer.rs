//! Whole databases in and out, as SQLite files.

use std::path::Path;
use std::sync::Arc;

use dolerite_cluster::{Placement, PlacementEpoch};
use dolerite_engine::{Engine, inspect};
use dolerite_store::{Database, Handle, PinnedExport, SealedFile, Shard, StagedFile};
use tokio::sync::OwnedSemaphorePermit;

use crate::random::random;
use crate::routing::{Chore, Errand, Fruit, Patience, mismatch};
use crate::{Action, Error, ErrorKind, Identity, Node, Result};

/// Where SQLite's header has it.
const SCHEMA_COOKIE: u64 = 40;
const COPY_SIZE: usize = 1 << 20;

/// The copy of a database that has every commit acknowledged so far.
pub(crate) enum Original {
    Here(Arc<Database>),
    /// With its id.
    Elsewhere(PlacementEpoch, u64),
}

/// A file on its way in. Dropping it leaves nothing behind.
pub struct Import {
    node: Arc<Node>,
    identity: Identity,
    name: String,
    replaces: bool,
    /// The one that can take `staged` without copying it.
    shard: Arc<Shard>,
    staged: StagedFile,
    size: u64,
    _place: OwnedSemaphorePermit,
}

enum Source {
    /// A private copy, for which a slow client holds nothing else up.
    Copy(Handle),
    /// For a volume that has no room for a copy.
    Pinned(PinnedExport),
    /// For a user who may not read what was deleted before their grant, of which free space holds the remains.
    Vacuumed(StagedFile),
}

/// A database on its way out.
pub struct Export {
    source: Source,
    size: u64,
    offset: u64,
    _place: OwnedSemaphorePermit,
}

impl Node {
    /// Fails at once if the name is taken, unless the database that has it is to be replaced.
    pub async fn import(
        self: &Arc<Self>,
        identity: &Identity,
        name: &str,
        replaces: bool,
    ) -> Result<Import> {
        self.catch_up()
            .await
            .map_err(|error| self.for_anyone(error))?;
        match self.check_may_create(identity, name) {
            Err(error) if error.kind() == ErrorKind::DuplicateDatabase && replaces => {}
            Err(error) if error.kind() == ErrorKind::DuplicateDatabase => {
                let message = format!("{error}; choose another name, or pass --replace");
                return Err(Error::new(error.kind(), message));
            }
            checked => checked?,
        }
        dolerite_store::check_name(name)?;
        let old = self.client_database(name).ok().filter(|_| replaces);
        let engine = old.and_then(|old| self.home_for(&old, 0).1);
        let shard = engine.as_ref().unwrap_or(&self.engine).shard().clone();
        Ok(Import {
            _place: self.place_for_transfer()?,
            node: self.clone(),
            identity: identity.clone(),
            name: name.to_owned(),
            replaces,
            staged: shard.stage()?,
            shard,
            size: 0,
        })
    }

    /// Blocks while it copies the database. The export has every commit acknowledged before the call.
    pub async fn export(self: &Arc<Self>, identity: &Identity, name: &str) -> Result<Export> {
        match self.is_sharded() {
            true => drop(self.catch_up_briefly().await),
            false => self
                .catch_up()
                .await
                .map_err(|error| self.for_anyone(error))?,
        }
        let (placement, _) = self.find_database(identity, name)?;
        let _place = self.place_for_transfer()?;
        let since = (self.accounts.directory()).start_of_past(identity, placement.database_id)?;
        let source = match self.find_original(&placement).await? {
            original if since.is_some_and(|since| !since.is_the_beginning()) => {
                Source::Vacuumed(self.vacuumed_copy(original).await?)
            }
            Original::Here(database) => self.export_here(&database)?,
            Original::Elsewhere(placement_epoch, id) => {
                let file = self.engine.shard().stand_in(id, name).scratch_file()?;
                let fetched = self.fetch_copy(placement_epoch, id, &file).await;
                fetched.map_err(|error| advise_another_node(error, placement_epoch.shard))?;
                Source::Copy(file)
            }
        };
        Ok(Export {
            size: match &source {
                Source::Copy(file) => file.size()?,
                Source::Pinned(pages) => pages.size(),
                Source::Vacuumed(staged) => staged.file().size()?,
            },
            source,
            offset: 0,
            _place,
        })
    }

    async fn vacuumed_copy(self: &Arc<Self>, original: Original) -> Result<StagedFile> {
        let (shard, advice) = (self.engine.shard(), "a superuser can export it as it is");
        let copy = shard.stage()?;
        match original {
            Original::Here(database) => {
                if !(self.shards.volume).has_room_for_copy(2 * database.state().file_size()) {
                    let message =
                        format!("the disk has no room to vacuum a copy of the database; {advice}");
                    return Err(Error::new(ErrorKind::DiskFull, message));
                }
                let (mut pages, mut offset) = (PinnedExport::new(&database)?, 0);
                while offset < pages.size() {
                    let bytes = pages.read(COPY_SIZE)?;
                    copy.file().write_at(&bytes, offset)?;
                    offset += bytes.len() as u64;
                }
            }
            Original::Elsewhere(placement_epoch, id) => {
                self.fetch_copy(placement_epoch, id, copy.file()).await?;
            }
        }
        let vacuumed = shard.stage()?;
        // SQLite would take a relative path that starts with `file:` for a URI.
        let target = Path::new(".").join(vacuumed.path());
        let vacuum = format!(
            "VACUUM INTO '{}'",
            target.to_string_lossy().replace('\'', "''")
        );
        inspect::query(copy.path(), &vacuum).map_err(|error| {
            let cause = error.message().trim_start_matches("the file is corrupt: ");
            let message = format!("cannot vacuum a copy of the database: {cause}; {advice}");
            self.for_anyone(Error::new(ErrorKind::Invalid, message))
        })?;
        Ok(vacuumed)
    }

    fn export_here(&self, database: &Arc<Database>) -> Result<Source> {
        if (self.shards.volume).has_room_for_copy(database.state().file_size()) {
            match database.export() {
                Err(error) if error.is_disk_full() => {}
                copied => return Ok(Source::Copy(copied?.file)),
            }
        }
        Ok(Source::Pinned(PinnedExport::new(database)?))
    }

    /// With one shard, the caller has caught up already.
    pub(crate) async fn find_original(self: &Arc<Self>, placement: &Placement) -> Result<Original> {
        let (placement_epoch, commit) = match self.is_sharded() {
            true => self
                .locate(&placement.name, placement.database_id)
                .await
                .map(|(placement_epoch, found)| (placement_epoch, found.commit))?,
            false => (placement.home, 0),
        };
        let id = placement_epoch.id(placement.database_id);
        match self
            .served_here(placement_epoch.shard)
            .and_then(|held| held.shard().database_by_id(id))
        {
            Some(database) if database.commit_number() >= commit => Ok(Original::Here(database)),
            _ if self.is_sharded() => Ok(Original::Elsewhere(placement_epoch, id)),
            _ => Err(dolerite_store::Error::Dropped(placement.name.clone()).into()),
        }
    }

    /// Fills `file` from the shard's leader, and returns the page size.
    pub(crate) async fn fetch_copy(
        self: &Arc<Self>,
        placement_epoch: PlacementEpoch,
        id: u64,
        file: &Handle,
    ) -> Result<u32> {
        let fetch = |errand: Errand| async move {
            file.resize(0)?;
            loop {
                let offset = file.size()?;
                match errand.ask(Chore::Copy(id, offset)).await? {
                    Fruit::Piece { page_size, bytes } if bytes.is_empty() => return Ok(page_size),
                    Fruit::Piece { bytes, .. } => file.write_at(&bytes, offset)?,
                    _ => return Err(mismatch()),
                }
            }
        };
        self.run_errand(placement_epoch.shard, fetch).await
    }

    /// Each transfer takes as much disk as its database.
    pub(crate) fn place_for_transfer(&self) -> Result<OwnedSemaphorePermit> {
        self.transfers.clone().try_acquire_owned().map_err(|_| {
            let limit = self.limits().max_transfers;
            let message =
                format!("{limit} imports, exports and branches are running (--max-transfers)");
            Error::new(ErrorKind::TooManyConnections, message)
        })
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

impl Import {
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        inspect::check_start(bytes, self.size)?;
        self.staged.file().write_at(bytes, self.size)?;
        self.size += bytes.len() as u64;
        Ok(())
    }

    /// Makes the file a database, on whichever node leads by now.
    pub async fn finish(self) -> Result<()> {
        if self.replaces && self.size == 0 {
            let message = "the file is empty, so it replaces nothing; to empty a database, drop it and create it again";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let shard = match self.replaced() {
            Some(old) if self.node.is_sharded() => {
                self.node.locate(&old.name, old.database_id).await?.0.shard
            }
            _ => 0,
        };
        if self.shard.number() == shard && self.shard.leader_term().is_some() {
            return self.finish_here().await;
        }
        self.node
            .run_errand(shard, |errand| self.send(errand))
            .await?;
        self.node.catch_up_briefly().await;
        Ok(())
    }

    fn replaced(&self) -> Option<Placement> {
        (self.node.client_database(&self.name).ok()).filter(|_| self.replaces)
    }

    async fn send(&self, errand: Errand) -> Result<()> {
        let start = Chore::StartImport {
            identity: self.identity.clone(),
            name: self.name.clone(),
            replaces: self.replaces,
        };
        errand.ask(start).await?;
        errand
            .send_file(self.staged.file(), Chore::ContinueImport)
            .await?;
        errand.ask(Chore::FinishImport).await.map(drop)
    }

    /// Checks the file, which blocks for as long as that takes, and makes it a database.
    pub(crate) async fn finish_here(self) -> Result<()> {
        let page_size = inspect::adopt(&self.staged)?;
        self.node.catch_up().await?;
        let old = self.replaced();
        if old.is_some() {
            renumber(&self.staged)?;
        }
        let (node, identity, name) = (self.node, self.identity, self.name);
        let sealed = self.staged.seal(page_size)?;
        node.authorize(&identity, Action::Administer)?;
        match old.map(|old| node.home_for(&old, 0)) {
            None if self.shard.number() == 0 => {
                node.create_database(&identity, &name, Some(sealed)).await
            }
            Some((_, Some(engine), old)) if Arc::ptr_eq(engine.shard(), &self.shard) => {
                node.replace(&engine, &old, sealed).await
            }
            _ => Err(moved_meanwhile(&name)),
        }
    }
}

impl Node {
    /// It is one commit of the same database, which so keeps its grants, its sessions and its history.
    async fn replace(&self, engine: &Engine, old: &Arc<Database>, file: SealedFile) -> Result<()> {
        let turn = Patience::of_node(self)
            .wait(engine.lock_for_writing(old), "")
            .await;
        let turn = turn.map_err(|_| {
            let name = old.name();
            let message = format!(
                "nothing was imported: a transaction is still writing to database \"{name}\" (--lock-timeout)"
            );
            Error::new(ErrorKind::LockTimeout, message)
        })?;
        let receipt = old.replace(file).map_err(|error| match error {
            dolerite_store::Error::Moved => moved_meanwhile(old.name()),
            error => error.into(),
        })?;
        drop(turn);
        receipt.durable().await?;
        if old.repair_attempt().is_some() {
            // It finds nothing wrong, and takes the database off the list of damaged ones.
            let _ = Patience::of_node(self)
                .wait(old.ask_for_repair().durable(), "")
                .await;
        }
        Ok(())
    }
}

/// Connections keep their cached pages and schema while the cookie stays the same, and two files often have the
/// same. The old one may be unreadable, so the new one is random.
fn renumber(staged: &StagedFile) -> Result<()> {
    let cookie = (u32::from_le_bytes(random()?) >> 2) + (1 << 29);
    Ok(staged
        .file()
        .write_at(&cookie.to_be_bytes(), SCHEMA_COOKIE)?)
}

fn moved_meanwhile(name: &str) -> Error {
    let message = format!(
        "nothing was imported: database \"{name}\" was moved, created or dropped meanwhile; try again"
    );
    Error::new(ErrorKind::Conflict, message)
}

impl Export {
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn is_at_end(&self) -> bool {
        self.offset == self.size()
    }

    /// The next bytes, about `most` of them.
    pub fn read(&mut self, most: usize) -> Result<Vec<u8>> {
        let read = |file: &Handle| {
            let mut bytes = vec![0; (self.size - self.offset).min(most as u64) as usize];
            file.read_at(&mut bytes, self.offset).map(|_| bytes)
        };
        let bytes = match &mut self.source {
            Source::Pinned(pages) => pages.read(most)?,
            Source::Copy(file) => read(file)?,
            Source::Vacuumed(staged) => read(staged.file())?,
        };
        self.offset += bytes.len() as u64;
        Ok(bytes)
    }
}
