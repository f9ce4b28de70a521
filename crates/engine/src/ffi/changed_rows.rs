//! Records which rows a statement inserts, updates or deletes, by SQLite's update hook.

use std::ffi::{c_char, c_int, c_void};

use libsqlite3_sys as sqlite;

use super::optional_text;

/// Only so many rows of each table are recorded.
const MAX_ROWS: usize = 10_000;

/// The rowids by schema and table.
#[derive(Default)]
pub(crate) struct ChangedRows(Vec<(String, String, Vec<i64>)>);

impl ChangedRows {
    pub fn of(&self, schema: &str, table: &str) -> Option<&[i64]> {
        Some(&self.0[self.position(schema, table)?].2)
    }

    fn position(&self, schema: &str, table: &str) -> Option<usize> {
        (self.0.iter()).position(|entry| entry.0 == schema && entry.1.eq_ignore_ascii_case(table))
    }

    fn add(&mut self, schema: &str, table: &str, rowid: i64) {
        match self.position(schema, table) {
            Some(index) if self.0[index].2.len() < MAX_ROWS => self.0[index].2.push(rowid),
            Some(_) => {}
            None => (self.0).push((schema.to_owned(), table.to_owned(), vec![rowid])),
        }
    }

    /// # Safety
    /// `db` is open until `action` has returned.
    pub(super) unsafe fn during<T>(
        db: *mut sqlite::sqlite3,
        action: impl FnOnce() -> T,
    ) -> (T, Self) {
        let mut changed = Self::default();
        // SAFETY: the hook is removed before `changed` is used or moved.
        unsafe { sqlite::sqlite3_update_hook(db, Some(record), (&raw mut changed).cast()) };
        let output = action();
        // SAFETY: as the caller promises.
        unsafe { sqlite::sqlite3_update_hook(db, None, std::ptr::null_mut()) };
        (output, changed)
    }
}

unsafe extern "C" fn record(
    changed: *mut c_void,
    _operation: c_int,
    schema: *const c_char,
    table: *const c_char,
    rowid: i64,
) {
    // SAFETY: this is the list that `during` gave, and the names are C strings for the length of the call.
    unsafe {
        if let (Some(schema), Some(table)) = (optional_text(schema), optional_text(table)) {
            (*changed.cast::<ChangedRows>()).add(&schema, &table, rowid);
        }
    }
}
