//! One database: its durable commit, the tip beyond it, and the groups in between.

mod committing;
mod following;
mod integrity;
mod writing;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::Waker;

use arc_swap::{ArcSwap, Guard};
use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use crate::base_file::{BaseFile, map_with_room};
use crate::group::Group;
use crate::pages::{PageTable, Pins};
use crate::shard::Shared;
use crate::{
    CommitNumber, CopyId, DatabaseId, Error, Handle, LogIndex, Mapping, Ownership, Reader, Receipt,
    Result, StagedFile, State, Term,
};

/// Past this many bytes in the open group, writers should wait for the disk.
const BACKLOG_LIMIT: u64 = 16 << 20;

/// All that a reader needs to see one commit.
#[derive(Clone)]
pub(crate) struct Head {
    pub commit: CommitNumber,
    pub page_size: u32,
    pub page_count: u32,
    pub file: Arc<BaseFile>,
    pub table: Arc<PageTable>,
    /// Has room for `page_count` pages, whatever the file's size now. `None` while nobody is reading.
    pub mapping: Option<Arc<Mapping>>,
    pub is_dropped: bool,
    pub ownership: Ownership,
}

/// News of a commit that has just become durable and visible.
pub struct Applied<'a> {
    pub commit: CommitNumber,
    /// The pages that were written. `None` if any may have changed, or the database's custody has.
    pub pages: Option<&'a [u32]>,
}

