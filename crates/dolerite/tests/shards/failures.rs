//! Shards that lose their leader, or their majority.

use std::process::Command;

use crate::archive::{assert_says, outcome};
use crate::common::cluster::eventually;
use crate::common::{BINARY, failure};
use crate::support::*;

#[test]
fn a_shard_keeps_serving_while_shard_0_has_no_leader() {
    let mut cluster = start(3, &["--shards=3", "--replicas=1", "--lock-timeout=1s"]);
    run(&cluster.nodes[0], "app", "CREATE DATABASE shop");
    run(&cluster.nodes[0], "shop", LEDGER);
    let (first, owner) = (
        leader_of(&cluster.nodes[0], 0),
        leader_of(&cluster.nodes[0], placements(&cluster.nodes[0])["shop"]),
    );
    let far = 3 - first - owner;
    cluster.nodes[first].kill();
    for _ in 0..2 {
        for node in [owner, far] {
            cluster.nodes[node].wait_until_healthy();
            let writes =
                Writer::start(&cluster.nodes[node], "shop").finish(&cluster.nodes[far], "shop");
            assert_eq!(writes.errors, [""; 0]);
        }
        // The second round shows that the nodes remember where the database is.
        [owner, far]
            .into_iter()
            .for_each(|node| cluster.restart(node));
    }
    assert_eq!(
        failure(
            &mut connect(&cluster.nodes[far], "shop"),
            "CREATE DATABASE more"
        )
        .0,
        "40001"
    );
    assert!(!cluster.nodes[far].command(&["status"]).status.success());
    cluster.restart(first);
    cluster.nodes[first].wait_until_healthy();
    run(&cluster.nodes[far], "shop", "CREATE DATABASE more");
}

#[test]
fn a_node_without_the_log_learns_the_outcome_of_its_writes() {
    let mut cluster = start(4, &["--shards=2"]);
    move_to(&cluster.nodes[0], "app", 1);
    run(&cluster.nodes[0], "app", LEDGER);
    let far = node_without_replica(&cluster, 1);
    let writers = Vec::from_iter((0..4).map(|_| Writer::start(&cluster.nodes[far], "app")));
    for _ in 0..3 {
        cluster.restart(leader_of(&cluster.nodes[far], 1));
        writers.iter().for_each(Writer::advance);
        balanced(&cluster, &[0, 1, 2, 3]);
    }
    for writer in writers {
        // Only an answer can be lost with the leader. Whether the write committed is always found out.
        let errors = writer.finish(&cluster.nodes[far], "app").errors;
        assert!(
            errors.iter().all(|error| !error.contains("cannot tell")),
            "{errors:?}"
        );
    }
}

#[test]
fn shards_that_have_lost_their_majority_are_recovered_one_by_one() {
    let mut cluster = start(3, &["--shards=3"]);
    run(
        &cluster.nodes[0],
        "app",
        "CREATE DATABASE a; CREATE DATABASE b",
    );
    for database in ["app", "a", "b"] {
        run(
            &cluster.nodes[0],
            database,
            "CREATE TABLE t(a); INSERT INTO t VALUES (1); SELECT * FROM t",
        );
        run(&cluster.nodes[0], database, "SELECT * FROM t");
    }
    cluster.nodes.iter_mut().for_each(|node| node.kill());
    let data = cluster.nodes[0].data();
    let recover = |flags: &[&str]| {
        outcome(
            Command::new(BINARY)
                .args(["cluster", "recover", "--data"])
                .arg(&data)
                .args(flags),
        )
    };
    assert_says(&recover(&["--accept-loss"]).unwrap_err(), "with --shard");
    assert_says(
        &recover(&["--accept-loss", "--shard=1,7"]).unwrap_err(),
        "no copy of shard 7",
    );
    assert_says(
        &recover(&["--accept-loss", "--shard=0,1,2"]).unwrap(),
        "has shard 2's log up to",
    );
    cluster.restart(0);
    cluster.nodes[0].wait_until_healthy();
    ["n1", "n2"]
        .into_iter()
        .for_each(|lost| drop(cluster.nodes[0].run(&["cluster", "remove", lost])));
    let new = cluster.add(&[]);
    cluster.nodes[new].wait_until_healthy();
    let status = balanced(&cluster, &[0, new]);
    assert!(shards(&status).iter().all(|shard| voters(shard).len() == 2));
    for database in ["app", "a", "b"] {
        assert_eq!(
            run(
                &cluster.nodes[new],
                database,
                "INSERT INTO t VALUES (2); SELECT sum(a) FROM t"
            ),
            ["3"]
        );
    }
}

#[test]
fn a_node_that_has_more_than_the_one_that_was_recovered_halts_and_keeps_it() {
    for shard in [0, 1] {
        let mut cluster = start(3, &["--shards=2"]);
        move_to(&cluster.nodes[0], "app", shard);
        assert!(cluster.nodes[0].stop().success());
        run(&cluster.nodes[1], "app", "CREATE TABLE t(a)");
        run(&cluster.nodes[1], "app", "SELECT * FROM t");
        assert!(cluster.nodes[1].stop().success());
        cluster.nodes[2].kill();
        let mut recover = Command::new(BINARY);
        outcome(
            recover
                .args([
                    "cluster",
                    "recover",
                    "--accept-loss",
                    "--shard=0,1",
                    "--data",
                ])
                .arg(cluster.nodes[0].data()),
        )
        .unwrap();
        cluster.restart(0);
        cluster.nodes[0].wait_until_healthy();
        cluster.restart(1);
        eventually("the other survivor halts", || {
            cluster.nodes[1]
                .get("/health")
                .filter(|(_, reason)| reason.contains("than the node on which that was recovered"))
        });
        assert!(cluster.nodes[1].stop().success());
        let file =
            rusqlite::Connection::open(cluster.nodes[1].data().join("databases/app.db")).unwrap();
        file.execute_batch("SELECT * FROM t").unwrap();
    }
}
