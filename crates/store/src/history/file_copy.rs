//! A rebuild that writes to the copies themselves, and ends as a single node's shard.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::Path;
use std::sync::Arc;

use super::rebuild::{Keep, Rebuild, Rebuilt, Replica};
use crate::entry::Part;
use crate::manifest::Listing;
use crate::replay::{self, Applied};
use crate::shard::Shared;
use crate::state::page_offset;
use crate::{Custody, Error, Result, Shard, StagedFile, State};

pub struct FileCopy {
    file: Arc<StagedFile>,
    page_size: u32,
    /// How many of the file's pages count. The rest are zero, unless they are in `changed`.
    stored_count: u32,
    page_count: u32,
    changed: BTreeMap<u32, Box<[u8]>>,
}

impl Replica for FileCopy {}

impl FileCopy {
    fn page(&mut self, number: u32) -> Result<&mut [u8]> {
        Ok(match self.changed.entry(number) {
            Entry::Occupied(page) => page.into_mut(),
            Entry::Vacant(place) => {
                let mut page = vec![0; self.page_size as usize];
                if number <= self.stored_count {
                    (self.file.file()).read_at(&mut page, page_offset(number, self.page_size))?;
                }
                place.insert(page.into())
            }
        })
    }
}

impl Keep for FileCopy {
    fn start(_: &Arc<Shared>, _: &str, file: Arc<StagedFile>, state: State) -> Result<Self> {
        Ok(Self {
            file,
            page_size: state.page_size,
            stored_count: state.page_count,
            page_count: state.page_count,
            changed: BTreeMap::new(),
        })
    }

    /// Patches pages in place, where [`replay::apply`] would copy each one out and back.
    fn apply(&mut self, state: &mut State, part: &Part<'_>) -> Applied {
        replay::check_follows(state, (self.page_size, self.page_count), part)?;
        if part.sequence == 0 {
            if part.lowest < self.page_count {
                self.changed.split_off(&(part.lowest + 1));
            }
            self.stored_count = self.stored_count.min(part.lowest);
            (self.page_size, self.page_count) = (part.state.page_size, part.state.page_count);
        }
        let mut deltas = part.deltas;
        while !deltas.is_empty() {
            let delta = replay::next_delta(&mut deltas, &part.state)?;
            delta.apply(self.page(delta.number)?);
        }
        if part.is_last {
            *state = part.state;
        }
        Ok(())
    }

    fn unflushed(&self) -> usize {
        self.changed.len() * self.page_size as usize
    }

    fn flush(&mut self) -> Result<()> {
        let (file, page_size) = (self.file.file(), u64::from(self.page_size));
        for count in [self.stored_count, self.page_count] {
            if file.size()? != u64::from(count) * page_size {
                file.resize(u64::from(count) * page_size)?;
            }
        }
        self.stored_count = self.page_count;
        let changed = std::mem::take(&mut self.changed);
        let pages = changed.iter().map(|(&number, page)| (number, &page[..]));
        file.write_pages(pages, &mut Vec::new()).map(drop)
    }
}

impl Rebuild<FileCopy> {
    /// The SQLite file of one of the databases, as it is now.
    pub fn path_of(&mut self, id: u64) -> Result<&Path> {
        let pages = &mut self
            .databases
            .get_mut(&id)
            .expect("it is one of them")
            .pages;
        pages.flush().map(|()| pages.file.path())
    }

    /// Takes in the databases of a rebuild from another shard's entries, which used the same scratch shard.
    pub fn merge(&mut self, mut other: Self) -> Result<()> {
        (other.databases.values_mut()).try_for_each(|database| database.pages.flush())?;
        self.databases.append(&mut other.databases);
        Ok(())
    }

    pub fn retain(&mut self, mut is_kept: impl FnMut(u64, &Rebuilt<FileCopy>) -> bool) {
        self.databases.retain(|&id, database| is_kept(id, database));
    }

    /// Reads every page back to check it against its database's checksum, and makes the databases those of
    /// `scratch`, which must be new. Its log goes on after `index`, in no cluster.
    pub fn install(self, scratch: &Shard, index: u64) -> Result<()> {
        let mut snapshot = scratch.empty_snapshot();
        snapshot.position.index = index;
        for (id, database) in self.databases {
            let Rebuilt {
                name,
                state,
                mut pages,
            } = database;
            pages.flush()?;
            let file =
                Arc::into_inner(pages.file).expect("a copy that is written to is not shared");
            let sealed = file.seal(state.page_size)?;
            if (sealed.state.page_count, sealed.state.checksum)
                != (state.page_count, state.checksum)
            {
                return Err(Error::Damaged {
                    path: format!("the copy of database \"{name}\"").into(),
                    offset: 0,
                    problem: "its pages do not add up to the recorded checksum".to_owned(),
                });
            }
            let (file, saved) = (
                sealed.keep(),
                State {
                    custody: Custody::Owned,
                    ..state
                },
            );
            snapshot.databases.insert(
                id,
                Listing {
                    id,
                    name,
                    file,
                    saved,
                },
            );
        }
        assert!(
            scratch.install_snapshot(&mut snapshot)?,
            "nobody writes to it"
        );
        scratch.close()
    }
}
