//! Rebuilds a shard's databases from its manifest and log, in time proportional to the log.
//!
//! The first pass finds which databases exist and which file each starts from. The second replays deltas
//! over those files, in memory: no base file is written until the next checkpoint. Damage to a base file is
//! listed for repair, and does not stop the start.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use crate::base_file::{BaseFile, staged_name};
use crate::catalog::{Catalog, Leftovers};
use crate::database::Progress;
use crate::entry::Action;
use crate::log::Log;
use crate::manifest::{Listing, Manifest};
use crate::page_hashes::hashes_name;
use crate::redo::{Redo, Redone};
use crate::replay;
use crate::shard::Shared;
use crate::{CopyId, Database, LogIndex, Result, Sequential, State, Term};

/// From this size, working out a file's hashes delays the start enough to be worth a line in the log.
const SLOW_TO_HASH: u64 = 256 << 20;

/// The index after the last entry that recovery replays. A single node's entries have term 0, and count
/// once they are in the log. A cluster's may not be committed, so they are left to the applier.
pub(crate) fn replay_end(log: &Log, manifest: &Manifest) -> LogIndex {
    let mut later = manifest.needed.end.up_to(log.indexes().end);
    let first_with_term = later.find(|&index| log.term(index) != Some(Term::MIN));
    first_with_term.unwrap_or(log.indexes().end)
}

pub(crate) fn recover(shared: &Arc<Shared>, manifest: Manifest) -> Result<Catalog> {
    let indexes = manifest.needed.start..shared.log_end.get();
    let mut staged: BTreeSet<String> = shared.staging.list()?.into_iter().collect();
    let recorded: BTreeSet<CopyId> = manifest.databases.iter().map(|one| one.id).collect();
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
    inspect_files(shared, &databases, &leftovers)?;
    Ok(Catalog::new(databases.into_values(), leftovers))
}

fn find_databases(
    shared: &Shared,
    manifest: Manifest,
    indexes: Range<LogIndex>,
) -> Result<(BTreeMap<CopyId, Listing>, Leftovers)> {
    let is_exact = manifest.membership.is_some();
    let by_id = manifest.databases.into_iter().map(|one| (one.id, one));
    let mut listings: BTreeMap<CopyId, Listing> = by_id.collect();
    let mut leftovers = Leftovers {
        names: manifest.dropped,
        files: Vec::new(),
    };
    if is_exact {
        return Ok((listings, leftovers));
    }
    // The manifest may already reflect any of these entries, so each is harmless when repeated.
    for index in indexes.start.up_to(indexes.end) {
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
    databases: &BTreeMap<CopyId, Arc<Database>>,
    indexes: Range<LogIndex>,
) -> Result<()> {
    let mut replays: BTreeMap<CopyId, (Redo, State, LogIndex)> = BTreeMap::new();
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
        let (pages, state, _) = match replays.entry(change.database) {
            Entry::Occupied(replay) => replay.into_mut(),
            Entry::Vacant(place) => {
                place.insert((Redo::start(database.reader_for_replay()?)?, saved, index))
            }
        };
        replay::apply(pages, state, part)
    })?;
    for (redo, state, first_index) in replays.into_values() {
        let Redone {
            write_set,
            reader,
            damaged,
        } = redo.finish();
        let database = reader.database();
        let file = database.progress().file;
        let handle = file.open(shared, database.name())?;
        (file.hashes).load(&shared.hashes, &handle, &state, |page| {
            write_set.expected_hash(page)
        });
        database.restore(write_set, state, first_index)?;
        if damaged.is_some() {
            database.list_damaged_versions(&file);
        } else if !file.hashes.are_known() {
            database.ask_for_repair();
        }
    }
    Ok(())
}

/// Locks each base file, and works out the page hashes of those that have no file of them, as in a folder of
/// format version 1. A fault here is one database's alone.
fn inspect_files(
    shared: &Shared,
    databases: &BTreeMap<CopyId, Arc<Database>>,
    leftovers: &Leftovers,
) -> Result<()> {
    let mut unused = BTreeSet::from_iter(shared.hashes.list()?);
    for database in databases.values() {
        let Progress { file, saved, .. } = database.progress();
        let mut inspected = database.inspect_file();
        if !unused.remove(&hashes_name(file.id)) && saved.page_count > 0 {
            if saved.file_size() >= SLOW_TO_HASH {
                tracing::info!(
                    "reading database \"{}\" whole, for the hashes of its pages",
                    database.name()
                );
            }
            inspected = inspected.and_then(|()| database.load_hashes());
        }
        if let Err(error) = inspected {
            tracing::error!("database \"{}\" cannot be served: {error}", database.name());
        }
    }
    for &file in &leftovers.files {
        unused.remove(&hashes_name(file));
    }
    unused
        .iter()
        .try_for_each(|name| shared.hashes.remove(name))
}
