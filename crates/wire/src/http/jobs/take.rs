//! `GetJob` and `GetJobs` over HTTP. hyper drops a request's future when its client leaves, perhaps after the
//! take has committed, so the jobs have to be put back.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use dolerite_node::jobs::{Command, Reply, Take};
use dolerite_node::{Node, Session, timeout};
use tokio::sync::oneshot;

use super::{Failure, confirm};

type Work = Pin<Box<dyn Future<Output = (Session, Result<Reply, Failure>)> + Send>>;

/// A take under way. If it is dropped, a task finishes it and puts its jobs back.
struct Pending<'a> {
    node: &'a Arc<Node>,
    work: Option<Work>,
    /// Dropping it ends the wait for a job.
    _is_wanted: oneshot::Sender<()>,
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        let Some(work) = self.work.take() else {
            return;
        };
        self.node.spawn(async move {
            if let (mut session, Ok(Reply::Taken(taken))) = work.await
                && let Some(undo) = taken.undo()
            {
                session.put_back(&undo).await;
            }
        });
    }
}

pub(super) async fn take(
    node: &Arc<Node>,
    mut session: Session,
    take: Take,
    wait: Duration,
) -> Result<Reply, Failure> {
    let (is_wanted, unwanted) = oneshot::channel();
    let work = async move {
        let reply = take_or_wait(&mut session, take, wait, unwanted).await;
        (session, reply)
    };
    let mut pending = Pending {
        node,
        work: Some(Box::pin(work)),
        _is_wanted: is_wanted,
    };
    let (_, reply) = pending.work.as_mut().expect("it was just set").await;
    pending.work = None;
    reply
}

async fn take_or_wait(
    session: &mut Session,
    take: Take,
    wait: Duration,
    unwanted: oneshot::Receiver<()>,
) -> Result<Reply, Failure> {
    let first = session.run_jobs(&Command::Take(take.clone())).await;
    match confirm(session, first).await? {
        Reply::Taken(taken) if taken.jobs.is_empty() && !wait.is_zero() => {
            let give_up = async {
                timeout(wait, unwanted).await;
            };
            let waited = session.wait_for_jobs(&take, give_up).await;
            confirm(session, waited).await.map(Reply::Taken)
        }
        reply => Ok(reply),
    }
}
