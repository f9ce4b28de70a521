//! One event loop for each core, on which tasks may block.
//!
//! A task runs its SQL in place, on the thread that read the request. A statement cannot leave its thread
//! once it is running, so when one turns out to be slow it is the loop that leaves: a watchdog gives it to
//! a new thread, and the old thread ends with the statement.

mod descriptors;
mod event_loop;
mod listener;
mod pinning;
mod reactor;
mod socket;
mod threads;
mod topology;
mod watchdog;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use async_task::Task;
use dolerite_engine::{Limits, limit_temp_files, share_libc_heap};
use futures_timer::Delay;

use descriptors::Descriptors;
use event_loop::EventLoop;
pub(crate) use event_loop::current_lane;
pub(crate) use listener::{Admission, Listener};
pub use pinning::pin_loops;
pub use socket::{Hangup, Socket};
use threads::Threads;
pub use topology::{Core, Cpus};

pub(crate) struct Runtime {
    loops: Vec<Arc<EventLoop>>,
    next_loop: AtomicUsize,
}

impl Runtime {
    /// The loops run until the process ends.
    pub fn start(count: usize, limits: &Limits) -> io::Result<Self> {
        share_libc_heap();
        limit_temp_files(Descriptors::of_process().for_temp_files());
        let (alert, threads) = (
            Arc::<watchdog::Alert>::default(),
            Threads::new(count, limits),
        );
        threads.cap_statements(event_loop::leave_loop);
        let loops = (0..count).map(|lane| EventLoop::start(lane, alert.clone(), threads.clone()));
        let loops = loops.collect::<io::Result<Vec<_>>>()?;
        watchdog::start(loops.clone(), alert, threads)?;
        let next_loop = AtomicUsize::new(0);
        Ok(Self { loops, next_loop })
    }

    /// On the caller's own loop, if it has one. Dropping the task cancels it.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) -> Task<()> {
        self.loops[current_lane()].spawn(future)
    }

    /// On each loop in turn.
    pub fn spawn_anywhere(&self, future: impl Future<Output = ()> + Send + 'static) -> Task<()> {
        self.loops[self.take_turn()].spawn(future)
    }

    /// The loop with the fewest connections. Mere turns would let brief connections, such as health checks,
    /// push the lasting ones onto a few loops.
    fn next_loop(&self) -> &Arc<EventLoop> {
        let (earlier, later) = self.loops.split_at(self.take_turn());
        let in_turn = later.iter().chain(earlier);
        let idlest = in_turn.min_by_key(|event_loop| event_loop.connections.load(Relaxed));
        idlest.expect("there is a loop")
    }

    fn take_turn(&self) -> usize {
        self.next_loop.fetch_add(1, Relaxed) % self.loops.len()
    }
}

/// `None` if `future` takes longer than `limit`.
pub async fn timeout<T>(limit: Duration, future: impl Future<Output = T>) -> Option<T> {
    let expiry = async {
        Delay::new(limit).await;
        None
    };
    futures_lite::future::or(async { Some(future.await) }, expiry).await
}
