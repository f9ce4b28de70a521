//! `POST /v1/jobs/COMMAND`: Bedrock's Jobs commands, with a JSON object in place of the headers.
//!
//! No program depends on Bedrock's leniency here, so unknown members and bad times are refused, and no
//! type is guessed. Ids are strings, because an imported one does not fit a JavaScript number.

use std::borrow::Cow;
use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use dolerite_node::Identity;
use dolerite_node::jobs::{self, Child, Command, Family, Job, Taken, normal_time};
use dolerite_platform::clock::timeout;
use hyper::StatusCode;
use serde::Serialize;
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};

use super::{Failure, JSON};
use crate::connection::http::{
    HttpClient, HttpConnection, OnDisconnect, Response, Unframed, respond, whole,
};
use crate::connection::{Interrupted, JobsSession};
use crate::jobs::{Members, Mistake, Parameters, VERBS, Verb, command, malformed, new_job};

pub(super) const PATH: &str = "v1/jobs";

type Connection = HttpConnection<Unframed<JobsSession>>;

pub(super) async fn answer(
    client: &Arc<HttpClient>,
    identity: Identity,
    path: &str,
    body: &[u8],
) -> Result<Option<Response>, Failure> {
    let name = path.trim_matches('/').strip_prefix(PATH);
    let verb = name.and_then(|name| Verb::named(name.strip_prefix('/')?));
    let verb = verb.ok_or_else(no_such_command)?;
    let (command, wait) = read(verb, body, client.node().limits().max_message)?;
    // The client may leave after its take has committed, and then the jobs have to be put back.
    let on_disconnect = match command {
        Command::Take(_) => OnDisconnect::Complete,
        _ => OnDisconnect::Cancel,
    };
    let handler = move |mut connection: Connection| async move {
        let result = run(&mut connection, &command, wait).await;
        let undo = match &result {
            Ok(jobs::Reply::Taken(taken)) => taken.undo(),
            _ => None,
        };
        let body = result.and_then(|reply| write(verb, &reply));
        let response = body.map_or_else(|failure| failure.to_response(), |body| whole(JSON, body));
        let sent = connection.finish_with(response).await;
        if let (Err(Interrupted::Closed), Some(undo)) = (&sent, undo) {
            connection.session().put_back(&undo).await;
        }
        sent
    };
    Ok(respond(client, identity, JSON, on_disconnect, handler).await)
}

async fn run(
    connection: &mut Connection,
    command: &Command,
    wait: Duration,
) -> Result<jobs::Reply, Failure> {
    let reply = connection.open_jobs().await?.run_jobs(command).await?;
    match (command, &reply) {
        (Command::Take(take), jobs::Reply::Taken(taken))
            if taken.jobs.is_empty() && !wait.is_zero() =>
        {
            // The loss of the empty take must be reported now, when no job would be lost with the reply.
            if let Err(Interrupted::CommitLost(error)) = connection.wait_until_durable().await {
                return Err(error.into());
            }
            let (session, disconnect) = connection.session_and_disconnect();
            let give_up = async {
                timeout(wait, disconnect).await;
            };
            let taken = session.wait_for_jobs(take, give_up).await?;
            Ok(jobs::Reply::Taken(taken))
        }
        _ => Ok(reply),
    }
}

impl From<jobs::Failure> for Failure {
    fn from(failure: jobs::Failure) -> Self {
        let refusal = match failure {
            jobs::Failure::Engine(error) => return error.into(),
            jobs::Failure::Refused(refusal) => refusal,
        };
        let (code, status) = match refusal.status() {
            404 => ("JOB_NOT_FOUND", StatusCode::NOT_FOUND),
            405 => ("WRONG_JOB_STATE", StatusCode::CONFLICT),
            409 => ("LEASE_LOST", StatusCode::CONFLICT),
            _ => (INVALID, StatusCode::BAD_REQUEST),
        };
        Self::new(code, refusal.to_string()).with_status(status)
    }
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

/// Records which members a command asks for, so that any other can be refused.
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
