//! What a replay carries over.

use std::thread::sleep;
use std::time::Duration;

use crate::common::{Server, failure, rows};
use crate::{CONFLICT, assert_conflict, counters, two_clients};

const TABLE: &str = "CREATE TABLE t (id INTEGER PRIMARY KEY, v); INSERT INTO t VALUES (1, 'one')";

#[test]
fn a_plain_transaction_that_has_read_goes_on_to_write() {
    for begin in ["BEGIN", "SAVEPOINT outer"] {
        let (_server, mut a, mut b) = two_clients(TABLE);
        rows(&mut a, begin);
        assert_eq!(rows(&mut a, "SELECT v FROM t WHERE id = 1"), ["one"]);
        rows(&mut b, "INSERT INTO t VALUES (2, 'two')");
        rows(&mut a, "INSERT INTO t (v) VALUES ('three')");
        rows(
            &mut a,
            if begin == "BEGIN" {
                "COMMIT"
            } else {
                "RELEASE outer"
            },
        );
        assert_eq!(
            rows(&mut b, "SELECT * FROM t"),
            ["1|one", "2|two", "3|three"]
        );
    }
}

#[test]
fn random_values_and_the_time_stay_as_the_client_saw_them() {
    let (_server, mut a, mut b) = two_clients(TABLE);
    let value = "random() || hex(randomblob(8)) || strftime('%H:%M:%f', 'now')";
    rows(&mut a, "BEGIN CONCURRENT");
    let insert = format!("INSERT INTO t (v) VALUES ({value}), ({value}) RETURNING v");
    let seen = rows(&mut a, &insert);
    assert_ne!(seen[0], seen[1]);
    rows(&mut b, "INSERT INTO t VALUES (2, 'two')");
    sleep(Duration::from_millis(5));
    rows(&mut a, "COMMIT");
    assert_eq!(counters(&mut a), [0, 1, 0]);
    assert_eq!(rows(&mut b, "SELECT v FROM t WHERE id > 2"), seen);
    assert_ne!(rows(&mut a, &insert), seen);
}

#[test]
fn a_row_id_may_move_only_if_it_was_not_seen() {
    let (_server, mut a, mut b) = two_clients(TABLE);
    rows(
        &mut a,
        "BEGIN CONCURRENT; INSERT INTO t (v) VALUES ('parent')",
    );
    rows(&mut a, "INSERT INTO t (v) VALUES (last_insert_rowid())");
    rows(&mut b, "INSERT INTO t (v) VALUES ('two')");
    rows(&mut a, "COMMIT");
    assert_eq!(
        rows(&mut a, "SELECT * FROM t WHERE id > 2"),
        ["3|parent", "4|3"]
    );
    assert_eq!(
        rows(&mut a, "SELECT last_insert_rowid(), total_changes()"),
        ["4|3"]
    );

    rows(
        &mut a,
        "BEGIN CONCURRENT; INSERT INTO t (v) VALUES ('seen') RETURNING id",
    );
    rows(&mut b, "INSERT INTO t (v) VALUES ('five')");
    assert_conflict(&mut a, "COMMIT");
}

#[test]
fn savepoints_pragmas_and_temporary_tables_are_replayed_once() {
    let (_server, mut a, mut b) = two_clients(TABLE);
    rows(&mut a, "CREATE TEMP TABLE note (n)");
    rows(
        &mut a,
        "BEGIN CONCURRENT; INSERT INTO note VALUES (1);
         SAVEPOINT s; INSERT INTO t (v) VALUES ('undone'); ROLLBACK TO s;
         INSERT INTO t (v) VALUES ('a' LIKE 'A'); PRAGMA case_sensitive_like = ON;
         INSERT INTO t (v) VALUES ('a' LIKE 'A')",
    );
    rows(&mut b, "INSERT INTO t (v) VALUES ('two')");
    rows(&mut a, "COMMIT");
    assert_eq!(rows(&mut a, "SELECT count(*) FROM note"), ["1"]);
    assert_eq!(rows(&mut b, "SELECT v FROM t"), ["one", "two", "1", "0"]);
}

#[test]
fn a_suspended_portal_goes_on_after_a_replay() {
    let (_server, mut a, mut b) = two_clients(
        "CREATE TABLE n (i INTEGER PRIMARY KEY); CREATE TABLE log (x);
         INSERT INTO n WITH RECURSIVE c(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM c LIMIT 5000) SELECT i FROM c",
    );
    let mut transaction = a.transaction().unwrap();
    let portal = transaction.bind("SELECT i FROM n", &[]).unwrap();
    assert_eq!(transaction.query_portal(&portal, 2).unwrap().len(), 2);
    rows(&mut b, "INSERT INTO n VALUES (5001)");
    transaction
        .batch_execute("INSERT INTO log VALUES (1)")
        .unwrap();
    let rest = transaction.query_portal(&portal, 0).unwrap();
    assert!(rest.iter().map(|row| row.get::<_, i64>(0)).eq(3..=5001));
    transaction.commit().unwrap();
}

#[test]
fn a_schema_change_in_between_applies_to_the_replay() {
    let (_server, mut a, mut b) = two_clients(TABLE);
    rows(&mut a, "BEGIN CONCURRENT; INSERT INTO t (v) VALUES ('two')");
    rows(
        &mut b,
        "CREATE INDEX by_v ON t (v); ALTER TABLE t ADD w DEFAULT 9",
    );
    rows(&mut a, "COMMIT");
    let by_index = "SELECT * FROM t INDEXED BY by_v WHERE v = 'two'";
    assert_eq!(rows(&mut a, by_index), ["2|two|9"]);

    rows(&mut a, "BEGIN CONCURRENT; SELECT * FROM t; DELETE FROM t");
    rows(&mut b, "ALTER TABLE t RENAME w TO x");
    assert_conflict(&mut a, "COMMIT");

    // A table that was only ever private must not linger in the connection that made it.
    rows(
        &mut a,
        "BEGIN CONCURRENT; CREATE TABLE mine (m); DELETE FROM t",
    );
    rows(&mut b, "DROP TABLE t");
    assert_conflict(&mut a, "COMMIT");
    assert_eq!(failure(&mut a, "SELECT * FROM mine").0, "42P01");
}

#[test]
fn past_the_bound_only_the_page_check_can_commit() {
    let server = Server::with(&["--max-replay-size", "64KiB"]);
    let (mut a, mut b) = (server.connect(), server.connect());
    rows(&mut a, &format!("{TABLE}; CREATE TABLE other (o)"));
    let long = format!("SELECT length('{}')", "x".repeat(70_000));
    let random = "SELECT length(randomblob(40000)); SELECT length(randomblob(40000))";
    for large in [long.as_str(), random] {
        let transaction =
            format!("BEGIN CONCURRENT; {large}; UPDATE t SET v = v || 'a' WHERE id = 1");
        rows(&mut a, &transaction);
        rows(&mut b, "INSERT INTO other VALUES (1)");
        rows(&mut a, "COMMIT");

        rows(&mut a, &transaction);
        rows(&mut b, "INSERT INTO t (v) VALUES ('another')");
        let (code, message) = failure(&mut a, "COMMIT");
        assert!(
            code == CONFLICT && message.contains("--max-replay-size"),
            "{message}"
        );
    }
    assert_eq!(rows(&mut b, "SELECT v FROM t WHERE id = 1"), ["oneaa"]);
    assert_eq!(counters(&mut a), [2, 0, 2]);
}
