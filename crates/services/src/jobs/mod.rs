//! The job queue: rows of table `jobs`, and Bedrock's commands on them. `docs/jobs.md` is the manual.
//!
//! Invariants:
//!
//! 1. A command is one transaction, and a refusal undoes all of it.
//! 2. All state is in the table, so plain SQL may add, change and delete jobs at any time.
//! 3. A job's id is never used again, so a late or repeated command cannot reach another job.
//! 4. `lease` is set by each take, and cleared when the job stops running.
//! 5. `nextData` holds what a unique job was sent while it ran, until a run has been given it.

mod command;
mod create;
mod edit;
mod finish;
mod job;
mod odd_times;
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
pub use search::{Outlook, Selector, look};
pub use table::{lacks_table, prepare};

/// Commits once at most. `None` if that went to making the table, and the command must be run again. The
/// caller owes the client the session's receipt, whatever the result.
pub async fn run(session: &mut Session, command: &Command) -> Result<Option<Reply>> {
    command.check()?;
    if let Command::Query(id) = command {
        return query(session, *id).await.map(Some);
    }
    sql::begin(session).await?;
    if !table::is_ready(session).await {
        // It commits by itself, or each refused command would build the indexes again.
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
