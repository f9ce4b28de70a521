//! Runs the real binary on ports of its own choosing.

#![allow(dead_code, reason = "each test binary uses a part of this")]

pub mod cluster;
pub mod faulty_sync;
mod memory_cap;
pub mod metrics;

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;

#[allow(unused_imports, reason = "not every test program is random")]
pub use dolerite_seeds::seeded;
// The engine has the only SQLite that is compiled, so it must be linked for the tests that use rusqlite.
use dolerite_engine as _;
use postgres::{Client, NoTls, SimpleQueryMessage};
use rustix::process::{Pid, Resource, Signal, getrlimit, kill_process, prlimit};
use tempfile::TempDir;

use memory_cap::MemoryCap;

pub const BINARY: &str = env!("CARGO_BIN_EXE_dolerite");
const LOG: &str = "log";

/// A running server, which is killed when dropped.
pub struct Server {
    child: Child,
    folder: Arc<TempDir>,
    flags: Vec<String>,
    /// A shell command that sets up the server's process.
    shell_setup: Option<String>,
    file_size_limit: Option<u64>,
    pub memory_cap: MemoryCap,
    pub pg: SocketAddr,
    pub http: SocketAddr,
    pub bedrock: SocketAddr,
    pub redis: SocketAddr,
}

pub fn scratch() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Compiles a C file of these tests into `folder`, as a library for `LD_PRELOAD`.
pub fn compile_library(source: &str, folder: &Path) -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests")
        .join(source);
    let (mut compile, library) = (Command::new("cc"), folder.join("preload.so"));
    compile
        .args(["-shared", "-fPIC", "-o"])
        .args([&library, &source]);
    assert!(compile.status().unwrap().success());
    library
}

pub fn serve_command(data: &Path) -> Command {
    let mut command = Command::new(BINARY);
    command.args(["serve", "--pg", "127.0.0.1:0", "--http", "127.0.0.1:0"]);
    command.args(["--bedrock", "127.0.0.1:0"]);
    command.args(["--redis", "127.0.0.1:0"]);
    command.arg("--data").arg(data);
    command
}

impl Server {
    pub fn start() -> Self {
        Self::with(&[])
    }

    pub fn with(flags: &[&str]) -> Self {
        Self::in_folder(scratch(), flags)
    }

    /// Serves `data` in `folder`, which may be there already.
    pub fn in_folder(folder: TempDir, flags: &[&str]) -> Self {
        let flags = flags.iter().map(|&flag| flag.to_owned()).collect();
        Self::launch(Arc::new(folder), flags, None, None)
    }

    /// Started by a shell that first runs `shell_setup`, such as `ulimit -n 64`.
    pub fn after(shell_setup: &str, flags: &[&str]) -> Self {
        let flags = flags.iter().map(|&flag| flag.to_owned()).collect();
        Self::launch(
            Arc::new(scratch()),
            flags,
            Some(shell_setup.to_owned()),
            None,
        )
    }

    fn launch(
        folder: Arc<TempDir>,
        flags: Vec<String>,
        shell_setup: Option<String>,
        file_size_limit: Option<u64>,
    ) -> Self {
        let mut command = serve_command(&folder.path().join("data"));
        let size_limit = file_size_limit.map(|bytes| format!("ulimit -S -f {}", bytes / 512));
        let steps = Vec::from_iter(shell_setup.iter().cloned().chain(size_limit));
        if !steps.is_empty() {
            let script = format!("{} && exec \"$0\" \"$@\"", steps.join(" && "));
            let serve = std::mem::replace(&mut command, Command::new("sh"));
            command.args(["-c", &script, BINARY]).args(serve.get_args());
        }
        if let Ok(log) = File::options().append(true).open(folder.path().join(LOG)) {
            command.stderr(log);
        }
        let mut child = command.args(&flags).stdout(Stdio::piped()).spawn().unwrap();
        let memory_cap = MemoryCap::on(Pid::from_child(&child));
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let lines = lines.map(Result::unwrap).take_while(|line| line != "Ready");
        let greeting: Vec<String> = lines.collect();
        let address = |program: &str| {
            let line = greeting
                .iter()
                .find(|line| line.trim().starts_with(program));
            let line = line.unwrap_or_else(|| panic!("the server did not start: {greeting:?}"));
            let mut parts = line.split(['/', '@', ' ']);
            parts.find_map(|part| part.parse().ok()).unwrap()
        };
        Self {
            pg: address("psql"),
            http: address("curl"),
            bedrock: address("Bedrock"),
            redis: address("redis-cli"),
            child,
            memory_cap,
            folder,
            flags,
            shell_setup,
            file_size_limit,
        }
    }

