//! A backup's location, and helpers that run the real commands on it.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use postgres::{Client, NoTls};
use serde_json::Value;
use tempfile::TempDir;

pub use crate::common::scratch;
use crate::common::{BINARY, Server, rows, serve_command};

/// Only a test that has failed waits this long.
const TIMEOUT: Duration = Duration::from_secs(90);

pub struct Archive {
    pub url: String,
    s3_flags: Vec<String>,
    scratch: TempDir,
}

/// A data folder that is removed when dropped, and what the restore printed.
#[derive(Debug)]
pub struct Restored {
    folder: TempDir,
    pub output: String,
}

impl Archive {
    pub fn in_folder() -> Self {
        let scratch = scratch();
        Self {
            url: format!("file://{}/my backup é", scratch.path().display()),
            s3_flags: Vec::new(),
            scratch,
        }
    }

    pub fn in_bucket(endpoint: &str) -> Self {
        let flags = ["--s3-endpoint", endpoint, "--s3-access-key-id", "tester"];
        let flags = flags
            .into_iter()
            .chain(["--s3-secret-access-key", "tester-secret"]);
        Self {
            url: format!("s3://backups/test/{:x}", fastrand::u64(..)),
            s3_flags: flags.map(str::to_owned).collect(),
            scratch: scratch(),
        }
    }

    pub fn in_real_s3() -> Self {
        Self::in_bucket(&std::env::var("TEST_S3_ENDPOINT").expect("run this through tests/s3/run"))
    }

    pub fn folder(&self) -> PathBuf {
        self.scratch.path().join("my backup é")
    }

    /// From now on, commands get a key file with these contents, or none.
    pub fn use_key(&mut self, contents: Option<&[u8]>) {
        const FLAG: &str = "--backup-key-file=";
        self.s3_flags.retain(|flag| !flag.starts_with(FLAG));
        if let Some(contents) = contents {
            let path = self.scratch.path().join("key");
            fs::write(&path, contents).unwrap();
            self.s3_flags.push(format!("{FLAG}{}", path.display()));
        }
    }

    /// The objects in one part of a folder's archive, in order.
    pub fn files(&self, part: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.folder().join(part));
        let paths = entries
            .into_iter()
            .flatten()
            .map(|entry| entry.unwrap().path());
        let mut paths: Vec<_> = paths.filter(|path| !name_of(path).contains('#')).collect();
        paths.sort();
        paths
    }

    pub fn s3_flags(&self) -> &[String] {
        &self.s3_flags
    }

    pub fn flags<'a>(&'a self, more: &[&'a str]) -> Vec<&'a str> {
        let mut flags = vec!["--backup", &self.url];
        if !more.contains(&"--backup-interval") {
            flags.extend(["--backup-interval", "20ms"]);
        }
        flags.extend(self.s3_flags.iter().map(String::as_str));
        flags.extend(more);
        flags
    }

    /// Returns once the backup can be restored.
    pub fn serve(&self, more: &[&str]) -> Server {
        let server = Server::with(&self.flags(more));
        wait_until_shipped(&server);
        server
    }

    /// What a server that must not start prints.
    pub fn refusal(&self, data: &Path) -> String {
        self.refusal_with(data, &[])
    }

    pub fn refusal_with(&self, data: &Path, more: &[&str]) -> String {
        failure_with(1, serve_command(data).args(self.flags(more)))
    }

    pub fn list_command(&self) -> Command {
        let mut command = Command::new(BINARY);
        command.args(["backups", "--from", &self.url]);
        command.args(&self.s3_flags);
        command
    }

    pub fn list(&self) -> Value {
        serde_json::from_str(&outcome(self.list_command().arg("--json")).unwrap()).unwrap()
    }

    /// Every command that takes a backup, with `data` as the server's folder.
    pub fn every_command(&self, data: &Path) -> [Command; 4] {
        let (mut serve, mut verify) = (serve_command(data), Command::new(BINARY));
        serve.args(self.flags(&[]));
        verify.args(["verify", "--backup", &self.url]);
        verify.args(&self.s3_flags);
        let restore = self.restore_command(&self.scratch.path().join("restored"), &[]);
        [serve, restore, verify, self.list_command()]
    }

    pub fn restore_command(&self, data: &Path, flags: &[&str]) -> Command {
        let mut command = Command::new(BINARY);
        command
            .args(["restore", "--from", &self.url, "--data"])
            .arg(data);
        command.args(&self.s3_flags).args(flags);
        command
    }

    pub fn verify(&self, server: Option<&Server>) -> Result<String, String> {
        let (mut command, scratch) = (Command::new(BINARY), scratch());
        command
            .args(["verify", "--backup", &self.url])
            .args(&self.s3_flags);
        command.args(server.map(|server| format!("--server=http://{}", server.http)));
        let verdict = outcome(command.arg("--scratch").arg(scratch.path()));
        assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
        verdict
    }

    /// A restore that fails must leave nothing.
    pub fn try_restore(&self, flags: &[&str]) -> Result<Restored, String> {
        let folder = scratch();
        let data = folder.path().join("data");
        let output = outcome(&mut self.restore_command(&data, flags));
        assert_eq!(data.exists(), output.is_ok(), "{output:?}");
        output.map(|output| Restored { folder, output })
    }

    #[track_caller]
    pub fn restore(&self, flags: &[&str]) -> Restored {
        self.try_restore(flags)
            .unwrap_or_else(|error| panic!("restore {flags:?}: {error}"))
    }
}

