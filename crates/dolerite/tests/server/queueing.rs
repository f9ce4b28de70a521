//! Slow statements have a cap, and the rest queue. Short ones never do.

use postgres::Client;

use crate::common::{Server, rows};
use crate::limits::{is_served, start};
use crate::raw::Raw;
use crate::support::*;

/// A query that has given a row by the time that it turns out to be slow, so it cannot start again.
fn endless_after_a_row() -> String {
    format!("SELECT 1 UNION ALL SELECT ({ENDLESS})")
}

/// The threads of loops and statements, and how many of them are running or ready to.
fn loop_threads(server: &Server) -> (usize, usize) {
    let tasks = std::fs::read_dir(format!("/proc/{}/task", server.pid().as_raw_pid())).unwrap();
    let stats =
        tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("stat")).ok());
    let loops = Vec::from_iter(stats.filter(|stat| stat.contains("(loop-")));
    let running = loops.iter().filter(|stat| stat.contains(") R "));
    (loops.len(), running.count())
}

fn flood(server: &Server, count: usize, sql: &str) -> Vec<Raw> {
    let mut clients = Vec::from_iter((0..count).map(|_| Raw::connect(server)));
    clients.iter_mut().for_each(|client| client.send(sql));
    clients
}

fn wait_until_all_have_arrived(observer: &mut Client, clients: &[Raw], word: &str) {
    eventually("all have arrived", || {
        let sessions = rows(observer, "SHOW SESSIONS");
        sessions.iter().filter(|it| it.contains(word)).count() == clients.len()
    });
}

/// Returns once a statement has the only slot.
fn take_the_slot(server: &Server) -> Raw {
    let holder = flood(server, 1, ENDLESS).remove(0);
    wait_until_busy(server);
    holder
}

#[test]
fn three_hundred_endless_queries_take_a_few_threads() {
    let (server, mut other) = start(&["--threads=1", "--max-running-statements=2"]);
    let clients = flood(&server, 300, ENDLESS);
    wait_until_all_have_arrived(&mut other, &clients, "RECURSIVE");
    is_served(&mut other);
    is_served(&mut server.connect());
    assert!(http_get(&server, "/health").starts_with("HTTP/1.1 200"));
    // The loop, two with a slot and four on trial.
    eventually("few threads are left", || loop_threads(&server).0 <= 7);
    drop(clients);
    wait_until_idle(&server);
}

#[test]
fn statements_that_have_given_rows_wait_too() {
    let (server, mut other) = start(&["--threads=1", "--max-running-statements=1"]);
    let clients = flood(&server, 20, &endless_after_a_row());
    eventually("all have a thread, and few run", || {
        matches!(loop_threads(&server), (21, ..=6))
    });
    is_served(&mut other);
    drop(clients);
    wait_until_idle(&server);
}

#[test]
fn copies_of_a_statement_that_cannot_be_interrupted_wait_before_they_start() {
    let (server, mut other) = start(&["--threads=1", "--max-running-statements=1"]);
    let stuck = "SELECT instr(printf('%.*c', 4000000, 'a'), printf('%.*cb', 2000000, 'a'))";
    let clients = flood(&server, 100, stuck);
    wait_until_all_have_arrived(&mut other, &clients, "instr");
    is_served(&mut other);
    let (threads, _) = loop_threads(&server);
    assert!(threads < 15, "{threads}");
}

#[test]
fn a_queued_statement_is_cancelled_or_timed_out() {
    let (server, _) = start(&["--max-running-statements=1"]);
    let (holder, mut client) = (take_the_slot(&server), Raw::connect(&server));
    for sql in [ENDLESS, &endless_after_a_row()] {
        client.send(sql);
        // By now the statement's trials are over.
        std::thread::sleep(std::time::Duration::from_secs(2));
        eventually("only the holder runs", || loop_threads(&server).1 == 1);
        client.cancel().fails("57014", "user request");

        client.query("SET statement_timeout = '2s'").succeeds();
        client.query(sql).fails("57014", "statement timeout");
        client.query("RESET statement_timeout").succeeds();
    }
    assert!(!holder.is_answered());
}

#[test]
fn modest_statements_and_writes_do_not_wait_for_endless_ones() {
    let (server, mut client) = start(&["--max-running-statements=1"]);
    let _holder = take_the_slot(&server);
    let count = format!("SELECT count(*) FROM {}", series(5000));
    assert_eq!(one(&mut client, &count), "5000");
    let insert = format!(
        "INSERT INTO t SELECT count(*) FROM {} RETURNING x",
        series(5_000_000)
    );
    assert_eq!(one(&mut client, &insert), "5000000");
}

#[test]
fn a_queued_statement_runs_when_a_slot_is_free_and_keeps_its_snapshot() {
    let (server, mut writer) = start(&["--max-running-statements=1"]);
    let (mut holder, mut client) = (take_the_slot(&server), Raw::connect(&server));
    assert_eq!(client.query("BEGIN; SELECT x FROM t").succeeds(), 1);
    run(&mut writer, "INSERT INTO t VALUES ('later')");
    client.send(&format!(
        "SELECT x FROM t WHERE (SELECT count(*) FROM {})",
        series(5_000_000)
    ));
    wait_until_busy(&server);
    holder.cancel().fails("57014", "user request");
    assert_eq!(client.reply().succeeds(), 1);
    assert_eq!(client.query("COMMIT; SELECT x FROM t").succeeds(), 2);
}
