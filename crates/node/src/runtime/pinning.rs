//! `--pin`: a physical core for each event loop, and the other threads on what is left.
//!
//! A thread inherits the CPUs of the one that starts it. So the main thread moves to the background CPUs
//! before it starts any, each loop moves itself to its core, and the watchdog moves away whatever a loop has
//! started.
//!
//! Memory follows: Linux takes a page from the NUMA node of the thread that first touches it, and a loop
//! is on its core before it opens a connection to SQLite or fills a buffer.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::OnceLock;
use std::{fs, io, thread};

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::topology::{Core, Cpus};

/// Like the affinities that it describes, it belongs to the process.
static PLACEMENT: OnceLock<Placement> = OnceLock::new();

#[derive(Debug)]
struct Placement {
    /// The CPU of each loop.
    loops: Vec<usize>,
    background: Cpus,
    allowed: Cpus,
}

/// Pins the loops that start from now on, and returns how many there are to be: `threads`, or one for each
/// core. Call it once, before the process has a second thread.
pub fn pin_loops(threads: Option<NonZeroUsize>) -> io::Result<NonZeroUsize> {
    let allowed = from_kernel(&sched_getaffinity(None)?);
    let mut cores = Core::read_all(Path::new("/"))?;
    for core in &mut cores {
        core.cpus.0.retain(|cpu| allowed.0.contains(cpu));
    }
    cores.retain(|core| !core.cpus.0.is_empty());
    let threads = match threads {
        Some(threads) => threads,
        // A cgroup's quota may pay for fewer.
        None => thread::available_parallelism()?
            .min(NonZeroUsize::new(cores.len()).unwrap_or(NonZeroUsize::MIN)),
    };
    let placement = Placement::choose(&cores, threads.get())?;
    confine(None, &placement.background)?;
    let loops = Cpus::from_iter(placement.loops.iter().copied());
    let background = &placement.background;
    tracing::info!("event loops are pinned to CPUs {loops}, and other threads to {background}");
    PLACEMENT.set(placement).expect("it is called once");
    Ok(threads)
}

impl Placement {
    /// The loops take the last cores, which fills one NUMA node before the next and spares CPU 0, where the
    /// kernel does its own chores.
    fn choose(cores: &[Core], threads: usize) -> io::Result<Self> {
        let allowed = Cpus::of(cores);
        let Some(spare_count) = cores.len().checked_sub(threads) else {
            let count = cores.len();
            return Err(io::Error::other(format!(
                "--pin needs a physical core for each of {threads} event loops, but the CPUs that the \
                 server may use ({allowed}) make {count}; lower --threads"
            )));
        };
        let (spare, taken) = cores.split_at(spare_count);
        let loops: Vec<usize> = taken.iter().map(Core::first_cpu).collect();
        let siblings = allowed.0.iter().copied().filter(|cpu| !loops.contains(cpu));
        let choices = [Cpus::of(spare), siblings.collect()];
        let background = choices.into_iter().find(|cpus| !cpus.0.is_empty());
        Ok(Self {
            loops,
            background: background.unwrap_or_else(|| allowed.clone()),
            allowed,
        })
    }
}

/// Moves the calling thread to the core of a loop.
pub(super) fn enter_core(lane: usize) {
    if let Some(cpu) = PLACEMENT.get().map(|placement| placement.loops[lane])
        && let Err(error) = confine(None, &Cpus::from_iter([cpu]))
    {
        tracing::warn!("cannot pin event loop {lane} to CPU {cpu}: {error}");
    }
}

/// Lets a thread that has lost its loop run anywhere. The background CPUs are too few for every slow
/// statement, and commits wait for the threads there.
pub(super) fn release(thread: Pid) {
    if let Some(placement) = PLACEMENT.get() {
        // It may have ended already.
        let _ = confine(Some(thread), &placement.allowed);
    }
}

/// Moves the threads that have inherited a loop's core to the background CPUs.
pub(super) fn evict_strays(is_loop: impl Fn(Pid) -> bool) {
    let Some(placement) = PLACEMENT.get() else {
        return;
    };
    let is_on_a_loops_core = |thread| {
        let has_one = |set: CpuSet| placement.loops.iter().any(|&cpu| set.is_set(cpu));
        sched_getaffinity(Some(thread)).is_ok_and(|set| set.count() == 1 && has_one(set))
    };
    let entries = fs::read_dir("/proc/self/task").into_iter().flatten();
    let id_of = |entry: fs::DirEntry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
    for thread in entries.flatten().filter_map(id_of) {
        // In this order, since a thread becomes a loop's before it enters the core.
        if is_on_a_loops_core(thread) && !is_loop(thread) {
            let _ = confine(Some(thread), &placement.background);
        }
    }
}

fn confine(thread: Option<Pid>, cpus: &Cpus) -> io::Result<()> {
    let mut set = CpuSet::new();
    cpus.0.iter().for_each(|&cpu| set.set(cpu));
    Ok(sched_setaffinity(thread, &set)?)
}

fn from_kernel(set: &CpuSet) -> Cpus {
    (0..CpuSet::MAX_CPU)
        .filter(|&cpu| set.is_set(cpu))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The loops' CPUs and the background's, on cores that are separated by spaces.
    fn place(cores: &str, threads: usize) -> (Vec<usize>, String) {
        let core = |cpus: &str| Core {
            cpus: cpus.parse().unwrap(),
            socket: 0,
            numa_node: 0,
        };
        let cores: Vec<Core> = cores.split(' ').map(core).collect();
        let placement = Placement::choose(&cores, threads).unwrap();
        (placement.loops, placement.background.to_string())
    }

    #[test]
    fn other_threads_get_spare_cores_or_else_siblings_or_else_all() {
        assert_eq!(place("0,4 1,5 2,6 3,7", 2), (vec![2, 3], "0-1,4-5".into()));
        assert_eq!(place("0-1 2-3 4-5", 3), (vec![0, 2, 4], "1,3,5".into()));
        assert_eq!(place("0 1 2", 3), (vec![0, 1, 2], "0-2".into()));
    }
}
