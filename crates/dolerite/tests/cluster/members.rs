//! `dolerite cluster`, and nodes that come and go while clients write.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::common::cluster::{Cluster, eventually, name};
use crate::common::{BINARY, rows};
use crate::harm::wait_for_words;
use crate::support::*;

#[test]
fn nodes_are_added_and_removed_while_a_client_writes() {
    let mut cluster = Cluster::start();
    let (leader, steady) = cluster.leader_and_follower();
    one(&cluster.nodes[steady], TABLE);
    let load = Load::on(&cluster.nodes[steady]);
    let new = cluster.add(&[]);
    wait_for_voters(&cluster.nodes[steady], &[0, 1, 2, new]);

    cluster.nodes[leader].run(&["cluster", "remove", &name(leader)]);
    let left = Vec::from_iter((0..=new).filter(|&node| node != leader));
    wait_for_voters(&cluster.nodes[steady], &left);
    wait_until_unhealthy(&cluster.nodes[leader], "removed from the cluster");
    cluster.restart(leader);
    wait_until_unhealthy(&cluster.nodes[leader], "removed from the cluster");
    // The new node's --join list includes the node that was removed.
    let last = cluster.add(&[]);
    cluster.nodes[last].wait_until_healthy();

    let count = load.finish();
    assert_eq!(
        one(&cluster.nodes[last], "SELECT count(*), max(n) FROM t"),
        format!("{count}|{count}")
    );
    assert_same_files(&mut cluster, &[&left[..], &[last]].concat());
}

#[test]
fn leadership_follows_handovers_and_priorities() {
    let mut cluster = Cluster::start();
    for node in [2, 1, 0] {
        cluster.nodes[0].run(&["cluster", "handover", &name(node)]);
        assert_eq!(cluster.leader(), node);
    }
    let wait_for_leader = |cluster: &Cluster, node| {
        eventually("the preferred node leads", || {
            (cluster.leader() == node).then_some(())
        });
    };
    cluster.nodes[1].run(&["cluster", "priority", "n2", "5"]);
    wait_for_leader(&cluster, 2);
    assert!(cluster.nodes[2].stop().success());
    assert_ne!(cluster.leader(), 2);
    cluster.restart(2);
    wait_for_leader(&cluster, 2);

    // The preferred node must also lead again if it has missed no entry while it was down.
    cluster.nodes[0].run(&["cluster", "handover", "n0"]);
    one(&cluster.nodes[2], TABLE);
    cluster.restart(2);
    wait_for_leader(&cluster, 2);
}

#[test]
fn a_handover_fails_no_write_that_changes_nothing() {
    let cluster = Cluster::start();
    one(&cluster.nodes[0], TABLE);
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        for server in cluster.nodes.iter().cycle().take(9) {
            let (mut client, is_over) = (server.connect(), &is_over);
            scope.spawn(move || {
                while !is_over.load(SeqCst) {
                    rows(&mut client, "UPDATE t SET n = 1");
                }
            });
        }
        let hand_over =
            |node: usize| cluster.nodes[0].command(&["cluster", "handover", &name(node % 3)]);
        let outputs = Vec::from_iter((0..12).map(hand_over));
        is_over.store(true, SeqCst);
        assert!(
            outputs.iter().all(|output| output.status.success()),
            "{outputs:?}"
        );
    });
}

#[test]
fn a_read_replica_serves_but_has_no_vote() {
    let mut cluster = Cluster::with(1, &[]);
    let replica = cluster.add(&["--read-replica"]);
    cluster.nodes[replica].wait_until_healthy();
    one(
        &cluster.nodes[replica],
        &format!("{TABLE}; INSERT INTO t (n) VALUES (1)"),
    );
    assert_eq!(voters(&cluster.nodes[replica]), ["n0"]);
    assert!(
        cluster.nodes[0]
            .run(&["cluster", "list"])
            .contains("replica")
    );
    assert!(refusal(&cluster.nodes[0], &["cluster", "handover", "n1"]).contains("not a voter"));

    cluster.nodes[replica].kill();
    one(&cluster.nodes[0], "INSERT INTO t (n) VALUES (2)");
    cluster.restart(replica);
    assert_eq!(one(&cluster.nodes[replica], "SELECT sum(n) FROM t"), "3");

    cluster.nodes[0].run(&["cluster", "promote", "n1"]);
    wait_for_voters(&cluster.nodes[0], &[0, 1]);
    cluster.nodes[0].run(&["cluster", "demote", "n0"]);
    assert_eq!(cluster.leader(), 1);
    // The change must outlast a crash, since n0's vote can no longer be had.
    cluster.nodes[0].kill();
    cluster.restart(1);
    cluster.nodes[1].wait_until_healthy();
}

