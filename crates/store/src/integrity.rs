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

    /// For a database that has no versions, or whose hashes are loaded. It may read the whole file.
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

    /// Writes the file again if it has lost its name, locks it, and lists the pages that have been cut off it.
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
                // Once it is listed, attempts come by themselves, with pauses.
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
        // While there are versions, a checkpoint may have shortened it. Those pages are past every pin's end.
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

    /// Call it now and then. `has_changed` says whether the file has been written to, removed or replaced.
    pub fn recheck_file(&self, has_changed: bool) {
        if has_changed && self.database.shared.repairs.has(self.database.copy_id()) {
            // Someone may have put a good copy there.
            self.database.request_repair();
        }
        if has_changed || self.database.durable_head().file.awaits_lock() {
            // A failure lists the database for repair.
            let _ = self.inspect_file();
        }
    }

    /// Reads of these base pages are refused until they are written again.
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

    /// Call it once the versions can be seen.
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
