//! Logins, grants, TLS and the limits on connections.

use std::io::BufReader;
use std::sync::Arc;

use postgres::{Client, NoTls};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::client::*;
use crate::common::{Server, rows};

const SECURED: &str = "--admin-password=secret";

fn admin(server: &Server) -> Client {
    Client::connect(&format!("postgres://admin:secret@{}/app", server.pg), NoTls).unwrap()
}

#[test]
fn nothing_runs_before_a_login() {
    let (server, mut redis) = start(&[SECURED]);
    for command in ["GET k", "SET k 1", "PING", "INFO", "MULTI", "HELLO 3"] {
        redis.fails(command, "NOAUTH", "uthenticat");
    }
    for command in [
        "AUTH wrong",
        "AUTH admin wrong",
        "AUTH nobody secret",
        "HELLO 3 AUTH admin wrong",
    ] {
        redis.fails(command, "WRONGPASS", "invalid username-password pair");
    }
    let created = rows(&mut admin(&server), "CREATE TOKEN").remove(0);
    let by_token = format!("AUTH {}", created.split_once('|').unwrap().1);
    for login in [
        "AUTH admin secret",
        "AUTH secret",
        "HELLO 3 AUTH default secret",
        &by_token,
    ] {
        redis.run([login, "INCR logins", "RESET"]);
        redis.fails("GET logins", "NOAUTH", "required");
    }
    assert_eq!(redis.pipeline(&["AUTH secret", "GET logins"]), ["OK", "4"]);

    let mut stranger = Redis::new(&server);
    stranger.send("*2\r\n$4\r\nAUTH\r\n$1000000\r\n");
    is_error(&stranger.read(), "ERR", "unauthenticated bulk length");
}

#[test]
fn grants_hold_from_the_next_command_on() {
    let (server, mut redis) = start(&[]);
    redis.run(["AUTH anything", "SET k 1"]);
    assert_eq!(redis.pipeline(&["GET k"; 2]), ["1"; 2]);
    rows(
        &mut server.connect(),
        "CREATE USER admin PASSWORD 'secret' SUPERUSER",
    );
    redis.fails("GET k", "NOAUTH", "");

    let sql = &mut admin(&server);
    rows(sql, "CREATE USER web PASSWORD 'pw'");
    redis.run(["AUTH web pw"]);
    redis.fails("GET k", "ERR", "has not been granted");
    rows(sql, "GRANT READ ON DATABASE cache TO web");
    let replies = redis.pipeline(&["FLUSHALL", "GET k", "MULTI", "DEL k", "EXEC"]);
    is_error(&replies[0], "NOPERM", "to write");
    assert_eq!(replies[1], "1");
    is_error(&replies[4], "EXECABORT", "");

    rows(sql, "GRANT WRITE ON DATABASE cache TO web");
    redis.run(["INCR k", "MULTI", "INCR k"]);
    rows(sql, "REVOKE WRITE ON DATABASE cache FROM web");
    redis.fails("EXEC", "NOPERM", "");
    rows(sql, "GRANT READ ON DATABASE cache TO web");
    assert_eq!(redis.pipeline(&["GET k"; 2]), ["2"; 2]);
    rows(sql, "REVOKE READ ON DATABASE cache FROM web");
    redis.fails("GET k", "NOPERM", "revoked");
}

#[test]
fn a_connection_that_never_logs_in_or_is_one_too_many_is_closed() {
    let (_server, mut redis) = start(&[SECURED, "--login-timeout=100ms"]);
    assert_eq!(redis.try_read(), None);

    let (server, mut first) = start(&["--max-connections=1"]);
    first.run(["PING"]);
    let mut second = Redis::new(&server);
    second.fails("SET k 1", "ERR", "--max-connections");
    assert_eq!(
        (second.try_read(), first.ask("DBSIZE")),
        (None, "0".to_owned())
    );
}

#[test]
fn with_a_certificate_it_speaks_tls_and_can_refuse_plaintext() {
    let folder = crate::common::scratch();
    let papers = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let files = [
        ("cert", papers.cert.pem()),
        ("key", papers.signing_key.serialize_pem()),
    ];
    let [certificate, key] = files.map(|(name, text)| {
        std::fs::write(folder.path().join(name), text).unwrap();
        format!("--tls-{name}={}", folder.path().join(name).display())
    });
    let (server, mut plain) = start(&[SECURED, &certificate, &key, "--plaintext=nowhere"]);
    plain.fails("AUTH secret", "ERR", "needs TLS");

    let mut roots = RootCertStore::empty();
    roots.add(papers.cert.der().clone()).unwrap();
    #[expect(deprecated, reason = "the one provider that is built in will do")]
    let config = ClientConfig::builder().with_root_certificates(roots);
    let connection = ClientConnection::new(
        Arc::new(config.with_no_client_auth()),
        "localhost".try_into().unwrap(),
    );
    let mut redis = Redis(BufReader::new(StreamOwned::new(
        connection.unwrap(),
        socket(server.redis),
    )));
    let value = "v".repeat(8 << 20);
    redis.run(["AUTH secret", &format!("SET k {value}")]);
    assert!(redis.ask("GET k") == value);
}
