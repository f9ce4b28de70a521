//! `MULTI` and `WATCH` among other clients.

use std::thread;

use crate::client::*;
use crate::common::rows;

pub fn commits(redis: &mut Redis) -> bool {
    redis.pipeline(&["MULTI", "INCR commits", "EXEC"])[2] != "nil"
}

#[test]
fn a_watch_is_broken_by_each_write_of_its_key_and_by_nothing_else() {
    let (server, mut redis) = start(&[]);
    let mut rival = Redis::new(&server);
    for (commands, breaks) in [
        (&["SET k 1"][..], true),
        (&["SET k 2", "SET k 1"], true),
        (&["SET absent 1", "DEL absent"], true),
        (&["EXPIRE k 100"], true),
        (&["HSET h f 1"], true),
        (&["FLUSHALL"], true),
        (
            &[
                "SET other 1",
                "GET k",
                "SETNX k 2",
                "DEL absent",
                "HDEL h g",
            ],
            false,
        ),
        (&["SELECT 1", "SET k 2", "SELECT 0"], false),
    ] {
        // Writing what is there already makes no commit.
        redis.run(["SET k 1", "HSET h f 1"]);
        redis.run(["SET k 1"]);
        redis.run(["WATCH k h absent"]);
        rival.run(commands);
        assert_eq!(commits(&mut redis), !breaks, "{commands:?}");
    }
}

#[test]
fn a_watch_is_broken_by_sql_and_by_expiry() {
    let (server, mut redis) = start(&[]);
    let sql = &mut cache_sql(&server);
    redis.run(["SET k 1", "HSET h f 1", "WATCH h"]);
    rows(sql, "UPDATE cache_fields SET value = '2'");
    assert!(!commits(&mut redis));

    // The client has seen a value that is gone again by the time it commits.
    redis.run(["WATCH k"]);
    rows(sql, "UPDATE cache SET value = '2' WHERE name = 'k'");
    assert_eq!(redis.ask("GET k"), "2");
    rows(sql, "UPDATE cache SET value = '1' WHERE name = 'k'");
    assert!(!commits(&mut redis));

    redis.run(["PEXPIRE k 200", "WATCH k"]);
    let mut other = Redis::new(&server);
    eventually("the key expired", || other.ask("EXISTS k") == "0");
    assert!(!commits(&mut redis));
}

#[test]
fn nobody_sees_half_of_a_transaction() {
    let (server, mut redis) = start(&["--threads=2"]);
    redis.run(["MSET a 0 b 0"]);
    thread::scope(|scope| {
        let write = || Redis::new(&server).run(["MULTI", "INCR a", "INCR b", "EXEC"].repeat(1500));
        let writers = [scope.spawn(write), scope.spawn(write)];
        while !writers.iter().all(|writer| writer.is_finished()) {
            let both = redis.ask("MGET a b");
            let (a, b) = both.trim_matches(['[', ']']).split_once(' ').unwrap();
            assert_eq!(a, b);
        }
    });
    assert_eq!(redis.ask("MGET a b"), "[3000 3000]");
}

#[test]
fn a_transaction_that_sqlite_refuses_leaves_nothing() {
    let (server, mut redis) = start(&[]);
    redis.run(["SET a 1"]);
    let guard = "CREATE TRIGGER guard BEFORE INSERT ON cache WHEN new.name = 'b'
                 BEGIN SELECT raise(ABORT, 'not b'); END";
    rows(&mut cache_sql(&server), guard);
    let replies = redis.pipeline(&["MULTI", "INCR a", "SET b 1", "EXEC", "GET a"]);
    assert_eq!(replies[3..], ["-ERR not b", "1"]);
}
