//! The job queue as the protocols see it: with a user's rights, on the right node, and with workers that wait.
//! [`dolerite_services::jobs`] has the commands themselves, and the table has all of the queue's state.
//!
//! Workers that want the same jobs wait in one queue, and only the first is awake. It searches this node's copy,
//! and then sleeps until a commit changes a page that the search read, or until the next job is due. So a new job
//! wakes one worker for each selector on each node, and a commit to another table wakes none. A node that has no
//! copy has the leader do the waiting.

mod page_watch;
mod wait_queue;
pub(crate) mod work;

use std::borrow::Cow;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use dolerite_engine::{self as engine, Advice, Error, ErrorKind, Statement};
use dolerite_platform::clock;
pub use dolerite_services::jobs::{
    Child, Command, Ending, Failure, Family, Job, NewJob, Refusal, Reply, Requeue, Result, Retry,
    Selector, Take, Taken, Update, normal_time,
};
use dolerite_services::jobs::{NextJob, lacks_table};
use dolerite_store::CommitNumber;
use futures_lite::future::or;

use crate::identity::Identity;
use crate::monitor::WorkKind;
use crate::rpc::BoxFuture;
use crate::session::{Session, Sessions, TableProvider};
use wait_queue::WaitQueues;
use work::{AwaitJob, CreateTable, JobRunner, RunCommand};

/// Jobs are due by the wall clock, which can be set. Timers do not follow that, so no sleep is longer than this.
const MAX_SLEEP: Duration = Duration::from_secs(30);
/// A job can be due here and not on the leader, whose clock may be behind, or which may have seen a take that is
/// then lost. Neither case ends with a commit, so the worker tries again after this long.
const DISAGREEMENT_SLEEP: Duration = Duration::from_millis(50);
/// How often a session that waits for a commit asks the leader, if its node has no copy of the database.
const COMMIT_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How often a session that waits for a commit on its own copy checks that the database has not moved.
const MOVE_POLL_INTERVAL: Duration = Duration::from_secs(1);
const PUT_BACK_ATTEMPTS: usize = 10;
const PUT_BACK_DELAY: Duration = Duration::from_millis(200);

pub struct Jobs {
    database: String,
    sessions: Arc<Sessions>,
    runner: Arc<JobRunner>,
    wait_queues: WaitQueues,
}

impl Jobs {
    pub(crate) fn start(sessions: Arc<Sessions>, database: String) -> Arc<Self> {
        let runner = Arc::<JobRunner>::default();
        sessions.server().register::<RunCommand<'_>>(&runner);
        sessions.server().register::<CreateTable>(&runner);
        sessions.server().register::<AwaitJob>(&runner);
        let jobs = Arc::new(Self {
            database,
            sessions,
            runner,
            wait_queues: WaitQueues::default(),
        });
        jobs.sessions
            .set_table_provider(Arc::<Self>::downgrade(&jobs));
        jobs
    }

    pub async fn connect(self: &Arc<Self>, identity: &Identity) -> engine::Result<JobsSession> {
        Ok(JobsSession {
            session: self.sessions.connect(identity, &self.database).await?,
            jobs: self.clone(),
        })
    }
}

/// A session on the database that holds the jobs. The result of each call, good or bad, must wait for
/// [`Session::take_receipt`].
pub struct JobsSession {
    session: Session,
    jobs: Arc<Jobs>,
}

impl AsRef<Session> for JobsSession {
    fn as_ref(&self) -> &Session {
        &self.session
    }
}

impl AsMut<Session> for JobsSession {
    fn as_mut(&mut self) -> &mut Session {
        &mut self.session
    }
}

impl JobsSession {
    pub async fn run(&mut self, command: &Command) -> Result<Reply> {
        self.session.local().meter().begin(WorkKind::Jobs);
        let reply = self.run_unmetered(command).await;
        let meter = self.session.local().meter();
        if let Err(Failure::Engine(error)) = &reply {
            meter.record_error(error);
        }
        meter.end();
        reply
    }

    async fn run_unmetered(&mut self, command: &Command) -> Result<Reply> {
        let work = RunCommand(Cow::Borrowed(command));
        loop {
            match self.session.call(&*self.jobs.runner, &work).await?? {
                Some(reply) => return Ok(reply),
                None => self.session.wait_until_durable().await?,
            }
        }
    }

