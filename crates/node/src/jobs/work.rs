//! The job queue's [`Work`], and the service that runs it on whichever node can.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use dolerite_cluster::ClusterVersion;
use dolerite_engine::{Result, TransactionState};
use dolerite_platform::clock;
use dolerite_services::jobs::{
    self, Command, Failure, NextJob, Refusal, Reply, Selector, next_job,
};
use dolerite_services::{sql, statement};
use serde::{Deserialize, Serialize};

use super::page_watch::{PageWatch, PageWatches};
use crate::local_session::{Attempt, LocalSession};
use crate::routing::{CommitTracking, Service, Work};

/// How long the leader waits on behalf of another node's worker, which then asks again.
const REMOTE_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct JobRunner {
    watches: Arc<PageWatches>,
}

impl JobRunner {
    pub fn watch(&self, session: &LocalSession) -> PageWatch {
        self.watches.watch(session.engine().database())
    }

    /// Searches this node's copy for the next job, and watches the pages whose change could alter the answer.
    pub async fn find_next(
        &self,
        session: &mut LocalSession,
        selector: &Selector,
    ) -> (Result<NextJob>, PageWatch) {
        let mut watch = self.watch(session);
        let engine = session.engine_mut();
        let search = async {
            sql::run(engine, statement!("BEGIN READ ONLY"), &[]).await?;
            // Reads can be traced only once the transaction has its snapshot.
            sql::run(engine, statement!("SELECT 1 FROM main.jobs LIMIT 0"), &[]).await?;
            engine.trace_reads();
            let next = next_job(engine, selector).await?;
            watch.narrow_to(engine.take_trace());
            Ok(next)
        };
        let next = search.await;
        engine.rollback();
        (next, watch)
    }
}

/// Runs one command as one transaction.
#[derive(Serialize, Deserialize)]
pub(crate) struct RunCommand<'a>(pub Cow<'a, Command>);

/// `Ok(None)` means that the transaction has created the table, and that the command must be sent again.
type Outcome = std::result::Result<Option<Reply>, Refusal>;

impl Work for RunCommand<'_> {
    type Response = Outcome;
    const TAG: &'static str = "jobs.run";
    const SINCE: ClusterVersion = ClusterVersion::V2;

    fn commit_tracking(&self, _: TransactionState) -> CommitTracking {
        CommitTracking::only_if(self.0.is_write())
    }
}

impl Service<RunCommand<'_>> for JobRunner {
    type Output = Outcome;

    async fn run(&self, work: &RunCommand<'_>, session: &mut LocalSession) -> Attempt<Outcome> {
        match work.0.is_write() {
            true => session.before_write().await?,
            false => session.before_read().await?,
        }
        session.check_rights()?;
        let outcome = match jobs::run(session.engine_mut(), &work.0).await {
            Ok(reply) => Ok(Ok(reply)),
            Err(Failure::Refused(refusal)) => Ok(Err(refusal)),
            Err(Failure::Engine(error)) => Err(error),
        };
        Ok(session.confirm_drop(outcome).await?)
    }
}

/// Creates the table of jobs, in the open transaction if there is one.
#[derive(Serialize, Deserialize)]
pub(crate) struct CreateTable;

impl Work for CreateTable {
    type Response = ();
    const TAG: &'static str = "jobs.create_table";
    const SINCE: ClusterVersion = ClusterVersion::V2;

    fn commit_tracking(&self, state: TransactionState) -> CommitTracking {
        CommitTracking::only_if(state == TransactionState::Idle)
    }
}

impl Service<CreateTable> for JobRunner {
    type Output = ();

    async fn run(&self, _: &CreateTable, session: &mut LocalSession) -> Attempt<()> {
        session.before_write().await?;
        session.enforce_rights()?;
        Ok(jobs::prepare(session.engine_mut()).await?)
    }
}

/// Asks whether a job is due, for a node without a copy. If none is, the leader first waits a while for a change.
#[derive(Serialize, Deserialize)]
pub(crate) struct AwaitJob(pub Selector);

impl Work for AwaitJob {
    type Response = bool;
    const TAG: &'static str = "jobs.await";
    const SINCE: ClusterVersion = ClusterVersion::V2;
    const IS_HARMLESS: bool = true;

    fn commit_tracking(&self, _: TransactionState) -> CommitTracking {
        CommitTracking::NoCommit
    }
}

impl Service<AwaitJob> for JobRunner {
    type Output = bool;

    async fn run(&self, work: &AwaitJob, session: &mut LocalSession) -> Attempt<bool> {
        session.before_write().await?;
        session.check_ownership()?;
        let (next, watch) = self.find_next(session, &work.0).await;
        let sleep = match next {
            Ok(NextJob::Empty) => REMOTE_WAIT,
            Ok(NextJob::NotBefore(wait)) => wait.min(REMOTE_WAIT),
            // The take that follows reports any error.
            Ok(NextJob::Due) | Err(_) => return Ok(true),
        };
        let change = clock::timeout(sleep, watch.changed());
        session.wait_for_client(change).await?;
        Ok(false)
    }
}
