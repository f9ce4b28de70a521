//! The simple protocol, and the status of a transaction.

use crate::common::Server;
use crate::raw::Raw;

fn with_table() -> (Server, Raw) {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    client.set_up("CREATE TABLE t(id INTEGER PRIMARY KEY)");
    (server, client)
}

#[test]
fn every_statement_has_its_tag() {
    let (_server, mut client) = with_table();
    for (sql, replies) in [
        (
            "INSERT INTO t VALUES (1), (2); REPLACE INTO t VALUES (3); -- end",
            "INSERT 0 2 | INSERT 0 1",
        ),
        (
            "WITH x AS (SELECT 1) UPDATE t SET id = id + 10 WHERE id > 1",
            "UPDATE 2",
        ),
        (
            "DELETE FROM t WHERE id = 1 RETURNING id",
            "[id:int8] | (1) | DELETE 1",
        ),
        ("SELECT id FROM t", "[id:int8] | (12) | (13) | SELECT 2"),
        ("SELECT id FROM t WHERE 0", "[id:int8] | SELECT 0"),
        (
            "create unique index i on t(id); drop index i",
            "CREATE INDEX | DROP INDEX",
        ),
        (
            "CREATE TRIGGER r AFTER INSERT ON t BEGIN SELECT 1; SELECT 2; END",
            "CREATE TRIGGER",
        ),
        (
            "PRAGMA user_version = 7; PRAGMA user_version",
            "PRAGMA | [user_version:int8] | (7) | PRAGMA",
        ),
        ("VACUUM", "VACUUM"),
        ("", "Empty"),
        (";", "Empty"),
        ("-- ping", "Empty"),
    ] {
        assert_eq!(client.query(sql), format!("{replies} | I"), "{sql}");
    }
}

#[test]
fn a_string_is_one_transaction() {
    let (_server, mut client) = with_table();
    let twice = "INSERT INTO t VALUES (1); INSERT INTO t VALUES (1); INSERT INTO t VALUES (2)";
    assert_eq!(client.query(twice), "INSERT 0 1 | ERROR 23505 | I");
    assert_eq!(client.rows("SELECT id FROM t"), "");

    let divided = "BEGIN; INSERT INTO t VALUES (1); COMMIT; INSERT INTO t VALUES (2); nonsense";
    assert_eq!(
        client.query(divided),
        "BEGIN | INSERT 0 1 | COMMIT | INSERT 0 1 | ERROR 42601 | I"
    );
    assert_eq!(
        client.query("INSERT INTO t VALUES (3); BEGIN"),
        "INSERT 0 1 | BEGIN | T"
    );
    assert_eq!(client.query("ROLLBACK"), "ROLLBACK | I");
    assert_eq!(client.rows("SELECT id FROM t"), "(1)");
}

#[test]
fn a_failed_block_refuses_work_until_it_is_rolled_back() {
    let (server, mut client) = with_table();
    assert_eq!(
        client.query("BEGIN; INSERT INTO t VALUES (1)"),
        "BEGIN | INSERT 0 1 | T"
    );
    assert_eq!(client.query("INSERT INTO t VALUES (1)"), "ERROR 23505 | E");
    assert_eq!(client.query("SELECT 1"), "ERROR 25P02 | E");
    assert_eq!(
        client.run("SELECT * FROM missing", &[]).sync(),
        "ERROR 25P02 | E"
    );
    // The failed block no longer holds the write lock.
    Raw::connect(&server).set_up("SET lock_timeout = 1000; INSERT INTO t VALUES (5)");
    assert_eq!(client.query("COMMIT"), "ROLLBACK | I");
    assert_eq!(client.rows("SELECT id FROM t"), "(5)");
}

