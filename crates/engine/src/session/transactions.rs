//! Beginning and ending transactions, and taking the turn to write.

use serde::{Deserialize, Serialize};

use super::history::Status;
use super::{Scope, Session, TransactionState};
use crate::connection::Boundary;
use crate::orphans::OrphanCheck;
use crate::pragmas::DEFER_FOREIGN_KEYS;
use crate::statement::Begin;
use crate::{Error, ErrorKind, Result, Statement, Verb, view};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Transaction {
    pub is_implicit: bool,
    is_concurrent: bool,
    is_read_only: bool,
    /// SQLite hears of it only with its first statement, which decides which connection suits it.
    pub is_open_in_sqlite: bool,
    pub has_savepoints: bool,
    pub was_replayed: bool,
    /// The savepoint that began it, if one did.
    pub first_savepoint: Option<Box<str>>,
    /// Only a transaction that has not written goes to another node.
    #[serde(skip)]
    pub orphan_check: Option<Box<OrphanCheck>>,
}

pub(super) struct Unconfirmed {
    receipt: dolerite_store::Receipt,
    /// The database's count of lost tips when it was made.
    pub losses: u64,
}

pub(super) fn ended() -> Error {
    let message = "the result is closed, because its transaction has ended";
    Error::new(ErrorKind::NoTransaction, message)
}

fn none_to(action: &str) -> Error {
    let message = format!("cannot {action} - no transaction is active");
    Error::new(ErrorKind::NoTransaction, message)
}

impl Session {
    pub fn state(&self) -> TransactionState {
        match (&self.doom, &self.transaction) {
            (Some((_, state)), _) => *state,
            (None, None) if self.is_failed => TransactionState::Explicit,
            (None, None) => TransactionState::Idle,
            (None, Some(open)) if open.is_implicit => TransactionState::Batch,
            (None, Some(_)) => TransactionState::Explicit,
        }
    }

    pub fn has_savepoints(&self) -> bool {
        self.transaction.as_ref().is_some_and(|t| t.has_savepoints)
    }

    /// Whether the open transaction has written to the database.
    pub fn has_written(&self) -> bool {
        (self.connection.as_ref()).is_some_and(|one| one.handle.has_written())
    }

    /// Commits an implicit transaction, or rolls it back if it cannot be.
    #[inline]
    pub fn commit_batch(&mut self) -> Result<()> {
        if self.state() != TransactionState::Batch {
            return Ok(());
        }
        self.report_doom(true)?;
        self.commit().inspect_err(|_| self.rollback())
    }

    /// Ends any transaction without committing it.
    pub fn rollback(&mut self) {
        self.doom = None;
        self.is_failed = false;
        self.abort_in_sqlite(ended);
    }

    pub(super) fn abort_in_sqlite(&mut self, reason: impl Fn() -> Error) {
        self.stop_all_running(reason);
        if let Some(connection) = &mut self.connection
            && connection.handle.in_transaction()
            && connection.cross(Boundary::Rollback).is_err()
        {
            connection.view_mut().spoil();
        }
        // Nothing was to be committed, so nothing can have gone wrong that the client needs to know.
        let _ = self.end_transaction();
    }

    pub(super) fn roll_back_by_request(&mut self) -> Result<()> {
        if self.state() == TransactionState::Idle {
            return Err(none_to("rollback"));
        }
        self.rollback();
        Ok(())
    }

    /// Ends the transaction behind the client's back.
    pub(super) fn end_unannounced(&mut self, reason: Error) {
        let state = self.state();
        self.abort_in_sqlite(|| reason.clone());
        self.abort_with(reason, state);
    }

    /// Makes a session that was in `state` fail with `reason` until its client ends the transaction.
    pub fn abort_with(&mut self, reason: Error, state: TransactionState) {
        self.doom = (state != TransactionState::Idle).then_some((reason, state));
    }

    /// Applies PostgreSQL's rule to an explicit transaction in which a statement has failed, even if that failure
    /// has rolled it back already. Only `ROLLBACK` and `ROLLBACK TO` are accepted afterwards.
    pub fn fail_transaction(&mut self) {
        if !self.has_savepoints() {
            self.rollback();
        }
        self.is_failed = true;
    }

