//! The extended protocol: prepared statements, pipelines and portals.

use crate::common::Server;
use crate::raw::Raw;

fn with_rows() -> (Server, Raw) {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    client.set_up("CREATE TABLE t(id INTEGER PRIMARY KEY); INSERT INTO t VALUES (1), (2), (3)");
    (server, client)
}

#[test]
fn parameters_go_by_their_numbers() {
    let (_server, mut client) = with_rows();
    let replies = client
        .run("SELECT $2 AS a, $1 AS b, $2 AS c", &["x", "007"])
        .sync();
    assert_eq!(
        replies,
        "Parsed | Bound | [a:text,b:text,c:text] | (007,x,007) | SELECT 1 | I"
    );
    assert_eq!(
        client.run("SELECT $2", &["x"]).sync(),
        "Parsed | ERROR 08P01 | I"
    );

    client
        .parse_typed("", "SELECT $1 AS a", &[20, 25])
        .describe_statement("");
    let replies = client.bind("", "", &["5", "unused"]).execute("", 0).sync();
    assert!(
        replies.contains("<int8,text>") && replies.contains("(5)"),
        "{replies}"
    );
}

#[test]
fn a_statement_is_described_without_running() {
    let (_server, mut client) = with_rows();
    client
        .parse("s", "DELETE FROM t WHERE id = $1 RETURNING id")
        .describe_statement("s");
    assert_eq!(client.flush(3), "Parsed | <int8> | [id:int8]");
    client
        .parse("", "DELETE FROM t RETURNING unlikely(iif(id, 'a', 1)) AS x")
        .bind("", "", &[]);
    assert_eq!(client.describe("").sync(), "Parsed | Bound | [x:text] | I");
    assert_eq!(client.rows("SELECT count(*) FROM t"), "(3)");
    assert_eq!(
        client.run("", &[]).sync(),
        "Parsed | Bound | NoData | Empty | I"
    );
    assert_eq!(
        client.parse("", "SELECT 1; SELECT 2").sync(),
        "ERROR 42601 | I"
    );
}

#[test]
fn a_batch_may_be_prepared_before_any_of_it_runs() {
    let (_server, mut client) = with_rows();
    assert_eq!(
        client
            .parse("a", "DROP TABLE t")
            .parse("b", "CREATE TABLE t(x)")
            .sync(),
        "Parsed | Parsed | I"
    );
    client
        .bind("", "a", &[])
        .execute("", 0)
        .bind("", "b", &[])
        .execute("", 0);
    assert_eq!(
        client.sync(),
        "Bound | DROP TABLE | Bound | CREATE TABLE | I"
    );
}

#[test]
fn a_change_of_schema_returns_no_rows() {
    let (_server, mut client) = with_rows();
    let checked = "ALTER TABLE t ADD COLUMN a DEFAULT 1 CHECK (a > 0)";
    assert_eq!(client.query(checked), "ALTER TABLE | I");
    client
        .parse("", "ALTER TABLE t ALTER a SET NOT NULL")
        .describe_statement("");
    let replies = client.bind("", "", &[]).execute("", 0).sync();
    assert_eq!(replies, "Parsed | <> | NoData | Bound | ALTER TABLE | I");
}

#[test]
fn a_batch_is_answered_alike_wherever_it_is_cut() {
    let (_server, mut client) = with_rows();
    client.set_up("CREATE TABLE u(any)");
    let sql = "INSERT INTO u VALUES (0.5) RETURNING any";
    let replies = client.run(sql, &[]).message(b'S', "").trickle().replies();
    assert_eq!(
        replies,
        "Parsed | Bound | [any:float8] | (0.5) | INSERT 0 1 | I"
    );
}

#[test]
fn an_error_undoes_its_batch_and_skips_to_the_sync() {
    let (_server, mut client) = with_rows();
    client.parse("add", "INSERT INTO t VALUES ($1)").sync();
    for batch in [["4", "1", "5"], ["6", "7", "8"]] {
        for id in batch {
            client.bind("", "add", &[id]).execute("", 0);
        }
        client.message(b'S', "");
    }
    client.start_query("SELECT id FROM t WHERE id > 3");
    assert_eq!(
        client.replies(),
        "Bound | INSERT 0 1 | Bound | ERROR 23505 | I"
    );
    assert_eq!(client.replies(), "Bound | INSERT 0 1 | ".repeat(3) + "I");
    assert_eq!(
        client.replies(),
        "[id:int8] | (6) | (7) | (8) | SELECT 3 | I"
    );
}

#[test]
fn a_long_pipeline_is_answered_in_order() {
    let (_server, mut client) = with_rows();
    client
        .parse("add", "INSERT INTO t VALUES ($1)")
        .parse("last", "SELECT max(id) FROM t")
        .sync();
    for id in 4..1000 {
        client
            .bind("", "add", &[&id.to_string()])
            .execute("", 0)
            .message(b'S', "");
        if id % 100 == 0 {
            client
                .bind("", "last", &[])
                .execute("", 0)
                .message(b'S', "");
        }
    }
    for id in 4..1000 {
        assert_eq!(client.replies(), "Bound | INSERT 0 1 | I");
        if id % 100 == 0 {
            assert_eq!(client.replies(), format!("Bound | ({id}) | SELECT 1 | I"));
        }
    }
}

