//! Times threads that each repeat an operation. While they run they share one flag, which they only read.

use std::sync::Barrier;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{process, thread};

use anyhow::Result;

const WARMING: u8 = 0;
const MEASURING: u8 = 1;
const OVER: u8 = 2;

pub struct Race {
    pub warm_up: Duration,
    pub time: Duration,
}

/// Aligned so that nothing which is written shares its cache line.
#[repr(align(128))]
pub struct Track {
    phase: AtomicU8,
    start: Barrier,
}

/// One thread's operations, by the phase in which they ended.
pub struct Laps([u64; 3]);

pub struct Outcome {
    /// Each thread's operations per second.
    pub rates: Vec<f64>,
    /// All operations, also outside the measured time.
    pub total: u64,
}

impl Race {
    /// `runner` gets a thread's number, sets it up, and calls [`Track::repeat`]. An error ends the process,
    /// since the other threads may be waiting for this one.
    pub fn run(
        &self,
        threads: usize,
        runner: impl Fn(usize, &Track) -> Result<Laps> + Sync,
    ) -> Outcome {
        let track = Track {
            phase: AtomicU8::new(WARMING),
            start: Barrier::new(threads + 1),
        };
        let run = |number| {
            runner(number, &track).unwrap_or_else(|error| {
                eprintln!("Error in thread {number}: {error:#}");
                process::exit(1)
            })
        };
        thread::scope(|scope| {
            let running =
                Vec::from_iter((0..threads).map(|number| scope.spawn(move || run(number))));
            track.start.wait();
            thread::sleep(self.warm_up);
            track.phase.store(MEASURING, Relaxed);
            let began = Instant::now();
            thread::sleep(self.time);
            track.phase.store(OVER, Relaxed);
            let seconds = began.elapsed().as_secs_f64();
            let laps = Vec::from_iter(
                running
                    .into_iter()
                    .map(|one| one.join().expect("it ended").0),
            );
            let rate = |laps: &[u64; 3]| laps[usize::from(MEASURING)] as f64 / seconds;
            Outcome {
                rates: laps.iter().map(rate).collect(),
                total: laps.iter().flatten().sum(),
            }
        })
    }
}

impl Track {
    pub fn repeat(&self, mut operation: impl FnMut() -> Result<()>) -> Result<Laps> {
        self.start.wait();
        let mut laps = [0; 3];
        while laps[usize::from(OVER)] == 0 {
            operation()?;
            laps[usize::from(self.phase.load(Relaxed))] += 1;
        }
        Ok(Laps(laps))
    }
}
