//! What SQLite keeps for a connection belongs to the session, although sessions share connections.

use std::time::Duration;

use crate::common::{Server, rows};
use crate::support::{fails, one, run};

const COUNTERS: &str = "SELECT last_insert_rowid(), changes(), total_changes()";
/// The server closes a SQLite connection that has been unused for this long.
const IDLE: Duration = Duration::from_secs(11);

#[test]
fn counters_and_pragmas_stay_with_their_session_even_after_idling() {
    let server = Server::with(&["--threads=1"]);
    let [mut a, mut b, mut dedicated] = std::array::from_fn(|_| server.connect());
    run(
        &mut a,
        "CREATE TABLE p(id INTEGER PRIMARY KEY); CREATE TABLE c(id REFERENCES p)",
    );
    run(&mut a, "INSERT INTO p VALUES (39), (40)");
    run(&mut b, "INSERT INTO p VALUES (90)");
    run(
        &mut b,
        "PRAGMA foreign_keys = OFF; PRAGMA case_sensitive_like = ON",
    );
    run(
        &mut dedicated,
        "CREATE TEMP TABLE own AS SELECT 'kept' AS x",
    );
    assert_eq!(one(&mut a, COUNTERS), "40|2|2");
    assert_eq!(one(&mut b, COUNTERS), "90|1|1");

    let like = "SELECT count(*) WHERE 'a' LIKE 'A'";
    for (orphans, pause) in [(1, Duration::ZERO), (2, Duration::ZERO), (3, IDLE)] {
        std::thread::sleep(pause);
        run(&mut b, "INSERT INTO c VALUES (7)");
        fails(
            &mut a,
            "INSERT INTO c(rowid, id) VALUES (40, 7)",
            "23503",
            "FOREIGN KEY",
        );
        assert_eq!([one(&mut a, like), one(&mut b, like)], ["1", "0"]);
        assert_eq!(one(&mut a, COUNTERS), "40|0|2");
        assert_eq!(
            one(&mut b, COUNTERS),
            format!("{orphans}|1|{}", orphans + 1)
        );
        assert_eq!(one(&mut server.connect(), COUNTERS), "0|0|0");
        assert_eq!(one(&mut dedicated, "SELECT x FROM own"), "kept");
    }
}

#[test]
fn a_session_leaves_nothing_behind_for_the_next() {
    let server = Server::with(&["--threads=1"]);
    let mut other = server.connect();
    run(&mut other, "CREATE TABLE t(x CHECK (x IS NOT 0))");
    for habit in [
        "PRAGMA query_only = ON",
        "PRAGMA ignore_check_constraints = ON; INSERT INTO t VALUES (1)",
        "PRAGMA count_changes = ON; INSERT INTO t VALUES (1)",
        "PRAGMA max_page_count = 1; INSERT INTO t VALUES (1)",
        "EXPLAIN PRAGMA query_only = ON",
        "CREATE TEMP TABLE t(y, z)",
        "CREATE TEMP VIEW t AS SELECT 1",
        "CREATE VIRTUAL TABLE temp.t USING fts5(y, z)",
        "CREATE TEMP TRIGGER veto BEFORE INSERT ON t BEGIN SELECT raise(ABORT, 'no'); END",
        "ATTACH ':memory:' AS side",
    ] {
        let mut client = server.connect();
        run(&mut client, habit);
        for _ in 0..2 {
            assert_eq!(
                rows(&mut other, "INSERT INTO t VALUES (zeroblob(9000))"),
                [""; 0]
            );
            fails(&mut other, "INSERT INTO t VALUES (0)", "23514", "CHECK");
            let state = "PRAGMA query_only; SELECT count(*) FROM pragma_database_list \
                         WHERE name <> 'temp'; SELECT count(*) FROM temp.sqlite_schema";
            assert_eq!(rows(&mut other, state), ["0", "1", "0"], "{habit}");
            client = server.connect();
        }
        drop(client);
    }
}

#[test]
fn preparing_a_pragma_does_not_run_it() {
    let server = Server::start();
    let mut client = server.connect();
    let statement = client.prepare("PRAGMA foreign_keys = OFF").unwrap();
    assert_eq!(one(&mut client, "PRAGMA foreign_keys"), "1");
    for _ in 0..3 {
        client.execute(&statement, &[]).unwrap();
        assert_eq!(one(&mut client, "PRAGMA foreign_keys"), "0");
        run(&mut client, "PRAGMA foreign_keys = ON");
    }
}

#[test]
fn data_version_moves_with_others_commits_only() {
    let server = Server::start();
    let (mut client, mut other) = (server.connect(), server.connect());
    run(&mut other, "CREATE TABLE t(x)");
    let first = one(&mut client, "PRAGMA data_version");
    run(&mut client, "INSERT INTO t VALUES (1)");
    assert_eq!(one(&mut client, "PRAGMA data_version"), first);
    run(&mut other, "INSERT INTO t VALUES (2)");
    assert_ne!(one(&mut client, "PRAGMA data_version"), first);
}

#[test]
fn an_asynchronous_session_reads_its_own_writes() {
    let server = Server::with(&["--threads=2"]);
    let mut client = server.connect();
    run(&mut client, "SET synchronous_commit = off");
    for number in 0..20 {
        run(&mut client, &format!("CREATE TABLE t{number}(x INTEGER)"));
        client
            .execute(&format!("INSERT INTO t{number} VALUES ($1)"), &[&7_i64])
            .unwrap();
        assert_eq!(one(&mut client, &format!("SELECT x FROM t{number}")), "7");
    }
}
