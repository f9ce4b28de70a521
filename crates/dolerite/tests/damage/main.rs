//! Base files that the disk or another program changes, under a real server.

mod cluster;
#[path = "../common/mod.rs"]
mod common;
mod other_programs;
mod single_node;

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use postgres::{Client, NoTls};

use common::cluster::eventually;
use common::{Server, failure, rows, scratch, try_rows};

const BALANCE: &str = "SELECT note FROM accounts WHERE id = 1500";
const TRUE_BALANCE: &str = "balance=1000";
/// This row lies on another page than the balance.
const NEIGHBOUR: &str = "SELECT id FROM accounts WHERE id = 1";

/// About a hundred pages, of which one has the balance.
const ACCOUNTS: &str = "CREATE TABLE accounts (id INTEGER PRIMARY KEY, visits DEFAULT 0, note);
    WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n LIMIT 3000)
    INSERT INTO accounts (id, note) SELECT id, iif(id = 1500, 'balance' || '=1000', printf('%.120c', 'x')) FROM n";

fn connect(server: &Server, database: &str) -> Client {
    Client::connect(&server.url(database), NoTls).unwrap()
}

#[track_caller]
fn one(server: &Server, sql: &str) -> String {
    rows(&mut server.connect(), sql).concat()
}

fn file_of(server: &Server) -> PathBuf {
    server.data().join("databases/app.db")
}

/// A server whose accounts are in the base file, and which has another database.
fn saved(flags: &[&str]) -> Server {
    let mut server = Server::with(flags);
    one(&server, ACCOUNTS);
    one(&server, "CREATE DATABASE other");
    rows(&mut connect(&server, "other"), "CREATE TABLE t (a)");
    assert!(server.stop().success());
    server.divert_log();
    server.restart();
    server
}

fn log_of(server: &Server) -> String {
    fs::read_to_string(server.scratch().join("log")).unwrap()
}

/// Changes one byte, so that the balance reads 9000. Returns the page's number.
fn rot(path: &Path) -> usize {
    let bytes = fs::read(path).unwrap();
    let start = bytes
        .windows(TRUE_BALANCE.len())
        .position(|window| window == TRUE_BALANCE.as_bytes());
    let offset = start.expect("the balance is in the file") + "balance=".len();
    open(path).write_all_at(b"9", offset as u64).unwrap();
    offset / 4096 + 1
}

fn open(path: &Path) -> fs::File {
    fs::File::options().write(true).open(path).unwrap()
}

fn has_true_balance(path: &Path) -> bool {
    let bytes = fs::read(path).unwrap_or_default();
    bytes
        .windows(TRUE_BALANCE.len())
        .any(|window| window == TRUE_BALANCE.as_bytes())
}

/// What a `verify` that must fail says.
#[track_caller]
fn problems(server: &Server, flags: &[&str]) -> String {
    let output = server.command(&[&["verify"], flags].concat());
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

/// The first answer that is not an error, which must be the true one.
#[track_caller]
fn assert_true_balance(server: &Server) {
    let answer = eventually("the balance can be read", || {
        try_rows(&mut server.connect(), BALANCE).ok()
    });
    assert_eq!(answer, [TRUE_BALANCE]);
}
