//! `BEGIN AS OF`, and `CREATE DATABASE … FROM`.

use postgres::{Client, NoTls};
use serde_json::{Value, json};

use crate::common::cluster::Cluster;
use crate::common::{Server, failure, rows, seeded};
use crate::mock_s3::{Fault, MockS3};
use crate::support::*;
use crate::workload::{CONTENTS, FREQUENT_BASE_BACKUPS, Moment, record, steps};

fn commit_number(client: &mut Client) -> String {
    rows(client, "SHOW commit_number").remove(0)
}

#[track_caller]
fn as_of(client: &mut Client, point: &str, sql: &str) -> Vec<String> {
    rows(client, &format!("BEGIN AS OF {point}; {sql}; COMMIT"))
}

#[track_caller]
fn assert_fails(client: &mut Client, sql: &str, words: &str) {
    assert_says(&failure(client, sql).1, words);
}

fn check_every_moment(flags: &[&str]) {
    let (archive, mut random) = (Archive::in_folder(), seeded());
    let mut server = archive.serve(flags);
    let mut moments = record(&mut server, &mut random, steps());
    random.shuffle(&mut moments);
    let mut client = server.connect();
    for Moment {
        time,
        databases,
        changed,
    } in &moments
    {
        let app = &databases["app"];
        let point = match random.bool() {
            true => format!("TIME '{time}'"),
            false => format!("COMMIT {}", app.commit),
        };
        let seen = as_of(
            &mut client,
            &point,
            &format!("SHOW commit_number; {CONTENTS}; PRAGMA integrity_check"),
        );
        assert!(seen == [&*app.commit, &app.contents, "ok"], "{point}");

        rows(
            &mut client,
            &format!("CREATE DATABASE branch FROM {changed} AS OF TIME '{time}'"),
        );
        assert!(
            export(&server, "branch") == *databases[changed].file,
            "{changed} at {time}"
        );
        rows(&mut client, "DROP DATABASE branch");
    }
}

#[test]
fn every_moment_can_be_read_and_branched_across_snapshots() {
    check_every_moment(&FREQUENT_BASE_BACKUPS);
}

#[test]
fn every_moment_can_be_read_and_branched_from_one_snapshot() {
    check_every_moment(&["--checkpoint-log-size", "1MiB"]);
}

#[test]
fn a_transaction_in_the_past_is_read_only_and_holds_nobody_up() {
    let archive = Archive::in_folder();
    // Nothing after the start is shipped, so all of this comes from the local log.
    let server = archive.serve(&["--backup-interval", "1h"]);
    let mut client = server.connect();
    rows(
        &mut client,
        "CREATE TABLE t(a INTEGER); INSERT INTO t VALUES (1)",
    );
    let first = commit_number(&mut client);
    rows(
        &mut client,
        "CREATE TEMP TABLE mine AS SELECT 7; ALTER TABLE t ADD b TEXT DEFAULT 'x'",
    );
    assert_eq!(client.query("SELECT * FROM t", &[]).unwrap()[0].len(), 2);

    client
        .execute(&format!("BEGIN AS OF COMMIT {first}"), &[])
        .unwrap();
    assert_eq!(commit_number(&mut client), first);
    let old = client.query("SELECT * FROM t", &[]).unwrap();
    assert!(old[0].len() == 1 && old[0].get::<_, i64>(0) == 1);
    run(&server, "INSERT INTO t VALUES (2, 'y')");
    run(&server, "VACUUM");
    assert_eq!(rows(&mut client, COUNT), ["1"]);
    assert_eq!(failure(&mut client, "DELETE FROM t").0, "25006");
    rows(&mut client, "ROLLBACK");

    assert_eq!(
        rows(&mut client, "SELECT * FROM t; SELECT * FROM mine"),
        ["1|x", "2|y", "7"]
    );
    let batch = format!(
        "DELETE FROM t; COMMIT; BEGIN READ ONLY AS OF COMMIT {first}; {COUNT}; COMMIT; {COUNT}"
    );
    assert_eq!(rows(&mut client, &batch), ["1", "0"]);
    assert_eq!(
        as_of(
            &mut client,
            "COMMIT 0",
            "SELECT count(*) FROM sqlite_schema"
        ),
        ["0"]
    );
}

