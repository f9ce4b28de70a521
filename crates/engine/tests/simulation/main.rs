//! Runs a server on a disk that fails, fills up and loses power, all decided by one seed.
//!
//! Before every step that changes the disk, the simulation works out what a power cut might leave, and a
//! second server recovers from that. Each time, every acknowledged transaction must be there, none in part
//! and none that was reported as failed, and `integrity_check` must pass.

mod clients;
#[path = "../common/mod.rs"]
mod common;
mod damage;
mod inspection;
mod ledger;
mod world;

use std::sync::Arc;

use clients::Snapshot;
use dolerite_simdisk::Action::{Sync, SyncFolder};
use dolerite_simdisk::SimDisk;
use dolerite_store::Options;
use fastrand::Rng;
use inspection::{Checked, check_files, served_contents};
use ledger::NAMES;
use world::{Health, Lie, Phase, World};

const EVENTS: usize = 100;

#[test]
fn no_fault_loses_an_acknowledged_transaction() {
    let mut power_cuts = 0;
    for seed in dolerite_seeds::seeds(6) {
        power_cuts += simulate(seed, |_| false).unwrap_or_else(|error| panic!("{error}"));
    }
    println!("recovered from {power_cuts} power cuts");
}

#[test]
fn the_simulation_notices_each_sync_that_is_left_out() {
    let lies: [(&str, Lie); 10] = [
        ("a batch", |step| step.is(Sync, ".log")),
        ("a segment's header", |step| step.is(Sync, ".spare")),
        ("the manifest", |step| step.is(Sync, "manifest.new")),
        ("a base file", |step| {
            step.action == Sync && step.path.starts_with("databases")
        }),
        ("a staged file", |step| {
            step.action == Sync && step.path.starts_with("shards/0/staging")
        }),
        ("the log's folder", |step| step.is(SyncFolder, "log")),
        ("the manifest's folder", |step| step.is(SyncFolder, "0")),
        ("staging/", |step| step.is(SyncFolder, "staging")),
        ("databases/", |step| step.is(SyncFolder, "databases")),
        ("shards/", |step| step.is(SyncFolder, "shards")),
    ];
    for (what, lie) in lies {
        let error = (0..20).find_map(|seed| simulate(seed, lie).err());
        let error = error.unwrap_or_else(|| panic!("nothing missed the sync of {what}"));
        println!("without the sync of {what}: {error}");
        assert!(error.to_string().contains("after a power cut"), "{error}");
    }
}

/// Returns how many power cuts were recovered from.
fn simulate(seed: u64, lie: Lie) -> Checked<usize> {
    let mut random = Rng::with_seed(seed);
    let mut run = Run {
        world: World::new(&mut random, lie)?,
        random,
        snapshot: None,
        power_cuts: 0,
    };
    run.start()?;
    for event in 0..EVENTS {
        let outcome = run.event().and_then(|()| run.inspect_power_cuts());
        outcome.map_err(|error| format!("seed {seed}, event {event}: {error}"))?;
    }
    run.heal()?;
    run.stop()?;
    run.inspect_power_cuts()?;
    Ok(run.power_cuts)
}

struct Run {
    snapshot: Option<Snapshot>,
    world: Arc<World>,
    random: Rng,
    power_cuts: usize,
}

impl Run {
    fn event(&mut self) -> Checked {
        let (world, random) = (&*self.world, &mut self.random);
        let shard = world.server().shard.clone();
        match (world.health(), random.u32(..100)) {
            (Health::Dying(0), _) => return self.crash(),
            (Health::Full | Health::Flaky(_), 0..=14) => return self.heal(),
            (Health::Good, 0..=7) => self.sicken(),
            (_, 0..=37) => world.transaction(random, false)?,
            (_, 38..=41) => world.transaction(random, true)?,
            (_, 42..=45) => world.vacuum(random, true)?,
            (_, 46..=53) => world.create_or_drop(random)?,
            (_, 54..=67) => world.during(Phase::Flush, || shard.flush()),
            (_, 68..=75) => drop(world.during(Phase::Flush, || shard.write_batch())),
            (_, 76..=84) => {
                let outcome = world.during(Phase::Checkpoint, || shard.checkpoint());
                outcome.or_else(|error| world.is_ailing().then_some(()).ok_or(error))?;
            }
            (_, 85..=93) => {
                let snapshot = world.read(random)?.filter(|_| random.u32(..3) == 0);
                std::mem::replace(&mut self.snapshot, snapshot).map_or(Ok(()), Snapshot::check)?;
            }
            (_, 94..=96) => world.export(random)?,
            (_, 97) => return self.crash(),
            _ => {
                self.stop()?;
                self.start()?;
            }
        }
        Ok(())
    }

