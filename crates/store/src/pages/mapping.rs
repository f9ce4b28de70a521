//! Ranges of mapped memory, and what happens when a mapped file cannot be read.
//!
//! Touching a page that has been cut off its file, or whose sector is unreadable, raises SIGBUS. For a base
//! file the handler puts zeros in its place. They fail the page's next check, and whoever had checked it
//! already learns of the fault from [`Faults`].

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{OnceLock, RwLock, RwLockWriteGuard};
use std::{io, mem, ptr, slice};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE};

use super::checked::forget_checked_pages;

/// Tells a file from another that has taken its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Inode(rustix::fs::Dev, u64);

impl Inode {
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        let status = rustix::fs::fstat(file)?;
        Ok(Self(status.st_dev, status.st_ino))
    }
}

pub(crate) struct Mapping {
    address: usize,
    capacity: usize,
}

struct Guarded {
    capacity: usize,
    inode: Inode,
    /// The value that [`FAULTS`] got at this mapping's last fault.
    last_fault: AtomicU64,
}

/// The mappings whose faults are survived, by address. The handler may lock it, since the thread that it
/// interrupts was reading a page and so does not hold it.
static GUARDED: RwLock<BTreeMap<usize, Guarded>> = RwLock::new(BTreeMap::new());
static FAULTS: AtomicU64 = AtomicU64::new(0);
static EARLIER_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

fn lock_guarded() -> RwLockWriteGuard<'static, BTreeMap<usize, Guarded>> {
    GUARDED.write().expect("a panic aborts the process")
}

/// # Safety
/// With `MAP_FIXED`, the range is one of a [`Mapping`] that is only read.
unsafe fn map(
    (address, length): (usize, usize),
    protection: c_int,
    flags: c_int,
    file: Option<BorrowedFd<'_>>,
) -> io::Result<usize> {
    let file = file.map_or(-1, |file| file.as_raw_fd());
    // SAFETY: as the caller promises.
    address_of(unsafe { libc::mmap(address as *mut c_void, length, protection, flags, file, 0) })
}

/// Makes a second, larger mapping of the file that is mapped at `original`.
#[cfg(target_os = "linux")]
fn map_again(original: usize, capacity: usize) -> io::Result<Option<usize>> {
    // SAFETY: with an old size of 0, `mremap` makes a second mapping and leaves the original as it is.
    address_of(unsafe { libc::mremap(original as *mut c_void, 0, capacity, libc::MREMAP_MAYMOVE) })
        .map(Some)
}

/// Only Linux can reach a file through its mapping. Elsewhere, the pages of a removed file count as damaged.
#[cfg(not(target_os = "linux"))]
fn map_again(_: usize, _: usize) -> io::Result<Option<usize>> {
    Ok(None)
}

fn address_of(mapped: *mut c_void) -> io::Result<usize> {
    match mapped {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        address => Ok(address as usize),
    }
}

impl Mapping {
    /// Maps `file` read-only. Files are only ever changed with `pwrite`, which reports errors.
    pub fn of_file(file: impl AsFd, capacity: usize) -> io::Result<Self> {
        // SAFETY: the system chooses the range.
        let address = unsafe { map((0, capacity), PROT_READ, MAP_SHARED, Some(file.as_fd())) }?;
        Ok(Self { address, capacity })
    }

    pub(super) fn anonymous(capacity: usize) -> io::Result<Self> {
        let flags = MAP_PRIVATE | MAP_ANONYMOUS;
        // SAFETY: the system chooses the range.
        let address = unsafe { map((0, capacity), PROT_READ | PROT_WRITE, flags, None) }?;
        #[cfg(target_os = "linux")]
        // SAFETY: the advice is only a hint about a range that has just been mapped.
        unsafe {
            libc::madvise(address as *mut c_void, capacity, libc::MADV_HUGEPAGE)
        };
        Ok(Self { address, capacity })
    }

    /// Calls `visit` with each piece of the first `size` bytes of a file that may have no name any more, and its
    /// offset. The file is reached through `kept`, or else through a guarded mapping. Returns false if there is none.
    pub(crate) fn read_file(
        inode: Inode,
        size: usize,
        kept: Option<&Self>,
        mut visit: impl FnMut(&[u8], u64) -> io::Result<()>,
    ) -> io::Result<bool> {
        const PIECE: usize = 1 << 20;
        let guarded = lock_guarded();
        // A mapping that has had a fault may start with zeros in place of the file.
        let in_use = guarded
            .iter()
            .find(|(_, one)| one.inode == inode && one.last_fault.load(Relaxed) == 0);
        let in_use = in_use.map(|(address, _)| *address);
        let Some(original) = kept.map(|kept| kept.address).or(in_use) else {
            return Ok(false);
        };
        let capacity = size.max(1);
        let Some(address) = map_again(original, capacity)? else {
            return Ok(false);
        };
        drop(guarded);
        let whole = Self { address, capacity }.guarded(inode);
        for offset in (0..size).step_by(PIECE) {
            let length = PIECE.min(size - offset);
            // SAFETY: the range is mapped, and what cannot be read of it shows as zeros.
            let piece = unsafe { slice::from_raw_parts(whole.address(offset, length), length) };
            // The piece is copied, because a system call would fail where this thread gets zeros.
            visit(&Vec::from(piece), offset as u64)?;
        }
        Ok(true)
    }

