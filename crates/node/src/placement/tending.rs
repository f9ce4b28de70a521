//! What the leader of a shard does to its copy of a database, on the word of the placement.

use std::sync::Arc;

use dolerite_cluster::{Finding, Placement, Stay, Task};
use dolerite_store::{Arrival, Custody, Database, Departure, Receipt, SealedFile};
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

    fn custody(&self) -> Option<Custody> {
        self.copy().map(|copy| copy.state().custody)
    }
}

impl Node {
    async fn take_charge(&self, name: &str, lineage: u64, stay: Stay) -> Result<Charge> {
        let id = stay.id(lineage);
        let _lock = self.placements.tending.lock(id).await;
        let held = self.shards.get(stay.shard).ok_or_else(not_leader)?;
        let term = held.shard().reign().ok_or_else(not_leader)?;
        self.catch_up().await?;
        let placement = self.placement(name)?.filter(|now| now.lineage == lineage);
        Ok(Charge {
            held,
            term,
            id,
            placement,
            _lock,
        })
    }

    pub(crate) async fn tend(
        self: &Arc<Self>,
        name: &str,
        lineage: u64,
        stay: Stay,
        contents: Option<SealedFile>,
    ) -> Result<Finding> {
        let charge = self.take_charge(name, lineage, stay).await?;
        let (shard, term) = (charge.held.shard(), charge.term);
        match charge
            .placement
            .as_ref()
            .and_then(|placement| placement.task(stay, charge.custody()))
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
                        .expect_arrival(term, (charge.id, name), stay.number)?
                        .durable()
                        .await?;
                }
                self.fetch(&charge, source, stay).await?;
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
        (shard.reign() == Some(term))
            .then_some(finding)
            .ok_or_else(not_leader)
    }

    /// Behind a read index.
    pub(crate) async fn look(&self, held: &Held, id: u64) -> Result<Finding> {
        self.catch_up_with(held).await?;
        let state = held.shard().database_by_id(id).map(|copy| copy.state());
        Ok(Finding {
            custody: state.map(|state| state.custody),
            commit: state.map_or(0, |state| state.commit),
            index: held.shard().commit_index(),
        })
    }

    /// Returns early if the move is called off.
    async fn fetch(self: &Arc<Self>, charge: &Charge, source: Stay, heir: Stay) -> Result<()> {
        let copy = charge.copy().ok_or_else(not_leader)?;
        let (name, lineage) = (copy.name(), copy.lineage());
        let mut arrival = Arrival::new(&copy, charge.term)?;
        let errand = self.start_errand(source.shard).await?;
        let mut earlier: Option<Receipt> = None;
        let mut has_departed = false;
        while has_departed || self.placement(name)? == charge.placement {
            let Fruit::Parcel(parcel) = errand.ask(Chore::NextParcel(source.id(lineage))).await?
            else {
                return Err(mismatch());
            };
            let receipt = arrival.add(&parcel)?;
            // One parcel is written while the next is fetched, but none is left over for the pause.
            let is_near_end = parcel.is_last() || parcel.is_time_to_depart;
            let due = std::mem::replace(&mut earlier, receipt.clone())
                .into_iter()
                .chain(receipt.filter(|_| is_near_end));
            for receipt in due {
                receipt.durable().await?;
            }
            if parcel.is_last() {
                return Ok(arrival.finish(&parcel)?.durable().await?);
            } else if parcel.is_time_to_depart {
                let name = name.to_owned();
                errand
                    .ask(Chore::Depart {
                        name,
                        lineage,
                        stay: source,
                        heir,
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
        lineage: u64,
        stay: Stay,
        heir: Stay,
    ) -> Result<()> {
        let charge = self.take_charge(name, lineage, stay).await?;
        let is_allowed = charge
            .placement
            .as_ref()
            .is_some_and(|placement| placement.lets_depart(stay, heir));
        let copy = charge
            .copy()
            .filter(|_| is_allowed)
            .ok_or_else(not_leader)?;
        if charge.custody() == Some(Custody::Owned) {
            let turn = charge.held.engine.take_turn(&copy);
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
