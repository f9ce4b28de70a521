//! A shard's background work, and when it is due: checkpoints, the log's scrub, and freeing idle memory.
//!
//! A checkpoint starts when the log or the page versions have outgrown their budgets, when the volume is nearly
//! full, when there are files to rename or remove, and otherwise a minute after a commit.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use dolerite_platform::clock;
use dolerite_platform::thread::{self, Thread};
use parking_lot::Mutex;

use crate::base_file::database_file_name;
use crate::checkpoint::Checkpointer;
use crate::database_list::DatabaseList;
use crate::log::LogScrub;
use crate::shard::Shared;
use crate::{Database, LogIndex, Result, integrity};

const TICK: Duration = Duration::from_secs(1);
/// How often a checkpoint that waits for a reader checks whether the reader has gone.
const BLOCKED_TICK: Duration = Duration::from_millis(10);
/// The longest that a commit goes without a checkpoint being tried.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(60);
/// The delay after each batch while page memory is over its budget and a checkpoint is freeing it.
const THROTTLE: Duration = Duration::from_millis(2);

pub(crate) struct Maintenance {
    shared: Arc<Shared>,
    database_list: Arc<DatabaseList>,
    checkpointer: Arc<Mutex<Checkpointer>>,
    log_scrub: Mutex<LogScrub>,
    thread: OnceLock<Thread>,
    is_checkpointing: AtomicBool,
    /// The bytes that had been written to the log, and committed, when the last checkpoint began.
    log_written: AtomicU64,
    bytes_committed: AtomicU64,
    /// The bytes that had been written to the log when the last successful checkpoint began.
    log_saved: AtomicU64,
}

impl Maintenance {
    pub fn new(
        shared: Arc<Shared>,
        database_list: Arc<DatabaseList>,
        checkpointer: Arc<Mutex<Checkpointer>>,
    ) -> Result<Self> {
        Ok(Self {
            log_scrub: Mutex::new(LogScrub::new(&shared.folder)?),
            shared,
            database_list,
            checkpointer,
            thread: OnceLock::new(),
            is_checkpointing: AtomicBool::new(false),
            log_written: AtomicU64::new(0),
            bytes_committed: AtomicU64::new(0),
            log_saved: AtomicU64::new(0),
        })
    }

    /// The body of the checkpoint thread. It returns once the commit queue is closed.
    pub fn run(&self) {
        self.thread.get_or_init(thread::current);
        let health = &self.shared.health;
        let mut last_checkpoint = clock::now();
        let mut last_tick = clock::now();
        let mut last_kept_from = None;
        // What recovery replayed is saved at once, so that a second crash does not replay it again.
        let mut is_due = self.database_list.count_unsaved() > 0;
        while !self.shared.commit_queue.is_closed() {
            let has_failed = health.report().checkpoint_fault.is_some();
            if clock::since(last_tick) >= TICK {
                self.tick();
                last_tick = clock::now();
                let is_late = clock::since(last_checkpoint) >= CHECKPOINT_INTERVAL;
                is_due |= has_failed
                    || self.has_file_work()
                    || is_late && self.database_list.count_unsaved() > 0;
                is_due |= self.may_relieve_volume(&mut last_kept_from);
            }
            // After a failure, only the tick tries again.
            is_due |= !has_failed && (health.take_checkpoint_request() || self.is_under_pressure());
            if is_due || self.checkpointer.lock().has_ready_target() {
                self.run_checkpoint(std::mem::take(&mut is_due));
                last_checkpoint = clock::now();
            }
            let is_blocked = self.checkpointer.lock().is_blocked();
            thread::park_timeout(if is_blocked { BLOCKED_TICK } else { TICK });
        }
    }

    /// Starts a checkpoint if the batch has made one due, and slows the calling thread down if one is falling behind.
    pub fn after_batch(&self) {
        if self.is_checkpointing.load(SeqCst) {
            if self.shared.frames.used() > self.shared.options.page_memory {
                thread::sleep(THROTTLE);
            }
        } else if self.is_under_pressure() {
            self.wake();
        }
    }

    pub fn request_checkpoint(&self) {
        self.shared.health.request_checkpoint();
        self.wake();
    }

    fn wake(&self) {
        if let Some(thread) = self.thread.get() {
            thread.unpark();
        }
    }

    /// The bytes of log that the next checkpoint will make obsolete.
    pub fn unsaved_log(&self) -> u64 {
        let written = self.shared.log.written();
        written.saturating_sub(self.log_saved.load(SeqCst))
    }

    /// Saves all that readers allow, on the calling thread.
    pub fn checkpoint(&self) -> Result<()> {
        let mut checkpointer = self.checkpointer.lock();
        checkpointer.pick_targets();
        checkpointer.save_targets(false)
    }

