//! The VFS. It has no file names: the one named file is the connection's [`FileView`](crate::view::FileView), and
//! every other is scratch space. Nothing that SQLite does can reach a path on the host.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use libsqlite3_sys as sqlite;

use super::CURRENT;
use super::database_file::DatabaseFile;
use super::temp_file::TempFile;

pub(super) const NAME: &CStr = c"dolerite";

/// SQLite counts milliseconds from the start of the Julian period.
const UNIX_EPOCH_JULIAN_MILLIS: i64 = 210_866_760_000_000;

/// # Safety
/// Call it once, after configuring SQLite.
pub(super) unsafe fn register() -> c_int {
    // SAFETY: the default VFS is a static of SQLite's, and ours is leaked, so both live for ever.
    unsafe {
        let Some(host) = sqlite::sqlite3_vfs_find(ptr::null()).as_ref() else {
            return sqlite::SQLITE_ERROR;
        };
        // The host's randomness and sleep serve as they are.
        let vfs = sqlite::sqlite3_vfs {
            iVersion: 2,
            szOsFile: size_of::<DatabaseFile>().max(size_of::<TempFile>()) as c_int,
            pNext: ptr::null_mut(),
            zName: NAME.as_ptr(),
            pAppData: ptr::null_mut(),
            xOpen: Some(open),
            xDelete: Some(delete),
            xAccess: Some(access),
            xFullPathname: Some(full_pathname),
            xCurrentTimeInt64: Some(current_time),
            ..*host
        };
        sqlite::sqlite3_vfs_register(Box::leak(Box::new(vfs)), 0)
    }
}

unsafe extern "C" fn open(
    _: *mut sqlite::sqlite3_vfs,
    _name: *const c_char,
    file: *mut sqlite::sqlite3_file,
    flags: c_int,
    flags_out: *mut c_int,
) -> c_int {
    let context = CURRENT.get();
    // SAFETY: `file` has `szOsFile` bytes of room, and `CURRENT` is the calling connection's context,
    // which outlives its files.
    unsafe {
        if flags & sqlite::SQLITE_OPEN_MAIN_DB != 0 {
            // The authorizer lets no second file be attached.
            file.cast::<DatabaseFile>()
                .write(DatabaseFile::new(context));
        } else {
            let is_journal = flags & sqlite::SQLITE_OPEN_MAIN_JOURNAL != 0;
            let opened = TempFile::new(context, (*context).view.scratch(), is_journal);
            file.cast::<TempFile>().write(opened);
        }
        if !flags_out.is_null() {
            *flags_out = flags;
        }
    }
    sqlite::SQLITE_OK
}

unsafe extern "C" fn delete(_: *mut sqlite::sqlite3_vfs, _: *const c_char, _: c_int) -> c_int {
    sqlite::SQLITE_OK
}

/// No file exists, since there is never a hot journal or a WAL.
unsafe extern "C" fn access(
    _: *mut sqlite::sqlite3_vfs,
    _: *const c_char,
    _: c_int,
    exists: *mut c_int,
) -> c_int {
    // SAFETY: SQLite passes a place for the answer.
    unsafe { *exists = 0 };
    sqlite::SQLITE_OK
}

unsafe extern "C" fn full_pathname(
    _: *mut sqlite::sqlite3_vfs,
    name: *const c_char,
    capacity: c_int,
    output: *mut c_char,
) -> c_int {
    // SAFETY: `name` is a C string, and `output` has `capacity` bytes.
    unsafe { sqlite::sqlite3_snprintf(capacity, output, c"%s".as_ptr(), name) };
    sqlite::SQLITE_OK
}

/// What `'now'` and `CURRENT_TIMESTAMP` give.
unsafe extern "C" fn current_time(_: *mut sqlite::sqlite3_vfs, time: *mut i64) -> c_int {
    // SAFETY: `CURRENT` is the calling connection's context, and SQLite passes a place for the answer.
    unsafe { *time = UNIX_EPOCH_JULIAN_MILLIS + (*CURRENT.get()).inputs.time() };
    sqlite::SQLITE_OK
}

/// Methods for what neither kind of file needs: the store does the syncing and the locking.
pub(super) const INERT_METHODS: sqlite::sqlite3_io_methods = sqlite::sqlite3_io_methods {
    iVersion: 1,
    xClose: None,
    xRead: None,
    xWrite: None,
    xTruncate: None,
    xSync: Some(do_nothing),
    xFileSize: None,
    xLock: Some(do_nothing),
    xUnlock: Some(do_nothing),
    xCheckReservedLock: Some(is_not_reserved),
    xFileControl: Some(no_such_control),
    xSectorSize: None,
    xDeviceCharacteristics: Some(characteristics),
    xShmMap: None,
    xShmLock: None,
    xShmBarrier: None,
    xShmUnmap: None,
    xFetch: None,
    xUnfetch: None,
};

unsafe extern "C" fn do_nothing(_: *mut sqlite::sqlite3_file, _: c_int) -> c_int {
    sqlite::SQLITE_OK
}

unsafe extern "C" fn is_not_reserved(_: *mut sqlite::sqlite3_file, answer: *mut c_int) -> c_int {
    // SAFETY: SQLite passes a place for the answer.
    unsafe { *answer = 0 };
    sqlite::SQLITE_OK
}

unsafe extern "C" fn no_such_control(
    _: *mut sqlite::sqlite3_file,
    _: c_int,
    _: *mut std::ffi::c_void,
) -> c_int {
    sqlite::SQLITE_NOTFOUND
}

/// These properties spare SQLite its precautions against a crash in mid-journal.
unsafe extern "C" fn characteristics(_: *mut sqlite::sqlite3_file) -> c_int {
    sqlite::SQLITE_IOCAP_SAFE_APPEND
        | sqlite::SQLITE_IOCAP_SEQUENTIAL
        | sqlite::SQLITE_IOCAP_POWERSAFE_OVERWRITE
        | sqlite::SQLITE_IOCAP_SUBPAGE_READ
}

/// The result code of a read that wanted bytes up to `end` from a file of `size`.
pub(super) fn read_code(end: u64, size: u64) -> c_int {
    match end <= size {
        true => sqlite::SQLITE_OK,
        false => sqlite::SQLITE_IOERR_SHORT_READ,
    }
}
