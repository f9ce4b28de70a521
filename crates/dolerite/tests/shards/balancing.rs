//! Nodes that come, go and die, while clients write.

use serde_json::Value;

use crate::common::Server;
use crate::common::cluster::{Cluster, eventually, name};
use crate::support::*;

/// Creates a database in each shard, and starts a writer on it.
fn start_writers(node: &Server, shards: usize) -> Vec<(String, Writer)> {
    let start = |shard| {
        let database = format!("d{shard}");
        run(
            node,
            "app",
            &format!("CREATE DATABASE {database}; ALTER DATABASE {database} SET SHARD {shard}"),
        );
        run(node, &database, LEDGER);
        let writer = Writer::start(node, &database);
        (database, writer)
    };
    (0..shards).map(start).collect()
}

#[track_caller]
fn assert_even(cluster: &Cluster, nodes: &[usize], replicas: usize) -> Value {
    let status = balanced(cluster, nodes);
    let spread = |has: &dyn Fn(&Value, usize) -> bool| {
        let counts = nodes.iter().map(|&node| {
            shards(&status)
                .iter()
                .filter(|shard| has(shard, node))
                .count()
        });
        counts.clone().max().unwrap() - counts.min().unwrap()
    };
    assert!(
        spread(&|shard, node| voters(shard).contains(&node)) <= 1,
        "{status:#}"
    );
    assert!(
        spread(&|shard, node| node_number(&shard["leader"]) == node) <= 1,
        "{status:#}"
    );
    assert!(
        shards(&status)
            .iter()
            .all(|shard| voters(shard).len() == replicas),
        "{status:#}"
    );
    status
}

#[test]
fn replicas_and_leaders_spread_to_new_nodes_and_away_from_a_removed_one() {
    let mut cluster = start(3, &["--shards=6"]);
    assert_even(&cluster, &[0, 1, 2], 3);
    let writers = start_writers(&cluster.nodes[0], 6);
    for _ in 0..2 {
        let node = cluster.add(&[]);
        cluster.nodes[node].wait_until_healthy();
    }
    let status = assert_even(&cluster, &[0, 1, 2, 3, 4], 3);
    for (node, server) in cluster.nodes.iter().enumerate() {
        let has_log = |shard: &usize| {
            std::fs::read_dir(server.data().join(format!("shards/{shard}/log")))
                .is_ok_and(|mut files| files.next().is_some())
        };
        let own = Vec::from_iter(
            (1..6).filter(|&shard| voters(&status["shards"][shard]).contains(&node)),
        );
        eventually("it has only its own shards", || {
            (1..6).filter(has_log).eq(own.clone()).then_some(())
        });
    }

    // The removed node's shards go back to nodes that have had them before.
    cluster.nodes[3].run(&["cluster", "remove", "n3"]);
    let status = assert_even(&cluster, &[0, 1, 2, 4], 3);
    assert_eq!(status["shards"][0]["members"].as_array().unwrap().len(), 4);
    cluster.nodes[0].run(&["cluster", "replicas", "2"]);
    assert_even(&cluster, &[0, 1, 2, 4], 2);
    for (database, writer) in writers {
        assert_eq!(writer.finish(&cluster.nodes[4], &database).errors, [""; 0]);
    }
    cluster.nodes[1].run(&["verify"]);
}

#[test]
fn a_dead_node_s_replicas_are_rebuilt_and_it_gets_new_ones_when_it_is_back() {
    let mut cluster = start(4, &["--shards=4", "--rebuild-after=3s"]);
    let writers = start_writers(&cluster.nodes[0], 4);
    cluster.nodes[3].kill();
    assert_even(&cluster, &[0, 1, 2], 3);
    // Without the rebuild, this would cost the majority of the shards that the dead node had.
    cluster.nodes[2].kill();
    writers.iter().for_each(|(_, writer)| writer.advance());
    cluster.restart(2);
    cluster.restart(3);
    cluster.nodes.iter().for_each(Server::wait_until_healthy);
    assert_even(&cluster, &[0, 1, 2, 3], 3);
    for (database, writer) in writers {
        writer.finish(&cluster.nodes[3], &database);
    }
    cluster.nodes[3].run(&["verify"]);
}

#[test]
fn an_emptied_node_is_filled_again_and_a_read_replica_has_every_shard() {
    let mut cluster = start(3, &["--shards=3"]);
    let writers = start_writers(&cluster.nodes[0], 3);
    cluster.nodes[2].kill();
    std::fs::remove_dir_all(cluster.nodes[2].data()).unwrap();
    cluster.restart(2);
    let replica = cluster.add(&["--read-replica"]);
    cluster.nodes.iter().for_each(Server::wait_until_healthy);
    assert_even(&cluster, &[0, 1, 2], 3);
    cluster.nodes[0].run(&["cluster", "priority", &name(1), "5"]);
    eventually("the preferred node leads every shard", || {
        (0..3)
            .all(|shard| leader_of(&cluster.nodes[0], shard) == 1)
            .then_some(())
    });
    let mut counts = Vec::new();
    for (database, writer) in writers {
        writer.finish(&cluster.nodes[replica], &database);
        counts.push((
            run(
                &cluster.nodes[replica],
                &database,
                "SELECT count(*) FROM ledger",
            ),
            database,
        ));
    }
    (0..3).for_each(|node| cluster.nodes[node].kill());
    for (count, database) in counts {
        assert_eq!(
            run(
                &cluster.nodes[replica],
                &database,
                "SET read_consistency = local; SELECT count(*) FROM ledger"
            ),
            count
        );
    }
}

#[test]
fn a_node_with_a_full_disk_does_not_hold_up_a_repair() {
    let mut cluster = start(5, &["--shards=2", "--replicas=3", "--rebuild-after=1s"]);
    move_to(&cluster.nodes[0], "app", 1);
    run(&cluster.nodes[0], "app", &crate::archive::fill(300, 10_000));
    let status = cluster.nodes[0].cluster_status();
    let (first, members) = (voters(&status["shards"][0]), voters(&status["shards"][1]));
    let victim = *members.difference(&first).next().unwrap();
    // The new node has no vote at all, so the balancer tries it first.
    let full = cluster.add(&[]);
    cluster.nodes[full].wait_until_healthy();
    cluster.nodes[full].limit_file_size(Some(2 << 20));
    cluster.nodes[victim].kill();
    eventually("the replica is rebuilt on a sound node", || {
        let now = voters(&cluster.nodes[full].cluster_status()["shards"][1]);
        (now.len() == 3 && !now.contains(&victim) && !now.contains(&full)).then_some(())
    });
}
