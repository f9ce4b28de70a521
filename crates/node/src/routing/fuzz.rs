//! Properties that forwarded requests and their replies must have, whatever bytes the other node sends.

use std::borrow::Cow;

use dolerite_engine::{Result, Scope, Statement, Value, Values};
use dolerite_fuzzkit::Check;
use dolerite_services::{cache, jobs};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::messages::{Open, Reply, RequestHeader, RowBatch, Signal};
use super::sql::{Execute, ExecuteResult, QuerySchema};

pub const MESSAGES: Check = Check {
    holds: |input| is_request(input) | is_reply(input),
    seeds,
};

/// Gives the value whose encoding is all zeros, which spares the seeds from knowing private fields.
fn blank<T: DeserializeOwned>() -> T {
    postcard::from_bytes(&[0; 256]).unwrap()
}

fn encoded(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).unwrap()
}

fn seeds() -> Vec<Vec<u8>> {
    let values = Values::from_iter([
        Value::Text(b"text"),
        Value::Integer(-7),
        Value::Blob(b"\xff"),
    ]);
    let header = RequestHeader {
        transfer: Some(blank()),
        ..blank()
    };
    let execute = Execute {
        statement: Cow::Owned(Statement::new("INSERT INTO t VALUES (?, ?, ?)")),
        parameters: Cow::Borrowed(&values),
        scope: Scope::Autocommit,
    };
    vec![
        encoded(&blank::<Open>()),
        encoded(&(&header, execute)),
        encoded(&(&header, blank::<cache::Batch>())),
        encoded(&(&header, blank::<jobs::Command>())),
        encoded(&(Reply::Executed(blank()), blank::<Result<ExecuteResult>>())),
        encoded(&Reply::Rows(RowBatch { width: 3, values })),
    ]
}

/// Checks that a message stays the same when it is encoded again, and that a truncated one is refused.
fn decode<T: Serialize + DeserializeOwned>(input: &[u8]) -> Option<T> {
    let message: T = postcard::from_bytes(input).ok()?;
    let bytes = encoded(&message);
    assert_eq!(encoded(&postcard::from_bytes::<T>(&bytes).unwrap()), bytes);
    assert!(postcard::from_bytes::<T>(&bytes[..bytes.len() - 1]).is_err());
    Some(message)
}

fn is_request(input: &[u8]) -> bool {
    let execute = decode::<(RequestHeader, Execute<'_>)>(input).map(|(_, work)| work.parameters);
    let query_schema =
        decode::<(RequestHeader, QuerySchema<'_>)>(input).map(|(_, work)| work.parameters);
    execute
        .iter()
        .chain(&query_schema)
        .for_each(|values| assert_readable(values));
    execute.is_some()
        | query_schema.is_some()
        | decode::<(RequestHeader, cache::Batch)>(input).is_some()
        | decode::<(RequestHeader, jobs::Command)>(input).is_some()
        | decode::<Open>(input).is_some()
        | decode::<Signal>(input).is_some()
}

fn is_reply(input: &[u8]) -> bool {
    let reply = decode::<Reply>(input);
    match &reply {
        Some(Reply::Rows(batch)) => assert_readable(&batch.values),
        Some(Reply::Executed(executed)) => assert_readable(&executed.last_rows.values),
        _ => {}
    }
    if let Some((_, Ok(peeked))) = decode::<(Reply, Result<Vec<Values>>)>(input) {
        peeked.iter().for_each(assert_readable);
    }
    decode::<(Reply, Result<ExecuteResult>)>(input).is_some() | reply.is_some()
}

/// Each value has bytes of its own, so a copy is no larger than the message.
fn assert_readable(values: &Values) {
    assert!(Values::from_iter(values.iter()).size() <= values.size());
}

#[test]
fn a_value_outside_its_bytes_is_no_message() {
    let text_up_to = |end: u8| postcard::from_bytes::<Values>(&[1, 3, 0, end, 2, b'a', b'b']);
    assert_eq!(text_up_to(2).unwrap().get(0), Value::Text(b"ab"));
    assert!(text_up_to(3).is_err());
}
