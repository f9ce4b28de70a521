//! Clients that each keep within their own limits, and together would need several times the server's memory.

use std::thread;

use postgres::Client;

use crate::byte_client::{ByteClient, Protocol};
use crate::common::{Server, try_rows};
use crate::limits::{is_served, start};
use crate::raw::Raw;
use crate::support::*;

const FLAG: &str = "--max-total-memory";
const LIMIT: &str = "--max-total-memory=48MiB";
/// Each client wants [`SHARE`], under a cap of 256 MiB.
const CROWD: usize = 30;
const SHARE: usize = 12 << 20;

/// Work of an ordinary size goes on, and all comes back when the `crowd` leaves.
fn outlasts<T>(server: &Server, other: &mut Client, crowd: Vec<T>) {
    wait_until_idle(server);
    is_served(other);
    let sort = format!(
        "SELECT count(DISTINCT randomblob(50)) FROM {}",
        series(20_000)
    );
    assert_eq!(one(&mut server.connect(), &sort), "20000");
    drop(crowd);
    eventually("the memory is given back", || {
        server.metrics().sum("client_memory_bytes") < f64::from(4 << 20)
    });
    assert_eq!(
        one(other, "SELECT length(randomblob(30000000))"),
        "30000000"
    );
}

#[test]
fn the_default_is_a_share_of_the_machines_memory() {
    let machine = std::fs::read_to_string("/proc/meminfo").unwrap();
    let kibibytes: f64 = machine.split_whitespace().nth(1).unwrap().parse().unwrap();
    let limit = Server::start().metrics().sum("max_total_memory_bytes");
    // A cgroup may allow less.
    assert!((64e6..=kibibytes * 256.0).contains(&limit), "{limit}");
}

#[test]
fn sessions_that_keep_memory() {
    let (server, mut other) = start(&[LIMIT]);
    let keep = format!(
        "CREATE TABLE m.t AS SELECT zeroblob(4000) FROM {}",
        series(SHARE as u64 / 4096)
    );
    let mut crowd = Vec::from_iter((0..CROWD).map(|_| server.connect()));
    for (place, client) in crowd.iter_mut().enumerate() {
        run(client, "ATTACH ':memory:' AS m");
        match place {
            ..2 => run(client, &keep),
            _ => assert!(fails(client, &keep, "53200", FLAG).contains(RETRY)),
        }
    }
    let alone = "SELECT randomblob(60000000)";
    assert_eq!(fails(&mut other, alone, "53200", FLAG), "");
    outlasts(&server, &mut other, crowd);
}

#[test]
fn bombs_that_go_off_together() {
    let (server, mut other) = start(&[LIMIT]);
    let bombs = [
        format!(
            "SELECT group_concat(hex(zeroblob(500))) FROM {}",
            series(1 << 40)
        ),
        "SELECT hex(zeroblob(400000000))".to_owned(),
    ];
    let mut crowd = Vec::from_iter((0..CROWD).map(|_| server.connect()));
    thread::scope(|scope| {
        for (client, bomb) in crowd.iter_mut().zip(bombs.iter().cycle()) {
            scope.spawn(move || fails(client, bomb, "53200", FLAG));
        }
        assert_eq!(try_rows(&mut other, "SELECT x FROM t").unwrap(), ["kept"]);
    });
    outlasts(&server, &mut other, crowd);
}

#[test]
fn messages_that_never_end() {
    for protocol in Protocol::ALL {
        let (server, mut other) = start(&[LIMIT]);
        let request = protocol.request(&format!("SELECT 7654321{}", " ".repeat(SHARE)));
        let (most, end) = request.split_at(request.len() - 5);
        let mut crowd = Vec::from_iter((0..CROWD).map(|_| ByteClient::admitted(&server, protocol)));
        for peer in &mut crowd {
            peer.send(most);
        }
        assert!(crowd[CROWD - 1].receives(FLAG), "{protocol:?}");
        crowd.truncate(1);
        eventually("the others have gone", || {
            server.metrics().sum("client_memory_bytes") < 1.5 * SHARE as f64
        });
        assert!(crowd[0].send(end).receives("7654321"), "{protocol:?}");
        outlasts(&server, &mut other, crowd);
    }
}

#[test]
fn replies_that_are_never_read() {
    for protocol in Protocol::ALL {
        let (server, mut other) = start(&[LIMIT]);
        let value = "x".repeat(SHARE / 100);
        let set = format!(
            "*3\r\n$3\r\nSET\r\n$1\r\nk\r\n${}\r\n{value}\r\n",
            value.len()
        );
        assert!(
            ByteClient::open(server.redis)
                .send(set.as_bytes())
                .receives("+OK")
        );
        let request = match protocol {
            Protocol::Redis => format!("MGET{}\r\n", " k".repeat(100)).into(),
            _ => protocol.request(&format!("SELECT hex(zeroblob({}))", SHARE / 2)),
        };
        let mut crowd = Vec::from_iter((0..CROWD).map(|_| ByteClient::admitted(&server, protocol)));
        for peer in &mut crowd {
            peer.send(&request).receive();
        }
        outlasts(&server, &mut other, crowd);
    }
}

#[test]
fn prepared_statements_of_many_clients() {
    let (server, mut other) = start(&[LIMIT]);
    let sql = format!("SELECT length('{}') AS n", "x".repeat(SHARE / 16));
    let mut crowd = Vec::from_iter((0..CROWD).map(|_| Raw::connect(&server)));
    for client in &mut crowd {
        let refusal = (0..100).find_map(|name| {
            client.message(b'P', format!("{name}\0{sql}\0\0\0").as_bytes());
            client.message(b'S', b"");
            Some(client.reply()).filter(|reply| reply.error.is_some())
        });
        refusal.unwrap().fails("53200", FLAG);
    }
    is_served(&mut other);
    crowd.drain(..CROWD / 2);
    outlasts(&server, &mut other, crowd);
}
