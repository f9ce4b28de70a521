//! SQLite's allocator, which charges each allocation to the connection that the thread is calling into.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;

use libsqlite3_sys as sqlite;
use mimalloc::sys::{mi_free, mi_good_size, mi_malloc, mi_realloc, mi_usable_size};

thread_local! {
    /// How many more bytes may be allocated.
    pub(super) static ALLOWANCE: Cell<isize> = const { Cell::new(UNLIMITED) };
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

unsafe extern "C" fn allocate(size: c_int) -> *mut c_void {
    if size as isize > ALLOWANCE.get() {
        return ptr::null_mut();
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
            return ptr::null_mut();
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
