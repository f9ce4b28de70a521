use dolerite_node::sql::tokens;
use rusqlite::Connection;
use rusqlite::types::ValueRef;

use super::fuzz::{database, infer};
use super::{Inferred, PgType, Relations, infer_from};
use crate::postgres::dialect::{Context, rewrite};

/// Each statement, with the types of its parameters, then of its columns. `?` is no type.
const CASES: &[(&str, &str)] = &[
    (
        "SELECT * FROM item WHERE id = $2 AND $1 < price",
        "float8 int8 -> int8 text ? float8 bool timestamp ?",
    ),
    (
        "INSERT INTO item VALUES ($1, $2, $3, $4, $5, $6)",
        "int8 text float8 bool timestamp ? ->",
    ),
    (
        "INSERT INTO tag([la bel], ID) VALUES (?, ?), (?, coalesce(?, 0))",
        "text int4 text int4 ->",
    ),
    (
        "WITH new(a, b) AS (VALUES ($1, $2)) INSERT INTO tag(data, rowid) SELECT * FROM new",
        "bytea int8 ->",
    ),
    (
        "INSERT INTO item AS i(id) VALUES ($1) ON CONFLICT(id) DO UPDATE SET sold = $2 \
         WHERE excluded.price > $3 AND i.name <> $4 RETURNING item.id + 1, rowid, at",
        "int8 bool float8 text -> int8 int8 timestamp",
    ),
    (
        "UPDATE item SET (name, at) = ($1, $2) FROM tag t WHERE t.cost = $3",
        "text timestamp numeric ->",
    ),
    (
        "DELETE FROM item WHERE id IN ($1, $2) OR at BETWEEN $3 AND $4",
        "int8 int8 timestamp timestamp ->",
    ),
    (
        "SELECT 1 FROM item WHERE (name, id) > (:name, @id) AND :name <> ''",
        "text int8 -> int8",
    ),
    (
        "SELECT t.name FROM item i JOIN tag t ON t.name = ?2 AND i.name = ?1",
        "text uuid -> uuid",
    ),
    (
        "SELECT * FROM (SELECT id + 1 AS id FROM item) JOIN tag USING (id)",
        "-> int8 text bytea numeric uuid",
    ),
    (
        "SELECT * FROM (SELECT 1 a, 'x' b) NATURAL JOIN (SELECT 'x' b, 1.5 c)",
        "-> int8 text float8",
    ),
    (
        "SELECT j.price * 2 FROM (item JOIN tag ON data = $1) AS j",
        "bytea -> float8",
    ),
    (
        "SELECT * FROM summary WHERE n > $1 AND label = $2",
        "int8 text -> text int8 ?",
    ),
    (
        "SELECT 1 FROM shadowed s, main.shadowed m, beneath b WHERE (s.a, m.a, b.a) = (?, ?, ?)",
        "text int8 int8 -> int8",
    ),
    (
        "WITH item AS (SELECT 'x' AS id) SELECT id FROM item WHERE id = $1",
        "text -> text",
    ),
    (
        "WITH a AS (SELECT id FROM item), item AS (SELECT 'x' AS id) SELECT 1 FROM a WHERE id = $1",
        "? -> ?",
    ),
    (
        "WITH RECURSIVE c(n) AS (SELECT 1 UNION SELECT n + 1 FROM c WHERE n < $1) SELECT n FROM c",
        "int8 -> int8",
    ),
    (
        "WITH c(a, b) AS (SELECT 1, 1 UNION SELECT b, b + 0.5 FROM c WHERE b < 3) SELECT a FROM c",
        "-> float8",
    ),
    (
        "SELECT (SELECT max(cost) FROM tag WHERE id = $1 AND price = $2) FROM item",
        "int4 float8 -> numeric",
    ),
    (
        "SELECT $1 IN (SELECT at FROM item), EXISTS (SELECT 1 FROM tag WHERE data = $2)",
        "timestamp bytea -> int8 int8",
    ),
    (
        "SELECT count(*) AS n FROM item GROUP BY name HAVING n > $1 LIMIT $2 OFFSET $3",
        "int8 int8 int8 -> int8",
    ),
    (
        "SELECT name || $1, substr(name, $2) FROM item WHERE name LIKE $3 OR $4",
        "text int8 text bool -> text text",
    ),
    (
        "SELECT rowid, bm25(doc) FROM doc WHERE doc MATCH $1",
        "text -> int8 float8",
    ),
    (
        "SELECT value FROM json_each($1) WHERE key = $2",
        "text ? -> ?",
    ),
    (
        "SELECT CASE id WHEN $1 THEN price ELSE $2 END, iif($3, at, NULL) FROM item",
        "int8 float8 bool -> float8 timestamp",
    ),
    (
        "SELECT rank() OVER w, lag(name, $1) OVER w FROM item WINDOW w AS (ORDER BY id ROWS $2 PRECEDING)",
        "int8 int8 -> int8 text",
    ),
    (
        "SELECT sum(id), sum(price), sum(sold), avg(id), min(at), total(id) FROM item",
        "-> int8 float8 int8 float8 timestamp float8",
    ),
    (
        "SELECT 1, -9223372036854775808, 9223372036854775808, 0xE, 1e3, 'a', x'00', NULL, true",
        "-> int8 int8 float8 int8 float8 text bytea ? bool",
    ),
    (
        "SELECT $1, $2::int2, $3::timestamptz, CAST($4 AS REAL), loose::json FROM item",
        "? int2 timestamptz float8 -> ? int2 timestamptz float8 json",
    ),
    (
        "SELECT at::date, '1'::bool, now(), version() FROM item WHERE at > $1::date",
        "date -> date bool timestamptz text",
    ),
    (
        "SELECT CAST(at AS TIMESTAMP), CAST(id AS SMALLINT), CAST(name AS BLOB) FROM item",
        "-> numeric int8 bytea",
    ),
    ("SELECT n FROM generate_series(1, $1) n", "numeric -> int8"),
    (
        "EXPLAIN QUERY PLAN SELECT 1, 2, 3, 4 FROM item WHERE id = $1",
        "int8 -> ? ? ? ?",
    ),
    (
        "CREATE TABLE copy AS SELECT * FROM item WHERE sold = $1",
        "bool ->",
    ),
    // Where a narrower guess would change a value.
    (
        "UPDATE item SET id = id * $1 WHERE $2 > 0 AND coalesce($3, 0)",
        "numeric numeric numeric ->",
    ),
    ("SELECT 1 FROM item WHERE id = $1 OR name = $1", "? -> int8"),
    (
        "SELECT 1 FROM item WHERE id = $1 OR name LIKE $1",
        "? -> int8",
    ),
    (
        "SELECT 1 FROM item WHERE id = $1 OR price = $1",
        "numeric -> int8",
    ),
    (
        "UPDATE item SET price = coalesce($1, 0), name = nullif($2, '')",
        "float8 text ->",
    ),
    (
        "SELECT sum(loose), id + loose, id / 2.0, abs(name), id + $1, -loose FROM item",
        "numeric -> numeric numeric float8 numeric numeric numeric",
    ),
    (
        "SELECT coalesce(id, price), coalesce(id, name), max(id, loose), loose ->> 'a' FROM item WHERE id = 1",
        "-> float8 ? ? ?",
    ),
    (
        "SELECT id, id, id FROM item UNION ALL SELECT price, name, NULL FROM item",
        "-> float8 ? int8",
    ),
];

