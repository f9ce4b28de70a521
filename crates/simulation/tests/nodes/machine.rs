//! A machine: a disk, a network interface, and from time to time a process that runs a real [`Node`].

use std::cell::{Cell, RefCell};
use std::num::NonZeroUsize;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use dolerite_node::{ClusterConfig, Config, Environment, Limits, Node, ScrubConfig};
use dolerite_simdisk::{Action, Image, SimDisk, Verdict};
use parking_lot::Mutex;

use crate::network::{Host, address_of};
use crate::scheduler::{self, ProcessId};
use crate::world::World;
use crate::{Flaw, clients};

const ELECTION_TIMEOUT: Duration = Duration::from_millis(500);
/// This is short enough for a long partition to make the cluster rebuild replicas.
const REBUILD_AFTER: Duration = Duration::from_secs(3);

pub struct Machine {
    pub host: Host,
    pub is_read_replica: bool,
    disk: RefCell<SimDisk>,
    disk_faults: Arc<Mutex<DiskFaults>>,
    process: Cell<Option<ProcessId>>,
    /// The node is here once it has started.
    node: RefCell<Option<Arc<Node>>>,
    is_stopping: Cell<bool>,
    has_exited: Cell<bool>,
}

#[derive(Default)]
struct DiskFaults {
    /// The power fails in the middle of a write, after this many more changes to the disk.
    steps_before_power_cut: Option<u32>,
    /// What the disk held at that moment.
    image_at_power_cut: Option<Image>,
    syncs_to_fail: u32,
    /// The syncs that have failed since the process started.
    failed_syncs: u64,
}

impl Machine {
    pub fn new(host: Host, is_read_replica: bool) -> Rc<Self> {
        Rc::new(Self {
            host,
            is_read_replica,
            disk: RefCell::new(new_disk(&Image::default())),
            disk_faults: Arc::default(),
            process: Cell::default(),
            node: RefCell::default(),
            is_stopping: Cell::default(),
            has_exited: Cell::default(),
        })
    }

    pub fn name(&self) -> String {
        format!("n{}", self.host)
    }

    pub fn process(&self) -> Option<ProcessId> {
        self.process.get()
    }

    pub fn node(&self) -> Option<Arc<Node>> {
        self.node.borrow().clone()
    }

    /// Whether the process has ended by itself, or has lost its power, and has yet to be cleaned up by [`Machine::kill`].
    pub fn has_exited(&self) -> bool {
        self.has_exited.get() || self.disk_faults.lock().image_at_power_cut.is_some()
    }

    pub fn has_failed_a_sync(&self) -> bool {
        self.disk_faults.lock().failed_syncs > 0
    }

    pub fn start(self: &Rc<Self>, world: &Rc<World>) {
        let process = scheduler::new_process();
        self.process.set(Some(process));
        tracing::info!("starting {} as {process:?}", self.name());
        world.network.power_on(self.host);
        self.install_disk_hook(world, process);
        let environment = Environment {
            disk: Arc::new(self.disk.borrow().clone()),
            transport: world.network.interface(self.host),
        };
        let config = self.config(world);
        let (machine, world) = (self.clone(), world.clone());
        scheduler::spawn_thread(process, "main", move || {
            match Node::start_on(&config, environment) {
                Ok(node) => {
                    clients::start(&world, &node, process);
                    machine.node.replace(Some(node));
                }
                Err(error) => machine.exit(&world, Err(error)),
            }
        });
    }

    fn exit(&self, world: &World, outcome: dolerite_node::Result<()>) {
        if let Err(error) = outcome
            && !self.has_failed_a_sync()
            && !self.has_exited()
        {
            world.fail(format!("{} cannot start or stop: {error}", self.name()));
        }
        self.process().into_iter().for_each(scheduler::freeze);
        self.has_exited.set(true);
    }

    fn config(&self, world: &World) -> Config {
        let mut limits = Limits::default();
        limits.engine.lock_timeout = Duration::from_secs(fastrand::u64(1..=5));
        // Small logs make checkpoints and Raft snapshots common.
        limits.store.segment_size = 16 << 10;
        limits.store.checkpoint_log_size = [32 << 10, 1 << 20][fastrand::usize(..2)];
        let cluster = ClusterConfig {
            name: Some(self.name()),
            listen: address_of(self.host).to_string(),
            advertise: None,
            join: world
                .machines()
                .iter()
                .map(|machine| address_of(machine.host).to_string())
                .collect(),
            secret: None,
            tls: None,
            is_replica: self.is_read_replica,
            election_timeout: ELECTION_TIMEOUT,
            retained_log: [0, 64 << 10, 8 << 20][fastrand::usize(..3)],
            shards: world.system_shard_count,
            replicas: None,
            rebuild_after: REBUILD_AFTER,
            max_version: None,
        };
        Config {
            data: self.disk.borrow().root().to_owned(),
            threads: NonZeroUsize::MIN,
            cache_database: None,
            cluster: Some(cluster),
            limits,
            jobs_database: "jobs".to_owned(),
            backup: None,
            scrub: ScrubConfig::default(),
            slow_statement: None,
        }
    }

