//! Reads and inserts with no network in the way, on Dolerite's engine or on stock SQLite.
//!
//! Both sides are the same build of SQLite, with the same allocator and no memory statistics, whose global
//! mutex would hold the stock side back. The output is one line of JSON.

mod reads;
mod stock;
mod timer;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, Subcommand};
use dolerite_engine::Engine;

use crate::timer::Timer;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
struct Arguments {
    /// Seconds that are not measured.
    #[arg(long)]
    warm_up: u64,
    /// Seconds to measure for.
    #[arg(long)]
    time: u64,
    #[command(subcommand)]
    experiment: Experiment,
}

#[derive(Subcommand)]
enum Experiment {
    /// Read from the table that `harness/suites/reads.py` fills.
    Read(reads::Arguments),
    /// Insert rows with a random UUID for a key into a stock SQLite file, a transaction for each.
    Insert {
        file: PathBuf,
        #[arg(long)]
        writers: NonZeroUsize,
    },
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    Engine::initialize()?;
    let timer = Timer {
        warm_up: Duration::from_secs(arguments.warm_up),
        time: Duration::from_secs(arguments.time),
    };
    let outcome = match arguments.experiment {
        Experiment::Read(arguments) => reads::run(&timer, &arguments)?,
        Experiment::Insert { file, writers } => stock::insert(&timer, &file, writers.get())?,
    };
    let (rates, total) = (outcome.rates, outcome.total);
    println!(r#"{{"each_thread": {rates:?}, "operations": {total}}}"#);
    Ok(())
}
