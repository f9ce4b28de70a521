//! What must hold of forwarded requests and their replies, whatever the other node sends.

use dolerite_fuzzkit::Check;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Call;
use super::messages::{Message, Piece, Product, Reply, Request, Work};
use crate::cache::Batch;
use crate::{Scope, Statement, Value, Values};

pub const MESSAGES: Check = Check {
    holds: |input| message(input) | reply(input),
    seeds,
};

/// The value whose encoding is all zeros, which spares the seeds from knowing private fields.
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
    let execute = Work::Execute {
        statement: Statement::new("INSERT INTO t VALUES (?, ?, ?)"),
        parameters: values.clone(),
        scope: Scope::Alone,
    };
    let cache = Work::Call(Call::Cache(blank::<Batch>().into()));
    let requests = [execute, cache, Work::Call(Call::Jobs(blank()))].map(|work| {
        let handoff = Some(blank());
        Message::Request(Box::new(Request {
            work,
            handoff,
            ..blank::<Request>()
        }))
    });
    let messages = requests.into_iter();
    let replies = [
        Reply::Rows(Piece { width: 3, values }),
        Reply::Done(blank()),
    ];
    (messages.map(|it| encoded(&it)))
        .chain(replies.iter().map(encoded))
        .collect()
}

/// A message that is passed on stays the same, and its start is no message.
fn decode<T: Serialize + DeserializeOwned>(input: &[u8]) -> Option<T> {
    let message: T = postcard::from_bytes(input).ok()?;
    let bytes = encoded(&message);
    assert_eq!(encoded(&postcard::from_bytes::<T>(&bytes).unwrap()), bytes);
    assert!(postcard::from_bytes::<T>(&bytes[..bytes.len() - 1]).is_err());
    Some(message)
}

fn message(input: &[u8]) -> bool {
    let message = decode::<Message>(input);
    if let Some(Message::Request(request)) = &message
        && let Work::Execute { parameters, .. } | Work::Peek { parameters, .. } = &request.work
    {
        assert_readable(parameters);
    }
    message.is_some()
}

fn reply(input: &[u8]) -> bool {
    let reply = decode::<Reply>(input);
    match &reply {
        Some(Reply::Rows(piece)) => assert_readable(&piece.values),
        Some(Reply::Done(done)) => {
            assert_readable(&done.last_rows.values);
            if let Ok(Product::Peeked(rows)) = &done.outcome {
                rows.iter().for_each(assert_readable);
            }
        }
        _ => {}
    }
    reply.is_some()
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
