//! A running backup of one shard: starting and stopping it, its status, and the limit on the log that it retains.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use dolerite_platform::thread;
use dolerite_store::history::EntrySummary;
use dolerite_store::log::Hold;
use dolerite_store::{LogIndex, Shard};
use futures_lite::future;
use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use crate::error::no_thread;
use crate::format::SegmentHeader;
use crate::owner::Owner;
use crate::shipper::Shipper;
use crate::{Bucket, Error, Phase, Result, Status, Time, takeover};

/// How long a start waits to learn whether the archive is this server's, and for the first base backup.
pub(crate) const START_GRACE: Duration = Duration::from_secs(5);
/// How long a stop waits for the last entries to be shipped.
const STOP_GRACE: Duration = Duration::from_secs(10);
/// How often the log that is kept is measured, while there are writes.
const BACKLOG_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The settings of a backup. Each has a flag, which `docs/backup.md` describes.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub interval: Duration,
    pub snapshot_interval: Duration,
    pub retention: Duration,
    /// How many bytes of log are retained for an archive that has fallen behind.
    pub max_backlog: u64,
    pub takes_over: bool,
    /// How many bytes of disk the cache of past states may use.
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

/// Reads the id of the node's cluster from a shard. It gives `None` until the node has joined one.
pub type ReadClusterId = fn(&Shard) -> Option<u64>;

pub struct Backup {
    pub(crate) bucket: Bucket,
    pub(crate) shard: Arc<Shard>,
    pub(crate) options: Options,
    data: PathBuf,
    hold: Hold,
    /// The oldest log entry that must be retained for the archive.
    needed_from: Mutex<LogIndex>,
    /// Lag is counted from this entry until the archive has said where it ends.
    first_new_index: LogIndex,
    started: Time,
    status: Mutex<Status>,
    status_changed: Condvar,
    wake: Notify,
    /// The entries up to this one are shipped at once, without waiting for the interval or for leadership.
    flush_to: Mutex<LogIndex>,
    is_stopping: AtomicBool,
    has_stopped: AtomicBool,
    /// A lock on the archive's folder, which shows other servers on this machine that it is in use.
    folder_lock: Mutex<Option<File>>,
}

impl Backup {
    /// Makes the shard log whole files and retain its log, so call this before the shard starts. `data` is the folder
    /// that stores this server's identity as the archive's owner.
    pub fn prepare(bucket: Bucket, shard: Arc<Shard>, data: &Path, options: Options) -> Arc<Self> {
        shard.backup().log_whole_files();
        shard.backup().set_archived(LogIndex::MIN);
        Arc::new(Self {
            hold: shard.log().hold(LogIndex::MIN),
            needed_from: Mutex::default(),
            first_new_index: shard.applied_index() + 1,
            started: Time::now(),
            status: Mutex::new(Status {
                url: bucket.url(),
                ..Status::default()
            }),
            status_changed: Condvar::new(),
            wake: Notify::new(),
            flush_to: Mutex::default(),
            is_stopping: false.into(),
            has_stopped: false.into(),
            folder_lock: Mutex::default(),
            data: data.to_owned(),
            bucket,
            shard,
            options,
        })
    }

    /// Prepares the backup of another shard, beside this one of shard 0. A replica that this node gets after it has
    /// spent `--backup-take-over` cannot use the flag again.
    pub fn prepare_other(&self, shard: Arc<Shard>, layout: u64) -> Result<Arc<Self>> {
        let folder = shard.folder().to_owned();
        takeover::inherit(&folder, &self.data)?;
        let bucket = self.bucket.of_shard(layout, shard.number());
        Ok(Self::prepare(bucket, shard, &folder, self.options))
    }

    /// Starts shipping for a single node. Fails if the archive turns out within [`START_GRACE`] to be another server's.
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

    /// Starts shipping whenever this node leads the shard. The cluster as a whole owns the archive.
    pub fn start_in_cluster(self: &Arc<Self>, cluster_id: ReadClusterId) -> Result<()> {
        // Best effort: the lock only makes a single node's mistake show sooner.
        self.lock_folder(true);
        self.spawn(Some(cluster_id))
    }

    /// Locks the archive's folder, and returns false if another process holds the lock. A folder that has been replaced
    /// must be locked again.
    pub(crate) fn lock_folder(&self, is_shared: bool) -> bool {
        let mut held = self.folder_lock.lock();
        *held = self.bucket.open_folder();
        let lock = if is_shared {
            File::try_lock_shared
        } else {
            File::try_lock
        };
        !matches!(held.as_ref().map(lock), Some(Err(TryLockError::WouldBlock)))
    }

