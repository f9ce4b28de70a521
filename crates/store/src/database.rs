//! One database: its durable commit, the tip beyond it, and the groups in between.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;

use crate::base_file::{BaseFile, fits, map_with_room};
use crate::group::{Group, Work};
use crate::pages::{PageTable, Pins};
use crate::shard::Shared;
use crate::state::page_hash;
use crate::{
    Draft, Error, Handle, Mapping, Reader, Receipt, RequestId, Result, SealedFile, StagedFile,
    State,
};

/// Past this many bytes in the open group, writers should wait for the disk.
const BACKLOG_LIMIT: u64 = 16 << 20;

/// All that a reader needs to see one commit.
#[derive(Clone)]
pub(crate) struct Head {
    pub commit: u64,
    pub page_size: u32,
    pub page_count: u32,
    pub file: Arc<BaseFile>,
    pub table: Arc<PageTable>,
    /// Has room for `page_count` pages, whatever the file's size now. `None` while nobody is reading.
    pub mapping: Option<Arc<Mapping>>,
    pub is_dropped: bool,
}

/// News of a commit that has just become durable and visible.
pub struct Applied<'a> {
    pub commit: u64,
    /// The pages that were written, or `None` if any may have changed.
    pub pages: Option<&'a [u32]>,
}

type Listener = Box<dyn Fn(&Applied<'_>) + Send>;

pub struct Database {
    id: u64,
    name: String,
    pub(crate) shared: Arc<Shared>,
    pub(crate) pins: Arc<Pins>,
    durable_head: ArcSwap<Head>,
    losses: AtomicU64,
    listeners: Mutex<Vec<Listener>>,
    inner: Mutex<Inner>,
}

struct Inner {
    tip: Arc<Head>,
    tip_receipt: Option<Receipt>,
    is_claimed: bool,
    /// Why the tip will never be durable. It is undone once the writer lets go of it.
    loss: Option<Error>,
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
    pub durable_index: u64,
    pub file: Arc<BaseFile>,
    /// The last state that `file` held whole.
    pub saved: State,
    /// No entry before this one has changes that `saved` lacks. `None` if there are no such changes.
    pub unsaved_from: Option<u64>,
}

impl Head {
    fn of_file(file: &Arc<BaseFile>, state: &State, pins: &Arc<Pins>) -> Self {
        Self {
            commit: state.commit,
            page_size: state.page_size,
            page_count: state.page_count,
            file: file.clone(),
            table: PageTable::new(pins.clone()),
            mapping: None,
            is_dropped: false,
        }
    }
}

impl Database {
    pub(crate) fn new(
        shared: &Arc<Shared>,
        id: u64,
        name: &str,
        file: Arc<BaseFile>,
        state: State,
    ) -> Arc<Self> {
        let pins = Arc::default();
        let head = Arc::new(Head::of_file(&file, &state, &pins));
        Arc::new(Self {
            id,
            name: name.to_owned(),
            shared: shared.clone(),
            pins,
            durable_head: ArcSwap::new(head.clone()),
            losses: AtomicU64::new(0),
            listeners: Mutex::default(),
            inner: Mutex::new(Inner {
                tip: head,
                tip_receipt: None,
                is_claimed: false,
                loss: None,
                groups: VecDeque::new(),
                is_queued: false,
                unpruned: Vec::new(),
                progress: Progress {
                    durable: state,
                    durable_index: 0,
                    file,
                    saved: state,
                    unsaved_from: None,
                },
            }),
        })
    }

    /// Never reused, unlike the name.
    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The newest durable state.
    pub fn state(&self) -> State {
        self.inner.lock().progress.durable
    }

    /// The newest durable commit number, read without a lock.
    pub fn commit_number(&self) -> u64 {
        self.durable_head().commit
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
        let mut inner = self.inner.lock();
        if inner.tip.is_dropped {
            return Err(Error::Dropped(self.name.clone()));
        }
        if inner.tip.mapping.is_none() {
            let Progress { file, saved, .. } = &inner.progress;
            let handle = file.open(&self.shared, &self.name)?;
            let mut first_page = vec![0; saved.page_size as usize];
            handle.read_at(&mut first_page, 0)?;
            if handle.size()? != saved.file_size()
                || page_hash(1, &first_page) != saved.first_page_hash
            {
                return Err(Error::ChangedOutside(handle.path().to_owned()));
            }
            self.map(&mut inner, &handle)?;
        }
        Ok(Reader::register(self))
    }

    /// A reader of a file that an interrupted checkpoint may have left in any state (invariant 3).
    pub(crate) fn reader_for_replay(self: &Arc<Self>) -> Result<Reader> {
        let mut inner = self.inner.lock();
        let handle = inner.progress.file.open(&self.shared, &self.name)?;
        inner.progress.file.set_size(handle.size()?);
        self.map(&mut inner, &handle)?;
        Ok(Reader::register(self))
    }

    /// A reader for heads that are mapped already, even if the tip is a drop.
    pub(crate) fn background_reader(self: &Arc<Self>) -> Reader {
        let _inner = self.inner.lock();
        Reader::register(self)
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

/// The writer's side.
impl Database {
    pub(crate) fn claim_tip(&self) -> Result<Arc<Head>> {
        let mut inner = self.inner.lock();
        assert!(!inner.is_claimed, "a database has one writer at a time");
        self.check_writable(&inner)?;
        inner.is_claimed = true;
        Ok(inner.tip.clone())
    }

    pub(crate) fn release_tip(&self) {
        let _ = self.end_claim(&mut self.inner.lock());
    }

    /// Fails if the tip that was claimed has been lost meanwhile (invariant 2).
    fn end_claim(&self, inner: &mut Inner) -> Result<()> {
        inner.is_claimed = false;
        match inner.loss.take() {
            Some(error) => {
                self.undo_tip(inner);
                Err(error)
            }
            None => self.check_writable(inner),
        }
    }

    fn check_writable(&self, inner: &Inner) -> Result<()> {
        match &inner.loss {
            Some(error) => Err(error.clone()),
            None if inner.tip.is_dropped => Err(Error::Dropped(self.name.clone())),
            None => Ok(()),
        }
    }

    pub(crate) fn commit(
        self: &Arc<Self>,
        draft: Draft,
        request: Option<RequestId>,
    ) -> Result<Receipt> {
        let inner = &mut *self.inner.lock();
        self.end_claim(inner)?;
        let joins_group = inner.groups.back().is_some_and(Group::is_open);
        let shape = (draft.page_size(), draft.page_count());
        if !joins_group || shape != (inner.tip.page_size, inner.tip.page_count) {
            let head = self.head_after(&inner.tip, &draft, joins_group)?;
            match inner.groups.back_mut().filter(|_| joins_group) {
                Some(group) => {
                    inner.tip = Arc::new(head);
                    group.head = inner.tip.clone();
                }
                None => drop(self.add_group(inner, head, Work::pages(&inner.tip))?),
            }
        }
        let group = inner.groups.back_mut().expect("it was joined or added");
        group.add(draft, request);
        Ok(group.receipt.clone())
    }

    fn head_after(&self, tip: &Head, draft: &Draft, joins_group: bool) -> Result<Head> {
        let mut head = Head {
            commit: tip.commit + u64::from(!joins_group),
            page_size: draft.page_size(),
            page_count: draft.page_count(),
            ..tip.clone()
        };
        let size = u64::from(head.page_size) * u64::from(head.page_count);
        if !head.mapping.as_ref().is_some_and(|now| fits(now, size)) {
            let file = head.file.open(&self.shared, &self.name)?;
            head.mapping = Some(map_with_room(&file, size)?);
        }
        Ok(head)
    }

    pub(crate) fn install(self: &Arc<Self>, sealed: SealedFile) -> Result<Receipt> {
        let inner = &mut *self.inner.lock();
        self.end_claim(inner)?;
        let state = State {
            commit: inner.tip.commit + 1,
            ..sealed.state
        };
        let mapping = Some(map_with_room(sealed.file(), state.file_size())?);
        let file = BaseFile::new(sealed.keep(), true, state.file_size());
        let head = Head::of_file(&file, &state, &self.pins);
        self.add_group(inner, Head { mapping, ..head }, Work::Install(state))
    }

    pub(crate) fn announce_creation(self: &Arc<Self>) -> Result<Receipt> {
        let inner = &mut *self.inner.lock();
        let (head, state) = (Head::clone(&inner.tip), inner.progress.saved);
        self.add_group(inner, head, Work::Create(state))
    }

    pub(crate) fn announce_drop(self: &Arc<Self>) -> Result<Receipt> {
        let inner = &mut *self.inner.lock();
        self.check_writable(inner)?;
        let head = Head {
            commit: inner.tip.commit + 1,
            is_dropped: true,
            ..Head::of_file(&inner.tip.file, &State::default(), &self.pins)
        };
        self.add_group(inner, head, Work::Drop)
    }

    fn add_group(self: &Arc<Self>, inner: &mut Inner, head: Head, work: Work) -> Result<Receipt> {
        if !inner.is_queued {
            self.shared.inbox.enqueue(self.clone())?;
            inner.is_queued = true;
        }
        let parent = std::mem::replace(&mut inner.tip, Arc::new(head));
        let receipt = Receipt::new(self.shared.inbox.clone());
        inner.tip_receipt = Some(receipt.clone());
        inner.groups.push_back(Group {
            parent,
            head: inner.tip.clone(),
            work,
            receipt: receipt.clone(),
        });
        Ok(receipt)
    }
}

/// The committer's side.
impl Database {
    /// Closes the oldest group to further commits. Also says whether the database stays queued, because it
    /// has more.
    pub(crate) fn take_group(&self) -> (Option<(Group, State)>, bool) {
        let mut inner = self.inner.lock();
        let group = inner.groups.pop_front();
        inner.is_queued = !inner.groups.is_empty();
        let parent = inner.progress.durable;
        (group.map(|group| (group, parent)), inner.is_queued)
    }

    /// Shows readers a group that the log entries `first..=last` have made durable (invariant 1).
    pub(crate) fn publish(&self, group: &Group, state: State, first: u64, last: u64) {
        let mut inner = self.inner.lock();
        let progress = &mut inner.progress;
        (progress.durable, progress.durable_index) = (state, last);
        match group.work {
            Work::Pages { .. } => drop(progress.unsaved_from.get_or_insert(first)),
            Work::Create(_) | Work::Install(_) => {
                progress.file = group.head.file.clone();
                (progress.saved, progress.unsaved_from) = (state, None);
            }
            Work::Drop => {}
        }
        self.durable_head.store(group.head.clone());
        let is_the_tip = |receipt: &mut Receipt| receipt.is_same(&group.receipt);
        inner.tip_receipt.take_if(is_the_tip);
        drop(inner);

        let applied = Applied {
            commit: state.commit,
            pages: group.pages(),
        };
        for listener in self.listeners.lock().iter() {
            listener(&applied);
        }
    }

    /// Frees the versions that a published group has superseded.
    pub(crate) fn prune(&self, group: &Group) {
        let Head { table, commit, .. } = &*group.head;
        let kept = table.prune(group.pages().unwrap_or_default(), *commit);
        // Those get a second chance, which most readers are short enough for. A checkpoint takes the rest.
        let kept_before = std::mem::replace(&mut self.inner.lock().unpruned, kept);
        if !kept_before.is_empty() {
            table.prune(&kept_before, *commit);
        }
    }

    /// Gives up every commit that is not durable (invariant 2). Returns the groups not yet taken.
    pub(crate) fn lose_tip(&self, error: &Error) -> VecDeque<Group> {
        let mut inner = self.inner.lock();
        if inner.is_claimed {
            // The writer goes on seeing consistent pages and a receipt that has failed.
            inner.loss = Some(error.clone());
        } else {
            self.undo_tip(&mut inner);
        }
        std::mem::take(&mut inner.groups)
    }

    fn undo_tip(&self, inner: &mut Inner) {
        // Not before: a writer that still had the lost tip would cache it under the new count.
        self.losses.fetch_add(1, SeqCst);
        inner.tip = self.durable_head.load_full();
        inner.tip_receipt = None;
        inner.tip.table.discard_after(inner.tip.commit);
    }

    /// Makes durable what recovery has replayed from the log entries `first` on.
    pub(crate) fn restore(&self, draft: Draft, state: State, first: u64) -> Result<()> {
        let inner = &mut *self.inner.lock();
        let head = Head {
            commit: state.commit,
            ..self.head_after(&inner.tip, &draft, false)?
        };
        let table = &head.table;
        table.link(state.commit, draft.into_pages(), &mut Vec::new());
        self.set_both_heads(inner, head);
        (inner.progress.durable, inner.progress.unsaved_from) = (state, Some(first));
        Ok(())
    }
}
