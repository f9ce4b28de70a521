//! Threads, and the ways in which they wait. These behave like their namesakes in `std` and `parking_lot`.
//!
//! A thread that is started here must also wait through this module only. Any other wait, such as on a channel of
//! `std`, would stop a whole simulation.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use async_task::{Runnable, Task};
use parking_lot::{Mutex, MutexGuard};

use crate::{clock, simulator};

/// A handle with which a thread can be unparked.
#[derive(Clone)]
pub struct Thread(ThreadKind);

#[derive(Clone)]
enum ThreadKind {
    Real(std::thread::Thread),
    Simulated(Waker),
}

impl Thread {
    pub fn unpark(&self) {
        match &self.0 {
            ThreadKind::Real(thread) => thread.unpark(),
            ThreadKind::Simulated(waker) => waker.wake_by_ref(),
        }
    }
}

/// Dropping the handle detaches its thread.
pub struct JoinHandle {
    thread: Thread,
    end: ThreadEnd,
}

enum ThreadEnd {
    Real(std::thread::JoinHandle<()>),
    Simulated(Arc<(Mutex<bool>, Condvar)>),
}

impl JoinHandle {
    pub fn thread(&self) -> &Thread {
        &self.thread
    }

    /// Fails if the thread has panicked.
    pub fn join(self) -> std::thread::Result<()> {
        match self.end {
            ThreadEnd::Real(handle) => handle.join(),
            ThreadEnd::Simulated(end) => {
                let mut has_ended = end.0.lock();
                while !*has_ended {
                    end.1.wait(&mut has_ended);
                }
                Ok(())
            }
        }
    }
}

pub fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle> {
    let Some(simulator) = simulator::current() else {
        let handle = std::thread::Builder::new()
            .name(name.to_owned())
            .spawn(run)?;
        return Ok(JoinHandle {
            thread: Thread(ThreadKind::Real(handle.thread().clone())),
            end: ThreadEnd::Real(handle),
        });
    };
    let end = Arc::new((Mutex::new(false), Condvar::default()));
    let own_end = end.clone();
    let run = move || {
        run();
        *own_end.0.lock() = true;
        own_end.1.notify_all();
    };
    Ok(JoinHandle {
        thread: Thread(ThreadKind::Simulated(
            simulator.spawn_thread(name, Box::new(run)),
        )),
        end: ThreadEnd::Simulated(end),
    })
}

/// Runs `work` on a new thread, and returns a future for its result. Dropping the future cancels work that has not
/// begun.
pub fn spawn_blocking<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<Task<T>> {
    // The future is ready at its first poll, so it is never scheduled again.
    let (runnable, result) = async_task::spawn(async { work() }, drop::<Runnable>);
    spawn(name, || _ = runnable.run())?;
    Ok(result)
}

pub fn current() -> Thread {
    Thread(match simulator::current() {
        None => ThreadKind::Real(std::thread::current()),
        Some(simulator) => ThreadKind::Simulated(simulator.current_thread()),
    })
}

pub fn park_timeout(timeout: Duration) {
    match simulator::current() {
        None => std::thread::park_timeout(timeout),
        Some(simulator) => simulator.park(timeout),
    }
}

pub fn sleep(duration: Duration) {
    match simulator::current() {
        None => std::thread::sleep(duration),
        Some(_) => block_on(async {
            // A loop that sleeps for no time must still let the simulation's other threads run.
            futures_lite::future::yield_now().await;
            clock::sleep(duration).await;
        }),
    }
}

/// Blocks the calling thread until `future` is ready.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let Some(simulator) = simulator::current() else {
        return futures_lite::future::block_on(future);
    };
    let mut output = None;
    simulator.block_on(pin!(async { output = Some(future.await) }));
    output.expect("the future has completed")
}

/// A condition variable. As with any other, a wait may end although the condition does not hold.
#[derive(Default)]
pub struct Condvar {
    real: parking_lot::Condvar,
    simulated_waiters: Mutex<Vec<Waker>>,
}

pub struct WaitTimeoutResult(bool);

impl WaitTimeoutResult {
    pub fn timed_out(&self) -> bool {
        self.0
    }
}

impl Condvar {
    #[inline]
    pub fn notify_one(&self) {
        match simulator::current() {
            None => _ = self.real.notify_one(),
            Some(_) => self.notify_all(),
        }
    }

    pub fn notify_all(&self) {
        match simulator::current() {
            None => _ = self.real.notify_all(),
            Some(_) => self
                .simulated_waiters
                .lock()
                .drain(..)
                .for_each(Waker::wake),
        }
    }

    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        self.wait_for(guard, Duration::MAX);
    }

    pub fn wait_until<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        deadline: Instant,
    ) -> WaitTimeoutResult {
        self.wait_for(guard, deadline.saturating_duration_since(clock::now()))
    }

    pub fn wait_for<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        timeout: Duration,
    ) -> WaitTimeoutResult {
        if simulator::current().is_none() {
            return WaitTimeoutResult(self.real.wait_for(guard, timeout).timed_out());
        }
        // A waiter has been notified once its waker has left the list.
        let mut is_listed = false;
        let notified = poll_fn(|context| {
            let mut waiters = self.simulated_waiters.lock();
            if !waiters
                .iter()
                .any(|waiter| waiter.will_wake(context.waker()))
            {
                if is_listed {
                    return Poll::Ready(());
                }
                waiters.push(context.waker().clone());
            }
            is_listed = true;
            Poll::Pending
        });
        let outcome = MutexGuard::unlocked(guard, || block_on(clock::timeout(timeout, notified)));
        WaitTimeoutResult(outcome.is_none())
    }
}
