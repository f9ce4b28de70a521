//! One simulated machine, and the server on it.

use std::sync::Arc;
use std::task::Waker;

use dolerite_cluster::{
    ApplyWorker, Input, LogWriter, MemberId, Replica, ReplicaSettings, VersionGate, VersionRange,
    WorkerTarget,
};
use dolerite_simdisk::{Action, Image, SimDisk, Verdict};
use dolerite_store::log::OnLoss;
use dolerite_store::{Error, Options, RaftSnapshot, ReceivedRaftSnapshot, Shard};
use fastrand::Rng;
use parking_lot::Mutex;

use crate::clients::Client;
use crate::damage::SilentFailure;
use crate::world::InjectedBug;

pub struct Machine {
    pub name: String,
    /// The latest release that has been installed.
    pub release: u16,
    /// What the disk holds while there is no server.
    pub image: Image,
    pub server: Option<Server>,
    pub is_down_until: u64,
}

/// The faults that are planned for a disk. A step is one operation that changes the disk.
#[derive(Default)]
pub struct DiskFaults {
    /// The power fails after this many more steps.
    pub steps_to_power_cut: Option<u32>,
    /// What the disk held when the power failed. The server runs on briefly, but to no effect.
    pub after_power_cut: Option<Image>,
    /// This many more steps pass, and then one fails.
    pub failure: Option<u32>,
    /// A write that will only seem to succeed.
    pub silent_failure: Option<SilentFailure>,
    pub has_failed_silently: bool,
}

pub struct Server {
    /// Clients hold the shard's pages, so they must be dropped before it.
    pub clients: Vec<Client>,
    pub versions: VersionRange,
    pub replica: Replica,
    pub writer: LogWriter,
    pub worker: ApplyWorker,
    pub target: WorkerTarget,
    pub shard: Arc<Shard>,
    pub disk: SimDisk,
    pub disk_faults: Arc<Mutex<DiskFaults>>,
    pub inputs: Vec<Input>,
    /// When each of the server's three threads next runs.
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

/// Streams a Raft snapshot between two shards. Returns `None` if a disk fault on either side prevents that.
pub fn transfer_snapshot(
    snapshot: &RaftSnapshot,
    from: &Shard,
    to: &Shard,
    random: &mut Rng,
) -> Result<Option<ReceivedRaftSnapshot>, String> {
    let (mut receiver, mut failure) = (to.state_machine().receive_snapshot(), None);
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
    pub fn start(
        id: MemberId,
        versions: VersionRange,
        disk: SimDisk,
        bug: InjectedBug,
        random: &mut Rng,
    ) -> Result<Self, String> {
        let shard = Arc::new(open_shard(&disk, random)?);
        if bug == InjectedBug::ForgottenLoss {
            shard.log().set_lost(None);
        }
        if bug == InjectedBug::ForgottenPeers {
            shard.log().set_peers(Default::default());
        }
        shard.state_machine().enable(Waker::noop().clone());
        let settings = ReplicaSettings {
            id,
            seed: random.u64(..),
            retained_log: [0, 256 << 10, 8 << 20][random.usize(..3)],
        };
        let disk_faults = Arc::default();
        install_fault_hook(&disk, Arc::clone(&disk_faults), bug);
        Ok(Self {
            clients: Vec::new(),
            versions,
            replica: Replica::open(shard.clone(), settings, VersionGate::new(versions).into())
                .map_err(|error| error.to_string())?,
            writer: LogWriter::new(shard.clone()),
            worker: ApplyWorker::default(),
            target: WorkerTarget::default(),
            shard,
            disk,
            disk_faults,
            inputs: Vec::new(),
            next_tick: 0,
            next_write: 0,
            next_work: 0,
            is_stalled_until: 0,
            sync_time: 0,
            is_writing: false,
        })
    }

    /// Whether a planned power cut has happened, so that nothing the server has done since then counts.
    pub fn has_lost_power(&self) -> bool {
        self.disk_faults.lock().after_power_cut.is_some()
    }

    /// Ends the server, and returns what is left on its disk.
    pub fn cut_power(self) -> Image {
        let earlier = self.disk_faults.lock().after_power_cut.take();
        earlier.unwrap_or_else(|| self.disk.after_power_cut())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // The hook holds a reference to its own disk, which would otherwise never be freed.
        self.disk.set_hook(|_| Verdict::Proceed);
    }
}

pub fn install_fault_hook(disk: &SimDisk, disk_faults: Arc<Mutex<DiskFaults>>, bug: InjectedBug) {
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
        let mut disk_faults = disk_faults.lock();
        if has_run_out(&mut disk_faults.steps_to_power_cut) {
            disk_faults.after_power_cut = Some(watched.after_power_cut());
        }
        if let Some(silent_failure) = disk_faults
            .silent_failure
            .take_if(|silent_failure| silent_failure.concerns(step))
        {
            let Some(writes_before) = silent_failure.writes_before.checked_sub(1) else {
                disk_faults.has_failed_silently = true;
                return silent_failure.verdict;
            };
            disk_faults
                .silent_failure
                .insert(silent_failure)
                .writes_before = writes_before;
        }
        match has_run_out(&mut disk_faults.failure) {
            true => Verdict::Fail,
            false if bug == InjectedBug::NoLogSync && step.is(Action::Sync, ".log") => {
                Verdict::Skip
            }
            false => Verdict::Proceed,
        }
    });
}
