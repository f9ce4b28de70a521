//! The queue's commands and replies. A follower sends a command whole to the leader, so both are serializable.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::schedule::{Repeat, Step};
use super::{Family, Job, Refusal, Selector};

const PRIORITIES: [i64; 6] = [0, 250, 500, 750, 850, 1000];
const MAX_NAME_LENGTH: usize = 255;
const MAX_DELAY_SECONDS: i64 = 99_999_999;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    Create(Vec<NewJob>),
    Take(Take),
    Finish(Ending),
    Retry(Ending, Retry),
    Fail(Ending),
    Update(Update),
    /// A job's id, and the lease under which the client claims to hold it.
    Cancel(i64, Option<String>),
    Delete(i64, Option<String>),
    Requeue(Requeue),
    Query(i64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewJob {
    pub name: String,
    pub data: Option<String>,
    pub first_run: Option<String>,
    pub repeat: Option<String>,
    pub priority: Option<i64>,
    pub retry_after: Option<String>,
    pub is_unique: bool,
    /// Whether a unique job that exists already takes the new data.
    pub overwrites: bool,
    pub parent: Option<i64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Take {
    pub selector: Selector,
    pub max_count: usize,
    /// No more jobs are taken once the reply has this many bytes.
    pub max_size: usize,
}

/// The end of a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ending {
    pub id: i64,
    pub lease: Option<String>,
    pub data: Option<String>,
    pub ignores_repeat: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Retry {
    pub delay_seconds: i64,
    pub next_run: Option<String>,
    pub name: Option<String>,
    pub priority: Option<i64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Update {
    pub id: i64,
    pub lease: Option<String>,
    pub data: String,
    pub repeat: Option<String>,
    pub clears_repeat: bool,
    pub priority: Option<i64>,
    pub next_run: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Requeue {
    pub ids: Vec<i64>,
    pub lease: Option<String>,
    pub name: Option<String>,
    pub decrements_failures: bool,
    /// When undoing a take, the time at which each job was due. Jobs that are no longer held under `lease` are skipped.
    pub undone_runs: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Created(Vec<i64>),
    Taken(Taken),
    Job(Box<Job>),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Taken {
    /// Each job as it was before it was taken.
    pub jobs: Vec<(Job, Family)>,
    pub lease: String,
    /// Jobs that were due, but were failed and not handed out.
    pub failed: usize,
}

impl Taken {
    /// The command that puts the jobs back as they were, for when no worker has heard of them.
    pub fn undo(&self) -> Option<Command> {
        let jobs = || self.jobs.iter().map(|(job, _)| job);
        (!self.jobs.is_empty()).then(|| {
            Command::Requeue(Requeue {
                ids: jobs().map(|job| job.id).collect(),
                lease: Some(self.lease.clone()),
                name: None,
                decrements_failures: true,
                undone_runs: jobs().map(|job| job.next_run.clone()).collect(),
            })
        })
    }
}

impl Command {
    pub fn is_write(&self) -> bool {
        !matches!(self, Self::Query(_))
    }

    /// Checks the parameters, which needs no transaction.
    pub(super) fn check(&self) -> Result<(), Refusal> {
        match self {
            Self::Create(jobs) => jobs.iter().try_for_each(NewJob::check),
            Self::Take(take) => check_priority(take.selector.priority),
            Self::Finish(ending) => check_json(ending.data.as_deref()),
            Self::Retry(ending, retry) => check_json(ending.data.as_deref()).and(retry.check()),
            Self::Update(update) => {
                check_json(Some(&update.data))?;
                check_repeat(update.repeat.as_deref())?;
                check_priority(update.priority)
            }
            Self::Requeue(requeue) => check_name(requeue.name.as_deref()),
            Self::Fail(_) | Self::Cancel(..) | Self::Delete(..) | Self::Query(_) => Ok(()),
        }
    }
}

impl NewJob {
    fn check(&self) -> Result<(), Refusal> {
        check_name(Some(&self.name))?;
        check_priority(self.priority)?;
        let data = self.data.as_deref();
        check_json(data)?;
        if data.is_some_and(|data| !data.trim_start().starts_with('{')) {
            return Err(Refusal::DataIsNoObject);
        }
        if (self.retry_after.as_deref()).is_some_and(|text| Step::of_lease(text).is_none()) {
            return Err(Refusal::MalformedRetryAfter);
        }
        check_repeat(self.repeat.as_deref())
    }
}

impl Retry {
    fn check(&self) -> Result<(), Refusal> {
        check_name(self.name.as_deref())?;
        check_priority(self.priority)?;
        match self.delay_seconds {
            ..0 => Err(Refusal::NegativeDelay),
            0..=MAX_DELAY_SECONDS => Ok(()),
            _ => Err(Refusal::MalformedDelay),
        }
    }
}

fn require(holds: bool, refusal: Refusal) -> Result<(), Refusal> {
    holds.then_some(()).ok_or(refusal)
}

fn check_name(name: Option<&str>) -> Result<(), Refusal> {
    let fits = |name: &str| (1..=MAX_NAME_LENGTH).contains(&name.len());
    require(name.is_none_or(fits), Refusal::MalformedName)
}

fn check_priority(priority: Option<i64>) -> Result<(), Refusal> {
    let is_known = |priority| PRIORITIES.contains(&priority);
    require(priority.is_none_or(is_known), Refusal::InvalidPriority)
}

fn check_json(data: Option<&str>) -> Result<(), Refusal> {
    let is_json = |data| serde_json::from_str::<IgnoredAny>(data).is_ok();
    require(data.is_none_or(is_json), Refusal::DataIsNoObject)
}

fn check_repeat(repeat: Option<&str>) -> Result<(), Refusal> {
    let is_valid = |text| Repeat::parse(text).is_some();
    require(repeat.is_none_or(is_valid), Refusal::MalformedRepeat)
}
