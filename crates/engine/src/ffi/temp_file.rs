//! Journals, sorts and temporary databases: each method passes on to a [`Scratch`].

use std::ffi::{c_int, c_void};
use std::slice;

use libsqlite3_sys::{self as sqlite, sqlite3_file};

use super::Context;
use super::database_file::write_code;
use super::vfs::{INERT_METHODS, read_code};
use crate::scratch::Scratch;

#[repr(C)]
pub(super) struct TempFile {
    base: sqlite3_file,
    context: *mut Context,
    scratch: Scratch,
    is_main_journal: bool,
}

static METHODS: sqlite::sqlite3_io_methods = sqlite::sqlite3_io_methods {
    xClose: Some(close),
    xRead: Some(read),
    xWrite: Some(write),
    xTruncate: Some(truncate),
    xFileSize: Some(file_size),
    ..INERT_METHODS
};

impl TempFile {
    pub fn new(context: *mut Context, scratch: Scratch, is_main_journal: bool) -> Self {
        Self {
            base: sqlite3_file { pMethods: &METHODS },
            context,
            scratch,
            is_main_journal,
        }
    }
}

/// # Safety
/// `file` is a [`TempFile`], and SQLite is being called through its connection's handle. Sorter threads
/// are off, so this is the only thread with either.
unsafe fn parts<'a>(file: *mut sqlite3_file) -> (&'a mut TempFile, &'a mut Context) {
    // SAFETY: as the caller promises.
    unsafe {
        let file = &mut *file.cast::<TempFile>();
        let context = &mut *file.context;
        (file, context)
    }
}

unsafe extern "C" fn close(file: *mut sqlite3_file) -> c_int {
    // SAFETY: SQLite closes each file once, and owns the memory under it.
    unsafe {
        let (file, context) = parts(file);
        if file.is_main_journal {
            context.progress.age.journal_size = 0;
        }
        std::ptr::from_mut(file).drop_in_place();
    }
    sqlite::SQLITE_OK
}

unsafe extern "C" fn read(
    file: *mut sqlite3_file,
    buffer: *mut c_void,
    length: c_int,
    offset: i64,
) -> c_int {
    // SAFETY: SQLite passes its file and a buffer of that length.
    let ((file, context), buffer) = unsafe {
        let buffer = slice::from_raw_parts_mut(buffer.cast(), length as usize);
        (parts(file), buffer)
    };
    match file.scratch.read_at(buffer, offset as u64) {
        Ok(()) => read_code(offset as u64 + length as u64, file.scratch.size()),
        Err(error) => write_code(context, Err(error)),
    }
}

unsafe extern "C" fn write(
    file: *mut sqlite3_file,
    bytes: *const c_void,
    length: c_int,
    offset: i64,
) -> c_int {
    // SAFETY: SQLite passes its file and that many bytes.
    let ((file, context), bytes) = unsafe {
        let bytes = slice::from_raw_parts(bytes.cast(), length as usize);
        (parts(file), bytes)
    };
    // A failed VACUUM is undone by dropping its file, so a copy of the old pages would only fill the disk.
    if file.is_main_journal && context.view.is_replacing_file() {
        return sqlite::SQLITE_OK;
    }
    file.scratch.is_for_writer = context.view.reader().is_writer();
    let written = file.scratch.write_at(bytes, offset as u64);
    if file.is_main_journal {
        context.progress.age.journal_size = file.scratch.size();
    }
    write_code(context, written)
}

unsafe extern "C" fn truncate(file: *mut sqlite3_file, size: i64) -> c_int {
    // SAFETY: SQLite passes its file.
    let (file, context) = unsafe { parts(file) };
    write_code(context, file.scratch.truncate(size as u64))
}

unsafe extern "C" fn file_size(file: *mut sqlite3_file, size: *mut i64) -> c_int {
    // SAFETY: SQLite passes its file and a place for the answer.
    unsafe { *size = parts(file).0.scratch.size() as i64 };
    sqlite::SQLITE_OK
}
