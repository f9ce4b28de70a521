//! Moves page versions into the base files, so that their memory and the log can be reused.
//!
//! 1. Pin each database's durable commit as its target, and wait until no reader is on an older one.
//! 2. Sync a manifest which says that the log reaches the targets.
//! 3. Write the pages with `pwrite`, and sync them. Only then do their versions go.
//! 4. Sync the pages' hashes, and a manifest with the new states.
//! 5. Rename and remove files, and purge the log, as that manifest allows.
//!
//! After a failure at any step the versions and the log are still there, and the next checkpoint writes
//! every page again (invariant 8).

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::base_file::{FileWriter, database_file_name, staged_name};
use crate::database::Progress;
use crate::database_list::DatabaseList;
use crate::manifest::Manifest;
use crate::page_hashes::hashes_name;
use crate::shard::Shared;
use crate::{CommitNumber, CopyId, Database, LogIndex, Reader, Result};

/// Syncing this often frees memory as the checkpoint goes, and keeps the log's syncs from queueing
/// behind one huge one.
const SYNC_EVERY: usize = 8 << 20;
/// A database with damaged versions is not saved until the log has grown by this many checkpoints' worth.
/// Their deltas are of use for as long as a good copy of the base file may turn up.
const DAMAGE_HOLDS_LOG: u64 = 4;

pub(crate) struct Checkpointer {
    shared: Arc<Shared>,
    database_list: Arc<DatabaseList>,
    /// A target that an older reader blocks is kept, so that it is reached even if new readers keep arriving.
    targets: BTreeMap<CopyId, Target>,
    /// How many bytes had been written to the log when damaged versions first kept each database from being saved.
    damaged_since: BTreeMap<CopyId, u64>,
}

struct Target {
    reader: Reader,
    progress: Progress,
}

impl Target {
    fn pin(database: &Arc<Database>) -> Option<Self> {
        database.progress().uncheckpointed_from?;
        let mut reader = database.background_reader();
        let progress = database.with_progress(|progress| {
            progress.uncheckpointed_from?;
            reader.pin().ok().map(|()| progress.clone())
        })?;
        Some(Self { reader, progress })
    }

    /// Whether no reader is on an older commit, whose pages the checkpoint would overwrite (invariant 6).
    fn is_ready(&self) -> bool {
        let pins = self.reader.database().pins.scan();
        !pins.any_between(CommitNumber::MIN, self.reader.commit_number())
    }

    /// Whether the database still exists, with the same base file.
    fn is_current(&self) -> bool {
        let view = self.reader.database().durable_view();
        !view.is_dropped && view.file.id == self.progress.file.id
    }
}

impl Checkpointer {
    pub fn new(shared: Arc<Shared>, database_list: Arc<DatabaseList>) -> Self {
        Self {
            shared,
            database_list,
            targets: BTreeMap::new(),
            damaged_since: BTreeMap::new(),
        }
    }

    pub fn is_blocked(&self) -> bool {
        !self.targets.is_empty()
    }

    pub fn forget_targets(&mut self) {
        self.targets.clear();
    }

    pub fn has_ready_target(&self) -> bool {
        let can_move = |target: &Target| target.is_ready() || !target.is_current();
        self.targets.values().any(can_move)
    }

    pub fn pick_targets(&mut self) {
        self.targets.retain(|_, target| target.is_current());
        for database in self.database_list.all() {
            if !self.targets.contains_key(&database.copy_id())
                && !self.waits_for_repair(&database)
                && let Some(target) = Target::pin(&database)
            {
                self.targets.insert(database.copy_id(), target);
            }
        }
    }

    fn waits_for_repair(&mut self, database: &Database) -> bool {
        if !database.durable_view().file.has_damaged_versions() {
            self.damaged_since.remove(&database.copy_id());
            return false;
        }
        let options = &self.shared.options;
        let written = self.shared.log.written();
        let id = database.copy_id();
        let since = *self.damaged_since.entry(id).or_insert(written);
        written - since < DAMAGE_HOLDS_LOG.saturating_mul(options.checkpoint_log_size)
    }

    /// Writes the targets that are ready, or all of them if the readers no longer matter.
    pub fn save_targets(&mut self, ignore_readers: bool) -> Result<()> {
        self.targets.retain(|_, target| target.is_current());
        let ready = (self.targets).extract_if(.., |_, target| ignore_readers || target.is_ready());
        let ready: Vec<Target> = ready.map(|(_, target)| target).collect();
        if !ready.is_empty() {
            self.write_manifest()?;
        }
        // One database's failure must not keep the others from freeing their memory.
        let checkpointed: Vec<_> = ready.into_iter().map(|target| self.save(target)).collect();
        let recorded = self.write_manifest();
        checkpointed.into_iter().chain([recorded]).collect()
    }

