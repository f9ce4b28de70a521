//! Past each limit there is a refusal that names it, and other clients are served. The limits on time are
//! with [`crate::writers`].

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use postgres::{Client, NoTls};

use crate::byte_client::ByteClient;
use crate::common::{BINARY, Server, failure, rows};
use crate::raw::Raw;
use crate::support::*;

pub fn start(flags: &[&str]) -> (Server, Client) {
    let server = Server::with(flags);
    server.memory_cap.set_mib(256);
    let mut client = server.connect();
    run(
        &mut client,
        "CREATE TABLE t(x); INSERT INTO t VALUES ('kept')",
    );
    (server, client)
}

/// The client can read and write, and finds that nothing has changed.
#[track_caller]
pub fn is_served(client: &mut Client) {
    let script = "UPDATE t SET x = x; SELECT x FROM t; PRAGMA integrity_check";
    assert_eq!(rows(client, script), ["kept", "ok"]);
}

#[test]
fn every_limit_is_in_the_manual() {
    let manual = include_str!("../../../../docs/limits.md");
    let help = Command::new(BINARY).args(["serve", "-h"]).output().unwrap();
    let help = String::from_utf8(help.stdout).unwrap();
    let section = help.split_once("Limits:\n").unwrap().1.lines();
    let section = section.take_while(|line| !line.ends_with(':') || line.starts_with(' '));
    let first_words = section.filter_map(|line| line.split_whitespace().next());
    let flags: Vec<_> = first_words.filter(|word| word.starts_with("--")).collect();
    assert!(flags.contains(&"--max-message"), "{help}");
    for flag in flags {
        assert!(manual.contains(&format!("| `{flag}` |")), "{flag}");
    }
}

#[test]
fn connections() {
    let (server, mut client) = start(&["--max-connections=2"]);
    let second = server.connect();
    let connect = || Client::connect(&server.url("app"), NoTls);
    let error = connect().err().unwrap();
    let error = error.as_db_error().unwrap();
    assert_eq!(error.code().code(), "53300");
    assert!(error.message().contains("--max-connections"), "{error:?}");
    assert!(http_get(&server, "/health").starts_with("HTTP/1.1 503"));
    is_served(&mut client);

    drop(second);
    eventually("the place is free", || connect().is_ok());
}

#[test]
fn time_to_log_in() {
    let (server, mut client) = start(&["--login-timeout=1s"]);
    let mut streams = [server.pg, server.http].map(|address| TcpStream::connect(address).unwrap());
    streams[0].write_all(&[0, 0]).unwrap();
    streams[1].write_all(b"GET /hea").unwrap();
    for mut stream in streams {
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.read_to_end(&mut Vec::new()).unwrap();
    }
    is_served(&mut client);
}

#[test]
fn size_of_a_message() {
    let (server, mut other) = start(&["--max-message=64KiB"]);
    let mut client = Raw::connect(&server);
    client
        .query(&format!("SELECT '{}'", "x".repeat(65_000)))
        .succeeds();
    // The length alone is enough.
    client.write(b"Q\0\x01\x01\0");
    client.reply().fails("54000", "--max-message");
    assert_eq!(client.next_message(), None);
    is_served(&mut other);
}

#[test]
fn prepared_statements() {
    for (flag, value, padding) in [
        ("--max-prepared", "5", 0),
        ("--max-prepared-size", "1MiB", 50_000),
    ] {
        let (server, mut client) = start(&[flag, value]);
        let sql = format!("SELECT length('{}') AS n", "x".repeat(padding));
        let mut kept = Vec::new();
        let error = (0..25).find_map(|_| client.prepare(&sql).map(|one| kept.push(one)).err());
        let error = error.unwrap();
        let error = error.as_db_error().unwrap();
        assert_eq!(error.code().code(), "54000");
        assert!(error.message().contains(&format!("({flag})")), "{error:?}");
        server.connect().prepare(&sql).unwrap();

        kept.clear();
        client.query_one(&sql, &[]).unwrap();
    }
}

