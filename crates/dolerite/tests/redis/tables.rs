//! The cache as SQL sees it.

use postgres::Client;

use crate::client::*;
use crate::common::{rows, seeded};

pub const BEDROCKS: &str = "
    CREATE TABLE cache (name TEXT NOT NULL PRIMARY KEY, value BLOB NOT NULL);
    CREATE TABLE cacheSize (size INTEGER);
    INSERT INTO cacheSize VALUES (0);
    CREATE TRIGGER cacheOnInsert AFTER INSERT ON cache
        BEGIN UPDATE cacheSize SET size = size + length(new.value); END;
    INSERT INTO cache VALUES ('report/1', 'old'), ('report/2', 'older')";

fn schema(sql: &mut Client) -> Vec<String> {
    rows(sql, "SELECT name, sql FROM sqlite_schema")
}

#[test]
fn keys_are_rows_and_rows_are_keys() {
    let (server, mut redis) = start(&[]);
    let sql = &mut cache_sql(&server);
    redis.run([
        "GET k",
        "DEL k",
        "FLUSHALL",
        "EXPIRE k 1",
        "HDEL h f",
        "SCAN 0",
        "INFO",
    ]);
    assert_eq!(schema(sql), [""; 0]);

    redis.run([
        "SET k {\"a\":7} PXAT 99000000000000",
        "HSET h f v",
        "SET \0 \0",
        "SELECT 2",
        "SET k 2",
        "SELECT 0",
    ]);
    let query = "SELECT value ->> 'a', expires_at FROM cache WHERE name = 'k';
                 SELECT name, field, value = 'v' FROM cache_fields;
                 SELECT typeof(value) FROM cache WHERE name = x'00';
                 SELECT name FROM cache_2";
    assert_eq!(rows(sql, query), ["7|99000000000000", "h|f|t", "blob", "k"]);

    rows(
        sql,
        "INSERT INTO cache (name, value, expires_at) VALUES ('n', 41, NULL), ('r', 1.5, NULL), ('gone', 1, 5)",
    );
    assert_eq!(
        redis.pipeline(&["MGET n r gone", "INCR n"]),
        ["[41 1.5 nil]", "42"]
    );
    rows(sql, "BEGIN; DELETE FROM cache WHERE name IN ('k', 'h')");
    assert_eq!(redis.ask("EXISTS k h"), "2");
    rows(sql, "COMMIT");
    assert_eq!(redis.ask("EXISTS k h"), "0");
    assert_eq!(rows(sql, "SELECT count(*) FROM cache_fields"), ["0"]);
}

#[test]
fn the_totals_hold_whoever_writes() {
    let (mut random, (server, mut redis)) = (seeded(), start(&[]));
    let sql = &mut cache_sql(&server);
    redis.run(["SET first 1"]);
    let difference = "SELECT keys - (SELECT count(*) FROM cache), bytes
        - (SELECT coalesce(sum(octet_length(name) + octet_length(value)), 0) FROM cache)
        - (SELECT coalesce(sum(octet_length(field) + octet_length(value)), 0) FROM cache_fields),
        (SELECT count(*) FROM cache_fields WHERE name NOT IN (SELECT name FROM cache WHERE is_hash))
        FROM cache_usage";
    for _ in 0..1500 {
        let [key, other] = [(); 2].map(|()| random.choice(["a", "bb", "é"]).unwrap());
        let value = "ü".repeat(random.usize(1..9));
        let row = format!("INTO cache (name, value) VALUES ('{key}', '{value}')");
        let (id, policy) = (
            random.i8(-1..5),
            random.choice(["REPLACE", "IGNORE"]).unwrap(),
        );
        let steps = [
            format!("SET {key} {value}"),
            format!("HSET {key} {other} {value}"),
            format!("HSET {key} {other} {value} x y"),
            format!("HDEL {key} {other}"),
            format!("RENAME {key} {other}"),
            format!("DEL {key}"),
            format!("insert OR REPLACE {row}"),
            format!("insert OR IGNORE {row}"),
            format!("insert {row} ON CONFLICT DO UPDATE SET value = excluded.value"),
            format!("replace INTO cache_fields SELECT name, field, '{value}' FROM cache_fields"),
            format!("update OR {policy} cache SET name = '{other}' WHERE name = '{key}'"),
            format!("update OR {policy} cache SET name = '{other}', value = '{value}'"),
            format!("update OR {policy} cache SET rowid = {id} WHERE name = '{key}'"),
            format!(
                "update OR {policy} cache SET _rowid_ = {id}, name = '{other}' WHERE name = '{key}'"
            ),
            format!("update OR {policy} cache_fields SET field = '{other}' WHERE name = '{key}'"),
            format!("update OR {policy} cache_fields SET oid = {id}, value = '{value}'"),
            format!(
                "insert OR {policy} INTO cache (rowid, name, value) VALUES ({id}, '{key}', '{value}')"
            ),
            format!(
                "insert OR {policy} INTO cache_fields (rowid, name, field, value) \
                 SELECT {id}, name, '{other}', '{value}' FROM cache WHERE is_hash"
            ),
            "delete FROM cache_usage".to_owned(),
            format!("delete FROM cache WHERE name = '{key}'"),
            format!("pragma recursive_triggers = {}", random.u8(..2)),
        ];
        let step = random.choice(&steps).unwrap();
        match step {
            step if step.starts_with(char::is_lowercase) => drop(rows(sql, step)),
            step => drop(redis.ask(step)),
        }
        assert_eq!(rows(sql, difference), ["0|0|0"], "{step}");
    }
}

