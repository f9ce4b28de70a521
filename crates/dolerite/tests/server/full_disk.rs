//! A full disk, imitated by a limit on the size of the server's files.

use postgres::Client;

use crate::common::{Server, failure, rows, try_rows};
use crate::support::*;

const ROOM: u64 = 1 << 20;
const COUNT: &str = "SELECT count(*) FROM t";

fn start(flags: &[&str]) -> (Server, Client) {
    let server = Server::with(flags);
    let mut client = server.connect();
    run(&mut client, "CREATE TABLE t(id INTEGER PRIMARY KEY, body)");
    (server, client)
}

fn insert(size: u64) -> String {
    format!("INSERT INTO t(body) VALUES (randomblob({size})) RETURNING id")
}

/// Inserts until the disk is full, and returns how many rows were acknowledged.
fn fill(client: &mut Client) -> usize {
    let has_room = |_: &usize| try_rows(client, &insert(20_000)).is_ok();
    let count = (0..1000).take_while(has_room).count();
    assert!(fails(client, &insert(20_000), "53100", "disk is full").contains(RETRY));
    count
}

#[track_caller]
fn holds(server: &Server, count: usize) {
    let found = rows(
        &mut server.connect(),
        &format!("{COUNT}; PRAGMA integrity_check"),
    );
    assert_eq!(found, [&count.to_string(), "ok"]);
}

#[test]
fn writes_fail_and_reads_go_on_until_there_is_room() {
    let (mut server, mut client) = start(&[]);
    server.limit_file_size(Some(ROOM));
    let count = fill(&mut client);
    holds(&server, count);

    let large = insert(100_000);
    run(
        &mut client,
        &format!("BEGIN; CREATE TABLE lost(x); {large}"),
    );
    fails(&mut client, "COMMIT", "53100", "disk is full");
    fails(&mut client, "SELECT * FROM lost", "42P01", "lost");
    assert_eq!(one(&mut client, COUNT), count.to_string());

    server.limit_file_size(None);
    // The schema's counter repeats, and must not bring back the table that was lost.
    run(&mut server.connect(), "CREATE TABLE found(y, z)");
    fails(&mut client, "INSERT INTO lost VALUES (1)", "42P01", "lost");
    run(&mut client, "INSERT INTO found VALUES (1, 2)");
    assert_eq!(one(&mut client, &large), (count + 1).to_string());
    server.restart();
    holds(&server, count + 1);
}

#[test]
fn a_restart_on_the_full_disk_serves_reads() {
    let (mut server, mut client) = start(&[]);
    server.limit_file_size(Some(ROOM));
    let count = fill(&mut client);

    server.restart();
    holds(&server, count);
    let mut client = server.connect();
    fails(&mut client, &insert(2 * ROOM), "53100", "disk is full");
    server.limit_file_size(None);
    run(&mut client, &insert(2 * ROOM));
    holds(&server, count + 1);
}

#[test]
fn a_stop_that_cannot_checkpoint_says_so_and_loses_nothing() {
    let (mut server, mut client) = start(&[]);
    run(&mut client, &insert(2 * ROOM));
    server.limit_file_size(Some(ROOM));
    assert_eq!(server.stop().code(), Some(1));

    server.limit_file_size(None);
    server.restart();
    assert_eq!(server.stop().code(), Some(0));
    assert_eq!(
        sqlite_rows(&open_database_file(&server), COUNT).unwrap(),
        ["1"]
    );
}

/// The log's segments stay under the limit, so it is checkpoints that fail, and then the spill.
#[test]
fn failing_checkpoints_end_in_a_refusal_and_then_catch_up() {
    let (mut server, mut client) = start(&["--page-memory=2MiB", "--checkpoint-log-size=256KiB"]);
    server.limit_file_size(Some(ROOM));
    let count = fill(&mut client);
    holds(&server, count);

    server.limit_file_size(None);
    run(&mut client, &insert(20_000));
    assert!(server.stop().success());
    let found = sqlite_rows(&open_database_file(&server), COUNT).unwrap();
    assert_eq!(found, [(count + 1).to_string()]);
}

#[test]
fn work_that_needs_temporary_files_fails_cleanly() {
    let (mut server, mut client) = start(&["--page-memory=1MiB"]);
    let many = format!(
        "INSERT INTO t(body) SELECT randomblob(1000) FROM {}",
        series(8000)
    );
    run(&mut client, &many);
    server.limit_file_size(Some(ROOM));
    for sql in [
        &many,
        "VACUUM",
        "UPDATE t SET body = randomblob(1000)",
        "SELECT body FROM t ORDER BY body",
        "CREATE TEMP TABLE copy AS SELECT * FROM t",
    ] {
        fails(&mut client, sql, "53100", "disk is full");
        assert_eq!(one(&mut client, COUNT), "8000");
    }
    server.limit_file_size(None);
    run(
        &mut client,
        "CREATE TEMP TABLE copy AS SELECT * FROM t; VACUUM",
    );
    holds(&server, 8000);
}

/// With no byte writable, the server cannot even mark the failed commit as void.
#[test]
fn nobody_is_shown_a_commit_that_failed() {
    let (mut server, mut client) = start(&[]);
    server.limit_file_size(Some(0));
    let hint = fails(
        &mut client,
        "INSERT INTO t VALUES (1, 'a')",
        "08007",
        "may or may not",
    );
    assert!(hint.contains("unknown"), "{hint}");
    holds(&server, 0);

    // Some of these meet another's row before it is lost.
    std::thread::scope(|scope| {
        for _ in 0..4 {
            let mut client = server.connect();
            scope.spawn(move || {
                for _ in 0..50 {
                    let (code, message) = failure(&mut client, "INSERT INTO t VALUES (2, 'b')");
                    assert_eq!(code, "53100", "{message}");
                }
            });
        }
    });
    server.limit_file_size(None);
    run(&mut client, "INSERT INTO t VALUES (3, 'c')");
    server.restart();
    assert_eq!(one(&mut server.connect(), "SELECT id FROM t"), "3");
}

#[test]
fn an_asynchronous_session_is_told_that_its_commits_were_lost() {
    let (mut server, mut client) = start(&[]);
    run(&mut client, "SET synchronous_commit = off");
    server.limit_file_size(Some(0));
    run(&mut client, "INSERT INTO t VALUES (1, 'lost')");
    fails(&mut client, COUNT, "08007", "synchronous_commit");
    assert_eq!(one(&mut client, COUNT), "0");
}
