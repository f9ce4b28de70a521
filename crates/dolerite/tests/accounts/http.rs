//! The same rights over HTTP, with passwords and tokens.

use postgres::Client;

use crate::clients::*;
use crate::common::{Server, rows};
use crate::grants::{SCHEMA, WRITES};

/// Runs a script on a stream of its own.
fn run(server: &Server, login: Login, database: &str, sql: &str) -> String {
    let (url, sql) = (
        url(server, database, "v2/pipeline"),
        sql.escape_debug().to_string(),
    );
    // JSON has no escape for a single quote.
    let sql = sql.replace("\\'", "'");
    let body =
        format!(r#"{{"requests":[{{"type":"sequence","sql":"{sql}"}},{{"type":"close"}}]}}"#);
    call("POST", &url, login, body.as_bytes())
}

fn url(server: &Server, database: &str, route: &str) -> String {
    format!("http://{}/db/{database}/{route}", server.http)
}

#[track_caller]
fn assert_runs(reply: &str) {
    assert!(
        reply.ends_with(" 200") && !reply.contains("\"error\""),
        "{reply}"
    );
}

#[track_caller]
fn assert_status(reply: &str, status: &str) {
    assert!(reply.ends_with(status), "{reply}");
}

fn new_token(admin: &mut Client, user: &str) -> String {
    let row = admin.query_one(&format!("CREATE TOKEN FOR {user}"), &[]);
    row.unwrap().get("token")
}

#[test]
fn a_remembered_password_goes_with_its_change() {
    let (server, mut admin) = guarded(&[]);
    member(&server, "u", "READ");
    let select = |pair| run(&server, Login::Basic(pair), "app", "SELECT 1");
    assert_status(&run(&server, Login::Nobody, "app", "SELECT 1"), "401");
    for _ in 0..2 {
        assert_runs(&select("u:pw"));
        assert_status(&select("u:pW"), "401");
    }
    assert_eq!(select("nobody:pw"), select("u:"));

    rows(&mut admin, "ALTER USER u PASSWORD 'caf\u{e9}:2'");
    assert_status(&select("u:pw"), "401");
    assert_runs(&select("u:caf\u{e9}:2"));
    assert_runs(&select("u:cafe\u{301}:2"));
    rows(&mut admin, "DROP USER u");
    assert_status(&select("u:caf\u{e9}:2"), "401");
}

#[test]
fn a_token_works_until_it_or_its_user_is_dropped() {
    let (mut server, mut client) = guarded(&[]);
    member(&server, "u", "WRITE");
    let [first, second] = [(); 2].map(|()| new_token(&mut client, "u"));
    server.restart();
    let with = |token: &str, sql| run(&server, Login::Token(token), "app", sql);
    assert_runs(&with(&first, "CREATE TABLE t(n)"));
    let (id, _) = first.split_once('.').unwrap();
    let (_, others_secret) = second.split_once('.').unwrap();
    for forged in [id, &format!("{id}."), &format!("{id}.{others_secret}")] {
        assert_status(&with(forged, "SELECT 1"), "401");
    }
    for sql in ["CREATE TOKEN", "ALTER USER u PASSWORD 'mine'"] {
        assert!(with(&first, sql).contains("log in with the password"));
    }

    // The stream is open when its token goes.
    let sql = format!("DROP TOKEN '{first}'; DROP TABLE t");
    assert!(with(&first, &sql).contains("token has been dropped"));
    assert_status(&with(&first, "SELECT 1"), "401");
    assert_runs(&with(&second, "SELECT * FROM t"));
    let sql = "DROP USER u; CREATE USER u PASSWORD 'pw' SUPERUSER";
    rows(&mut admin(&server, "app"), sql);
    assert_status(&with(&second, "SELECT 1"), "401");
}

#[test]
fn a_reader_cannot_write_by_hrana_or_import() {
    let (server, mut admin) = guarded(&[]);
    rows(&mut admin, SCHEMA);
    member(&server, "reader", "READ");
    member(&server, "writer", "WRITE");
    let commit = rows(&mut admin, "SHOW commit_number");
    for sql in WRITES {
        let reply = run(&server, Login::Basic("reader:pw"), "app", sql);
        assert!(
            reply.contains("permission denied to write"),
            "{sql}: {reply}"
        );
    }

    let file = url(&server, "app", "file");
    let (status, copy) = request("GET", &file, Login::Basic("reader:pw"), b"");
    assert_eq!(status, 200);
    let import = |pair: &str, url: &str| call("PUT", url, Login::Basic(pair), &copy);
    for pair in ["reader:pw", "writer:pw"] {
        assert_status(&import(pair, &format!("{file}?replace")), "403");
        assert_status(&import(pair, &url(&server, "new", "file")), "403");
    }
    let pair = format!("admin:{ADMIN_PASSWORD}");
    assert!(import(&pair, &url(&server, "_system", "file?replace")).contains("reserved"));
    assert_eq!(rows(&mut admin, "SHOW commit_number"), commit);
    assert_eq!(rows(&mut admin, "SHOW DATABASES"), ["app"]);
    assert_status(&import(&pair, &url(&server, "new", "file")), "201");
}

#[test]
fn another_database_cannot_be_queried_exported_or_noticed() {
    let (server, mut admin) = guarded(&[]);
    member(&server, "u", "WRITE");
    let attempts = |pair: &str, database| {
        let export = get(&url(&server, database, "file"), Login::Basic(pair));
        [
            run(&server, Login::Basic(pair), database, "SELECT 1"),
            export,
        ]
    };
    let while_missing = attempts("u:pw", "other");
    rows(&mut admin, "CREATE DATABASE other");
    assert_eq!(attempts("u:pw", "other"), while_missing);
    let system = attempts(&format!("admin:{ADMIN_PASSWORD}"), "_system");
    for reply in while_missing.iter().chain(&system) {
        assert_status(reply, "404");
    }
}
