//! Creating, moving and dropping databases, on the leader of shard 0.
//!
//! Each of these needs the lock on the database's name, and records its steps within one term. What a crash or a
//! change of leader leaves half done is finished by whoever takes the lock next, or else by a background task.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use dolerite_cluster::PlacementPhase::{
    self, Cancelling, CleaningUp, Creating, Dropping, Moving, Ready,
};
use dolerite_cluster::{Placement, PlacementEpoch, PlacementStep};
use dolerite_engine::{Error, ErrorKind, Result};
use dolerite_platform::clock;
use dolerite_store::{DatabaseId, SealedFile, Shard, Term};
use tokio::sync::OwnedMutexGuard;

use super::locks::Locks;
use super::reconciler::request_reconcile;
use super::tables::{self, EndedCopy};
use super::{CatchUp, Placements};
use crate::cluster_view::ClusterView;
use crate::error::{not_leader, unknown_database};
use crate::random::random;
use crate::rpc::Rpc;

/// How often the leader looks for unfinished changes that nobody is working on.
const RESUME_INTERVAL: Duration = Duration::from_millis(500);
/// How long a new database waits for the first leaders of shards that have only just been added.
const NEW_SHARD_WAIT: Duration = Duration::from_secs(3);

pub(crate) struct Coordinator {
    placements: Arc<Placements>,
    view: Arc<ClusterView>,
    rpc: Arc<Rpc>,
    /// How long a dropped copy stays on record, so that its history can be found. Without a backup there is none.
    history_retention: Option<Duration>,
    names: Locks<String>,
    /// This lock is held from choosing a new database's shard until the index counts it there.
    choosing: tokio::sync::Mutex<()>,
}

impl Coordinator {
    pub fn start(placements: Arc<Placements>, history_retention: Option<Duration>) -> Arc<Self> {
        let coordinator = Arc::new(Self {
            view: placements.view.clone(),
            rpc: placements.rpc.clone(),
            placements,
            history_retention,
            names: Locks::default(),
            choosing: tokio::sync::Mutex::default(),
        });
        if coordinator.view.is_clustered() {
            coordinator.rpc.spawn(coordinator.clone().keep_resuming());
        }
        coordinator
    }

    /// Waits until no other change to the database `name` is under way. Fails unless this node leads shard 0.
    pub async fn lock(self: &Arc<Self>, name: &str) -> Result<LockedName> {
        let lock = self.names.lock(name.to_owned());
        let Ok(guard) = self.rpc.deadline().wait(lock, "the name's lock").await else {
            let message = format!(
                "database \"{name}\" is still being created, moved or dropped (--lock-timeout)"
            );
            return Err(Error::new(ErrorKind::LockTimeout, message));
        };
        self.shard().check_running()?;
        Ok(self.locked(name.to_owned(), self.term()?, guard))
    }

    fn locked(
        self: &Arc<Self>,
        name: String,
        term: Term,
        guard: OwnedMutexGuard<()>,
    ) -> LockedName {
        LockedName {
            coordinator: self.clone(),
            name,
            term,
            _guard: guard,
        }
    }

    fn shard(&self) -> &Arc<Shard> {
        self.placements.engine.shard()
    }

    fn term(&self) -> Result<Term> {
        self.shard().writable_term().ok_or_else(not_leader)
    }

    /// Chooses the shard with the fewest databases, of those that have a leader.
    async fn least_loaded_shard(&self) -> u32 {
        let view = &self.view;
        let began = clock::now();
        let is_new =
            |shard| !view.has_leader(shard) && view.leadership(shard).term <= Term::from(2_u64);
        while (1..view.shard_count()).any(is_new) && clock::since(began) < NEW_SHARD_WAIT {
            clock::sleep(NEW_SHARD_WAIT / 100).await;
        }
        // Every node has shard 0, so in a cluster with more nodes than replicas a database costs more there.
        let first_costs_more = view.membership().is_some_and(|nodes| {
            nodes.members.iter().filter(|one| one.may_vote()).count() > nodes.wanted_voters()
        });
        let cost = |&(shard, count): &(u32, usize)| {
            let costs_more = shard == 0 && first_costs_more;
            (!view.has_leader(shard), costs_more, count)
        };
        let counts = (0..).zip(self.placements.counts_by_shard());
        counts.min_by_key(cost).map_or(0, |(shard, _)| shard)
    }

