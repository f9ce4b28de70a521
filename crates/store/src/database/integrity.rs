//! The base file's side: loading its hashes, and listing what is found wrong with it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::{Database, Progress};
use crate::base_file::BaseFile;
use crate::{Damage, Error, Receipt, Result};

impl Database {
    /// Succeeds when the attempt at repair that is due or under way has ended, however it went. `None` too
    /// if nobody repairs this shard.
    pub fn repair_attempt(&self) -> Option<Receipt> {
        self.shared.damage.attempt(self.id)
    }

    /// The same, and asks for an attempt now.
    pub fn ask_for_repair(&self) -> Receipt {
        match self.is_dropped() {
            true => Receipt::settled(Ok(())),
            false => self.shared.damage.add(self.id, &self.name),
        }
    }

    /// For a database that has no versions, or whose hashes are loaded. It may read the whole file.
    pub(crate) fn load_hashes(&self) -> Result<()> {
        let Progress { file, saved, .. } = self.progress();
        if file.hashes.are_known() || file.hashes.are_lost() {
            return Ok(());
        }
        let handle = file.writer(&self.shared, &self.name)?.handle;
        (file.hashes).load(&self.shared.hashes, &handle, &saved, |_| None);
        if !file.hashes.are_known() {
            self.ask_for_repair();
        }
        Ok(())
    }

    /// Writes the file again if it has lost its name, locks it, and lists the pages that have been cut off it.
    pub(crate) fn inspect_file(&self) -> Result<()> {
        let Progress {
            file,
            saved,
            unsaved_from,
            ..
        } = self.progress();
        let writer = file.writer(&self.shared, &self.name).inspect_err(|_| {
            // Once it is listed, attempts come by themselves, with pauses.
            if self.progress().file.id == file.id && !self.shared.damage.has(self.id) {
                self.ask_for_repair();
            }
        })?;
        file.lock(&writer.handle);
        let size = writer.handle.size()?;
        if size < file.size() {
            file.set_size(size);
        }
        // While there are versions, a checkpoint may have shortened it. Those pages are past every pin's end.
        let lowest = unsaved_from.map_or(saved.page_count, |_| {
            saved.page_count.min(self.durable_head().page_count)
        });
        let whole_pages = (size / u64::from(saved.page_size.max(512))).min(lowest.into()) as u32;
        self.list_damaged(&file, (whole_pages..lowest).map(|below| below + 1));
        Ok(())
    }

    /// Call it now and then. `has_changed` says whether the file has been written to, removed or replaced.
    pub(crate) fn look_after_file(&self, has_changed: bool) {
        if has_changed && self.shared.damage.has(self.id) {
            // Someone may have put a good copy there.
            self.ask_for_repair();
        }
        if has_changed || self.durable_head().file.awaits_lock() {
            // A failure lists the database for repair.
            let _ = self.inspect_file();
        }
    }

    /// Reads of these base pages are refused until they are written again.
    pub(crate) fn list_damaged(&self, file: &BaseFile, pages: impl IntoIterator<Item = u32>) {
        let mut is_news = false;
        for page in pages
            .into_iter()
            .filter(|&page| !file.damaged.contains(page))
        {
            file.damaged.insert(page);
            is_news = true;
        }
        if is_news {
            self.ask_for_repair();
        }
    }

    /// Call it once the versions can be seen.
    pub(crate) fn list_damaged_versions(&self, file: &BaseFile) {
        file.has_damaged_versions.store(true, SeqCst);
        self.ask_for_repair();
    }

    pub(crate) fn check_hashes(&self, file: &Arc<BaseFile>) -> Result<()> {
        match file.hashes.are_known() {
            true => Ok(()),
            false => Err(self.damage_error(file, None)),
        }
    }

    pub(crate) fn damage_error(&self, file: &BaseFile, page: Option<u32>) -> Error {
        Error::DamagedPages(Arc::new(Damage {
            path: file.path(&self.shared, &self.name),
            pages: page.map(|page| vec![page]),
        }))
    }
}
