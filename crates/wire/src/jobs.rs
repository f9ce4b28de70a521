//! From the parameters of a job command to a [`Command`]. They are the same as headers in Bedrock's protocol and
//! as the members of a JSON object over HTTP.

use std::borrow::Cow;
use std::collections::BTreeMap;

use dolerite_node::jobs::{self, Command, Ending, NewJob, Requeue, Retry, Selector, Take, Update};
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

/// A parsed job takes far more memory than its text.
const MAX_NEW_JOBS: usize = 100_000;
const DATE_LENGTH: usize = "YYYY-MM-DD".len();
const LONGEST_NAME_LIST: usize = 12_750;
/// The parameters that may be an array or an object.
const STRUCTURED: [&str; 3] = ["data", "jobs", "jobIDs"];

#[derive(Clone, Copy, PartialEq)]
pub enum Verb {
    CreateJob,
    CreateJobs,
    GetJob,
    GetJobs,
    FinishJob,
    RetryJob,
    FailJob,
    UpdateJob,
    CancelJob,
    DeleteJob,
    RequeueJobs,
    QueryJob,
}

pub const VERBS: [(&str, Verb); 12] = [
    ("CreateJob", Verb::CreateJob),
    ("CreateJobs", Verb::CreateJobs),
    ("GetJob", Verb::GetJob),
    ("GetJobs", Verb::GetJobs),
    ("FinishJob", Verb::FinishJob),
    ("RetryJob", Verb::RetryJob),
    ("FailJob", Verb::FailJob),
    ("UpdateJob", Verb::UpdateJob),
    ("CancelJob", Verb::CancelJob),
    ("DeleteJob", Verb::DeleteJob),
    ("RequeueJobs", Verb::RequeueJobs),
    ("QueryJob", Verb::QueryJob),
];

impl Verb {
    pub fn named(name: &str) -> Option<Self> {
        let found = VERBS.iter().find(|(one, _)| name.eq_ignore_ascii_case(one));
        found.map(|(_, verb)| *verb)
    }
}

/// A parameter that is missing or cannot be read, with Bedrock's status and words for it.
pub struct Mistake(pub u16, pub String);

type Result<T> = std::result::Result<T, Mistake>;

fn missing(name: &str) -> Mistake {
    Mistake(402, format!("Missing {name}"))
}

pub fn malformed(name: &str) -> Mistake {
    Mistake(402, format!("Malformed {name}"))
}

fn invalid_json() -> Mistake {
    Mistake(401, "Invalid JSON".to_owned())
}

pub trait Parameters {
    /// The parameter's text, or `None` if it is absent or empty.
    fn text(&self, name: &'static str) -> Result<Option<Cow<'_, str>>>;

    fn string(&self, name: &'static str) -> Result<Option<String>> {
        Ok(self.text(name)?.map(Cow::into_owned))
    }

    /// Times are compared as text, so any other text would make a job due at once, or never.
    fn time(&self, name: &'static str) -> Result<Option<String>> {
        let Some(text) = self.text(name)? else {
            return Ok(None);
        };
        let normal = jobs::normal_time(&text).ok_or_else(|| malformed(name))?;
        let is_plain_date = text.len() == DATE_LENGTH && normal.starts_with(&*text);
        Ok(Some(if is_plain_date {
            text.into_owned()
        } else {
            normal
        }))
    }

    fn required(&self, name: &'static str) -> Result<String> {
        self.string(name)?.ok_or_else(|| missing(name))
    }

    fn integer(&self, name: &'static str) -> Result<Option<i64>> {
        let integer = self.text(name)?.map(|text| text.parse()).transpose();
        integer.map_err(|_| malformed(name))
    }

    fn flag(&self, name: &'static str) -> Result<Option<bool>> {
        let is_on = |text: Cow<'_, str>| {
            text.eq_ignore_ascii_case("true") || text.parse().is_ok_and(|number: i64| number != 0)
        };
        Ok(self.text(name)?.map(is_on))
    }

    fn id(&self) -> Result<i64> {
        let text = self.text("jobID")?.ok_or_else(|| missing("jobID"))?;
        canonical_integer(&text).ok_or_else(|| malformed("jobID"))
    }
}

/// A JSON object as parameters. A string stands for its contents, and any other value for its own text.
pub struct Members<'a>(pub BTreeMap<String, &'a RawValue>);

impl<'a> Members<'a> {
    pub fn of_list(list: &'a str) -> Result<Vec<Self>> {
        let counted: Vec<IgnoredAny> = serde_json::from_str(list).map_err(|_| invalid_json())?;
        if counted.len() > MAX_NEW_JOBS {
            return Err(Mistake(413, format!("More than {MAX_NEW_JOBS} jobs")));
        }
        let list: Vec<BTreeMap<_, _>> = serde_json::from_str(list).map_err(|_| invalid_json())?;
        match list.is_empty() || list.iter().any(BTreeMap::is_empty) {
            true => Err(invalid_json()),
            false => Ok(list.into_iter().map(Self).collect()),
        }
    }
}