    /// Refuses a change that needs a shard without a leader, rather than record one that cannot be finished.
    async fn wait_for_leader(&self, shard: u32) -> Result<()> {
        if self.rpc.connect(shard).await.is_err() {
            let message = format!("nothing was done, because shard {shard} has no leader");
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        Ok(())
    }

    /// Whether the shards that an unfinished change needs have leaders. A vain attempt would only keep clients from
    /// the name's lock. A move needs only the source, since that is enough to cancel it.
    fn can_resume(&self, name: &str) -> bool {
        let Ok(Some(placement)) = self.placements.get(name) else {
            return false;
        };
        let has_leader = |epoch: PlacementEpoch| self.view.has_leader(epoch.shard);
        match placement.phase {
            CleaningUp => placement.other.is_none_or(has_leader),
            Dropping => has_leader(placement.home) && placement.other.is_none_or(has_leader),
            _ => has_leader(placement.home),
        }
    }

    async fn keep_resuming(self: Arc<Self>) {
        loop {
            clock::sleep(RESUME_INTERVAL).await;
            let Ok(term) = self.term() else { continue };
            let index = &self.placements.index;
            let unfinished = index.read().map(|index| index.unfinished.clone());
            for name in unfinished.unwrap_or_default() {
                if self.can_resume(&name)
                    && let Some(guard) = self.names.try_lock(name.clone())
                {
                    let locked = self.locked(name, term, guard);
                    self.rpc.spawn(locked.resume_in_background());
                }
            }
        }
    }
}

/// The right to create, move or drop the database of one name, within one term of shard 0.
pub(crate) struct LockedName {
    coordinator: Arc<Coordinator>,
    name: String,
    term: Term,
    _guard: OwnedMutexGuard<()>,
}

impl LockedName {
    pub async fn create(&self, contents: Option<SealedFile>) -> Result<()> {
        let (coordinator, name) = (&self.coordinator, &self.name);
        if !coordinator.view.is_sharded() {
            let created = coordinator.shard().create_database(name, contents)?;
            return Ok(created.durable().await?);
        }
        if self.placement()?.is_some_and(|earlier| !earlier.exists()) {
            self.resume().await?;
        }
        if self.placement()?.is_some() {
            return Err(dolerite_store::Error::Exists(name.clone()).into());
        }
        let choosing = coordinator.choosing.lock().await;
        let shard = coordinator.least_loaded_shard().await;
        let database_id = u64::from_le_bytes(random()?).into();
        let home = PlacementEpoch { number: 0, shard };
        self.record(&Placement::new(name, database_id, Creating, home))
            .await?;
        drop(choosing);
        self.finish(contents.as_ref()).await
    }

    pub async fn drop_database(&self, database_id: DatabaseId) -> Result<()> {
        let (coordinator, name) = (&self.coordinator, &self.name);
        if !coordinator.view.is_sharded() {
            let database = coordinator.shard().database(name);
            let database = database.filter(|database| database.database_id() == database_id);
            let database = database.ok_or_else(|| unknown_database(name))?;
            let dropped = coordinator.shard().drop_database(&database)?;
            return Ok(dropped.durable().await?);
        }
        let placement = self.placement_of(database_id)?;
        coordinator.wait_for_leader(placement.home.shard).await?;
        if placement.is_moving() {
            self.end_move_before_drop().await?;
        }
        self.record(&self.placement_of(database_id)?.in_phase(Dropping))
            .await?;
        coordinator.rpc.broadcast(&CatchUp).await;
        self.finish(None).await.map_err(|error| {
            let message = format!(
                "database \"{name}\" is being dropped, which is finished in the background: {error}"
            );
            Error::new(ErrorKind::OutcomeUnknown, message)
        })
    }

    /// A drop records one copy as the last, from which the database can be restored. During a move it is not known
    /// which copy that is.
    async fn end_move_before_drop(&self) -> Result<()> {
        let name = &self.name;
        self.change_phase(Moving, Cancelling).await?;
        match self.finish(None).await {
            Err(error) if self.coordinator.placements.existing(name)?.is_moving() => {
                let message =
                    format!("database \"{name}\" was not dropped, because it is moving: {error}");
                Err(Error::new(ErrorKind::Conflict, message))
            }
            _ => Ok(()),
        }
    }

