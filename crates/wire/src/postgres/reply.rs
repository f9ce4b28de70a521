//! The messages that the server sends, appended to a buffer.

use super::error::{PgError, Result, Severity, code};

/// Clients read a length as a signed 32-bit number, and libpq stops at a gibibyte.
const MAX_REPLY: usize = 1 << 30;

pub mod tag {
    pub const AUTHENTICATION: u8 = b'R';
    pub const BACKEND_KEY_DATA: u8 = b'K';
    pub const BIND_COMPLETE: u8 = b'2';
    pub const CLOSE_COMPLETE: u8 = b'3';
    pub const COMMAND_COMPLETE: u8 = b'C';
    pub const COPY_DATA: u8 = b'd';
    pub const COPY_DONE: u8 = b'c';
    pub const COPY_IN_RESPONSE: u8 = b'G';
    pub const COPY_OUT_RESPONSE: u8 = b'H';
    pub const DATA_ROW: u8 = b'D';
    pub const EMPTY_QUERY: u8 = b'I';
    pub const ERROR: u8 = b'E';
    pub const NEGOTIATE_PROTOCOL_VERSION: u8 = b'v';
    pub const NO_DATA: u8 = b'n';
    pub const NOTICE: u8 = b'N';
    pub const PARAMETER_DESCRIPTION: u8 = b't';
    pub const PARAMETER_STATUS: u8 = b'S';
    pub const PARSE_COMPLETE: u8 = b'1';
    pub const PORTAL_SUSPENDED: u8 = b's';
    pub const READY_FOR_QUERY: u8 = b'Z';
    pub const ROW_DESCRIPTION: u8 = b'T';
}

/// A message that is only its tag.
pub fn bare(out: &mut Vec<u8>, tag: u8) {
    out.extend_from_slice(&[tag, 0, 0, 0, 4]);
}

pub fn message(out: &mut Vec<u8>, tag: u8, body: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    bare(out, tag);
    body(out);
    set_length(out, start);
}

/// A message that holds a row. If a value cannot be sent, none of the row is.
pub fn row(
    out: &mut Vec<u8>,
    tag: u8,
    body: impl FnOnce(&mut Vec<u8>) -> Result<()>,
) -> Result<()> {
    let start = out.len();
    bare(out, tag);
    let result = body(out).and_then(|()| match out.len() - start {
        ..MAX_REPLY => Ok(()),
        size => Err(PgError::new(
            code::LIMIT_EXCEEDED,
            format!("a row of {size} bytes is over the protocol's limit of {MAX_REPLY}"),
        )),
    });
    match result {
        Ok(()) => set_length(out, start),
        Err(_) => out.truncate(start),
    }
    result
}

fn set_length(out: &mut [u8], start: usize) {
    let length = (out.len() - start - 1) as u32;
    out[start + 1..start + 5].copy_from_slice(&length.to_be_bytes());
}

/// A string that ends in a zero byte. One inside it would be read as the start of the next field.
pub fn string(out: &mut Vec<u8>, text: &str) {
    if text.contains('\0') {
        out.extend_from_slice(text.replace('\0', "\\0").as_bytes());
    } else {
        out.extend_from_slice(text.as_bytes());
    }
    out.push(0);
}

/// One step of a login. The last is AuthenticationOk, which has the number zero.
pub fn authentication(out: &mut Vec<u8>, step: u32, data: &[u8]) {
    message(out, tag::AUTHENTICATION, |out| {
        out.extend(step.to_be_bytes());
        out.extend(data);
    });
}

pub fn ready(out: &mut Vec<u8>, status: u8) {
    out.extend_from_slice(&[tag::READY_FOR_QUERY, 0, 0, 0, 5, status]);
}

pub fn complete(out: &mut Vec<u8>, command: &str, count: Option<u64>) {
    message(out, tag::COMMAND_COMPLETE, |out| {
        out.extend_from_slice(command.as_bytes());
        if let Some(count) = count {
            out.push(b' ');
            out.extend_from_slice(itoa::Buffer::new().format(count).as_bytes());
        }
        out.push(0);
    });
}

pub fn parameter_status(out: &mut Vec<u8>, name: &str, value: &str) {
    message(out, tag::PARAMETER_STATUS, |out| {
        string(out, name);
        string(out, value);
    });
}

pub fn error(out: &mut Vec<u8>, PgError(report): &PgError) {
    let severity = match report.severity {
        Severity::Error => "ERROR",
        Severity::Fatal | Severity::Disconnected => "FATAL",
    };
    let position = report.position.map(|position| position.to_string());
    let violation = report.violation.as_ref();
    let schema = violation.map(|it| match it.schema.as_str() {
        "main" => "public",
        "temp" => "pg_temp",
        attached => attached,
    });
    let details = [
        (b'D', violation.and_then(|it| it.detail.as_deref())),
        (b's', schema),
        (b't', violation.map(|it| it.table.as_str())),
        (b'c', violation.and_then(|it| it.column.as_deref())),
        (b'n', violation.and_then(|it| it.constraint.as_deref())),
        (b'H', report.hint.as_deref()),
        (b'P', position.as_deref()),
        (b'W', report.context.as_deref()),
        (b'R', report.routine),
    ];
    message(out, tag::ERROR, |out| {
        fields(out, severity, report.code, &report.message, &details);
    });
}

pub fn warning(out: &mut Vec<u8>, code: &str, text: &str) {
    message(out, tag::NOTICE, |out| {
        fields(out, "WARNING", code, text, &[])
    });
}

pub fn notice(out: &mut Vec<u8>, text: &str) {
    message(out, tag::NOTICE, |out| {
        fields(out, "NOTICE", "00000", text, &[])
    });
}

fn fields(out: &mut Vec<u8>, severity: &str, code: &str, text: &str, more: &[(u8, Option<&str>)]) {
    let always = [
        (b'S', severity),
        (b'V', severity),
        (b'C', code),
        (b'M', text),
    ];
    let more = more.iter().filter_map(|&(key, value)| Some((key, value?)));
    for (key, value) in always.into_iter().chain(more) {
        out.push(key);
        string(out, value);
    }
    out.push(0);
}
