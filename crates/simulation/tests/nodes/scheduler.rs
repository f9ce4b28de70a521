//! Runs the threads and tasks of all nodes on one real thread, in virtual time.
//!
//! A *fiber* is a simulated thread or task. It runs on a stack of its own until it waits, so production code that blocks
//! runs unchanged. A fiber that is woken runs after a random delay, and that is how a seed chooses the interleaving.
//! Each fiber draws its delays from its own generator, so the order in which fibers are woken does not matter. That
//! order depends on hash tables and on tokio, which no seed controls.
//!
//! Fibers belong to *processes*, which can be stalled and killed.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::pin::Pin;
use std::ptr;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant, SystemTime};

use async_task::{Runnable, Task};
use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use dolerite_platform::simulator::{self, Simulator};
use fastrand::Rng;

const STACK_SIZE: usize = 16 << 20;
/// The wall clock starts in January 2027.
const START_TIME: Duration = Duration::from_secs(1_800_000_000);
/// The name of the threads that sync the log. Their delays stand for the time that a sync takes.
pub const LOG_WRITER: &str = "raft-log";
/// The name of the threads that apply committed entries.
pub const APPLY_WORKER: &str = "raft-apply";

thread_local! {
    static STATE: RefCell<Option<State>> = const { RefCell::new(None) };
    /// This is null unless a fiber is running, and then points into that fiber's stack.
    static YIELDER: Cell<*const Yielder<(), ()>> = const { Cell::new(ptr::null()) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProcessId(usize);

/// The process of the test's own tasks, which no fault touches.
pub const HARNESS: ProcessId = ProcessId(0);

type FiberId = u64;
type Job = Box<dyn FnOnce()>;

struct Fiber {
    process: ProcessId,
    /// A thread's name. It is empty for a task.
    name: String,
    random: Rng,
    /// A thread's function, or a task's next poll.
    next_job: Option<Job>,
    suspended: Option<Coroutine<(), (), ()>>,
    /// With this waker a task that is waiting can be made to give up its future.
    task_waker: Option<Waker>,
    is_queued: bool,
    is_unparked: bool,
    stalled_until: Instant,
}

struct State {
    start: Instant,
    now: Instant,
    random: Rng,
    fibers: BTreeMap<FiberId, Fiber>,
    last_fiber: FiberId,
    run_queue: BTreeSet<(Instant, FiberId)>,
    timers: BTreeMap<Instant, Vec<Waker>>,
    /// For each process, the time until which it is stalled. `None` means that it never runs again.
    processes: Vec<Option<Instant>>,
    current_process: ProcessId,
    current_fiber: FiberId,
    spare_stacks: Vec<DefaultStack>,
    trace: DefaultHasher,
}

/// `action` must not wake or drop anything, since that would come back here.
fn with_state<T>(action: impl FnOnce(&mut State) -> T) -> T {
    STATE.with_borrow_mut(|state| action(state.as_mut().expect("a simulation is running")))
}

impl State {
    fn add_fiber(&mut self, process: ProcessId, name: &str) -> FiberId {
        self.last_fiber += 1;
        let fiber = Fiber {
            process,
            name: name.to_owned(),
            random: self.random.fork(),
            next_job: None,
            suspended: None,
            task_waker: None,
            is_queued: false,
            is_unparked: false,
            stalled_until: self.now,
        };
        self.fibers.insert(self.last_fiber, fiber);
        self.last_fiber
    }

    fn fiber(&mut self, id: FiberId) -> &mut Fiber {
        self.fibers.get_mut(&id).expect("the fiber has not ended")
    }

    fn enqueue(&mut self, id: FiberId, earliest: Instant) {
        let Some(fiber) = self.fibers.get_mut(&id).filter(|fiber| !fiber.is_queued) else {
            return;
        };
        let longest_micros = match fiber.random.u32(..1000) {
            ..2 => 30_000,
            2..30 => 3000,
            _ if fiber.name == LOG_WRITER => 2000,
            _ => 50,
        };
        let delay = Duration::from_micros(fiber.random.u64(1..longest_micros));
        fiber.is_queued = true;
        self.run_queue.insert((earliest + delay, id));
    }

    /// Advances the clock to the next timer or the next fiber, whichever is due first.
    fn next_event(&mut self) -> Event {
        loop {
            let next_run = self.run_queue.first().map(|(at, _)| *at);
            if let Some(timer) = self.timers.first_entry()
                && next_run.is_none_or(|at| *timer.key() <= at)
            {
                self.now = self.now.max(*timer.key());
                return Event::Timers(timer.remove());
            }
            let (at, id) = self
                .run_queue
                .pop_first()
                .expect("every fiber waits for ever");
            self.now = at;
            let Some(fiber) = self.fibers.get_mut(&id) else {
                continue;
            };
            fiber.is_queued = false;
            match self.processes[fiber.process.0].map(|until| until.max(fiber.stalled_until)) {
                None => {}
                Some(until) if until > at => self.enqueue(id, until),
                Some(_) => {
                    self.current_process = fiber.process;
                    self.current_fiber = id;
                    (at - self.start, id).hash(&mut self.trace);
                    return Event::Run(id);
                }
            }
        }
    }
}

enum Event {
    Timers(Vec<Waker>),
    Run(FiberId),
}

/// Runs `main` in the harness process, and then kills every process. Returns its output, and a hash of the schedule.
pub fn run<T: 'static>(seed: u64, main: impl Future<Output = T> + 'static) -> (T, u64) {
    let start = Instant::now();
    let mut random = Rng::with_seed(seed);
    fastrand::seed(random.u64(..));
    STATE.set(Some(State {
        start,
        now: start,
        random,
        fibers: BTreeMap::new(),
        last_fiber: 0,
        run_queue: BTreeSet::new(),
        timers: BTreeMap::new(),
        processes: vec![Some(start)],
        current_process: HARNESS,
        current_fiber: 0,
        spare_stacks: Vec::new(),
        trace: DefaultHasher::new(),
    }));
    simulator::install(Some(&Scheduler));
    let _cleanup = Cleanup;
    let main = spawn(HARNESS, main);
    while !main.is_finished() {
        match with_state(State::next_event) {
            Event::Timers(wakers) => wakers.into_iter().for_each(Waker::wake),
            Event::Run(id) => run_fiber(id),
        }
    }
    let trace = with_state(|state| state.trace.finish());
    (futures_lite::future::block_on(main), trace)
}

struct Cleanup;

impl Drop for Cleanup {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // Unwinding the other fibers could panic again, which would hide the first panic.
            std::mem::forget(STATE.take());
        } else {
            (0..with_state(|state| state.processes.len()))
                .rev()
                .for_each(|process| kill(ProcessId(process)));
            STATE.take();
        }
        simulator::install(None);
    }
}

