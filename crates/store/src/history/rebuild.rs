//! Replays a shard's entries over copies of its base files, by the rules of [`crate::assembler`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::assembler::{Assembler, FILE_NOT_LOGGED, Step, Target, visit_changes};
use crate::entry::{Action, Change, Fragment};
use crate::replay::{self, DOES_NOT_FOLLOW, Pages, ReplayResult};
use crate::shard::Shared;
use crate::{CommitNumber, CopyId, Error, LogIndex, Result, Shard, StagedFile, State};

/// Where a [`Rebuild`] keeps one database's pages.
#[expect(private_bounds, reason = "only the store has ways to keep pages")]
pub trait RebuildTarget: PageStore {}

pub(crate) trait PageStore: Sized {
    fn start(shared: &Arc<Shared>, name: &str, file: Arc<StagedFile>, state: State)
    -> Result<Self>;
    fn pages(&mut self) -> &mut impl Pages;
    /// Bytes of memory that [`PageStore::flush`] would free.
    fn unflushed(&self) -> usize {
        0
    }
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }
    /// Gives up any descriptor that replay has opened.
    fn close(&mut self) {}
}

/// At most this many databases have a file open, since a restore may have more databases than descriptors.
const MAX_OPEN: usize = 32;
/// This many bytes of changed pages are kept in memory, so that a page which changes often is written once.
const UNFLUSHED_LIMIT: usize = 128 << 20;

#[derive(Clone)]
pub enum DatabaseFilter {
    All,
    Named(Vec<String>),
    Id(CopyId),
}

impl DatabaseFilter {
    pub fn includes(&self, id: CopyId, name: &str) -> bool {
        match self {
            Self::All => true,
            Self::Named(names) => names.iter().any(|wanted| wanted == name),
            Self::Id(wanted) => *wanted == id,
        }
    }
}

pub struct Rebuilt<R> {
    pub name: String,
    pub state: State,
    pub(super) pages: R,
}

/// The fragments of an unfinished commit. They wait in a file, because a rebuild has no log to read them from again.
struct HeldFragments {
    /// The base file that chunks fill, or else the encoded changes.
    file: StagedFile,
    fragment_sizes: Vec<usize>,
    size: u64,
}

impl HeldFragments {
    fn add(&mut self, change: &Change<'_>) -> Result<()> {
        let mut encoded = Vec::new();
        let bytes = match change.action {
            Action::Chunk { bytes, .. } => bytes,
            _ => {
                change.encode(&mut encoded);
                &encoded
            }
        };
        self.file.file().write_at(bytes, self.size)?;
        self.size += bytes.len() as u64;
        self.fragment_sizes.push(bytes.len());
        Ok(())
    }

    fn for_each(&self, mut visit: impl FnMut(&Fragment<'_>) -> ReplayResult) -> ReplayResult {
        let mut offset = 0;
        for &size in &self.fragment_sizes {
            let mut encoded = vec![0; size];
            self.file.file().read_at(&mut encoded, offset)?;
            offset += size as u64;
            match Change::decode(&mut &encoded[..])?.action {
                Action::Pages(fragment) => visit(&fragment)?,
                _ => return Err(DOES_NOT_FOLLOW),
            }
        }
        Ok(())
    }
}

pub struct Rebuild<R> {
    shared: Arc<Shared>,
    wanted: DatabaseFilter,
    /// Entries up to this one may belong to databases that were dropped before they could be copied.
    consistent_at: LogIndex,
    /// A database's id, and the last of its commits that is wanted.
    limit: Option<(CopyId, CommitNumber)>,
    pub(super) databases: BTreeMap<CopyId, Rebuilt<R>>,
    assembler: Assembler<HeldFragments>,
    unflushed: usize,
    unflushed_limit: usize,
    open: BTreeSet<CopyId>,
    skipped: BTreeSet<CopyId>,
}

impl<R: RebuildTarget> Rebuild<R> {
    /// The rebuild uses only the folder and the page memory of `scratch`.
    pub fn new(
        scratch: &Shard,
        wanted: DatabaseFilter,
        consistent_at: LogIndex,
        limit: Option<(CopyId, CommitNumber)>,
    ) -> Self {
        Self {
            shared: scratch.shared.clone(),
            wanted,
            consistent_at,
            limit,
            databases: BTreeMap::new(),
            assembler: Assembler::new(),
            unflushed: 0,
            unflushed_limit: UNFLUSHED_LIMIT,
            open: BTreeSet::new(),
            skipped: BTreeSet::new(),
        }
    }

    /// Keeps at most about this many bytes of changed pages in memory.
    pub fn limit_memory(&mut self, size: usize) {
        self.unflushed_limit = size;
    }

    /// Ignores the changes to a database of which there is no copy.
    pub fn skip(&mut self, id: CopyId) {
        self.skipped.insert(id);
    }

