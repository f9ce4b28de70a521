//! One log and the databases that write to it.

use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::background::Background;
use crate::base_file::BaseFile;
use crate::catalog::{Catalog, check_name};
use crate::checkpoint::Checkpointer;
use crate::committer::Committer;
use crate::damage::DamageList;
use crate::disk::Disk;
use crate::folder::{Folder, failed};
use crate::inbox::Inbox;
use crate::log::{Log, LogOptions};
use crate::manifest::Manifest;
use crate::pages::Frames;
use crate::replication::{Applier, Applying, Replication};
use crate::vitals::{Vitals, log_recovery};
use crate::watch::Watch;
use crate::{
    AtomicNumber, CopyId, DamageReport, Database, DatabaseId, Error, FileId, LogIndex, Ownership,
    Receipt, RequestId, Result, SealedFile, Sequential, StagedFile, State, Term, recovery,
};

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Bytes of page versions to keep in memory. More are spilled to disk.
    pub page_memory: usize,
    /// Bytes of log after which a checkpoint starts, which bounds the time that recovery takes.
    pub checkpoint_log_size: u64,
    pub segment_size: u64,
    /// Makes ids and salts repeatable, for simulations. It must differ from one start to the next.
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
    pub data: Folder,
    /// Holds the manifest.
    pub folder: Folder,
    pub staging: Folder,
    pub databases: Folder,
    /// Holds the page hashes of each base file.
    pub hashes: Folder,
    pub damage: DamageList,
    /// On `databases`.
    pub watch: Watch,
    pub frames: Arc<Frames>,
    pub inbox: Arc<Inbox>,
    pub log: Arc<Log>,
    /// The index after the last durable entry: synced, and in a cluster also committed and applied.
    pub log_end: AtomicNumber<LogIndex>,
    /// Every entry before this one is published or will never be.
    pub unpublished_from: AtomicNumber<LogIndex>,
    /// Whether the contents of imports and VACUUMs go through the log.
    pub logs_files: AtomicBool,
    pub replication: Replication,
    /// In a cluster, held while an entry takes effect, so that a manifest never shows half of one.
    pub applying: Mutex<Applying>,
    pub bytes_committed: AtomicU64,
    pub vitals: Vitals,
    /// The last entry that a backup has, or the most there can be if none needs any.
    archived: AtomicNumber<LogIndex>,
    archive_bell: OnceLock<Box<dyn Fn() + Send + Sync>>,
    random: Mutex<fastrand::Rng>,
}

impl Shared {
    /// 64 random bits, which need no counter to survive a crash and no agreement between nodes.
    pub fn new_id<N: From<u64>>(&self) -> N {
        self.random.lock().u64(..).into()
    }

    /// The index after the last durable entry, once every commit that readers can see lies before it.
    pub fn applied_end(&self) -> LogIndex {
        let _applying = self.applying.lock();
        self.log_end.get()
    }

    pub fn new_request_id(&self, term: Term) -> RequestId {
        RequestId::from(u64::from(term)) << 64 | self.new_id::<RequestId>()
    }
}

/// Does nothing by itself until [`Shard::start`], so that a simulation can call [`Shard::flush`] and
/// [`Shard::checkpoint`] in any order it likes.
pub struct Shard {
    pub(crate) shared: Arc<Shared>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) committer: Mutex<Committer>,
    pub(crate) applier: Mutex<Applier>,
    pub(crate) checkpointer: Mutex<Checkpointer>,
    pub(crate) background: Background,
}

impl Shard {
    /// Opens or creates shard `number` in the existing folder `data`, and recovers it. The caller makes
    /// sure that no other process has the folder.
    pub fn open(disk: Arc<dyn Disk>, data: &Path, number: u32, options: Options) -> Result<Self> {
        Self::open_in(Folder::new(disk, data), number, options, None)
    }

