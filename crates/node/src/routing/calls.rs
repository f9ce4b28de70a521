//! Work other than a statement that must be done on the leader, as at most one transaction.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Result, Session, cache, jobs};

/// Nodes of one protocol version must agree on the order of the variants, here and in [`Answer`].
#[derive(Serialize, Deserialize)]
pub(crate) enum Call {
    CommitBatch,
    Cache(Arc<cache::Batch>),
    Jobs(jobs::Command),
    /// In the open transaction, if there is one.
    PrepareJobs,
    /// Waits a moment for a job to be due.
    AwaitJobs(jobs::Selector),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Answer {
    Done,
    Cache(cache::Outcome),
    Jobs(jobs::Outcome),
    IsDue(bool),
}

impl Call {
    /// Runs on whichever node may be the leader, with the user's rights up to date. It commits at most
    /// once. An `ErrorKind::NotLeader` from the engine must be passed on, and the call is then made again.
    pub(super) async fn run(&self, session: &mut Session) -> Result<Answer> {
        match self {
            Self::CommitBatch => session.commit_batch_here().map(|()| Answer::Done),
            Self::Cache(batch) => Box::pin(session.run_cache_here(batch))
                .await
                .map(Answer::Cache),
            Self::Jobs(command) => Box::pin(session.run_jobs_here(command))
                .await
                .map(Answer::Jobs),
            Self::AwaitJobs(selector) => Box::pin(session.await_jobs_here(selector))
                .await
                .map(Answer::IsDue),
            Self::PrepareJobs => {
                session.enforce_rights()?;
                let prepared = Box::pin(dolerite_services::jobs::prepare(&mut session.engine));
                prepared.await.map(|()| Answer::Done)
            }
        }
    }
}