    pub async fn move_to(&self, database_id: DatabaseId, shard: u32) -> Result<()> {
        let (coordinator, name) = (&self.coordinator, &self.name);
        if !coordinator.view.is_sharded() {
            return Ok(());
        }
        // A repeated request need not wait for the old copy of its own move to be dropped.
        let placement = self.placement_of(database_id)?;
        if placement.phase != CleaningUp || placement.home.shard != shard {
            self.resume().await?;
        }
        let placement = self.placement_of(database_id)?;
        if placement.home.shard == shard {
            return Ok(());
        }
        coordinator.wait_for_leader(placement.home.shard).await?;
        coordinator.wait_for_leader(shard).await?;
        self.record(&placement.moving_to(shard)).await?;
        let Err(error) = self.resume().await else {
            return Ok(());
        };
        // After a change of leader the next one goes on with the move, and the client's request is sent there.
        self.check_still_leads()?;
        let _ = self.finish(None).await;
        let placement = coordinator.placements.existing(name)?;
        let (kind, outcome) = match placement.phase {
            _ if placement.home.shard == shard => return Ok(()),
            Ready | CleaningUp => (ErrorKind::Conflict, "was not moved"),
            _ => (
                ErrorKind::OutcomeUnknown,
                "may have moved; SHOW DATABASES will say",
            ),
        };
        let message = format!("database \"{name}\" {outcome}: {error}");
        Err(Error::new(kind, message))
    }

    /// Goes on with whatever change is recorded. A creation is undone, since its contents have gone with its client.
    /// A move that fails is marked as cancelled.
    async fn resume(&self) -> Result<()> {
        self.change_phase(Creating, Dropping).await?;
        let finished = self.finish(None).await;
        if finished.is_err() {
            self.change_phase(Moving, Cancelling).await?;
        }
        finished
    }

    async fn resume_in_background(self) {
        if let Err(error) = self.resume().await
            && self.coordinator.term().is_ok()
        {
            let name = &self.name;
            tracing::warn!(
                "cannot finish creating, moving or dropping database \"{name}\" yet: {error}"
            );
        }
    }

    /// Takes steps until the database is ready or gone. `contents` are those of a database that is being created.
    async fn finish(&self, contents: Option<&SealedFile>) -> Result<()> {
        let mut statuses = BTreeMap::new();
        while let Some(placement) = self.placement()?
            && let Some(step) = placement.next_step(&statuses)
        {
            self.check_still_leads()?;
            match step {
                PlacementStep::Reconcile(epoch) => {
                    let rpc = &self.coordinator.rpc;
                    let status = request_reconcile(rpc, &placement, epoch, contents).await?;
                    statuses.insert(epoch, status);
                }
                PlacementStep::Record(next, ended) => {
                    let ended = ended.and_then(|(epoch, status)| {
                        Some(EndedCopy {
                            database_id: placement.database_id,
                            epoch,
                            status,
                            retention: self.coordinator.history_retention?,
                        })
                    });
                    self.write(next.as_ref(), ended).await?;
                    statuses.clear();
                }
            }
        }
        // What this node has read after its term may be another leader's work, on another client's behalf.
        let shard = self.coordinator.shard();
        if shard.log().term(shard.applied_index()) != Some(self.term) {
            let message = "the leader of shard 0 changed meanwhile";
            return Err(Error::new(ErrorKind::OutcomeUnknown, message));
        }
        Ok(())
    }

    fn check_still_leads(&self) -> Result<()> {
        match self.coordinator.term()? == self.term {
            true => Ok(()),
            false => Err(not_leader()),
        }
    }

    fn placement(&self) -> Result<Option<Placement>> {
        self.coordinator.placements.get(&self.name)
    }

    /// Fails if the name has passed to another database while the caller waited for the lock.
    fn placement_of(&self, database_id: DatabaseId) -> Result<Placement> {
        let is_same =
            |placement: &Placement| placement.exists() && placement.database_id == database_id;
        self.placement()?
            .filter(is_same)
            .ok_or_else(|| unknown_database(&self.name))
    }

    /// Does nothing unless the placement is in the phase `from`.
    async fn change_phase(&self, from: PlacementPhase, to: PlacementPhase) -> Result<()> {
        match self.placement()? {
            Some(placement) if placement.phase == from => {
                self.record(&placement.in_phase(to)).await
            }
            _ => Ok(()),
        }
    }

    async fn record(&self, placement: &Placement) -> Result<()> {
        self.write(Some(placement), None).await
    }

    async fn write(&self, placement: Option<&Placement>, ended: Option<EndedCopy>) -> Result<()> {
        let engine = &self.coordinator.placements.engine;
        let layout = self.coordinator.view.layout_id();
        tables::write(engine, self.term, layout, &self.name, placement, ended).await
    }
}
