//! Random valid SQLite, full of what the rewrites look for, gives what it gives in process.

use fastrand::Rng;
use postgres::SimpleQueryMessage;
use rusqlite::Connection;
use rusqlite::types::Value;

use crate::common::{Server, failure, rows, seeded};

const SCHEMA: &str = r#"
    CREATE TABLE version(current_user INT, now REAL, version TEXT, "a::int", "$1" BLOB);
    INSERT INTO version VALUES (1, 0.5, '007', 2, x'4142'), (-7, 3, 'a::b', 'x', NULL), (NULL, NULL, '', 1.5, x'');
    CREATE TABLE pg_catalog(current_catalog INT, generate_series TEXT, "end" NUMERIC);
    INSERT INTO pg_catalog VALUES (1, '$2', 4), (2, NULL, 2.25);
    CREATE VIEW now AS SELECT current_user + 1 AS session_user FROM version"#;

const LEAVES: &[&str] = &[
    "current_user",
    "now",
    "version",
    "version.version",
    "version.now",
    "[a::int]",
    "`a::int`",
    "\"$1\"",
    "current_catalog",
    "pg_catalog.generate_series",
    "pg_catalog.\"end\"",
    "version.rowid",
    "0",
    "3",
    "0.25",
    "NULL",
    "'$1::int'",
    r"'\41'",
    "'version()'",
    "'it''s::text'",
    "x'3a3a'",
    "(SELECT max(session_user) FROM now)",
];

/// Each `#` is another expression.
const FORMS: &[&str] = &[
    "# + #",
    "# * #",
    "# / #",
    "# % #",
    "- #",
    "# || #",
    "(# < #)",
    "(# IS DISTINCT FROM #)",
    "(# IN now)",
    "(# IN (#, #))",
    "(# BETWEEN (#) AND (#))",
    "(# AND #)",
    "(# & #)",
    "(#)",
    "# /* $1::int */",
    "# -- now()\n",
    "coalesce(#, #)",
    "nullif(#, #)",
    "max(#, #)",
    "iif(#, #, #)",
    "CASE WHEN # THEN # ELSE # END",
    "CASE # WHEN # THEN # END",
    "abs(#)",
    "round(#)",
    "length(#)",
    "hex(#)",
    "typeof(#)",
    "substr(#, 2)",
    "CAST(# AS INTEGER)",
    "CAST(# AS REAL)",
    "CAST(# AS NUMERIC)",
    "CAST(# AS BLOB)",
    "(SELECT #)",
];

const QUERIES: &[&str] = &[
    "SELECT #, # AS current_schema FROM version, pg_catalog",
    "SELECT DISTINCT # FROM version JOIN pg_catalog ON (#) ORDER BY 1",
    "SELECT sum(#), min(#), avg(#) FROM pg_catalog, version GROUP BY typeof(#)",
    "SELECT # FROM version, pg_catalog UNION ALL SELECT # FROM pg_catalog, version",
    "WITH generate_series(a, b) AS (SELECT #, # FROM version, pg_catalog) SELECT a, b + 1 FROM generate_series",
    "SELECT *, lag(x) OVER () FROM (SELECT # AS x FROM version LEFT JOIN pg_catalog ON #)",
];

fn fill(template: &str, depth: u32, random: &mut Rng) -> String {
    let mut pieces = template.split('#');
    let mut sql = pieces.next().unwrap().to_owned();
    for piece in pieces {
        let choices = if depth == 0 || random.u8(..4) == 0 {
            LEAVES
        } else {
            FORMS
        };
        sql += &fill(
            choices[random.usize(..choices.len())],
            depth.saturating_sub(1),
            random,
        );
        sql += piece;
    }
    sql
}

fn shows(text: Option<&str>, value: &Value) -> bool {
    match (text, value) {
        (None, value) => *value == Value::Null,
        // A comparison is described as a boolean.
        (Some("t"), Value::Integer(1)) | (Some("f"), Value::Integer(0)) => true,
        (Some(text), Value::Integer(integer)) => text == integer.to_string(),
        (Some(text), Value::Real(real)) => text.parse() == Ok(*real),
        (Some(text), Value::Text(expected)) => text == expected,
        (Some(text), Value::Blob(bytes)) => {
            let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
            text.strip_prefix("\\x") == Some(&hex)
        }
        (Some(_), Value::Null) => false,
    }
}

#[test]
fn random_queries_give_the_same_names_and_values() {
    compare(seeded());
}

#[test]
fn a_query_that_overflows_gives_the_same_error() {
    assert!(compare(Rng::with_seed(13_585_789_466_767_543_377)) > 0);
}

/// Returns how many of the queries failed on both sides.
fn compare(mut random: Rng) -> usize {
    let mut failures = 0;
    let server = Server::start();
    let mut client = server.connect();
    let local = Connection::open_in_memory().unwrap();
    rows(&mut client, SCHEMA);
    local.execute_batch(SCHEMA).unwrap();
    for _ in 0..5000 {
        let sql = fill(QUERIES[random.usize(..QUERIES.len())], 3, &mut random);
        let mut statement = local.prepare(&sql).unwrap();
        let names: Vec<_> = statement.column_names().map(str::to_owned).collect();
        let expected: rusqlite::Result<Vec<Vec<Value>>> = statement
            .query_map([], |row| {
                (0..names.len()).map(|index| row.get(index)).collect()
            })
            .unwrap()
            .collect();
        // `abs` and `sum` can overflow, and then the server must fail in the same way.
        let expected = match expected {
            Ok(expected) => expected,
            Err(error) => {
                assert_eq!(failure(&mut client, &sql).1, error.to_string(), "{sql}");
                failures += 1;
                continue;
            }
        };

        let messages = client
            .simple_query(&sql)
            .unwrap_or_else(|error| panic!("{sql}: {error:?}"));
        let mut expected = expected.iter();
        for message in &messages {
            match message {
                SimpleQueryMessage::RowDescription(columns) => {
                    assert!(
                        columns.iter().map(|column| column.name()).eq(&names),
                        "{sql}"
                    );
                }
                SimpleQueryMessage::Row(row) => {
                    for (index, value) in expected.next().expect(&sql).iter().enumerate() {
                        let text = row.get(index);
                        assert!(shows(text, value), "{sql}: {text:?} for {value:?}");
                    }
                }
                _ => assert_eq!(expected.len(), 0, "{sql}"),
            }
        }
    }
    failures
}