    fn install_disk_hook(&self, world: &World, process: ProcessId) {
        let disk = self.disk.borrow().clone();
        let (faults, network, host) = (self.disk_faults.clone(), world.network.clone(), self.host);
        let skips_syncs = world.flaw == Flaw::DisksSkipSyncs;
        self.disk.borrow().set_hook(move |step| {
            if matches!(step.action, Action::Open | Action::Read) {
                return Verdict::Proceed;
            }
            let faults = &mut *faults.lock();
            match faults.steps_before_power_cut.take() {
                Some(0) => {
                    faults.image_at_power_cut = Some(disk.after_power_cut());
                    network.power_off(host);
                    scheduler::freeze(process);
                }
                steps => faults.steps_before_power_cut = steps.map(|steps| steps - 1),
            }
            if matches!(step.action, Action::Sync | Action::SyncFolder) && faults.syncs_to_fail > 0
            {
                faults.syncs_to_fail -= 1;
                faults.failed_syncs += 1;
                return Verdict::Fail;
            }
            match skips_syncs
                && (step.is(Action::Sync, ".log") || step.is(Action::Sync, "watermark"))
            {
                true => Verdict::Skip,
                false => Verdict::Proceed,
            }
        });
    }

    pub fn cut_power_after(&self, disk_steps: u32) {
        self.disk_faults.lock().steps_before_power_cut = Some(disk_steps);
    }

    pub fn fail_syncs(&self, count: u32) {
        self.disk_faults.lock().syncs_to_fail = count;
    }

    pub fn cancel_disk_faults(&self) {
        let mut faults = self.disk_faults.lock();
        faults.steps_before_power_cut = None;
        faults.syncs_to_fail = 0;
    }

    /// Stops the node as SIGTERM does.
    pub fn stop(self: &Rc<Self>, world: &Rc<World>) {
        let (Some(process), Some(node)) = (self.process(), self.node()) else {
            return;
        };
        if self.is_stopping.replace(true) {
            return;
        }
        let (machine, world) = (self.clone(), world.clone());
        scheduler::spawn_thread(process, "main", move || machine.exit(&world, node.stop()));
    }

    /// Ends the process as SIGKILL does. What it has written stays in the kernel's cache, unless the power has failed.
    pub fn kill(&self, world: &World) {
        self.end_process(world, None);
    }

    pub fn cut_power(&self, world: &World) {
        let image = self.disk.borrow().after_power_cut();
        self.end_process(world, Some(image));
    }

    pub fn lose_disk(&self, world: &World) {
        self.disk_faults.lock().image_at_power_cut = None;
        self.end_process(world, Some(Image::default()));
    }

    /// With an `image`, the power has failed, and that is what the disk holds afterwards.
    fn end_process(&self, world: &World, image: Option<Image>) {
        world.check_ownership();
        let faults = std::mem::take(&mut *self.disk_faults.lock());
        world.add("fault: failed syncs", faults.failed_syncs);
        world.add(
            "fault: power cuts in the middle of a write",
            faults.image_at_power_cut.is_some().into(),
        );
        let image = faults.image_at_power_cut.or(image);
        if image.is_some() {
            world.network.power_off(self.host);
        }
        // A real process runs no destructors when it is killed, so these must not change what the disk holds.
        self.disk.borrow().set_hook(|_| Verdict::Fail);
        let shards = self
            .node
            .take()
            .map(|node| node.shards())
            .unwrap_or_default();
        let shards = Vec::from_iter(shards.into_iter().map(|shard| Arc::downgrade(&shard)));
        self.process.take().into_iter().for_each(scheduler::kill);
        assert!(
            shards.iter().all(|shard| shard.strong_count() == 0),
            "a shard has outlived its node's tasks and threads"
        );
        self.is_stopping.set(false);
        self.has_exited.set(false);
        if let Some(image) = image {
            self.disk.replace(new_disk(&image));
        }
    }
}

fn new_disk(image: &Image) -> SimDisk {
    SimDisk::new(image, fastrand::u64(..)).expect("the temporary folder can be written")
}
