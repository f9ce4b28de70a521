//! Damage to one node's log or manifest does not spread, and is repaired from the other nodes.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::common::cluster::{Cluster, eventually};
use crate::common::{Server, rows};
use crate::harm::*;
use crate::support::*;

fn insert(server: &Server, count: usize) {
    let mut client = server.connect();
    (0..count).for_each(|_| drop(rows(&mut client, "INSERT INTO t (n) VALUES (1)")));
}

#[test]
fn a_leader_or_a_follower_repairs_any_damage_that_it_finds_at_start() {
    let mut cluster = Cluster::start();
    one(&cluster.nodes[0], TABLE);
    let mut count = 0;
    for (round, harm) in TO_THE_LOG.into_iter().chain(TO_THE_MANIFEST).enumerate() {
        let node = [cluster.leader(), cluster.followers()[0]][round % 2];
        println!("{harm:?} on n{node}");
        insert(&cluster.nodes[node], 5);
        count += 5;
        assert_eq!(
            one(&cluster.nodes[node], "SELECT count(*) FROM t"),
            count.to_string()
        );
        cluster.nodes[node].kill();
        let shard = cluster.nodes[node].data().join("shards/0");
        harm.strike(&shard);
        cluster.restart(node);
        cluster.nodes.iter().for_each(Server::wait_until_healthy);
        assert_eq!(
            one(&cluster.nodes[node], "SELECT count(*) FROM t"),
            count.to_string()
        );
        eventually(
            "the node is repaired, and has deleted the damaged files",
            || {
                let aside = fs::read_dir(shard.join("damaged")).map_or(0, Iterator::count);
                (aside == 0 && cluster.nodes[node].command(&["status"]).status.success())
                    .then_some(())
            },
        );
    }
    assert_same_files(&mut cluster, &[0, 1, 2]);
}

#[test]
fn a_node_that_has_lost_writes_waits_for_one_that_has_them() {
    let mut cluster = Cluster::start();
    let (leader, followers) = cluster.roles();
    let [damaged, behind] = followers[..] else {
        unreachable!()
    };
    one(&cluster.nodes[behind], TABLE);
    cluster.nodes[behind].kill();
    // A checkpoint cannot pass an open snapshot, so only the log will have the writes.
    let mut reader = cluster.nodes[damaged].connect();
    rows(&mut reader, "BEGIN");
    assert_eq!(rows(&mut reader, "SELECT count(*) FROM t"), ["0"]);
    insert(&cluster.nodes[leader], 10);
    cluster.nodes[leader].kill();
    cluster.nodes[damaged].kill();
    let shard = cluster.nodes[damaged].data().join("shards/0");
    let segment = newest_segment(&shard);
    Harm::RotHeader.strike(&shard);
    let evidence = fs::read(&segment).unwrap();
    let log = cluster.nodes[damaged].divert_log();
    followers.iter().for_each(|&node| cluster.restart(node));
    wait_for_words(&log, "gets what it lacks of shard 0 from the others");
    // This is long enough for several elections.
    std::thread::sleep(std::time::Duration::from_secs(3));
    let status = cluster.nodes[behind].shard_status();
    assert!(status.is_object() && status["leader"].is_null(), "{status}");
    assert_eq!(fs::read(&segment).unwrap(), evidence);

    cluster.restart(leader);
    for node in &cluster.nodes {
        node.wait_until_healthy();
        assert_eq!(one(node, "SELECT count(*) FROM t"), "10");
    }
}

#[test]
fn a_node_whose_files_have_every_write_leads_although_its_log_is_damaged() {
    let mut cluster = Cluster::start();
    let (leader, followers) = cluster.roles();
    let [damaged, behind] = followers[..] else {
        unreachable!()
    };
    one(&cluster.nodes[behind], TABLE);
    cluster.nodes[behind].kill();
    insert(&cluster.nodes[leader], 10);
    assert_eq!(one(&cluster.nodes[damaged], "SELECT count(*) FROM t"), "10");
    cluster.nodes[leader].kill();
    // A clean stop ends with a checkpoint.
    assert!(cluster.nodes[damaged].stop().success());
    Harm::RotHeader.strike(&cluster.nodes[damaged].data().join("shards/0"));
    let log = cluster.nodes[damaged].divert_log();
    followers.iter().for_each(|&node| cluster.restart(node));
    wait_for_words(&log, "no commit is lost");
    cluster.nodes[behind].wait_until_healthy();
    assert_eq!(one(&cluster.nodes[behind], "SELECT count(*) FROM t"), "10");
}

