//! What a restore gives, what it refuses, and how long the history is kept.

use std::fs;
use std::process::Command;
use std::time::Instant;

use postgres::{Client, NoTls};

use crate::common::{BINARY, Server, rows, serve_command};
use crate::support::*;

#[test]
fn a_clean_stop_ships_the_rest_and_a_restored_server_has_everything() {
    let archive = Archive::in_folder();
    let mut server = archive.serve(&["--backup-interval", "1h"]);
    run(
        &server,
        "CREATE VIRTUAL TABLE doc USING fts5(body, tokenize='porter')",
    );
    run(&server, "INSERT INTO doc VALUES ('running')");
    run(&server, "CREATE DATABASE empty");
    run(
        &server,
        "SET synchronous_commit = off; INSERT INTO doc VALUES ('runs')",
    );
    assert!(status(&server)["lag_entries"].as_u64() > Some(0));
    assert!(server.stop().success());

    let restored = archive.restore(&[]);
    assert_says(&restored.output, "timeline 1");
    assert_says(&restored.output, "app: commit 3");
    assert_eq!(restored.names(), ["app", "empty"]);
    let server = restored.serve(&[]);
    assert_eq!(
        run(&server, "SELECT count(*) FROM doc WHERE doc MATCH 'run'"),
        ["2"]
    );
    assert!(status(&server).is_null());
}

#[test]
fn one_database_comes_back_with_its_grants() {
    let archive = Archive::in_folder();
    let mut server = Server::with(&archive.flags(&["--admin-password", "secret"]));
    let log_in = |server: &Server, user: &str, database: &str| {
        Client::connect(
            &format!("postgres://{user}:secret@{}/{database}", server.pg),
            NoTls,
        )
    };
    let mut admin = log_in(&server, "admin", "app").unwrap();
    rows(
        &mut admin,
        "CREATE DATABASE shop; CREATE USER ann PASSWORD 'secret'",
    );
    rows(&mut admin, "GRANT READ ON DATABASE shop TO ann");
    rows(&mut log_in(&server, "admin", "shop").unwrap(), &fill(7, 10));
    let before_the_drop = now();
    rows(&mut admin, "DROP DATABASE shop");
    assert!(server.stop().success());

    let refusal = archive.try_restore(&["--database", "shop"]).unwrap_err();
    assert_says(&refusal, "no database \"shop\"");
    let by_commit = archive.restore(&["--database", "shop", "--commit", "1"]);
    assert_eq!(by_commit.read("shop", COUNT), "7");
    let refusal = archive
        .try_restore(&["--database", "shop", "--commit", "2"])
        .unwrap_err();
    assert_says(&refusal, "its last is 1");

    let restored = archive.restore(&["--database", "shop", "--time", &before_the_drop]);
    assert_eq!(restored.names(), ["_system", "shop"]);
    let server = restored.serve(&[]);
    assert_eq!(
        rows(&mut log_in(&server, "ann", "shop").unwrap(), COUNT),
        ["7"]
    );
    assert!(log_in(&server, "nobody", "shop").is_err());
}

#[test]
fn a_backup_that_starts_late_or_misses_a_vacuum_still_restores() {
    let archive = Archive::in_folder();
    let mut server = Server::start();
    run(&server, &fill(100, 1000));
    run(&server, "VACUUM");
    server.restart_with(&archive.flags(&[]));
    run(&server, &fill(1, 10));
    wait_until_shipped(&server);
    assert_eq!(archive.restore(&[]).read("app", COUNT), "101");

    // Without a backup, the log does not get the file that a VACUUM makes.
    server.restart_with(&[]);
    run(&server, &fill(1, 10));
    run(&server, "VACUUM");
    server.restart_with(&archive.flags(&[]));
    run(&server, &fill(1, 10));
    let status = wait_until_shipped(&server);
    assert!(
        status["timeline"] == 2 && status["gap"].is_object(),
        "{status}"
    );
    assert!(archive.restore(&[]).file("app") == export(&server, "app"));
}

#[test]
fn a_time_outside_the_backup_gets_the_range_that_is_kept() {
    let archive = Archive::in_folder();
    let server = archive.serve(&[]);
    run(&server, &fill(1, 10));
    let first = wait_until_shipped(&server)["last_snapshot"].take();
    for time in ["2001-02-03 04:05:06", "2999-01-01T00:00:00+02:00"] {
        let refusal = archive.try_restore(&["--time", time]).unwrap_err();
        assert_says(
            &refusal,
            &format!("which holds {} to 2", first.as_str().unwrap()),
        );
    }
    assert_says(
        &archive.try_restore(&["--time", "noon"]).unwrap_err(),
        "is not a time",
    );
    let as_typed = now().replace('T', " ").replace('Z', "");
    assert_eq!(
        archive.restore(&["--time", &as_typed]).read("app", COUNT),
        "1"
    );
}

