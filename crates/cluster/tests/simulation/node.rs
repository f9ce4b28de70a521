//! One simulated machine, and the server on it.

use std::sync::Arc;
use std::task::Waker;

use dolerite_cluster::{
    ApplyWorker, Input, LogWriter, NodeId, Replica, ReplicaSettings, WorkerTarget,
};
use dolerite_simdisk::{Action, Image, SimDisk, Verdict};
use dolerite_store::log::OnLoss;
use dolerite_store::{Error, Options, ReceivedSnapshot, Shard, Snapshot};
use fastrand::Rng;
use parking_lot::Mutex;

use crate::clients::Client;
use crate::damage::Lie;
use crate::world::Flaw;

pub struct Machine {
    pub name: String,
    /// What the disk holds while there is no server.
    pub image: Image,
    pub server: Option<Server>,
    pub is_down_until: u64,
}

/// What is to go wrong with a disk.
#[derive(Default)]
pub struct Trouble {
    /// The power fails after this many more steps.
    pub fuse: Option<u32>,
    pub after_power_cut: Option<Image>,
    /// This many more steps pass, and then one fails.
    pub failure: Option<u32>,
    /// A write that will only seem to succeed.
    pub lie: Option<Lie>,
    pub has_lied: bool,
}

pub struct Server {
    // Before the shard, whose pages they hold.
    pub clients: Vec<Client>,
    pub replica: Replica,
    pub writer: LogWriter,
    pub worker: ApplyWorker,
    pub orders: WorkerTarget,
    pub shard: Arc<Shard>,
    pub disk: SimDisk,
    pub trouble: Arc<Mutex<Trouble>>,
    pub inputs: Vec<Input>,
    /// When each of its threads next runs.
    pub next_tick: u64,
    pub next_write: u64,
    pub next_work: u64,
    pub is_stalled_until: u64,
    /// How long each write to the log takes, and whether one is under way.
    pub sync_time: u64,
    pub is_writing: bool,
}

pub fn open_shard(disk: &SimDisk, random: &mut Rng) -> Result<Shard, String> {
    let options = Options {
        page_memory: 4 << 20,
        segment_size: 64 << 10,
        checkpoint_log_size: 128 << 10,
        seed: Some(random.u64(..)),
    };
    let opened = Shard::open_first(Arc::new(disk.clone()), disk.root(), options, OnLoss::Refill);
    opened.map_err(|error| format!("a node cannot start: {error}"))
}

/// `None` if a disk has got in the way.
pub fn carry_snapshot(
    snapshot: &Snapshot,
    from: &Shard,
    to: &Shard,
    random: &mut Rng,
) -> Result<Option<ReceivedSnapshot>, String> {
    let (mut receiver, mut failure) = (to.receive_snapshot(), None);
    let written = snapshot.write(|piece| {
        if random.u8(..8) == 0 {
            let _ = from.checkpoint();
        }
        failure = receiver.add(piece).err();
        failure.as_ref().map_or(Ok(()), |_| {
            Err(std::io::Error::other("the receiver failed"))
        })
    });
    match failure
        .map_or(written, Err)
        .and_then(|()| receiver.finish())
    {
        Ok(snapshot) => Ok(Some(snapshot)),
        // The sender's own log may have been replaced by a snapshot meanwhile.
        Err(Error::Io { .. } | Error::NotInLog(_) | Error::DamagedPages(_)) => Ok(None),
        Err(Error::Damaged { path, .. }) if path.starts_with(from.folder().join("log")) => Ok(None),
        Err(error) => Err(format!("a snapshot failed: {error}")),
    }
}

impl Server {
    pub fn start(id: NodeId, disk: SimDisk, flaw: Flaw, random: &mut Rng) -> Result<Self, String> {
        let shard = Arc::new(open_shard(&disk, random)?);
        if flaw == Flaw::ForgottenLoss {
            shard.log().set_lost(None);
        }
        if flaw == Flaw::ForgottenPeers {
            shard.log().set_peers(Default::default());
        }
        shard.replicate(Waker::noop().clone());
        let settings = ReplicaSettings {
            id,
            seed: random.u64(..),
            retained_log: [0, 256 << 10, 8 << 20][random.usize(..3)],
        };
        let trouble = Arc::default();
        watch_disk(&disk, Arc::clone(&trouble), flaw);
        Ok(Self {
            clients: Vec::new(),
            replica: Replica::open(
                shard.clone(),
                settings,
                dolerite_cluster::VersionGate::new(dolerite_cluster::VersionRange::SUPPORTED)
                    .into(),
            )
            .map_err(|error| error.to_string())?,
            writer: LogWriter::new(shard.clone()),
            worker: ApplyWorker::default(),
            orders: WorkerTarget::default(),
            shard,
            disk,
            trouble,
            inputs: Vec::new(),
            next_tick: 0,
            next_write: 0,
            next_work: 0,
            is_stalled_until: 0,
            sync_time: 0,
            is_writing: false,
        })
    }

    /// Whether all that it has done since some step of its disk is to be forgotten.
    pub fn has_lost_power(&self) -> bool {
        self.trouble.lock().after_power_cut.is_some()
    }

    /// What is left on its disk.
    pub fn cut_power(self) -> Image {
        let earlier = self.trouble.lock().after_power_cut.take();
        earlier.unwrap_or_else(|| self.disk.after_power_cut())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // The hook refers to the disk that holds it.
        self.disk.set_hook(|_| Verdict::Proceed);
    }
}

pub fn watch_disk(disk: &SimDisk, trouble: Arc<Mutex<Trouble>>, flaw: Flaw) {
    let has_run_out = |steps: &mut Option<u32>| {
        let was_last = *steps == Some(0);
        *steps = steps.and_then(|steps| steps.checked_sub(1));
        was_last
    };
    let watched = disk.clone();
    disk.set_hook(move |step| {
        if matches!(step.action, Action::Read | Action::Open) {
            return Verdict::Proceed;
        }
        let mut trouble = trouble.lock();
        if has_run_out(&mut trouble.fuse) {
            trouble.after_power_cut = Some(watched.after_power_cut());
        }
        if let Some(lie) = trouble.lie.take_if(|lie| lie.concerns(step)) {
            let Some(writes_before) = lie.writes_before.checked_sub(1) else {
                trouble.has_lied = true;
                return lie.verdict;
            };
            trouble.lie.insert(lie).writes_before = writes_before;
        }
        match has_run_out(&mut trouble.failure) {
            true => Verdict::Fail,
            false if flaw == Flaw::NoLogSync && step.is(Action::Sync, ".log") => Verdict::Skip,
            false => Verdict::Proceed,
        }
    });
}
