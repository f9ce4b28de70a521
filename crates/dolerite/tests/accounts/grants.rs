//! What grants allow, and how soon open sessions follow them.

use std::io::Write;

use crate::clients::*;
use crate::common::{rows, try_rows};

pub const SCHEMA: &str = "
    CREATE TABLE t(n INTEGER PRIMARY KEY); INSERT INTO t VALUES (1); CREATE INDEX i ON t(-n);
    CREATE VIEW v AS SELECT n FROM t;
    CREATE TRIGGER through INSTEAD OF INSERT ON v BEGIN INSERT INTO t VALUES (new.n); END;
    CREATE VIRTUAL TABLE five USING fts5(body); CREATE VIRTUAL TABLE four USING fts4(body);
    INSERT INTO five VALUES ('a'); INSERT INTO four VALUES ('a');
    COMMIT; VACUUM; INSERT INTO four VALUES ('b')";

/// Each of these statements would write to the database.
pub const WRITES: [&str; 26] = [
    "INSERT INTO t VALUES (2)",
    "REPLACE INTO t VALUES (3) RETURNING n",
    "UPDATE t SET n = n + 10",
    "WITH x(n) AS (VALUES (4)) INSERT INTO t SELECT n FROM x",
    "INSERT INTO v VALUES (5)",
    "CREATE TABLE made AS SELECT 1",
    "ALTER TABLE t ADD more",
    "DROP TABLE t",
    "PRAGMA user_version = 7",
    "PRAGMA main.application_id = 7",
    "PRAGMA schema_version = 700",
    "PRAGMA query_only = 0; DELETE FROM t",
    "PRAGMA writable_schema = 1; DELETE FROM sqlite_schema WHERE name = 'i'",
    "ANALYZE",
    "REINDEX",
    "VACUUM",
    "BEGIN IMMEDIATE",
    "BEGIN READ WRITE; DELETE FROM t",
    "BEGIN CONCURRENT; DELETE FROM t; COMMIT",
    "SAVEPOINT s; DELETE FROM t",
    "INSERT INTO five(five) VALUES ('optimize')",
    "SELECT optimize(four) FROM four LIMIT 1",
    "CREATE TEMP TABLE mine(n); INSERT INTO main.t VALUES (6)",
    "CREATE TEMP TABLE bait(n); CREATE TEMP TRIGGER hook AFTER INSERT ON bait \
     BEGIN DELETE FROM t; END; INSERT INTO bait VALUES (1)",
    "ATTACH ':memory:' AS aside; CREATE TABLE aside.x(n); DELETE FROM main.t",
    "CREATE VIRTUAL TABLE more USING rtree(id, a, b)",
];

#[test]
fn a_reader_cannot_write_by_any_route() {
    let (server, mut admin) = guarded(&[]);
    rows(&mut admin, SCHEMA);
    let reader = &mut member(&server, "reader", "READ");
    let commit = rows(&mut admin, "SHOW commit_number");
    for sql in WRITES {
        let session = &mut log_in(&server, "reader", "pw", "app").unwrap();
        assert_fails(session, sql, DENIED, "permission denied to write");
    }
    assert_fails(reader, "TRUNCATE t", DENIED, "permission denied to write");
    let rebuild = "ALTER TABLE t ADD COLUMN other UNIQUE";
    assert_fails(reader, rebuild, DENIED, "permission denied to write");
    let file = server.data().join("databases/app.db");
    for sql in ["ATTACH '?' AS again", "VACUUM INTO '?-copy'"] {
        assert_fails(
            reader,
            &sql.replace('?', file.to_str().unwrap()),
            DENIED,
            "",
        );
    }
    let copied = reader.copy_in("COPY t FROM STDIN").and_then(|mut copy| {
        copy.write_all(b"8\n").unwrap();
        copy.finish()
    });
    assert_eq!(copied.unwrap_err().code().unwrap().code(), DENIED);
    for sql in [
        "PRAGMA optimize(0x10002)",
        "SELECT * FROM pragma_optimize(0x10002)",
    ] {
        // The statement is refused, or finds nothing that it may do. The commit number shows that it wrote nothing.
        let _ = try_rows(reader, sql);
    }
    assert_eq!(rows(&mut admin, "SHOW commit_number"), commit);

    let sql = "CREATE TEMP TABLE mine AS SELECT n + 1 FROM t; SELECT * FROM mine";
    assert_eq!(rows(reader, sql), ["2"]);
    assert_eq!(rows(reader, "SELECT * FROM five('a')"), ["a"]);
}

#[test]
fn a_statement_compiled_for_a_writer_is_no_use_to_a_reader() {
    const INSERT: &str = "INSERT INTO t VALUES ($1)";
    let (server, mut admin) = guarded(&["--threads", "1"]);
    rows(&mut admin, "CREATE TABLE t(n INTEGER)");
    let user = &mut member(&server, "u", "ALL");
    let insert = user.prepare(INSERT).unwrap();
    user.execute(&insert, &[&1_i64]).unwrap();

    rows(&mut admin, "REVOKE WRITE ON DATABASE app FROM u");
    admin.execute(INSERT, &[&2_i64]).unwrap();
    for refused in [
        user.execute(&insert, &[&0_i64]),
        user.execute(INSERT, &[&0_i64]),
    ] {
        assert_eq!(refused.unwrap_err().code().unwrap().code(), DENIED);
    }
    rows(&mut admin, "GRANT WRITE ON DATABASE app TO u");
    user.execute(&insert, &[&3_i64]).unwrap();
    assert_eq!(rows(user, "SELECT n FROM t"), ["1", "2", "3"]);
}