#[test]
fn a_savepoint_recovers_a_failed_block() {
    let (_server, mut client) = with_table();
    client.set_up("BEGIN; INSERT INTO t VALUES (1); SAVEPOINT s; INSERT INTO t VALUES (2)");
    assert_eq!(client.query("INSERT INTO t VALUES (1)"), "ERROR 23505 | E");
    assert_eq!(client.query("ROLLBACK TO other"), "ERROR 3B001 | E");
    assert_eq!(client.query("RELEASE s"), "ERROR 25P02 | E");
    assert_eq!(
        client.query("ROLLBACK TRANSACTION TO SAVEPOINT s"),
        "ROLLBACK | T"
    );
    assert_eq!(client.query("END"), "COMMIT | I");
    assert_eq!(client.rows("SELECT id FROM t"), "(1)");

    assert_eq!(client.query("SAVEPOINT outermost"), "SAVEPOINT | T");
    assert_eq!(client.query("RELEASE outermost"), "RELEASE | I");
}

#[test]
fn a_block_that_sqlite_rolled_back_never_goes_on_in_autocommit() {
    let (_server, mut client) = with_table();
    client.set_up("BEGIN; SAVEPOINT s; INSERT INTO t VALUES (1)");
    assert_eq!(
        client.query("INSERT OR ROLLBACK INTO t VALUES (1)"),
        "ERROR 23505 | E"
    );
    assert!(client.query("ROLLBACK TO s").ends_with("| E"));
    assert_eq!(client.query("INSERT INTO t VALUES (2)"), "ERROR 25P02 | E");
    assert_eq!(client.query("ABORT"), "ROLLBACK | I");
    assert_eq!(client.rows("SELECT id FROM t"), "");
}

#[test]
fn a_commit_that_fails_ends_its_transaction() {
    let (_server, mut client) = with_table();
    client.set_up("CREATE TABLE child(parent REFERENCES t DEFERRABLE INITIALLY DEFERRED)");
    client.set_up("BEGIN; INSERT INTO child VALUES (9)");
    assert_eq!(client.query("COMMIT"), "ERROR 23503 | I");
    let implicit = "INSERT INTO t VALUES (1); INSERT INTO child VALUES (9)";
    assert_eq!(client.query(implicit), "INSERT 0 1 | ERROR 23503 | I");
    assert_eq!(client.rows("SELECT * FROM t UNION SELECT * FROM child"), "");
}

#[test]
fn transaction_commands_out_of_place_only_warn() {
    let (_server, mut client) = with_table();
    assert_eq!(client.query("COMMIT"), "WARNING 25P01 | COMMIT | I");
    assert_eq!(
        client.query("INSERT INTO t VALUES (1); ROLLBACK"),
        "INSERT 0 1 | WARNING 25P01 | ROLLBACK | I"
    );
    assert_eq!(
        client.query("BEGIN IMMEDIATE; BEGIN"),
        "BEGIN | WARNING 25001 | BEGIN | T"
    );
    assert_eq!(client.rows("SELECT id FROM t"), "");
}

#[test]
fn errors_have_a_code_a_hint_and_a_position() {
    let (_server, mut client) = with_table();
    client.set_up("CREATE TABLE c(a NOT NULL CHECK (a > 0) REFERENCES t)");
    for (sql, code) in [
        ("INSERT INTO c VALUES (NULL)", "23502"),
        ("INSERT INTO c VALUES (0)", "23514"),
        ("INSERT INTO c VALUES (1)", "23503"),
        ("SELECT * FROM missing", "42P01"),
        ("SELECT missing FROM t", "42703"),
        ("SELECT missing()", "42883"),
        ("SELECT $1", "42P02"),
    ] {
        assert_eq!(client.query(sql), format!("ERROR {code} | I"), "{sql}");
        assert_eq!(client.error.get(&'H'), None, "{sql}");
    }
    client.query("SELECT 'é'; SELECT 'ü' FROM FROM");
    assert_eq!(client.error[&'P'], "29");
    assert_eq!(
        client.message(b'Q', b"SELECT '\xff'\0").replies(),
        "ERROR 22021 | I"
    );
}

