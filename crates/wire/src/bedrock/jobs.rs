//! The Jobs commands: from a request to a [`Command`], and from its result to a reply.

use std::borrow::Cow;

use dolerite_node::jobs::{self, Child, Command, Failure, Family, Job, Refusal, Taken, Update};
use serde::de::IgnoredAny;

use super::json::guess;
use super::reply::Reply;
use super::request::Request;
use crate::jobs::{Mistake, Parameters, Verb, command, malformed};
use crate::json::Json;

const SECONDS_LENGTH: usize = "YYYY-MM-DD HH:MM:SS".len();

impl Parameters for Request {
    fn text(&self, name: &'static str) -> Result<Option<Cow<'_, str>>, Mistake> {
        let text = self.get(name).map(str::from_utf8).transpose();
        Ok(text.map_err(|_| malformed(name))?.map(Cow::from))
    }
}

/// The command of a request, with the two ways in which Bedrock's reading of JSON is its own.
pub(super) fn read(verb: Verb, request: &Request, max_size: usize) -> Result<Command, Reply> {
    let command = command(verb, request, max_size);
    let mut command =
        command.map_err(|Mistake(code, text)| Reply::new(format!("{code} {text}")))?;
    let is_blank = |data: &str| data != "{}" && data.split_whitespace().eq(["{", "}"]);
    match &mut command {
        Command::Create(jobs)
            if jobs
                .iter()
                .any(|job| job.data.as_deref().is_some_and(is_blank)) =>
        {
            return Err(Failure::from(Refusal::DataIsNoObject).into());
        }
        Command::Update(Update { data, .. })
            if serde_json::from_str::<IgnoredAny>(data).is_err() =>
        {
            "{}".clone_into(data);
        }
        _ => {}
    }
    Ok(command)
}

impl From<Failure> for Reply {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Refused(refusal) => Self::new(format!("{} {refusal}", refusal.status())),
            Failure::Engine(error) => error.into(),
        }
    }
}

pub(super) fn reply(verb: Verb, result: &jobs::Reply) -> Reply {
    let mut body = Vec::new();
    match (result, verb) {
        (jobs::Reply::Done, _) => return Reply::ok(),
        (jobs::Reply::Taken(taken), _) => return reply_to_take(verb, taken),
        (jobs::Reply::Created(ids), Verb::CreateJob) => {
            body.raw("{").key("jobID").put(ids[0]).raw("}")
        }
        (jobs::Reply::Created(ids), _) => body.raw("{").key("jobIDs").put(ids).raw("}"),
        (jobs::Reply::Job(job), _) => body.object(|json| {
            write_job(json, job, None);
            write_text(json, "state", &job.state);
        }),
    };
    Reply::ok().body(body)
}

/// The lease is a header, so that the body is Bedrock's to the byte.
fn reply_to_take(verb: Verb, taken: &Taken) -> Reply {
    if taken.jobs.is_empty() && taken.failed == 0 {
        return Reply::new("404 No job found");
    }
    let mut body = Vec::with_capacity(256);
    body.object(|json| match (verb, taken.jobs.first()) {
        (Verb::GetJob, Some((job, family))) => write_job(json, job, Some(family)),
        (Verb::GetJob, None) => {}
        _ => {
            json.key("jobs").array(&taken.jobs, |json, (job, family)| {
                json.object(|json| write_job(json, job, Some(family)));
            });
        }
    });
    match taken.jobs.is_empty() {
        true => Reply::ok().body(body),
        false => Reply::ok()
            .body(body)
            .header("leaseToken", taken.lease.as_str()),
    }
}

/// Bedrock sorts an object's members by key, whatever their case.
fn write_job(json: &mut Vec<u8>, job: &Job, family: Option<&Family>) {
    let has_children =
        |family: &&Family| !family.finished.is_empty() || !family.cancelled.is_empty();
    let children = family.filter(has_children);
    if let Some(family) = children {
        write_children(json.key("cancelledChildJobs"), &family.cancelled);
    }
    write_text(json, "created", &job.created);
    write_text(json, "data", &job.data);
    if let Some(family) = children {
        write_children(json.key("finishedChildJobs"), &family.finished);
    }
    json.key("jobID").put(job.id);
    write_text(json, "lastRun", &job.last_run);
    write_text(json, "name", &job.name);
    // A lease ends at a millisecond, where Bedrock's clients expect whole seconds.
    let lease_end = job
        .next_run
        .get(..SECONDS_LENGTH)
        .filter(|_| job.is_leased());
    write_text(json, "nextRun", lease_end.unwrap_or(&job.next_run));
    if let (Some(parent), Some(family)) = (job.parent, family) {
        write_text(json, "parentData", &family.parent_data);
        json.key("parentJobID").put(parent);
    }
    json.key("priority").put(job.priority);
    write_text(json, "repeat", &job.repeat);
    write_text(json, "retryAfter", &job.retry_after);
}

fn write_children(json: &mut Vec<u8>, children: &[Child]) {
    json.array(children, |json, child| {
        json.object(|json| {
            write_text(json, "data", &child.data);
            json.key("jobID").put(child.id);
        });
    });
}

fn write_text(json: &mut Vec<u8>, key: &str, text: &str) {
    guess(json.key(key), text.as_bytes());
}
