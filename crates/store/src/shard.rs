//! One log and the databases that write to it.
//!
//! [`Shard`] itself is the interface for sessions. Each other kind of caller has a part of its own: Raft has
//! [`Shard::state_machine`] and [`Shard::log`], and the backup has [`Shard::backup`] and [`crate::history`].

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use dolerite_platform::thread::{self, JoinHandle};
use dolerite_platform::{clock, random};
use parking_lot::Mutex;

use crate::base_file::BaseFile;
use crate::checkpoint::Checkpointer;
use crate::commit_queue::CommitQueue;
use crate::committer::Committer;
use crate::data_folder::{databases_folder, shard_folder};
use crate::database_list::{DatabaseList, check_name};
use crate::disk::Disk;
use crate::folder::{Folder, failed};
use crate::health::Health;
use crate::history::BackupProgress;
use crate::log::{Log, LogOptions, OnLoss, open_or_salvage};
use crate::maintenance::Maintenance;
use crate::manifest::Manifest;
use crate::pages::Frames;
use crate::replication::{Applying, Replication};
use crate::watch::Watch;
use crate::{
    AtomicNumber, CopyId, DataFolder, Database, DatabaseId, Error, FileId, Handle, HealthReport,
    LogIndex, OneShot, Ownership, Receipt, RepairQueue, RequestId, RequestWatch, Result,
    SealedFile, ShardSpace, StagedFile, State, StateMachine, Term, recovery,
};

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The bytes of page versions to keep in memory. Any more are spilled to disk.
    pub page_memory: usize,
    /// The bytes of log after which a checkpoint starts, which bounds the time that recovery takes.
    pub checkpoint_log_size: u64,
    pub segment_size: u64,
    /// Makes ids and salts repeatable, for simulations. The seed must differ from one start to the next.
    pub seed: Option<u64>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            page_memory: 256 << 20,
            checkpoint_log_size: 256 << 20,
            segment_size: 16 << 20,
            seed: None,
        }
    }
}

/// What a shard's databases, committer and checkpointer have in common.
pub(crate) struct Shared {
    pub options: Options,
    pub number: u32,
    /// The node's data folder.
    pub data: Folder,
    /// The shard's own folder, which holds its manifest.
    pub folder: Folder,
    /// The folder for scratch files, and for base files that no manifest names yet.
    pub staging: Folder,
    pub databases: Folder,
    /// The folder for the page hashes of each base file.
    pub hashes: Folder,
    /// Watches `databases` for changes by other programs.
    pub watch: Watch,
    pub frames: Arc<Frames>,
    pub commit_queue: Arc<CommitQueue>,
    pub log: Arc<Log>,
    /// The index after the last durable entry: synced, and in a cluster also committed and applied.
    pub next_to_apply: AtomicNumber<LogIndex>,
    /// Every entry before this one is published or will never be. A commit that spans entries holds it back.
    pub unpublished_from: AtomicNumber<LogIndex>,
    pub replication: Replication,
    /// In a cluster this is locked while an entry takes effect, so that a manifest never shows half of one.
    pub applying: Mutex<Applying>,
    pub bytes_committed: AtomicU64,
    pub health: Health,
    pub space: ShardSpace,
    pub repairs: RepairQueue,
    pub backup: BackupProgress,
    random: Mutex<fastrand::Rng>,
}

impl Shared {
    /// Returns 64 random bits, which need no counter to survive a crash and no agreement between nodes.
    pub fn new_id<N: From<u64>>(&self) -> N {
        self.random.lock().u64(..).into()
    }

    /// Returns `next_to_apply` once every commit that readers can see lies before it.
    pub fn applied_end(&self) -> LogIndex {
        let _applying = self.applying.lock();
        self.next_to_apply.get()
    }

    pub fn is_new(&self) -> bool {
        self.log.indexes().end == LogIndex::FIRST
    }
}

/// A shard does nothing by itself until [`Shard::start`], so that a simulation can call [`Shard::flush`] and
/// [`Shard::checkpoint`] in any order it likes.
pub struct Shard {
    pub(crate) shared: Arc<Shared>,
    pub(crate) database_list: Arc<DatabaseList>,
    pub(crate) maintenance: Maintenance,
    committer: Mutex<Committer>,
    state_machine: StateMachine,
    threads: Mutex<Vec<JoinHandle>>,
}

