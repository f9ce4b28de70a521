//! Adding jobs.

use std::collections::BTreeMap;

use dolerite_engine::{Session, Value};
use serde_json::value::RawValue;

use super::job::{FAILED, PAUSED, QUEUED, string, text, text_or_null};
use super::schedule::Now;
use super::{Job, NewJob, Refusal, Reply, Result};
use crate::{sql, statement};

const DEFAULT_PRIORITY: i64 = 500;

pub(super) async fn create(session: &mut Session, jobs: &[NewJob], now: &Now) -> Result<Reply> {
    let mut ids = Vec::with_capacity(jobs.len());
    for new in jobs {
        ids.push(create_one(session, new, now).await?);
    }
    Ok(Reply::Created(ids))
}

async fn create_one(session: &mut Session, new: &NewJob, now: &Now) -> Result<i64> {
    let state = match new.parent {
        Some(parent) => state_of_child(session, parent).await?,
        None => QUEUED,
    };
    let repeat = new.repeat.as_deref().unwrap_or_default();
    let repeat = repeat.to_ascii_uppercase();
    let data = new.data.as_deref().unwrap_or("{}");
    let priority = Value::Integer(new.priority.unwrap_or(DEFAULT_PRIORITY));
    if new.is_unique
        && let Some(old) = job_named(session, &new.name).await?
    {
        if new.parent.is_some() && old.parent.is_some() && old.parent != new.parent {
            return Err(Refusal::OtherParent.into());
        }
        let has_changes = old.data != data
            || new.repeat.is_some() && old.repeat != repeat
            || new
                .priority
                .is_some_and(|priority| priority != old.priority);
        if new.overwrites && has_changes {
            let waiting = waiting_data(session, old.id).await?;
            let both = waiting.map(|waiting| compose(&waiting, data, MAX_PATCH_DEPTH));
            let both = both.as_deref().map_or(Value::Null, text);
            let changes = [
                Value::Integer(old.id),
                text(data),
                text(&repeat),
                priority,
                both,
            ];
            merge(session, &changes).await?;
        }
        if old.state == FAILED {
            revive(session, old.id, new, now).await?;
        }
        return Ok(old.id);
    }
    let insert = statement!(
        "INSERT INTO main.jobs (created, state, name, nextRun, repeat, data, priority, parentJobID,
                                retryAfter)
         VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9)"
    );
    let values = [
        text(now.seconds()),
        text(state),
        text(&new.name),
        text(new.first_run.as_deref().unwrap_or(now.milliseconds())),
        text(&repeat),
        text(data),
        priority,
        Value::Integer(new.parent.unwrap_or_default()),
        text(new.retry_after.as_deref().unwrap_or_default()),
    ];
    Ok(sql::run(session, insert, &values).await?.last_insert_rowid)
}

/// A child stays paused until its parent's run has ended and the parent is waiting for it.
async fn state_of_child(session: &mut Session, parent: i64) -> Result<&'static str> {
    let parent = Job::read(session, parent).await?;
    let parent = parent.ok_or(Refusal::NoSuchParent)?;
    match (parent.state.as_str(), parent.parent) {
        (state, _) if state != PAUSED && !parent.is_running() => {
            Err(Refusal::ParentNotStarted.into())
        }
        (_, Some(_)) => Err(Refusal::Grandchild.into()),
        (PAUSED, None) => Ok(QUEUED),
        (_, None) => Ok(PAUSED),
    }
}

/// Queues a failed job again, with its count of attempts reset. A child starts once its parent waits for it.
async fn revive(session: &mut Session, id: i64, new: &NewJob, now: &Now) -> Result<()> {
    let update = statement!(
        "UPDATE main.jobs SET nextRun = ?2, retryAfter = coalesce(?3, retryAfter),
             (state, parentJobID) = (
                 SELECT iif(max(parent.state) != 'PAUSED', 'PAUSED', 'QUEUED'), coalesce(max(parent.jobID), 0)
                 FROM main.jobs AS parent WHERE parent.jobID = jobs.parentJobID),
             data = iif(json_valid(data), json_remove(data, '$.retryAfterCount', '$.originalNextRun'), data)
         WHERE jobID = ?1"
    );
    let values = [
        Value::Integer(id),
        text(new.first_run.as_deref().unwrap_or(now.milliseconds())),
        text_or_null(new.retry_after.as_deref()),
    ];
    sql::run(session, update, &values).await?;
    Ok(())
}

/// Finds the job that a unique job of this name merges into. A child that has ended does not count: it is kept
/// only for its parent to read.
async fn job_named(session: &mut Session, name: &str) -> Result<Option<Job>> {
    let query = statement!(
        "SELECT jobID FROM main.jobs INDEXED BY jobsByName
         WHERE name = ?1 AND state NOT IN ('FINISHED', 'CANCELLED')"
    );
    let id = sql::first_row(session, query, &[text(name)], |row| {
        sql::integer(row.get(0))
    })
    .await?;
    match id.flatten() {
        Some(id) => Ok(Job::read(session, id).await?),
        None => Ok(None),
    }
}

async fn waiting_data(session: &mut Session, id: i64) -> Result<Option<String>> {
    let query =
        statement!("SELECT nextData FROM main.jobs WHERE jobID = ?1 AND nextData IS NOT NULL");
    let id = [Value::Integer(id)];
    Ok(sql::first_row(session, query, &id, |row| string(row.get(0))).await?)
}

/// Deeper than this, the later patch replaces the earlier one.
const MAX_PATCH_DEPTH: usize = 32;

/// Combines two JSON merge patches into one. `json_patch` would drop the second's nulls, which stand for deletions.
fn compose(first: &str, second: &str, depth: usize) -> String {
    let members = |patch| serde_json::from_str::<BTreeMap<String, Box<RawValue>>>(patch).ok();
    let Some((mut both, later)) = members(first).zip(members(second)).filter(|_| depth > 0) else {
        return second.to_owned();
    };
    for (key, value) in later {
        let merged = both
            .get(&key)
            .map(|earlier| compose(earlier.get(), value.get(), depth - 1));
        both.insert(
            key,
            merged
                .and_then(|json| RawValue::from_string(json).ok())
                .unwrap_or(value),
        );
    }
    serde_json::to_string(&both).expect("its keys are strings")
}

/// Merges new data into a unique job. A worker that is running it has the old data, so the new data is also kept
/// for another run (invariant 5).
async fn merge(session: &mut Session, changes: &[Value<'_>; 5]) -> Result<()> {
    let update = statement!(
        "UPDATE main.jobs SET
             data = iif(json_valid(data), json_patch(data, ?2), ?2),
             nextData = CASE
                 WHEN state NOT IN ('RUNNING', 'RUNQUEUED') THEN NULL
                 WHEN nextData IS NOT NULL THEN ?5
                 WHEN NOT json_valid(data) THEN ?2
                 WHEN json_patch(data, ?2) != json(data) THEN ?2
             END,
             repeat = ?3,
             priority = ?4
         WHERE jobID = ?1"
    );
    sql::run(session, update, changes).await?;
    Ok(())
}
