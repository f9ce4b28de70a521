//! Runs whole clusters in one thread, on simulated time, disks and network, all decided by one seed.
//!
//! Messages are lost, delayed, repeated and reordered. The network splits, also one way. Nodes stall, lose
//! power in the middle of a write, fill their disks, have their files damaged or put back to an old copy, are
//! replaced, join and leave.
//! Meanwhile clients append to lists and read them, and the ledger holds them to what was promised. Then the
//! faults end, and every node must come to hold the same.

mod clients;
mod damage;
mod faults;
mod ledger;
mod lists;
mod network;
mod node;
mod old_copies;
mod operator;
mod pages;
mod traps;
mod world;

use dolerite_seeds::{seed, seeds};
use world::{Flaw, World};

const MILLISECONDS: u64 = 30_000;

fn simulate(seed: u64, size: usize, flaw: Flaw) -> Result<World, String> {
    finish(World::new(seed, size, flaw), seed)
}

fn finish(mut world: World, seed: u64) -> Result<World, String> {
    match world.run(MILLISECONDS).and_then(|()| world.settle()) {
        Ok(()) => Ok(world),
        Err(error) => Err(format!(
            "DOLERITE_SEED={seed}, at {} ms: {error}",
            world.now
        )),
    }
}

fn survive(size: usize) {
    for seed in seeds(8) {
        let world = simulate(seed, size, Flaw::None).unwrap_or_else(|error| panic!("{error}"));
        println!("{:?}", world.counts);
    }
}

#[test]
fn three_nodes_keep_every_promise() {
    survive(3);
}

#[test]
fn five_nodes_keep_every_promise() {
    survive(5);
}

#[test]
fn old_copies_of_folders_are_refused_and_lose_no_write() {
    let mut refused = 0;
    for seed in seeds(6) {
        let mut world = World::new(seed, 3, Flaw::None);
        world.has_old_copies = true;
        let world = finish(world, seed).unwrap_or_else(|error| panic!("{error}"));
        println!("{:?}", world.counts);
        refused += world.counts.get("old copies").unwrap_or(&0);
    }
    assert!(refused > 0, "no run came to put a copy back");
}

#[test]
fn a_seed_decides_everything() {
    let seed = seed();
    let [first, second] = [(); 2].map(|()| simulate(seed, 3, Flaw::None).unwrap());
    assert_eq!((first.now, first.counts), (second.now, second.counts));
    assert!(first.ledger.committed() == second.ledger.committed());
}

#[test]
fn the_simulation_notices_reads_that_skip_the_read_index() {
    let error = (0..5).find_map(|seed| simulate(seed, 3, Flaw::NoReadIndex).err());
    assert!(error.unwrap().contains("stale"));
}

#[test]
fn the_simulation_notices_a_log_that_is_not_synced() {
    let error = (0..20).find_map(|seed| simulate(seed, 3, Flaw::NoLogSync).err());
    println!("{:.300}", error.expect("nothing missed the syncs"));
}