impl Parameters for Members<'_> {
    fn text(&self, name: &'static str) -> Result<Option<Cow<'_, str>>> {
        let found = self
            .0
            .iter()
            .find(|(key, _)| key.eq_ignore_ascii_case(name));
        match found.map(|(_, value)| value.get()) {
            None | Some("null" | "\"\"") => Ok(None),
            Some(json) if json.starts_with('"') => {
                let text: String = serde_json::from_str(json).map_err(|_| malformed(name))?;
                Ok(Some(text.into()))
            }
            Some(json) if json.starts_with(['[', '{']) && !STRUCTURED.contains(&name) => {
                Err(malformed(name))
            }
            Some(json) => Ok(Some(json.into())),
        }
    }
}

/// `max_size` bounds the reply to `GetJobs`.
pub fn command(verb: Verb, given: &impl Parameters, max_size: usize) -> Result<Command> {
    Ok(match verb {
        Verb::CreateJob => Command::Create(vec![new_job(given)?]),
        Verb::CreateJobs => {
            let list = given.text("jobs")?.ok_or_else(invalid_json)?;
            let list = Members::of_list(&list)?;
            Command::Create(list.iter().map(new_job).collect::<Result<_>>()?)
        }
        Verb::GetJob | Verb::GetJobs => Command::Take(take(verb, given, max_size)?),
        Verb::FinishJob => Command::Finish(ending(given)?),
        Verb::FailJob => Command::Fail(ending(given)?),
        Verb::RetryJob => Command::Retry(
            ending(given)?,
            Retry {
                delay_seconds: given.integer("delay")?.unwrap_or_default(),
                next_run: given.time("nextRun")?,
                name: given.string("name")?,
                priority: given.integer("jobPriority")?,
            },
        ),
        Verb::UpdateJob => Command::Update(Update {
            id: given.id()?,
            lease: given.string("leaseToken")?,
            data: given.required("data")?,
            repeat: given.string("repeat")?,
            clears_repeat: given.flag("shouldClearRepeat")? == Some(true),
            priority: given.integer("jobPriority")?,
            next_run: given.time("nextRun")?,
        }),
        Verb::CancelJob => Command::Cancel(given.id()?, given.string("leaseToken")?),
        Verb::DeleteJob => Command::Delete(given.id()?, given.string("leaseToken")?),
        Verb::QueryJob => Command::Query(given.id()?),
        Verb::RequeueJobs => Command::Requeue(Requeue {
            ids: ids(&given.text("jobIDs")?.unwrap_or_default())?,
            lease: given.string("leaseToken")?,
            name: given.string("name")?,
            decrements_failures: given.flag("decrementFailures")? == Some(true),
            undone_runs: Vec::new(),
        }),
    })
}

pub fn new_job(given: &impl Parameters) -> Result<NewJob> {
    Ok(NewJob {
        name: given.required("name")?,
        data: given.string("data")?,
        first_run: given.time("firstRun")?,
        repeat: given.string("repeat")?,
        priority: match given.integer("jobPriority")? {
            None => given.integer("priority")?,
            priority => priority,
        },
        retry_after: given.string("retryAfter")?,
        is_unique: given.text("unique")?.is_some_and(|text| text == "true"),
        overwrites: given.text("overwrite")?.is_none_or(|text| text == "true"),
        parent: given.integer("parentJobID")?.filter(|&id| id != 0),
    })
}

fn take(verb: Verb, given: &impl Parameters, max_size: usize) -> Result<Take> {
    let names = given.required("name")?;
    if names.len() > LONGEST_NAME_LIST {
        return Err(malformed("name"));
    }
    let max_count = match (verb, given.integer("numResults")?) {
        (Verb::GetJobs, count) => count.ok_or_else(|| missing("numResults"))?.max(1) as usize,
        (_, None) => 1,
        (_, Some(_)) => {
            let text = "Cannot use numResults with GetJob; try GetJobs";
            return Err(Mistake(402, text.to_owned()));
        }
    };
    let priority = given.integer("jobPriority")?;
    Ok(Take {
        selector: Selector { names, priority },
        max_count,
        max_size,
    })
}

fn ending(given: &impl Parameters) -> Result<Ending> {
    Ok(Ending {
        id: given.id()?,
        lease: given.string("leaseToken")?,
        data: given.string("data")?,
        ignores_repeat: given.flag("ignoreRepeat")? == Some(true),
    })
}

/// Parses job ids that are separated by commas, or are a JSON array.
fn ids(list: &str) -> Result<Vec<i64>> {
    let items = list
        .split(',')
        .map(|item| item.trim().trim_matches(['[', ']', '"', ' ', '\n']));
    let ids = items.filter(|item| !item.is_empty()).map(str::parse);
    let ids: std::result::Result<_, _> = ids.collect();
    ids.map_err(|_| malformed("jobIDs"))
}

/// Parses an integer only if it would print as the same text.
pub fn canonical_integer(text: &str) -> Option<i64> {
    (text.parse().ok()).filter(|&number| itoa::Buffer::new().format::<i64>(number) == text)
}
