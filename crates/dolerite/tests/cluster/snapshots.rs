//! Raft snapshots, for a node that is new or that needs entries which have been purged.

use rustix::process::{Signal, kill_process};
use std::os::unix::fs::FileExt;

use crate::common::cluster::{Cluster, eventually};
use crate::common::{Server, rows};
use crate::support::*;

const TIGHT: [&str; 4] = [
    "--page-memory=16MiB",
    "--checkpoint-log-size=8MiB",
    "--retained-log=0",
    "--election-timeout=2s",
];

fn anonymous_mebibytes(server: &Server) -> u64 {
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", server.pid().as_raw_pid())).unwrap();
    let line = status
        .lines()
        .find(|line| line.starts_with("RssAnon"))
        .unwrap();
    line.split_whitespace()
        .nth(1)
        .unwrap()
        .parse::<u64>()
        .unwrap()
        >> 10
}

#[test]
fn a_new_node_is_filled_under_load_in_bounded_memory_with_no_election() {
    let mut cluster = Cluster::with(1, &TIGHT);
    let mut client = cluster.nodes[0].connect();
    rows(&mut client, TABLE);
    (0..40).for_each(|_| insert_mebibytes(&mut client, 8));
    let term = cluster.nodes[0].shard_status()["term"].clone();
    let load = Load::on(&cluster.nodes[0]);
    let new = cluster.add(&[]);
    let mut most = 0;
    eventually("the new node votes", || {
        most = cluster
            .nodes
            .iter()
            .map(anonymous_mebibytes)
            .fold(most, u64::max);
        (voters(&cluster.nodes[0]).len() == 2).then_some(())
    });
    let count = load.finish();
    println!("{most} MiB at most, to send 320 MiB beside {count} writes");
    assert!(most < 160, "{most} MiB");
    assert_eq!(cluster.nodes[0].shard_status()["term"], term);
    assert_eq!(
        one(&cluster.nodes[new], "SELECT count(*) FROM t"),
        (count + 320).to_string()
    );
    assert_same_files(&mut cluster, &[0, 1]);
}

#[test]
fn a_leader_keeps_no_more_of_its_entries_than_they_take_compressed() {
    let cluster = Cluster::with(1, &TIGHT);
    let mut client = cluster.nodes[0].connect();
    rows(
        &mut client,
        "CREATE TABLE t AS SELECT 0 AS n, '' AS letters",
    );
    for _ in 0..300 {
        rows(
            &mut client,
            "UPDATE t SET n = n + 1, letters = printf('%.*c', 500000, char(65 + n % 26))",
        );
    }
    let used = anonymous_mebibytes(&cluster.nodes[0]);
    assert!(
        used < 80,
        "{used} MiB, after 150 MB that compress to almost nothing"
    );
}

/// Writes until the log has been purged of all that it held.
fn outrun_the_log(leader: &Server) {
    let segments = || {
        let names = std::fs::read_dir(leader.data().join("shards/0/log")).unwrap();
        let names = names.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        Vec::from_iter(names.filter(|name| name.ends_with(".log")))
    };
    let (before, mut client) = (segments(), leader.connect());
    eventually("the log is purged", || {
        rows(&mut client, "UPDATE t SET bulk = randomblob(1000000)");
        std::thread::sleep(std::time::Duration::from_millis(100));
        segments()
            .iter()
            .all(|name| !before.contains(name))
            .then_some(())
    });
}

#[test]
fn a_node_that_is_far_behind_gets_a_snapshot_and_keeps_its_sessions() {
    let mut cluster = Cluster::with(
        3,
        &[TIGHT[0], TIGHT[1], TIGHT[2], "--election-timeout=400ms"],
    );
    let behind = cluster.followers()[0];
    let steady = (behind + 1) % 3;
    let log = cluster.nodes[behind].divert_log();
    cluster.restart(behind);
    let mut reader = cluster.nodes[behind].connect();
    rows(
        &mut reader,
        &format!("{TABLE}; INSERT INTO t (n) VALUES (1)"),
    );
    rows(&mut reader, "CREATE DATABASE gone");
    assert_eq!(rows(&mut reader, "SELECT n FROM t"), ["1"]);

    kill_process(cluster.nodes[behind].pid(), Signal::STOP).unwrap();
    for change in [
        "DROP DATABASE gone",
        "CREATE DATABASE new",
        "ALTER TABLE t ADD extra DEFAULT 5",
    ] {
        one(&cluster.nodes[steady], change);
    }
    // What the leader had already sent must be purged too.
    (0..2).for_each(|_| outrun_the_log(&cluster.nodes[steady]));
    kill_process(cluster.nodes[behind].pid(), Signal::CONT).unwrap();

    assert_eq!(rows(&mut reader, "SELECT n, extra FROM t"), ["1|5"]);
    assert_eq!(rows(&mut reader, "SHOW DATABASES"), ["app", "new"]);
    assert!(
        std::fs::read_to_string(log)
            .unwrap()
            .contains("receiving a snapshot")
    );
    cluster.restart(behind);
    assert_same_files(&mut cluster, &[0, 1, 2]);
    assert!(
        !cluster.nodes[behind]
            .data()
            .join("databases/gone.db")
            .exists()
    );
}

#[test]
fn an_import_reaches_every_node() {
    let mut cluster = Cluster::start();
    let (leader, followers) = cluster.roles();
    let path = cluster.nodes[0].scratch().join("source.db");
    let source = rusqlite::Connection::open(&path).unwrap();
    let fill = "CREATE VIRTUAL TABLE doc USING fts5(body, tokenize = 'porter'); INSERT INTO doc VALUES ('running');
                CREATE TABLE bulk AS SELECT randomblob(5000000)";
    source.execute_batch(fill).unwrap();
    cluster.nodes[followers[1]].kill();
    cluster.nodes[followers[0]].run(&["import", "docs", path.to_str().unwrap()]);
    cluster.nodes[leader].kill();
    cluster.restart(followers[1]);
    for node in followers {
        cluster.nodes[node].wait_until_healthy();
        let mut client =
            postgres::Client::connect(&cluster.nodes[node].url("docs"), postgres::NoTls).unwrap();
        assert_eq!(
            rows(&mut client, "SELECT body FROM doc WHERE doc MATCH 'run'"),
            ["running"]
        );
    }
}

#[test]
fn a_snapshot_with_a_damaged_page_waits_for_its_repair() {
    let mut cluster = Cluster::with(1, &[]);
    one(
        &cluster.nodes[0],
        &format!("{TABLE}; INSERT INTO t (bulk) VALUES ('marker')"),
    );
    assert!(cluster.nodes[0].stop().success());
    let path = cluster.nodes[0].data().join("databases/app.db");
    let bytes = std::fs::read(&path).unwrap();
    let offset = bytes.windows(6).position(|it| it == b"marker").unwrap() as u64;
    let file = std::fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(b"M", offset).unwrap();
    let log = cluster.nodes[0].divert_log();
    cluster.restart(0);
    let new = cluster.add(&[]);
    let complaints = || {
        let text = std::fs::read_to_string(&log).unwrap();
        text.matches("cannot send a snapshot: page 2 of").count()
    };
    eventually("the snapshot fails", || (complaints() > 0).then_some(()));

    file.write_all_at(b"m", offset).unwrap();
    cluster.nodes[new].wait_until_healthy();
    assert_eq!(one(&cluster.nodes[new], "SELECT bulk FROM t"), "marker");
    assert_eq!(complaints(), 1);
}
