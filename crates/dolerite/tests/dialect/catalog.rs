//! The catalog in transactions and prepared statements. What it says of a schema is in `server/slt/catalog.slt`.

use postgres::types::Oid;

use crate::common::{Server, failure, rows};

const TABLES: &str = "SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1";

#[test]
fn the_lookups_of_drivers_take_parameters() {
    let server = Server::start();
    let mut client = server.connect();
    rows(&mut client, "CREATE TABLE t(a); CREATE VIEW v AS SELECT 1");
    let kind = "SELECT relkind, oid FROM pg_catalog.pg_class WHERE oid=$1::pg_catalog.regclass";
    for (name, expected) in [("t", b'r'), ("public.v", b'v')] {
        let row = client.query_one(kind, &[&name]).unwrap();
        assert_eq!(row.get::<_, i8>(0), expected as i8);
        let by_oid = "SELECT relname FROM pg_class WHERE oid = $1";
        let row = client.query_one(by_oid, &[&row.get::<_, Oid>(1)]).unwrap();
        assert!(name.ends_with(row.get::<_, &str>(0)));
    }
    let error = client.query_one(kind, &[&"absent"]).unwrap_err();
    assert_eq!(error.code().unwrap().code(), "42P01");

    let by_name = "SELECT typarray FROM pg_type t WHERE t.oid = to_regtype($1)";
    assert!(client.query(by_name, &[&"hstore"]).unwrap().is_empty());
    assert_eq!(
        client
            .query_one(by_name, &[&"uuid"])
            .unwrap()
            .get::<_, Oid>(0),
        2951
    );
}

#[test]
fn a_prepared_statement_sees_the_present() {
    let server = Server::start();
    let mut client = server.connect();
    let sql = "SELECT current_setting($1), to_regclass($2) IS NOT NULL";
    let prepared = client.prepare(sql).unwrap();
    assert_eq!(prepared.params().len(), 2);
    for (change, expected) in [
        ("SET application_name = 'one'", ("one", false)),
        (
            "SET application_name = 'two'; CREATE TABLE t(a)",
            ("two", true),
        ),
    ] {
        rows(&mut client, change);
        let row = client
            .query_one(&prepared, &[&"application_name", &"t"])
            .unwrap();
        assert_eq!((row.get(0), row.get(1)), expected);
    }
}

#[test]
fn a_transaction_sees_its_snapshot_and_its_own_changes() {
    let server = Server::start();
    let (early, writer, late) = (
        &mut server.connect(),
        &mut server.connect(),
        &mut server.connect(),
    );
    rows(writer, "CREATE TABLE a(x)");
    assert_eq!(rows(late, TABLES), ["a"]);
    // A function alone is a read too.
    rows(early, "BEGIN; SELECT to_regclass('a')");

    rows(
        writer,
        "BEGIN; CREATE TABLE b(x); SAVEPOINT s; DROP TABLE a",
    );
    assert_eq!(rows(writer, TABLES), ["b"]);
    assert_eq!(rows(late, TABLES), ["a"]);
    rows(writer, "ROLLBACK TO s");
    assert_eq!(rows(writer, TABLES), ["a", "b"]);
    rows(writer, "ROLLBACK");
    assert_eq!(rows(writer, TABLES), ["a"]);

    // This commit has the schema cookie that the undone change had.
    rows(writer, "CREATE TABLE c(x)");
    assert_eq!(rows(late, TABLES), ["a", "c"]);
    assert_eq!(rows(early, TABLES), ["a"]);
}

#[test]
fn a_replay_repeats_what_the_catalog_said() {
    let server = Server::start();
    let (client, other) = (&mut server.connect(), &mut server.connect());
    rows(client, "CREATE TABLE log(x)");
    for begin in ["BEGIN", "BEGIN CONCURRENT"] {
        rows(client, &format!("{begin}; {TABLES}"));
        rows(other, "INSERT INTO log VALUES (1)");
        rows(client, "INSERT INTO log VALUES (2); COMMIT");

        rows(client, &format!("{begin}; SELECT to_regclass('new')"));
        rows(other, "CREATE TABLE new(x)");
        assert_eq!(
            failure(client, "INSERT INTO log VALUES (3); COMMIT").0,
            "40001"
        );
        rows(client, "ROLLBACK; DROP TABLE new");
    }

    rows(client, "DELETE FROM log; SET application_name = 'before'");
    rows(
        client,
        "BEGIN CONCURRENT; INSERT INTO log VALUES (current_setting('application_name'))",
    );
    rows(other, "INSERT INTO log VALUES ('other')");
    rows(client, "SET application_name = 'after'; COMMIT");
    assert_eq!(rows(other, "SELECT x FROM log"), ["other", "before"]);
}

#[test]
fn a_cursor_outlasts_a_change_of_the_schema() {
    let server = Server::start();
    let client = &mut server.connect();
    rows(client, "CREATE TABLE t(a); BEGIN");
    let all = "SELECT attrelid::regclass, attname FROM pg_attribute, generate_series(1, 3)";
    let count = rows(client, all).len();
    rows(
        client,
        &format!("DECLARE c CURSOR FOR {all}; CREATE TABLE u(b)"),
    );
    assert_eq!(rows(client, TABLES), ["t", "u"]);
    assert_eq!(rows(client, "FETCH ALL c").len(), count);
}

#[test]
fn oids_outlast_other_changes_and_a_restart() {
    let mut server = Server::start();
    let client = &mut server.connect();
    rows(
        client,
        "CREATE TABLE first(a); CREATE TABLE t(a UNIQUE CHECK (a > 0))",
    );
    let oids = "SELECT conrelid, oid, conindid FROM pg_constraint ORDER BY conname";
    let before = rows(client, oids);
    rows(
        client,
        "DROP TABLE first; ALTER TABLE t ALTER a SET NOT NULL",
    );
    rows(client, "VACUUM");
    server.restart();
    assert_eq!(rows(&mut server.connect(), oids), before);
}

#[test]
fn every_table_can_be_read() {
    let server = Server::start();
    let client = &mut server.connect();
    let schema = "CREATE TABLE t(id INTEGER PRIMARY KEY, a TEXT UNIQUE DEFAULT 'x' CHECK (a <> ''), \
        b REFERENCES t, c REFERENCES absent(x), d REFERENCES t(absent)); CREATE INDEX i ON t(-id); \
        CREATE VIEW v AS SELECT * FROM t; CREATE TRIGGER g AFTER UPDATE OF a ON t BEGIN SELECT 1; END; \
        CREATE TABLE gone(a); CREATE VIEW broken AS SELECT a FROM gone; DROP TABLE gone";
    rows(client, schema);
    let tables = rows(
        client,
        "SELECT oid::regclass, relnatts FROM pg_class WHERE oid < 16384",
    );
    assert!(tables.len() > 90);
    for table in tables {
        let (name, width) = table.split_once('|').unwrap();
        let sql = format!("SELECT * FROM {name}");
        assert_eq!(
            client.prepare(&sql).unwrap().columns().len().to_string(),
            width
        );
        rows(client, &sql);
    }
}