/// Opening, running and closing.
impl Shard {
    /// Opens or creates shard `number` in the existing folder `data`, and recovers it. The caller makes
    /// sure that no other process has the folder.
    pub fn open(disk: Arc<dyn Disk>, data: &Path, number: u32, options: Options) -> Result<Self> {
        Self::open_in(&Folder::new(disk, data), number, options, None)
    }

    /// Opens shard 0 like [`Shard::open`], and salvages its log if that is damaged.
    pub fn open_first(
        disk: Arc<dyn Disk>,
        data: &Path,
        options: Options,
        on_loss: OnLoss,
    ) -> Result<Self> {
        let data = Folder::new(disk, data);
        open_or_salvage(&data, 0, on_loss, || Self::open_in(&data, 0, options, None))
    }

    /// The shard shares `frames` with others, or else gets page memory of its own.
    pub(crate) fn open_in(
        data: &Folder,
        number: u32,
        options: Options,
        frames: Option<Arc<Frames>>,
    ) -> Result<Self> {
        let began = clock::now();
        let folder = shard_folder(data, number)?;
        let staging = folder.child("staging")?;
        let seed = options.seed.map_or_else(random::u64, Ok);
        let mut random = fastrand::Rng::with_seed(seed.map_err(failed("seed", data.path()))?);

        let manifest = Manifest::read(&folder)?;
        let log_options = LogOptions {
            segment_size: options.segment_size,
            spare_segments: 1 + (options.checkpoint_log_size / options.segment_size) as usize,
            seed: random.u64(..),
        };
        let kept = manifest.kept_from..manifest.needed.end;
        let log = Arc::new(Log::open(&folder, log_options, kept, manifest.log_reset)?);
        let replayed = manifest.needed.start..recovery::replay_end(&log, &manifest);
        let shared = Arc::new(Shared {
            options,
            number,
            databases: databases_folder(data, &folder, number)?,
            hashes: folder.child("hashes")?,
            watch: Watch::default(),
            data: data.clone(),
            folder,
            frames: frames.unwrap_or_else(|| Frames::new(options.page_memory, staging.clone())),
            staging,
            commit_queue: Arc::default(),
            next_to_apply: AtomicNumber::new(replayed.end),
            unpublished_from: AtomicNumber::new(replayed.end),
            space: ShardSpace::new(log.clone()),
            log,
            replication: Replication::default(),
            applying: Mutex::new(Applying {
                membership: manifest.membership.clone(),
                manifest_refusal: None,
            }),
            bytes_committed: AtomicU64::new(0),
            health: Health::default(),
            repairs: RepairQueue::default(),
            backup: BackupProgress::new(),
            random: Mutex::new(random),
        });
        let database_list = Arc::new(recovery::recover(&shared, manifest)?);
        let checkpointer = Checkpointer::new(shared.clone(), database_list.clone());
        let checkpointer = Arc::new(Mutex::new(checkpointer));
        let state_machine = StateMachine::recover(
            &shared,
            &database_list,
            checkpointer.clone(),
            replayed.clone(),
        )?;
        let maintenance = Maintenance::new(shared.clone(), database_list.clone(), checkpointer)?;
        recovery::report(&shared, &database_list, replayed, clock::since(began));
        shared.frames.add_shard();
        Ok(Self {
            committer: Mutex::new(Committer::new(shared.clone(), database_list.clone())),
            state_machine,
            maintenance,
            threads: Mutex::default(),
            shared,
            database_list,
        })
    }

    /// Starts a single node's two threads, which write the log and checkpoint. [`Shard::close`] ends them.
    pub fn start(self: &Arc<Self>) -> io::Result<()> {
        assert!(
            !self.shared.replication.is_enabled(),
            "a cluster writes its log"
        );
        self.start_with(Self::write_batch)
    }

    /// Starts the threads with `work` in place of [`Shard::write_batch`]. It is called when there are commits, after
    /// [`StateMachine::wake`], and again for as long as it returns true.
    pub fn start_with(
        self: &Arc<Self>,
        mut work: impl FnMut(&Self) -> bool + Send + 'static,
    ) -> io::Result<()> {
        self.shared.watch.start(self.shared.databases.path());
        let shard = self.clone();
        let checkpointer = thread::spawn("checkpoint", move || shard.maintenance.run())?;
        let shard = self.clone();
        let is_in_cluster = self.shared.replication.is_enabled();
        let name = if is_in_cluster { "raft-apply" } else { "log" };
        let worker = thread::spawn(name, move || {
            let queue = &shard.shared.commit_queue;
            let mut has_more = false;
            while has_more && !queue.is_closed() || queue.wait() {
                has_more = work(&shard);
                shard.maintenance.after_batch();
            }
        })?;
        *self.threads.lock() = vec![worker, checkpointer];
        Ok(())
    }

