//! Handing jobs to a worker.

use dolerite_engine::{Session, Value};

use super::job::{FINISHED, JobRow, string, text, text_or_null};
use super::schedule::{Now, Repeat, Step, in_milliseconds};
use super::{Child, Family, Job, Reply, Result, Take, Taken, nonstandard_times, search};
use crate::{sql, statement};

/// A job whose lease has run out this many times is failed.
const MAX_ATTEMPTS: i64 = 10;
/// As in Bedrock, jobs whose names have this prefix may be attempted any number of times.
const UNCOUNTED: &str = "manual";
const MAX_COUNT: usize = 10_000;

pub(super) async fn take(session: &mut Session, wanted: &Take, now: &Now) -> Result<Reply> {
    let count = wanted.max_count.clamp(1, MAX_COUNT);
    let mut taken = Taken {
        lease: format!("{:016x}", fastrand::u64(..)),
        ..Taken::default()
    };
    if !nonstandard_times::rewrite(session).await? {
        return Ok(Reply::Taken(taken));
    }
    let mut size = 0;
    for id in search::due(session, &wanted.selector, count, now).await? {
        let stored = JobRow::read(session, id).await?;
        if !start(session, &stored, &taken.lease, now).await? {
            let fail = statement!(
                "UPDATE main.jobs SET state = 'FAILED', lease = NULL, nextData = NULL WHERE jobID = ?1"
            );
            sql::run(session, fail, &[Value::Integer(id)]).await?;
            taken.failed += 1;
            continue;
        }
        let family = family_of(session, &stored.job).await?;
        let children = family.finished.iter().chain(&family.cancelled);
        size += stored.job.data.len() + family.parent_data.len();
        size += children.map(|child| child.data.len()).sum::<usize>();
        taken.jobs.push((stored.job, family));
        if size >= wanted.max_size {
            break;
        }
    }
    Ok(Reply::Taken(taken))
}

/// Marks the job as running. Returns false for a job that has used up its attempts, or that SQL gave a schedule which makes no sense.
async fn start(session: &mut Session, stored: &JobRow, lease: &str, now: &Now) -> Result<bool> {
    let JobRow { job, .. } = stored;
    let repeat = Repeat::parse(&job.repeat);
    if repeat.is_none() && !job.repeat.is_empty() {
        return Ok(false);
    }
    let (id, started) = (Value::Integer(job.id), text(now.seconds()));
    if job.retry_after.is_empty() {
        let run = statement!(
            "UPDATE main.jobs SET state = 'RUNNING', lastRun = ?2, lease = ?3, nextData = NULL
             WHERE jobID = ?1"
        );
        sql::run(session, run, &[id, started, text(lease)]).await?;
        return Ok(true);
    }
    // New data starts the count again, since no run has failed on it yet.
    let attempts = if stored.has_next_data {
        0
    } else {
        stored.attempts
    };
    let lease_end = Step::of_lease(&job.retry_after).and_then(|step| step.apply(now.time));
    let Some(lease_end) = lease_end.filter(|_| attempts < MAX_ATTEMPTS) else {
        return Ok(false);
    };
    // Ending the lease at a scheduled time that has passed already would give the job to a second worker at once.
    let next_slot = (repeat.as_ref())
        .and_then(|repeat| repeat.next(stored.scheduled_time(), now.seconds(), now.time))
        .filter(|slot| *slot > now.time);
    let lease_end = in_milliseconds(next_slot.map_or(lease_end, |slot| slot.min(lease_end)));
    let run = statement!(
        "UPDATE main.jobs SET state = 'RUNQUEUED', lastRun = ?2, lease = ?3, nextData = NULL,
             nextRun = ?4,
             data = CASE
                 WHEN ?5 IS NULL OR NOT json_valid(data) THEN data
                 WHEN ?6 IS NULL THEN json_set(data, '$.retryAfterCount', ?5)
                 ELSE json_set(data, '$.retryAfterCount', ?5, '$.originalNextRun', ?6)
             END
         WHERE jobID = ?1"
    );
    let count = match job.name.starts_with(UNCOUNTED) {
        true => Value::Null,
        false => Value::Integer(attempts + 1),
    };
    let is_scheduled = repeat.is_some_and(|repeat| repeat.is_scheduled());
    let slot = text_or_null(is_scheduled.then(|| stored.scheduled_time()));
    let values = [id, started, text(lease), text(&lease_end), count, slot];
    sql::run(session, run, &values).await?;
    Ok(true)
}

async fn family_of(session: &mut Session, job: &Job) -> Result<Family> {
    let mut family = Family::default();
    if let Some(parent) = job.parent {
        let parent = Job::read(session, parent).await?;
        family.parent_data = parent.map(|parent| parent.data).unwrap_or_default();
        return Ok(family);
    }
    let children = statement!(
        "SELECT jobID, data, state FROM main.jobs INDEXED BY jobsParentJobIDState
         WHERE parentJobID != 0 AND parentJobID = ?1 AND +state IN ('FINISHED', 'CANCELLED')"
    );
    sql::each_row(session, children, &[Value::Integer(job.id)], |row| {
        let list = match row.get(2) == text(FINISHED) {
            true => &mut family.finished,
            false => &mut family.cancelled,
        };
        let id = sql::integer(row.get(0)).unwrap_or_default();
        let data = string(row.get(1));
        list.push(Child { id, data });
        Ok(())
    })
    .await?;
    Ok(family)
}
