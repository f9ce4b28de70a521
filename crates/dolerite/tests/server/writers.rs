//! Writers queue fairly, and none can keep the write lock from the others for ever.

use std::thread::{self, sleep};
use std::time::Duration;

use postgres::Client;

use crate::common::{Server, rows, try_rows};
use crate::raw::Raw;
use crate::support::*;

const PAUSE: Duration = Duration::from_millis(100);

fn start(flags: &[&str]) -> (Server, Client, Client) {
    let server = Server::with(flags);
    let (mut first, second) = (server.connect(), server.connect());
    run(&mut first, "CREATE TABLE t(x)");
    (server, first, second)
}

#[test]
fn many_writers_of_one_row_all_get_through() {
    let (server, mut client, _) = start(&["--threads=2"]);
    run(&mut client, "INSERT INTO t VALUES (0)");
    let scripts = [
        "UPDATE t SET x = x + 1",
        "SELECT x FROM t; UPDATE t SET x = x + 1",
        "BEGIN; UPDATE t SET x = x + 1; COMMIT",
        "BEGIN IMMEDIATE; SELECT x FROM t; UPDATE t SET x = x + 1; COMMIT",
    ];
    thread::scope(|scope| {
        for script in scripts.iter().cycle().take(32) {
            let mut client = server.connect();
            scope.spawn(move || (0..30).for_each(|_| run(&mut client, script)));
        }
    });
    assert_eq!(one(&mut client, "SELECT x FROM t"), "960");
}

#[test]
fn writers_are_served_in_the_order_of_their_arrival() {
    let (server, mut holder, mut reader) = start(&["--threads=2"]);
    run(&mut holder, "BEGIN IMMEDIATE");
    let mut queue: [Raw; 6] = std::array::from_fn(|_| Raw::connect(&server));
    for (place, writer) in queue.iter_mut().enumerate() {
        writer.send(&format!("INSERT INTO t VALUES ({place})"));
        sleep(PAUSE);
        assert_eq!(one(&mut reader, "SELECT count(*) FROM t"), "0");
        assert!(!writer.is_answered());
    }
    queue[2].cancel().fails("57014", "user request");
    // Not even the last holder gets ahead of those who wait.
    run(&mut holder, "COMMIT; INSERT INTO t VALUES (6)");
    assert_eq!(
        rows(&mut reader, "SELECT x FROM t"),
        ["0", "1", "3", "4", "5", "6"]
    );
}

#[test]
fn a_wait_for_the_write_lock_ends_at_its_stated_timeout() {
    let (_server, mut holder, mut waiter) = start(&["--lock-timeout=50ms"]);
    let insert = "INSERT INTO t VALUES ('waiter')";
    run(&mut holder, "BEGIN IMMEDIATE");
    assert!(fails(&mut waiter, insert, "55P03", "50ms").contains(RETRY));
    fails(&mut waiter, "BEGIN IMMEDIATE", "55P03", "lock_timeout");
    run(&mut waiter, "SET lock_timeout = '20ms'");
    fails(&mut waiter, "PRAGMA user_version = 1", "55P03", "20ms");
    run(
        &mut waiter,
        "SET lock_timeout = 0; SET statement_timeout = 200",
    );
    fails(&mut waiter, insert, "57014", "statement timeout");

    run(&mut holder, "INSERT INTO t VALUES ('holder'); COMMIT");
    run(&mut waiter, &format!("RESET ALL; {insert}"));
    assert_eq!(rows(&mut holder, "SELECT x FROM t"), ["holder", "waiter"]);
}

#[test]
fn a_writer_that_disconnects_is_rolled_back() {
    let (server, mut client, _) = start(&["--idle-writer-timeout=1h"]);
    let mut vanishing = Raw::connect(&server);
    vanishing
        .query("BEGIN IMMEDIATE; INSERT INTO t VALUES ('lost')")
        .succeeds();
    drop(vanishing);
    run(&mut client, "INSERT INTO t VALUES ('kept')");
    assert_eq!(one(&mut client, "SELECT x FROM t"), "kept");
}

#[test]
fn a_silent_writer_is_rolled_back_and_told_so() {
    let (_server, mut silent, mut other) = start(&["--idle-writer-timeout=200ms"]);
    for next in [
        "INSERT INTO t VALUES ('lost')",
        "SELECT 1",
        "RELEASE s",
        "COMMIT",
    ] {
        run(
            &mut silent,
            "BEGIN; INSERT INTO t VALUES ('lost'); SAVEPOINT s",
        );
        run(&mut other, "INSERT INTO t VALUES ('kept')");
        assert!(fails(&mut silent, next, "25P03", "--idle-writer-timeout").contains(RETRY));
        if next != "COMMIT" {
            fails(
                &mut silent,
                "INSERT INTO t VALUES ('lost')",
                "25P02",
                "aborted",
            );
            run(&mut silent, "COMMIT");
        }
    }
    assert_eq!(rows(&mut silent, "SELECT x FROM t"), ["kept"; 4]);
}