    /// Whether [`Session::fail_transaction`] is in force.
    pub fn is_failed(&self) -> bool {
        self.is_failed
    }

    /// Fails if the transaction is aborted or failed. Call it before a command that the engine does not run.
    pub fn check_not_aborted(&self) -> Result<()> {
        match &self.doom {
            Some((error, _)) => Err(error.clone()),
            None if self.is_failed => {
                let message = "current transaction is aborted, commands ignored until end of transaction block";
                Err(Error::new(ErrorKind::InTransaction, message))
            }
            None => Ok(()),
        }
    }

    pub(super) fn admit(&mut self, statement: &Statement) -> Result<()> {
        if statement.verb() == Verb::RollbackTo && self.doom.is_none() {
            return Ok(());
        }
        self.check_not_aborted().inspect_err(|_| {
            if statement.verb() == Verb::Commit {
                self.rollback();
            }
        })
    }

    /// Fails each statement of a transaction that is gone, up to its end, so that none commits on its own.
    #[inline]
    pub(super) fn report_doom(&mut self, is_the_end: bool) -> Result<()> {
        let Some((error, _)) = self.doom.clone() else {
            return Ok(());
        };
        self.doom.take_if(|_| is_the_end);
        Err(error)
    }

    /// Whether SQLite has ended the transaction without the session's having caught up.
    pub(super) fn has_lost_transaction(&self) -> bool {
        self.transaction
            .as_ref()
            .is_some_and(|t| t.is_open_in_sqlite)
            && !(self.connection.as_ref()).is_some_and(|one| one.handle.in_transaction())
    }

    #[inline]
    pub(super) fn is_concurrent(&self) -> bool {
        self.transaction.as_ref().is_some_and(|t| t.is_concurrent)
    }

    /// Drivers send a `BEGIN` of their own ahead of a program's first statement. So until something has run, a
    /// further `BEGIN` may still say what kind of transaction it is.
    pub fn check_may_begin(&mut self) -> Result<()> {
        self.report_doom(false)?;
        let is_settled = self.transaction.as_ref().is_some_and(|open| {
            let has_kind = open.is_concurrent || self.turn.is_some() || self.visit.is_some();
            !open.is_implicit && (open.is_open_in_sqlite || has_kind)
        });
        let message = "cannot start a transaction within a transaction; this kind of BEGIN must be the \
                       transaction's first statement, so commit or roll back before it";
        match is_settled {
            true => Err(Error::new(ErrorKind::InTransaction, message)),
            false => Ok(()),
        }
    }

    pub(super) async fn begin(&mut self, mut begin: Begin) -> Result<()> {
        if self.state() == TransactionState::Explicit {
            if begin == Begin::default() {
                let message = "cannot start a transaction within a transaction";
                return Err(Error::new(ErrorKind::InTransaction, message));
            }
            self.check_may_begin()?;
            begin.is_read_only |= self.transaction.as_ref().is_some_and(|t| t.is_read_only);
        }
        if begin.is_immediate && self.turn.is_none() {
            self.lock_for_writing()
                .await
                .inspect_err(|_| self.loosen())?;
        }
        // Statements earlier in the batch may have read without their pages being noted.
        let may_go_private = self.is_allowed_to_write && !self.is_pinned() && !begin.is_read_only;
        if begin.is_concurrent && may_go_private {
            self.database.check_is_leader()?;
        }
        let transaction = self.transaction.get_or_insert_default();
        (transaction.is_implicit, transaction.is_read_only) = (false, begin.is_read_only);
        transaction.is_concurrent = begin.is_concurrent && may_go_private;
        Ok(())
    }

    pub(super) async fn commit_by_request(&mut self) -> Result<()> {
        let has_private_writes =
            (self.connection.as_ref()).is_some_and(|one| one.view().has_private_writes());
        match has_private_writes && self.turn.is_none() {
            true => Box::pin(self.commit_private_writes()).await,
            false => self.commit(),
        }
    }