#[test]
fn one_good_copy_is_enough_after_every_node_was_killed() {
    let mut cluster = Cluster::start();
    let (leader, followers) = cluster.roles();
    one(&cluster.nodes[leader], TABLE);
    insert(&cluster.nodes[leader], 10);
    for node in [followers[0], followers[1], leader] {
        cluster.nodes[node].kill();
    }
    for (&node, harm) in followers.iter().zip([Harm::RemoveLog, Harm::CutSegment]) {
        harm.strike(&cluster.nodes[node].data().join("shards/0"));
    }
    (0..3).for_each(|node| cluster.restart(node));
    for node in &cluster.nodes {
        node.wait_until_healthy();
        assert_eq!(one(node, "SELECT count(*) FROM t"), "10");
    }
}

#[test]
fn a_follower_catches_up_although_the_entries_that_it_lacks_are_damaged_on_the_others() {
    let mut cluster = Cluster::start();
    let behind = cluster.followers()[0];
    let others = Vec::from_iter((0..3).filter(|&node| node != behind));
    one(&cluster.nodes[behind], TABLE);
    cluster.nodes[behind].kill();
    insert(&cluster.nodes[others[0]], 10);
    let segment = |&node: &usize| newest_segment(&cluster.nodes[node].data().join("shards/0"));
    let segments = Vec::from_iter(others.iter().map(segment));
    // These commits push the earlier entries out of the logs' caches.
    insert_mebibytes(&mut cluster.nodes[others[0]].connect(), 6);
    segments
        .iter()
        .for_each(|path| fs::remove_file(path).unwrap());
    cluster.restart(behind);
    cluster.nodes[behind].wait_until_healthy();
    assert_eq!(one(&cluster.nodes[behind], "SELECT count(*) FROM t"), "16");
    assert_same_files(&mut cluster, &[0, 1, 2]);
}

#[test]
fn a_node_that_has_lost_its_users_lets_nobody_in() {
    let mut cluster = Cluster::start();
    one(
        &cluster.nodes[0],
        "CREATE USER boss PASSWORD 'a long password' SUPERUSER",
    );
    let is_closed = |node: &Server| {
        node.get("/v1/status")
            .is_some_and(|(status, _)| status != 200)
    };
    eventually("a login is needed", || {
        is_closed(&cluster.nodes[0]).then_some(())
    });
    assert!(cluster.nodes[0].stop().success());
    cluster.nodes.iter_mut().for_each(Server::kill);
    Harm::RotManifest.strike(&cluster.nodes[0].data().join("shards/0"));
    cluster.restart(0);
    assert!(is_closed(&cluster.nodes[0]));
}

#[test]
fn a_member_that_has_forgotten_its_votes_refuses_to_start() {
    let mut cluster = Cluster::with(3, &["--shards", "2"]);
    let data = cluster.nodes[2].data().to_owned();
    eventually("it has shard 1", || {
        data.join("shards/1/manifest").exists().then_some(())
    });
    cluster.nodes[2].kill();
    for lost in ["shards/1/seat", "shards/1", "shards/0"] {
        let (path, aside) = (data.join(lost), data.join("aside"));
        fs::rename(&path, &aside).unwrap();
        let mut server = Command::new(env!("CARGO_BIN_EXE_dolerite"))
            .args([
                "serve",
                "--pg",
                "127.0.0.1:0",
                "--http",
                "off",
                "--redis",
                "off",
            ])
            .args(["--bedrock", "off", "--data"])
            .arg(&data)
            .args(cluster.flags_of(2))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
        if lines.any(|line| line.unwrap() == "Ready") {
            server.kill().unwrap();
        }
        let said = String::from_utf8(server.wait_with_output().unwrap().stderr).unwrap();
        assert!(
            said.contains("cannot know how it has voted"),
            "{lost}: {said}"
        );
        let _ = fs::remove_dir_all(&path);
        fs::rename(&aside, &path).unwrap();
    }
    cluster.restart(2);
    cluster.nodes[2].wait_until_healthy();
}
