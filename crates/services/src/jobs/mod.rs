//! The job queue: rows of table `jobs`, and Bedrock's commands on them. `docs/jobs.md` is the manual.
//!
//! Invariants:
//!
//! 1. A command is one transaction, and a refusal undoes all of it.
//! 2. All state is in the table, so plain SQL may add, change and delete jobs at any time.
//! 3. A job's id is never used again, so a late or repeated command cannot reach another job.
//! 4. `lease` is set by each take, and cleared when the job stops running.
//! 5. `nextData` holds the data that a unique job was sent while it ran, until a later run has received it.

mod command;
mod create;
mod edit;
mod finish;
mod job;
mod nonstandard_times;
mod refusal;
mod schedule;
mod search;
mod table;
mod take;

use dolerite_engine::{ErrorKind, Session};

use crate::sql;
pub use command::{Command, Ending, NewJob, Reply, Requeue, Retry, Take, Taken, Update};
pub use job::{Child, Family, Job};
pub use refusal::{Failure, Refusal, Result};
use schedule::Now;
pub use schedule::normal_time;
pub use search::{NextJob, Selector, next_job};
pub use table::{lacks_table, prepare};

/// Runs `command` as one transaction. Returns `None` if the table had to be created first: the command must then be
/// run again, because a request from another node may commit only once.
pub async fn run(session: &mut Session, command: &Command) -> Result<Option<Reply>> {
    command.check()?;
    if let Command::Query(id) = command {
        return query(session, *id).await.map(Some);
    }
    sql::begin(session).await?;
    if !table::is_ready(session).await {
        // The table gets a transaction of its own, or each refused command would roll its indexes back.
        let prepared = Box::pin(table::complete(session)).await;
        sql::end(session, prepared).await?;
        return Ok(None);
    }
    let outcome = write(session, command, &Now::read()).await;
    sql::end(session, outcome).await.map(Some)
}

async fn write(session: &mut Session, command: &Command, now: &Now) -> Result<Reply> {
    match command {
        Command::Create(jobs) => return create::create(session, jobs, now).await,
        Command::Take(wanted) => return take::take(session, wanted, now).await,
        Command::Finish(ending) => finish::finish(session, ending, None, now).await?,
        Command::Retry(ending, retry) => finish::finish(session, ending, Some(retry), now).await?,
        Command::Fail(ending) => finish::fail(session, ending, now).await?,
        Command::Update(update) => edit::update(session, update, now).await?,
        Command::Cancel(id, lease) => edit::cancel(session, *id, lease.as_deref()).await?,
        Command::Delete(id, lease) => edit::delete(session, *id, lease.as_deref()).await?,
        Command::Requeue(requeue) => edit::requeue(session, requeue).await?,
        Command::Query(_) => unreachable!("it is a read"),
    }
    Ok(Reply::Done)
}

async fn query(session: &mut Session, id: i64) -> Result<Reply> {
    match Job::read(session, id).await {
        Ok(job) => Ok(Reply::Job(Box::new(job.ok_or(Refusal::NoSuchJob)?))),
        Err(error) if error.kind() == ErrorKind::UndefinedTable => Err(Refusal::NoSuchJob.into()),
        Err(error) if error.kind() == ErrorKind::UndefinedColumn => {
            table::TABLE.inspect(session).await?;
            Err(error.into())
        }
        Err(error) => Err(error.into()),
    }
}
