//! A long statement holds nobody up, and can be stopped.

use crate::common::{Server, failure, rows};
use crate::raw::Raw;
use crate::support::*;

/// One call of a function, which takes hours and never looks up.
const STUCK: &str = "SELECT instr(printf('%.*c', 20000000, 'a'), printf('%.*cb', 10000000, 'a'))";

#[test]
fn others_are_served_on_one_thread_while_long_statements_run() {
    let server = Server::with(&["--threads=1"]);
    let mut earlier = server.connect();
    run(&mut earlier, "CREATE TABLE t(x)");
    let mut slow = Vec::new();
    for (count, sql) in (1..).zip([ENDLESS, STUCK]) {
        let mut client = Raw::connect(&server);
        client.send(sql);
        slow.push(client);
        wait_until_busy(&server);
        run(&mut earlier, "INSERT INTO t VALUES (1)");
        assert_eq!(
            one(&mut server.connect(), "SELECT count(*) FROM t"),
            count.to_string()
        );
        assert!(http_get(&server, "/health").starts_with("HTTP/1.1 200"));
    }
    assert!(!slow.iter().any(Raw::is_answered));
}

#[test]
fn a_recursive_query_is_cancelled_or_timed_out() {
    let server = Server::with(&["--threads=1"]);
    let mut client = Raw::connect(&server);
    client.query("CREATE TABLE t(x)").succeeds();
    let insert = format!("INSERT INTO t SELECT i FROM {}", series(1 << 40));
    for sql in [ENDLESS, &insert] {
        client.send(sql);
        wait_until_busy(&server);
        client.cancel().fails("57014", "user request");

        client.query("SET statement_timeout = '50ms'").succeeds();
        client.query(sql).fails("57014", "statement timeout");
        client.query("RESET statement_timeout").succeeds();
        assert_eq!(client.query("SELECT * FROM t").succeeds(), 0);
    }
}

/// `count(*)` is one instruction to SQLite, however many pages it visits.
#[test]
fn a_count_is_cancelled_or_timed_out() {
    let server = Server::with(&["--threads=1"]);
    let mut client = Raw::connect(&server);
    let fill = format!(
        "CREATE TABLE t AS SELECT zeroblob(300) FROM {}",
        series(100_000)
    );
    client
        .query(&format!("PRAGMA page_size = 512; {fill}"))
        .succeeds();
    let counts = |times| {
        format!(
            "SELECT {}",
            vec!["(SELECT count(*) FROM t)"; times].join(", ")
        )
    };
    client.send(&counts(2000));
    wait_until_busy(&server);
    client.cancel().fails("57014", "user request");

    // Too few instructions for SQLite to call the progress handler.
    client.query("SET statement_timeout = 1").succeeds();
    client.query(&counts(4)).fails("57014", "statement timeout");
    assert_eq!(
        one(&mut server.connect(), "SELECT count(*) FROM t"),
        "100000"
    );
}

#[test]
fn a_result_in_full_flow_is_cancelled() {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    client.send(&format!("SELECT i FROM {}", series(1 << 40)));
    eventually("rows arrive", || client.is_answered());
    client.cancel().fails("57014", "user request");
    assert_eq!(client.query("SELECT 1").succeeds(), 1);
}

#[test]
fn a_cancel_that_finds_nothing_running_does_nothing() {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    client
        .query("CREATE TABLE t(x); BEGIN; INSERT INTO t VALUES (1)")
        .succeeds();
    client.request_cancel();
    client.query("INSERT INTO t VALUES (2)").succeeds();

    // A cancel does nothing when a cursor is open, either.
    let declare = format!("DECLARE c CURSOR FOR SELECT i FROM {}", series(1 << 40));
    client.query(&declare).succeeds();
    client.request_cancel();
    assert_eq!(client.query("FETCH 5000 FROM c").succeeds(), 5000);
    client.query("COMMIT").succeeds();
    assert_eq!(rows(&mut server.connect(), "SELECT x FROM t"), ["1", "2"]);
}

#[test]
fn an_endless_statement_ends_with_its_client() {
    let server = Server::with(&["--threads=1"]);
    let mut other = server.connect();
    run(&mut other, "CREATE TABLE t(x)");
    for sql in [
        ENDLESS,
        &format!("INSERT INTO t VALUES ('lost'), (({ENDLESS}))"),
    ] {
        let mut client = Raw::connect(&server);
        client.send(sql);
        wait_until_busy(&server);
        drop(client);
        wait_until_idle(&server);
    }
    assert_eq!(
        one(&mut other, "INSERT INTO t VALUES ('kept'); SELECT x FROM t"),
        "kept"
    );
}

#[test]
fn a_slow_reader_of_a_large_result_takes_little_memory() {
    const ROWS: u64 = 300_000;
    let server = Server::with(&["--threads=1"]);
    let (mut client, mut other) = (Raw::connect(&server), server.connect());
    run(&mut other, "CREATE TABLE t(x)");
    let before = memory_mib(&server, "RssAnon");
    client.send(&format!(
        "SELECT i, hex(zeroblob(500)) FROM {}",
        series(ROWS)
    ));
    for _ in 0..3 {
        wait_until_idle(&server);
        let grown = memory_mib(&server, "RssAnon").saturating_sub(before);
        assert!(grown < 32, "{grown} MiB for a result of 300 MB");
        run(&mut other, "INSERT INTO t VALUES (1)");
        let tags = std::iter::repeat_with(|| client.next_message().unwrap().0);
        tags.filter(|&tag| tag == b'D')
            .take(ROWS as usize / 4)
            .for_each(drop);
    }
    assert_eq!(client.reply().succeeds(), ROWS / 4);
}

#[test]
fn a_transaction_that_wrote_to_an_r_tree_can_be_rolled_back_after_a_timeout() {
    let server = Server::start();
    let client = &mut server.connect();
    rows(
        client,
        "PRAGMA page_size = 512; CREATE VIRTUAL TABLE box USING rtree(id, low, high);
         CREATE TABLE wide AS WITH RECURSIVE c(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM c LIMIT 50000)
         SELECT zeroblob(400) FROM c",
    );
    // Counting visits pages and runs no instructions, so it is the VFS that stops it.
    let counts = vec!["(SELECT count(*) FROM wide)"; 200].join(" + ");
    for slow in [
        format!("SELECT {counts}"),
        "PRAGMA integrity_check".to_owned(),
    ] {
        rows(
            client,
            "BEGIN; INSERT INTO box VALUES (1, 0, 1); SELECT * FROM box",
        );
        rows(client, "SET LOCAL statement_timeout = 1");
        assert_eq!(failure(client, &slow).0, "57014");
        rows(client, "ROLLBACK");
        assert_eq!(rows(client, "SELECT count(*) FROM box"), ["0"]);
    }
}
