//! A session's calls on [advisory locks](crate::advisory) as [`Work`], and the service that runs them.

use std::time::Duration;

use dolerite_cluster::ClusterVersion;
use dolerite_engine::{Error, ErrorKind, Result, TransactionState};
use dolerite_platform::clock;
use humantime::format_duration;
use tokio::sync::OwnedSemaphorePermit;

use super::work::{CommitTracking, Service, Work};
use crate::advisory::{Claim, Lock, LockRequest};
use crate::error::not_leader;
use crate::local_session::{Attempt, LocalSession};

/// A session that has the write lock waits no longer than this. It holds up every writer meanwhile, and the
/// advisory lock's holder may be one of them.
const WRITERS_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct Locks;

impl Work for LockRequest {
    /// Whether the lock was granted, or had been held.
    type Response = bool;
    const TAG: &'static str = "locks.request";
    const SINCE: ClusterVersion = ClusterVersion::V2;
    const IS_HARMLESS: bool = true;

    fn commit_tracking(&self, _: TransactionState) -> CommitTracking {
        CommitTracking::NoCommit
    }
}

impl Service<LockRequest> for Locks {
    type Output = bool;

    async fn run(&self, request: &LockRequest, session: &mut LocalSession) -> Attempt<bool> {
        session.before_write().await?;
        session.enforce_rights()?;
        session.check_locks()?;
        session.engine().check_not_aborted()?;
        match *request {
            LockRequest::Acquire { lock, waits } => acquire(session, lock, waits).await,
            LockRequest::Release(lock) => Ok(session.locks().release(lock)),
            LockRequest::ReleaseAll => {
                session.locks().release_all(false);
                Ok(true)
            }
        }
    }
}

async fn acquire(session: &mut LocalSession, lock: Lock, waits: bool) -> Attempt<bool> {
    let leader_term = session.leader_term()?;
    let table = session.components().locks.clone();
    let claim = session.locks().claim(&table, leader_term, lock)?;
    let permits = match claim.try_acquire() {
        Some(permits) => permits,
        None if waits => wait(session, &claim).await?,
        None => return Ok(false),
    };
    // A leader that has been replaced may not know it yet, and must grant nothing.
    session.confirm_leadership().await?;
    session.engine_mut().catch_up_with_tip().await?;
    if session.leader_term()? != leader_term {
        return Err(not_leader().into());
    }
    session.locks().add(claim, permits);
    Ok(true)
}

async fn wait(session: &mut LocalSession, claim: &Claim) -> Result<OwnedSemaphorePermit> {
    let engine = session.engine_mut();
    let settings = engine.settings;
    let writers_wait = match engine.holds_write_lock() {
        true => WRITERS_WAIT,
        false => Duration::ZERO,
    };
    let limits = [
        (
            settings.lock_timeout,
            ErrorKind::LockTimeout,
            "lock_timeout",
        ),
        (
            settings.statement_timeout,
            ErrorKind::StatementTimeout,
            "statement_timeout",
        ),
        (
            writers_wait,
            ErrorKind::Conflict,
            "it kept other writers waiting; take the lock first in the transaction",
        ),
    ];
    let first = (limits.into_iter().filter(|limit| !limit.0.is_zero())).min_by_key(|limit| limit.0);
    let deadline = first.and_then(|(limit, ..)| clock::now().checked_add(limit));
    let acquired = engine.wait_until(claim.acquire(), deadline).await?;
    acquired.ok_or_else(|| {
        let (limit, kind, reason) = first.expect("only a deadline ends the wait");
        let limit = format_duration(limit);
        let message =
            format!("canceling statement: it waited {limit} for an advisory lock ({reason})");
        Error::new(kind, message)
    })
}
