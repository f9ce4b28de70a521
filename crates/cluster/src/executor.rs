//! Runs the cluster's tasks: on a thread of their own, so that no client can delay a heartbeat, or in a simulation on
//! the simulator.

use std::io;

use dolerite_platform::simulator;
use dolerite_platform::thread::{self, JoinHandle};
use futures_lite::future::or;
use futures_util::future::{MapErr, TryFutureExt};
use tokio::runtime::{Builder, EnterGuard, Handle};
use tokio::sync::oneshot::error::RecvError;
use tokio::sync::{oneshot, watch};

#[derive(Clone)]
pub(crate) struct Executor {
    /// There is no runtime in a simulation.
    runtime: Option<Handle>,
    stopped: watch::Receiver<()>,
}

/// Dropping the guard cancels every task of its executor.
pub(crate) struct ExecutorGuard {
    stop: watch::Sender<()>,
    thread: Option<JoinHandle>,
}

impl Executor {
    pub fn start() -> io::Result<(Self, ExecutorGuard)> {
        let (stop, stopped) = watch::channel(());
        let mut executor = Self {
            runtime: None,
            stopped: stopped.clone(),
        };
        let mut guard = ExecutorGuard { stop, thread: None };
        if simulator::current().is_none() {
            let runtime = Builder::new_current_thread().enable_io().build()?;
            executor.runtime = Some(runtime.handle().clone());
            guard.thread = Some(thread::spawn("raft", move || {
                runtime.block_on(until_closed(stopped));
                // A stop must not wait for the look-up of a host name.
                runtime.shutdown_background();
            })?);
        }
        Ok((executor, guard))
    }

    /// Lets the caller open sockets that this executor watches.
    pub fn enter(&self) -> Option<EnterGuard<'_>> {
        self.runtime.as_ref().map(Handle::enter)
    }

    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        if let Some(runtime) = &self.runtime {
            runtime.spawn(future);
        } else if let Some(simulator) = simulator::current() {
            let task = or(until_closed(self.stopped.clone()), future);
            simulator.spawn_task(Box::pin(task)).detach();
        }
    }

    /// Runs `future` to its end on this executor, for a caller on any other.
    pub fn run<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        future: F,
    ) -> Remote<T> {
        let (sender, output) = oneshot::channel();
        self.spawn(async move { _ = sender.send(future.await) });
        output.map_err(|_| io::Error::other("the server is stopping"))
    }
}

/// The output of a task. The type does not name the task's future, which keeps the types of its callers shallow.
type Remote<T> = MapErr<oneshot::Receiver<T>, fn(RecvError) -> io::Error>;

impl ExecutorGuard {
    /// Cancels every task, and waits until that is done.
    pub fn stop(self) {
        drop(self.stop);
        if let Some(thread) = self.thread {
            thread.join().expect("the cluster's thread panicked");
        }
    }
}

async fn until_closed(mut channel: watch::Receiver<()>) {
    while channel.changed().await.is_ok() {}
}

/// Runs `work`, which may wait for the disk, on a new thread.
pub(crate) async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    Ok(thread::spawn_blocking("raft-files", work)?.await)
}
