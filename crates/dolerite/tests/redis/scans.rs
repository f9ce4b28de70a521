//! `SCAN` and `HSCAN` while keys come and go.

use std::collections::{BTreeSet, VecDeque};

use crate::client::*;
use crate::common::{rows, seeded};

const STAYING: usize = 600;

/// Runs `command` to its end with each cursor in place of `#`, and `disturb` between its calls.
#[track_caller]
fn scan(redis: &mut Redis, command: &str, mut disturb: impl FnMut(&mut Redis)) -> BTreeSet<String> {
    let (mut cursor, mut found) = ("0".to_owned(), BTreeSet::new());
    for _ in 0..STAYING {
        let reply = redis.ask(&command.replace('#', &cursor));
        let mut words = reply.split(['[', ']', ' ']).filter(|word| !word.is_empty());
        cursor = words.next().unwrap().to_owned();
        found.extend(words.map(str::to_owned));
        if cursor == "0" {
            return found;
        }
        disturb(redis);
    }
    panic!("{command} does not end");
}

#[test]
fn a_scan_ends_and_finds_all_that_stays_however_many_others_are_replaced() {
    for (command, add, remove, replace, turnover) in [
        (
            "SCAN # MATCH stays:*",
            "SET",
            "DEL",
            "REPLACE INTO cache (name, value) SELECT name, 2 FROM cache",
            10,
        ),
        (
            "HSCAN h # MATCH stays:* NOVALUES",
            "HSET h",
            "HDEL h",
            "REPLACE INTO cache_fields SELECT name, field, 2 FROM cache_fields",
            200,
        ),
    ] {
        let (mut random, (server, mut redis)) = (seeded(), start(&[]));
        let sql = &mut cache_sql(&server);
        let staying = BTreeSet::from_iter((0..STAYING).map(|number| format!("stays:{number}")));
        let mut going = VecDeque::from_iter(0..2 * turnover);
        redis.run(staying.iter().map(|name| format!("{add} {name} 1")));
        redis.run(going.iter().map(|name| format!("{add} {name} 1")));
        let found = scan(&mut redis, command, |redis| {
            let replaced = going.iter().take(turnover);
            redis.run(
                replaced.flat_map(|name| [format!("{remove} {name}"), format!("{add} {name} 1")]),
            );
            going.rotate_left(turnover);
            redis.run([format!("{add} stays:{} longer", random.usize(..STAYING))]);
            rows(
                sql,
                &format!("{replace} WHERE rowid % 7 = {}", random.u8(..7)),
            );
        });
        assert_eq!(found, staying);
    }
}

#[test]
fn a_key_that_is_overwritten_keeps_its_place_in_a_scan() {
    let (_server, mut redis) = start(&[]);
    redis.run(["HSET hash f v", "MSET stays 1 next 2 passed 3"]);
    assert_eq!(redis.ask("SCAN 0 COUNT 1"), "[3 [passed]]");
    redis.run(["RENAME passed stays", "SET hash text"]);
    assert_eq!(redis.ask("SCAN 3"), "[0 [hash stays next]]");
}

#[test]
fn a_row_whose_id_is_the_last_cursor_does_not_end_a_scan() {
    let (server, mut redis) = start(&[]);
    redis.run(["MSET a 1 b 2 c 3"]);
    rows(
        &mut cache_sql(&server),
        "UPDATE cache SET rowid = rowid - 2",
    );
    assert_eq!(scan(&mut redis, "SCAN # COUNT 1", |_| ()).len(), 3);
}
