//! Six nodes and eight shards, under the same faults. The hosts, with their balancer, are the real ones. Meanwhile
//! databases are created, moved and dropped, shards are added, and nodes join, leave and lose their disks.
//!
//! Clients pay no heed to the placements: they use any copy that lets them. So two owners, or a stale one, would
//! show in the ledger.

mod air;
mod clients;
mod moves;
mod operator;
mod server;
mod settling;
mod world;

use dolerite_seeds::seeds;

use crate::world::Flaw;
use world::World;

const MILLISECONDS: u64 = 25_000;

fn simulate(seed: u64, flaw: Flaw) -> Result<World, String> {
    let mut world = World::new(seed, flaw);
    match world.run(MILLISECONDS).and_then(|()| world.settle()) {
        Ok(()) => Ok(world),
        Err(error) => Err(format!(
            "DOLERITE_SEED={seed}, at {} ms: {error}",
            world.air.now()
        )),
    }
}

#[test]
fn six_nodes_and_eight_shards_keep_every_promise() {
    let mut moves = 0;
    for seed in seeds(3) {
        let world = simulate(seed, Flaw::None).unwrap_or_else(|error| panic!("{error}"));
        let counts = world.air.with(|all| all.counts.clone());
        println!("{counts:?}");
        moves += counts.get("moves").unwrap_or(&0);
    }
    assert!(moves > 0);
}

/// In this run the faults end with a node that the balancer still spares for its disk.
#[test]
fn a_cluster_is_not_called_balanced_while_a_step_is_put_off() {
    simulate(5_709_854_152_751_723_477, Flaw::None).unwrap_or_else(|error| panic!("{error}"));
}

#[test]
fn the_simulation_notices_a_move_that_is_called_off_too_late() {
    let error = (0..10).find_map(|seed| simulate(seed, Flaw::HastyCallOff).err());
    println!("{:.300}", error.expect("every database had its one owner"));
}
