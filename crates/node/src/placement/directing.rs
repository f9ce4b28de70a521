//! Creating, moving and dropping databases, on the leader of shard 0. Whoever calls these has the lock on the
//! name. What a crash or a failure leaves half done is finished by the next to take that lock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dolerite_cluster::{CopyStatus, Phase, Placement, PlacementEpoch, Step};
use dolerite_store::SealedFile;
use futures_timer::Delay;

use crate::databases::unknown_database;
use crate::random::random;
use crate::routing::{Chore, Errand, Fruit, mismatch, not_leader};
use crate::{Error, ErrorKind, Node, Result};

/// How often the leader looks for placements that nobody is working on.
const JANITOR_INTERVAL: Duration = Duration::from_millis(500);
/// How long a new database waits for shards that have only just been added.
const FOUNDING_WAIT: Duration = Duration::from_secs(3);

impl Node {
    fn term(&self) -> Result<u64> {
        self.engine.shard().leader_term().ok_or_else(not_leader)
    }

    pub(crate) async fn create_placed(
        self: &Arc<Self>,
        name: &str,
        contents: Option<&SealedFile>,
    ) -> Result<()> {
        let term = self.term()?;
        if self
            .placement(name)?
            .is_some_and(|earlier| !earlier.exists())
        {
            self.finish_earlier(term, name).await?;
        }
        if self.placement(name)?.is_some() {
            return Err(dolerite_store::Error::Exists(name.to_owned()).into());
        }
        let choosing = self.placements.choosing.lock().await;
        let home = PlacementEpoch {
            number: 0,
            shard: self.least_loaded_shard().await,
        };
        let database_id = u64::from_le_bytes(random()?);
        let placement = Placement::new(name, database_id, Phase::Creating, home);
        self.record(term, &placement, Some(&placement), None)
            .await?;
        drop(choosing);
        self.settle(term, name, contents).await
    }

    /// The one with the fewest databases, of those that have a leader.
    async fn least_loaded_shard(&self) -> u32 {
        let began = Instant::now();
        let is_being_founded =
            |shard| self.leadership(shard).leader.is_none() && self.leadership(shard).term <= 2;
        while (1..self.shard_count()).any(is_being_founded) && began.elapsed() < FOUNDING_WAIT {
            Delay::new(FOUNDING_WAIT / 100).await;
        }
        // Every node has shard 0, so in a cluster with more nodes than replicas a database costs more there.
        let is_dear = self.membership().is_some_and(|nodes| {
            nodes.members.iter().filter(|one| one.may_vote()).count() > nodes.wanted_voters()
        });
        let cost = |&(shard, count): &(u32, usize)| {
            (
                self.leadership(shard).leader.is_none(),
                shard == 0 && is_dear,
                count,
            )
        };
        (0..)
            .zip(self.database_counts())
            .min_by_key(cost)
            .map_or(0, |(shard, _)| shard)
    }

    pub(crate) async fn drop_placed(self: &Arc<Self>, name: &str, database_id: u64) -> Result<()> {
        let term = self.term()?;
        let placement = self.placement_of(name, database_id)?;
        self.wait_for_leader(placement.home.shard).await?;
        if placement.is_moving() {
            self.end_move(term, name).await?;
        }
        let placement = self.placement_of(name, database_id)?;
        self.record(
            term,
            &placement,
            Some(&placement.in_phase(Phase::Dropping)),
            None,
        )
        .await?;
        self.spread_news().await;
        self.settle(term, name, None).await.map_err(|error| {
            let message = format!(
                "database \"{name}\" is being dropped, which is finished in the background: {error}"
            );
            Error::new(ErrorKind::OutcomeUnknown, message)
        })
    }

    /// A drop records one stay as the last, from which the database can be brought back, so that must be known.
    async fn end_move(self: &Arc<Self>, term: u64, name: &str) -> Result<()> {
        self.turn(term, name, Phase::Moving, Phase::Staying).await?;
        match self.settle(term, name, None).await {
            Err(error) if self.client_database(name)?.is_moving() => {
                let message =
                    format!("database \"{name}\" was not dropped, because it is moving: {error}");
                Err(Error::new(ErrorKind::Conflict, message))
            }
            _ => Ok(()),
        }
    }

    pub(crate) async fn move_placed(
        self: &Arc<Self>,
        name: &str,
        database_id: u64,
        shard: u32,
    ) -> Result<()> {
        let term = self.term()?;
        let placement = self.placement_of(name, database_id)?;
        if (placement.phase, placement.home.shard) != (Phase::Clearing, shard) {
            self.finish_earlier(term, name).await?;
        }
        let placement = self.placement_of(name, database_id)?;
        if placement.home.shard == shard {
            return Ok(());
        }
        self.wait_for_leader(placement.home.shard).await?;
        self.wait_for_leader(shard).await?;
        self.record(term, &placement, Some(&placement.moving_to(shard)), None)
            .await?;
        let Err(error) = self.finish_earlier(term, name).await else {
            return Ok(());
        };
        // The next leader goes on with it, and the client's request is sent there.
        self.term()
            .ok()
            .filter(|&now| now == term)
            .ok_or_else(not_leader)?;
        let _ = self.settle(term, name, None).await;
        let (kind, outcome) = match self.client_database(name)? {
            now if now.home.shard == shard => return Ok(()),
            now if matches!(now.phase, Phase::Ready | Phase::Clearing) => {
                (ErrorKind::Conflict, "was not moved")
            }
            _ => (
                ErrorKind::OutcomeUnknown,
                "may have moved; SHOW DATABASES will say",
            ),
        };
        Err(Error::new(
            kind,
            format!("database \"{name}\" {outcome}: {error}"),
        ))
    }

