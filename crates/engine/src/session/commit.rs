//! How a [`Session`] begins and ends transactions, takes the write lock, waits, and moves to another node.
//!
//! Every transaction ends in `end_transaction`, which hands SQLite's commit to the store, gives up the write lock and
//! leaves a receipt. The waits are here because each of them may have to abort the transaction.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use dolerite_platform::clock;
use dolerite_store::CommitNumber;
use dolerite_store::history::PastState;
use humantime::format_duration;
use serde::{Deserialize, Serialize};

use super::history::Status;
use super::lease::Variables;
use super::replay::{OpenCursors, Recording, answers_differ};
use super::reservation::Attempts;
use super::timers::deadline_after;
use super::transaction::{Abort, Block, PastView, Validation};
use super::{Cursor, Scope, Session, TransactionState};
use crate::connection::TransactionCommand;
use crate::database::{Database, WriteLock};
use crate::pragmas::ConnectionPragma;
use crate::statement::Begin;
use crate::view::{self, Pin};
use crate::{Engine, Error, ErrorKind, Receipt, Result, Statement, Verb};

fn cursor_closed() -> Error {
    let message = "the result is closed, because its transaction has ended";
    Error::new(ErrorKind::NoTransaction, message)
}

fn no_transaction_to(action: &str) -> Error {
    let message = format!("cannot {action} - no transaction is active");
    Error::new(ErrorKind::NoTransaction, message)
}

/// Beginning a transaction.
impl Session {
    #[inline]
    pub fn state(&self) -> TransactionState {
        self.transaction.kind()
    }

    pub fn has_savepoints(&self) -> bool {
        self.transaction
            .block()
            .is_some_and(|block| block.has_savepoints)
    }

    /// Whether the open transaction has written to the database.
    pub fn has_written(&self) -> bool {
        self.lease
            .get()
            .is_some_and(|connection| connection.handle.has_written())
    }

    /// Drivers send a `BEGIN` of their own ahead of a program's first statement. So until something has run, a
    /// further `BEGIN` may still say what kind of transaction it is.
    pub fn check_may_begin(&self) -> Result<()> {
        self.check_not_aborted()?;
        if self.transaction.is_kind_fixed() {
            let message = "cannot start a transaction within a transaction; this kind of BEGIN must be the \
                           transaction's first statement, so commit or roll back before it";
            return Err(Error::new(ErrorKind::InTransaction, message));
        }
        Ok(())
    }

    pub(super) async fn execute_begin(&mut self, begin: Begin) -> Result<()> {
        if self.state() == TransactionState::Explicit {
            if begin == Begin::default() {
                let message = "cannot start a transaction within a transaction";
                return Err(Error::new(ErrorKind::InTransaction, message));
            }
            self.check_may_begin()?;
        }
        if begin.is_immediate && !self.transaction.holds_lock() {
            self.lock_for_writing().await?;
        }
        // Statements earlier in the batch may have read pages that are in no read set.
        let is_concurrent =
            begin.is_concurrent && !begin.is_read_only && self.may_write() && !self.is_pinned();
        if is_concurrent {
            self.lease.database().check_is_leader()?;
        }
        let mut block = self.transaction.block().cloned().unwrap_or_default();
        block.is_implicit = false;
        block.is_read_only |= begin.is_read_only;
        self.transaction.begin(block, is_concurrent);
        Ok(())
    }

    /// Begins a read-only transaction on a past state of the database. No batch may be open.
    pub async fn begin_in_past(&mut self, past: Arc<PastState>) -> Result<()> {
        assert_ne!(self.state(), TransactionState::Batch);
        self.check_may_begin()?;
        self.end_transaction()?;
        let set_aside = self.lease.open_past(&past)?;
        self.transaction.enter_past(PastView { past, set_aside });
        Ok(())
    }

