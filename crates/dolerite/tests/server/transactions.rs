//! Transactions are strictly serializable, and one client's never undoes another's.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;

use postgres::Client;

use crate::common::{Server, rows, seeded, try_rows};
use crate::raw::Raw;
use crate::support::*;

#[test]
fn a_read_sees_every_write_that_was_acknowledged_or_read_before_it() {
    let server = Server::with(&["--threads=2", "--checkpoint-log-size=64KiB"]);
    run(
        &mut server.connect(),
        "CREATE TABLE n(x INTEGER); INSERT INTO n VALUES (0)",
    );
    let known = AtomicU64::new(0);
    let observe = |client: &mut Client, sql| {
        let floor = known.load(SeqCst);
        let seen: u64 = one(client, sql).parse().unwrap();
        assert!(seen >= floor, "{sql} gave {seen} after {floor} was known");
        known.fetch_max(seen, SeqCst);
    };
    thread::scope(|scope| {
        for _ in 0..4 {
            // Connections are dealt to the loops in turn, so these two are on different ones.
            let (mut writer, mut reader) = (server.connect(), server.connect());
            scope.spawn(move || {
                for _ in 0..200 {
                    observe(&mut writer, "UPDATE n SET x = x + 1 RETURNING x");
                    observe(&mut reader, "SELECT x FROM n");
                    std::mem::swap(&mut writer, &mut reader);
                }
            });
        }
    });
    assert_eq!(known.into_inner(), 800);
}

/// Computes the new balances in the client, so that a stale read would make or lose money.
fn transfer(client: &mut Client, random: &mut fastrand::Rng) -> Result<(), postgres::Error> {
    let (from, amount) = (random.i64(1..=20), random.i64(1..50));
    let to = (from + random.i64(0..19)) % 20 + 1;
    client.batch_execute(if random.bool() {
        "BEGIN"
    } else {
        "BEGIN IMMEDIATE"
    })?;
    let mut balance = |id: i64| {
        let row = client.query_one("SELECT balance FROM account WHERE id = $1", &[&id]);
        row.map(|row| row.get::<_, i64>(0))
    };
    for (id, balance) in [(from, balance(from)? - amount), (to, balance(to)? + amount)] {
        client.execute(
            "UPDATE account SET balance = $1 WHERE id = $2",
            &[&balance, &id],
        )?;
    }
    client.batch_execute("UPDATE transfers SET count = count + 1; COMMIT")
}

#[test]
fn transfers_keep_their_total() {
    let mut random = seeded();
    let server = Server::with(&["--threads=2", "--checkpoint-log-size=64KiB"]);
    let mut auditor = server.connect();
    let schema = format!(
        "CREATE TABLE account(id INTEGER PRIMARY KEY, balance INTEGER, filler);
         INSERT INTO account SELECT i, 100, zeroblob(1500) FROM {};
         CREATE TABLE transfers AS SELECT 0 AS count",
        series(20)
    );
    run(&mut auditor, &schema);
    thread::scope(|scope| {
        let start_teller = |_| {
            let (mut client, mut random) = (server.connect(), random.fork());
            scope.spawn(move || {
                for _ in 0..60 {
                    while let Err(error) = transfer(&mut client, &mut random) {
                        assert_eq!(error.code().unwrap().code(), "40001", "{error:?}");
                        run(&mut client, "ROLLBACK");
                    }
                }
            })
        };
        let tellers: Vec<_> = (0..6).map(start_teller).collect();
        while !tellers.iter().all(|teller| teller.is_finished()) {
            let low = one(
                &mut auditor,
                "BEGIN; SELECT sum(balance) FROM account WHERE id <= 10",
            );
            let high = one(
                &mut auditor,
                "SELECT sum(balance) FROM account WHERE id > 10; COMMIT",
            );
            assert_eq!(
                low.parse::<i64>().unwrap() + high.parse::<i64>().unwrap(),
                2000
            );
        }
    });
    let totals = "SELECT sum(balance), count FROM account, transfers";
    assert_eq!(one(&mut auditor, totals), "2000|360");
}

#[test]
fn a_snapshot_outlives_checkpoints_and_holds_no_writer_up() {
    let server = Server::with(&["--page-memory=256KiB", "--checkpoint-log-size=64KiB"]);
    let (mut reader, mut writer) = (server.connect(), server.connect());
    let fill = format!(
        "CREATE TABLE t AS SELECT hex(randomblob(500)) AS x FROM {}",
        series(200)
    );
    run(&mut writer, &fill);
    let before = rows(&mut reader, "BEGIN; SELECT x FROM t");
    for number in 0..200 {
        let update =
            format!("UPDATE t SET x = hex(randomblob(500)) WHERE rowid % 20 = {number} % 20");
        run(&mut writer, &update);
    }
    run(&mut writer, "DROP TABLE t; VACUUM");
    assert_eq!(rows(&mut reader, "SELECT x FROM t; COMMIT"), before);
    fails(&mut reader, "SELECT x FROM t", "42P01", "no such table");
}

#[test]
fn one_clients_failure_never_undoes_anothers_commit() {
    let server = Server::with(&["--threads=2"]);
    let mut client = server.connect();
    run(
        &mut client,
        "CREATE TABLE parent(id INTEGER PRIMARY KEY); INSERT INTO parent VALUES (1);
         CREATE TABLE t(who TEXT, parent REFERENCES parent DEFERRABLE INITIALLY DEFERRED)",
    );
    let bad = "INSERT INTO t VALUES ('bad', 1)";
    let (is_done, acknowledged) = (AtomicBool::new(false), AtomicU64::new(0));
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let mut client = server.connect();
                while !is_done.load(SeqCst) && acknowledged.load(SeqCst) < 100_000 {
                    run(&mut client, "INSERT INTO t VALUES ('good', 1)");
                    acknowledged.fetch_add(1, SeqCst);
                }
            });
        }
        let mut raw = Raw::connect(&server);
        for _ in 0..15 {
            let conflict = format!("{bad}; INSERT OR ROLLBACK INTO parent VALUES (1)");
            fails(&mut client, &conflict, "23505", "parent.id");
            fails(
                &mut client,
                "INSERT INTO t VALUES ('bad', 2)",
                "23503",
                "FOREIGN KEY",
            );
            run(&mut client, "BEGIN; INSERT INTO t VALUES ('bad', 2)");
            fails(&mut client, "COMMIT", "23503", "FOREIGN KEY");
            run(&mut client, &format!("BEGIN; {bad}; ROLLBACK"));
            Raw::connect(&server)
                .query(&format!("BEGIN; {bad}"))
                .succeeds();
            raw.query(&format!("BEGIN; {bad}")).succeeds();
            raw.send(&format!("INSERT INTO t VALUES ('bad', ({ENDLESS}))"));
            raw.cancel().fails("57014", "user request");
            raw.query("COMMIT").succeeds();
        }
        is_done.store(true, SeqCst);
    });
    let kept = try_rows(&mut client, "SELECT who, count(*) FROM t GROUP BY who");
    assert_eq!(
        kept.unwrap(),
        [format!("good|{}", acknowledged.into_inner())]
    );
}
