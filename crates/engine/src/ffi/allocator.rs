//! SQLite's allocator, which charges each allocation to the connection that the thread is calling into.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;

use libsqlite3_sys as sqlite;
use mimalloc::sys::{mi_free, mi_good_size, mi_malloc, mi_realloc, mi_usable_size};

thread_local! {
    /// How many more bytes may be allocated.
    pub(super) static ALLOWANCE: Cell<isize> = const { Cell::new(UNLIMITED) };
    /// Whether the call in progress has asked for more.
    pub(super) static WAS_REFUSED: Cell<bool> = const { Cell::new(false) };
}

pub(super) const UNLIMITED: isize = isize::MAX / 2;

pub(super) fn methods() -> sqlite::sqlite3_mem_methods {
    sqlite::sqlite3_mem_methods {
        xMalloc: Some(allocate),
        xFree: Some(free),
        xRealloc: Some(reallocate),
        xSize: Some(size_of_block),
        xRoundup: Some(round_up),
        xInit: Some(start),
        xShutdown: None,
        pAppData: ptr::null_mut(),
    }
}

fn charge(bytes: isize) {
    ALLOWANCE.set(ALLOWANCE.get() - bytes);
}

#[cold]
fn refuse() -> *mut c_void {
    WAS_REFUSED.set(true);
    ptr::null_mut()
}

unsafe extern "C" fn allocate(size: c_int) -> *mut c_void {
    if size as isize > ALLOWANCE.get() {
        return refuse();
    }
    // SAFETY: any size may be asked for, and null has a size of 0.
    unsafe {
        let block = mi_malloc(size as usize);
        charge(mi_usable_size(block) as isize);
        block
    }
}

unsafe extern "C" fn free(block: *mut c_void) {
    // SAFETY: SQLite passes a block that came from here.
    unsafe {
        charge(-(mi_usable_size(block) as isize));
        mi_free(block);
    }
}

unsafe extern "C" fn reallocate(block: *mut c_void, size: c_int) -> *mut c_void {
    // SAFETY: SQLite passes a block that came from here. It stays valid if this fails.
    unsafe {
        let old_size = mi_usable_size(block) as isize;
        if size as isize - old_size > ALLOWANCE.get().max(0) {
            return refuse();
        }
        let moved = mi_realloc(block, size as usize);
        if !moved.is_null() {
            charge(mi_usable_size(moved) as isize - old_size);
        }
        moved
    }
}

unsafe extern "C" fn size_of_block(block: *mut c_void) -> c_int {
    // SAFETY: SQLite passes a block that came from here.
    c_int::try_from(unsafe { mi_usable_size(block) }).unwrap_or(c_int::MAX)
}

unsafe extern "C" fn round_up(size: c_int) -> c_int {
    // SAFETY: pure arithmetic.
    c_int::try_from(unsafe { mi_good_size(size as usize) }).unwrap_or(size)
}

unsafe extern "C" fn start(_: *mut c_void) -> c_int {
    sqlite::SQLITE_OK
}