    /// Opens or commits the implicit transaction. Returns whether a later statement of the batch needs the write lock.
    #[inline]
    pub(super) fn enter_scope(&mut self, statement: &Statement, scope: Scope) -> Result<bool> {
        if statement.runs_alone() {
            return self.commit_batch().map(|()| false);
        }
        let Scope::Batch { writes } = scope else {
            return Ok(false);
        };
        // A savepoint outside a transaction begins one of its own.
        if !self.transaction.is_open() && statement.verb() != Verb::Savepoint {
            self.transaction.begin(Block::implicit(), false);
        }
        Ok(writes && !self.is_pinned())
    }
}

/// The write lock.
impl Session {
    pub(super) fn may_write(&self) -> bool {
        self.is_allowed_to_write
            && !self
                .transaction
                .block()
                .is_some_and(|block| block.is_read_only)
    }

    fn check_may_write(&self) -> Result<()> {
        if !self.is_allowed_to_write {
            let message = format!(
                "permission denied to write to database \"{}\"",
                self.database().name()
            );
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        }
        if !self.may_write() {
            let message = "cannot write in a read-only transaction";
            return Err(Error::new(ErrorKind::ReadOnly, message));
        }
        Ok(())
    }

    /// Waits for the write lock, then moves to the tip.
    pub(super) async fn lock_for_writing(&mut self) -> Result<()> {
        self.release_unused();
        self.check_may_write()?;
        let lock = self.wait_for_lock().await?;
        self.move_to_tip(lock)
            .inspect_err(|_| self.release_unused())
    }

    /// A transaction that has read keeps its pin if that is the tip, and is replayed if not (invariant 1 of the crate).
    fn move_to_tip(&mut self, lock: WriteLock) -> Result<()> {
        if !self.is_pinned() {
            self.lease.pin(Pin::Tip)?;
        } else if !self.lease.connection().view_mut().upgrade()? {
            let kind = self.state();
            return self
                .replay(lock)
                .inspect_err(|error| self.abort_with(error.clone(), kind));
        }
        self.transaction.acquire(lock);
        self.check_no_commit_lost()
            .inspect_err(|error| self.abort(error.clone()))
    }

    async fn wait_for_lock(&mut self) -> Result<WriteLock> {
        if let Some(connection) = self.lease.pinned() {
            let now = clock::now();
            self.reservation
                .record_duration(now - connection.view_mut().pinned_at(now));
        }
        if let Some(lock) = self.reservation.take(self.lease.control()) {
            return Ok(lock);
        }
        let timeout = self.settings.lock_timeout;
        self.queue_for_lock(timeout).await?.ok_or_else(|| {
            let message = format!(
                "canceling statement: it waited {} for the write lock (lock_timeout)",
                format_duration(timeout)
            );
            Error::new(ErrorKind::LockTimeout, message)
        })
    }

    /// Gives `None` after `timeout`.
    async fn queue_for_lock(&mut self, timeout: Duration) -> Result<Option<WriteLock>> {
        self.lease.database().check_is_leader()?;
        // Only a session that does not wait for each commit can get far ahead of the disk.
        if self.pending.is_ahead_of_disk()
            && let Some(backlog) = self.database().backlog()
        {
            self.wait(backlog.durable(), None).await?;
        }
        if let Some(lock) = self.lease.database().try_lock_for_writing() {
            return Ok(Some(lock));
        }
        let database = self.lease.database().clone();
        self.wait(database.lock_for_writing(), deadline_after(timeout))
            .await
    }

    /// Takes the write lock in reserve, if it comes within `timeout`.
    pub(super) async fn reserve_lock(&mut self, timeout: Duration) -> Result<()> {
        let Some(lock) = self.queue_for_lock(timeout).await? else {
            return Ok(());
        };
        // A snapshot shows only what is durable, and this one has to be the tip.
        if let Some(tip) = self.database().tip_receipt() {
            self.wait(tip.durable(), None).await?;
        }
        self.reservation.reserve(self.lease.control(), lock);
        Ok(())
    }

