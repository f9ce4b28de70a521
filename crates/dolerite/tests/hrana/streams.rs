//! Batons, session state and transactions.

use std::thread::{self, sleep};
use std::time::Duration;

use serde_json::{Value, json};

use crate::client::{Stream, brief, execute};
use crate::common::Server;

const EXPIRED: &str = "400 STREAM_EXPIRED";

fn with_table(flags: &[&str]) -> (Server, Stream, Stream) {
    let server = Server::with(flags);
    let (mut a, b) = (Stream::new(&server), Stream::new(&server));
    a.set_up("CREATE TABLE t(id INTEGER PRIMARY KEY, parent REFERENCES t)");
    (server, a, b)
}

#[test]
fn a_baton_works_once_and_only_where_it_was_given() {
    let (_server, mut a, mut b) = with_table(&[]);
    a.set_up("CREATE DATABASE other");
    let baton = a.baton.as_str().unwrap().to_owned();
    let (serial, _) = baton.split_once('-').unwrap();
    for forged in [format!("{serial}-0"), String::new(), "é-é".to_owned()] {
        b.baton = forged.into();
        assert_eq!(b.refusal(), EXPIRED);
    }
    (b.baton, b.prefix) = (a.baton.clone(), "/db/other".to_owned());
    assert_eq!(b.refusal(), EXPIRED);
    assert_eq!(a.run("SELECT 1"), "1");
    b.prefix.clear();
    assert_eq!(b.refusal(), EXPIRED);
}

#[test]
fn each_stream_has_its_own_state() {
    let (server, mut a, mut b) = with_table(&[]);
    a.set_up("INSERT INTO t(id) VALUES (40); CREATE TEMP TABLE mine(x)");
    b.set_up("PRAGMA foreign_keys = OFF; INSERT INTO t(id) VALUES (90)");
    let ids = [&mut a, &mut b, &mut Stream::new(&server)]
        .map(|one| one.run("SELECT last_insert_rowid()"));
    assert_eq!(ids, ["40", "90", "0"]);
    let probes = [
        "INSERT INTO t VALUES (NULL, 7)",
        "SELECT count(*) FROM mine",
    ];
    assert_eq!(a.run_all(&probes), ["SQLITE_CONSTRAINT", "0"]);
    assert_eq!(b.run_all(&probes), ["", "SQLITE_ERROR"]);
}

#[test]
fn an_error_does_to_a_transaction_what_it_does_in_sqlite() {
    let (_server, mut a, mut b) = with_table(&[]);
    let insert = "INSERT INTO t(id) VALUES (1)";
    assert_eq!(
        a.run_all(&["BEGIN", insert, insert, "COMMIT"]),
        ["", "", "SQLITE_CONSTRAINT", ""]
    );
    a.run_all(&[
        "BEGIN",
        "INSERT INTO t(id) VALUES (2)",
        "INSERT OR ROLLBACK INTO t(id) VALUES (1)",
    ]);
    assert_eq!(
        a.one(json!({"type": "get_autocommit"}))["response"]["is_autocommit"],
        true
    );
    assert_eq!(b.run("SELECT id FROM t"), "1");
    assert_eq!(
        b.run_all(&["BEGIN TRANSACTION READONLY", "DELETE FROM t"]),
        ["", "SQLITE_READONLY"]
    );
}

#[test]
fn closing_rolls_back() {
    let (_server, mut a, mut b) = with_table(&[]);
    a.set_up("BEGIN IMMEDIATE; INSERT INTO t(id) VALUES (1)");
    let results = a.send(json!([{"type": "close"}, execute("COMMIT")]));
    assert_eq!(
        (brief(&results[1]), &a.baton),
        ("PROTOCOL_ERROR".to_owned(), &Value::Null)
    );
    assert_eq!(
        b.run_all(&["INSERT INTO t(id) VALUES (2)", "SELECT id FROM t"]),
        ["", "2"]
    );
}

#[test]
fn a_silent_writer_is_timed_out_and_never_continues_in_autocommit() {
    for ending in ["COMMIT", "ROLLBACK"] {
        let (_server, mut a, mut b) = with_table(&["--idle-writer-timeout", "300ms"]);
        a.run_all(&["BEGIN IMMEDIATE", "INSERT INTO t(id) VALUES (1)"]);
        assert_eq!(b.run("INSERT INTO t(id) VALUES (2)"), "");

        let later = [
            "INSERT INTO t(id) VALUES (3)",
            "INSERT INTO t(id) VALUES (4)",
        ];
        assert_eq!(a.run_all(&later), ["TRANSACTION_TIMEOUT"; 2]);
        assert_eq!(
            a.one(json!({"type": "get_autocommit"}))["response"]["is_autocommit"],
            false
        );
        assert_eq!(
            a.run(ending),
            if ending == "COMMIT" {
                "TRANSACTION_TIMEOUT"
            } else {
                ""
            }
        );
        assert_eq!(a.run("SELECT id FROM t"), "2");
    }
}

