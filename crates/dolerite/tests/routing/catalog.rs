//! PostgreSQL's catalog through a follower.

use crate::common::rows;
use crate::support::Trio;

const TABLES: &str =
    "SELECT relname, oid FROM pg_class WHERE relnamespace = 'public'::regnamespace ORDER BY 1";

#[test]
fn every_node_shows_the_same_catalog() {
    let trio = Trio::start();
    let client = &mut trio.follower().connect();
    rows(client, "CREATE TABLE t(a UNIQUE)");
    let before = rows(client, TABLES);
    assert_eq!(before.len(), 2);

    // From its first write on, the transaction runs on the leader, with the client's settings.
    rows(client, "SET application_name = 'mine'");
    let session = "SELECT current_setting('application_name'), pg_backend_pid(), rolname \
                   FROM pg_roles WHERE rolcanlogin";
    let here = rows(client, session);
    rows(client, "BEGIN; CREATE TABLE u(b)");
    assert_eq!(rows(client, session), here);
    let during = rows(client, TABLES);
    assert_eq!(during[..2], before);
    assert!(during[2].starts_with("u|"));
    assert_eq!(rows(&mut trio.leader().connect(), TABLES), before);
    rows(client, "COMMIT");

    rows(client, "CREATE DATABASE more");
    for node in [trio.leader(), trio.follower(), trio.other()] {
        let client = &mut node.connect();
        assert_eq!(rows(client, TABLES), during);
        assert_eq!(
            rows(client, "SELECT datname FROM pg_database"),
            ["app", "more"]
        );
    }
}

#[test]
fn a_transaction_that_has_read_the_catalog_moves_to_the_leader() {
    let trio = Trio::start();
    let (client, other) = (&mut trio.follower().connect(), &mut trio.other().connect());
    rows(client, "CREATE TABLE t(a)");
    rows(
        client,
        &format!("BEGIN; {TABLES}; SELECT * FROM pg_database"),
    );
    rows(other, "INSERT INTO t VALUES (1)");
    rows(
        client,
        "INSERT INTO t SELECT relname FROM pg_class WHERE oid = 't'::regclass; COMMIT",
    );
    assert_eq!(rows(other, "SELECT a FROM t"), ["1", "t"]);
}
