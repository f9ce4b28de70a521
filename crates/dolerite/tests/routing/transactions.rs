//! Transactions that begin on a follower.

use crate::common::{failure, rows};
use crate::hrana::Stream;
use crate::support::Trio;

const TABLE: &str =
    "CREATE TABLE t(id INTEGER PRIMARY KEY, n INTEGER); INSERT INTO t VALUES (1, 10), (2, 20)";

#[test]
fn a_transaction_that_has_read_fails_only_if_what_it_was_told_has_changed() {
    let trio = Trio::start();
    let (client, rival) = (&mut trio.follower().connect(), &mut trio.other().connect());
    rows(client, TABLE);

    let read = "BEGIN; SELECT n, random(), strftime('%f') FROM t WHERE id = 1";
    rows(client, read);
    rows(rival, "UPDATE t SET n = 21 WHERE id = 2");
    assert_eq!(rows(client, "SELECT count(*) FROM t"), ["2"]);
    rows(client, "UPDATE t SET n = n + 1");
    rows(client, "COMMIT");
    assert_eq!(rows(rival, "SELECT n FROM t"), ["11", "22"]);

    rows(client, read);
    rows(rival, "UPDATE t SET n = 50 WHERE id = 1");
    assert_eq!(failure(client, "UPDATE t SET n = 0").0, "40001");
    rows(client, "ROLLBACK");

    let mut stream = Stream::new(trio.follower());
    stream.run_all(&["BEGIN", "SELECT n FROM t"]);
    rows(rival, "UPDATE t SET n = 51 WHERE id = 1");
    let after = stream.run_all(&["DELETE FROM t", "DELETE FROM t", "ROLLBACK"]);
    assert_eq!(after, ["SQLITE_BUSY_SNAPSHOT", "SQLITE_BUSY_SNAPSHOT", ""]);
    assert_eq!(rows(client, "SELECT n FROM t"), ["51", "22"]);
}

#[test]
fn a_transaction_that_could_not_get_the_write_lock_goes_on_from_its_snapshot() {
    let trio = Trio::start();
    let holder = &mut trio.leader().connect();
    rows(holder, TABLE);
    let mut stream = Stream::new(trio.follower());
    stream.run_all(&[
        "SET lock_timeout = 200",
        "BEGIN",
        "SELECT n FROM t WHERE id = 1",
    ]);
    rows(holder, "BEGIN; UPDATE t SET n = 21 WHERE id = 2");
    assert_eq!(
        stream.run("UPDATE t SET n = 11 WHERE id = 1"),
        "SQLITE_BUSY"
    );
    rows(holder, "COMMIT");
    assert_eq!(stream.run("SELECT n FROM t"), "10, 20");
}

#[test]
fn savepoints_and_open_cursors_survive_the_handoff() {
    let trio = Trio::start();
    let (client, rival) = (&mut trio.follower().connect(), &mut trio.other().connect());
    rows(client, TABLE);
    let series = "WITH RECURSIVE s(i) AS (SELECT n FROM t WHERE id = 1 UNION ALL SELECT i + 1 FROM s LIMIT 5000)";
    rows(
        client,
        &format!("BEGIN; SAVEPOINT early; DECLARE c CURSOR FOR {series} SELECT i FROM s"),
    );
    assert_eq!(rows(client, "FETCH 2 FROM c"), ["10", "11"]);
    rows(rival, "INSERT INTO t VALUES (3, 30)");
    rows(client, "DELETE FROM t");
    let rest = rows(client, "FETCH ALL FROM c");
    assert_eq!((rest.len(), &*rest[4997]), (4998, "5009"));
    assert_eq!(failure(client, "SELECT nonsense").0, "42703");
    rows(
        client,
        "ROLLBACK TO early; UPDATE t SET n = 0 WHERE id = 3; COMMIT",
    );
    assert_eq!(rows(rival, "SELECT n FROM t"), ["10", "20", "0"]);

    // As in SQLite, the release of the outermost savepoint commits.
    let mut stream = Stream::new(trio.follower());
    stream.run_all(&[
        "SAVEPOINT a",
        "SELECT * FROM t",
        "DELETE FROM t WHERE id = 3",
    ]);
    assert_eq!(rows(rival, "SELECT count(*) FROM t"), ["3"]);
    stream.run("RELEASE a");
    assert_eq!(rows(rival, "SELECT count(*) FROM t"), ["2"]);
}

