//! Changing jobs other than by running them.

use dolerite_engine::{Session, Value};

use super::finish::{has_any_child, resume_if_ready};
use super::job::{FINISHED, JobRow, PAUSED, RUNNING, text, text_or_null};
use super::schedule::{Now, Repeat, in_seconds};
use super::{Refusal, Requeue, Result, Update};
use crate::{sql, statement};

pub(super) async fn update(session: &mut Session, update: &Update, now: &Now) -> Result<()> {
    let stored = JobRow::held(session, update.id, update.lease.as_deref()).await?;
    let job = &stored.job;
    let new_repeat = update.repeat.as_deref().filter(|_| !update.clears_repeat);
    let next_run = match (&update.next_run, new_repeat.and_then(Repeat::parse)) {
        (Some(given), _) => Some(given.clone()),
        (None, Some(repeat)) => {
            (repeat.next(stored.scheduled_time(), &job.last_run, now.time)).map(in_seconds)
        }
        (None, None) => Some(job.next_run.clone()),
    };
    let repeat = match update.clears_repeat {
        true => String::new(),
        false => new_repeat.unwrap_or(&job.repeat).to_ascii_uppercase(),
    };
    // The worker's data must not erase `nextData`, nor the scheduled time that a lease keeps in `originalNextRun`.
    let change = statement!(
        "UPDATE main.jobs SET repeat = ?3, priority = ?4, nextRun = ?5,
             data = json_patch(
                 iif(?6 IS NULL, ?2, json_set(?2, '$.originalNextRun', ?6)),
                 coalesce(nextData, iif(json_type(?2) = 'object', '{}', ?2)))
         WHERE jobID = ?1"
    );
    let values = [
        Value::Integer(job.id),
        text(&update.data),
        text(&repeat),
        Value::Integer(update.priority.unwrap_or(job.priority)),
        text_or_null(next_run.as_deref()),
        text_or_null(Some(stored.scheduled_time()).filter(|slot| *slot != job.next_run)),
    ];
    sql::run(session, change, &values).await?;
    Ok(())
}

pub(super) async fn cancel(session: &mut Session, id: i64, lease: Option<&str>) -> Result<()> {
    let job = JobRow::held(session, id, lease).await?.job;
    if has_any_child(session, id).await? {
        return Err(Refusal::CancelOfParent.into());
    }
    let parent = job.parent.ok_or(Refusal::CancelWithoutParent)?;
    if [FINISHED, RUNNING, PAUSED].contains(&job.state.as_str()) {
        return Ok(());
    }
    let cancel = statement!(
        "UPDATE main.jobs SET state = 'CANCELLED', lease = NULL, nextData = NULL WHERE jobID = ?1"
    );
    sql::run(session, cancel, &[Value::Integer(id)]).await?;
    resume_if_ready(session, parent).await
}

pub(super) async fn delete(session: &mut Session, id: i64, lease: Option<&str>) -> Result<()> {
    match JobRow::held(session, id, lease).await?.job.state.as_str() {
        RUNNING => Err(Refusal::DeleteOfRunningJob.into()),
        PAUSED => Err(Refusal::DeleteOfPausedJob.into()),
        _ => {
            let delete = statement!("DELETE FROM main.jobs WHERE jobID = ?1");
            sql::run(session, delete, &[Value::Integer(id)]).await?;
            Ok(())
        }
    }
}

pub(super) async fn requeue(session: &mut Session, requeue: &Requeue) -> Result<()> {
    let update = statement!(
        "UPDATE main.jobs SET state = 'QUEUED', nextRun = coalesce(?5, created),
             lease = NULL, nextData = NULL,
             name = coalesce(?2, name),
             data = iif(?3 AND json_valid(data) AND (?5 IS NULL OR data ->> '$.retryAfterCount' NOT NULL),
                        json_set(data, '$.retryAfterCount', coalesce(data ->> '$.retryAfterCount', 1) - 1),
                        data)
         WHERE jobID = ?1 AND (?4 IS NULL OR lease = ?4)"
    );
    for (position, &id) in requeue.ids.iter().enumerate() {
        let undone_run = requeue.undone_runs.get(position).map(String::as_str);
        if undone_run.is_none() && requeue.lease.is_some() {
            JobRow::held(session, id, requeue.lease.as_deref()).await?;
        }
        let values = [
            Value::Integer(id),
            text_or_null(requeue.name.as_deref()),
            Value::Integer(requeue.decrements_failures.into()),
            text_or_null(requeue.lease.as_deref()),
            text_or_null(undone_run),
        ];
        sql::run(session, update, &values).await?;
    }
    Ok(())
}
