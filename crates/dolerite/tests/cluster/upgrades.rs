//! Rolling upgrades, in a cluster whose nodes support different cluster versions.
//!
//! A node without `--max-cluster-version` is this release, at version 2. A debug build plays a later release when
//! the flag names a higher version.

use std::time::Duration;

use crate::common::cluster::{Cluster, eventually, name};
use crate::common::{Server, serve_command};
use crate::harm::wait_for_words;
use crate::support::*;

fn version_of(server: &Server) -> Option<u64> {
    server.cluster_status()["cluster_version"].as_u64()
}

/// Stops `node` cleanly, and starts it as a release that supports versions up to `newest`.
fn upgrade(cluster: &mut Cluster, node: usize, newest: u64) {
    assert!(cluster.nodes[node].stop().success());
    start_as(cluster, node, newest);
}

fn start_as(cluster: &mut Cluster, node: usize, newest: u64) {
    let mut flags = cluster.flags_of(node);
    flags.push(format!("--max-cluster-version={newest}"));
    let server = &mut cluster.nodes[node];
    server.restart_with(&Vec::from_iter(flags.iter().map(String::as_str)));
    server.wait_until_healthy();
    assert_eq!(server.cluster_status()["max_cluster_version"], newest);
}

/// A leader raises the version within a few heartbeats, so this waits for many more than that.
#[track_caller]
fn assert_version_stays(cluster: &Cluster, version: u64) {
    std::thread::sleep(Duration::from_secs(2));
    assert_eq!(version_of(&cluster.nodes[cluster.leader()]), Some(version));
}

#[track_caller]
fn wait_for_version(cluster: &Cluster, version: u64) {
    for server in &cluster.nodes {
        eventually(&format!("a node is at version {version}"), || {
            version_of(server).filter(|&found| found == version)
        });
    }
}

#[test]
fn writes_go_on_through_a_rolling_upgrade_and_the_version_rises_after_the_last_node() {
    let mut cluster = Cluster::with(3, &["--shards=2"]);
    one(&cluster.nodes[0], TABLE);
    let mut count = 0;
    for node in 0..3 {
        assert_version_stays(&cluster, 2);
        let load = Load::on(&cluster.nodes[(node + 1) % 3]);
        upgrade(&mut cluster, node, 3);
        count += load.finish();
    }
    wait_for_version(&cluster, 3);
    assert_eq!(
        one(&cluster.nodes[2], "SELECT count(*) FROM t"),
        count.to_string()
    );
}

#[test]
fn the_version_waits_for_a_read_replica_that_is_older_or_down() {
    let mut cluster = Cluster::with(1, &[]);
    let [first, second] = [(); 2].map(|()| cluster.add(&["--read-replica"]));
    cluster.nodes.iter().for_each(Server::wait_until_healthy);
    upgrade(&mut cluster, 0, 4);
    upgrade(&mut cluster, first, 4);
    assert_version_stays(&cluster, 2);

    // Until the version has risen, a node can go back to the earlier release.
    upgrade(&mut cluster, first, 2);
    upgrade(&mut cluster, first, 4);

    // Every node now supports version 4, but one is down and might come back with an older release.
    cluster.nodes[first].kill();
    std::thread::sleep(Duration::from_secs(2));
    upgrade(&mut cluster, second, 4);
    assert_version_stays(&cluster, 2);

    // One node that is held back holds the whole cluster, until that node is removed.
    start_as(&mut cluster, first, 3);
    wait_for_version(&cluster, 3);
    assert_version_stays(&cluster, 3);
    cluster.nodes[0].run(&["cluster", "remove", &name(first)]);
    eventually("the version rises", || {
        version_of(&cluster.nodes[second]).filter(|&found| found == 4)
    });
}

#[test]
fn a_node_that_is_too_old_is_refused_at_start_and_at_joining() {
    let mut cluster = Cluster::with(2, &[]);
    one(&cluster.nodes[0], TABLE);
    (0..2).for_each(|node| upgrade(&mut cluster, node, 3));
    wait_for_version(&cluster, 3);
    one(
        &cluster.nodes[1],
        "INSERT INTO t (n) VALUES (7); SELECT n FROM t",
    );

    cluster.nodes[1].wait_until_healthy();
    assert!(cluster.nodes[1].stop().success());
    let mut downgraded = serve_command(&cluster.nodes[1].data());
    let output = downgraded.args(cluster.flags_of(1)).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success());
    assert!(
        message.contains("the cluster is at version 3") && message.contains("upgrade this node"),
        "{message}"
    );

    // The refusal has not harmed the folder, and a restart of all nodes does not lower the version.
    let log = cluster.nodes[0].divert_log();
    cluster.nodes[0].restart();
    start_as(&mut cluster, 1, 3);
    assert_eq!(one(&cluster.nodes[1], "SELECT n FROM t"), "7");
    wait_for_version(&cluster, 3);

    let new = cluster.add(&[]);
    wait_until_unhealthy(&cluster.nodes[new], "upgrade this node");
    wait_for_words(&log, "upgrade that node");
    assert_eq!(
        cluster.nodes[0].shard_status()["members"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    upgrade(&mut cluster, new, 3);
    assert_eq!(one(&cluster.nodes[new], "SELECT n FROM t"), "7");
}