    fn sicken(&mut self) {
        self.world.set_health(match self.random.u32(..6) {
            0 => Health::Full,
            1 | 2 => Health::Flaky([0.05, 0.2, 0.5][self.random.usize(..3)]),
            _ => Health::Dying(self.random.u32(1..20)),
        });
    }

    /// Once the disk is well, writes must work again without a restart.
    fn heal(&mut self) -> Checked {
        if let Health::Dying(_) = self.world.health() {
            return self.crash();
        }
        self.world.set_health(Health::Good);
        self.world.transaction(&mut self.random, false)?;
        let tips = NAMES.map(|name| self.world.ledger.lock().tip(name));
        self.world.server().shard.flush();
        match NAMES.map(|name| self.world.ledger.lock().durable(name)) == tips {
            true => Ok(()),
            false => Err("a commit failed on a healthy disk".into()),
        }
    }

    /// Kills the process, which leaves the kernel's cache, and perhaps cuts the power as well.
    fn crash(&mut self) -> Checked {
        self.snapshot = None;
        self.world.kill();
        if self.random.u32(..3) == 0 {
            let power_cut = self.world.power_cut("that stopped the server".into());
            power_cut.inspect(self.random.u64(..))?;
            self.world.replace_disk(&power_cut.image)?;
        }
        self.start()
    }

    /// Recovery may itself be killed, or meet a failing disk, but never needs repair afterwards.
    fn start(&mut self) -> Checked {
        loop {
            self.world.set_health(Health::Good);
            if self.random.u32(..3) == 0 {
                self.sicken();
            }
            let options = Options {
                page_memory: [16 << 10, 16 << 20, 16 << 20][self.random.usize(..3)],
                checkpoint_log_size: 64 << 10,
                segment_size: 16 << 10 << self.random.u32(..4),
                seed: Some(self.random.u64(..)),
            };
            match self.world.start(options) {
                Ok(()) => break,
                Err(_) if self.world.is_ailing() => {}
                Err(error) => return Err(error.into()),
            }
        }
        self.world.set_health(Health::Good);
        let allowed = self.world.ledger.lock().allowed();
        let found = served_contents(&self.world.server(), &allowed)?;
        for (name, contents) in NAMES.into_iter().zip(found) {
            self.world.ledger.lock().start_from(name, contents);
            if contents.is_none() {
                self.world.create(name)?;
            }
        }
        Ok(())
    }

    fn stop(&mut self) -> Checked {
        self.snapshot.take().map_or(Ok(()), Snapshot::check)?;
        match self.world.server().shard.close() {
            Ok(()) => {
                let durable = NAMES.map(|name| self.world.ledger.lock().durable(name));
                let disk = SimDisk::new(&self.world.disk().after_power_cut(), 0)?;
                let checked = check_files(disk.root(), &durable);
                checked.map_err(|error| format!("after a power cut once stopped: {error}"))?;
            }
            Err(_) if self.world.is_ailing() => {}
            Err(error) => return Err(error.into()),
        }
        self.world.kill();
        Ok(())
    }

    fn inspect_power_cuts(&mut self) -> Checked {
        let mut power_cuts = self.world.take_power_cuts()?;
        if !power_cuts.is_empty() {
            power_cuts.push(self.world.power_cut("between two events".into()));
        }
        self.power_cuts += power_cuts.len();
        (power_cuts.iter()).try_for_each(|power_cut| power_cut.inspect(self.random.u64(..)))
    }
}
