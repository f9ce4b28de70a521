//! Many commands at once, in whatever pieces they arrive.

use std::net::Shutdown;

use crate::client::*;
use crate::common::{rows, seeded};

#[test]
fn commands_may_be_cut_anywhere() {
    let (mut random, (_server, mut redis)) = (seeded(), start(&[]));
    let value = "two\r\nlines";
    let set = encode([b"SET", &b"k"[..], value.as_bytes()]);
    let mut rest = &[&set[..], b"GET k\r\n"].concat().repeat(50)[..];
    while !rest.is_empty() {
        redis.send(
            rest.split_off(..random.usize(1..=rest.len().min(9)))
                .unwrap(),
        );
        std::thread::sleep(std::time::Duration::from_micros(200));
    }
    redis.0.get_ref().shutdown(Shutdown::Write).unwrap();
    let replies: Vec<_> = std::iter::from_fn(|| redis.try_read()).collect();
    assert_eq!(replies, ["OK", value].repeat(50));
}

#[test]
fn pipelined_writes_and_transactions_share_commits() {
    let (server, mut redis) = start(&[]);
    let mut sql = server.connect();
    let mut commit = || {
        rows(&mut sql, "SHOW commit_number")[0]
            .parse::<u64>()
            .unwrap()
    };
    redis.run((0..1000).map(|number| format!("SET warm:{number} 1")));
    let before = commit();
    redis.run(["INCR n", "GET n", "MULTI", "INCR n", "EXEC"].repeat(200));
    assert!(commit() - before < 100);
    assert_eq!(redis.ask("GET n"), "400");
}

#[test]
fn a_client_may_send_everything_before_it_reads() {
    let (_server, mut redis) = start(&["--max-message=16MiB"]);
    let value = "v".repeat(1 << 20);
    redis.run([format!("SET k {value}")]);
    // Far more than the sockets hold, in both directions, and more replies than the server keeps.
    let mut commands = vec!["GET k".to_owned(); 40];
    commands.extend(vec![format!("ECHO {value}"); 14]);
    assert!(
        redis
            .pipeline(&commands)
            .iter()
            .all(|reply| *reply == value)
    );
}

#[test]
fn large_replies_behind_a_write_come_in_order() {
    let (_server, mut redis) = start(&[]);
    let value = "v".repeat(600_000);
    redis.run([format!("SET k {value}")]);
    let replies = redis.pipeline(
        &[
            "INCR n", "GET k", "GET k", "GET k", "INCR n", "GET k", "PING",
        ]
        .repeat(3),
    );
    let short = |reply: &String| {
        if *reply == value {
            "v".to_owned()
        } else {
            reply.clone()
        }
    };
    let replies: Vec<_> = replies.iter().map(short).collect();
    assert_eq!(replies.join(""), "1vvv2vPONG3vvv4vPONG5vvv6vPONG");
}

#[test]
fn a_scan_finds_a_key_that_one_it_has_passed_is_renamed_to() {
    let (_server, mut redis) = start(&[]);
    redis.run(["MSET passed 1 next 2 stays 3".to_owned()]);
    assert_eq!(redis.ask("SCAN 0 COUNT 1"), "[2 [passed]]");
    redis.run(["RENAME passed stays".to_owned()]);
    assert_eq!(redis.ask("SCAN 2"), "[0 [next stays]]");
}

#[test]
fn a_scan_finds_every_key_that_stays_while_others_come_and_go() {
    let (mut random, (_server, mut redis)) = (seeded(), start(&[]));
    redis.run((0..300).map(|number| format!("MSET stays:{number} 1 goes:{number} 1")));
    let (mut cursor, mut found) = ("0".to_owned(), Vec::new());
    while found.is_empty() || cursor != "0" {
        let reply = redis.ask(&format!("SCAN {cursor} MATCH stays:* COUNT 20"));
        let mut words = reply.split(['[', ']', ' ']).filter(|word| !word.is_empty());
        cursor = words.next().unwrap().to_owned();
        found.extend(words.map(str::to_owned));
        let number = random.usize(..300);
        redis.run([
            format!("DEL goes:{number}"),
            format!("SET stays:{number} longer"),
            format!("SET new:{cursor} 1"),
        ]);
    }
    assert_eq!(
        found,
        (0..300)
            .map(|number| format!("stays:{number}"))
            .collect::<Vec<_>>()
    );
}
