//! SQLite's allocator, which charges each allocation to the connection that the thread is calling into.
//! It also guards the [stack](crate::stack).

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;

use libsqlite3_sys as sqlite;
use mimalloc::sys::{mi_free, mi_good_size, mi_malloc, mi_realloc, mi_usable_size};

use crate::budget::{self, MemoryReservation};
use crate::{Error, Limits, Result, stack};

const UNLIMITED: isize = isize::MAX / 2;
/// The value of [`REFUSED`] when the stack had no room.
const TOO_COMPLEX: isize = isize::MAX;

thread_local! {
    /// How many more bytes may be allocated before the account has to be asked.
    static ALLOWANCE: Cell<isize> = const { Cell::new(UNLIMITED) };
    /// How many more nodes the stack has room for.
    static NODES_LEFT: Cell<isize> = const { Cell::new(UNLIMITED) };
    /// The account of the call in progress.
    static ACCOUNT: Cell<*mut Account> = const { Cell::new(ptr::null_mut()) };
    /// What the connection would have held, if the latest call has asked for too much.
    static REFUSED: Cell<isize> = const { Cell::new(0) };
}

/// The memory that SQLite holds for one connection.
pub(super) struct Account {
    /// During a call, this includes what is left of the allowance.
    held: isize,
    nodes: isize,
    limit: isize,
    reservation: MemoryReservation,
}

impl Account {
    pub fn new(limits: &Limits) -> Self {
        Self {
            held: 0,
            nodes: 0,
            limit: limits.max_statement_memory as isize,
            reservation: limits.memory_reservation(),
        }
    }

    /// Charges what `call` allocates and frees. If it `is_exempt`, nothing is refused.
    #[inline]
    pub fn charge_for<T>(&mut self, is_exempt: bool, call: impl FnOnce() -> T) -> T {
        let ceiling = if is_exempt { UNLIMITED } else { self.ceiling() };
        ALLOWANCE.set(ceiling - std::mem::replace(&mut self.held, ceiling));
        REFUSED.set(0);
        let max_nodes = stack::max_nodes()
            .filter(|_| !is_exempt)
            .unwrap_or(UNLIMITED);
        NODES_LEFT.set(max_nodes - self.nodes);
        ACCOUNT.set(self);
        let result = call();
        self.nodes = max_nodes - NODES_LEFT.replace(UNLIMITED);
        ACCOUNT.set(ptr::null_mut());
        self.held -= ALLOWANCE.replace(UNLIMITED);
        self.reservation.resize(self.held.max(0) as usize);
        result
    }

    #[inline]
    fn ceiling(&self) -> isize {
        self.limit.min(self.reservation.ceiling() as isize)
    }

    /// Raises the allowance to `bytes` or more, if both limits let it.
    fn allow(&mut self, bytes: isize) -> bool {
        let in_use = self.held - ALLOWANCE.get();
        let wanted = in_use + bytes;
        if wanted > self.limit || !self.reservation.try_draw(wanted as usize) {
            REFUSED.set(wanted);
            return false;
        }
        self.held = self.ceiling();
        ALLOWANCE.set(self.held - in_use);
        true
    }
}

/// Guards the stack during `call`, which uses connections that are not the engine's.
pub(crate) fn guarded<T>(call: impl FnOnce() -> T) -> Result<T> {
    let limits = Limits {
        max_statement_memory: UNLIMITED as u64,
        ..Limits::default()
    };
    let outcome = Account::new(&limits).charge_for(false, call);
    match was_refused() {
        true => Err(refusal(&limits)),
        false => Ok(outcome),
    }
}

/// Sets the call in progress aside during `action`, which may call into other connections.
pub(super) fn suspended<T>(action: impl FnOnce() -> T) -> T {
    let (allowance, nodes_left) = (ALLOWANCE.replace(UNLIMITED), NODES_LEFT.replace(UNLIMITED));
    let (account, refused) = (ACCOUNT.replace(ptr::null_mut()), REFUSED.get());
    let result = action();
    ALLOWANCE.set(allowance);
    NODES_LEFT.set(nodes_left);
    ACCOUNT.set(account);
    REFUSED.set(refused);
    result
}

#[cold]
fn refuse_for_stack() -> bool {
    REFUSED.set(TOO_COMPLEX);
    false
}

#[inline]
pub(super) fn was_refused() -> bool {
    REFUSED.get() > 0
}

/// Names the limit that this thread's latest call ran into.
#[cold]
pub(super) fn refusal(limits: &Limits) -> Error {
    match REFUSED.get() as u64 {
        wanted if wanted == TOO_COMPLEX as u64 => stack::too_complex(),
        wanted if wanted == 0 || wanted > limits.max_statement_memory => limits.out_of_memory(),
        wanted => budget::refusal(limits.max_total_memory, wanted as usize),
    }
}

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

/// Records that a block of `old_size` has become one of `new_size`, where 0 is none.
#[inline]
fn charge(old_size: usize, new_size: usize) {
    ALLOWANCE.set(ALLOWANCE.get() + old_size as isize - new_size as isize);
    NODES_LEFT.set(NODES_LEFT.get() + stack::nodes_in(old_size) - stack::nodes_in(new_size));
}

#[inline]
fn has_stack() -> bool {
    NODES_LEFT.get() >= 0 && !stack::is_too_deep() || refuse_for_stack()
}

#[cold]
fn ask_for(bytes: isize) -> bool {
    // SAFETY: it is set only during `charge_for`, which has the account to itself and waits for the call.
    unsafe { ACCOUNT.get().as_mut() }.is_none_or(|account| account.allow(bytes))
}

unsafe extern "C" fn allocate(size: c_int) -> *mut c_void {
    if !has_stack() || size as isize > ALLOWANCE.get() && !ask_for(size as isize) {
        return ptr::null_mut();
    }
    // SAFETY: any size may be asked for, and null has a size of 0.
    unsafe {
        let block = mi_malloc(size as usize);
        charge(0, mi_usable_size(block));
        block
    }
}

unsafe extern "C" fn free(block: *mut c_void) {
    // SAFETY: SQLite passes a block that came from here.
    unsafe {
        charge(mi_usable_size(block), 0);
        mi_free(block);
    }
}

unsafe extern "C" fn reallocate(block: *mut c_void, size: c_int) -> *mut c_void {
    // SAFETY: SQLite passes a block that came from here. It stays valid if this fails.
    unsafe {
        let old_size = mi_usable_size(block);
        let growth = size as isize - old_size as isize;
        if !has_stack() || growth > ALLOWANCE.get().max(0) && !ask_for(growth) {
            return ptr::null_mut();
        }
        let moved = mi_realloc(block, size as usize);
        if !moved.is_null() {
            charge(old_size, mi_usable_size(moved));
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
