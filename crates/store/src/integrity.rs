//! Looks after a database's base file: loads its page hashes, and records the damage that is found in it (invariant 11).

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::base_file::BaseFile;
use crate::database::Progress;
use crate::{Damage, Database, Error, Result};

pub(crate) struct Integrity<'a> {
    database: &'a Database,
}

impl<'a> Integrity<'a> {
    pub fn new(database: &'a Database) -> Self {
        Self { database }
    }

    /// Loads the page hashes of a database that has no versions yet, which may mean reading its whole file.
    pub fn load_hashes(&self) -> Result<()> {
        let Progress { file, saved, .. } = self.database.progress();
        if file.hashes.are_known() || file.hashes.are_lost() {
            return Ok(());
        }
        let handle = file
            .writer(&self.database.shared, self.database.name())?
            .handle;
        (file.hashes).load(&self.database.shared.hashes, &handle, &saved, |_| None);
        if !file.hashes.are_known() {
            self.database.request_repair();
        }
        Ok(())
    }

    /// Writes the file again if it has lost its name, locks it, and marks the pages that have been cut off it.
    pub fn inspect_file(&self) -> Result<()> {
        let Progress {
            file,
            saved,
            unsaved_from,
            ..
        } = self.database.progress();
        let writer = file
            .writer(&self.database.shared, self.database.name())
            .inspect_err(|_| {
                // A database that is queued already is retried at intervals, and needs no further request.
                if self.database.progress().file.id == file.id
                    && !self.database.shared.repairs.has(self.database.copy_id())
                {
                    self.database.request_repair();
                }
            })?;
        file.lock(&writer.handle);
        let size = writer.handle.size()?;
        if size < file.size() {
            file.set_size(size);
        }
        // While there are versions, a checkpoint may have cut the file short of `saved`, but not of any pin.
        let min_page_count = unsaved_from.map_or(saved.page_count, |_| {
            saved
                .page_count
                .min(self.database.durable_head().page_count)
        });
        let whole_pages =
            (size / u64::from(saved.page_size.max(512))).min(min_page_count.into()) as u32;
        self.mark_damaged(&file, (whole_pages..min_page_count).map(|below| below + 1));
        Ok(())
    }

    /// Inspects the file again if it `has_changed` on disk, or if another program had it locked.
    pub fn recheck_file(&self, has_changed: bool) {
        if has_changed && self.database.shared.repairs.has(self.database.copy_id()) {
            // An operator may have put a good copy in the file's place.
            self.database.request_repair();
        }
        if has_changed || self.database.durable_head().file.awaits_lock() {
            // A failure queues the database for repair.
            let _ = self.inspect_file();
        }
    }

    /// Refuses reads of these base pages until they are written again, and asks for their repair.
    pub fn mark_damaged(&self, file: &BaseFile, pages: impl IntoIterator<Item = u32>) {
        let mut is_new = false;
        for page in pages
            .into_iter()
            .filter(|&page| !file.damaged.contains(page))
        {
            file.damaged.insert(page);
            is_new = true;
        }
        if is_new {
            self.database.request_repair();
        }
    }

    /// Asks for the repair of damaged versions. Call it once they are published, so that the repair finds them.
    pub fn mark_versions_damaged(&self, file: &BaseFile) {
        file.has_damaged_versions.store(true, SeqCst);
        self.database.request_repair();
    }

    pub fn check_hashes(&self, file: &Arc<BaseFile>) -> Result<()> {
        match file.hashes.are_known() {
            true => Ok(()),
            false => Err(self.damage_error(file, None)),
        }
    }

    pub fn damage_error(&self, file: &BaseFile, page: Option<u32>) -> Error {
        Error::DamagedPages(Arc::new(Damage {
            path: file.path(&self.database.shared, self.database.name()),
            pages: page.map(|page| vec![page]),
        }))
    }
}
