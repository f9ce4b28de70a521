use rusqlite::Connection;
use rusqlite::types::Value;

use super::{Context, Rewritten, rewrite};

const CONTEXT: Context<'_> = Context {
    database: "app",
    user: "o'neil",
};

fn rewritten(sql: &str) -> Rewritten {
    rewrite(sql, &CONTEXT).unwrap_or_else(|error| panic!("{sql}: {error:?}"))
}

fn refusal(sql: &str) -> String {
    format!("{:?}", rewrite(sql, &CONTEXT).expect_err(sql))
}

fn database() -> Connection {
    let connection = Connection::open_in_memory().unwrap();
    let schema = "CREATE TABLE t(a INT, b TEXT, at TIMESTAMP, \"end\" INT);
                  INSERT INTO t VALUES (7, '12', '2026-01-31 12:00:00', 3)";
    connection.execute_batch(schema).unwrap();
    connection
}

/// The column names, then the rows, with each value as an SQL literal.
fn outcome(connection: &Connection, sql: &str) -> String {
    let sql = &rewritten(sql).statements[0];
    let mut statement = connection
        .prepare(sql)
        .unwrap_or_else(|error| panic!("{sql}: {error}"));
    let mut lines = vec![statement.column_names().collect::<Vec<_>>().join(",")];
    let width = statement.column_count();
    let mut rows = statement.query([]).unwrap();
    while let Some(row) = rows.next().unwrap() {
        let cell = |index| match row.get_unwrap(index) {
            Value::Null => "NULL".to_owned(),
            Value::Integer(integer) => integer.to_string(),
            Value::Real(real) => format!("{real:?}"),
            Value::Text(text) => format!("'{text}'"),
            Value::Blob(bytes) => format!("x'{}'", hex::encode(bytes)),
        };
        lines.push((0..width).map(cell).collect::<Vec<_>>().join(","));
    }
    lines.join(" | ")
}

fn check_outcomes(cases: &[(&str, &str)]) {
    let connection = database();
    for (sql, expected) in cases {
        assert_eq!(outcome(&connection, sql), *expected, "{sql}");
    }
}

#[test]
fn parameters_keep_their_numbers() {
    let sql = "SELECT $2, $1, '$1', \"$1\", a$1, $1a, :1 /* $1 */ -- $1";
    let expected = "SELECT ?2, ?1, '$1', \"$1\", a$1, $1a, :1 /* $1 */ -- $1";
    assert_eq!(rewritten(sql).statements, [expected]);
    let sql = "INSERT INTO t VALUES ($2::INTEGER, $1::TIMESTAMP(3) WITHOUT TIME ZONE, $3::date)";
    let expected = "INSERT INTO t VALUES (CAST(?2 AS INTEGER), ?1, ?3)";
    assert_eq!(rewritten(sql).statements, [expected]);
}

#[test]
fn a_cast_takes_the_operand_before_it_and_keeps_its_name() {
    check_outcomes(&[
        (
            "SELECT a::text, t.b::int, main.t.a::float8 FROM t",
            "a,b,a | '7',12,7.0",
        ),
        (
            "SELECT 1::text,(a+1)::text::int8 FROM t",
            "text,int8 | '1',8",
        ),
        (
            "SELECT 1 + b::int * 2 AS n, -b::int n FROM t",
            "n,n | 25,-12",
        ),
        (
            "SELECT DISTINCT(a)::text FROM t WHERE(b)::int=12",
            "text | '7'",
        ),
        (
            "SELECT count(*)::text, max(b::int)::real FROM t",
            "count,max | '1',12.0",
        ),
        (
            "SELECT sum(a) FILTER (WHERE a > 0) OVER ()::text FROM t",
            "sum | '7'",
        ),
        (
            "SELECT sum(a) OVER w::text FROM t WINDOW w AS ()",
            "sum | '7'",
        ),
        (
            "SELECT CASE WHEN end = 3 THEN end ELSE t.end END::text FROM t",
            "text | '3'",
        ),
        (
            "SELECT (SELECT b::int FROM t)::double precision",
            "float8 | 12.0",
        ),
        ("SELECT b FROM (SELECT b::pg_catalog.int4 FROM t)", "b | 12"),
        (
            "SELECT a IS DISTINCT FROM b::int AS d, a::varchar(9) FROM t",
            "d,a | 1,'7'",
        ),
        (
            "SELECT at::date, at::timestamp, b::bytea FROM t",
            "at,at,b | '2026-01-31','2026-01-31 12:00:00',x'3132'",
        ),
        (
            "SELECT a::numeric / 2 AS h, (a / 3.0)::numeric(5, 2) FROM t",
            "h,numeric | 3.5,2.33",
        ),
        (
            "SELECT NULL::int, a::text -- note\nFROM t",
            "int4,a | NULL,'7'",
        ),
        ("UPDATE t SET a = '8'::int RETURNING a::text", "a | '8'"),
    ]);
}

