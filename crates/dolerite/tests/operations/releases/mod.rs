//! Every release's data folders and backups must open in every later one.
//!
//! `tests/releases/VERSION/KIND` has an archive of each node's folder after a kill -9, one of the backup, and
//! `told.json`: what that release answered its clients. Only `told.json` says what is expected, so a later
//! release's fixtures may hold more than an earlier one's.

mod migrating;
mod writing;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use postgres::{Client, NoTls};
use serde_json::Value;
use tempfile::TempDir;

use crate::accounts::printed;
use crate::bedrock;
use crate::common::cluster::{Cluster, eventually, name};
use crate::common::{BINARY, Server, rows, scratch, try_rows};
use crate::redis::Redis;

const ADMIN: &str = "admin:admin-password";
const SINGLE: &str = "single";
const CLUSTER: &str = "cluster";
const NODES: usize = 3;
/// So that nothing expires, however old the fixtures are.
const KEEP_HISTORY: [&str; 2] = [
    "--backup-retention=200years",
    "--backup-snapshot-interval=200years",
];

fn releases() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/releases")
}

fn of_this_release() -> PathBuf {
    releases().join(env!("CARGO_PKG_VERSION"))
}

#[track_caller]
fn succeed(command: &mut Command) {
    printed(command.output().unwrap()).unwrap_or_else(|error| panic!("{command:?}: {error}"));
}

fn backup_url(folder: &TempDir) -> String {
    format!("file://{}/backup", folder.path().display())
}

/// `login` is `USER:PASSWORD`.
fn log_in(server: &Server, login: &str, database: &str) -> Result<Client, postgres::Error> {
    let url = format!("postgres://{login}@{}/{database}", server.pg);
    Client::connect(&url, NoTls)
}

fn verify(server: &Server, more: &[&str]) {
    server.run(&[&["verify", "--password=admin-password"], more].concat());
}

fn text<'a>(object: &'a Value, key: &str) -> &'a str {
    object[key].as_str().unwrap()
}

/// The rows or the SQLSTATE for a question in SQL, or the replies to one in Redis's commands.
fn answer(server: &Server, question: &Value) -> Value {
    if let Some(commands) = question["redis"].as_array() {
        let commands = Vec::from_iter(commands.iter().flat_map(Value::as_str));
        return Redis::new(server).pipeline(&commands).into();
    }
    let [login, database, sql] = ["login", "database", "sql"].map(|key| text(question, key));
    match log_in(server, login, database).and_then(|mut client| try_rows(&mut client, sql)) {
        Ok(rows) => rows.into(),
        Err(error) => error.code().expect("the server answers").code().into(),
    }
}

struct Fixture {
    folder: PathBuf,
    told: Value,
}

impl Fixture {
    fn all(kind: &str) -> impl Iterator<Item = Self> {
        assert!(
            of_this_release().exists(),
            "this release has no fixtures; CONTRIBUTING.md says how to write them"
        );
        fs::read_dir(releases()).unwrap().map(move |release| {
            let folder = release.unwrap().path().join(kind);
            println!("{}", folder.display());
            let told = serde_json::from_slice(&fs::read(folder.join("told.json")).unwrap());
            let told = told.unwrap();
            Self { folder, told }
        })
    }

    fn unpack(&self, name: &str) -> TempDir {
        let (archive, folder) = (self.folder.join(format!("{name}.tar.gz")), scratch());
        let mut tar = Command::new("tar");
        succeed(tar.arg("-xzf").arg(archive).arg("-C").arg(folder.path()));
        folder
    }

    fn check_answers(&self, server: &Server, list: &str) {
        for question in self.told[list].as_array().unwrap() {
            assert_eq!(answer(server, question), question["answer"], "{question}");
        }
    }

    /// A worker that took a job from the old release finishes it.
    fn finish_job(&self, server: &Server) {
        let job = &self.told["job"];
        let headers = ["Authorization", "jobID", "leaseToken"].map(|key| (key, text(job, key)));
        bedrock::Client::new(server).ok("FinishJob", &headers);
    }

    /// The servers must also go on with the old backup.
    fn check_served(&self, servers: &[Server], backup: &str) {
        for server in servers {
            self.check_answers(server, "present");
        }
        self.check_answers(&servers[0], "past");
        self.finish_job(&servers[0]);
        let shop = &mut log_in(&servers[0], ADMIN, "shop").unwrap();
        rows(shop, "CREATE TABLE after_the_upgrade (a)");
        verify(&servers[0], &["--backup", backup]);
    }

    fn check_restores(&self) {
        let backup = self.unpack("backup");
        let restore = |flags: &[&str]| {
            let (mut command, folder) = (Command::new(BINARY), scratch());
            command.args(["restore", "--from", &backup_url(&backup)]);
            let data = folder.path().join("data");
            succeed(command.args(flags).arg("--data").arg(data));
            Server::in_folder(folder, &[])
        };
        let newest = restore(&[]);
        self.check_answers(&newest, "present");
        self.finish_job(&newest);
        verify(&newest, &[]);

        let earlier = &self.told["earlier"];
        let [database, commit] = ["database", "commit"].map(|key| text(earlier, key));
        let server = restore(&["--database", database, "--commit", commit]);
        assert_eq!(answer(&server, earlier), earlier["answer"]);
    }
}

#[test]
fn a_single_node_of_each_release_is_served() {
    for fixture in Fixture::all(SINGLE) {
        let backup = fixture.unpack("backup");
        let url = backup_url(&backup);
        let flags = [&["--backup", &url], &KEEP_HISTORY[..]].concat();
        let server = Server::in_folder(fixture.unpack(&name(0)), &flags);
        fixture.check_served(&[server], &url);
    }
}

#[test]
fn the_cache_of_each_release_stays_where_it_is_and_gets_the_present_triggers() {
    for fixture in Fixture::all(SINGLE) {
        let server = Server::in_folder(fixture.unpack(&name(0)), &[]);
        let open = |database| log_in(&server, ADMIN, database);
        let sql = &mut open("cache").or_else(|_| open("app")).unwrap();
        let newest = "SELECT 1 FROM sqlite_schema WHERE name = 'dolerite_cache_renaming'";
        eventually("the triggers are replaced", || rows(sql, newest).pop());
        rows(
            sql,
            "UPDATE OR REPLACE cache SET name = 'user:7' WHERE name = 'visits'",
        );
        let totals = "SELECT keys, bytes FROM cache_usage WHERE db = 0";
        assert_eq!(rows(sql, totals), ["3|31"]);
        let replies = Redis::new(&server).pipeline(&["AUTH admin-password", "INCR user:7"]);
        assert_eq!(replies, ["OK", "42"]);
    }
}

#[test]
fn a_cluster_of_each_release_is_served() {
    for fixture in Fixture::all(CLUSTER) {
        let backup = fixture.unpack("backup");
        let url = backup_url(&backup);
        let flags = [&["--backup", &url], &KEEP_HISTORY[..]].concat();
        let folders = (0..NODES).map(|node| fixture.unpack(&name(node)));
        let cluster = Cluster::in_folders(folders.collect(), &flags);
        fixture.check_served(&cluster.nodes, &url);
    }
}

#[test]
fn the_backups_of_each_release_are_restored() {
    for fixture in [SINGLE, CLUSTER].into_iter().flat_map(Fixture::all) {
        fixture.check_restores();
    }
}