#[test]
fn a_writer_that_stops_reading_or_trickles_bytes_counts_as_silent() {
    let (server, mut other, _) = start(&["--idle-writer-timeout=500ms"]);
    let mut writer = Raw::connect(&server);
    let begin = "BEGIN; INSERT INTO t VALUES ('lost')";
    writer.send(&format!(
        "{begin}; SELECT zeroblob(9000) FROM {}",
        series(1 << 40)
    ));
    eventually("rows arrive", || writer.is_answered());
    run(&mut other, "INSERT INTO t VALUES ('kept')");
    writer.reply().fails("25P03", "--idle-writer-timeout");

    let (mut writer, mut waiter) = (Raw::connect(&server), Raw::connect(&server));
    writer.query(begin).succeeds();
    writer.write(b"Q\0\x10\0\0");
    waiter.send("INSERT INTO t VALUES ('kept')");
    eventually("the waiter is served", || {
        writer.write(b" ");
        waiter.is_answered()
    });
    waiter.reply().succeeds();
    assert_eq!(rows(&mut other, "SELECT x FROM t"), ["kept"; 2]);
}

#[test]
fn a_large_returning_gives_up_the_write_lock_before_its_rows_are_read() {
    let (server, mut other, _) = start(&["--idle-writer-timeout=1h", "--lock-timeout=10s"]);
    let mut writer = Raw::connect(&server);
    writer.send(&format!(
        "INSERT INTO t SELECT i FROM {} RETURNING zeroblob(9000)",
        series(3000)
    ));
    eventually("rows arrive", || writer.is_answered());
    drop(writer);
    run(&mut other, "INSERT INTO t VALUES ('other')");
}

#[test]
fn a_writer_past_its_age_gives_way_if_it_changes_little() {
    let (server, mut chatty, mut other) = start(&["--max-transaction-age=200ms"]);
    let mut waiter = Raw::connect(&server);
    run(&mut chatty, "BEGIN; INSERT INTO t VALUES ('lost')");
    sleep(3 * PAUSE);
    // The writer is in nobody's way yet.
    run(&mut chatty, "INSERT INTO t VALUES ('lost')");
    waiter.send("INSERT INTO t VALUES ('kept')");
    let mut outcome = Ok(Vec::new());
    eventually("the transaction is ended", || {
        outcome = try_rows(&mut chatty, "SELECT 1");
        outcome.is_err()
    });
    assert_eq!(outcome.unwrap_err().code().unwrap().code(), "72000");
    waiter.reply().succeeds();

    let mut busy = Raw::connect(&server);
    busy.send(&format!("INSERT INTO t {ENDLESS}"));
    wait_until_busy(&server);
    run(
        &mut other,
        "SET lock_timeout = '10s'; INSERT INTO t VALUES ('kept')",
    );
    busy.reply().fails("72000", "--max-transaction-age");
    assert_eq!(rows(&mut other, "SELECT x FROM t"), ["kept"; 2]);
}

/// After repeated conflicts, a transaction is given the write lock before it reads.
#[test]
fn a_lock_reservation_expires_during_a_long_query() {
    let (server, mut other, _) = start(&["--lock-timeout=10s"]);
    let mut retrier = Raw::connect(&server);
    let (read, write) = ("BEGIN; SELECT count(*) FROM t", "INSERT INTO t VALUES (1)");
    for _ in 0..2 {
        retrier.query(read).succeeds();
        run(&mut other, write);
        retrier.query(write).fails("40001", "serialize");
        retrier.query("ROLLBACK").succeeds();
    }
    retrier.send(&format!("{read}; {ENDLESS}"));
    wait_until_busy(&server);
    run(&mut other, write);
    assert!(!retrier.is_answered());
}

#[test]
fn a_snapshot_whose_client_is_silent_ends_once_it_is_behind() {
    let (server, mut reader, mut writer) = start(&["--max-transaction-age=100ms"]);
    run(&mut writer, "INSERT INTO t VALUES (1)");
    let mut stalled = Raw::connect(&server);
    run(&mut reader, "BEGIN; SELECT * FROM t");
    stalled.send(&format!(
        "SELECT x, zeroblob(9000) FROM t, {}",
        series(1 << 40)
    ));
    eventually("rows arrive", || stalled.is_answered());
    wait_until_idle(&server);
    assert_eq!(one(&mut reader, "SELECT count(*) FROM t"), "1");

    run(&mut writer, "INSERT INTO t VALUES (2)");
    let mut outcome = Ok(Vec::new());
    eventually("the snapshot is ended", || {
        sleep(15 * PAUSE);
        outcome = try_rows(&mut reader, "SELECT count(*) FROM t");
        outcome.as_ref().map_or(true, |count| count != &["1"])
    });
    assert_eq!(outcome.unwrap_err().code().unwrap().code(), "72000");
    assert_eq!(one(&mut reader, "ROLLBACK; SELECT count(*) FROM t"), "2");
    sleep(10 * PAUSE);
    stalled.reply().fails("72000", "--max-transaction-age");
}
