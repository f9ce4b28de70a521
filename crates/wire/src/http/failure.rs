//! An error as HTTP clients get it: a code, a message, and what to do next.

use std::borrow::Cow;

use dolerite_node::{Advice, Error, ErrorKind};
use hyper::StatusCode;
use hyper::header::{HeaderValue, WWW_AUTHENTICATE};
use serde_json::json;

use crate::connection::http::{Response, whole};
use crate::errors::{advice_name, is_constraint_violation, truncated};

#[derive(Clone, Debug)]
pub(crate) struct Failure(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    /// The status if the whole request fails. The error of one statement is sent with 200.
    status: StatusCode,
    code: &'static str,
    sqlite_code: Option<i32>,
    message: Cow<'static, str>,
    advice: Advice,
}

impl Failure {
    /// A mistake in the request.
    pub fn new(code: &'static str, message: impl Into<Cow<'static, str>>) -> Self {
        let mut message = message.into();
        let start = truncated(&message);
        if start.len() < message.len() {
            message = format!("{start}…").into();
        }
        Self(Box::new(Details {
            status: StatusCode::BAD_REQUEST,
            code,
            sqlite_code: None,
            message,
            advice: Advice::Fix,
        }))
    }

    pub fn with_status(mut self, status: StatusCode) -> Self {
        self.0.status = status;
        self
    }

    pub fn with_advice(mut self, advice: Advice) -> Self {
        self.0.advice = advice;
        self
    }

    /// Marks an error that came after something took effect, so that a plain retry would repeat it.
    pub fn after_effects(mut self, effects: &str) -> Self {
        self.0.message = format!("{}; {effects}", self.0.message).into();
        self.with_advice(Advice::OutcomeUnknown)
    }

    pub fn without_message(mut self) -> Self {
        self.0.message = "the messages of this batch's errors exceed --max-message".into();
        self
    }

    pub fn message(&self) -> &str {
        &self.0.message
    }

    pub fn write_json(&self, out: &mut Vec<u8>) {
        let mut error = json!({
            "message": self.0.message,
            "code": self.0.code,
            "advice": advice_name(self.0.advice),
        });
        if let Some(sqlite_code) = self.0.sqlite_code {
            error["sqlite_code"] = sqlite_code.into();
        }
        serde_json::to_writer(out, &error).expect("memory takes any write");
    }

    pub fn to_response(&self) -> Response {
        let mut body = Vec::new();
        self.write_json(&mut body);
        let mut response = whole(super::JSON, body);
        *response.status_mut() = self.0.status;
        if self.0.status == StatusCode::UNAUTHORIZED {
            let challenge = HeaderValue::from_static("Basic realm=\"Dolerite\", charset=\"UTF-8\"");
            response.headers_mut().insert(WWW_AUTHENTICATE, challenge);
        }
        response
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let mut failure = Self::new(code_of(&error), error.message().to_owned());
        failure.0.sqlite_code = Some(error.sqlite_code());
        let failure = failure.with_status(status_of(&error));
        failure.with_advice(error.advice())
    }
}

fn status_of(error: &Error) -> StatusCode {
    match (error.kind(), error.advice()) {
        (ErrorKind::Unauthenticated, _) => StatusCode::UNAUTHORIZED,
        (ErrorKind::PermissionDenied, _) => StatusCode::FORBIDDEN,
        (ErrorKind::UnknownDatabase, _) => StatusCode::NOT_FOUND,
        (ErrorKind::DuplicateDatabase, _) => StatusCode::CONFLICT,
        (ErrorKind::Internal, _) | (_, Advice::OutcomeUnknown) => StatusCode::INTERNAL_SERVER_ERROR,
        (_, Advice::Retry) => StatusCode::SERVICE_UNAVAILABLE,
        (_, Advice::Fix) => StatusCode::BAD_REQUEST,
    }
}

/// The names that libSQL's clients know: mostly those of SQLite's primary result codes.
fn code_of(error: &Error) -> &'static str {
    use ErrorKind::*;
    match error.kind() {
        Syntax => "SQL_PARSE_ERROR",
        ManyStatements => "SQL_MANY_STATEMENTS",
        Parameters => "ARGS_INVALID",
        _ if is_constraint_violation(error) => "SQLITE_CONSTRAINT",
        DatatypeMismatch => "SQLITE_MISMATCH",
        Conflict => "SQLITE_BUSY_SNAPSHOT",
        LockTimeout | TooManyConnections | NotLeader | Unavailable => "SQLITE_BUSY",
        IdleInTransaction | SnapshotTooOld => "TRANSACTION_TIMEOUT",
        StatementTimeout | Cancelled | ShuttingDown => "SQLITE_INTERRUPT",
        ObjectInUse => "SQLITE_LOCKED",
        ReadOnly => "SQLITE_READONLY",
        Refused | PermissionDenied => "SQLITE_AUTH",
        Unauthenticated => "UNAUTHORIZED",
        TooBig => "SQLITE_TOOBIG",
        OutOfMemory | MemoryFull => "SQLITE_NOMEM",
        DiskFull => "SQLITE_FULL",
        Io => "SQLITE_IOERR",
        OutcomeUnknown => "OUTCOME_UNKNOWN",
        Corrupt | DamagedPage => "SQLITE_CORRUPT",
        UnknownDatabase => "DATABASE_NOT_FOUND",
        DuplicateDatabase => "DATABASE_EXISTS",
        SessionLost => "STREAM_EXPIRED",
        Internal => "SQLITE_INTERNAL",
        _ => "SQLITE_ERROR",
    }
}
