//! The job queue as protocols reach it: with the user's rights, on the right node, and with workers that wait.

mod commits;
mod waiting;

use std::sync::Arc;
use std::time::Duration;

use dolerite_services::jobs::lacks_table;
pub use dolerite_services::jobs::{
    Child, Command, Ending, Failure, Family, Job, NewJob, Refusal, Reply, Requeue, Result, Retry,
    Selector, Take, Taken, Update, normal_time,
};
use futures_timer::Delay;

use crate::catalog::confirm_drop;
use crate::monitor::WorkKind as Kind;
use crate::routing::{Answer, Call};
use crate::{
    Advice, Error, ErrorKind, Identity, Node, Session, Statement, TransactionState, timeout,
};
use commits::Commits;
use waiting::Lines;

/// How often a session that waits for a commit asks the leader, if its node lacks the database.
const COMMIT_POLL_INTERVAL: Duration = Duration::from_millis(20);
const LONGEST_COMMIT_WAIT: Duration = Duration::from_secs(1);
const PUT_BACK_ATTEMPTS: usize = 10;
const PUT_BACK_DELAY: Duration = Duration::from_millis(200);

/// What the leader made of a command. With no reply it has made the table, and must be asked again.
pub(crate) type Outcome = std::result::Result<Option<Reply>, Refusal>;

/// What a node keeps for the queue. None of it says anything about a job.
pub(crate) struct Queue {
    database: String,
    commits: Arc<Commits>,
    lines: Lines,
}

impl Queue {
    pub fn new(database: &str) -> Self {
        Self {
            database: database.to_owned(),
            commits: Arc::default(),
            lines: Lines::default(),
        }
    }
}

impl Node {
    pub(crate) fn jobs_database(&self) -> &str {
        &self.jobs.database
    }

    /// A session on the database that holds the jobs.
    pub async fn connect_to_jobs(self: &Arc<Self>, identity: &Identity) -> crate::Result<Session> {
        self.connect(identity, &self.jobs.database).await
    }
}

impl Session {
    /// The reply must wait for [`Session::take_receipt`], whatever the result.
    pub async fn run_jobs(&mut self, command: &Command) -> Result<Reply> {
        self.meter.begin(Kind::Jobs);
        let reply = self.run_jobs_anywhere(command).await;
        if let Err(Failure::Engine(error)) = &reply {
            self.meter.record_error(error);
        }
        self.meter.end();
        reply
    }

    /// Runs what [`Taken::undo`] gave. It may be repeated, since it passes over jobs that have another lease.
    pub async fn put_back(&mut self, undo: &Command) {
        // The request's own time may have run out, and its client's leaving must not stop this.
        self.limit_time(Duration::ZERO);
        self.engine.control().watch_for(Arc::default());
        for attempts_left in (0..PUT_BACK_ATTEMPTS).rev() {
            let ran = self.run_jobs(undo).await;
            let durable = self.take_receipt().unwrap_or_default().durable().await;
            match (ran, durable) {
                (Err(Failure::Engine(error)), _) | (_, Err(error)) => {
                    if attempts_left == 0 || error.advice() == Advice::Fix {
                        return tracing::warn!("cannot put back jobs whose worker left: {error}");
                    }
                }
                _ => return,
            }
            Delay::new(PUT_BACK_DELAY).await;
        }
    }

    /// Whether the client of [`Session::watch`] has closed its side of the connection.
    pub fn has_hung_up(&self) -> bool {
        self.engine.control().has_hung_up()
    }

    async fn run_jobs_anywhere(&mut self, command: &Command) -> Result<Reply> {
        loop {
            let outcome = match self.route.is_some() {
                false => self.run_jobs_here(command).await?,
                true => match Box::pin(self.on_leader(Call::Jobs(command.clone()))).await? {
                    Answer::Jobs(outcome) => outcome,
                    _ => unreachable!("a call has one kind of answer"),
                },
            };
            if let Some(reply) = outcome? {
                return Ok(reply);
            }
            self.take_receipt().unwrap_or_default().durable().await?;
        }
    }

    pub(crate) async fn run_jobs_here(&mut self, command: &Command) -> crate::Result<Outcome> {
        if !command.is_write() {
            self.before_read().await?;
        }
        self.check_rights()?;
        match dolerite_services::jobs::run(&mut self.engine, command).await {
            Ok(reply) => Ok(Ok(reply)),
            Err(Failure::Refused(refusal)) => Ok(Err(refusal)),
            Err(Failure::Engine(error)) => {
                Err(Box::pin(confirm_drop(self.engine.database(), error)).await)
            }
        }
    }

    /// Makes the table if `statement` has failed to enqueue for want of it, and then the statement may be
    /// tried again. Otherwise gives `error` back. `before` is the state in which the statement began.
    #[cold]
    pub(crate) async fn make_room_for_job(
        &mut self,
        statement: &Statement,
        before: TransactionState,
        error: Error,
    ) -> crate::Result<()> {
        let is_alone = self.state() == TransactionState::Idle;
        // A forwarded request commits once at most, so this is left to the node that sent it.
        if !lacks_table(statement, &error)
            || self.database() != self.node().jobs.database
            || is_alone && before != TransactionState::Idle
            || self.is_shadow()
        {
            return Err(error);
        }
        match self.on_leader(Call::PrepareJobs).await {
            Ok(_) if is_alone => self.take_receipt().unwrap_or_default().durable().await,
            Ok(_) => Ok(()),
            // The table is somebody else's.
            Err(refusal) if refusal.kind() == ErrorKind::DuplicateObject => Err(error),
            Err(other) => Err(other),
        }
    }

    /// Bounds each statement from now on, as `SET statement_timeout` does.
    pub fn limit_time(&mut self, limit: Duration) {
        self.engine.settings.statement_timeout = limit;
    }

    /// Waits until [`Session::applied_commit`] has reached `number`.
    pub async fn wait_for_commit(&mut self, number: u64) -> crate::Result<()> {
        loop {
            self.find_home()?;
            let watch = self.node().jobs.commits.watch(self.engine.database());
            if self.has_left() {
                self.ask_for_commit().await?;
            }
            if self.applied_commit() >= number {
                return Ok(());
            }
            let longest = if self.has_left() {
                COMMIT_POLL_INTERVAL
            } else {
                LONGEST_COMMIT_WAIT
            };
            self.wait_for_client(timeout(longest, watch.changed()))
                .await?;
        }
    }
}
