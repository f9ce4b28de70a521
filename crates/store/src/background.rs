//! A shard's two threads, and when each of them acts.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::base_file::home_name;
use crate::{Database, Shard};

const TICK: Duration = Duration::from_secs(1);
/// How often a checkpoint that waits for a reader looks again.
const HELD_UP_TICK: Duration = Duration::from_millis(10);
/// The longest that a commit goes without a checkpoint being tried.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(60);
/// Added to each batch while page memory is over its budget and a checkpoint is freeing it.
const THROTTLE: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(crate) struct Background {
    threads: Mutex<Vec<JoinHandle<()>>>,
    checkpointer: OnceLock<Thread>,
    is_stopping: AtomicBool,
    is_checkpointing: AtomicBool,
    /// The shard's counters when the last checkpoint began.
    log_written: AtomicU64,
    bytes_committed: AtomicU64,
    /// The bytes of log that had been written when the last checkpoint that succeeded began.
    log_saved: AtomicU64,
}

impl Background {
    pub fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
        for handle in self.threads.lock().drain(..) {
            handle.thread().unpark();
            handle.join().expect("a store thread panicked");
        }
    }
}

impl Shard {
    /// Starts the threads that write the log and checkpoint. [`Shard::close`] ends them.
    pub fn start(self: &Arc<Self>) -> std::io::Result<()> {
        assert!(!self.shared.replication.is_on(), "a cluster writes its log");
        self.start_with(Self::write_batch)
    }

    /// Calls `work` in place of [`Shard::write_batch`]: when there are commits, after [`Shard::prompt`],
    /// and again for as long as it returns true.
    pub fn start_with(
        self: &Arc<Self>,
        work: impl FnMut(&Self) -> bool + Send + 'static,
    ) -> std::io::Result<()> {
        self.shared.watch.start(self.shared.databases.path());
        let named = |name: &str| thread::Builder::new().name(name.to_owned());
        let shard = self.clone();
        let checkpointer = named("checkpoint").spawn(move || shard.run_checkpointer())?;
        let (shard, to_wake) = (self.clone(), checkpointer.thread().clone());
        self.background.checkpointer.get_or_init(|| to_wake.clone());
        let committer = named("log").spawn(move || shard.run_committer(work, &to_wake))?;
        *self.background.threads.lock() = vec![committer, checkpointer];
        Ok(())
    }

    pub fn prompt(&self) {
        self.shared.inbox.request();
    }

    pub(crate) fn hurry_checkpoint(&self) {
        self.shared.vitals.is_checkpoint_due.store(true, SeqCst);
        self.background.checkpointer.get().inspect(|it| it.unpark());
    }

    /// Bytes of log that the next checkpoint makes needless.
    pub(crate) fn unsaved_log(&self) -> u64 {
        (self.log().written()).saturating_sub(self.background.log_saved.load(SeqCst))
    }

    /// Measures the volume, and if it has little room, gives up the files that the log keeps for reuse.
    pub(crate) fn make_room(&self) {
        let Some(volume) = self.volume() else { return };
        if volume.measure().room < 2 * self.shared.options.checkpoint_log_size {
            // If it fails, they stay until the next time.
            let _ = self.shared.log.shrink();
            volume.refill();
        }
    }

    fn run_committer(&self, mut work: impl FnMut(&Self) -> bool, checkpointer: &Thread) {
        let mut has_more = false;
        while has_more && !self.background.is_stopping.load(SeqCst) || self.shared.inbox.wait() {
            has_more = work(self);
            if self.background.is_checkpointing.load(SeqCst) {
                if self.page_bytes() > self.shared.options.page_memory {
                    thread::sleep(THROTTLE);
                }
            } else if self.is_under_pressure() {
                checkpointer.unpark();
            }
        }
    }

    fn is_under_pressure(&self) -> bool {
        let (shared, last) = (&self.shared, &self.background);
        // The other thread may move `then` past `now`.
        let since = |now: u64, then: &AtomicU64| now.saturating_sub(then.load(SeqCst));
        let budget = shared.options.page_memory;
        // The limits are the node's, whose shards each take a share.
        let shards = shared.frames.sharers.load(SeqCst).max(1) as u64;
        let log_size = shared.options.checkpoint_log_size;
        let log_share = (log_size / shards).max(log_size.min(2 * shared.options.segment_size));
        let allowance = self.volume().map_or(u64::MAX, |it| it.log_allowance());
        let log_share = log_share.min(allowance / shards);
        // Memory that a draft or a reader holds is no reason to checkpoint after every commit.
        let is_worth_it = since(shared.bytes_committed.load(SeqCst), &last.bytes_committed)
            > budget as u64 / 16 / shards;
        since(shared.log.written(), &last.log_written) >= log_share
            || is_worth_it && self.page_bytes() > budget / 4 * 3
    }

