//! Clients that ask far too often, or far too slowly. The others are served all the while.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use postgres::{Client, NoTls};

use crate::byte_client::{ByteClient, Protocol};
use crate::limits::{is_served, start};
use crate::raw::Raw;
use crate::support::*;

#[test]
fn connections_on_every_port() {
    let (server, mut other) = start(&["--max-connections=40", "--login-timeout=1h"]);
    let descriptors = || {
        let folder = format!("/proc/{}/fd", server.pid().as_raw_pid());
        std::fs::read_dir(folder).unwrap().count()
    };
    let before = descriptors();
    let ports = Protocol::ALL.map(|protocol| protocol.address(&server));
    let open = |&address| ByteClient::open(address);
    let flood = Vec::from_iter(ports.iter().cycle().take(600).map(open));
    wait_until_idle(&server);
    let grown = descriptors().saturating_sub(before);
    assert!((39..=39 + 256).contains(&grown), "{grown} descriptors");
    is_served(&mut other);

    drop(flood);
    eventually("they are closed", || descriptors() <= before);
    let _admitted = Vec::from_iter((1..40).map(|_| Raw::connect(&server)));
    for protocol in Protocol::ALL {
        let request = [protocol.greeting(), &protocol.request("SELECT 1")].concat();
        let mut late = ByteClient::open(protocol.address(&server));
        assert!(
            late.send(&request).receives("--max-connections"),
            "{protocol:?}"
        );
    }
    is_served(&mut other);
}

#[test]
fn prepared_statements_without_end() {
    let (server, mut other) = start(&[]);
    let mut client = Raw::connect(&server);
    for thousand in 0..20 {
        for name in 1000 * thousand..1000 * (thousand + 1) {
            let parse = format!("{name}\0SELECT x, {name} FROM t WHERE x = $1\0\0\0");
            client.message(b'P', parse.as_bytes());
        }
        client.message(b'S', b"");
        match thousand {
            ..10 => assert_eq!(client.reply().error, None),
            _ => client.reply().fails("54000", "--max-prepared"),
        }
        is_served(&mut other);
    }
}

#[test]
fn endless_queries_on_one_thread() {
    let (server, mut other) = start(&["--threads=1"]);
    let protocols = [Protocol::Postgres, Protocol::Http, Protocol::Bedrock].repeat(8);
    let mut flood = Vec::from_iter(
        protocols
            .iter()
            .map(|&it| ByteClient::admitted(&server, it)),
    );
    for (peer, protocol) in flood.iter_mut().zip(protocols) {
        peer.send(&protocol.request(ENDLESS));
    }
    eventually("all are running", || {
        let sessions = crate::common::rows(&mut other, "SHOW SESSIONS");
        sessions
            .iter()
            .filter(|it| it.contains("RECURSIVE"))
            .count()
            == flood.len()
    });
    is_served(&mut other);
    is_served(&mut server.connect());
    drop(flood);
    wait_until_idle(&server);
}

#[test]
fn failed_logins_on_every_port() {
    let (server, mut first) = start(&["--threads=1"]);
    run(&mut first, "CREATE USER ann PASSWORD 'right' SUPERUSER");
    let log_in = |password| {
        let url = format!("postgres://ann:{password}@{}/app", server.pg);
        Client::connect(&url, NoTls)
    };
    let mut other = log_in("right").unwrap();
    // The credentials spell `ann:wrong`.
    let header = "Authorization: Basic YW5uOndyb25n\r\n\r\n";
    let is_refused = |protocol: Protocol| {
        let (request, refusal) = match protocol {
            Protocol::Postgres => return log_in("wrong").is_err(),
            Protocol::Http => (
                format!("GET /metrics HTTP/1.1\r\nHost: a\r\n{header}"),
                " 401 ",
            ),
            Protocol::Redis => ("AUTH ann wrong\r\n".to_owned(), "WRONGPASS"),
            Protocol::Bedrock => (format!("Status\r\n{header}"), "401 "),
        };
        let mut peer = ByteClient::open(protocol.address(&server));
        peer.send(request.as_bytes()).receives(refusal)
    };
    let (refusals, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        for protocol in Protocol::ALL.repeat(8) {
            let (is_refused, refusals, is_over) = (&is_refused, &refusals, &is_over);
            let began = Instant::now();
            scope.spawn(move || {
                while !is_over.load(SeqCst) && began.elapsed() < TIMEOUT {
                    assert!(is_refused(protocol), "{protocol:?}");
                    refusals.fetch_add(1, SeqCst);
                }
            });
        }
        eventually("many have been refused", || {
            is_served(&mut other);
            refusals.load(SeqCst) > 200
        });
        is_served(&mut log_in("right").unwrap());
        assert!(
            ByteClient::open(server.redis)
                .send(b"AUTH ann right\r\n")
                .receives("+OK")
        );
        is_over.store(true, SeqCst);
    });
}

#[test]
fn a_byte_a_second_holds_nobody_up_and_is_answered() {
    let (server, mut other) = start(&["--threads=1"]);
    let mut slow = Protocol::ALL.map(|protocol| {
        let mut request = protocol.request("SELECT 7654321");
        let end = request.split_off(request.len() - 3);
        let mut peer = ByteClient::admitted(&server, protocol);
        peer.send(&request);
        (peer, end)
    });
    for at in 0..3 {
        thread::sleep(Duration::from_secs(1));
        is_served(&mut other);
        for (peer, end) in &mut slow {
            assert!(peer.offer(&end[at..=at]));
        }
    }
    assert!(slow.iter_mut().all(|(peer, _)| peer.receives("7654321")));
}

/// The time limit is on the whole login, and not on each pause in it.
#[test]
fn a_login_that_trickles_is_closed() {
    let (server, mut first) = start(&["--login-timeout=2s"]);
    run(&mut first, "CREATE USER ann PASSWORD 'right' SUPERUSER");
    let starts = ["\0\0\x10\0", "GET /", "AUTH ", "Status\nA: "];
    let mut slow = Vec::from_iter(Protocol::ALL.map(|it| ByteClient::open(it.address(&server))));
    for (peer, start) in slow.iter_mut().zip(starts) {
        peer.send(start.as_bytes());
    }
    eventually("all are closed", || {
        thread::sleep(Duration::from_millis(500));
        slow.retain_mut(|peer| peer.offer(b"a"));
        slow.is_empty()
    });
}