#[test]
fn changes_that_would_break_the_cluster_are_refused() {
    let mut cluster = Cluster::start();
    let (leader, followers) = cluster.roles();
    let message = refusal(&cluster.nodes[0], &["cluster", "remove", "n7"]);
    assert!(
        message.contains("no node is named \"n7\"; there are n0, n1, n2"),
        "{message}"
    );

    cluster.nodes[followers[0]].kill();
    // Well past the time after which a silent node counts as down.
    std::thread::sleep(std::time::Duration::from_secs(4));
    let server = &cluster.nodes[leader];
    assert!(server.run(&["cluster", "list"]).contains("down"));
    assert!(
        refusal(server, &["verify"])
            .contains(&format!("{} could not be checked", name(followers[0])))
    );
    assert!(
        refusal(server, &["cluster", "remove", &name(followers[1])])
            .contains("only 1 can be reached")
    );
    assert!(
        refusal(server, &["cluster", "handover", &name(followers[0])]).contains("can be reached")
    );
    followers
        .iter()
        .for_each(|&node| drop(server.run(&["cluster", "remove", &name(node)])));
    assert!(refusal(server, &["cluster", "remove", &name(leader)]).contains("no voter"));
}

#[test]
fn a_node_that_lost_its_disk_rejoins_as_a_new_member() {
    let mut cluster = Cluster::start();
    let (leader, steady) = cluster.leader_and_follower();
    one(
        &cluster.nodes[leader],
        &format!("{TABLE}; INSERT INTO t (n) VALUES (1)"),
    );
    let identity = |cluster: &Cluster| {
        std::fs::read(cluster.nodes[leader].data().join("shards/node.json")).unwrap()
    };
    let before = identity(&cluster);
    cluster.nodes[leader].kill();
    std::fs::remove_dir_all(cluster.nodes[leader].data()).unwrap();
    cluster.restart(leader);
    cluster.nodes[leader].wait_until_healthy();
    assert_ne!(identity(&cluster), before);

    // With this node down, nothing commits without the new member's vote.
    cluster.nodes[steady].kill();
    one(&cluster.nodes[leader], "INSERT INTO t (n) VALUES (2)");
    assert_eq!(one(&cluster.nodes[leader], "SELECT sum(n) FROM t"), "3");
}

#[test]
fn one_command_recovers_from_a_lost_majority() {
    let mut cluster = Cluster::start();
    let (lost, survivor) = cluster.leader_and_follower();
    let mut client = cluster.nodes[survivor].connect();
    rows(
        &mut client,
        &format!("{TABLE}; INSERT INTO t (n) VALUES (1)"),
    );
    assert_eq!(rows(&mut client, "SELECT n FROM t"), ["1"]);
    let data = cluster.nodes[survivor].data();
    let recover = |flags: &[&str]| {
        let output = Command::new(BINARY)
            .args(["cluster", "recover", "--data"])
            .arg(&data)
            .args(flags)
            .output()
            .unwrap();
        (
            output.status.success(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    assert!(
        matches!(recover(&["--accept-loss"]), (false, told) if told.contains("another server is using"))
    );
    cluster.nodes.iter_mut().for_each(|server| server.kill());
    assert!(
        matches!(recover(&[]), (false, told) if told.contains("are lost") && told.contains("nothing was changed"))
    );
    assert!(recover(&["--accept-loss"]).0);

    cluster.restart(survivor);
    one(&cluster.nodes[survivor], "INSERT INTO t (n) VALUES (2)");
    let log = cluster.nodes[lost].divert_log();
    cluster.restart(lost);
    wait_for_words(&log, "another cluster");
    cluster.nodes[lost].kill();
    std::fs::remove_dir_all(cluster.nodes[lost].data()).unwrap();
    cluster.restart(lost);
    cluster.nodes[lost].wait_until_healthy();
    assert_eq!(one(&cluster.nodes[lost], "SELECT sum(n) FROM t"), "3");
}
