//! How a shard's log and checkpoints stand. Asking never waits for the disk.

use std::fs;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::catalog::Catalog;
use crate::shard::Shared;
use crate::volume::{Followers, Lagging};
use crate::{Error, LogIndex, Sequential, Shard, Volume};

/// A backup that works has shipped an entry within this long.
const RECENT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Vitals {
    pub volume: OnceLock<Arc<Volume>>,
    pub followers: Followers,
    /// Why a single node's last batch failed.
    pub log_fault: Mutex<Option<Error>>,
    pub checkpoint_fault: Mutex<Option<Error>>,
    pub checkpoints: AtomicU64,
    pub failed_checkpoints: AtomicU64,
    /// The committer is to try the log, although nobody has committed.
    pub is_probe_due: AtomicBool,
    pub is_checkpoint_due: AtomicBool,
    log_size: AtomicU64,
    log_written: Mutex<Lagging>,
    /// How many bytes and checkpoints had been written when the log's size was taken.
    log_measured_at: Mutex<Option<(u64, u64)>>,
}

/// Counts are since the shard was opened.
pub struct Condition {
    /// Why a single node cannot write its log. In a cluster the replica knows.
    pub log_fault: Option<Error>,
    /// Why the last checkpoint failed.
    pub checkpoint_fault: Option<Error>,
    pub checkpoints: u64,
    pub failed_checkpoints: u64,
    /// Bytes in the log's files, those that are kept for reuse included.
    pub log_size: u64,
}

impl Shard {
    pub fn condition(&self) -> Condition {
        let vitals = &self.shared.vitals;
        Condition {
            log_fault: vitals.log_fault.lock().clone(),
            checkpoint_fault: vitals.checkpoint_fault.lock().clone(),
            checkpoints: vitals.checkpoints.load(Relaxed),
            failed_checkpoints: vitals.failed_checkpoints.load(Relaxed),
            log_size: vitals.log_size.load(Relaxed),
        }
    }

    /// Bytes of log that were written in the last few seconds.
    pub(crate) fn recent_log(&self) -> u64 {
        let earlier = self.shared.vitals.log_written.lock().get();
        self.log().written() - earlier
    }

    /// Looks at no file of a shard that has been idle since the last call.
    pub(crate) fn measure_log(&self) {
        let vitals = &self.shared.vitals;
        (vitals.log_written.lock()).note(self.log().written(), RECENT);
        let checkpoints =
            vitals.checkpoints.load(Relaxed) + vitals.failed_checkpoints.load(Relaxed);
        let now = (self.log().written(), checkpoints);
        if vitals.log_measured_at.lock().replace(now) != Some(now) {
            let files = fs::read_dir(self.folder().join("log"))
                .into_iter()
                .flatten();
            let sizes = files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len()));
            vitals.log_size.store(sizes.sum(), Relaxed);
        }
    }
}

/// Says what a start found in the log, unless the last stop left nothing there.
pub(crate) fn log_recovery(
    shared: &Shared,
    catalog: &Catalog,
    replayed: Range<LogIndex>,
    began: Instant,
) {
    let log_end = shared.log.indexes().end;
    if replayed.start < log_end {
        let all = catalog.all();
        let changed = (all.iter()).filter(|database| database.progress().unsaved_from.is_some());
        tracing::info!(
            shard = shared.number,
            replayed_entries = replayed.end - replayed.start,
            databases = changed.count(),
            unapplied_entries = log_end.ahead_of(replayed.end),
            duration_ms = began.elapsed().as_millis() as u64,
            "recovered from the log"
        );
    }
}