impl Restored {
    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    pub fn file(&self, database: &str) -> Vec<u8> {
        fs::read(self.data().join(format!("databases/{database}.db"))).unwrap()
    }

    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.data().join("databases")).unwrap();
        let names = entries.map(|entry| name_of(&entry.unwrap().path()).replace(".db", ""));
        let mut names: Vec<_> = names.collect();
        names.sort();
        names
    }

    /// One value, read by stock SQLite.
    pub fn read(&self, database: &str, sql: &str) -> String {
        let path = self.data().join(format!("databases/{database}.db"));
        let flags = rusqlite::OpenFlags::SQLITE_OPEN_READ_ONLY;
        let connection = rusqlite::Connection::open_with_flags(path, flags).unwrap();
        let sql = format!("SELECT CAST(({sql}) AS TEXT)");
        connection.query_row(&sql, [], |row| row.get(0)).unwrap()
    }

    pub fn serve(self, flags: &[&str]) -> Server {
        Server::in_folder(self.folder, flags)
    }
}

pub fn name_of(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

/// What a command prints that must end with this status. A server that starts is stopped.
#[track_caller]
fn failure_with(status: i32, command: &mut Command) -> String {
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let has_started = child.stdout.take().unwrap().read(&mut [0]).unwrap() > 0;
    if has_started {
        child.kill().unwrap();
    }
    let output = child.wait_with_output().unwrap();
    assert_eq!(
        output.status.code(),
        Some(status),
        "{command:?}: {output:?}"
    );
    String::from_utf8(output.stderr).unwrap()
}

/// What a command prints about a mistake in its flags.
#[track_caller]
pub fn mistake(command: &mut Command) -> String {
    failure_with(2, command)
}

/// Runs a command and returns all that it printed, as an error if it failed.
pub fn outcome(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let printed = String::from_utf8([&output.stdout[..], &output.stderr].concat()).unwrap();
    match output.status.code() {
        Some(0) => Ok(printed),
        Some(1..=4) => Err(printed),
        _ => panic!("{output:?}"),
    }
}

#[track_caller]
pub fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "no {words:?} in {text:?}");
}

fn get(server: &Server, path: &str) -> Vec<u8> {
    let mut reply = ureq::get(format!("http://{}{path}", server.http))
        .call()
        .unwrap();
    reply
        .body_mut()
        .with_config()
        .limit(u64::MAX)
        .read_to_vec()
        .unwrap()
}

pub fn export(server: &Server, database: &str) -> Vec<u8> {
    get(server, &format!("/db/{database}/file"))
}

pub fn status(server: &Server) -> Value {
    serde_json::from_slice::<Value>(&get(server, "/v1/status")).unwrap()["backup"].take()
}

#[track_caller]
pub fn wait_for_status(server: &Server, is_wanted: impl Fn(&Value) -> bool) -> Value {
    let start = Instant::now();
    loop {
        let status = status(server);
        if is_wanted(&status) {
            return status;
        }
        assert!(start.elapsed() < TIMEOUT, "it stays at {status}");
        sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn wait_until_shipped(server: &Server) -> Value {
    wait_for_status(server, |status| {
        status["state"] == "shipping" && status["lag_entries"] == 0
    })
}

#[track_caller]
pub fn eventually(what: &str, mut has_happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !has_happened() {
        assert!(start.elapsed() < TIMEOUT, "never: {what}");
        sleep(Duration::from_millis(10));
    }
}

pub fn connect(server: &Server, database: &str) -> Client {
    Client::connect(&server.url(database), NoTls).unwrap()
}

#[track_caller]
pub fn run(server: &Server, sql: &str) -> Vec<String> {
    rows(&mut server.connect(), sql)
}

pub fn now() -> String {
    humantime::format_rfc3339_micros(SystemTime::now()).to_string()
}

/// Adds `count` rows of `size` random bytes to a table `t`, which it makes if need be.
pub fn fill(count: usize, size: usize) -> String {
    format!(
        "CREATE TABLE IF NOT EXISTS t(id INTEGER PRIMARY KEY, body);
         WITH n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n LIMIT {count})
         INSERT INTO t(body) SELECT randomblob({size}) FROM n"
    )
}

pub const COUNT: &str = "SELECT count(*) FROM t";