#[test]
fn a_cast_literal_is_what_a_parameter_would_be() {
    check_outcomes(&[
        (
            r"SELECT'\x00ff'::bytea, '\x'::bytea b",
            "bytea,b | x'00ff',x''",
        ),
        ("SELECT 'true'::boolean, 'f'::bool", "bool,bool | 1,0"),
        (
            "SELECT '2026-01-31T01:00:00.250+02:00'::timestamptz",
            "timestamptz | '2026-01-30 23:00:00.25'",
        ),
        (
            "SELECT '2026-01-31T12:00:00'::timestamp = at AS same FROM t",
            "same | 1",
        ),
        (
            "SELECT 'A0EEBC999C0B4EF8BB6D6BB9BD380A11'::uuid",
            "uuid | 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'",
        ),
        (
            "SELECT -'-1'::int n, '-Infinity'::float f, 'it''s'::text'x'",
            "n,f,x | 1,-inf,'it's'",
        ),
        (
            "SELECT '7'::numeric / 2 AS half, '1e300'::float8",
            "half,float8 | 3.5,1e300",
        ),
    ]);
    assert!(refusal("SELECT 'abc'::int").contains("invalid input syntax for type int4"));
    assert!(refusal("SELECT 'NaN'::float").contains("NaN"));
}

#[test]
fn a_cast_that_cannot_be_honoured_is_refused_by_name() {
    assert!(refusal("SELECT '1 day'::interval").contains("interval"));
    assert!(refusal("SELECT $1::int8[]").contains("int8[]"));
    assert!(refusal("SELECT ::int").contains("expected a value"));
    assert!(refusal("SELECT 1::").contains("expected a type"));
}

#[test]
fn information_functions_answer() {
    check_outcomes(&[
        (
            "SELECT current_schema(), current_catalog",
            "current_schema,current_catalog | 'main','app'",
        ),
        (
            "SELECT current_user AS me, current_database() || 1 d",
            "me,d | 'o'neil','app1'",
        ),
        (
            "SELECT pg_advisory_unlock_all()",
            "pg_advisory_unlock_all | ''",
        ),
        ("SELECT now() = CURRENT_TIMESTAMP AS same", "same | 1"),
    ]);
    let version = outcome(&database(), "select pg_catalog.version()");
    assert!(
        version.starts_with("version | 'PostgreSQL 16.0 "),
        "{version}"
    );
}

#[test]
fn a_series_is_a_table() {
    check_outcomes(&[
        (
            "SELECT n * 2 AS d FROM generate_series(1, 3) AS n",
            "d | 2 | 4 | 6",
        ),
        (
            "SELECT s.i FROM t, generate_series(5, max(1, 0), -2) s(i) WHERE i > 1",
            "i | 5 | 3",
        ),
        (
            "SELECT * FROM generate_series('1', '2') ORDER BY 1 DESC",
            "value | 2 | 1",
        ),
        ("SELECT * FROM generate_series(2, 1)", "value"),
        ("SELECT * FROM generate_series(1, 2, 0)", "value"),
        (
            "SELECT count(*) n FROM generate_series(1, 3) a JOIN generate_series(2, 9) b ON a = b",
            "n | 2",
        ),
        (
            "SELECT count(*) n FROM generate_series(9223372036854775806, 9223372036854775807)",
            "n | 2",
        ),
    ]);
}

