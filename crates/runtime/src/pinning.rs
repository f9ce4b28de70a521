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
use std::{io, thread};

use dolerite_platform::process::ThreadId;
use dolerite_platform::topology::{Core, Cpus};

/// This is global because the affinities that it describes belong to the process.
static PINNING: OnceLock<Pinning> = OnceLock::new();

#[derive(Debug)]
struct Pinning {
    /// The CPU of each loop.
    loops: Vec<usize>,
    background: Cpus,
    allowed: Cpus,
}

/// Pins the loops that start from now on, and returns how many there are to be: `threads`, or one for each
/// core. Call it once, before the process has a second thread.
pub fn pin_loops(threads: Option<NonZeroUsize>) -> io::Result<NonZeroUsize> {
    let allowed = ThreadId::current().affinity()?;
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
    let pinning = Pinning::choose(&cores, threads.get())?;
    ThreadId::current().set_affinity(&pinning.background)?;
    let loops = Cpus::from_iter(pinning.loops.iter().copied());
    let background = &pinning.background;
    tracing::info!("event loops are pinned to CPUs {loops}, and other threads to {background}");
    PINNING.set(pinning).expect("the loops are pinned once");
    Ok(threads)
}

impl Pinning {
    /// The loops take the last cores, which fills one NUMA node before the next and spares CPU 0, where the
    /// kernel does its own housekeeping.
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
pub(crate) fn pin_to_core(loop_index: usize) {
    if let Some(cpu) = PINNING.get().map(|pinning| pinning.loops[loop_index])
        && let Err(error) = ThreadId::current().set_affinity(&Cpus::from_iter([cpu]))
    {
        tracing::warn!("cannot pin event loop {loop_index} to CPU {cpu}: {error}");
    }
}

/// Lets a thread that has lost its loop run anywhere. The background CPUs are too few for every slow
/// statement, and commits wait for the threads there.
pub(crate) fn unpin(thread: ThreadId) {
    if let Some(pinning) = PINNING.get() {
        // The thread may have ended already.
        let _ = thread.set_affinity(&pinning.allowed);
    }
}

/// Moves the threads that have inherited a loop's core to the background CPUs.
pub(crate) fn evict_other_threads(is_loop: impl Fn(ThreadId) -> bool) {
    let Some(pinning) = PINNING.get() else {
        return;
    };
    let is_a_loops_core =
        |Cpus(cpus)| cpus.len() == 1 && pinning.loops.iter().any(|cpu| cpus.contains(cpu));
    for thread in ThreadId::all() {
        // The affinity is read first, because a thread takes its loop over before it moves to the loop's core.
        if thread.affinity().is_ok_and(is_a_loops_core) && !is_loop(thread) {
            let _ = thread.set_affinity(&pinning.background);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the CPUs of the loops and those of the other threads. `cores` are separated by spaces.
    fn place(cores: &str, threads: usize) -> (Vec<usize>, String) {
        let core = |cpus: &str| Core {
            cpus: cpus.parse().unwrap(),
            socket: 0,
            numa_node: 0,
        };
        let cores: Vec<Core> = cores.split(' ').map(core).collect();
        let pinning = Pinning::choose(&cores, threads).unwrap();
        (pinning.loops, pinning.background.to_string())
    }

    #[test]
    fn other_threads_get_spare_cores_or_else_siblings_or_else_all() {
        assert_eq!(place("0,4 1,5 2,6 3,7", 2), (vec![2, 3], "0-1,4-5".into()));
        assert_eq!(place("0-1 2-3 4-5", 3), (vec![0, 2, 4], "1,3,5".into()));
        assert_eq!(place("0 1 2", 3), (vec![0, 1, 2], "0-2".into()));
    }
}
