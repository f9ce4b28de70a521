//! Hrana's requests. They borrow from the body, and ignore fields that they do not know.
//!
//! Variants are flat structs with a `type` field, because serde copies a tagged enum's whole content
//! before it reads it.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::http::Failure;

/// serde borrows a `Cow` only when it is directly a field.
#[derive(Deserialize)]
pub(super) struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

#[derive(Deserialize)]
pub(super) struct Pipeline<'a> {
    #[serde(borrow)]
    pub baton: Option<Text<'a>>,
    pub requests: Vec<Request<'a>>,
}

#[derive(Deserialize)]
pub(super) struct CursorRequest<'a> {
    #[serde(borrow)]
    pub baton: Option<Text<'a>>,
    pub batch: Batch<'a>,
}

#[derive(Deserialize)]
pub(super) struct Request<'a> {
    #[serde(rename = "type")]
    pub kind: RequestKind,
    #[serde(borrow)]
    pub stmt: Option<Stmt<'a>>,
    pub batch: Option<Batch<'a>>,
    pub sql: Option<Text<'a>>,
    pub sql_id: Option<i32>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum RequestKind {
    Execute,
    Batch,
    Sequence,
    Describe,
    StoreSql,
    CloseSql,
    GetAutocommit,
    Close,
}

#[derive(Deserialize)]
pub(super) struct Stmt<'a> {
    #[serde(borrow)]
    pub sql: Option<Text<'a>>,
    pub sql_id: Option<i32>,
    pub args: Option<Vec<Argument<'a>>>,
    pub named_args: Option<Vec<NamedArgument<'a>>>,
    pub want_rows: Option<bool>,
}

#[derive(Deserialize)]
pub(super) struct Argument<'a> {
    #[serde(rename = "type")]
    pub kind: ValueKind,
    /// The value is left as text, since JSON parsers refuse the numbers that stand for infinity.
    #[serde(borrow, alias = "base64")]
    pub value: Option<&'a RawValue>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum ValueKind {
    Null,
    Integer,
    Float,
    Text,
    Blob,
}

#[derive(Deserialize)]
pub(super) struct NamedArgument<'a> {
    #[serde(borrow)]
    pub name: Text<'a>,
    pub value: Argument<'a>,
}

#[derive(Deserialize)]
pub(super) struct Batch<'a> {
    #[serde(borrow)]
    pub steps: Vec<Step<'a>>,
}

#[derive(Deserialize)]
pub(super) struct Step<'a> {
    pub condition: Option<Condition>,
    #[serde(borrow)]
    pub stmt: Stmt<'a>,
}

#[derive(Deserialize)]
#[serde(try_from = "ConditionFields")]
pub(super) enum Condition {
    Ok(usize),
    Error(usize),
    Not(Box<Condition>),
    And(Vec<Condition>),
    Or(Vec<Condition>),
    IsAutocommit,
}

#[derive(Deserialize)]
struct ConditionFields {
    #[serde(rename = "type")]
    kind: String,
    step: Option<usize>,
    cond: Option<Box<Condition>>,
    conds: Option<Vec<Condition>>,
}

impl TryFrom<ConditionFields> for Condition {
    type Error = String;

    fn try_from(fields: ConditionFields) -> Result<Self, String> {
        let condition = match fields.kind.as_str() {
            "ok" => fields.step.map(Self::Ok),
            "error" => fields.step.map(Self::Error),
            "not" => fields.cond.map(Self::Not),
            "and" => fields.conds.map(Self::And),
            "or" => fields.conds.map(Self::Or),
            "is_autocommit" => Some(Self::IsAutocommit),
            other => return Err(format!("unknown condition `{other}`")),
        };
        condition.ok_or_else(|| format!("the condition `{}` lacks its operand", fields.kind))
    }
}

impl Condition {
    /// Whether the condition asks about any step that `is_wanted`.
    pub fn mentions(&self, is_wanted: &impl Fn(usize) -> bool) -> bool {
        match self {
            Self::Ok(step) | Self::Error(step) => is_wanted(*step),
            Self::Not(inner) => inner.mentions(is_wanted),
            Self::And(list) | Self::Or(list) => list.iter().any(|one| one.mentions(is_wanted)),
            Self::IsAutocommit => false,
        }
    }
}

impl Batch<'_> {
    pub fn check(&self) -> Result<(), Failure> {
        let looks_ahead = |(index, step): (usize, &Step<'_>)| {
            let condition = step.condition.as_ref()?;
            condition.mentions(&|other| other >= index).then_some(index)
        };
        match self.steps.iter().enumerate().find_map(looks_ahead) {
            None => Ok(()),
            Some(index) => Err(malformed(format!(
                "the condition of step {index} asks about a step that does not come before it"
            ))),
        }
    }
}

/// serde_json stops at 128 levels of nesting, which bounds the recursion over conditions.
pub(super) fn parse<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, Failure> {
    let invalid = |error: &dyn std::fmt::Display| malformed(format!("invalid request: {error}"));
    let text = std::str::from_utf8(body).map_err(|error| invalid(&error))?;
    // Editors put a byte order mark before a request that is saved in a file.
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| invalid(&error))
}

pub(super) fn malformed(message: impl Into<Cow<'static, str>>) -> Failure {
    Failure::new("PROTOCOL_ERROR", message)
}

pub(super) fn required<'a, T>(field: &'a Option<T>, name: &str) -> Result<&'a T, Failure> {
    let missing = || malformed(format!("the request has no `{name}`"));
    field.as_ref().ok_or_else(missing)
}
