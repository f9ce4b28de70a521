//! Faults of the disk, as `/health`, the status, the metrics and the log report them.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::common::cluster::eventually;
use crate::common::faulty_sync::{FaultySync, SyncFault};
use crate::common::{Server, failure, rows};

const INSERT: &str = "INSERT INTO t VALUES (1)";

fn logging(mut server: Server) -> (Server, PathBuf) {
    let log = server.divert_log();
    server.restart();
    rows(&mut server.connect(), "CREATE TABLE t(a)");
    (server, log)
}

#[track_caller]
fn wait_for_line(log: &Path, words: &str) {
    let has_it = || {
        fs::read_to_string(log)
            .unwrap()
            .contains(words)
            .then_some(())
    };
    eventually(&format!("the log says {words:?}"), has_it);
}

/// Waits until the status, the metrics and the log report a fault.
#[track_caller]
fn assert_reported(server: &Server, log: &Path, kind: &str, words: &str) {
    eventually(&format!("there is a fault of the kind {kind}"), || {
        let (metrics, status) = (server.metrics(), server.command(&["status"]));
        let is_told = metrics.sum(&format!("fault{{kind=\"{kind}\"}}")) == 1.0
            && metrics.sum("shard_has_fault") >= 1.0
            && status.status.code() == Some(1)
            && String::from_utf8_lossy(&status.stdout).contains(words);
        is_told.then_some(())
    });
    wait_for_line(log, words);
}

/// Waits until a fault is reported and has taken the node out of service.
#[track_caller]
pub fn assert_out_of_service(server: &Server, log: &Path, kind: &str, words: &str) {
    assert_reported(server, log, kind, words);
    let (_, reason) = eventually("/health fails", || {
        (server.get("/health")).filter(|(status, reason)| *status == 503 && reason.contains(words))
    });
    let folder = server.scratch().file_name().unwrap().to_str().unwrap();
    assert!(
        !reason.contains(folder) && !reason.contains("shards"),
        "{reason}"
    );
}

/// Waits for recovery without sending a write, since a load balancer would send none either.
#[track_caller]
pub fn wait_until_faults_clear(server: &Server) {
    server.wait_until_healthy();
    eventually("no fault is left", || {
        (server.metrics().sum("shard_has_fault") == 0.0).then_some(())
    });
}

fn with_faulty_syncs() -> (Server, PathBuf, FaultySync) {
    let (server, syncs) = FaultySync::serve(&[]);
    let (server, log) = logging(server);
    (server, log, syncs)
}

#[test]
fn a_sync_that_fails_is_reported_until_the_disk_works_again() {
    let (mut server, log, syncs) = with_faulty_syncs();
    syncs.inject(SyncFault::Fail);
    failure(&mut server.connect(), INSERT);
    assert_out_of_service(&server, &log, "log", "Input/output error");
    let failures = || server.metrics().sum("log_sync_failures_total");
    eventually("the server has tried by itself", || {
        (failures() >= 3.0).then_some(())
    });
    assert_eq!(server.get("/health").unwrap().0, 503);

    syncs.heal();
    wait_until_faults_clear(&server);
    rows(&mut server.connect(), "INSERT INTO t VALUES (2)");
    server.restart();
    assert_eq!(rows(&mut server.connect(), "SELECT a FROM t"), ["2"]);
}

#[test]
fn a_sync_that_hangs_is_reported_before_it_ends() {
    let (server, log, syncs) = with_faulty_syncs();
    syncs.inject(SyncFault::Hang);
    let mut client = server.connect();
    let writer = std::thread::spawn(move || rows(&mut client, INSERT));
    assert_out_of_service(&server, &log, "disk_hangs", "the disk hangs");
    assert!(!writer.is_finished());
    assert_eq!(rows(&mut server.connect(), "SELECT count(*) FROM t"), ["0"]);

    syncs.heal();
    writer.join().unwrap();
    wait_until_faults_clear(&server);
    wait_for_line(&log, "slow disk");
    assert!(server.metrics().sum("slow_syncs_total") >= 1.0);
}

