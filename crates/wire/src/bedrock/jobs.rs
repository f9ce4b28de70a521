//! The Jobs commands: from a request to a [`Command`], and from its result to a reply.

use std::borrow::Cow;

use dolerite_node::jobs::{self, Child, Command, Failure, Family, Job, Refusal, Taken, Update};
use serde::de::IgnoredAny;

use super::json::{self, Object};
use super::reply::Reply;
use super::request::Request;
use crate::jobs::{Mistake, Parameters, Verb, command, malformed};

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
    match result {
        jobs::Reply::Done => {}
        jobs::Reply::Created(ids) => json::object(&mut body, |object| match verb {
            Verb::CreateJob => object.integer("jobID", ids[0]),
            _ => json::array(object.key("jobIDs"), ids.iter().copied(), json::integer),
        }),
        jobs::Reply::Job(job) => json::object(&mut body, |object| {
            write_job(object, job, None);
            object.text("state", &job.state);
        }),
        jobs::Reply::Taken(taken) => return reply_to_take(verb, taken),
    }
    Reply::ok().body(body)
}

/// The lease is a header, so that the body is Bedrock's to the byte.
fn reply_to_take(verb: Verb, taken: &Taken) -> Reply {
    if taken.jobs.is_empty() && taken.failed == 0 {
        return Reply::new("404 No job found");
    }
    let mut body = Vec::with_capacity(256);
    json::object(&mut body, |object| match (verb, taken.jobs.first()) {
        (Verb::GetJob, Some((job, family))) => write_job(object, job, Some(family)),
        (Verb::GetJob, None) => {}
        _ => json::array(object.key("jobs"), &taken.jobs, |out, (job, family)| {
            json::object(out, |object| write_job(object, job, Some(family)));
        }),
    });
    match taken.jobs.is_empty() {
        true => Reply::ok().body(body),
        false => Reply::ok()
            .body(body)
            .header("leaseToken", taken.lease.as_str()),
    }
}

fn write_job(object: &mut Object<'_>, job: &Job, family: Option<&Family>) {
    let has_children =
        |family: &&Family| !family.finished.is_empty() || !family.cancelled.is_empty();
    let children = family.filter(has_children);
    if let Some(family) = children {
        write_children(object.key("cancelledChildJobs"), &family.cancelled);
    }
    object.text("created", &job.created);
    object.text("data", &job.data);
    if let Some(family) = children {
        write_children(object.key("finishedChildJobs"), &family.finished);
    }
    object.integer("jobID", job.id);
    object.text("lastRun", &job.last_run);
    object.text("name", &job.name);
    // A lease ends at a millisecond, where Bedrock's clients expect whole seconds.
    let lease_end = job
        .next_run
        .get(..SECONDS_LENGTH)
        .filter(|_| job.is_leased());
    object.text("nextRun", lease_end.unwrap_or(&job.next_run));
    if let (Some(parent), Some(family)) = (job.parent, family) {
        object.text("parentData", &family.parent_data);
        object.integer("parentJobID", parent);
    }
    object.integer("priority", job.priority);
    object.text("repeat", &job.repeat);
    object.text("retryAfter", &job.retry_after);
}

fn write_children(out: &mut Vec<u8>, children: &[Child]) {
    json::array(out, children, |out, child| {
        json::object(out, |object| {
            object.text("data", &child.data);
            object.integer("jobID", child.id);
        });
    });
}
