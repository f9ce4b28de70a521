//! A shard that this node has, with the two threads of its own that may block.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use dolerite_store::Shard;
use dolerite_store::log::Hold;
use parking_lot::Mutex;

use crate::driver::{Events, Mailbox};
use crate::ids::new_id;
use crate::{
    ApplyWorker, LogWrite, LogWriter, NodeId, Replica, ReplicaSettings, Result, VersionGate,
    WorkerTarget,
};

/// Whoever serves the shards other than 0. Both calls may block.
pub trait Tenant: Send + Sync {
    /// Before the shard applies any entry, or takes a write. `layout` is [`crate::Layout::id`].
    fn take(&self, shard: &Arc<Shard>, layout: u64) -> std::result::Result<(), String>;
    /// Before the shard is discarded.
    fn give_up(&self, shard: u32);
}

pub(crate) struct Group {
    pub shard: Arc<Shard>,
    pub mailbox: Mailbox,
    orders: Arc<Mutex<WorkerTarget>>,
    /// `None` once it has stopped.
    writer: Mutex<Option<(mpsc::Sender<LogWrite>, JoinHandle<()>)>>,
    /// The replica is made later, and the log that it will keep must be there then.
    hold: Mutex<Option<Hold>>,
}

impl Group {
    /// The worker's thread ends when the shard is closed or discarded.
    pub fn start(shard: Arc<Shard>, member: NodeId, events: &Events) -> Result<Arc<Self>> {
        let mailbox = events.mailbox(shard.number(), member);
        shard.replicate(Arc::new(mailbox.clone()).into());
        let hold = shard.log().hold(0);
        let (jobs, queue) = mpsc::channel();
        let (writer, reports) = (LogWriter::new(shard.clone()), mailbox.clone());
        let named = thread::Builder::new().name("raft-log".to_owned());
        let writing = named.spawn(move || write_log(writer, &queue, &reports))?;
        let orders = Arc::new(Mutex::new(WorkerTarget::default()));
        let (mut worker, latest, reports) =
            (ApplyWorker::default(), orders.clone(), mailbox.clone());
        shard.start_with(move |shard| {
            let orders = *latest.lock();
            let pause = worker
                .step(shard, orders, &mut |input| reports.input(input))
                .delay();
            pause.map(thread::sleep).is_some()
        })?;
        Ok(Arc::new(Self {
            shard,
            mailbox,
            orders,
            writer: Mutex::new(Some((jobs, writing))),
            hold: Mutex::new(Some(hold)),
        }))
    }

    pub fn new_replica(&self, retained_log: u64, gate: &Arc<VersionGate>) -> Result<Replica> {
        let settings = ReplicaSettings {
            id: self.mailbox.member,
            seed: new_id()?,
            retained_log,
        };
        let replica = Replica::open(self.shard.clone(), settings, gate.clone())?;
        self.hold.lock().take();
        Ok(replica)
    }

    pub fn write(&self, job: LogWrite) {
        if let Some((jobs, _)) = &*self.writer.lock() {
            jobs.send(job)
                .expect("the log's thread lasts as long as its queue");
        }
    }

    pub fn order(&self, orders: WorkerTarget) {
        *self.orders.lock() = orders;
        self.shard.prompt();
    }

    /// Waits for the log's last write.
    pub fn stop(&self) {
        let writer = self.writer.lock().take();
        if let Some((jobs, writing)) = writer {
            drop(jobs);
            writing.join().expect("a log's thread panicked");
        }
    }
}

fn write_log(mut writer: LogWriter, queue: &mpsc::Receiver<LogWrite>, mailbox: &Mailbox) {
    loop {
        queue.try_iter().for_each(|job| writer.add(job));
        let pause = writer.step(&mut |input| mailbox.input(input)).delay();
        thread::sleep(pause.unwrap_or_default());
        let patience = pause.map_or(Duration::MAX, |_| Duration::ZERO);
        match queue.recv_timeout(patience) {
            Ok(job) => writer.add(job),
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            Err(mpsc::RecvTimeoutError::Disconnected) => return,
        }
    }
}
