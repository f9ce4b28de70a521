//! A pinned thread for each CPU runs one prepared query at random places, and checks every answer.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use dolerite_engine::{Engine, Limits, Scope, Statement, Value, Values};
use dolerite_store::disk::OsDisk;
use dolerite_store::{Options, Shard};
use futures_lite::future::block_on;
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::stock;
use crate::timer::{Counts, Outcome, Phases, Timer};

const RANGE_ROWS: i64 = 10;

#[derive(clap::Args)]
pub struct Arguments {
    side: Side,
    query: Query,
    /// A stopped server's data folder, or a SQLite file.
    path: PathBuf,
    #[arg(long, value_parser = clap::value_parser!(i64).range(RANGE_ROWS..))]
    rows: i64,
    /// The CPU of each thread.
    #[arg(long, required = true, value_delimiter = ',',
          value_parser = clap::value_parser!(u16).range(..CpuSet::MAX_CPU as i64))]
    cpus: Vec<u16>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Side {
    Dolerite,
    Stock,
}

#[derive(Clone, Copy, ValueEnum)]
enum Query {
    Range,
    Point,
    Constant,
}

impl Query {
    fn sql(self) -> &'static str {
        match self {
            Self::Range => "SELECT sum(v) FROM (SELECT v FROM t WHERE k >= ? ORDER BY k LIMIT 10)",
            Self::Point => "SELECT v FROM t WHERE k = ?",
            Self::Constant => "SELECT 1",
        }
    }

    /// A parameter, and the answer for it. The table has each `k` below `rows` once.
    fn choose(self, rows: i64) -> (Option<i64>, i64) {
        let (key, value) = (fastrand::i64(0..=rows - RANGE_ROWS), |k| k * 40503 % 65536);
        match self {
            Self::Range => (Some(key), (key..key + RANGE_ROWS).map(value).sum()),
            Self::Point => (Some(key), value(key)),
            Self::Constant => (None, 1),
        }
    }
}

pub fn run(timer: &Timer, arguments: &Arguments) -> Result<Outcome> {
    let Arguments { path, cpus, .. } = arguments;
    Ok(match arguments.side {
        Side::Dolerite => {
            let engine = open_engine(path, cpus.len())?;
            timer.run(cpus.len(), |index, phases| {
                pin_to(cpus[index])?;
                read_engine(&engine, index, arguments, phases)
            })
        }
        Side::Stock => {
            let _kept_open = stock::open_first(path)?;
            timer.run(cpus.len(), |index, phases| {
                pin_to(cpus[index])?;
                let connection = stock::open(path)?;
                let mut statement = connection.prepare(arguments.query.sql())?;
                repeat(arguments, phases, |key| {
                    Ok(statement.query_one(rusqlite::params_from_iter(key), |row| row.get(0))?)
                })
            })
        }
    })
}

fn open_engine(data: &Path, loops: usize) -> Result<Engine> {
    let shard = Shard::open(Arc::new(OsDisk), data, 0, Options::default())?;
    Ok(Engine::new(Arc::new(shard), Limits::default(), loops)?)
}

/// Makes the calls that a protocol does for a statement outside a transaction.
fn read_engine(
    engine: &Engine,
    index: usize,
    arguments: &Arguments,
    phases: &Phases,
) -> Result<Counts> {
    let mut session = engine.session("app", index)?;
    let (statement, mut parameters) = (Statement::new(arguments.query.sql()), Values::new());
    repeat(arguments, phases, |key| {
        parameters.clear();
        key.into_iter()
            .for_each(|key| parameters.push(Value::Integer(key)));
        let cursor = block_on(session.execute(&statement, &parameters, Scope::Autocommit))?;
        let row = session.next_row(&cursor)?.context("a row is missing")?;
        let Value::Integer(answer) = row.get(0) else {
            bail!("the answer is no integer");
        };
        ensure!(
            session.next_row(&cursor)?.is_none(),
            "there is a second row"
        );
        session.finish(cursor);
        Ok(answer)
    })
}

fn repeat(
    arguments: &Arguments,
    phases: &Phases,
    mut read: impl FnMut(Option<i64>) -> Result<i64>,
) -> Result<Counts> {
    phases.repeat(|| {
        let (key, expected) = arguments.query.choose(arguments.rows);
        let answer = read(key)?;
        ensure!(
            answer == expected,
            "got {answer} for {key:?}, not {expected}"
        );
        Ok(())
    })
}

fn pin_to(cpu: u16) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu.into());
    sched_setaffinity(None, &set).with_context(|| format!("cannot run on CPU {cpu}"))
}
