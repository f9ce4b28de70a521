//! A session's side of the [cap on slow statements](crate::slots).

use std::time::Duration;

use futures_lite::future::yield_now;

use super::Session;
use super::statements::Started;
use crate::control::Queueing;
use crate::slots::SlotHolder;
use crate::{Result, Statement, Values, Verb};

impl Session {
    /// The holder of the write lock never queues, since the database's other writers would wait with it.
    #[inline]
    pub(super) fn queueing(&self) -> Queueing {
        match self.is_for_client && self.turn.is_none() {
            true => Queueing::Block,
            false => Queueing::Exempt,
        }
    }

    #[inline]
    pub(super) fn wish_for_slot_ahead(&self, statement: &Statement) -> Option<SlotHolder> {
        let may_queue = statement.verb() == Verb::Select && self.queueing() == Queueing::Block;
        may_queue.then(|| SlotHolder::ahead_of_need(statement.hash()))?
    }

    /// `Some` if the statement was interrupted for want of a slot, and can be started again.
    #[inline]
    pub(super) fn take_wish_for_slot(&mut self) -> Option<SlotHolder> {
        let watch = &mut self.connection.as_mut()?.handle.context_mut().watch;
        let holder = std::mem::take(&mut watch.wants_slot).then(|| std::mem::take(&mut watch.slot));
        holder.filter(|_| !self.has_lost_transaction())
    }

    /// Queues, and starts the statement. Outside a transaction, it waits without a connection or a snapshot.
    pub(super) async fn restart(
        &mut self,
        statement: &Statement,
        parameters: &Values,
        mut holder: SlotHolder,
    ) -> Result<Started> {
        if let Some(connection) = &mut self.connection {
            connection.handle.context_mut().tapes.forget_statement();
        }
        self.after_statement()?;
        let mut pinned = self.connection.as_mut().filter(|one| one.is_pinned());
        let mut check_age = |now| {
            let context = pinned.as_mut().map(|one| one.handle.context_mut());
            context.map_or(Ok(()), |it| {
                it.watch.age.check(&mut it.view, now, Duration::ZERO)
            })
        };
        while holder.must_queue() {
            holder
                .queue(&self.control, self.deadline, &mut check_age)
                .await?;
            // A task that another has woken runs next, which would put one slow statement after another ahead
            // of the loop's other clients.
            yield_now().await;
        }
        self.start(statement, parameters, Some(holder))
    }

    pub(super) fn free_slot(&mut self) {
        self.connection().handle.context_mut().watch.slot = SlotHolder::default();
    }
}