    /// Saves every commit, whatever readers have pinned, and lets go of the base files.
    pub fn final_checkpoint(&self) -> Result<()> {
        let databases = self.database_list.all();
        for database in &databases {
            // A failure queues the database for repair.
            let _ = integrity::inspect_file(database);
        }
        self.make_room();
        let mut checkpointer = self.checkpointer.lock();
        // The first round may only reach targets that were picked long ago.
        for _ in 0..2 {
            checkpointer.pick_targets();
            checkpointer.save_targets(true)?;
        }
        for database in &databases {
            database.progress().file.retire();
        }
        self.make_room();
        Ok(())
    }

    /// Waits for a checkpoint that is under way, and makes every later one fail with `reason`.
    pub fn forbid_checkpoints(&self, reason: crate::Error) {
        let mut checkpointer = self.checkpointer.lock();
        checkpointer.forget_targets();
        self.shared.applying.lock().manifest_refusal = Some(reason);
    }

    pub fn scrub_log(&self) {
        self.log_scrub.lock().step(&self.shared, &self.checkpointer);
    }

    /// Measures the volume, and if it has little room, gives up the segments that the log keeps for reuse.
    fn make_room(&self) {
        if let Some(volume) = self.shared.space.volume()
            && volume.measure().room < 2 * self.shared.options.checkpoint_log_size
        {
            // After a failure, the segments stay until the next time.
            let _ = self.shared.log.shrink();
            volume.refill();
        }
    }

    /// Whether the volume is nearly full and a checkpoint could purge more log than at the last call.
    fn may_relieve_volume(&self, last_kept_from: &mut Option<LogIndex>) -> bool {
        let volume = self.shared.space.volume();
        if !volume.is_some_and(|volume| volume.is_nearly_full()) {
            *last_kept_from = None;
            return false;
        }
        let kept_from = self.shared.log.kept_from(self.shared.next_to_apply.get());
        last_kept_from.replace(kept_from) != Some(kept_from)
            || self.database_list.count_unsaved() > 0
    }

    fn is_under_pressure(&self) -> bool {
        let shared = &self.shared;
        let options = &shared.options;
        // The subtraction saturates because the checkpoint thread may move `then` past `now`.
        let since = |now: u64, then: &AtomicU64| now.saturating_sub(then.load(SeqCst));
        // The limits are the node's, and each of its shards takes a share.
        let shards = shared.frames.shard_count();
        let log_size = options.checkpoint_log_size;
        let log_share = (log_size / shards).max(log_size.min(2 * options.segment_size));
        let volume = shared.space.volume();
        let allowance = volume.map_or(u64::MAX, |volume| volume.log_allowance());
        // Memory that a write set or a reader holds is no reason to checkpoint after every commit.
        let committed = since(shared.bytes_committed.load(SeqCst), &self.bytes_committed);
        let would_free_memory = committed > options.page_memory as u64 / 16 / shards;
        since(shared.log.written(), &self.log_written) >= log_share.min(allowance / shards)
            || would_free_memory && shared.frames.used() > options.page_memory / 4 * 3
    }

    fn run_checkpoint(&self, with_new_targets: bool) {
        let mut checkpointer = self.checkpointer.lock();
        self.is_checkpointing.store(true, SeqCst);
        if with_new_targets {
            self.log_written.store(self.shared.log.written(), SeqCst);
            self.bytes_committed
                .store(self.shared.bytes_committed.load(SeqCst), SeqCst);
            checkpointer.pick_targets();
        }
        if checkpointer.is_blocked() && !checkpointer.has_ready_target() && !self.has_file_work() {
            self.is_checkpointing.store(false, SeqCst);
            return;
        }
        self.make_room();
        let outcome = checkpointer.save_targets(false);
        self.is_checkpointing.store(false, SeqCst);
        self.make_room();
        if outcome.is_ok() && !checkpointer.is_blocked() {
            self.log_saved.store(self.log_written.load(SeqCst), SeqCst);
        }
        self.shared.health.record_checkpoint(outcome);
    }

    fn tick(&self) {
        self.scrub_log();
        let changes = self.shared.watch.take();
        for database in self.database_list.all() {
            database.free_unused();
            let has_changed =
                !changes.is_empty() && changes.includes(&database_file_name(database.name()));
            integrity::recheck_file(&database, has_changed);
        }
        if self.shared.number == 0 {
            self.shared.frames.trim();
        }
        if self.shared.health.request_log_probe() {
            self.shared.commit_queue.request();
        }
    }

    /// Whether there are files to rename or remove, or page hashes to save.
    fn has_file_work(&self) -> bool {
        let has_work = |database: &Arc<Database>| {
            let file = database.progress().file;
            file.is_staged() || file.hashes.has_unsaved()
        };
        self.database_list.has_obsolete_files() || self.database_list.all().iter().any(has_work)
    }
}
