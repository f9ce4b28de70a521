//! Expiry and eviction.

use postgres::Client;

use crate::client::*;
use crate::common::rows;

fn size(sql: &mut Client) -> u64 {
    rows(sql, "SELECT sum(bytes) FROM cache_usage")[0]
        .parse()
        .unwrap()
}

fn fill(redis: &mut Redis, prefix: &str, count: usize) {
    let value = "v".repeat(990);
    redis.run((0..count).map(|number| format!("SET {prefix}:{number} {value}")));
}

fn count(redis: &mut Redis, pattern: &str) -> usize {
    redis.ask(&format!("KEYS {pattern}")).matches(':').count()
}

#[test]
fn an_expired_key_is_missing_before_it_is_reclaimed() {
    let (server, mut redis) = start(&[]);
    let sql = &mut cache_sql(&server);
    redis.run(["SET k 1", "SET n 5", "HSET h old 1"]);
    rows(
        sql,
        "CREATE TRIGGER keep BEFORE DELETE ON cache BEGIN SELECT raise(IGNORE); END",
    );
    redis.run(["PEXPIRE h 300", "PEXPIRE n 300", "PEXPIRE k 300"]);
    // By the copy that the first of these leaves, since nothing is committed meanwhile.
    eventually("the key expired", || redis.ask("GET k") == "nil");
    let reads = [
        "MGET k",
        "EXISTS k h",
        "TTL k",
        "TYPE h",
        "HLEN h",
        "KEYS *",
        "SCAN 0",
        "DBSIZE",
    ];
    assert_eq!(
        redis.pipeline(&reads).join(" "),
        "[nil] 0 -2 none 0 [] [0 []] 0"
    );
    assert_eq!(rows(sql, "SELECT count(*) FROM cache"), ["3"]);
    let writes = [
        "PERSIST k",
        "DEL k",
        "SETNX k 2",
        "INCR n",
        "TTL n",
        "HSET h new 1",
        "HGETALL h",
    ];
    assert_eq!(redis.pipeline(&writes).join(" "), "0 0 1 1 -1 1 [new 1]");
}

#[test]
fn expired_keys_are_reclaimed_with_no_client_asking() {
    let (mut server, mut redis) = start(&[]);
    redis.run((0..1000).map(|number| format!("SET brief:{number} 1 PX 700")));
    redis.run([
        "SET kept 1 EX 1000",
        "SELECT 9",
        "HSET h f v",
        "PEXPIRE h 700",
    ]);
    server.restart();
    let sql = &mut cache_sql(&server);
    let left = "SELECT name FROM cache UNION ALL SELECT name FROM cache_9_fields";
    eventually("only one key is left", || rows(sql, left) == ["kept"]);
    assert_eq!(size(sql), 5);
}

#[test]
fn keys_in_use_outlive_a_flood_and_reading_them_commits_nothing() {
    let (server, mut redis) = start(&["--cache-max=1MB"]);
    let sql = &mut cache_sql(&server);
    fill(&mut redis, "hot", 100);
    fill(&mut redis, "cold", 500);
    for round in 0..40 {
        let before = rows(sql, "SHOW commit_number");
        redis.run((0..100).map(|number| format!("GET hot:{number}")));
        assert_eq!(rows(sql, "SHOW commit_number"), before);
        redis.run([format!("SELECT {}", round % 2)]);
        fill(&mut redis, &format!("flood-{round}"), 100);
        redis.run(["SELECT 0"]);
        assert!(size(sql) <= 1_000_000);
    }
    assert!(size(sql) > 990_000);
    assert_eq!(count(&mut redis, "hot:*"), 100);
    assert_eq!(count(&mut redis, "flood-38:*"), 100);
    // A few share their time of last use with another key.
    assert!(count(&mut redis, "cold:*") + count(&mut redis, "flood-?:*") < 10);
}

#[test]
fn in_a_tiny_cache_the_least_recently_used_key_goes() {
    let (_server, mut redis) = start(&["--cache-max=1KB"]);
    let value = "v".repeat(400);
    for (command, keys) in [
        (format!("SET a {value}"), "[a]"),
        (format!("SET b {value}"), "[a b]"),
        ("GET a".to_owned(), "[a b]"),
        (format!("HSET c f {value}"), "[a c]"),
        (format!("SET d {value}{value}"), "[d]"),
    ] {
        redis.run([command]);
        assert_eq!(redis.ask("KEYS *"), keys);
    }
    redis.fails(&format!("APPEND d {value}"), "OOM", "--cache-max");
    assert_eq!(redis.ask("STRLEN d"), "800");
}

#[test]
fn the_cache_shrinks_after_sql_fills_it_and_after_its_limit_is_lowered() {
    let (mut server, mut redis) = start(&["--cache-max=1MB"]);
    fill(&mut redis, "k", 900);
    let sql = &mut cache_sql(&server);
    rows(
        sql,
        "INSERT INTO cache (name, value) SELECT name || '+', value FROM cache",
    );
    eventually("it fits", || size(sql) <= 1_000_000);
    server.restart_with(&["--cache-max=100KB"]);
    let sql = &mut cache_sql(&server);
    eventually("it fits again", || size(sql) <= 100_000);
    assert!(size(sql) > 98_000);
}

#[test]
fn a_write_ends_although_nothing_can_be_evicted() {
    let (server, mut redis) = start(&["--cache-max=10KB"]);
    fill(&mut redis, "kept", 5);
    let keep = "CREATE TRIGGER keep BEFORE DELETE ON cache BEGIN SELECT raise(IGNORE); END";
    rows(&mut cache_sql(&server), keep);
    fill(&mut redis, "more", 10);
    assert_eq!(redis.ask("DBSIZE"), "15");
}
