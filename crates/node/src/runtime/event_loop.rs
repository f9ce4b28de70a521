//! A queue of tasks and a set of sockets, which belong to whichever thread is running the loop.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize};
use std::time::Duration;

use async_task::{Runnable, ScheduleInfo, Task, WithInfo};
use dolerite_engine::SqlThread;
use parking_lot::Mutex;
use rustix::process::Pid;

use super::pinning;
use super::reactor::Reactor;
use super::threads::Threads;
use super::watchdog::Alert;

/// A thread that has lost its loop gets about a third of the CPU time that a loop does.
const SLOW_THREAD_NICENESS: i32 = 5;
/// One of a crowd gets next to none while others want it.
const CROWD_NICENESS: i32 = 19;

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
    /// The latest beat for which a new thread has been started.
    relieved_beat: AtomicU64,
    thread_id: AtomicI32,
    thread: Mutex<Option<Arc<SqlThread>>>,
    alert: Arc<Alert>,
    threads: Arc<Threads>,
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

/// For a task that is about to block: gives its loop to a new thread at once. Returns whether that worked.
pub(super) fn leave_loop() -> bool {
    let leave = |here: &Arc<EventLoop>| {
        // Read first: a thread that has taken over names itself before it starts a task.
        let beat = here.beat();
        let has_left = beat.is_multiple_of(2) || !here.is_run_by(rustix::thread::gettid());
        has_left || here.take_over(beat).is_ok()
    };
    CURRENT.with_borrow(|current| current.as_ref().is_none_or(leave))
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
    pub fn start(lane: usize, alert: Arc<Alert>, threads: Arc<Threads>) -> io::Result<Arc<Self>> {
        let event_loop = Arc::new(Self {
            lane,
            reactor: Reactor::new()?,
            connections: AtomicUsize::new(0),
            queue: Mutex::default(),
            beat: AtomicU64::new(1),
            relieved_beat: AtomicU64::new(0),
            thread_id: AtomicI32::new(0),
            thread: Mutex::default(),
            alert,
            threads,
        });
        event_loop.take_over(1)?;
        Ok(event_loop)
    }

    /// Moves the loop to a new thread, unless the task that was running at `beat` ends first.
    pub fn take_over(self: &Arc<Self>, beat: u64) -> io::Result<()> {
        if self.relieved_beat.fetch_max(beat, AcqRel) >= beat {
            return Ok(());
        }
        let event_loop = self.clone();
        let run = move || {
            if event_loop.end_beat(beat) {
                event_loop.demote_previous_thread();
                pinning::enter_core(event_loop.lane);
                CURRENT.set(Some(event_loop.clone()));
                event_loop.run();
            }
        };
        let spawned = self.threads.spawn(format!("loop-{}", self.lane), run);
        spawned.inspect_err(|_| self.relieved_beat.store(0, Release))
    }

    fn demote_previous_thread(&self) {
        let previous = self.thread.lock().replace(SqlThread::current());
        previous.inspect(|thread| thread.note_slow());
        let own_id = rustix::thread::gettid().as_raw_pid();
        if let Some(previous) = Pid::from_raw(self.thread_id.swap(own_id, AcqRel)) {
            pinning::release(previous);
            let niceness = rustix::process::getpriority_process(None).unwrap_or_default();
            let more = match self.threads.is_crowded() {
                true => CROWD_NICENESS,
                false => SLOW_THREAD_NICENESS,
            };
            // It may have ended already.
            let _ = rustix::process::setpriority_process(Some(previous), niceness + more);
        }
    }

    /// The last resort when no thread can take the loop over.
    pub fn fail_statement(&self) {
        self.thread
            .lock()
            .iter()
            .for_each(|thread| thread.want_back());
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
        let threads = Threads::new(1, &dolerite_engine::Limits::default());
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
