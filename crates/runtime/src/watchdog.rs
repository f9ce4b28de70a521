//! Takes a loop away from a thread that is stuck in one task.
//!
//! SQLite's progress handler could not do this: `count(*)`, one long function call and a page fault never
//! invoke it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::event_loop::{EventLoop, is_in_task};
use crate::pinning;
use crate::threads::ThreadLimits;

/// A task's thread loses its loop once the task has run for between one and two ticks.
const TICK: Duration = Duration::from_millis(2);
/// Under overload, slow statements arrive together, and each would stall the loop for a whole tick.
const OVERLOADED_TICK: Duration = Duration::from_micros(200);
/// How long a loop waits for a new thread before its statement is failed. A stalled loop cannot receive a cancel.
const MAX_STALL: Duration = Duration::from_secs(1);
/// How often a pinned loop's core is cleared of the threads that the loop has started.
const TICKS_PER_EVICTION: u64 = 25;

/// Lets the watchdog sleep while every loop does.
#[derive(Default)]
pub(crate) struct WatchdogWaker {
    is_parked: AtomicBool,
    watchdog: OnceLock<Thread>,
}

impl WatchdogWaker {
    pub fn wake(&self) {
        if self.is_parked.load(SeqCst) && self.is_parked.swap(false, SeqCst) {
            self.watchdog.wait().unpark();
        }
    }
}

pub(crate) fn start(
    loops: Vec<Arc<EventLoop>>,
    waker: Arc<WatchdogWaker>,
    threads: Arc<ThreadLimits>,
) -> std::io::Result<()> {
    let builder = thread::Builder::new().name("watchdog".to_owned());
    builder
        .spawn(move || watch(&loops, &waker, &threads))
        .map(drop)
}

fn watch(loops: &[Arc<EventLoop>], waker: &WatchdogWaker, threads: &ThreadLimits) {
    waker.watchdog.get_or_init(thread::current);
    let mut last_steps = vec![(0, Instant::now()); loops.len()];
    for tick in 0_u64.. {
        thread::sleep(if threads.is_overloaded() {
            OVERLOADED_TICK
        } else {
            TICK
        });
        if tick.is_multiple_of(TICKS_PER_EVICTION) {
            pinning::evict_other_threads(|thread| loops.iter().any(|one| one.is_run_by(thread)));
        }
        let mut is_idle = true;
        for (event_loop, (last_step, since)) in loops.iter().zip(&mut last_steps) {
            let step = event_loop.step();
            let is_unchanged = std::mem::replace(last_step, step) == step;
            is_idle &= is_unchanged;
            if !is_unchanged {
                *since = Instant::now();
            } else if is_in_task(step)
                && let Err(error) = event_loop.take_over(step)
                && since.elapsed() > MAX_STALL
            {
                tracing::warn!(
                    "cannot start a thread to take over a slow statement's loop: {error}"
                );
                event_loop.fail_statement();
                *since = Instant::now();
            }
        }
        if is_idle {
            // The flag is set first, so that a loop which wakes after the check below sees it.
            waker.is_parked.store(true, SeqCst);
            if loops.iter().all(|event_loop| event_loop.is_asleep()) {
                thread::park();
            }
            waker.is_parked.store(false, SeqCst);
        }
    }
}