    /// Writes one batch to a single node's log and resolves its receipts. Returns whether more is waiting.
    pub fn write_batch(&self) -> bool {
        self.committer.lock().write_batch()
    }

    /// Resolves the receipt of everything committed so far.
    pub fn flush(&self) {
        while self.write_batch() {}
    }

    /// Saves to the base files all that readers allow. What they hold up is saved by a later call.
    pub fn checkpoint(&self) -> Result<()> {
        self.maintenance.checkpoint()
    }

    /// Takes one step of the log's scrub, as a started shard does once a second.
    pub fn scrub_log(&self) {
        self.maintenance.scrub_log();
    }

    /// Refuses further commits and leaves each database whole in `databases/NAME.db`. Readers must have
    /// stopped: what one that is still running sees from now on must not be used.
    pub fn close(&self) -> Result<()> {
        self.stop_threads();
        if self.shared.replication.is_enabled() {
            self.state_machine.stop(Error::Closed);
        } else {
            self.flush();
        }
        self.maintenance.final_checkpoint()?;
        self.shared.log.close()
    }

    /// Gives up a shard that this node no longer hosts. Its sessions get [`Error::Moved`], and it writes no file
    /// from now on. Nobody may append to the log any more.
    pub fn discard(&self) {
        self.stop_threads();
        self.state_machine.stop(Error::Moved);
        self.maintenance.forbid_checkpoints(Error::Moved);
        for database in self.database_list.clear() {
            database.publisher().mark_discarded();
        }
        self.shared.frames.remove_shard();
    }

    fn stop_threads(&self) {
        self.shared.commit_queue.close();
        let threads = std::mem::take(&mut *self.threads.lock());
        for handle in threads {
            handle.thread().unpark();
            handle.join().expect("a store thread panicked");
        }
    }
}

/// The shard's parts.
impl Shard {
    pub fn number(&self) -> u32 {
        self.shared.number
    }

    pub fn folder(&self) -> &Path {
        self.shared.folder.path()
    }

    pub fn log(&self) -> &Arc<Log> {
        &self.shared.log
    }

    pub fn state_machine(&self) -> &StateMachine {
        &self.state_machine
    }

    pub fn backup(&self) -> &BackupProgress {
        &self.shared.backup
    }

    pub fn repairs(&self) -> &RepairQueue {
        &self.shared.repairs
    }

    pub fn space(&self) -> &ShardSpace {
        &self.shared.space
    }

    pub fn data_folder(&self) -> DataFolder<'_> {
        DataFolder {
            shared: &self.shared,
        }
    }

    pub fn health(&self) -> HealthReport {
        self.shared.health.report()
    }

    /// The bytes of page versions, in memory or spilled, of all the shards in the data folder.
    pub fn page_bytes(&self) -> usize {
        self.shared.frames.used()
    }
}

/// Finding, creating and dropping databases.
impl Shard {
    pub fn database(&self, name: &str) -> Option<Arc<Database>> {
        self.database_list.get(name)
    }

    pub fn database_by_id(&self, id: CopyId) -> Option<Arc<Database>> {
        self.database_list.by_id(id)
    }

    /// Returns all databases, sorted by name.
    pub fn databases(&self) -> Vec<Arc<Database>> {
        self.database_list.all()
    }

    /// The bytes in all of the shard's databases.
    pub fn data_size(&self) -> u64 {
        let databases = self.databases();
        databases.iter().map(|one| one.state().file_size()).sum()
    }

    /// Makes a database that has no pages and is in no list of databases, for sessions whose database is on other nodes.
    pub fn stand_in(&self, database_id: DatabaseId, name: &str) -> Arc<Database> {
        let state = State {
            ownership: Ownership::Departed,
            ..State::default()
        };
        let id = crate::copy_id(database_id, 0);
        let record = crate::manifest::DatabaseRecord::new(id, name, FileId::default(), state);
        Database::new(BaseFile::new(&self.shared, &record, true), state)
    }

