//! A `CREATE TRIGGER` that the client has cut at its semicolons.

use crate::common::Server;
use crate::raw::Raw;

const FIRST: &str = "CREATE TRIGGER r AFTER INSERT ON t BEGIN INSERT INTO log VALUES (new.a)";
const DELETE: &str = "DELETE FROM s";
const STATE: &str =
    "SELECT (SELECT count(*) FROM sqlite_schema WHERE type = 'trigger'), count(*) FROM s";

fn connect(server: &Server, application: &str) -> Raw {
    let mut client = Raw::open(server);
    client
        .startup(
            3 << 16,
            &[("user", "tester"), ("application_name", application)],
        )
        .replies();
    client.set_up(
        "CREATE TABLE t(a); CREATE TABLE log(a); CREATE TABLE s(a); INSERT INTO s VALUES (1)",
    );
    client
}

#[track_caller]
fn assert_fires(client: &mut Raw) {
    assert_eq!(client.rows(STATE), "(1,1)");
    assert_eq!(
        client.rows("INSERT INTO t VALUES (7); SELECT * FROM log; SELECT * FROM s"),
        "(7)"
    );
}

#[test]
fn psql_is_warned_until_the_trigger_is_complete() {
    let server = Server::start();
    let mut client = connect(&server, "psql");
    assert_eq!(
        client.query(&format!("{FIRST};")),
        "WARNING 01000 | Empty | T"
    );
    assert_eq!(
        client.query("SAVEPOINT pg_psql_temporary_savepoint"),
        "SAVEPOINT | T"
    );
    assert_eq!(
        client.query("SELECT CASE WHEN 1 THEN ';' END -- why\n;"),
        "Empty | T"
    );
    assert_eq!(client.query("DELETE FROM s;"), "Empty | T");
    assert_eq!(client.query("END;"), "CREATE TRIGGER | NOTICE 00000 | I");
    assert_fires(&mut client);
}

#[test]
fn a_batch_makes_the_trigger_or_fails() {
    let server = Server::start();
    let mut client = connect(&server, "jdbc");
    let replies = client.run(FIRST, &[]).run(DELETE, &[]).sync();
    assert!(replies.ends_with("Empty | ERROR 42601 | E"), "{replies}");
    assert_eq!(client.query(DELETE), "ERROR 25P02 | E");
    assert_eq!(client.query("END"), "ERROR 25P02 | I");

    // The END that an error has skipped still ends the trigger.
    let replies = client
        .run(FIRST, &[])
        .run("DELTE", &[])
        .run(DELETE, &[])
        .run("END", &[])
        .sync();
    assert!(replies.ends_with("ERROR 42601 | I"), "{replies}");
    assert_eq!(client.rows(STATE), "(0,1)");

    let replies = client
        .run(FIRST, &[])
        .run(DELETE, &[])
        .run("END", &[])
        .sync();
    assert!(replies.ends_with("CREATE TRIGGER | I"), "{replies}");
    assert_fires(&mut client);
}

#[test]
fn a_block_commits_only_a_whole_trigger() {
    let server = Server::start();
    let mut client = connect(&server, "migrator");
    client.parse("delete", DELETE).sync();
    for interruption in ["COMMIT", "CREATE TABLE u(a)", "prepared"] {
        client.set_up("BEGIN");
        assert_eq!(client.query(FIRST), "Empty | T");
        let replies = match interruption {
            "prepared" => client.bind("", "delete", &[]).execute("", 0).sync(),
            sql => client.query(sql),
        };
        assert!(replies.ends_with("ERROR 42601 | E"), "{replies}");
        assert_eq!(client.query("ROLLBACK"), "ROLLBACK | I");
        assert_eq!(client.rows(STATE), "(0,1)");
    }
    for sql in ["BEGIN", FIRST, DELETE, "END", "COMMIT"] {
        let replies = client.run(sql, &[]).sync();
        assert!(!replies.contains("ERROR"), "{sql}: {:?}", client.error);
    }
    assert_fires(&mut client);
}

#[test]
fn outside_a_block_a_program_is_told_at_once() {
    let server = Server::start();
    let mut client = connect(&server, "program");
    assert_eq!(client.query(&format!("{FIRST};")), "ERROR 42601 | E");
    assert_eq!(client.query(DELETE), "ERROR 25P02 | E");
    assert_eq!(client.query("END"), "ERROR 25P02 | I");
    // A client that does not cut has nothing more to send.
    assert_eq!(
        client.query(&format!("{FIRST}; {DELETE};")),
        "ERROR 42601 | I"
    );
    assert_eq!(client.rows(STATE), "(0,1)");
}

#[test]
fn no_piece_runs_by_itself_after_a_failure() {
    let server = Server::with(&["--max-message", "64KiB"]);
    let mut client = connect(&server, "psql");
    let first = format!("{FIRST};");
    let long = format!("SELECT '{}';", "x".repeat(40_000));
    let scripts: [&[&[u8]]; 8] = [
        &[b"CREATE TRIGGER r AFTER INSERT ON missing BEGIN SELECT 1;"],
        &[b"CREATE TRIGER r AFTER INSERT ON t BEGIN SELECT 1;"],
        &[b"CREATE TRIGGER r AFTER INSERT ON t BEGIN SELCT 1;"],
        &[b"CREATE TRIGGER r AFTER INSERT ON t BEGIN SELECT 'caf\xe9';"],
        &[first.as_bytes(), b"SELECT 'caf\xe9';"],
        &[first.as_bytes(), b"ROLLBACK;"],
        &[first.as_bytes(), long.as_bytes(), long.as_bytes()],
        &[b"BEGIN", b"SELECT missing", first.as_bytes()],
    ];
    for script in scripts {
        for piece in script {
            client.message(b'Q', [piece, &b"\0"[..]].concat()).replies();
        }
        assert!(!client.query("DELETE FROM s;").contains("DELETE"));
        assert!(client.query("END;").starts_with("ERROR"));
        client.set_up("ROLLBACK");
        assert_eq!(client.rows(STATE), "(0,1)");
    }
}
