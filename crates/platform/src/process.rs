//! Calls on the process, its threads and its sockets that differ between operating systems.

use std::io;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use socket2::{Socket, TcpKeepalive};

pub use threads::ThreadId;

/// How many files the process may have open (`ulimit -n`).
pub fn open_file_limit() -> usize {
    let limit = getrlimit(Resource::Nofile).current;
    limit.map_or(usize::MAX, |limit| limit as usize)
}

/// Makes a TCP connection fail once its peer has acknowledged nothing for `timeout`. Keepalive probes give the peer
/// something to acknowledge while the connection is idle.
pub fn set_peer_timeout(socket: &Socket, timeout: Duration) -> io::Result<()> {
    const SECOND: Duration = Duration::from_secs(1);
    let keepalive = TcpKeepalive::new().with_time(SECOND).with_interval(SECOND);
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(timeout))?;
    // Other systems can limit only the number of probes.
    #[cfg(not(target_os = "linux"))]
    let keepalive = keepalive.with_retries(timeout.as_secs() as u32);
    socket.set_tcp_keepalive(&keepalive)
}

#[cfg(target_os = "linux")]
mod threads {
    use std::{fs, io};

    use rustix::process::{Pid, getpriority_process, setpriority_process};
    use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_setaffinity};

    use crate::topology::Cpus;

    /// A thread of this process, as the scheduler knows it.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub struct ThreadId(Pid);

    impl ThreadId {
        pub fn current() -> Self {
            Self(gettid())
        }

        /// Every thread of the process.
        pub fn all() -> impl Iterator<Item = Self> {
            let id_of =
                |entry: fs::DirEntry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
            let entries = fs::read_dir("/proc/self/task").into_iter().flatten();
            entries.flatten().filter_map(id_of).map(Self)
        }

        /// The CPUs on which the thread may run.
        pub fn affinity(self) -> io::Result<Cpus> {
            let set = sched_getaffinity(Some(self.0))?;
            Ok((0..CpuSet::MAX_CPU)
                .filter(|&cpu| set.is_set(cpu))
                .collect())
        }

        pub fn set_affinity(self, cpus: &Cpus) -> io::Result<()> {
            let mut set = CpuSet::new();
            cpus.0.iter().for_each(|&cpu| set.set(cpu));
            Ok(sched_setaffinity(Some(self.0), &set)?)
        }

        /// Sets the thread's niceness to that of the calling thread plus `increment`.
        pub fn make_nicer_than_caller(self, increment: i32) -> io::Result<()> {
            let niceness = getpriority_process(None)? + increment;
            Ok(setpriority_process(Some(self.0), niceness)?)
        }
    }
}

/// Only Linux lets a thread be pinned to a CPU, and gives each thread a niceness of its own.
#[cfg(not(target_os = "linux"))]
mod threads {
    use std::io;

    use crate::topology::Cpus;

    #[derive(Clone, Copy, PartialEq, Eq)]
    pub struct ThreadId(std::thread::ThreadId);

    fn unsupported<T>() -> io::Result<T> {
        let message = "threads can be pinned and prioritized only on Linux";
        Err(io::Error::new(io::ErrorKind::Unsupported, message))
    }

    impl ThreadId {
        pub fn current() -> Self {
            Self(std::thread::current().id())
        }

        pub fn all() -> impl Iterator<Item = Self> {
            std::iter::empty()
        }

        pub fn affinity(self) -> io::Result<Cpus> {
            unsupported()
        }

        pub fn set_affinity(self, _cpus: &Cpus) -> io::Result<()> {
            unsupported()
        }

        pub fn make_nicer_than_caller(self, _increment: i32) -> io::Result<()> {
            unsupported()
        }
    }
}
