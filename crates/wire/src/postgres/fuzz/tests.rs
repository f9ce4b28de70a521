//! The types that translations infer, and random statements made from those cases.

use dolerite_sql::postgres::Type;
use dolerite_sql::{Code, postgres_tokens as tokens};
use rusqlite::types::ValueRef;

use super::sql::statement;
use super::sqlite::Sqlite;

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
        "text -> int8",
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
        "timestamp bytea -> bool bool",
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
        "-> timestamp int8 bytea",
    ),
    ("SELECT n FROM generate_series(1, $1) n", "int8 -> int8"),
    (
        "EXPLAIN QUERY PLAN SELECT 1, 2, 3, 4 FROM item WHERE id = $1",
        "int8 ->",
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

fn types(sqlite: &mut Sqlite, sql: &str) -> String {
    let translation = match sqlite.translate(sql) {
        Ok(translation) => translation,
        Err(error) => return error.to_string(),
    };
    let name = |known: Option<Type>| known.map_or("?".to_owned(), |known| known.to_string());
    let parameters = translation.parameters.into_iter().map(name);
    let columns = translation
        .columns
        .into_iter()
        .map(|column| name(column.known()));
    Vec::from_iter(parameters.chain(["->".to_owned()]).chain(columns)).join(" ")
}

#[test]
fn types_follow_the_rules() {
    let mut sqlite = Sqlite::new();
    let wrong: Vec<_> = CASES
        .iter()
        .map(|(sql, expected)| (sql, expected, types(&mut sqlite, sql)))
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
        let mut known = CASES
            .iter()
            .map(|case| case.0)
            .chain(include_str!("seeds.sql").lines());
        let sql = known.nth(random.usize(..known.clone().count())).unwrap();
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
fn mutants_are_translated_and_get_no_type_that_a_value_contradicts() {
    let mut random = dolerite_seeds::seeded();
    let mut sqlite = Sqlite::new();
    let mut values_checked = 0;
    for _ in 0..40_000 {
        let mutant = mutant(&mut random);
        let Some(written) = dolerite_sql::split_postgres(&mutant).next() else {
            continue;
        };
        // A recursion may never end.
        if !statement(&mut sqlite, written)
            || written.contains("WITH")
            || written.contains("series")
        {
            continue;
        }
        let Ok(translation) = sqlite.translate(written) else {
            continue;
        };
        let compiled = sqlite.0.prepare(&translation.statements[0]);
        let Some(mut compiled) = compiled.ok().filter(|compiled| compiled.readonly()) else {
            continue;
        };
        let mut rows = compiled.raw_query();
        while let Ok(Some(row)) = rows.next() {
            for (index, column) in translation.columns.iter().enumerate() {
                let fits = match (column.known(), row.get_ref_unwrap(index)) {
                    (None, _) | (_, ValueRef::Null) => continue,
                    (Some(known), ValueRef::Integer(_)) => known.is_number() || known == Type::Bool,
                    // Arithmetic on integers overflows into a real.
                    (Some(Type::Int8), ValueRef::Real(real)) => real.abs() >= i64::MAX as f64,
                    (Some(known), ValueRef::Real(_)) => known.is_number() && !known.is_integer(),
                    (Some(known), ValueRef::Text(_)) => {
                        known.is_text() || known.is_foreign() && known != Type::Bool
                    }
                    (Some(known), ValueRef::Blob(_)) => known == Type::Bytea,
                };
                assert!(fits, "column {index} of {written} is not {column:?}");
                values_checked += 1;
            }
        }
    }
    assert!(values_checked > 1000, "{values_checked}");
}

#[test]
fn a_translation_that_would_not_end_is_refused() {
    let mut recursions = "SELECT 1".to_owned();
    for _ in 0..40 {
        recursions =
            format!("WITH c(n) AS (SELECT ({recursions}) UNION SELECT n + 0.5 FROM c) SELECT 1");
    }
    let doubling =
        String::from_iter((1..60).map(|n| format!(", c{n} AS (SELECT *, * FROM c{})", n - 1)));
    let stars = format!("WITH c0 AS (SELECT 1){doubling} SELECT 1");
    let mut copies = "SELECT 1".to_owned();
    for _ in 0..40 {
        copies = format!("SELECT DISTINCT ON (1) ({copies}) ORDER BY 1");
    }
    for sql in [recursions, stars, copies] {
        let refusal = Sqlite::new()
            .translate(&sql)
            .map(drop)
            .map_err(|error| error.code());
        assert_eq!(refusal, Err(Code::TooBig), "{sql:.80}");
    }
}
