//! Ends a transaction that is past `--max-transaction-age` and holds others back. A writer that is making progress
//! is spared, since its work could never be done otherwise.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use dolerite_store::Shard;
use humantime::format_duration;

use crate::database::WaitingWriters;
use crate::view::FileView;
use crate::{Error, ErrorKind, Result};

/// A writer whose write set grows by this much has made progress. Only `--max-transaction-size` limits that.
const PROGRESS: u64 = 1 << 20;

#[derive(Default)]
pub(crate) struct AgeLimit {
    pub waiting_writers: WaitingWriters,
    /// The database's shard. A past state has none, and never falls behind.
    pub shard: Option<Arc<Shard>>,
    /// The rollback journal grows by each page that the transaction changes, so it shows progress that SQLite's cache hides.
    pub journal_size: u64,
    /// The running statement takes as long as its table is large, and cannot be done in parts.
    pub is_indivisible: bool,
    baseline: Option<Baseline>,
}

/// Earlier measurements of one pin, against which progress and cost are judged.
struct Baseline {
    pinned_at: Instant,
    /// When a writer last made progress, and the size that it had reached.
    progress: Option<(Instant, u64)>,
    /// The bytes of log and of page versions when a snapshot was first found old and behind.
    space: Option<(u64, usize)>,
}

impl AgeLimit {
    /// `silence` is how long the transaction has been waiting for its client.
    pub fn check(&mut self, view: &mut FileView, now: Instant, silence: Duration) -> Result<()> {
        let pinned_at = view.pinned_at(now);
        let limits = view.limits();
        let limit = limits.max_transaction_age;
        self.baseline
            .take_if(|baseline| baseline.pinned_at != pinned_at);
        let baseline = self.baseline.get_or_insert(Baseline {
            pinned_at,
            progress: None,
            space: None,
        });
        if view.reader().is_writer() {
            let size = view.size() + self.journal_size;
            let (since, reached) = baseline.progress.get_or_insert((now, size));
            if self.is_indivisible || size >= *reached + PROGRESS {
                (*since, *reached) = (now, size.max(*reached));
            }
            if now - *since > limit && self.waiting_writers.any() {
                return Err(stalled(limit));
            }
            return Ok(());
        }
        let is_old = now - pinned_at > limit && view.is_behind();
        let Some(shard) = self.shard.as_ref().filter(|_| is_old) else {
            return Ok(());
        };
        if silence > limit {
            return Err(abandoned(limit));
        }
        // No checkpoint passes the snapshot, so the log and the page versions since then all stay.
        let (log, pages) = (shard.log().written(), shard.page_bytes());
        let (old_log, old_pages) = *baseline.space.get_or_insert((log, pages));
        let held = log.saturating_sub(old_log) + pages.saturating_sub(old_pages) as u64;
        match held > limits.max_snapshot_space {
            true => Err(too_costly(limits.max_snapshot_space)),
            false => Ok(()),
        }
    }
}

fn rolled_back(reason: &str) -> Error {
    let message = format!("the transaction was rolled back: {reason}");
    Error::new(ErrorKind::SnapshotTooOld, message)
}

fn stalled(limit: Duration) -> Error {
    rolled_back(&format!(
        "it kept other writers waiting, and changed little for {} (--max-transaction-age); do its \
         slow reading before it writes",
        format_duration(limit)
    ))
}

fn abandoned(limit: Duration) -> Error {
    rolled_back(&format!(
        "its client was silent for {} while its snapshot held others back (--max-transaction-age)",
        format_duration(limit)
    ))
}

fn too_costly(limit: u64) -> Error {
    rolled_back(&format!(
        "its snapshot kept more than {} of later writes from being checkpointed \
         (--max-snapshot-space); run it when less is being written, or on a branch",
        ByteSize(limit)
    ))
}
