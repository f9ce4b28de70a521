//! Every wait of a session's, and what cuts each short.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use dolerite_platform::clock;
use humantime::format_duration;

use super::Session;
use crate::control::statement_timeout;
use crate::database::Turn;
use crate::{Error, ErrorKind, Result};

/// How often a transaction that is past its age, but in nobody's way, is looked at again.
const RECHECK: Duration = Duration::from_secs(1);

fn deadline_after(timeout: Duration) -> Option<Instant> {
    (!timeout.is_zero()).then(|| clock::now().checked_add(timeout))?
}

impl Session {
    #[inline]
    pub(super) fn start_clock(&mut self) {
        self.deadline = deadline_after(self.settings.statement_timeout);
        self.silent_since = None;
    }

    /// When a wait for the disk that begins now must end. It gets a `statement_timeout` of its own, since
    /// giving up leaves the outcome unknown, which a healthy disk should never cause.
    #[inline]
    pub fn commit_deadline(&self) -> Option<Instant> {
        deadline_after(self.settings.statement_timeout)
    }

    /// Waits until the session's own commits are visible.
    pub async fn pass_read_barrier(&mut self) -> Result<()> {
        if let Some((receipt, _)) = self.read_barrier.clone() {
            // A failure is reported to the write that it belongs to.
            let _ = self.wait(receipt.durable(), None).await?;
            self.read_barrier = None;
        }
        self.check_unconfirmed()
    }

    pub(super) async fn queue(&mut self) -> Result<Turn> {
        if let Some(connection) = self.connection.as_mut().filter(|one| one.is_pinned()) {
            let now = clock::now();
            self.head_start.attempt_took = now - connection.view_mut().pinned_at(now);
        }
        match self.head_start.take_reserve(&self.control) {
            Some(turn) => Ok(turn),
            None => self.queue_for(self.settings.lock_timeout).await,
        }
    }

    pub(super) async fn queue_for(&mut self, timeout: Duration) -> Result<Turn> {
        self.database.check_is_leader()?;
        // Only a session that does not wait for each commit can get far ahead of the disk.
        let is_ahead = matches!(&self.read_barrier, Some((last, _)) if last.outcome().is_none());
        if is_ahead && let Some(backlog) = self.database.store.backlog() {
            let _ = self.wait(backlog.durable(), None).await?;
        }
        if let Some(turn) = self.database.try_turn() {
            return Ok(turn);
        }
        let database = self.database.clone();
        let lock_deadline = deadline_after(timeout);
        self.wait(database.turn(), lock_deadline).await
    }

    pub(super) async fn wait<T>(
        &mut self,
        future: impl Future<Output = T>,
        lock_deadline: Option<Instant>,
    ) -> Result<T> {
        let mut future = pin!(future);
        poll_fn(|context| {
            if let Poll::Ready(output) = future.as_mut().poll(context) {
                return Poll::Ready(Ok(output));
            }
            self.while_waiting(context);
            self.control.register(context.waker());
            self.control.check()?;
            let Some(first) = self.deadline.into_iter().chain(lock_deadline).min() else {
                return Poll::Pending;
            };
            ready!(self.alarm.poll(context, first));
            if Some(first) == self.deadline {
                return Poll::Ready(Err(statement_timeout()));
            }
            let message = format!(
                "canceling statement: it waited {} for its turn to write (lock_timeout)",
                format_duration(self.settings.lock_timeout)
            );
            Poll::Ready(Err(Error::new(ErrorKind::LockTimeout, message)))
        })
        .await
    }

    /// `None` if `limit` comes first. Fails on a cancel, and when the server is stopping.
    pub async fn wait_until<T>(
        &mut self,
        future: impl Future<Output = T>,
        limit: Option<Instant>,
    ) -> Result<Option<T>> {
        self.deadline = limit;
        match self.wait(future, None).await {
            Err(error) if error.kind() == ErrorKind::StatementTimeout => Ok(None),
            waited => waited.map(Some),
        }
    }

