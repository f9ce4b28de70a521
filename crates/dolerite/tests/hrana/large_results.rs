//! Results that do not fit in one part of a reply.

use std::io::Read;

use serde_json::json;

use crate::client::{Stream, assert_mentions, execute, send_raw, step};
use crate::common::Server;

/// `count` rows of a number and 100 bytes. A negative count has no end.
fn rows(count: i32) -> String {
    format!(
        "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT {count})
         SELECT i, printf('%100d', i) FROM n"
    )
}

#[test]
fn execute_streams_past_the_message_limit() {
    let server = Server::with(&["--max-message", "64KiB"]);
    let results = Stream::new(&server).run_all(&[&rows(30_000), "SELECT 'next'"]);
    assert_eq!(results[0].split(", ").count(), 30_000);
    assert!(results[0].ends_with(" 30000"));
    assert_eq!(results[1], "next");
}

#[test]
fn an_error_after_rows_were_sent_is_still_an_error() {
    let server = Server::start();
    let late = rows(5000) + " WHERE abs(-9223372036854775807 - (i = 5000))";
    let mut stream = Stream::new(&server);
    assert_eq!(stream.run_all(&[&late, "SELECT 1"]), ["SQLITE_ERROR", "1"]);
    assert_eq!(
        stream.batch(json!([step(&late), step("SELECT 1")])),
        ["SQLITE_ERROR", "1"]
    );
    let last = stream.cursor(json!([step(&late)])).last().unwrap();
    assert_mentions(&last["error"], "integer overflow");
}

#[test]
fn only_a_single_step_of_a_batch_is_limited() {
    let server = Server::with(&["--max-message", "1MiB"]);
    let mut steps = vec![step(&rows(5000)); 3];
    steps.insert(1, step(&rows(-1)));
    let outcomes = Stream::new(&server).batch(steps.into());
    assert_eq!(outcomes[1], "RESPONSE_TOO_LARGE");
    assert_eq!(outcomes[3].split(", ").count(), 5000);
}

#[test]
fn a_cursor_without_end_can_be_read_and_dropped() {
    let server = Server::with(&["--max-message", "1MiB"]);
    let mut stream = Stream::new(&server);
    stream.set_up("CREATE TEMP TABLE mine AS SELECT 'kept'");
    let last = stream
        .cursor(json!([step(&rows(-1))]))
        .nth(300_000)
        .unwrap();
    assert_eq!(last["row"][0]["value"], "300000");
    assert_eq!(stream.run("SELECT * FROM mine"), "kept");
}

#[test]
fn the_next_request_need_not_wait_for_a_cursor_to_be_read() {
    let server = Server::start();
    let mut stream = Stream::new(&server);
    let unread = stream.cursor(json!([step(&rows(200_000))]));
    assert_eq!(stream.run("SELECT 1"), "1");
    assert_eq!(unread.filter(|line| line["type"] == "row").count(), 200_000);

    let unread = stream.cursor(json!([step(&rows(-1))]));
    assert_eq!(stream.run("SELECT 1"), "1");
    assert_mentions(&unread.last().unwrap()["error"], "--max-message");
}

#[test]
fn a_writer_that_stops_reading_is_timed_out() {
    let server = Server::with(&["--idle-writer-timeout", "300ms"]);
    let mut stream = Stream::new(&server);
    stream.set_up("CREATE TABLE t(x)");
    let steps = [
        step("BEGIN IMMEDIATE"),
        step(&rows(-1)),
        step("INSERT INTO t VALUES ('a')"),
        step("INSERT INTO t VALUES ('b')"),
    ];
    let unread = stream.cursor(json!(steps));
    let mut other = Stream::new(&server);
    assert_eq!(other.run("INSERT INTO t VALUES ('kept')"), "");
    let codes = unread.filter_map(|line| line["error"]["code"].as_str().map(str::to_owned));
    assert_eq!(codes.collect::<Vec<_>>(), ["TRANSACTION_TIMEOUT"; 3]);
    assert_eq!(other.run("SELECT x FROM t"), "kept");
}

#[test]
fn a_client_that_stops_reading_is_disconnected() {
    let server = Server::with(&["--http-timeout", "300ms"]);
    let mut other = Stream::new(&server);
    other.set_up("CREATE TABLE t(x)");
    let body = json!({"requests": [execute("BEGIN IMMEDIATE"), execute(&rows(-1))]}).to_string();
    let head = format!(
        "POST /v2/pipeline HTTP/1.1\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    let mut socket = send_raw(&server, &(head + &body));
    socket.read_exact(&mut [0; 100]).unwrap();
    assert_eq!(
        other.run_all(&["SET lock_timeout = 5000", "INSERT INTO t VALUES (1)"]),
        ["", ""]
    );
    let rest = std::io::read_to_string(socket).unwrap();
    assert!(
        !rest.ends_with("\r\n0\r\n\r\n"),
        "a broken reply must not look complete"
    );
}