    fn spawn(self: &Arc<Self>, cluster_id: Option<ReadClusterId>) -> Result<()> {
        let own = Arc::downgrade(self);
        self.shard.backup().on_upload_request(move || {
            if let Some(backup) = own.upgrade() {
                let committed = backup.shard.applied_index();
                let mut flush_to = backup.flush_to.lock();
                *flush_to = committed.max(*flush_to);
                backup.wake.notify_one();
            }
        });
        let owner = Owner::load(&self.data, cluster_id, self.options.takes_over)?;
        let shipper = Shipper::new(self.clone(), owner);
        self.bucket.runtime().spawn(self.clone().bound_backlog());
        thread::spawn("backup", || shipper.run()).map_err(no_thread)?;
        Ok(())
    }

    /// Releases log that exceeds the backlog's limit (invariant 4). The shipper cannot do this, because it may be stuck
    /// in a request.
    async fn bound_backlog(self: Arc<Self>) {
        while !self.is_stopping.load(SeqCst) {
            let applied = self.shard.next_apply();
            self.move_hold();
            tokio::time::sleep(BACKLOG_CHECK_INTERVAL).await;
            // On a full volume nothing is applied until this lets go of some log.
            let applied = tokio::time::timeout(20 * BACKLOG_CHECK_INTERVAL, applied.wait());
            if let Ok(Err(_)) = applied.await {
                break;
            }
        }
    }

    fn move_hold(&self) {
        // Retained log reduces the free space, so this limit converges on half of what the disk had left.
        let limit = self
            .options
            .max_backlog
            .min(self.shard.space().affordable_log());
        let affordable = self.shard.log().start_of_last(limit);
        let needed_from = *self.needed_from.lock();
        self.hold.move_to(affordable.max(needed_from));
    }

    pub(crate) fn retain_log_from(&self, index: LogIndex) {
        *self.needed_from.lock() = index;
        self.move_hold();
    }

    /// Records that the archive ends with the segment `head`, so that the log before it can be purged.
    pub(crate) fn record_head(&self, head: &SegmentHeader) {
        self.shard.backup().set_archived(head.next_index - 1);
        // The log must keep the last change too, by which a later start knows the archive as its own.
        self.retain_log_from(head.last_change.map_or(head.next_index, |mark| mark.index));
    }

    /// The last entry that the shard wants shipped at once.
    pub(crate) fn flush_target(&self) -> LogIndex {
        *self.flush_to.lock()
    }

    pub(crate) fn take_flush_target(&self) -> LogIndex {
        std::mem::take(&mut self.flush_to.lock())
    }

    pub(crate) fn wake_shipper(&self) {
        self.wake.notify_one();
    }

    /// Blocks the shipper for at most `limit`: until it is woken, or an entry after `index` is committed.
    pub(crate) fn sleep(&self, limit: Duration, index: Option<LogIndex>) {
        let more_log = async {
            let applied = self.shard.next_apply();
            let has_more = index.is_some_and(|index| self.shard.applied_index() > index);
            if !has_more && (index.is_none() || applied.wait().await.is_err()) {
                future::pending::<()>().await;
            }
        };
        let woken = future::or(self.wake.notified(), more_log);
        let _ = self
            .bucket
            .runtime()
            .block_on(async { tokio::time::timeout(limit, woken).await });
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.is_stopping.load(SeqCst)
    }

    pub(crate) fn report_stopped(&self) {
        self.report(|_| self.has_stopped.store(true, SeqCst));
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
            status.lag_entries = (self.shard.applied_index() + 1).ahead_of(next);
        }
        if status.lag_entries > 0 {
            let log = self.shard.log();
            let oldest = log.read(next.max(log.indexes().start)).ok();
            let time =
                oldest.and_then(|entry| Some(Time(EntrySummary::of(&entry.payload)?.unix_micros)));
            status.lag = time.unwrap_or(self.started).age();
        }
        status
    }

    /// Asks the shipper to stop without waiting for it, so that several backups can stop in parallel.
    pub fn request_stop(&self) {
        self.is_stopping.store(true, SeqCst);
        self.wake.notify_one();
    }

    /// Ships the rest of the log, and waits up to [`STOP_GRACE`] for that. Call this once the shard accepts no more
    /// entries.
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