#[test]
fn a_restore_overwrites_nothing_and_one_cut_short_is_not_served() {
    let archive = Archive::in_folder();
    assert_says(
        &archive.try_restore(&[]).unwrap_err(),
        "there is no backup at",
    );
    let mut server = archive.serve(&[]);
    run(&server, &fill(3, 10));
    assert!(server.stop().success());
    let refusal = outcome(&mut archive.restore_command(&server.data(), &[])).unwrap_err();
    assert_says(&refusal, "is not empty");
    server.restart();
    assert_eq!(run(&server, COUNT), ["3"]);

    let folder = scratch();
    fs::create_dir_all(folder.path().join("restoring/shards")).unwrap();
    assert_says(
        &outcome(&mut serve_command(folder.path())).unwrap_err(),
        "was not finished",
    );
    outcome(&mut archive.restore_command(folder.path(), &[])).unwrap();
    assert!(folder.path().join("databases/app.db").exists());
}

#[test]
fn a_url_that_cannot_work_is_refused_before_any_request() {
    let (s3, folder) = (crate::mock_s3::MockS3::start(), scratch());
    let endpoint = &s3.archive.s3_flags()[..2];
    for (url, cause) in [
        ("s3://backups/x", "there are no credentials"),
        ("/var/backups", "file:///ABSOLUTE/PATH"),
        ("file://backups/x", "file:///ABSOLUTE/PATH"),
        ("s3://key:secret@backups/x", "s3://BUCKET/PREFIX"),
        ("s3://{backups}/x", "is not the name of a bucket"),
        (&format!("file://{BINARY}/x"), "is a file"),
    ] {
        let data = folder.path().join("data");
        let (mut serve, mut restore) = (serve_command(&data), Command::new(BINARY));
        serve.args(["--backup", url]);
        restore
            .args(["restore", "--from", url, "--data"])
            .arg(&data);
        for command in [&mut serve, &mut restore] {
            // Should the guard fail, a request for a role would go to the mock too.
            command
                .env_clear()
                .env("AWS_METADATA_ENDPOINT", &endpoint[1])
                .args(endpoint);
            let refusal = mistake(command);
            assert_says(&refusal, cause);
            assert!(!refusal.contains("secret") && !data.exists());
        }
    }
    assert_eq!(s3.state().requests, []);
}

fn check_retention(archive: &Archive) {
    let server = archive.serve(&[
        "--backup-retention",
        "1s",
        "--backup-snapshot-interval",
        "200ms",
    ]);
    let mut client = server.connect();
    rows(&mut client, &fill(1, 10));
    let oldest = now();
    let mut moments = Vec::new();
    eventually("the first moment expires", || {
        rows(&mut client, &fill(1, 10));
        moments.push((Instant::now(), now(), rows(&mut client, COUNT).remove(0)));
        let is_due = moments.len() % 20 == 0;
        is_due
            && archive
                .try_restore(&["--time", &oldest])
                .is_err_and(|error| error.contains("is outside"))
    });
    // Segments are deleted last.
    let snapshot = wait_until_shipped(&server)["last_snapshot"].take();
    eventually("another snapshot", || {
        rows(&mut client, "CREATE TABLE other(x); DROP TABLE other");
        status(&server)["last_snapshot"] != snapshot
    });
    let last = (Instant::now(), now(), rows(&mut client, COUNT).remove(0));
    drop(server);
    let is_kept = |(at, ..): &&(Instant, _, _)| at.elapsed().as_secs() < 1;
    let first_kept = moments.iter().find(is_kept);
    for (_, time, count) in first_kept.into_iter().chain([&last]) {
        assert_eq!(
            archive.restore(&["--time", time]).read("app", COUNT),
            *count
        );
    }
}

#[test]
fn retention_deletes_only_what_no_kept_moment_needs() {
    let archive = Archive::in_folder();
    check_retention(&archive);
    assert_ne!(name_of(&archive.files("log")[0]), "0000000000000001");
}

#[test]
#[ignore = "needs tests/s3/run"]
fn retention_works_in_real_s3() {
    check_retention(&Archive::in_real_s3());
}
