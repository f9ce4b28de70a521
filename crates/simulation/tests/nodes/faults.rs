//! Injects faults at random, and restarts the nodes that go down. Faults overlap, and may take down a majority.

use std::rc::Rc;
use std::time::Duration;

use dolerite_platform::clock::sleep;

use crate::machine::Machine;
use crate::scheduler::{self, APPLY_WORKER, HARNESS, LOG_WRITER};
use crate::world::{World, millis};

/// How often the machines are inspected.
const INSPECTION_INTERVAL: Duration = Duration::from_millis(10);
const FAULT_KINDS: u8 = 14;

pub async fn inject(world: Rc<World>) {
    // Each run has its own selection of faults and its own pace, which finds more than one even mix would.
    let kinds = Vec::from_iter((0..8).map(|_| fastrand::u8(..FAULT_KINDS)));
    let longest_pause = [500, 1000, 2000][fastrand::usize(..3)];
    loop {
        sleep(millis(0..longest_pause)).await;
        world.stir_clients().await;
        if world.is_calm() {
            return;
        }
        inject_one(&world, kinds[fastrand::usize(..kinds.len())]);
    }
}

/// Most faults are about as long as an election takes, and some outlast the connections' timeouts.
fn fault_duration() -> Duration {
    match fastrand::u8(..8) {
        ..2 => millis(1..200),
        2..7 => millis(200..1500),
        _ => millis(1500..5000),
    }
}

pub fn inject_any(world: &Rc<World>) {
    inject_one(world, fastrand::u8(..FAULT_KINDS));
}

fn inject_one(world: &Rc<World>, kind: u8) {
    let machine = world.any_machine();
    let Some(process) = machine.process() else {
        return;
    };
    let (network, host) = (&world.network, machine.host);
    let hosts = Vec::from_iter(world.machines().iter().map(|machine| machine.host));
    let others = hosts.iter().copied().filter(|&other| other != host);
    let duration = fault_duration();
    tracing::info!("fault {kind} on {}, for {duration:?}", machine.name());
    match kind {
        0 => {
            world.count("fault: kills");
            machine.kill(world);
        }
        1 => {
            world.count("fault: power cuts");
            machine.cut_power(world);
        }
        2 => machine.cut_power_after(fastrand::u32(..20)),
        3 if fastrand::u8(..3) == 0 => {
            world.count("fault: power cuts of the whole cluster");
            world
                .machines()
                .iter()
                .for_each(|machine| machine.cut_power(world));
        }
        3 | 4 => {
            world.count("fault: clean restarts");
            machine.stop(world);
        }
        5 => machine.fail_syncs(fastrand::u32(1..6)),
        6 => {
            world.count("fault: partitions");
            let (near, far): (Vec<_>, Vec<_>) = hosts
                .iter()
                .partition(|&&other| other == host || fastrand::u8(..4) == 0);
            for (&one, &other) in near
                .iter()
                .flat_map(|one| far.iter().map(move |other| (one, other)))
            {
                network.block(one, other, duration);
                network.block(other, one, duration);
            }
        }
        7 => {
            world.count("fault: one-way partitions");
            let is_outbound = fastrand::bool();
            for other in others.filter(|_| fastrand::u8(..4) > 0) {
                let (from, to) = if is_outbound {
                    (host, other)
                } else {
                    (other, host)
                };
                network.block(from, to, duration);
            }
        }
        8 => world.add(
            "fault: broken connections",
            network.break_connections(host) as u64,
        ),
        9 => world.add(
            "fault: stalled connections",
            network.stall_connections(host, duration) as u64,
        ),
        10 => {
            world.count("fault: slow links");
            for other in others {
                network.slow_down(host, other, millis(5..300), duration);
                network.slow_down(other, host, millis(5..300), duration);
            }
        }
        11 => {
            world.count("fault: stalled nodes");
            scheduler::stall(process, duration);
        }
        12 => world.add(
            "fault: stalled log writers",
            scheduler::stall_threads(process, LOG_WRITER, duration).into(),
        ),
        _ => world.add(
            "fault: stalled apply workers",
            scheduler::stall_threads(process, APPLY_WORKER, duration).into(),
        ),
    }
}

/// Keeps a machine's node running, as a service manager does, until the machine is removed.
pub fn supervise(world: &Rc<World>, machine: &Rc<Machine>) {
    let (world, machine) = (world.clone(), machine.clone());
    let is_in_use = {
        let (world, host) = (world.clone(), machine.host);
        move || world.machines().iter().any(|machine| machine.host == host)
    };
    let keep_running = async move {
        while is_in_use() {
            machine.start(&world);
            while machine.process().is_some()
                && !machine.has_exited()
                && !needs_restart(&world, &machine)
            {
                sleep(5 * INSPECTION_INTERVAL).await;
            }
            machine.kill(&world);
            sleep(fault_duration()).await;
        }
    };
    scheduler::spawn(HARNESS, keep_running).detach();
}

/// A node may halt and ask for a restart after its disk has failed. Unless it was removed, it may halt for no other reason.
fn needs_restart(world: &World, machine: &Machine) -> bool {
    let shards = machine.node().map(|node| node.shards()).unwrap_or_default();
    let mut errors = shards
        .iter()
        .filter_map(|shard| shard.check_running().err());
    let Some(reason) = errors.find(|error| matches!(error, dolerite_store::Error::Halted(_)))
    else {
        return false;
    };
    let reason = reason.to_string();
    if reason.contains("removed from the cluster") {
        return false;
    }
    if !machine.has_failed_a_sync() || reason.contains("empty its data folder") {
        world.fail(format!("halt: {}: {reason}", machine.name()));
    }
    world.count("nodes restarted after a halt");
    true
}

pub async fn keep_checking_ownership(world: Rc<World>) {
    loop {
        sleep(INSPECTION_INTERVAL).await;
        world.check_ownership();
    }
}

/// Has every shard's leader create the first database, whichever shard has it already.
pub fn plant_second_owner(world: &World) {
    let name = &world.databases()[0].name;
    let nodes = world
        .machines()
        .into_iter()
        .filter_map(|machine| machine.node());
    let shards = Vec::from_iter(nodes.flat_map(|node| node.shards()));
    let copy = shards.iter().find_map(|shard| shard.database(name));
    let id = copy.expect("the database has just been created").copy_id();
    for shard in &shards {
        if let Some(term) = shard.writable_term() {
            // The shard that has the database refuses.
            let _ = shard.create_in_term(Some(term), id, name, None);
        }
    }
}
