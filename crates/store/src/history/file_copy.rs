//! A rebuild that writes to the copies themselves, and ends as a single node's shard.

mod sparse;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::PathBuf;
use std::sync::Arc;

use super::rebuild::{PageStore, Rebuild, RebuildTarget, Rebuilt};
use crate::delta::Delta;
use crate::manifest::DatabaseRecord;
use crate::replay::Pages;
use crate::shard::Shared;
use crate::staged::ClosedFile;
use crate::state::{page_hash, page_offset};
use crate::{CopyId, Error, Handle, LogIndex, Ownership, Result, Shard, StagedFile, State};

pub use sparse::ChangedPages;
use sparse::Omitted;

/// Syncing this often lets the disk work while the rest of a copy is fetched.
const SYNC_EVERY: u64 = 128 << 20;

pub struct FileCopy {
    file: ClosedFile,
    /// The file is kept open while replay reads from it.
    handle: Option<Handle>,
    page_size: u32,
    /// How many of the file's pages count. The rest are zero, unless they are in `changed`.
    stored_count: u32,
    page_count: u32,
    changed: BTreeMap<u32, Box<[u8]>>,
    omitted: Option<Omitted>,
}

impl RebuildTarget for FileCopy {}

impl FileCopy {
    /// Makes an empty copy of a base file in `state`, to be filled with [`FileCopy::fill`].
    pub fn new(scratch: &Shard, state: &State) -> Result<Self> {
        Ok(Self::of(scratch.stage()?, state))
    }

    /// Makes a copy that stores only the `changed` pages of `database`. Such a copy can be checked, but not installed.
    pub fn sparse(
        scratch: &Shard,
        state: &State,
        database: CopyId,
        changed: &mut ChangedPages,
    ) -> Result<Self> {
        let omitted = Some(changed.omit_the_rest(database, state));
        Self::new(scratch, state).map(|copy| Self { omitted, ..copy })
    }

    fn of(file: StagedFile, state: &State) -> Self {
        Self {
            file: file.close(),
            handle: None,
            page_size: state.page_size,
            stored_count: state.page_count,
            page_count: state.page_count,
            changed: BTreeMap::new(),
            omitted: None,
        }
    }

    /// Takes each piece of [`super::copy_base_file`] once, in any order.
    pub fn fill(&self, bytes: &[u8], offset: u64) -> Result<()> {
        let file = self.file.open()?;
        let Some(omitted) = &self.omitted else {
            file.write_at(bytes, offset)?;
            return match (offset + bytes.len() as u64).is_multiple_of(SYNC_EVERY) {
                true => file.sync(),
                false => Ok(()),
            };
        };
        let before = offset.checked_div(self.page_size.into());
        let first = before.and_then(|count| u32::try_from(count + 1).ok());
        let first = first.ok_or_else(|| file.damaged(offset, "it has no such page"))?;
        let write = |number, page: &_| file.write_at(page, page_offset(number, self.page_size));
        omitted.filter(first, bytes.chunks(self.page_size as usize), write)
    }

    fn page(&mut self, number: u32) -> Result<&mut [u8]> {
        Ok(match self.changed.entry(number) {
            Entry::Occupied(page) => page.into_mut(),
            Entry::Vacant(place) => {
                let mut page = vec![0; self.page_size as usize];
                if number <= self.stored_count {
                    let file = match &mut self.handle {
                        Some(file) => file,
                        none => none.insert(self.file.open()?),
                    };
                    file.read_at(&mut page, page_offset(number, self.page_size))?;
                }
                place.insert(page.into())
            }
        })
    }

    fn checksum(&mut self) -> Result<u64> {
        self.flush()?;
        let file = self.file.open()?;
        let omitted = self.omitted.as_ref();
        let mut checksum = omitted.map_or(0, Omitted::checksum);
        let mut page = vec![0; self.page_size as usize];
        for number in 1..=self.page_count {
            if !omitted.is_some_and(|omitted| omitted.contains(number)) {
                file.read_at(&mut page, page_offset(number, self.page_size))?;
                checksum ^= page_hash(number, &page);
            }
        }
        Ok(checksum)
    }
}