#[test]
fn statements_are_prepared_against_the_schema_of_their_transaction() {
    let trio = Trio::start();
    let client = &mut trio.follower().connect();
    rows(client, TABLE);
    let mut transaction = client.transaction().unwrap();
    transaction
        .execute("UPDATE t SET n = $1", &[&5_i64])
        .unwrap();
    let changes = "CREATE TABLE pet(name TEXT, weight REAL); ALTER TABLE t ADD is_new BOOLEAN";
    transaction.batch_execute(changes).unwrap();
    transaction
        .execute("INSERT INTO pet VALUES ($1, $2)", &[&"Rex", &7.5_f64])
        .unwrap();
    transaction
        .execute("UPDATE t SET is_new = $1", &[&true])
        .unwrap();
    let row = transaction
        .query_one("SELECT * FROM t WHERE id = 1", &[])
        .unwrap();
    assert!(row.get::<_, bool>("is_new"));
    transaction.rollback().unwrap();

    assert_eq!(
        client
            .query_one("SELECT * FROM t WHERE id = 1", &[])
            .unwrap()
            .len(),
        2
    );
    assert_eq!(failure(client, "SELECT * FROM pet").0, "42P01");
}

#[test]
fn concurrent_transactions_on_two_followers_hold_nobody_up() {
    let trio = Trio::start();
    let (one, other) = (&mut trio.follower().connect(), &mut trio.other().connect());
    rows(one, TABLE);
    for client in [&mut *one, &mut *other] {
        rows(client, "BEGIN CONCURRENT");
        rows(client, "UPDATE t SET n = n + 1");
    }
    rows(other, "COMMIT");
    rows(one, "COMMIT");
    assert_eq!(rows(other, "SELECT n FROM t"), ["12", "22"]);
}

#[test]
fn a_string_of_statements_stands_or_falls_together() {
    let trio = Trio::start();
    let client = &mut trio.follower().connect();
    rows(client, TABLE);
    assert_eq!(
        failure(
            client,
            "DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (1, 0)"
        )
        .0,
        "23505"
    );
    let script = "SELECT count(*) FROM t; DELETE FROM t WHERE id = 1; COMMIT; VACUUM; SELECT count(*) FROM t";
    assert_eq!(rows(client, script), ["2", "1"]);
}

#[test]
fn a_query_on_the_leader_runs_only_as_far_as_it_is_read() {
    let trio = Trio::start();
    let client = &mut trio.follower().connect();
    rows(client, TABLE);
    rows(client, "BEGIN; DELETE FROM t WHERE id = 1");
    let endless =
        "WITH RECURSIVE s(i) AS (SELECT n FROM t UNION ALL SELECT i + 1 FROM s) SELECT i FROM s";
    rows(
        client,
        &format!("DECLARE one CURSOR FOR {endless}; DECLARE other CURSOR FOR {endless}"),
    );
    assert_eq!(
        rows(client, "MOVE 100000 IN one; FETCH 1 FROM one"),
        ["100020"]
    );
    rows(client, "CREATE TABLE log(a)");
    assert_eq!(
        rows(client, "CLOSE one; MOVE 50000 IN other; FETCH 1 FROM other"),
        ["50020"]
    );
    rows(client, "COMMIT");
    assert_eq!(rows(client, "SELECT id FROM t"), ["2"]);
}

#[test]
fn a_violation_is_named_through_a_follower() {
    let trio = Trio::start();
    let mut client = trio.follower().connect();
    let schema = "CREATE TABLE p(id INTEGER PRIMARY KEY); CREATE TABLE c(a NOT NULL REFERENCES p, b REFERENCES p)";
    rows(&mut client, &format!("{schema}; INSERT INTO p VALUES (1)"));
    for (sql, expected) in [
        (
            "INSERT INTO p VALUES (1)",
            [Some("p"), None, Some("p_pkey")],
        ),
        (
            "INSERT INTO c VALUES (NULL, 1)",
            [Some("c"), Some("a"), None],
        ),
        (
            "INSERT INTO c VALUES (1, 2)",
            [Some("c"), None, Some("c_b_fkey")],
        ),
    ] {
        let error = client.execute(sql, &[]).unwrap_err();
        let error = error.as_db_error().unwrap();
        assert_eq!(
            [error.table(), error.column(), error.constraint()],
            expected
        );
    }
}
