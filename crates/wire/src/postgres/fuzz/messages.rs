//! Framing, and the messages that come before a login.

use dolerite_fuzzkit::{Check, however_cut, seeds};

use crate::postgres::input::{Body, Input};
use crate::postgres::scram::Opening;
use crate::postgres::startup::parse_startup;

const MAX_MESSAGE: usize = 1 << 30;

pub const MESSAGES: Check = Check {
    holds: messages,
    seeds: || {
        let batch = [
            message(b'P', b"\0SELECT $1\0\0\x01\0\0\0\x14"),
            message(b'B', b"\0\0\0\0\0\x01\0\0\0\x017\0\0"),
            message(b'E', b"\0\0\0\0\0"),
            message(b'S', b""),
        ];
        let long = [message(b'd', &[b'x'; 1500]), message(b'c', b"")];
        vec![batch.concat(), long.concat(), message(b'Q', b"END\0")]
    },
};

fn message(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

/// The messages are the input's own bytes, and the first that is missing is unfinished or refused.
fn messages(bytes: &[u8]) -> bool {
    let (taken, error) = however_cut(bytes, read);
    let rest = bytes.strip_prefix(&taken[..]).unwrap();
    if let (None, [_, a, b, c, d, ..]) = (&error, rest) {
        assert!(u32::from_be_bytes([*a, *b, *c, *d]) as usize >= rest.len());
    }
    rest.is_empty()
}

fn read(pieces: &[&[u8]]) -> (Vec<u8>, Option<String>) {
    let (mut input, mut taken) = (Input::new(MAX_MESSAGE), Vec::new());
    for piece in pieces {
        input.buffer().feed(piece);
        loop {
            let frame = match input.peek() {
                Ok(Some(frame)) => frame,
                Ok(None) => break,
                Err(error) => return (taken, Some(error.0.message)),
            };
            let seen_ahead = input.ahead().next().unwrap();
            assert_eq!(input.body(seen_ahead).0, input.body(frame).0);
            input.take(frame);
            taken.extend(message(frame.tag, input.body(frame).0));
        }
    }
    (taken, None)
}

pub const LOGINS: Check = Check {
    holds: |bytes| startup(bytes) | scram(bytes),
    seeds: || {
        seeds([
            "user\0ann\0database\0app\0application_name\0psql\0_pq_.more\0on\0\0",
            "user\0é\0options\0-c statement_timeout=5s --search-path=a\\ b -cx=y\0\0",
            "SCRAM-SHA-256\0\0\0\0\x0bn,,n=,r=abc",
            "SCRAM-SHA-256-PLUS\0\0\0\0\x21p=tls-server-end-point,,n=a,r=abc",
        ])
    },
};

/// Settings that are written as `options` come back as they were.
fn startup(bytes: &[u8]) -> bool {
    let Ok(request) = parse_startup(0, Body(bytes)) else {
        return false;
    };
    let mut settings = request.settings;
    settings.retain(|(name, _)| !name.contains(['-', '=']));
    let escaped = |text: &str| String::from_iter(text.chars().flat_map(|one| ['\\', one]));
    let option =
        |(name, value): &(String, String)| format!("-c {}={} ", escaped(name), escaped(value));
    let options: String = settings.iter().map(option).collect();
    let (user, database) = (request.user, request.database);
    let packet = format!("user\0{user}\0database\0{database}\0options\0{options}\0\0");
    let again = parse_startup(0, Body(packet.as_bytes())).unwrap();
    assert_eq!((again.user, again.database), (user, database));
    assert_eq!(again.settings, settings);
    true
}

/// The nonce is repeated in a reply, where it must stay one attribute.
fn scram(bytes: &[u8]) -> bool {
    let openings = [None, Some(&b"binding"[..])].map(|tls| Opening::parse(Body(bytes), tls).ok());
    for opening in openings.iter().flatten() {
        assert!(!opening.nonce.contains(','));
    }
    openings.iter().any(Option::is_some)
}