    /// Rolls back, and runs the transaction again on the tip. After an error no transaction is open.
    fn replay(&mut self, lock: WriteLock) -> Result<()> {
        let recording = Recording {
            block: self.transaction.block().cloned().unwrap_or_default(),
            history: self.transaction.take_history(),
            inputs: std::mem::take(self.lease.connection().inputs()),
        };
        self.undo(answers_differ);
        for (number, replayed) in self.replay_recording(recording, lock)? {
            self.cursors.replace(&Cursor(number), replayed);
        }
        Ok(())
    }

    fn replay_recording(&mut self, recording: Recording, lock: WriteLock) -> Result<OpenCursors> {
        recording.replay(self, lock).inspect_err(|error| {
            self.rollback();
            if error.kind() == ErrorKind::Conflict {
                self.lease.database().statistics.conflicts.increment();
                self.reservation.record_conflict();
            }
        })
    }
}

/// Committing.
impl Session {
    /// Commits the implicit transaction, or rolls it back if it cannot be committed.
    #[inline]
    pub fn commit_batch(&mut self) -> Result<()> {
        if self.state() != TransactionState::Batch {
            return Ok(());
        }
        let committed = self.check_not_aborted().and_then(|()| self.commit());
        committed.inspect_err(|_| self.rollback())
    }

    pub(super) async fn execute_commit(&mut self) -> Result<()> {
        if self.transaction.is_concurrent() && self.lease.has_private_writes() {
            return Box::pin(self.commit_private_writes()).await;
        }
        self.commit()
    }

    fn commit(&mut self) -> Result<()> {
        self.commit_in_sqlite()?;
        self.finish_commit()
    }

    async fn commit_private_writes(&mut self) -> Result<()> {
        self.check_may_write().inspect_err(|_| self.rollback())?;
        if self.lease.is_dedicated() {
            // SQLite's commit would also commit the temporary tables, which a conflict could then not roll back.
            self.lock_for_writing()
                .await
                .inspect_err(|_| self.rollback())?;
            return self.commit();
        }
        self.commit_in_sqlite()?;
        if self.lease.connection().view().has_pages() {
            self.validate_private_pages()
                .await
                .inspect_err(|_| self.rollback())?;
            if self.transaction.validation() == Validation::Replay {
                self.commit_in_sqlite()?;
            }
        }
        self.finish_commit()
    }

    /// Takes the write lock, and moves the private pages to the tip. If they fail the page check, replays instead.
    async fn validate_private_pages(&mut self) -> Result<()> {
        let lock = self.wait_for_lock().await?;
        self.check_no_commit_lost()?;
        // An error may leave the connection on the tip, which it must leave before `lock` is dropped.
        let is_rebased = self.lease.connection().view_mut().rebase_on_tip();
        if !is_rebased.inspect_err(|_| self.rollback())? {
            return self.replay(lock);
        }
        self.transaction.acquire(lock);
        Ok(())
    }

    /// As in SQLite, a deferred foreign key that fails the commit leaves the transaction open.
    #[inline]
    fn commit_in_sqlite(&mut self) -> Result<()> {
        let block = self
            .transaction
            .block()
            .ok_or_else(|| no_transaction_to("commit"))?;
        if !block.is_open_in_sqlite {
            return Ok(());
        }
        self.cursors.stop_all(&mut self.lease, cursor_closed);
        let connection = self.lease.connection();
        connection.progress().deadline = self.timers.deadline();
        let checked = block.orphan_check.run(connection);
        let committed = checked.and_then(|()| connection.run_command(TransactionCommand::Commit));
        committed.map_err(|error| {
            if let Some(history) = self.transaction.recording() {
                history.stop(Status::Incomplete);
            }
            self.after_failure(error)
        })
    }