    async fn commit_private_writes(&mut self) -> Result<()> {
        self.check_may_write().inspect_err(|_| self.rollback())?;
        if self.is_personal() {
            // SQLite's commit would take the temporary tables with it, past any rollback.
            self.lock_for_writing()
                .await
                .inspect_err(|_| self.rollback())?;
        } else {
            self.commit_in_sqlite()?;
            if !self.connection().view().has_pages() {
                self.head_start.note_commit();
                return self.end_transaction();
            }
            let carried = self.carry_to_tip().await;
            if carried.inspect_err(|_| self.rollback())? {
                return self.finish_commit();
            }
        }
        self.commit()
    }

    /// Returns whether the private pages will do. If not, the transaction has been replayed.
    async fn carry_to_tip(&mut self) -> Result<bool> {
        let turn = self.queue().await?;
        self.check_unconfirmed()?;
        // The tip must be let go of before the turn is.
        let carried = self.connection().view_mut().carry_to_tip();
        if !carried.inspect_err(|_| self.rollback())? {
            return self.replay(turn).map(|()| false);
        }
        self.turn = Some(turn);
        Ok(true)
    }

    fn commit(&mut self) -> Result<()> {
        self.commit_in_sqlite()?;
        self.finish_commit()
    }

    /// As in SQLite, a deferred foreign key that fails the commit leaves the transaction open.
    #[inline]
    fn commit_in_sqlite(&mut self) -> Result<()> {
        let transaction = self.transaction.as_ref().ok_or_else(|| none_to("commit"))?;
        if transaction.is_open_in_sqlite {
            self.stop_all_running(ended);
            let committed =
                (self.check_orphans()).and_then(|()| self.connection().cross(Boundary::Commit));
            committed.map_err(|error| {
                self.history.stop(Status::Incomplete);
                self.after_failure(error)
            })?;
        }
        Ok(())
    }

    #[inline]
    fn finish_commit(&mut self) -> Result<()> {
        let is_page_checked = self.is_concurrent() && self.turn.is_some();
        let was_replayed = self.transaction.as_ref().is_some_and(|t| t.was_replayed);
        self.end_transaction()?;
        self.head_start.note_commit();
        if was_replayed {
            self.database.statistics.replayed_commits.add_one();
        } else if is_page_checked {
            self.database.statistics.page_check_commits.add_one();
        }
        Ok(())
    }

    /// Opens or closes the implicit transaction. Returns whether to take the turn ahead of need.
    #[inline]
    pub(super) fn enter_scope(&mut self, statement: &Statement, scope: Scope) -> Result<bool> {
        if statement.runs_alone() {
            return self.commit_batch().map(|()| false);
        }
        let Scope::Batch { writes } = scope else {
            return Ok(false);
        };
        // A savepoint outside a transaction begins one of its own.
        if self.transaction.is_none() && statement.verb() != Verb::Savepoint {
            self.transaction.get_or_insert_default().is_implicit = true;
        }
        Ok(writes && !self.is_pinned())
    }

