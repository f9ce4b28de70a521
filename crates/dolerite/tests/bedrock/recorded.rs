//! Replays what a real Bedrock was asked. `recorded.txt` explains its own form.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use regex_lite::{Captures, Regex};

use crate::client::{Client, Reply};
use crate::common::Server;

/// Headers that vary from run to run, or that Bedrock does not have.
const UNRECORDED: [&str; 6] = [
    "nodeName",
    "peekTime",
    "processTime",
    "totalTime",
    "leaseToken",
    "errorDetail",
];
const TIME: &str = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d";

#[derive(Default)]
struct Ids(HashMap<String, String>);

impl Ids {
    /// Undoes the escapes, and fills in repetitions and the ids that are known.
    fn expand(&self, text: &str) -> String {
        let marks = Regex::new(r"\\(.)|«(\w)(?:×(\d+))?»").unwrap();
        let replace = |mark: &Captures<'_>| match (mark.get(1).map(|one| one.as_str()), mark.get(3))
        {
            (Some("r"), _) => "\r".to_owned(),
            (Some("n"), _) => "\n".to_owned(),
            (Some("0"), _) => "\0".to_owned(),
            (Some(other), _) => other.to_owned(),
            (None, Some(count)) => mark[2].repeat(count.as_str().parse().unwrap()),
            (None, None) => self
                .0
                .get(&mark[2])
                .map_or(&mark[0], String::as_str)
                .to_owned(),
        };
        marks.replace_all(text, replace).into_owned()
    }

    fn matches(&mut self, expected: &str, body: &str) -> bool {
        let expected = self.expand(expected);
        let part = |(index, part): (usize, &str)| match (index % 2, part) {
            (0, text) => regex_lite::escape(text),
            (_, "time") => TIME.to_owned(),
            (_, "time.ms") => format!(r"{TIME}\.\d{{3}}"),
            (_, "number") => r"\d+".to_owned(),
            (_, "any") => ".*".to_owned(),
            (_, letter) => format!(r"(?<{letter}>[1-9]\d*)"),
        };
        let pattern: String = expected.split(['«', '»']).enumerate().map(part).collect();
        let pattern = Regex::new(&format!("^{pattern}$")).unwrap();
        let Some(found) = pattern.captures(body) else {
            return false;
        };
        let letters = pattern.capture_names().flatten();
        (self.0).extend(letters.map(|letter| (letter.to_owned(), found[letter].to_owned())));
        true
    }
}

fn head(reply: &Reply) -> String {
    let is_recorded = |name: &str| {
        // Bedrock does not say which constraint failed.
        !UNRECORDED.contains(&name) && (name != "error" || !reply.status.starts_with("400"))
    };
    let headers = reply.headers.iter().filter(|(name, _)| is_recorded(name));
    let headers = headers.map(|(name, value)| match name.as_str() {
        "commitCount" if value.parse::<u64>().is_ok() => format!(" | {name}"),
        _ => format!(" | {name}: {value}"),
    });
    reply.status.clone() + &headers.collect::<String>()
}

#[test]
fn every_recorded_exchange_is_answered_alike() {
    let server = Server::with(&["--cache-max", "1KiB", "--cache-database", "app"]);
    let (mut ids, mut client) = (Ids::default(), Client::new(&server));
    let (mut sent_at, mut replies, mut differences) = (Instant::now(), 0, Vec::new());
    let mut lines = include_str!("recorded.txt").lines().zip(1..).peekable();
    while let Some((line, number)) = lines.next() {
        let milliseconds = |text: &str| Duration::from_millis(text.parse().unwrap());
        match line.split_once(' ') {
            _ if line.starts_with('[') => ids = Ids::default(),
            _ if line.is_empty() || line.starts_with('#') => {}
            Some((">", request)) => {
                (client, sent_at) = (Client::new(&server), Instant::now());
                client.send(ids.expand(request));
            }
            Some(("<", expected)) => {
                let reply = client.receive();
                let body = lines.next_if(|(line, _)| line.starts_with("= "));
                let body = body.map_or("", |(line, _)| &line[2..]);
                if head(&reply) != expected || !ids.matches(body, reply.text()) {
                    differences.push(format!(
                        "line {number}: {} {:?}",
                        head(&reply),
                        reply.text()
                    ));
                }
                replies += 1;
            }
            Some(("~", "closed")) => assert!(client.is_closed(), "line {number}"),
            Some(("~", event)) => match event.split_once(' ').unwrap() {
                ("sleep", time) => std::thread::sleep(milliseconds(time)),
                (_, time) => assert!(sent_at.elapsed() >= milliseconds(time), "line {number}"),
            },
            _ => panic!("line {number} has no meaning"),
        }
    }
    assert!(differences.is_empty() && replies > 150, "{differences:#?}");
}
