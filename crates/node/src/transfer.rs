//! Whole databases in and out, as SQLite files.

use std::sync::Arc;

use dolerite_cluster::{Placement, Stay};
use dolerite_engine::inspect;
use dolerite_store::{Database, Handle, PinnedExport, StagedFile};
use tokio::sync::OwnedSemaphorePermit;

use crate::routing::{Chore, Errand, Fruit, mismatch};
use crate::{Action, Error, ErrorKind, Identity, Node, Result};

/// The copy of a database that has every commit acknowledged so far.
pub(crate) enum Original {
    Here(Arc<Database>),
    /// With its id.
    Elsewhere(Stay, u64),
}

/// A file on its way in. Dropping it leaves nothing behind.
pub struct Import {
    node: Arc<Node>,
    identity: Identity,
    name: String,
    replaces: bool,
    staged: StagedFile,
    size: u64,
    _place: OwnedSemaphorePermit,
}

enum Source {
    /// A private copy, for which a slow client holds nothing else up.
    Copy(Handle),
    /// For a volume that has no room for a copy.
    Pinned(PinnedExport),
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
        self.catch_up().await?;
        match self.check_may_create(identity, name) {
            Err(error) if error.kind() == ErrorKind::DuplicateDatabase && replaces => {}
            Err(error) if error.kind() == ErrorKind::DuplicateDatabase => {
                let message = format!("{error}; choose another name, or drop it with --replace");
                return Err(Error::new(error.kind(), message));
            }
            checked => checked?,
        }
        dolerite_store::check_name(name)?;
        Ok(Import {
            _place: self.place_for_transfer()?,
            node: self.clone(),
            identity: identity.clone(),
            name: name.to_owned(),
            replaces,
            staged: self.engine.shard().stage()?,
            size: 0,
        })
    }

    /// Blocks while it copies the database. The export has every commit acknowledged before the call.
    pub async fn export(self: &Arc<Self>, identity: &Identity, name: &str) -> Result<Export> {
        match self.is_sharded() {
            true => drop(self.catch_up_briefly().await),
            false => self.catch_up().await?,
        }
        let (placement, _) = self.find_database(identity, name)?;
        let _place = self.place_for_transfer()?;
        let source = match self.find_original(&placement).await? {
            Original::Here(database) => self.export_here(&database)?,
            Original::Elsewhere(stay, id) => {
                let file = self.engine.shard().stand_in(id, name).scratch_file()?;
                let fetched = self.fetch_copy(stay, id, &file).await;
                fetched.map_err(|error| advise_another_node(error, stay.shard))?;
                Source::Copy(file)
            }
        };
        Ok(Export {
            size: match &source {
                Source::Copy(file) => file.size()?,
                Source::Pinned(pages) => pages.size(),
            },
            source,
            offset: 0,
            _place,
        })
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
        let (stay, commit) = match self.is_sharded() {
            true => self
                .locate(&placement.name, placement.lineage)
                .await
                .map(|(stay, found)| (stay, found.commit))?,
            false => (placement.home, 0),
        };
        let id = stay.id(placement.lineage);
        match self
            .served_here(stay.shard)
            .and_then(|held| held.shard().database_by_id(id))
        {
            Some(database) if database.commit_number() >= commit => Ok(Original::Here(database)),
            _ if self.is_sharded() => Ok(Original::Elsewhere(stay, id)),
            _ => Err(dolerite_store::Error::Dropped(placement.name.clone()).into()),
        }
    }

    /// Fills `file` from the shard's leader, and returns the page size.
    pub(crate) async fn fetch_copy(
        self: &Arc<Self>,
        stay: Stay,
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
        self.run_errand(stay.shard, fetch).await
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
        if self.node.leads() {
            return self.finish_here().await;
        }
        self.node.run_errand(0, |errand| self.send(errand)).await?;
        self.node.catch_up_briefly().await;
        Ok(())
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
        let sealed = self.staged.seal(page_size)?;
        let Self {
            identity,
            name,
            replaces,
            ..
        } = self;
        let node = self.node.clone();
        let publish = async move {
            node.catch_up().await?;
            node.authorize(&identity, Action::Administer)?;
            let old = node.client_database(&name).ok().filter(|_| replaces);
            let Some(old) = old else {
                return node.create_database(&identity, &name, Some(sealed)).await;
            };
            node.drop_database(old).await?;
            let created = node.create_database(&identity, &name, Some(sealed)).await;
            created.map_err(|error| {
                let message = format!("the old database was dropped, but then: {error}");
                Error::new(ErrorKind::OutcomeUnknown, message)
            })
        };
        // A client that leaves must not stop it between the drop and the creation.
        self.node.run_to_the_end(publish).await
    }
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
        let bytes = match &mut self.source {
            Source::Pinned(pages) => pages.read(most)?,
            Source::Copy(file) => {
                let mut bytes = vec![0; (self.size - self.offset).min(most as u64) as usize];
                file.read_at(&mut bytes, self.offset)?;
                bytes
            }
        };
        self.offset += bytes.len() as u64;
        Ok(bytes)
    }
}
