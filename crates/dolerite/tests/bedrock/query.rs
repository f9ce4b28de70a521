//! `Query`, beyond what was recorded.

use crate::client::{Client, OK};
use crate::common::Server;

#[test]
fn parameters_are_bound_by_name_and_type() {
    let server = Server::start();
    let client = &mut Client::new(&server);
    let query = ("query", "SELECT :i a, @d b, $t c, :b d, :n e;");
    let reply = client.ok(
        "Query",
        &[
            query,
            ("SQLiteArgs", "-quote -noheader"),
            ("sql-param-#3Ai", "I9007199254740993"),
            ("sql-param-#40d", "D1e21"),
            ("sql-param-#24t", "TaXQncw=="),
            ("sql-param-#3Ab", "BAP8="),
            ("sql-param-#3An", "N"),
        ],
    );
    assert_eq!(
        reply.text(),
        "9007199254740993,1.0e+21,'it''s',X'00ff',NULL\n"
    );
    let reply = client.call("Query", &[query, ("sql-param-#3Ai", "Ione")]);
    assert_eq!(reply.status, "402 Malformed sql-param-#3Ai");
}

#[test]
fn a_missing_parameter_fails_the_whole_request() {
    let server = Server::start();
    let client = &mut Client::new(&server);
    client.sql("CREATE TABLE t(x); INSERT INTO t VALUES (1);");
    for (parameter, header) in [(":typo", "#3Atypo"), ("?", "#3F"), ("?2", "#3F2")] {
        let sql = format!("INSERT INTO t VALUES (:x); UPDATE t SET x = {parameter} WHERE 1;");
        let reply = client.call("Query", &[("query", &sql), ("sql-param-#3Ax", "I2")]);
        assert_eq!(reply.status, format!("402 Missing sql-param-{header}"));
    }
    assert_eq!(client.sql("SELECT x FROM t;"), "1");
    client.ok(
        "Query",
        &[("query", "SELECT ?3;"), ("sql-param-#3F3", "I3")],
    );
}

#[test]
fn the_shells_layouts_are_there() {
    let server = Server::start();
    let client = &mut Client::new(&server);
    for (option, expected) in [
        ("-line", " a = <é>\nbb = 1\n\n a = \nbb = Inf\n"),
        ("-column", " a   bb \n---  ---\n<é>  1  \n     Inf\n"),
        (
            "-markdown",
            "|  a  | bb  |\n|-----|-----|\n| <é> | 1   |\n|     | Inf |\n",
        ),
        (
            "-box -noheader",
            "┌─────┬─────┐\n│ <é> │ 1   │\n│     │ Inf │\n└─────┴─────┘\n",
        ),
        (
            "-html -noheader",
            "<TR><TD>&lt;é&gt;</TD>\n<TD>1</TD>\n</TR>\n<TR><TD></TD>\n<TD>Inf</TD>\n</TR>\n",
        ),
        (
            "-json",
            "[{\"a\":\"<é>\",\"bb\":1},\n{\"a\":null,\"bb\":9.0e+999}]\n",
        ),
    ] {
        let query = (
            "query",
            "SELECT '<é>' a, 1 bb UNION ALL SELECT NULL, 2e400;",
        );
        assert_eq!(
            client.ok("Query", &[query, ("SQLiteArgs", option)]).text(),
            expected
        );
    }
}

#[test]
fn an_error_undoes_the_whole_request() {
    let server = Server::start();
    let client = &mut Client::new(&server);
    client.sql("CREATE TABLE t(x UNIQUE); INSERT INTO t VALUES (1);");
    let endless = "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n;";
    for (rest, status) in [
        (
            "INSERT OR FAIL INTO t VALUES (3), (1);",
            "400 Unique Constraints Violation",
        ),
        ("SELECT json('{');", "502 Query failed"),
        ("SELEKT;", "402 Bad query"),
        ("COMMIT; SELEKT;", "502 Query failed"),
        ("VACUUM; SELEKT;", "502 Query failed"),
        ("CREATE DATABASE b; SELEKT;", "502 Query failed"),
        (endless, "555 Timeout processing command"),
    ] {
        let sql = format!("INSERT INTO t VALUES (2); {rest}");
        let timeout = if rest == endless { "500" } else { "50000" };
        assert_eq!(
            client
                .call("Query", &[("query", &sql), ("timeout", timeout)])
                .status,
            status
        );
    }
    let alone = client.call(
        "Query",
        &[("query", "INSERT OR FAIL INTO t VALUES (3), (1);")],
    );
    assert!(alone.headers["error"].contains("t.x"));
    assert_eq!(client.sql("SELECT x FROM t;"), "1");
    assert_eq!(client.sql("VACUUM;"), "");
}

#[test]
fn nothing_outlasts_its_request() {
    let server = Server::start();
    let client = &mut Client::new(&server);
    assert_eq!(
        client.call("Query", &[("query", "BEGIN;")]).status,
        "502 Query failed"
    );
    client.sql("SET synchronous_commit = off;");
    client.sql("PRAGMA foreign_keys = OFF;");
    client.sql("CREATE TEMP TABLE scratch(x);");
    assert_eq!(client.sql("SHOW synchronous_commit;"), "on");
    assert_eq!(client.sql("PRAGMA foreign_keys;"), "1");
    assert_eq!(client.sql("SELECT count(*) FROM temp.sqlite_schema;"), "0");
}

#[test]
fn a_result_past_the_limit_is_refused_by_name() {
    let server = Server::with(&["--max-message", "64KiB"]);
    let client = &mut Client::new(&server);
    let endless = "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n;";
    let padded = "SELECT printf('%30000d', 1) UNION ALL VALUES (1), (2), (3);";
    for sql in [endless, padded] {
        let reply = client.call("Query", &[("query", sql), ("SQLiteArgs", "-column")]);
        assert!(
            reply.headers["error"].contains("--max-message"),
            "{reply:?}"
        );
    }
    assert_eq!(client.sql("SELECT 1;"), "1");
}

#[test]
fn a_request_waits_for_its_commit_count() {
    let server = Server::start();
    let (writer, reader) = (&mut Client::new(&server), &mut Client::new(&server));
    let reply = writer.ok("Query", &[("query", "CREATE TABLE t(x);")]);
    let next = reply.headers["commitCount"].parse::<u64>().unwrap() + 1;
    reader.send(format!(
        "Ping\n\nQuery: SELECT x FROM t;\ncommitCount: {next}\n\n"
    ));
    assert_eq!(reader.receive().status, OK);
    writer.sql("INSERT INTO t VALUES (7);");
    assert_eq!(reader.receive().text(), "x\n7\n");
}

#[test]
fn load_test_mode_writes_nothing() {
    let server = Server::start();
    let client = &mut Client::new(&server);
    let reply = client.call("CreateJob", &[("name", "a"), ("mockRequest", "true")]);
    assert_eq!(reply.status, "402 Malformed mockRequest");
    client.has_none("a");
}