#[test]
fn a_damaged_database_is_a_fault_but_leaves_the_node_in_service() {
    let (mut server, log) = logging(Server::start());
    rows(&mut server.connect(), INSERT);
    assert!(server.stop().success());
    let file = fs::File::options()
        .write(true)
        .open(server.data().join("databases/app.db"));
    file.unwrap().write_all_at(b"rot", 6000).unwrap();
    server.restart();
    failure(&mut server.connect(), "SELECT a FROM t");
    assert_reported(&server, &log, "damage", "damaged");
    assert_eq!(server.get("/health").unwrap().0, 200);
    let metrics = server.metrics();
    let counts = [
        "damaged_pages",
        "pages_found_damaged_total",
        "pages_repaired_total",
    ];
    assert_eq!(counts.map(|name| metrics.sum(name)), [1.0, 1.0, 0.0]);
    let listed = &server.cluster_status()["damage"]["databases"];
    assert_eq!(*listed, json!([{"name": "app", "pages": 1}]));
    let printed = String::from_utf8(server.command(&["status"]).stdout).unwrap();
    assert!(
        printed.contains("Database app: damaged pages: 1"),
        "{printed}"
    );
}

#[test]
fn a_log_that_cannot_grow_is_reported_until_it_can() {
    let (mut server, log) = logging(Server::start());
    server.limit_file_size(Some(2 << 20));
    failure(
        &mut server.connect(),
        "INSERT INTO t VALUES (randomblob(3000000))",
    );
    assert_out_of_service(&server, &log, "log", "File too large");
    server.limit_file_size(None);
    wait_until_faults_clear(&server);
    wait_for_line(&log, "the log can be written again");
}

#[test]
fn failing_checkpoints_are_a_fault_but_leave_the_node_in_service() {
    let (server, log) = logging(Server::with(&["--checkpoint-log-size=64KiB"]));
    let obstacle = server.data().join("shards/0/manifest.new");
    eventually("no manifest is being written", || {
        fs::create_dir(&obstacle).ok()
    });
    rows(
        &mut server.connect(),
        "INSERT INTO t VALUES (randomblob(100000))",
    );
    assert_reported(&server, &log, "checkpoint", "checkpoints fail");
    assert!(server.metrics().sum("checkpoint_failures_total") >= 1.0);
    assert_eq!(server.get("/health").unwrap().0, 200);
    fs::remove_dir(obstacle).unwrap();
    wait_until_faults_clear(&server);
}

#[test]
fn a_data_folder_that_is_moved_away_takes_no_writes_until_it_is_back() {
    let (mut server, log) = logging(Server::start());
    let (mut client, aside) = (server.connect(), server.scratch().join("aside"));
    fs::rename(server.data(), &aside).unwrap();
    assert_out_of_service(&server, &log, "data_folder", "No such file");
    assert!(failure(&mut client, INSERT).1.contains("data folder"));
    // As when a volume is unmounted from under its mount point.
    fs::create_dir(server.data()).unwrap();
    eventually("the other folder is noticed", || {
        server
            .get("/health")
            .filter(|(_, reason)| reason.contains("another folder"))
    });

    fs::rename(&aside, server.data()).unwrap();
    wait_until_faults_clear(&server);
    wait_for_line(&log, "a fault has ended");
    rows(&mut client, INSERT);
    server.restart();
    assert_eq!(rows(&mut server.connect(), "SELECT count(*) FROM t"), ["1"]);
}

#[test]
fn no_commit_is_acknowledged_into_a_log_that_was_removed() {
    let (mut server, _) = logging(Server::start());
    let mut client = server.connect();
    rows(&mut client, INSERT);
    let checkpoints = server.metrics().sum("checkpoints_total");
    for file in fs::read_dir(server.data().join("shards/0/log")).unwrap() {
        // A checkpoint may be removing it too.
        let _ = fs::remove_file(file.unwrap().path());
    }
    // Unless the server has noticed by itself, and has gone on in a new segment.
    let expected = 1 + usize::from(client.simple_query(INSERT).is_ok());
    wait_until_faults_clear(&server);
    eventually("what the log had is saved", || {
        let saved = fs::metadata(server.data().join("databases/app.db")).map_or(0, |it| it.len());
        (saved > 0 && server.metrics().sum("checkpoints_total") > checkpoints).then_some(())
    });
    server.restart();
    assert_eq!(
        rows(&mut server.connect(), "SELECT count(*) FROM t"),
        [expected.to_string()]
    );
}
