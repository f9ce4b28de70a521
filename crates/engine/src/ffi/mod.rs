//! All calls into SQLite, and all of its calls back. The rest of the engine is safe code.

#![allow(unsafe_code)]

mod allocator;
mod callbacks;
mod catalog;
mod changed_rows;
mod database_file;
mod functions;
mod handle;
mod prepared;
mod temp_file;
mod vfs;

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::ptr;
use std::sync::OnceLock;

use libsqlite3_sys as sqlite;

use crate::authorizer::Authorizer;
use crate::catalog::CatalogState;
use crate::control::ProgressCheck;
use crate::inputs::RecordedInputs;
use crate::view::FileView;
use crate::{Error, ErrorKind, Result};
pub(crate) use allocator::guarded;
pub(crate) use changed_rows::ChangedRows;
pub(crate) use handle::{Counters, Handle};
pub(crate) use prepared::Key;

pub const SQLITE_VERSION: &str = match sqlite::SQLITE_VERSION.to_str() {
    Ok(version) => version,
    Err(_) => panic!("a version is ASCII"),
};

/// What SQLite's callbacks work with. Each connection has one.
pub(crate) struct Context {
    pub view: FileView,
    pub progress: ProgressCheck,
    pub authorizer: Authorizer,
    pub inputs: RecordedInputs,
    pub catalog: CatalogState,
    /// Set while the engine runs statements of its own, which the authorizer does not apply to.
    pub is_trusted: bool,
    /// SQLite was interrupted, which lasts until none of its statements is running.
    pub is_interrupted: bool,
    /// A statement has changed what SQLite loads with the schema, in a way that it does not announce.
    pub has_edited_schema: bool,
    /// The real reason behind the result code that a callback gave SQLite.
    failure: Option<Error>,
    db: *mut sqlite::sqlite3,
}

impl Context {
    /// Keeps `error` for the caller of SQLite, and returns the result code that stands for it.
    fn fail(&mut self, error: Error, code: c_int) -> c_int {
        self.failure.get_or_insert(error);
        code
    }
}

thread_local! {
    /// The context of the connection that this thread is calling into.
    static CURRENT: Cell<*mut Context> = const { Cell::new(ptr::null_mut()) };
}

/// Configures SQLite for the process, and registers the VFS. It must come before any other use of SQLite.
pub(crate) fn initialize() -> Result<()> {
    static RESULT: OnceLock<c_int> = OnceLock::new();
    // SAFETY: runs once, and each option gets the arguments that SQLite documents for it.
    let code = *RESULT.get_or_init(|| unsafe {
        let (off, no_memory): (c_int, *mut c_char) = (0, ptr::null_mut());
        let codes = [
            // Statistics would take a global mutex for each allocation.
            sqlite::sqlite3_config(sqlite::SQLITE_CONFIG_MEMSTATUS, off),
            sqlite::sqlite3_config(sqlite::SQLITE_CONFIG_MALLOC, &allocator::methods()),
            // Readers get pages in place, so a cache of their own would lie empty.
            sqlite::sqlite3_config(sqlite::SQLITE_CONFIG_PAGECACHE, no_memory, off, off),
            vfs::register(),
        ];
        codes.into_iter().max().unwrap_or_default()
    });
    if code != sqlite::SQLITE_OK {
        let message = "SQLite was in use before the engine could configure it";
        return Err(Error::new(ErrorKind::Internal, message));
    }
    Ok(())
}

/// Makes all threads share one malloc arena. glibc would set 64 MiB of address space aside for each new thread, though it allocates next to nothing here.
pub fn share_libc_heap() {
    #[cfg(target_env = "gnu")]
    {
        const M_ARENA_MAX: c_int = -8;
        unsafe extern "C" {
            safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
        }
        mallopt(M_ARENA_MAX, 1);
    }
}

/// # Safety
/// `text` is null or a C string that outlives the result.
unsafe fn optional_text<'a>(text: *const c_char) -> Option<std::borrow::Cow<'a, str>> {
    // SAFETY: as the caller promises.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy())
}
