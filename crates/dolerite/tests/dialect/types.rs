use postgres::Client;

use crate::common::{Server, rows};

fn described(client: &mut Client, sql: &str) -> String {
    let statement = client.prepare(sql).unwrap();
    let parameters = statement.params().iter().map(|kind| kind.name());
    let columns = statement
        .columns()
        .iter()
        .map(|column| column.type_().name());
    parameters
        .chain(["->"])
        .chain(columns)
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn types_come_through_joins_views_and_upserts() {
    let server = Server::start();
    let mut client = server.connect();
    rows(
        &mut client,
        "CREATE TABLE item(id INTEGER PRIMARY KEY, name TEXT, price REAL, day DATE);
         CREATE VIEW daily AS SELECT day, count(*) AS n, sum(price) AS total FROM item GROUP BY day",
    );
    for (sql, expected) in [
        (
            "SELECT d.*, max(i.name) FROM daily d JOIN item i USING (day) WHERE total > $2 LIMIT $1",
            "int8 float8 -> date int8 float8 text",
        ),
        (
            "INSERT INTO item VALUES ($1, $2, $3, $4) \
             ON CONFLICT DO UPDATE SET price = price * $5 RETURNING rowid, price / 2",
            "int8 text float8 date numeric -> int8 float8",
        ),
        (
            "SELECT count(*)::int, $1::uuid FROM json_each($2)",
            "uuid text -> int4 uuid",
        ),
    ] {
        assert_eq!(described(&mut client, sql), expected, "{sql}");
    }
}

#[test]
fn types_follow_the_schema_that_the_session_sees() {
    let server = Server::start();
    let (mut client, mut other) = (server.connect(), server.connect());
    let sql = "SELECT max(a) FROM t WHERE a = $1";
    rows(&mut client, "CREATE TABLE t(a INT)");
    assert_eq!(described(&mut client, sql), "int8 -> int8");

    rows(&mut other, "DROP TABLE t; CREATE TABLE t(a REAL)");
    assert_eq!(described(&mut client, sql), "float8 -> float8");

    rows(&mut client, "BEGIN; DROP TABLE t; CREATE TABLE t(a BLOB)");
    assert_eq!(described(&mut client, sql), "bytea -> bytea");
    assert_eq!(described(&mut other, sql), "float8 -> float8");
    rows(
        &mut client,
        "ROLLBACK; BEGIN; DROP TABLE t; CREATE TABLE t(a UUID)",
    );
    assert_eq!(described(&mut client, sql), "uuid -> uuid");
    rows(&mut client, "ROLLBACK");
    assert_eq!(described(&mut client, sql), "float8 -> float8");

    rows(&mut client, "CREATE TEMP TABLE t(a DATE)");
    assert_eq!(described(&mut client, sql), "date -> date");
    rows(
        &mut client,
        "DROP TABLE t; CREATE TEMP VIEW t AS SELECT 'x' AS a",
    );
    assert_eq!(described(&mut client, sql), "text -> text");
    assert_eq!(described(&mut other, sql), "float8 -> float8");

    let attached = "SELECT max(a) FROM side.t";
    rows(&mut client, "ATTACH ':memory:' AS side");
    rows(&mut client, "CREATE TABLE side.t(a BOOL)");
    assert_eq!(described(&mut client, attached), "-> bool");
    rows(
        &mut client,
        "DROP TABLE side.t; CREATE TABLE side.t(a INT2)",
    );
    assert_eq!(described(&mut client, attached), "-> int2");
}

#[test]
fn no_depth_of_nesting_stops_the_server() {
    let server = Server::start();
    let mut client = server.connect();
    let nestings = [
        ("(", ")"),
        ("abs(", ")"),
        ("(SELECT ", ")"),
        ("", "::json"),
        ("", "::int"),
        ("", "+0"),
    ];
    for (before, after) in nestings {
        for depth in [30, 300, 990, 2400, 100_000] {
            let sql = format!("SELECT {}1{}", before.repeat(depth), after.repeat(depth));
            match crate::common::try_rows(&mut client, &sql) {
                Ok(rows) => assert_eq!(rows, ["1"]),
                Err(error) => assert!(
                    depth > 30 && error.as_db_error().is_some(),
                    "{before}{after} {depth}: {error:?}"
                ),
            }
        }
    }
}
