//! In a cluster the leader ships, and the next one goes on where it ended.

use crate::common::cluster::{Cluster, name, new_peer_address};
use crate::common::{Server, try_rows};
use crate::mock_s3::{Fault, MockS3};
use crate::support::*;

/// Runs `sql` on the leader, and returns that node.
fn write(cluster: &Cluster, sql: &str) -> usize {
    let leader = cluster.leader();
    try_rows(&mut cluster.nodes[leader].connect(), sql).unwrap();
    leader
}

#[test]
fn failovers_leave_no_gap_and_the_backup_restores_as_a_single_node() {
    let s3 = MockS3::start();
    let archive = &s3.archive;
    let mut cluster = Cluster::with(3, &archive.flags(&crate::workload::FREQUENT_BASE_BACKUPS));
    wait_until_shipped(&cluster.nodes[cluster.leader()]);
    let mut moments = Vec::new();
    for round in 1..=3 {
        // The leader dies with entries that it could not ship.
        s3.fail(|method, _| (method == "PUT").then_some(Fault::Refuse));
        write(&cluster, &fill(100, 20_000));
        let leader = write(&cluster, "VACUUM");
        moments.push((now(), (100 * round).to_string()));
        cluster.nodes[leader].kill();
        s3.heal();
        let status = wait_until_shipped(&cluster.nodes[cluster.leader()]);
        assert_eq!(status["timeline"], 1, "{status}");
        cluster.restart(leader);
        cluster.nodes[leader].wait_until_healthy();
    }
    let follower = &cluster.nodes[cluster.followers()[0]];
    wait_for_status(follower, |status| status["state"] == "standby");
    assert_says(
        &archive.verify(Some(follower)).unwrap(),
        "has what the server has",
    );
    drop(cluster);
    for (time, count) in &moments {
        assert_eq!(
            archive.restore(&["--time", time]).read("app", COUNT),
            *count
        );
    }

    let server = archive
        .restore(&[])
        .serve(&archive.flags(&["--backup-take-over"]));
    run(&server, &fill(1, 10));
    assert_eq!(wait_until_shipped(&server)["timeline"], 2);
    assert_eq!(archive.restore(&[]).read("app", COUNT), "301");
}

#[test]
fn a_new_leader_does_not_take_the_backup_back_with_a_flag_that_was_left_in_place() {
    let s3 = MockS3::start();
    let archive = &s3.archive;
    let mut cluster = Cluster::with(3, &archive.flags(&["--backup-take-over"]));
    let leader = write(&cluster, &fill(1, 10));
    wait_until_shipped(&cluster.nodes[leader]);
    eventually(
        "every node has seen that the backup is its cluster's",
        || {
            cluster
                .nodes
                .iter()
                .all(|node| node.data().join("backup-taken-over").exists())
        },
    );
    let successor = archive.serve(&["--backup-take-over"]);
    run(&successor, &fill(50, 10));
    wait_until_shipped(&successor);

    cluster.nodes[leader].kill();
    wait_for_status(&cluster.nodes[cluster.leader()], |status| {
        status["state"] == "refused"
    });
    assert_eq!(archive.restore(&[]).read("app", COUNT), "50");
}

#[test]
fn a_node_that_is_behind_does_not_take_its_own_log_for_the_past() {
    let archive = Archive::in_folder();
    let mut cluster = Cluster::with(3, &archive.flags(&[]));
    wait_until_shipped(&cluster.nodes[write(&cluster, &fill(1, 10))]);
    let behind = cluster.followers()[0];
    assert_eq!(run(&cluster.nodes[behind], COUNT), ["1"]);
    cluster.nodes[behind].kill();
    write(&cluster, &fill(1, 10));
    let in_the_past = format!("BEGIN AS OF TIME '{}'; {COUNT}; COMMIT", now());
    cluster.nodes.iter_mut().for_each(Server::kill);

    cluster.restart(behind);
    let mut local = cluster.nodes[behind].connect();
    try_rows(
        &mut local,
        "SET read_consistency = local; SET statement_timeout = 500",
    )
    .unwrap();
    try_rows(&mut local, &in_the_past).unwrap_err();
    (0..3)
        .filter(|&node| node != behind)
        .for_each(|node| cluster.restart(node));
    cluster.nodes[behind].wait_until_healthy();
    assert_eq!(run(&cluster.nodes[behind], &in_the_past), ["2"]);
}

const FORGETFUL: [&str; 4] = [
    "--backup-interval",
    "1s",
    "--checkpoint-log-size=64KiB",
    "--retained-log=0",
];

