//! One event loop for each core, on which tasks may block, and the sockets of the clients that the loops serve.
//!
//! A task runs its SQL in place, on the thread that read the request. A statement cannot leave its thread once it is
//! running, so when one turns out to be slow, the loop moves instead: a watchdog gives it to a new thread, and the old
//! thread ends with the statement. That is what tokio's scheduler cannot do.

mod admission;
mod descriptors;
mod event_loop;
mod listener;
mod pinning;
mod reactor;
mod socket;
mod threads;
mod watchdog;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub use async_task::Task;
use dolerite_engine::{Limits, limit_temp_files, share_libc_heap};
use dolerite_platform::simulator;

pub use admission::{Admission, ConnectionCounts};
use descriptors::Descriptors;
use event_loop::EventLoop;
pub use event_loop::loop_index;
pub use listener::Listener;
pub use pinning::pin_loops;
pub use socket::{Hangup, Socket};
use threads::ThreadLimits;
use watchdog::WatchdogWaker;

#[derive(Default)]
pub struct Runtime {
    /// There are no loops in a simulation, where the simulator runs every task.
    loops: Vec<Arc<EventLoop>>,
    round_robin: AtomicUsize,
}

impl Runtime {
    /// Starts `count` loops, which run until the process ends.
    pub fn start(count: usize, limits: &Limits) -> io::Result<Self> {
        let mut runtime = Self::default();
        if simulator::current().is_some() {
            return Ok(runtime);
        }
        share_libc_heap();
        limit_temp_files(Descriptors::of_process().for_temp_files());
        let waker = Arc::<WatchdogWaker>::default();
        let threads = ThreadLimits::new(count, limits);
        threads.limit_statements(event_loop::leave_loop);
        for index in 0..count {
            runtime
                .loops
                .push(EventLoop::start(index, waker.clone(), threads.clone())?);
        }
        watchdog::start(runtime.loops.clone(), waker, threads)?;
        Ok(runtime)
    }

    /// Runs `future` on the caller's own loop, or on the first if it has none. Dropping the task cancels it.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) -> Task<()> {
        self.spawn_on(loop_index(), future)
    }

    /// Runs `future` on the next loop in round-robin order.
    pub fn spawn_anywhere(&self, future: impl Future<Output = ()> + Send + 'static) -> Task<()> {
        self.spawn_on(self.next_index(), future)
    }

    fn spawn_on(
        &self,
        index: usize,
        future: impl Future<Output = ()> + Send + 'static,
    ) -> Task<()> {
        match simulator::current() {
            None => self.loops[index].spawn(future),
            Some(simulator) => simulator.spawn_task(Box::pin(future)),
        }
    }

    /// The loop with the fewest connections. With plain round robin, brief connections, such as health checks, could
    /// push the lasting ones onto a few loops.
    fn least_loaded_loop(&self) -> &Arc<EventLoop> {
        let (earlier, later) = self.loops.split_at(self.next_index());
        let least_loaded = later
            .iter()
            .chain(earlier)
            .min_by_key(|event_loop| event_loop.connection_count());
        least_loaded.expect("there is a loop")
    }

    fn next_index(&self) -> usize {
        self.round_robin.fetch_add(1, Relaxed) % self.loops.len().max(1)
    }
}
