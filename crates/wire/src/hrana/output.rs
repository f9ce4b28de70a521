//! The part of a reply that is still in the server. A result stays here until the commits that it reveals
//! are durable, and is replaced by an error if they are lost.

use std::ops::Range;

use dolerite_node::{Receipt, Session};

use super::batons::{Reservation, unless_claimed};
use super::json::Json;
use crate::http::{Failure, Gone, Outlet};

/// A longer reply goes out in parts of about this size.
const PART_SIZE: usize = 64 << 10;
const FIRST_CAPACITY: usize = 1024;

/// Where a result stands in a reply, which decides its form.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    Pipeline,
    BatchStep(usize),
    CursorStep(usize),
}

pub(super) enum Outcome {
    Skipped,
    /// It succeeded, unless its commit is lost.
    Unsettled,
    Succeeded,
    Failed(Failure),
}

/// Where a result began.
pub(super) struct Mark {
    offset: usize,
    flushes: u64,
}

struct Held {
    bytes: Range<usize>,
    place: Place,
    receipt: Receipt,
}

pub(super) struct Output {
    pub json: Json,
    /// Of the batch that is running.
    pub outcomes: Vec<Outcome>,
    /// A cursor's baton, which is sent first.
    pub reservation: Option<Reservation>,
    pub max_message: usize,
    /// Bytes in the messages of `outcomes`.
    message_size: usize,
    held: Vec<Held>,
    flushes: u64,
    outlet: Outlet,
}

impl Output {
    pub fn new(outlet: Outlet, max_message: usize) -> Self {
        Self {
            json: Json(Vec::with_capacity(FIRST_CAPACITY)),
            outcomes: Vec::new(),
            reservation: None,
            max_message,
            message_size: 0,
            held: Vec::new(),
            flushes: 0,
            outlet,
        }
    }

    pub fn mark(&self) -> Mark {
        Mark {
            offset: self.json.len(),
            flushes: self.flushes,
        }
    }

    pub fn is_full(&self) -> bool {
        self.json.len() >= PART_SIZE
    }

    /// Closes the result that began at `mark`.
    pub fn conclude(
        &mut self,
        mark: Mark,
        place: Place,
        result: Result<(), Failure>,
        receipt: Option<Receipt>,
    ) {
        let is_unsent = mark.flushes == self.flushes;
        // A result that is partly sent has waited for its commit, and any receipt since is a rollback's.
        let receipt = receipt.filter(|_| is_unsent);
        match result {
            Ok(()) if receipt.is_some() => self.record(place, Outcome::Unsettled),
            Ok(()) => self.record(place, Outcome::Succeeded),
            Err(failure) if !is_unsent && place == Place::Pipeline => {
                // This is why a result's `type` comes last. Clients ignore the response beside an error.
                self.json.raw(r#"]}},"type":"error","error":"#);
                self.json.failure(&failure).raw("}");
            }
            Err(failure) => {
                if is_unsent {
                    self.json.0.truncate(mark.offset);
                }
                self.fail(place, failure);
            }
        }
        if let Some(receipt) = receipt {
            self.held.push(Held {
                bytes: mark.offset..self.json.len(),
                place,
                receipt,
            });
        }
    }

    /// Writes `failure` as the whole result.
    pub fn fail(&mut self, place: Place, failure: Failure) {
        let json = &mut self.json;
        match place {
            Place::Pipeline => json
                .raw(r#"{"type":"error","error":"#)
                .failure(&failure)
                .raw("}"),
            Place::BatchStep(_) => json.raw("null"),
            Place::CursorStep(step) => {
                json.raw(r#"{"type":"step_error","step":"#).put(step);
                json.raw(r#","error":"#).failure(&failure).raw("}\n")
            }
        };
        self.message_size += failure.message().len();
        let failure = match self.message_size > self.max_message {
            true => failure.without_message(),
            false => failure,
        };
        self.record(place, Outcome::Failed(failure));
    }

    fn record(&mut self, place: Place, outcome: Outcome) {
        if let Place::BatchStep(step) | Place::CursorStep(step) = place {
            self.outcomes[step] = outcome;
        }
    }

    /// Waits for the commits of all results so far. Those made since the last call share a sync.
    pub async fn settle(&mut self, session: &mut Session) {
        // From the back, so that a replacement moves nothing that is still to be looked at.
        while let Some(held) = self.held.pop() {
            if let Err(error) = session.wait_uninterruptibly(held.receipt.durable()).await {
                session.note_lost_commit(&error);
                let rest = self.json.0.split_off(held.bytes.end);
                self.json.0.truncate(held.bytes.start);
                self.fail(held.place, error.into());
                self.json.0.extend(rest);
            } else if let Place::BatchStep(step) | Place::CursorStep(step) = held.place
                && let Outcome::Unsettled = self.outcomes[step]
            {
                self.outcomes[step] = Outcome::Succeeded;
            }
        }
    }

    /// Sends what there is, unless the client wants its stream back without reading on. Then the rest of
    /// the reply has to gather here.
    pub async fn flush(&mut self, session: &mut Session) -> Result<(), Gone> {
        self.settle(session).await;
        self.flushes += 1;
        let sending = unless_claimed(&mut self.reservation, self.outlet.send(&mut self.json.0));
        let sent = session.wait_for_client(sending).await.map_err(|_| Gone)?;
        sent.unwrap_or(Ok(()))?;
        self.json.0.reserve(PART_SIZE + FIRST_CAPACITY);
        Ok(())
    }

    pub async fn finish(self) {
        assert!(self.held.is_empty(), "a reply is settled before it ends");
        self.outlet.finish(self.json.0).await;
    }
}
