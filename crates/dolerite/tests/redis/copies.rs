//! A core's copy of a key is never older than an acknowledged write.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use crate::client::*;
use crate::common::{Server, rows, seeded};

/// Readers on every loop must see each of `write`'s numbers once it has been acknowledged.
pub fn readers_keep_up(readers: &[&Server], writes: u64, mut write: impl FnMut(u64)) {
    write(0);
    let acknowledged = Arc::new(AtomicU64::new(0));
    let start_reader = |server: &&Server| {
        let (mut redis, acknowledged) = (Redis::new(server), acknowledged.clone());
        thread::spawn(move || {
            let mut seen = 0;
            while seen < writes {
                let least = acknowledged.load(SeqCst).max(seen);
                seen = redis.ask("GET n").parse().unwrap();
                assert!(seen >= least, "{seen} after {least}");
            }
        })
    };
    let readers: Vec<_> = readers.iter().map(start_reader).collect();
    for number in 1..=writes {
        write(number);
        acknowledged.store(number, SeqCst);
    }
    readers
        .into_iter()
        .for_each(|reader| reader.join().unwrap());
}

#[test]
fn readers_keep_up_with_writes_by_both_protocols() {
    let (server, mut redis) = start(&["--threads=2"]);
    let sql = &mut cache_sql(&server);
    readers_keep_up(&[&server; 2], 400, |number| match number % 2 {
        0 => redis.run([format!("SET n {number}")]),
        _ => drop(rows(sql, &format!("UPDATE cache SET value = {number}"))),
    });
}

#[test]
fn copies_follow_random_changes_to_pages_and_to_the_schema() {
    for memory in ["32MiB", "20KB"] {
        let (mut random, (server, mut redis)) = (
            seeded(),
            start(&["--threads=1", "--cache-hot-memory", memory]),
        );
        let (sql, mut model) = (&mut cache_sql(&server), HashMap::new());
        rows(sql, "PRAGMA auto_vacuum = FULL; CREATE TABLE other (x)");
        redis.run(["SET first 1"]);
        // Long names make the index deep.
        let names: Vec<_> = (0..150).map(|number| format!("{number:0>300}")).collect();
        let gets: Vec<_> = names.iter().map(|name| format!("GET {name}")).collect();
        for step in 0..250 {
            let name = random.choice(&names).unwrap();
            let value = format!(
                "{}{step}",
                "v".repeat(random.choice([1, 500, 9000]).unwrap())
            );
            let statement = match random.u8(..100) {
                ..60 => {
                    model.insert(name, value.clone());
                    format!("REPLACE INTO cache (name, value) VALUES ('{name}', '{value}')")
                }
                60..75 => {
                    // Only the end of the value changes, which may be on a page of its own.
                    model
                        .entry(name)
                        .and_modify(|old| *old = format!("{}!", &old[..old.len() - 1]));
                    format!(
                        "UPDATE cache SET value = substr(value, 1, length(value) - 1) || '!' WHERE name = '{name}'"
                    )
                }
                75..85 => {
                    model.remove(name);
                    format!("DELETE FROM cache WHERE name = '{name}'")
                }
                85..95 => "INSERT INTO other VALUES (zeroblob(20000))".to_owned(),
                95..97 => "DELETE FROM other".to_owned(),
                97..99 => "VACUUM".to_owned(),
                _ => {
                    model.clear();
                    format!("ALTER TABLE cache RENAME TO old_{step}")
                }
            };
            rows(sql, &statement);
            let expected = names
                .iter()
                .map(|name| model.get(name).map_or("nil", String::as_str));
            assert!(
                redis.pipeline(&gets).iter().eq(expected),
                "after {statement:.40}"
            );
            if statement.starts_with("ALTER") {
                redis.run(["SET first 1"]);
            }
        }
    }
}

#[test]
fn a_copy_goes_with_its_table_and_with_its_database() {
    let (server, mut redis) = start(&["--threads=1", "--cache-database=fast"]);
    let sql = &mut server.connect();
    assert_eq!(redis.ask("PING"), "PONG");
    redis.fails("GET k", "ERR", "database \"fast\" does not exist");
    let set_and_read = |redis: &mut Redis| {
        assert_eq!(redis.pipeline(&["GET k", "SET k 1"]), ["nil", "OK"]);
        assert_eq!(redis.pipeline(&["GET k"; 2]), ["1"; 2]);
    };
    rows(sql, "CREATE DATABASE fast");
    set_and_read(&mut redis);
    let mut fast = postgres::Client::connect(&server.url("fast"), postgres::NoTls).unwrap();
    rows(&mut fast, "ALTER TABLE cache RENAME TO old");
    set_and_read(&mut redis);
    rows(sql, "DROP DATABASE fast");
    redis.fails("GET k", "ERR", "fast");
    rows(sql, "CREATE DATABASE fast");
    set_and_read(&mut redis);
}
