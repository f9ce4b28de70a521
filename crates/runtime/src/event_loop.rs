//! An event loop: a queue of tasks and a set of sockets, which belong to whichever thread is running the loop.
//!
//! A loop counts a *step* at each start and each end of a task, so the count is odd while a task runs. The thread that
//! moves the count from odd to even owns the loop. That is either the thread that has just finished the task, or a new
//! one that takes the loop over because the task is slow.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use async_task::{Runnable, ScheduleInfo, Task, WithInfo};
use dolerite_engine::SqlThread;
use dolerite_platform::process::ThreadId;
use mio::Token;
use mio::net::TcpStream;
use parking_lot::Mutex;

use crate::pinning;
use crate::reactor::{Reactor, Readiness};
use crate::threads::ThreadLimits;
use crate::watchdog::WatchdogWaker;

/// A thread that has lost its loop gets about a third of the CPU time that a loop does.
const SLOW_THREAD_NICENESS: i32 = 5;
/// Under overload, a thread that has lost its loop gets almost no CPU time while others want it.
const OVERLOADED_NICENESS: i32 = 19;

/// How many replies are held back to be sent together.
const REPLIES_PER_BATCH: usize = 16;
/// One in this many tasks that are woken by another task goes to the back of the queue. Writers from other loops could
/// otherwise pass the write lock among themselves here for ever, ahead of this loop's own clients.
const HANDOFFS_PER_YIELD: usize = 16;

thread_local! {
    /// Whether the running task is about to yield in order to send its reply with the next batch.
    static JOINS_REPLY_BATCH: Cell<bool> = const { Cell::new(false) };
    static CURRENT: RefCell<Option<Arc<EventLoop>>> = const { RefCell::new(None) };
}

/// The alignment keeps two loops from sharing a cache line.
#[repr(align(128))]
pub(crate) struct EventLoop {
    index: usize,
    reactor: Reactor,
    connections: AtomicUsize,
    queue: Mutex<Queue>,
    step: AtomicU64,
    /// The latest step at which a thread has been started to take the loop over.
    takeover_step: AtomicU64,
    owner: Mutex<Option<Owner>>,
    watchdog: Arc<WatchdogWaker>,
    threads: Arc<ThreadLimits>,
}

/// The thread that runs a loop, as the operating system and the engine know it.
struct Owner {
    id: ThreadId,
    sql: Arc<SqlThread>,
}

#[derive(Default)]
struct Queue {
    tasks: VecDeque<Runnable>,
    /// Tasks that have a reply ready, and wait to send it together with others.
    reply_batch: Vec<Runnable>,
    handoffs: usize,
    is_asleep: bool,
}

/// The index of the loop that this thread runs, or 0 if it runs none.
#[inline]
pub fn loop_index() -> usize {
    CURRENT.with_borrow(|current| current.as_ref().map_or(0, |event_loop| event_loop.index))
}

pub(crate) fn is_in_task(step: u64) -> bool {
    step % 2 == 1
}

/// Gives the caller's loop to a new thread at once, for a task that is about to block. Returns whether that worked.
pub(crate) fn leave_loop() -> bool {
    let leave = |here: &Arc<EventLoop>| {
        // The step is read first, because a thread that takes over becomes the owner before it starts a task.
        let step = here.step();
        let has_left = !is_in_task(step) || !here.is_run_by(ThreadId::current());
        has_left || here.take_over(step).is_ok()
    };
    CURRENT.with_borrow(|current| current.as_ref().is_none_or(leave))
}

/// Whether the running task should yield before it sends its reply. If so, it is polled again within a few tasks.
///
/// Replies that leave together wake a sleeping client once and not once each, and the processor's caches
/// are not traded between SQLite and the kernel's network code for every request.
pub(crate) fn join_reply_batch() -> bool {
    let has_other_tasks = |here: &Arc<EventLoop>| !here.queue.lock().tasks.is_empty();
    let joins = CURRENT.with_borrow(|current| current.as_ref().is_some_and(has_other_tasks));
    JOINS_REPLY_BATCH.set(joins);
    joins
}

impl Queue {
    fn push_handoff(&mut self, task: Runnable) {
        self.handoffs = (self.handoffs + 1) % HANDOFFS_PER_YIELD;
        match self.handoffs {
            0 => self.tasks.push_back(task),
            _ => self.tasks.push_front(task),
        }
    }

    fn release_reply_batch(&mut self) {
        while let Some(task) = self.reply_batch.pop() {
            self.tasks.push_front(task);
        }
    }
}

impl EventLoop {
    pub fn start(
        index: usize,
        watchdog: Arc<WatchdogWaker>,
        threads: Arc<ThreadLimits>,
    ) -> io::Result<Arc<Self>> {
        // The first thread gets the loop as any later one does, by taking it over from a task.
        let event_loop = Arc::new(Self {
            index,
            reactor: Reactor::new()?,
            connections: AtomicUsize::new(0),
            queue: Mutex::default(),
            step: AtomicU64::new(1),
            takeover_step: AtomicU64::new(0),
            owner: Mutex::default(),
            watchdog,
            threads,
        });
        event_loop.take_over(1)?;
        Ok(event_loop)
    }

    pub fn reactor(&self) -> &Reactor {
        &self.reactor
    }

    pub fn connection_count(&self) -> usize {
        self.connections.load(Relaxed)
    }

    pub fn add_connection(&self, stream: &mut TcpStream) -> io::Result<(Token, Arc<Readiness>)> {
        let registration = self.reactor.register(stream)?;
        self.connections.fetch_add(1, Relaxed);
        Ok(registration)
    }

