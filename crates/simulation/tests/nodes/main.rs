//! Runs whole clusters of real nodes on one thread, in virtual time, under faults that a seed chooses.
//!
//! Everything from `Session` down is the server's own code: routing, RPC, moves, the engine, the store, and the cluster's
//! driver with its handshakes. Only four things are replaced:
//!
//! | Replaced         | By                                                  |
//! |------------------|-----------------------------------------------------|
//! | threads and time | [`scheduler`], through `dolerite_platform`          |
//! | peers' sockets   | [`network`], through `dolerite_cluster::transport`  |
//! | clients' sockets | [`connection`], which calls `Session` directly      |
//! | disks            | `dolerite_simdisk`                                  |
//!
//! A run forms a cluster, and then lets [`clients`], an [`operator`] and [`faults`] loose on it. [`history`] checks each
//! reply as it comes, and [`recovery`] checks the cluster once the faults have stopped.
//!
//! A failure prints its seed. `DOLERITE_SEED=1234 DOLERITE_LOG=debug` repeats it with the log of every node and client.

mod cache_clients;
mod clients;
mod connection;
mod faults;
mod history;
mod machine;
mod network;
mod operator;
mod recovery;
mod scheduler;
mod world;

use std::rc::Rc;
use std::time::Duration;
use std::{env, fmt, thread};

use dolerite_platform::clock::{sleep, timeout};
use dolerite_seeds::{seed, seeds};
use futures_lite::future::or;
use parking_lot::Mutex;
use tracing_subscriber::fmt::format::Writer;

use history::Checked;
use scheduler::HARNESS;
use world::{Counts, World};

/// How long the faults go on, in virtual time.
const FAULTY_PERIOD: Duration = Duration::from_secs(10);

/// A fault that is planted to show that the checks can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flaw {
    None,
    ReadsWithoutBarrier,
    RepliesBeforeDurable,
    /// A write whose outcome is unknown is sent again.
    ResendsBlindly,
    /// A write whose outcome is unknown is reported as safe to retry.
    CallsUnknownRefused,
    /// Syncs of the log report success and do nothing.
    DisksSkipSyncs,
    /// A second shard is given a copy of a database, which it owns at once.
    SecondOwner,
}

#[derive(Debug, PartialEq)]
struct Run {
    verdict: Checked,
    counts: Counts,
    /// A hash of when each thread and task ran.
    trace: u64,
}

async fn scenario(world: &Rc<World>) -> Checked {
    for machine in world.machines() {
        faults::supervise(world, &machine);
    }
    scheduler::spawn(HARNESS, faults::keep_checking_ownership(world.clone())).detach();
    let first_database = timeout(recovery::TIME_LIMIT, operator::create_database(world, None));
    first_database.await.ok_or("the cluster has not formed")?;

    if world.flaw == Flaw::SecondOwner {
        faults::plant_second_owner(world);
    }

    let activities = [
        scheduler::spawn(HARNESS, faults::inject(world.clone())),
        scheduler::spawn(HARNESS, operator::create_and_drop_databases(world.clone())),
        scheduler::spawn(HARNESS, operator::move_databases(world.clone())),
        scheduler::spawn(HARNESS, operator::change_cluster(world.clone())),
    ];
    sleep(FAULTY_PERIOD).await;
    world.calm_down();
    for activity in activities {
        if timeout(recovery::TIME_LIMIT, activity).await.is_none() {
            let status = operator::status(world)
                .await
                .as_ref()
                .map(operator::describe)
                .unwrap_or_default();
            return Err(format!(
                "no recovery: an operator's command never succeeds: {status}"
            ));
        }
    }
    recovery::check(world).await
}

/// Each run has a new thread, so that nothing is left in thread-local variables from the one before.
fn simulate(seed: u64, flaw: Flaw) -> Run {
    let main = move || async move {
        let world = World::new(flaw);
        let verdict = or(
            async { Err(world.first_violation().await) },
            scenario(&world),
        )
        .await;
        world
            .machines()
            .iter()
            .for_each(|machine| machine.kill(&world));
        (verdict, world.counts())
    };
    let run = move || {
        let _log = start_log();
        let ((verdict, counts), trace) = scheduler::run(seed, main());
        Run {
            verdict,
            counts,
            trace,
        }
    };
    thread::spawn(run).join().unwrap_or_else(|_| Run {
        verdict: Err("panic: its message is above".to_owned()),
        counts: Counts::new(),
        trace: 0,
    })
}

