//! The end of a run: a job is finished, retried or failed.

use dolerite_engine::{Session, Value};

use super::job::{FAILED, FINISHED, JobRow, PAUSED, QUEUED, text, text_or_null};
use super::schedule::{Now, Repeat, Step, in_seconds};
use super::{Ending, Job, Refusal, Result, Retry};
use crate::{sql, statement};

pub(super) async fn finish(
    session: &mut Session,
    ending: &Ending,
    retry: Option<&Retry>,
    now: &Now,
) -> Result<()> {
    let stored = JobRow::held(session, ending.id, ending.lease.as_deref()).await?;
    let (job, id) = (&stored.job, [Value::Integer(ending.id)]);
    if !job.is_running() {
        return Err(Refusal::FinishOfIdleJob.into());
    }
    let mut has_children = false;
    match job.parent {
        Some(parent) => check_paused(session, parent).await?,
        None => has_children = has_any_child(session, job.id).await?,
    }
    if has_children {
        let delete = statement!(
            "DELETE FROM main.jobs INDEXED BY jobsParentJobIDState
             WHERE parentJobID != 0 AND parentJobID = ?1 AND state IN ('FINISHED', 'CANCELLED')"
        );
        sql::run(session, delete, &id).await?;
        if retry.is_none() && has_pending_child(session, job.id).await? {
            let release = statement!(
                "UPDATE main.jobs INDEXED BY jobsParentJobIDState SET state = 'QUEUED'
                 WHERE parentJobID != 0 AND parentJobID = ?1 AND state = 'PAUSED'"
            );
            sql::run(session, release, &id).await?;
            return stop(session, ending, PAUSED, &job.last_run).await;
        }
    }
    if let Some(retry) = retry {
        relabel(session, job.id, retry).await?;
    }
    if let Some(next_run) = next_run(&stored, ending, retry, now)? {
        return stop(session, ending, QUEUED, &next_run).await;
    }
    if let Some(parent) = job.parent {
        stop(session, ending, FINISHED, &job.next_run).await?;
        return resume_if_ready(session, parent).await;
    }
    if has_children && has_any_child(session, job.id).await? {
        return Err(Refusal::OutstandingChildren.into());
    }
    let delete = statement!("DELETE FROM main.jobs WHERE jobID = ?1");
    sql::run(session, delete, &id).await?;
    Ok(())
}

pub(super) async fn fail(session: &mut Session, ending: &Ending, now: &Now) -> Result<()> {
    let stored = JobRow::held(session, ending.id, ending.lease.as_deref()).await?;
    if !stored.job.is_running() {
        return Err(Refusal::FailOfIdleJob.into());
    }
    if stored.has_next_data {
        return stop(session, ending, QUEUED, now.milliseconds()).await;
    }
    let update = statement!(
        "UPDATE main.jobs SET state = ?2, lease = NULL, data = coalesce(?3, data) WHERE jobID = ?1"
    );
    let data = text_or_null(ending.data.as_deref());
    sql::run(
        session,
        update,
        &[Value::Integer(ending.id), text(FAILED), data],
    )
    .await?;
    Ok(())
}

/// When the job runs again, if it does.
fn next_run(
    stored: &JobRow,
    ending: &Ending,
    retry: Option<&Retry>,
    now: &Now,
) -> Result<Option<String>> {
    let job = &stored.job;
    if !job.repeat.is_empty() && !ending.ignores_repeat && !asks_to_delete(ending) {
        let repeat = Repeat::parse(&job.repeat);
        let next =
            repeat.and_then(|repeat| repeat.next(stored.scheduled_time(), &job.last_run, now.time));
        return Ok(Some(in_seconds(next.ok_or(Refusal::MalformedRepeat)?)));
    }
    Ok(match retry {
        Some(retry) => (retry.next_run.clone())
            .or_else(|| (Step::Seconds(retry.delay_seconds).apply(now.time)).map(in_seconds)),
        None => stored.has_next_data.then(|| now.milliseconds().to_owned()),
    })
}

fn asks_to_delete(ending: &Ending) -> bool {
    let data = ending.data.as_deref();
    let data = data.and_then(|data| serde_json::from_str::<serde_json::Value>(data).ok());
    data.is_some_and(|data| data["delete"] == true || data["delete"] == "true")
}

/// Ends the lease, and stores the worker's data with anything newer on top (invariants 4 and 5).
async fn stop(session: &mut Session, ending: &Ending, state: &str, next_run: &str) -> Result<()> {
    let update = statement!(
        "UPDATE main.jobs SET state = ?2, nextRun = ?3, lease = NULL, nextData = NULL,
             data = CASE
                 WHEN json_valid(coalesce(?4, data)) THEN json_remove(
                     iif(nextData IS NULL, coalesce(?4, data), json_patch(coalesce(?4, data), nextData)),
                     '$.retryAfterCount')
                 ELSE data
             END
         WHERE jobID = ?1"
    );
    let data = text_or_null(ending.data.as_deref());
    let values = [Value::Integer(ending.id), text(state), text(next_run), data];
    sql::run(session, update, &values).await?;
    Ok(())
}

async fn relabel(session: &mut Session, id: i64, retry: &Retry) -> Result<()> {
    if retry.name.is_some() || retry.priority.is_some() {
        let update = statement!(
            "UPDATE main.jobs SET name = coalesce(?2, name), priority = coalesce(?3, priority)
             WHERE jobID = ?1"
        );
        let name = text_or_null(retry.name.as_deref());
        let priority = retry.priority.map_or(Value::Null, Value::Integer);
        sql::run(session, update, &[Value::Integer(id), name, priority]).await?;
    }
    Ok(())
}

async fn check_paused(session: &mut Session, parent: i64) -> Result<()> {
    match Job::read(session, parent).await? {
        Some(parent) if parent.state == PAUSED => Ok(()),
        _ => Err(Refusal::ParentNotPaused.into()),
    }
}

pub(super) async fn has_any_child(session: &mut Session, id: i64) -> Result<bool> {
    let query = statement!(
        "SELECT 1 FROM main.jobs INDEXED BY jobsParentJobIDState
         WHERE parentJobID != 0 AND parentJobID = ?1"
    );
    Ok(sql::exists(session, query, &[Value::Integer(id)]).await?)
}

async fn has_pending_child(session: &mut Session, id: i64) -> Result<bool> {
    let query = statement!(
        "SELECT 1 FROM main.jobs INDEXED BY jobsParentJobIDState
         WHERE parentJobID != 0 AND parentJobID = ?1
           AND state IN ('QUEUED', 'RUNQUEUED', 'RUNNING', 'PAUSED')"
    );
    Ok(sql::exists(session, query, &[Value::Integer(id)]).await?)
}

/// Queues a parent whose last pending child has just ended.
pub(super) async fn resume_if_ready(session: &mut Session, parent: i64) -> Result<()> {
    if !has_pending_child(session, parent).await? {
        let resume = statement!(
            "UPDATE main.jobs SET state = 'QUEUED' WHERE jobID = ?1 AND state = 'PAUSED'"
        );
        sql::run(session, resume, &[Value::Integer(parent)]).await?;
    }
    Ok(())
}
