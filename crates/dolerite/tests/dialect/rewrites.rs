use std::time::{Duration, SystemTime};

use crate::common::{Server, failure, rows};

#[test]
fn parameters_are_bound_by_their_numbers() {
    let server = Server::start();
    let row = server
        .connect()
        .query_one("SELECT $2::text, $1::int8, '$1'", &[&7_i64, &"y"])
        .unwrap();
    assert_eq!((row.get(0), row.get(1), row.get(2)), ("y", 7_i64, "$1"));
}

#[test]
fn a_cast_literal_is_stored_as_a_parameter_is() {
    let server = Server::start();
    let mut client = server.connect();
    rows(
        &mut client,
        r"CREATE TABLE t(at TIMESTAMPTZ, ok BOOLEAN, data BLOB);
          INSERT INTO t VALUES ('2001-09-09T03:46:40.5+02:00'::timestamptz, 'yes'::bool, '\x00ff'::bytea)",
    );
    let at = SystemTime::UNIX_EPOCH + Duration::from_millis(1_000_000_000_500);
    client
        .execute(
            "INSERT INTO t VALUES ($1, $2, $3)",
            &[&at, &true, &vec![0_u8, 255]],
        )
        .unwrap();
    assert_eq!(
        rows(
            &mut client,
            "SELECT quote(at), quote(ok), quote(data), count(*) FROM t GROUP BY at, ok, data"
        ),
        ["'2001-09-09 01:46:40.5'|1|X'00FF'|2"]
    );
    let between = "SELECT count(*) FROM t WHERE at > datetime(1000000000, 'unixepoch') \
                   AND at < datetime(1000000001, 'unixepoch') AND at < now()";
    assert_eq!(rows(&mut client, between), ["2"]);
    assert_eq!(failure(&mut client, "SELECT '2026-02-30'::date").0, "22008");
}

#[test]
fn a_statement_that_becomes_several_is_all_or_nothing() {
    let server = Server::start();
    let mut client = server.connect();
    rows(
        &mut client,
        "CREATE TABLE t(k INT); INSERT INTO t VALUES (1), (NULL)",
    );
    assert_eq!(failure(&mut client, "TRUNCATE t, absent").0, "42P01");
    assert_eq!(failure(&mut client, "DROP TABLE t, absent").0, "42P01");
    client.execute("DROP TABLE t, absent", &[]).unwrap_err();
    failure(&mut client, "ALTER TABLE t ADD PRIMARY KEY (k)");
    assert_eq!(rows(&mut client, "SELECT name FROM sqlite_schema"), ["t"]);
    assert_eq!(rows(&mut client, "SELECT count(*) FROM t"), ["2"]);

    rows(&mut client, "TRUNCATE t; ALTER TABLE t ADD PRIMARY KEY (k)");
    assert_eq!(
        failure(&mut client, "INSERT INTO t VALUES (1), (1)").0,
        "23505"
    );
    assert_eq!(
        failure(&mut client, "INSERT INTO t VALUES (NULL)").0,
        "23502"
    );
}

#[test]
fn functions_describe_the_session() {
    let server = Server::start();
    let mut client = server.connect();
    let who = "SELECT current_user, current_catalog, current_schema()";
    assert_eq!(rows(&mut client, who), ["tester|app|public"]);
    let announced = rows(&mut client, "SHOW server_version").remove(0);
    assert_eq!(
        rows(&mut client, "SELECT pg_catalog.version()"),
        [format!("PostgreSQL {announced}")]
    );
}

#[test]
fn a_long_operand_is_not_read_or_copied_at_every_level_of_nesting() {
    let server = Server::start();
    let mut client = server.connect();
    let list = format!("1 IN ({}1)", "1,".repeat(20_000));
    let text = format!("E'{}'", "a".repeat(1 << 20));
    let rows = format!("(VALUES {}(", "(1),".repeat(257));
    for (before, inner, after, depth) in [
        ("((SELECT ", &*list, "))", 200),
        (&*rows, "1", "))", 200),
        ("(", &*text, ")::text", 900),
    ] {
        let sql = format!(
            "SELECT {}{inner}{}",
            before.repeat(depth),
            after.repeat(depth)
        );
        let error = crate::common::try_rows(&mut client, &sql).unwrap_err();
        let message = error.as_db_error().unwrap().message();
        assert_eq!(message, "the statement is too complex", "{after}");
    }
}

#[test]
fn a_table_made_from_a_query_with_parameters_keeps_its_types() {
    let server = Server::start();
    let mut client = server.connect();
    rows(
        &mut client,
        "CREATE TABLE t (ok boolean, p numeric(5, 2)); INSERT INTO t VALUES (true, 1), (false, 2)",
    );
    client
        .execute("CREATE TABLE u AS SELECT * FROM t WHERE ok = $1", &[&true])
        .unwrap();
    assert_eq!(rows(&mut client, "SELECT * FROM u"), ["t|1.00"]);
}