/// What is inferred for `sql`, and the text that would run, unless it is refused.
fn inferred(connection: &mut Connection, sql: &str) -> Option<(Inferred, String)> {
    let rewritten = rewrite(
        sql,
        &Context {
            database: "app",
            user: "me",
        },
    )
    .ok()?;
    let inferred = infer(connection, &rewritten)?;
    Some((inferred, rewritten.statements[0].clone()))
}

fn types(connection: &mut Connection, sql: &str) -> String {
    let (inferred, _) = inferred(connection, sql).unwrap_or_else(|| panic!("refused: {sql:.200}"));
    let name = |known: &Option<PgType>| known.map_or("?".to_owned(), |known| known.to_string());
    let parameters = inferred.parameters.iter().map(name);
    let all: Vec<_> = parameters
        .chain(["->".to_owned()])
        .chain(inferred.columns.iter().map(name))
        .collect();
    all.join(" ")
}

#[test]
fn types_follow_the_rules() {
    let mut connection = database();
    let wrong: Vec<_> = CASES
        .iter()
        .map(|(sql, expected)| (sql, expected, types(&mut connection, sql)))
        .filter(|(_, expected, found)| found != *expected)
        .collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

/// Swaps, drops and splices the tokens of known statements.
fn mutant(random: &mut fastrand::Rng) -> String {
    const ODD: [&str; 12] = [
        "\"a\"\"\"",
        "[`]",
        "''",
        "é",
        "1_0",
        "$a::b(c)",
        "/* open",
        "\u{feff}",
        "::int",
        "?",
        "NOT",
        "COLLATE nocase",
    ];
    let case = |random: &mut fastrand::Rng| -> Vec<&str> {
        let sql = CASES[random.usize(..CASES.len())].0;
        let ends = tokens(sql).map(|token| token.end());
        ends.scan(0, |start, end| {
            Some(&sql[std::mem::replace(start, end)..end])
        })
        .collect()
    };
    let mut pieces = case(random);
    for _ in 0..random.usize(1..3) {
        let donor = case(random);
        let (at, from) = (random.usize(..=pieces.len()), random.usize(..donor.len()));
        let removed = at..pieces.len().min(at + random.usize(..4));
        let inserted = match random.u8(..5) {
            0 => &[" ", ODD[random.usize(..ODD.len())]][..],
            _ => &donor[from..donor.len().min(from + random.usize(..6))],
        };
        pieces.splice(removed, inserted.iter().copied());
    }
    pieces.concat()
}

#[test]
fn mutants_cause_no_panic_and_no_type_that_a_value_contradicts() {
    let mut random = dolerite_seeds::seeded();
    let mut connection = database();
    let mut values_checked = 0;
    for _ in 0..100_000 {
        let written = mutant(&mut random);
        let Some((inferred, sql)) = inferred(&mut connection, &written) else {
            continue;
        };
        let mut statement = connection.prepare(&sql).unwrap();
        // A cast says what a value should be, and a recursion may never end.
        if !statement.readonly() || written.contains("::") || sql.contains("WITH") {
            continue;
        }
        let mut rows = statement.raw_query();
        while let Ok(Some(row)) = rows.next() {
            for (index, column) in inferred.columns.iter().enumerate() {
                use PgType::*;
                let fits = match (column, row.get_ref_unwrap(index)) {
                    (None, _) | (_, ValueRef::Null) => continue,
                    (Some(known), ValueRef::Integer(_)) => {
                        matches!(known, Bool | Int4 | Int8 | Float8 | Numeric)
                    }
                    // Arithmetic on integers overflows into a real.
                    (Some(Int8), ValueRef::Real(real)) => real.abs() >= i64::MAX as f64,
                    (Some(known), ValueRef::Real(_)) => matches!(known, Float8 | Numeric),
                    (Some(known), ValueRef::Text(_)) => {
                        matches!(known, Text | Timestamp | TimestampTz)
                    }
                    (Some(known), ValueRef::Blob(_)) => *known == Bytea,
                };
                assert!(fits, "column {index} of {written} is not {column:?}");
                values_checked += 1;
            }
        }
    }
    assert!(values_checked > 1000, "{values_checked}");
}

#[test]
fn the_deepest_sql_that_sqlite_accepts_fits_a_small_stack() {
    let nestings = [
        ("(", ")"),
        ("", " OR id = 0"),
        ("", " COLLATE nocase"),
        ("", "::json"),
        ("- ", ""),
        ("abs(", ")"),
        ("1 IN (2, ", ")"),
        ("CASE WHEN 1 THEN ", " END"),
        ("(SELECT ", ")"),
        ("(SELECT * FROM ", ")"),
        ("(WITH c AS (SELECT ", ") SELECT 1)"),
    ];
    for (before, after) in nestings {
        let core = if before.ends_with("FROM ") {
            "(SELECT $1)"
        } else {
            "$1"
        };
        for depth in [10, 100, 130, 400, 990, 2400, 50_000] {
            let sql = format!(
                "SELECT {}{core}{} FROM item",
                before.repeat(depth),
                after.repeat(depth)
            );
            let rewritten = rewrite(
                &sql,
                &Context {
                    database: "app",
                    user: "me",
                },
            )
            .unwrap();
            if depth > 2500 && !after.starts_with("::") {
                continue;
            }
            let infer = move || {
                infer_from(
                    &mut database(),
                    &mut Relations::default(),
                    &rewritten,
                    1,
                    &[],
                )
            };
            let thread = std::thread::Builder::new().stack_size(2 << 20).spawn(infer);
            assert_eq!(thread.unwrap().join().unwrap().parameters.len(), 1);
        }
    }
    let alternatives = format!(
        "SELECT 1 FROM item WHERE name = $1{}",
        " OR id = 0".repeat(900)
    );
    assert_eq!(types(&mut database(), &alternatives), "text -> int8");
}

#[test]
fn a_walk_that_would_not_end_gives_up() {
    let mut body = "SELECT 1".to_owned();
    for _ in 0..40 {
        body = format!("WITH c(n) AS (SELECT ({body}) UNION SELECT n + 0.5 FROM c) SELECT 1");
    }
    assert_eq!(
        types(&mut database(), &format!("{body} LIMIT $1")),
        "? -> ?"
    );

    // SQLite never expands the stars of a common table that is not used.
    let doubling = |n| format!(", c{n} AS (SELECT *, * FROM c{})", n - 1);
    let tables: String = (1..60).map(doubling).collect();
    let sql = format!(
        "WITH c0 AS (SELECT 1 AS {}){tables} SELECT 1 LIMIT $1",
        "n".repeat(500_000)
    );
    assert_eq!(types(&mut database(), &sql), "? -> ?");
}

#[test]
fn a_very_large_statement_keeps_its_declared_types_and_casts() {
    let padding = "x".repeat(super::LARGEST_INFERRED);
    let sql = format!(
        "SELECT id, id + 1 FROM item WHERE at = $1::date AND id = $2 AND name <> '{padding}'"
    );
    assert_eq!(types(&mut database(), &sql), "date ? -> int8 ?");
}
