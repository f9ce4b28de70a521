//! One run of a server: a host, the threads of its shards, and its tasks.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Waker};

use dolerite_cluster::{
    ApplyWorker, Host, HostSettings, Input, LogWriter, NodeId, Replica, ReplicaChange,
    ReplicaSettings, WorkerTarget, open_stored_shards,
};
use dolerite_simdisk::{Image, SimDisk, Verdict};
use dolerite_store::Shard;
use fastrand::Rng;
use parking_lot::Mutex;

use super::air::{Air, Place, Task};
use crate::damage::follow_lie;
use crate::node::{Trouble, open_shard, watch_disk};
use crate::world::Flaw;

const TICK: u64 = 50;
/// Short enough for many a partition to outlast it.
const REBUILD_TICKS: u64 = 60;

pub struct Group {
    pub member: NodeId,
    pub writer: LogWriter,
    worker: ApplyWorker,
    pub orders: WorkerTarget,
    pub shard: Arc<Shard>,
    pub next_write: u64,
    next_work: u64,
}

pub struct Server {
    // Before the shards, whose pages they hold.
    tasks: Vec<Task>,
    pub place: Place,
    pub host: Host,
    pub groups: BTreeMap<u32, Group>,
    /// Each with when it is performed.
    pub duties: Vec<(u64, u32, ReplicaChange)>,
    pub disk: SimDisk,
    pub trouble: Arc<Mutex<Trouble>>,
    next_tick: u64,
    pub is_stalled_until: u64,
}

fn start_group(
    place: &Place,
    shard: Arc<Shard>,
    member: NodeId,
    random: &mut Rng,
) -> (Group, Replica) {
    shard.replicate(Waker::noop().clone());
    place
        .memory
        .borrow_mut()
        .shards
        .insert(shard.number(), shard.clone());
    let settings = ReplicaSettings {
        id: member,
        seed: random.u64(..),
        retained_log: [0, 256 << 10, 8 << 20][random.usize(..3)],
    };
    let replica = Replica::open(
        shard.clone(),
        settings,
        dolerite_cluster::VersionGate::new(dolerite_cluster::VersionRange::SUPPORTED).into(),
    )
    .unwrap();
    let writer = LogWriter::new(shard.clone());
    let (worker, orders) = Default::default();
    (
        Group {
            member,
            writer,
            worker,
            orders,
            shard,
            next_write: 0,
            next_work: 0,
        },
        replica,
    )
}

impl Server {
    pub fn start(node: NodeId, disk: SimDisk, air: &Air) -> Result<Self, String> {
        let random = &mut air.random();
        let first = Arc::new(open_shard(&disk, random)?);
        let place = Place {
            node,
            air: air.clone(),
            memory: Default::default(),
        };
        let seated =
            open_stored_shards(&first).map_err(|error| format!("a shard cannot start: {error}"))?;
        let seats = seated
            .iter()
            .map(|(&number, (seat, _))| (number, *seat))
            .collect();
        let mut shards = Vec::from_iter(
            (seated.into_values()).filter_map(|(seat, shard)| Some((shard?, seat.member))),
        );
        if first.membership().is_none() {
            shards.drain(..).for_each(|(shard, _)| shard.discard());
        }
        let (mut groups, mut replicas) = (BTreeMap::new(), BTreeMap::new());
        for (shard, member) in shards.into_iter().chain([(first, node)]) {
            let number = shard.number();
            let (group, replica) = start_group(&place, shard, member, random);
            groups.insert(number, group);
            replicas.insert(number, replica);
        }
        let trouble = Arc::default();
        watch_disk(&disk, Arc::clone(&trouble), Flaw::None);
        Ok(Self {
            tasks: Vec::new(),
            place,
            host: Host::new(
                HostSettings {
                    node,
                    rebuild_ticks: REBUILD_TICKS,
                },
                seats,
                replicas,
            ),
            groups,
            duties: Vec::new(),
            disk,
            trouble,
            next_tick: 0,
            is_stalled_until: 0,
        })
    }

    pub fn spawn<T>(&mut self, task: impl Future<Output = T> + 'static) {
        self.tasks.push(Box::pin(async { drop(task.await) }));
    }

    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty() && self.duties.is_empty()
    }

    pub fn has_lost_power(&self) -> bool {
        self.trouble.lock().after_power_cut.is_some()
    }

    /// What is left on its disk.
    pub fn cut_power(self) -> Image {
        let earlier = self.trouble.lock().after_power_cut.take();
        earlier.unwrap_or_else(|| self.disk.after_power_cut())
    }

    /// All but the host's.
    pub fn run_threads(&mut self, now: u64, random: &mut Rng) {
        if self.next_tick <= now {
            self.next_tick = now + TICK + random.u64(..5);
            self.host.tick();
        }
        for (&number, group) in &mut self.groups {
            let report = &mut |input: Input| self.host.handle(number, input);
            let mut after = |pause: Option<std::time::Duration>, jitter| {
                now + random.u64(..jitter) + pause.map_or(0, |pause| pause.as_millis() as u64)
            };
            if group.next_write <= now {
                group.next_write = after(group.writer.step(report).delay(), 8);
            }
            follow_lie(
                &self.disk,
                &self.trouble,
                &group.shard,
                &mut self.place.air.random(),
            );
            if group.next_work <= now {
                group.next_work = after(
                    group
                        .worker
                        .step(&group.shard, group.orders, report)
                        .delay(),
                    6,
                );
                self.host.wake(number);
            }
            if random.u32(..1500) == 0 {
                // One that fails is made again later.
                let _ = group.shard.checkpoint();
            }
            if random.u32(..1500) == 0 {
                group.shard.scrub_log();
            }
        }
        for (_, number, duty) in Vec::from_iter(self.duties.extract_if(.., |(at, ..)| *at <= now)) {
            self.perform(number, duty, random);
        }
        let (trouble, context) = (&self.trouble, &mut Context::from_waker(Waker::noop()));
        self.tasks.retain_mut(|task| {
            trouble.lock().after_power_cut.is_some() || task.as_mut().poll(context).is_pending()
        });
    }

    fn perform(&mut self, number: u32, duty: ReplicaChange, random: &mut Rng) {
        let member = duty.member();
        if let Some(group) = self.groups.remove(&number) {
            self.place.air.count("replicas given up");
            self.place.memory.borrow_mut().shards.remove(&number);
            group.shard.discard();
        }
        let taken = duty.perform(&self.groups[&0].shard, number).map_err(drop);
        let mut start = |shard| {
            let (group, replica) = start_group(&self.place, shard, member, random);
            self.groups.insert(number, group);
            replica
        };
        let outcome = taken.map(|shard| shard.map(&mut start));
        self.host.finish_replica_change(number, outcome);
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // The hook refers to the disk that holds it.
        self.disk.set_hook(|_| Verdict::Proceed);
    }
}
