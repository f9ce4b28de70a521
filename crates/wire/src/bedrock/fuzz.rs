//! What must hold whatever a client of Bedrock's protocol sends.

use dolerite_fuzzkit::{Check, however_cut, seeds};
use serde::de::IgnoredAny;

use super::input::{Body, Input};
use super::jobs;
use super::json;
use super::reply::Reply;
use super::request::Request;
use crate::jobs::Verb;

/// Small, so that inputs reach it.
const MAX_MESSAGE: usize = 2000;

pub const REQUESTS: Check = Check {
    holds: requests,
    seeds: || {
        seeds([
            "\u{feff}Query: SELECT 1\n FROM t;\nformat: json\n\nPing\r\n\r\n",
            "WriteCache\r\nname: a\\n\\u00e9\\ud83e\\udd80\r\nContent-Length: 3\r\n\r\nabcStatus\n\n",
            "WriteCache\nTransfer-Encoding: chunked\n\n2;x\r\nab\r\nA\n0123456789\n0\r\nT: 1\r\n\r\n",
            "CreateJob\nname: a/b\ndata: {\"a\":1}\nfirstRun: 2026-01-31 12:00:00\nrepeat: HOURLY\n\
             jobPriority: 500\nunique: true\nparentJobID: 7\nretryAfter: +1 MINUTE\n\n",
            "CreateJobs\njobs: [{\"name\":\"a\",\"data\":{},\"firstRun\":\"2026-01-31T01:00+02:00\"}]\n\n",
            "GetJobs\nname: a*\nnumResults: 5\n\nRequeueJobs\njobIDs: [1, \"2\"]\n\n",
            "RetryJob\njobID: 1\ndelay: 5\nnextRun: 2026-01-31\nignoreRepeat: true\n\n\
             UpdateJob\njobID: 1\ndata: x\nshouldClearRepeat: false\n\n",
        ])
    },
};

/// Reads may end anywhere, and a refusal is one reply whatever it quotes.
fn requests(input: &[u8]) -> bool {
    let (requests, error) = however_cut(input, |pieces| {
        let (requests, error) = read(pieces, MAX_MESSAGE);
        (requests, error.map(|reply| read_back(reply).line))
    });
    let refusals = requests.iter().filter_map(|request| {
        let refusal = jobs::read(Verb::named(request.verb())?, request, MAX_MESSAGE).err()?;
        Some(read_back(refusal))
    });
    refusals.count() == 0 && error.is_none()
}

fn read(pieces: &[&[u8]], limit: usize) -> (Vec<Request>, Option<Reply>) {
    let (mut input, mut pieces, mut requests) = (Input::default(), pieces.iter(), Vec::new());
    let mut receive = |input: &mut Input| {
        let piece = pieces.next().ok_or(None)?;
        input.buffer().feed(piece);
        Ok::<_, Option<Reply>>(())
    };
    let mut next = || {
        let mut request = loop {
            match input.head(limit)? {
                Some(request) => break request,
                None => receive(&mut input)?,
            }
        };
        let mut rest = Body::of(&request, limit)?;
        // This one kind of body ends where the read does.
        if matches!(rest, Body::Arrived) {
            return Err(None);
        }
        while !input.body(&mut rest, &mut request.body, limit)? {
            receive(&mut input)?;
        }
        assert!(request.body.len() <= limit);
        Ok(request)
    };
    loop {
        match next() {
            Ok(request) => requests.push(request),
            Err(error) => return (requests, error),
        }
    }
}

/// A reply has the form of a request.
fn read_back(reply: Reply) -> Request {
    let mut bytes = Vec::new();
    reply.write(None, &mut bytes);
    let (replies, error) = read(&[&bytes], usize::MAX);
    assert!(error.is_none(), "{}", bytes.escape_ascii());
    let [reply] = replies.try_into().unwrap();
    reply
}

pub const REPLIES: Check = Check {
    holds: replies,
    seeds: || {
        seeds([
            "a\r\n\r\n\t\\u0041 \"/\x01",
            "-12",
            "1.500000",
            "TRUE",
            r#"{"a":[1,null]}"#,
        ])
    },
};

/// Any value comes back from a header and from a body, and is JSON where that is due.
fn replies(value: &[u8]) -> bool {
    let enclosed = [b"<", value, b">"].concat();
    let reply = read_back(Reply::ok().header("name", enclosed.clone()).body(value));
    assert_eq!((reply.get("name"), &*reply.body), (Some(&*enclosed), value));
    let Ok(text) = str::from_utf8(value) else {
        return false;
    };
    let mut guessed = Vec::new();
    json::guess(&mut guessed, value);
    if guessed.starts_with(b"\"") {
        assert_eq!(serde_json::from_slice::<String>(&guessed).unwrap(), text);
    } else {
        serde_json::from_slice::<IgnoredAny>(&guessed).unwrap();
        assert!(guessed.eq_ignore_ascii_case(value));
    }
    true
}

#[test]
fn a_long_chunk_line_is_refused_even_if_it_arrives_whole() {
    let request = format!(
        "Ping\nTransfer-Encoding: chunked\n\n0;{}\n\n",
        "x".repeat(1023)
    );
    let (_, error) = read(&[request.as_bytes()], MAX_MESSAGE);
    assert_eq!(read_back(error.unwrap()).line, "400 Malformed request");
}