    pub(crate) fn open_in(
        data: Folder,
        number: u32,
        options: Options,
        frames: Option<Arc<Frames>>,
    ) -> Result<Self> {
        let began = std::time::Instant::now();
        let folder = data.child("shards")?.child(&number.to_string())?;
        let (log_folder, staging) = (folder.child("log")?, folder.child("staging")?);
        let seed = options.seed.map_or_else(getrandom::u64, Ok);
        let seed = seed.map_err(|error| failed("seed", data.path())(error.into()))?;
        let mut random = fastrand::Rng::with_seed(seed);

        let manifest = Manifest::read(&folder)?;
        let log_options = LogOptions {
            segment_size: options.segment_size,
            spare_segments: 1 + (options.checkpoint_log_size / options.segment_size) as usize,
            seed: random.u64(..),
        };
        let (kept, fresh_start) = (
            manifest.kept_from..manifest.needed.end,
            manifest.fresh_start,
        );
        let log = Log::open(
            data.disk(),
            log_folder.path(),
            log_options,
            kept,
            fresh_start,
        )?;
        let replayed = manifest.needed.start..recovery::replay_end(&log, &manifest);
        let shared = Arc::new(Shared {
            options,
            number,
            // Two shards may each have a database of one name, while it moves or one of them lags.
            databases: if number == 0 { &data } else { &folder }.child("databases")?,
            hashes: folder.child("hashes")?,
            damage: DamageList::default(),
            watch: Watch::default(),
            data,
            folder,
            frames: frames.unwrap_or_else(|| Frames::new(options.page_memory, staging.clone())),
            staging,
            inbox: Arc::default(),
            log_end: AtomicNumber::new(replayed.end),
            unpublished_from: AtomicNumber::new(replayed.end),
            log: Arc::new(log),
            logs_files: false.into(),
            replication: Replication::default(),
            applying: Mutex::new(Applying::new(manifest.membership.clone())),
            bytes_committed: 0.into(),
            vitals: Vitals::default(),
            archived: AtomicNumber::new(LogIndex::MAX),
            archive_bell: OnceLock::new(),
            random: Mutex::new(random),
        });
        let catalog = Arc::new(recovery::recover(&shared, manifest)?);
        let applier = Applier::recover(shared.clone(), catalog.clone(), replayed.clone())?;
        log_recovery(&shared, &catalog, replayed, began);
        shared.frames.sharers.fetch_add(1, SeqCst);
        Ok(Self {
            applier: Mutex::new(applier),
            committer: Mutex::new(Committer::new(shared.clone(), catalog.clone())),
            checkpointer: Mutex::new(Checkpointer::new(shared.clone(), catalog.clone())),
            background: Background::default(),
            shared,
            catalog,
        })
    }

    pub fn number(&self) -> u32 {
        self.shared.number
    }

    /// Where it keeps what is its own.
    pub fn folder(&self) -> &Path {
        self.shared.folder.path()
    }

    /// A backup has the entries up to this one. Without one, there is nothing that it lacks.
    pub fn archived(&self) -> LogIndex {
        self.shared.archived.get()
    }

    pub fn set_archived(&self, index: LogIndex) {
        self.shared.archived.set(index);
    }

    /// Asks the backup to ship what is committed now, even if this node does not reign.
    pub fn hurry_archive(&self) {
        if let Some(ring) = self.shared.archive_bell.get() {
            ring();
        }
    }

    /// A shard has one backup, so only the first call counts.
    pub fn on_hurry_archive(&self, ring: impl Fn() + Send + Sync + 'static) {
        self.shared.archive_bell.get_or_init(|| Box::new(ring));
    }

    /// Whether any database awaits repair. It takes no lock.
    pub fn has_damage(&self) -> bool {
        self.shared.damage.is_any()
    }

    pub fn damage(&self) -> DamageReport {
        self.shared.damage.report()
    }

    /// Calls `ring` whenever there is new work for [`crate::repair`]. Only the first call counts.
    pub fn on_damage(&self, ring: impl Fn() + Send + Sync + 'static) {
        self.shared.damage.set_bell(ring);
    }

    /// Whether the log has never held an entry.
    pub fn is_new(&self) -> bool {
        self.shared.log.indexes().end == LogIndex::first()
    }

    pub fn log(&self) -> &Arc<Log> {
        &self.shared.log
    }

    /// From now on the log carries the contents of imports and VACUUMs too, so that it is the whole history.
    pub fn log_whole_files(&self) {
        self.shared.logs_files.store(true, SeqCst);
    }

    pub fn database(&self, name: &str) -> Option<Arc<Database>> {
        self.catalog.get(name)
    }

    pub fn database_by_id(&self, id: CopyId) -> Option<Arc<Database>> {
        self.catalog.by_id(id)
    }