type Listener = Box<dyn Fn(&Applied<'_>) -> bool + Send>;

pub struct Database {
    id: CopyId,
    placement_epoch: u32,
    name: String,
    pub(crate) shared: Arc<Shared>,
    pub(crate) pins: Arc<Pins>,
    durable_head: ArcSwap<Head>,
    losses: AtomicU64,
    /// Whether `Inner::loss` is set.
    is_claim_lost: AtomicBool,
    /// These two are padded, so that writers do not dirty the lines that every reader loads.
    listeners: CachePadded<Mutex<Vec<Listener>>>,
    inner: CachePadded<Mutex<Inner>>,
}

struct Inner {
    tip: Arc<Head>,
    tip_receipt: Option<Receipt>,
    /// The term in which the writer claimed the tip.
    claim: Option<Term>,
    /// Why the tip will never be durable. It is undone once the writer lets go of it.
    loss: Option<Error>,
    /// The writer, if it is waiting for something else.
    wake_on_loss: Option<Waker>,
    /// Groups that the committer has not taken yet, oldest first.
    groups: VecDeque<Group>,
    is_queued: bool,
    /// Pages on which a reader was keeping an old version at the last commit.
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
    pub saved: State,
    /// No entry before this one has changes that `saved` lacks. `None` if there are no such changes.
    pub unsaved_from: Option<LogIndex>,
}

impl Head {
    pub fn of_file(file: &Arc<BaseFile>, state: &State, pins: &Arc<Pins>) -> Self {
        Self {
            commit: state.commit,
            page_size: state.page_size,
            page_count: state.page_count,
            file: file.clone(),
            table: PageTable::new(pins.clone()),
            mapping: None,
            is_dropped: false,
            ownership: state.ownership,
        }
    }

    /// Fails unless it exists, and is in `ownership` if one is given.
    #[inline]
    pub fn check(&self, ownership: Option<Ownership>, name: &str) -> Result<()> {
        match ownership {
            Some(wanted) if wanted != self.ownership => Err(Error::Moved),
            _ if self.is_dropped => Err(Error::Dropped(name.to_owned())),
            _ => Ok(()),
        }
    }
}

impl Database {
    pub(crate) fn new(
        shared: &Arc<Shared>,
        id: CopyId,
        name: &str,
        file: Arc<BaseFile>,
        state: State,
    ) -> Arc<Self> {
        let pins = Arc::default();
        let head = Arc::new(Head::of_file(&file, &state, &pins));
        Arc::new(Self {
            id,
            placement_epoch: state.placement_epoch,
            name: name.to_owned(),
            shared: shared.clone(),
            pins,
            durable_head: ArcSwap::new(head.clone()),
            losses: AtomicU64::new(0),
            is_claim_lost: AtomicBool::new(false),
            listeners: CachePadded::default(),
            inner: CachePadded::new(Mutex::new(Inner {
                tip: head,
                tip_receipt: None,
                claim: None,
                loss: None,
                wake_on_loss: None,
                groups: VecDeque::new(),
                is_queued: false,
                unpruned: Vec::new(),
                progress: Progress {
                    durable: state,
                    durable_index: LogIndex::MIN,
                    file,
                    saved: state,
                    unsaved_from: None,
                },
            })),
        })
    }

    /// Names this shard's copy of the database. It changes when the database moves to another shard.
    pub fn copy_id(&self) -> CopyId {
        self.id
    }

    #[deprecated = "use copy_id"]
    pub fn id(&self) -> CopyId {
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
        (self.durable_head().ownership == Ownership::Owned)
            .then_some(())
            .ok_or(Error::Moved)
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
        self.durable_head().commit
    }

    /// Whether [`crate::Shard::stand_in`] has made it. A real database departs by a commit.
    pub fn is_stand_in(&self) -> bool {
        let head = self.durable_head();
        head.commit == CommitNumber::MIN && head.ownership == Ownership::Departed
    }

    /// Whether its drop is durable.
    pub fn is_dropped(&self) -> bool {
        self.durable_head().is_dropped
    }

    /// How many times a tip has been lost. Commit numbers repeat after each, with other pages, so what was
    /// cached under an earlier count is void. Read it after pinning.
    pub fn losses(&self) -> u64 {
        self.losses.load(SeqCst)
    }

    /// The receipt of the tip, unless that is known to be durable.
    pub fn tip_receipt(&self) -> Option<Receipt> {
        self.inner.lock().tip_receipt.clone()
    }

    /// The receipt to wait for before writing more, if writers are far ahead of the disk.
    pub fn backlog(&self) -> Option<Receipt> {
        let inner = self.inner.lock();
        let open = inner.groups.back()?;
        (open.size() > BACKLOG_LIMIT).then(|| open.receipt.clone())
    }

    /// Calls `listener` on the committer's thread for each commit, before its receipt succeeds.
    pub fn listen(&self, listener: impl Fn(&Applied<'_>) + Send + 'static) {
        self.listen_while(move |applied| {
            listener(applied);
            true
        });
    }

    /// The same, until it returns false.
    pub(crate) fn listen_while(&self, listener: impl Fn(&Applied<'_>) -> bool + Send + 'static) {
        self.listeners.lock().push(Box::new(listener));
    }

    /// A nameless file on the data's own volume.
    pub fn scratch_file(&self) -> Result<Handle> {
        self.shared.staging.scratch()
    }

    /// An empty file to fill and [`Reader::install`].
    pub fn stage(&self) -> Result<StagedFile> {
        StagedFile::create(&self.shared)
    }

    pub fn reader(self: &Arc<Self>) -> Result<Reader> {
        self.reader_in(Some(Ownership::Owned))
    }

    /// A reader that can pin only while the database is in `ownership`, if one is given.
    pub(crate) fn reader_in(self: &Arc<Self>, ownership: Option<Ownership>) -> Result<Reader> {
        self.durable_head().check(ownership, &self.name)?;
        if self.durable_head().mapping.is_none() {
            // Not under the lock, since either may take as long as reading the whole file.
            self.load_hashes()?;
            self.inspect_file()?;
        }
        let mut inner = self.inner.lock();
        self.durable_head().check(ownership, &self.name)?;
        inner.tip.check(None, &self.name)?;
        if inner.tip.mapping.is_none() {
            let handle = inner.progress.file.open(&self.shared, &self.name)?;
            self.map(&mut inner, &handle)?;
        }
        Ok(Reader::register(self, ownership))
    }

    /// A reader of a file that an interrupted checkpoint may have left in any state (invariant 3).
    pub(crate) fn reader_for_replay(self: &Arc<Self>) -> Result<Reader> {
        let file = self.progress().file;
        // Not the writer's own handle, which may hold the file's lock for as long as it is mapped.
        let handle = (file.writer(&self.shared, &self.name))
            .and_then(|_| file.open(&self.shared, &self.name))?;
        file.set_size(handle.size()?);
        self.map(&mut self.inner.lock(), &handle)?;
        Ok(Reader::register(self, None))
    }

    /// A reader for heads that are mapped already, even if the tip is a drop.
    pub(crate) fn background_reader(self: &Arc<Self>) -> Reader {
        let _inner = self.inner.lock();
        Reader::register(self, None)
    }

    fn map(&self, inner: &mut Inner, file: &Handle) -> Result<()> {
        let mapping = Some(map_with_room(file, inner.progress.saved.file_size())?);
        let head = Head::clone(&inner.tip);
        self.set_both_heads(inner, Head { mapping, ..head });
        Ok(())
    }

    fn set_both_heads(&self, inner: &mut Inner, head: Head) {
        inner.tip = Arc::new(head);
        self.durable_head.store(inner.tip.clone());
    }

    /// Makes it look as if it had moved away, for a shard that this node no longer has.
    pub(crate) fn forsake(&self) {
        let mut inner = self.inner.lock();
        let head = Head {
            ownership: Ownership::Departed,
            ..self.head_after_drop(&self.durable_head())
        };
        let commit = head.commit;
        head.file.retire();
        self.set_both_heads(&mut inner, head);
        drop(inner);
        self.shared.damage.remove(self.id);
        self.tell_listeners(&Applied {
            commit,
            pages: None,
        });
    }

    fn tell_listeners(&self, applied: &Applied<'_>) {
        self.listeners.lock().retain(|listener| listener(applied));
    }

    /// Frees what readers have let go of, and unmaps the file if the database is not in use at all.
    pub(crate) fn tidy(&self) {
        self.durable_head().table.collect();
        let mut inner = self.inner.lock();
        let is_settled = inner.tip_receipt.is_none() && inner.progress.unsaved_from.is_none();
        if inner.tip.mapping.is_some() && is_settled && self.pins.is_empty() {
            let head = Head::of_file(&inner.progress.file, &inner.progress.saved, &self.pins);
            self.set_both_heads(&mut inner, head);
        }
    }

    #[inline]
    pub(crate) fn durable_head(&self) -> Guard<Arc<Head>> {
        self.durable_head.load()
    }

    pub(crate) fn progress(&self) -> Progress {
        self.inner.lock().progress.clone()
    }

    /// Runs `action` while no commit can become durable and no file can be replaced.
    pub(crate) fn with_progress<T>(&self, action: impl FnOnce(&mut Progress) -> T) -> T {
        action(&mut self.inner.lock().progress)
    }
}
