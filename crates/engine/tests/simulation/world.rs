//! A server on a simulated disk, and the hook that acts before each of the disk's steps.

use std::sync::Arc;

use dolerite_simdisk::{Action, Image, SCRATCH, SimDisk, Step, Verdict};
use dolerite_store::Options;
use fastrand::Rng;
use parking_lot::Mutex;

use crate::common::Server;
use crate::inspection::{Checked, PowerCut};
use crate::ledger::Ledger;

/// Picks the syncs that the disk only pretends to do.
pub type Lie = fn(&Step) -> bool;

/// What the store is in the middle of, which decides what else can happen without waiting for its locks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Other,
    Flush,
    Checkpoint,
    Export,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Good,
    Full,
    /// Each step fails with this chance.
    Flaky(f64),
    /// The process does this many more steps. Whatever it tries after that fails.
    Dying(u32),
}

pub struct World {
    pub ledger: Mutex<Ledger>,
    pub has_large_commits: bool,
    lie: Lie,
    state: Mutex<State>,
}

struct State {
    random: Rng,
    disk: SimDisk,
    server: Option<Arc<Server>>,
    health: Health,
    phase: Phase,
    last_step: Option<Step>,
    power_cuts: Vec<PowerCut>,
    /// Of what was done from the hook.
    outcome: Checked,
}

impl World {
    pub fn new(random: &mut Rng, lie: Lie) -> Checked<Arc<Self>> {
        let world = Arc::new(Self {
            ledger: Mutex::default(),
            has_large_commits: random.u32(..4) == 0,
            lie,
            state: Mutex::new(State {
                random: random.fork(),
                disk: SimDisk::new(&Image::default(), 0)?,
                server: None,
                health: Health::Good,
                phase: Phase::Other,
                last_step: None,
                power_cuts: Vec::new(),
                outcome: Ok(()),
            }),
        });
        world.replace_disk(&Image::default())?;
        Ok(world)
    }

    pub fn replace_disk(self: &Arc<Self>, image: &Image) -> Checked {
        let (mut state, world) = (self.state.lock(), Arc::downgrade(self));
        state.disk = SimDisk::new(image, state.random.u64(..))?;
        state.disk.set_hook(move |step| match world.upgrade() {
            Some(world) => world.before(step),
            None => Verdict::Proceed,
        });
        Ok(())
    }

    pub fn disk(&self) -> SimDisk {
        self.state.lock().disk.clone()
    }

    pub fn server(&self) -> Arc<Server> {
        self.state.lock().server.clone().expect("it is running")
    }

    pub fn start(&self, options: Options) -> dolerite_engine::Result<()> {
        let disk = self.disk();
        let server = Server::open(Arc::new(disk.clone()), disk.root(), options)?;
        self.state.lock().server = Some(Arc::new(server));
        Ok(())
    }

    pub fn kill(&self) {
        self.set_health(Health::Dying(0));
        let server = self.state.lock().server.take();
        drop(server);
    }

    pub fn health(&self) -> Health {
        self.state.lock().health
    }

    pub fn is_ailing(&self) -> bool {
        self.health() != Health::Good
    }

    pub fn set_health(&self, health: Health) {
        self.state.lock().health = health;
        self.disk().set_full(health == Health::Full);
    }

    pub fn during<T>(&self, phase: Phase, action: impl FnOnce() -> T) -> T {
        let outer = std::mem::replace(&mut self.state.lock().phase, phase);
        let output = action();
        self.state.lock().phase = outer;
        output
    }

    pub fn power_cut(&self, moment: String) -> PowerCut {
        PowerCut {
            moment,
            image: self.disk().after_power_cut(),
            allowed: self.ledger.lock().allowed(),
        }
    }

    /// Those imagined since the last call.
    pub fn take_power_cuts(&self) -> Checked<Vec<PowerCut>> {
        let state = &mut *self.state.lock();
        std::mem::replace(&mut state.outcome, Ok(()))?;
        Ok(std::mem::take(&mut state.power_cuts))
    }

    fn before(&self, step: &Step) -> Verdict {
        let mut random = self.state.lock().random.fork();
        if let Err(error) = self.interleave(step, &mut random) {
            self.state.lock().outcome = Err(error);
        }
        let is_scratch = step.path.ends_with(SCRATCH);
        if step.action == Action::Read && is_scratch {
            return Verdict::Proceed;
        }
        let is_repeat = self.state.lock().last_step.replace(step.clone()).as_ref() == Some(step);
        let changes_disk = !is_scratch && !matches!(step.action, Action::Read | Action::Open);
        // A long run of writes to one file is sampled, and so is a disk that is slow to copy.
        let one_in = if is_repeat { 16 } else { 1 } * if self.has_large_commits { 8 } else { 1 };
        if changes_disk && random.u32(..one_in) == 0 {
            let power_cut = self.power_cut(format!("before {step:?}"));
            self.state.lock().power_cuts.push(power_cut);
        }
        let fails = match &mut self.state.lock().health {
            Health::Good | Health::Full => false,
            Health::Flaky(_) if step.action == Action::Read => false,
            Health::Flaky(chance) => random.f64() < *chance / if is_repeat { 8.0 } else { 1.0 },
            Health::Dying(0) => true,
            Health::Dying(steps) => {
                *steps -= u32::from(changes_disk && !is_repeat);
                false
            }
        };
        match fails {
            true => Verdict::Fail,
            false if (self.lie)(step) => Verdict::Skip,
            false => Verdict::Proceed,
        }
    }

    /// Does what another thread could do at this point.
    fn interleave(&self, step: &Step, random: &mut Rng) -> Checked {
        let phase = self.state.lock().phase;
        let is_due = match phase {
            Phase::Other => false,
            Phase::Flush => step.is(Action::Sync, ".log") && random.u32(..3) == 0,
            // A base file is locked while it is being opened or renamed.
            Phase::Checkpoint if step.is(Action::Open, ".db") => false,
            Phase::Checkpoint => !step.is(Action::Rename, ".db") && random.u32(..10) == 0,
            Phase::Export => step.is(Action::Read, ".db"),
        };
        if !is_due {
            return Ok(());
        }
        self.during(Phase::Other, || {
            match random.u32(..8) {
                0 => self.vacuum(random, phase != Phase::Flush)?,
                1 => self.create_or_drop(random)?,
                _ => self.transaction(random, false)?,
            }
            if phase != Phase::Flush {
                self.server().shard.write_batch();
            }
            if phase == Phase::Export {
                let _ = self.server().shard.checkpoint();
            }
            Ok(())
        })
    }
}
