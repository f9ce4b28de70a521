//! Asks the operating system for open files, huge pages and a share of the CPU.

use std::io;

use rustix::process::{Resource, getrlimit, setrlimit};

/// Raises the soft limit on open files as far as the hard limit allows.
pub fn raise_open_file_limit() -> io::Result<()> {
    // macOS reports no hard limit, but refuses a soft limit above its `OPEN_MAX`.
    const MACOS_OPEN_MAX: u64 = 10_240;
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = match limit.maximum {
        None if cfg!(target_os = "macos") => limit.current.map(|soft| soft.max(MACOS_OPEN_MAX)),
        maximum => maximum,
    };
    Ok(setrlimit(Resource::Nofile, limit)?)
}

/// Lets the process use transparent huge pages again after something has disabled them. Only Linux has them.
pub fn allow_huge_pages() {
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::disable_transparent_huge_pages(false);
}

/// Lowers the priority of the calling thread, and of those that it starts, to about a tenth of a busy core. The
/// change cannot be undone, so use a thread made for the purpose.
///
/// Outside Linux this does nothing, because niceness applies to the whole process there.
pub fn lower_thread_priority() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::nice(10);
}