    #[inline]
    fn finish_commit(&mut self) -> Result<()> {
        let validation = self.transaction.validation();
        self.end_transaction()?;
        self.reservation.record_commit();
        let statistics = &self.lease.database().statistics;
        match validation {
            Validation::NotNeeded => {}
            Validation::PageCheck => statistics.page_check_commits.increment(),
            Validation::Replay => statistics.replayed_commits.increment(),
        }
        Ok(())
    }

    /// Gives the store what SQLite has committed, if anything, and gives up the pin, the connection and the write lock.
    #[inline]
    pub(super) fn end_transaction(&mut self) -> Result<()> {
        self.cursors.stop_all(&mut self.lease, cursor_closed);
        self.reservation.take(self.lease.control());
        if self.transaction.holds_lock() {
            self.lease.save_counters();
        }
        let released = self.lease.end_transaction(self.request);
        if let Some(view) = self.transaction.end() {
            self.lease.put_back(view.set_aside);
        }
        match released {
            Some(released) => self.pending.add(released, self.settings.synchronous_commit),
            None => Ok(()),
        }
    }

    /// Catches up with what a statement that has stopped did to the transaction.
    #[inline]
    pub(super) fn after_statement(&mut self) -> Result<()> {
        let Some(connection) = self.lease.get_mut() else {
            return Ok(());
        };
        if connection.view().is_poisoned() {
            self.undo(view::poisoned);
            return Err(view::poisoned());
        }
        if std::mem::take(&mut connection.handle.context_mut().is_interrupted) {
            let interrupted = || Error::new(ErrorKind::Cancelled, "the result was interrupted");
            self.cursors.stop_all(&mut self.lease, interrupted);
        }
        // The transaction ends with an autocommit statement, a `RELEASE` that commits, or a rollback of SQLite's own.
        if !self.transaction.is_open() || self.has_ended_in_sqlite() {
            return self.end_transaction();
        }
        self.release_unused();
        Ok(())
    }

    /// Like `after_statement`, for a statement that has failed. Returns the error to report.
    #[cold]
    pub(super) fn after_failure(&mut self, error: Error) -> Error {
        self.cursors.release_row();
        let view = self.lease.get().map(|connection| connection.view());
        let cannot_commit = view.is_some_and(|view| view.is_poisoned() || view.loss().is_some());
        // A `SAVEPOINT` can be interrupted after it has opened a transaction.
        let is_stray = !self.transaction.is_open() && self.lease.in_transaction();
        if cannot_commit || is_stray || error.kind() == ErrorKind::SnapshotTooOld {
            self.undo(|| error.clone());
            return error;
        }
        // `INSERT OR FAIL` commits its earlier rows, and that commit can fail too.
        self.after_statement().err().unwrap_or(error)
    }

    /// Whether SQLite has ended the transaction, and the session has yet to catch up.
    pub(super) fn has_ended_in_sqlite(&self) -> bool {
        self.transaction.is_open_in_sqlite() && !self.lease.in_transaction()
    }

    /// What the replies since the last call must wait for. Call it after each call that can end a
    /// transaction, whether that failed or not.
    #[inline]
    pub fn take_receipt(&mut self) -> Option<Receipt> {
        self.pending.take_receipt()
    }

    /// When a wait for the disk that begins now must end. The wait gets a `statement_timeout` of its own, since
    /// giving up leaves the outcome unknown, which a healthy disk should never cause.
    #[inline]
    pub fn commit_deadline(&self) -> Option<Instant> {
        deadline_after(self.settings.statement_timeout)
    }

    /// Makes the next read wait for a commit that another session has made for this one.
    pub fn read_after(&mut self, receipt: &Receipt) {
        if let Some(newest) = receipt.newest() {
            self.pending.read_after(newest.clone());
        }
    }

    pub(super) fn check_no_commit_lost(&mut self) -> Result<()> {
        self.pending.check_none_lost(&self.lease.database().store)
    }
}

/// Rolling back and aborting.
impl Session {
    /// Ends any transaction without committing it, an aborted one too.
    pub fn rollback(&mut self) {
        self.undo(cursor_closed);
        self.transaction.clear_abort();
    }