impl Pages for FileCopy {
    fn resize(&mut self, min_page_count: u32, state: &State) -> Result<()> {
        if min_page_count < self.page_count {
            self.changed.split_off(&(min_page_count + 1));
        }
        self.stored_count = self.stored_count.min(min_page_count);
        self.page_size = state.page_size;
        self.page_count = state.page_count;
        Ok(())
    }

    fn patch(&mut self, delta: &Delta<'_>) -> Result<()> {
        self.page(delta.number).map(|page| delta.apply(page))
    }

    fn shape(&self) -> Option<(u32, u32)> {
        Some((self.page_size, self.page_count))
    }
}

impl PageStore for FileCopy {
    fn start(_: &Arc<Shared>, _: &str, file: Arc<StagedFile>, state: State) -> Result<Self> {
        let file = Arc::into_inner(file).expect("a copy that is written to is not shared");
        Ok(Self::of(file, &state))
    }

    fn pages(&mut self) -> &mut impl Pages {
        self
    }

    fn unflushed(&self) -> usize {
        self.changed.len() * self.page_size as usize
    }

    fn flush(&mut self) -> Result<()> {
        let file = self.handle.take().map_or_else(|| self.file.open(), Ok)?;
        let page_size = u64::from(self.page_size);
        for count in [self.stored_count, self.page_count] {
            if file.size()? != u64::from(count) * page_size {
                file.resize(u64::from(count) * page_size)?;
            }
        }
        self.stored_count = self.page_count;
        let changed = std::mem::take(&mut self.changed);
        let pages = changed.iter().map(|(&number, page)| (number, &page[..]));
        file.write_pages(pages)?;
        Ok(())
    }

    fn close(&mut self) {
        self.handle = None;
    }
}

impl Rebuild<FileCopy> {
    pub fn add_copy(&mut self, id: CopyId, name: &str, pages: FileCopy, state: State) {
        let name = name.to_owned();
        self.databases.insert(id, Rebuilt { name, state, pages });
    }

    /// The ids of the databases whose pages do not add up to their recorded checksums.
    pub fn find_damaged(&mut self) -> Result<Vec<CopyId>> {
        let mut damaged = Vec::new();
        for (&id, database) in &mut self.databases {
            if database.pages.checksum()? != database.state.checksum {
                damaged.push(id);
            }
        }
        Ok(damaged)
    }

    /// The SQLite file of one of the databases, as it is now.
    pub fn path_of(&mut self, id: CopyId) -> Result<PathBuf> {
        let Rebuilt { pages, .. } = self.databases.get_mut(&id).expect("the database is there");
        pages.flush().map(|()| pages.file.path())
    }

    /// Takes in the databases of a rebuild from another shard's entries, which used the same scratch shard.
    pub fn merge(&mut self, mut other: Self) -> Result<()> {
        (other.databases.values_mut()).try_for_each(|database| database.pages.flush())?;
        self.databases.append(&mut other.databases);
        Ok(())
    }

    pub fn retain(&mut self, mut is_kept: impl FnMut(CopyId, &Rebuilt<FileCopy>) -> bool) {
        self.databases.retain(|&id, database| is_kept(id, database));
    }

    /// Reads every page back to check it against its database's checksum, and makes the databases those of
    /// `scratch`, which must be new. Its log goes on after `index`, in no cluster.
    pub fn install(self, scratch: &Shard, index: LogIndex) -> Result<()> {
        let mut snapshot = scratch.state_machine().empty_snapshot();
        snapshot.position.index = index;
        for (id, mut database) in self.databases {
            database.pages.flush()?;
            let Rebuilt { name, state, pages } = database;
            let sealed = pages.file.reopen()?.seal(state.page_size)?;
            if !sealed.state.has_same_pages(&state) {
                let what = format!("the copy of database \"{name}\"");
                let problem = "its pages do not add up to the recorded checksum";
                return Err(Error::damaged(what, 0, problem));
            }
            let (file, hashes) = sealed.keep();
            snapshot.hashes.insert(file, hashes);
            let mut record = DatabaseRecord::new(id, &name, file, state);
            record.checkpointed.ownership = Ownership::Owned;
            snapshot.databases.insert(id, record);
        }
        let is_installed = scratch.state_machine().install_snapshot(&mut snapshot)?;
        assert!(is_installed, "nobody writes to a scratch shard");
        scratch.close()
    }
}
