//! Beginning and ending transactions, and taking the turn to write.

use super::{Scope, Session, TransactionState};
use crate::connection::Boundary;
use crate::pragmas::DEFER_FOREIGN_KEYS;
use crate::statement::Begin;
use crate::{Error, ErrorKind, Result, Statement, Verb, view};

#[derive(Default)]
pub(super) struct Transaction {
    is_implicit: bool,
    is_read_only: bool,
    /// SQLite hears of it only with its first statement, which decides which connection suits it.
    is_open_in_sqlite: bool,
    pub has_savepoints: bool,
}

pub(super) struct Unconfirmed {
    receipt: dolerite_store::Receipt,
    /// The database's count of lost tips when it was made.
    losses: u64,
}

fn conflict() -> Error {
    let message = "could not serialize access: the database changed after this transaction read it";
    Error::new(ErrorKind::Conflict, message)
}

fn ended() -> Error {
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
            (None, None) => TransactionState::Idle,
            (None, Some(open)) if open.is_implicit => TransactionState::Batch,
            (None, Some(_)) => TransactionState::Explicit,
        }
    }

    pub fn has_savepoints(&self) -> bool {
        self.transaction.as_ref().is_some_and(|t| t.has_savepoints)
    }

    /// Commits an implicit transaction, or rolls it back if it cannot be.
    #[inline]
    pub fn commit_batch(&mut self) -> Result<()> {
        if self.state() != TransactionState::Batch {
            return Ok(());
        }
        self.report_doom()?;
        self.commit().inspect_err(|_| self.rollback())
    }

    /// Ends any transaction without committing it.
    pub fn rollback(&mut self) {
        self.doom = None;
        self.abort(ended);
    }

    pub(super) fn abort(&mut self, reason: impl Fn() -> Error) {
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

    /// Tells the client, once, that its transaction was ended while it was away.
    #[inline]
    pub(super) fn report_doom(&mut self) -> Result<()> {
        self.doom.take().map_or(Ok(()), |(error, _)| Err(error))
    }

    pub(super) async fn begin(&mut self, begin: Begin) -> Result<()> {
        if self.state() == TransactionState::Explicit {
            let message = "cannot start a transaction within a transaction";
            return Err(Error::new(ErrorKind::InTransaction, message));
        }
        if begin.is_immediate && self.turn.is_none() {
            self.take_turn().await.inspect_err(|_| self.loosen())?;
        }
        let transaction = self.transaction.get_or_insert_default();
        (transaction.is_implicit, transaction.is_read_only) = (false, begin.is_read_only);
        Ok(())
    }

    /// As in SQLite, a deferred foreign key that fails the commit leaves the transaction open.
    pub(super) fn commit(&mut self) -> Result<()> {
        let transaction = self.transaction.as_ref().ok_or_else(|| none_to("commit"))?;
        if transaction.is_open_in_sqlite {
            self.stop_all_running(ended);
            let committed = self.connection().cross(Boundary::Commit);
            committed.map_err(|error| self.after_failure(error))?;
        }
        self.end_transaction()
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

    pub(super) fn check_may_write(&self) -> Result<()> {
        if !self.may_write {
            let name = self.database.store.name();
            let message = format!("permission denied to write to database \"{name}\"");
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        }
        if self.transaction.as_ref().is_some_and(|t| t.is_read_only) {
            let message = "cannot write in a read-only transaction";
            return Err(Error::new(ErrorKind::ReadOnly, message));
        }
        Ok(())
    }

    /// Queues for the turn, then moves to the tip. A transaction that has read can only do so if its
    /// snapshot is the tip (invariant 1).
    pub(super) async fn take_turn(&mut self) -> Result<()> {
        self.check_may_write()?;
        self.loosen();
        let has_read = self.is_pinned();
        if has_read && self.connection().view().is_behind() {
            return Err(conflict());
        }
        let turn = self.queue().await?;
        if !has_read {
            self.pin(true)?;
        } else if !self.connection().view_mut().upgrade()? {
            // A retry would meet the same conflict until the tip is durable.
            let tip = self.database.store.tip_receipt();
            self.read_barrier = tip.map(|tip| (tip, true));
            return Err(conflict());
        }
        self.turn = Some(turn);
        self.check_unconfirmed().inspect_err(|_| self.abort(ended))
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
        let message = "the log could not be written, so this session's latest commits with \
                       synchronous_commit = off may be lost; this statement was not run";
        Err(Error::new(ErrorKind::OutcomeUnknown, message))
    }

    /// Catches up with what a statement that has stopped did to the transaction.
    #[inline]
    pub(super) fn after_statement(&mut self) -> Result<()> {
        let Some(connection) = &mut self.connection else {
            return Ok(());
        };
        if connection.view().is_spoiled() {
            self.abort(view::spoiled);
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
        let is_spoiled = (self.connection.as_ref()).is_some_and(|one| one.view().is_spoiled());
        if is_spoiled || error.kind() == ErrorKind::SnapshotTooOld {
            self.abort(|| error.clone());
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
        let Some(connection) = &mut self.connection else {
            return Ok(());
        };
        if connection.pragma(DEFER_FOREIGN_KEYS) != 0 {
            let value = connection.read_pragma(DEFER_FOREIGN_KEYS);
            self.pragmas.0[DEFER_FOREIGN_KEYS] = value.unwrap_or_default();
        }
        if self.turn.is_some() {
            self.counters = connection.handle.context().counters(false);
            connection.handle.set_counters(self.counters);
        }
        let (has_changed_schema, losses) = (connection.has_changed_schema(), connection.losses());
        let released = connection.release();
        connection.note_end_of_transaction();
        self.give_back();
        self.turn = None;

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