    pub(super) fn execute_rollback(&mut self) -> Result<()> {
        if self.state() == TransactionState::Idle {
            return Err(no_transaction_to("rollback"));
        }
        self.rollback();
        Ok(())
    }

    /// Rolls back whatever SQLite has open. The cursors of running statements fail with `reason`.
    fn undo(&mut self, reason: impl Fn() -> Error) {
        self.cursors.stop_all(&mut self.lease, reason);
        if let Some(connection) = self.lease.get_mut()
            && connection.handle.in_transaction()
            && connection
                .run_command(TransactionCommand::Rollback)
                .is_err()
        {
            connection.view_mut().poison();
        }
        // Nothing was to be committed, so nothing can have gone wrong that the client needs to know.
        let _ = self.end_transaction();
    }

    /// Rolls the open transaction back without its client's having asked.
    pub(super) fn abort(&mut self, reason: Error) {
        self.abort_with(reason, self.state());
    }

    /// Rolls back. If the client is in a transaction, as `kind` says, its statements fail with `reason` until it sends
    /// `COMMIT`, which fails too, or `ROLLBACK`.
    pub fn abort_with(&mut self, reason: Error, kind: TransactionState) {
        let is_failed = self.is_failed();
        self.undo(|| reason.clone());
        self.transaction.clear_abort();
        self.transaction.abort(reason, kind, is_failed);
    }

    /// Applies PostgreSQL's rule to an explicit transaction in which a statement has failed, even if that failure
    /// has rolled it back already. Only `ROLLBACK` and `ROLLBACK TO` are accepted afterwards.
    pub fn fail_transaction(&mut self) {
        // With no savepoint to return to it can only roll back, and others may be waiting for its write lock.
        if !self.has_savepoints() {
            self.rollback();
        }
        self.transaction.fail();
    }

    /// Whether [`Session::fail_transaction`] is in force.
    #[inline]
    pub fn is_failed(&self) -> bool {
        self.transaction.is_failed()
    }

    /// Fails if the transaction is aborted or failed. Call it before a command that the engine does not run.
    #[inline]
    pub fn check_not_aborted(&self) -> Result<()> {
        self.transaction.check_not_aborted()
    }
}

/// Waiting.
impl Session {
    /// Waits until the session's own commits are visible.
    pub async fn pass_read_barrier(&mut self) -> Result<()> {
        if let Some(receipt) = self.pending.read_barrier().cloned() {
            // A failure is reported to the write that it belongs to.
            self.wait(receipt.durable(), None).await?;
            self.pending.clear_read_barrier();
        }
        self.check_no_commit_lost()
    }

    /// Gives `None` if `limit` comes first. Fails on a cancel, and when the session is stopped.
    pub async fn wait_until<T>(
        &mut self,
        future: impl Future<Output = T>,
        limit: Option<Instant>,
    ) -> Result<Option<T>> {
        self.timers.set_deadline(limit);
        match self.wait(future, None).await {
            Err(error) if error.kind() == ErrorKind::StatementTimeout => Ok(None),
            waited => waited,
        }
    }

    /// Like [`Session::wait_until`], but also fails at the statement's deadline.
    pub(super) async fn wait<T>(
        &mut self,
        future: impl Future<Output = T>,
        limit: Option<Instant>,
    ) -> Result<Option<T>> {
        let mut future = pin!(future);
        poll_fn(|context| {
            if let Poll::Ready(output) = self.poll_while_waiting(future.as_mut(), context) {
                return Poll::Ready(Ok(Some(output)));
            }
            self.control().register(context.waker());
            self.control().check()?;
            self.timers.poll_deadline(context, limit).map_ok(|()| None)
        })
        .await
    }

    /// Waits for what nothing may cut short, such as the receipts of earlier transactions.
    pub async fn wait_uninterruptibly<T>(&mut self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        poll_fn(|context| self.poll_while_waiting(future.as_mut(), context)).await
    }