    /// Makes a database that has no pages and no file, and is in no list of databases. It must only be read.
    pub fn empty_database(&self, name: &str) -> Result<Arc<Database>> {
        let state = State::default();
        let id = self.shared.new_id();
        let record = crate::manifest::DatabaseRecord::new(id, name, FileId::default(), state);
        Database::always_empty(
            BaseFile::new(&self.shared, &record, true),
            &self.scratch_file()?,
        )
    }

    /// Makes a nameless file on the data's own volume.
    pub fn scratch_file(&self) -> Result<Handle> {
        self.shared.staging.scratch()
    }

    /// Makes an empty file to fill and pass to [`Shard::create_database`].
    pub fn stage(&self) -> Result<StagedFile> {
        StagedFile::create(&self.shared)
    }

    /// Creates a database from `contents`, or an empty one. The database exists once the receipt succeeds.
    pub fn create_database(&self, name: &str, contents: Option<SealedFile>) -> Result<Receipt> {
        self.create_in_term(None, self.shared.new_id(), name, contents)
    }

    /// Creates a database with an id that the caller has chosen, provided that this node leads in `term` if one is given.
    pub fn create_in_term(
        &self,
        term: Option<Term>,
        id: CopyId,
        name: &str,
        contents: Option<SealedFile>,
    ) -> Result<Receipt> {
        check_name(name)?;
        let file = match contents {
            Some(file) => file,
            None => SealedFile::empty(&self.shared, self.shared.new_id())?,
        };
        let admission = crate::volume::admit_file(&self.shared, file.state.file_size(), 0)?;
        let receipt = self
            .database_list
            .create(&self.shared, id, name, file, term)?;
        admission.hold_until(&receipt);
        Ok(receipt)
    }

    /// The database takes no more commits, and is gone once the receipt succeeds.
    pub fn drop_database(&self, database: &Arc<Database>) -> Result<Receipt> {
        database.writer().drop_database(None)
    }

    /// Drops a database, provided that this node leads in `term`.
    pub fn drop_in_term(&self, term: Term, database: &Arc<Database>) -> Result<Receipt> {
        database.writer().drop_database(Some(term))
    }
}

/// What a session needs to know of the log and of replication.
impl Shard {
    /// Whether the log has never held an entry.
    pub fn is_new(&self) -> bool {
        self.shared.is_new()
    }

    /// The index of the newest entry that is durable, and applied here.
    pub fn applied_index(&self) -> LogIndex {
        self.shared.next_to_apply.get() - 1
    }

    /// The term in which this node takes writes now. A single node always does, in term 0.
    #[inline]
    pub fn writable_term(&self) -> Option<Term> {
        self.shared.replication.check_is_leader().ok()
    }

    /// Fails once the shard has halted, closed or been discarded.
    #[inline]
    pub fn check_running(&self) -> Result<()> {
        self.shared.replication.check_running()
    }

    /// Fails everything from now on, local reads included.
    pub fn halt(&self, reason: &str) {
        self.state_machine.halt(reason);
    }

    /// In a cluster, returns a wait that succeeds once this node has applied all that was acknowledged anywhere
    /// before the call. It waits through elections.
    #[inline]
    pub fn read_barrier(&self) -> Option<OneShot> {
        let replication = &self.shared.replication;
        replication.is_enabled().then(|| replication.next_read())
    }

    /// Returns a wait that succeeds after the next entry is applied. Take it before reading what that may change.
    pub fn next_apply(&self) -> OneShot {
        self.shared.replication.next_apply()
    }

    /// Makes an id for a write that is to commit in `term` or not at all.
    pub fn new_request_id(&self, term: Term) -> RequestId {
        crate::entry::request_id(term, self.shared.new_id())
    }

    /// Makes an id for a write that is about to be sent to the leader of `term`, and watches the log for it.
    pub fn watch_request(&self, term: Term) -> RequestWatch {
        RequestWatch::new(&self.shared, self.new_request_id(term))
    }

    /// Whether a write that was sent after the entry `after` has committed. Returns `None` if the log cannot tell,
    /// or not yet.
    pub fn outcome_of(&self, request: RequestId, after: LogIndex) -> Option<bool> {
        crate::replication::find_request(&self.shared, request, after)
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        // Queued databases refer to the queue that holds them, so the cycle has to be broken.
        self.shared.commit_queue.close();
        self.shared.commit_queue.take();
    }
}
