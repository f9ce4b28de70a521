//! Replays a shard's entries over copies of its base files.
//!
//! A copy may be ahead of the first entries, so a change that its database has already is passed over.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::entry::{Action, Change, Part, Payload};
use crate::replay::{Applied, Fault, UNFOLLOWED};
use crate::shard::Shared;
use crate::{CommitNumber, CopyId, Error, Handle, LogIndex, Result, Shard, StagedFile, State};

/// Where a [`Rebuild`] keeps one database's pages.
#[expect(private_bounds, reason = "only the store has ways to keep pages")]
pub trait Replica: Keep {}

pub(crate) trait Keep: Sized {
    fn start(shared: &Arc<Shared>, name: &str, file: Arc<StagedFile>, state: State)
    -> Result<Self>;
    fn apply(&mut self, state: &mut State, part: &Part<'_>) -> Applied;
    /// Bytes of memory that [`Keep::flush`] would free.
    fn unflushed(&self) -> usize {
        0
    }
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }
    /// Gives up any descriptor that [`Keep::apply`] has opened.
    fn close(&mut self) {}
}

/// Databases that may have a file open.
const MOST_OPEN: usize = 32;
/// Changed pages that are kept in memory, so that one which changes often is written once.
const UNFLUSHED_LIMIT: usize = 128 << 20;

#[derive(Clone)]
pub enum Wanted {
    All,
    Named(Vec<String>),
    Id(CopyId),
}

impl Wanted {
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

/// The parts of a commit so far. They count only if its last one comes.
struct Unfinished {
    /// The file that chunks fill, or else the encoded parts.
    file: StagedFile,
    part_sizes: Vec<usize>,
    size: u64,
}

pub struct Rebuild<R> {
    shared: Arc<Shared>,
    wanted: Wanted,
    /// Entries up to this one may belong to databases that were dropped before they could be copied.
    whole_at: LogIndex,
    /// A database's id, and the last of its commits that is wanted.
    limit: Option<(CopyId, CommitNumber)>,
    pub(super) databases: BTreeMap<CopyId, Rebuilt<R>>,
    unfinished: BTreeMap<CopyId, Unfinished>,
    unflushed: usize,
    unflushed_limit: usize,
    open: BTreeSet<CopyId>,
    passed_over: BTreeSet<CopyId>,
}

impl<R: Replica> Rebuild<R> {
    /// `scratch` only lends its folder and its page memory.
    pub fn new(
        scratch: &Shard,
        wanted: Wanted,
        whole_at: LogIndex,
        limit: Option<(CopyId, CommitNumber)>,
    ) -> Self {
        Self {
            shared: scratch.shared.clone(),
            wanted,
            whole_at,
            limit,
            databases: BTreeMap::new(),
            unfinished: BTreeMap::new(),
            unflushed: 0,
            unflushed_limit: UNFLUSHED_LIMIT,
            open: BTreeSet::new(),
            passed_over: BTreeSet::new(),
        }
    }

    /// Keeps at most about this many bytes of changed pages in memory.
    pub fn limit_memory(&mut self, size: usize) {
        self.unflushed_limit = size;
    }

    /// Ignores the changes to a database of which there is no copy.
    pub fn pass_over(&mut self, id: CopyId) {
        self.passed_over.insert(id);
    }

    /// `file` was staged in the scratch shard, and filled by [`crate::Database::copy_base`].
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

    /// By id.
    pub fn databases(&self) -> &BTreeMap<CopyId, Rebuilt<R>> {
        &self.databases
    }

    /// Whether it holds back some parts of a commit.
    pub fn has_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Applies the entry `index`. An error blames `source` if the entry does not fit.
    pub fn apply(&mut self, index: LogIndex, payload: &[u8], source: &str) -> Result<()> {
        let applied = Payload::decode(payload)
            .map_err(Fault::from)
            .and_then(|payload| {
                (payload.changes.iter()).try_for_each(|change| self.apply_change(index, change))
            });
        applied.map_err(|fault| match fault {
            Fault::Entry(problem) => Error::Damaged {
                path: source.into(),
                offset: 0,
                problem: format!("entry {index} {problem}"),
            },
            Fault::Other(error) => error,
        })?;
        if self.unflushed > self.unflushed_limit {
            self.unflushed = 0;
            (self.databases.values_mut()).try_for_each(|database| database.pages.flush())?;
        }
        Ok(())
    }

