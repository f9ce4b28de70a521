//! How bytes become requests, and what happens to those that cannot.

use std::net::Shutdown;

use crate::client::{Client, OK, request};
use crate::common::{Server, seeded};

#[test]
fn requests_may_be_cut_anywhere() {
    let (server, mut random) = (Server::start(), seeded());
    let script = "\u{feff}\r\nWriteCache\nname: a\nTransfer-Encoding: chunked\n\n\
                  2;x=y\r\n\r\n\r\n1\r\n\0\r\n0\r\nTrailer: t\r\n\r\n\
                  WriteCache\r\nname: b\r\nContent-Length: 5\r\n\r\nPing\n\
                  ReadCache\r\nname: a\r\n\r\nReadCache\nname: b\n\n\n\nQuery: SELECT\n 1 AS x;\n\n";
    for _ in 0..20 {
        let (mut client, mut rest) = (Client::new(&server), script.as_bytes());
        while !rest.is_empty() {
            client.send(
                rest.split_off(..random.usize(1..=rest.len().min(9)))
                    .unwrap(),
            );
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
        for body in ["", "", "\r\n\0", "Ping\n", "x\n1\n"] {
            let reply = client.receive();
            assert_eq!((reply.status.as_str(), reply.text()), (OK, body));
        }
    }
}

#[test]
fn headers_are_unescaped_and_escaped() {
    let server = Server::start();
    let client = &mut Client::new(&server);
    let write = r"WriteCache
name: a\r\nb: \\
value: \u00e9\ud83d\ude00\t\q\u12\

";
    assert_eq!(client.send(write).receive().status, OK);
    let reply = client.ok("ReadCache", &[("name", "a*")]);
    assert_eq!(reply.headers["name"], r"a\r\nb: \\");
    assert_eq!(reply.text(), "é😀\tqu12\\");
}

#[test]
fn pipelined_writes_share_commits_and_later_reads_see_them() {
    let server = Server::with(&["--cache-database=app"]);
    let client = &mut Client::new(&server);
    let commit = |client: &mut Client| client.sql("SHOW commit_number;").parse::<u64>().unwrap();
    client.create("first", &[]);
    let before = commit(client);
    let creates = request("CreateJob", &[("name", "next")]).repeat(200);
    let write = request("WriteCache", &[("name", "k"), ("value", "v")]);
    let count = "Query: SELECT (SELECT count(*) FROM jobs) || count(*) AS n FROM cache;\n\n";
    client.send(creates + &write + count);
    for _ in 0..201 {
        let reply = client.receive();
        assert!(
            reply.status == OK && reply.headers["processTime"] != "0",
            "{reply:?}"
        );
        assert!(reply.headers["commitCount"].parse::<u64>().unwrap() > before);
    }
    assert_eq!(client.receive().text(), "n\n2011\n");
    assert!(commit(client) < before + 100);
}

#[test]
fn a_client_that_has_closed_its_side_is_still_answered() {
    let server = Server::start();
    let client = &mut Client::new(&server);
    client.send("CreateJob\nname: a\n\nGetJob\nname: a\n\n");
    client.0.get_ref().shutdown(Shutdown::Write).unwrap();
    assert_eq!(
        client.receive().json()["jobID"],
        client.receive().json()["jobID"]
    );
    assert!(client.is_closed());
}

#[test]
fn a_broken_frame_gets_an_error_and_nothing_after_it_runs() {
    let server = Server::with(&["--max-message", "64KiB"]);
    let chunked = "WriteCache\nname: a\nTransfer-Encoding: chunked\n\n";
    let full_chunk = format!("8000\n{}\n", "x".repeat(0x8000));
    for (frame, status, cause) in [
        (
            "Ping\nContent-Length: -1\n\n".to_owned(),
            "400",
            "Content-Length",
        ),
        (
            "Ping\nContent-Length: 99999999999999999999\n\n".into(),
            "400",
            "Content-Length",
        ),
        (
            "Ping\nContent-Length: 9999999999999\n\n".into(),
            "413",
            "--max-message",
        ),
        ("Ping\nno colon\n\n".into(), "400", "colon"),
        ("Ping\nTransfer-Encoding: gzip\n\n".into(), "400", "chunked"),
        (
            format!("Ping\n{}\n", "a: b\n".repeat(5000)),
            "400",
            "4096 headers",
        ),
        (
            format!("Ping\na: {}", "x".repeat(1 << 20)),
            "413",
            "--max-message",
        ),
        (format!("{chunked}zz\n"), "400", "chunk"),
        (format!("{chunked}1\nab\n"), "400", "chunk"),
        (
            format!("{chunked}ffffffffffffffff\n"),
            "413",
            "--max-message",
        ),
        (
            format!("{chunked}{}", full_chunk.repeat(3)),
            "413",
            "--max-message",
        ),
    ] {
        let client = &mut Client::new(&server);
        client.send(format!("Ping\n\n{frame}Query: CREATE TABLE t(x);\n\n"));
        assert_eq!(client.receive().status, OK);
        let reply = client.receive();
        assert!(
            reply.status.starts_with(status) && reply.headers["error"].contains(cause),
            "{reply:?}"
        );
        assert!(client.is_closed());
    }
    assert_eq!(
        Client::new(&server).sql("SELECT count(*) FROM sqlite_schema;"),
        "0"
    );
}

#[test]
fn an_http_request_runs_nothing() {
    let server = Server::start();
    let inner = "Query: CREATE TABLE t(x);\r\n\r\n";
    for line in [
        "POST / HTTP/1.1",
        "GET /a HTTP/1.0",
        "Query / HTTP/1.1",
        "PRI * HTTP/2.0",
    ] {
        let client = &mut Client::new(&server);
        client.send(format!(
            "{line}\r\nHost: x\r\nquery: CREATE TABLE t(x);\r\n\r\n{inner}"
        ));
        assert_eq!(client.receive().status, "HTTP/1.1 400 Bad Request");
        assert!(client.is_closed());
    }
    assert_eq!(
        Client::new(&server).sql("SELECT count(*) FROM sqlite_schema;"),
        "0"
    );
}

#[test]
fn garbled_requests_do_not_stop_the_server() {
    let (server, mut random) = (Server::with(&["--cache-max", "1MiB"]), seeded());
    let requests = include_str!("recorded.txt")
        .lines()
        .filter_map(|line| line.strip_prefix("> "));
    let requests: Vec<&str> = requests.filter(|line| !line.contains("timeout")).collect();
    for _ in 0..1000 {
        let text = random.choice(&requests).unwrap().replace("\\r\\n", "\r\n");
        let mut bytes = text.replace("«a»", "1").into_bytes();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            bytes[at] = *random.choice(b"\0\n\\\"'-9*[{:, \xc3\xff").unwrap();
        }
        let client = &mut Client::new(&server);
        client
            .send(bytes)
            .0
            .get_ref()
            .shutdown(Shutdown::Write)
            .unwrap();
        while client.try_receive().is_ok() {}
    }
    assert_eq!(Client::new(&server).sql("PRAGMA integrity_check;"), "ok");
}

