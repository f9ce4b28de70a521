//! `POST /v1/jobs/COMMAND`: Bedrock's Jobs commands, with a JSON object in place of the headers.
//!
//! No program depends on Bedrock's leniency here, so unknown members and bad times are refused, and no
//! type is guessed. Ids are strings, because an imported one does not fit a JavaScript number.

mod take;

use std::borrow::Cow;
use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use dolerite_node::jobs::{self, Child, Command, Family, Job, Taken, normal_time};
use dolerite_node::{Identity, Node, Origin, Session};
use hyper::StatusCode;
use serde::Serialize;
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};

use super::Failure;
use super::reply::{self, JSON, Reply};
use crate::jobs::{Members, Mistake, Parameters, VERBS, Verb, command, malformed, new_job};

pub(super) const PATH: &str = "v1/jobs";

pub(super) async fn answer(
    node: &Arc<Node>,
    identity: &Identity,
    origin: Origin,
    path: &str,
    body: &[u8],
) -> Result<Reply, Failure> {
    let name = path.trim_matches('/').strip_prefix(PATH);
    let verb = name.and_then(|name| Verb::named(name.strip_prefix('/')?));
    let verb = verb.ok_or_else(no_such_command)?;
    let (command, wait) = read(verb, body, node.limits().max_message)?;
    let mut session = node.connect_to_jobs(identity).await?;
    session.set_origin(origin);
    let result = match command {
        Command::Take(wanted) => take::take(node, session, wanted, wait).await?,
        command => {
            let result = session.run_jobs(&command).await;
            confirm(&mut session, result).await?
        }
    };
    Ok(reply::whole(JSON, write(verb, &result)?))
}

async fn confirm<T>(session: &mut Session, result: jobs::Result<T>) -> Result<T, Failure> {
    let durable = session.take_receipt().unwrap_or_default().durable().await;
    durable.inspect_err(|loss| session.note_lost_commit(loss))?;
    result.map_err(|failure| match failure {
        jobs::Failure::Engine(error) => error.into(),
        jobs::Failure::Refused(refusal) => {
            let (code, status) = match refusal.status() {
                404 => ("JOB_NOT_FOUND", StatusCode::NOT_FOUND),
                405 => ("WRONG_JOB_STATE", StatusCode::CONFLICT),
                409 => ("LEASE_LOST", StatusCode::CONFLICT),
                _ => (INVALID, StatusCode::BAD_REQUEST),
            };
            Failure::new(code, refusal.to_string()).with_status(status)
        }
    })
}

const INVALID: &str = "INVALID_PARAMETER";

impl From<Mistake> for Failure {
    fn from(Mistake(_, text): Mistake) -> Self {
        Self::new(INVALID, text)
    }
}

fn no_such_command() -> Failure {
    let names = VERBS.map(|(name, _)| name).join(", ");
    let message = format!("the route is /{PATH}/COMMAND, with one of {names}");
    Failure::new("NO_SUCH_ROUTE", message).with_status(StatusCode::NOT_FOUND)
}

/// Notes which members a command asks for.
struct Strict<'a> {
    members: Members<'a>,
    asked: RefCell<Vec<&'static str>>,
}

impl Parameters for Strict<'_> {
    fn text(&self, name: &'static str) -> Result<Option<Cow<'_, str>>, Mistake> {
        self.asked.borrow_mut().push(name);
        match self.members.text(name)? {
            Some(time) if matches!(name, "firstRun" | "nextRun") => Ok(Some(
                normal_time(&time).ok_or_else(|| malformed(name))?.into(),
            )),
            Some(flag)
                if matches!(
                    name,
                    "unique"
                        | "overwrite"
                        | "ignoreRepeat"
                        | "shouldClearRepeat"
                        | "decrementFailures"
                ) && !matches!(&*flag, "true" | "false") =>
            {
                Err(malformed(name))
            }
            text => Ok(text),
        }
    }
}

