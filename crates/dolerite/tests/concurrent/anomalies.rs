//! What snapshot isolation lets through and serializability does not.

use crate::common::rows;
use crate::{assert_conflict, two_clients};

/// Both read, then both write, and the first to commit must be the only one.
fn assert_second_is_refused(read: &str, writes: [&str; 2], outcome: (&str, &str)) {
    for begin in ["BEGIN CONCURRENT", "BEGIN"] {
        let (_server, mut a, mut b) = two_clients(
            "CREATE TABLE doctor (name TEXT PRIMARY KEY, on_call INT, shifts INT);
             INSERT INTO doctor VALUES ('first', 1, 10), ('second', 1, 10);
             CREATE TABLE booking (room INT, guest TEXT); CREATE INDEX by_room ON booking (room)",
        );
        for client in [&mut a, &mut b] {
            rows(client, begin);
            rows(client, read);
        }
        rows(&mut a, writes[0]);
        if begin == "BEGIN" {
            rows(&mut a, "COMMIT");
            assert_conflict(&mut b, writes[1]);
        } else {
            rows(&mut b, writes[1]);
            rows(&mut a, "COMMIT");
            assert_conflict(&mut b, "COMMIT");
        }
        assert_eq!(rows(&mut b, outcome.0), [outcome.1], "{begin}");
    }
}

#[test]
fn a_lost_update_is_refused() {
    let read = "SELECT shifts FROM doctor WHERE name = 'first'";
    let writes = [
        "UPDATE doctor SET shifts = 11 WHERE name = 'first'",
        "UPDATE doctor SET shifts = 15 WHERE name = 'first'",
    ];
    assert_second_is_refused(read, writes, (read, "11"));
}

#[test]
fn write_skew_is_refused() {
    let read = "SELECT sum(on_call) FROM doctor";
    let writes = [
        "UPDATE doctor SET on_call = 0 WHERE name = 'first'",
        "UPDATE doctor SET on_call = 0 WHERE name = 'second'",
    ];
    assert_second_is_refused(read, writes, (read, "1"));
}

#[test]
fn a_phantom_is_refused() {
    let read = "SELECT guest FROM booking WHERE room = 7";
    let writes = [
        "INSERT INTO booking VALUES (7, 'early')",
        "INSERT INTO booking VALUES (7, 'late')",
    ];
    assert_second_is_refused(read, writes, (read, "early"));
}

#[test]
fn a_changed_count_or_error_is_a_conflict() {
    let (_server, mut a, mut b) = two_clients("CREATE TABLE t (k INT PRIMARY KEY, v INT)");
    rows(&mut a, "BEGIN CONCURRENT; INSERT INTO t VALUES (1, 0)");
    rows(&mut b, "INSERT INTO t VALUES (1, 1)");
    assert_conflict(&mut a, "COMMIT");

    rows(&mut a, "BEGIN CONCURRENT; UPDATE t SET v = v + 1");
    rows(&mut b, "INSERT INTO t VALUES (2, 1)");
    assert_conflict(&mut a, "COMMIT");

    rows(&mut a, "BEGIN CONCURRENT; SAVEPOINT s");
    a.batch_execute("INSERT INTO t VALUES (2, 5)").unwrap_err();
    rows(&mut a, "ROLLBACK TO s; INSERT INTO t VALUES (3, 5)");
    rows(&mut b, "DELETE FROM t WHERE k = 2");
    assert_conflict(&mut a, "COMMIT");
    assert_eq!(rows(&mut a, "SELECT * FROM t"), ["1|1"]);
}
