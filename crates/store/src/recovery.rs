//! Rebuilds a shard's databases from its manifest and log, in time proportional to the log.
//!
//! The first pass finds which databases exist and which file each starts from. The second replays deltas
//! over those files, in memory: no base file is written until the next checkpoint. Damage to a base file is
//! queued for repair, and does not stop the start.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::assembler::{Target, read_changes, read_page_commits};
use crate::base_file::{BaseFile, staged_name};
use crate::database::Progress;
use crate::database_list::{DatabaseList, ObsoleteFiles};
use crate::entry::Action;
use crate::log::Log;
use crate::manifest::{DatabaseRecord, Manifest};
use crate::page_hashes::hashes_name;
use crate::redo::Redo;
use crate::replay;
use crate::shard::Shared;
use crate::{CopyId, Database, LogIndex, Result, State, Term, integrity};

/// From this size, working out a file's hashes delays the start enough to be worth a line in the log.
const SLOW_TO_HASH: u64 = 256 << 20;

/// The index after the last entry that recovery replays. A single node's entries have term 0, and count
/// once they are in the log. A cluster's may not be committed, so they are left to the applier.
pub(crate) fn replay_end(log: &Log, manifest: &Manifest) -> LogIndex {
    let mut later = manifest.needed.end.up_to(log.indexes().end);
    let first_with_term = later.find(|&index| log.term(index) != Some(Term::MIN));
    first_with_term.unwrap_or(log.indexes().end)
}

pub(crate) fn recover(shared: &Arc<Shared>, manifest: Manifest) -> Result<DatabaseList> {
    let indexes = manifest.needed.start..shared.next_to_apply.get();
    let mut staged: BTreeSet<String> = shared.staging.list()?.into_iter().collect();
    let recorded: BTreeSet<CopyId> = manifest.databases.iter().map(|one| one.id).collect();
    let (records, obsolete) = find_databases(shared, manifest, indexes.clone())?;

    let mut databases = BTreeMap::new();
    for (id, record) in records {
        let mut is_staged = staged.remove(&staged_name(record.file));
        // An empty database's file is created without a sync, and is not renamed before a manifest names it (invariant
        // 7).
        if !is_staged && !recorded.contains(&id) && record.checkpointed.page_count == 0 {
            shared.staging.create(&staged_name(record.file))?;
            is_staged = true;
        }
        let file = BaseFile::new(shared, &record, is_staged);
        databases.insert(id, Database::new(file, record.checkpointed));
    }
    replay_pages(shared, &databases, indexes)?;

    // The other staged files were being filled when the server stopped, or their entries were lost.
    for &file in &obsolete.files {
        staged.remove(&staged_name(file));
    }
    for name in staged {
        shared.staging.remove(&name)?;
    }
    inspect_files(shared, &databases, &obsolete)?;
    Ok(DatabaseList::new(databases.into_values(), obsolete))
}

fn find_databases(
    shared: &Shared,
    manifest: Manifest,
    indexes: Range<LogIndex>,
) -> Result<(BTreeMap<CopyId, DatabaseRecord>, ObsoleteFiles)> {
    let is_exact = manifest.membership.is_some();
    let by_id = manifest.databases.into_iter().map(|one| (one.id, one));
    let mut records: BTreeMap<CopyId, DatabaseRecord> = by_id.collect();
    let mut obsolete = ObsoleteFiles {
        names: manifest.dropped,
        files: Vec::new(),
    };
    if is_exact {
        return Ok((records, obsolete));
    }
    // The manifest may already reflect any of these entries, so each is harmless when repeated.
    for index in indexes.start.up_to(indexes.end) {
        read_changes(&shared.log, index, |change| {
            let id = change.database;
            match (&change.action, records.entry(id)) {
                (&Action::Create { name, file, state }, Entry::Vacant(slot)) => {
                    slot.insert(DatabaseRecord::new(id, name, file, state));
                }
                (&Action::Install { file, state, .. }, Entry::Occupied(mut record))
                    if state.commit > record.get().checkpointed.commit =>
                {
                    let record = record.get_mut();
                    obsolete.files.push(record.file);
                    record.file = file;
                    record.checkpointed = state;
                }
                (Action::Drop, Entry::Occupied(record)) => {
                    let record = record.remove();
                    obsolete.files.push(record.file);
                    obsolete.names.push(record.name);
                }
                _ => {}
            }
            Ok(())
        })?;
    }
    Ok((records, obsolete))
}

fn replay_pages(
    shared: &Shared,
    databases: &BTreeMap<CopyId, Arc<Database>>,
    indexes: Range<LogIndex>,
) -> Result<()> {
    let mut replays: BTreeMap<CopyId, (Redo, State, LogIndex)> = BTreeMap::new();
    let target_of = |id| Some(Target::At(databases.get(&id)?.commit_number()));
    read_page_commits(&shared.log, indexes, target_of, |index, id, fragment| {
        let database = &databases[&id];
        let (pages, state, _) = match replays.entry(id) {
            Entry::Occupied(replay) => replay.into_mut(),
            Entry::Vacant(place) => place.insert((
                Redo::start(database.reader_for_replay()?)?,
                database.state(),
                index,
            )),
        };
        replay::apply(pages, state, fragment)
    })?;
    for (mut redo, state, first_index) in replays.into_values() {
        redo.finish();
        let database = redo.database().clone();
        let file = database.progress().file;
        let logged = |page| redo.write_set.expected_hash(page);
        file.hashes
            .load(&shared.hashes, &file.open()?, &state, logged);
        let has_damage = redo.first_damaged.is_some();
        let publisher = database.publisher();
        publisher.restore(redo.write_set, state, first_index)?;
        if has_damage {
            file.mark_versions_damaged();
        } else if !file.hashes.are_known() {
            file.request_repair();
        }
    }
    Ok(())
}

/// Logs what a start found in the log, unless the last stop left nothing there.
pub(crate) fn report(
    shared: &Shared,
    database_list: &DatabaseList,
    replayed: Range<LogIndex>,
    duration: Duration,
) {
    let log_end = shared.log.indexes().end;
    if replayed.start < log_end {
        tracing::info!(
            shard = shared.number,
            replayed_entries = replayed.end - replayed.start,
            databases = database_list.count_unsaved(),
            unapplied_entries = log_end.ahead_of(replayed.end),
            duration_ms = duration.as_millis() as u64,
            "recovered from the log"
        );
    }
}

/// Locks each base file, and computes the page hashes of those that have no file of them, as in a folder of
/// format version 1. A fault here is one database's alone.
fn inspect_files(
    shared: &Shared,
    databases: &BTreeMap<CopyId, Arc<Database>>,
    obsolete: &ObsoleteFiles,
) -> Result<()> {
    let mut unused = BTreeSet::from_iter(shared.hashes.list()?);
    for database in databases.values() {
        let Progress {
            file, checkpointed, ..
        } = database.progress();
        let mut inspected = integrity::inspect_file(database);
        if !unused.remove(&hashes_name(file.id)) && checkpointed.page_count > 0 {
            if checkpointed.file_size() >= SLOW_TO_HASH {
                tracing::info!(
                    "reading database \"{}\" whole, for the hashes of its pages",
                    database.name()
                );
            }
            inspected = inspected.and_then(|()| integrity::load_hashes(database));
        }
        if let Err(error) = inspected {
            tracing::error!("database \"{}\" cannot be served: {error}", database.name());
        }
    }
    for &file in &obsolete.files {
        unused.remove(&hashes_name(file));
    }
    unused
        .iter()
        .try_for_each(|name| shared.hashes.remove(name))
}
