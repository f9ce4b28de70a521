//! Nodes that die, freeze or fill their disks.

use std::process::Command;

use rustix::process::{Signal, kill_process};

use crate::common::cluster::{Cluster, eventually};
use crate::common::{failure, rows, try_rows};
use crate::support::*;

#[test]
fn a_write_that_no_majority_has_is_never_acknowledged() {
    let mut cluster = Cluster::with(3, &["--election-timeout=300ms"]);
    let (leader, followers) = cluster.roles();
    let mut client = cluster.nodes[leader].connect();
    rows(
        &mut client,
        &format!("{TABLE}; INSERT INTO t (n) VALUES (1); SET lock_timeout = '2s'"),
    );
    followers
        .iter()
        .for_each(|&node| cluster.nodes[node].kill());
    let (code, message) = failure(&mut client, "INSERT INTO t (n) VALUES (2)");
    // The code is 40001 if the leader had already noticed that it was alone.
    assert!(["08007", "40001"].contains(&&*code), "{code}: {message}");

    cluster.nodes[leader].kill();
    followers.iter().for_each(|&node| cluster.restart(node));
    one(&cluster.nodes[followers[0]], "INSERT INTO t (n) VALUES (3)");
    cluster.restart(leader);
    assert_eq!(
        one(&cluster.nodes[leader], "SELECT group_concat(n) FROM t"),
        "1,3"
    );
    assert_same_files(&mut cluster, &[0, 1, 2]);
}

#[test]
fn a_node_that_is_cut_off_does_not_deny_a_database_that_it_has_missed() {
    let mut cluster = Cluster::start();
    let (leader, followers) = cluster.roles();
    cluster.nodes[followers[0]].kill();
    rows(&mut cluster.nodes[leader].connect(), "CREATE DATABASE late");
    cluster.nodes[leader].kill();
    cluster.nodes[followers[1]].kill();
    cluster.restart(followers[0]);

    let url = cluster.nodes[followers[0]].url("late");
    let connect = || postgres::Client::connect(&url, postgres::NoTls);
    let error = connect().err().expect("the node lacks the database");
    assert_eq!(error.code().unwrap().code(), "57P03", "{error:?}");
    cluster.restart(leader);
    eventually("the database", || connect().ok());
}

#[test]
fn a_rolling_restart_fails_no_request_on_the_nodes_that_stay_up() {
    let mut cluster = Cluster::start();
    one(&cluster.nodes[0], TABLE);
    let mut count = 0;
    for _ in 0..3 {
        let (leader, followers) = cluster.roles();
        let loads = Vec::from_iter(followers.iter().map(|&node| Load::on(&cluster.nodes[node])));
        assert!(cluster.nodes[leader].stop().success());
        // A leader waits for a successor before it exits, so there is no election to wait for.
        let successor = cluster.nodes[followers[0]].shard_status()["leader"].clone();
        assert_ne!(successor, format!("n{leader}"));
        cluster.restart(leader);
        cluster.nodes[leader].wait_until_healthy();
        count += loads.into_iter().map(Load::finish).sum::<u64>();
    }
    assert_eq!(
        one(&cluster.nodes[0], "SELECT count(*) FROM t"),
        count.to_string()
    );
}

#[test]
fn a_leader_with_a_full_disk_steps_down_and_needs_no_repair() {
    let mut cluster = Cluster::start();
    let (leader, follower) = cluster.leader_and_follower();
    one(
        &cluster.nodes[leader],
        &format!("{TABLE}; INSERT INTO t (n) VALUES (1)"),
    );
    cluster.nodes[leader].limit_file_size(Some(4096));
    // The leader cannot write this commit to its own log, but the followers can write it to theirs.
    let mut client = cluster.nodes[follower].connect();
    let second = try_rows(&mut client, "INSERT INTO t (n) VALUES (2)");
    wait_until_unhealthy(&cluster.nodes[leader], "cannot write");
    assert_ne!(cluster.leader(), leader);
    rows(&mut client, "INSERT INTO t (n) VALUES (3)");
    assert!(refusal(&cluster.nodes[leader], &["status"]).contains("cannot write"));

    cluster.nodes[leader].limit_file_size(None);
    cluster.nodes[leader].wait_until_healthy();
    second.unwrap();
    assert_eq!(
        one(&cluster.nodes[leader], "SELECT group_concat(n) FROM t"),
        "1,2,3"
    );
    cluster.restart(leader);
    assert_same_files(&mut cluster, &[0, 1, 2]);
}

