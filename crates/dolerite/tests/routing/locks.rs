//! Advisory locks across nodes.

use postgres::Client;
use postgres::error::DbError;

use crate::common::cluster::eventually;
use crate::common::{rows, try_rows};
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