fn strictly<T>(
    members: Members<'_>,
    read: impl FnOnce(&Strict<'_>) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let asked = RefCell::default();
    let given = Strict { members, asked };
    let value = read(&given)?;
    let asked = given.asked.into_inner();
    let is_unknown = |key: &&String| !asked.iter().any(|name| key.eq_ignore_ascii_case(name));
    match given.members.0.keys().find(is_unknown) {
        Some(key) => {
            let message = format!(
                "\"{key}\" is not one of the parameters: {}",
                asked.join(", ")
            );
            Err(Failure::new(INVALID, message))
        }
        None => Ok(value),
    }
}

/// The command, and how long it may wait for a job.
fn read(verb: Verb, body: &[u8], max_size: usize) -> Result<(Command, Duration), Failure> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let members = serde_json::from_slice(body).map_err(|error| {
        Failure::new(
            "INVALID_JSON",
            format!("the body must be a JSON object: {error}"),
        )
    })?;
    strictly(Members(members), |given| match verb {
        Verb::CreateJobs => {
            let list = given.required("jobs")?;
            let read_one = |members| strictly(members, |given| Ok(new_job(given)?));
            let jobs = Members::of_list(&list)?.into_iter().map(read_one);
            Ok((
                Command::Create(jobs.collect::<Result<_, _>>()?),
                Duration::ZERO,
            ))
        }
        Verb::GetJob | Verb::GetJobs => {
            let wait = u32::try_from(given.integer("wait")?.unwrap_or_default());
            let wait = Duration::from_millis(wait.map_err(|_| malformed("wait"))?.into());
            Ok((command(verb, given, max_size)?, wait))
        }
        _ => Ok((command(verb, given, max_size)?, Duration::ZERO)),
    })
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct JobObject<'a> {
    #[serde(rename = "jobID")]
    id: String,
    name: &'a str,
    data: Box<RawValue>,
    priority: i64,
    created: &'a str,
    next_run: &'a str,
    last_run: Option<&'a str>,
    repeat: &'a str,
    retry_after: &'a str,
    #[serde(rename = "parentJobID")]
    parent: Option<String>,
    #[serde(flatten)]
    rest: Rest<'a>,
}

#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum Rest<'a> {
    Queried {
        state: &'a str,
    },
    Taken {
        lease_token: &'a str,
        parent_data: Option<Box<RawValue>>,
        finished_child_jobs: Vec<ChildObject>,
        cancelled_child_jobs: Vec<ChildObject>,
    },
}

#[derive(Serialize)]
struct ChildObject {
    #[serde(rename = "jobID")]
    id: String,
    data: Box<RawValue>,
}

#[derive(Serialize)]
struct JobList<'a> {
    jobs: Vec<JobObject<'a>>,
}

fn write(verb: Verb, result: &jobs::Reply) -> Result<Vec<u8>, Failure> {
    let body = match (result, verb) {
        (jobs::Reply::Done, _) => Ok(b"{}".to_vec()),
        (jobs::Reply::Created(ids), Verb::CreateJob) => {
            serde_json::to_vec(&json!({"jobID": ids[0].to_string()}))
        }
        (jobs::Reply::Created(ids), _) => {
            serde_json::to_vec(&json!({"jobIDs": Vec::from_iter(ids.iter().map(i64::to_string))}))
        }
        (jobs::Reply::Job(job), _) => {
            serde_json::to_vec(&job_object(job, Rest::Queried { state: &job.state }))
        }
        (jobs::Reply::Taken(taken), Verb::GetJobs) => {
            let jobs = taken
                .jobs
                .iter()
                .map(|one| taken_object(taken, one))
                .collect();
            serde_json::to_vec(&JobList { jobs })
        }
        (jobs::Reply::Taken(taken), _) => {
            let none =
                || Failure::new("NO_JOB_DUE", "No job found").with_status(StatusCode::NOT_FOUND);
            let job = taken
                .jobs
                .first()
                .ok_or_else(|| none().with_advice(dolerite_node::Advice::Retry))?;
            serde_json::to_vec(&taken_object(taken, job))
        }
    };
    Ok(body.expect("every key is a string"))
}

fn taken_object<'a>(taken: &'a Taken, (job, family): &'a (Job, Family)) -> JobObject<'a> {
    let child = |child: &Child| ChildObject {
        id: child.id.to_string(),
        data: data(&child.data),
    };
    let rest = Rest::Taken {
        lease_token: &taken.lease,
        parent_data: job.parent.map(|_| data(&family.parent_data)),
        finished_child_jobs: family.finished.iter().map(child).collect(),
        cancelled_child_jobs: family.cancelled.iter().map(child).collect(),
    };
    job_object(job, rest)
}

fn job_object<'a>(job: &'a Job, rest: Rest<'a>) -> JobObject<'a> {
    JobObject {
        id: job.id.to_string(),
        name: &job.name,
        data: data(&job.data),
        priority: job.priority,
        created: &job.created,
        next_run: &job.next_run,
        last_run: Some(job.last_run.as_str()).filter(|time| !time.is_empty()),
        repeat: &job.repeat,
        retry_after: &job.retry_after,
        parent: job.parent.map(|id| id.to_string()),
        rest,
    }
}

/// JSON goes out as it is stored, with every digit. SQL can store other text, which becomes a string.
fn data(text: &str) -> Box<RawValue> {
    let json = RawValue::from_string(text.to_owned()).or_else(|_| to_raw_value(text));
    json.expect("any text is a string")
}
