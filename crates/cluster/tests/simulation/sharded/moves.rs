//! Shard 0's leader and the other shards' leaders, following the steps and tasks of a [`Placement`]. They keep the
//! placements in pages, where a server has tables.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use dolerite_cluster::{CopyStatus, Phase, Placement, PlacementEpoch, Step, Task};
use dolerite_store::{Arrival, Departure, Ownership, Shard, WriteSet};

use super::air::{Lock, Place, outcome};
use crate::lists::PAGE;
use crate::world::Flaw;

pub const PLACEMENTS: &str = "placements";
/// Each is a name, and a page of that database.
pub const SLOTS: u32 = 6;

pub fn placement(first: &Shard, slot: u32) -> Option<Placement> {
    let mut reader = first.database(PLACEMENTS)?.reader().ok()?;
    reader.pin().ok()?;
    (slot <= reader.page_count())
        .then(|| postcard::from_bytes(reader.page(slot).unwrap()).unwrap())?
}

async fn record(place: &Place, term: u64, slot: u32, placement: Option<Placement>) -> Option<()> {
    let first = place.shard(0)?;
    let mut writer = first.database(PLACEMENTS)?.reader().ok()?;
    writer.pin_tip().ok()?;
    let (mut write_set, mut page) = (
        WriteSet::new(&writer, u64::MAX),
        postcard::to_stdvec(&placement).unwrap(),
    );
    page.resize(PAGE, 0);
    write_set.write(slot, &page).ok()?;
    outcome(
        writer
            .commit(write_set, Some(first.new_request_id(term)))
            .ok()?,
    )
    .await
    .ok()
}

/// Finishes what is under way in `slot`. If nothing is, and it `may_begin`, it creates, moves or drops a database.
pub async fn direct(place: Place, slot: u32, may_begin: bool) -> Option<()> {
    let (first, air) = (place.shard(0)?, &place.air);
    let (_lock, term, random) = (
        place.try_lock("directing", slot.into())?,
        first.leader_term()?,
        &mut air.random(),
    );
    let shard = random.u32(..place.memory.borrow().leaderships.len() as u32);
    let next = match placement(&first, slot) {
        Some(old) if old.phase == Phase::Creating => Some(old.in_phase(Phase::Dropping)),
        Some(old) if old.phase != Phase::Ready => None,
        _ if !may_begin => return None,
        None => Some(Placement::new(
            &format!("d{slot}"),
            random.u64(..),
            Phase::Creating,
            PlacementEpoch { number: 0, shard },
        )),
        Some(old) if random.u8(..12) == 0 => {
            air.with(|all| all.living.remove(&old.database_id));
            Some(old.in_phase(Phase::Dropping))
        }
        Some(old) => Some(old.moving_to(Some(shard).filter(|&shard| shard != old.home.shard)?)),
    };
    if next.is_some() {
        record(&place, term, slot, next).await?;
    }
    if settle(&place, term, slot).await.is_some() {
        return Some(());
    }
    let moving = placement(&first, slot).filter(|now| now.phase == Phase::Moving)?;
    air.count("moves called off");
    let called_off = match air.with(|all| all.flaw) {
        Flaw::HastyCallOff => Placement {
            other: None,
            ..moving.in_phase(Phase::Ready)
        },
        _ => moving.in_phase(Phase::Staying),
    };
    record(&place, term, slot, Some(called_off)).await
}

async fn settle(place: &Place, term: u64, slot: u32) -> Option<()> {
    let (first, mut found) = (place.shard(0)?, BTreeMap::new());
    while let Some(now) = placement(&first, slot)
        && let Some(step) = now.next_step(&found)
    {
        (first.leader_term() == Some(term)).then_some(())?;
        match step {
            Step::Reconcile(placement_epoch) => {
                let work = async move |there| {
                    reconcile(there, slot, now.database_id, placement_epoch).await
                };
                found.insert(
                    placement_epoch,
                    place
                        .call(place.leader_of(placement_epoch.shard)?, work)
                        .await?,
                );
            }
            Step::Record(next, _) => {
                record(place, term, slot, next).await?;
                found.clear();
                match now.phase {
                    Phase::Creating => place.air.with(|all| _ = all.living.insert(now.database_id)),
                    Phase::Moving => place.air.count("moves"),
                    _ => {}
                }
            }
        }
    }
    Some(())
}

