//! Broken frames, other protocols, and what is past a limit.

use std::io::Read;

use crate::client::*;
use crate::common::{rows, seeded};

#[test]
fn a_broken_frame_gets_an_error_after_earlier_replies_and_nothing_behind_it_runs() {
    let (server, mut other) = start(&["--max-message=1MiB"]);
    let long_line = "x".repeat(70_000);
    for (frame, words) in [
        ("*x\r\n", "invalid multibulk length"),
        ("*2147483647\r\n", "invalid multibulk length"),
        ("*1\n", "invalid multibulk length"),
        (
            "*00000000000000000000000000001\r\n",
            "invalid multibulk length",
        ),
        ("*1\r\n$-1\r\n", "invalid bulk length"),
        ("*1\r\n$\r\n", "invalid bulk length"),
        ("*1\r\n$2000000\r\n", "--max-message"),
        ("*1\r\n$99999999999999999999\r\n", "--max-message"),
        ("*1\r\n*1\r\n", "expected '$', got '*'"),
        ("*1\r\n\r\n", "expected '$'"),
        ("*1\r\n$2\r\nPING\r\n", "longer than its length"),
        ("SET k \"open\r\n", "unbalanced quotes"),
        ("SET k 'closed'early\r\n", "unbalanced quotes"),
        (&long_line, "too big inline request"),
    ] {
        let mut redis = Redis::new(&server);
        redis.send(format!("SET before 1\r\n{frame}SET after 1\r\n"));
        assert_eq!(redis.read(), "OK");
        is_error(&redis.read(), "ERR Protocol error:", words);
        assert_eq!(redis.try_read(), None, "{frame:.30}");
        assert_eq!(other.ask("DEL before after"), "1");
    }
}

#[test]
fn an_http_request_runs_nothing() {
    let (server, mut other) = start(&[]);
    for start in [
        "POST / HTTP/1.1",
        "GET /x HTTP/1.0",
        "SET / HTTP/1.1",
        "\r\nDEL / HTTP/1.1",
        "Host: a",
    ] {
        let mut redis = Redis::new(&server);
        redis.send(format!("{start}\r\nContent-Length: 9\r\n\r\nSET k 1\r\n"));
        is_error(&redis.read(), "ERR", "not HTTP");
        assert_eq!(redis.try_read(), None);
    }
    assert_eq!(other.ask("DBSIZE"), "0");
}

#[test]
fn typed_lines_are_commands() {
    let (_server, mut redis) = start(&[]);
    redis.send(
        "\u{feff}ping\n\r\n  set\tk \"a \\x41\\n\\\"\"  \r\n*0\r\nget k\nECHO 'it\\'s \\n'\r\n",
    );
    redis.send("SET version HTTP/1.1\r\nQUIT\r\nPING\r\n");
    let replies: Vec<_> = std::iter::from_fn(|| redis.try_read()).collect();
    assert_eq!(replies, ["PONG", "OK", "a A\n\"", "it's \\n", "OK", "OK"]);
}

#[test]
fn an_error_that_quotes_the_client_is_one_line() {
    let (_server, mut redis) = start(&[]);
    let replies = redis.pipeline(&["X\r\n+OK a\nb", "PING"]);
    let unknown = "-ERR unknown command 'X  +OK', with args beginning with: 'a b' ";
    assert_eq!(replies, [unknown, "PONG"]);
}

#[test]
fn sizes_past_a_limit_fail_the_command_and_change_nothing() {
    let (server, mut redis) = start(&["--max-message=100KB"]);
    let (large, long_name) = ("v".repeat(60_000), "k".repeat(65_537));
    redis.run([
        format!("SET k {large}"),
        format!("HSET h a {large}"),
        format!("HSET h b {large}"),
    ]);
    redis.fails(&format!("APPEND k {large}"), "ERR", "--max-message");
    let name = &long_name[..1025];
    redis.fails(&format!("HSET {name} a 1"), "ERR", "at most 1024 bytes");
    redis.fails(&format!("RENAME h {name}"), "ERR", "at most 1024 bytes");
    redis.fails(&format!("CLIENT SETNAME {name}"), "ERR", "512 bytes");
    redis.fails("MGET k k", "ERR", "--max-message");
    redis.fails("HGETALL h", "ERR", "--max-message");
    redis.fails(
        &format!("MSET a 1 {long_name} 2"),
        "ERR",
        "at most 65536 bytes",
    );
    redis.fails(
        &format!("HSET new a 1 {long_name} 2"),
        "ERR",
        "at most 65536 bytes",
    );
    redis.fails(
        &format!("KEYS {}", "*".repeat(1025)),
        "ERR",
        "at most 1024 bytes",
    );

    let replies = redis.pipeline(&["MULTI", "GET k", "GETDEL k", "EXEC"]);
    assert!(replies[3].ends_with("(--max-message)]"));
    let set = format!("SET a {large}");
    let replies = redis.pipeline(&["MULTI", &set, &set, "EXEC"]);
    is_error(&replies[2], "ERR", "--max-message");
    is_error(&replies[3], "EXECABORT", "previous errors");
    let watch = format!("WATCH {large}");
    let replies = redis.pipeline(&[&watch, &watch, "MULTI", "SET a 1", "EXEC"]);
    is_error(&replies[1], "ERR", "--max-message");
    assert_eq!(replies[4], "nil");

    rows(
        &mut cache_sql(&server),
        "INSERT INTO cache (name, value) VALUES ('huge', zeroblob(200000))",
    );
    redis.fails("GET huge", "ERR", "--max-message");
    assert_eq!(
        redis.pipeline(&["STRLEN k", "KEYS *"]),
        ["60000", "[k h huge]"]
    );
}

#[test]
fn a_pattern_of_many_stars_ends() {
    let (_server, mut redis) = start(&[]);
    redis.run([format!("SET {} 1", "a".repeat(2000))]);
    assert_eq!(redis.ask(&format!("KEYS {}b", "a*".repeat(400))), "[]");
}

#[test]
fn damaged_commands_never_stop_the_server() {
    let (mut random, (server, mut other)) = (seeded(), start(&[]));
    let commands = [
        "SET k 1 EX 100",
        "HSET h f 1",
        "MULTI",
        "SCAN 0 MATCH [a-",
        "HELLO 3",
        "EXEC",
        "GET k",
    ];
    let script = commands
        .map(|one| encode(one.split(' ').map(str::as_bytes)))
        .concat();
    for _ in 0..300 {
        let mut bytes = script.clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            let new =
                (0..random.usize(..3)).map(|_| *random.choice(b"*$-0179\r\n\"\\ \xff").unwrap());
            bytes.splice(at..=at, new.collect::<Vec<_>>());
        }
        let mut redis = Redis::new(&server);
        redis.send(bytes);
        redis
            .0
            .get_ref()
            .shutdown(std::net::Shutdown::Write)
            .unwrap();
        redis.0.read_to_end(&mut Vec::new()).unwrap();
    }
    assert_eq!(other.pipeline(&["SET k 2", "GET k"]), ["OK", "2"]);
}
