//! Reads and writes on whichever of its node's copies a client comes upon.

use std::sync::Arc;

use dolerite_store::{Database, Error, Shard};

use super::air::{Place, outcome};
use super::moves::PLACEMENTS;
use crate::lists;

fn any_copy(place: &Place, on_a_leader: bool) -> Option<(Arc<Shard>, Arc<Database>)> {
    let memory = place.memory.borrow();
    let shards = memory
        .shards
        .values()
        .filter(|shard| !on_a_leader || shard.leader_term().is_some());
    let copies = shards.flat_map(|shard| {
        shard
            .databases()
            .into_iter()
            .map(|copy| (shard.clone(), copy))
    });
    place.air.random().choice(Vec::from_iter(
        copies.filter(|(_, copy)| copy.name() != PLACEMENTS),
    ))
}

pub async fn write(place: Place) -> Option<()> {
    let ((_, copy), air) = (any_copy(&place, true)?, &place.air);
    let (turn, mut writer) = (place.try_lock("turn", copy.id())?, copy.reader().ok()?);
    writer.pin_tip().ok()?;
    air.sleep(3).await;
    let (database_id, position, random) = (
        copy.database_id(),
        lists::items(&writer).ok()?.len(),
        &mut air.random(),
    );
    let item = random.u64(1..);
    let receipt = match random.u8(..60) {
        0 => lists::append_by_install(&mut writer, item, random),
        _ => lists::append(&mut writer, item, None, random),
    };
    drop((writer, turn));
    match outcome(receipt.ok()?).await {
        Ok(()) => air.judge(|all| all.ledger.acknowledge(database_id, position, item)),
        Err(Error::OutcomeUnknown(_)) => return None,
        Err(_) => air.judge(|all| all.ledger.refuse(database_id, item)),
    }
    air.count("writes");
    Some(())
}

pub async fn read(place: Place) -> Option<()> {
    let ((shard, copy), air) = (any_copy(&place, false)?, &place.air);
    let database_id = copy.database_id();
    let (floor, least_commit) = air.with(|all| {
        (
            all.ledger.floor(database_id),
            all.commits.get(&database_id).copied(),
        )
    });
    outcome(shard.catch_up()?).await.ok()?;
    let mut reader = copy.reader().ok()?;
    reader.pin().ok()?;
    let seen = lists::items(&reader).ok()?;
    air.count("reads");
    air.judge(|all| {
        let highest = all.commits.entry(database_id).or_default();
        *highest = reader.commit_number().max(*highest);
        if Some(reader.commit_number()) < least_commit {
            return Err("a commit number went back".to_owned());
        }
        all.ledger.observe_linearizably(database_id, &seen, floor)
    });
    Some(())
}
