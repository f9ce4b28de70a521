//! A running backup: starting and stopping it, how it stands, and how much log it may keep.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use dolerite_store::Shard;
use dolerite_store::history::Outline;
use dolerite_store::log::Hold;
use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use crate::claim::Identity;
use crate::error::no_thread;
use crate::format::SegmentHeader;
use crate::shipper::Shipper;
use crate::takeover::Takeover;
use crate::{Bucket, Error, Phase, Result, Status, Time};

/// How long a start waits to learn whether the archive is this server's, and for a first snapshot.
pub(crate) const START_GRACE: Duration = Duration::from_secs(5);
/// How long a stop waits for the last entries to be shipped.
const STOP_GRACE: Duration = Duration::from_secs(10);
/// How often the log that is kept is measured, while there are writes.
const BACKLOG_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// `docs/backup.md` says what each does.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub interval: Duration,
    pub snapshot_interval: Duration,
    pub retention: Duration,
    /// Bytes of log to keep for an archive that is behind.
    pub max_backlog: u64,
    pub takes_over: bool,
    /// Bytes of disk for past states.
    pub cache_size: u64,
}

impl Default for Options {
    fn default() -> Self {
        const DAY: Duration = Duration::from_secs(24 * 3600);
        Self {
            interval: Duration::from_secs(1),
            snapshot_interval: DAY,
            retention: 7 * DAY,
            max_backlog: 4 << 30,
            takes_over: false,
            cache_size: 8 << 30,
        }
    }
}

/// Gives the id of the cluster that a node is in.
pub type ReadClusterId = fn(&Shard) -> Option<u64>;

pub struct Backup {
    pub(crate) bucket: Bucket,
    pub(crate) shard: Arc<Shard>,
    pub(crate) options: Options,
    pub(crate) data: PathBuf,
    hold: Hold,
    /// The first entry that the archive needs.
    needed_from: AtomicU64,
    /// The first that lag is counted from, until the archive has answered.
    first_new_index: u64,
    started: Time,
    status: Mutex<Status>,
    status_changed: Condvar,
    pub(crate) wake: Notify,
    /// The entries up to this one are shipped without waiting for the interval, or for a reign.
    pub(crate) hurried_to: AtomicU64,
    pub(crate) is_stopping: AtomicBool,
    pub(crate) has_stopped: AtomicBool,
    /// Shows others on this machine that the archive's folder is in use.
    folder_lock: Mutex<Option<File>>,
}

impl Backup {
    /// Call it before the shard starts: from then on the log is the whole history, and is kept. `data` is the
    /// folder that the backup is to know it by.
    pub fn prepare(bucket: Bucket, shard: Arc<Shard>, data: &Path, options: Options) -> Arc<Self> {
        shard.log_whole_files();
        shard.set_archived(0);
        Arc::new(Self {
            hold: shard.log().hold(0),
            needed_from: AtomicU64::new(0),
            first_new_index: shard.commit_index() + 1,
            started: Time::now(),
            status: Mutex::new(Status {
                url: bucket.url(),
                ..Status::default()
            }),
            status_changed: Condvar::new(),
            wake: Notify::new(),
            hurried_to: AtomicU64::new(0),
            is_stopping: false.into(),
            has_stopped: false.into(),
            folder_lock: Mutex::default(),
            data: data.to_owned(),
            bucket,
            shard,
            options,
        })
    }

    /// Starts shipping for a single node. It fails if the archive turns out at once to be another server's.
    pub fn start(self: &Arc<Self>) -> Result<()> {
        if !self.lock_folder(false) {
            let url = self.bucket.url();
            return Err(Error::Refused(format!(
                "the backup at {url} belongs to another server, which is running. Give this one a --backup \
                 of its own"
            )));
        }
        self.spawn(None)?;
        let mut status = self.status.lock();
        let is_starting = |status: &mut Status| status.phase == Phase::Starting;
        self.status_changed
            .wait_while_for(&mut status, is_starting, START_GRACE);
        match (status.phase, &status.error) {
            (Phase::Refused, Some(error)) => Err(Error::Refused(error.clone())),
            _ => Ok(()),
        }
    }

    /// Ships whenever this node leads. `cluster_id` gives a number that all its nodes agree on.
    pub fn start_in_cluster(self: &Arc<Self>, cluster_id: ReadClusterId) -> Result<()> {
        // Best effort: the lock only makes a single node's mistake show sooner.
        self.lock_folder(true);
        self.spawn(Some(cluster_id))
    }

