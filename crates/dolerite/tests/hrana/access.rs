//! Who is let in: users, tokens, and no web page of another origin.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::client::{Stream, raw};
use crate::common::Server;

fn with_header(server: &Server, name: &'static str, value: &str) -> Stream {
    let mut stream = Stream::new(server);
    stream.headers.push((name, value.to_owned()));
    stream
}

fn basic(server: &Server, pair: &str) -> Stream {
    with_header(
        server,
        "Authorization",
        &format!("Basic {}", BASE64_STANDARD.encode(pair)),
    )
}

fn with_reader() -> (Server, Stream) {
    let server = Server::with(&["--admin-password", "pä:ss"]);
    let mut admin = basic(&server, "admin:pä:ss");
    admin.set_up(
        "CREATE TABLE t(x); CREATE DATABASE private;
         CREATE USER reader PASSWORD 'secret'; GRANT READ ON DATABASE app TO reader",
    );
    (server, admin)
}

#[test]
fn credentials_are_needed_once_there_are_users() {
    let (server, _) = with_reader();
    let header = |value| with_header(&server, "Authorization", value);
    let wrong = [
        basic(&server, "admin:wrong"),
        header("Bearer"),
        header("Basic !"),
        header("Digest x"),
    ];
    for mut stream in wrong.into_iter().chain([Stream::new(&server)]) {
        assert_eq!(stream.refusal(), "401 UNAUTHORIZED");
    }
    for (path, status) in [
        ("/health", "200"),
        ("/v1/status", "401"),
        ("/db/app/file", "401"),
    ] {
        assert_eq!(
            &raw(&server, &format!("GET {path} HTTP/1.0\r\n\r\n"))[9..12],
            status,
            "{path}"
        );
    }
}

#[test]
fn a_reader_cannot_write_see_other_databases_or_use_anothers_baton() {
    let (server, admin) = with_reader();
    let mut reader = basic(&server, "reader:secret");
    let statements = [
        "SELECT count(*) FROM t",
        "WITH x AS (SELECT 1) INSERT INTO t VALUES (1)",
        "PRAGMA user_version = 1",
    ];
    assert_eq!(
        reader.run_all(&statements),
        ["0", "SQLITE_AUTH", "SQLITE_AUTH"]
    );
    reader.baton = admin.baton;
    assert_eq!(reader.refusal(), "400 STREAM_EXPIRED");
    (reader.baton, reader.prefix) = (serde_json::Value::Null, "/db/private".to_owned());
    assert_eq!(reader.refusal(), "404 DATABASE_NOT_FOUND");
}

#[test]
fn a_token_stops_working_when_it_is_dropped() {
    let (server, mut admin) = with_reader();
    let created = admin.run("CREATE TOKEN FOR reader");
    let (id, token) = created.split_once('|').unwrap();
    let mut bearer = with_header(&server, "Authorization", &format!("Bearer {token}"));
    assert_eq!(bearer.run("SELECT count(*) FROM t"), "0");
    admin.set_up(&format!("DROP TOKEN \"{id}\""));
    assert_eq!(bearer.refusal(), "401 UNAUTHORIZED");
}

#[test]
fn pages_of_other_origins_are_refused() {
    let server = Server::start();
    let (own, port) = (format!("http://{}", server.http), server.http.port());
    for (name, value, refusal) in [
        ("Origin", "https://pages.example", "403 FOREIGN_ORIGIN"),
        ("Origin", "http://127.0.0.1:1", "403 FOREIGN_ORIGIN"),
        ("Origin", "null", "403 FOREIGN_ORIGIN"),
        ("Sec-Fetch-Site", "same-site", "403 FOREIGN_ORIGIN"),
        ("Host", "localhost.pages.example", "403 FOREIGN_ORIGIN"),
        (
            "Content-Type",
            "text/plain;charset=UTF-8",
            "415 UNSUPPORTED_CONTENT_TYPE",
        ),
    ] {
        assert_eq!(
            with_header(&server, name, value).refusal(),
            refusal,
            "{name}: {value}"
        );
    }
    for (name, value) in [
        ("Origin", &*own),
        ("Host", &format!("localhost:{port}")),
        ("Host", &format!("[::1]:{port}")),
        ("Authorization", "Bearer"),
        ("Content-Type", "application/json; charset=utf-8"),
    ] {
        assert_eq!(
            with_header(&server, name, value).run("SELECT 1"),
            "1",
            "{name}: {value}"
        );
    }
}

#[test]
fn a_server_with_users_answers_to_any_name() {
    let (_server, mut admin) = with_reader();
    admin.headers.push(("Host", "db.example".to_owned()));
    assert_eq!(admin.run("SELECT 1"), "1");
}