    /// From now on, what cannot be read of the file shows as zeros.
    pub(crate) fn guarded(self, inode: Inode) -> Self {
        EARLIER_HANDLER.get_or_init(install_handler);
        let entry = Guarded {
            capacity: self.capacity,
            inode,
            last_fault: AtomicU64::new(0),
        };
        lock_guarded().insert(self.address, entry);
        self
    }

    /// Makes the guarded mappings of `old` show `file`, which is the same file or a copy of it. That also takes
    /// out the zeros that faults have left.
    pub(crate) fn redirect(old: Inode, file: BorrowedFd<'_>) -> io::Result<()> {
        let inode = Inode::of(file)?;
        let mut guarded = lock_guarded();
        for (&address, mapping) in guarded.iter_mut().filter(|(_, one)| one.inode == old) {
            let range = (address, mapping.capacity);
            // SAFETY: the lock keeps the mapping from being dropped, and its good pages stay as they are.
            unsafe { map(range, PROT_READ, MAP_SHARED | MAP_FIXED, Some(file)) }?;
            mapping.inode = inode;
        }
        Ok(())
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    /// The address of a range, which must lie within the mapping.
    pub(super) fn address(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset + length <= self.capacity);
        (self.address + offset) as *mut u8
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        lock_guarded().remove(&self.address);
        // SAFETY: whoever has an address in the range keeps the mapping.
        unsafe { libc::munmap(self.address as *mut c_void, self.capacity) };
    }
}

/// Tells a reader whether pages that it had checked may have turned to zeros.
#[derive(Default)]
pub(super) struct Faults {
    seen: Cell<u64>,
}

impl Faults {
    #[inline]
    pub fn start_over(&self) {
        self.seen.set(FAULTS.load(SeqCst));
    }

    /// Whether any mapping of `mapping`'s file has had a fault since [`Faults::start_over`].
    #[inline]
    pub fn any_in(&self, mapping: &Mapping) -> bool {
        let now = FAULTS.load(SeqCst);
        now != self.seen.get() && self.look_up(mapping, now)
    }

    #[cold]
    fn look_up(&self, mapping: &Mapping, now: u64) -> bool {
        // The write lock waits for any handler that has counted its fault and has yet to record where it was.
        let guarded = lock_guarded();
        let inode = guarded[&mapping.address].inode;
        let is_hit =
            |one: &Guarded| one.inode == inode && one.last_fault.load(Relaxed) > self.seen.get();
        let any = guarded.values().any(is_hit);
        if !any {
            self.seen.set(now);
        }
        any
    }
}

fn install_handler() -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` calls for.
    unsafe {
        let (mut ours, mut earlier): (libc::sigaction, libc::sigaction) = mem::zeroed();
        ours.sa_sigaction = on_bus_error as *const () as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        assert_eq!(libc::sigaction(libc::SIGBUS, &ours, &mut earlier), 0);
        earlier
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`.
    if put_zeros_at(unsafe { (*info).si_addr() } as usize) {
        return;
    }
    let message =
        b"stopping on SIGBUS: the program or a scratch file cannot be read from its disk\n";
    let earlier = EARLIER_HANDLER.get().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: both may be called from a handler. The access is then repeated, and ends the process.
    unsafe {
        libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
        libc::sigaction(signal, earlier, ptr::null_mut());
    }
}

/// Returns false unless `address` is in a guarded mapping.
fn put_zeros_at(address: usize) -> bool {
    let Ok(guarded) = GUARDED.read() else {
        return false;
    };
    let below = guarded.range(..=address).next_back();
    let Some((_, mapping)) = below.filter(|(start, one)| address < *start + one.capacity) else {
        return false;
    };
    let announce = || {
        forget_checked_pages();
        (mapping.last_fault).fetch_max(FAULTS.fetch_add(1, SeqCst) + 1, Relaxed);
    };
    let size = rustix::param::page_size();
    // The fault is announced before the change for a reader that sees the zeros at once, and after it for a reader that
    // checks the page in between.
    announce();
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    // SAFETY: the page is in a guarded mapping, which the lock keeps from being dropped.
    let outcome = unsafe { map((address / size * size, size), PROT_READ, flags, None) };
    announce();
    outcome.is_ok()
}