#[test]
fn a_stale_snapshot_is_told_to_retry() {
    let (_server, mut a, mut b) = with_table(&[]);
    a.run_all(&["BEGIN", "SELECT count(*) FROM t"]);
    b.run("INSERT INTO t(id) VALUES (1)");
    let error = &a.one(execute("INSERT INTO t(id) VALUES (2)"))["error"];
    assert_eq!(
        (&error["code"], &error["advice"]),
        (&json!("SQLITE_BUSY_SNAPSHOT"), &json!("retry"))
    );
}

#[test]
fn a_concurrent_transaction_conflicts_only_over_what_it_was_told() {
    let (server, mut a, mut b) = with_table(&[]);
    let begun = a.run_all(&["BEGIN CONCURRENT", "INSERT INTO t(id) VALUES (10)"]);
    assert_eq!(begun, ["", ""]);
    assert_eq!(b.run("INSERT INTO t(id) VALUES (5)"), "");
    assert_eq!(a.run("COMMIT"), "");

    // Every result carries the last row id, so this one has been seen.
    a.run_all(&["BEGIN CONCURRENT", "INSERT INTO t(id) VALUES (NULL)"]);
    assert_eq!(b.run("INSERT INTO t(id) VALUES (NULL)"), "");
    let error = &a.one(execute("COMMIT"))["error"];
    assert_eq!(error["code"], "SQLITE_BUSY_SNAPSHOT");
    assert_eq!(a.run("SELECT group_concat(id) FROM t"), "5,10,11");

    let request = "GET /v1/status HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n";
    let reply = crate::client::raw(&server, request);
    let (_, body) = reply.split_once("\r\n\r\n").unwrap();
    let status: serde_json::Value = serde_json::from_str(body).unwrap();
    let expected = json!({"page_check_commits": 0, "replayed_commits": 1, "conflicts": 1});
    assert_eq!(status["transactions"], expected);
}

#[test]
fn writers_queue_and_their_commits_survive_a_kill() {
    let (mut server, mut a, _) = with_table(&[]);
    a.set_up("CREATE TABLE counter(n); INSERT INTO counter VALUES (0)");
    thread::scope(|scope| {
        for mut stream in (0..32).map(|_| Stream::new(&server)) {
            scope.spawn(move || {
                for _ in 0..5 {
                    assert_eq!(stream.run("BEGIN IMMEDIATE"), "");
                    let n: u32 = stream.run("SELECT n FROM counter").parse().unwrap();
                    let update = format!("UPDATE counter SET n = {}", n + 1);
                    assert_eq!(stream.run_all(&[&update, "COMMIT"]), ["", ""]);
                }
            });
        }
    });
    server.restart();
    assert_eq!(Stream::new(&server).run("SELECT n FROM counter"), "160");
}

#[test]
fn only_its_own_timeout_ends_an_idle_stream() {
    let short = [
        "--idle-writer-timeout",
        "100ms",
        "--max-transaction-age",
        "100ms",
    ];
    let (_server, mut kept, _) = with_table(&short);
    let (_other, mut ended, _) = with_table(&["--idle-stream-timeout", "100ms"]);
    sleep(Duration::from_millis(400));
    assert_eq!(kept.run("SELECT 1"), "1");
    assert_eq!(ended.refusal(), EXPIRED);
}

#[test]
fn streams_that_are_never_closed_make_room_for_others() {
    let (server, mut in_transaction, mut elsewhere) = with_table(&["--max-streams", "5"]);
    in_transaction.set_up("CREATE DATABASE other; BEGIN");
    elsewhere.prefix = "/db/other".to_owned();
    elsewhere.run("SELECT 1");
    let mut leaked: Vec<_> = (0..20).map(|_| Stream::new(&server)).collect();
    leaked
        .iter_mut()
        .for_each(|one| assert_eq!(one.run("SELECT 1"), "1"));

    assert_eq!(leaked[16].refusal(), EXPIRED);
    assert_eq!(leaked[17].run("SELECT 1"), "1");
    assert_eq!(elsewhere.run("SELECT 1"), "1");
    assert_eq!(in_transaction.run("COMMIT"), "");
}

#[test]
fn parked_streams_end_when_the_server_stops() {
    let (mut server, mut a, mut b) = with_table(&[]);
    a.set_up("BEGIN IMMEDIATE; INSERT INTO t(id) VALUES (1)");
    b.run("SELECT 1");
    let started = std::time::Instant::now();
    assert!(server.stop().success());
    assert!(
        started.elapsed() < Duration::from_secs(5),
        "it waited out the grace period"
    );
    server.restart();
    let mut again = Stream::new(&server);
    assert_eq!(again.run("SELECT count(*) FROM t"), "0");
    again.baton = a.baton;
    assert_eq!(again.refusal(), EXPIRED);
}