#[test]
fn a_transaction_that_holds_the_write_lock_cannot_commit_after_a_revoke() {
    let (server, mut admin) = guarded(&[]);
    rows(&mut admin, "CREATE TABLE t(n)");
    let user = &mut member(&server, "u", "READ");
    for next in [
        "COMMIT",
        "INSERT INTO t VALUES (2)",
        "RELEASE s",
        "SELECT 1",
    ] {
        rows(&mut admin, "GRANT WRITE ON DATABASE app TO u");
        rows(user, "SAVEPOINT s; INSERT INTO t VALUES (1); SELECT 1");
        rows(&mut admin, "REVOKE WRITE ON DATABASE app FROM u");
        assert_fails(user, next, DENIED, "rolled back");
        assert_eq!(rows(user, "ROLLBACK; SELECT count(*) FROM t"), ["0"]);
    }
}

#[test]
fn private_pages_cannot_be_published_after_a_revoke() {
    let (server, mut admin) = guarded(&[]);
    rows(&mut admin, "CREATE TABLE t(n)");
    let user = &mut member(&server, "u", "ALL");
    rows(user, "BEGIN CONCURRENT; INSERT INTO t VALUES (1)");
    rows(&mut admin, "REVOKE WRITE ON DATABASE app FROM u");
    assert_fails(user, "COMMIT", DENIED, "rolled back");
    assert_eq!(rows(&mut admin, "SELECT count(*) FROM t"), ["0"]);
}

#[test]
fn a_revoke_stops_queries_cursors_and_the_catalog() {
    let (server, mut admin) = guarded(&[]);
    rows(
        &mut admin,
        "CREATE TABLE t(n); INSERT INTO t VALUES (1), (2), (3)",
    );
    let user = &mut member(&server, "u", "WRITE");
    let scrolling = &mut log_in(&server, "u", "pw", "app").unwrap();
    let sql = "BEGIN; DECLARE c CURSOR FOR SELECT n + 0 FROM t; FETCH 1 FROM c";
    assert_eq!(rows(scrolling, sql), ["1"]);

    rows(&mut admin, "REVOKE READ ON DATABASE app FROM u");
    assert_fails(scrolling, "FETCH ALL FROM c", DENIED, "revoked");
    for sql in ["SELECT n FROM t", "DELETE FROM t", "COPY t TO STDOUT"] {
        assert_fails(user, sql, DENIED, "revoked");
    }
    let described = user.prepare("SELECT * FROM t").unwrap_err();
    assert_eq!(described.code().unwrap().code(), DENIED);
    assert_eq!(refusal(&server, "u", "pw", "app").0, UNKNOWN_DATABASE);
}

#[test]
fn a_dropped_or_demoted_user_is_stopped_and_a_namesake_inherits_nothing() {
    let (server, mut admin) = guarded(&[]);
    let user = &mut member(&server, "u", "READ");
    rows(&mut admin, "ALTER USER u SUPERUSER");
    rows(user, "CREATE TABLE t(n); COMMIT; CREATE DATABASE b");
    rows(&mut admin, "ALTER USER u NOSUPERUSER");
    assert_fails(user, "DROP TABLE t", DENIED, "permission denied to write");

    rows(&mut admin, "DROP USER u; CREATE USER u PASSWORD 'pw'");
    assert_eq!(refusal(&server, "u", "pw", "app").0, UNKNOWN_DATABASE);
    rows(&mut admin, "GRANT READ ON DATABASE app TO u");
    assert_fails(user, "SELECT 1", UNAUTHENTICATED, "user has been dropped");
}

#[test]
fn a_user_cannot_tell_another_database_from_none() {
    let (server, mut admin) = guarded(&[]);
    let user = &mut member(&server, "u", "WRITE");
    let while_missing = refusal(&server, "u", "pw", "other");
    let sql =
        "CREATE DATABASE other; CREATE USER v PASSWORD 'pw'; GRANT READ ON DATABASE other TO v";
    rows(&mut admin, sql);
    assert_eq!(refusal(&server, "u", "pw", "other"), while_missing);
    assert_eq!(
        rows(user, "SHOW DATABASES; SHOW GRANTS"),
        ["app", "u|app|write"]
    );
    for name in ["other", "_system"] {
        assert_fails(user, &format!("ATTACH '{name}' AS a"), DENIED, "refused");
    }
}

#[test]
fn a_grant_does_not_pass_to_a_new_database_of_the_same_name() {
    let (mut server, mut client) = guarded(&[]);
    let sql = "CREATE DATABASE b; CREATE USER u PASSWORD 'pw'; GRANT WRITE ON DATABASE b TO u";
    rows(&mut client, sql);
    log_in(&server, "u", "pw", "b").unwrap();
    rows(&mut client, "DROP DATABASE b; CREATE DATABASE b");
    assert_eq!(refusal(&server, "u", "pw", "b").0, UNKNOWN_DATABASE);
    server.restart();
    assert_eq!(refusal(&server, "u", "pw", "b").0, UNKNOWN_DATABASE);
    assert!(rows(&mut admin(&server, "app"), "SHOW GRANTS").is_empty());
}
