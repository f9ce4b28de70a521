//! How nodes form a cluster, and find each other again after they have moved or lost their disks.

use crate::common::cluster::{Cluster, SECRET, eventually, init, new_peer_address};
use crate::common::{Server, rows, serve_command};
use crate::support::*;

#[test]
fn three_nodes_form_one_cluster_and_hold_the_same_bytes() {
    let mut cluster = Cluster::start();
    let leader = cluster.leader();
    for server in &cluster.nodes {
        assert_eq!(voters(server), ["n0", "n1", "n2"]);
        assert_eq!(server.shard_status()["leader"], format!("n{leader}"));
    }
    let mut client = cluster.nodes[leader].connect();
    rows(
        &mut client,
        "CREATE TABLE ev (at DEFAULT CURRENT_TIMESTAMP, k DEFAULT (randomblob(8)))",
    );
    rows(&mut client, "INSERT INTO ev DEFAULT VALUES");
    rows(
        &mut client,
        "INSERT INTO ev (k) SELECT random() FROM (VALUES (1), (2), (3))",
    );
    rows(&mut client, "PRAGMA page_size = 1024");
    rows(&mut client, "VACUUM");
    let all = "SELECT at, hex(k) FROM ev";
    let expected = rows(&mut client, all);
    assert_eq!(expected.len(), 4);

    assert!(cluster.nodes[0].run(&["verify"]).contains("on n0, n1, n2"));
    let status = cluster.nodes[1].run(&["status"]);
    assert!(
        status.contains(&format!("leader n{leader}")) && status.contains(&cluster.peers[2]),
        "{status}"
    );
    (0..3).for_each(|node| cluster.restart(node));
    for server in &cluster.nodes {
        server.wait_until_healthy();
        assert_eq!(rows(&mut server.connect(), all), expected);
    }
    assert_same_files(&mut cluster, &[0, 1, 2]);
}

fn single_node_with_data() -> Server {
    let server = Server::start();
    rows(
        &mut server.connect(),
        &format!("{TABLE}; INSERT INTO t (n) VALUES (7)"),
    );
    rows(&mut server.connect(), "CREATE DATABASE other");
    server
}

#[test]
fn a_single_node_with_data_grows_into_a_cluster() {
    let mut first = single_node_with_data();
    let peer = new_peer_address();
    first.restart_with(&["--node=n0", "--peer", &peer]);
    first.wait_until_healthy();
    let load = Load::on(&first);
    let join = |name| {
        Server::with(&[
            "--node",
            name,
            "--peer",
            &new_peer_address(),
            "--join",
            &peer,
        ])
    };
    let others = [join("n1"), join("n2")];
    wait_for_voters(&first, &[0, 1, 2]);
    let count = load.finish() + 1;

    first.kill();
    for server in &others {
        server.wait_until_healthy();
        assert_eq!(one(server, "SELECT count(*) FROM t"), count.to_string());
        assert_eq!(
            rows(&mut server.connect(), "SHOW DATABASES"),
            ["app", "other"]
        );
    }
    let alone = serve_command(&first.data()).output().unwrap();
    assert!(String::from_utf8_lossy(&alone.stderr).contains("belongs to a cluster; pass --peer"));
    let renamed = serve_command(&first.data())
        .args(["--node=n9", "--peer", &peer])
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&renamed.stderr).contains("belongs to the node \"n0\""));
}

#[test]
fn of_the_founders_the_one_with_data_is_the_source() {
    let peers = [(); 3].map(|()| new_peer_address());
    // Each list has stray spaces and commas, and leaves out the node's own address.
    let others = |own: usize| format!("{}, {},", peers[(own + 1) % 3], peers[(own + 2) % 3]);
    let empty = [0, 1].map(|node| Server::with(&["--peer", &peers[node], "--join", &others(node)]));
    wait_until_unhealthy(&empty[0], "joining");
    let mut full = single_node_with_data();
    full.restart_with(&["--peer", &peers[2], "--join", &others(2)]);
    for server in &empty {
        server.wait_until_healthy();
        assert_eq!(one(server, "SELECT n FROM t"), "7");
    }
}

#[test]
fn a_node_with_data_of_its_own_is_not_let_in_and_keeps_it() {
    let cluster = Cluster::with(1, &[]);
    let mut stranger = single_node_with_data();
    stranger.restart_with(&[
        SECRET,
        "--peer",
        &new_peer_address(),
        "--join",
        &cluster.peers[0],
    ]);
    wait_until_unhealthy(&stranger, "it has databases of its own");
    assert_eq!(voters(&cluster.nodes[0]), ["n0"]);
    stranger.restart_with(&[]);
    assert_eq!(one(&stranger, "SELECT n FROM t"), "7");
}

