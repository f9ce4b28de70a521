//! `SET`s that arrive together share a transaction, and each client fares as it would alone.

use crate::client::*;
use crate::common::{Server, rows};

const CLIENTS: usize = 40;
const ROUNDS: usize = 20;

fn crowd() -> (Server, Redis, Vec<Redis>) {
    let (server, mut redis) = start(&["--threads", "1"]);
    redis.run(["SET first 1"]);
    let clients = (0..CLIENTS).map(|_| Redis::new(&server)).collect();
    (server, redis, clients)
}

/// Every client sends its command before any reply is read.
fn ask_all(clients: &mut [Redis], command: impl Fn(usize) -> String) -> Vec<String> {
    for (n, client) in clients.iter_mut().enumerate() {
        client.send(command(n) + "\r\n");
    }
    clients.iter_mut().map(Redis::read).collect()
}

#[test]
fn one_client_wins_a_key_and_is_the_one_told_so() {
    let (mut server, _, mut clients) = crowd();
    let mut winners = Vec::new();
    for round in 0..ROUNDS {
        let replies = ask_all(&mut clients, |n| format!("SETNX lock{round} {n}"));
        assert_eq!(
            replies.iter().filter(|one| *one == "0").count(),
            CLIENTS - 1
        );
        winners.push(
            replies
                .iter()
                .position(|one| one == "1")
                .unwrap()
                .to_string(),
        );
    }
    server.kill();
    server.restart();
    let gets: Vec<_> = (0..ROUNDS)
        .map(|round| format!("GET lock{round}"))
        .collect();
    assert_eq!(Redis::new(&server).pipeline(&gets), winners);
}

#[test]
fn a_trigger_fails_only_the_client_that_set_it_off() {
    let (server, mut redis, mut clients) = crowd();
    let trigger = "CREATE TRIGGER picky AFTER INSERT ON cache WHEN new.value = '7' \
                   BEGIN SELECT RAISE(ROLLBACK, 'not seven'); END";
    rows(&mut cache_sql(&server), trigger);
    for round in 0..ROUNDS {
        let mut replies = ask_all(&mut clients, |n| format!("SETNX {round}-{n} {n}"));
        is_error(&replies.remove(7), "ERR", "not seven");
        assert_eq!(replies, ["1"; CLIENTS - 1]);
    }
    assert_eq!(
        redis.ask("DBSIZE"),
        (1 + ROUNDS * (CLIENTS - 1)).to_string()
    );
}

#[test]
fn a_lost_commit_is_acknowledged_to_nobody() {
    let (mut server, _, mut clients) = crowd();
    ask_all(&mut clients, |n| format!("SET key{n} old"));
    server.limit_file_size(Some(0));
    for reply in ask_all(&mut clients, |n| format!("SET key{n} new")) {
        let is_lost = reply.starts_with("-UNKNOWN ") || reply.starts_with("-ABORTED ");
        assert!(is_lost, "{reply}");
    }
}

#[test]
fn a_pipelined_read_sees_the_write_before_it() {
    let (_server, _, mut clients) = crowd();
    for round in 0..ROUNDS {
        for (n, client) in clients.iter_mut().enumerate() {
            client.send(format!(
                "SET key{n} round{round}\r\nMULTI\r\nGET key{n}\r\nEXEC\r\n"
            ));
        }
        for client in &mut clients {
            let replies: Vec<_> = (0..4).map(|_| client.read()).collect();
            assert_eq!(replies.join(" "), format!("OK OK QUEUED [round{round}]"));
        }
    }
}