    fn save(&self, mut target: Target) -> Result<()> {
        // Only the checkpointer renames files, so a base file that is current now keeps its name throughout.
        if !target.is_current() {
            return Ok(());
        }
        let database = target.reader.database().clone();
        let Progress { file, durable, .. } = target.progress.clone();
        let pinned = target.reader.commit_number();
        assert_eq!(pinned, durable.commit, "invariant 6: the target is durable");
        let writer = file.writer()?;
        if file.size() > durable.file_size() {
            file.set_size(durable.file_size());
        }
        if writer.handle.size()? > durable.file_size() {
            writer.handle.resize(durable.file_size())?;
        }
        drop(writer);

        let table = target.reader.view().table.clone();
        let pages = table.resident();
        for pages in pages.chunks(SYNC_EVERY / durable.page_size.max(512) as usize) {
            // The file is opened anew for each slice, so that a repair need not wait for the whole checkpoint.
            let writer = file.writer()?;
            write_versions(&writer, &target.reader, pages)?;
            table.remove_saved(pages, durable.commit);
            drop(writer);
            target.reader.renew();
            table.collect();
        }
        // The size is set again, in case an earlier attempt changed it and then failed to sync (invariant 8).
        let writer = file.writer()?;
        writer.handle.resize(durable.file_size())?;
        writer.handle.sync()?;
        drop(writer);
        table.forget_saved();

        database.with_progress(|progress| {
            if progress.file.id == file.id {
                let next_index = target.progress.durable_index + 1;
                let uncheckpointed_from = progress
                    .uncheckpointed_from
                    .map(|from| from.max(next_index));
                progress.uncheckpointed_from =
                    uncheckpointed_from.filter(|_| progress.durable != durable);
                progress.checkpointed = durable;
            }
        });
        Ok(())
    }

    /// Syncs a manifest of the present state, and then renames, removes and purges what that allows (invariant 7).
    pub fn write_manifest(&self) -> Result<()> {
        let shared = &self.shared;
        shared.applying.lock().check_may_write_manifest()?;
        let hashes_saved = self.save_hashes();
        let applying = shared.applying.lock();
        applying.check_may_write_manifest()?;
        // This is read first, so that whatever is published after the databases are listed lies beyond it.
        let mut replay_from = shared.unpublished_from.get();
        let (databases, obsolete) = self.database_list.with_obsolete_files();
        let progress: Vec<Progress> = databases.iter().map(|d| d.progress()).collect();
        let mut records = Vec::new();
        for progress in &progress {
            replay_from = replay_from.min(progress.uncheckpointed_from.unwrap_or(LogIndex::MAX));
            records.push(progress.file.record(progress.checkpointed));
        }
        let mut dropped = obsolete.names.clone();
        let is_reused = |name: &str| databases.binary_search_by_key(&name, |d| d.name()).is_ok();
        dropped.retain(|name| !is_reused(name));
        let manifest = Manifest {
            needed: replay_from..shared.next_to_apply.get(),
            databases: records,
            dropped,
            kept_from: shared.log.kept_from(replay_from),
            membership: applying.membership.clone(),
            log_reset: None,
        };
        drop(applying);
        // The file of an empty database has not been synced yet.
        if progress.iter().any(|one| one.file.is_staged()) {
            shared.staging.sync()?;
        }
        assert!(
            manifest.needed.start <= manifest.needed.end,
            "invariant 7: recovery can replay what it needs"
        );
        manifest.write(&shared.folder)?;

        for name in &manifest.dropped {
            shared.databases.remove(&database_file_name(name))?;
        }
        for &file in &obsolete.files {
            shared.staging.remove(&staged_name(file))?;
            shared.hashes.remove(&hashes_name(file))?;
        }
        for progress in &progress {
            progress.file.move_out_of_staging()?;
        }
        shared.databases.sync()?;
        shared.staging.sync()?;
        self.database_list.forget(&obsolete);

        shared.log.purge(manifest.kept_from)?;
        hashes_saved
    }

    /// Page hashes can be computed again, so the caller must not let a failure here keep the log from being purged.
    fn save_hashes(&self) -> Result<()> {
        let folder = &self.shared.hashes;
        let databases = self.database_list.all();
        let files = databases.iter().map(|database| database.progress().file);
        let unsaved = files.filter(|file| file.hashes.has_unsaved());
        let checkpointed = Vec::from_iter(unsaved.map(|file| file.hashes.save(folder)));
        let synced = (!checkpointed.is_empty()).then(|| folder.sync());
        checkpointed.into_iter().chain(synced).collect()
    }
}

/// Writes and syncs those of `pages` that have a version at the reader's commit, and records their hashes.
fn write_versions(writer: &FileWriter<'_>, reader: &Reader, pages: &[u32]) -> Result<()> {
    let view = reader.view();
    let mut pages = pages.to_vec();
    pages.retain(|&page| page <= view.page_count && reader.has_version(page));
    // Damage is listed before the write. If a repair replaces a version meanwhile, its page is merely checked again.
    let mut damaged = pages.clone();
    damaged.retain(|&page| reader.is_damaged_version(page));
    let contents = |&page| (page, reader.unchecked_page_in(view, page));
    writer.write_pages(pages.iter().map(contents))?;
    let hashes = pages.iter().map(|&page| (page, reader.hash_in(view, page)));
    view.file.hashes.set(hashes);
    if pages.iter().any(|&page| view.file.is_damaged(page)) {
        writer.mark_good(&pages)?;
    }
    view.file.mark_damaged(damaged);
    Ok(())
}