    pub fn remove_connection(&self, token: Token) {
        self.connections.fetch_sub(1, Relaxed);
        self.reactor.deregister(token);
    }

    /// Moves the loop to a new thread, unless the task that was running at `step` ends first.
    pub fn take_over(self: &Arc<Self>, step: u64) -> io::Result<()> {
        if self.takeover_step.fetch_max(step, AcqRel) >= step {
            return Ok(());
        }
        let event_loop = self.clone();
        let run = move || {
            if event_loop.end_task(step) {
                event_loop.replace_owner();
                pinning::pin_to_core(event_loop.index);
                CURRENT.set(Some(event_loop.clone()));
                event_loop.run();
            }
        };
        let spawned = self.threads.spawn(format!("loop-{}", self.index), run);
        spawned.inspect_err(|_| self.takeover_step.store(0, Release))
    }

    /// Makes the calling thread the owner, and lowers the priority of the previous one.
    fn replace_owner(&self) {
        let owner = Owner {
            id: ThreadId::current(),
            sql: SqlThread::current(),
        };
        let Some(previous) = self.owner.lock().replace(owner) else {
            return;
        };
        previous.sql.mark_slow();
        pinning::unpin(previous.id);
        let niceness = match self.threads.is_overloaded() {
            true => OVERLOADED_NICENESS,
            false => SLOW_THREAD_NICENESS,
        };
        // The thread may have ended already.
        let _ = previous.id.make_nicer_than_caller(niceness);
    }

    /// Interrupts the running statement. This is the last resort when no thread can take the loop over.
    pub fn fail_statement(&self) {
        if let Some(owner) = &*self.owner.lock() {
            owner.sql.interrupt();
        }
    }

    pub fn is_run_by(&self, thread: ThreadId) -> bool {
        self.owner
            .lock()
            .as_ref()
            .is_some_and(|owner| owner.id == thread)
    }

    pub fn step(&self) -> u64 {
        self.step.load(Acquire)
    }

    /// Returns whether the caller now owns the loop.
    fn end_task(&self, step: u64) -> bool {
        self.step
            .compare_exchange(step, step + 1, AcqRel, Acquire)
            .is_ok()
    }

    pub fn is_asleep(&self) -> bool {
        self.queue.lock().is_asleep
    }

    /// Returns when the loop has been taken over.
    fn run(&self) {
        loop {
            self.wait_for_events();
            // Tasks that are woken during a round do not lengthen it, so that sockets are polled regularly.
            let round = self.queue.lock().tasks.len();
            for task in (0..round).map_while(|_| self.next_task()) {
                let step = self.step() + 1;
                self.step.store(step, Release);
                task.run();
                if !self.end_task(step) {
                    return;
                }
            }
        }
    }

    fn next_task(&self) -> Option<Runnable> {
        let mut queue = self.queue.lock();
        if queue.reply_batch.len() >= REPLIES_PER_BATCH {
            queue.release_reply_batch();
        }
        queue.tasks.pop_front()
    }

    fn wait_for_events(&self) {
        let mut queue = self.queue.lock();
        queue.release_reply_batch();
        queue.is_asleep = queue.tasks.is_empty();
        let timeout = (!queue.is_asleep).then_some(Duration::ZERO);
        drop(queue);
        self.reactor.poll(timeout, || {
            self.queue.lock().is_asleep = false;
            self.watchdog.wake();
        });
    }

    pub fn spawn(self: &Arc<Self>, future: impl Future<Output = ()> + Send + 'static) -> Task<()> {
        let home = self.clone();
        let schedule = move |task: Runnable, info: ScheduleInfo| {
            CURRENT.with_borrow(|current| match current {
                // One task wakes another when it passes on the write lock. Running the next writer here and now
                // spares a wait for another core, during which nobody would be writing.
                Some(here) if is_in_task(here.step()) && !info.woken_while_running => {
                    here.enqueue(|queue| queue.push_handoff(task));
                }
                _ if JOINS_REPLY_BATCH.take() => home.enqueue(|queue| queue.reply_batch.push(task)),
                _ => home.enqueue(|queue| queue.tasks.push_back(task)),
            });
        };
        let (first_run, task) = async_task::spawn(future, WithInfo(schedule));
        self.enqueue(|queue| queue.tasks.push_back(first_run));
        task
    }

    fn enqueue(&self, push: impl FnOnce(&mut Queue)) {
        let mut queue = self.queue.lock();
        push(&mut queue);
        if std::mem::take(&mut queue.is_asleep) {
            drop(queue);
            self.reactor.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures_lite::future::yield_now;

    use super::*;

    #[test]
    fn tasks_that_keep_waking_each_other_let_others_run() {
        let threads = ThreadLimits::new(1, &dolerite_engine::Limits::default());
        let event_loop = EventLoop::start(0, Arc::default(), threads).unwrap();
        let (ping, mut pings) = tokio::sync::mpsc::unbounded_channel();
        let (pong, mut pongs) = tokio::sync::mpsc::unbounded_channel();
        let _one = event_loop
            .spawn(async move { while pings.recv().await.is_some() && pong.send(()).is_ok() {} });
        let (done, outcome) = mpsc::channel();
        let _other = event_loop
            .spawn(async move { while ping.send(()).is_ok() && pongs.recv().await.is_some() {} });
        let _bystander = event_loop.spawn(async move {
            for _ in 0..100 {
                yield_now().await;
            }
            done.send(()).unwrap();
        });
        outcome.recv_timeout(Duration::from_secs(60)).unwrap();
    }
}
