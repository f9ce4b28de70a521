//! Requests in flight when the leader changes.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use postgres::{Client, NoTls};
use rustix::process::{Signal, kill_process};

use crate::common::cluster::eventually;
use crate::common::{failure, rows, try_rows};
use crate::hrana::Stream;
use crate::support::{ENDLESS, Trio};

/// The table has no unique key, so that a write which runs twice shows.
const TABLE: &str = "CREATE TABLE t(client INTEGER, n INTEGER)";

/// What one client sent, with the SQLSTATE of each insert that failed.
type Log = Vec<Option<String>>;

fn insert(client: &mut Client, number: usize, n: usize) -> Result<(), postgres::Error> {
    let insert = format!("INSERT INTO t VALUES ({number}, {n})");
    match number % 4 {
        0 => try_rows(client, &format!("{insert} RETURNING n")).map(drop),
        1 => try_rows(client, &insert)
            .and_then(|_| try_rows(client, "SELECT max(rowid) FROM t"))
            .map(drop),
        2 => try_rows(client, "DELETE FROM t WHERE rowid = 0")
            .and_then(|_| try_rows(client, &insert))
            .map(drop),
        _ => client
            .execute(
                "INSERT INTO t VALUES ($1, $2)",
                &[&(number as i64), &(n as i64)],
            )
            .map(drop),
    }
}

/// Runs `trouble` while four clients write through each of `nodes`. It is given a way to wait for progress.
fn under_load(nodes: &[SocketAddr], trouble: impl FnOnce(&dyn Fn())) -> Vec<Log> {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let (is_over, progress) = (&AtomicBool::new(false), &AtomicU64::new(0));
    let write = |number: usize| {
        let url = format!("postgres://tester@{}/app", nodes[number / 4]);
        let (mut client, mut log) = (Client::connect(&url, NoTls).unwrap(), Log::new());
        while !is_over.load(SeqCst) {
            let failed = insert(&mut client, number, log.len()).err();
            progress.fetch_add(failed.is_none().into(), SeqCst);
            log.push(failed.map(|error| {
                println!("client {number}: {error:?}");
                error.code().unwrap().code().to_owned()
            }));
        }
        log
    };
    thread::scope(|scope| {
        let stop = Stop(is_over);
        let writers: Vec<_> = (0..4 * nodes.len())
            .map(|number| scope.spawn(move || write(number)))
            .collect();
        let wait_for_progress = || {
            let (target, since) = (progress.load(SeqCst) + 200, Instant::now());
            while progress.load(SeqCst) < target {
                assert!(
                    since.elapsed() < Duration::from_secs(60),
                    "the writes have stalled"
                );
                thread::sleep(Duration::from_millis(5));
            }
        };
        wait_for_progress();
        trouble(&wait_for_progress);
        wait_for_progress();
        drop(stop);
        writers.into_iter().map(|one| one.join().unwrap()).collect()
    })
}

/// Each insert is there once if it succeeded, not at all if it may be retried, and never twice.
fn check(client: &mut Client, logs: &[Log]) {
    for (number, log) in logs.iter().enumerate() {
        let mut counts = vec![0; log.len()];
        for n in rows(client, &format!("SELECT n FROM t WHERE client = {number}")) {
            counts[n.parse::<usize>().unwrap()] += 1;
        }
        for (n, (outcome, count)) in log.iter().zip(counts).enumerate() {
            let allowed = match outcome.as_deref() {
                None => 1..=1,
                Some("40001") => 0..=0,
                Some("08007") => 0..=1,
                Some(other) => panic!("client {number} got {other}"),
            };
            assert!(
                allowed.contains(&count),
                "insert {n} of client {number}: {outcome:?}, {count} rows"
            );
        }
    }
}

fn failures(logs: &[Log]) -> Vec<&String> {
    logs.iter().flatten().flatten().collect()
}

#[test]
fn handing_over_fails_no_request() {
    let trio = Trio::start();
    rows(&mut trio.leader().connect(), TABLE);
    let nodes = [trio.follower(), trio.other(), trio.leader()];
    let logs = under_load(&nodes.map(|node| node.pg), |wait_for_progress| {
        for node in nodes.iter().cycle().take(6) {
            trio.hand_over_to(node);
            wait_for_progress();
        }
    });
    assert_eq!(failures(&logs), [""; 0]);
    check(&mut trio.follower().connect(), &logs);
}

#[test]
fn stopping_the_leader_fails_no_request_on_the_others() {
    let mut trio = Trio::start();
    rows(&mut trio.leader().connect(), TABLE);
    let logs = under_load(&[trio.follower().pg, trio.other().pg], |_| {
        assert!(trio.leader_mut().stop().success());
    });
    assert_eq!(failures(&logs), [""; 0]);
    check(&mut trio.follower().connect(), &logs);
}