/// The lock on a copy, its shard and that one's term, and then the placement.
async fn take_charge(
    place: &Place,
    slot: u32,
    database_id: u64,
    placement_epoch: PlacementEpoch,
) -> Option<(Lock, Arc<Shard>, u64, Option<Placement>)> {
    let lock = place.lock("tending", placement_epoch.id(database_id)).await;
    let (first, shard) = (place.shard(0)?, place.shard(placement_epoch.shard)?);
    let term = shard.leader_term()?;
    outcome(first.catch_up()?).await.ok()?;
    let now = placement(&first, slot).filter(|now| now.database_id == database_id);
    // A thread may be held up anywhere.
    place
        .air
        .sleep(if place.air.random().u8(..20) == 0 {
            3000
        } else {
            2
        })
        .await;
    Some((lock, shard, term, now))
}

async fn reconcile(
    place: Place,
    slot: u32,
    database_id: u64,
    placement_epoch: PlacementEpoch,
) -> Option<CopyStatus> {
    let (_lock, shard, term, placement) =
        take_charge(&place, slot, database_id, placement_epoch).await?;
    let (id, name) = (placement_epoch.id(database_id), format!("d{slot}"));
    let state = || shard.database_by_id(id).map(|copy| copy.state());
    match placement.and_then(|now| now.task(placement_epoch, state().map(|state| state.ownership)))
    {
        Some(Task::Create) => outcome(shard.create_placed(term, (id, &name), None).ok()?)
            .await
            .ok()?,
        Some(Task::Drop) => outcome(shard.drop_placed(term, &shard.database_by_id(id)?).ok()?)
            .await
            .ok()?,
        Some(Task::Fetch(source)) => {
            if state().is_none() {
                outcome(
                    shard
                        .expect_arrival(term, (id, &name), placement_epoch.number)
                        .ok()?,
                )
                .await
                .ok()?;
            }
            let arrival = Arrival::new(&shard.database_by_id(id)?, term).ok()?;
            fetch(
                &place,
                arrival,
                slot,
                database_id,
                (source, placement_epoch),
            )
            .await?;
        }
        None => {}
    }
    outcome(shard.catch_up()?).await.ok()?;
    let finding = CopyStatus {
        ownership: state().map(|state| state.ownership),
        commit: 0,
        index: 0,
    };
    (shard.leader_term() == Some(term)).then_some(finding)
}

async fn fetch(
    place: &Place,
    mut arrival: Arrival,
    slot: u32,
    database_id: u64,
    (source, successor): (PlacementEpoch, PlacementEpoch),
) -> Option<()> {
    let (leader, departure) = (place.leader_of(source.shard)?, Rc::new(RefCell::new(None)));
    loop {
        let departure = departure.clone();
        let next_page_batch = async move |there: Place| {
            let shard = there
                .shard(source.shard)
                .filter(|shard| shard.leader_term().is_some())?;
            let mut departure = departure.borrow_mut();
            if departure.is_none() {
                *departure = Some((
                    shard.clone(),
                    Departure::new(&shard.database_by_id(source.id(database_id))?).ok()?,
                ));
            }
            // What was begun before a restart is lost with the link.
            let (_, departure) = departure
                .as_mut()
                .filter(|(begun_on, _)| Arc::ptr_eq(begun_on, &shard))?;
            departure.next_page_batch().ok()
        };
        let page_batch = place.call(leader, next_page_batch).await?;
        if let Some(receipt) = arrival.add(&page_batch).ok()? {
            outcome(receipt).await.ok()?;
        }
        if page_batch.is_last() {
            return match arrival.finish(&page_batch) {
                Err(error @ dolerite_store::Error::Damaged { .. }) => {
                    place.air.judge(|_| Err(error.to_string()));
                    None
                }
                finished => outcome(finished.ok()?).await.ok(),
            };
        } else if page_batch.is_time_to_depart {
            place
                .call(leader, async move |there| {
                    depart(there, slot, database_id, (source, successor)).await
                })
                .await?;
        }
    }
}

async fn depart(
    place: Place,
    slot: u32,
    database_id: u64,
    (placement_epoch, successor): (PlacementEpoch, PlacementEpoch),
) -> Option<()> {
    let (_lock, shard, term, placement) =
        take_charge(&place, slot, database_id, placement_epoch).await?;
    let copy = shard
        .database_by_id(placement_epoch.id(database_id))
        .filter(|_| placement.is_some_and(|now| now.lets_depart(placement_epoch, successor)))?;
    if copy.state().ownership == Ownership::Owned {
        let turn = place.lock("turn", copy.id()).await;
        let departed = Departure::depart(&copy, term).ok()?;
        drop(turn);
        outcome(departed).await.ok()?;
    }
    Some(())
}