#[test]
fn a_point_that_cannot_be_reached_says_why() {
    let mut server = Server::start();
    run(&server, &fill(1, 10));
    run(&server, &fill(1, 10));
    for sql in [
        "BEGIN AS OF COMMIT 1",
        "CREATE DATABASE b FROM app AS OF COMMIT 1",
    ] {
        assert_fails(&mut server.connect(), sql, "start it with --backup");
    }
    assert_fails(
        &mut server.connect(),
        "CREATE DATABASE b FROM gone",
        "does not exist",
    );
    assert!(server.stop().success());

    let archive = Archive::in_folder();
    server.restart_with(&archive.flags(&[]));
    wait_until_shipped(&server);
    let (before_b, client) = (now(), &mut server.connect());
    rows(client, "CREATE DATABASE b");
    for (sql, words) in [
        ("BEGIN AS OF COMMIT 1", "holds commits 2 to 2"),
        ("BEGIN AS OF COMMIT 3", "its last is 2"),
        ("BEGIN AS OF COMMIT 1.5", "not a commit number"),
        (
            "BEGIN AS OF TIME '2001-01-01'",
            "is outside the backup, which holds 2",
        ),
        ("BEGIN AS OF TIME '2999-01-01'", "is outside the backup"),
        ("BEGIN AS OF TIME 'soon'", "is not a time"),
        ("BEGIN AS OF 2", "expected COMMIT or TIME"),
        ("CREATE DATABASE c FROM gone", "holds no database \"gone\""),
        ("CREATE DATABASE c FROM _system", "does not exist"),
        ("CREATE DATABASE b FROM app", "already exists"),
        (
            &format!("CREATE DATABASE c FROM b AS OF TIME '{before_b}'"),
            "did not exist at",
        ),
    ] {
        assert_fails(client, sql, words);
        assert_eq!(rows(client, COUNT), ["2"]);
    }
    rows(client, "CREATE DATABASE IF NOT EXISTS b FROM app");
    assert!(export(&server, "b").is_empty());
}

#[test]
fn history_is_fetched_once_and_only_for_the_database_that_is_read() {
    let s3 = MockS3::start();
    let mut server = Server::start();
    run(&server, &fill(20, 100_000));
    run(&server, "CREATE DATABASE large");
    rows(&mut connect(&server, "large"), &fill(100, 100_000));
    server.restart_with(&s3.archive.flags(&["--checkpoint-log-size", "64KiB"]));
    wait_until_shipped(&server);
    for _ in 0..20 {
        run(&server, &fill(1, 50_000));
        wait_until_shipped(&server);
    }
    let mut client = server.connect();
    s3.fail(|_, _| Some(Fault::Refuse));
    assert_fails(&mut client, "BEGIN AS OF COMMIT 21", "403");
    s3.heal();

    s3.state().bytes_served = 0;
    assert_eq!(as_of(&mut client, "COMMIT 21", COUNT), ["40"]);
    let first = std::mem::take(&mut s3.state().bytes_served);
    assert!((2_000_000..3_500_000).contains(&first), "{first}");
    for commit in (1..21).rev() {
        assert_eq!(
            as_of(&mut client, &format!("COMMIT {commit}"), COUNT),
            [(19 + commit).to_string()]
        );
    }
    let later = s3.state().bytes_served;
    // At most the log, which checkpoints may have purged since.
    assert!(later < 1_100_000, "{later}");

    // What is cached needs no store, and a session can give up on one that hangs.
    s3.fail(|_, _| Some(Fault::Hang));
    assert_eq!(as_of(&mut client, "COMMIT 5", COUNT), ["24"]);
    rows(&mut client, "SET statement_timeout = 100");
    assert_eq!(
        failure(&mut client, &format!("BEGIN AS OF TIME '{}'", now())).0,
        "57014"
    );
}

#[test]
fn open_transactions_cannot_grow_the_cache_without_bound() {
    let archive = Archive::in_folder();
    let server = archive.serve(&["--history-cache-size", "1MiB"]);
    run(&server, &fill(20, 100_000));
    run(&server, &fill(1, 10));
    let (mut one, mut other) = (server.connect(), server.connect());
    rows(&mut one, "BEGIN AS OF COMMIT 1");
    assert_fails(&mut other, "BEGIN AS OF COMMIT 2", "--history-cache-size");
    assert_eq!(as_of(&mut other, "COMMIT 1", COUNT), ["20"]);
    rows(&mut one, "COMMIT");
    assert_eq!(as_of(&mut other, "COMMIT 2", COUNT), ["21"]);
}

#[test]
fn a_branch_is_independent_and_needs_no_backup() {
    let mut server = Server::start();
    let mut client = server.connect();
    rows(&mut client, "SET synchronous_commit = off");
    rows(&mut client, &fill(500, 1000));
    rows(&mut client, "CREATE DATABASE b FROM app");
    rows(&mut connect(&server, "b"), "DELETE FROM t WHERE id > 10");
    run(&server, &fill(1, 10));
    server.restart();
    assert_eq!(run(&server, COUNT), ["501"]);
    assert_eq!(
        rows(
            &mut connect(&server, "b"),
            &format!("{COUNT}; PRAGMA integrity_check")
        ),
        ["10", "ok"]
    );
}