    /// Returns false if another process has the lock. A folder that has been replaced needs it anew.
    pub(crate) fn lock_folder(&self, is_shared: bool) -> bool {
        let mut held = self.folder_lock.lock();
        *held = self.bucket.open_folder();
        let lock = match is_shared {
            true => File::try_lock_shared,
            false => File::try_lock,
        };
        !matches!(held.as_ref().map(lock), Some(Err(TryLockError::WouldBlock)))
    }

    fn spawn(self: &Arc<Self>, cluster_id: Option<ReadClusterId>) -> Result<()> {
        let own = Arc::downgrade(self);
        self.shard.on_hurry_archive(move || {
            if let Some(backup) = own.upgrade() {
                (backup.hurried_to).fetch_max(backup.shard.commit_index(), SeqCst);
                backup.wake.notify_one();
            }
        });
        let shipper = Shipper::new(
            self.clone(),
            Identity::read_or_create(&self.data)?,
            Takeover::load(&self.data, self.options.takes_over)?,
            cluster_id,
        );
        self.bucket.runtime().spawn(self.clone().bound_backlog());
        let thread = std::thread::Builder::new().name("backup".to_owned());
        thread.spawn(|| shipper.run()).map(drop).map_err(no_thread)
    }

    /// Invariant 4. It is not the shipper's job, since that may be stuck in a request.
    async fn bound_backlog(self: Arc<Self>) {
        while !self.is_stopping.load(SeqCst) {
            let applied = self.shard.next_apply();
            self.move_hold();
            tokio::time::sleep(BACKLOG_CHECK_INTERVAL).await;
            // On a full volume nothing is applied until this lets go of some log.
            let applied = tokio::time::timeout(20 * BACKLOG_CHECK_INTERVAL, applied.durable());
            if let Ok(Err(_)) = applied.await {
                break;
            }
        }
    }

    fn move_hold(&self) {
        // The more is kept, the less is free, so this settles at half of what the disk had left.
        let limit = self.options.max_backlog.min(self.shard.affordable_log());
        let affordable = self.shard.log().start_of_last(limit);
        self.hold
            .move_to(affordable.max(self.needed_from.load(SeqCst)));
    }

    pub(crate) fn need_from(&self, index: u64) {
        self.needed_from.store(index, SeqCst);
        self.move_hold();
    }

    /// Notes where the archive ends.
    pub(crate) fn follow(&self, head: &SegmentHeader) {
        self.shard.set_archived(head.next_index - 1);
        // The log must keep the last change too, by which a later start knows the archive as its own.
        self.need_from(head.last_change.map_or(head.next_index, |mark| mark.index));
    }

    pub(crate) fn report(&self, change: impl FnOnce(&mut Status)) {
        change(&mut self.status.lock());
        self.status_changed.notify_all();
    }

    pub fn status(&self) -> Status {
        let mut status = self.status.lock().clone();
        let next = status
            .shipped_index
            .map_or(self.first_new_index, |index| index + 1);
        if status.phase != Phase::Standby {
            status.lag_entries = (self.shard.commit_index() + 1).saturating_sub(next);
        }
        if status.lag_entries > 0 {
            let log = self.shard.log();
            let oldest = log.read(next.max(log.indexes().start)).ok();
            let time =
                oldest.and_then(|entry| Some(Time(Outline::of(&entry.payload)?.unix_micros)));
            status.lag = time.unwrap_or(self.started).age();
        }
        status
    }

    /// Lets several stop side by side.
    pub fn request_stop(&self) {
        self.is_stopping.store(true, SeqCst);
        self.wake.notify_one();
    }

    /// Ships what is left, if the archive takes it soon. Call it once the shard takes no more entries.
    pub fn stop(&self) {
        self.request_stop();
        let is_running = |_: &mut Status| !self.has_stopped.load(SeqCst);
        (self.status_changed).wait_while_for(&mut self.status.lock(), is_running, STOP_GRACE);
        let Status {
            lag_entries,
            phase,
            url,
            ..
        } = self.status();
        if lag_entries > 0 && phase != Phase::Refused {
            tracing::warn!(
                "the backup at {url} lacks the last {lag_entries} entries, until the next start"
            );
        }
    }
}