    pub fn data(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    /// A place for a test's own files, removed with the data.
    pub fn scratch(&self) -> &Path {
        self.folder.path()
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn url(&self, database: &str) -> String {
        format!("postgres://tester@{}/{database}", self.pg)
    }

    pub fn connect(&self) -> Client {
        Client::connect(&self.url("app"), NoTls).unwrap()
    }

    /// Fails the server's writes past this offset of any file, now and after a restart.
    pub fn limit_file_size(&mut self, bytes: Option<u64>) {
        self.file_size_limit = bytes;
        if self.child.try_wait().unwrap().is_none() {
            let mut limit = getrlimit(Resource::Fsize);
            limit.current = bytes.or(limit.maximum);
            prlimit(Some(self.pid()), Resource::Fsize, limit).unwrap();
        }
    }

    /// Stops the server with SIGTERM, and waits for it.
    pub fn stop(&mut self) -> ExitStatus {
        self.stop_by(Signal::TERM)
    }

    pub fn stop_by(&mut self, signal: Signal) -> ExitStatus {
        kill_process(self.pid(), signal).unwrap();
        self.child.wait().unwrap()
    }

    /// Stops the server with SIGKILL, and waits for it.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// Starts again on the same folder, after a kill if it is still running. The ports change.
    pub fn restart(&mut self) {
        self.kill();
        *self = Self::launch(
            self.folder.clone(),
            self.flags.clone(),
            self.shell_setup.clone(),
            self.file_size_limit,
        );
    }

    /// Restarts with `flags` in place of the earlier ones.
    pub fn restart_with(&mut self, flags: &[&str]) {
        self.flags = flags.iter().map(|&flag| flag.to_owned()).collect();
        self.restart();
    }

    /// Restarts by way of a shell that first runs `shell_setup`, now and later.
    pub fn restart_after(&mut self, shell_setup: &str) {
        self.shell_setup = Some(shell_setup.to_owned());
        self.restart();
    }

    /// From the next start on, the server logs to the file that this returns.
    pub fn divert_log(&self) -> PathBuf {
        let path = self.scratch().join(LOG);
        File::create(&path).unwrap();
        path
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Runs a script by the simple protocol, and gives each row as its values joined by `|`.
pub fn try_rows(client: &mut Client, sql: &str) -> Result<Vec<String>, postgres::Error> {
    let joined = |message: &SimpleQueryMessage| match message {
        SimpleQueryMessage::Row(row) => {
            let values = (0..row.len()).map(|index| row.get(index).unwrap_or("NULL"));
            Some(values.collect::<Vec<_>>().join("|"))
        }
        _ => None,
    };
    Ok(client
        .simple_query(sql)?
        .iter()
        .filter_map(joined)
        .collect())
}

#[track_caller]
pub fn rows(client: &mut Client, sql: &str) -> Vec<String> {
    match try_rows(client, sql) {
        Ok(rows) => rows,
        Err(error) => panic!("{sql}: {error:?}"),
    }
}

/// Asserts that the first step of a query's plan looks its rows up in an index.
#[track_caller]
pub fn assert_searches(client: &mut Client, query: &str) {
    let plan = rows(client, &format!("EXPLAIN QUERY PLAN {query}"));
    assert!(plan[0].contains("|SEARCH "), "{query}: {plan:?}");
}

/// The SQLSTATE and message of a script that must fail.
#[track_caller]
pub fn failure(client: &mut Client, sql: &str) -> (String, String) {
    let error = try_rows(client, sql).expect_err(sql);
    let error = error
        .as_db_error()
        .unwrap_or_else(|| panic!("{sql}: {error:?}"));
    (error.code().code().to_owned(), error.message().to_owned())
}
