//! The outcomes of a batch's steps, and the form that an error takes in each part of a response.

use dolerite_node::{Error, Session};

use super::json::HranaJson;
use crate::connection::{AfterLoss, Protocol};
use crate::http::Failure;
use crate::json::Json;

/// Where a result stands in a response, which decides its form.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    Pipeline,
    /// The rest of a pipeline's result whose first rows have been sent.
    PipelineRows,
    BatchStep(usize),
    CursorStep(usize),
}

#[derive(Clone)]
pub(super) enum Outcome {
    Skipped,
    /// The step has succeeded, but its commit was not durable yet when it ended.
    Held,
    Succeeded,
    Failed(Failure),
}

#[derive(Default)]
pub(super) struct Hrana {
    /// The outcome of each step of the batch that is running.
    pub outcomes: Vec<Outcome>,
    /// How many more bytes of error messages may be kept in `outcomes`.
    pub message_room: usize,
}

impl Hrana {
    pub fn record(&mut self, place: Place, outcome: Outcome) {
        if let Place::BatchStep(step) | Place::CursorStep(step) = place {
            self.outcomes[step] = outcome;
        }
    }

    /// Encodes and records `failure` as the result at `place`.
    pub fn fail(&mut self, place: Place, failure: Failure, json: &mut Vec<u8>) {
        match place {
            Place::Pipeline => json.raw(r#"{"type":"error","error":"#),
            // This is why a result's `type` comes last. Clients ignore the response beside an error.
            Place::PipelineRows => json.raw(r#"]}},"type":"error","error":"#),
            Place::BatchStep(_) => json.raw("null"),
            Place::CursorStep(step) => {
                json.raw(r#"{"type":"step_error","step":"#).put(step);
                json.raw(r#","error":"#)
            }
        };
        match place {
            Place::Pipeline | Place::PipelineRows => json.failure(&failure).raw("}"),
            Place::BatchStep(_) => json,
            Place::CursorStep(_) => json.failure(&failure).raw("}\n"),
        };
        let room = self.message_room.checked_sub(failure.message().len());
        self.message_room = room.unwrap_or(0);
        let kept = match room {
            Some(_) => failure,
            None => failure.without_message(),
        };
        self.record(place, Outcome::Failed(kept));
    }
}

impl Protocol for Hrana {
    type Session = Session;
    type Reply = Place;

    fn encode_loss(&mut self, place: Place, error: Error, output: &mut Vec<u8>) -> AfterLoss {
        self.fail(place, error.into(), output);
        AfterLoss::Continue
    }
}