#[test]
fn killing_the_leader_applies_no_write_twice() {
    let mut trio = Trio::start();
    rows(&mut trio.leader().connect(), TABLE);
    let logs = under_load(&[trio.follower().pg, trio.other().pg], |_| {
        trio.leader_mut().kill()
    });
    check(&mut trio.follower().connect(), &logs);
}

#[test]
fn a_leader_that_wakes_late_applies_none_of_what_was_sent_again() {
    let trio = Trio::start();
    rows(&mut trio.leader().connect(), TABLE);
    let logs = under_load(
        &[trio.follower().pg, trio.other().pg, trio.leader().pg],
        |wait_for_progress| {
            kill_process(trio.leader().pid(), Signal::STOP).unwrap();
            wait_for_progress();
            kill_process(trio.leader().pid(), Signal::CONT).unwrap();
        },
    );
    check(&mut trio.leader().connect(), &logs);
}

#[test]
fn a_transaction_that_loses_its_leader_commits_nothing() {
    let trio = Trio::with(&["--idle-writer-timeout", "10m"]);
    let (local, bystander) = (&mut trio.leader().connect(), &mut trio.leader().connect());
    rows(local, TABLE);
    rows(local, "BEGIN; INSERT INTO t VALUES (0, 0)");
    trio.hand_over_to(trio.other());
    // The old leader can follow the new one only if the idle transaction has released the write lock.
    rows(bystander, "INSERT INTO t VALUES (1, 1)");
    assert_eq!(rows(bystander, "SELECT n FROM t"), ["1"]);
    assert_eq!(failure(local, "COMMIT").0, "40001");

    let (mut remote, mut reader) = (Stream::new(trio.follower()), Stream::new(trio.follower()));
    remote.run_all(&["BEGIN", "INSERT INTO t VALUES (2, 2)"]);
    reader.run_all(&["BEGIN", "SELECT n FROM t"]);
    trio.hand_over_to(trio.leader());
    let insert = "INSERT INTO t VALUES (2, 3)";
    assert_eq!(
        remote.run_all(&[insert, insert, "ROLLBACK"]),
        ["SQLITE_BUSY", "SQLITE_BUSY", ""]
    );
    // A transaction that has only read has lost nothing.
    assert_eq!(
        reader.run_all(&["INSERT INTO t VALUES (3, 4)", "COMMIT"]),
        ["", ""]
    );
    assert_eq!(remote.run("SELECT n FROM t"), "1, 4");
}

#[test]
fn a_write_whose_outcome_cannot_be_learned_is_not_called_safe_to_retry() {
    let mut trio = Trio::start();
    let client = &mut trio.follower().connect();
    rows(client, TABLE);
    rows(client, "SET statement_timeout = 1000");
    trio.other_mut().kill();
    kill_process(trio.leader().pid(), Signal::STOP).unwrap();
    assert_eq!(failure(client, "INSERT INTO t VALUES (0, 0)").0, "08007");
}

/// A kill stands in for a request that crashes the node which runs it.
#[test]
fn a_request_whose_leader_died_running_it_is_not_sent_to_the_next() {
    let endless = format!("INSERT INTO t SELECT 0, ({ENDLESS})");
    for (before, signal) in [
        ("SELECT 1", Signal::KILL),
        ("BEGIN; SELECT * FROM t", Signal::KILL),
        // A process that is dumping its core keeps its sockets open.
        ("SELECT 1", Signal::STOP),
    ] {
        let trio = Trio::start();
        let (client, watcher) = (&mut trio.follower().connect(), &mut trio.leader().connect());
        rows(watcher, TABLE);
        // Only a request that has been sent again runs for this long.
        rows(client, "SET statement_timeout = '60s'");
        rows(client, before);
        let (code, message) = thread::scope(|scope| {
            let failed = scope.spawn(|| failure(client, &endless));
            eventually("the leader runs it", || {
                let sessions = rows(watcher, "SHOW SESSIONS");
                sessions.into_iter().find(|it| it.contains("RECURSIVE"))
            });
            kill_process(trio.leader().pid(), signal).unwrap();
            failed.join().unwrap()
        });
        assert_eq!(code, "40001", "{message}");
        assert!(message.contains("not sent to the next leader"), "{message}");
        let next = "ROLLBACK; INSERT INTO t VALUES (1, 1); SELECT n FROM t";
        assert_eq!(rows(client, next), ["1"]);
    }
}

#[test]
fn a_write_that_arrives_while_the_leader_is_silent_goes_to_the_next() {
    let trio = Trio::start();
    let client = &mut trio.follower().connect();
    rows(client, TABLE);
    kill_process(trio.leader().pid(), Signal::STOP).unwrap();
    thread::sleep(Duration::from_millis(900));
    assert_eq!(
        rows(client, "INSERT INTO t VALUES (1, 1) RETURNING n"),
        ["1"]
    );
}
