//! `current_setting()`, `pg_settings` and `pg_backend_pid()`, which tell of the client's connection.
//!
//! The port binds what they need as one more parameter after the client's. So a prepared statement sees the current
//! values, a leader sees those of the follower's client, and a replay sees those of the first run.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::postgres::Type;
use crate::{Code, Datum, Error, Function, Result, Value, excerpt};

pub const FUNCTIONS: &[Function] = &[Function::strict("pg_current_setting", 3, current_setting)];

/// The value of that parameter.
#[derive(Serialize, Deserialize)]
pub struct SessionFacts<'a> {
    pub pid: u32,
    pub settings: Vec<Setting<'a>>,
}

#[derive(Serialize, Deserialize)]
pub struct Setting<'a> {
    pub name: Cow<'a, str>,
    pub value: Cow<'a, str>,
    /// The value that a session starts with, if that is known.
    pub initial: Option<Cow<'a, str>>,
    pub is_fixed: bool,
    /// The client has given it a value.
    pub is_set: bool,
}

impl SessionFacts<'_> {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it has only texts, numbers and truths")
    }
}

/// The columns of `pg_settings`, each with its SQL over an element of [`SessionFacts::settings`].
pub const SETTINGS_COLUMNS: [(&str, Type, &str); 17] = [
    ("name", Type::Text, "value ->> 'name'"),
    ("setting", Type::Text, "value ->> 'value'"),
    ("unit", Type::Text, "NULL"),
    ("category", Type::Text, "NULL"),
    ("short_desc", Type::Text, "NULL"),
    ("extra_desc", Type::Text, "NULL"),
    (
        "context",
        Type::Text,
        "iif(value ->> 'is_fixed', 'internal', 'user')",
    ),
    ("vartype", Type::Text, "'string'"),
    (
        "source",
        Type::Text,
        "iif(value ->> 'is_set', 'session', 'default')",
    ),
    ("min_val", Type::Text, "NULL"),
    ("max_val", Type::Text, "NULL"),
    ("enumvals", Type::Array(&Type::Text), "NULL"),
    ("boot_val", Type::Text, "value ->> 'initial'"),
    ("reset_val", Type::Text, "NULL"),
    ("sourcefile", Type::Text, "NULL"),
    ("sourceline", Type::Int4, "NULL"),
    ("pending_restart", Type::Bool, "0"),
];

/// The subquery that stands for `pg_settings`. `facts` is the SQL of the parameter.
pub fn settings_query(facts: &str) -> String {
    let columns = SETTINGS_COLUMNS.map(|(name, _, sql)| format!("{sql} AS {name}"));
    let columns = columns.join(", ");
    format!("(SELECT {columns} FROM json_each({facts}, '$.settings'))")
}

/// `pg_current_setting(facts, name, missing_ok)`.
fn current_setting(arguments: &[Value<'_>]) -> Result<Datum> {
    let text = |index: usize| arguments[index].as_str().unwrap_or_default();
    let facts: SessionFacts<'_> = serde_json::from_str(text(0)).map_err(|_| {
        Error::new(
            Code::InvalidArgument,
            "invalid arguments to pg_current_setting()",
        )
    })?;
    let mut settings = facts.settings.into_iter();
    match settings.find(|setting| setting.name.eq_ignore_ascii_case(text(1))) {
        Some(setting) => Ok(setting.value.into_owned().into()),
        None if arguments[2] != Value::Integer(0) => Ok(Datum::Null),
        None => {
            let shown = excerpt(text(1).as_bytes());
            let message = format!("unrecognized configuration parameter {shown}");
            Err(Error::new(Code::UndefinedObject, message))
        }
    }
}