    /// A refusal is better than a placement that cannot be settled.
    async fn wait_for_leader(self: &Arc<Self>, shard: u32) -> Result<()> {
        let refusal = |_| {
            Error::new(
                ErrorKind::Conflict,
                format!("nothing was done, because shard {shard} has no leader"),
            )
        };
        self.start_errand(shard).await.map(drop).map_err(refusal)
    }

    fn placement_of(&self, name: &str, database_id: u64) -> Result<Placement> {
        Some(self.client_database(name)?)
            .filter(|now| now.database_id == database_id)
            .ok_or_else(|| unknown_database(name))
    }

    /// A creation is undone, since its contents have gone with its client. A move that fails is called off.
    async fn finish_earlier(self: &Arc<Self>, term: u64, name: &str) -> Result<()> {
        self.turn(term, name, Phase::Creating, Phase::Dropping)
            .await?;
        let settled = self.settle(term, name, None).await;
        if settled.is_err() {
            self.turn(term, name, Phase::Moving, Phase::Staying).await?;
        }
        settled
    }

    async fn turn(&self, term: u64, name: &str, from: Phase, to: Phase) -> Result<()> {
        match self
            .placement(name)?
            .filter(|placement| placement.phase == from)
        {
            Some(placement) => {
                self.record(term, &placement, Some(&placement.in_phase(to)), None)
                    .await
            }
            None => Ok(()),
        }
    }

    /// Takes steps until the database is ready or gone.
    async fn settle(
        self: &Arc<Self>,
        term: u64,
        name: &str,
        contents: Option<&SealedFile>,
    ) -> Result<()> {
        let mut found = BTreeMap::new();
        while let Some(placement) = self.placement(name)?
            && let Some(step) = placement.next_step(&found)
        {
            match step {
                _ if self.term()? != term => return Err(not_leader()),
                Step::Reconcile(placement_epoch) => {
                    let reconcile =
                        |errand| ask_to_tend(errand, &placement, placement_epoch, contents);
                    found.insert(
                        placement_epoch,
                        self.run_errand(placement_epoch.shard, reconcile).await?,
                    );
                }
                Step::Record(next, ended) => {
                    self.record(term, &placement, next.as_ref(), ended).await?;
                    found.clear();
                }
            }
        }
        // What this node has read after its reign may be another leader's work, on another client's behalf.
        let is_own = self.engine.shard().log().term(self.commit_index()) == Some(term);
        is_own.then_some(()).ok_or_else(|| {
            Error::new(
                ErrorKind::OutcomeUnknown,
                "the leader of shard 0 changed meanwhile",
            )
        })
    }

    /// An attempt would otherwise only keep clients from the name's lock. A move can still be called off.
    fn can_settle(&self, name: &str) -> bool {
        let has_leader = |placement_epoch: PlacementEpoch| {
            self.leadership(placement_epoch.shard).leader.is_some()
        };
        let needed = |now: Placement| match now.phase {
            Phase::Clearing => now.other.is_none_or(has_leader),
            Phase::Dropping => has_leader(now.home) && now.other.is_none_or(has_leader),
            _ => has_leader(now.home),
        };
        self.placement(name).ok().flatten().is_some_and(needed)
    }

    /// Runs for as long as the node does.
    pub(crate) async fn keep_settling(self: Arc<Self>) {
        loop {
            Delay::new(JANITOR_INTERVAL).await;
            let (Ok(term), Ok(unsettled)) = (
                self.term(),
                self.index().map(|index| index.unsettled.clone()),
            ) else {
                continue;
            };
            for name in unsettled.into_iter().filter(|name| self.can_settle(name)) {
                let (Some(lock), node) = (
                    self.placements.directing.try_lock(name.clone()),
                    self.clone(),
                ) else {
                    continue;
                };
                self.spawn(async move {
                    let finished = node.finish_earlier(term, &name).await;
                    if let (Err(error), true) = (finished, node.leads()) {
                        tracing::warn!("cannot finish creating, moving or dropping database \"{name}\" yet: {error}");
                    }
                    drop(lock);
                });
            }
        }
    }
}

async fn ask_to_tend(
    errand: Errand,
    placement: &Placement,
    placement_epoch: PlacementEpoch,
    contents: Option<&SealedFile>,
) -> Result<CopyStatus> {
    if let Some(contents) = contents {
        errand.send_file(contents.file(), Chore::Store).await?;
    }
    let (name, database_id) = (placement.name.clone(), placement.database_id);
    let page_size = contents.map(|contents| contents.state().page_size);
    match errand
        .ask(Chore::Reconcile {
            name,
            database_id,
            placement_epoch,
            page_size,
        })
        .await?
    {
        Fruit::CopyStatus(finding) => Ok(finding),
        _ => Err(mismatch()),
    }
}