#[test]
fn bedrocks_cache_is_read_as_it_is_and_adopted_by_the_first_write() {
    let (server, mut redis) = start(&[]);
    let sql = &mut server.connect();
    rows(sql, BEDROCKS);
    let before = schema(sql);
    let reads = [
        "GET report/1",
        "KEYS *",
        "DBSIZE",
        "TTL report/2",
        "HGETALL h",
    ];
    assert_eq!(
        redis.pipeline(&reads),
        ["old", "[report/1 report/2]", "2", "-1", "[]"]
    );
    assert_eq!(schema(sql), before);

    redis.run(["EXPIREAT report/2 99000000000", "HSET h f v"]);
    let reads = ["GET report/1", "DBSIZE", "EXPIRETIME report/2", "HGETALL h"];
    assert_eq!(redis.pipeline(&reads), ["old", "3", "99000000000", "[f v]"]);
    assert!(redis.ask("INFO memory").contains("used_memory:27\r\n"));
}

#[test]
fn somebody_elses_table_is_left_alone() {
    let (server, mut redis) = start(&[]);
    let sql = &mut cache_sql(&server);
    for (table, columns) in [
        ("cache", "name TEXT PRIMARY KEY, value"),
        ("cache", "cache_key, value, expires"),
        ("cache_fields", "name, value"),
        ("cache_fields", "id, name, field, value"),
        ("cache_usage", "name, value"),
    ] {
        rows(
            sql,
            &format!("CREATE TABLE {table} ({columns}); INSERT INTO {table} (value) VALUES (1)"),
        );
        let before = schema(sql);
        for command in ["SET k 1", "GET k", "FLUSHDB"] {
            redis.fails(
                command,
                "ERR",
                &format!("table \"{table}\" in database \"cache\" is not"),
            );
        }
        redis.run(["INFO", "FLUSHALL"]);
        assert_eq!(schema(sql), before);
        assert_eq!(
            rows(
                sql,
                &format!("SELECT count(*) FROM {table}; DROP TABLE {table}")
            ),
            ["1"]
        );
    }
    assert_eq!(redis.ask("INCR k"), "1");
}

#[test]
fn a_part_that_was_dropped_is_made_again() {
    let (server, mut redis) = start(&[]);
    for part in [
        "TABLE cache_usage",
        "TABLE cache_fields",
        "TRIGGER dolerite_cache_inserted",
    ] {
        redis.run(["FLUSHDB", "SET a 1"]);
        rows(&mut cache_sql(&server), &format!("DROP {part}"));
        assert_eq!(redis.pipeline(&["GET a", "DBSIZE"]), ["1", "1"]);
        assert_eq!(redis.pipeline(&["HSET h f v", "DBSIZE"]), ["1", "2"]);
    }
}

#[test]
fn emptying_a_large_database_rewrites_few_of_its_pages() {
    let (server, mut redis) = start(&["--max-transaction-size=1MiB"]);
    let value = "v".repeat(500);
    redis.run((0..8000).map(|number| format!("SET {number} {value}")));
    redis.run((0..4000).map(|number| format!("HSET h {number} {value}")));
    let sql = &mut cache_sql(&server);
    let before = rows(sql, "SELECT name FROM sqlite_schema ORDER BY 1");
    let commands = [
        "GET 0",
        "FLUSHDB",
        "GET 0",
        "HSET h f v",
        "SET a 1",
        "DEL a",
        "HGETALL h",
    ];
    assert_eq!(
        redis.pipeline(&commands)[1..].join(" "),
        "OK nil 1 OK 1 [f v]"
    );
    assert_eq!(rows(sql, "SELECT keys, bytes FROM cache_usage"), ["1|3"]);
    assert_eq!(
        rows(sql, "SELECT name FROM sqlite_schema ORDER BY 1"),
        before
    );
}
