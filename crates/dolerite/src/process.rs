//! Settings of the whole process: memory, panics, descriptors and signals.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs, io, thread};

use anyhow::{Context, Result};
use dolerite_platform::resources;
use mimalloc::{option_set, sys};
use rustix::process::{Resource, getrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

/// The memory that is assumed when the system does not report it, as where `/proc` is hidden.
const ASSUMED_MEMORY: u64 = 4 << 30;
/// The heap can count on one part in this many of a limited address space. Stacks, code, pages and mapped
/// files take the rest.
const HEAP_SHARE: u64 = 4;

/// The resources that the process may use. `None` means that there is no limit.
#[derive(Clone, Copy)]
pub struct Resources {
    pub cpus: u64,
    pub open_files: Option<u64>,
    /// The lower of `ulimit -d` and `ulimit -v`, which count mapped memory whether or not it is used.
    pub address_space: Option<u64>,
    /// The cgroup's limit on memory, or else the machine's memory.
    resident_memory: u64,
}

impl Resources {
    pub fn of_process() -> Self {
        Self {
            cpus: thread::available_parallelism().map_or(1, |count| count.get() as u64),
            open_files: getrlimit(Resource::Nofile).current,
            address_space: address_space(),
            resident_memory: resident_memory().unwrap_or(ASSUMED_MEMORY),
        }
    }

    /// The amount of memory from which the default limits are derived.
    pub fn memory(self) -> u64 {
        (self.address_space).map_or(self.resident_memory, |space| {
            self.resident_memory.min(space / HEAP_SHARE)
        })
    }
}

fn address_space() -> Option<u64> {
    let limits = [Resource::Data, Resource::As].map(|resource| getrlimit(resource).current);
    limits.into_iter().flatten().min()
}

fn resident_memory() -> Option<u64> {
    let (mut system, pid) = (System::new().ok()?, Pid::from_u32(std::process::id()));
    let this = ProcessesToUpdate::Some(&[pid]);
    system.refresh_memory();
    system.refresh_processes_specifics(this, false, ProcessRefreshKind::nothing());
    let cgroup = system.process(pid).and_then(|it| it.cgroup_limits());
    let memory = cgroup.map_or(system.total_memory(), |limits| limits.total_memory);
    (memory > 0).then_some(memory)
}

pub fn tune_allocator() {
    fit_allocator_to_address_space();
    // mimalloc waits four times this many milliseconds before it returns freed memory. With its default of a second, a
    // node would keep every large buffer that moves, Raft snapshots and backups used in the last four.
    option_set(sys::mi_option_purge_delay, 25);
    // mimalloc checks that delay only once in this many slow allocations of a thread. The default is 10,000.
    option_set(sys::mi_option_generic_collect, 1_000);
    // Each thread has 512 KiB for each size of medium block, and touches little of it. If that were cut from memory
    // that had been freed but not returned, all of it would stay resident.
    option_set(sys::mi_option_arena_purge_immediate_size, 512);
    // To keep its heap small, mimalloc disables huge pages for the whole process, but the page store needs them.
    resources::allow_huge_pages();
}

/// The allocator maps a gigabyte before `main` runs, which would leave a small address space no room for
/// stacks and files. Only the environment can tell it otherwise in time, so the process starts again.
fn fit_allocator_to_address_space() {
    const VARIABLE: &str = "MIMALLOC_ARENA_RESERVE";
    let heap = address_space().map(|space| space / HEAP_SHARE);
    if let Some(heap) = heap.filter(|&heap| heap < 1 << 30 && env::var_os(VARIABLE).is_none())
        && let Ok(program) = env::current_exe()
    {
        let mut again = Command::new(program);
        again.args(env::args_os().skip(1));
        let error = again.env(VARIABLE, format!("{}KiB", heap >> 10)).exec();
        eprintln!("cannot start again with {VARIABLE} set: {error}");
    }
}

/// Makes a panic abort the process, so that no thread serves on after a broken invariant. The log has every commit.
pub fn stop_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

/// Raises the limit on open files, whose usual value is far below `--max-connections`.
pub fn allow_many_descriptors() -> Result<()> {
    resources::raise_open_file_limit().context("cannot raise the limit on open files")
}

/// Removes `folder` if a signal ends the process, since no destructor runs then.
pub fn remove_if_interrupted(folder: &Path) -> io::Result<()> {
    let (mut signals, folder) = (Signals::new([SIGINT, SIGTERM])?, folder.to_owned());
    let watch = move || {
        if let Some(signal) = signals.forever().next() {
            let _ = fs::remove_dir_all(folder);
            let _ = emulate_default_handler(signal);
        }
    };
    thread::Builder::new().spawn(watch)?;
    Ok(())
}