    /// Waits for the client's socket. If the client holds others up for too long meanwhile, its transaction is
    /// aborted. Fails only when the session is stopped.
    pub async fn wait_for_client<T>(&mut self, future: impl Future<Output = T>) -> Result<T> {
        let mut future = pin!(future);
        let mut paused_at = None;
        let output = poll_fn(|context| {
            if let Poll::Ready(output) = self.poll_while_waiting(future.as_mut(), context) {
                return Poll::Ready(Result::Ok(output));
            }
            // The protocol accounts for the replies that it holds.
            self.cursors.release_row();
            let control = self.lease.control();
            control.register(context.waker());
            self.timers.check_stopped(control, context)?;
            self.reservation
                .poll_expiry(control, &mut self.timers.alarm, context);
            if let Some(connection) = self.lease.pinned() {
                let paused_at = *paused_at.get_or_insert_with(clock::now);
                let holds_lock = self.transaction.holds_lock();
                if let Poll::Ready(reason) = self
                    .timers
                    .poll_silence(context, connection, holds_lock, paused_at)
                {
                    self.abort(reason);
                }
            }
            Poll::Pending
        })
        .await?;

        self.timers.end_client_wait();
        if let Some(paused_at) = paused_at {
            // Bytes that make no whole statement excuse a writer only while nobody else wants the write lock.
            if !self.lease.database().has_waiting_writers() {
                self.timers.end_silence();
            }
            if let Some(connection) = self.lease.get_mut() {
                self.timers.resume(connection, paused_at);
            }
        }
        Ok(output)
    }

    /// Every wait polls through here. A waiting session frees the slot of its open result, and aborts its transaction
    /// as soon as the tip is lost (invariant 6 of the crate).
    #[inline]
    fn poll_while_waiting<F: Future>(
        &mut self,
        future: std::pin::Pin<&mut F>,
        context: &mut Context<'_>,
    ) -> Poll<F::Output> {
        let polled = future.poll(context);
        if polled.is_ready() {
            return polled;
        }
        if self.cursors.any_running() {
            self.lease.connection().progress().free_slot();
        }
        if self.transaction.holds_lock()
            && let Poll::Ready(loss) = self.lease.connection().view().reader().poll_loss(context)
        {
            self.abort(loss.into());
        }
        Poll::Pending
    }
}

/// All that a session carries from one statement to the next, except its settings, its temporary objects and an
/// open transaction.
#[derive(Clone, Serialize, Deserialize)]
pub struct SessionState {
    variables: Variables,
    connection_pragmas: Vec<ConnectionPragma>,
    reports_row_ids: bool,
    attempts: Attempts,
    abort: Option<Abort>,
}

/// A transaction that has not written yet, on its way to another node.
#[derive(Serialize, Deserialize)]
pub struct Handoff {
    recording: Recording,
    is_concurrent: bool,
    /// The commit that the transaction has read.
    snapshot: Option<CommitNumber>,
}

/// Moving to another node. A statement that needs the write lock on a follower fails with [`ErrorKind::NotLeader`], and
/// leaves the session as it was. The caller can then give its [`SessionState`] and [`Handoff`] to a session on the leader.
impl Session {
    pub fn session_state(&self) -> SessionState {
        SessionState {
            variables: self.lease.variables(),
            connection_pragmas: self.lease.connection_pragmas().to_vec(),
            reports_row_ids: self.reports_row_ids,
            attempts: self.reservation.attempts,
            abort: self.transaction.current_abort(),
        }
    }