fn run_fiber(id: FiberId) {
    let coroutine = with_state(|state| {
        if let Some(coroutine) = state.fiber(id).suspended.take() {
            return Some(coroutine);
        }
        let job = state.fiber(id).next_job.take()?;
        let stack = state
            .spare_stacks
            .pop()
            .unwrap_or_else(|| DefaultStack::new(STACK_SIZE).unwrap());
        Some(Coroutine::with_stack(stack, move |yielder, ()| {
            enter(yielder);
            job();
        }))
    });
    let Some(mut coroutine) = coroutine else {
        return;
    };
    let result = coroutine.resume(());
    YIELDER.set(ptr::null());
    match result {
        CoroutineResult::Yield(()) => {
            with_state(|state| state.fiber(id).suspended = Some(coroutine))
        }
        CoroutineResult::Return(()) => with_state(|state| {
            state.spare_stacks.push(coroutine.into_stack());
            let fiber = state.fiber(id);
            if fiber.next_job.is_some() {
                state.enqueue(id, state.now);
            } else if fiber.task_waker.is_none() {
                state.fibers.remove(&id);
            }
        }),
    }
}

/// Switches back to the scheduler until the running fiber is woken.
#[expect(
    unsafe_code,
    reason = "a blocking call deep in a fiber has no other way to its coroutine"
)]
fn suspend() {
    let yielder = YIELDER.get();
    // SAFETY: The pointer is null, or was set by the running coroutine, whose yielder lives until it returns.
    unsafe { yielder.as_ref() }
        .expect("only a live fiber can block")
        .suspend(());
    enter(yielder);
}

/// Makes the thread-local variables that describe a stack refer to the running fiber's.
fn enter(yielder: *const Yielder<(), ()>) {
    YIELDER.set(yielder);
    dolerite_engine::declare_stack(STACK_SIZE);
}

struct FiberWaker {
    id: FiberId,
    unparks: bool,
}

impl Wake for FiberWaker {
    fn wake(self: Arc<Self>) {
        with_state(|state| {
            if let Some(fiber) = state.fibers.get_mut(&self.id) {
                fiber.is_unparked |= self.unparks;
                state.enqueue(self.id, state.now);
            }
        });
    }
}

fn waker(id: FiberId, unparks: bool) -> Waker {
    Arc::new(FiberWaker { id, unparks }).into()
}

/// Marks a task's fiber as ended when the task's future is dropped.
struct TaskEnd(FiberId);

impl Drop for TaskEnd {
    fn drop(&mut self) {
        let waker = STATE
            .with_borrow_mut(|state| state.as_mut()?.fibers.get_mut(&self.0)?.task_waker.take());
        drop(waker);
    }
}

