//! The Raft groups of which this node is a member. Each has two threads for the work that may block: one runs its
//! [`LogWriter`], and one its [`ApplyWorker`].

use std::collections::BTreeMap;
use std::sync::Arc;

use dolerite_platform::thread::{self, JoinHandle};
use dolerite_store::Shard;
use dolerite_store::log::Hold;
use parking_lot::{Mutex, RwLock};
use tokio::sync::mpsc::{self, error::TryRecvError};

use crate::error::refused;
use crate::events::{EventSender, Mailbox};
use crate::ids::new_id;
use crate::state::ClusterState;
use crate::{
    ApplyWorker, Error, LogJob, LogWriter, MemberId, Replica, ReplicaChange, ReplicaSettings,
    Result, WorkerTarget,
};

/// Is told when this node gets or loses a replica of a shard other than 0. Both calls may block.
pub trait ShardObserver: Send + Sync {
    /// Called before the shard applies any entry or takes a write. `layout` is [`crate::Layout::id`].
    fn take(&self, shard: &Arc<Shard>, layout: u64) -> std::result::Result<(), String>;
    /// Called before the shard is discarded.
    fn give_up(&self, shard: u32);
}

pub(crate) struct RaftGroup {
    pub shard: Arc<Shard>,
    pub mailbox: Mailbox,
    target: Arc<Mutex<WorkerTarget>>,
    /// The log writer's queue and thread, until the group stops.
    writer: Mutex<Option<(mpsc::UnboundedSender<LogJob>, JoinHandle)>>,
    /// Keeps the log from being purged until the replica, which is opened later, holds what it needs.
    hold: Mutex<Option<Hold>>,
}

impl RaftGroup {
    /// The worker's thread ends when the shard is closed or discarded.
    fn start(shard: Arc<Shard>, mailbox: Mailbox) -> Result<Self> {
        shard
            .state_machine()
            .enable(Arc::new(mailbox.clone()).into());
        let hold = shard.log().hold(Default::default());

        let (jobs, queue) = mpsc::unbounded_channel();
        let writer = LogWriter::new(shard.clone());
        let writer_mailbox = mailbox.clone();
        let writer_thread = thread::spawn("raft-log", move || {
            write_log(writer, queue, &writer_mailbox)
        })?;

        let target = Arc::new(Mutex::new(WorkerTarget::default()));
        let mut worker = ApplyWorker::default();
        let (worker_target, worker_mailbox) = (target.clone(), mailbox.clone());
        shard.start_with(move |shard| {
            let target = *worker_target.lock();
            let next_step = worker.step(shard, target, &mut |input| worker_mailbox.send(input));
            next_step.delay().map(thread::sleep).is_some()
        })?;
        Ok(Self {
            shard,
            mailbox,
            target,
            writer: Mutex::new(Some((jobs, writer_thread))),
            hold: Mutex::new(Some(hold)),
        })
    }

    pub fn submit(&self, job: LogJob) {
        if let Some((jobs, _)) = &*self.writer.lock() {
            jobs.send(job)
                .expect("the log's thread lasts as long as its queue");
        }
    }

    pub fn set_target(&self, target: WorkerTarget) {
        *self.target.lock() = target;
        self.shard.state_machine().wake();
    }

    /// Waits for the log's last write.
    fn stop(&self) {
        let writer = self.writer.lock().take();
        if let Some((jobs, thread)) = writer {
            drop(jobs);
            thread.join().expect("a log's thread panicked");
        }
    }
}

fn write_log(mut writer: LogWriter, mut queue: mpsc::UnboundedReceiver<LogJob>, mailbox: &Mailbox) {
    loop {
        while let Ok(job) = queue.try_recv() {
            writer.add(job);
        }
        let next = match writer.step(&mut |input| mailbox.send(input)).delay() {
            None => thread::block_on(queue.recv()).ok_or(TryRecvError::Disconnected),
            Some(delay) => {
                thread::sleep(delay);
                queue.try_recv()
            }
        };
        match next {
            Ok(job) => writer.add(job),
            Err(TryRecvError::Empty) => {}
            Err(TryRecvError::Disconnected) => return,
        }
    }
}

pub(crate) struct RaftGroups {
    state: Arc<ClusterState>,
    events: EventSender,
    observer: Arc<dyn ShardObserver>,
    retained_log: u64,
    by_shard: RwLock<BTreeMap<u32, Arc<RaftGroup>>>,
    /// This is read-locked while a replica is opened or removed, so that a stop waits for that.
    is_stopped: tokio::sync::RwLock<bool>,
}

impl RaftGroups {
    pub fn new(
        state: Arc<ClusterState>,
        events: EventSender,
        observer: Arc<dyn ShardObserver>,
        retained_log: u64,
    ) -> Self {
        Self {
            state,
            events,
            observer,
            retained_log,
            by_shard: RwLock::default(),
            is_stopped: false.into(),
        }
    }

    pub fn get(&self, shard: u32) -> Option<Arc<RaftGroup>> {
        self.by_shard.read().get(&shard).cloned()
    }

    pub fn all(&self) -> Vec<Arc<RaftGroup>> {
        self.by_shard.read().values().cloned().collect()
    }

    /// Starts the threads of a shard, in which this node is `member`.
    pub fn start(&self, shard: Arc<Shard>, member: MemberId) -> Result<Arc<RaftGroup>> {
        let number = shard.number();
        let layout = self
            .state
            .membership()
            .and_then(|nodes| Some(nodes.layout.as_ref()?.id));
        if number > 0 && layout.is_none() {
            return refused("shard 0 has no list of shards");
        }
        let group = Arc::new(RaftGroup::start(
            shard,
            self.events.mailbox(number, member),
        )?);
        if let Some(layout) = layout.filter(|_| number > 0) {
            self.observer
                .take(&group.shard, layout)
                .map_err(Error::Refused)?;
        }
        self.by_shard.write().insert(number, group.clone());
        Ok(group)
    }

    pub fn open_replica(&self, group: &RaftGroup) -> Result<Replica> {
        let settings = ReplicaSettings {
            id: group.mailbox.member,
            seed: new_id()?,
            retained_log: self.retained_log,
        };
        let replica = Replica::open(group.shard.clone(), settings, self.state.gate.clone())?;
        group.hold.lock().take();
        Ok(replica)
    }

    /// Discards this node's replica of a shard, if it has one, and opens a new one if `change` says so. This blocks.
    pub fn change_replica(&self, number: u32, change: ReplicaChange) -> Result<Option<Replica>> {
        let is_stopped = self.is_stopped.try_read();
        if !matches!(is_stopped.as_deref(), Ok(false)) {
            return Err(dolerite_store::Error::Closed.into());
        }
        let member = change.member();
        let old_group = self.by_shard.write().remove(&number);
        if let Some(group) = old_group {
            tracing::info!("giving up shard {number}");
            group.stop();
            self.observer.give_up(number);
            group.shard.discard();
        }
        let system_shard = &self.state.system_shard;
        let Some(shard) = change.perform(system_shard, number)? else {
            return Ok(None);
        };
        tracing::info!("taking on shard {number}");
        let replica = self
            .start(shard, member)
            .and_then(|group| self.open_replica(&group));
        if let Err(error) = &replica {
            // The disk now records this member, so a second attempt must not erase its log.
            system_shard.halt(&format!(
                "it cannot start shard {number}, so restart it: {error}"
            ));
        }
        replica.map(Some)
    }

    /// Waits for the last write of every log.
    pub fn stop(&self) {
        *thread::block_on(self.is_stopped.write()) = true;
        self.all().iter().for_each(|group| group.stop());
    }
}