#[test]
fn memory_of_a_statement() {
    let (server, mut client) = start(&["--max-statement-memory=16MiB"]);
    let (endless, before) = (series(1 << 40), memory_mib(&server, "VmHWM"));
    let doubling = "WITH RECURSIVE s(x) AS (VALUES ('x') UNION ALL SELECT x || x FROM s)";
    for bomb in [
        "SELECT zeroblob(900000000)".to_owned(),
        "SELECT hex(zeroblob(400000000))".to_owned(),
        "SELECT randomblob(900000000)".to_owned(),
        "SELECT printf('%.*c', 900000000, 'x')".to_owned(),
        format!("SELECT {}", ["zeroblob(4000000)"; 200].join(", ")),
        format!("SELECT group_concat(hex(zeroblob(500))) FROM {endless}"),
        format!("SELECT json_group_array(hex(zeroblob(500))) FROM {endless}"),
        format!("{doubling} SELECT max(length(x)) FROM s"),
        "INSERT INTO t VALUES (1) RETURNING zeroblob(900000000)".to_owned(),
        "INSERT INTO t VALUES (1); UPDATE t SET x = randomblob(900000000)".to_owned(),
        format!("ATTACH ':memory:' AS m; CREATE TABLE m.t AS SELECT zeroblob(999) FROM {endless}"),
    ] {
        assert_eq!(
            fails(&mut client, &bomb, "53200", "--max-statement-memory"),
            ""
        );
        is_served(&mut client);
        is_served(&mut server.connect());
    }
    let grown = memory_mib(&server, "VmHWM") - before;
    assert!(grown < 200, "{grown} MiB");
    fails(
        &mut client,
        "SELECT zeroblob(1000000001)",
        "54000",
        "too big",
    );
}

#[test]
fn memory_of_results_that_are_left_unread() {
    let (server, mut other) = start(&["--max-statement-memory=16MiB"]);
    let mut client = Raw::connect(&server);
    client.query("BEGIN").succeeds();
    client.message(
        b'P',
        b"s\0INSERT INTO t VALUES (1), (2) RETURNING zeroblob(400000)\0\0\0",
    );
    let refusal = (0..100).find_map(|portal| {
        client.message(b'B', format!("{portal}\0s\0\0\0\0\0\0\0").as_bytes());
        client.message(b'E', format!("{portal}\0\0\0\0\x01").as_bytes());
        client.message(b'S', b"");
        Some(client.reply()).filter(|reply| reply.error.is_some())
    });
    refusal.unwrap().fails("53200", "--max-statement-memory");
    is_served(&mut other);
}

#[test]
fn size_of_a_temporary_file() {
    let (server, mut client) = start(&["--max-temp-size=2MiB"]);
    let blobs = |count| format!("SELECT randomblob(1000) AS b FROM {}", series(count));
    let endless = blobs(1 << 40);
    for sql in [
        format!("{endless} ORDER BY b"),
        format!("SELECT count(DISTINCT b) FROM ({endless})"),
        format!(
            "INSERT INTO t SELECT i FROM {} RETURNING zeroblob(1000)",
            series(2500)
        ),
        format!("CREATE TEMP TABLE own AS {endless}"),
    ] {
        fails(&mut client, &sql, "54000", "--max-temp-size");
        is_served(&mut client);
        is_served(&mut server.connect());
    }
    run(
        &mut client,
        "CREATE TEMP TABLE own(x); INSERT INTO own VALUES (1)",
    );
    run(
        &mut client,
        &format!("CREATE TABLE large AS {}", blobs(8000)),
    );
    fails(
        &mut client,
        "UPDATE large SET b = randomblob(1000)",
        "54000",
        "--max-temp-size",
    );
    run(&mut client, "VACUUM");
    is_served(&mut client);
}

#[test]
fn a_sort_that_is_larger_than_memory_goes_to_disk() {
    let (server, mut client) = start(&[]);
    server.memory_cap.set_mib(96);
    // A setting that would keep it in memory.
    run(&mut client, "PRAGMA temp_store = MEMORY");
    let sort = format!(
        "SELECT i, zeroblob(4000) AS b FROM {} ORDER BY -i LIMIT -1 OFFSET 49999",
        series(50_000)
    );
    assert_eq!(one(&mut client, &format!("SELECT i FROM ({sort})")), "1");
    is_served(&mut client);
}