pub fn spawn<T: 'static>(process: ProcessId, future: impl Future<Output = T> + 'static) -> Task<T> {
    let id = with_state(|state| state.add_fiber(process, ""));
    let schedule = move |runnable: Runnable| {
        let job: Job = Box::new(|| _ = runnable.run());
        let unwanted = STATE.with_borrow_mut(|state| {
            let Some(state) = state
                .as_mut()
                .filter(|state| state.fibers.contains_key(&id))
            else {
                return Some(job);
            };
            state.fiber(id).next_job = Some(job);
            state.enqueue(id, state.now);
            None
        });
        drop(unwanted);
    };
    let end = TaskEnd(id);
    let future = async move {
        let _end = end;
        future.await
    };
    let (runnable, task) = async_task::spawn_local(future, schedule);
    let waker = runnable.waker();
    with_state(|state| state.fiber(id).task_waker = Some(waker));
    runnable.schedule();
    task
}

pub fn spawn_thread(process: ProcessId, name: &str, run: impl FnOnce() + 'static) -> Waker {
    with_state(|state| {
        let id = state.add_fiber(process, name);
        state.fiber(id).next_job = Some(Box::new(run));
        state.enqueue(id, state.now);
        waker(id, true)
    })
}

pub fn new_process() -> ProcessId {
    with_state(|state| {
        state.processes.push(Some(state.now));
        ProcessId(state.processes.len() - 1)
    })
}

/// Stalls a whole process, as SIGSTOP does.
pub fn stall(process: ProcessId, duration: Duration) {
    with_state(|state| {
        if let Some(until) = &mut state.processes[process.0] {
            *until = (*until).max(state.now + duration);
        }
    });
}

/// Stalls the threads of one name. Returns whether the process has any.
pub fn stall_threads(process: ProcessId, name: &str, duration: Duration) -> bool {
    with_state(|state| {
        let until = state.now + duration;
        let threads = state
            .fibers
            .values_mut()
            .filter(|fiber| fiber.process == process && fiber.name == name);
        threads.map(|fiber| fiber.stalled_until = until).count() > 0
    })
}

/// Keeps a process from running again. Unlike [`kill`], the process itself can call this.
pub fn freeze(process: ProcessId) {
    with_state(|state| state.processes[process.0] = None);
}

/// Drops every task of a process and unwinds every thread, so that its memory and its files are freed.
pub fn kill(process: ProcessId) {
    freeze(process);
    // Whatever a destructor spawns belongs to the dead process, and no destructor may block.
    let killer = with_state(|state| std::mem::replace(&mut state.current_process, process));
    let yielder = YIELDER.replace(ptr::null());
    let next_victim = |state: &mut State| {
        let (&id, fiber) = state
            .fibers
            .iter_mut()
            .find(|(_, fiber)| fiber.process == process)?;
        Some((id, fiber.task_waker.take()))
    };
    while let Some((id, task_waker)) = with_state(next_victim) {
        task_waker.into_iter().for_each(Waker::wake);
        drop(with_state(|state| state.fibers.remove(&id)));
    }
    YIELDER.set(yielder);
    with_state(|state| state.current_process = killer);
}

/// The virtual time since the simulation began, and the running process.
pub fn position() -> (Duration, ProcessId) {
    with_state(|state| (state.now - state.start, state.current_process))
}

pub fn wake_at(deadline: Instant, waker: Waker) {
    with_state(|state| state.timers.entry(deadline).or_default().push(waker));
}

struct Scheduler;

impl Simulator for Scheduler {
    fn now(&self) -> Instant {
        with_state(|state| state.now)
    }

    fn wall_time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + START_TIME + position().0
    }

    fn wake_at(&self, deadline: Instant, waker: Waker) {
        wake_at(deadline, waker);
    }

    fn fill_random(&self, bytes: &mut [u8]) {
        with_state(|state| state.random.fill(bytes));
    }

    fn spawn_task(&self, future: Pin<Box<dyn Future<Output = ()> + Send>>) -> Task<()> {
        spawn(position().1, future)
    }

    fn spawn_thread(&self, name: &str, run: Box<dyn FnOnce() + Send>) -> Waker {
        spawn_thread(position().1, name, run)
    }

    fn current_thread(&self) -> Waker {
        waker(with_state(|state| state.current_fiber), true)
    }

    fn park(&self, timeout: Duration) {
        let id = with_state(|state| state.current_fiber);
        let deadline = self.now().checked_add(timeout);
        if let Some(deadline) = deadline {
            wake_at(deadline, waker(id, false));
        }
        while !with_state(|state| std::mem::take(&mut state.fiber(id).is_unparked))
            && deadline.is_none_or(|deadline| self.now() < deadline)
        {
            suspend();
        }
    }

    fn block_on(&self, mut future: Pin<&mut dyn Future<Output = ()>>) {
        let waker = waker(with_state(|state| state.current_fiber), false);
        while future
            .as_mut()
            .poll(&mut Context::from_waker(&waker))
            .is_pending()
        {
            suspend();
        }
    }
}