#[test]
fn a_dropped_database_comes_back_but_its_past_is_not_its_namesakes() {
    let archive = Archive::in_folder();
    let server = Server::with(&archive.flags(&["--admin-password", "secret"]));
    let log_in = |user: &str, database: &str| {
        Client::connect(
            &format!("postgres://{user}:secret@{}/{database}", server.pg),
            NoTls,
        )
        .unwrap()
    };
    let admin = &mut log_in("admin", "app");
    rows(
        admin,
        "CREATE DATABASE shop; CREATE USER ann PASSWORD 'secret'",
    );
    rows(&mut log_in("admin", "shop"), &fill(3, 10));
    rows(&mut log_in("admin", "shop"), &fill(4, 10));
    let before_the_drop = now();
    rows(admin, "DROP DATABASE shop");
    rows(
        admin,
        "CREATE DATABASE early FROM shop AS OF COMMIT 1; CREATE DATABASE shop FROM shop",
    );
    assert_eq!(rows(&mut log_in("admin", "early"), COUNT), ["3"]);

    rows(admin, "GRANT READ ON DATABASE shop TO ann");
    let ann = &mut log_in("ann", "shop");
    assert_eq!(as_of(ann, "COMMIT 0", COUNT), ["7"]);
    assert_fails(
        &mut log_in("admin", "shop"),
        &format!("BEGIN AS OF TIME '{before_the_drop}'"),
        "did not exist at",
    );
    assert_eq!(failure(ann, "CREATE DATABASE mine FROM shop").0, "42501");
}

#[test]
fn a_restored_server_sees_the_commits_that_it_descends_from() {
    let archive = Archive::in_folder();
    let mut first = archive.serve(&[]);
    run(&first, &fill(1, 10));
    let early = now();
    run(&first, &fill(10, 10));
    let abandoned = now();
    assert!(first.stop().success());
    let second = archive
        .restore(&["--time", &early])
        .serve(&archive.flags(&["--backup-take-over"]));
    wait_until_shipped(&second);
    run(&second, &fill(100, 10));
    let client = &mut second.connect();
    assert_eq!(as_of(client, &format!("TIME '{abandoned}'"), COUNT), ["11"]);
    assert_eq!(as_of(client, "COMMIT 2", COUNT), ["101"]);
    assert_eq!(
        as_of(client, "COMMIT 0", "SELECT count(*) FROM sqlite_schema"),
        ["0"]
    );
}

#[test]
fn a_follower_reads_the_past_and_its_branch_reaches_every_node() {
    let archive = Archive::in_folder();
    let cluster = Cluster::with(3, &archive.flags(&[]));
    wait_until_shipped(&cluster.nodes[cluster.leader()]);
    let client = &mut cluster.nodes[cluster.followers()[0]].connect();
    rows(client, &fill(30, 100_000));
    let (first, point) = (
        export(&cluster.nodes[0], "app"),
        format!("COMMIT {}", commit_number(client)),
    );
    rows(client, "DELETE FROM t WHERE id > 5");
    assert_eq!(as_of(client, &point, COUNT), ["30"]);
    assert_eq!(
        failure(client, &format!("BEGIN AS OF {point}; DELETE FROM t")).0,
        "25006"
    );
    rows(client, "ROLLBACK");
    rows(
        client,
        &format!("CREATE DATABASE old FROM app AS OF {point}; CREATE DATABASE new FROM app"),
    );
    for node in &cluster.nodes {
        assert!(export(node, "old") == first);
        assert_eq!(rows(&mut connect(node, "new"), COUNT), ["5"]);
    }
    assert_says(
        &archive.verify(Some(&cluster.nodes[0])).unwrap(),
        "has what the server has",
    );
}

#[test]
fn a_libsql_client_reads_the_past_too() {
    let archive = Archive::in_folder();
    let server = archive.serve(&[]);
    run(&server, &fill(1, 10));
    run(&server, &fill(2, 10));
    let execute = |sql| json!({"type": "execute", "stmt": {"sql": sql}});
    let requests = ["BEGIN AS OF COMMIT 1", COUNT, "COMMIT", COUNT].map(execute);
    let request =
        ureq::post(format!("http://{}/v2/pipeline", server.http)).content_type("application/json");
    let reply = request
        .send(json!({"requests": requests}).to_string())
        .unwrap();
    let reply: Value = serde_json::from_reader(reply.into_body().into_reader()).unwrap();
    let count = |step: usize| &reply["results"][step]["response"]["result"]["rows"][0][0]["value"];
    assert!(count(1) == "1" && count(3) == "3", "{reply}");
}

#[test]
fn a_restored_server_without_a_snapshot_of_its_own_shows_what_was_served_then() {
    let s3 = MockS3::start();
    let mut first = s3.archive.serve(&[]);
    run(&first, &fill(1, 10));
    let early = now();
    run(&first, &fill(10, 10));
    let late = now();
    assert!(first.stop().success());

    let restored = s3.archive.restore(&["--time", &early]);
    s3.fail(|method, name| {
        (method == "PUT" && name.contains("snapshots")).then_some(Fault::Refuse)
    });
    let second = restored.serve(&s3.archive.flags(&["--backup-take-over"]));
    wait_for_status(&second, |status| status["timeline"] == 2);
    assert_eq!(
        as_of(&mut second.connect(), &format!("TIME '{late}'"), COUNT),
        ["11"]
    );
}
