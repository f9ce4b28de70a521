//! Takes a loop away from a thread that is stuck in one task.
//!
//! SQLite's progress handler could not do this: `count(*)`, one long function call and a page fault never
//! invoke it.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::event_loop::EventLoop;
use super::pinning;
use super::threads::Threads;

/// A task loses its loop after between one and two of these.
const TICK: Duration = Duration::from_millis(2);
/// In a crowd, each of the statements that have arrived together would otherwise hold its loop up in turn.
const CROWDED_TICK: Duration = Duration::from_micros(200);
/// How long a loop waits for a new thread before its statement is failed. Until then it hears no cancel.
const LONGEST_STALL: Duration = Duration::from_secs(1);
/// How often a pinned loop's core is cleared of the threads that the loop has started.
const TICKS_PER_EVICTION: u64 = 25;

/// Lets the watchdog sleep while every loop does.
#[derive(Default)]
pub(super) struct Alert {
    is_dozing: AtomicBool,
    watchdog: OnceLock<Thread>,
}

impl Alert {
    pub fn raise(&self) {
        if self.is_dozing.load(SeqCst) && self.is_dozing.swap(false, SeqCst) {
            self.watchdog.wait().unpark();
        }
    }
}

pub(super) fn start(
    loops: Vec<Arc<EventLoop>>,
    alert: Arc<Alert>,
    threads: Arc<Threads>,
) -> std::io::Result<()> {
    let builder = thread::Builder::new().name("watchdog".to_owned());
    builder
        .spawn(move || watch(&loops, &alert, &threads))
        .map(drop)
}

fn watch(loops: &[Arc<EventLoop>], alert: &Alert, threads: &Threads) {
    alert.watchdog.get_or_init(thread::current);
    let mut last_beats = vec![(0, Instant::now()); loops.len()];
    for tick in 0_u64.. {
        thread::sleep(if threads.is_crowded() {
            CROWDED_TICK
        } else {
            TICK
        });
        if tick.is_multiple_of(TICKS_PER_EVICTION) {
            pinning::evict_strays(|thread| loops.iter().any(|one| one.is_run_by(thread)));
        }
        let mut is_quiet = true;
        for (event_loop, (last_beat, since)) in loops.iter().zip(&mut last_beats) {
            let beat = event_loop.beat();
            let is_unchanged = std::mem::replace(last_beat, beat) == beat;
            is_quiet &= is_unchanged;
            if !is_unchanged {
                *since = Instant::now();
            } else if beat % 2 == 1
                && let Err(error) = event_loop.take_over(beat)
                && since.elapsed() > LONGEST_STALL
            {
                tracing::warn!("cannot start a thread to relieve a slow statement's loop: {error}");
                event_loop.fail_statement();
                *since = Instant::now();
            }
        }
        if is_quiet {
            // Set first: a loop that wakes after it has been looked at will see it.
            alert.is_dozing.store(true, SeqCst);
            if loops.iter().all(|event_loop| event_loop.is_asleep()) {
                thread::park();
            }
            alert.is_dozing.store(false, SeqCst);
        }
    }
}