    /// Gives back jobs whose worker has left, by running what [`Taken::undo`] gave. Repeating that does no harm,
    /// since it passes over jobs that have another lease.
    pub async fn put_back(&mut self, undo: &Command) {
        // The request's own time may have run out, and its client's leaving must not stop this.
        self.session.limit_time(Duration::ZERO);
        let control = self.session.local().engine().control();
        control.watch_hangup(Arc::default());
        for attempts_left in (0..PUT_BACK_ATTEMPTS).rev() {
            let ran = self.run(undo).await;
            let error = match (ran, self.session.wait_until_durable().await) {
                (Err(Failure::Engine(error)), _) | (_, Err(error)) => error,
                _ => return,
            };
            if attempts_left == 0 || error.advice() == Advice::Fix {
                return tracing::warn!("cannot put back jobs whose worker left: {error}");
            }
            clock::sleep(PUT_BACK_DELAY).await;
        }
    }

    /// Takes jobs as soon as there are any, or none once `give_up` ends. That never interrupts a take.
    pub async fn wait_for_jobs(
        &mut self,
        take: &Take,
        give_up: impl Future<Output = ()>,
    ) -> Result<Taken> {
        let mut give_up = pin!(give_up);
        let command = Command::Take(take.clone());
        let jobs = self.jobs.clone();
        let runner = &*jobs.runner;
        let waiter = jobs.wait_queues.join(&take.selector);
        let first = unless(give_up.as_mut(), waiter.become_first());
        let Some(_first) = self.session.wait_for_client(first).await? else {
            return Ok(Taken::default());
        };
        loop {
            self.session.follow_database()?;
            let (next, watch) = if self.session.local().has_copy() {
                runner.find_next(self.session.local(), &take.selector).await
            } else {
                let work = AwaitJob(take.selector.clone());
                let is_due = unless(give_up.as_mut(), self.session.call(runner, &work));
                match Box::pin(is_due).await.transpose()? {
                    Some(true) => (Ok(NextJob::Due), runner.watch(self.session.local())),
                    Some(false) => continue,
                    None => {
                        self.session.close_remote_session();
                        return Ok(Taken::default());
                    }
                }
            };
            let sleep = match next {
                Ok(NextJob::Empty) => MAX_SLEEP,
                Ok(NextJob::NotBefore(wait)) => wait.min(MAX_SLEEP),
                // A take creates a missing table, and reports any other error.
                Ok(NextJob::Due) | Err(_) => match self.run(&command).await? {
                    Reply::Taken(taken) if !taken.jobs.is_empty() => return Ok(taken),
                    _ => {
                        // No reply rests on the empty take, so its loss must not fail a later one.
                        let _ = self.session.wait_until_durable().await;
                        DISAGREEMENT_SLEEP
                    }
                },
            };
            let change = unless(give_up.as_mut(), clock::timeout(sleep, watch.changed()));
            if self.session.wait_for_client(change).await?.is_none() {
                return Ok(Taken::default());
            }
        }
    }

    /// Waits until [`Session::applied_commit`] has reached `number`.
    pub async fn wait_for_commit(&mut self, number: CommitNumber) -> engine::Result<()> {
        loop {
            self.session.follow_database()?;
            let watch = self.jobs.runner.watch(self.session.local());
            let mut interval = MOVE_POLL_INTERVAL;
            if !self.session.local().has_copy() {
                interval = COMMIT_POLL_INTERVAL;
                let placements = self.session.local().components().placements.clone();
                let database = self.session.local().engine().database().clone();
                let locate = placements.locate(database.name(), database.database_id());
                let (_, status) = self.session.wait_for_client(locate).await??;
                self.session.local().observe_commit(status.commit);
            }
            if self.session.applied_commit() >= number {
                return Ok(());
            }
            let change = clock::timeout(interval, watch.changed());
            self.session.wait_for_client(change).await?;
        }
    }
}

/// Lets an application enqueue with `INSERT` before anything else has used the queue.
impl TableProvider for Jobs {
    fn provides_for(&self, database: &str, statement: &Statement, error: &Error) -> bool {
        database == self.database && lacks_table(statement, error)
    }

    fn create<'a>(&'a self, session: &'a mut Session) -> BoxFuture<'a, engine::Result<bool>> {
        Box::pin(async {
            match session.call(&*self.runner, &CreateTable).await {
                Err(error) if error.kind() == ErrorKind::DuplicateObject => Ok(false),
                created => created.map(|()| true),
            }
        })
    }
}

/// Gives `None` if `give_up` ends first. That is polled first, so that a worker who has gone is given no job.
async fn unless<T>(
    give_up: Pin<&mut impl Future<Output = ()>>,
    future: impl Future<Output = T>,
) -> Option<T> {
    let given_up = async {
        give_up.await;
        None
    };
    or(given_up, async { Some(future.await) }).await
}
