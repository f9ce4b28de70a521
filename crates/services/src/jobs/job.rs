//! One row of the table.

use dolerite_engine::{Result, Row, Session, Value};
use serde::{Deserialize, Serialize};

use super::Refusal;
pub(super) use crate::sql::text;
use crate::{sql, statement};

pub(super) const QUEUED: &str = "QUEUED";
/// Taken without a time limit.
pub(super) const RUNNING: &str = "RUNNING";
/// Taken until `nextRun`.
pub(super) const RUNQUEUED: &str = "RUNQUEUED";
pub(super) const PAUSED: &str = "PAUSED";
pub(super) const FINISHED: &str = "FINISHED";
pub(super) const FAILED: &str = "FAILED";

/// A job as clients see it. A NULL column is an empty string.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub id: i64,
    pub created: String,
    pub state: String,
    pub name: String,
    pub next_run: String,
    pub last_run: String,
    pub repeat: String,
    pub data: String,
    pub priority: i64,
    pub parent: Option<i64>,
    pub retry_after: String,
}

/// What a worker is told about a job's relatives.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Family {
    pub parent_data: String,
    pub finished: Vec<Child>,
    pub cancelled: Vec<Child>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Child {
    pub id: i64,
    pub data: String,
}

/// A job with the columns that only commands which write need.
pub(super) struct JobRow {
    pub job: Job,
    lease: String,
    /// Whether the job was sent data while it ran (invariant 5).
    pub has_next_data: bool,
    /// How often it has been taken since it last ended.
    pub attempts: i64,
    /// When a `SCHEDULED` job was due. While it is leased, `nextRun` holds the end of the lease instead.
    original_next_run: String,
}

pub(super) fn text_or_null(optional: Option<&str>) -> Value<'_> {
    optional.map_or(Value::Null, text)
}

pub(super) fn string(value: Value<'_>) -> String {
    match value {
        Value::Integer(integer) => integer.to_string(),
        Value::Real(real) => real.to_string(),
        _ => String::from_utf8_lossy(sql::bytes(value)).into_owned(),
    }
}

impl Job {
    /// Reads only Bedrock's columns, so that it also works on an imported table that has not been adopted.
    pub(super) async fn read(session: &mut Session, id: i64) -> Result<Option<Self>> {
        let query = statement!(
            "SELECT created, state, name, nextRun, lastRun, repeat, data, priority, parentJobID,
                    retryAfter
             FROM main.jobs WHERE jobID = ?1"
        );
        let read = |row: Row<'_>| Self::from_row(id, row);
        sql::first_row(session, query, &[Value::Integer(id)], read).await
    }

    fn from_row(id: i64, row: Row<'_>) -> Self {
        Self {
            id,
            created: string(row.get(0)),
            state: string(row.get(1)),
            name: string(row.get(2)),
            next_run: string(row.get(3)),
            last_run: string(row.get(4)),
            repeat: string(row.get(5)),
            data: string(row.get(6)),
            priority: sql::integer(row.get(7)).unwrap_or_default(),
            parent: sql::integer(row.get(8)).filter(|&parent| parent != 0),
            retry_after: string(row.get(9)),
        }
    }

    pub fn is_leased(&self) -> bool {
        self.state == RUNQUEUED
    }

    pub(super) fn is_running(&self) -> bool {
        self.state == RUNNING || self.is_leased()
    }
}

impl JobRow {
    pub async fn read(session: &mut Session, id: i64) -> super::Result<Self> {
        let query = statement!(
            "SELECT created, state, name, nextRun, lastRun, repeat, data, priority, parentJobID,
                    retryAfter, lease, nextData IS NOT NULL,
                    iif(retryAfter != '' AND json_valid(data), data ->> '$.retryAfterCount'),
                    iif(repeat != '' AND json_valid(data), data ->> '$.originalNextRun')
             FROM main.jobs WHERE jobID = ?1"
        );
        let read = |row: Row<'_>| Self {
            job: Job::from_row(id, row),
            lease: string(row.get(10)),
            has_next_data: row.get(11) == Value::Integer(1),
            attempts: sql::integer(row.get(12)).unwrap_or_default(),
            original_next_run: string(row.get(13)),
        };
        let stored = sql::first_row(session, query, &[Value::Integer(id)], read).await?;
        Ok(stored.ok_or(Refusal::NoSuchJob)?)
    }

    /// Like [`JobRow::read`], but whoever names a lease must still hold the job under it.
    pub async fn held(session: &mut Session, id: i64, lease: Option<&str>) -> super::Result<Self> {
        let stored = Self::read(session, id).await?;
        match lease {
            Some(lease) if lease != stored.lease || !stored.job.is_running() => {
                Err(Refusal::LeaseLost.into())
            }
            _ => Ok(stored),
        }
    }

    /// When this run was due.
    pub fn scheduled_time(&self) -> &str {
        match self.job.is_leased() && !self.original_next_run.is_empty() {
            true => &self.original_next_run,
            false => &self.job.next_run,
        }
    }
}
