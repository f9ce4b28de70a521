//! The hook through which a simulation replaces time, threads and random numbers.
//!
//! A simulation runs a whole cluster on one thread of the operating system, and installs its [`Simulator`] for that
//! thread. The server installs none, and pays one read of a thread-local variable for each call.

use std::cell::Cell;
use std::pin::Pin;
use std::task::Waker;
use std::time::{Duration, Instant, SystemTime};

use async_task::Task;

thread_local! {
    static CURRENT: Cell<Option<&'static dyn Simulator>> = const { Cell::new(None) };
}

/// Simulated threads are not preempted: one runs until it calls [`Simulator::block_on`] or [`Simulator::park`]. So a
/// thread must not hold a lock that another needs while it waits.
pub trait Simulator {
    fn now(&self) -> Instant;
    fn wall_time(&self) -> SystemTime;
    fn wake_at(&self, deadline: Instant, waker: Waker);
    fn fill_random(&self, bytes: &mut [u8]);
    /// Stands in for every executor. Dropping the task cancels it.
    fn spawn_task(&self, future: Pin<Box<dyn Future<Output = ()> + Send>>) -> Task<()>;
    /// Returns a waker that unparks the new thread.
    fn spawn_thread(&self, name: &str, run: Box<dyn FnOnce() + Send>) -> Waker;
    /// Returns a waker that unparks the calling thread.
    fn current_thread(&self) -> Waker;
    fn park(&self, timeout: Duration);
    fn block_on(&self, future: Pin<&mut dyn Future<Output = ()>>);
}

/// Sets the simulator of the calling thread.
pub fn install(simulator: Option<&'static dyn Simulator>) {
    CURRENT.set(simulator);
}

/// The simulator of the calling thread, which in the real server is `None`.
#[inline]
pub fn current() -> Option<&'static dyn Simulator> {
    CURRENT.get()
}