#[test]
fn a_request_that_reads_before_it_writes_is_never_overtaken() {
    let (server, mut client) = with_table();
    client.set_up("INSERT INTO t VALUES (0)");
    let (read, write) = ("SELECT id FROM t", "UPDATE t SET id = id + 1");
    std::thread::scope(|scope| {
        for simple in [true, false, true, false] {
            let mut client = Raw::connect(&server);
            scope.spawn(move || {
                for _ in 0..50 {
                    let replies = match simple {
                        true => client.query(&format!("{read}; {write}")),
                        false => client.run(read, &[]).run(write, &[]).sync(),
                    };
                    assert!(replies.ends_with("UPDATE 1 | I"), "{replies}");
                }
            });
        }
    });
    assert_eq!(client.rows(read), "(200)");
}

#[test]
fn texts_that_differ_only_in_literals_give_what_each_gives_alone() {
    let (server, mut client) = with_table();
    client.set_up(
        "CREATE TABLE p(a INTEGER, b TEXT, c); CREATE INDEX part ON p(c) WHERE a = 2;
         CREATE VIEW v AS SELECT * FROM p INDEXED BY part; CREATE TABLE q(a BOOLEAN); INSERT INTO q VALUES (1);
INSERT INTO p VALUES (1, '1', 1), (2, 'it''s', '2'), (3, '007', 2), (NULL, '', x'31')",
    );
    let literals = [
        "1",
        "2",
        "007",
        "'2'",
        "'it''s'",
        "''",
        "2.0",
        "9223372036854775808",
        "-1",
    ];
    for form in [
        "SELECT a = @, (SELECT count(*) FROM p WHERE c = @) FROM p WHERE b <> @",
        "SELECT * FROM (SELECT a, c = @ FROM p WHERE a = @) ORDER BY 1",
        "SELECT a FROM p WHERE c = @ OR b = @ COLLATE nocase",
        "SELECT c FROM p INDEXED BY part WHERE a = @",
        "SELECT c FROM v WHERE a = 2 AND c > @",
        "SELECT a FROM q JOIN p USING (a) WHERE c >= @",
        "BEGIN; UPDATE q SET a = (SELECT max(a) FROM v WHERE a = 2) WHERE a <> @; ROLLBACK",
        "BEGIN; INSERT INTO p VALUES (@, @, @) RETURNING *, typeof(c); ROLLBACK",
        "BEGIN; UPDATE p SET c = @ WHERE a >= @; SELECT quote(c) FROM p; ROLLBACK",
        "BEGIN; INSERT INTO t VALUES (1), (@); ROLLBACK",
    ] {
        for literal in literals {
            let sql = form.replace('@', literal);
            let alone = Raw::connect(&server).query(&sql);
            assert_eq!(client.query(&sql), alone, "{sql}");
            client.query("ROLLBACK");
        }
    }
}

#[test]
fn a_text_that_shares_a_statement_has_its_own_error_position() {
    let server = Server::start();
    let mut client = server.connect();
    client.batch_execute("CREATE TABLE t(a, b)").unwrap();
    for number in 0..3 {
        client
            .batch_execute(&format!("SELECT a FROM t WHERE a = {number} AND b"))
            .unwrap();
    }
    client.batch_execute("ALTER TABLE t DROP COLUMN b").unwrap();
    let sql = "SELECT a FROM t WHERE a = 123456 AND b";
    let error = client.batch_execute(sql).unwrap_err();
    let position = postgres::error::ErrorPosition::Original(sql.len() as u32);
    assert_eq!(error.as_db_error().unwrap().position(), Some(&position));
}

#[test]
fn sqlite_is_the_build_with_our_options() {
    let (_server, mut client) = with_table();
    let sql = "SELECT sqrt(16), sqlite_compileoption_used('DISABLE_PAGECACHE_OVERFLOW_STATS')";
    assert_eq!(client.rows(sql), "(4,1)");
}
