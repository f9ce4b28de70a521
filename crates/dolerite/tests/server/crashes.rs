//! kill -9: every acknowledged transaction is there afterwards, and none is there in part.

use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use crate::common::{Server, rows, seeded, serve_command};
use crate::load::{Load, TIGHT_BUDGETS};
use crate::support::{fails, one, run, series};

fn kill_repeatedly(flags: &[&str], kills: usize) {
    let mut random = seeded();
    let mut server = Server::with(flags);
    let load = Load::new(&server, &mut random);
    for _ in 0..kills {
        let duration = Duration::from_millis(random.u64(..400));
        load.run_until(&mut server, duration, Server::kill);
        if random.bool() {
            // Once more, in recovery or in the checkpoint that follows it.
            let mut command = serve_command(&server.data());
            let mut child = command.args(flags).stdout(Stdio::null()).spawn().unwrap();
            sleep(Duration::from_millis(random.u64(..60)));
            assert_eq!(child.try_wait().unwrap(), None);
            child.kill().unwrap();
            child.wait().unwrap();
        }
        server.restart();
        let mut client = server.connect();
        load.check(|sql| rows(&mut client, sql));
    }
}

#[test]
fn kills_among_checkpoints_spills_and_vacuums_lose_nothing() {
    kill_repeatedly(&TIGHT_BUDGETS, 15);
}

#[test]
fn kills_with_everything_still_in_the_log_lose_nothing() {
    kill_repeatedly(&[], 4);
}

#[test]
fn an_open_transaction_leaves_no_trace() {
    let mut server = Server::with(&TIGHT_BUDGETS);
    let mut client = server.connect();
    run(
        &mut client,
        "CREATE TABLE t(x); INSERT INTO t VALUES ('kept')",
    );
    let spill = format!(
        "INSERT INTO t SELECT randomblob(4000) FROM {}",
        series(3000)
    );
    run(&mut client, &format!("BEGIN; DELETE FROM t; {spill}"));
    server.restart();
    assert_eq!(one(&mut server.connect(), "SELECT x FROM t"), "kept");
}

#[test]
fn a_synchronous_commit_secures_the_asynchronous_ones_before_it() {
    let mut server = Server::start();
    let mut client = server.connect();
    run(
        &mut client,
        "CREATE TABLE t(x); SET synchronous_commit = off",
    );
    for number in 0..100 {
        run(&mut client, &format!("INSERT INTO t VALUES ({number})"));
    }
    run(&mut server.connect(), "INSERT INTO t VALUES (100)");
    server.restart();
    assert_eq!(one(&mut server.connect(), "SELECT count(*) FROM t"), "101");
}

/// A log of SQL would give other values when replayed. So would the row ids after the largest.
#[test]
fn clocks_and_randomness_are_the_same_after_a_restart() {
    let mut server = Server::start();
    let mut client = server.connect();
    run(
        &mut client,
        "CREATE TABLE ev(at DEFAULT CURRENT_TIMESTAMP, k DEFAULT (randomblob(8)), r);
         INSERT INTO ev(rowid) VALUES (9223372036854775807);
         INSERT INTO ev(r) SELECT random() FROM (VALUES (1), (2), (3))",
    );
    let distinct = "SELECT count(DISTINCT k), count(DISTINCT r) FROM ev";
    assert_eq!(one(&mut client, distinct), "4|3");
    let everything = "SELECT rowid, at, hex(k), r FROM ev ORDER BY rowid";
    let before = rows(&mut client, everything);

    server.restart();
    let mut client = server.connect();
    assert_eq!(rows(&mut client, everything), before);
    run(&mut client, "INSERT INTO ev(r) VALUES (random())");
    assert_eq!(one(&mut client, distinct), "5|4");
}

#[test]
fn writes_that_look_like_reads_or_failures_are_durable_too() {
    let mut server = Server::start();
    let mut client = server.connect();
    run(
        &mut client,
        "CREATE TABLE pet(name UNIQUE); INSERT INTO pet VALUES ('old')",
    );
    let delete = "WITH x AS (SELECT 1) DELETE FROM pet";
    run(&mut client, "PRAGMA query_only = ON");
    fails(&mut client, delete, "25006", "readonly");
    run(&mut client, "PRAGMA query_only = OFF");
    run(&mut client, delete);
    run(&mut client, "PRAGMA user_version = 7");
    let half = "INSERT OR FAIL INTO pet VALUES ('a'), ('b'), ('a'), ('c')";
    fails(&mut client, half, "23505", "pet.name");

    server.restart();
    let mut client = server.connect();
    assert_eq!(
        rows(&mut client, "SELECT name FROM pet ORDER BY name"),
        ["a", "b"]
    );
    assert_eq!(one(&mut client, "PRAGMA user_version"), "7");
}