    /// A database that has no pages and is in no catalog, for sessions whose database is on other nodes.
    pub fn stand_in(&self, database_id: DatabaseId, name: &str) -> Arc<Database> {
        let state = State {
            ownership: Ownership::Departed,
            ..State::default()
        };
        Database::new(
            &self.shared,
            crate::copy_id(database_id, 0),
            name,
            BaseFile::new(FileId::default(), true, 0),
            state,
        )
    }

    /// Sorted by name.
    pub fn databases(&self) -> Vec<Arc<Database>> {
        self.catalog.all()
    }

    /// The index of the newest entry that is durable, and applied here.
    pub fn commit_index(&self) -> LogIndex {
        self.shared.log_end.get() - 1
    }

    /// An empty file to fill and pass to [`Shard::create_database`].
    pub fn stage(&self) -> Result<StagedFile> {
        StagedFile::create(&self.shared)
    }

    /// Creates a database from `contents`, or an empty one. It is there once the receipt succeeds.
    pub fn create_database(&self, name: &str, contents: Option<SealedFile>) -> Result<Receipt> {
        check_name(name)?;
        let file = self.or_empty(contents)?;
        self.create((self.shared.new_id(), name), file, None)
    }

    /// The same with an id that the caller has chosen, in the reign of `term` only.
    pub fn create_placed(
        &self,
        term: Term,
        named: (CopyId, &str),
        contents: Option<SealedFile>,
    ) -> Result<Receipt> {
        self.create(named, self.or_empty(contents)?, Some(term))
    }

    fn create(
        &self,
        named: (CopyId, &str),
        file: SealedFile,
        term: Option<Term>,
    ) -> Result<Receipt> {
        let admission = self.shared.admit_file(file.state.file_size(), 0)?;
        let created = self.catalog.create(&self.shared, named, file, term);
        created.inspect(|receipt| admission.hold_until(receipt))
    }

    pub(crate) fn or_empty(&self, contents: Option<SealedFile>) -> Result<SealedFile> {
        contents.map_or_else(|| SealedFile::empty(&self.shared, self.shared.new_id()), Ok)
    }

    /// The database takes no more commits, and is gone once the receipt succeeds.
    pub fn drop_database(&self, database: &Arc<Database>) -> Result<Receipt> {
        database.announce_drop(None)
    }

    /// The same in the reign of `term` only.
    pub fn drop_placed(&self, term: Term, database: &Arc<Database>) -> Result<Receipt> {
        database.announce_drop(Some(term))
    }

    /// Bytes of page versions, in memory or spilled, of all the shards in its data folder.
    pub fn page_bytes(&self) -> usize {
        self.shared.frames.used()
    }

    /// Writes one batch to the log and settles its receipts. Returns whether more is waiting.
    pub fn write_batch(&self) -> bool {
        self.committer.lock().write_batch()
    }

    /// Settles the receipt of everything committed so far.
    pub fn flush(&self) {
        while self.write_batch() {}
    }

    /// Saves to the base files all that readers allow. What they hold up is saved by a later call.
    pub fn checkpoint(&self) -> Result<()> {
        let mut checkpointer = self.checkpointer.lock();
        checkpointer.pick_targets();
        checkpointer.save_targets(false)
    }

    /// Refuses further commits and leaves each database whole in `databases/NAME.db`. Readers must have
    /// stopped: what one that is still running sees from now on must not be used.
    pub fn close(&self) -> Result<()> {
        self.shared.inbox.close();
        self.background.stop();
        match self.shared.replication.is_on() {
            true => self.stop_replicating(Error::Closed),
            false => self.flush(),
        }
        let databases = self.databases();
        // A failure lists the database as damaged.
        databases
            .iter()
            .for_each(|database| drop(database.inspect_file()));
        self.make_room();
        let mut checkpointer = self.checkpointer.lock();
        // Twice: the first may only reach targets that were picked long ago.
        for _ in 0..2 {
            checkpointer.pick_targets();
            checkpointer.save_targets(true)?;
        }
        databases
            .iter()
            .for_each(|database| database.progress().file.retire());
        self.make_room();
        self.shared.log.close()
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        // Queued databases refer to the inbox that holds them.
        self.shared.inbox.close();
        self.shared.inbox.take();
    }
}