    #[inline]
    pub(super) fn open_transaction_in_sqlite(&mut self) -> Result<()> {
        if let Some(transaction) = &mut self.transaction
            && !transaction.is_open_in_sqlite
        {
            let connection = self.connection.as_mut().expect("it is about to be used");
            connection.cross(Boundary::Begin)?;
            transaction.is_open_in_sqlite = true;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn may_write(&self) -> bool {
        self.is_allowed_to_write && !self.transaction.as_ref().is_some_and(|t| t.is_read_only)
    }

    pub(super) fn check_may_write(&self) -> Result<()> {
        if !self.is_allowed_to_write {
            let name = self.database.store.name();
            let message = format!("permission denied to write to database \"{name}\"");
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        }
        if !self.may_write() {
            let message = "cannot write in a read-only transaction";
            return Err(Error::new(ErrorKind::ReadOnly, message));
        }
        Ok(())
    }

    /// Queues for the turn, then moves to the tip. A transaction that has read stays where it is if
    /// that is the tip, and is replayed if not (invariant 1).
    pub(super) async fn lock_for_writing(&mut self) -> Result<()> {
        self.check_may_write()?;
        self.loosen();
        let turn = self.queue().await?;
        if !self.is_pinned() {
            self.pin(true)?;
        } else if !self.connection().view_mut().upgrade()? {
            let state = self.state();
            return (self.replay(turn)).inspect_err(|error| self.abort_with(error.clone(), state));
        }
        self.turn = Some(turn);
        self.end_history();
        self.check_unconfirmed()
            .inspect_err(|error| self.end_unannounced(error.clone()))
    }

    /// A session that did not wait for the disk must not build on commits that it does not know are gone.
    pub(super) fn check_unconfirmed(&mut self) -> Result<()> {
        let losses = self.database.store.losses();
        let is_lost = |last: &mut Unconfirmed| match last.receipt.outcome() {
            Some(outcome) => outcome.is_err(),
            None => last.losses != losses,
        };
        if self.unconfirmed.take_if(is_lost).is_none() {
            return Ok(());
        }
        let message = "the log could not be written or the leader has changed, so this session's latest \
                       commits with synchronous_commit = off may be lost; this statement was not run";
        Err(Error::new(ErrorKind::OutcomeUnknown, message))
    }

    /// Catches up with what a statement that has stopped did to the transaction.
    #[inline]
    pub(super) fn after_statement(&mut self) -> Result<()> {
        let Some(connection) = &mut self.connection else {
            return Ok(());
        };
        if connection.view().is_spoiled() {
            self.abort_in_sqlite(view::spoiled);
            return Err(view::spoiled());
        }
        if std::mem::take(&mut connection.handle.context_mut().is_interrupted) {
            self.stop_all_running(|| {
                Error::new(ErrorKind::Cancelled, "the result was interrupted")
            });
        }
        let in_transaction = self.connection().handle.in_transaction();
        match &self.transaction {
            None if in_transaction => {
                self.transaction = Some(Transaction {
                    is_open_in_sqlite: true,
                    has_savepoints: true,
                    ..Transaction::default()
                });
            }
            // A statement on its own, the RELEASE of the first savepoint, or a rollback of SQLite's.
            None => return self.end_transaction(),
            Some(open) if open.is_open_in_sqlite && !in_transaction => {
                return self.end_transaction();
            }
            Some(_) => {}
        }
        self.loosen();
        Ok(())
    }

    /// Returns the error to report.
    #[cold]
    pub(super) fn after_failure(&mut self, error: Error) -> Error {
        self.row_copies.release();
        let is_ruined = |view: &view::View| view.is_spoiled() || view.loss().is_some();
        let is_ruined = (self.connection.as_ref()).is_some_and(|one| is_ruined(one.view()));
        if is_ruined || error.kind() == ErrorKind::SnapshotTooOld {
            self.abort_in_sqlite(|| error.clone());
            return error;
        }
        // `INSERT OR FAIL` commits its earlier rows, and that can fail in its turn.
        self.after_statement().err().unwrap_or(error)
    }

    /// Gives the store what SQLite has committed, if anything, and lets go of everything.
    #[inline]
    pub(super) fn end_transaction(&mut self) -> Result<()> {
        self.stop_all_running(ended);
        self.transaction = None;
        self.end_history();
        drop(self.head_start.take_reserve(&self.control));
        let Some(connection) = &mut self.connection else {
            return Ok(());
        };
        if connection.pragma(DEFER_FOREIGN_KEYS) != 0 {
            let value = connection.read_pragma(DEFER_FOREIGN_KEYS);
            self.pragmas.0[DEFER_FOREIGN_KEYS] = value.unwrap_or_default();
        }
        if self.turn.is_some() {
            self.counters = connection.handle.counters();
        }
        let has_changed_schema = connection.has_changed_schema();
        let losses = self.database.store.losses();
        let confirmation = connection.view().confirmation();
        let released = connection.release(self.request);
        connection.note_end_of_transaction();
        self.give_back();
        self.leave_past();
        self.turn = None;

        if let Some(confirmation) = confirmation.filter(|_| self.settings.synchronous_commit) {
            self.receipt.get_or_insert_default().add(&confirmation);
        }
        if let Some(receipt) = released? {
            if self.settings.synchronous_commit {
                self.receipt.get_or_insert_default().add(&receipt);
            } else {
                let receipt = receipt.clone();
                self.unconfirmed = Some(Unconfirmed { receipt, losses });
            }
            let is_schema_pending = has_changed_schema
                || matches!(&self.read_barrier, Some((earlier, true)) if earlier.outcome().is_none());
            self.read_barrier = Some((receipt, is_schema_pending));
        }
        Ok(())
    }
}
