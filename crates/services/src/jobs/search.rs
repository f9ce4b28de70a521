//! Finding the jobs that are due, without looking at those that are not.
//!
//! Three indexes order the jobs that can be taken by priority and then by time: within each name, within each
//! folder (a name up to its first `/`), and over the whole table. A scan of one such range starts at the highest
//! priority, and skips to the next priority at the first job that is not due yet.
//!
//! An exact name needs one range. A pattern has two plans: scan the folder's or the table's range and skip
//! other names, or list the names that start as it does and merge their ranges. Either can be a million
//! times slower than the other, so both are tried in turn, with a budget that grows until one finishes.

use std::time::Duration;

use dolerite_engine::{Result, Row, Scope, Session, Statement, Value, Values};
use serde::{Deserialize, Serialize};

use super::schedule::{Now, parse_time};
use crate::{sql, statement};

/// Visiting a name costs about as much as skipping this many jobs.
const SKIPS_PER_NAME: usize = 4;
const FIRST_BUDGET: usize = 2;

/// Which jobs a worker wants.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Selector {
    /// One GLOB pattern, or exact names with commas between them.
    pub names: String,
    pub priority: Option<i64>,
}

/// When a worker can next take a job.
pub enum NextJob {
    Due,
    /// No job comes due sooner, unless the table changes.
    NotBefore(Duration),
    Empty,
}

/// Tells a waiting worker whether to try a take, without needing the write lock.
pub async fn next_job(session: &mut Session, selector: &Selector) -> Result<NextJob> {
    if super::nonstandard_times::exist(session).await? {
        return Ok(NextJob::Due);
    }
    let now = Now::read();
    let search = Search::run(session, selector, 1, &now).await?;
    Ok(match search.next_due {
        _ if !search.best.is_empty() => NextJob::Due,
        Some(time) => {
            let time = str::from_utf8(&time).ok().and_then(parse_time);
            let wait = time.and_then(|time| time.duration_since(now.time).try_into().ok());
            wait.map_or(NextJob::Empty, NextJob::NotBefore)
        }
        None => NextJob::Empty,
    })
}

/// The ids of up to `count` due jobs, in the order in which they should run.
pub(super) async fn due(
    session: &mut Session,
    selector: &Selector,
    count: usize,
    now: &Now,
) -> Result<Vec<i64>> {
    let search = Search::run(session, selector, count, now).await?;
    Ok(search.best.iter().map(|one| one.id).collect())
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    priority: std::cmp::Reverse<i64>,
    next_run: Vec<u8>,
    id: i64,
}

struct Search<'a> {
    selector: &'a Selector,
    count: usize,
    now: &'a Now,
    best: Vec<Candidate>,
    next_due: Option<Vec<u8>>,
}

/// What a scan does after a row.
enum Next {
    Row,
    /// Skip the rest of this priority.
    Below(i64),
    Done,
    OutOfBudget,
}

impl<'a> Search<'a> {
    fn new(selector: &'a Selector, count: usize, now: &'a Now) -> Self {
        Self {
            selector,
            count,
            now,
            best: Vec::new(),
            next_due: None,
        }
    }

    async fn run(
        session: &mut Session,
        selector: &'a Selector,
        count: usize,
        now: &'a Now,
    ) -> Result<Self> {
        let mut search = Self::new(selector, count, now);
        let names = selector.names.as_str();
        if let Some(end) = names.find(['*', '?', '[']).filter(|_| !names.contains(',')) {
            return search.by_pattern(session, &names[..end]).await;
        }
        let mut names: Vec<&str> = names.split(',').map(str::trim_start).collect();
        names.sort_unstable();
        names.dedup();
        for name in names {
            search.add_name(session, name.as_bytes()).await?;
        }
        Ok(search)
    }