#[test]
fn a_lost_commit_becomes_the_error_of_each_reply_that_rests_on_it() {
    let mut server = Server::start();
    let client = &mut Client::new(&server);
    let kept = client.create("kept", &[]);
    server.limit_file_size(Some(0));
    client.send("CreateJob\nname: lost\n\nGetJob\nname: lost\n\nGetJob\nname: kept\n\nPing\n\n");
    for round in 0..3 {
        let reply = client.receive();
        // The first commit may have failed already, and then there is no such job.
        if round == 1 && reply.status.starts_with("404") {
            continue;
        }
        assert!(
            reply.status.starts_with("50") && reply.body.is_empty(),
            "{reply:?}"
        );
        assert!(reply.headers.contains_key("advice") && !reply.headers.contains_key("leaseToken"));
    }
    assert_eq!(client.receive().status, OK);
    assert_eq!(
        client.sql("SELECT jobID, state FROM jobs;"),
        format!("{kept}|QUEUED")
    );
}

#[test]
fn idle_and_waiting_clients_do_not_delay_a_stop() {
    let mut server = Server::start();
    let log = server.divert_log();
    server.restart();
    let [mut idle, mut reader, mut first, mut second] = [(); 4].map(|()| Client::new(&server));
    idle.sql("SELECT 1;");
    reader.call("ReadCache", &[("name", "a")]);
    first.wait_for("a", 50_000);
    second.wait_for("a", 50_000);
    assert!(server.stop().success());
    assert_eq!(first.receive().headers["advice"], "retry");
    assert_eq!(second.receive().headers["advice"], "retry");
    assert!(
        !std::fs::read_to_string(log)
            .unwrap()
            .contains("did not end")
    );
}