    /// Adds a database from a file that was staged in the scratch shard and filled by [`super::copy_base_file`].
    pub fn add(
        &mut self,
        id: CopyId,
        name: &str,
        file: Arc<StagedFile>,
        state: State,
    ) -> Result<()> {
        let pages = R::start(&self.shared, name, file, state)?;
        let name = name.to_owned();
        self.databases.insert(id, Rebuilt { name, state, pages });
        Ok(())
    }

    pub fn databases(&self) -> &BTreeMap<CopyId, Rebuilt<R>> {
        &self.databases
    }

    /// Whether the last entry has left a commit unfinished.
    pub fn has_unfinished(&self) -> bool {
        self.assembler.first_unfinished().is_some()
    }

    /// Applies the entry `index`. An error blames `source` if the entry does not fit.
    pub fn apply(&mut self, index: LogIndex, payload: &[u8], source: &str) -> Result<()> {
        let applied = visit_changes(payload, |change| self.apply_change(index, change));
        let damaged = |problem: &str| Error::damaged(source, 0, format!("entry {index} {problem}"));
        applied.map_err(|error| error.into_error(damaged))?;
        if self.unflushed > self.unflushed_limit {
            self.unflushed = 0;
            (self.databases.values_mut()).try_for_each(|database| database.pages.flush())?;
        }
        Ok(())
    }

    fn apply_change(&mut self, index: LogIndex, change: &Change<'_>) -> ReplayResult {
        let id = change.database;
        let present = self.databases.get(&id).map(|database| database.state);
        let target = present.map_or(Target::Absent, |state| Target::At(state.commit));
        let step = if self.is_wanted(change, present) {
            self.assembler
                .decide(change, target, index <= self.consistent_at)?
        } else {
            Step::Skip
        };
        let earlier = self.assembler.take_gathered(change);
        if step == Step::Hold {
            let mut fragments = match earlier {
                Some(fragments) => fragments,
                None => HeldFragments {
                    file: StagedFile::create(&self.shared)?,
                    fragment_sizes: Vec::new(),
                    size: 0,
                },
            };
            fragments.add(change)?;
            self.assembler.advance(index, change, Some(fragments));
            return Ok(());
        }
        self.assembler.abandon(id);
        match &change.action {
            _ if step == Step::Skip => {}
            Action::Create { name, state, .. } => {
                self.add(id, name, self.new_file(earlier, state)?, *state)?
            }
            Action::Install { parent, state, .. }
                if present.is_some_and(|now| now.commit_id == *parent) =>
            {
                let name = self.databases[&id].name.clone();
                self.add(id, &name, self.new_file(earlier, state)?, *state)?;
            }
            Action::Pages(last) => self.commit(id, earlier, last)?,
            Action::Drop => _ = self.databases.remove(&id),
            Action::Install { .. } | Action::Chunk { .. } => return Err(DOES_NOT_FOLLOW),
        }
        Ok(())
    }

    /// Whether the caller wants `change`, whose database is in the state `present` if it has been added.
    fn is_wanted(&self, change: &Change<'_>, present: Option<State>) -> bool {
        let id = change.database;
        match (&change.action, present, &self.wanted) {
            _ if self.skipped.contains(&id) => false,
            (_, _, DatabaseFilter::Id(wanted)) if *wanted != id => false,
            (_, Some(state), _) => self.limit != Some((id, state.commit)),
            (Action::Create { name, .. }, None, wanted) => wanted.includes(id, name),
            // Only the creation that follows a chunk gives its database's name.
            (Action::Chunk { .. }, None, _) => true,
            (_, None, wanted) => matches!(wanted, DatabaseFilter::All),
        }
    }

    fn new_file(
        &self,
        chunks: Option<HeldFragments>,
        state: &State,
    ) -> ReplayResult<Arc<StagedFile>> {
        match chunks {
            _ if state.page_count == 0 => Ok(Arc::new(StagedFile::create(&self.shared)?)),
            Some(chunks) if chunks.size == state.file_size() => Ok(Arc::new(chunks.file)),
            _ => Err(FILE_NOT_LOGGED),
        }
    }

    fn commit(
        &mut self,
        id: CopyId,
        earlier: Option<HeldFragments>,
        last: &Fragment<'_>,
    ) -> ReplayResult {
        if self.open.len() == MAX_OPEN && !self.open.contains(&id) {
            let other = self.open.pop_first();
            if let Some(database) = other.and_then(|other| self.databases.get_mut(&other)) {
                database.pages.close();
            }
        }
        self.open.insert(id);
        let Rebuilt { state, pages, .. } = self.databases.get_mut(&id).expect("it is present");

        if let Some(fragments) = earlier {
            fragments.for_each(|fragment| {
                replay::apply(pages.pages(), state, fragment)?;
                Ok(pages.flush()?)
            })?;
        }
        let before = pages.unflushed();
        replay::apply(pages.pages(), state, last)?;
        self.unflushed += pages.unflushed().saturating_sub(before);
        Ok(())
    }
}