    async fn by_pattern(mut self, session: &mut Session, prefix: &str) -> Result<Self> {
        let wide_range = match prefix.contains('/') {
            true => statement!(
                "SELECT priority, nextRun, jobID, name GLOB ?1 FROM main.jobs INDEXED BY jobsByFolder
                 WHERE state IN ('QUEUED', 'RUNQUEUED') AND instr(name, '/')
                   AND substr(name, 1, instr(name, '/')) = substr(?1, 1, instr(?1, '/'))
                   AND priority BETWEEN ?2 AND ?3
                 ORDER BY priority DESC, nextRun"
            ),
            false => statement!(
                "SELECT priority, nextRun, jobID, name GLOB ?1 FROM main.jobs INDEXED BY jobsByTime
                 WHERE state IN ('QUEUED', 'RUNQUEUED') AND priority BETWEEN ?2 AND ?3
                 ORDER BY priority DESC, nextRun"
            ),
        };
        let next_name = statement!(
            "SELECT name, name GLOB ?1 FROM main.jobs INDEXED BY jobsByName WHERE name >= ?2
             ORDER BY name"
        );
        let pattern = self.selector.names.as_bytes();
        let (mut from, mut budget) = (prefix.as_bytes().to_vec(), FIRST_BUDGET);
        loop {
            let mut wide = Self::new(self.selector, self.count, self.now);
            let skips = budget * SKIPS_PER_NAME;
            if wide.scan_range(session, wide_range, pattern, skips).await? {
                return Ok(wide);
            }
            for _ in 0..budget {
                let read = |row: Row<'_>| (sql::bytes(row.get(0)).to_vec(), is_true(row.get(1)));
                let bounds = [Value::Text(pattern), Value::Text(&from)];
                let found = sql::first_row(session, next_name, &bounds, read).await?;
                let Some((name, matches)) =
                    found.filter(|(name, _)| name.starts_with(prefix.as_bytes()))
                else {
                    return Ok(self);
                };
                if matches {
                    self.add_name(session, &name).await?;
                }
                // This is the first text that sorts after `name`.
                from = [&name[..], &[0]].concat();
            }
            budget *= 4;
        }
    }

    async fn add_name(&mut self, session: &mut Session, name: &[u8]) -> Result<()> {
        let range = statement!(
            "SELECT priority, nextRun, jobID, 1 FROM main.jobs INDEXED BY jobsByName
             WHERE name = ?1 AND (state IN ('QUEUED', 'RUNQUEUED')) = 1
               AND priority BETWEEN ?2 AND ?3
             ORDER BY priority DESC, nextRun"
        );
        self.scan_range(session, range, name, 0).await.map(drop)
    }

    /// Returns false if the range has more than `skips` jobs of other names in the way.
    async fn scan_range(
        &mut self,
        session: &mut Session,
        range: &Statement,
        key: &[u8],
        mut skips: usize,
    ) -> Result<bool> {
        let only = self.selector.priority;
        let (lowest, mut highest) = (only.unwrap_or(i64::MIN), only.unwrap_or(i64::MAX));
        loop {
            let bounds = [
                Value::Text(key),
                Value::Integer(lowest),
                Value::Integer(highest),
            ];
            let cursor =
                (session.execute(range, &Values::from_iter(bounds), Scope::Autocommit)).await?;
            let next = loop {
                let row = session.next_row(&cursor);
                match row.map(|row| row.map_or(Next::Done, |row| self.consider(row, &mut skips))) {
                    Ok(Next::Row) => {}
                    next => break next,
                }
            };
            session.finish(cursor);
            match next? {
                Next::Below(priority) if priority.min(highest) > lowest => {
                    highest = priority.min(highest) - 1;
                }
                Next::OutOfBudget => return Ok(false),
                _ => return Ok(true),
            }
        }
    }

    fn consider(&mut self, row: Row<'_>, skips: &mut usize) -> Next {
        let priority = sql::integer(row.get(0)).unwrap_or_default();
        // A number has no bytes, so it comes before any text here, as it does in the index.
        let next_run = sql::bytes(row.get(1));
        if next_run > self.now.milliseconds().as_bytes() {
            if self
                .next_due
                .as_deref()
                .is_none_or(|known| next_run < known)
            {
                self.next_due = Some(next_run.to_vec());
            }
            return Next::Below(priority);
        }
        if !is_true(row.get(3)) {
            return match skips.checked_sub(1) {
                Some(left) => {
                    *skips = left;
                    Next::Row
                }
                None => Next::OutOfBudget,
            };
        }
        let candidate = Candidate {
            priority: std::cmp::Reverse(priority),
            next_run: next_run.to_vec(),
            id: sql::integer(row.get(2)).unwrap_or_default(),
        };
        let place = self.best.partition_point(|better| *better < candidate);
        self.best.insert(place, candidate);
        self.best.truncate(self.count);
        // Later rows of the range rank lower, so they matter only while there is room behind this one.
        match place + 1 < self.count {
            true => Next::Row,
            false => Next::Done,
        }
    }
}

fn is_true(value: Value<'_>) -> bool {
    value == Value::Integer(1)
}