#[test]
fn nodes_return_on_new_addresses() {
    let mut cluster = Cluster::start();
    one(&cluster.nodes[0], TABLE);
    for moved in [&[1][..], &[0, 1, 2]] {
        moved.iter().for_each(|&node| cluster.nodes[node].kill());
        moved
            .iter()
            .for_each(|&node| cluster.peers[node] = new_peer_address());
        moved.iter().for_each(|&node| cluster.restart(node));
        for server in &cluster.nodes {
            server.wait_until_healthy();
        }
        one(&cluster.nodes[1], "INSERT INTO t (n) VALUES (1)");
        eventually("the membership has the new addresses", || {
            let list = cluster.nodes[2].run(&["cluster", "list"]);
            cluster
                .peers
                .iter()
                .all(|peer| list.contains(peer))
                .then_some(())
        });
    }
    assert_eq!(one(&cluster.nodes[2], "SELECT count(*) FROM t"), "2");
}

#[test]
fn a_founder_that_lost_its_disk_does_not_start_a_second_cluster() {
    let peer = new_peer_address();
    let mut first = Server::with(&["--node=n0", "--peer", &peer]);
    wait_until_it_says(&first, "dolerite cluster init");
    assert!(init(&first.data()).status.success());
    first.wait_until_healthy();
    let again = init(&first.data());
    assert!(String::from_utf8_lossy(&again.stderr).contains("already belongs to a cluster"));
    let join = |name| {
        Server::with(&[
            "--node",
            name,
            "--peer",
            &new_peer_address(),
            "--join",
            &peer,
        ])
    };
    let mut others = [join("n1"), join("n2")];
    wait_for_voters(&others[0], &[0, 1, 2]);
    one(
        &others[0],
        &format!("{TABLE}; INSERT INTO t (n) VALUES (7)"),
    );
    others.iter_mut().for_each(Server::kill);
    // A --join list with only the node's own address counts as empty.
    for join in [&[][..], &["--join", &peer]] {
        first.kill();
        std::fs::remove_dir_all(first.data()).unwrap();
        first.restart_with(&[&["--node=n0", "--peer", &peer], join].concat());
        wait_until_it_says(&first, "dolerite cluster init");
        wait_until_unhealthy(&first, "dolerite cluster init");
    }
    others.iter_mut().for_each(Server::restart);
    first.wait_until_healthy();
    assert_eq!(one(&first, "SELECT n FROM t"), "7");
}

#[test]
fn an_emptied_majority_does_not_start_a_second_cluster() {
    let mut cluster = Cluster::start();
    one(&cluster.nodes[2], TABLE);
    cluster.nodes.iter_mut().for_each(Server::kill);
    for node in [0, 1] {
        std::fs::remove_dir_all(cluster.nodes[node].data()).unwrap();
        cluster.restart(node);
    }
    wait_until_it_says(&cluster.nodes[0], "start a member of the cluster");
    cluster.restart(2);
    for node in [0, 1] {
        wait_until_it_says(&cluster.nodes[node], "dolerite cluster recover");
    }
}

#[track_caller]
fn wait_until_it_says(server: &Server, words: &str) {
    let says_so = || server.shard_status()["fault"].to_string().contains(words);
    eventually(words, || says_so().then_some(()));
}

#[test]
fn wrong_flags_are_named() {
    for (flags, words) in [
        (&["--join=127.0.0.1:1"][..], "--peer"),
        (&["--peer=nowhere"], "is not HOST:PORT"),
        (
            &["--peer=127.0.0.1:0", "--join=127.0.0.1:1,http://a:1"],
            "is not HOST:PORT",
        ),
        (
            &["--peer=127.0.0.1:0", "--admin-password=a password"],
            "--cluster-secret",
        ),
        (
            &["--peer=127.0.0.1:0", "--max-cluster-version=1"],
            "this release supports cluster version 2",
        ),
        (&["--peer=0.0.0.0:0"], "set --cluster-secret"),
        (&["--peer=127.0.0.1:0", "--node=a b"], "is not a node name"),
        (
            &["--peer=127.0.0.1:0", "--election-timeout=1ms"],
            "from 100ms to 60s",
        ),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let output = serve_command(folder.path()).args(flags).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && message.contains(words),
            "{flags:?}: {message}"
        );
    }
}
