//! Inspects a database's base file when it comes into use, and whenever another program may have touched it.

use crate::{Database, Result};

/// Loads the page hashes of a database that has no versions yet, which may mean reading its whole file.
pub(crate) fn load_hashes(database: &Database) -> Result<()> {
    let progress = database.progress();
    let file = &progress.file;
    if file.hashes.are_known() || file.hashes.are_lost() {
        return Ok(());
    }
    let handle = file.writer()?.handle;
    file.hashes.load(
        &database.shared.hashes,
        &handle,
        &progress.checkpointed,
        |_| None,
    );
    if !file.hashes.are_known() {
        file.request_repair();
    }
    Ok(())
}

/// Writes the file again if it has lost its name, locks it, and marks the pages that have been cut off it.
pub(crate) fn inspect_file(database: &Database) -> Result<()> {
    let progress = database.progress();
    let file = &progress.file;
    let writer = file.writer().inspect_err(|_| {
        // A database that is queued already is retried at intervals, and needs no further request.
        if !database.shared.repairs.has(database.copy_id()) {
            file.request_repair();
        }
    })?;
    writer.lock();
    let size = writer.handle.size()?;
    file.set_size(file.size().min(size));
    let mut expected = progress.checkpointed.page_count;
    if progress.uncheckpointed_from.is_some() {
        // A checkpoint may have cut the file short of the saved state, but not of the durable one.
        expected = expected.min(database.durable_view().page_count);
    }
    let page_size = u64::from(progress.checkpointed.page_size.max(512));
    let present = (size / page_size).min(expected.into()) as u32;
    file.mark_damaged((present..expected).map(|below| below + 1));
    Ok(())
}

/// Inspects the file again if it `has_changed` on disk, or if another program had it locked.
pub(crate) fn recheck_file(database: &Database, has_changed: bool) {
    if has_changed && database.shared.repairs.has(database.copy_id()) {
        // An operator may have put a good copy in the file's place.
        database.request_repair();
    }
    if has_changed || database.durable_view().file.awaits_lock() {
        // A failure queues the database for repair.
        let _ = inspect_file(database);
    }
}