    fn apply_change(&mut self, index: LogIndex, change: &Change<'_>) -> Applied {
        let (id, action) = (change.database, &change.action);
        let earlier = (self.unfinished.remove(&id)).filter(|_| action.sequence() != Some(0));
        let present = self.databases.get(&id).map(|database| database.state);
        let is_at_limit = present.is_some_and(|state| self.limit == Some((id, state.commit)));
        let is_another = matches!(self.wanted, Wanted::Id(wanted) if wanted != id);
        if is_at_limit || is_another || self.passed_over.contains(&id) {
            return Ok(());
        }
        let is_early = index <= self.whole_at;
        match (action, present) {
            (Action::Chunk { bytes, .. }, _) => self.hold_back(change, earlier, bytes),
            (Action::Create { name, state, .. }, None) if self.wanted.includes(id, name) => {
                match self.whole_file(earlier, state)? {
                    Some(file) => Ok(self.add(id, name, file, *state)?),
                    None if is_early => Ok(()),
                    None => Err(Fault::Entry("names a file that the log does not hold")),
                }
            }
            (Action::Create { .. }, _) => Ok(()),
            (_, None) if is_early || !matches!(self.wanted, Wanted::All) => Ok(()),
            (_, None) => Err(Fault::Entry("changes a database that does not exist")),
            (Action::Drop, Some(_)) => {
                self.databases.remove(&id);
                Ok(())
            }
            (Action::Pages(Part { state, .. }) | Action::Install { state, .. }, Some(present))
                if state.commit <= present.commit =>
            {
                Ok(())
            }
            (Action::Pages(part), Some(_)) if part.is_last => self.commit(id, earlier, part),
            (Action::Pages(_), Some(_)) => {
                let mut encoded = Vec::new();
                change.encode(&mut encoded);
                self.hold_back(change, earlier, &encoded)
            }
            (Action::Install { parent, state, .. }, Some(present)) => {
                let file = self.whole_file(earlier, state)?;
                let file = file
                    .filter(|_| *parent == present.stamp)
                    .ok_or(UNFOLLOWED)?;
                let name = self.databases[&id].name.clone();
                Ok(self.add(id, &name, file, *state)?)
            }
        }
    }

    fn hold_back(
        &mut self,
        change: &Change<'_>,
        earlier: Option<Unfinished>,
        bytes: &[u8],
    ) -> Applied {
        let count = earlier.as_ref().map_or(0, |parts| parts.part_sizes.len());
        if change.action.sequence() != Some(count as u32) {
            // It began before the first entry. If it was needed, its last part fails.
            return Ok(());
        }
        let mut parts = match earlier {
            Some(parts) => parts,
            None => Unfinished {
                file: StagedFile::create(&self.shared)?,
                part_sizes: Vec::new(),
                size: 0,
            },
        };
        parts.file.file().write_at(bytes, parts.size)?;
        parts.size += bytes.len() as u64;
        parts.part_sizes.push(bytes.len());
        self.unfinished.insert(change.database, parts);
        Ok(())
    }

    fn whole_file(
        &self,
        chunks: Option<Unfinished>,
        state: &State,
    ) -> Result<Option<Arc<StagedFile>>> {
        let file = match chunks {
            _ if state.page_count == 0 => Some(StagedFile::create(&self.shared)?),
            Some(chunks) if chunks.size == state.file_size() => Some(chunks.file),
            _ => None,
        };
        Ok(file.map(Arc::new))
    }

    fn commit(&mut self, id: CopyId, earlier: Option<Unfinished>, last: &Part<'_>) -> Applied {
        if self.open.len() == MOST_OPEN && !self.open.contains(&id) {
            let other = self.open.pop_first();
            if let Some(database) = other.and_then(|other| self.databases.get_mut(&other)) {
                database.pages.close();
            }
        }
        self.open.insert(id);
        let Rebuilt { state, pages, .. } = self.databases.get_mut(&id).expect("it is present");
        if earlier.as_ref().map_or(0, |parts| parts.part_sizes.len()) != last.sequence as usize {
            return Err(UNFOLLOWED);
        }
        if let Some(parts) = earlier {
            for_each_part(parts.file.file(), &parts.part_sizes, |part| {
                pages.apply(state, part)?;
                Ok(pages.flush()?)
            })?;
        }
        let before = pages.unflushed();
        pages.apply(state, last)?;
        self.unflushed += pages.unflushed().saturating_sub(before);
        Ok(())
    }
}

fn for_each_part(
    file: &Handle,
    sizes: &[usize],
    mut visit: impl FnMut(&Part<'_>) -> Applied,
) -> Applied {
    let (mut encoded, mut offset) = (Vec::new(), 0);
    for &size in sizes {
        encoded.resize(size, 0);
        file.read_at(&mut encoded, offset)?;
        offset += size as u64;
        match Change::decode(&mut &encoded[..])?.action {
            Action::Pages(part) => visit(&part)?,
            _ => return Err(UNFOLLOWED),
        }
    }
    Ok(())
}
