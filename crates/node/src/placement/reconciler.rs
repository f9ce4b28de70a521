//! Makes a shard's copy of a database match the database's placement, on the leader of that shard.
//!
//! A request names only the copy. What to do with it follows from the placement as this node reads it behind a read
//! barrier, so a request that is late or repeated does no harm.

use std::sync::Arc;

use bytes::Bytes;
use dolerite_cluster::{ClusterVersion, CopyStatus, CopyTask, Placement, PlacementEpoch};
use dolerite_engine::Result;
use dolerite_store::{
    Arrival, CopyId, Database, DatabaseId, Departure, Ownership, PageBatch, Receipt, SealedFile,
    StagedFile, Term,
};
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedMutexGuard;

use super::Placements;
use super::locks::Locks;
use crate::error::not_leader;
use crate::rpc::{Context, Handler, Request, Retry, Rpc, Stream};
use crate::shards::LocalShard;

pub(crate) struct Reconciler {
    placements: Arc<Placements>,
    rpc: Arc<Rpc>,
    copies: Locks<CopyId>,
}

/// Names a database's copy in the shard of one placement epoch.
#[derive(Serialize, Deserialize)]
struct CopyName {
    name: String,
    database_id: DatabaseId,
    epoch: PlacementEpoch,
}

/// The right to act on one copy, within one term of its shard.
struct LockedCopy {
    local: LocalShard,
    term: Term,
    id: CopyId,
    /// The placement as it was after the lock had been taken and the term had begun.
    placement: Option<Placement>,
    _guard: OwnedMutexGuard<()>,
}

impl LockedCopy {
    fn database(&self) -> Result<Arc<Database>> {
        let database = self.local.shard().database_by_id(self.id);
        database.ok_or_else(not_leader)
    }

    fn ownership(&self) -> Option<Ownership> {
        Some(self.database().ok()?.state().ownership)
    }
}

impl Reconciler {
    /// The requests are served for as long as the returned value is kept.
    pub fn start(placements: Arc<Placements>) -> Arc<Self> {
        let rpc = placements.rpc.clone();
        let reconciler = Arc::new(Self {
            placements,
            rpc,
            copies: Locks::default(),
        });
        reconciler.rpc.register::<StageContents>(&reconciler);
        reconciler.rpc.register::<Reconcile>(&reconciler);
        reconciler.rpc.register::<NextPageBatch>(&reconciler);
        reconciler.rpc.register::<Depart>(&reconciler);
        reconciler
    }

    async fn lock(&self, local: &LocalShard, copy: &CopyName) -> Result<LockedCopy> {
        let id = copy.epoch.copy_id(copy.database_id);
        let guard = self.copies.lock(id).await;
        let term = local.shard().writable_term().ok_or_else(not_leader)?;
        self.rpc.catch_up().await?;
        let placement = self.placements.get(&copy.name)?;
        Ok(LockedCopy {
            local: local.clone(),
            term,
            id,
            placement: placement.filter(|placement| placement.database_id == copy.database_id),
            _guard: guard,
        })
    }

    /// Copies the database from the shard of `source`, has that copy depart, and takes over its ownership. Returns
    /// early if the move is cancelled before the departure.
    async fn fetch(
        &self,
        locked: &LockedCopy,
        source: PlacementEpoch,
        successor: PlacementEpoch,
    ) -> Result<()> {
        let copy = locked.database()?;
        let (name, database_id) = (copy.name(), copy.database_id());
        let mut arrival = Arrival::new(&copy, locked.term)?;
        let stream = self.rpc.connect(source.shard).await?;
        let mut being_written: Option<Receipt> = None;
        let mut has_departed = false;
        while has_departed || self.placements.get(name)? == locked.placement {
            let batch = stream
                .call(&NextPageBatch(source.copy_id(database_id)))
                .await?;
            // One batch is written while the next is fetched.
            if let Some(previous) = std::mem::replace(&mut being_written, arrival.add(&batch)?) {
                previous.durable().await?;
            }
            // Nobody can write between the departure and the takeover, so no batch is left over for that time.
            if (batch.is_last() || batch.is_time_to_depart)
                && let Some(latest) = being_written.take()
            {
                latest.durable().await?;
            }
            if batch.is_last() {
                return Ok(arrival.finish(&batch)?.durable().await?);
            }
            if batch.is_time_to_depart {
                let copy = CopyName {
                    name: name.to_owned(),
                    database_id,
                    epoch: source,
                };
                stream.call(&Depart { copy, successor }).await?;
                has_departed = true;
            }
        }
        Ok(())
    }
}

/// Has the leader of the shard of `epoch` reconcile its copy. `contents` are those of a database to be created.
pub(super) async fn request_reconcile(
    rpc: &Arc<Rpc>,
    placement: &Placement,
    epoch: PlacementEpoch,
    contents: Option<&SealedFile>,
) -> Result<CopyStatus> {
    let request = &Reconcile {
        copy: CopyName {
            name: placement.name.clone(),
            database_id: placement.database_id,
            epoch,
        },
        page_size: contents.map(|contents| contents.state().page_size),
    };
    let attempt = |stream: Stream| async move {
        if let Some(contents) = contents {
            stream.send_file(contents.file(), StageContents).await?;
        }
        stream.call(request).await
    };
    rpc.with_leader(epoch.shard, attempt).await
}

