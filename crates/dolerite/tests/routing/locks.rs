//! Advisory locks across nodes.

use postgres::Client;
use postgres::error::DbError;

use crate::common::cluster::eventually;
use crate::common::{failure, rows, scratch, try_rows};
use crate::support::Trio;

fn is_free(client: &mut Client, key: u32) -> bool {
    rows(client, &format!("SELECT pg_try_advisory_xact_lock({key})")) == ["t"]
}

#[test]
fn a_lock_excludes_the_sessions_of_every_node() {
    let trio = Trio::start();
    let create = "CREATE TABLE t(n); INSERT INTO t VALUES (0)";
    rows(&mut trio.leader().connect(), create);
    std::thread::scope(|scope| {
        for node in [trio.leader(), trio.follower(), trio.other()] {
            let mut client = node.connect();
            scope.spawn(move || {
                for round in 0..20 {
                    // Between the session's lock and its release there are two transactions, so only the lock can
                    // keep an increment from being lost.
                    let (lock, release) = [
                        ("SELECT pg_advisory_lock(1)", "SELECT pg_advisory_unlock(1)"),
                        ("BEGIN; SELECT pg_advisory_xact_lock(1)", "COMMIT"),
                    ][round % 2];
                    rows(&mut client, lock);
                    let count = rows(&mut client, "SELECT n FROM t").remove(0);
                    rows(&mut client, &format!("UPDATE t SET n = {count} + 1"));
                    rows(&mut client, release);
                }
            });
        }
    });
    let (mut one, mut other) = (trio.follower().connect(), trio.other().connect());
    assert_eq!(rows(&mut one, "SELECT n FROM t"), ["60"]);
    rows(&mut one, "SELECT pg_advisory_lock(2)");
    assert!(!is_free(&mut other, 2));
    drop(one);
    eventually("the lock has gone with its session", || {
        is_free(&mut other, 2).then_some(())
    });
}

#[test]
fn a_holder_can_do_nothing_once_the_leader_has_changed() {
    let trio = Trio::start();
    let mut holders = [trio.leader(), trio.follower(), trio.other()].map(|node| node.connect());
    rows(&mut holders[0], "CREATE TABLE t(n)");
    for (key, holder) in holders.iter_mut().enumerate() {
        rows(holder, &format!("SELECT pg_advisory_lock({key})"));
    }
    trio.hand_over_to(trio.follower());
    let mut next = trio.other().connect();
    assert!((0..3).all(|key| is_free(&mut next, key)));
    for holder in &mut holders {
        let error = try_rows(holder, "INSERT INTO t VALUES (1)").unwrap_err();
        // The driver drops a fatal error if it reads the end of the connection along with it.
        let says_why = |error: &DbError| error.message().contains("advisory locks");
        assert!(
            error.is_closed() || error.as_db_error().is_some_and(says_why),
            "{error:?}"
        );
    }
    assert_eq!(rows(&mut next, "SELECT count(*) FROM t"), ["0"]);
}

#[test]
fn a_waiter_goes_on_to_the_next_leader() {
    let trio = Trio::start();
    let (mut holder, mut waiter) = (trio.leader().connect(), trio.leader().connect());
    rows(&mut holder, "SELECT pg_advisory_lock_shared(1)");
    std::thread::scope(|scope| {
        scope.spawn(|| rows(&mut waiter, "SELECT pg_advisory_lock(1)"));
        let mut third = trio.leader().connect();
        eventually("the waiter keeps other shared locks out", || {
            let share = "SELECT pg_try_advisory_xact_lock_shared(1)";
            (rows(&mut third, share) == ["f"]).then_some(())
        });
        trio.hand_over_to(trio.follower());
    });
    assert!(!is_free(&mut trio.other().connect(), 1));
}

#[test]
fn a_transaction_keeps_its_time_when_it_moves_to_the_leader() {
    let trio = Trio::start();
    let (mut client, mut writer) = (trio.follower().connect(), trio.leader().connect());
    let (lock, write) = (
        "SELECT pg_advisory_xact_lock(1)",
        "INSERT INTO t VALUES (1)",
    );
    rows(&mut writer, "CREATE TABLE t(n); INSERT INTO t VALUES (0)");
    for first in ["SELECT now()", "SELECT now() FROM t LIMIT 1"] {
        for next in [lock, write] {
            rows(&mut client, "BEGIN");
            let time = rows(&mut client, first);
            std::thread::sleep(std::time::Duration::from_millis(5));
            rows(&mut client, next);
            assert_eq!(rows(&mut client, first), time, "{first}; {next}");
            rows(&mut client, "COMMIT");
        }
    }
    // One that has read no table leaves the write lock to others, and can still be replayed.
    rows(&mut client, "BEGIN");
    let time = rows(&mut client, "SELECT now()");
    rows(&mut client, lock);
    rows(&mut client, "SELECT now() FROM t WHERE n = 0");
    rows(&mut writer, &format!("SET lock_timeout = 2000; {write}"));
    rows(&mut client, write);
    assert_eq!(rows(&mut client, "SELECT now()"), time);
    rows(&mut client, "COMMIT");
}

#[test]
fn a_read_only_transaction_on_a_follower_must_lock_before_it_reads() {
    let trio = Trio::start();
    let (mut client, lock) = (trio.follower().connect(), "SELECT pg_advisory_xact_lock(1)");
    rows(&mut client, "CREATE TABLE t(n)");
    rows(&mut client, "BEGIN READ ONLY; SELECT * FROM t");
    assert_eq!(failure(&mut client, lock).0, "25001");
    rows(&mut client, "ROLLBACK; BEGIN READ ONLY; SELECT 1");
    rows(&mut client, &format!("{lock}; SELECT * FROM t"));
    let mut other = trio.other().connect();
    assert!(!is_free(&mut other, 1));
    rows(
        &mut other,
        "SET lock_timeout = 2000; INSERT INTO t VALUES (1)",
    );
}

#[test]
fn a_lock_does_not_bring_a_transaction_back_from_the_past() {
    let backup = scratch();
    let trio = Trio::with(&["--backup", &format!("file://{}", backup.path().display())]);
    let mut client = trio.follower().connect();
    rows(&mut client, "CREATE TABLE t(n)");
    let commit = rows(&mut client, "SHOW commit_number").remove(0);
    rows(&mut client, "INSERT INTO t VALUES (1)");
    let as_of = format!("BEGIN AS OF COMMIT {commit}");
    eventually("the backup has the commit", || {
        try_rows(&mut client, &as_of).ok()
    });
    let lock = "SELECT pg_advisory_lock(1)";
    assert_eq!(failure(&mut client, lock).0, "25001");
    for sql in ["ROLLBACK", lock, &as_of] {
        rows(&mut client, sql);
    }
    assert_eq!(rows(&mut client, "SELECT count(*) FROM t"), ["0"]);
}
