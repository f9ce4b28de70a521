//! Ends a transaction that is past `--max-transaction-age` and holds others back, unless it is getting on
//! with work that could never be done otherwise.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use dolerite_store::Shard;
use humantime::format_duration;

use crate::database::WaitingWriters;
use crate::view::View;
use crate::{Error, ErrorKind, Result};

/// A writer whose write set grows by this much has made progress. `--max-transaction-size` ends that.
const PROGRESS: u64 = 1 << 20;

#[derive(Default)]
pub(crate) struct AgeLimit {
    pub waiting_writers: WaitingWriters,
    /// `None` for a past state, which never falls behind.
    pub shard: Option<Arc<Shard>>,
    /// The rollback journal has a copy of each page that the transaction has changed.
    pub journal_size: u64,
    /// The running statement takes as long as its table is large, and cannot be done in parts.
    pub is_indivisible: bool,
    marks: Option<Marks>,
}

/// What has been noted of one pin.
struct Marks {
    pinned_at: Instant,
    /// When a writer last made progress, and the size that it had reached.
    progress: Option<(Instant, u64)>,
    /// The bytes of log and of page versions when a snapshot was first found old and behind.
    space: Option<(u64, usize)>,
}

impl AgeLimit {
    /// `silence` is how long the transaction has been waiting for its client.
    pub fn check(&mut self, view: &mut View, now: Instant, silence: Duration) -> Result<()> {
        let (pinned_at, limits) = (view.pinned_at(now), view.limits());
        let limit = limits.max_transaction_age;
        self.marks.take_if(|marks| marks.pinned_at != pinned_at);
        let marks = self.marks.get_or_insert(Marks {
            pinned_at,
            progress: None,
            space: None,
        });
        if view.reader().is_writer() {
            let size = view.size() + self.journal_size;
            let (since, reached) = marks.progress.get_or_insert((now, size));
            if self.is_indivisible || size >= *reached + PROGRESS {
                (*since, *reached) = (now, size.max(*reached));
            }
            let is_stalled = now - *since > limit && self.waiting_writers.any();
            return if is_stalled {
                Err(stalled(limit))
            } else {
                Ok(())
            };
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
        let (old_log, old_pages) = *marks.space.get_or_insert((log, pages));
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
