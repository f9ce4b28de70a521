//! A session's calls on [advisory locks](crate::advisory) as [`Work`], and the service that runs them.

use std::pin::pin;
use std::time::Duration;

use dolerite_cluster::ClusterVersion;
use dolerite_engine::{Error, ErrorKind, Result, TransactionState};
use dolerite_platform::clock;
use humantime::format_duration;
use tokio::sync::OwnedSemaphorePermit;

use super::work::{CommitTracking, Service, Work};
use crate::advisory::{Claim, LeaderTerm, Lock, LockRequest};
use crate::error::not_leader;
use crate::local_session::{Attempt, LocalSession};

/// A session that has the write lock waits no longer than this. It holds up every writer meanwhile, and the
/// advisory lock's holder may be one of them.
const WRITERS_WAIT: Duration = Duration::from_secs(1);
/// How often a waiting session checks that this node still leads.
const LEADER_CHECK_INTERVAL: Duration = Duration::from_millis(250);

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
    check_can_lock(session)?;
    let leader_term = session.leader_term()?;
    let table = session.components().locks.clone();
    let claim = session.locks().claim(&table, leader_term, lock)?;
    let permits = match claim.try_acquire() {
        Some(permits) => permits,
        None if waits => wait(session, &claim, leader_term).await?,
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

fn check_can_lock(session: &LocalSession) -> Result<()> {
    let engine = session.engine();
    if engine.database().is_always_empty() {
        // Each session has an empty database of its own, so a lock in it would keep nobody out.
        let message = format!(
            "cannot take an advisory lock in database \"{}\", which does not exist or has not been granted to \
             this user; connect to another",
            engine.database().name()
        );
        return Err(Error::new(ErrorKind::ReadOnly, message));
    }
    if engine.is_tied_to_node() && session.leader_term().is_err() {
        let message = "advisory locks are on the leader, and this read-only transaction cannot move there; take \
                       the lock before the transaction begins";
        return Err(Error::new(ErrorKind::InTransaction, message));
    }
    Ok(())
}

async fn wait(
    session: &mut LocalSession,
    claim: &Claim,
    leader_term: LeaderTerm,
) -> Result<OwnedSemaphorePermit> {
    let engine = session.engine();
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
    let mut acquire = pin!(claim.acquire());
    let acquired = loop {
        let next_check = clock::now() + LEADER_CHECK_INTERVAL;
        let until = deadline.map_or(next_check, |deadline| deadline.min(next_check));
        let engine = session.engine_mut();
        let acquired = engine.wait_until(acquire.as_mut(), Some(until)).await?;
        if acquired.is_some() || deadline == Some(until) {
            break acquired;
        }
        // The next leader starts with no locks, while an idle holder would keep this one for ever.
        if session.leader_term()? != leader_term {
            return Err(not_leader());
        }
    };
    acquired.ok_or_else(|| {
        let (limit, kind, reason) = first.expect("only a deadline ends the wait");
        let limit = format_duration(limit);
        let message =
            format!("canceling statement: it waited {limit} for an advisory lock ({reason})");
        Error::new(kind, message)
    })
}