#[test]
fn a_large_transaction_causes_no_election_and_never_shows_in_part() {
    let mut cluster = Cluster::with(3, &["--page-memory=16MiB", "--election-timeout=2s"]);
    let (leader, follower) = cluster.leader_and_follower();
    let mut client = cluster.nodes[leader].connect();
    rows(&mut client, TABLE);
    let status = |cluster: &Cluster, key: &str| {
        cluster.nodes[follower].shard_status()[key]
            .as_u64()
            .unwrap()
    };
    let mut reader = cluster.nodes[follower].connect();
    rows(&mut reader, "SELECT 1 FROM t; SET read_consistency = local");
    let term = status(&cluster, "term");
    let writing = std::thread::spawn(move || (insert_mebibytes(&mut client, 100), client).1);
    let first_seen = eventually("there are rows", || {
        rows(&mut reader, "SELECT count(*) FROM t")
            .pop()
            .filter(|count| count != "0")
    });
    assert_eq!(first_seen, "100");
    let mut client = writing.join().unwrap();
    assert_eq!(status(&cluster, "term"), term);

    // The leader dies when a part of the next one is committed.
    let applied = status(&cluster, "applied");
    let writing =
        std::thread::spawn(move || try_rows(&mut client, "INSERT INTO t SELECT * FROM t").is_ok());
    while status(&cluster, "applied") < applied + 3 {}
    cluster.nodes[leader].kill();
    let is_acknowledged = writing.join().unwrap();
    let count = one(&cluster.nodes[follower], "SELECT count(*) FROM t");
    assert!(
        count == "200" || count == "100" && !is_acknowledged,
        "{count}"
    );
    one(&cluster.nodes[follower], "INSERT INTO t (n) VALUES (1)");
    cluster.restart(leader);
    assert_same_files(&mut cluster, &[0, 1, 2]);
}

#[test]
fn a_frozen_leaders_open_transaction_is_rolled_back() {
    let mut cluster = Cluster::start();
    let (leader, follower) = cluster.leader_and_follower();
    let mut client = cluster.nodes[leader].connect();
    rows(&mut client, TABLE);
    rows(&mut client, "BEGIN IMMEDIATE; INSERT INTO t (n) VALUES (1)");
    kill_process(cluster.nodes[leader].pid(), Signal::STOP).unwrap();
    eventually("another node leads", || {
        let now = cluster.nodes[follower].shard_status()["leader"].clone();
        (now.is_string() && now != format!("n{leader}")).then_some(())
    });
    one(&cluster.nodes[follower], "INSERT INTO t (n) VALUES (2)");
    kill_process(cluster.nodes[leader].pid(), Signal::CONT).unwrap();
    // The silent client does not keep the node from applying the new leader's entries.
    assert_eq!(
        one(&cluster.nodes[leader], "SELECT group_concat(n) FROM t"),
        "2"
    );
    assert_eq!(failure(&mut client, "COMMIT").0, "40001");
    assert_same_files(&mut cluster, &[0, 1, 2]);
}

#[test]
fn a_node_put_back_to_an_old_copy_of_its_folder_does_not_take_part() {
    let mut cluster = Cluster::with(3, &["--election-timeout=3s"]);
    let (leader, followers) = cluster.roles();
    let [node, other] = followers[..] else {
        unreachable!()
    };
    let (data, copy) = (
        cluster.nodes[node].data(),
        cluster.nodes[node].scratch().join("copy"),
    );
    cluster.nodes[node].kill();
    assert!(
        Command::new("cp")
            .arg("-a")
            .args([&data, &copy])
            .status()
            .unwrap()
            .success()
    );
    cluster.restart(node);
    cluster.nodes[other].kill();
    one(&cluster.nodes[leader], TABLE);
    cluster.restart(other);
    cluster.nodes[other].wait_until_healthy();

    cluster.nodes[node].kill();
    std::fs::remove_dir_all(&data).unwrap();
    std::fs::rename(&copy, &data).unwrap();
    cluster.restart(node);
    wait_until_unhealthy(&cluster.nodes[node], "entries that it once acknowledged");
}

#[test]
fn a_follower_that_has_restarted_refuses_an_old_copy_for_good() {
    let mut cluster = Cluster::start();
    cluster.nodes[0].run(&["cluster", "handover", "n0"]);
    let [holder, copied, behind] = [0, 1, 2];
    one(&cluster.nodes[holder], TABLE);
    let (data, copy) = (
        cluster.nodes[copied].data(),
        cluster.nodes[copied].scratch().join("copy"),
    );
    assert!(cluster.nodes[copied].stop().success());
    let status = Command::new("cp").arg("-a").args([&data, &copy]).status();
    assert!(status.unwrap().success());
    cluster.restart(copied);
    one(&cluster.nodes[copied], "INSERT INTO t (n) VALUES (1)");
    cluster.nodes[copied].wait_until_healthy();
    // Followers hear of each other ten times a second, and write that down once a second.
    std::thread::sleep(std::time::Duration::from_secs(4));
    assert!(cluster.nodes[behind].stop().success());
    one(&cluster.nodes[holder], "INSERT INTO t (n) VALUES (2)");
    cluster.nodes[holder].kill();
    cluster.nodes[copied].kill();
    std::fs::remove_dir_all(&data).unwrap();
    std::fs::rename(&copy, &data).unwrap();

    // These two would elect a leader that lacks the second row.
    cluster.restart(behind);
    cluster.restart(copied);
    wait_until_unhealthy(&cluster.nodes[copied], "old copy");
    cluster.nodes[behind].kill();
    cluster.restart(copied);
    wait_until_unhealthy(&cluster.nodes[copied], "old copy");

    cluster.nodes[copied].kill();
    std::fs::remove_dir_all(&data).unwrap();
    (0..3).for_each(|node| cluster.restart(node));
    cluster.nodes[copied].wait_until_healthy();
    assert_eq!(one(&cluster.nodes[copied], "SELECT sum(n) FROM t"), "3");
}
