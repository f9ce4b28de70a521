//! A queue of tasks and a set of sockets, which belong to whichever thread is running the loop.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize};
use std::time::Duration;
use std::{io, thread};

use async_task::{Runnable, ScheduleInfo, Task, WithInfo};
use parking_lot::Mutex;
use rustix::process::Pid;

use super::pinning;
use super::reactor::Reactor;
use super::watchdog::Alert;

/// As much as a main thread has, which is what SQLite's limits on nesting are made for.
const STACK_SIZE: usize = 8 << 20;
/// A thread that has lost its loop gets about a third of the CPU time that a loop does.
const SLOW_THREAD_NICENESS: i32 = 5;

/// How many replies are held back to be sent together.
const REPLIES_PER_BURST: usize = 16;
/// One in this many handovers waits at the back. Writers that come from other loops could otherwise pass the
/// turn on here for ever, ahead of this loop's own clients.
const HANDOVERS_PER_WAIT: usize = 16;

thread_local! {
    /// The running task is about to yield, and wants its next turn in the next burst.
    static WANTS_BURST: Cell<bool> = const { Cell::new(false) };
    static CURRENT: RefCell<Option<Arc<EventLoop>>> = const { RefCell::new(None) };
}

/// Aligned so that no two loops share a cache line.
#[repr(align(128))]
pub(super) struct EventLoop {
    lane: usize,
    pub reactor: Reactor,
    pub connections: AtomicUsize,
    queue: Mutex<Queue>,
    /// Counts up at each start and end of a task, so it is odd while one runs. Whoever moves it from odd
    /// to even has the loop.
    beat: AtomicU64,
    thread_id: AtomicI32,
    alert: Arc<Alert>,
}

#[derive(Default)]
struct Queue {
    tasks: VecDeque<Runnable>,
    /// Tasks that have a reply ready.
    burst: Vec<Runnable>,
    handovers: usize,
    is_asleep: bool,
}

/// The number of the loop that this thread runs.
pub(crate) fn current_lane() -> usize {
    CURRENT.with_borrow(|current| current.as_ref().map_or(0, |event_loop| event_loop.lane))
}

/// Whether the running task should yield before it sends. If so, it is polled again within a few tasks.
///
/// Replies that leave together wake a sleeping client once and not once each, and the processor's caches
/// are not traded between SQLite and the kernel's network code for every request.
pub(super) fn join_burst() -> bool {
    let has_company = |here: &Arc<EventLoop>| !here.queue.lock().tasks.is_empty();
    let joins = CURRENT.with_borrow(|current| current.as_ref().is_some_and(has_company));
    WANTS_BURST.set(joins);
    joins
}

impl Queue {
    fn hand_over(&mut self, task: Runnable) {
        self.handovers = (self.handovers + 1) % HANDOVERS_PER_WAIT;
        match self.handovers {
            0 => self.tasks.push_back(task),
            _ => self.tasks.push_front(task),
        }
    }

    fn release_burst(&mut self) {
        while let Some(task) = self.burst.pop() {
            self.tasks.push_front(task);
        }
    }
}

impl EventLoop {
    pub fn start(lane: usize, alert: Arc<Alert>) -> io::Result<Arc<Self>> {
        let event_loop = Arc::new(Self {
            lane,
            reactor: Reactor::new()?,
            connections: AtomicUsize::new(0),
            queue: Mutex::default(),
            beat: AtomicU64::new(1),
            thread_id: AtomicI32::new(0),
            alert,
        });
        event_loop.take_over(1)?;
        Ok(event_loop)
    }

    /// Moves the loop to a new thread, unless the task that was running at `beat` ends first.
    pub fn take_over(self: &Arc<Self>, beat: u64) -> io::Result<()> {
        let event_loop = self.clone();
        let builder = thread::Builder::new().name(format!("loop-{}", self.lane));
        let run = move || {
            if event_loop.end_beat(beat) {
                event_loop.demote_previous_thread();
                pinning::enter_core(event_loop.lane);
                CURRENT.set(Some(event_loop.clone()));
                event_loop.run();
            }
        };
        builder.stack_size(STACK_SIZE).spawn(run).map(drop)
    }

    fn demote_previous_thread(&self) {
        let own_id = rustix::thread::gettid().as_raw_pid();
        if let Some(previous) = Pid::from_raw(self.thread_id.swap(own_id, AcqRel)) {
            pinning::release(previous);
            let niceness = rustix::process::getpriority_process(None).unwrap_or_default();
            // It may have ended already.
            let _ = rustix::process::setpriority_process(
                Some(previous),
                niceness + SLOW_THREAD_NICENESS,
            );
        }
    }

    pub fn is_run_by(&self, thread: Pid) -> bool {
        self.thread_id.load(Acquire) == thread.as_raw_pid()
    }

    pub fn beat(&self) -> u64 {
        self.beat.load(Acquire)
    }

    fn end_beat(&self, beat: u64) -> bool {
        let ended = self.beat.compare_exchange(beat, beat + 1, AcqRel, Acquire);
        ended.is_ok()
    }

    pub fn is_asleep(&self) -> bool {
        self.queue.lock().is_asleep
    }

    /// Returns when the loop has been taken over.
    fn run(&self) {
        loop {
            self.wait_for_events();
            // A round does not grow with the tasks that come up in it, so that sockets get their turn.
            let round = self.queue.lock().tasks.len();
            for task in (0..round).map_while(|_| self.next_task()) {
                let beat = self.beat() + 1;
                self.beat.store(beat, Release);
                task.run();
                if !self.end_beat(beat) {
                    return;
                }
            }
        }
    }

    fn next_task(&self) -> Option<Runnable> {
        let mut queue = self.queue.lock();
        if queue.burst.len() >= REPLIES_PER_BURST {
            queue.release_burst();
        }
        queue.tasks.pop_front()
    }

    fn wait_for_events(&self) {
        let mut queue = self.queue.lock();
        queue.release_burst();
        queue.is_asleep = queue.tasks.is_empty();
        let timeout = (!queue.is_asleep).then_some(Duration::ZERO);
        drop(queue);
        self.reactor.poll(timeout, || {
            self.queue.lock().is_asleep = false;
            self.alert.raise();
        });
    }

    pub fn spawn(self: &Arc<Self>, future: impl Future<Output = ()> + Send + 'static) -> Task<()> {
        let home = self.clone();
        let schedule = move |task: Runnable, info: ScheduleInfo| {
            CURRENT.with_borrow(|current| match current {
                // One task wakes another when it passes on the turn to write. Running the next writer here
                // and now spares a wait for another core, during which nobody would be writing.
                Some(here) if here.beat() % 2 == 1 && !info.woken_while_running => {
                    here.enqueue(|queue| queue.hand_over(task));
                }
                _ if WANTS_BURST.take() => home.enqueue(|queue| queue.burst.push(task)),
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
        let event_loop = EventLoop::start(0, Arc::default()).unwrap();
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
