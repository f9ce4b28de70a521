//! `statement_timeout`: its server-wide default, and its hold on a commit whose sync hangs.

use postgres::{Client, NoTls};

use crate::byte_client::{ByteClient, Protocol};
use crate::common::faulty_sync::{FaultySync, SyncFault};
use crate::common::{Server, rows};
use crate::support::*;

#[test]
fn a_commit_whose_sync_hangs_times_out_on_every_protocol() {
    let (server, syncs) = FaultySync::serve(&["--statement-timeout=1s"]);
    let mut patient = server.connect();
    run(&mut patient, "SET statement_timeout = 0; CREATE TABLE t(x)");
    run(&mut patient, "INSERT INTO jobs (name) VALUES ('first')");
    ByteClient::open(server.redis)
        .send(b"SET first 1\r\n")
        .receive();
    // Waits for that commit, in case it has timed out.
    run(&mut patient, "DELETE FROM t");

    syncs.inject(SyncFault::Hang);
    let job = "POST /v1/jobs/CreateJob HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n\
               Content-Length: 12\r\n\r\n{\"name\":\"a\"}";
    let insert = "INSERT INTO t VALUES (1)";
    let requests = [
        (
            Protocol::Postgres,
            Protocol::Postgres.request(insert),
            "08007",
        ),
        (
            Protocol::Postgres,
            Protocol::Postgres.request(&format!("BEGIN; {insert}; COMMIT")),
            "08007",
        ),
        (
            Protocol::Postgres,
            Protocol::Postgres.request("CREATE DATABASE other"),
            "08007",
        ),
        (
            Protocol::Postgres,
            Protocol::Postgres.request("CREATE DATABASE other"),
            "08007",
        ),
        (
            Protocol::Http,
            Protocol::Http.request(insert),
            "OUTCOME_UNKNOWN",
        ),
        (Protocol::Http, job.into(), "OUTCOME_UNKNOWN"),
        (Protocol::Redis, b"SET key 1\r\n".into(), "-UNKNOWN"),
        (
            Protocol::Bedrock,
            Protocol::Bedrock.request(insert),
            "500 Outcome unknown",
        ),
        (
            Protocol::Bedrock,
            Protocol::Bedrock.request("CREATE TABLE u(x)"),
            "500 Outcome unknown",
        ),
        (
            Protocol::Bedrock,
            b"CreateJob\nname: b\n\n".into(),
            "500 Outcome unknown",
        ),
    ];
    for (protocol, request, answer) in requests {
        let received = ByteClient::admitted(&server, protocol)
            .send(&request)
            .receive();
        assert!(received.contains(answer), "{protocol:?}: {received}");
    }
    assert_eq!(one(&mut patient, "SELECT count(*) FROM t"), "0");

    // The outcome was indeed not a failure.
    syncs.heal();
    assert_eq!(
        one(&mut patient, &format!("{insert}; SELECT count(*) FROM t")),
        "5"
    );
}

#[test]
fn sessions_start_from_the_default_and_reset_to_it() {
    let server = Server::with(&["--statement-timeout=300ms"]);
    let client = &mut server.connect();
    fails(client, ENDLESS, "57014", "statement timeout");
    for reset in ["RESET statement_timeout", "RESET ALL", "DISCARD ALL"] {
        assert_eq!(
            one(client, "SET statement_timeout = 0; SHOW statement_timeout"),
            "0"
        );
        run(client, reset);
        assert_eq!(one(client, "SHOW statement_timeout"), "300ms");
    }
    for (protocol, answer) in [
        (Protocol::Http, "statement timeout"),
        (Protocol::Bedrock, "555"),
    ] {
        let mut peer = ByteClient::admitted(&server, protocol);
        assert!(peer.send(&protocol.request(ENDLESS)).receives(answer));
    }
}

#[test]
fn the_servers_own_work_has_no_statement_timeout() {
    let server = Server::with(&["--statement-timeout=1ms"]);
    let url = format!("{}?options=-c%20statement_timeout%3D0", server.url("app"));
    let client = &mut Client::connect(&url, NoTls).unwrap();
    run(
        client,
        &format!(
            "CREATE TABLE t AS SELECT i FROM {}; CREATE INDEX i ON t(i)",
            series(200_000)
        ),
    );
    server.run(&["verify"]);
    run(client, "CREATE USER ann PASSWORD 'right' SUPERUSER");
    let url = url.replace("tester", "ann:right");
    assert_eq!(
        rows(&mut Client::connect(&url, NoTls).unwrap(), "SELECT 1"),
        ["1"]
    );
}
