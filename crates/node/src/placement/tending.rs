//! What the leader of a shard does to its copy of a database, on the word of the placement.

use std::sync::Arc;

use dolerite_cluster::{CopyStatus, Placement, PlacementEpoch, Task};
use dolerite_store::{Arrival, Database, Departure, Ownership, Receipt, SealedFile};
use tokio::sync::OwnedMutexGuard;

use crate::routing::{Chore, Fruit, Patience, mismatch, not_leader};
use crate::shards::Held;
use crate::{Node, Result};

/// The right to act on one copy, for one term.
struct Charge {
    held: Held,
    term: u64,
    id: u64,
    /// As it was after the lock was taken and the term had begun.
    placement: Option<Placement>,
    _lock: OwnedMutexGuard<()>,
}

impl Charge {
    fn copy(&self) -> Option<Arc<Database>> {
        self.held.shard().database_by_id(self.id)
    }

    fn ownership(&self) -> Option<Ownership> {
        self.copy().map(|copy| copy.state().ownership)
    }
}

impl Node {
    async fn take_charge(
        &self,
        name: &str,
        database_id: u64,
        placement_epoch: PlacementEpoch,
    ) -> Result<Charge> {
        let id = placement_epoch.id(database_id);
        let _lock = self.placements.tending.lock(id).await;
        let held = self
            .shards
            .get(placement_epoch.shard)
            .ok_or_else(not_leader)?;
        let term = held.shard().leader_term().ok_or_else(not_leader)?;
        self.catch_up().await?;
        let placement = self
            .placement(name)?
            .filter(|now| now.database_id == database_id);
        Ok(Charge {
            held,
            term,
            id,
            placement,
            _lock,
        })
    }

    pub(crate) async fn reconcile(
        self: &Arc<Self>,
        name: &str,
        database_id: u64,
        placement_epoch: PlacementEpoch,
        contents: Option<SealedFile>,
    ) -> Result<CopyStatus> {
        let charge = self.take_charge(name, database_id, placement_epoch).await?;
        let (shard, term) = (charge.held.shard(), charge.term);
        match charge
            .placement
            .as_ref()
            .and_then(|placement| placement.task(placement_epoch, charge.ownership()))
        {
            Some(Task::Create) => {
                shard
                    .create_placed(term, (charge.id, name), contents)?
                    .durable()
                    .await?
            }
            Some(Task::Fetch(source)) => {
                if charge.copy().is_none() {
                    shard
                        .expect_arrival(term, (charge.id, name), placement_epoch.number)?
                        .durable()
                        .await?;
                }
                self.fetch(&charge, source, placement_epoch).await?;
            }
            Some(Task::Drop) => {
                shard
                    .drop_placed(term, &charge.copy().ok_or_else(not_leader)?)?
                    .durable()
                    .await?
            }
            None => {}
        }
        let finding = self.look(&charge.held, charge.id).await?;
        (shard.leader_term() == Some(term))
            .then_some(finding)
            .ok_or_else(not_leader)
    }

    /// Behind a read index.
    pub(crate) async fn look(&self, held: &Held, id: u64) -> Result<CopyStatus> {
        self.catch_up_with(held).await?;
        let state = held.shard().database_by_id(id).map(|copy| copy.state());
        Ok(CopyStatus {
            ownership: state.map(|state| state.ownership),
            commit: state.map_or(0, |state| state.commit),
            index: held.shard().commit_index(),
        })
    }

    /// Returns early if the move is called off.
    async fn fetch(
        self: &Arc<Self>,
        charge: &Charge,
        source: PlacementEpoch,
        successor: PlacementEpoch,
    ) -> Result<()> {
        let copy = charge.copy().ok_or_else(not_leader)?;
        let (name, database_id) = (copy.name(), copy.database_id());
        let mut arrival = Arrival::new(&copy, charge.term)?;
        let errand = self.start_errand(source.shard).await?;
        let mut earlier: Option<Receipt> = None;
        let mut has_departed = false;
        while has_departed || self.placement(name)? == charge.placement {
            let Fruit::PageBatch(page_batch) = errand
                .ask(Chore::NextPageBatch(source.id(database_id)))
                .await?
            else {
                return Err(mismatch());
            };
            let receipt = arrival.add(&page_batch)?;
            // One parcel is written while the next is fetched, but none is left over for the pause.
            let is_near_end = page_batch.is_last() || page_batch.is_time_to_depart;
            let due = std::mem::replace(&mut earlier, receipt.clone())
                .into_iter()
                .chain(receipt.filter(|_| is_near_end));
            for receipt in due {
                receipt.durable().await?;
            }
            if page_batch.is_last() {
                return Ok(arrival.finish(&page_batch)?.durable().await?);
            } else if page_batch.is_time_to_depart {
                let name = name.to_owned();
                errand
                    .ask(Chore::Depart {
                        name,
                        database_id,
                        placement_epoch: source,
                        successor,
                    })
                    .await?;
                has_departed = true;
            }
        }
        Ok(())
    }

    /// The writers that have queued go first.
    pub(crate) async fn depart(
        &self,
        name: &str,
        database_id: u64,
        placement_epoch: PlacementEpoch,
        successor: PlacementEpoch,
    ) -> Result<()> {
        let charge = self.take_charge(name, database_id, placement_epoch).await?;
        let is_allowed = charge
            .placement
            .as_ref()
            .is_some_and(|placement| placement.lets_depart(placement_epoch, successor));
        let copy = charge
            .copy()
            .filter(|_| is_allowed)
            .ok_or_else(not_leader)?;
        if charge.ownership() == Some(Ownership::Owned) {
            let turn = charge.held.engine.lock_for_writing(&copy);
            let turn = Patience::of_node(self)
                .wait(turn, "the database's turn to write")
                .await?;
            let departed = Departure::depart(&copy, charge.term)?;
            drop(turn);
            departed.durable().await?;
        }
        Ok(())
    }
}
