//! Runs one Raft group's replicas, log writers and apply workers in one thread,
//! on simulated time, disks and network, all decided by one seed.
//!
//! Messages are lost, delayed, repeated and reordered. The network splits, also one way. Nodes stall, lose
//! power in the middle of a write, fill their disks, have their files damaged or put back to an old copy, are
//! replaced, upgraded, join and leave. Meanwhile clients append to lists and read them, and the checker compares
//! every answer with the earlier ones. Then the faults end, and every node must come to hold the same data.

mod checker;
mod clients;
mod damage;
mod faults;
mod lists;
mod network;
mod node;
mod old_copies;
mod operator;
mod pages;
mod recovered_versions;
mod scenarios;
mod upgrades;
mod world;

use dolerite_seeds::{seed, seeds};
use world::{InjectedBug, World};

const MILLISECONDS: u64 = 30_000;

fn simulate(seed: u64, size: usize, bug: InjectedBug) -> Result<World, String> {
    finish(World::new(seed, size, bug), seed)
}

fn finish(mut world: World, seed: u64) -> Result<World, String> {
    match world.run(MILLISECONDS).and_then(|()| world.converge()) {
        Ok(()) => Ok(world),
        Err(error) => Err(format!(
            "DOLERITE_SEED={seed}, at {} ms: {error}",
            world.now
        )),
    }
}

fn survive(size: usize) {
    for seed in seeds(8) {
        let world =
            simulate(seed, size, InjectedBug::None).unwrap_or_else(|error| panic!("{error}"));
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
        let mut world = World::new(seed, 3, InjectedBug::None);
        world.has_old_copies = true;
        let world = finish(world, seed).unwrap_or_else(|error| panic!("{error}"));
        println!("{:?}", world.counts);
        refused += world.counts.get("old copies").unwrap_or(&0);
    }
    assert!(refused > 0, "no run put an old copy back");
}

#[test]
fn rolling_upgrades_raise_the_version_and_refuse_older_nodes() {
    let is_covered = |seed| {
        let world = simulate(seed, 3, InjectedBug::None).unwrap_or_else(|error| panic!("{error}"));
        let events = ["rises of the cluster version", "nodes refused as too old"];
        events.iter().all(|event| world.counts.contains_key(event))
    };
    assert!((0..20).any(is_covered));
}

#[test]
fn a_seed_decides_everything() {
    let seed = seed();
    let [first, second] = [(); 2].map(|()| simulate(seed, 3, InjectedBug::None).unwrap());
    assert_eq!((first.now, first.counts), (second.now, second.counts));
    assert!(first.checker.committed() == second.checker.committed());
}

#[test]
fn the_simulation_notices_reads_that_skip_the_read_index() {
    let error = (0..5).find_map(|seed| simulate(seed, 3, InjectedBug::NoReadIndex).err());
    assert!(error.unwrap().contains("stale"));
}

#[test]
fn the_simulation_notices_a_log_that_is_not_synced() {
    let error = (0..20).find_map(|seed| simulate(seed, 3, InjectedBug::NoLogSync).err());
    println!("{:.300}", error.expect("no run noticed the missing syncs"));
}