fn start_log() -> Option<tracing::subscriber::DefaultGuard> {
    let level: tracing::Level = env::var("DOLERITE_LOG").ok()?.parse().ok()?;
    let write_position: fn(&mut Writer<'_>) -> fmt::Result = |writer| {
        let (time, process) = scheduler::position();
        write!(writer, "{:10.6} {process:?}", time.as_secs_f64())
    };
    let log = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_timer(write_position);
    Some(tracing::subscriber::set_default(
        log.with_ansi(false).with_target(false).finish(),
    ))
}

#[test]
fn whole_nodes_keep_every_promise() {
    let seeds = Mutex::new(seeds(16));
    let totals = Mutex::new(Counts::new());
    let failures = Mutex::new(Vec::new());
    let run_seeds = || {
        while let Some(seed) = { seeds.lock().next() } {
            let run = simulate(seed, Flaw::None);
            for (event, count) in run.counts.into_iter().chain([("seeds", 1)]) {
                *totals.lock().entry(event).or_default() += count;
            }
            if let Err(violation) = run.verdict {
                println!("DOLERITE_SEED={seed} fails {violation}");
                failures.lock().push(seed);
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(run_seeds);
        }
    });
    let totals = totals.into_inner();
    totals
        .iter()
        .for_each(|(event, count)| println!("{count:>10} {event}"));
    let faults = totals
        .iter()
        .filter(|(event, _)| event.starts_with("fault:"));
    println!(
        "{:>10} faults in all",
        faults.map(|(_, count)| count).sum::<u64>()
    );
    assert_eq!(failures.into_inner(), [0; 0], "these seeds have failed");
    if totals["seeds"] >= 10 {
        assert!(
            totals["moves finished"] > 0 && totals["writes acknowledged that were forwarded"] > 0
        );
    }
}

#[test]
fn a_seed_gives_the_same_run_every_time() {
    for seed in (0..3).map(|offset| seed().wrapping_add(offset)) {
        assert_eq!(
            simulate(seed, Flaw::None),
            simulate(seed, Flaw::None),
            "DOLERITE_SEED={seed}"
        );
    }
}

/// Asserts that some seed reports one of the `expected` kinds of violation.
fn assert_is_found(flaw: Flaw, expected: &[&str]) {
    let is_expected = |violation: &String| expected.iter().any(|kind| violation.contains(kind));
    let found = (1..=100).find_map(|seed| {
        Some((
            seed,
            simulate(seed, flaw).verdict.err().filter(is_expected)?,
        ))
    });
    let (seed, violation) = found.unwrap_or_else(|| panic!("no seed has found {flaw:?}"));
    println!("DOLERITE_SEED={seed} finds {flaw:?} {violation}");
}

#[test]
fn a_read_without_a_barrier_is_found() {
    assert_is_found(Flaw::ReadsWithoutBarrier, &["stale read"]);
}

#[test]
fn a_reply_before_its_commit_is_durable_is_found() {
    assert_is_found(Flaw::RepliesBeforeDurable, &["stale read", "lost write"]);
}

#[test]
fn a_write_that_is_resent_blindly_is_found() {
    assert_is_found(Flaw::ResendsBlindly, &["repeated write"]);
}

#[test]
fn a_refused_write_that_commits_is_found() {
    assert_is_found(Flaw::CallsUnknownRefused, &["refused write"]);
}

#[test]
fn disks_that_skip_syncs_are_found() {
    assert_is_found(
        Flaw::DisksSkipSyncs,
        &["stale read", "lost write", "no recovery"],
    );
}

#[test]
fn a_database_with_two_owners_is_found() {
    assert_is_found(Flaw::SecondOwner, &["two owners"]);
}
