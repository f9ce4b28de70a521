//! Rebuilds a shard's databases from its manifest and log, in time proportional to the log.
//!
//! The first pass finds which databases exist and which file each starts from. The second replays deltas
//! over those files, in memory: no base file is written until the next checkpoint.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashMap;

use crate::base_file::{BaseFile, staged_name};
use crate::catalog::{Catalog, Leftovers};
use crate::entry::Action;
use crate::manifest::{Listing, Manifest};
use crate::replay::{self, Pages};
use crate::shard::Shared;
use crate::state::{page_hash, page_offset};
use crate::{Database, Draft, Handle, Reader, Result, State};

pub(crate) fn recover(shared: &Arc<Shared>, manifest: Manifest) -> Result<Catalog> {
    let indexes = manifest.needed.start..shared.log.lock().indexes().end;
    let mut staged: BTreeSet<String> = shared.staging.list()?.into_iter().collect();
    let recorded: BTreeSet<u64> = manifest.databases.iter().map(|one| one.id).collect();
    let (listings, leftovers) = find_databases(shared, manifest, indexes.clone())?;

    let mut databases = BTreeMap::new();
    for (id, listing) in listings {
        let mut is_staged = staged.remove(&staged_name(listing.file));
        // It was created empty, without a sync, and cannot have moved (invariant 7).
        if !is_staged && !recorded.contains(&id) && listing.saved.page_count == 0 {
            shared.staging.create(&staged_name(listing.file))?;
            is_staged = true;
        }
        let file = BaseFile::new(listing.file, is_staged, listing.saved.file_size());
        let database = Database::new(shared, id, &listing.name, file, listing.saved);
        databases.insert(id, database);
    }
    replay_pages(shared, &databases, indexes)?;

    // The rest were being filled when the server stopped, or their entries were lost.
    for &file in &leftovers.files {
        staged.remove(&staged_name(file));
    }
    for name in staged {
        shared.staging.remove(&name)?;
    }
    Ok(Catalog::new(databases.into_values(), leftovers))
}

fn find_databases(
    shared: &Shared,
    manifest: Manifest,
    indexes: Range<u64>,
) -> Result<(BTreeMap<u64, Listing>, Leftovers)> {
    let by_id = manifest.databases.into_iter().map(|one| (one.id, one));
    let mut listings: BTreeMap<u64, Listing> = by_id.collect();
    let mut leftovers = Leftovers {
        names: manifest.dropped,
        files: Vec::new(),
    };
    // The manifest may already reflect any of these entries, so each is harmless when repeated.
    for index in indexes {
        replay::read_entry(&shared.log, index, |change| {
            let id = change.database;
            match (&change.action, listings.entry(id)) {
                (&Action::Create { name, file, state }, Entry::Vacant(place)) => {
                    let (name, saved) = (name.to_owned(), state);
                    place.insert(Listing {
                        id,
                        name,
                        file,
                        saved,
                    });
                }
                (&Action::Install { file, state, .. }, Entry::Occupied(mut listing))
                    if state.commit > listing.get().saved.commit =>
                {
                    let listing = listing.get_mut();
                    leftovers.files.push(listing.file);
                    (listing.file, listing.saved) = (file, state);
                }
                (Action::Drop, Entry::Occupied(listing)) => {
                    let listing = listing.remove();
                    leftovers.files.push(listing.file);
                    leftovers.names.push(listing.name);
                }
                _ => {}
            }
            Ok(())
        })?;
    }
    Ok((listings, leftovers))
}

fn replay_pages(
    shared: &Shared,
    databases: &BTreeMap<u64, Arc<Database>>,
    indexes: Range<u64>,
) -> Result<()> {
    let mut replays: BTreeMap<u64, (Replay, State)> = BTreeMap::new();
    replay::read_whole_commits(&shared.log, indexes, |index, change| {
        let (Action::Pages(part), Some(database)) =
            (&change.action, databases.get(&change.database))
        else {
            return Ok(());
        };
        let saved = database.state();
        if part.state.commit <= saved.commit {
            return Ok(());
        }
        let (pages, state) = match replays.entry(change.database) {
            Entry::Occupied(replay) => replay.into_mut(),
            Entry::Vacant(place) => place.insert((Replay::start(database, index)?, saved)),
        };
        replay::apply(pages, state, part)
    })?;
    let mut replays = replays.into_values();
    replays.try_for_each(|(replay, state)| replay.finish(state))
}

/// All of one database's unsaved commits, gathered in one draft.
struct Replay {
    base: Reader,
    draft: Draft,
    hashes: HashMap<u32, u64>,
    first_index: u64,
}

impl Replay {
    fn start(database: &Arc<Database>, first_index: u64) -> Result<Self> {
        let mut base = database.reader_for_replay()?;
        base.pin()?;
        Ok(Self {
            draft: Draft::new(&base, u64::MAX),
            base,
            hashes: HashMap::new(),
            first_index,
        })
    }

    fn finish(self, state: State) -> Result<()> {
        let database = self.base.database();
        let file = &self.base.head().file;
        let open = || -> Result<Handle> { file.open(&database.shared, database.name()) };
        if file.size() < u64::from(self.draft.lowest()) * u64::from(state.page_size) {
            return Err(open()?.damaged(file.size(), "it ends too early"));
        }
        let is_wrong = |&(&number, &hash): &(&u32, &u64)| {
            page_hash(number, self.draft.page(&self.base, number)) != hash
        };
        if let Some((&number, _)) = self.hashes.iter().filter(is_wrong).min() {
            let problem = format!("page {number} does not match its hash in the log");
            return Err(open()?.damaged(page_offset(number, state.page_size), problem));
        }
        database.restore(self.draft, state, self.first_index)
    }
}

impl Pages for Replay {
    fn resize(&mut self, lowest: u32, state: &State) -> Result<()> {
        if lowest < self.draft.page_count() {
            self.hashes.retain(|&number, _| number <= lowest);
        }
        self.draft.resize(lowest);
        if lowest == 0 && state.page_count > 0 {
            self.draft.set_page_size(state.page_size);
        }
        self.draft.resize(state.page_count);
        Ok(())
    }

    fn read(&self, number: u32, page: &mut [u8]) -> Result<()> {
        page.copy_from_slice(self.draft.page(&self.base, number));
        Ok(())
    }

    fn write(&mut self, number: u32, page: &[u8], hash: u64) -> Result<()> {
        self.hashes.insert(number, hash);
        self.draft.write(number, page)
    }
}
