//! What one node does for another outside any session. All but [`Chore::CatchUp`] are for a shard's leader.

use std::sync::Arc;

use bytes::Bytes;
use dolerite_cluster::{CopyStatus, PlacementEpoch};
use dolerite_store::{Departure, Export, PageBatch, RequestId, StagedFile};
use serde::{Deserialize, Serialize};

use super::dispatch::mismatch;
use super::not_leader;
use crate::rpc::{Context, Handler, Request, Retry};
use crate::shards::Held;
use crate::verify::Inspection;
use crate::{Identity, Import, Node, Result};

/// How much of a file travels at a time.
pub(super) const PIECE_SIZE: u64 = 1 << 20;

/// A database's copy is given by its id.
#[derive(Serialize, Deserialize)]
pub(crate) enum Chore {
    StartImport {
        identity: Identity,
        name: String,
        replaces: bool,
    },
    ContinueImport(Bytes),
    FinishImport,
    /// Does nothing unless the user still has the verifier `old`.
    SetAdmin {
        old: Option<String>,
        new: String,
    },
    /// The next bytes of a database that is about to be created.
    Store(Bytes),
    /// With a page size if bytes have been stored.
    Reconcile {
        name: String,
        database_id: u64,
        placement_epoch: PlacementEpoch,
        page_size: Option<u32>,
    },
    Look(u64),
    NextPageBatch(u64),
    Depart {
        name: String,
        database_id: u64,
        placement_epoch: PlacementEpoch,
        successor: PlacementEpoch,
    },
    /// The piece at this offset of a copy that is made when the first is asked for.
    Copy(u64, u64),
    Fate {
        request: RequestId,
        after: u64,
    },
    Inspect,
    CreateCache,
    /// With `claims`, an empty database is marked as the cache's own.
    LookForCache {
        id: u64,
        claims: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Fruit {
    Done,
    CopyStatus(CopyStatus),
    PageBatch(PageBatch),
    /// No bytes are the end.
    Piece {
        page_size: u32,
        bytes: Bytes,
    },
    Fate(Option<bool>),
    Inspection(Inspection),
    Cache(dolerite_services::cache::Presence),
}

/// What one series of chores has under way.
#[derive(Default)]
struct Desk {
    import: Option<Import>,
    stored: Option<StagedFile>,
    departure: Option<Departure>,
    copy: Option<Export>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Once(pub Chore);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct CatchUp;

impl Request for Chore {
    type Response = Fruit;
    const TAG: &str = "chore";
    const RETRY: Retry = Retry::Idempotent;
}

impl Request for Once {
    type Response = Fruit;
    const TAG: &str = "chore.once";
    const RETRY: Retry = Retry::AtMostOnce;
}

impl Request for CatchUp {
    type Response = ();
    const TAG: &str = "chore.catch_up";
    const RETRY: Retry = Retry::Idempotent;
    const NEEDS_LEADER: bool = false;
}

impl Handler<Chore> for Node {
    async fn handle(self: Arc<Self>, chore: Chore, context: &mut Context) -> Result<Fruit> {
        let held = context.shard().clone();
        context.state::<Desk>().run(&self, &held, chore).await
    }
}

impl Handler<Once> for Node {
    async fn handle(self: Arc<Self>, once: Once, context: &mut Context) -> Result<Fruit> {
        Handler::<Chore>::handle(self, once.0, context).await
    }
}

impl Handler<CatchUp> for Node {
    async fn handle(self: Arc<Self>, _: CatchUp, _: &mut Context) -> Result<()> {
        self.catch_up().await
    }
}

impl Desk {
    async fn run(&mut self, node: &Arc<Node>, held: &Held, chore: Chore) -> Result<Fruit> {
        let shard = held.shard();
        let database = |id| shard.database_by_id(id).ok_or_else(not_leader);
        match chore {
            Chore::StartImport {
                identity,
                name,
                replaces,
            } => {
                self.import = Some(node.import(&identity, &name, replaces).await?);
            }
            Chore::ContinueImport(bytes) => {
                self.import.as_mut().ok_or_else(mismatch)?.write(&bytes)?
            }
            Chore::FinishImport => {
                self.import
                    .take()
                    .ok_or_else(mismatch)?
                    .finish_here()
                    .await?
            }
            Chore::SetAdmin { old, new } => node.replace_admin(old, &new).await?,
            Chore::Store(bytes) => {
                let file = kept(&mut self.stored, || Ok(shard.stage()?))?.file();
                file.write_at(&bytes, file.size()?)?;
            }
            Chore::Reconcile {
                name,
                database_id,
                placement_epoch,
                page_size,
            } => {
                let contents = self
                    .stored
                    .take()
                    .zip(page_size)
                    .map(|(staged, size)| staged.seal(size));
                return node
                    .reconcile(&name, database_id, placement_epoch, contents.transpose()?)
                    .await
                    .map(Fruit::CopyStatus);
            }
            Chore::Look(id) => return node.look(held, id).await.map(Fruit::CopyStatus),
            Chore::NextPageBatch(id) => {
                let departure = kept(&mut self.departure, || Ok(Departure::new(&database(id)?)?))?;
                return Ok(Fruit::PageBatch(departure.next_page_batch()?));
            }
            Chore::Depart {
                name,
                database_id,
                placement_epoch,
                successor,
            } => {
                node.depart(&name, database_id, placement_epoch, successor)
                    .await?
            }
            Chore::Copy(id, offset) => {
                let Export { file, state } = kept(&mut self.copy, || Ok(database(id)?.export()?))?;
                let mut bytes =
                    vec![0; state.file_size().saturating_sub(offset).min(PIECE_SIZE) as usize];
                file.read_at(&mut bytes, offset)?;
                return Ok(Fruit::Piece {
                    page_size: state.page_size,
                    bytes: bytes.into(),
                });
            }
            Chore::Fate { request, after } => {
                return Ok(Fruit::Fate(shard.outcome_of(request, after)));
            }
            Chore::CreateCache => node.create_cache_database().await?,
            Chore::LookForCache { id, claims } => {
                let found = node.look_for_cache_here(held, &database(id)?, claims).await;
                return found.map(Fruit::Cache);
            }
            Chore::Inspect => return node.inspect(held).await.map(Fruit::Inspection),
        }
        Ok(Fruit::Done)
    }
}

fn kept<T>(place: &mut Option<T>, make: impl FnOnce() -> Result<T>) -> Result<&mut T> {
    match place {
        Some(kept) => Ok(kept),
        none => Ok(none.insert(make()?)),
    }
}