#[test]
fn fixed_limits_of_requests() {
    let (server, mut client) = start(&[]);
    let head =
        |headers: String| format!("GET /health HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n");
    let take = |names: &str| format!("GetJob\nname: {names}\n\n");
    for (address, request, refusal) in [
        (server.http, head("A: b\r\n".repeat(100)), " 431 "),
        (
            server.http,
            head(format!("A: {}\r\n", "b".repeat(300 << 10))),
            " 431 ",
        ),
        (server.pg, "\0\0\x27\x11".to_owned(), "08P01"),
        (
            server.redis,
            "*1048577\r\n".to_owned(),
            "invalid multibulk length",
        ),
        (
            server.bedrock,
            take(&"a,".repeat(6376)),
            "402 Malformed name",
        ),
        (
            server.bedrock,
            format!("CreateJob\nname: {}\n\n", "a".repeat(256)),
            "402 Malformed name",
        ),
    ] {
        let reply = ByteClient::open(address).send(request.as_bytes()).receive();
        assert!(reply.contains(refusal), "{:.40}: {reply}", request);
    }
    let setting = format!("SET application_name = '{}'", "x".repeat(1025));
    fails(&mut client, &setting, "22023", "1024 bytes");
    let key = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";
    for iterations in [4095, 100_001] {
        let verifier = format!("SCRAM-SHA-256${iterations}:c2FsdA==${key}:{key}");
        let (_, message) = failure(&mut client, &format!("CREATE USER u PASSWORD '{verifier}'"));
        assert!(message.contains("iterations"), "{message}");
    }
    is_served(&mut client);
}

#[test]
fn size_of_a_transaction() {
    let (server, mut client) = start(&["--max-transaction-size=4MiB"]);
    let blobs = |count| format!("SELECT randomblob(1000) FROM {}", series(count));
    for sql in [
        format!("INSERT INTO t {}", blobs(1 << 40)),
        format!("INSERT OR FAIL INTO t {}", blobs(4500)),
        "INSERT INTO t VALUES (zeroblob(900000000))".to_owned(),
        format!(
            "BEGIN; DELETE FROM t; SAVEPOINT s; INSERT INTO t {}; COMMIT",
            blobs(4500)
        ),
    ] {
        assert_eq!(
            fails(&mut client, &sql, "54000", "--max-transaction-size"),
            ""
        );
        is_served(&mut server.connect());
        run(&mut client, "COMMIT");
        is_served(&mut client);
    }
    for name in ["a", "b", "c"] {
        run(
            &mut client,
            &format!("CREATE TABLE {name} AS {}", blobs(3000)),
        );
    }
    run(&mut client, "VACUUM");
    is_served(&mut client);
}

#[test]
fn page_memory_and_the_log_stay_within_their_budgets() {
    let flags = [
        "--page-memory=4MiB",
        "--checkpoint-log-size=4MiB",
        "--max-idle-databases=0",
    ];
    let (server, mut client) = start(&flags);
    let before = memory_mib(&server, "RssAnon");
    let fill = format!(
        "CREATE TABLE large AS SELECT randomblob(4000) FROM {}",
        series(40_000)
    );
    run(&mut client, &format!("BEGIN; {fill}"));
    let grown = memory_mib(&server, "RssAnon").saturating_sub(before);
    assert!(grown < 64, "{grown} MiB for a transaction of 160 MB");
    run(&mut client, "COMMIT");
    eventually("the log is purged", || {
        let files = std::fs::read_dir(server.data().join("shards/0/log")).unwrap();
        let sizes = files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len()));
        sizes.sum::<u64>() < 20 << 20
    });
    assert_eq!(
        one(&mut server.connect(), "SELECT count(*) FROM large"),
        "40000"
    );
}

/// These statements recurse in SQLite, on the stack of an event loop.
#[test]
fn deep_nesting_is_an_error_and_not_a_crash() {
    let (_server, mut client) = start(&[]);
    let nested =
        |open: &str, close: &str| format!("{}1{}", open.repeat(100_000), close.repeat(100_000));
    run(
        &mut client,
        "CREATE TABLE r(x); PRAGMA recursive_triggers = ON;
         CREATE TRIGGER again AFTER INSERT ON r BEGIN INSERT INTO r VALUES (1); END",
    );
    for sql in [
        format!("SELECT {}", nested("(", ")")),
        format!("SELECT {}", nested("(SELECT ", ")")),
        format!("SELECT {}", nested("1 + ", "")),
        format!("SELECT {}", nested("1 UNION SELECT ", "")),
        format!("SELECT json('{}')", nested("[", "]")),
        "INSERT INTO r VALUES (1)".to_owned(),
    ] {
        let error = client.batch_execute(&sql).unwrap_err();
        assert!(error.as_db_error().is_some(), "{}: {error:?}", &sql[..20]);
    }
    is_served(&mut client);
}
