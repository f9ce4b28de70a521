//! Settings of the whole process: memory, panics, descriptors and signals.

use std::path::Path;
use std::{fs, io, thread};

use anyhow::{Context, Result};
use mimalloc::{option_set, sys};
use rustix::process::{Resource, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

pub fn tune_allocator() {
    // It waits four times this many milliseconds before it gives freed memory back. With its default of a second, a
    // node keeps every large buffer that moves, snapshots and backups have used in the last four.
    option_set(sys::mi_option_purge_delay, 25);
    // It looks at that clock only once in this many slow allocations of a thread. The default is 10,000.
    option_set(sys::mi_option_generic_collect, 1_000);
    // Each thread has 512 KiB for each size of middling block, and touches little of it. Cut from memory that was
    // freed and not given back, all of it would stay resident.
    option_set(sys::mi_option_arena_purge_immediate_size, 512);
    // To keep its heap small, it has turned huge pages off for the whole process. Page memory asks for them.
    let _ = rustix::thread::disable_transparent_huge_pages(false);
}

/// A broken invariant must not leave the other threads serving. The log has everything.
pub fn stop_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

/// The usual soft limit is far below `--max-connections`.
pub fn allow_many_descriptors() -> Result<()> {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).context("cannot raise the limit on open files")
}

/// A signal ends the process without running the destructor that would remove `folder`.
pub fn remove_if_interrupted(folder: &Path) -> io::Result<()> {
    let (mut signals, folder) = (Signals::new([SIGINT, SIGTERM])?, folder.to_owned());
    let watch = move || {
        if let Some(signal) = signals.forever().next() {
            let _ = fs::remove_dir_all(folder);
            let _ = emulate_default_handler(signal);
        }
    };
    thread::Builder::new().spawn(watch).map(drop)
}