/// Kills a follower, and writes until it will need a snapshot. Returns the leader and that node.
fn leave_one_behind(cluster: &mut Cluster) -> (usize, usize) {
    let (leader, behind) = cluster.leader_and_follower();
    wait_until_shipped(&cluster.nodes[leader]);
    cluster.nodes[behind].kill();
    write(cluster, &fill(1, 10));
    let folder = cluster.nodes[leader].data().join("shards/0/log");
    let segments = std::fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let segments = Vec::from_iter(segments.filter(|path| name_of(path).ends_with(".log")));
    eventually("the log that the node needs is purged", || {
        write(cluster, "UPDATE t SET body = randomblob(70000)");
        std::thread::sleep(std::time::Duration::from_millis(50));
        !segments.iter().any(|path| path.exists())
    });
    wait_until_shipped(&cluster.nodes[cluster.leader()]);
    (leader, behind)
}

#[test]
fn a_leader_without_a_majority_ships_its_log_before_it_fills_a_node() {
    let s3 = MockS3::start();
    let mut cluster = Cluster::with(3, &s3.archive.flags(&FORGETFUL));
    let (leader, behind) = leave_one_behind(&mut cluster);
    s3.fail(|method, _| (method == "PUT").then_some(Fault::Refuse));
    let file = cluster.nodes[leader].data().join("databases/app.db");
    eventually("a checkpoint has rows that the backup lacks", || {
        write(&cluster, &fill(5, 100_000));
        file.metadata().unwrap().len() > 4 << 20
    });
    for node in (0..3).filter(|&node| node != behind) {
        cluster.nodes[node].kill();
    }
    s3.heal();

    let log = cluster.nodes[behind].divert_log();
    cluster.restart(leader);
    cluster.restart(behind);
    eventually("the snapshot is on its way", || {
        (std::fs::read_to_string(&log).unwrap()).contains("receiving a snapshot")
    });
    cluster.nodes[behind].kill();
    eventually("the rows are in the backup", || {
        s3.archive.restore(&[]).read("app", COUNT) != "1"
    });
}

#[test]
fn a_node_that_leads_straight_after_its_snapshot_leaves_no_gap() {
    let archive = Archive::in_folder();
    let mut cluster = Cluster::with(3, &archive.flags(&FORGETFUL));
    let (_, behind) = leave_one_behind(&mut cluster);
    write(&cluster, &fill(1, 10));

    let log = cluster.nodes[behind].divert_log();
    cluster.restart(behind);
    let successor = &cluster.nodes[behind];
    successor.wait_until_healthy();
    successor.run(&["cluster", "handover", &name(behind)]);
    let status = wait_until_shipped(successor);
    assert_says(
        &std::fs::read_to_string(log).unwrap(),
        "receiving a snapshot",
    );
    assert_eq!(status["timeline"], 1, "{status}");
}

#[test]
fn a_restored_folder_founds_a_cluster_that_goes_on_with_the_backup() {
    let archive = Archive::in_folder();
    let mut server = archive.serve(&[]);
    run(&server, &fill(5, 10));
    assert!(server.stop().success());

    let peers = [(); 2].map(|()| new_peer_address());
    let join = peers.join(",");
    let flags = |node: usize| archive.flags(&["--peer", &peers[node], "--join", &join]);
    let founder = archive
        .restore(&[])
        .serve(&[flags(0), vec!["--backup-take-over"]].concat());
    let other = Server::with(&flags(1));
    other.wait_until_healthy();
    assert_eq!(run(&other, COUNT), ["5"]);
    assert_eq!(wait_until_shipped(&founder)["timeline"], 2);
    run(&founder, &fill(1, 10));
    wait_until_shipped(&founder);
    assert_eq!(archive.restore(&[]).read("app", COUNT), "6");
}

#[test]
fn a_cluster_recovered_from_one_node_ships_what_the_old_one_could_not() {
    let s3 = MockS3::start();
    let mut cluster = Cluster::with(1, &s3.archive.flags(&[]));
    // A survivor knows the backup by a change in its log, so this one must come after the first snapshot.
    wait_until_shipped(&cluster.nodes[0]);
    write(&cluster, &fill(1, 10));
    wait_until_shipped(&cluster.nodes[0]);
    s3.fail(|method, _| (method == "PUT").then_some(Fault::Refuse));
    // More than one segment of the log.
    write(&cluster, &fill(40, 1_000_000));
    cluster.nodes[0].kill();
    s3.heal();
    let mut recover = std::process::Command::new(crate::common::BINARY);
    recover.args(["cluster", "recover", "--accept-loss", "--data"]);
    outcome(recover.arg(cluster.nodes[0].data())).unwrap();

    cluster.restart(0);
    write(&cluster, &fill(1, 10));
    assert_eq!(wait_until_shipped(&cluster.nodes[0])["timeline"], 1);
    assert_eq!(s3.archive.restore(&[]).read("app", COUNT), "42");
}
