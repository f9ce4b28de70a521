//! Keeps a client that retries from losing for ever.
//!
//! When the same transaction has met two conflicts in a row, its next attempt queues for the turn before it
//! reads, and keeps it in reserve. Nothing can then change under it. The reserve lapses if the client is
//! much slower than last time, so it delays other writers briefly and never fails them.

use std::task::Context;
use std::time::{Duration, Instant};

use dolerite_platform::clock;
use serde::{Deserialize, Serialize};

use super::Session;
use crate::alarm::Alarm;
use crate::database::Turn;
use crate::{Control, ErrorKind, Result, Statement};

const CONFLICTS_NEEDED: u32 = 2;
const SHORTEST_RESERVE: Duration = Duration::from_millis(50);
const LONGEST_RESERVE: Duration = Duration::from_secs(1);
/// How long an attempt queues before it goes ahead without. It doubles with each further conflict.
const FIRST_PATIENCE: Duration = Duration::from_millis(250);
const MAX_DOUBLINGS: u32 = 4;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct HeadStart {
    /// The hash of the first statement, by which a retry is told from another transaction.
    transaction: u64,
    conflicts: u32,
    /// How long the last attempt took to come to the turn.
    pub attempt_took: Duration,
    /// When the reserve lapses. The turn itself is in the session's [`Control`].
    #[serde(skip)]
    reserved_until: Option<Instant>,
}

impl HeadStart {
    /// Notes that a transaction begins with `statement`. Returns whether it has earned a head start.
    #[inline]
    pub fn begin(&mut self, statement: &Statement) -> bool {
        if std::mem::replace(&mut self.transaction, statement.hash()) != statement.hash() {
            self.conflicts = 0;
        }
        self.conflicts >= CONFLICTS_NEEDED && self.reserved_until.is_none()
    }

    /// Takes over what the same session has learned on another node.
    pub fn follow(&mut self, other: &Self) {
        let reserved_until = self.reserved_until;
        *self = Self {
            reserved_until,
            ..*other
        };
    }

    pub fn note_conflict(&mut self) {
        self.conflicts += 1;
    }

    #[inline]
    pub fn note_commit(&mut self) {
        self.conflicts = 0;
    }

    #[inline]
    pub fn take_reserve(&mut self, control: &Control) -> Option<Turn> {
        self.reserved_until.take()?;
        control.reserve.lock().take().map(|(turn, _)| turn)
    }

    /// Gives up the reserve if its time is over, or else arranges to be woken when it is.
    #[inline]
    pub fn police(&mut self, control: &Control, alarm: &mut Alarm, context: &mut Context<'_>) {
        let has_lapsed = |until| alarm.poll(context, until).is_ready();
        if self.reserved_until.is_some_and(has_lapsed) {
            self.take_reserve(control);
            self.conflicts = 0;
        }
    }
}

impl Session {
    pub(super) async fn take_head_start(&mut self) -> Result<()> {
        let doublings = (self.head_start.conflicts - CONFLICTS_NEEDED).min(MAX_DOUBLINGS);
        let turn = match self.queue_for(FIRST_PATIENCE * (1 << doublings)).await {
            Err(error) if error.kind() == ErrorKind::LockTimeout => return Ok(()),
            turn => turn?,
        };
        // A snapshot shows only what is durable, and it has to be the tip.
        if let Some(tip) = self.database.store.tip_receipt() {
            let _ = self.wait(tip.durable(), None).await?;
        }
        let time = (SHORTEST_RESERVE + 2 * self.head_start.attempt_took).min(LONGEST_RESERVE);
        let until = clock::now() + time;
        *self.control.reserve.lock() = Some((turn, until));
        self.head_start.reserved_until = Some(until);
        Ok(())
    }
}