#[test]
fn a_portal_resumes_until_its_transaction_ends() {
    let (_server, mut client) = with_rows();
    client
        .parse("", "SELECT id FROM t")
        .bind("p", "", &[])
        .describe("p");
    assert_eq!(client.flush(3), "Parsed | Bound | [id:int8]");
    assert_eq!(client.execute("p", 2).flush(3), "(1) | (2) | Suspended");
    assert_eq!(
        client.execute("p", 2).execute("p", 2).sync(),
        "(3) | SELECT 1 | SELECT 0 | I"
    );
    assert_eq!(client.execute("p", 1).sync(), "ERROR 34000 | I");

    client.set_up("BEGIN");
    client
        .parse("s", "SELECT id FROM t")
        .bind("p", "s", &[])
        .bind("q", "s", &[]);
    assert_eq!(
        client.execute("p", 1).sync(),
        "Parsed | Bound | Bound | (1) | Suspended | T"
    );
    let both = client.execute("q", 1).execute("p", 1).sync();
    assert_eq!(both, "(1) | Suspended | (2) | Suspended | T");
    assert_eq!(client.query("COMMIT"), "COMMIT | I");
    assert_eq!(client.execute("p", 1).sync(), "ERROR 34000 | I");
}

#[test]
fn a_row_limit_never_cuts_a_write_short() {
    let (_server, mut client) = with_rows();
    client
        .parse("", "INSERT INTO t VALUES (4), (5), (6) RETURNING id")
        .bind("", "", &[]);
    assert_eq!(
        client.execute("", 1).sync(),
        "Parsed | Bound | (4) | Suspended | I"
    );
    client
        .parse("", "DELETE FROM t WHERE id < 3")
        .bind("", "", &[]);
    assert_eq!(
        client.execute("", 1).sync(),
        "Parsed | Bound | DELETE 2 | I"
    );
    assert_eq!(client.rows("SELECT id FROM t"), "(3)(4)(5)(6)");
}

#[test]
fn names_are_kept_until_they_are_closed() {
    let (_server, mut client) = with_rows();
    assert_eq!(
        client.parse("s", "SELECT 1").parse("s", "SELECT 2").sync(),
        "Parsed | ERROR 42P05 | I"
    );
    assert_eq!(
        client.bind("p", "s", &[]).bind("p", "s", &[]).sync(),
        "Bound | ERROR 42P03 | I"
    );
    let closed = client
        .message(b'C', "Ss\0")
        .message(b'C', "Pnever\0")
        .bind("", "s", &[])
        .sync();
    assert_eq!(closed, "Closed | Closed | ERROR 26000 | I");
    client.parse("s", "SELECT 1").parse("u", "SELECT 1").sync();
    assert_eq!(
        client.query("DEALLOCATE s; DEALLOCATE ALL"),
        "DEALLOCATE | DEALLOCATE ALL | I"
    );
    assert_eq!(client.bind("", "u", &[]).sync(), "ERROR 26000 | I");
}

#[test]
fn a_description_that_the_client_keeps_never_changes_in_silence() {
    let (server, mut client) = with_rows();
    client
        .parse("kept", "DELETE FROM t RETURNING *")
        .describe_statement("kept");
    client
        .parse("asked", "SELECT * FROM t LIMIT 1")
        .parse("silent", "SELECT * FROM t")
        .sync();
    Raw::connect(&server).set_up("ALTER TABLE t ADD COLUMN name TEXT DEFAULT 'a'");

    assert_eq!(
        client.bind("", "kept", &[]).execute("", 0).sync(),
        "Bound | ERROR 0A000 | I"
    );
    assert_eq!(client.error[&'R'], "RevalidateCachedQuery");
    assert_eq!(client.rows("SELECT count(*) FROM t"), "(3)");
    assert_eq!(
        client.bind("", "silent", &[]).execute("", 0).sync(),
        "Bound | ERROR 0A000 | I"
    );

    let asked = client
        .bind("", "asked", &[])
        .describe("")
        .execute("", 0)
        .sync();
    assert_eq!(asked, "Bound | [id:int8,name:text] | (1,a) | SELECT 1 | I");
    assert_eq!(
        client.bind("", "asked", &[]).execute("", 0).sync(),
        "Bound | (1,a) | SELECT 1 | I"
    );
}

#[test]
fn a_declared_cursor_is_read_in_pieces() {
    let (_server, mut client) = with_rows();
    assert_eq!(
        client.query("DECLARE c CURSOR FOR SELECT id FROM t"),
        "ERROR 25P01 | I"
    );
    client.set_up("BEGIN");
    let declared = client.run(
        "DECLARE C NO SCROLL CURSOR FOR SELECT id FROM t WHERE id >= $1",
        &["1"],
    );
    assert_eq!(
        declared.describe("c").sync(),
        "Parsed | Bound | NoData | DECLARE CURSOR | [id:int8] | T"
    );
    assert_eq!(
        client.query("FETCH c; MOVE FORWARD 1 IN c"),
        "[id:int8] | (1) | FETCH 1 | MOVE 1 | T"
    );
    let rest = client.run("FETCH FORWARD 5 FROM \"c\"", &[]).sync();
    assert_eq!(rest, "Parsed | Bound | [id:int8] | (3) | FETCH 1 | T");
    assert_eq!(
        client.query("FETCH ALL c; CLOSE c; FETCH c"),
        "[id:int8] | FETCH 0 | CLOSE CURSOR | ERROR 34000 | E"
    );
    client.set_up("ROLLBACK");
    assert_eq!(client.query("FETCH BACKWARD 1 FROM c"), "ERROR 0A000 | I");
}
