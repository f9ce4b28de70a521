//! `dolerite import` and `dolerite export` against a running server.

mod bad_files;
#[path = "../common/mod.rs"]
mod common;
mod export;
mod foreign_schemas;
mod import;
mod replace;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use common::{BINARY, Server};
use rusqlite::Connection;

const ROWS: &str =
    "CREATE TABLE t(id INTEGER PRIMARY KEY, body TEXT); CREATE INDEX by_body ON t(body);
    WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 1000)
    INSERT INTO t SELECT i, printf('é%200d', i) FROM n;";

fn command(server: &Server, verb: &str, name: &str, file: &Path) -> Command {
    let mut command = Command::new(BINARY);
    command.args([verb, name]).arg(file);
    command.env("DOLERITE_SERVER", format!("http://{}", server.http));
    command
}

/// Runs `command`, and gives its error output if it fails.
fn outcome(command: &mut Command) -> Result<(), String> {
    let output = command.output().unwrap();
    match output.status.code() {
        Some(0) => Ok(()),
        Some(1 | 3 | 4) => Err(String::from_utf8(output.stderr).unwrap()),
        _ => panic!("{output:?}"),
    }
}

#[track_caller]
fn assert_fails(command: &mut Command, cause: &str) {
    let message = outcome(command).expect_err(cause);
    assert!(message.contains(cause), "no {cause:?} in {message:?}");
}

/// Makes a database in a new folder of its own. The file's name has characters that are special in a URI.
fn sqlite_file(server: &Server, folder: &str, sql: &str) -> (PathBuf, Connection) {
    let folder = server.scratch().join(folder);
    fs::create_dir(&folder).unwrap();
    let path = folder.join("my data?#%41é.db");
    let connection = Connection::open(&path).unwrap();
    connection.execute_batch(sql).unwrap();
    (path, connection)
}

/// Reads every file in the folder of `path`.
fn files_beside(path: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let entries = fs::read_dir(path.parent().unwrap()).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    paths
        .map(|path| (path.clone(), fs::read(path).unwrap_or_default()))
        .collect()
}

#[track_caller]
fn query(server: &Server, database: &str, sql: &str) -> Vec<String> {
    let client = postgres::Client::connect(&server.url(database), postgres::NoTls);
    common::rows(&mut client.unwrap(), sql)
}
