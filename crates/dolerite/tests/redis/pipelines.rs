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
    let mut sql = cache_sql(&server);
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
fn the_rest_of_a_pipeline_is_refused_once_it_has_been_held_up() {
    let (server, mut redis) = start(&["--lock-timeout=1h", "--idle-writer-timeout=1h"]);
    let sql = &mut cache_sql(&server);
    redis.run(["SET n 0"]);
    rows(sql, "BEGIN IMMEDIATE");
    redis.send("INCR n\r\n".repeat(300));
    is_error(&redis.read(), "ABORTED", "lock_timeout");
    rows(sql, "COMMIT");
    (1..300).for_each(|_| is_error(&redis.read(), "ABORTED", "lock_timeout"));
    assert_eq!(redis.ask("INCR n"), "1");
}

#[test]
fn a_write_is_dropped_if_its_client_gives_up_while_it_waits() {
    let (server, mut redis) = start(&["--lock-timeout=1h", "--idle-writer-timeout=1h"]);
    let sql = &mut cache_sql(&server);
    redis.run(["SET n 0"]);
    rows(sql, "BEGIN IMMEDIATE");
    redis.send("INCR n\r\n");
    eventually("the write waits", || {
        let sessions = rows(&mut server.connect(), "SHOW SESSIONS");
        (sessions.iter()).any(|one| one.contains("redis") && !one.contains("idle"))
    });
    redis.0.get_ref().shutdown(Shutdown::Write).unwrap();
    std::thread::sleep(std::time::Duration::from_secs(1));
    rows(sql, "COMMIT");
    is_error(&redis.read(), "ABORTED", "the client left");
    assert_eq!(Redis::new(&server).ask("GET n"), "0");
}
