//! One database: its durable commit, the tip beyond it, and the commit groups in between.
//!
//! [`Database`] itself is the interface for sessions. A commit enters through a [`Writer`] and becomes visible through
//! a [`Publisher`]. The invariants are those of the [crate].

mod publisher;
mod tip;
mod view;
mod writer;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use arc_swap::{ArcSwap, Guard};
use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use crate::base_file::{BaseFile, fits, map_with_room};
use crate::integrity;
use crate::pages::Pins;
use crate::shard::Shared;
use crate::{
    CommitNumber, CopyId, DatabaseId, Error, Handle, LogIndex, Mapping, OneShot, Ownership, Reader,
    Receipt, Result, SealedFile, StagedFile, State, WriteSet,
};
use publisher::Publisher;
use tip::Tip;
pub(crate) use view::CommitView;
use writer::Writer;

/// Past this many bytes in the open group, writers should wait for the disk.
const BACKLOG_LIMIT: u64 = 16 << 20;

/// A commit that has just become durable and visible.
pub struct PublishedCommit<'a> {
    pub commit: CommitNumber,
    /// The pages that were written, or `None` if any page may have changed or the database's ownership has.
    pub pages: Option<&'a [u32]>,
}

type Listener = Box<dyn Fn(&PublishedCommit<'_>) -> bool + Send>;

pub struct Database {
    id: CopyId,
    /// Tells this copy from those that the database had, or will have, after a move between shards.
    placement_epoch: u32,
    name: String,
    is_always_empty: bool,
    pub(crate) shared: Arc<Shared>,
    pub(crate) pins: Arc<Pins>,
    durable_view: ArcSwap<CommitView>,
    /// How often commits that were not yet durable have been discarded.
    losses: AtomicU64,
    /// Whether the tip has been lost under its writer, which can read this without a lock.
    is_tip_lost: AtomicBool,
    /// The two locks are padded, so that writers do not dirty the cache lines that every reader loads.
    listeners: CachePadded<Mutex<Vec<Listener>>>,
    inner: CachePadded<Mutex<Inner>>,
}

struct Inner {
    tip: Tip,
    /// Whether the database is in the shard's commit queue.
    is_queued: bool,
    /// The pages of which a reader was keeping an old version at the last commit.
    unpruned: Vec<u32>,
    progress: Progress,
}

/// How far the log and the base file have come.
#[derive(Clone)]
pub(crate) struct Progress {
    pub durable: State,
    /// The log entry that completed `durable`, or 0 if it is from before this start.
    pub durable_index: LogIndex,
    pub file: Arc<BaseFile>,
    /// The last state that `file` held whole.
    pub checkpointed: State,
    /// No entry before this one has changes that `checkpointed` lacks. It is `None` if `checkpointed` is up to date.
    pub uncheckpointed_from: Option<LogIndex>,
}

impl Database {
    /// Makes the database that `file` belongs to, in the state that the file holds.
    pub(crate) fn new(file: Arc<BaseFile>, state: State) -> Arc<Self> {
        let pins = Arc::default();
        let view = Arc::new(CommitView::of_file(&file, &state, &pins));
        Arc::new(Self {
            id: file.database,
            placement_epoch: state.placement_epoch,
            name: file.database_name.clone(),
            is_always_empty: false,
            shared: file.shared.clone(),
            pins,
            durable_view: ArcSwap::new(view.clone()),
            losses: AtomicU64::new(0),
            is_tip_lost: AtomicBool::new(false),
            listeners: CachePadded::default(),
            inner: CachePadded::new(Mutex::new(Inner {
                tip: Tip::new(view),
                is_queued: false,
                unpruned: Vec::new(),
                progress: Progress {
                    durable: state,
                    durable_index: LogIndex::MIN,
                    file,
                    checkpointed: state,
                    uncheckpointed_from: None,
                },
            })),
        })
    }

    /// Maps `nothing` in place of `file`, which does not exist.
    pub(crate) fn always_empty(file: Arc<BaseFile>, nothing: &Handle) -> Result<Arc<Self>> {
        assert!(file.hashes.accept(&[], &State::default()));
        let mut database = Self::new(file, State::default());
        Arc::get_mut(&mut database)
            .expect("it is new")
            .is_always_empty = true;
        database.map(&mut database.inner.lock(), nothing)?;
        Ok(database)
    }

    /// Names this shard's copy of the database. It changes when the database moves to another shard.
    pub fn copy_id(&self) -> CopyId {
        self.id
    }

    pub fn database_id(&self) -> DatabaseId {
        crate::numbers::database_id(self.id, self.placement_epoch)
    }

    /// How many times the database had moved between shards when this copy was made.
    pub fn placement_epoch(&self) -> u32 {
        self.placement_epoch
    }

    /// Fails with [`Error::Moved`] unless this is the copy that clients use, or was until it was dropped.
    #[inline]
    pub fn check_ownership(&self) -> Result<()> {
        match self.durable_view().ownership {
            Ownership::Owned => Ok(()),
            _ => Err(Error::Moved),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The newest durable state.
    pub fn state(&self) -> State {
        self.inner.lock().progress.durable
    }

    /// The newest durable commit number, read without a lock.
    pub fn commit_number(&self) -> CommitNumber {
        self.durable_view().commit
    }

    /// Whether [`crate::Shard::stand_in`] has made it. A real database departs by a commit.
    pub fn is_stand_in(&self) -> bool {
        let view = self.durable_view();
        view.commit == CommitNumber::MIN && view.ownership == Ownership::Departed
    }

    /// Whether [`crate::Shard::empty_database`] has made it.
    pub fn is_always_empty(&self) -> bool {
        self.is_always_empty
    }

    /// Whether the database's drop is durable.
    pub fn is_dropped(&self) -> bool {
        self.durable_view().is_dropped
    }

    /// How many times a tip has been lost. Commit numbers repeat after each, with other pages, so what was
    /// cached under an earlier count is void. Read it after pinning.
    pub fn losses(&self) -> u64 {
        self.losses.load(SeqCst)
    }

    /// The receipt of the tip, unless that is known to be durable.
    pub fn tip_receipt(&self) -> Option<Receipt> {
        self.inner.lock().tip.receipt.clone()
    }

    /// The receipt to wait for before writing more, if writers are far ahead of the disk.
    pub fn backlog(&self) -> Option<Receipt> {
        let inner = self.inner.lock();
        let open = inner.tip.groups.back()?;
        (open.size() > BACKLOG_LIMIT).then(|| open.receipt.clone())
    }

    /// Calls `listener` for each commit, on the thread that publishes it and before its receipt succeeds.
    pub fn listen(&self, listener: impl Fn(&PublishedCommit<'_>) + Send + 'static) {
        self.listen_while(move |applied| {
            listener(applied);
            true
        });
    }

    /// Calls `listener` for each commit until it returns false.
    pub(crate) fn listen_while(
        &self,
        listener: impl Fn(&PublishedCommit<'_>) -> bool + Send + 'static,
    ) {
        self.listeners.lock().push(Box::new(listener));
    }

    /// Makes a nameless file on the data's own volume.
    pub fn scratch_file(&self) -> Result<Handle> {
        self.shared.staging.scratch()
    }

    /// Makes an empty file to fill and pass to [`Reader::install`].
    pub fn stage(&self) -> Result<StagedFile> {
        StagedFile::create(&self.shared)
    }

    /// Puts `file` in place of every page in one commit, however damaged they are. The caller has the write lock.
    pub fn replace(self: &Arc<Self>, file: SealedFile) -> Result<Receipt> {
        // The old file must stay mapped until the commit group is taken for the log.
        let _reader = self.reader()?;
        self.writer()
            .begin_write_if(Some(Ownership::Owned), |_| Ok(()))?;
        self.writer().install(file)
    }

    /// Returns a wait that succeeds when the repair attempt that is due or under way has ended, however it went.
    /// Returns `None` if there is no such attempt, or if nobody repairs this shard.
    pub fn repair_attempt(&self) -> Option<OneShot> {
        self.shared.repairs.attempt(self.id)
    }

    /// Asks for a repair attempt now, and returns a wait that succeeds when it has ended.
    pub fn request_repair(&self) -> OneShot {
        if self.is_dropped() {
            return OneShot::resolved(Ok(()));
        }
        self.shared.repairs.add(self.id, &self.name)
    }

    pub fn reader(self: &Arc<Self>) -> Result<Reader> {
        self.reader_in(Some(Ownership::Owned))
    }

    pub(crate) fn writer(self: &Arc<Self>) -> Writer<'_> {
        Writer { database: self }
    }

    pub(crate) fn publisher(&self) -> Publisher<'_> {
        Publisher { database: self }
    }

    /// Makes a reader that can pin only while the database is in `ownership`, if one is given.
    pub(crate) fn reader_in(self: &Arc<Self>, ownership: Option<Ownership>) -> Result<Reader> {
        self.durable_view().check(ownership, &self.name)?;
        if self.durable_view().mapping.is_none() {
            // These run outside the lock, since either may take as long as reading the whole file.
            integrity::load_hashes(self)?;
            integrity::inspect_file(self)?;
        }
        let mut inner = self.inner.lock();
        self.durable_view().check(ownership, &self.name)?;
        inner.tip.view.check(None, &self.name)?;
        if inner.tip.view.mapping.is_none() {
            let handle = inner.progress.file.open()?;
            self.map(&mut inner, &handle)?;
        }
        Ok(Reader::register(self, ownership))
    }

    /// Makes a reader of a file that an interrupted checkpoint may have left in any state (invariant 3).
    pub(crate) fn reader_for_replay(self: &Arc<Self>) -> Result<Reader> {
        let file = self.progress().file;
        // A second handle is mapped, because a mapping of the writer's would keep that handle's file lock alive.
        drop(file.writer()?);
        let handle = file.open()?;
        file.set_size(handle.size()?);
        self.map(&mut self.inner.lock(), &handle)?;
        Ok(Reader::register(self, None))
    }

    /// Makes a reader for a database that is mapped already. This works even if its tip is a drop.
    pub(crate) fn background_reader(self: &Arc<Self>) -> Reader {
        let _inner = self.inner.lock();
        Reader::register(self, None)
    }

    fn map(&self, inner: &mut Inner, file: &Handle) -> Result<()> {
        let mapping = Some(map_with_room(
            file,
            inner.progress.checkpointed.file_size(),
        )?);
        let view = CommitView::clone(&inner.tip.view);
        self.set_both_views(inner, CommitView { mapping, ..view });
        Ok(())
    }

    fn set_both_views(&self, inner: &mut Inner, view: CommitView) {
        let view = Arc::new(view);
        inner.tip.view = view.clone();
        self.durable_view.store(view);
    }

    /// Takes the tip back to the durable commit, once no writer has it.
    fn undo_tip(&self, inner: &mut Inner) {
        // A writer that still had the lost tip would cache its pages under the new count, so this cannot come sooner.
        assert!(
            inner.tip.writer_term().is_none(),
            "invariant 5: the writer's pages outlast its pin"
        );
        self.losses.fetch_add(1, SeqCst);
        let durable = self.durable_view.load_full();
        durable.table.discard_after(durable.commit);
        inner.tip.view = durable;
        inner.tip.receipt = None;
    }

    /// The view of `commit`, which lays `write_set` over `parent`. A file that outgrows its mapping is mapped anew.
    pub(crate) fn view_after(
        &self,
        parent: &CommitView,
        write_set: &WriteSet,
        commit: CommitNumber,
    ) -> Result<CommitView> {
        let mut view = CommitView {
            commit,
            page_size: write_set.page_size(),
            page_count: write_set.page_count(),
            ..parent.clone()
        };
        let has_room = |mapping: &Arc<Mapping>| fits(mapping, view.file_size());
        if !view.mapping.as_ref().is_some_and(has_room) {
            view.mapping = Some(map_with_room(&view.file.open()?, view.file_size())?);
        }
        Ok(view)
    }

    pub(crate) fn tip(&self) -> Arc<CommitView> {
        self.inner.lock().tip.view.clone()
    }

    /// Whether nobody is writing, and all that was written is durable.
    pub(crate) fn is_idle(&self) -> bool {
        self.inner.lock().tip.is_idle()
    }

    /// No entry before the one returned has changes that the base file lacks, now or later.
    pub(crate) fn replay_from(&self) -> LogIndex {
        // This is read first, so that whatever is published after the progress is read lies beyond it.
        let unpublished_from = self.shared.unpublished_from.get();
        unpublished_from.min(self.progress().uncheckpointed_from.unwrap_or(LogIndex::MAX))
    }

    /// Frees what readers have let go of, and unmaps the file if the database is not in use at all.
    pub(crate) fn free_unused(&self) {
        self.durable_view().table.collect();
        let mut inner = self.inner.lock();
        let is_saved = inner.tip.receipt.is_none() && inner.progress.uncheckpointed_from.is_none();
        if inner.tip.view.mapping.is_some() && is_saved && self.pins.is_empty() {
            let view = CommitView::of_file(
                &inner.progress.file,
                &inner.progress.checkpointed,
                &self.pins,
            );
            self.set_both_views(&mut inner, view);
        }
    }

    #[inline]
    pub(crate) fn durable_view(&self) -> Guard<Arc<CommitView>> {
        self.durable_view.load()
    }

    pub(crate) fn progress(&self) -> Progress {
        self.inner.lock().progress.clone()
    }

    /// Runs `action` while no commit can become durable and no file can be replaced.
    pub(crate) fn with_progress<T>(&self, action: impl FnOnce(&mut Progress) -> T) -> T {
        action(&mut self.inner.lock().progress)
    }
}
