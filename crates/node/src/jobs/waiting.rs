//! Workers that wait for a job.
//!
//! Workers that want the same jobs stand in one line, and only the first is awake. It searches this node's
//! copy, and then sleeps until a commit changes a page that the search read, or until the next job is due.
//! When it has a job, the second in line takes its place. So a new job wakes one worker for each selector
//! on each node, and a commit to another table wakes none. A node that has no copy has the leader do the waiting.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use dolerite_services::jobs::{Outlook, look};
use dolerite_services::{sql, statement};
use futures_lite::future::or;
use hashbrown::HashMap;
use parking_lot::Mutex;

use super::commits::Watch;
use super::{Command, Reply, Result, Selector, Take, Taken};
use crate::routing::{Answer, Call};
use crate::{Session, timeout};

/// Jobs are due by the wall clock, which can be set, and timers do not follow that.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);
/// For a job that is due here and not on the leader: its clock is behind, or the take that it has seen
/// may yet be lost. Neither ends with a commit.
const DISAGREEMENT_SLEEP: Duration = Duration::from_millis(50);

/// How long the leader waits for another node's worker, who then asks again.
const AWAY_SLEEP: Duration = Duration::from_secs(1);

/// Its lock is handed on first come, first served.
type Line = Arc<tokio::sync::Mutex<()>>;

#[derive(Default)]
pub(super) struct Lines(Mutex<HashMap<Selector, (Line, usize)>>);

struct Place<'a> {
    lines: &'a Lines,
    selector: &'a Selector,
    line: Line,
}

impl Lines {
    fn join<'a>(&'a self, selector: &'a Selector) -> Place<'a> {
        let mut lines = self.0.lock();
        let (line, length) = lines.entry(selector.clone()).or_default();
        *length += 1;
        Place {
            lines: self,
            selector,
            line: line.clone(),
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut lines = self.lines.0.lock();
        let (_, length) = lines.get_mut(self.selector).expect("it was joined");
        *length -= 1;
        if *length == 0 {
            lines.remove(self.selector);
        }
    }
}

impl Session {
    /// Takes jobs as soon as there are any, or none once `give_up` ends. That never interrupts a take. The
    /// reply must wait for [`Session::take_receipt`].
    pub async fn wait_for_jobs(
        &mut self,
        take: &Take,
        give_up: impl Future<Output = ()>,
    ) -> Result<Taken> {
        let (node, mut give_up) = (self.node().clone(), pin!(give_up));
        let command = Command::Take(take.clone());
        let place = node.jobs.lines.join(&take.selector);
        let Some(_first) = self.unless(give_up.as_mut(), place.line.lock()).await? else {
            return Ok(Taken::default());
        };
        loop {
            self.find_home()?;
            let mut watch = node.jobs.commits.watch(self.engine.database());
            let outlook = match self.has_left() {
                false => self.look_and_watch(&take.selector, &mut watch).await,
                true => {
                    match Box::pin(self.await_jobs_away(&take.selector, give_up.as_mut())).await? {
                        Some(true) => Ok(Outlook::Due),
                        Some(false) => continue,
                        None => return Ok(Taken::default()),
                    }
                }
            };
            let sleep = match outlook {
                Ok(Outlook::Empty) => LONGEST_SLEEP,
                Ok(Outlook::NotBefore(wait)) => wait.min(LONGEST_SLEEP),
                // A take makes a missing table, and reports any other error.
                Ok(Outlook::Due) | Err(_) => match self.run_jobs(&command).await? {
                    Reply::Taken(taken) if !taken.jobs.is_empty() => return Ok(taken),
                    _ => {
                        // No reply rests on it, so its loss must not fail a later take.
                        let _ = self.take_receipt().unwrap_or_default().durable().await;
                        DISAGREEMENT_SLEEP
                    }
                },
            };
            let news = timeout(sleep, watch.changed());
            if self.unless(give_up.as_mut(), news).await?.is_none() {
                return Ok(Taken::default());
            }
        }
    }

    /// Whether a job is due. `None` if the worker has given up.
    async fn await_jobs_away(
        &mut self,
        selector: &Selector,
        give_up: Pin<&mut impl Future<Output = ()>>,
    ) -> crate::Result<Option<bool>> {
        let given_up = async {
            give_up.await;
            None
        };
        let answered = async { Some(self.on_leader(Call::AwaitJobs(selector.clone())).await) };
        let Some(answer) = or(given_up, answered).await else {
            self.abandon_shadow();
            return Ok(None);
        };
        Ok(Some(matches!(answer?, Answer::IsDue(true))))
    }

    /// Returns whether a job is due. If none is, it first waits a while for that to change.
    pub(crate) async fn await_jobs_here(&mut self, selector: &Selector) -> crate::Result<bool> {
        self.engine.database().check_ownership()?;
        let mut watch = self.node().jobs.commits.watch(self.engine.database());
        let sleep = match self.look_and_watch(selector, &mut watch).await {
            Ok(Outlook::Empty) => AWAY_SLEEP,
            Ok(Outlook::NotBefore(wait)) => wait.min(AWAY_SLEEP),
            Ok(Outlook::Due) | Err(_) => return Ok(true),
        };
        self.wait_for_client(timeout(sleep, watch.changed()))
            .await
            .map(|_| false)
    }

    async fn look_and_watch(
        &mut self,
        selector: &Selector,
        watch: &mut Watch,
    ) -> crate::Result<Outlook> {
        watch.set_pages(None);
        let engine = &mut self.engine;
        let traced = async {
            sql::run(engine, statement!("BEGIN READ ONLY"), &[]).await?;
            sql::run(engine, statement!("SELECT 1 FROM main.jobs LIMIT 0"), &[]).await?;
            engine.trace_reads();
            let outlook = look(engine, selector).await?;
            watch.set_pages(Some(engine.take_trace()));
            Ok(outlook)
        };
        let outlook = traced.await;
        self.engine.rollback();
        outlook
    }

    /// `give_up` is asked first, so that a worker who has gone is given no job.
    async fn unless<T>(
        &mut self,
        give_up: Pin<&mut impl Future<Output = ()>>,
        future: impl Future<Output = T>,
    ) -> crate::Result<Option<T>> {
        let given_up = async {
            give_up.await;
            None
        };
        let first = or(given_up, async { Some(future.await) });
        self.wait_for_client(first).await
    }
}
