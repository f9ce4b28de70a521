//! Damage to the log or the manifest of a single node, which has no replica to repair it from.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use crate::common::cluster::eventually;
use crate::common::{BINARY, Server, rows, serve_command, try_rows};
use crate::harm::*;
use crate::support::*;

/// A server with one row in its base file, and 20 more commits that are only in its log.
fn loaded() -> (Server, PathBuf, PathBuf) {
    let mut server = Server::start();
    one(&server, &format!("{TABLE}; INSERT INTO t (n) VALUES (0)"));
    assert!(server.stop().success());
    let (log, shard) = (server.divert_log(), server.data().join("shards/0"));
    server.restart();
    let mut client = server.connect();
    for number in 1..=20 {
        rows(&mut client, &format!("INSERT INTO t (n) VALUES ({number})"));
    }
    (server, shard, log)
}

fn recover(server: &Server, flags: &[&str]) -> Output {
    let mut command = Command::new(BINARY);
    command.args(["recover", "--data"]).arg(server.data());
    command.args(flags).output().unwrap()
}

#[track_caller]
fn assert_fails(output: Output, words: &[&str]) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{message}");
    assert!(words.iter().all(|it| message.contains(it)), "{message}");
}

/// `recover` runs first, because `serve` would never exit if the folder were wrongly accepted.
#[track_caller]
fn assert_refused(server: &Server, words: &[&str]) {
    assert_fails(recover(server, &[]), words);
    assert_fails(serve_command(&server.data()).output().unwrap(), words);
}

#[test]
fn a_start_that_would_lose_acknowledged_writes_is_refused_until_the_loss_is_accepted() {
    for harm in TO_THE_LOG {
        println!("{harm:?}");
        let (mut server, shard, _) = loaded();
        server.kill();
        harm.strike(&shard);
        let words = [
            "shards/0/log/",
            "would lose entries",
            "dolerite restore",
            "--accept-loss",
        ];
        assert_refused(&server, &words);

        let accepted = recover(&server, &["--accept-loss"]);
        assert!(accepted.status.success(), "{accepted:?}");
        assert!(String::from_utf8_lossy(&accepted.stderr).contains("dropped entries"));
        server.restart();
        let kept = match harm {
            Harm::CutSegment | Harm::RotSegment => "19|18",
            _ => "1|0",
        };
        assert_eq!(one(&server, "SELECT count(*), max(n) FROM t"), kept);
        one(&server, "INSERT INTO t (n) VALUES (100)");
        server.restart();
        assert_eq!(
            one(&server, "SELECT max(n) FROM t; PRAGMA integrity_check"),
            "100ok"
        );
    }
}

#[test]
fn without_its_manifest_a_folder_needs_a_backup() {
    for harm in TO_THE_MANIFEST {
        let (mut server, shard, _) = loaded();
        // This purges the first segment, after which the log alone cannot replace the manifest.
        assert!(server.stop().success());
        let manifest = fs::read(shard.join("manifest")).unwrap();
        harm.strike(&shard);
        assert_refused(&server, &["shards/0/manifest", "dolerite restore"]);
        assert_fails(recover(&server, &["--accept-loss"]), &["dolerite restore"]);
        fs::write(shard.join("manifest"), manifest).unwrap();
        server.restart();
        assert_eq!(one(&server, "SELECT count(*) FROM t"), "21");
    }
}

#[test]
fn damage_to_a_log_that_a_clean_stop_has_saved_costs_nothing() {
    for harm in TO_THE_LOG {
        println!("{harm:?}");
        let (mut server, shard, _) = loaded();
        assert!(server.stop().success());
        harm.strike(&shard);
        for count in ["22", "23"] {
            server.restart();
            assert_eq!(
                one(
                    &server,
                    "INSERT INTO t (n) VALUES (1); SELECT count(*) FROM t"
                ),
                count
            );
        }
    }
}

#[test]
fn a_write_that_was_torn_before_it_was_acknowledged_is_dropped_and_logged() {
    let (mut server, shard, log) = loaded();
    let watermark = fs::read(shard.join("watermark")).unwrap();
    one(&server, "INSERT INTO t (bulk) VALUES ('unfinished')");
    server.kill();
    let segment = newest_segment(&shard);
    let mut bytes = fs::read(&segment).unwrap();
    let at = bytes
        .windows(10)
        .position(|it| it == b"unfinished")
        .unwrap();
    bytes[at..].fill(0);
    fs::write(segment, bytes).unwrap();
    fs::write(shard.join("watermark"), watermark).unwrap();
    server.restart();
    assert_eq!(one(&server, "SELECT count(*) FROM t"), "21");
    wait_for_words(&log, "dropped the unfinished write");
}

#[test]
fn damage_while_the_server_runs_is_made_harmless() {
    for harm in TO_THE_LOG.into_iter().chain(TO_THE_MANIFEST) {
        println!("{harm:?}");
        let (mut server, shard, log) = loaded();
        harm.strike(&shard);
        wait_for_words(&log, "is damaged");
        wait_for_words(&log, "is sound again");
        // Writes are refused until the server has seen that a missing folder is back.
        eventually("it takes a write", || {
            try_rows(&mut server.connect(), "INSERT INTO t (n) VALUES (21)").ok()
        });
        server.kill();
        let (opened, told) = (recover(&server, &[]), fs::read_to_string(log).unwrap());
        assert!(opened.status.success(), "{opened:?} after {told}");
        server.restart();
        assert_eq!(one(&server, "SELECT count(*) FROM t"), "22");
    }
}
