//! Times threads that each repeat an operation. While they run they share one flag, which they only read.

use std::sync::Barrier;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{process, thread};

use anyhow::Result;

const WARMING: u8 = 0;
const MEASURING: u8 = 1;
const OVER: u8 = 2;

pub struct Timer {
    pub warm_up: Duration,
    pub time: Duration,
}

/// Starts the threads together and tells them the phase. It is aligned so that nothing written shares its cache line.
#[repr(align(128))]
pub struct Phases {
    phase: AtomicU8,
    start: Barrier,
}

/// One thread's operations, by the phase in which they ended.
pub struct Counts([u64; 3]);

pub struct Outcome {
    /// Each thread's operations per second.
    pub rates: Vec<f64>,
    /// All operations, also outside the measured time.
    pub total: u64,
}

impl Timer {
    /// `worker` gets a thread's number, sets it up, and calls [`Phases::repeat`]. An error ends the process,
    /// since the other threads may be waiting for this one.
    pub fn run(
        &self,
        threads: usize,
        worker: impl Fn(usize, &Phases) -> Result<Counts> + Sync,
    ) -> Outcome {
        let phases = Phases {
            phase: AtomicU8::new(WARMING),
            start: Barrier::new(threads + 1),
        };
        let run = |number| {
            worker(number, &phases).unwrap_or_else(|error| {
                eprintln!("Error in thread {number}: {error:#}");
                process::exit(1)
            })
        };
        thread::scope(|scope| {
            let running =
                Vec::from_iter((0..threads).map(|number| scope.spawn(move || run(number))));
            phases.start.wait();
            thread::sleep(self.warm_up);
            phases.phase.store(MEASURING, Relaxed);
            let began = Instant::now();
            thread::sleep(self.time);
            phases.phase.store(OVER, Relaxed);
            let seconds = began.elapsed().as_secs_f64();
            let counts = Vec::from_iter(
                running
                    .into_iter()
                    .map(|one| one.join().expect("no worker panics").0),
            );
            let rate = |counts: &[u64; 3]| counts[usize::from(MEASURING)] as f64 / seconds;
            Outcome {
                rates: counts.iter().map(rate).collect(),
                total: counts.iter().flatten().sum(),
            }
        })
    }
}

impl Phases {
    pub fn repeat(&self, mut operation: impl FnMut() -> Result<()>) -> Result<Counts> {
        self.start.wait();
        let mut counts = [0; 3];
        while counts[usize::from(OVER)] == 0 {
            operation()?;
            counts[usize::from(self.phase.load(Relaxed))] += 1;
        }
        Ok(Counts(counts))
    }
}
