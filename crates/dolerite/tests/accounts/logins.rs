//! Who is let in, and what a failed login learns.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use crate::clients::*;
use crate::common::{BINARY, Server, rows};
use crate::raw::Raw;

#[test]
fn a_wrong_password_and_an_unknown_user_get_one_answer() {
    let (server, _) = guarded(&[]);
    let wrong = refusal(&server, "admin", "guess", "app");
    assert_eq!(wrong.0, UNAUTHENTICATED);
    assert_eq!(refusal(&server, "nobody", "guess", "app"), wrong);
    assert_eq!(refusal(&server, "admin", "guess", "missing"), wrong);
}

/// The body of SASLInitialResponse.
pub fn scram_opening(mechanism: &str, message: &str) -> Vec<u8> {
    let length = (message.len() as u32).to_be_bytes();
    [mechanism.as_bytes(), b"\0", &length, message.as_bytes()].concat()
}

pub fn send(stream: &mut impl Write, tag: &[u8], body: &[u8]) {
    let length = (body.len() as u32 + 4).to_be_bytes();
    stream.write_all(&[tag, &length, body].concat()).unwrap();
}

pub fn receive(stream: &mut impl Read) -> String {
    let mut head = [0; 5];
    stream.read_exact(&mut head).unwrap();
    let mut body = vec![0; u32::from_be_bytes(head[1..].try_into().unwrap()) as usize - 4];
    stream.read_exact(&mut body).unwrap();
    String::from_utf8(body).unwrap()
}

/// Sends a startup message and the first of SCRAM's. Gives the mechanisms offered, and the reply.
pub fn open_scram(stream: &mut (impl Read + Write), user: &str, opening: &[u8]) -> [String; 2] {
    send(
        stream,
        b"",
        format!("\0\x03\0\0user\0{user}\0\0").as_bytes(),
    );
    let offer = receive(stream)[4..].replace('\0', " ");
    send(stream, b"p", opening);
    [offer.trim().to_owned(), receive(stream)]
}

#[test]
fn an_unknown_user_has_a_salt_as_lasting_as_a_real_one() {
    let salt = |server: &Server, user| {
        let stream = &mut TcpStream::connect(server.pg).unwrap();
        let opening = scram_opening("SCRAM-SHA-256", "n,,n=,r=nonce");
        let [_, reply] = open_scram(stream, user, &opening);
        reply.split_once(",s=").unwrap().1.to_owned()
    };
    let (mut server, _) = guarded(&[]);
    let users = ["admin", "nobody", "no one"];
    let before = users.map(|user| salt(&server, user));
    assert_eq!(before[0].len(), before[1].len());
    assert_ne!(before[1], before[2]);
    server.restart();
    assert_eq!(users.map(|user| salt(&server, user)), before);
    assert_ne!(salt(&guarded(&[]).0, "nobody"), before[1]);
}

#[test]
fn nothing_but_a_whole_exchange_opens_a_session() {
    let (server, _) = guarded(&[]);
    let start = || {
        let mut client = Raw::open(&server);
        client.startup(3 << 16, &[("user", "admin")]).send();
        assert_eq!(client.reply(), "Authentication 10");
        client
    };
    assert_eq!(start().query("SELECT 1"), "FATAL 08P01 | closed");
    for body in [
        format!("{ADMIN_PASSWORD}\0").into_bytes(),
        scram_opening("PLAIN", "n,,n=,r=nonce"),
        scram_opening("SCRAM-SHA-256", "n,a=other,n=,r=nonce"),
        scram_opening("SCRAM-SHA-256", "n,,m=extension,n=,r=nonce"),
        scram_opening("SCRAM-SHA-256-PLUS", "p=tls-server-end-point,,n=,r=nonce"),
    ] {
        let mut client = start();
        assert_eq!(client.message(b'p', body).replies(), "FATAL 08P01 | closed");
        assert!(!client.error[&'M'].contains(ADMIN_PASSWORD));
    }
    for (closing, code) in [
        ("c=biws,r=nonce,p=AAAA", "08P01"),
        ("c=eSws,r=nonce,p=AAAA", UNAUTHENTICATED),
        ("", "08P01"),
    ] {
        let mut client = start();
        client.message(b'p', scram_opening("SCRAM-SHA-256", "n,,n=,r=nonce"));
        let expected = format!("Authentication 11 | FATAL {code} | closed");
        assert_eq!(client.message(b'p', closing).replies(), expected);
    }
}

#[test]
fn a_login_that_stalls_is_closed() {
    let server = Server::with(&["--admin-password", "pw", "--login-timeout", "2s"]);
    let mut client = Raw::open(&server);
    let replies = client.startup(3 << 16, &[("user", "admin")]).replies();
    assert_eq!(replies, "Authentication 10 | closed");
}

#[test]
fn passwords_are_prepared_as_drivers_prepare_them() {
    let (server, mut admin) = guarded(&[]);
    rows(
        &mut admin,
        "CREATE USER \"Zoë\" WITH PASSWORD 'x' SUPERUSER",
    );
    for (set, typed) in [
        ("caf\u{e9}", "cafe\u{301}"),
        ("\u{2168}", "I\u{ad}X"),
        ("no\u{a0}break", "no break"),
        ("bell\u{7}", "bell\u{7}"),
        ("it's; a \\ -- $1 ::int", "it's; a \\ -- $1 ::int"),
    ] {
        let literal = set.replace('\'', "''");
        rows(&mut admin, &format!("ALTER USER Zoë PASSWORD '{literal}'"));
        log_in(&server, "Zoë", typed, "app").unwrap();
    }
}

#[test]
fn the_flag_sets_the_password_and_leaving_it_out_opens_nothing() {
    let (mut server, _) = guarded(&[]);
    server.restart_with(&[]);
    assert_eq!(refusal(&server, "anyone", "x", "app").0, UNAUTHENTICATED);
    let sql = "CREATE USER root PASSWORD 'pw' SUPERUSER; ALTER USER admin NOSUPERUSER";
    rows(&mut admin(&server, "app"), sql);

    server.restart_with(&["--admin-password", "-new"]);
    let (code, _) = refusal(&server, "admin", ADMIN_PASSWORD, "app");
    assert_eq!(code, UNAUTHENTICATED);
    let client = &mut log_in(&server, "admin", "-new", "app").unwrap();
    assert_eq!(rows(client, "SHOW USERS"), ["admin|t", "root|t"]);
}

#[test]
fn listening_beyond_loopback_needs_users_or_consent() {
    // With its port taken, a server that passes the check stops just short of listening.
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let everywhere = format!("0.0.0.0:{}", taken.local_addr().unwrap().port());
    let folder = crate::common::scratch();
    let complaint = |flags: &[&str]| {
        let mut command = Command::new(BINARY);
        command.args(["serve", "--http", "off", "--pg", &everywhere]);
        command.args(["--redis", "off", "--bedrock", "off"]);
        command.args(flags).arg("--data").arg(folder.path());
        printed(command.output().unwrap()).unwrap_err()
    };
    assert!(complaint(&[]).contains("would be let in"));
    assert!(complaint(&["--admin-password", ""]).contains("cannot be empty"));
    for flags in [&["--insecure"][..], &["--admin-password", "pw"], &[]] {
        let complaint = complaint(flags);
        assert!(complaint.contains("cannot listen on"), "{complaint}");
        assert!(complaint.contains("is not encrypted"), "{complaint}");
    }
}