    /// Waits for what nothing may cut short, such as the receipts of earlier transactions (invariant 6).
    pub async fn wait_uninterruptibly<T>(&mut self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        poll_fn(|context| {
            let polled = future.as_mut().poll(context);
            if polled.is_pending() {
                self.while_waiting(context);
            }
            polled
        })
        .await
    }

    /// For every wait. Frees the slot of an open result, and ends the transaction if its tip is gone, or
    /// else arranges to be woken when it is.
    #[inline]
    fn while_waiting(&mut self, context: &mut Context<'_>) {
        if self.running > 0 {
            self.free_slot();
        }
        if self.turn.is_some()
            && let Poll::Ready(loss) = self.connection().view().reader().poll_loss(context)
        {
            self.end_unannounced(loss.into());
        }
    }

    /// Waits for the client's socket. If the client holds others up for too long meanwhile, its
    /// transaction is rolled back, and its next call is told so. Fails only when the server is stopping.
    pub async fn wait_for_client<T>(&mut self, future: impl Future<Output = T>) -> Result<T> {
        let mut future = pin!(future);
        let mut paused_at = None;
        let output = poll_fn(|context| {
            if let Poll::Ready(output) = future.as_mut().poll(context) {
                return Poll::Ready(Ok(output));
            }
            // The protocol counts the replies that it holds.
            self.row_copies.release();
            self.control.register(context.waker());
            if let Err(stopping) = self.control.check_stopped() {
                // A socket may only be yielding before it sends, so it gets one more try.
                if std::mem::replace(&mut self.has_had_last_try, true) {
                    return Poll::Ready(Err(stopping));
                }
                context.waker().wake_by_ref();
            }
            self.head_start
                .police(&self.control, &mut self.alarm, context);
            self.while_waiting(context);
            if self.is_pinned() {
                self.police(context, *paused_at.get_or_insert_with(clock::now));
            }
            Poll::Pending
        })
        .await?;

        self.has_had_last_try = false;
        if let Some(paused_at) = paused_at {
            self.resume(paused_at);
        }
        Ok(output)
    }

    /// Call it when a request arrives: a cancel that found the session idle is not meant for that.
    #[inline]
    pub fn clear_cancel(&self) {
        self.control.clear_cancel();
    }

    fn resume(&mut self, paused_at: Instant) {
        // Bytes that make no whole statement excuse a writer only while nobody else wants the turn.
        if !self.database.has_waiting_writers() {
            self.silent_since = None;
        }
        if let (Some(deadline), Some(connection)) = (&mut self.deadline, &mut self.connection) {
            *deadline += clock::since(paused_at);
            connection.handle.context_mut().watch.deadline = Some(*deadline);
        }
    }

    /// Ends the transaction if it is past a limit, or else arranges to be woken when it would be.
    fn police(&mut self, context: &mut Context<'_>, paused_at: Instant) {
        let error = loop {
            match self.next_inspection(clock::now(), paused_at) {
                Ok(at) if self.alarm.poll(context, at).is_pending() => return,
                Ok(_) => {}
                Err(error) => break error,
            }
        };
        self.end_unannounced(error);
    }

    fn next_inspection(&mut self, now: Instant, paused_at: Instant) -> Result<Instant> {
        let limits = self.database.limits;
        let context = self.connection().handle.context_mut();
        (context.watch.age).check(&mut context.view, now, now - paused_at)?;
        let mut next = context.view.pinned_at(now) + limits.max_transaction_age;
        if next <= now {
            next = now + RECHECK;
        }
        if self.turn.is_none() {
            return Ok(next);
        }
        let silence_ends = *self.silent_since.get_or_insert(now) + limits.idle_writer_timeout;
        if now < silence_ends {
            return Ok(next.min(silence_ends));
        }
        let message = format!(
            "the transaction was rolled back: its client was silent for {} while it had the turn to \
             write (--idle-writer-timeout)",
            format_duration(limits.idle_writer_timeout)
        );
        Err(Error::new(ErrorKind::IdleInTransaction, message))
    }
}
