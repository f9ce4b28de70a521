//! The main database file: each method passes on to the connection's view.

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use libsqlite3_sys::{self as sqlite, sqlite3_file};

use super::Context;
use super::vfs::{INERT_METHODS, read_code};
use crate::Result;

#[repr(C)]
pub(super) struct DatabaseFile {
    base: sqlite3_file,
    context: *mut Context,
}

static METHODS: sqlite::sqlite3_io_methods = sqlite::sqlite3_io_methods {
    iVersion: 3,
    xClose: Some(close),
    xRead: Some(read),
    xWrite: Some(write),
    xTruncate: Some(truncate),
    xFileSize: Some(file_size),
    xLock: Some(lock),
    xFileControl: Some(file_control),
    xFetch: Some(fetch),
    xUnfetch: Some(unfetch),
    ..INERT_METHODS
};

impl DatabaseFile {
    pub fn new(context: *mut Context) -> Self {
        let base = sqlite3_file { pMethods: &METHODS };
        Self { base, context }
    }
}

/// # Safety
/// `file` is a [`DatabaseFile`], and SQLite is being called through its connection's handle, which keeps
/// no other reference to the context meanwhile.
unsafe fn context<'a>(file: *mut sqlite3_file) -> &'a mut Context {
    // SAFETY: as the caller promises.
    unsafe { &mut *(*file.cast::<DatabaseFile>()).context }
}

/// The result code of a write to the database or to a file that its transaction depends on.
pub(super) fn write_code(context: &mut Context, outcome: Result<()>) -> c_int {
    outcome.map_or_else(
        |error| {
            context.view.forbid_commit();
            context.fail(error, sqlite::SQLITE_IOERR_WRITE)
        },
        |()| sqlite::SQLITE_OK,
    )
}

unsafe extern "C" fn close(_: *mut sqlite3_file) -> c_int {
    sqlite::SQLITE_OK
}

unsafe extern "C" fn read(
    file: *mut sqlite3_file,
    buffer: *mut c_void,
    length: c_int,
    offset: i64,
) -> c_int {
    // SAFETY: SQLite passes its file and a buffer of that length.
    let (context, buffer) = unsafe {
        let buffer = slice::from_raw_parts_mut(buffer.cast(), length as usize);
        (context(file), buffer)
    };
    context.view.record_read(offset as u64);
    match context.view.read(buffer, offset as u64) {
        Ok(()) => read_code(offset as u64 + length as u64, context.view.size()),
        Err(error) => {
            context.view.forbid_commit_of_writes();
            context.fail(error, sqlite::SQLITE_IOERR_READ)
        }
    }
}

unsafe extern "C" fn write(
    file: *mut sqlite3_file,
    bytes: *const c_void,
    length: c_int,
    offset: i64,
) -> c_int {
    // SAFETY: SQLite passes its file and that many bytes.
    let (context, bytes) = unsafe {
        let bytes = slice::from_raw_parts(bytes.cast(), length as usize);
        (context(file), bytes)
    };
    let outcome = context.view.write(bytes, offset as u64);
    write_code(context, outcome)
}

unsafe extern "C" fn truncate(file: *mut sqlite3_file, size: i64) -> c_int {
    // SAFETY: SQLite passes its file.
    unsafe { context(file) }.view.truncate(size as u64);
    sqlite::SQLITE_OK
}

unsafe extern "C" fn file_size(file: *mut sqlite3_file, size: *mut i64) -> c_int {
    // SAFETY: SQLite passes its file and a place for the answer.
    unsafe { *size = context(file).view.size() as i64 };
    sqlite::SQLITE_OK
}

unsafe extern "C" fn lock(file: *mut sqlite3_file, level: c_int) -> c_int {
    // SAFETY: SQLite passes its file.
    let view = &mut unsafe { context(file) }.view;
    let is_granted = match level {
        sqlite::SQLITE_LOCK_SHARED => view.reader().is_pinned(),
        _ => view.try_begin_write(),
    };
    match is_granted {
        true => sqlite::SQLITE_OK,
        false => sqlite::SQLITE_BUSY,
    }
}

unsafe extern "C" fn file_control(file: *mut sqlite3_file, what: c_int, _: *mut c_void) -> c_int {
    // SAFETY: SQLite passes its file.
    let context = unsafe { context(file) };
    match what {
        sqlite::SQLITE_FCNTL_COMMIT_PHASETWO => context.view.mark_committed(),
        sqlite::SQLITE_FCNTL_OVERWRITE => {
            let outcome = context.view.replace_file();
            return write_code(context, outcome);
        }
        _ => return sqlite::SQLITE_NOTFOUND,
    }
    sqlite::SQLITE_OK
}

unsafe extern "C" fn fetch(
    file: *mut sqlite3_file,
    offset: i64,
    length: c_int,
    page: *mut *mut c_void,
) -> c_int {
    // SAFETY: SQLite passes its file and a place for the answer. It never writes to a fetched page, and
    // lets go of all of them before the pin ends (invariant 1).
    unsafe {
        let context = context(file);
        // `count(*)` visits pages without ever calling the progress handler.
        if let Err(error) = context.progress.check(&mut context.view) {
            // Calling `sqlite3_interrupt` instead would fail even ROLLBACK while an R-tree has a blob open.
            *page = ptr::null_mut();
            return context.fail(error, sqlite::SQLITE_INTERRUPT);
        }
        context.view.record_read(offset as u64);
        let found = context.view.fetch(offset as u64, length as usize);
        *page = found
            .inspect(|bytes| prefetch(bytes))
            .map_or(ptr::null_mut(), |bytes| bytes.as_ptr().cast_mut().cast());
        if !(*page).is_null() {
            context.view.record_fetch(offset as u64);
        }
    }
    sqlite::SQLITE_OK
}

/// A binary search of a cold page would wait for one cache line after another, so ask for them all at once.
/// Interior pages are mostly warm, and of those only the start is worth asking for.
#[inline]
fn prefetch(page: &[u8]) {
    const LINE: usize = 64;
    const CELL_POINTERS: usize = 512;
    const LONGEST: usize = 4096;
    const LEAF_FLAG: u8 = 0x08;
    let ask_for = |bytes: &[u8]| {
        bytes
            .chunks_exact(LINE)
            .for_each(|line| prefetch_line(&line[0]))
    };
    let (start, rest) = page[..page.len().min(LONGEST)].split_at(CELL_POINTERS);
    ask_for(start);
    if start[0] & LEAF_FLAG != 0 {
        ask_for(rest);
    }
}

#[inline]
fn prefetch_line(_byte: &u8) {
    // SAFETY: a prefetch changes nothing, and every x86-64 processor has the instruction.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(ptr::from_ref(_byte).cast());
    }
}

unsafe extern "C" fn unfetch(file: *mut sqlite3_file, offset: i64, page: *mut c_void) -> c_int {
    // Without a page, SQLite only asks for the file to be mapped anew.
    if !page.is_null() {
        // SAFETY: SQLite passes its file.
        unsafe { context(file) }.view.record_unfetch(offset as u64);
    }
    sqlite::SQLITE_OK
}