#[test]
fn commands_become_statements_with_their_effect() {
    let connection = database();
    let run = |sql| connection.execute_batch(&rewritten(sql).statements.join(";"));
    run("create table u(k int, v int) with (fillfactor=100)").unwrap();
    run("alter table main.u add primary key (k)").unwrap();
    run("insert into u values (1, 1)").unwrap();
    for (sql, cause) in [
        ("insert into u values (1, 2)", "UNIQUE"),
        ("insert into u values (NULL, 2)", "NOT NULL"),
        ("alter table u add unique (\"misspelt\")", "misspelt"),
        ("vacuum pgbench_absent", "absent"),
    ] {
        assert!(run(sql).unwrap_err().to_string().contains(cause), "{sql}");
    }
    run("vacuum analyze u").unwrap();
    assert_eq!(
        outcome(&connection, "SELECT idx FROM sqlite_stat1"),
        "idx | 'u_pkey'"
    );
    run("truncate table t, \"u\"").unwrap();
    assert_eq!(
        outcome(&connection, "SELECT a FROM t UNION SELECT k FROM u"),
        "a"
    );
    run("drop table if exists t, absent, main.u").unwrap();
    assert_eq!(
        outcome(
            &connection,
            "SELECT name FROM sqlite_schema WHERE name IN ('t', 'u')"
        ),
        "name"
    );
    assert_eq!(rewritten("TRUNCATE t").tag, Some("TRUNCATE TABLE"));
}

#[test]
fn what_sqlite_accepts_is_left_alone() {
    let connection = database();
    for sql in [
        "SELECT 'a::int', \"b::int\", 1 [$1::int] /* 1::int */ FROM t -- version()",
        "CREATE TABLE version(current_user, now, pg_catalog, generate_series)",
        "CREATE TABLE pg_catalog(version)",
        "CREATE TABLE now(n REFERENCES version(now))",
        "CREATE TABLE generate_series(a, b)",
        "INSERT INTO generate_series(a, b) VALUES (1, 2)",
        "SELECT current_user, version.now, generate_series FROM version, generate_series",
        "SELECT pg_catalog.version, 1 IS DISTINCT FROM pg_catalog.version FROM pg_catalog",
        "SELECT 1 FROM pg_catalog JOIN t ON (pg_catalog.version) ORDER BY a, pg_catalog.version",
        "SELECT 1 IN now(), 1 NOT IN main.now()",
        "SELECT 1 AS current_user, 2 session_user WHERE (SELECT current_user)",
        "WITH generate_series(a, b) AS (VALUES (1, 2)), version(v) AS (VALUES (1)) SELECT * FROM version",
        "SELECT * FROM (WITH a AS (VALUES (1)), generate_series(a, b) AS (VALUES (1, 2)) SELECT * FROM a)",
        "CREATE VIRTUAL TABLE current_schema USING fts4(a now(), $1)",
        "SELECT * FROM t, current_schema()",
        "DROP TABLE generate_series",
        "CREATE VIRTUAL TABLE generate_series USING fts5(body)",
        "SELECT * FROM generate_series('word')",
        "CREATE TRIGGER r AFTER INSERT ON t BEGIN SELECT '::', current_user FROM version; END",
        "SELECT :a::int, $b::c",
        "ALTER TABLE t ADD CONSTRAINT positive CHECK (a > 0)",
        "VACUUM",
        "ATTACH ':memory:' AS side",
        "VACUUM side",
    ] {
        assert_eq!(rewritten(sql).statements, [sql]);
        let mut statement = connection
            .prepare(sql)
            .unwrap_or_else(|error| panic!("{sql}: {error}"));
        statement.raw_query().next().unwrap();
    }
}

#[test]
fn nesting_has_no_cost_beyond_its_length() {
    let chain = format!("SELECT 1{}", "::int".repeat(200_000));
    assert_eq!(
        rewritten(&chain).statements[0].matches("CAST(").count(),
        200_000
    );
    let deep = format!("SELECT {}1::int", "(".repeat(1_000_000));
    assert_eq!(rewritten(&deep).statements, [deep]);
}
