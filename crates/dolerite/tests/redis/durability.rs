//! What is acknowledged is on disk, and no reply tells of what is not.

use std::io::Write;
use std::thread;

use crate::client::*;

#[test]
fn acknowledged_writes_survive_a_kill() {
    let (mut server, mut redis) = start(&[]);
    let mut socket = redis.0.get_ref().try_clone().unwrap();
    let flood = thread::spawn(move || while socket.write_all(&b"INCR n\r\n".repeat(50)).is_ok() {});
    let mut last = (0..3000).map(|_| redis.read()).last().unwrap();
    server.kill();
    while let Some(reply) = redis.try_read() {
        last = reply;
    }
    flood.join().unwrap();
    server.restart();
    let kept = Redis::new(&server).ask("GET n");
    assert!(kept.parse::<u64>().unwrap() >= last.parse().unwrap());
}

#[test]
fn a_lost_commit_becomes_the_error_of_each_reply_that_rested_on_it() {
    let (mut server, mut redis) = start(&[]);
    redis.run(["SET n 1"]);
    server.limit_file_size(Some(0));
    let commands = [
        "GET n",
        "INCR n",
        "GET n",
        "SETNX n 5",
        "PING",
        "MULTI",
        "INCR n",
        "EXEC",
        "GET n",
    ];
    let replies = redis.pipeline(&commands);
    let is_lost = |reply: &str| reply.starts_with("-UNKNOWN ") || reply.starts_with("-ABORTED ");
    let brief: Vec<_> = replies
        .iter()
        .map(|one| if is_lost(one) { "lost" } else { one })
        .collect();
    assert_eq!(brief.join(" "), "1 lost lost lost PONG OK QUEUED lost 1");

    server.limit_file_size(None);
    eventually("writes work again", || redis.ask("INCR n") == "2");
}

#[test]
fn the_server_stops_cleanly_with_clients_connected() {
    let (mut server, mut redis) = start(&[]);
    let mut silent = Redis::new(&server);
    redis.run(["SET k 1", "WATCH k", "MULTI", "SET k 2"]);
    assert!(server.stop().success());
    assert_eq!([redis.try_read(), silent.try_read()], [None, None]);
    let file = rusqlite::Connection::open(server.data().join("databases/cache.db")).unwrap();
    let value = file.query_row("SELECT value FROM cache", [], |row| row.get::<_, String>(0));
    assert_eq!(value.unwrap(), "1");
}