/// Carries the next bytes of the database that a [`Reconcile`] on the same stream will create.
#[derive(Serialize, Deserialize)]
pub(crate) struct StageContents(Bytes);

impl Request for StageContents {
    type Response = ();
    const TAG: &str = "placement.stage_contents";
    const SINCE: ClusterVersion = ClusterVersion::V2;
    const RETRY: Retry = Retry::Idempotent;
}

impl Handler<StageContents> for Reconciler {
    async fn handle(self: Arc<Self>, request: StageContents, context: &mut Context) -> Result<()> {
        let staged: &mut StagedFile =
            context.state_or_try_insert(|local| Ok(local.shard().stage()?))?;
        Ok(staged.file().write_at(&request.0, staged.file().size()?)?)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Reconcile {
    copy: CopyName,
    /// The page size of the contents that have been staged, if any have.
    page_size: Option<u32>,
}

impl Request for Reconcile {
    type Response = CopyStatus;
    const TAG: &str = "placement.reconcile";
    const SINCE: ClusterVersion = ClusterVersion::V2;
    const RETRY: Retry = Retry::Idempotent;
}

impl Handler<Reconcile> for Reconciler {
    async fn handle(
        self: Arc<Self>,
        request: Reconcile,
        context: &mut Context,
    ) -> Result<CopyStatus> {
        let staged = context.state::<Option<StagedFile>>().take();
        let contents = match (staged, request.page_size) {
            (Some(staged), Some(page_size)) => Some(staged.seal(page_size)?),
            _ => None,
        };
        let locked = self.lock(context.shard(), &request.copy).await?;
        let (shard, term) = (locked.local.shard(), locked.term);
        let epoch = request.copy.epoch;
        let name = &request.copy.name;
        let placement = locked.placement.as_ref();
        match placement.and_then(|placement| placement.task(epoch, locked.ownership())) {
            Some(CopyTask::Create) => {
                let created = shard.create_in_term(Some(term), locked.id, name, contents)?;
                created.durable().await?;
            }
            Some(CopyTask::Fetch(source)) => {
                if locked.ownership().is_none() {
                    let created = Arrival::create_copy(shard, term, locked.id, name, epoch.number)?;
                    created.durable().await?;
                }
                self.fetch(&locked, source, epoch).await?;
            }
            Some(CopyTask::Drop) => {
                let dropped = shard.drop_in_term(term, &locked.database()?)?;
                dropped.durable().await?;
            }
            None => {}
        }
        let status = self
            .placements
            .local_status(&locked.local, locked.id)
            .await?;
        // In a later term, another leader may have acted on an earlier placement meanwhile.
        if shard.writable_term() != Some(term) {
            return Err(not_leader());
        }
        Ok(status)
    }
}

/// Asks the source of a move for more pages. The stream remembers which ones it has been sent.
#[derive(Serialize, Deserialize)]
pub(crate) struct NextPageBatch(CopyId);

impl Request for NextPageBatch {
    type Response = PageBatch;
    const TAG: &str = "placement.next_page_batch";
    const SINCE: ClusterVersion = ClusterVersion::V2;
    const RETRY: Retry = Retry::Idempotent;
}

impl Handler<NextPageBatch> for Reconciler {
    async fn handle(
        self: Arc<Self>,
        request: NextPageBatch,
        context: &mut Context,
    ) -> Result<PageBatch> {
        let departure: &mut Departure = context.state_or_try_insert(|local| {
            let copy = local.shard().database_by_id(request.0);
            Ok(Departure::new(&copy.ok_or_else(not_leader)?)?)
        })?;
        Ok(departure.next_page_batch()?)
    }
}

/// Asks the source of a move to give up its ownership for good. This is the moment at which the move takes effect.
#[derive(Serialize, Deserialize)]
pub(crate) struct Depart {
    copy: CopyName,
    successor: PlacementEpoch,
}

impl Request for Depart {
    type Response = ();
    const TAG: &str = "placement.depart";
    const SINCE: ClusterVersion = ClusterVersion::V2;
    const RETRY: Retry = Retry::Idempotent;
}

impl Handler<Depart> for Reconciler {
    async fn handle(self: Arc<Self>, request: Depart, context: &mut Context) -> Result<()> {
        let locked = self.lock(context.shard(), &request.copy).await?;
        let is_allowed = |placement: &Placement| {
            placement.allows_departure(request.copy.epoch, request.successor)
        };
        if !locked.placement.as_ref().is_some_and(is_allowed) {
            return Err(not_leader());
        }
        let copy = locked.database()?;
        if copy.state().ownership == Ownership::Owned {
            // The writers that have queued already go first.
            let queued = locked.local.engine().lock_for_writing(&copy);
            let deadline = self.rpc.deadline();
            let write_lock = deadline.wait(queued, "the database's write lock").await?;
            let departed = Departure::depart(&copy, locked.term)?;
            drop(write_lock);
            departed.durable().await?;
        }
        Ok(())
    }
}
