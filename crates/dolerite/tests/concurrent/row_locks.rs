//! `SELECT … FOR UPDATE`, which takes the database's write lock before it reads.

use std::thread;

use crate::common::cluster::Cluster;
use crate::common::{Server, failure, rows};

const COUNTER: &str =
    "CREATE TABLE c (id INTEGER PRIMARY KEY, n INTEGER); INSERT INTO c VALUES (1, 0)";

fn check_increments_never_conflict(nodes: &[&Server]) {
    const ROUNDS: usize = 25;
    rows(&mut nodes[0].connect(), COUNTER);
    thread::scope(|scope| {
        for node in nodes {
            scope.spawn(|| {
                let client = &mut node.connect();
                for _ in 0..ROUNDS {
                    let mut transaction = client.transaction().unwrap();
                    let read = transaction
                        .query_one("SELECT n FROM c WHERE id = $1 FOR UPDATE", &[&1_i64]);
                    let next = read.unwrap().get::<_, i64>(0) + 1;
                    transaction
                        .execute("UPDATE c SET n = $1", &[&next])
                        .unwrap();
                    transaction.commit().unwrap();
                }
            });
        }
    });
    let total = (ROUNDS * nodes.len()).to_string();
    assert_eq!(rows(&mut nodes[0].connect(), "SELECT n FROM c"), [total]);
}

fn check_nowait_and_skip_locked(holder: &Server, other: &Server) {
    let (holder, other) = (&mut holder.connect(), &mut other.connect());
    rows(holder, "BEGIN");
    rows(holder, "SELECT n FROM c FOR SHARE");
    rows(other, "SET lock_timeout = 0");
    for before in ["SELECT 1", "BEGIN", "BEGIN; SELECT count(*) FROM c"] {
        rows(other, before);
        assert_eq!(
            failure(other, "SELECT n FROM c FOR UPDATE NOWAIT").0,
            "55P03",
            "{before}"
        );
        rows(other, "ROLLBACK");
    }
    thread::scope(|scope| {
        rows(other, "BEGIN");
        let waiting = scope.spawn(|| rows(other, "SELECT n FROM c FOR UPDATE SKIP LOCKED"));
        rows(holder, "UPDATE c SET n = -1; COMMIT");
        assert_eq!(waiting.join().unwrap(), ["-1"]);
    });
    rows(other, "COMMIT; BEGIN READ ONLY");
    assert_eq!(failure(other, "SELECT n FROM c FOR UPDATE").0, "25006");
    // Outside a transaction the lock ends with the statement.
    assert_eq!(rows(holder, "SELECT n FROM c FOR UPDATE"), ["-1"]);
    rows(other, "ROLLBACK");
    rows(other, "UPDATE c SET n = 0");
}

#[test]
fn a_read_for_update_waits_for_the_write_lock() {
    let server = Server::start();
    check_increments_never_conflict(&[&server; 4]);
    check_nowait_and_skip_locked(&server, &server);
}

#[test]
fn a_read_for_update_takes_the_write_lock_through_a_follower() {
    let cluster = Cluster::start();
    check_increments_never_conflict(&Vec::from_iter(&cluster.nodes));
    let followers = cluster.followers();
    check_nowait_and_skip_locked(&cluster.nodes[followers[0]], &cluster.nodes[followers[1]]);
}