    pub fn restore_session_state(&mut self, state: &SessionState) {
        self.reports_row_ids = state.reports_row_ids;
        self.reservation.attempts = state.attempts;
        self.transaction.restore_abort(state.abort.clone());
        self.lease.set_variables(state.variables);
        // The client has seen any error of these pragmas, and whatever they write to the database has been written.
        for pragma in self
            .lease
            .adopt_connection_pragmas(&state.connection_pragmas)
        {
            self.start_clock();
            if let Ok(compiled) = self.compile(&pragma) {
                let connection = self.lease.connection();
                if compiled.description.read_only {
                    let _ = connection.handle.step(&compiled.key);
                }
                connection.recycle(compiled);
            }
            self.release_unused();
        }
    }

    /// Changes the session state as a rollback on another node has changed it there.
    pub fn apply_remote_rollback(&mut self) {
        self.lease.stop_deferring_foreign_keys();
    }

    /// Whether the session has no snapshot, and no transaction that SQLite knows of.
    pub fn can_move(&self) -> bool {
        !self.is_pinned()
            && self.transaction.past().is_none()
            && !self.transaction.is_open_in_sqlite()
    }

    /// Goes on with another copy of the database. The session loses any temporary objects.
    pub fn move_to(&mut self, engine: &Engine, store: &Arc<dolerite_store::Database>) {
        self.switch_database(engine.open(store));
    }

    /// Gives up this node's copy of the database, and becomes like an [`Engine::detached_session`].
    pub fn detach(&mut self, first_shard: &Engine) {
        let database = self.database();
        self.switch_database(first_shard.placeholder(database.database_id(), database.name()));
    }

    pub fn is_detached(&self) -> bool {
        self.database().is_stand_in()
    }

    fn switch_database(&mut self, database: Arc<Database>) {
        assert!(self.can_move());
        let state = self.session_state();
        self.reservation.take(self.lease.control());
        self.pending.switch_database(&database.store);
        self.lease.switch_database(database);
        self.restore_session_state(&state);
    }

    /// Whether the session is in a transaction that can go on at another node.
    pub fn can_hand_off(&self) -> bool {
        self.transaction.is_open()
            && !self.transaction.holds_lock()
            && !self.lease.has_private_writes()
    }

    /// A copy of the open transaction, if there is one. Roll back once another session has adopted it.
    pub fn hand_off(&mut self) -> Result<Option<Handoff>> {
        self.spool_running()?;
        let Some(block) = self.transaction.block().cloned() else {
            return Ok(None);
        };
        let inputs = self
            .lease
            .get_mut()
            .map(|connection| connection.inputs().clone());
        Ok(Some(Handoff {
            recording: Recording {
                block,
                history: self.transaction.clone_history(),
                inputs: inputs.unwrap_or_default(),
            },
            is_concurrent: self.transaction.is_concurrent(),
            snapshot: self.lease.pinned_commit(),
        }))
    }

    /// Goes on with another node's transaction. After an error the session is aborted if that transaction
    /// cannot go on anywhere, and otherwise idle.
    pub async fn adopt(&mut self, handoff: Handoff) -> Result<()> {
        let Handoff {
            mut recording,
            is_concurrent,
            snapshot,
        } = handoff;
        self.transaction.clear_abort();
        let block = &mut recording.block;
        if !std::mem::take(&mut block.is_open_in_sqlite) {
            self.transaction.begin(recording.block, is_concurrent);
            return Ok(());
        }
        self.start_clock();
        self.check_may_write()?;
        let lock = self.wait_for_lock().await?;
        self.lease
            .pin(Pin::Tip)
            .inspect_err(|_| self.release_unused())?;
        self.transaction.begin(block.clone(), false);
        let has_read_tip = snapshot.is_none() || snapshot == self.lease.pinned_commit();
        if has_read_tip && !block.has_savepoints {
            self.transaction.acquire(lock);
            return Ok(());
        }
        let kind = self.state();
        self.rollback();
        let replayed = self.replay_recording(recording, lock);
        // The client reads on from the other node's spools.
        for cursor in replayed
            .inspect_err(|error| self.abort_with(error.clone(), kind))?
            .into_values()
        {
            self.finish(cursor);
        }
        Ok(())
    }
}
