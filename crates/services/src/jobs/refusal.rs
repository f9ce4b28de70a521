//! Why a command was not carried out.

use dolerite_engine::Error;
use serde::{Deserialize, Serialize};

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone, Debug)]
pub enum Failure {
    Refused(Refusal),
    Engine(Error),
}

/// Bedrock's clients match these texts, so they are Bedrock's to the letter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("Malformed name")]
    MalformedName,
    #[error("Invalid priority value")]
    InvalidPriority,
    #[error("Data is not a valid JSON Object")]
    DataIsNoObject,
    #[error("Malformed repeat")]
    MalformedRepeat,
    #[error("Malformed retryAfter")]
    MalformedRetryAfter,
    #[error("Must specify a non-negative delay when retrying")]
    NegativeDelay,
    #[error("Malformed delay")]
    MalformedDelay,

    #[error("No job with this jobID")]
    NoSuchJob,
    #[error("parentJobID does not exist")]
    NoSuchParent,
    #[error("Trying to create a child that already exists, but it is tied to a different parent")]
    OtherParent,
    #[error("Invalid jobID - Cannot cancel a job with children")]
    CancelOfParent,
    #[error("Invalid jobID - Cannot cancel a job without a parent")]
    CancelWithoutParent,

    #[error("Can only create child job when parent is RUNNING, RUNQUEUED or PAUSED")]
    ParentNotStarted,
    #[error("Cannot create grandchildren")]
    Grandchild,
    #[error("Can only retry/finish RUNNING and RUNQUEUED jobs")]
    FinishOfIdleJob,
    #[error("Can only retry/finish child job when parent is PAUSED")]
    ParentNotPaused,
    #[error("Failed to delete a job with outstanding children")]
    OutstandingChildren,
    #[error("Can only fail RUNNING or RUNQUEUED jobs")]
    FailOfIdleJob,
    #[error("Can't delete a RUNNING job")]
    DeleteOfRunningJob,
    #[error("Can't delete a parent jobs with children running")]
    DeleteOfPausedJob,

    #[error("Lease lost")]
    LeaseLost,
}

impl Refusal {
    /// Bedrock's status code: 402 for a parameter, 404 for a job that is not there, 405 for one in the wrong state.
    pub fn status(self) -> u16 {
        use Refusal::*;
        match self {
            MalformedName | InvalidPriority | DataIsNoObject | MalformedRepeat
            | MalformedRetryAfter | NegativeDelay | MalformedDelay => 402,
            NoSuchJob | NoSuchParent | OtherParent | CancelOfParent | CancelWithoutParent => 404,
            ParentNotStarted | Grandchild | FinishOfIdleJob | ParentNotPaused
            | OutstandingChildren | FailOfIdleJob | DeleteOfRunningJob | DeleteOfPausedJob => 405,
            LeaseLost => 409,
        }
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Engine(error)
    }
}