    fn run_checkpointer(&self) {
        let mut last_checkpoint = Instant::now();
        let mut last_tick = Instant::now();

        let vitals = &self.shared.vitals;
        let mut has_failed = false;
        // Where the log had to start when a nearly full volume last caused a checkpoint.
        let mut kept_from = None;
        // What recovery replayed is saved at once, so that a second crash does not replay it again.
        let mut is_due = self.has_unsaved_commits();
        while !self.background.is_stopping.load(SeqCst) {
            if last_tick.elapsed() >= TICK {
                self.tidy();
                last_tick = Instant::now();
                let is_late = last_checkpoint.elapsed() >= CHECKPOINT_INTERVAL;
                is_due |= has_failed || self.has_chores() || is_late && self.has_unsaved_commits();
                let is_nearly_full = self.volume().is_some_and(|it| it.is_nearly_full());
                let needed = is_nearly_full.then(|| self.log().kept_from(self.commit_index() + 1));
                let has_moved = std::mem::replace(&mut kept_from, needed) != needed;
                is_due |= is_nearly_full && (has_moved || self.has_unsaved_commits());
                if vitals.log_fault.lock().is_some() {
                    vitals.is_probe_due.store(true, SeqCst);
                    self.prompt();
                }
            }
            // After a failure, only the tick tries again.
            is_due |= !has_failed
                && (vitals.is_checkpoint_due.swap(false, SeqCst) || self.is_under_pressure());
            if is_due || self.checkpointer.lock().has_ready_target() {
                has_failed = self.run_checkpoint(std::mem::take(&mut is_due), has_failed);
                last_checkpoint = Instant::now();
            }
            let is_held_up = self.checkpointer.lock().is_held_up();
            thread::park_timeout(if is_held_up { HELD_UP_TICK } else { TICK });
        }
    }

    /// Returns whether it failed.
    fn run_checkpoint(&self, with_new_targets: bool, has_failed: bool) -> bool {
        let (shared, background) = (&self.shared, &self.background);
        let mut checkpointer = self.checkpointer.lock();
        background.is_checkpointing.store(true, SeqCst);
        if with_new_targets {
            (background.log_written).store(shared.log.written(), SeqCst);
            (background.bytes_committed).store(shared.bytes_committed.load(SeqCst), SeqCst);
            checkpointer.pick_targets();
        }
        let is_pointless = checkpointer.is_held_up() && !checkpointer.has_ready_target();
        let outcome = match is_pointless && !self.has_chores() {
            true => None,
            false => {
                self.make_room();
                Some(checkpointer.save_targets(false))
            }
        };
        background.is_checkpointing.store(false, SeqCst);
        let Some(outcome) = outcome else {
            return has_failed;
        };
        self.make_room();
        if outcome.is_ok() && !checkpointer.is_held_up() {
            (background.log_saved).store(background.log_written.load(SeqCst), SeqCst);
        }
        let vitals = &shared.vitals;
        vitals.checkpoints.fetch_add(outcome.is_ok().into(), SeqCst);
        (vitals.failed_checkpoints).fetch_add(outcome.is_err().into(), SeqCst);
        *vitals.checkpoint_fault.lock() = outcome.clone().err();
        match &outcome {
            Err(error) if !has_failed => tracing::error!("checkpoints fail for now: {error}"),
            Ok(()) if has_failed => tracing::info!("checkpoints work again"),
            _ => {}
        }
        outcome.is_err()
    }

    fn tidy(&self) {
        self.scrub_log();
        let changes = self.shared.watch.take();
        for database in self.databases() {
            database.tidy();
            database.look_after_file(
                !changes.is_empty() && changes.includes(&home_name(database.name())),
            );
        }
        if self.number() == 0 {
            self.shared.frames.trim();
        }
    }

    fn has_unsaved_commits(&self) -> bool {
        let databases = self.databases();
        (databases.iter()).any(|database| database.progress().unsaved_from.is_some())
    }

    /// Whether there are files to rename or remove, or page hashes to save.
    fn has_chores(&self) -> bool {
        let databases = self.databases();
        let has_chore = |database: &Arc<Database>| {
            let file = database.progress().file;
            file.is_staged() || file.hashes.has_unsaved()
        };
        self.catalog.has_leftovers() || databases.iter().any(has_chore)
    }
}
