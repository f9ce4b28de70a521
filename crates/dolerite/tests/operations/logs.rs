//! The log's forms and levels, slow statements and failed logins.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::accounts::{ADMIN_PASSWORD, Login, admin, get, refusal};
use crate::common::metrics::Metrics;
use crate::common::{Server, failure, rows};
use crate::redis::Redis;
use crate::{ENDLESS, bedrock};

fn logging(flags: &[&str]) -> (Server, PathBuf) {
    let mut server = Server::start();
    let log = server.divert_log();
    server.restart_with(flags);
    (server, log)
}

fn text(log: &Path) -> String {
    std::fs::read_to_string(log).unwrap()
}

/// Every line must be JSON.
fn events(log: &Path, message: &str) -> Vec<Value> {
    let parse = |line: &str| serde_json::from_str::<Value>(line).expect(line);
    let all = Vec::from_iter(text(log).lines().map(parse));
    (all.into_iter().filter(|event| event["message"] == message)).collect()
}

#[test]
fn only_slow_statements_are_logged_with_who_sent_them() {
    let (server, log) = logging(&["--log-format", "json", "--slow-statement", "1s"]);
    let mut client = server.connect();
    rows(&mut client, "SET statement_timeout = '1100ms'");
    failure(&mut client, ENDLESS);
    let slow = events(&log, "slow statement");
    let [event] = &slow[..] else {
        panic!("{slow:?}")
    };
    let fields = [
        "level",
        "kind",
        "user",
        "database",
        "protocol",
        "error",
        "statement",
    ];
    let shape = ENDLESS.replace('1', "?");
    assert_eq!(
        json!(fields.map(|field| &event[field])),
        json!([
            "WARN",
            "select",
            "tester",
            "app",
            "postgres",
            "statement_timeout",
            shape
        ])
    );
    assert!(event["duration_ms"].as_f64() >= Some(1100.0), "{event}");
    assert!(event["client"].as_str().unwrap().starts_with("127.0.0.1:"));
    assert_eq!(server.metrics().sum("slow_statements_total"), 1.0);
}

#[test]
fn no_value_reaches_the_log_in_either_form() {
    for format in ["text", "json"] {
        let flags = [
            "--slow-statement=0s",
            "--log-level=debug",
            "--log-format",
            format,
        ];
        let (server, log) = logging(&flags);
        let mut client = server.connect();
        rows(
            &mut client,
            "CREATE TABLE t(a TEXT UNIQUE, \"b\nERROR forged\")",
        );
        let insert = "INSERT INTO t(a) VALUES (?1)";
        client.execute(insert, &[&"secret one"]).unwrap();
        rows(
            &mut client,
            "INSERT INTO t VALUES ('secret two', 987654321) -- secret three",
        );
        rows(
            &mut client,
            "SELECT x'987654321a', [b\nERROR forged] FROM t",
        );
        failure(&mut client, "SELECT \"secret four\" FROM t");
        rows(
            &mut client,
            "SELECT DISTINCT ON (a) 'secret seven' || 987654321::text FROM t",
        );
        failure(&mut client, "SELECT json_extract('{}', 'secret five')");
        Redis::new(&server).run(["SET secret secret"]);
        rows(
            &mut client,
            "CREATE USER ann PASSWORD 'secret six' SUPERUSER",
        );

        let text = text(&log);
        assert!(
            text.contains(insert) && text.contains("INSERT INTO t VALUES (?, ?)"),
            "{text}"
        );
        assert!(
            text.contains("json_extract(?, ?)") && text.contains("CREATE USER"),
            "{text}"
        );
        assert!(
            !text.contains("secret") && !text.contains("987654321"),
            "{text}"
        );
        assert!(
            text.contains("forged") && !text.contains("\nERROR"),
            "{text}"
        );
    }
}

#[test]
fn a_level_leaves_out_what_is_less_important() {
    for (flags, is_logged) in [
        (["--slow-statement=0s", "--log-level=warn"], true),
        (["--slow-statement=0s", "--log-level=error"], false),
        (["--slow-statement=off", "--log-level=debug"], false),
    ] {
        let (server, log) = logging(&flags);
        rows(&mut server.connect(), "SELECT 1");
        assert_eq!(
            text(&log).contains("slow statement"),
            is_logged,
            "{flags:?}"
        );
    }
}

#[test]
fn failed_logins_are_all_counted_and_the_first_few_logged() {
    let (server, log) = logging(&["--log-format=json", "--admin-password", ADMIN_PASSWORD]);
    let url = format!("http://{}/metrics", server.http);
    admin(&server, "app");
    let mut redis = Redis::new(&server);
    // Neither of these tries to log in.
    redis.fails("GET a", "NOAUTH", "");
    get(&url, Login::Nobody);

    refusal(&server, "admin", "guess", "app");
    get(&url, Login::Basic("mistyped-guess:guess"));
    redis.fails("AUTH guess", "WRONGPASS", "");
    bedrock::Client::new(&server).call("Status", &[("Authorization", "Bearer guess")]);
    let who = |event: &Value| json!([event["protocol"], event["user"]]);
    assert_eq!(
        json!(Vec::from_iter(events(&log, "login failed").iter().map(who))),
        json!([
            ["postgres", "admin"],
            ["http", null],
            ["redis", null],
            ["bedrock", null]
        ])
    );

    for _ in 0..60 {
        get(&url, Login::Token("guess"));
    }
    let lines = events(&log, "login failed").len();
    assert!(
        (10..64).contains(&lines) && !text(&log).contains("guess"),
        "{lines}"
    );
    let reply = get(&url, Login::Basic(&format!("admin:{ADMIN_PASSWORD}")));
    let metrics = Metrics::parse(reply.trim_end_matches(" 200"));
    assert_eq!(metrics.sum("failed_logins_total"), 64.0);
}

#[test]
fn a_recovery_and_a_stop_say_what_they_did() {
    let (mut server, log) = logging(&["--log-format=json"]);
    let mut client = server.connect();
    rows(&mut client, "CREATE TABLE t(a)");
    assert!(server.stop().success());
    assert!(events(&log, "stopped")[0]["duration_ms"].is_u64());

    server.divert_log();
    server.restart();
    assert_eq!(events(&log, "recovered from the log").len(), 0);
    let mut client = server.connect();
    for _ in 0..3 {
        rows(&mut client, "INSERT INTO t VALUES (1)");
    }
    server.restart();
    let recovery = events(&log, "recovered from the log").remove(0);
    let fields = ["shard", "replayed_entries", "databases"].map(|field| &recovery[field]);
    assert_eq!(json!(fields), json!([0, 3, 1]));
    assert!(recovery["duration_ms"].is_u64());
}
